"""The statistics of the verdict, on arrays with one value per seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtr, stdtrit

from pzbench.common.arrays import Array

type Verdict = Literal["equivalent", "different", "inconclusive"]
type Interval = tuple[float, float]

DEFAULT_CONFIDENCE = 0.9  # of an interval, which puts each one-sided test at the 5% level
DEFAULT_POWER = 0.9
MIN_PAIR_COUNT = 5
MAX_SEED_COUNT = 10_000


@dataclass(frozen=True)
class Difference:
    """First minus second. A statistic is None if there are too few pairs to define it."""

    pairs: int
    margin: float
    mean: float | None = None
    sd: float | None = None
    interval: Interval | None = None
    adjusted_interval: Interval | None = None
    sd_ratio: float | None = None
    sd_ratio_interval: Interval | None = None
    verdict: Verdict = "inconclusive"
    smallest_margin: float | None = None  # every larger margin gives "equivalent"


def compute_paired_difference(
    first: Array,
    second: Array,
    margin: float,
    test_count: int,
    confidence: float = DEFAULT_CONFIDENCE,
) -> Difference:
    """Two one-sided t tests (TOST) for equivalence, and a Bonferroni-adjusted difference test.

    Equivalence overall needs every test to agree, so it needs no adjustment; a difference needs
    only one of `test_count` tests, so it does.
    """
    pair_count = len(first)
    if pair_count < 2:
        return Difference(pair_count, margin, float(first[0] - second[0]) if pair_count else None)
    mean, sd = float(np.mean(first - second)), float(np.std(first - second, ddof=1))

    alpha = (1 - confidence) / 2

    def compute_interval(tail_probability: float) -> Interval:
        half_width = (
            float(stdtrit(pair_count - 1, 1 - tail_probability)) * sd / math.sqrt(pair_count)
        )
        return mean - half_width, mean + half_width

    unadjusted, adjusted = compute_interval(alpha), compute_interval(alpha / test_count)
    smallest_margin = max(map(abs, unadjusted)) if pair_count >= MIN_PAIR_COUNT else None
    verdict: Verdict = "inconclusive"
    if smallest_margin is not None and smallest_margin < margin:
        verdict = "equivalent"
    elif pair_count >= MIN_PAIR_COUNT and (adjusted[0] > margin or adjusted[1] < -margin):
        verdict = "different"
    return Difference(
        pair_count,
        margin,
        mean,
        sd,
        unadjusted,
        adjusted,
        *_compute_sd_ratio(first, second, alpha),
        verdict,
        smallest_margin,
    )


def combine_verdicts(differences: Sequence[Difference]) -> Verdict:
    verdicts = {difference.verdict for difference in differences}
    if "different" in verdicts:
        return "different"
    return "equivalent" if verdicts == {"equivalent"} else "inconclusive"


def _compute_sd_ratio(
    first: Array, second: Array, alpha: float
) -> tuple[float | None, Interval | None]:
    """With the Pitman-Morgan interval, which allows for the pairing."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return None, None
    ratio, degrees_of_freedom = float(first.std() / second.std()), len(first) - 2
    if degrees_of_freedom < 1:
        return ratio, None
    unexplained_variance = max(0.0, 1 - float(np.corrcoef(first, second)[0, 1]) ** 2)
    k = (
        1
        + 2
        * unexplained_variance
        * float(stdtrit(degrees_of_freedom, 1 - alpha)) ** 2
        / degrees_of_freedom
    )
    factor = math.sqrt(k + math.sqrt(k * k - 1))
    return ratio, (ratio / factor, ratio * factor)


def estimate_required_seeds(
    differences: Sequence[Difference],
    confidence: float = DEFAULT_CONFIDENCE,
    power: float = DEFAULT_POWER,
) -> int | None:
    """Power analysis: the seed count that gives a verdict with probability `power`.

    It uses the observed standard deviations. True differences are assumed to be zero, unless an
    adjusted interval excludes zero or that many seeds have run already: then the observed ones are
    used. Tests are treated as independent, which overestimates the count.
    """
    estimated = [
        difference
        for difference in differences
        if difference.adjusted_interval and difference.sd is not None
    ]
    if not estimated:
        return None
    seed_counts = np.arange(MIN_PAIR_COUNT, MAX_SEED_COUNT + 1)[:, None]
    offsets, margins, sds = np.array(
        [(difference.mean, difference.margin, difference.sd) for difference in estimated], float
    ).T
    standard_errors = np.maximum(sds, 1e-12) / np.sqrt(seed_counts)
    alpha = (1 - confidence) / 2
    t = stdtrit(seed_counts - 1, 1 - alpha)
    adjusted_t = stdtrit(seed_counts - 1, 1 - alpha / len(differences))
    current_seed_count = min(difference.pairs for difference in estimated)

    def find_sufficient_counts(offset: Array) -> Array:
        p_equivalent = (
            ndtr((margins - offset) / standard_errors - t)
            + ndtr((margins + offset) / standard_errors - t)
            - 1
        )
        p_different = ndtr((offset - margins) / standard_errors - adjusted_t)
        p_verdict = np.maximum(p_equivalent, 0).prod(axis=1) + 1 - (1 - p_different).prod(axis=1)
        return np.asarray(seed_counts[p_verdict >= power, 0])

    excludes_zero = [
        bool(difference.adjusted_interval and math.prod(difference.adjusted_interval) > 0)
        for difference in estimated
    ]
    sufficient_counts = find_sufficient_counts(np.abs(offsets) * excludes_zero)
    if len(sufficient_counts) and sufficient_counts[0] <= current_seed_count:
        sufficient_counts = find_sufficient_counts(np.abs(offsets))
    return (
        max(int(sufficient_counts[0]), current_seed_count + 1) if len(sufficient_counts) else None
    )
