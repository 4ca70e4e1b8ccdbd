"""Fit the calibration of p(z) to the probability integral transform (PIT) of held-out rows."""

import math
from dataclasses import replace

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.methods.density_calibration import (
    MAX_BIN_COUNT,
    TERM_COUNT,
    PdfCalibration,
    compute_basis,
)
from pzbench.common.methods.protocols import Prediction

_MIN_ROWS = 30
# Bins are subdivided until the sharpest quarter of the p(z) has a sigma of this many.
_MIN_SIGMA_IN_BINS = 2.5
# Even a broad p(z) has steep sides, so halving its bins lowers the CDE loss.
_MIN_SUBDIVISIONS = 2


def fit_pdf_calibration(
    pit: Array, sharpness: Array, weights: Array, bin_count: int, prior: PdfCalibration | None
) -> PdfCalibration | None:
    """Return `prior`, or else the identity, corrected by as much as the rows give evidence for.

    The basis is orthonormal, so a term's coefficient is its expected value at the `pit`. That is
    regressed on `sharpness`. `bin_count` is the network's.
    """
    if len(pit) < _MIN_ROWS:
        return prior
    initial = prior or _build_identity(sharpness)
    positions, weights = initial.normalize_sharpness(sharpness), weights / weights.sum()
    residuals = compute_basis(pit) - initial.interpolate_coefficients(positions)
    mean_position = weights @ positions
    deviations = positions - mean_position
    # The constant keeps the slope small if all rows have nearly the same sharpness.
    slope_weights = weights * deviations / (weights @ deviations**2 + 1e-3)
    offsets = _estimate_with_shrinkage(weights, residuals)
    slopes = _estimate_with_shrinkage(slope_weights, residuals - offsets)
    corrections = offsets + np.outer(np.array([0, 1]) - mean_position, slopes)
    broad, sharp = (initial.coefficients + corrections).round(4).tolist()
    fitted = initial.model_copy(update={"coefficients": (broad, sharp)})
    if prior:  # whose bins stay, so that the outputs keep their columns
        return fitted
    subdivisions = _choose_subdivisions(fitted, sharpness, bin_count)
    return fitted.model_copy(update={"subdivisions": subdivisions})


def match_sharpness(out_of_fold: Prediction, final: Prediction) -> Prediction:
    """Return `out_of_fold` with the PIT that it would have if its p(z) were as sharp as `final`'s.

    Both are of the same rows. The final model has trained on them, so its own PIT would be biased.
    Averaging and distillation make its p(z) wider than a fold's, and its errors no larger.
    """
    from scipy.special import ndtr, ndtri

    pit, sharpness = out_of_fold.pit, out_of_fold.sharpness
    if pit is None or sharpness is None or final.sharpness is None or not len(pit):
        return out_of_fold
    ratio = np.median(final.sharpness / sharpness)
    # Exact for a Gaussian p(z), whose sharpness is inversely proportional to its sigma.
    scaled_pit = ndtr(ratio * ndtri(pit.clip(0, 1)))
    return replace(out_of_fold, pit=scaled_pit, sharpness=ratio * sharpness)


def _choose_subdivisions(calibration: PdfCalibration, sharpness: Array, bin_count: int) -> int:
    calibrated_sharpness = sharpness * calibration.compute_sharpening(sharpness)
    sigma_in_bins = 1 / (2 * math.sqrt(math.pi) * np.quantile(calibrated_sharpness, 0.75))
    subdivisions = max(math.ceil(_MIN_SIGMA_IN_BINS / sigma_in_bins), _MIN_SUBDIVISIONS)
    return min(subdivisions, MAX_BIN_COUNT // bin_count)


def _build_identity(sharpness: Array) -> PdfCalibration:
    # From moments, since a quantile would be one galaxy's value.
    bounds = sharpness.mean(dtype=float) + np.array([-2, 2]) * sharpness.std()
    return PdfCalibration(
        subdivisions=1,
        sharpness_range=tuple(bounds.clip(0, 1).round(4).tolist()),
        coefficients=([0] * TERM_COUNT, [0] * TERM_COUNT),
    )


def _estimate_with_shrinkage(weights: Array, values: Array) -> Array:
    """Return each term's weighted sum, shrunk to 0 unless it is well above its standard error.

    A term of higher degree needs more evidence, as it is more likely to be noise.
    """
    estimates, variances = weights @ values, weights**2 @ values**2
    penalties = 2 + np.arange(TERM_COUNT)
    return np.asarray(estimates * (1 - penalties * variances / (estimates**2 + 1e-30)).clip(0))
