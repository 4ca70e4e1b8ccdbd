"""Fixtures for all tests.

Commands and worker pools run in the test's process, because starting Python costs more than
training a tiny network. The marker `subprocesses`, or a framework in --backend, turns that off.
"""

import io
import os
import pickle
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import cloudpickle
import loky
import pyarrow as pa
import pytest
from threadpoolctl import threadpool_limits

from pzbench.benchmarks.study import parity_cache
from pzbench.cli.app import run_app
from pzbench.common.galaxies.mock import generate_mock_batches

# Small enough to train in a second, and good enough to find COs.
TINY = {
    "catalog.rows": 8000,
    "regressor.width": 16,
    "regressor.depth": 2,
    "regressor.epochs": 15,
    "regressor.batch": 32,
    "regressor.weight_decay": 0.01,
    "regressor.optimizer": "adam",
    "regressor.learning_rate": 0.01,
    "classifier.width": 16,
    "classifier.depth": 2,
    "classifier.epochs": 60,
    "classifier.batch": 32,
    "classifier.weight_decay": 0.01,
    "classifier.learning_rate": 0.01,
    "classifier.co_fraction": 0.5,
    "density.networks": 2,
    "density.width": 32,
    "density.depth": 2,
    "density.bins": 24,
    "density.epochs": 20,
    "density.learning_rate": 0.02,
}
COMMAND = [sys.executable, "-P", "-m", "pzbench"]
LOKY_EXECUTOR_FACTORY = loky.get_reusable_executor


def pytest_configure(config):
    config.addinivalue_line("markers", "subprocesses: start real processes for commands and pools")


def pytest_collection_modifyitems(config, items):
    """With a framework in --backend, deselect the tests that would only repeat the NumPy run."""
    if config.getoption("--backend") != "numpy":
        independent_tests = [item for item in items if "backend_name" not in item.fixturenames]
        config.hook.pytest_deselected(items=independent_tests)
        items[:] = [item for item in items if item not in independent_tests]


class InProcessExecutor(ThreadPoolExecutor):
    """Replaces loky's executor. Jobs and results are still pickled, as between processes."""

    def __init__(self, *_, **__):
        super().__init__(max_workers=1)

    def submit(self, function, *arguments):
        pickled_job = cloudpickle.dumps(partial(function, *arguments))

        def run_job():
            with threadpool_limits(1):
                return pickle.loads(cloudpickle.dumps(pickle.loads(pickled_job)()))

        return super().submit(run_job)

    def shutdown(self, wait=True, kill_workers=False):
        super().shutdown(wait, cancel_futures=kill_workers)


@pytest.fixture(scope="session", autouse=True)
def _run_in_process(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("--backend") == "numpy":
            patch.setattr(loky, "get_reusable_executor", InProcessExecutor)
        yield


@pytest.fixture(autouse=True)
def _isolate_reference_cache(tmp_path_factory, monkeypatch):
    cache_directory = tmp_path_factory.getbasetemp() / "cache"
    monkeypatch.setattr(parity_cache, "user_cache_path", cache_directory.joinpath)


@pytest.fixture(autouse=True)
def _apply_subprocesses_marker(request, monkeypatch):
    if request.node.get_closest_marker("subprocesses"):
        monkeypatch.setattr(loky, "get_reusable_executor", LOKY_EXECUTOR_FACTORY)


@pytest.fixture(scope="session")
def tiny():
    return dict(TINY)


@pytest.fixture(scope="session")
def tiny_options():
    return [f"--set={key}={value}" for key, value in TINY.items()]


@pytest.fixture(scope="session")
def start_pzbench():
    """Start the installed command in a subprocess. Keywords are environment variables."""

    def start_process(*arguments, **environment):
        # pzbench itself may be installed on the inherited PYTHONPATH.
        if "PYTHONPATH" in environment and os.environ.get("PYTHONPATH"):
            environment["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        return subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            env=os.environ | environment,
            # A shell starts background jobs with SIGINT ignored, and their children inherit that.
            preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start_process


def run_command_in_process(arguments):
    """Return the exit code, stdout and stderr."""
    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(),  # restores `warnings.showwarning`, which the command replaces
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as exit_info,
    ):
        patch.setattr(sys, "argv", ["pzbench", *map(str, arguments)])
        run_app()
    return exit_info.value.code, stdout.getvalue(), stderr.getvalue()


@pytest.fixture(scope="session")
def pzbench(start_pzbench):
    """Run a command and check its exit `code`. Return stdout, or stderr if `code` is above 1.

    Other keywords are environment variables, with which the command runs in a subprocess.
    """

    def run_command(*arguments, code=0, **environment):
        if environment or loky.get_reusable_executor is LOKY_EXECUTOR_FACTORY:
            process = start_pzbench(*arguments, **environment)
            stdout, stderr = process.communicate(timeout=600)
            exit_code = process.returncode
        else:
            exit_code, stdout, stderr = run_command_in_process(arguments)
        assert exit_code == code, stderr
        assert "Traceback" not in stderr
        return stderr if code > 1 else stdout

    return run_command


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run a command in this process and in `tmp_path`, check its exit code and return stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, code=0):
        exit_code, _, stderr = run_command_in_process(arguments)
        assert exit_code == code, stderr
        if code > 1:
            assert stderr[stderr.index("Error: ") :].count("\n") == 1
        return stderr

    return run_command


@pytest.fixture(scope="session")
def real_catalogs():
    if not os.environ.get("PZBENCH_DATA"):
        pytest.skip("PZBENCH_DATA does not name a directory of real catalogs")
    return Path(os.environ["PZBENCH_DATA"])


@pytest.fixture(scope="session")
def mock():
    """Generate a DataFrame of simulated galaxies."""
    return lambda rows, seed: pa.Table.from_batches(generate_mock_batches(rows, seed)).to_pandas()
