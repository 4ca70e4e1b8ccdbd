"""The p(z) of rows that have none of their own."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pzbench.common.arrays import Array

_SUM_BLOCK_ROWS = 256  # BLAS sums quickly but in float32, so blocks are added in float64.
_MAX_REWRITTEN_ROWS = 256  # between two unscored rows


@dataclass
class MeanPdfImputer:
    """Gives unscored rows the mean p(z) of the catalog's scored rows.

    RAIL's stackers ignore `weight`, and this is the only p(z) that leaves their n(z) unchanged.
    A row of zeros would not do: qp normalises it to NaN whenever it reads or slices an ensemble.
    """

    density_sum: Any = 0.0
    scored_count: int = 0
    # For each chunk that has unscored rows, by the index of its first row.
    unscored_masks: dict[int, Array] = field(default_factory=dict)

    def add_chunk(self, start: int, ensemble: Any) -> None:
        # `objdata` would drop the row axis if there is one row.
        self.add_rows(start, ensemble.dist.pdfs, ~np.isnan(ensemble.ancil["co_score"]))

    def add_rows(self, start: int, densities: Array, scored: Array) -> None:
        for index in range(0, len(scored), _SUM_BLOCK_ROWS):
            block = slice(index, index + _SUM_BLOCK_ROWS)
            self.density_sum += (scored[block] @ densities[block]).astype(np.float64)
        self.scored_count += int(scored.sum())
        if not scored.all():
            self.unscored_masks[start] = ~scored

    def fill_rows(self, densities: Any, communicator: Any = None) -> None:
        """Update the catalog's array or HDF5 dataset in place, unless no row was scored.

        With an MPI `communicator`, the mean is over the chunks of all its processes.
        """
        density_sum, scored_count = self.density_sum, self.scored_count
        if communicator:
            density_sum, scored_count = map(communicator.allreduce, (density_sum, scored_count))
        if not scored_count:
            return
        for start, unscored in self.unscored_masks.items():
            indices = start + np.flatnonzero(unscored)
            # Rewriting a range of a file takes less time than many writes of single rows.
            gaps = np.flatnonzero(np.diff(indices) > _MAX_REWRITTEN_ROWS)
            for run in np.split(indices, gaps + 1):
                rows = slice(run[0], run[-1] + 1)
                chunk = densities[rows]
                chunk[run - run[0]] = density_sum / scored_count
                densities[rows] = chunk
