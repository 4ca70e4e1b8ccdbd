"""From run records to a verdict."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pzbench.benchmarks.study.overlap import estimate_overlap
from pzbench.benchmarks.study.records import Study
from pzbench.benchmarks.verdict import equivalence, result_rows
from pzbench.benchmarks.verdict.arm_summary import ArmSummary, summarise_arm
from pzbench.benchmarks.verdict.arms import (
    Arm,
    ArmPair,
    build_metric_matrix,
    group_arms,
    pair_across_sources,
    pair_within_sources,
)
from pzbench.benchmarks.verdict.equivalence import MIN_PAIR_COUNT, Difference, Verdict
from pzbench.benchmarks.verdict.labels import (
    assign_ids,
    assign_labels,
    find_axes,
    find_differing_settings,
)
from pzbench.benchmarks.verdict.sources import StudyPath, list_source_warnings, load_sources
from pzbench.benchmarks.verdict.split_variance import SplitVariance, compute_split_variances
from pzbench.benchmarks.verdict.time_pairs import TIME_METRIC, TimePair, compare_pair_times
from pzbench.benchmarks.verdict.timing_statistics import TimeVerdict, combine_time_verdicts
from pzbench.benchmarks.verdict.variance import VarianceComponents, compute_variance_components
from pzbench.common.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class ComparisonOptions:
    """See `pzbench.compare_studies`, which validates these."""

    margins: Mapping[str, float] = field(default_factory=dict)
    pool_configurations: bool = False
    within_studies: bool = False
    confidence: float = equivalence.DEFAULT_CONFIDENCE
    power: float = equivalence.DEFAULT_POWER


@dataclass(frozen=True)
class PairComparison:
    first: str
    second: str
    first_label: str
    second_label: str
    training_rows_overlap: float | None
    metrics: dict[str, Difference]

    @property
    def label(self) -> str:
        return f"{self.first_label} - {self.second_label}"

    @property
    def seed_count(self) -> int:
        return max(difference.pairs for difference in self.metrics.values())


@dataclass(frozen=True, repr=False)
class Comparison:
    """The fields are those of `compare --json`. They refer to an arm by its key in `labels`."""

    verdict: Verdict  # `metric_verdict`, combined with `time_verdict` if there is one
    reasons: list[str]  # for `metric_verdict`
    obstacles: list[str]  # the subset of `reasons` that rules out equivalence
    seeds_to_decide: int | None
    parity: dict[str, bool | None]
    studies: list[Study]
    margins: dict[str, float]
    groups: dict[str, ArmSummary]
    pairs: list[PairComparison]
    variance: dict[str, VarianceComponents | None]
    labels: dict[str, str]
    axes: list[str]  # what differs within the pairs
    variance_axes: list[str]  # what differs between all the paired arms
    split_variance: list[SplitVariance]
    within_studies: bool
    confidence: float
    power: float
    metric_verdict: Verdict
    time_verdict: TimeVerdict | None  # None without a time margin
    time_pairs: list[TimePair]
    warnings: list[str]

    @property
    def failed(self) -> bool:
        return self.verdict == "different" or False in self.parity.values()

    @property
    def tests(self) -> "pd.DataFrame":
        """One row for each pair of arms and tested metric."""
        return result_rows.build_test_frame(self)

    @property
    def metrics(self) -> "pd.DataFrame":
        """One row for each arm and metric."""
        return result_rows.build_frame(result_rows.list_metric_rows(self))

    @property
    def times(self) -> "pd.DataFrame":
        """One row for each arm and hardware model."""
        return result_rows.build_frame(result_rows.list_time_rows(self))

    @property
    def time_ratios(self) -> "pd.DataFrame":
        """One row for each pair of arms and timed case."""
        return result_rows.build_time_ratio_frame(self)

    def get_metrics_with_verdict(self, verdict: Verdict) -> list[str]:
        """Return a metric's name once for each pair in which its test has this `verdict`."""
        tests = (item for pair in self.pairs for item in pair.metrics.items())
        return [metric for metric, test in tests if test.verdict == verdict]

    def __repr__(self) -> str:
        return f"<Comparison of {'; '.join(self.labels.values())}: {self.verdict}>"


def compare_studies(*studies: StudyPath, **options: Any) -> Comparison:
    """`options` are the fields of `ComparisonOptions`."""
    parsed_options = ComparisonOptions(**options)
    arms = group_arms(load_sources(studies), parsed_options.pool_configurations)
    return compare_arms(arms, parsed_options)


def compare_arms(
    arms: Sequence[Arm], options: ComparisonOptions, format_backend: Callable[[str], str] = str
) -> Comparison:
    """Pair the arms within each source if there is one source, and otherwise across sources."""
    ids, labels = assign_ids(arms), assign_labels(arms, format_backend)
    sources = list(dict.fromkeys(arm.source for arm in arms))
    within_studies = options.within_studies or len(sources) == 1
    pair_arms = pair_within_sources if within_studies else pair_across_sources
    trained_arms = [arm for arm in arms if arm.runs]
    _require_shared_inputs(trained_arms, labels)
    arm_pairs = pair_arms(trained_arms)
    timed_pairs = pair_arms([arm for arm in arms if arm.environments])
    paired_arms = set(chain(*arm_pairs))
    tested_arms = [arm for arm in arms if arm in paired_arms]

    studies = {source: source.study for source in sources if source.study}
    margins = next((study.spec.margins.model_dump() for study in studies.values()), {})
    margins |= options.margins
    time_margin = margins.pop(TIME_METRIC, None)
    test_count = len(arm_pairs) * len(margins)
    pairs = [
        PairComparison(
            ids[first],
            ids[second],
            labels[first],
            labels[second],
            _estimate_training_overlap(first, second),
            _compute_differences((first, second), margins, test_count, options.confidence),
        )
        for first, second in arm_pairs
    ]
    time_pairs = compare_pair_times(timed_pairs, ids, time_margin, options.confidence)
    time_checks = [pair.result for pair in time_pairs if pair.result.verdict]
    time_verdict = None if time_margin is None else combine_time_verdicts(time_checks)

    differences = [difference for pair in pairs for difference in pair.metrics.values()]
    blocking_reasons = [
        f"{labels[arm]} fails parity" for arm in arms if arm.get_parity_result() is False
    ]
    for arm in tested_arms or trained_arms:
        blocking_reasons += _describe_failed_seeds(arm, labels[arm], list(margins))
    verdict = equivalence.combine_verdicts(differences)
    if verdict == "equivalent" and blocking_reasons:
        verdict = "inconclusive"
    seeds_to_decide = None
    if verdict == "inconclusive" and not blocking_reasons:  # more seeds cannot remove those
        seeds_to_decide = equivalence.estimate_required_seeds(
            differences, options.confidence, options.power
        )

    settings = find_differing_settings(list(studies.values()))
    settings_by_source = {
        source: {key: values[index] for key, values in settings.items()}
        for index, source in enumerate(studies)
    }
    return Comparison(
        verdict=_apply_time_verdict(verdict, time_verdict),
        reasons=_describe_test_results(arms, pairs, verdict) + blocking_reasons,
        obstacles=blocking_reasons,
        seeds_to_decide=seeds_to_decide,
        parity={ids[arm]: arm.get_parity_result() for arm in arms},
        studies=list(studies.values()),
        margins=margins,
        groups={
            ids[arm]: summarise_arm(arm, settings_by_source[arm.source], options.confidence)
            for arm in trained_arms
        },
        pairs=pairs,
        variance={
            metric: compute_variance_components(build_metric_matrix(tested_arms, metric))
            for metric in (margins if tested_arms else ())
        },
        labels={ids[arm]: labels[arm] for arm in arms},
        axes=list(dict.fromkeys(chain(*map(find_axes, timed_pairs)))),
        variance_axes=find_axes(tested_arms),
        split_variance=compute_split_variances(trained_arms, list(margins)),
        within_studies=within_studies,
        confidence=options.confidence,
        power=options.power,
        metric_verdict=verdict,
        time_verdict=time_verdict,
        time_pairs=time_pairs,
        warnings=list_source_warnings(sources),
    )


def _apply_time_verdict(metric_verdict: Verdict, time_verdict: TimeVerdict | None) -> Verdict:
    if time_verdict == "fail":
        return "different"
    is_blocked = time_verdict == "undecided" and metric_verdict == "equivalent"
    return "inconclusive" if is_blocked else metric_verdict


def _require_shared_inputs(arms: Sequence[Arm], labels: Mapping[Arm, str]) -> None:
    for first, second in pair_within_sources(arms):
        for seed in sorted(first.runs.keys() & second.runs.keys()):
            hashes, other_hashes = first.runs[seed].hashes, second.runs[seed].hashes
            if keys := [key for key in hashes if other_hashes.get(key, hashes[key]) != hashes[key]]:
                raise InputError(
                    f"{labels[first]} and {labels[second]} were not given the same "
                    f"{', '.join(keys)} for seed {seed}, so they cannot be paired. "
                    "Run them again into a new directory."
                )


def _compute_differences(
    pair: ArmPair, margins: Mapping[str, float], test_count: int, confidence: float
) -> dict[str, Difference]:
    differences = {}
    for metric, margin in margins.items():
        first, second = build_metric_matrix(pair, metric)
        differences[metric] = equivalence.compute_paired_difference(
            first, second, margin, test_count, confidence
        )
    return differences


def _estimate_training_overlap(first: Arm, second: Arm) -> float | None:
    overlaps = [
        estimate_overlap(first_sketch, second_sketch)
        for seed in first.runs.keys() & second.runs.keys()
        if (first_sketch := first.runs[seed].training_rows_sketch)
        and (second_sketch := second.runs[seed].training_rows_sketch)
        and first.runs[seed].study.data_hash == second.runs[seed].study.data_hash
    ]
    return fmean(overlaps) if overlaps else None


def _describe_failed_seeds(arm: Arm, label: str, metrics: Sequence[str]) -> list[str]:
    """Return the failures that rule out equivalence, however narrow the intervals are."""
    finished = arm.successful_runs
    failure_counts = {
        **Counter(f"failed, as {run.failure}" for run in arm.runs.values() if run.failure),
        "flagged nothing": sum(run.counts["flagged"] == 0 for run in finished),
        **{
            f"left {metric} undefined": sum(run.metrics[metric] is None for run in finished)
            for metric in metrics
        },
    }
    return [
        f"{count} of {len(arm.runs)} {label} seeds {description}"
        for description, count in failure_counts.items()
        if count
    ]


def _describe_test_results(
    arms: Sequence[Arm], pairs: Sequence[PairComparison], verdict: Verdict
) -> list[str]:
    if not pairs:
        if any(arm.source.study is None for arm in arms):
            return ["a timing file has no study, so it has no metrics to compare"]
        reason = "only one framework has run"
        if len({arm.source for arm in arms}) > 1:
            reason += " in each study, and the studies were not tested against each other"
        return [reason]
    if verdict == "different":
        return [
            f"{pair.first_label} and {pair.second_label} differ in {metric} by more than its margin"
            for pair in pairs
            for metric, difference in pair.metrics.items()
            if difference.verdict == "different"
        ]
    smallest_pair = min(pairs, key=lambda pair: pair.seed_count)
    if (seed_count := smallest_pair.seed_count) < MIN_PAIR_COUNT:
        reason = f"a verdict needs {MIN_PAIR_COUNT} paired seeds, and this has {seed_count}"
        if not seed_count:
            reason += (
                f": {smallest_pair.first_label} and {smallest_pair.second_label} "
                "finished no seed in common"
            )
        return [reason]
    verdicts = [difference.verdict for pair in pairs for difference in pair.metrics.values()]
    return [f"{verdicts.count('equivalent')} of {len(verdicts)} intervals lie inside their margins"]
