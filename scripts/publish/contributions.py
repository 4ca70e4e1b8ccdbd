"""Tables of the files in results/timing. Each file shows in them, or is refused with a reason."""

from collections import defaultdict
from functools import cache
from itertools import zip_longest
from pathlib import Path
from statistics import fmean

from pzbench.backends.environment_variables import KEEP_VARIABLE
from pzbench.benchmarks.timing.timing_file import TimingCase, TimingFile
from pzbench.common.errors import InputError
from pzbench.common.report.figures import format_framework_label
from pzbench.common.report.formatting import Table, build_table, format_metric_label
from scripts.publish.studies import BACKENDS, RESULTS_DIRECTORY, format_mean_and_sd

NOT_MEASURED = "not measured"
STEP_TIME_KEY, ROOFLINE_KEY = "us_per_model_step", "us_at_matrix_limit"
SCALED_COLUMNS = ("rows_per_second", 1e-3), ("share_of_matrix_limit", 100), ("peak_megabytes", 1)
# Families of cases that train, in the table's order. The last ones are in seconds.
PER_STEP_FAMILIES = "sweep", "steady sweep", "alone", "shape", "plain"
TRAINING_FAMILIES = *PER_STEP_FAMILIES, "compilation", "parity", "sweep parity", "study", "fit"
TimingFiles = dict[str, TimingFile]


@cache
def load_timing_files(directory: Path = RESULTS_DIRECTORY / "timing") -> TimingFiles:
    """The files in `directory`, keyed by their relative path without the suffix."""
    files: TimingFiles = {}
    for path in sorted(directory.rglob("[!.]*")):
        if path.is_dir() or path.name == "README.md":
            continue
        try:
            file = TimingFile.read(path)
        except InputError as error:
            raise SystemExit(str(error)) from None
        if reason := _find_rejection_reason(file, files):
            raise SystemExit(f"{path} cannot be published: {reason}. Remove it.")
        files[path.relative_to(directory).as_posix().removesuffix(".json")] = file
    return files


def _find_rejection_reason(file: TimingFile, accepted_files: TimingFiles) -> str | None:
    if file.findings.parity_failed:
        return "its backend failed parity, so its times are not those of the method"
    if not file.cases:
        return "none of its cases finished"
    if failed_seeds := [run.seed for run in file.findings.records if run.failure]:
        return f"seeds {failed_seeds} of its study failed, and the tables would hide that"
    # Besides versions, `software` holds a digest of each variable that KEEP_VARIABLE names.
    if variables := [name for name in file.machine.software if name.isupper() and "_" in name]:
        return f"{KEEP_VARIABLE} applied {', '.join(variables)}, which can change the arithmetic"
    if duplicate_names := [name for name, other in accepted_files.items() if other == file]:
        return f"it is a copy of {duplicate_names[0]}"
    return None


def build_tables(files: TimingFiles | None = None) -> dict[str, Table]:
    files = load_timing_files() if files is None else files
    return {
        "steps": _build_step_table(files),
        "commands": _build_command_table(files),
        "seeds": _build_seed_table(files),
    }


def _build_step_table(files: TimingFiles) -> Table:
    """A section for each hardware model, and another for each further file of a backend on it."""
    names_by_hardware: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, file in files.items():
        if any(case.family in TRAINING_FAMILIES for case in file.cases):
            names_by_hardware[file.machine.title][file.machine.backend].append(name)
    backends = list(
        dict.fromkeys(
            [
                *BACKENDS,
                *(b for names_by_backend in names_by_hardware.values() for b in names_by_backend),
            ]
        )
    )
    sections = [
        [[hardware, *file_names], *_build_step_rows([files.get(name) for name in file_names])]
        for hardware, names_by_backend in names_by_hardware.items()
        for file_names in zip_longest(
            *(names_by_backend[backend] for backend in backends), fillvalue=""
        )
    ]
    if not any(file.machine.gpu for file in files.values()):
        sections.append([["any GPU", *[NOT_MEASURED] * len(BACKENDS)]])
    caption = "Microseconds per model and step, or seconds where marked; lower is better."
    return build_table(
        ["case", *map(format_framework_label, backends), "matrix limit"], *sections, caption=caption
    )


def _build_step_rows(files: list[TimingFile | None]) -> list[list[str]]:
    def format_cell(file: TimingFile | None, name: str) -> str:
        for case in file.cases if file else []:
            if case.name == name:
                seconds = case.extra_info.get("compile_seconds", case.seconds)
                return f"{case.extra_info.get(STEP_TIME_KEY, seconds):.1f}"
        return "failed" if file and name in file.findings.failures else ""

    all_cases = [case for file in files if file for case in file.cases]
    rows = []
    for family in TRAINING_FAMILIES:
        for name, case in {case.name: case for case in all_cases if case.family == family}.items():
            limits = [
                c.extra_info[ROOFLINE_KEY]
                for c in all_cases
                if c.name == name and ROOFLINE_KEY in c.extra_info
            ]
            title = case.title if family in PER_STEP_FAMILIES else f"{case.title}, s"
            limit = f"{min(limits):.1f}" if limits else ""
            rows.append([title, *(format_cell(file, name) for file in files), limit])
    failed_names = {name for file in files if file for name in file.findings.failures}
    failed_names -= {case.name for case in all_cases}
    return rows + [
        [name, *(format_cell(file, name) for file in files)] for name in sorted(failed_names)
    ]


def _build_command_table(files: TimingFiles) -> Table:
    def format_row(case: TimingCase) -> list[str]:
        info = case.extra_info
        rates = (f"{scale * info[key]:.0f}" if key in info else "" for key, scale in SCALED_COLUMNS)
        return [case.title, f"{case.seconds:.2f}", *rates]

    sections = [
        [[f"{file.machine.title} ({name})"], *rows]
        for name, file in files.items()
        if (
            rows := [
                format_row(case) for case in file.cases if case.family not in TRAINING_FAMILIES
            ]
        )
    ]
    header = ["case", "seconds", "thousand rows a second", "% of matrix limit", "peak, MB"]
    return build_table(header, *sections, caption="Prediction and whole commands.")


def compute_seconds_per_seed(file: TimingFile) -> float:
    return fmean(run.timing.train_seconds / run.timing.workers for run in file.findings.records)


def _build_seed_table(files: TimingFiles) -> Table:
    metrics = "co_flagged", "no_flagged"
    rows = [
        [
            f"{file.machine.title} ({name})",
            format_framework_label(file.machine.backend),
            runs[0].study.catalog,
            f"{compute_seconds_per_seed(file):.2f}",
            *(format_mean_and_sd(runs, metric) for metric in metrics),
        ]
        for name, file in files.items()
        if (runs := file.findings.records)
    ]
    placeholder_rows = (
        []
        if any(file.machine.gpu for file in files.values())
        else [["any GPU", "all", "", NOT_MEASURED]]
    )
    header = ["hardware", "framework", "catalog", "per seed, s", *map(format_metric_label, metrics)]
    return build_table(
        header, rows, placeholder_rows, caption="Training both networks of the steady recipe."
    )
