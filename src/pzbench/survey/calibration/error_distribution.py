"""The distribution of photo-z errors, which stands in for p(z) in a model that has none."""

import math
from typing import Self

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.stored import FrozenModel
from pzbench.survey.calibration.scored_sample import MIN_GROUP_SIZE, ScoredSample

_MAX_BIN_COUNT, _MIN_CELL_ROWS, _MAX_GROUP_COUNT = 5, 100, 25


class ErrorDistribution(FrozenModel):
    """Held-out values of log((1 + redshift) / (1 + z_phot)), given the photo-z and the score.

    The photo-z sets the direction of a large error, and the score its probability.
    """

    photoz_edges: list[float]  # between bins of equal row count
    score_edges: list[list[float]]  # likewise, within each photo-z bin
    errors: list[list[list[float]]]  # (photo-z bins, score bins, equally probable values)

    @classmethod
    def fit(cls, sample: ScoredSample) -> Self | None:
        """Return None if fewer than `_MIN_CELL_ROWS` supported rows have a redshift."""
        sample = sample.take(np.flatnonzero(sample.supported & ~np.isnan(sample.redshift)))
        bin_count = min(math.isqrt(len(sample) // _MIN_CELL_ROWS), _MAX_BIN_COUNT)
        if not bin_count:
            return None
        group_count = min(len(sample) // bin_count**2 // MIN_GROUP_SIZE, _MAX_GROUP_COUNT)
        errors = np.log1p(sample.redshift) - np.log1p(sample.z_phot.clip(0))
        photoz_bins, photoz_edges = _split_rows(np.arange(len(sample)), sample.z_phot, bin_count)
        score_splits = [_split_rows(rows, sample.score, bin_count) for rows in photoz_bins]
        return cls(
            photoz_edges=photoz_edges,
            score_edges=[edges for _, edges in score_splits],
            errors=[
                [_summarize_errors(errors[rows], group_count) for rows in score_bins]
                for score_bins, _ in score_splits
            ],
        )

    def get_errors(self, z_phot: Array, score: Array) -> Array:
        """Return equally probable errors, with shape (rows, values)."""
        photoz_indices = np.searchsorted(self.photoz_edges, z_phot)
        score_indices = (score[:, None] > np.array(self.score_edges)[photoz_indices]).sum(axis=1)
        return np.asarray(np.array(self.errors, np.float32)[photoz_indices, score_indices])


def _split_rows(rows: Array, values: Array, bin_count: int) -> tuple[list[Array], list[float]]:
    """Return bins of equal size, and their inner edges, rounded so that none is a row's value."""
    bins = np.array_split(rows[values[rows].argsort(kind="stable")], bin_count)
    return bins, [round(float(values[indices[0]]), 2) for indices in bins[1:]]


def _summarize_errors(errors: Array, group_count: int) -> list[float]:
    """Represent each quantile group by two values with its mean and variance, revealing no row."""
    groups = np.array_split(np.sort(errors), group_count)
    return [
        round(float(group.mean() + sign * group.std()), 3) for group in groups for sign in (-1, 1)
    ]
