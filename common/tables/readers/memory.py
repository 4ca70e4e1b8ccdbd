"""In-memory tables. They are never modified, and only the requested columns are converted."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pzbench.common.errors import InputError
from pzbench.common.tables.arrow import to_arrow
from pzbench.common.tables.metadata import (
    build_range_column,
    get_field_units,
    parse_range_indexes,
    parse_table_units,
)
from pzbench.common.tables.readers.base import Reader

# The attributes that list the columns of a pandas or Arrow table, and of an astropy table.
_COLUMN_ATTRIBUTES = "columns", "colnames"
_DEFAULT_NAME = "the table"


def qualify_table_name(name: str, role: str) -> str:
    """Distinguish an unnamed table from another in the same message, by its `role`."""
    return f"the {role} table" if name == _DEFAULT_NAME else name


def create_memory_reader(table: Any, name: str = _DEFAULT_NAME) -> Reader:
    def is_instance_of(module: str, class_name: str) -> bool:
        # A library that was never imported cannot have made the table.
        return module in sys.modules and isinstance(table, getattr(sys.modules[module], class_name))

    table = unwrap_table(table)
    if isinstance(table, Mapping):
        return _create_dict_reader(table, name)
    if isinstance(table, pa.Table | pa.RecordBatch):
        return _create_arrow_reader(table, name)
    if is_instance_of("astropy.table", "Table"):
        columns = list(table.columns.items())
    elif is_instance_of("pandas", "DataFrame"):
        levels = [
            level for level in table.index.names if level is not None and level not in table.columns
        ]
        columns = [
            *((level, table.index.get_level_values(level)) for level in levels),
            *table.items(),
        ]
    elif hasattr(table, "map_partitions"):
        raise InputError(
            "Only `flag` and `check` take a Dask DataFrame or an LSDB catalog. "
            "Give `table.compute()` here."
        )
    else:
        raise InputError(
            f"Cannot read a {type(table).__name__} as a catalog. "
            "Give a path, a list of paths, a pandas, astropy or Arrow table, or a dict of arrays."
        )
    return MemoryReader(name, [(str(label), column) for label, column in columns], len(table))


def unwrap_table(table: Any) -> Any:
    """Unwrap `{"photometry": table}`, which is how tables_io returns an HDF5 group."""
    if not isinstance(table, Mapping) or not any(map(_is_table, table.values())):
        return table
    if len(table) > 1:
        example = next(key for key in table if _is_table(table[key]))
        raise InputError(
            f"The dict holds several tables, or a table among its columns: {list(table)}. "
            f"Give one, as in data[{example!r}]."
        )
    return unwrap_table(*table.values())


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or any(
        hasattr(type(value), attribute) for attribute in _COLUMN_ATTRIBUTES
    )


def _create_dict_reader(table: Mapping[Any, Any], name: str) -> Reader:
    # Scalars, such as a survey's name, are not columns.
    columns = [(str(label), cells) for label, cells in table.items() if _has_rows(cells)]
    lengths = {len(cells): label for label, cells in reversed(columns)}
    if not lengths:
        raise InputError("The dict holds no arrays. Give one for each column, by its name.")
    if len(lengths) > 1:
        description = ", ".join(
            f"{label!r} has {row_count:,}" for row_count, label in sorted(lengths.items())
        )
        raise InputError(
            f"The dict's arrays differ in length: {description} rows. Give each one row per galaxy."
        )
    return MemoryReader(name, columns, *lengths)


def _has_rows(value: Any) -> bool:
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, str | bytes)


def _create_arrow_reader(table: pa.Table | pa.RecordBatch, name: str) -> Reader:
    metadata = table.schema.metadata or {}
    range_indexes = parse_range_indexes(metadata, len(table))
    columns = [
        (label, build_range_column(range_indexes[label]))
        for label in range_indexes
        if label not in table.column_names
    ]
    columns += zip(table.column_names, table.columns, strict=True)
    reader = MemoryReader(name, columns, len(table))
    reader.units = {**get_field_units(table.schema), **parse_table_units(metadata, name)}
    return reader


class MemoryReader(Reader):
    def __init__(self, name: str, columns: list[tuple[str, Any]], row_count: int) -> None:
        self.name, self.row_count = name, row_count
        self.columns = [label for label, _ in columns]
        self._data = dict(columns)
        # Only astropy's columns: on a pandas one, `unit` may be a row's label.
        astropy_columns = (item for item in columns if not hasattr(item[1], "isna"))
        self.units = {label: _get_unit(column) for label, column in astropy_columns}

    def get_types(self, names: Sequence[str]) -> list[pa.DataType]:
        return [self._get_arrow_column(name).type for name in names]

    def iter_chunks(self, names: Sequence[str], batch_rows: int) -> Iterator[list[pa.Array]]:
        table = pa.Table.from_arrays([self._get_arrow_column(name) for name in names], names)
        return (batch.columns for batch in table.to_batches(batch_rows))

    def _get_arrow_column(self, name: str) -> pa.Array | pa.ChunkedArray:
        # The type of an object column depends on all its values, so convert it in one call.
        column = self._data[name]
        if isinstance(column, pa.Array | pa.ChunkedArray):
            return column
        try:
            self._data[name] = _convert_to_arrow(column)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(
                f"{self.name}: column {name!r} is not all numbers or all text ({error}). "
                "Convert it to one type."
            ) from error
        return self._data[name]


def _convert_to_arrow(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, list | tuple):  # NumPy would turn [1, "a"] into text
        return pa.array(column, from_pandas=True)
    if not hasattr(column, "isna"):  # NumPy or astropy
        mask = getattr(column, "mask", None)
        values = np.asarray(getattr(column, "unmasked", column))
        return to_arrow(values, None if mask is None else np.broadcast_to(mask, values.shape))
    if isinstance(column.dtype, np.dtype) and not column.dtype.isnative:  # pandas, from FITS
        return to_arrow(column.to_numpy())
    return pa.array(column, from_pandas=True)


def _get_unit(column: Any) -> str | None:
    unit = getattr(column, "unit", None)
    return None if unit is None else str(unit)
