"""Gaussian log densities and their gradients, for rows in which some coordinates are missing."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.galaxies.imputation import hash_mask_rows

# Bounds on time and memory: on the matrix elements inverted for each component, and on `products`.
_MAX_PATTERN_ELEMENTS, _MAX_PRODUCT_ELEMENTS = 1500, 4_000_000
_MIN_PATTERN_COUNT = 4


@dataclass(frozen=True)
class MaskedRows:
    """Rows grouped by their pattern of observed coordinates, whose marginals share a matrix."""

    centre: Array
    masks: Array  # (patterns, coordinates), true where observed
    row_indices: list[Array]  # of each pattern
    products: list[Array]  # of each pattern: the outer products of (values - centre, 1), flattened

    @classmethod
    def from_values(cls, values: Array, pattern_factor: int = 1) -> Self:
        """Group `values`, in which NaN is missing, by the most frequent patterns.

        Any other row joins the largest of those patterns that it covers, or is omitted.
        `pattern_factor` multiplies the number of patterns.
        """
        coordinate_count = values.shape[1]
        values = values[: _MAX_PRODUCT_ELEMENTS // (coordinate_count + 1) ** 2]
        observed = ~np.isnan(values)
        _, first_rows, counts = np.unique(
            hash_mask_rows(observed), return_index=True, return_counts=True
        )
        max_count = pattern_factor * max(
            _MIN_PATTERN_COUNT, _MAX_PATTERN_ELEMENTS // (coordinate_count + 5) ** 2
        )
        masks = observed[first_rows[np.argsort(-counts, kind="stable")[:max_count]]]
        sizes = masks.sum(axis=1)
        covered_sizes = sizes * (observed.astype(float) @ masks.T == sizes)
        pattern_indices = np.where(covered_sizes.any(axis=1), covered_sizes.argmax(axis=1), -1)
        centre = np.nansum(values, axis=0) / observed.sum(axis=0).clip(1)
        points = np.column_stack([np.nan_to_num(values - centre), np.ones(len(values))])
        row_indices = [np.flatnonzero(pattern_indices == index) for index in range(len(masks))]
        products = [
            (points[rows, :, None] * points[rows, None]).reshape(len(rows), points.shape[1] ** 2)
            for rows in row_indices
        ]
        return cls(centre, masks, row_indices, products)

    @property
    def row_counts(self) -> Array:
        return np.array([len(rows) for rows in self.row_indices])


@dataclass(frozen=True)
class Gradients:
    """Derivatives of the weighted log likelihood. The first axis is the component's."""

    counts: Array  # (patterns, components), unlike the others
    mean: Array
    covariance: Array  # twice the derivative
    mean_information: Array  # Fisher information
    variance_information: Array  # of the covariance's diagonal


class MaskedGaussians:
    """The marginals of some Gaussians, for each pattern of `rows`."""

    def __init__(self, rows: MaskedRows, means: Array, covariances: Array) -> None:
        self.rows, self.means, self.covariances = rows, means, covariances
        pair_masks = (rows.masks[:, :, None] & rows.masks[:, None])[:, None]
        padded = np.where(pair_masks, covariances, np.eye(means.shape[1]))
        self.precisions = np.linalg.inv(padded) * pair_masks  # (patterns, components, ...)
        self._log_peaks = -np.linalg.slogdet(padded)[1] / 2
        # Maps a row of (values - centre, 1) to its residual.
        identities = np.broadcast_to(np.eye(means.shape[1]), covariances.shape)
        self._to_residual = np.concatenate([identities, (rows.centre - means)[..., None]], axis=2)
        self._to_score = self.precisions @ self._to_residual

    def compute_log_densities(self, log_weights: Array) -> Array:
        """Return (rows, components) without the factors of 2 pi, in order of pattern."""
        coefficients = self._to_residual.mT @ self._to_score / -2
        coefficients[..., -1, -1] += self._log_peaks + log_weights
        pairs = zip(self.rows.products, coefficients, strict=True)
        return np.vstack([rows @ terms.reshape(len(terms), -1).T for rows, terms in pairs])

    def compute_gradients(self, responsibilities: Array) -> Gradients:
        """`responsibilities` is laid out like the result of `compute_log_densities`."""
        blocks = np.split(responsibilities, self.rows.row_counts.cumsum()[:-1])
        size = self._to_score.shape[-1]
        moments = np.array(
            [block.T @ rows for block, rows in zip(blocks, self.rows.products, strict=True)]
        ).reshape(len(blocks), -1, size, size)
        counts, score_moments = moments[..., -1:, -1:], self._to_score @ moments
        information = counts * self.precisions
        return Gradients(
            counts=counts[..., 0, 0],
            mean=score_moments[..., -1].sum(axis=0),
            covariance=(score_moments @ self._to_score.mT - information).sum(axis=0),
            mean_information=information.sum(axis=0),
            variance_information=(information * self.precisions).sum(axis=0) / 2,
        )


def compute_responsibilities(log_densities: Array) -> Array:
    densities = np.exp((log_densities - log_densities.max(axis=1, keepdims=True)).clip(-60))
    return np.asarray(densities / densities.sum(axis=1, keepdims=True))
