"""Risk control: thresholds that bound an error rate, by exact binomial tests on held-out rows.

Candidate thresholds are tested in a predetermined order, and testing stops at the first failure. So
the probability of a false guarantee is that of a single test (Learn then Test, Angelopoulos et al.
2021). With weights the bounds are approximate, and the result is an estimate.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.metrics.rates import compute_upper_bound
from pzbench.common.metrics.weighted import (
    compute_effective_counts,
    compute_effective_sample_size,
    compute_weight_moments,
)
from pzbench.common.stored import FrozenModel
from pzbench.survey.calibration.photoz_bins import assign_bins

_CANDIDATE_KEPT_FRACTIONS = np.arange(10, 201) / 200
# A forecast rate is a violation only if it is this many times the limit.
_VIOLATION_FACTOR = 1.25


class RiskConstraint(FrozenModel):
    """An upper `limit` on the false-positive rate of NOs, or on the CO rate after the cut."""

    kind: Literal["max_no_loss", "max_co_rate"]
    limit: Annotated[float, Field(gt=0, lt=1)]
    confidence: Annotated[float, Field(ge=0.5, lt=1)]
    bins: list[float] | None = None  # edges in z_phot, if the limit applies to each bin

    @property
    def min_trial_count(self) -> int:
        """The number of trials that the bound needs if there are no failures."""
        return math.ceil(math.log(1 - self.confidence) / math.log(1 - self.limit))

    @property
    def rate_description(self) -> str:
        return "NOs are flagged" if self.kind == "max_no_loss" else "the galaxies kept are COs"

    def __str__(self) -> str:
        suffix = " for each bin" if self.bins else ""
        return f"{self.describe_limit()}, with {100 * self.confidence:g}% confidence{suffix}"

    def describe_limit(self) -> str:
        edges = ",".join(f"{edge:g}" for edge in self.bins or ())
        scope = f" in each z_phot bin of {edges}" if edges else ""
        return f"at most {100 * self.limit:g}% of {self.rate_description}{scope}"

    def select_errors(
        self, is_co: Array, is_no: Array, flagged: Array, failed: Array
    ) -> tuple[Array, Array]:
        """Return masks of the rate's numerator and denominator, with worst-case `failed` rows."""
        if self.kind == "max_no_loss":
            return (is_no | failed) & flagged, is_no | (failed & flagged)
        return (is_co | failed) & ~flagged, ~flagged

    def compute_expected_counts(
        self, probability: Array, flagged: Array, weights: Any = 1
    ) -> dict[str, float]:
        """Return the expected failures and trials, given each row's CO `probability`."""
        co_probability = probability.astype(np.float64)
        trials = weights * (1 - co_probability if self.kind == "max_no_loss" else ~flagged)
        failures = trials * (flagged if self.kind == "max_no_loss" else co_probability)
        return {"failures": float(failures.sum()), "trials": float(trials.sum())}


class BinGuarantee(FrozenModel):
    """One tomographic bin's result. Without a `guarantee`, all its galaxies are flagged."""

    low: float
    high: float
    rows: int  # that were tested
    guarantee: "RiskGuarantee | None"
    required_rows: int | None  # about how many a guarantee would need, if any count suffices

    @property
    def label(self) -> str:
        return f"{self.low:g} to {self.high:g}"

    def describe_failure(self) -> str:
        if self.required_rows is None:
            return f"at z_phot {self.label}, even the lowest-scoring galaxies exceed the limit"
        return f"z_phot {self.label} has {self.rows:,} rows, and needs about {self.required_rows:,}"


class RiskGuarantee(FrozenModel):
    """A threshold that meets the constraint `goal`, with the counts that it was tested on.

    With `bins`, the counts are their sums, and the threshold and the bounds their maxima.
    """

    goal: RiskConstraint
    threshold: float  # flag above these log odds
    failures: int  # with weights, this and `trials` are effective counts
    trials: int
    upper_bound: float
    share_kept: float
    # Multiplies the rate from `compute_expected_counts` to give a forecast. None before format 3.
    forecast_factor: float | None = None
    # Among the tested rows. A guarantee assumes their worst case; an estimate has a separate bound.
    failed_spectra: int = 0
    worst_case_bound: float | None = None
    bins: list[BinGuarantee] = []  # noqa: RUF012

    def get_row_thresholds(self, z_phot: Array) -> Array:
        """Return the threshold of each row's bin: -inf outside the bins, or without a guarantee."""
        assert self.goal.bins
        thresholds = [
            entry.guarantee.threshold if entry.guarantee else -np.inf for entry in self.bins
        ]
        return np.array([*thresholds, -np.inf])[assign_bins(z_phot, self.goal.bins)]

    def compute_expected_counts(
        self, probability: Array, flagged: Array, weights: Array, z_phot: Array
    ) -> dict[Any, float]:
        """As the method of `RiskConstraint`, and for each bin under the keys (name, index)."""
        counts: dict[Any, float] = self.goal.compute_expected_counts(probability, flagged, weights)
        if self.goal.bins:
            kept = np.flatnonzero(~flagged & (weights > 0))
            bin_indices = assign_bins(z_phot[kept], self.goal.bins)
            for name, terms in ("failures", weights * probability), ("trials", weights):
                sums = np.bincount(bin_indices, terms[kept]).tolist()
                counts |= {(name, index): total for index, total in enumerate(sums)}
        return counts

    def describe_violation(self, expected_counts: Mapping[Any, float]) -> str | None:
        """Describe the forecast of `detect_violation`, or that of the first bin that has one."""
        if not self.bins and (forecast := self.detect_violation(expected_counts)):
            return f"about {forecast:.2%} of {self.goal.rate_description}"
        for index, entry in enumerate(self.bins):
            counts = {
                name: expected_counts.get((name, index), 0) for name in ("failures", "trials")
            }
            if entry.guarantee and (description := entry.guarantee.describe_violation(counts)):
                return f"{description} at z_phot {entry.label}"
        return None

    def fit_forecast_factor(self, expected_counts: Mapping[str, float]) -> Self:
        """Set `forecast_factor` so that the tested rows' `expected_counts` are no violation."""
        expected_rate = max(expected_counts["failures"] / expected_counts["trials"], 1e-12)
        # Scores predict the number of COs, but not how many of the other rows are NOs.
        observed_rate = (
            (self.failures + 0.5) / self.trials
            if self.goal.kind == "max_no_loss"
            else expected_rate
        )
        return self.model_copy(
            update={"forecast_factor": min(observed_rate, self.goal.limit) / expected_rate}
        )

    def detect_violation(self, expected_counts: Mapping[Any, float]) -> float | None:
        """Return a catalog's forecast rate if it significantly exceeds the limit, else None."""
        failures = (self.forecast_factor or 0) * expected_counts["failures"]
        allowed_failures = self.goal.limit * expected_counts["trials"]
        is_violation = failures > max(
            _VIOLATION_FACTOR * allowed_failures,
            allowed_failures + 3 * math.sqrt(allowed_failures) + 1,
        )
        return failures / expected_counts["trials"] if is_violation else None


class InsufficientRowsError(Exception):
    """The bound needs about `required_row_count` similar rows; None if no count suffices."""

    def __init__(self, required_row_count: int | None) -> None:
        self.required_row_count = required_row_count

    def to_input_error(
        self,
        constraint: RiskConstraint,
        row_count: int,
        calibration_fraction: float | None = None,
        failed_count: int = 0,
    ) -> InputError:
        """`calibration_fraction` is None unless the rows come from the training catalog."""
        prefix = f"Cannot promise that {constraint}, from {row_count:,} calibration rows"
        if failed_count:
            prefix += f" and {failed_count:,} failed spectra"
        if self.required_row_count is None:
            return InputError(
                f"{prefix}: even the lowest-scoring galaxies exceed that rate. Raise "
                f"`{constraint.kind}`."
            )
        size_hint = (
            f", as a catalog of {math.ceil(self.required_row_count / calibration_fraction):,} gives"
            if calibration_fraction
            else ""
        )
        return InputError(
            f"{prefix}: it takes about {self.required_row_count:,}{size_hint}. "
            f"Relax `{constraint.kind}` or `confidence`, "
            f"{'raise split.calibration, ' if calibration_fraction else ''}or give a larger "
            "follow-up sample."
        )


def find_no_loss_threshold(
    constraint: RiskConstraint,
    scores: Array,
    is_no: Array,
    weights: Array,
    failed: Array | bool = False,
) -> RiskGuarantee:
    """Lower the threshold through the NOs' scores while the bound holds.

    A `failed` spectrum counts as an NO if it is flagged, and otherwise not at all.
    """
    candidates = np.flatnonzero(is_no | failed)
    order = candidates[np.argsort(-scores[candidates])]
    weight_moments = compute_weight_moments(weights[order])
    first_indices = np.unique(-scores[order], return_index=True)[1]  # ties are flagged together
    flagged_moments = (weight_moments.cumsum(axis=1) - weight_moments)[:, first_indices]
    no_moments = weight_moments * is_no[order]
    suffix_sums = no_moments[:, ::-1].cumsum(axis=1)[:, ::-1]
    unflagged_moments = suffix_sums[:, first_indices]
    counts = compute_effective_counts(flagged_moments, flagged_moments + unflagged_moments)
    if guarantee := _run_fixed_sequence_test(
        constraint, scores, weights, scores[order][first_indices], *counts
    ):
        return guarantee
    effective_fraction = compute_effective_sample_size(weights[is_no]) / max(len(is_no), 1)
    raise InsufficientRowsError(math.ceil(constraint.min_trial_count / (effective_fraction or 0.5)))


def find_co_rate_threshold(
    constraint: RiskConstraint,
    scores: Array,
    is_co: Array,
    weights: Array,
    probability: Array,
    max_threshold: float,
) -> RiskGuarantee:
    """Raise the threshold while the bound holds, up to `max_threshold`.

    A test on very few rows has no power, so the sequence starts where a pass is first likely. The
    power is computed from `probability`, which must not have been fitted to `is_co`.
    """
    order = np.argsort(scores)
    sorted_scores, weight_moments = scores[order], compute_weight_moments(weights[order])
    last_indices = np.searchsorted(
        weight_moments[0].cumsum(), _CANDIDATE_KEPT_FRACTIONS * weight_moments[0].sum()
    ).clip(0, len(order) - 1)
    last_indices = last_indices[sorted_scores[last_indices] <= max_threshold]
    last_indices = (
        np.searchsorted(sorted_scores, sorted_scores[last_indices], "right") - 1
    )  # ties are kept together
    kept_moments = weight_moments.cumsum(axis=1)[:, last_indices]
    co_counts, trial_counts = compute_effective_counts(
        (weight_moments * is_co[order]).cumsum(axis=1)[:, last_indices], kept_moments
    )
    expected_rates = (weight_moments[0] * probability[order]).cumsum()[last_indices] / kept_moments[
        0
    ]
    effective_sizes = kept_moments[0] ** 2 / kept_moments[1]

    def compute_power(rates: Array, size_factor: float = 1) -> Array:
        from scipy.stats import binom

        row_counts = np.round(size_factor * effective_sizes)
        allowed_failures = binom.ppf(1 - constraint.confidence, row_counts, constraint.limit) - 1
        return np.nan_to_num(binom.cdf(allowed_failures, row_counts, rates.clip(0, 1)))

    if not len(last_indices):
        raise InsufficientRowsError(None)
    # Inflate the expected rates: biased samples underestimate them, and a failed test is final.
    powers = compute_power(1.5 * expected_rates + constraint.limit / 5)
    tested = slice(int(np.argmax(powers >= 0.95 * powers.max())), None)
    counts = co_counts[tested], trial_counts[tested]
    if guarantee := _run_fixed_sequence_test(
        constraint, scores, weights, sorted_scores[last_indices][tested], *counts
    ):
        return guarantee
    # No threshold passed, so estimate the sample size at which one would.
    observed_rates = np.where(co_counts > 0, (co_counts + 0.5) / (trial_counts + 1), 0)
    rates = np.maximum(observed_rates, np.minimum(expected_rates, constraint.limit / 5))
    size_factors = (1.25**exponent for exponent in range(1, 40))
    required_factor = next(
        (
            size_factor
            for size_factor in size_factors
            if compute_power(rates, size_factor).max() > 0.9
        ),
        None,
    )
    raise InsufficientRowsError(round(required_factor * len(order)) if required_factor else None)


def _run_fixed_sequence_test(
    constraint: RiskConstraint,
    scores: Array,
    weights: Array,
    thresholds: Array,
    failures: Array,
    trials: Array,
) -> RiskGuarantee | None:
    """Return the last of `thresholds` before the first failed test, if there is one."""
    bounds = compute_upper_bound(failures, trials, constraint.confidence)
    pass_count = np.logical_and.accumulate(bounds <= constraint.limit).sum()
    if not pass_count:
        return None
    last_index = pass_count - 1
    return RiskGuarantee(
        goal=constraint,
        threshold=float(thresholds[last_index]),
        failures=round(failures[last_index]),
        trials=round(trials[last_index]),
        upper_bound=float(bounds[last_index]),
        share_kept=float(np.average(scores <= thresholds[last_index], weights=weights)),
    )
