"""The files of a search: cells.csv, trade-off.png, winner.toml and the cache that resumes it.

Those names belong to the first backend. Each further one appends its name, as in cells-jax.csv.
"""

import csv
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from filelock import FileLock
from matplotlib.figure import Figure

from pzbench.common.files import write_files_atomically
from pzbench.common.outputs import (
    OutputPolicy,
    SignatureCheck,
    is_unrecognized_file,
    read_csv_header,
    read_prefix,
)
from pzbench.common.report import figures
from pzbench.common.report.figures import create_panels
from pzbench.common.report.ownership import is_pzbench_figure
from pzbench.common.spec import Spec
from pzbench.common.spec_files import flatten_tree, to_toml
from pzbench.common.tables.writers.text import encode_csv

_RESULT_COLUMNS = ["caught", "lost", "caught_sd", "lost_sd", "winner"]
_BACKEND_COLUMN = "backend"
_WINNER_START = "# Tuned for "


class ResultPaths(NamedTuple):
    cells: Path
    trade_off: Path
    winner: Path


@dataclass(frozen=True)
class TuningDirectory:
    path: Path
    backend: str
    outputs: OutputPolicy

    @property
    def cache_directory(self) -> Path:
        """Its files are named by a hash of what they depend on, and none is ever replaced."""
        return self.path / "cache"

    def check_outputs(self) -> ResultPaths:
        """Return this backend's result paths, after applying the rule of `outputs` to them."""
        suffix = f"-{self.backend}" if self._holds_another_backend() else ""
        paths = ResultPaths(
            self.path / f"cells{suffix}.csv",
            self.path / f"trade-off{suffix}.png",
            self.path / f"winner{suffix}.toml",
        )
        files: dict[Path, SignatureCheck] = {
            paths.cells: _has_results_header,
            paths.trade_off: is_pzbench_figure,
            paths.winner: lambda file: read_prefix(file).startswith(_WINNER_START.encode()),
        }
        self.outputs.check_directory(self.path, files)
        self.outputs.check_writable(self.cache_directory)
        return paths

    def write_results(
        self,
        rows: Sequence[Mapping[str, object]],
        figure: Figure,
        objective: str,
        best_spec: Spec | None,
    ) -> ResultPaths:
        table = pa.RecordBatch.from_pylist([{**row, _BACKEND_COLUMN: self.backend} for row in rows])
        image = figures.render_figure(figure, "png")
        # A search takes long enough for a user, or another backend's search, to save a file there.
        with FileLock(self.cache_directory / ".results.lock"):
            paths = self.check_outputs()
            contents = {paths.cells: encode_csv(table), paths.trade_off: image}
            if best_spec:
                text = f"{_WINNER_START}{objective}.\n{to_toml(best_spec, self.path)}"
                contents[paths.winner] = text.encode()
            write_files_atomically(contents)
        return paths

    def _holds_another_backend(self) -> bool:
        """Also true for a cells.csv of 0.2.0, which does not name its backend."""
        file = self.path / "cells.csv"
        if not os.path.lexists(file) or is_unrecognized_file(file, _has_results_header):
            return False
        with file.open(encoding="utf-8", errors="replace", newline="") as stream:
            return any(row.get(_BACKEND_COLUMN) != self.backend for row in csv.DictReader(stream))


def _has_results_header(file: Path) -> bool:
    """Of any grid."""
    header = [name for name in read_csv_header(file) if name != _BACKEND_COLUMN]
    keys, count = dict(flatten_tree(Spec().model_dump())), len(_RESULT_COLUMNS)
    return header[-count:] == _RESULT_COLUMNS and all(key in keys for key in header[:-count])


def plot_trade_off(
    no_flag_rates: Sequence[float],
    co_recalls: Sequence[float],
    max_no_loss: float,
    best_index: int | None,
) -> Figure:
    figure, (axes,) = create_panels(1, height=4.5)
    x, y = 100 * np.array([no_flag_rates, co_recalls])
    axes.scatter(x, y, s=18, label="a cell, mean over seeds")
    axes.axvline(100 * max_no_loss, color="0.4", linestyle="--", linewidth=1, label="cap")
    if best_index is not None:
        axes.scatter(x[best_index], y[best_index], s=160, marker="*", color="C3", label="winner")
    axes.set(xlabel="NOs lost, %", ylabel="COs caught, %", title="On validation rows")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend(frameon=False, loc="lower right")
    return figure
