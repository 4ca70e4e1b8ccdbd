"""Confidence intervals of times and of their ratios, and the check for a slowdown."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, variance
from typing import Literal, NamedTuple

from scipy.special import stdtrit

from pzbench.benchmarks.verdict.timing_samples import TimingSample

type TimeVerdict = Literal["pass", "fail", "undecided"]

# The least relative standard deviation between executions, which one execution cannot measure.
MIN_EXECUTION_SD = 0.02


@dataclass(frozen=True)
class TimeEstimate:
    """A mean time. `interval` is None if there is only one clock reading."""

    mean: float
    interval: tuple[float, float] | None
    executions: int
    timings: int


@dataclass(frozen=True)
class TimeRatio:
    """The candidate's mean time over the baseline's. `verdict` is None without a `margin`."""

    ratio: float | None
    interval: tuple[float, float] | None
    margin: float | None = None
    verdict: TimeVerdict | None = None
    reason: str = ""  # with the remedy, if the verdict is undecided


class _Component(NamedTuple):
    """One independent part of the variance of the logarithm of a mean time."""

    variance: float
    degrees_of_freedom: float


def estimate_time(samples: Sequence[TimingSample], confidence: float = 0.9) -> TimeEstimate | None:
    """Return the mean over executions with its two-sided interval, or None without samples."""
    if not samples:
        return None
    mean = _compute_mean(samples)
    components = _estimate_variance(samples)
    interval = _compute_interval(mean, components, (1 - confidence) / 2) if components else None
    timing_count = sum(len(sample.batch_means) for sample in samples)
    return TimeEstimate(mean, interval, len(samples), timing_count)


def compare_times(
    baseline: Sequence[TimingSample],
    candidate: Sequence[TimingSample],
    margin: float | None = None,
    confidence: float = 0.9,
    test_count: int = 1,
) -> TimeRatio:
    """Estimate the ratio of two times, and test it against the limit 1 + `margin`.

    The check passes if the interval is below the limit. It fails if the interval is above it after
    a Bonferroni adjustment, since one failure among `test_count` checks fails them all.
    """
    ratio, interval, adjusted_interval = None, None, None
    if baseline and candidate:
        ratio = _compute_mean(candidate) / _compute_mean(baseline)
        components = _estimate_variance(baseline), _estimate_variance(candidate)
        if all(components):
            interval, adjusted_interval = (
                _compute_interval(ratio, components[0] + components[1], (1 - confidence) / tails)
                for tails in (2, 2 * test_count)
            )
    result = TimeRatio(ratio, interval, margin)
    if margin is None:
        return result
    verdict: TimeVerdict = "undecided"
    if ratio is None:
        reason = "one side has no training time. Compare runs that trained a network"
    elif len({name for sample in (*baseline, *candidate) for name in sample.hardware}) > 1:
        reason = "the times are from different hardware. Run both sides on one machine"
    elif not interval or not adjusted_interval:
        reason = "one side has a single timing. Run it again, or with more seeds"
    elif adjusted_interval[0] > 1 + margin:
        verdict, reason = "fail", f"slower by more than {100 * margin:g}%"
    elif interval[1] < 1 + margin:
        verdict, reason = "pass", f"not slower by more than {100 * margin:g}%"
    else:
        reason = (
            f"a slowdown of {100 * margin:g}% is neither shown nor excluded. "
            "On an idle machine, add seeds to both studies in turn, or run `bench` again"
        )
    # Load only adds time, so it can fail a candidate, or pass one against a slowed baseline.
    suspect_samples = {"fail": candidate, "pass": baseline}.get(verdict, [*baseline, *candidate])
    if any(sample.is_busy for sample in suspect_samples):
        verdict, reason = "undecided", "the machine was busy. Time it again when it is idle"
    return replace(result, verdict=verdict, reason=reason)


def combine_time_verdicts(ratios: Iterable[TimeRatio]) -> TimeVerdict:
    """Any failure fails. Passing needs at least one check, and every check to pass."""
    verdicts = {ratio.verdict for ratio in ratios}
    if "fail" in verdicts:
        return "fail"
    return "pass" if verdicts == {"pass"} else "undecided"


def _compute_mean(samples: Sequence[TimingSample]) -> float:
    return fmean([sample.mean for sample in samples], [sample.weight for sample in samples])


def _estimate_variance(samples: Sequence[TimingSample]) -> list[_Component]:
    """A random-effects model, within and between executions. Empty for a single timing."""
    total_weight = sum(sample.weight for sample in samples)
    squared_weights = [(sample.weight / total_weight) ** 2 for sample in samples]
    components = [
        _Component(squared_weight * variance(means) / len(means) / sample.mean**2, len(means) - 1)
        for sample, squared_weight in zip(samples, squared_weights, strict=True)
        if len(means := sample.batch_means) > 1
    ]
    if not components and len(samples) == 1:
        return []
    components.append(_Component(MIN_EXECUTION_SD**2 * sum(squared_weights), math.inf))
    if len(samples) > 1:
        observed = variance(math.log(sample.mean) for sample in samples) * sum(squared_weights)
        explained = sum(component.variance for component in components)
        components.append(_Component(max(0, observed - explained), len(samples) - 1))
    return components


def _compute_interval(
    estimate: float, components: Sequence[_Component], alpha: float
) -> tuple[float, float]:
    """A t interval on the log scale, with Welch-Satterthwaite degrees of freedom."""
    total = sum(component.variance for component in components)
    spread = sum((part.variance / total) ** 2 / part.degrees_of_freedom for part in components)
    half_width = float(stdtrit(1 / max(spread, 1e-9), 1 - alpha)) * math.sqrt(total)
    factor = math.exp(min(half_width, 100))  # one degree of freedom can overflow it
    return estimate / factor, estimate * factor
