"""Checks of a RAIL stage's files, which RAIL reads and writes without pzbench's table classes.

ceci itself replaces any file, and deletes a directory.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py

from pzbench.common.galaxies.catalog_input import CatalogInput
from pzbench.common.outputs import OutputPolicy, SignatureCheck
from pzbench.common.tables.readers.base import translate_read_errors
from pzbench.common.tables.readers.hdf5_links import get_child, open_hdf5
from pzbench.common.tables.readers.hdf5_storage import check_storage


def check_input_storage(path: str | os.PathLike[str] | None, group_name: str | None) -> None:
    """Raise an InputError if RAIL would read fill values, or fail, in an HDF5 input's table."""
    if not path or not h5py.is_hdf5(input_path := _expand_path(path)):
        return
    with translate_read_errors(str(input_path)), open_hdf5(str(input_path)) as file:
        table = get_child(file, group_name) if group_name else None
        table = file if table is None else table
        is_group = isinstance(table, h5py.Group)
        for node in [get_child(table, name) for name in table] if is_group else [table]:
            if isinstance(node, h5py.Dataset):
                check_storage(node)


def check_stage_output(
    stage: Any, tag: str, is_replaceable: SignatureCheck, other_inputs: Iterable[Path] = ()
) -> None:
    """Apply `OutputPolicy` to the stage's output `tag`, before anything is written."""
    if stage.config.output_mode == "return":
        return
    handles = [stage.data_store.get(stage.get_aliased_tag(name)) for name in stage.input_tags()]
    # An input can also be a model or a table in memory, and RAIL's absent path is "None".
    sources = [*stage._inputs.values(), *(handle.path for handle in handles if handle)]
    input_paths = [_expand_path(path) for path in sources if isinstance(path, str | os.PathLike)]
    # The files to which an HDF5 input links hold its rows, so they are inputs too.
    input_paths += CatalogInput([path for path in input_paths if path.is_file()]).list_paths()
    input_paths += other_inputs
    # ceci writes `inprogress_NAME` and renames it. One that a killed run left may be damaged.
    for final_name, overwrite in (True, stage.config.overwrite), (False, True):
        path = _expand_path(stage.get_output(tag, final_name=final_name))
        if path.parent.exists():  # If not, there is nothing to replace.
            OutputPolicy(input_paths, overwrite).check_file(path, is_replaceable)


def is_qp_file(path: Path) -> bool:
    """From any estimator, since RAIL's estimators share their default output name."""
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        return "meta/pdf_name" in file and {*file} <= {"meta", "data", "ancil"}


def _expand_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expandvars(path))
