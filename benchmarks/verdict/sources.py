"""What a comparison reads: study directories, and the files of `pzbench bench`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from string import ascii_uppercase

from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.study.grid import GridDirectory, list_study_paths
from pzbench.benchmarks.study.parity import Parity
from pzbench.benchmarks.study.records import Run, Study
from pzbench.benchmarks.timing.timing_file import TimingFile
from pzbench.common.errors import InputError

type StudyPath = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Source:
    """The records under one path. Only a `timing_file` may have no `runs`."""

    name: str
    runs: Sequence[Run]
    parities: Sequence[Parity] = ()
    timing_file: TimingFile | None = None
    cell_path: Path | None = None  # set if a grid's directory was given in place of this path

    @property
    def cell_name(self) -> str | None:
        return self.cell_path.name if self.cell_path else None

    @property
    def study(self) -> Study | None:
        return self.runs[0].study if self.runs else None

    def list_warnings(self) -> list[str]:
        if not self.timing_file:
            return []
        findings = self.timing_file.findings
        clauses = [self.timing_file.describe_load()]
        clauses += [f"{name} failed: {cause}" for name, cause in findings.failures.items()]
        if findings.pending_cases:
            clauses.append(f"{len(findings.pending_cases)} case(s) have not run")
        return [f"Warning: in {self.name}, {clause.rstrip('.')}." for clause in clauses if clause]


def expand_paths(studies: Iterable[StudyPath]) -> list[Path]:
    """A grid's directory stands for its studies."""
    return [path for study in studies for path in list_study_paths(Path(study))]


def load_sources(studies: Iterable[StudyPath]) -> list[Source]:
    given_paths = list(map(Path, studies))
    if not (paths := expand_paths(given_paths)):
        raise InputError("Give at least one study directory, or a file from `pzbench bench`.")
    return [
        replace(_load_source(path, name), cell_path=None if path in given_paths else path)
        for path, name in zip(paths, _assign_names(paths), strict=True)
    ]


def list_source_warnings(sources: Sequence[Source]) -> list[str]:
    warnings = [warning for source in sources for warning in source.list_warnings()]
    for grid_path in dict.fromkeys(item.cell_path.parent for item in sources if item.cell_path):
        finished_names = {path.name for path in list_study_paths(grid_path)}
        cell_names = GridDirectory(grid_path).read_cell_names()
        if pending_names := [name for name in cell_names if name not in finished_names]:
            warnings.append(
                f"Warning: {len(pending_names)} of {len(cell_names)} cells of {grid_path} have no "
                f"runs and are left out, starting with {pending_names[0]}. "
                "Repeat the grid's `pzbench run` to train them."
            )
    # Records include their times, so those of two executions are never equal.
    return warnings + [
        f"Warning: {first.name} and {second.name} hold the same records, so they cannot differ."
        for first, second in combinations(sources, 2)
        if first.runs and first.runs == second.runs
    ]


def list_input_files(studies: Iterable[StudyPath]) -> list[Path]:
    """Return the files that no output may replace."""
    return [
        file
        for path in expand_paths(studies)
        for file in ([path] if path.is_file() else StudyDirectory(path).list_files())
    ]


def format_source_letter(index: int) -> str:
    """A to Z, then the position as a number."""
    return ascii_uppercase[index] if index < len(ascii_uppercase) else str(index + 1)


def _assign_names(paths: Sequence[Path]) -> list[str]:
    """The last one or two components of each path if those are unique, and otherwise letters."""
    for component_count in 1, 2:
        names = ["/".join(path.resolve().parts[1:][-component_count:]) for path in paths]
        if len(set(names)) == len(names):
            return names
    return [format_source_letter(index) for index in range(len(paths))]


def _load_source(path: Path, name: str) -> Source:
    if path.is_file():
        try:
            timing_file = TimingFile.read(path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        except InputError as error:
            raise InputError(f"{error} To compare a study, give its directory.") from None
        return Source(name, timing_file.findings.records, timing_file.findings.parity, timing_file)
    directory = StudyDirectory(path)
    if not (runs := directory.read_runs()):
        problem = "holds no run records" + ("" if path.exists() else ", since it does not exist")
        raise InputError(f"{path} {problem}. Give the --out of a `pzbench run` or `pzbench bench`.")
    return Source(name, runs, directory.read_parities(runs[0].study.id))
