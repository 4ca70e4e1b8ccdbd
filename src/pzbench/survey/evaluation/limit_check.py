"""Whether a model's risk guarantee, or its estimate, holds on a catalog with redshifts."""

from typing import Any, Literal

from pzbench.common.arrays import Array
from pzbench.common.metrics.rates import compute_upper_bound
from pzbench.common.stored import FrozenModel
from pzbench.survey.calibration.overlap import has_overlap
from pzbench.survey.calibration.risk_control import RiskConstraint
from pzbench.survey.calibration.scored_sample import ScoredSample
from pzbench.survey.evaluation.performance import Estimate, estimate_rate
from pzbench.survey.model_file import ModelCard

_Verdict = Literal["broken", "kept", "inconclusive"]


class BinCheck(FrozenModel):
    """The check of one tomographic bin, with the fields of `LimitCheck`."""

    low: float
    high: float
    verdict: _Verdict
    measured: Estimate
    worst_case_bound: float | None

    def __str__(self) -> str:
        result = "no galaxy passes the cut"
        if self.measured.of:
            result = f"{self.verdict}, {self.measured.value:.2%} {_format_evidence(self.measured)}"
        return f"  z_phot {self.low:g} to {self.high:g}: {result}."


class LimitCheck(FrozenModel):
    """The verdict is "broken" or "kept" only if the 95% confidence interval excludes the limit.

    With `bins`, it is "broken" if any bin's is, and "kept" if every tested bin's is.
    """

    goal: RiskConstraint
    is_promise: bool
    verdict: _Verdict
    measured: Estimate  # on the supported galaxies that have redshifts
    worst_case_bound: float | None  # with failed spectra at worst case; None if there are none
    has_training_overlap: bool  # if so, the verdict is never "kept"
    bins: list[BinCheck] = []  # noqa: RUF012

    def __str__(self) -> str:
        subject = f"the model's {'promise' if self.is_promise else 'estimate'} that {self.goal}"
        measured = self.measured
        if measured.value is None or measured.interval is None:
            return f"No galaxy here can test {subject}."
        max_rate = max([measured.value, *(entry.measured.value or 0 for entry in self.bins)])
        outcome = {
            "broken": "BROKEN: this catalog breaks",
            "kept": "Kept: this catalog confirms",
            "inconclusive": f"{'Over' if max_rate > self.goal.limit else 'Within'} the "
            "limit, but inconclusive: this catalog neither confirms nor refutes",
        }[self.verdict]
        lines = [
            f"{outcome} {subject}.",
            f"Here {measured.value:.2%} of {self.goal.rate_description} "
            f"{_format_evidence(measured)}.",
            *map(str, self.bins),
        ]
        if self.worst_case_bound is not None:
            lines.append(f"With its failed spectra, up to {self.worst_case_bound:.2%} could be.")
        if self.has_training_overlap and self.verdict == "inconclusive":
            lines.append("Galaxies that the model was trained on cannot confirm a limit.")
        if self.verdict == "broken":
            lines.append("Set a new threshold with `pzbench calibrate MODEL CATALOG --out NEW`.")
        return "\n".join(lines)


def _format_evidence(measured: Estimate) -> str:
    assert measured.interval
    low, high = measured.interval
    return f"({measured.count:,} of {measured.of:,}; 95% interval {low:.2%} to {high:.2%})"


def check_limit(
    card: ModelCard, sample: ScoredSample, training_row_count: int
) -> LimitCheck | None:
    """`sample` includes the failed spectra, which can prevent the verdict "kept"."""
    if not card.limit:
        return None
    has_training_overlap = has_overlap(training_row_count, int((~sample.failed).sum()))
    constraint, supported = card.limit.goal, sample.supported
    flagged = card.is_flagged(sample.score, sample.z_phot)
    errors, trials = constraint.select_errors(sample.co, sample.no, flagged, sample.failed)

    def check_rows(mask: Array, test_count: int = 1) -> dict[str, Any]:
        """A violation in any of `test_count` bins counts, so its level is divided among them."""
        is_error, is_trial, has_redshift = errors[mask], trials[mask], ~sample.failed[mask]
        measured = estimate_rate(is_error, is_trial & has_redshift)
        bound = float(compute_upper_bound(is_error.sum(), is_trial.sum(), 0.975))
        error_count, trial_count = measured.count or 0, measured.of or 0
        level = 1 - 0.025 / test_count
        verdict: _Verdict = "inconclusive"
        if (
            1 - compute_upper_bound(trial_count - error_count, trial_count, level)
            > constraint.limit
        ):
            verdict = "broken"
        elif bound <= constraint.limit and not has_training_overlap:
            verdict = "kept"
        worst_case_bound = None if has_redshift.all() else bound
        return {"verdict": verdict, "measured": measured, "worst_case_bound": worst_case_bound}

    fields = check_rows(supported)
    if constraint.bins:
        test_count = sum(entry.guarantee is not None for entry in card.limit.bins)
        fields["bins"] = bins = [
            BinCheck(
                low=entry.low,
                high=entry.high,
                **check_rows(supported & sample.select_bin(constraint.bins, index), test_count),
            )
            for index, entry in enumerate(card.limit.bins)
        ]
        verdicts = {
            check.verdict
            for check, entry in zip(bins, card.limit.bins, strict=True)
            if entry.guarantee
        }
        fields["verdict"] = next(
            name for name in ("broken", "inconclusive", "kept") if name in verdicts
        )
    return LimitCheck(
        goal=constraint,
        is_promise=card.promise is not None,
        has_training_overlap=has_training_overlap,
        **fields,
    )
