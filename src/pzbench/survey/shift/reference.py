"""The training photometry, as the aggregates that another catalog is compared with."""

import warnings
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from pzbench.common.arrays import Array
from pzbench.common.galaxies.scaling import Scaling
from pzbench.common.galaxies.values import Galaxies
from pzbench.common.rng import derive_seed, shuffle_rows
from pzbench.common.stored import FrozenModel
from pzbench.survey.calibration.scored_sample import MIN_GROUP_SIZE
from pzbench.survey.shift.masked_gaussians import (
    MaskedGaussians,
    MaskedRows,
    compute_responsibilities,
)
from pzbench.survey.shift.support import Support
from pzbench.survey.shift.transfer import MAGNITUDES_PER_LOG_FLUX, convert_to_flux

_MAX_FITTED_ROWS, _MAX_COMPONENTS, _MAX_STORED_VALUES, _EM_ITERATIONS = 20_000, 64, 6000, 50
_MIN_VARIANCE = 1e-4  # in squared magnitudes
_ROWS_PER_PARAMETER, _MAX_ERROR_KNOTS = 6, 12
# Five points that approximate a standard Gaussian, with 86% of its variance.
_SLICE_NODES, _SLICE_WEIGHTS = np.array([-1.9, -0.9, 0, 0.9, 1.9]), np.array([1, 4, 6, 4, 1]) / 16


class Components(NamedTuple):
    """A Gaussian mixture of magnitudes. The first axis is the component's."""

    weights: Array
    means: Array
    covariances: Array

    def compute_moments(self) -> tuple[Array, Array]:
        """Return the mean and covariance of the whole mixture."""
        mean = self.weights @ self.means
        deviations = self.means - mean
        within = np.tensordot(self.weights, self.covariances, 1)
        return mean, within + (self.weights * deviations.T) @ deviations

    def reduce_noise(self) -> "Components":
        """Remove half of the most variance that independent noise in the bands could explain."""
        precisions = np.linalg.inv(self.covariances)
        variances = 1 / np.diagonal(precisions, 0, 1, 2)  # of each band, given the others
        normalized = precisions * np.sqrt(variances[:, :, None] * variances[:, None])
        noise = variances / np.linalg.eigvalsh(normalized)[:, -1:] / 2
        noise_covariances = noise[:, :, None] * np.eye(noise.shape[1])
        return self._replace(covariances=self.covariances - noise_covariances)

    def slice_by_brightness(self) -> "Components":
        """Split each component into narrower ones with the same total mean and covariance.

        Flux noise changes a magnitude less the brighter it is, so it varies within a wide one.
        """
        axes = self.covariances.sum(axis=2) / np.sqrt(self.covariances.sum(axis=(1, 2)))[:, None]
        explained = _SLICE_WEIGHTS @ _SLICE_NODES**2 * axes[:, :, None] * axes[:, None]
        return Components(
            np.outer(_SLICE_WEIGHTS, self.weights).ravel(),
            np.vstack([self.means + node * axes for node in _SLICE_NODES]),
            np.tile(self.covariances - explained, (len(_SLICE_NODES), 1, 1)),
        )


class ErrorCurve(FrozenModel):
    """A band's median log10 flux error, at the median magnitudes of equally large groups."""

    magnitudes: list[float]
    log_errors: list[float]
    # The 90th percentile of the errors over the curve, which is large if fields differ in depth.
    high_ratio: float = 1

    @classmethod
    def fit(cls, magnitudes: Array, log_errors: Array) -> Self | None:
        rows = np.flatnonzero(~np.isnan(magnitudes + log_errors))
        knot_count = min(_MAX_ERROR_KNOTS, len(rows) // (2 * MIN_GROUP_SIZE))
        if not knot_count:
            return None
        groups = np.array_split(rows[magnitudes[rows].argsort()], knot_count)
        curve = cls(
            magnitudes=[round(float(np.median(magnitudes[group])), 2) for group in groups],
            log_errors=[round(float(np.median(log_errors[group])), 2) for group in groups],
        )
        ratios = 10 ** log_errors[rows] / curve.compute_errors(magnitudes[rows])
        return curve.model_copy(update={"high_ratio": round(float(np.quantile(ratios, 0.9)), 1)})

    def compute_errors(self, magnitudes: Array) -> Array:
        return np.asarray(10 ** np.interp(magnitudes, self.magnitudes, self.log_errors))


class PhotometryReference(FrozenModel):
    """A Gaussian mixture of the magnitudes from `measure_magnitudes`, and the typical errors."""

    weights: list[float]
    means: list[list[float]]
    covariances: list[list[list[float]]]
    error_curves: list[ErrorCurve | None] = []  # noqa: RUF012  # one per error column

    @classmethod
    def fit(cls, galaxies: Galaxies, scaling: Scaling) -> Self:
        """Fit to distinct training `galaxies`. Missing values are marginalised, not imputed."""
        order = shuffle_rows(np.arange(len(galaxies)), derive_seed("reference"))
        galaxies = galaxies.take(order[:_MAX_FITTED_ROWS])
        magnitudes = measure_magnitudes(galaxies, scaling)
        log_errors = np.log10(measure_flux_errors(galaxies, scaling))
        with threadpool_limits(1):
            weights, means, covariances = _fit_mixture(
                magnitudes, scaling.build_inputs(galaxies).magnitudes.astype(float)
            )
        return cls(
            weights=weights.round(6).tolist(),
            means=means.round(4).tolist(),
            covariances=covariances.round(6).tolist(),
            error_curves=list(map(ErrorCurve.fit, magnitudes.T, log_errors.T)),
        )

    @classmethod
    def from_support(cls, support: Support, band_count: int, training_row_count: int) -> Self:
        """Convert the coarser mixture of format 3, whose coordinates are standardised colours."""
        bands, mixture = slice(band_count), support.mixture
        to_magnitudes = np.linalg.inv(_build_colour_matrix(band_count, 1))
        scale = np.array(support.scale[bands])
        means = np.array(mixture.means)[:, bands] * scale + support.centre[bands]
        roots = (to_magnitudes * scale) @ np.linalg.inv(mixture.whiteners)[:, bands]
        # It has many components for a small catalog, and so is more overfitted.
        counts = (training_row_count * np.array(mixture.weights) / 4).clip(MIN_GROUP_SIZE)
        return cls(
            weights=mixture.weights,
            means=(means @ to_magnitudes.T).tolist(),
            covariances=_inflate_covariances(roots @ roots.mT, counts).tolist(),
        )

    def build_components(self) -> Components:
        weights = np.array(self.weights)
        return Components(weights / weights.sum(), np.array(self.means), np.array(self.covariances))


def measure_magnitudes(galaxies: Galaxies, scaling: Scaling) -> Array:
    """Return the model's magnitudes, asinh for fluxes, with NaN where there is no detection."""
    magnitudes = replace(scaling, gaps=None).build_inputs(galaxies).magnitudes.astype(float)
    return np.where(galaxies.detected, magnitudes, np.nan)


def measure_flux_errors(galaxies: Galaxies, scaling: Scaling) -> Array:
    """Return one column per error column, with NaN where there is no detection or no error."""
    count = galaxies.error_column_count
    errors = 10 ** galaxies.compute_auxiliary_features()[:, :count]
    if scaling.softening is None:
        fluxes = convert_to_flux(measure_magnitudes(galaxies, scaling)[:, :count])
        errors *= fluxes / MAGNITUDES_PER_LOG_FLUX
    return np.where(galaxies.detected[:, :count], errors, np.nan)


def _build_colour_matrix(band_count: int, magnitude_weight: float) -> Array:
    """Map magnitudes to their weighted mean and the colours of adjacent bands."""
    mean_row = np.full(band_count, magnitude_weight / band_count)
    return np.vstack([mean_row, -np.diff(np.eye(band_count), axis=0)])


def _inflate_covariances(covariances: Array, counts: Array) -> Array:
    """New galaxies scatter more than the `counts` fitted ones, which would look like noise."""
    return np.asarray(covariances * (1 + (covariances.shape[1] + 3) / counts[:, None, None]))


def _fit_mixture(magnitudes: Array, imputed: Array) -> tuple[Array, Array, Array]:
    """Run expectation-maximisation, starting from k-means clusters of the `imputed` colours."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    rows = MaskedRows.from_values(magnitudes, pattern_factor=3)
    imputed = imputed[np.concatenate(rows.row_indices)]
    row_count, band_count = imputed.shape
    min_count, ridge = max(MIN_GROUP_SIZE, 2 * band_count), _MIN_VARIANCE * np.eye(band_count)
    max_components = min(_MAX_COMPONENTS, _MAX_STORED_VALUES // band_count**2)
    parameter_count = (band_count + 1) * (band_count + 2) // 2  # of one component
    affordable_count = row_count // (_ROWS_PER_PARAMETER * parameter_count)
    component_count = max(1, min(affordable_count, max_components))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        clusters = KMeans(component_count, max_iter=10, random_state=0).fit(
            imputed @ _build_colour_matrix(band_count, 0.25).T
        )
    counts = np.bincount(clusters.labels_)
    groups = [imputed[clusters.labels_ == label] for label in np.flatnonzero(counts)]
    counts, means = counts[counts > 0], np.array([group.mean(axis=0) for group in groups])
    covariances = (
        np.array([np.atleast_2d(np.cov(group.T, bias=True)) for group in groups]) + 100 * ridge
    )
    for _ in range(_EM_ITERATIONS):
        gaussians = MaskedGaussians(rows, means, covariances)
        gradients = gaussians.compute_gradients(
            compute_responsibilities(gaussians.compute_log_densities(np.log(counts)))
        )
        counts = gradients.counts.sum(axis=0).clip(1e-9)
        steps = np.matvec(covariances, gradients.mean) / counts[:, None]
        scatter = covariances @ gradients.covariance @ covariances / counts[:, None, None]
        covariances = covariances + scatter - steps[:, :, None] * steps[:, None] + ridge
        covariances = _inflate_covariances(covariances, counts.clip(min_count))
        # A small component would reveal its galaxies.
        is_kept = counts >= min(min_count, counts.max())
        counts, means = counts[is_kept], (means + steps)[is_kept]
        covariances = ((covariances + covariances.mT) / 2)[is_kept]
    return counts / counts.sum(), means, covariances
