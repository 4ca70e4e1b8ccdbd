"""`pzbench bench`, with backends from another package that are the reference, or break it."""

import json
import shutil
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from pytest_benchmark.storage.file import FileStorage

ENTRY_POINTS = """[pzbench.backends]
exiting = faulty_backends:ExitingBackend
half_rate = faulty_backends:HalfRateBackend
pausing = faulty_backends:PausingBackend
raising = faulty_backends:RaisingBackend
"""
SUITE_SETTINGS = {"catalog.name": "mock", "seeds": 4, "regressor.epochs": 2, "classifier.epochs": 2}
SHAPE_CASES = ["test_shape[16-3-bands]", "test_shape[16-30-bands]"]


@pytest.fixture
def environment(tmp_path, tiny):
    site = shutil.copytree(Path(__file__).with_name("site"), tmp_path / "package")
    metadata_directory = site / "faulty_backends-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: faulty_backends\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    (site / "settings.json").write_text(json.dumps(tiny | SUITE_SETTINGS))
    (tmp_path / "temporary").mkdir()
    directories = {"PYTHONPATH": str(site), "TMPDIR": str(tmp_path / "temporary")}
    return directories | {"PYTEST_ADDOPTS": "--no-such-option"}


@pytest.fixture
def run_bench(pzbench, environment, tmp_path):
    def run_command(backend, *options, code, **variables):
        fixed_options = "--backend", backend, "--out", tmp_path / "bench.json"
        return pzbench("bench", *fixed_options, *options, code=code, **environment, **variables)

    return run_command


@pytest.fixture
def paused_bench(start_pzbench, environment, wait_until, tmp_path):
    """A run that has finished parity and the study, and is in its third case."""
    (tmp_path / "package/pause").touch()
    options = "--backend", "pausing", "--out", tmp_path / "bench.json", "--only", "study or bands"
    with start_pzbench("bench", *options, **environment) as process:
        try:
            wait_until(lambda: process.poll() is not None or (tmp_path / "package/paused").exists())
            assert process.returncode is None, process.stderr.read()
            wait_until(lambda: len(read_cases(tmp_path / "bench.json")) == 2)
            yield process
        finally:
            process.kill()


def read_cases(path):
    return {case["name"]: case for case in json.loads(path.read_text())["benchmarks"]}


def read_findings(path):
    return json.loads(path.read_text())["pzbench"]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_finished_cases_are_saved(directory):
    assert list((directory / "temporary").iterdir()) == []
    assert list(read_cases(directory / "bench.json")) == ["test_parity", "test_study"]
    findings = read_findings(directory / "bench.json")
    assert (findings["pending_cases"], findings["failures"]) == (SHAPE_CASES, {})
    assert [record["seed"] for record in findings["records"]] == [0, 1, 2, 3]


def test_sigint_keeps_the_finished_cases(paused_bench, wait_until, tmp_path):
    parent = psutil.Process(paused_bench.pid)
    children = parent.children(recursive=True)
    for process in parent, *children:  # a terminal signals the whole process group
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGINT)
    assert paused_bench.wait(60) == 130
    wait_until(lambda: not any(map(is_running, children)), timeout=30)
    assert_finished_cases_are_saved(tmp_path)


def test_a_killed_run_keeps_its_cases_and_resumes(paused_bench, run_bench, wait_until, tmp_path):
    children = psutil.Process(paused_bench.pid).children(recursive=True)
    paused_bench.kill()
    assert paused_bench.wait(60) == -signal.SIGKILL
    wait_until(lambda: not any(map(is_running, children)), timeout=30)
    assert_finished_cases_are_saved(tmp_path)
    path = tmp_path / "bench.json"
    partial_cases, partial_findings = read_cases(path), read_findings(path)

    (tmp_path / "package/pause").unlink()
    partial_content = path.read_bytes()
    assert "backend pausing against exiting" in run_bench("exiting", code=2)
    assert path.read_bytes() == partial_content
    run_bench("pausing", "--only", "study or bands", code=0)
    cases = read_cases(path)
    assert list(cases) == [*partial_cases, *SHAPE_CASES]
    assert {name: cases[name] for name in partial_cases} == partial_cases
    findings = read_findings(path)
    assert findings["pending_cases"] == []
    assert all(findings[key] == partial_findings[key] for key in ("parity", "records", "failures"))

    finished_content = path.read_bytes()
    assert "backend pausing against exiting" in run_bench("exiting", code=2)
    assert path.read_bytes() == finished_content


def test_trainers_are_reused_and_a_file_saved_during_the_run_is_kept(paused_bench, tmp_path):
    # Parity and the study, which precede the paused case, share one trainer per network and
    # precision in each worker process.
    log_lines = (tmp_path / "package/trainers.log").read_text().splitlines()
    trainers = [tuple(line.split(" ", 1)) for line in log_lines if "inputs=3" not in line]
    assert len({recipe for _, recipe in trainers}) == 4
    assert set(Counter(trainers).values()) == {1}

    (tmp_path / "bench.json").write_text("my notes")
    (tmp_path / "package/pause").unlink()
    _, errors = paused_bench.communicate(timeout=300)
    assert paused_bench.returncode == 0
    assert (tmp_path / "bench.json").read_text() == "my notes"
    assert f"Wrote {tmp_path / 'bench-2.json'}" in errors
    assert list(read_cases(tmp_path / "bench-2.json")) == [
        "test_parity",
        "test_study",
        *SHAPE_CASES,
    ]


def test_a_case_that_kills_its_workers_loses_no_other(run_bench, tmp_path):
    summary = run_bench("exiting", "--only", "3-bands or width-64", code=1, MEASURE_ROOFLINE="1")
    assert "Failed: test_shape[16-3-bands]" in summary
    ((_, saved),) = FileStorage(str(tmp_path), logger=None).load(str(tmp_path / "bench.json"))
    cases = {case["name"]: case for case in saved["benchmarks"]}
    assert list(cases) == ["test_parity", "test_shape[16-width-64]"]
    timed_case = cases["test_shape[16-width-64]"]
    # pytest-benchmark ranks by its own statistics, so they must be per model and step too.
    assert timed_case["extra_info"]["us_per_model_step"] == 1e6 * timed_case["stats"]["median"]
    assert timed_case["extra_info"]["calibration_gflops"] > 0
    assert (
        0
        < timed_case["extra_info"]["us_at_matrix_limit"]
        < timed_case["extra_info"]["us_per_model_step"]
    )
    assert [parity["passed"] for parity in saved["pzbench"]["parity"]] == [True]
    assert saved["machine_info"]["pzbench"]["backend"] == "exiting"
    assert "node" not in saved["machine_info"]


def test_nothing_is_timed_once_parity_is_broken(run_bench, tmp_path):
    assert "FAILED" in run_bench("half_rate", code=1)
    saved = json.loads((tmp_path / "bench.json").read_text())
    assert [case["name"] for case in saved["benchmarks"]] == ["test_parity"]
    assert [parity["passed"] for parity in saved["pzbench"]["parity"]] == [False]


def test_a_parity_crash_stops_the_run_and_its_cause_is_saved_without_paths(run_bench, tmp_path):
    assert "FAILED" in run_bench("raising", code=1)
    saved = json.loads((tmp_path / "bench.json").read_text())
    assert saved["benchmarks"] == []
    assert saved["pzbench"]["failures"] == {"test_parity": "RuntimeError: cannot compile PATH"}


def test_invalid_arguments_are_reported_before_any_case_runs(pzbench, tmp_path):
    def get_error(backend, *options):
        output_path = tmp_path / "bench.json"
        return pzbench("bench", "--backend", backend, "--out", output_path, *options, code=2)

    assert "sees no CUDA GPU" in get_error("numpy", "--device", "cuda")
    assert "no backend 'jaks'" in get_error("jaks")
    assert "auto, cpu, cuda" in get_error("numpy", "--device", "gpu")
    for case_filter in "sweep fit", "swep":
        assert "selects no case" in get_error("numpy", "--only", case_filter)
    (tmp_path / "bench.json").write_text('{"benchmarks": []}')
    assert "--overwrite" in get_error("numpy")
    assert (tmp_path / "bench.json").read_text() == '{"benchmarks": []}'
