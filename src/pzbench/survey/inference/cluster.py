"""A catalog flagged on a Dask cluster."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from pzbench.backends.pool.cluster import connect_to_scheduler
from pzbench.backends.pool.prefetch import map_with_prefetch
from pzbench.common.errors import InputError
from pzbench.common.tables.readers.registry import open_catalog
from pzbench.common.tables.source import Source
from pzbench.survey.inference.flagging import FlagJob
from pzbench.survey.shift.shift_detection import CatalogStatistics


def flag_on_cluster(
    address: str, job: FlagJob, source: Source
) -> Iterator[tuple[pa.RecordBatch, CatalogStatistics]]:
    """`FlagJob.stream` with a task per file. Workers must see the files at the same paths."""
    if len(source.paths) < 2:
        raise InputError(
            "`scheduler` runs one task per file, and the catalog has fewer than two. Give a "
            "directory of Parquet files, or omit `scheduler`."
        )
    # The copied columns' common types depend on every file of the catalog.
    schema = job.flag(next(job.read_batches(source, batch_size=1)))[0].schema
    with connect_to_scheduler(address) as client:
        if not (thread_count := sum(client.nthreads().values())):
            raise InputError(f"The Dask cluster at {address} has no workers. Start some.")
        submit = partial(client.get_executor(pure=False).submit, _flag_file, job)
        for results in map_with_prefetch(
            submit, [path.resolve() for path in source.paths], 2 * thread_count
        ):
            yield from ((batch.cast(schema), statistics) for batch, statistics in results)


def _flag_file(job: FlagJob, path: Path) -> list[tuple[pa.RecordBatch, CatalogStatistics]]:
    return list(map(job.flag, job.read_batches(open_catalog(path))))
