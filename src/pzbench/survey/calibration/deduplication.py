"""Deduplication: a galaxy that is listed several times is one observation in every bound."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pzbench.backends.pool.cores import count_usable_cores
from pzbench.common.arrays import Array
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.duplicates import (
    find_first_connected_rows,
    find_repeated_rows,
    make_id_labels,
)
from pzbench.common.galaxies.values import Galaxies
from pzbench.common.rng import hash_rows

# With fewer bands, distinct galaxies have equal photometry by chance.
_MIN_IDENTIFYING_BANDS = 3
_MAGNITUDE_DECIMALS = 3
# The rounding error of an export with 3 decimals, and with 2, plus that of float32.
_FINE_TOLERANCE, _COARSE_TOLERANCE = 0.00051, 0.00501
_COARSE_STEP = 0.01
_NEIGHBOUR_COUNT, _GRID_COUNT, _BLOCK_ROWS = 8, 5, 16_384
_CELL_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F], np.uint32)
# A coordinate far from every magnitude.
_SENTINEL = 1000


def label_galaxies(catalog: Catalog) -> Array:
    """Return for each row the first row that shares its ID or, up to rounding, its photometry."""

    def hash_photometry(rows: slice) -> Array:
        values = catalog.photometry[rows].astype(np.float64)
        if not catalog.columns.fluxes:
            values = values.round(_MAGNITUDE_DECIMALS)
        if values.shape[1] < _MIN_IDENTIFYING_BANDS:
            values = np.column_stack([values, catalog.redshift[rows]])
        return hash_rows(values)

    label_arrays = [_label_rounded_copies(catalog), _map_blocks(hash_photometry, len(catalog))]
    if catalog.ids is not None:
        label_arrays.append(make_id_labels(catalog.ids))
    return find_first_connected_rows(label_arrays)


def _map_blocks(function: Callable[[slice], Array], row_count: int) -> Array:
    """Concatenate the results for blocks of rows, whose temporary arrays fit in the cache."""
    starts = range(0, max(row_count, 1), _BLOCK_ROWS)
    return np.concatenate([function(slice(start, start + _BLOCK_ROWS)) for start in starts])


def _label_rounded_copies(catalog: Catalog) -> Array:
    """Give one label to rows whose magnitudes differ by no more than rounding explains.

    A row with only 2 decimals can have chance neighbours, so its redshift must match too.
    """
    rows = _find_candidate_rows(catalog)
    labels = np.arange(len(catalog), dtype=np.int32)
    if not len(rows):
        return labels
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    points, redshift = _convert_to_magnitudes(catalog, rows), catalog.redshift[rows]
    # Exact copies would fill the list of neighbours.
    distinct = np.unique(hash_rows(np.column_stack([points, redshift])), return_index=True)[1]
    rows, points, redshift = rows[distinct], points[distinct], redshift[distinct]
    distances, neighbours = KDTree(points, balanced_tree=False).query(
        points,
        _NEIGHBOUR_COUNT,
        p=np.inf,
        distance_upper_bound=_COARSE_TOLERANCE,
        workers=count_usable_cores(),
    )
    first, rank = np.nonzero(np.isfinite(distances))
    second, is_coarse = neighbours[first, rank], _is_coarse(points)
    redshift_differs = np.abs(redshift[first] - redshift[second]) > _COARSE_TOLERANCE
    is_copy = distances[first, rank] <= _FINE_TOLERANCE
    is_copy |= (is_coarse[first] | is_coarse[second]) & ~redshift_differs
    graph = coo_array((is_copy[is_copy], (first[is_copy], second[is_copy])), (len(rows),) * 2)
    labels[rows] = len(labels) + connected_components(graph, directed=False)[1]
    return labels


def _find_candidate_rows(catalog: Catalog) -> Array:
    """Return the few rows that may have a rounded copy, by the grid cells that they share.

    The grids have `_GRID_COUNT` steps per cell, and are shifted by one step each. A coordinate
    separates two rows within a step of each other in at most one grid, so with fewer coordinates
    than grids they share a cell in some grid.
    """
    bands = np.argsort([-np.count_nonzero(band) for band in catalog.detected.T])[: _GRID_COUNT - 1]

    def quantize(rows: slice) -> Array:
        magnitudes = _convert_to_magnitudes(catalog, rows)
        steps = np.floor(magnitudes[:, bands] / _FINE_TOLERANCE).astype(np.int32)
        is_coarse[rows] = _is_coarse(magnitudes)
        return steps

    def hash_cells(step_factor: int, shift: int) -> Array:
        def hash_block(rows: slice) -> Array:
            cells = (steps[rows] + shift * step_factor) // (_GRID_COUNT * step_factor)
            return np.asarray(sum(map(np.multiply, cells.T.view(np.uint32), _CELL_MULTIPLIERS)))

        return _map_blocks(hash_block, len(catalog))

    is_coarse, is_candidate = np.zeros((2, len(catalog)), bool)
    steps = _map_blocks(quantize, len(catalog))
    for shift in range(_GRID_COUNT):
        is_candidate[find_repeated_rows(hash_cells(1, shift))] = True
        if is_coarse.any():
            cells = hash_cells(math.ceil(_COARSE_TOLERANCE / _FINE_TOLERANCE), shift) >> 10
            is_candidate |= np.isin(cells, cells[is_coarse], kind="table")
    rows = np.flatnonzero(is_candidate)
    return rows[catalog.detected[rows].sum(axis=1) >= _MIN_IDENTIFYING_BANDS]


def _is_coarse(magnitudes: Array) -> Array:
    steps = magnitudes / _COARSE_STEP
    return np.asarray((np.abs(steps - steps.round()) < 1e-3).all(axis=1))


def _convert_to_magnitudes(catalog: Catalog, rows: Array | slice) -> Array:
    """Fluxes are compared on a logarithmic scale, on which negative ones lie apart."""
    values, is_measured = catalog.photometry[rows].astype(np.float64), catalog.detected[rows]
    if catalog.columns.fluxes:
        is_measured = is_measured & (values != 0)
        values = np.where(is_measured, values, 1)
        values = -2.5 * np.log10(np.abs(values)) - _SENTINEL * (values < 0)
    return np.where(is_measured, values, _SENTINEL)


def select_distinct_rows(galaxies: Galaxies, labels: Array) -> Array:
    """Return the index of one row per label, preferably one with a redshift."""
    order = _order_by_hash(galaxies)
    return np.asarray(order[find_first_connected_rows([labels[order]]) == np.arange(len(order))])


def _order_by_hash(galaxies: Galaxies) -> Array:
    """An order that does not depend on the input's, with the rows that have redshifts first."""
    columns = [galaxies.photometry, galaxies.auxiliary_values, galaxies.redshift, galaxies.z_phot]

    def hash_values(rows: slice) -> Array:
        return hash_rows(np.column_stack([array[rows] for array in columns if array is not None]))

    order = _map_blocks(hash_values, len(galaxies)).argsort()
    return order[np.isnan(galaxies.redshift)[order].argsort(kind="stable")]


def drop_duplicates(catalog: Catalog) -> Catalog:
    """Keep one row per galaxy, in canonical order. A successful spectrum overrides a failed one."""
    combined = replace(catalog, source_rows=None)  # failed spectra have none
    if catalog.failed_spectra:
        combined = Catalog.concatenate([combined, catalog.failed_spectra])  # type: ignore[list-item]
    row_indices = select_distinct_rows(combined, label_galaxies(combined))
    del combined
    has_redshift = row_indices < len(catalog)
    repeat_count = len(catalog) - int(has_redshift.sum())
    failed_spectra = catalog.failed_spectra
    return replace(
        catalog.take(row_indices[has_redshift]),
        failed_spectra=failed_spectra
        and failed_spectra.take(row_indices[~has_redshift] - len(catalog)),
        excluded=catalog.excluded | ({"repeated": repeat_count} if repeat_count else {}),
    )
