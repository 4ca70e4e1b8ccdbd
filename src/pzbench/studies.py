"""`pzbench.run_study` and `pzbench.load_study`."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from pzbench.backends import get_default_backend
from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.study.grid import MAX_CELL_COUNT, Grid, list_study_paths
from pzbench.benchmarks.study.plan import SweepPlan, build_catalog_settings
from pzbench.benchmarks.study.records import Run
from pzbench.benchmarks.study.run_table import build_run_table
from pzbench.benchmarks.study.sweep import ExecutionOptions, run_sweep
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog_input import CatalogInput, NameList, parse_names
from pzbench.common.outputs import OutputPolicy
from pzbench.common.spec_files import list_spec_paths, load_spec

if TYPE_CHECKING:
    import pandas as pd


class Study:
    """The saved runs of a study, a grid or a `bench` file. It can be used wherever a path can.

    Attributes:
        path: The directory or file that holds the runs.
    """

    def __init__(self, path: Path, records: list[Run]) -> None:
        self.path, self._records = path, records

    @cached_property
    def runs(self) -> "pd.DataFrame":
        """A DataFrame with one row per backend and seed, and per cell of a grid.

        It has the columns of runs.csv, one column per library (`jax_version`) and one per spec key
        (`split_seed`, `classifier.co_fraction`). Rates are fractions, and undefined metrics are
        NaN. `precision` is the metric; the spec key of that name is in `float_type`.
        """
        return build_run_table(self._records)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        backends = ", ".join(sorted({run.backend for run in self._records}))
        return f"<pzbench.Study {self.path}: {len(self._records)} runs of {backends or 'nothing'}>"


def run_study(
    spec: str | Path = "quick",
    *,
    backend: NameList = None,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, object] | None = None,
    grid: Mapping[str, Iterable[object]] | None = None,
    seeds: int | None = None,
    catalog: object = None,
    bands: NameList = None,
    redshift: str | None = None,
    photoz: str | None = None,
    fluxes: bool = False,
    preset: str | None = None,
    device: str | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    stack: int | None = None,
    parity: bool = True,
    pool_configurations: bool = False,
    overwrite: bool = False,
) -> Study:
    """Train the seeds of a spec that have no record yet, as `pzbench run` does.

    Args:
        spec: "quick", "steady", "paper" or a TOML file.
        backend: One or more of "torch", "tf", "jax" and "numpy"; by default the fastest installed.
        out: The study's directory; by default one in `runs`, named after the study.
        settings: Spec keys to override, such as `{"classifier.co_fraction": 0.3}`.
        grid: Values of spec keys, such as `{"split_seed": [0, 5, 6]}`. Each combination is a study
            in a subdirectory of `out`.
        seeds: How many seeds to train.
        catalog: Replaces the spec's: a pandas, astropy or Arrow table, one or more paths, or
            "mock", "cosmos" or "hsc-4k".
        bands: Columns of magnitudes, in order of wavelength.
        redshift: Column of true redshifts.
        photoz: Column of another code's photo-z.
        fluxes: Whether the bands are fluxes, in any one unit.
        preset: "cosmos", "cosmos2015", "hsc", "lsst" or "mock", instead of the column names.
        device: "auto", "cpu" or "cuda".
        scheduler: The address of a Dask cluster to train on.
        workers: The number of local worker processes; by default one per core.
        stack: The number of seeds that one worker trains at once.
        parity: Whether to check each framework against the NumPy reference before it trains.
        pool_configurations: Whether a backend's runs may differ in framework version or device.
        overwrite: Whether to replace files that pzbench did not write. Inputs are never replaced.

    Returns:
        The `Study`, with every run that `out` holds.

    Raises:
        InputError: Before any training, if an argument, a cell of the grid or the catalog is
            invalid, if a backend is not installed, or if `out` holds another study.
        ParityError: If a framework fails its parity check. The others are trained and saved first.
    """
    backends = [get_default_backend()] if backend is None else parse_names(backend)
    if not backends:
        raise InputError(f"`backend` must name a backend, such as torch,tf,jax; got {backend!r}.")
    for name, count in ("workers", workers), ("stack", stack):
        if count is not None and not (isinstance(count, Integral) and count >= 1):
            raise InputError(f"`{name}` must be an integer of 1 or more; got {count!r}.")
    catalog_settings = build_catalog_settings(
        CatalogInput.from_options(
            catalog,
            role="training",
            bands=bands,
            redshift=redshift,
            photoz=photoz,
            fluxes=fluxes,
            preset=preset,
        )
    )
    options = {"seeds": seeds, "device": device}
    overrides = {key: value for key, value in options.items() if value is not None}
    plan = SweepPlan(
        load_spec(spec, {**(settings or {}), **overrides, **catalog_settings}),
        backends,
        None if out is None else Path(out),
        grid=_parse_grid(grid or {}),
        table=None if "catalog.name" in catalog_settings else catalog,
        parity=parity,
        pool_configurations=pool_configurations,
        outputs=OutputPolicy(list_spec_paths(spec), overwrite),
    )
    run_sweep(plan, ExecutionOptions(scheduler, workers, stack, pool_configurations))
    return load_study(plan.path)


def load_study(path: str | os.PathLike[str]) -> Study:
    """Read saved runs. This trains nothing, and needs no framework.

    Args:
        path: The directory of a study or of a grid, or a file from `pzbench bench`.

    Returns:
        The `Study`.

    Raises:
        InputError: If `path` holds no run records, or one of them is damaged.
    """
    study_path = Path(path)
    if study_path.is_file():
        from pzbench.benchmarks.timing.timing_file import TimingFile

        return Study(study_path, TimingFile.read(study_path).findings.records)
    directories = map(StudyDirectory, list_study_paths(study_path))
    if not (records := [run for directory in directories for run in directory.read_runs()]):
        raise InputError(
            f"{study_path} holds no run records. Give the directory of a study or of a grid, or a "
            "file from `pzbench bench`."
        )
    return Study(study_path, records)


def _parse_grid(grid: Mapping[str, Iterable[object]]) -> Grid:
    if not isinstance(grid, Mapping):
        raise InputError(f'`grid` must be a dict, such as {{"split_seed": [0, 5]}}; got {grid!r}.')
    values_by_key = {}
    for key, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        values_by_key[key] = list(islice(values, MAX_CELL_COUNT + 1)) if is_list else []
        if not values_by_key[key]:
            raise InputError(f"`grid` must list one or more values for {key}; got {values!r}.")
    return values_by_key
