"""`pzbench bench`: the training suites, run by pytest from the installed package."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TextIO

from pzbench.backends.pool.workers import open_pool
from pzbench.benchmarks.study.records import get_metric_values
from pzbench.benchmarks.timing.checkpoint import Checkpoint
from pzbench.benchmarks.timing.timing_file import Machine, TimingCase, TimingFile
from pzbench.common.backend import DeviceChoice
from pzbench.common.errors import InputError, WorkerError
from pzbench.common.outputs import OutputPolicy
from pzbench.common.report.formatting import build_table
from pzbench.common.terminal import escape_unprintable

SUITES_DIRECTORY = Path(__file__).with_name("suites")
_NORMAL_EXIT_CODES = 0, 1, 5  # all cases passed, some failed, none was left to run


def run_benchmarks(
    backend: str,
    device: DeviceChoice,
    output_path: Path,
    outputs: OutputPolicy,
    case_filter: str | None = None,
) -> Path:
    """Run the cases that `output_path` lacks, and return the path of the timing file."""
    if not (find_spec("pytest") and find_spec("pytest_benchmark")):
        raise InputError(
            "bench runs on pytest and pytest-benchmark. Install them: pip install pytest-benchmark"
        )
    outputs.check_file(output_path, lambda path: bool(TimingFile.read(path)))
    with open_pool(backend, device) as pool:
        machine = Machine.from_environment(backend, pool.machine.environment)
    checkpoint = Checkpoint(output_path, machine, outputs.overwrite)
    options = [f"--backend={backend}", f"--device={machine.device}"]
    if case_filter:
        _check_selection(case_filter, options)
        options.append(f"-k=test_parity or ({case_filter})")
    options += [f"--skip-case={name}" for name in checkpoint.finished_cases]
    exit_code = _run_cases(options, checkpoint)
    if exit_code not in _NORMAL_EXIT_CODES:
        raise WorkerError(
            f"pytest ended with code {exit_code}, as shown above. Any finished cases are in "
            f"{checkpoint.path}: run the command again to resume."
        )
    return checkpoint.path


def _check_selection(case_filter: str, options: list[str]) -> None:
    with _start_pytest(
        [*options, f"-k={case_filter}", "--collect-only"], subprocess.DEVNULL
    ) as process:
        if process.wait():
            raise InputError(
                f"--only {case_filter} selects no case. Give words from their names, as in 'sweep "
                "or fit': parity, study, sweep, steady, alone, shape, plain, fit, compilation or "
                "network."
            )


def _run_cases(options: list[str], checkpoint: Checkpoint) -> int:
    """Save each report of `case_reporter` as it arrives, and return pytest's exit code."""
    parent_socket, child_socket = socket.socketpair()
    descriptor = child_socket.fileno()
    options = [*options, "-p", f"{__package__}.case_reporter", f"--report-descriptor={descriptor}"]
    with parent_socket, _start_pytest(options, sys.stderr, [descriptor]) as process:
        child_socket.close()
        for line in parent_socket.makefile("rb"):
            if line.endswith(b"\n"):  # a process that was killed may leave half a report
                checkpoint.save(**json.loads(line))
        return process.wait()


@contextmanager
def _start_pytest(
    options: list[str], log: TextIO | int, descriptors: Sequence[int] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """It ignores the user's pytest settings and plug-ins, and is killed when the block ends."""
    environment = {name: value for name, value in os.environ.items() if "PYTEST_" not in name}
    command = [
        sys.executable,
        "-P",
        "-m",
        "pytest",
        str(SUITES_DIRECTORY),
        "-c",
        os.devnull,
        *options,
    ]
    command += [
        f"--rootdir={SUITES_DIRECTORY}",
        f"--confcutdir={SUITES_DIRECTORY}",
        "--import-mode=importlib",
    ]
    command += ["-p", "pytest_benchmark.plugin", "-p", f"{__package__}.options"]
    command += ["-p", "no:cacheprovider", f"--ignore={SUITES_DIRECTORY / 'test_flagging.py'}"]
    command += ["-v", "--no-header", "--no-summary", "--benchmark-quiet"]
    with tempfile.TemporaryDirectory(prefix="pzbench-", ignore_cleanup_errors=True) as directory:
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TMPDIR": directory}
        with subprocess.Popen(
            [*command, f"--benchmark-storage={directory}"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def summarise_timings(timing_file: TimingFile) -> str:
    def format_row(case: TimingCase) -> list[str]:
        step_microseconds = case.extra_info.get("us_per_model_step")
        seconds = case.extra_info.get("compile_seconds", case.seconds)
        title = f"{case.title} (busy)" if case.name in timing_file.busy_cases else case.title
        if step_microseconds is None:
            return [title, "", f"{seconds:.2f}"]
        return [title, f"{step_microseconds:.1f}"]

    findings, machine = timing_file.findings, timing_file.machine
    lines = [
        str(
            build_table(
                ["case", "us per model and step", "seconds"], map(format_row, timing_file.cases)
            )
        ),
        "",
    ]
    parity = "FAILED" if findings.parity_failed else "passed"
    lines.append(f"Parity of {machine.backend} on {machine.title}: {parity}")
    runs = findings.records
    if co_recalls := get_metric_values(runs, "co_flagged"):
        lines.append(
            f"Steady study: {len(runs)} seeds on {runs[0].study.catalog}, which flag "
            f"{fmean(co_recalls):.1%} of COs and "
            f"{fmean(get_metric_values(runs, 'no_flagged')):.2%} of NOs"
        )
    if load := timing_file.describe_load():
        lines.append(f"Warning: {load}. Run it again on an idle machine.")
    lines += [f"Failed: {name}: {cause}" for name, cause in findings.failures.items()]
    if findings.pending_cases and not findings.parity_failed:
        lines.append(f"Not run yet: {len(findings.pending_cases)} case(s)")
    return escape_unprintable("\n".join(lines))
