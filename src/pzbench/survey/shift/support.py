"""The support of the training distribution: which galaxies are in distribution."""

import warnings
from collections.abc import Iterator
from itertools import compress
from typing import Self

import numpy as np
from pydantic import Field
from threadpoolctl import threadpool_limits

from pzbench.common.arrays import Array
from pzbench.common.galaxies.imputation import hash_mask_rows
from pzbench.common.galaxies.scaling import Inputs
from pzbench.common.rng import derive_seed, shuffle_rows
from pzbench.common.stored import FrozenModel
from pzbench.survey.calibration.scored_sample import MIN_GROUP_SIZE

_MAX_COMPONENTS, _FITTED_ROWS, _TESTED_ROWS, _FOLD_COUNT = 24, 20_000, 8000, 4
# The lowest and highest fraction of held-out rows that may be rejected for low density.
_LOW_DENSITY_FRACTIONS = 0.004, 0.03
# An outlier's log density is this many times as far below the median as the 10th percentile is.
_OUTLIER_FENCE = 6
_NEIGHBOUR_RANK, _REFERENCE_ROWS = 5, 2000
_GROSS_DISTANCE_RATIO, _TRIMMED_PER_GROSS_OUTLIER, _MAX_TRIMMED_FRACTION = 8, 8, 0.05
# The fraction of in-distribution rows rejected for a rare missing pattern.
_RARE_PATTERN_FRACTION = 0.002
# A missing-value pattern with this many training galaxies is always supported.
_COMMON_PATTERN_COUNT = 20
_BLOCK_CELLS, _STAGE_STARTS = 65_536, (2, 6)
# Added to each variance, in standardised units.
_MIN_VARIANCE, _FORMAT_3_MIN_VARIANCE = 0.02, 2e-3
# The mean and covariance of up to 3 galaxies constrain each of them closely.
_MIN_UPGRADED_COMPONENT_SIZE = 3.5


class Mixture(FrozenModel):
    """A Gaussian mixture. Arrays of points have the shape (coordinates, rows)."""

    weights: list[float]
    means: list[list[float]]
    whiteners: list[list[list[float]]]  # of each component: precision = whitener.T @ whitener

    @classmethod
    def fit(cls, points: Array, component_count: int) -> Self:
        """Fit to all but the outliers, as a component that covers those covers much else too."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        fitted_points = _trim_isolated_points(points)
        mixture = GaussianMixture(
            component_count, reg_covar=_MIN_VARIANCE, tol=5e-3, random_state=0
        )
        # Threads give no speedup on so little data, and a tenfold slowdown on a busy machine.
        with (
            threadpool_limits(1),
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        ):
            mixture.fit(fitted_points.T)
        return cls(
            weights=mixture.weights_.tolist(),
            means=mixture.means_.tolist(),
            whiteners=mixture.precisions_cholesky_.mT.tolist(),
        ).drop_small_components(
            max(MIN_GROUP_SIZE, 2 * len(points)) / fitted_points.shape[1], _MIN_VARIANCE
        )

    def drop_small_components(self, min_weight: float, min_variance: float) -> Self:
        """A component can collapse onto one outlying galaxy, whose photometry is then its mean.

        The weights are not normalised again, so the other components' densities stay the same.
        """
        weights = np.array(self.weights)
        max_variance = np.linalg.svdvals(self.whiteners)[:, -1] ** -2
        is_kept = (weights >= min_weight) & (max_variance > 1.01 * min_variance)
        is_kept[weights.argmax()] = True
        return type(self)(**{name: list(compress(values, is_kept)) for name, values in self})

    def iter_log_densities(self, points: Array) -> Iterator[Array]:
        """Yield (components, rows) log densities, up to a constant, for each block of rows."""
        whiteners, means = np.array(self.whiteners), np.array(self.means)
        log_peaks = np.log(self.weights) + np.log(np.diagonal(whiteners, 0, 1, 2)).sum(axis=1)
        affine = np.concatenate([whiteners, -whiteners @ means[..., None]], 2) / np.sqrt(2)
        homogeneous_points = np.vstack([points, np.ones(points.shape[1])])
        block_rows = 1 + _BLOCK_CELLS // means.size
        for start in range(0, max(1, points.shape[1]), block_rows):
            whitened = (
                affine.reshape(means.size, -1) @ homogeneous_points[:, start : start + block_rows]
            )
            whitened = whitened.reshape(*means.shape, whitened.shape[1])
            yield log_peaks[:, None] - np.einsum("kdn,kdn->kn", whitened, whitened)

    def compute_max_log_density(self, points: Array) -> Array:
        """Return each row's log density under its most likely component."""
        return np.concatenate([block.max(axis=0) for block in self.iter_log_densities(points)])

    def reaches_density(self, points: Array, log_density: float) -> Array:
        """Return `compute_max_log_density(points) >= log_density`, with an early exit.

        The heaviest components accept most rows, so only the other rows meet the light ones.
        """
        is_dense, pending = np.zeros(points.shape[1], bool), np.arange(points.shape[1])
        for indices in np.split(np.argsort(self.weights)[::-1], _STAGE_STARTS):
            if not len(indices):
                break
            stage = {name: [values[index] for index in indices] for name, values in self}
            is_accepted = type(self)(**stage).compute_max_log_density(points) >= log_density
            is_dense[pending[is_accepted]] = True
            pending, points = pending[~is_accepted], points.compress(~is_accepted, axis=1)
        return is_dense


class MissingPatterns(FrozenModel):
    """The training set's missing-value patterns, as rows of the galaxies' missing mask."""

    shares: list[float]  # the missing fraction of each column
    # Hashes of the supported patterns, or None if there are too many to enumerate. A row is then
    # supported if it lacks at most `most` values, all in columns for which `columns` is True.
    known: list[int] | None
    columns: list[bool]
    most: int

    @classmethod
    def fit(cls, missing_mask: Array) -> Self:
        codes, counts = np.unique(hash_mask_rows(missing_mask), return_counts=True)
        rejected_counts = [
            counts[counts < min_count].sum() for min_count in range(2, _COMMON_PATTERN_COUNT + 1)
        ]
        min_count = 1 + np.searchsorted(
            rejected_counts, _RARE_PATTERN_FRACTION * len(missing_mask), "right"
        )
        # The Good-Turing estimate: unseen patterns are about as frequent as singletons (Good 1953).
        is_enumerable = rejected_counts[0] <= max(2, 2 * _RARE_PATTERN_FRACTION * len(missing_mask))
        return cls(
            shares=missing_mask.mean(axis=0).tolist(),
            known=codes[counts >= min_count].tolist() if is_enumerable else None,
            columns=(missing_mask.sum(axis=0) >= max(2, min_count)).tolist(),
            most=int(missing_mask.sum(axis=1).max()),
        )

    def are_supported(self, missing_mask: Array) -> Array:
        if self.known is None:
            is_within_count = missing_mask.sum(axis=1) <= self.most
            return np.asarray(
                is_within_count & ~missing_mask[:, ~np.array(self.columns)].any(axis=1)
            )
        codes, has_missing = np.zeros(len(missing_mask), np.int64), missing_mask.any(axis=1)
        codes[has_missing] = hash_mask_rows(missing_mask[has_missing])
        return np.isin(codes, self.known)


class Support(FrozenModel):
    """A mixture over the mean magnitude, the colours and any extra columns, all standardised.

    Errors are left out, since a deeper survey of the same galaxies has smaller ones.
    """

    centre: list[float]
    scale: list[float]
    central: tuple[float, float]  # 98% of the first coordinate
    mixture: Mixture
    floor: float  # the minimum of `Mixture.compute_max_log_density`, set out of fold
    absences: MissingPatterns
    errors: int = Field(ge=0)  # the number of leading auxiliary columns to exclude
    # Of each extra column. Gaussians cannot describe the sharp edge of, say, galaxies' sizes.
    extra_bounds: list[tuple[float, float]] = []  # noqa: RUF012

    @classmethod
    def fit(cls, inputs: Inputs, error_column_count: int) -> Self:
        assert inputs.missing_mask is not None
        order = shuffle_rows(np.arange(len(inputs.magnitudes)), derive_seed("support"))
        values = _compute_coordinates(
            inputs.take(order[: _FITTED_ROWS + _TESTED_ROWS]), error_column_count
        )
        centre, scale = _fit_robust_scaling(values)
        points = _standardize_coordinates(values, centre, scale)
        dimension_count, row_count = points.shape
        component_count = int(
            np.clip(
                row_count // ((dimension_count + 1) * (dimension_count + 2)), 1, _MAX_COMPONENTS
            )
        )
        fold_indices = np.arange(row_count) % _FOLD_COUNT
        folds = range(min(_FOLD_COUNT, round(_TESTED_ROWS * _FOLD_COUNT / row_count)))
        mixtures = [
            Mixture.fit(points[:, fold_indices != index], component_count) for index in folds
        ]
        log_densities = [
            mixtures[index].compute_max_log_density(points[:, fold_indices == index])
            for index in folds
        ]
        return cls(
            centre=centre.tolist(),
            scale=scale.tolist(),
            central=tuple(np.quantile(points[0], [0.01, 0.99])),
            mixture=mixtures[0],
            floor=_choose_floor(np.hstack(log_densities)),
            absences=MissingPatterns.fit(inputs.missing_mask),
            errors=error_column_count,
            extra_bounds=list(map(_fit_bounds, values[inputs.magnitudes.shape[1] :])),
        )

    def drop_single_galaxies(self, training_row_count: int) -> Self:
        """Migrate from format 3. Slightly larger components stay, to keep the flags unchanged."""
        fitted_count = min(training_row_count, _FITTED_ROWS + _TESTED_ROWS) * (1 - 1 / _FOLD_COUNT)
        mixture = self.mixture.drop_small_components(
            _MIN_UPGRADED_COMPONENT_SIZE / fitted_count, _FORMAT_3_MIN_VARIANCE
        )
        return self.model_copy(update={"mixture": mixture})

    def compute_points(self, inputs: Inputs) -> Array:
        values = _compute_coordinates(inputs, self.errors)
        return _standardize_coordinates(values, np.array(self.centre), np.array(self.scale))

    def contains(self, inputs: Inputs) -> Array:
        assert inputs.missing_mask is not None
        is_dense = self.mixture.reaches_density(self.compute_points(inputs), self.floor)
        for index, (low, high) in enumerate(self.extra_bounds, self.errors):
            column = inputs.auxiliary_features[:, index]
            is_dense &= ~((column < low) | (column > high))  # a missing value passes
        return np.asarray(is_dense & self.absences.are_supported(inputs.missing_mask))


def _fit_robust_scaling(values: Array) -> tuple[Array, Array]:
    """Return the mean and standard deviation of each coordinate, with its tails clipped."""
    clipped = values.clip(*np.nanquantile(values, [0.02, 0.98], axis=1, keepdims=True))
    scale = np.nanstd(clipped, axis=1)
    return np.nanmean(clipped, axis=1), np.where(scale > 1e-9, scale, 1)


def _fit_bounds(values: Array) -> tuple[float, float]:
    """Extrapolate each tail from its 5% and 0.5% points, to where an exponential one has 0.05%."""
    lowest, low, high, highest = np.nanquantile(values, [0.005, 0.05, 0.95, 0.995]).tolist()
    return 2 * lowest - low, 2 * highest - high


def _trim_isolated_points(points: Array) -> Array:
    """Drop the points whose colours are furthest from their neighbours'. They are in random order.

    Each gross outlier implies several milder ones, so a clean catalog loses almost nothing. The
    magnitude is ignored, since bright galaxies are rare without being bad.
    """
    from scipy.spatial import KDTree

    colours = (points[1:] if len(points) > 1 else points).T  # one band has no colour
    distances = KDTree(colours[:_REFERENCE_ROWS]).query(colours, [_NEIGHBOUR_RANK + 1])[0][:, 0]
    gross_fraction = np.mean(distances > _GROSS_DISTANCE_RATIO * np.median(distances))
    trimmed_fraction = min(_TRIMMED_PER_GROSS_OUTLIER * gross_fraction, _MAX_TRIMMED_FRACTION)
    return points[:, distances <= np.quantile(distances, 1 - trimmed_fraction, method="higher")]


def _choose_floor(log_densities: Array) -> float:
    """Return an outlier fence, since bad rows would set a fixed low quantile far too low."""
    ranks = np.maximum(0, (np.array(_LOW_DENSITY_FRACTIONS) * len(log_densities)).astype(int) - 1)
    decile, median = np.quantile(log_densities, [0.1, 0.5])
    floor = np.clip(median - _OUTLIER_FENCE * (median - decile), *np.sort(log_densities)[ranks])
    # Rounded, as the exact value would identify one galaxy.
    return float(np.floor(10 * floor) / 10)


def _compute_coordinates(inputs: Inputs, error_column_count: int) -> Array:
    magnitudes = inputs.magnitudes.T.astype(np.float64)
    return np.vstack(
        [
            magnitudes.mean(axis=0),
            magnitudes[:-1] - magnitudes[1:],
            inputs.auxiliary_features.T[error_column_count:],
        ]
    )


def _standardize_coordinates(values: Array, centre: Array, scale: Array) -> Array:
    points = (values - centre[:, None]) / scale[:, None]
    points[np.isnan(points)] = 0
    return np.asarray(points.clip(-1e6, 1e6, out=points))
