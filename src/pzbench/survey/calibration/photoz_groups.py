"""Counts of the held-out galaxies by z_phot and score, from which any bins can be tested."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pzbench.common.arrays import Array
from pzbench.survey.calibration.scored_sample import MIN_GROUP_SIZE, ScoredSample

# Steps of z_phot in hundredths, each with the rows that a split needs on both sides. Round edges
# come first, since a slice that straddles the edge of a tomographic bin weakens its test.
_SPLIT_RULES = (100, MIN_GROUP_SIZE), (50, 30), (10, 100), (5, 150), (1, 300)


def split_by_photoz(indices: Array, z_phot: Array) -> Iterator[tuple[Array, Array]]:
    """Yield each slice's row indices, and the float32 range of z_phot that contains them."""

    def split_range(members: Array, low: int, high: int) -> Iterator[tuple[Array, Array]]:
        for step, min_size in _SPLIT_RULES:
            candidates = np.arange(low // step + 1, -(-high // step)) * step
            counts = np.searchsorted(z_phot[members], (candidates / 100).astype(np.float32))
            smaller_counts = np.minimum(counts, len(members) - counts)
            if smaller_counts.max(initial=0) >= min_size:
                best = smaller_counts.argmax()
                yield from split_range(members[: counts[best]], low, candidates[best])
                yield from split_range(members[counts[best] :], candidates[best], high)
                return
        yield members, (np.array([low, high]) / 100).astype(np.float32)

    if len(indices):
        z_phot = z_phot.astype(np.float32)
        order = indices[z_phot[indices].argsort()]
        # Rounded outward to 0.1, as each extreme is the z_phot of one galaxy.
        low, high = np.floor(10 * z_phot[order[[0, -1]]].clip(-100, 100)).astype(int)
        yield from split_range(order, 10 * low, 10 * (high + 1))


def assign_groups(
    sample: ScoredSample, z_phot_range: Array, score_range: Array, classes: Array, roles: Array
) -> ScoredSample:
    """Pair the supported rows of `sample` with those of the groups, which have the same classes.

    A row's score and z_phot are known only within its group's ranges. So a CO, or a failed
    spectrum, counts as kept from the lowest score of its group, and any other row from the highest.
    """
    supported = np.flatnonzero(sample.supported)
    rows = supported[
        _order_rows(sample.classes[supported], sample.score[supported], sample.z_phot[supported])
    ]
    order = _order_rows(classes, score_range[:, 1], z_phot_range[:, 0])
    z_phot_range, score_range = z_phot_range[order], score_range[order]
    role, score, z_phot = sample.role.copy(), sample.score.copy(), sample.z_phot.copy()
    score_bound, ranges = sample.score_bound.copy(), np.zeros((len(sample), 2), np.float32)
    role[rows], ranges[rows] = roles[order], z_phot_range
    score[rows] = score[rows].clip(*score_range.T)
    z_phot[rows] = z_phot[rows].clip(z_phot_range[:, 0], np.nextafter(z_phot_range[:, 1], -np.inf))
    score_bound[rows] = np.where((sample.co | sample.failed)[rows], *score_range.T)
    return replace(
        sample, role=role, score=score, z_phot=z_phot, bin_edge=score_bound, z_phot_range=ranges
    )


def _order_rows(classes: Array, scores: Array, z_phot: Array) -> Array:
    """Sort by class, then by blocks of z_phot, then by score, so that similar rows are paired."""
    order = np.lexsort([z_phot, classes])
    sorted_classes = classes[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_classes, sorted_classes)
    blocks = ranks // np.sqrt(np.bincount(classes))[sorted_classes]
    return np.asarray(order[np.lexsort([scores[order], blocks, sorted_classes])])
