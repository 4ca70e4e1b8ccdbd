"""Dask DataFrames and LSDB catalogs, flagged and counted a partition at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any
from uuid import uuid4

import pyarrow as pa

from pzbench.adapters import hats_catalogs
from pzbench.adapters.frames import convert_to_input_type
from pzbench.backends.pool.blas import use_single_blas_thread
from pzbench.common.galaxies.catalog_input import CatalogInput
from pzbench.common.galaxies.failed_fits import find_indicators
from pzbench.common.methods.predictor import Predictor
from pzbench.common.tables import open_catalog
from pzbench.common.tables.writers.provenance import Provenance
from pzbench.survey.inference.flagging import FlagJob
from pzbench.survey.inference.output_options import OutputOptions
from pzbench.survey.model_file import ModelCard
from pzbench.survey.shift.shift_detection import CatalogStatistics

_REDUCTION_FAN_IN = 8


def is_lazy(table: Any) -> bool:
    return hasattr(type(table), "map_partitions")


def prepare_job(
    card: ModelCard, predictor: Predictor, catalog: CatalogInput, options: OutputOptions
) -> tuple[FlagJob, Any]:
    """Return the job, and the table with the columns that it needs. No row is read."""
    catalog.require_no_photoz_file("a lazy table")
    table: Any = catalog.table
    if not hats_catalogs.is_lsdb(table):
        source = open_catalog(table._meta)
        return FlagJob.from_source(card, predictor, source, catalog, options), table
    input_columns = catalog.map_columns(card.spec.catalog).numeric_columns
    hats_catalogs.require_loaded(
        table, [*filter(None, [catalog.id]), *options.keep, *input_columns]
    )
    options = replace(options, keep=[*hats_catalogs.get_coordinate_columns(table), *options.keep])
    job = FlagJob.from_source(card, predictor, open_catalog(table.meta), catalog, options)
    if job.columns.id is None:
        hats_catalogs.warn_of_unloaded_id(table, card.spec.catalog.id)
    indicators = find_indicators(job.columns.photoz or "", list(table.columns))
    return job, hats_catalogs.select_columns(
        table, [*job.copied_columns, *input_columns, *indicators]
    )


def flag_table(job: FlagJob, table: Any, provenance: Provenance) -> Any:
    if hats_catalogs.is_lsdb(table):
        return hats_catalogs.map_flags(table, partial(_flag_to_arrow, job), provenance)
    flag_partition = partial(_flag_to_frame, job, provenance)
    return table.map_partitions(flag_partition, meta=flag_partition(table._meta))


def compute_statistics(job: FlagJob, table: Any) -> CatalogStatistics:
    """Computed now, on the Dask client if there is one."""
    if not (partitions := table.to_delayed()):
        return CatalogStatistics()
    statistics: CatalogStatistics = build_statistics_task(job, partitions).compute()
    return statistics


def build_statistics_task(job: FlagJob, partitions: Sequence[Any]) -> Any:
    """Return a `Delayed` sum of the statistics of `partitions`, which share one task graph.

    `dask.delayed` would copy that graph for each partition, which takes quadratic time.
    """
    from dask.delayed import Delayed
    from dask.task_spec import DataNode, Task, TaskRef

    graph, name = dict(partitions[0].dask), f"pzbench-check-{uuid4().hex}"
    graph[name] = DataNode(name, job)

    def add_task(function: Callable[..., CatalogStatistics], *input_keys: Any) -> tuple[str, int]:
        key = name, len(graph)
        graph[key] = Task(key, function, *map(TaskRef, input_keys))
        return key

    keys = [add_task(_compute_partition_statistics, name, item.key) for item in partitions]
    while len(keys) > 1:  # a tree reduction, so that no worker holds every sample
        keys = [add_task(_sum_statistics, *group) for group in batched(keys, _REDUCTION_FAN_IN)]
    return Delayed(keys[0], graph)  # type: ignore[no-untyped-call]


def _flag_to_arrow(job: FlagJob, partition: Any) -> pa.Table:
    with use_single_blas_thread():
        batches = job.read_batches(open_catalog(partition))
        return pa.Table.from_batches(job.flag(batch, include_sample=False)[0] for batch in batches)


def _flag_to_frame(job: FlagJob, provenance: Provenance, partition: Any) -> Any:
    return convert_to_input_type(partition, _flag_to_arrow(job, partition), provenance)


def _compute_partition_statistics(job: FlagJob, partition: Any) -> CatalogStatistics:
    with use_single_blas_thread():
        return sum(
            (job.flag(batch)[1] for batch in job.read_batches(open_catalog(partition))),
            CatalogStatistics(),
        )


def _sum_statistics(*statistics: CatalogStatistics) -> CatalogStatistics:
    return sum(statistics, CatalogStatistics())
