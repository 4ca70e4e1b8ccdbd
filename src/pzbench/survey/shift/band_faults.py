"""Faults of whole columns that no `PhotometricTransfer` describes: copied and swapped bands."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.galaxies.scaling import Scaling
from pzbench.common.galaxies.values import Galaxies
from pzbench.survey.shift.masked_gaussians import MaskedGaussians, MaskedRows
from pzbench.survey.shift.reference import Components, PhotometryReference, measure_magnitudes
from pzbench.survey.shift.transfer import PhotometricTransfer
from pzbench.survey.shift.transfer_estimation import Comparison, is_significant_gain, select_overlap
from pzbench.survey.shift.transfer_likelihood import TransferLikelihood

_MIN_COMPARED_ROWS, _RANKING_ROWS, _FITTED_ROWS, _MAX_SWAPS = 10, 200, 1000, 100
# A band is a copy if this fraction of its differences from another are this close to constant.
_COPIED_FRACTION, _COPY_TOLERANCE = 0.8, 0.002
# A copy with added noise is tested for if a colour's scatter is below this fraction of training's.
_MAX_COPY_SCATTER_RATIO, _SIGMA_PER_MAD, _MIN_NOISY_COPY_ROWS = 0.5, 1.4826, 100


def detect_copied_band(scaling: Scaling, sample: Galaxies, bands: Sequence[str]) -> str | None:
    """Describe a band that repeats another, with or without an offset, unlike in training."""
    with np.errstate(all="ignore"):
        magnitudes = -2.5 * np.log10(sample.photometry) if scaling.softening else sample.photometry
    is_measured = sample.detected & np.isfinite(magnitudes)
    for first, second in _list_band_pairs(len(bands)):
        rows = np.flatnonzero(is_measured[:, first] & is_measured[:, second])[:_RANKING_ROWS]
        # Repeated rows would have a constant difference too.
        values, indices = np.unique(magnitudes[rows, first], return_index=True)
        if len(values) < _MIN_COMPARED_ROWS:
            continue
        differences = magnitudes[rows, second][indices] - values
        deviations = np.abs(differences - np.median(differences))
        if np.mean(deviations < _COPY_TOLERANCE) <= _COPIED_FRACTION:
            continue
        if not _is_copied_in_training(scaling, first, second):
            return _describe_copy(bands[first], bands[second])
    return None


def detect_noisy_copy(
    reference: PhotometryReference,
    scaling: Scaling,
    sample: Galaxies,
    bands: Sequence[str],
    transfer: PhotometricTransfer,
) -> str | None:
    """Describe a band that is another plus noise, if that fits better than `transfer`."""
    components, offsets = reference.build_components(), np.array(transfer.offsets)
    magnitudes = measure_magnitudes(sample, scaling)[:_FITTED_ROWS]
    _, covariance = components.compute_moments()
    for first in range(len(bands) - 1):
        pair = [first, first + 1]
        values = magnitudes[~np.isnan(magnitudes[:, pair]).any(axis=1)]
        if len(values) < _MIN_NOISY_COPY_ROWS:
            continue
        colours = values[:, first + 1] - values[:, first]
        median = np.median(colours)
        scatter = max(_SIGMA_PER_MAD * np.median(np.abs(colours - median)), _COPY_TOLERANCE)
        training_scatter = np.sqrt([1, -1] @ covariance[np.ix_(pair, pair)] @ [1, -1])
        if scatter > _MAX_COPY_SCATTER_RATIO * training_scatter:
            continue
        for source, copy, shift in (first, first + 1, median), (first + 1, first, -median):
            if any(
                _compute_colour_information(components, values - correction, source, copy) > 0
                for correction in (0, offsets)
            ):
                continue
            order = np.where(np.arange(len(bands)) == copy, source, np.arange(len(bands)))
            copied = Components(
                components.weights,
                components.means[:, order],
                components.covariances[:, order][:, :, order],
            )
            copied.means[:, copy] += shift
            copied.covariances[:, copy, copy] += scatter**2
            after = TransferLikelihood(copied, scaling, values).evaluate_offsets(0 * offsets)
            if is_significant_gain(
                after, Comparison.fit(components, scaling, values, offsets).best
            ):
                return _describe_copy(bands[first], bands[first + 1])
    return None


def detect_swapped_bands(
    reference: PhotometryReference,
    scaling: Scaling,
    sample: Galaxies,
    bands: Sequence[str],
    transfer: PhotometricTransfer,
) -> str | None:
    """Describe a reordering of the bands that fits better than the estimated `transfer`."""
    components, order = reference.build_components(), np.arange(len(bands))
    offsets = np.zeros(len(bands))
    candidates = {"the bands seem to be in reverse order": order[::-1]} if len(bands) > 3 else {}
    for first, second in _list_band_pairs(len(bands))[:_MAX_SWAPS]:
        swapped = np.select([order == first, order == second], [second, first], order)
        candidates[f"{bands[first]!r} and {bands[second]!r} seem to be swapped"] = swapped

    def reorder_bands(galaxies: Galaxies, band_order: Array) -> Array:
        values = galaxies.photometry[:, band_order], galaxies.detected[:, band_order]
        return measure_magnitudes(
            replace(galaxies, photometry=values[0], detected=values[1]), scaling
        )

    def select_rows(band_order: Array, count: int) -> Galaxies:
        rows = select_overlap(components, scaling, reorder_bands(sample, band_order), offsets)
        return sample.take((np.arange(len(sample)) if rows is None else rows)[:count])

    def compute_gain(band_order: Array) -> float:
        galaxies = select_rows(band_order, _RANKING_ROWS)
        after, before = (
            TransferLikelihood(components, scaling, reorder_bands(galaxies, indices))
            .evaluate_offsets(offsets)
            .log_likelihood
            for indices in (band_order, order)
        )
        return after - before

    gains = {cause: compute_gain(band_order) for cause, band_order in candidates.items()}
    if max(gains.values(), default=0) <= 0:
        return None
    cause = max(gains, key=gains.__getitem__)
    # Both explanations are fitted to rows that both place within the training range.
    galaxies = select_rows(candidates[cause], len(sample))
    magnitudes, fitted_offsets = reorder_bands(galaxies, order), np.array(transfer.offsets)
    rows = select_overlap(components, scaling, magnitudes - fitted_offsets, offsets)
    rows = (np.arange(len(galaxies)) if rows is None else rows)[:_FITTED_ROWS]
    swapped_magnitudes = reorder_bands(galaxies.take(rows), candidates[cause])
    after = Comparison.fit(components, scaling, swapped_magnitudes, offsets).best
    before = Comparison.fit(components, scaling, magnitudes[rows], fitted_offsets).best
    if is_significant_gain(after, before):
        return f"{cause}. Check `bands`, and the column names"
    return None


def _compute_colour_information(
    components: Components, magnitudes: Array, source: int, copy: int
) -> float:
    """Return the mean pointwise mutual information of `copy` - `source` and the other bands.

    A narrow cut in that colour leaves it positive. A copy makes it negative, since the colour no
    longer follows the other bands.
    """
    from scipy.special import logsumexp

    is_colour = np.arange(magnitudes.shape[1]) == copy
    transform = np.eye(len(is_colour))
    transform[copy, source] = -1
    means = components.means @ transform.T
    covariances = transform @ components.covariances @ transform.T
    values = magnitudes - is_colour * magnitudes[:, [source]]

    def compute_log_density(is_included: Array | bool) -> float:
        rows = MaskedRows.from_values(np.where(is_included, values, np.nan))
        gaussians = MaskedGaussians(rows, means, covariances)
        return float(
            logsumexp(gaussians.compute_log_densities(np.log(components.weights)), 1).mean()
        )

    return compute_log_density(True) - sum(map(compute_log_density, (is_colour, ~is_colour)))


def _describe_copy(first_band: str, second_band: str) -> str:
    return (
        f"one of {first_band!r} and {second_band!r} seems to be a copy of the other. "
        "Restore the column, or fit a model without it"
    )


def _is_copied_in_training(scaling: Scaling, first: int, second: int) -> bool:
    if scaling.gaps is None:
        return scaling.limit[first] == scaling.limit[second]
    covariance = np.array(scaling.gaps.covariance)[np.ix_([first, second], [first, second])]
    return bool([1, -1] @ covariance @ [1, -1] < (5 * _COPY_TOLERANCE) ** 2)


def _list_band_pairs(band_count: int) -> list[tuple[int, int]]:
    """Neighbours come first."""
    return sorted(combinations(range(band_count), 2), key=lambda pair: pair[1] - pair[0])
