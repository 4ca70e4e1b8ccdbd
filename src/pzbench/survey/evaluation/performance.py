"""A model's metrics on galaxies with known redshifts, and the effect of its cut."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from pydantic import Field

from pzbench.common.arrays import Array
from pzbench.common.galaxies.values import Status
from pzbench.common.metrics.curves import (
    Z_EDGES,
    RedshiftMap,
    compute_bin_indices,
    compute_roc_curve,
)
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.metrics.rates import (
    METRICS,
    Masks,
    build_class_masks,
    compute_metrics_from_masks,
    compute_upper_bound,
)
from pzbench.common.metrics.weighted import (
    compute_effective_counts,
    compute_effective_sample_size,
    compute_weight_moments,
)
from pzbench.common.stored import FrozenModel
from pzbench.survey.calibration.platt import Calibration
from pzbench.survey.calibration.scored_sample import ScoredSample

_SCORE_EDGES = 0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.75, 1
_RESAMPLE_COUNT, _MAX_RESAMPLE_ROWS = 200, 20_000
# A bootstrap of fewer galaxies, or COs, underestimates the uncertainty.
MIN_BOOTSTRAP_ROWS, _MIN_BOOTSTRAP_COS = 30, 10
_CO_DEPENDENT_METRICS = ("auc", "pr_auc", "no_lost_at_half")


class Estimate(FrozenModel):
    """A value with a 95% confidence interval: Clopper-Pearson for a ratio, otherwise bootstrap.

    A ratio is `count` / `of`. With weights, the value and the interval are weighted, and the counts
    are not.
    """

    value: float | None
    interval: tuple[float, float] | None = None
    count: int | None = None
    of: int | None = None


class Bin(FrozenModel):
    low: float
    high: float
    galaxies: int


class FlagBin(Bin):
    flagged: Estimate
    co_flagged: Estimate
    no_flagged: Estimate


class PhotozBin(Bin):
    """The bias of the bin's mean redshift is mean(z_phot) - mean(z_spec)."""

    kept: Estimate
    bias_before: float | None
    bias_after: float | None


class ReliabilityBin(Bin):
    mean_score: float
    co_rate: Estimate


class SampleMetadata(FrozenModel):
    """The description of a catalog that a model is measured on."""

    catalog: str
    simulated: bool = False
    excluded: dict[str, int]
    unobserved: dict[str, int]
    training_rows: int  # about how many of the galaxies the model was trained on
    magnitude_band: str
    failed_spectra: int | None = None  # distinct, with usable photometry; None before format 4
    repeats_trained_on: int = 0  # rows that repeat a galaxy, and count in training alone


class Performance(SampleMetadata):
    """Unsupported galaxies count as neither flagged nor kept."""

    # The figures are estimates unless they are from held-out rows, and without weights.
    basis: Literal["held out", "cross-fitted", "calibration"] = "held out"
    weighted_to: str | None = None
    galaxies: int
    imputed: int
    out_of_range: int
    partial: int = 0
    unsupported: Estimate | None = None
    metrics: dict[str, Estimate]
    share_kept: Estimate
    by_redshift: list[FlagBin]
    by_magnitude: list[FlagBin]
    by_photoz: list[PhotozBin]
    reliability: list[ReliabilityBin]
    # For figures, and neither stored in a model nor printed as JSON.
    roc: dict[float, float] = Field(default={}, exclude=True)
    redshift_map: RedshiftMap | None = Field(default=None, exclude=True)


def stack_estimates(estimates: Iterable[Estimate | None]) -> Array:
    """Return three rows: values, lower bounds and upper bounds, with NaN where undefined."""
    rows = [
        (estimate.value, *(estimate.interval or (None, None))) if estimate else (None, None, None)
        for estimate in estimates
    ]
    return np.array(rows, float).reshape(-1, 3).T


def estimate_rate(hits: Array, population: Array, weights: Array | None = None) -> Estimate:
    """Estimate the weighted fraction of the mask `population` that is in the mask `hits`."""
    hits = hits & population
    hit_count, population_count = int(np.count_nonzero(hits)), int(np.count_nonzero(population))
    count, total = np.array([hit_count, population_count])
    if weights is not None:
        count, total = compute_effective_counts(
            compute_weight_moments(weights[hits]).sum(axis=1),
            compute_weight_moments(weights[population]).sum(axis=1),
        )
    if not total:
        return Estimate(value=None, count=0, of=0)
    interval = _compute_binomial_interval(float(count), float(total))
    return Estimate(
        value=float(count / total), interval=interval, count=hit_count, of=population_count
    )


def _compute_binomial_interval(count: float, total: float) -> tuple[float, float]:
    return float(1 - compute_upper_bound(total - count, total, 0.975)), float(
        compute_upper_bound(count, total, 0.975)
    )


def compute_performance_fields(
    criteria: OutlierCriteria,
    sample: ScoredSample,
    calibration: Calibration,
    exceeds_threshold: Array,
    weights: Array | None = None,
) -> dict[str, object]:
    """Return the fields of `Performance` that `SampleMetadata` lacks."""
    z_phot = sample.z_phot
    redshift = sample.redshift
    score = calibration.compute_probability(sample.score)
    flagged = exceeds_threshold & sample.supported
    masks = build_class_masks(sample.co, sample.no, redshift, flagged, sample.supported & ~flagged)
    row_weights = np.broadcast_to(1.0, len(sample)) if weights is None else weights
    has_redshifts = not np.isnan(redshift).any()

    def estimate_fraction(
        numerator: str, denominator: str, indices: Array | slice = slice(None)
    ) -> Estimate:
        selected_weights = None if weights is None else weights[indices]
        return estimate_rate(
            masks[numerator][indices], masks[denominator][indices], selected_weights
        )

    def compute_bias(indices: Array) -> float | None:
        return compute_mean(z_phot[indices].astype(np.float64) - redshift[indices], indices)

    def compute_mean(values: Array, indices: Array) -> float | None:
        average = (
            np.average(values, weights=row_weights[indices])
            if row_weights[indices].any()
            else np.nan
        )
        return None if np.isnan(average) else float(average)

    def build_flag_bins(values: Array, edges: Sequence[float]) -> list[FlagBin]:
        return [
            FlagBin(
                **bin_fields,
                flagged=estimate_fraction("flagged", "galaxies", indices),
                co_flagged=estimate_fraction("flagged", "co", indices),
                no_flagged=estimate_fraction("flagged", "no", indices),
            )
            for bin_fields, indices in _iter_occupied_bins(values, edges)
        ]

    max_magnitude = np.floor(sample.magnitude.max())
    magnitude_edges = np.arange(np.floor(sample.magnitude.min()), max_magnitude + 2).tolist()
    has_figures = has_redshifts and weights is None
    thread_pool = ThreadPoolExecutor(1)
    metrics = thread_pool.submit(_estimate_metrics, masks, (z_phot, redshift, score), row_weights)
    thread_pool.shutdown(wait=False)
    return {
        "galaxies": len(sample),
        "imputed": int((sample.status == Status.IMPUTED).sum()),
        "out_of_range": int((sample.status == Status.OUT_OF_RANGE).sum()),
        "partial": int((sample.status == Status.PARTIAL).sum()),
        "unsupported": estimate_rate(~sample.supported, masks["galaxies"], weights),
        "roc": compute_roc_curve(criteria, z_phot, redshift, score) if has_figures else {},
        "redshift_map": RedshiftMap.from_redshifts(z_phot, redshift) if has_figures else None,
        "share_kept": estimate_fraction("kept", "galaxies"),
        "by_redshift": build_flag_bins(redshift, Z_EDGES) if has_redshifts else [],
        "by_magnitude": build_flag_bins(sample.magnitude, magnitude_edges),
        "by_photoz": [
            PhotozBin(
                **bin_fields,
                kept=estimate_fraction("kept", "galaxies", indices),
                bias_before=compute_bias(indices),
                bias_after=compute_bias(indices[masks["kept"][indices]]),
            )
            for bin_fields, indices in _iter_occupied_bins(z_phot, Z_EDGES)
        ],
        "reliability": [
            ReliabilityBin(
                **bin_fields,
                mean_score=mean_score,
                co_rate=estimate_fraction("co", "galaxies", indices),
            )
            for bin_fields, indices in _iter_occupied_bins(score, _SCORE_EDGES)
            if (mean_score := compute_mean(score[indices], indices)) is not None
        ],
        "metrics": metrics.result(),  # last, so that the bootstrap runs beside the rest
    }


def _iter_occupied_bins(
    values: Array, edges: Sequence[float]
) -> Iterator[tuple[dict[str, Any], Array]]:
    """Yield each bin's fields and row indices. The last bin includes the overflow."""
    bin_indices = compute_bin_indices(values, edges)
    for index, (low, high) in enumerate(pairwise(edges)):
        if len(row_indices := np.flatnonzero(bin_indices == index)):
            yield {"low": low, "high": high, "galaxies": len(row_indices)}, row_indices


def _estimate_metrics(
    masks: Masks, columns: Sequence[Array], weights: Array
) -> dict[str, Estimate]:
    # One bit per mask, so that resampling reads one array for them all.
    mask_bits = sum(mask.astype(np.uint16) << bit for bit, mask in enumerate(masks.values()))

    def compute_metrics(indices: Array) -> dict[str, float | None]:
        bits = np.asarray(mask_bits)[indices]
        resampled_masks = {name: bits & (1 << bit) > 0 for bit, name in enumerate(masks)}
        return compute_metrics_from_masks(
            resampled_masks, *(column[indices] for column in columns)
        )[0]

    effective_size, rng = compute_effective_sample_size(weights), np.random.default_rng(0)
    population: Array | int = len(weights)
    if is_weighted := bool(np.ptp(weights)):
        # Systematic resampling, so that counts are proportional to weights.
        positions, cumulative_weights = np.arange(4 * len(weights)) + 0.5, weights.cumsum()
        population = np.searchsorted(
            cumulative_weights, positions * cumulative_weights[-1] / len(positions)
        )
        values = compute_metrics(np.asarray(population))
    else:
        values = compute_metrics_from_masks(masks, *columns)[0]
    effective_co_count = compute_effective_sample_size(weights[masks["co"]])
    # An m-out-of-n bootstrap, for speed on large catalogs; its spread is rescaled to n.
    resample_size = min(round(effective_size), _MAX_RESAMPLE_ROWS)
    resampled = [
        compute_metrics(rng.choice(population, resample_size)) for _ in range(_RESAMPLE_COUNT)
    ]
    estimates = {}
    for name, metric in METRICS.items():
        value = values[name]
        replicates = [replicate for sample in resampled if (replicate := sample[name]) is not None]
        is_too_small = effective_size < MIN_BOOTSTRAP_ROWS or (
            name in _CO_DEPENDENT_METRICS and effective_co_count < _MIN_BOOTSTRAP_COS
        )
        if metric.ratio:
            estimates[name] = estimate_rate(
                masks[metric.ratio[0]], masks[metric.ratio[1]], weights if is_weighted else None
            )
        elif value is None or not replicates or is_too_small:
            estimates[name] = Estimate(value=value)
        else:
            low, high = value + (np.quantile(replicates, [0.025, 0.975]) - value) * np.sqrt(
                resample_size / effective_size
            )
            if (
                metric.is_fraction
            ):  # at least as wide as the binomial interval, even for a count of 0
                total = (
                    compute_effective_sample_size(weights[masks["no"]])
                    if name == "no_lost_at_half"
                    else 0.9 * effective_size
                )
                binomial_interval = _compute_binomial_interval(value * total, total)
                low = max(0, min(low, binomial_interval[0]))
                high = min(1, max(high, binomial_interval[1]))
            estimates[name] = Estimate(value=value, interval=(float(low), float(high)))
    return estimates
