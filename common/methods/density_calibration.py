"""A calibrated p(z): a smooth CDF on finer bins, passed through a monotone map."""

from typing import Annotated

import numpy as np
from pydantic import Field

from pzbench.common.arrays import Array
from pzbench.common.methods.density_cdf import BinnedCdf
from pzbench.common.stored import FrozenModel, UnitInterval

INTERVAL_QUANTILES = np.array([[0.15866], [0.84134]], np.float32)  # the central 68%
# Where `Density.predict` looks for a `PdfCalibration` in its state. A model stores it in its card.
CALIBRATION_KEY = "pdf_calibration"
TERM_COUNT, MAX_BIN_COUNT = 6, 400
# The maps are tabulated, as piecewise linear functions.
_MAP_COUNT, _SEGMENT_COUNT = 32, 64
# Calibration multiplies a probability by at least about this much, so no peak disappears.
_MIN_SLOPE = 0.2
# float32 cannot resolve a smaller step of a CDF near 1, but no redshift is impossible.
_MIN_PROBABILITY = 1e-12
_CACHED_ROWS = 256  # so that the temporary arrays of `compute_pdf` fit in the L2 cache

type _Coefficients = Annotated[list[float], Field(min_length=TERM_COUNT, max_length=TERM_COUNT)]


class PdfCalibration(FrozenModel):
    """Maps a CDF F(z) to G(F(z)), where G is the CDF of the held-out galaxies' PIT values.

    The density of G is 1 plus a series of `compute_basis`. Label smoothing widens a sharp p(z)
    more than a broad one, so the coefficients are linear in `compute_sharpness`.
    """

    subdivisions: int = Field(ge=1, le=MAX_BIN_COUNT)  # calibrated bins per bin of the network
    sharpness_range: tuple[UnitInterval, UnitInterval]
    coefficients: tuple[_Coefficients, _Coefficients]  # at each end of that range

    def normalize_sharpness(self, sharpness: Array) -> Array:
        """Return the position in `sharpness_range`, from 0 to 1."""
        low, high = self.sharpness_range
        return np.asarray(((sharpness - low) / max(high - low, 1e-6)).clip(0, 1))

    def interpolate_coefficients(self, positions: Array) -> Array:
        """Return (positions, terms), for `positions` from `normalize_sharpness`."""
        broad, sharp = np.array(self.coefficients)
        return np.asarray(broad + positions[:, None] * (sharp - broad))

    def compute_sharpening(self, sharpness: Array) -> Array:
        """Return the factor by which each map raises `sharpness`: its mean squared slope."""
        coefficients = self.interpolate_coefficients(self.normalize_sharpness(sharpness))
        return np.asarray(1 + np.square(coefficients).sum(axis=1))


class PdfCalibrator:
    """Applies a `PdfCalibration` to p(z) whose bins are `bin_width` wide in log(1 + z)."""

    def __init__(self, calibration: PdfCalibration, bin_count: int, bin_width: float) -> None:
        self.calibration, subdivisions = calibration, calibration.subdivisions
        self.edges = np.expm1(bin_width * np.arange(bin_count * subdivisions + 1) / subdivisions)
        self._fractions = [index / subdivisions for index in range(1, subdivisions)]
        self._lower_edges, self._widths = (
            np.ascontiguousarray(values.reshape(bin_count, subdivisions).T, np.float32)
            for values in (self.edges[:-1], np.diff(self.edges))
        )

        knots = np.linspace(0, 1, _SEGMENT_COUNT + 1)
        coefficients = calibration.interpolate_coefficients(np.linspace(0, 1, _MAP_COUNT))
        slopes = 1 + coefficients @ compute_basis((knots[:-1] + knots[1:]) / 2).T
        slopes = slopes.clip(_MIN_SLOPE)
        slopes /= slopes.mean(axis=1, keepdims=True)
        maps = np.pad(slopes.cumsum(axis=1) / _SEGMENT_COUNT, [(0, 0), (1, 0)])
        self._slopes = slopes.astype(np.float32)
        self._intercepts = (maps[:, :-1] - slopes * knots[:-1]).astype(np.float32)
        # The uncalibrated probabilities that each map takes to the interval's: (2, maps).
        self._interval_levels = np.hstack(
            [np.interp(INTERVAL_QUANTILES, values, knots) for values in maps], dtype=np.float32
        )

    def select_maps(self, pdf: Array) -> Array:
        """Return the index of each row's map."""
        positions = self.calibration.normalize_sharpness(compute_sharpness(pdf))
        return np.asarray(positions * (_MAP_COUNT - 1) + 0.5, np.intp)

    def compute_pdf(self, cdf: BinnedCdf, map_indices: Array, out: Array) -> None:
        """Write the probability of each bin between `edges` to `out`."""
        lower_values, subdivisions = cdf.to_array(), self.calibration.subdivisions
        calibrated = np.ones((_CACHED_ROWS, len(self.edges)), np.float32)
        for start in range(0, len(out), _CACHED_ROWS):
            rows = slice(start, start + _CACHED_ROWS)
            pdf, lower = cdf.pdf[rows], lower_values[rows]
            densities = _compute_edge_densities(pdf) if self._fractions else ()
            inner = [lower + _integrate_bin(f, pdf, *densities) for f in self._fractions]
            block, block_maps = calibrated[: len(pdf)], map_indices[rows, None]
            for index, values in enumerate([lower, *inner]):
                block[:, index:-1:subdivisions] = self._apply_maps(values, block_maps)
            np.subtract(block[:, 1:], block[:, :-1], out=out[rows])
            out[rows].clip(_MIN_PROBABILITY, 1, out=out[rows])

    def compute_interval(self, cdf: BinnedCdf, map_indices: Array) -> Array:
        """Return the `INTERVAL_QUANTILES` of `compute_pdf`, from only the bins that hold them."""
        flat_indices = cdf.find_bins(self._interval_levels.take(map_indices, axis=1))
        lower, masses = cdf.take(flat_indices), cdf.pdf.take(flat_indices)
        densities = _take_edge_densities(cdf, flat_indices) if self._fractions else ()
        inner = [lower + _integrate_bin(f, masses, *densities) for f in self._fractions]
        calibrated = self._apply_maps(np.array([lower, *inner, lower + masses]), map_indices)
        steps = (calibrated[1:] - calibrated[:-1]).clip(_MIN_PROBABILITY, 1)
        covered_fractions = ((INTERVAL_QUANTILES - calibrated[:-1]) / steps).clip(0, 1)
        indices = flat_indices - cdf.row_offsets
        offsets = (covered_fractions * self._widths.take(indices, axis=1)).sum(axis=0)
        return np.asarray(self._lower_edges[0].take(indices) + offsets)

    def _apply_maps(self, probabilities: Array, map_indices: Array) -> Array:
        # Slightly less than the count, so that a probability of 1 is in the last segment.
        coordinates = probabilities * (_SEGMENT_COUNT - 0.01)
        coordinates += (_SEGMENT_COUNT * map_indices).astype(np.float32)
        segments = coordinates.astype(np.intp)
        values: Array = self._slopes.take(segments, mode="clip")
        values *= probabilities
        values += self._intercepts.take(segments, mode="clip")
        return values


def compute_basis(pit: Array) -> Array:
    """Return (rows, terms): Legendre polynomials from degree 1, orthonormal on [0, 1]."""
    polynomials = np.polynomial.legendre.legvander(2 * pit - 1, TERM_COUNT)
    return np.asarray(polynomials * np.sqrt(2 * np.arange(TERM_COUNT + 1) + 1))[:, 1:]


def compute_sharpness(pdf: Array) -> Array:
    """Return each row's sum of squares, which for a Gaussian is 0.28 / its sigma in bins."""
    # Unlike BLAS, einsum rounds a row in the same way at any index in the batch.
    return np.asarray(np.einsum("rb,rb->r", pdf, pdf))


def compute_smooth_pit(pdf: Array, edges: Array, redshift: Array) -> Array:
    """Return the smooth CDF at each `redshift`, before any map. It is NaN if that is NaN."""
    cdf, bin_count = BinnedCdf(pdf), pdf.shape[1]
    coordinates = np.interp(redshift, edges, np.arange(bin_count + 1))
    indices = np.minimum(np.nan_to_num(coordinates).astype(int), bin_count - 1)
    flat_indices = indices + cdf.row_offsets
    densities = _take_edge_densities(cdf, flat_indices)
    masses_in_bin = _integrate_bin(coordinates - indices, pdf.take(flat_indices), *densities)
    return np.asarray(cdf.take(flat_indices) + masses_in_bin)


def _compute_edge_densities(pdf: Array) -> tuple[Array, Array]:
    """Return the density at each bin's lower and upper edge. It is 0 at the ends of the grid."""
    masses, densities = pdf.ravel(), np.empty(pdf.size + 1, np.float32)
    densities[1:-1] = _compute_harmonic_mean(masses[:-1], masses[1:])
    densities[:: pdf.shape[1]] = 0
    return densities[:-1].reshape(pdf.shape), densities[1:].reshape(pdf.shape)


def _take_edge_densities(cdf: BinnedCdf, flat_indices: Array) -> tuple[Array, Array]:
    """`_compute_edge_densities` for only the bins at `flat_indices`."""
    pdf, indices = cdf.pdf, flat_indices - cdf.row_offsets
    previous, masses, following = (
        pdf.take(flat_indices + step, mode="clip") for step in (-1, 0, 1)
    )
    return (
        _compute_harmonic_mean(previous, masses) * (indices > 0),
        _compute_harmonic_mean(masses, following) * (indices < pdf.shape[1] - 1),
    )


def _compute_harmonic_mean(lower_masses: Array, upper_masses: Array) -> Array:
    """As the density between two bins, it keeps `_integrate_bin` monotone."""
    return np.asarray(2 * lower_masses * (upper_masses / (lower_masses + upper_masses)))


def _integrate_bin(
    fraction: float | Array, mass: Array, lower_density: Array, upper_density: Array
) -> Array:
    """Return the probability in the first `fraction` of a bin, by cubic Hermite interpolation."""
    return np.asarray(
        fraction**2 * (3 - 2 * fraction) * mass
        + fraction * (1 - fraction) ** 2 * lower_density
        - fraction**2 * (1 - fraction) * upper_density
    )
