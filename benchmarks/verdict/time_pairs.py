"""Which times of two arms are compared, and which of those a time margin applies to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from pzbench.benchmarks.study.records import Run
from pzbench.benchmarks.verdict.arms import Arm, ArmPair
from pzbench.benchmarks.verdict.timing_samples import (
    TimingSample,
    sample_runs,
    sample_steps,
    sample_study,
)
from pzbench.benchmarks.verdict.timing_statistics import TimeRatio, compare_times, estimate_time

TIME_METRIC = "train_seconds"


@dataclass(frozen=True)
class TimePair:
    """`result` is the time of arm `second` over that of arm `first`."""

    first: str
    second: str
    case: str  # TIME_METRIC, or a case of `pzbench bench`
    hardware: list[str]
    first_seconds: float | None  # per seed, or for a case per model and step
    second_seconds: float | None
    result: TimeRatio


class _Match(NamedTuple):
    first: Arm
    second: Arm
    case: str
    baseline: list[TimingSample]
    candidate: list[TimingSample]
    unit_seconds: float = 1

    @property
    def hardware(self) -> list[str]:
        samples = *self.baseline, *self.candidate
        return list(dict.fromkeys(name for sample in samples for name in sorted(sample.hardware)))

    def compute_seconds(self, samples: list[TimingSample]) -> float | None:
        estimate = estimate_time(samples)
        return estimate.mean * self.unit_seconds if estimate else None


def sample_clock(arm: Arm, runs: Sequence[Run]) -> list[TimingSample]:
    """`runs` is one group of `arm.group_runs_by_clock()`. A timing file has only one."""
    timing_file = arm.source.timing_file
    return sample_study(timing_file) if timing_file else sample_runs(runs)


def compare_pair_times(
    pairs: Sequence[ArmPair], ids: Mapping[Arm, str], margin: float | None, confidence: float
) -> list[TimePair]:
    """`margin` tests a backend against itself, or every pair if no backend occurs twice."""
    tested_pairs = {pair for pair in pairs if pair[0].backend == pair[1].backend} or set(pairs)
    matches = [match for first, second in pairs for match in _match_samples(first, second)]
    test_count = sum(match[:2] in tested_pairs for match in matches)
    time_pairs = []
    for unordered_match in matches:
        match_margin = margin if unordered_match[:2] in tested_pairs else None
        match = _choose_baseline(unordered_match)
        # A ratio of two frameworks on different hardware measures neither.
        is_confounded = len(match.hardware) > 1 and match.first.backend != match.second.backend
        if match_margin is None and (is_confounded or not (match.baseline and match.candidate)):
            continue
        result = compare_times(
            match.baseline, match.candidate, match_margin, confidence, test_count
        )
        if result.verdict and (reason := _describe_parallelism_mismatch(match)):
            result = replace(result, verdict="undecided", reason=reason)
        time_pairs.append(
            TimePair(
                ids[match.first],
                ids[match.second],
                match.case,
                match.hardware,
                match.compute_seconds(match.baseline),
                match.compute_seconds(match.candidate),
                result,
            )
        )
    return time_pairs


def _describe_parallelism_mismatch(match: _Match) -> str | None:
    """The amortised time depends on the worker count and stack size, which follow from `seeds`.

    Each side is represented by the execution that trained most of its seeds.
    """
    if match.first.backend != match.second.backend or len(match.hardware) > 1:
        return None
    settings = dict.fromkeys(
        max(samples, key=lambda sample: (sample.weight, sample.parallelism)).parallelism
        for samples in (match.candidate, match.baseline)
        if samples
    )
    if len(settings) < 2:
        return None
    texts = ("{} x {}".format(*setting) for setting in settings if setting)
    return (
        f"workers x stack is {' against '.join(texts)}, which changes the time per seed. "
        "Run both sides into new directories with the same --seeds, --workers and --stack"
    )


def _choose_baseline(match: _Match) -> _Match:
    """The earlier source is the baseline. Within one source, the faster arm is."""
    first_seconds, second_seconds = map(match.compute_seconds, (match.baseline, match.candidate))
    if match.first.source is match.second.source and (second_seconds or 0) < (first_seconds or 0):
        return _Match(match.second, match.first, match.case, match.candidate, match.baseline)
    return match


def _match_samples(first: Arm, second: Arm) -> Iterator[_Match]:
    clock_samples = (
        [sample_clock(arm, runs) for runs in arm.group_runs_by_clock()] for arm in (first, second)
    )
    matches = [
        _Match(first, second, TIME_METRIC, baseline, candidate)
        for baseline, candidate in product(*clock_samples)
    ]
    yield from [match for match in matches if len(match.hardware) == 1] or matches
    if first.source.timing_file and second.source.timing_file:
        baselines = sample_steps([first.source.timing_file])
        for case, candidate in sample_steps([second.source.timing_file]).items():
            if case in baselines:
                yield _Match(first, second, case, baselines[case], candidate, unit_seconds=1e-6)
