"""A qp file, written batch by batch and atomically.

It has the layout of qp's own writer, which needs the number of rows first and is slow to import.
"""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from pzbench.adapters.ensembles import (
    AncillaryColumns,
    build_ancillary_data,
    compute_densities,
    compute_uniform_edges,
)
from pzbench.adapters.imputed_pdfs import MeanPdfImputer
from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.files import translate_write_errors, write_atomically
from pzbench.common.outputs import OutputPolicy
from pzbench.common.tables import to_numpy
from pzbench.common.tables.writers.provenance import PROVENANCE_KEYS, Provenance
from pzbench.common.tables.writers.registry import SIGNATURE_KEY, compute_signature
from pzbench.common.tables.writers.spool import Spool, open_spool
from pzbench.survey.inference.pdf_column import drop_pdf_column

_GROUPS = {"meta", "data", "ancil"}
_CHUNK_ROWS = 128


@dataclass
class QpWriter:
    """p(z) is written at once. The ancillary data waits in a spool, for its longest text."""

    path: Path
    raw_file: IO[bytes]
    densities: Any  # the HDF5 dataset
    grid: Array
    ancillary: AncillaryColumns
    spool: Spool
    sync_executor: ThreadPoolExecutor
    imputer: MeanPdfImputer = field(default_factory=MeanPdfImputer)
    pending_sync: Future[None] | None = None

    def write(self, flags: pa.RecordBatch) -> None:
        densities, start = compute_densities(flags, self.grid), self.spool.row_count
        self.imputer.add_rows(start, densities, to_numpy(flags["co_score"].is_valid()))
        with translate_write_errors(self.path):
            self.spool.write(drop_pdf_column(self.ancillary.select_columns(flags)))
            self.densities.resize(self.spool.row_count, axis=0)
            self.densities[start:] = densities
            # The disk then works while later batches are computed, and not after the last one.
            if self.pending_sync is None or self.pending_sync.done():
                self._wait_for_sync()
                self.pending_sync = self.sync_executor.submit(os.fsync, self.raw_file.fileno())

    def finish(self) -> None:
        """Complete the temporary file, which is renamed to `path` when `open_qp_writer` exits."""
        file = self.densities.file
        with translate_write_errors(self.path):
            self.imputer.fill_rows(self.densities)
            self._write_ancillary_data(file.create_group("ancil"))
            file["meta/pdf_name"], file["meta/pdf_version"] = np.array([b"hist"]), [0]
            file["meta/bins"] = self.grid[None]
            file.attrs[SIGNATURE_KEY] = compute_signature(sorted(file["ancil"]))
            file.close()
            self.raw_file.flush()
            self._wait_for_sync()

    def _wait_for_sync(self) -> None:
        if self.pending_sync:
            self.pending_sync.result()

    def _write_ancillary_data(self, group: Any) -> None:
        spool, start = self.spool, 0
        for flags in spool.iter_batches(sum(column.dtype.itemsize for column in spool.columns)):
            columns = {
                column.name: column.to_fixed_width(flags[column.name], -(column.dtype.kind == "i"))
                for column in spool.columns
            }
            for name, values in build_ancillary_data(columns).items():
                if name not in group:
                    group.create_dataset(name, (spool.row_count,), values.dtype)
                group[name][start : start + len(flags)] = values
            start += len(flags)


@contextmanager
def open_qp_writer(
    path: Path,
    first_batch: pa.RecordBatch,
    row_count: int | None,
    ancillary: AncillaryColumns,
    input_paths: Sequence[Path],
    overwrite: bool,
    provenance: Provenance,
) -> Iterator[QpWriter]:
    """For batches like `first_batch`, with `row_count` rows in all if that is known.

    `OutputPolicy` decides what `path` may replace.
    """
    import h5py

    from pzbench.common.tables.writers.hdf5 import close_hdf5_on_exit

    if path.suffix != ".hdf5":
        raise InputError(f"qp identifies its files by their suffix, so {path} should end in .hdf5.")
    schema = drop_pdf_column(ancillary.select_columns(first_batch)).schema
    if invalid := [name for name in schema.names if "/" in name or "\0" in name or name == "."]:
        raise InputError(
            "A qp file cannot hold a column whose name is '.', or has a slash or a NUL character. "
            f"Rename {invalid[0]!r}."
        )
    OutputPolicy(input_paths, overwrite).check_file(path, _is_pzbench_qp_file)
    grid = compute_uniform_edges(first_batch.schema)
    bin_count = len(grid) - 1
    with write_atomically(path) as temporary_path, ExitStack() as exit_stack:
        if shutil.disk_usage(temporary_path.parent).free < 4 * bin_count * (row_count or 0):
            raise OSError(errno.ENOSPC, "")  # before a large catalog is flagged in vain
        spool = exit_stack.enter_context(open_spool(path, schema))
        # Through a Python file and with no chunk cache, HDF5 can recover from a full disk.
        raw_file = exit_stack.enter_context(temporary_path.open("wb+"))
        file = exit_stack.enter_context(close_hdf5_on_exit(h5py.File(raw_file, "w", rdcc_nbytes=0)))
        file.attrs.update(provenance)
        densities = file.create_dataset(
            "data/pdfs",
            (0, bin_count),
            np.float32,
            maxshape=(None, bin_count),
            chunks=(_CHUNK_ROWS, bin_count),
            fill_time="never",
        )
        sync_executor = exit_stack.enter_context(ThreadPoolExecutor(1))
        yield QpWriter(path, raw_file, densities, grid, ancillary, spool, sync_executor)
        # A large catalog takes long enough for someone to save a file there.
        OutputPolicy((), overwrite).check_file(path, _is_pzbench_qp_file)


def _is_pzbench_qp_file(path: Path) -> bool:
    """It has our mark, and nothing that a user could have added."""
    import h5py

    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        attributes = {key: file.attrs[key] for key in file.attrs if key not in PROVENANCE_KEYS}
        return {*file} == _GROUPS and attributes == {
            SIGNATURE_KEY: compute_signature(sorted(file["ancil"]))
        }
