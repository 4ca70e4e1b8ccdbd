"""What `calibrate` needs of the held-out galaxies, as counts and moments of groups of them.

Two tables describe the same galaxies. Score bins hold the exact counts that risk control tests.
Feature cells hold the moments that weights for a target catalog are estimated from. The tables are
linked only by strata, which are wide ranges of score, since an intersection of a bin and a cell
could hold a single galaxy. A third table, of groups by z_phot and score, has the exact counts
for a limit in each tomographic bin.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.splits import Role
from pzbench.common.galaxies.values import Status
from pzbench.common.rng import derive_seed, sample_uniform, shuffle_rows
from pzbench.survey.calibration.photoz_groups import assign_groups, split_by_photoz
from pzbench.survey.calibration.scored_sample import (
    CLASSES,
    CO,
    FAILED,
    MIN_GROUP_SIZE,
    NO,
    ScoredSample,
    round_scores_up,
)

_MAX_ROWS, _MIN_CELL_SIZE, _QUANTILE_COUNT = 50_000, 2 * MIN_GROUP_SIZE, 48
# One per column of `ScoredSample.features`. Spectroscopic selection depends mostly on magnitude.
_SPLIT_PRIORITY = np.array([2, 1, 1, 1, 1])
# The top bin's edge is one galaxy's score, so it is rounded on a grid this many times coarser.
_TOP_EDGE_STRIDE = 32


@dataclass(frozen=True)
class HeldOutSummary:
    """Stratum 0 holds the unsupported galaxies. Bins and cells are sorted by stratum."""

    bin_stratum: Array
    bin_edge: Array  # upper bound of the bin's scores; the next higher bin's all exceed it
    bin_mean: Array
    bin_counts: Array  # (bins, classes, roles)
    cell_stratum: Array
    cell_mean: Array  # (cells, features), of the features' normal scores
    cell_deviation: Array
    cell_counts: Array  # (cells, classes)
    status_counts: Array  # (roles, statuses), of the supported galaxies
    quantile_levels: Array
    quantiles: Array  # (levels, features)
    # Of the standardised residuals from the cells' means, pooled over all cells.
    residual_covariance: Array
    residual_class_mean: Array  # (classes, features)
    # Of the supported galaxies.
    group_z_phot_range: Array | None = None  # (groups, 2)
    group_score_range: Array | None = None  # (groups, 2), of `ScoredSample.score_bound`
    group_counts: Array | None = None  # (groups, classes, roles)

    @classmethod
    def from_sample(cls, sample: ScoredSample) -> Self | None:
        """Return None if `sample` has fewer than `MIN_GROUP_SIZE` rows."""
        if len(sample) < MIN_GROUP_SIZE:
            return None
        permutation = shuffle_rows(np.arange(len(sample)), derive_seed("stored"))
        sample = sample.take(np.sort(permutation[:_MAX_ROWS]))
        classes = sample.classes
        normal_scores = _compute_normal_scores(sample.features)
        residuals = np.zeros_like(normal_scores)
        top_edge = round_scores_up(sample.score.max(), _TOP_EDGE_STRIDE)
        score_bound = sample.score_bound

        def expand_small_group(indices: Array) -> Array:
            return indices if len(indices) >= MIN_GROUP_SIZE else np.arange(len(sample))

        bins, cells = [], []
        for stratum, members in enumerate(_split_into_strata(sample)):
            for indices in _split_by_score(members, score_bound, MIN_GROUP_SIZE, MIN_GROUP_SIZE):
                counts = _count_classes(classes[indices], sample.role[indices])
                edge = score_bound[indices].max()
                if not stratum or edge == score_bound[sample.supported].max():
                    edge = top_edge
                mean = min(sample.score[expand_small_group(indices)].mean(), edge)
                bins.append((np.int32(stratum), edge, mean, counts))
            for indices in _split_into_cells(members, normal_scores):
                values = normal_scores[expand_small_group(indices)]
                moments = np.array([values.mean(axis=0), values.std(axis=0)], np.float32)
                residuals[indices] = (normal_scores[indices] - moments[0]) / moments[1].clip(1e-6)
                class_counts = np.bincount(classes[indices], minlength=len(CLASSES))
                cells.append((np.int32(stratum), *moments, class_counts.astype(np.int32)))
        status_counts = np.zeros((len(Role), Status.UNSUPPORTED), np.int32)
        np.add.at(
            status_counts, (sample.role[sample.supported], sample.status[sample.supported]), 1
        )
        columns = [*zip(*bins, strict=True), *zip(*cells, strict=True), status_counts]
        class_means = np.zeros((len(CLASSES), residuals.shape[1]))
        for index in np.flatnonzero(np.bincount(classes) >= MIN_GROUP_SIZE):
            class_means[index] = residuals[classes == index].mean(axis=0)
        covariance = np.cov((residuals - class_means[classes]).T)
        columns += [*_compute_quantiles(sample.features), covariance, class_means]
        columns += zip(*_iter_photoz_groups(sample), strict=True)
        return cls(*map(np.array, columns))

    def expand_photoz_rows(self) -> ScoredSample:
        """As `expand_rows`, with the real range of z_phot and a wider range of score."""
        sample = self.expand_rows()
        if self.group_counts is None:
            raise InputError("This model has no counts by z_phot. Give a follow-up sample.")
        assert self.group_z_phot_range is not None and self.group_score_range is not None
        groups, classes, roles = _expand_counts(self.group_counts)
        return assign_groups(
            sample, self.group_z_phot_range[groups], self.group_score_range[groups], classes, roles
        )

    def expand_rows(self) -> ScoredSample:
        """Exactly one row per real galaxy, with its real class, role and score bin.

        Bounds therefore use the true sample size. Only the features are synthetic: each row draws
        them from a cell, in proportion to the cell's count of the row's class.
        """
        bins, classes, roles = _expand_counts(self.bin_counts)
        cells, cell_classes = _expand_counts(self.cell_counts)
        strata, row_count = self.bin_stratum[bins], len(bins)
        tie_breaks = sample_uniform(row_count, derive_seed("cell order"))
        cell_order = np.lexsort([tie_breaks, cell_classes, self.cell_stratum[cells]])
        cells[np.lexsort([classes, strata])] = cells[cell_order]
        features = self._draw_features(cells, classes)
        status = np.full(row_count, Status.UNSUPPORTED, np.int8)
        supported = np.flatnonzero(strata > 0)
        _, statuses_by_role = _expand_counts(self.status_counts)
        status[supported[roles[supported].argsort()]] = statuses_by_role
        return ScoredSample(
            magnitude=features[:, 0],
            colour=features[:, 1:3],
            z_phot=features[:, 3],
            width=features[:, 4],
            score=self.bin_mean[bins],
            bin_edge=self.bin_edge[bins],
            status=status,
            role=roles.astype(np.int8),
            co=classes == CO,
            no=classes == NO,
            failed=classes == FAILED,
            redshift=np.full(row_count, np.nan, np.float32),
        )

    def _draw_features(self, cells: Array, classes: Array) -> Array:
        """From a Gaussian copula per cell, with the marginal distributions of the real rows."""
        from scipy.special import ndtri

        means = self.cell_mean[cells]
        noise = ndtri(sample_uniform(means.size, derive_seed("cell noise"))).reshape(means.shape)
        factor = np.linalg.cholesky(self.residual_covariance + 1e-9 * np.eye(means.shape[1]))
        residuals = self.residual_class_mean[classes] + noise @ factor.T
        normal_scores = means + self.cell_deviation[cells] * residuals
        ranks = normal_scores.argsort(axis=0).argsort(axis=0)
        levels = (ranks + 0.5) / len(ranks)
        columns = [
            np.interp(feature_levels, self.quantile_levels, feature_quantiles)
            for feature_levels, feature_quantiles in zip(levels.T, self.quantiles.T, strict=True)
        ]
        return np.array(columns, np.float32).T


def _count_classes(classes: Array, roles: Array) -> Array:
    counts = np.zeros((len(CLASSES), len(Role)), np.int32)
    np.add.at(counts, (classes, roles), 1)
    return counts


def _iter_photoz_groups(sample: ScoredSample) -> Iterator[tuple[Array, ...]]:
    """Yield each group's range of z_phot, its range of score and its counts."""
    supported = np.flatnonzero(sample.supported)
    if len(supported) < MIN_GROUP_SIZE:
        return
    score_bound, classes = sample.score_bound, sample.classes
    for members, z_phot_range in split_by_photoz(supported, sample.z_phot):
        groups = _group_by_errors(members, score_bound, sample.co | sample.failed)
        ranges = np.array([score_bound[indices[[-1, 0]]] for indices in groups])
        ranges[0, 1] = round_scores_up(ranges[0, 1], _TOP_EDGE_STRIDE)
        ranges[-1, 0] = -round_scores_up(-ranges[-1, 0], _TOP_EDGE_STRIDE // 4)
        for indices, score_range in zip(groups, ranges, strict=True):
            counts = _count_classes(classes[indices], sample.role[indices])
            yield z_phot_range, score_range, counts.astype(np.uint16)


def _group_by_errors(indices: Array, scores: Array, is_error: Array) -> list[Array]:
    """Groups from high scores to low: the smallest allowed if they hold an error, else larger."""
    groups: list[Array] = []
    row_count = 0
    for group in _split_by_score(indices, scores, MIN_GROUP_SIZE, MIN_GROUP_SIZE):
        merged = np.concatenate([*groups[-1:], group])
        if groups and len(merged) <= row_count / 2 and not is_error[merged].any():
            groups[-1] = merged
        else:
            groups.append(group)
        row_count += len(group)
    return groups


def _expand_counts(counts: Array) -> tuple[Array, ...]:
    """The indices of each entry of `counts`, repeated that many times."""
    return np.unravel_index(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape)


def _compute_normal_scores(features: Array) -> Array:
    """The ranks as quantiles of a standard Gaussian, in which no outlier dominates a cell."""
    from scipy.special import ndtri

    ranks = [np.searchsorted(np.sort(column), column) for column in features.T]
    return np.asarray(ndtri((np.transpose(ranks) + 0.5) / len(features)))


def _compute_quantiles(features: Array) -> tuple[Array, Array]:
    """Levels that are denser in the tails, but omit the extremes; and the rounded quantiles."""
    from scipy.special import ndtr, ndtri

    limit = ndtri(min(0.25, MIN_GROUP_SIZE / len(features)))
    count = np.clip(len(features) // MIN_GROUP_SIZE, 2, _QUANTILE_COUNT)
    levels = ndtr(np.linspace(limit, -limit, count))
    return levels, np.quantile(features, levels, axis=0).astype(np.float16)


def _split_into_strata(sample: ScoredSample) -> list[Array]:
    """About as many strata as each has cells; narrower at high scores, where thresholds lie."""
    max_size = max(_MIN_CELL_SIZE, math.isqrt(_MIN_CELL_SIZE * len(sample)))
    indices = np.flatnonzero(sample.supported)
    supported = _split_by_score(indices, sample.score_bound, 2 * _MIN_CELL_SIZE, max_size)
    return [np.flatnonzero(~sample.supported), *supported]


def _split_by_score(indices: Array, scores: Array, min_size: int, max_size: int) -> list[Array]:
    """Groups of `min_size` or more rows, if there are that many, from high scores to low.

    The required size grows with the rank, up to `max_size`. Equal scores stay together.
    """
    order = indices[np.argsort(-scores[indices], kind="stable")]
    starts = [0]
    for start in np.flatnonzero(np.diff(scores[order])) + 1:
        size = max(min_size, min(starts[-1] // 2, max_size))
        if min(start - starts[-1], len(order) - start) >= size:
            starts.append(int(start))
    return np.split(order, starts[1:]) if len(order) else []


def _split_into_cells(indices: Array, values: Array) -> Iterator[Array]:
    """The leaves of a k-d tree, split at the median of the feature with the widest spread."""
    if len(indices) >= 2 * _MIN_CELL_SIZE:
        feature = np.argmax(_SPLIT_PRIORITY * values[indices].std(axis=0))
        for half in np.array_split(indices[values[indices, feature].argsort()], 2):
            yield from _split_into_cells(half, values)
    elif len(indices):
        yield indices
