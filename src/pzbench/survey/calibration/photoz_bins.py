"""Tomographic bins of z_phot, as the promise, `flag` and `evaluate` all define them."""

from collections.abc import Sequence

import numpy as np

from pzbench.common.arrays import Array

OUTSIDE = -1


def assign_bins(z_phot: Array, edges: Sequence[float]) -> Array:
    """Return each row's bin index, or `OUTSIDE`. Only the last bin includes its upper edge."""
    # Compared in float32, so that z_phot = 0.3 equals the edge 0.3 for any input dtype.
    bounds = np.array(edges, np.float32)
    bounds[-1] = np.nextafter(bounds[-1], np.float32(np.inf))
    bin_indices = np.searchsorted(bounds, z_phot.astype(np.float32), "right") - 1
    bin_indices[bin_indices == len(edges) - 1] = OUTSIDE
    return bin_indices
