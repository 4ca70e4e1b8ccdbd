"""How well a p(z) describes the true redshift.

A p(z) here is a row of `pdf`, (rows, bins): the probability of each bin between `edges`, spread
evenly in redshift within the bin. Each row's values depend on that row alone, so a large catalog
can be measured a batch at a time.
"""

from collections.abc import Sequence

import numpy as np

from pzbench.common.arrays import Array

type Edges = Sequence[float] | Array


def compute_pit_values(pdf: Array, edges: Edges, redshift: Array) -> Array:
    """Return the probability integral transform, which is uniform for a calibrated p(z)."""
    index, bin_fraction = _locate_in_bins(edges, redshift)
    row_indices = np.arange(len(pdf))
    # Every other segment is a row's bins below `index`. An empty one would give its first bin.
    bounds = np.column_stack([row_indices * pdf.shape[1], row_indices * pdf.shape[1] + index])
    lower_edge_cdf = np.add.reduceat(pdf.ravel(), bounds.ravel())[::2] * (index > 0)
    mass_below_in_bin = bin_fraction.clip(0, 1) * pdf[row_indices, index]
    return np.asarray((lower_edge_cdf + mass_below_in_bin).clip(0, 1))


def compute_ks_distance(pit: Array) -> float:
    """Return the Kolmogorov-Smirnov distance from uniform. `scipy.stats` is slow to import."""
    excess = np.sort(pit) - np.arange(len(pit)) / len(pit)
    return float(max(excess.max(), 1 / len(pit) - excess.min()))


def compute_cde_terms(pdf: Array, edges: Edges, redshift: Array) -> Array:
    """Return each row's integral of p(z)^2, minus twice its density at the true redshift."""
    index, bin_fraction = _locate_in_bins(edges, redshift)
    inverse_widths = 1 / np.diff(edges)
    density_at_truth = pdf[np.arange(len(pdf)), index] * inverse_widths[index]
    is_in_range = (bin_fraction >= 0) & (bin_fraction <= 1)
    squared_integral = np.square(pdf) @ inverse_widths.astype(np.result_type(pdf, np.float32))
    return np.asarray(squared_integral - 2 * density_at_truth * is_in_range)


def compute_cde_loss(pdf: Array, edges: Edges, redshift: Array) -> float:
    """Return the integrated squared error of the density, up to a constant. Lower is better."""
    return float(compute_cde_terms(pdf, edges, redshift).mean())


def _locate_in_bins(edges: Edges, redshift: Array) -> tuple[Array, Array]:
    """Return the nearest bin and the fractional position in it, outside [0, 1] beyond `edges`."""
    grid = np.asarray(edges, np.float64)
    index = (np.searchsorted(grid, redshift, "right") - 1).clip(0, len(grid) - 2)
    return index, (redshift - grid[index]) / np.diff(grid)[index]
