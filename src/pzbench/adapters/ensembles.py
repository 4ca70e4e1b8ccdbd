"""Flags and p(z) as a `qp.Ensemble`, with the ancillary data that DESC's tools look for."""

import gc
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import pyarrow as pa

from pzbench.adapters.imputed_pdfs import MeanPdfImputer
from pzbench.backends.pool.blas import use_single_blas_thread
from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog_input import CatalogInput
from pzbench.common.tables import Source, to_filled_numpy
from pzbench.common.tables.arrow import get_decoded_type, get_portable_type
from pzbench.common.tables.writers.provenance import Provenance
from pzbench.survey.inference.flagging import FlagJob
from pzbench.survey.inference.output_options import OutputOptions
from pzbench.survey.inference.pdf_column import (
    PDF_COLUMN,
    drop_pdf_column,
    get_pdf,
    get_pdf_edges,
    get_pdf_sharpening,
    get_pdf_subdivisions,
)

OBJECT_ID, POINT_ESTIMATE = "object_id", "zmode"
_RAIL_ID_NAMES = OBJECT_ID, "objectId"  # the defaults of `id_col` and `object_id_col`
# An outlier by any metric, and in no tomographic bin. RAIL's evaluator skips a NaN, which would
# understate the outlier rate.
NO_ESTIMATE = -1
_MIN_BIN_COUNT = 300  # as on RAIL's own grid
_BIN_COUNT_STEP = 100  # so that a slight sharpening does not enlarge the file
_BAND_WIDTH, _CACHED_ROWS = 32, 384


def configure_qp_output(
    source: Source, catalog: CatalogInput, options: OutputOptions
) -> tuple[CatalogInput, OutputOptions]:
    """Request p(z), and make the default ID the one that RAIL's estimator would take."""
    if find_spec("qp") is None:
        raise InputError(
            "`qp` needs the package qp-prob. Install pzbench with its qp extra: "
            "pip install '.[qp]' in a clone."
        )
    default_id = next((name for name in _RAIL_ID_NAMES if name in source.columns), None)
    return replace(catalog, id=catalog.id or default_id), replace(options, pdf_column=True)


@dataclass(frozen=True)
class AncillaryColumns:
    """Which columns of the flags go with p(z)."""

    id_column: str  # becomes `object_id`
    other_columns: list[str]
    integer_id_type: pa.DataType | None  # the type to which text IDs are cast, if they are integers

    @classmethod
    def from_job(cls, job: FlagJob, source: Source) -> Self:
        """Other DESC files hold IDs as integers, so a text file's must become them to match.

        An ID column that the user lists in `keep` also stays under its own name.
        """
        id_column = job.columns.id
        renamed = {id_column or "row"} - (
            {*map(source.resolve_column, job.options.keep)} - {OBJECT_ID}
        )
        other_columns = [name for name in job.column_names if name not in renamed]
        if collisions := {OBJECT_ID, POINT_ESTIMATE} & {*other_columns}:
            raise InputError(
                f"qp's data has its own {collisions.pop()!r}. Rename yours to keep it."
            )
        id_type = source.infer_number_types([id_column]).get(id_column) if id_column else None
        integer_type = id_type if id_type and pa.types.is_integer(id_type) else None
        return cls(id_column or "row", other_columns, integer_type)

    def select_columns(self, flags: pa.RecordBatch) -> pa.RecordBatch:
        require_numbers_or_text(flags, [self.id_column, *self.other_columns])
        ids = (
            flags[self.id_column].cast(self.integer_id_type)
            if self.integer_id_type
            else flags[self.id_column]
        )
        return flags.select([*self.other_columns, PDF_COLUMN]).add_column(0, OBJECT_ID, ids)


def require_numbers_or_text(flags: pa.RecordBatch, names: Iterable[str]) -> None:
    """qp's ancillary data has no other types, so the rest must be convertible to text."""
    for name in names:
        column = flags[name]
        if (
            get_decoded_type(column.type) == pa.string()
            or get_portable_type(column.type) != pa.string()
        ):
            continue
        try:
            column.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise InputError(
                f"qp holds only numbers and UTF-8 text, and column {name!r} is {column.type}. "
                "Convert it to text, such as hexadecimal, or choose another ID or `keep` column."
            ) from None


@contextmanager
def freeze_garbage_collector() -> Iterator[None]:
    """For a loop that builds one ensemble per chunk, and must call `gc.collect` to free it.

    Traversing every imported object would take longer than a chunk does, so those are frozen.
    """
    gc.freeze()
    try:
        with use_single_blas_thread():
            yield
    finally:
        gc.unfreeze()


def compute_uniform_edges(schema: pa.Schema) -> Array:
    """Edges over the range of the flags' p(z), of bins that are narrow enough to resolve it.

    qp takes the first bin's width for that of all, so on the model's own bins, which widen with
    redshift, it would give 0.67 as the mean of a peak at z = 2.
    """
    edges = get_pdf_edges(schema)
    # Subdivided bins are matched at z = 1, where they are twice as wide, to limit the file's size.
    width = np.diff(edges).min() * min(get_pdf_subdivisions(schema), 2)
    # The minimum is for the network's own p(z), so it grows as calibration sharpens that.
    step_count = int(_MIN_BIN_COUNT * get_pdf_sharpening(schema) / _BIN_COUNT_STEP)
    bin_count = max(step_count * _BIN_COUNT_STEP, math.ceil(np.ptp(edges) / width))
    return np.linspace(edges[0], edges[-1], bin_count + 1)


def build_catalog_ensemble(flags: pa.RecordBatch, provenance: Provenance) -> Any:
    """The ensemble of a whole catalog in memory."""
    ensemble, imputer = to_ensemble(flags), MeanPdfImputer()
    imputer.add_chunk(0, ensemble)
    imputer.fill_rows(ensemble.dist.pdfs)
    ensemble.provenance = provenance  # qp passes `metadata` to the distribution's constructor.
    return ensemble


def to_ensemble(flags: pa.RecordBatch, grid: Array | None = None) -> Any:
    """An entry for each row, on bins whose edges are `grid`."""
    table = drop_pdf_column(flags)
    columns = dict(zip(table.column_names, map(to_filled_numpy, table.columns), strict=True))
    grid = compute_uniform_edges(flags.schema) if grid is None else grid
    return create_histograms(grid, compute_densities(flags, grid), build_ancillary_data(columns))


def build_ancillary_data(columns: Mapping[str, Array]) -> dict[str, Array]:
    """Add the point estimate to the flags' `columns`, and give an unscored row a weight of 0."""
    scored = ~np.isnan(columns["co_score"])
    return {
        **columns,
        POINT_ESTIMATE: np.where(scored, columns["z_phot"], NO_ESTIMATE),
        "weight": np.where(scored, columns["weight"], 0),
    }


def create_histograms(edges: Array, densities: Array, ancillary: dict[str, Array]) -> Any:
    """A `qp.Ensemble` that shares the memory of `densities`, which are normalised already."""
    import qp

    return qp.hist.create_ensemble(edges, densities, norm=False, warn=False, ancil=ancillary)


def compute_densities(flags: pa.RecordBatch, grid: Array) -> Array:
    """The flags' p(z), as densities that integrate to 1 over `grid`.

    An unscored row gets a flat one, for `MeanPdfImputer` to replace.
    """
    pdf, edges = get_pdf(flags), get_pdf_edges(flags.schema)
    # The fraction of each of the model's bins (rows) that lies in each bin of the grid.
    overlap_fractions = np.diff(((grid - edges[:-1, None]) / np.diff(edges)[:, None]).clip(0, 1))
    matrix = (overlap_fractions / np.diff(grid)).astype(np.float32)
    total = pdf @ overlap_fractions.sum(axis=1).astype(np.float32)
    is_empty = total < np.finfo(np.float32).tiny
    scales = 1 / np.where(is_empty, 1, total)[:, None]
    # The matrix is banded, so each group of its columns needs only a range of its rows.
    bands = []
    for start in range(0, len(grid) - 1, _BAND_WIDTH):
        columns = slice(start, start + _BAND_WIDTH)
        indices = np.flatnonzero(matrix[:, columns].any(axis=1))
        bands.append((slice(indices.min(initial=len(matrix)), indices.max(initial=0) + 1), columns))
    densities = np.empty((len(pdf), len(grid) - 1), np.float32)
    for start in range(0, len(pdf), _CACHED_ROWS):
        rows = slice(start, start + _CACHED_ROWS)
        block = pdf[rows] * scales[rows]
        for bins, columns in bands:
            np.matmul(block[:, bins], matrix[bins, columns], out=densities[rows, columns])
    densities[is_empty] = 1 / np.ptp(grid)
    return densities
