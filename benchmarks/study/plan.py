"""What a sweep will train and where, validated before any worker starts."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import get_args

from pzbench.backends import REFERENCE, check_backend_name
from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.study.grid import (
    CellSettings,
    Grid,
    GridDirectory,
    expand_grid,
    format_cell_name,
    require_used_keys,
)
from pzbench.benchmarks.study.records import Study
from pzbench.common.backend import Device
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import (
    Catalog,
    format_exclusion_counts,
    load_catalog,
    read_catalog,
)
from pzbench.common.galaxies.catalog_input import CatalogInput
from pzbench.common.galaxies.dataset import Dataset, prepare_dataset
from pzbench.common.galaxies.input_paths import list_training_paths
from pzbench.common.methods.registry import build_training_configs
from pzbench.common.outputs import DEFAULT_OUTPUT_POLICY, OutputPolicy
from pzbench.common.settings import CatalogSpec
from pzbench.common.spec import Spec
from pzbench.common.spec_files import flatten_tree, override_spec
from pzbench.common.tables import open_catalog
from pzbench.common.terminal import log_info


@dataclass(frozen=True)
class Cell:
    """One study of a plan. A plan without a grid has one cell."""

    spec: Spec
    study: Study
    directory: StudyDirectory
    description: str


class SweepPlan:
    """Constructing it validates every backend name, spec, catalog and output, and writes nothing.

    `table` is a catalog in memory, which replaces the one that `spec` names.
    """

    def __init__(
        self,
        spec: Spec,
        backends: Sequence[str],
        output_directory: Path | None,
        *,
        grid: Grid | None = None,
        table: object = None,
        parity: bool = True,
        pool_configurations: bool = False,
        outputs: OutputPolicy = DEFAULT_OUTPUT_POLICY,
    ) -> None:
        self.backends, self.has_grid = list(dict.fromkeys(backends)), bool(grid)
        self._table, self._parity, self._outputs = table, parity, outputs
        self._pool_configurations = pool_configurations
        self._last_catalog: tuple[CatalogSpec, Catalog] | None = None
        for backend in self.backends:
            check_backend_name(backend)
        specs_by_name = _build_cell_specs(spec, expand_grid(grid or {}))
        require_used_keys(grid or {}, specs_by_name.values())
        if grid:
            self.path = output_directory or Path("runs", _name_grid(spec, grid))
            self._check_grid_directory()
            self.cells = [
                self._build_cell(cell_spec, self.path / name)
                for name, cell_spec in specs_by_name.items()
            ]
        else:
            self.cells = [self._build_cell(spec, output_directory)]
            self.path = self.cells[0].directory.path

    def needs_parity_check(self, backend: str, spec: Spec) -> bool:
        has_networks = bool(build_training_configs(spec, band_count=1))
        return self._parity and backend != REFERENCE and has_networks

    def load_dataset(self, spec: Spec) -> Dataset:
        return prepare_dataset(self._load_catalog(spec.catalog), spec)

    def register_grid(self) -> None:
        if self.has_grid:
            names = (cell.directory.path.name for cell in self.cells)
            GridDirectory(self.path).register_cells(names)

    def _load_catalog(self, catalog_spec: CatalogSpec) -> Catalog:
        """Only the last catalog is cached, so that memory does not grow with the grid."""
        if self._last_catalog is None or self._last_catalog[0] != catalog_spec:
            is_mock = catalog_spec.name == "mock" and self._table is None
            if catalog_spec.rows != CatalogSpec().rows and not is_mock:
                log_info("catalog.rows sizes the mock alone, so every row of this catalog is used")
            if self._table is None:
                catalog = load_catalog(catalog_spec)
            else:
                catalog = read_catalog(open_catalog(self._table), catalog_spec)
            self._last_catalog = catalog_spec, catalog
        return self._last_catalog[1]

    def _check_grid_directory(self) -> None:
        if any(self.path.glob("records/[!.]*.json")):
            raise InputError(
                f"{self.path} holds a single study, and `grid` needs a directory of its own. "
                "Choose another `out`."
            )
        GridDirectory(self.path).check_outputs(self._outputs)

    def _build_cell(self, spec: Spec, path: Path | None) -> Cell:
        catalog = self._load_catalog(spec.catalog)
        study = Study.from_dataset(spec, catalog, self.load_dataset(spec))
        directory = StudyDirectory(path or Path("runs", study.id), self._pool_configurations)
        if GridDirectory(directory.path).has_index():
            raise InputError(
                f"{directory.path} holds a grid of studies. Repeat its `grid`, or choose another "
                "`out`."
            )
        input_paths = list_training_paths(spec.catalog.name) if self._table is None else []
        devices = get_args(Device.__value__) if spec.device == "auto" else [spec.device]
        for backend in self.backends:
            directory.check_outputs(
                self._outputs.with_inputs(input_paths),
                backend,
                spec.seed_range,
                devices if self.needs_parity_check(backend, spec) else [],
            )
        directory.check_study(study)
        description = (
            f"Study {study.id} in {directory.path}: {catalog.label}, {len(catalog):,} galaxies "
            f"(left out: {format_exclusion_counts(catalog.excluded, catalog.unobserved_counts)})"
        )
        return Cell(spec, study, directory, description)


def build_catalog_settings(catalog_input: CatalogInput) -> dict[str, object]:
    """Return the spec keys for the column options, and catalog.name for a name or for paths."""
    settings = catalog_input.to_settings()
    table = catalog_input.table
    if isinstance(table, str | PathLike):
        settings["catalog.name"] = fspath(table)
    elif isinstance(table, list | tuple) and all(
        isinstance(item, str | PathLike) for item in table
    ):
        settings["catalog.name"] = list(map(fspath, table))
    return settings


def _build_cell_specs(spec: Spec, cells: list[CellSettings]) -> dict[str, Spec]:
    """Return the specs by directory name, in which each value has the type that the spec gives it.

    So 1 and 1.0, or a value that is listed twice, are one cell.
    """
    specs_by_name = {}
    for settings in cells:
        cell_spec = override_spec(spec, settings)
        values = dict(flatten_tree(cell_spec.model_dump()))
        specs_by_name[format_cell_name({key: values[key] for key in settings})] = cell_spec
    return specs_by_name


def _name_grid(spec: Spec, grid: Grid) -> str:
    """The name ignores the values and the seed count, so that more of either extends the grid."""
    settings = spec.model_dump(exclude={"seeds", "device"}, exclude_defaults=True)
    identity = json.dumps([settings, sorted(grid)], sort_keys=True)
    return f"grid-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
