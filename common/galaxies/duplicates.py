"""Find the rows of a catalog that are the same galaxy."""

import warnings
from collections.abc import Sequence
from functools import reduce

import numpy as np

from pzbench.common.arrays import Array

# Repeated spectra of one galaxy agree far better than this, and unrelated galaxies far worse.
_MAX_MEDIAN_REDSHIFT_DIFFERENCE = 0.005
# Rows with one ID are different galaxies if their redshifts typically differ by more than this.
_MIN_UNRELATED_REDSHIFT_DIFFERENCE = 0.05
# The fewest duplicate rows from which that is concluded.
_MIN_UNRELATED_ROW_COUNT = 10
_LOOKUP_MASK = 2**22 - 1


def find_first_connected_rows(label_arrays: Sequence[Array]) -> Array:
    """Return for each row the first row that is connected to it by equal labels in any array."""
    row_count = len(label_arrays[0])
    row_indices = np.arange(row_count)
    first_rows_by_label = [_find_first_occurrences(labels) for labels in label_arrays]
    if sum((first_rows != row_indices).any() for first_rows in first_rows_by_label) < 2:
        return np.asarray(reduce(np.minimum, first_rows_by_label))

    # Duplicates are transitive: A shares its ID with B, and B its photometry with C.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.hstack(
        [
            (row_indices[is_repeat], first_rows[is_repeat])
            for first_rows in first_rows_by_label
            if (is_repeat := first_rows != row_indices).any()
        ]
    )
    graph = coo_array((np.ones(len(edges[0]), bool), tuple(edges)), shape=(row_count, row_count))
    return _find_first_occurrences(connected_components(graph, directed=False)[1])


def make_id_labels(id_codes: Array) -> Array:
    """Return `id_codes`, with a unique label for each row that has no ID (a negative code)."""
    return np.where(id_codes < 0, -1 - np.arange(len(id_codes)), id_codes)


def merge_id_codes(
    id_codes: Array | None, secondary_codes: Sequence[Array], redshift: Array
) -> Array | None:
    """Return codes that are also equal where a column of `secondary_codes` has equal IDs.

    The user did not choose those columns, and one may number the rows of each tile or name a
    survey. So a column counts only if the rows that it joins typically have equal redshifts.
    """
    label_arrays = [
        labels for labels in map(make_id_labels, secondary_codes) if _is_galaxy_id(labels, redshift)
    ]
    if not label_arrays:
        return id_codes
    if id_codes is not None:
        label_arrays.append(make_id_labels(id_codes))
    return find_first_connected_rows(label_arrays)


def mask_shared_placeholders(id_codes: Array, redshift: Array) -> Array:
    """Return `id_codes` with -1 for each ID that many unrelated galaxies share, such as 0."""
    duplicate_rows, differences = _compare_duplicate_redshifts(make_id_labels(id_codes), redshift)
    codes, group_indices = np.unique(id_codes[duplicate_rows], return_inverse=True)
    counts = np.bincount(group_indices)
    unrelated_counts = np.bincount(group_indices, differences > _MIN_UNRELATED_REDSHIFT_DIFFERENCE)
    is_placeholder = (counts >= _MIN_UNRELATED_ROW_COUNT) & (unrelated_counts > counts / 2)
    return np.where(np.isin(id_codes, codes[is_placeholder]), -1, id_codes)


def warn_if_ids_collide(id_codes: Array, redshift: Array, column_description: str) -> None:
    """Warn if most duplicate IDs join unrelated galaxies, as when each field numbers from 0."""
    _, differences = _compare_duplicate_redshifts(make_id_labels(id_codes), redshift)
    unrelated_count = int((differences > _MIN_UNRELATED_REDSHIFT_DIFFERENCE).sum())
    if unrelated_count >= max(_MIN_UNRELATED_ROW_COUNT, len(differences) / 2):
        warnings.warn(
            f"In {column_description}, {unrelated_count:,} rows repeat the ID of a row with a "
            "different redshift. Rows with one ID count as one galaxy. If they are different "
            "galaxies, set `id` to a column of unique IDs.",
            stacklevel=2,
        )


def _is_galaxy_id(labels: Array, redshift: Array) -> bool:
    _, differences = _compare_duplicate_redshifts(labels, redshift)
    return bool(differences.size and np.median(differences) < _MAX_MEDIAN_REDSHIFT_DIFFERENCE)


def _compare_duplicate_redshifts(labels: Array, redshift: Array) -> tuple[Array, Array]:
    """Return the rows that repeat a label, and how far their redshifts are from its first row's."""
    row_indices = np.flatnonzero(~np.isnan(redshift))
    first_rows = row_indices[_find_first_occurrences(labels[row_indices])]
    is_duplicate = first_rows != row_indices
    differences = np.abs(redshift[row_indices] - redshift[first_rows])
    return row_indices[is_duplicate], differences[is_duplicate]


def _find_first_occurrences(labels: Array) -> Array:
    first_rows, rows = np.arange(len(labels)), find_repeated_rows(labels)
    _, first_indices, inverse = np.unique(labels[rows], return_index=True, return_inverse=True)
    first_rows[rows] = rows[first_indices][inverse]
    return first_rows


def find_repeated_rows(labels: Array) -> Array:
    """Return the sorted indices of all rows whose integer label repeats, and of a few others.

    A sort and a lookup table take a fraction of the time and memory of `np.unique`'s argsort.
    """
    sorted_labels = np.sort(labels)
    is_repeated = np.zeros(_LOOKUP_MASK + 1, bool)
    is_repeated[sorted_labels[1:][sorted_labels[1:] == sorted_labels[:-1]] & _LOOKUP_MASK] = True
    return np.flatnonzero(is_repeated.take((labels & _LOOKUP_MASK).astype(np.intp)))
