"""The table that opens both READMEs: time, flag rates and verdict, by framework and hardware."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from pzbench.backends.pool.configuration import Configuration
from pzbench.benchmarks.study.records import Run
from pzbench.benchmarks.timing.timing_file import TimingFile, describe_hardware
from pzbench.benchmarks.verdict.arms import group_arms
from pzbench.benchmarks.verdict.comparison import ComparisonOptions, compare_arms
from pzbench.benchmarks.verdict.sources import Source
from pzbench.common.report.figures import format_framework_label
from pzbench.common.report.formatting import Table, build_table, format_metric_label
from scripts.publish.contributions import NOT_MEASURED, load_timing_files
from scripts.publish.studies import BACKENDS, format_mean_and_sd, load_runs

REFERENCE_STUDY = "steady-split0"
_RATES = "co_flagged", "no_flagged"


@dataclass(frozen=True)
class Row:
    """The seeds of the steady study in one backend on one hardware model."""

    runs: Sequence[Run]

    @property
    def backend(self) -> str:
        return self.runs[0].backend

    @property
    def hardware(self) -> str:
        """With the catalog's name if `bench` had to use the simulated one."""
        study = self.runs[0].study
        hardware = describe_hardware(self.runs[0].environment)
        return f"{hardware}, {study.catalog}" if study.simulated else hardware

    @property
    def versions(self) -> str:
        environment = self.runs[0].environment
        return Configuration.from_environment(self.backend, environment).format_versions()


def build_tables() -> dict[str, Table]:
    reference_runs = [load_runs(REFERENCE_STUDY, backend) for backend in BACKENDS]
    return {"overview": build_overview(reference_runs, load_timing_files().values())}


def build_overview(reference_runs: list[list[Run]], files: Iterable[TimingFile]) -> Table:
    """A section per hardware, with a row per backend and version, from the newest such file.

    A file never replaces a row of the reference study.
    """
    reference_rows = [Row(backend_runs) for backend_runs in reference_runs]
    reference_keys = {(row.hardware, row.backend) for row in reference_rows}
    newest_first = sorted(files, key=lambda file: file.created_at, reverse=True)
    file_rows = [Row(file.findings.records) for file in newest_first if file.findings.records]
    file_rows = [row for row in file_rows if (row.hardware, row.backend) not in reference_keys]
    rows_by_hardware: dict[str, dict[tuple[str, str], Row]] = {}
    for row in reference_rows + sorted(file_rows, key=lambda row: row.hardware):
        rows_by_hardware.setdefault(row.hardware, {}).setdefault((row.backend, row.versions), row)

    sections = [
        _format_section(list(rows.values()), reference_rows) for rows in rows_by_hardware.values()
    ]
    if not any(row.runs[0].environment.gpu for row in reference_rows + file_rows):
        sections.append([["all three", "any GPU", NOT_MEASURED]])
    header = [
        "framework",
        "hardware",
        "training, s per seed",
        *map(format_metric_label, _RATES),
        "verdict",
    ]
    caption = "The steady recipe on COSMOS, from a shared start: mean ± SD over seeds."
    return build_table(header, *sections, caption=caption)


def _format_section(rows: list[Row], reference_rows: list[Row]) -> list[list[str]]:
    """Format the `rows` of one hardware. Those that share a backend show their versions."""
    # Against the reference study alone, so that one deviant file changes no other row's verdict.
    if rows[0].runs[0].study.id == reference_rows[0].runs[0].study.id:
        candidates = reference_rows
    else:
        candidates = rows
    section = []
    for backend in dict.fromkeys([*BACKENDS, *sorted(row.backend for row in rows)]):
        name, backend_rows = (
            format_framework_label(backend),
            [row for row in rows if row.backend == backend],
        )
        if not backend_rows:
            section.append([name, rows[0].hardware, NOT_MEASURED])
        for row in backend_rows:
            title = f"{name} ({row.versions})" if len(backend_rows) > 1 else name
            section.append([title, *_format_row(row, candidates)])
    return section


def _format_row(row: Row, candidates: list[Row]) -> list[str]:
    """The verdict covers `row` against each candidate of the same study in another backend."""
    other_runs = [
        run
        for candidate in candidates
        if candidate.backend != row.backend and candidate.runs[0].study.id == row.runs[0].study.id
        for run in candidate.runs
    ]
    arms = group_arms([Source("row", row.runs), Source("others", other_runs)])
    seconds = fmean(run.timing.train_seconds / run.timing.workers for run in row.runs)
    return [
        row.hardware,
        f"{seconds:.2f}" if seconds >= 0.1 else f"{seconds:.3f}",
        *(format_mean_and_sd(row.runs, metric) for metric in _RATES),
        compare_arms(arms, ComparisonOptions()).verdict if other_runs else "not compared",
    ]
