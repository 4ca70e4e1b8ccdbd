"""Redshift bins of equal width in log(1 + z): soft labels, and statistics of a binned p(z)."""

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.methods.density_cdf import BinnedCdf
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.network import BLOCK_ROWS

# Logits are kept in a range whose exponentials neither overflow nor become denormal, and slow.
_LOGIT_RANGE = -30, 50
# A local maximum with less probability is noise.
_MIN_PEAK_PROBABILITY = 1e-3


class RedshiftBins:
    """A grid of bins. The densities that it takes are (rows, bins)."""

    def __init__(self, bin_count: int, width: float, outlier_criteria: OutlierCriteria) -> None:
        self.bin_count, self.width, self.outlier_criteria = bin_count, width, outlier_criteria
        self.edges = np.expm1(width * np.arange(bin_count + 1))
        self.ones = np.ones(self.bin_count, np.float32)
        # NumPy's maximum is vectorised against an array, and not against a scalar.
        self.min_logits = np.full(BLOCK_ROWS // 16 * bin_count, _LOGIT_RANGE[0], np.float32)
        # The gain of estimating one bin (column) when the redshift is in another (row): a sum of
        # rewards for not being an outlier, for being very close, and for not being a CO.
        log_centres = (np.arange(self.bin_count) + 0.5) * self.width
        offset, centres = log_centres - log_centres[:, None], np.expm1(log_centres)
        distance_to_limit = np.minimum(
            np.log1p(outlier_criteria.limit) - offset, offset - np.log1p(-outlier_criteria.limit)
        )
        non_outlier_reward = np.clip(distance_to_limit / self.width + 0.5, 0, 1)
        proximity_reward = np.maximum(0, 1 - np.abs(offset) / 0.05)
        non_co_reward = ~outlier_criteria.is_co(centres, centres[:, None])
        gain = non_outlier_reward + 0.6 * proximity_reward + 0.5 * non_co_reward
        self.gain = gain.astype(np.float32)
        self.centres = centres
        self.is_outlier_pair = ~outlier_criteria.is_no(centres[:, None], centres)
        self.non_outlier_ranges = self.to_bin_coordinates(
            outlier_criteria.compute_redshift_ranges(centres)[2:]
        )

    def to_bin_coordinates(self, redshift: Array) -> Array:
        """Return `redshift` in units of bins, clipped to the grid."""
        return np.asarray(
            np.minimum(np.log(1 + np.maximum(redshift, 0)) / self.width, self.bin_count)
        )

    def compute_soft_labels(self, redshift: Array, smoothing: float) -> Array:
        """Return each bin's mass of a Gaussian at `redshift` that is `smoothing` bins wide."""
        from scipy.special import ndtr

        centres = np.minimum(np.log1p(redshift, dtype=np.float32) / self.width, self.bin_count)
        edges = np.arange(self.bin_count + 1, dtype=np.float32)
        labels = np.empty((len(centres), self.bin_count), np.float32)
        for start in range(0, len(centres), BLOCK_ROWS):  # in blocks, to limit memory
            rows = slice(start, start + BLOCK_ROWS)
            masses = np.diff(ndtr((edges - centres[rows, None]) / smoothing), axis=1)
            masses[masses < 1e-6] = 0
            labels[rows] = masses / masses.sum(axis=1, keepdims=True)
        return labels

    def apply_softmax(self, logits: Array, total: float) -> Array:
        """Replace `logits`, which has `BLOCK_ROWS` rows, with their softmax times `total`."""
        if logits.max() > (high := _LOGIT_RANGE[1]):
            logits -= np.maximum(logits.max(axis=1, keepdims=True) - high, 0)
        segments = logits.reshape(-1, len(self.min_logits))
        np.maximum(segments, self.min_logits, out=segments)
        np.exp(logits, out=logits)
        logits *= (total / (logits @ self.ones))[:, None]
        return logits

    def estimate_photoz(self, pdf: Array) -> Array:
        """Return the redshift of highest expected gain, interpolated between bins by a parabola."""
        gain = pdf @ self.gain
        best_bin = gain.argmax(axis=1).clip(1, self.bin_count - 2)
        flat_indices = best_bin + np.arange(0, gain.size, self.bin_count)
        left, centre, right = gain.take(flat_indices + np.array([[-1], [0], [1]]))
        shift = (right - left) / np.maximum(2 * (2 * centre - left - right), 1e-12)
        return np.asarray(np.expm1(self.width * (best_bin + 0.5 + shift.clip(-1, 1))), np.float32)


class BinnedDensities:
    """The p(z) of a block of galaxies, with their photo-z."""

    def __init__(self, bins: RedshiftBins, pdf: Array, z_phot: Array) -> None:
        self.bins, self.pdf, self.z_phot = bins, pdf, z_phot
        self.cdf = BinnedCdf(pdf)
        self.cdf_at_range_bounds = self.cdf.interpolate(
            bins.to_bin_coordinates(bins.outlier_criteria.compute_redshift_ranges(z_phot))
        )

    def compute_log_odds(self, *outlier_weights: float) -> list[Array]:
        """Return log(P(CO) / (P(NO) + weight x P(non-catastrophic outlier))) for each weight.

        Weight 1 gives the true log odds of a CO. A lower weight makes flagging a non-catastrophic
        outlier cost less than flagging an NO.
        """
        cdf = self.cdf_at_range_bounds
        p_not_co, p_non_outlier = np.clip(cdf[::2] - cdf[1::2], 0, 1)
        denominators = (
            p_non_outlier + weight * np.maximum(p_not_co - p_non_outlier, 0)
            for weight in outlier_weights
        )
        return [
            np.log((1 - p_not_co + 1e-6) / (denominator + 1e-6)).astype(np.float32)
            for denominator in denominators
        ]

    def compute_quantiles(self, probabilities: Array) -> Array:
        """Return (quantiles, rows), for `probabilities` of shape (quantiles, 1)."""
        flat_indices = self.cdf.find_bins(probabilities)
        fractions = (probabilities - self.cdf.take(flat_indices)) / self.pdf.take(flat_indices)
        bin_coordinates = flat_indices - self.cdf.row_offsets + fractions
        return np.asarray(np.expm1(self.bins.width * bin_coordinates))

    def find_second_peak(self) -> tuple[Array, Array]:
        """Return the redshift and probability of the highest peak that makes `z_phot` an outlier.

        The redshift is NaN if there is no such peak. The probability is that of redshifts for which
        the peak is not an outlier and `z_phot` is one.
        """
        bins, flat = self.bins, self.pdf.ravel()
        photoz_bin = np.minimum(
            bins.to_bin_coordinates(self.z_phot).astype(int), bins.bin_count - 1
        )
        # On the flat array, so that each comparison is one pass over contiguous memory.
        is_rising = np.ones(len(flat) + 1, bool)
        is_peak = bins.is_outlier_pair.take(photoz_bin, axis=0)
        np.greater(flat[1:], flat[:-1], out=is_rising[1:-1])
        is_rising[:: bins.bin_count] = True  # so the first bin can be a peak, and the last cannot
        is_peak &= (is_rising[:-1] > is_rising[1:]).reshape(is_peak.shape)
        heights = is_peak.view(np.uint8).astype(np.float32)  # faster than an implicit cast
        heights *= self.pdf
        index = heights.argmax(axis=1)
        # The CDF at the bounds of the non-outlier ranges of the peak and of the photo-z.
        peak_high, peak_low = self.cdf.interpolate(bins.non_outlier_ranges.take(index, axis=1))
        photoz_high, photoz_low = self.cdf_at_range_bounds[2:]
        overlap = np.minimum(peak_high, photoz_high) - np.maximum(peak_low, photoz_low)
        probability = peak_high - peak_low - np.maximum(overlap, 0)
        has_peak = (heights.take(index + self.cdf.row_offsets) > 0) & (
            probability >= _MIN_PEAK_PROBABILITY
        )
        return np.where(has_peak, bins.centres[index], np.nan), np.where(has_peak, probability, 0)
