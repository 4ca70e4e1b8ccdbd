"""p(z) in a batch of flags: one column of arrays, which carries its bins' edges."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pzbench.common.arrays import Array
from pzbench.common.tables import to_arrow, to_numpy

PDF_COLUMN = "p(z)"
_EDGES_KEY, _SUBDIVISIONS_KEY, _SHARPENING_KEY = b"edges", b"subdivisions", b"sharpening"


def append_pdf_column(
    flags: pa.RecordBatch, pdf: Array, edges: Sequence[float], subdivisions: int, sharpening: float
) -> pa.RecordBatch:
    """`pdf` is each bin's probability, (rows, bins), and all zero in a row that was not scored.

    Each of the network's bins is `subdivisions` of these, and calibration has made its sharpest
    p(z) `sharpening` times as sharp.
    """
    column = to_arrow(pdf)
    metadata = {
        _EDGES_KEY: np.array(edges, "<f8").tobytes(),
        _SUBDIVISIONS_KEY: str(subdivisions),
        _SHARPENING_KEY: str(sharpening),
    }
    return flags.append_column(pa.field(PDF_COLUMN, column.type, metadata=metadata), column)


def drop_pdf_column(flags: pa.RecordBatch) -> pa.RecordBatch:
    return flags.drop_columns(PDF_COLUMN) if PDF_COLUMN in flags.column_names else flags


def get_pdf_edges(schema: pa.Schema) -> Array:
    return np.frombuffer(schema.field(PDF_COLUMN).metadata[_EDGES_KEY], "<f8")


def get_pdf_subdivisions(schema: pa.Schema) -> int:
    return int(schema.field(PDF_COLUMN).metadata[_SUBDIVISIONS_KEY])


def get_pdf_sharpening(schema: pa.Schema) -> float:
    return float(schema.field(PDF_COLUMN).metadata[_SHARPENING_KEY])


def get_pdf(flags: pa.RecordBatch) -> Array:
    column = flags[PDF_COLUMN]
    return to_numpy(column.flatten()).reshape(len(column), column.type.list_size)
