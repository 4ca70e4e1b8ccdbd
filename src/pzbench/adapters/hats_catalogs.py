"""LSDB's catalogs, which stay lazy: HATS files, read a sky pixel at a time."""

import sys
import warnings
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import pyarrow as pa

from pzbench.common.errors import InputError
from pzbench.common.galaxies.id_columns import find_id_column
from pzbench.common.tables.arrow import get_decoded_type
from pzbench.common.tables.columns import locate_column
from pzbench.common.tables.writers.provenance import Provenance, encode_provenance


def is_lsdb(table: Any) -> bool:
    # A library that was never imported cannot have made the table.
    return "lsdb" in sys.modules and isinstance(table, sys.modules["lsdb"].Catalog)


def get_coordinate_columns(catalog: Any) -> list[str]:
    info = catalog.hc_structure.catalog_info
    return [name for name in (info.ra_column, info.dec_column) if name in catalog.columns]


def require_loaded(catalog: Any, names: Sequence[str]) -> None:
    """A catalog may open with only some of its columns, without the user asking for that."""
    unloaded = {*catalog.all_columns} - {*catalog.columns}
    if missing := [name for name in names if name in unloaded]:
        raise InputError(
            f"The catalog has {', '.join(missing)}, but was opened without them. "
            'Open it with lsdb.open_catalog(path, columns="all"): only those in use are read.'
        )


def warn_of_unloaded_id(catalog: Any, model_id_column: str | None) -> None:
    if id_column := find_id_column(catalog.all_columns, model_id_column):
        warnings.warn(
            f"The catalog has the ID column {id_column!r}, but was opened without it, so the flags "
            'have no ID. Open it with lsdb.open_catalog(path, columns="all") to keep the ID.',
            stacklevel=4,
        )


def select_columns(catalog: Any, names: Sequence[str]) -> Any:
    """The catalog's coordinates and the columns of `names`, read alone where that is safe."""
    available = [*catalog.columns, *filter(None, catalog.meta.index.names)]
    required = {
        *get_coordinate_columns(catalog),
        *(locate_column(name, available, "the catalog")[0] for name in names),
    }
    columns = [name for name in catalog.columns if name in required]
    projected = copy(catalog)
    projected._operation = _apply_projection(catalog._operation, columns)
    if catalog.margin is not None:
        projected.margin = copy(catalog.margin)
        projected.margin._operation = _apply_projection(catalog.margin._operation, columns)
    return projected[columns]


def map_flags(
    catalog: Any, flag_partition: Callable[[Any], pa.Table], provenance: Provenance
) -> Any:
    """A lazy catalog with `flag` applied to each partition, including the margin's."""
    from pzbench.adapters.hats_flags import convert_to_flag_catalog  # it imports LSDB

    flags = catalog.map_partitions(
        _flag_partition, flag_partition, meta=_flag_partition(catalog.meta, flag_partition)
    )
    # These reach `hats.properties` when the catalog is written.
    structure = flags.hc_structure
    structure.catalog_info = structure.catalog_info.copy_and_update(**encode_provenance(provenance))
    return convert_to_flag_catalog(flags)


def _flag_partition(frame: Any, flag_partition: Callable[[Any], pa.Table]) -> Any:
    """Arrow's types, as in a catalog that LSDB has read, with the HEALPix index kept."""
    import pandas as pd

    flags = flag_partition(frame)
    flags = flags.drop_columns([name for name in frame.index.names if name in flags.column_names])
    schema = pa.schema((field.name, get_decoded_type(field.type)) for field in flags.schema)
    return flags.cast(schema).to_pandas(types_mapper=pd.ArrowDtype).set_axis(frame.index)


def _apply_projection(operation: Any, columns: list[str]) -> Any:
    """LSDB reads every column that was opened, and selects afterwards, with no public alternative.

    So this pushes the projection down to the read, through operations that need only the
    coordinates. Any other operation, such as a query or a crossmatch, is unchanged.
    """
    from lsdb.core.search import region_search
    from lsdb.loaders.hats.read_hats import read_pixel
    from lsdb.operations.lsdb_ops import FromHealpixMap, MapPartitions, SelectColumns, SelectPixels

    if type(operation) is FromHealpixMap and operation.func is read_pixel:
        return FromHealpixMap(
            read_pixel,
            operation.pixels,
            meta=operation.meta[columns],
            **operation.kwargs | {"columns": columns},
        )
    if type(operation) is SelectColumns:
        return _apply_projection(operation.base, columns)
    if type(operation) is SelectPixels:
        return SelectPixels(_apply_projection(operation.base, columns), operation.pixels)
    if type(operation) is MapPartitions:
        owner = type(getattr(operation.func, "__self__", None))
        if owner.__module__ == region_search.__name__:
            return MapPartitions(
                _apply_projection(operation.base, columns), operation.func, *operation.args
            )
    return operation
