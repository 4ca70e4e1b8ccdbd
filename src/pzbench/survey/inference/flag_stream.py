"""The flags of a whole catalog, as a stream of batches that ends with the shift check."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from pzbench.common.errors import InputError
from pzbench.common.tables import Source, to_arrow
from pzbench.common.terminal import log_info
from pzbench.survey.inference.flagging import STATUSES, FlagJob
from pzbench.survey.shift.shift_detection import CatalogStatistics


@dataclass
class FlagStream:
    job: FlagJob
    source: Source
    accept_shift: bool = False
    scheduler: str | None = None  # the address of a Dask cluster
    statistics: CatalogStatistics = field(
        default_factory=CatalogStatistics
    )  # of the batches yielded so far

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the flags, and then check the whole catalog unless `accept_shift`."""
        if self.scheduler is None:
            results = self.job.stream_flags(self.source)
        else:
            from pzbench.survey.inference.cluster import flag_on_cluster

            results = flag_on_cluster(self.scheduler, self.job, self.source)
        for batch, batch_statistics in results:
            self.statistics += batch_statistics
            yield batch
        if not self.accept_shift:
            self.job.check_catalog(self.source.name, self.statistics)

    def print_skipped_check(self) -> None:
        """Print the forecast, or the error that `accept_shift` avoided, after the last batch."""
        try:
            self.job.check_catalog(self.source.name, self.statistics)
        except InputError as error:
            # The sentences that name parameters are remedies, which the user has declined.
            findings = [sentence for sentence in str(error).split(". ") if "`" not in sentence]
            log_info(f"Warning: {'. '.join(findings)}.")

    def iter_batches_with_ids(self) -> Iterator[pa.RecordBatch]:
        """`iter_batches`, with the row index as the column `row` if the catalog has no ID."""
        start, needs_row_index = 0, self.job.needs_row_index
        for batch in self.iter_batches():
            if needs_row_index:
                batch = batch.add_column(0, "row", to_arrow(np.arange(start, start + len(batch))))
            yield batch
            start += len(batch)


def get_status_counts(statistics: CatalogStatistics) -> dict[str, int]:
    """Return the number of rows with each status, and under "flagged" the number flagged."""
    return {key: statistics.counts[key] for key in [*STATUSES, "flagged"]}
