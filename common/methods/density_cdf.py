"""The cumulative distribution functions (CDFs) of a block of binned p(z)."""

import math
from functools import cache

import numpy as np

from pzbench.common.arrays import Array

_MAX_GROUP_SIZE = 16  # a power of two, for the binary search


class BinnedCdf:
    """Each row's CDF at the lower edge of each bin.

    It is stored in two levels, at the start of each group of bins and within the groups, because
    one triangular matrix product would take as long as a layer of the network. A flat index is an
    index into `pdf.ravel()`.
    """

    def __init__(self, pdf: Array) -> None:
        self.pdf, (row_count, bin_count) = pdf, pdf.shape
        self.row_offsets = np.arange(0, pdf.size, bin_count)
        self._group_size = size = math.gcd(bin_count, _MAX_GROUP_SIZE)
        groups = pdf.reshape(-1, size)
        self._within_groups = groups @ _build_cumulative_matrix(size)
        group_masses = self._within_groups[:, -1] + groups[:, -1]
        group_count = bin_count // size
        self._group_starts = group_masses.reshape(row_count, group_count) @ (
            _build_cumulative_matrix(group_count)
        )

    def take(self, flat_indices: Array) -> Array:
        group_starts = self._group_starts.take(flat_indices // self._group_size)
        return np.asarray(group_starts + self._within_groups.take(flat_indices))

    def to_array(self) -> Array:
        group_starts = self._group_starts.repeat(self._group_size, axis=1)
        return np.asarray(group_starts + self._within_groups.reshape(self.pdf.shape))

    def interpolate(self, bin_coordinates: Array) -> Array:
        """Return the CDF at `bin_coordinates`, whose last axis is the rows."""
        indices = np.minimum(bin_coordinates.astype(int), self.pdf.shape[1] - 1)
        flat_indices = indices + self.row_offsets
        masses_in_bin = (bin_coordinates - indices) * self.pdf.take(flat_indices)
        return np.asarray(self.take(flat_indices) + masses_in_bin)

    def find_bins(self, probabilities: Array) -> Array:
        """Return the flat index of the bin in which the CDF reaches each of `probabilities`.

        Their shape is (quantiles, rows) or (quantiles, 1).
        """
        is_reached = self._group_starts.T[1:, None].copy() <= probabilities
        group_indices = is_reached.sum(axis=0, dtype=np.int16).astype(np.intp)
        flat_indices = self.row_offsets + self._group_size * group_indices
        remainders = probabilities - self._group_starts.take(flat_indices // self._group_size)
        step = self._group_size
        while step := step // 2:
            flat_indices += step * (
                self._within_groups.ravel()[step:].take(flat_indices) <= remainders
            )
        return np.asarray(flat_indices)


@cache
def _build_cumulative_matrix(size: int) -> Array:
    """Multiplying by it gives each entry of a row the sum of those before it."""
    return np.triu(np.ones((size, size), np.float32), 1)
