"""A grid of spec settings, and the directory that holds one study for each of its cells.

grid.json              the cells' subdirectories, in the order in which they were first requested
KEY=VALUE,KEY=VALUE/   one `StudyDirectory` per cell
"""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, ClassVar
from urllib.parse import quote

from filelock import FileLock
from pydantic import Field

from pzbench.common.errors import InputError
from pzbench.common.files import create_directory, write_bytes
from pzbench.common.methods.registry import SECTIONS, get_methods
from pzbench.common.outputs import OutputPolicy, read_prefix
from pzbench.common.spec import Spec
from pzbench.common.spec_files import flatten_tree
from pzbench.common.stored import VersionedDocument

type Grid = Mapping[str, Sequence[object]]
type CellSettings = dict[str, object]

MAX_CELL_COUNT = 5000
_INDEX_FILE_NAME = "grid.json"
_MAX_NAME_LENGTH = 160


def expand_grid(grid: Grid) -> list[CellSettings]:
    """Return each combination of values by dotted key. A table sets several keys of a section."""
    if (cell_count := math.prod(map(len, grid.values()))) > MAX_CELL_COUNT:
        raise InputError(f"The grid has {cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}.")
    return [
        dict(flatten_tree(dict(zip(grid, values, strict=True))))
        for values in product(*grid.values())
    ]


def require_used_keys(keys: Iterable[str], specs: Iterable[Spec]) -> None:
    used_sections = {method.section for spec in specs for method in get_methods(spec)}
    for key in keys:
        if key.partition(".")[0] in SECTIONS.keys() - used_sections:
            raise InputError(
                f"{key} has no effect here. Set a method or photoz.method that uses it."
            )


def format_cell_name(settings: CellSettings) -> str:
    """Return a directory name that does not depend on the order of the keys."""

    def format_value(value: object) -> str:
        return quote(value if isinstance(value, str) else json.dumps(value), safe="+")

    name = ",".join(f"{key}={format_value(settings[key])}" for key in sorted(settings))
    if len(name) > _MAX_NAME_LENGTH:
        return f"{name[:_MAX_NAME_LENGTH]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return name or "base"


class GridIndex(VersionedDocument):
    DOCUMENT_TYPE: ClassVar[str] = "grid index"
    REMEDY: ClassVar[str] = "Delete it, and `pzbench run --grid` writes it again."

    cells: list[Annotated[str, Field(pattern=r"^\w[^/]*$")]]


class GridDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.index_path = path, path / _INDEX_FILE_NAME

    def has_index(self) -> bool:
        return self.index_path.is_file() and _has_index_signature(self.index_path)

    def read_cell_names(self) -> list[str]:
        if not self.has_index():
            return []
        return GridIndex.parse(self.index_path.read_bytes(), self.index_path).cells

    def check_outputs(self, outputs: OutputPolicy) -> None:
        outputs.check_directory(self.path, {self.index_path: _has_index_signature})
        self.read_cell_names()

    def register_cells(self, cell_names: Iterable[str]) -> None:
        create_directory(self.path)
        with FileLock(self.path / ".grid.lock"):
            index = GridIndex(cells=list(dict.fromkeys([*self.read_cell_names(), *cell_names])))
            write_bytes(self.index_path, f"{index.model_dump_json(indent=1)}\n".encode())


def list_study_paths(path: Path) -> list[Path]:
    """Return those cells of the grid at `path` that have records, or else `path` itself."""
    cell_paths = (path / name for name in GridDirectory(path).read_cell_names())
    return [cell for cell in cell_paths if any(cell.glob("records/[!.]*.json"))] or [path]


def _has_index_signature(file: Path) -> bool:
    return bool(re.match(rb'\{\s*"format_version":\s*\d+,\s*"cells":', read_prefix(file)))
