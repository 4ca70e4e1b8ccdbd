"""Every failure prints one line, and exits with the code of its category."""

import errno
import json
import os
import signal
import subprocess
import sys
from functools import partial, reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import pzbench
from pzbench.backends.pool.workers import open_pool
from pzbench.benchmarks.study.shared_photoz import load_array
from pzbench.benchmarks.verdict import comparison
from pzbench.cli.failures import handle_failures
from pzbench.common.spec_files import load_spec
from pzbench.common.tables.readers.base import translate_read_errors

RECORD, PARITY = "records/jax-0003.json", "parity/jax-cpu.json"
DELETED = object()
CURVE = {"steps": [1], "seconds": [1], "training": [1], "validation": [1]}


def convert_error_in_reader(error):
    with (
        pytest.raises((pzbench.InputError, MemoryError)) as error_info,
        translate_read_errors("a.csv"),
    ):
        raise error
    return error_info.value


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (MemoryError(), 3, "Out of memory"),
        (
            convert_error_in_reader(pa.ArrowMemoryError("malloc of size 64 failed")),
            3,
            "Out of memory",
        ),
        (OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), 3, "Out of memory"),
        (ImportError("x.so: failed to map segment from shared object"), 3, "Out of memory"),
        (RuntimeError("can't start new thread"), 3, "Out of memory"),
        (pzbench.InputError("There is no 'out of memory.csv'."), 2, "There is no"),
        (OSError(errno.EIO, "Input/output error", "a.json"), 2, "error (a.json)"),
        (EOFError("two\nlines"), 4, "unexpectedly (EOFError: two lines)"),
    ],
)
def test_no_failure_exits_with_1(command, monkeypatch, error, code, message):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(comparison, "compare_studies", raise_error)
    assert message in command("compare", ".", code=code)


def test_an_environment_variable_enables_the_traceback(monkeypatch, capsys):
    monkeypatch.setenv("PZBENCH_TRACEBACK", "1")
    with pytest.raises(SystemExit), handle_failures():
        raise KeyError("x")
    assert capsys.readouterr().err.startswith("Traceback")


@pytest.mark.subprocesses
def test_a_worker_without_memory_raises_pythons_own_error():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it

    def allocate(_):
        np.empty(2**60, np.uint8)

    def raise_framework_error(text, _):
        raise RuntimeError(text)

    messages = "RESOURCE_EXHAUSTED: 8GB", "DefaultCPUAllocator: can't allocate memory"
    with open_pool("numpy", "cpu") as pool:
        for job in allocate, *(partial(raise_framework_error, text) for text in messages):
            with pytest.raises(MemoryError):
                list(pool.run_jobs("", [job]))
        # Ctrl-C goes to workers too, and must not reach one that is still starting.
        assert signal.SIGINT in pool.submit(signal.pthread_sigmask, signal.SIG_BLOCK, []).result()


def test_a_lock_that_a_worker_holds_is_not_reported_as_leaked():
    script = """
import multiprocessing
from pzbench.backends.pool.workers import open_pool

def create_lock():
    multiprocessing.lock = multiprocessing.RLock()  # as tqdm does

with open_pool("numpy", "cpu") as pool:
    pool.submit(create_lock).result()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("file", "key_path", "value"),
    [
        (RECORD, "metrics", {}),
        (RECORD, "metrics auc", DELETED),
        (RECORD, "metrics auc", "0.9"),
        (RECORD, "metrics auc", True),
        (RECORD, "metrics auc", float("nan")),
        (RECORD, "metrics rms", 1e308),
        (RECORD, "metrics co_flagged", 7),
        (RECORD, "metrics co_flagged", None),
        (RECORD, "metrics backend", 1),
        (RECORD, "counts flagged", DELETED),
        (RECORD, "seed", 10**30),
        (RECORD, "backend", "$\\x$"),
        (RECORD, "format_version", "1"),
        (RECORD, "timing workers", 0),
        (RECORD, "training_rows_sketch", "abc"),
        (RECORD, "training_rows_sketch", "abcd"),
        (RECORD, "networks regressor curve", CURVE | {"steps": [1, 2]}),
        (RECORD, "networks regressor curve", {name: [] for name in CURVE}),
        (RECORD, "detail by_redshift co", [1]),
        (RECORD, "detail by_redshift edges", []),
        (RECORD, "detail roc", {"0.1": 0.5}),
        (RECORD, "detail redshift_map counts", [[1], [1, 2]]),
        (RECORD, "detail redshift_map counts", []),
        (RECORD, "detail redshift_map highest", 0),
        (RECORD, "study spec seeds", "a\nb"),
        (PARITY, "checks", []),
        (PARITY, "checks 1 network", "other"),
        (PARITY, "passed", False),
    ],
)
def test_a_malformed_record_is_named(command, study, file, key_path, value):
    document = json.loads((study / file).read_text())
    *parents, key = (int(part) if part.isdigit() else part for part in key_path.split())
    container = reduce(getitem, parents, document)
    if value is DELETED:
        del container[key]
    else:
        container[key] = value
    (study / file).write_text(json.dumps(document))
    for name in "compare", "report":
        assert f"{file} is damaged" in command(name, study, code=2)


@pytest.mark.parametrize(
    "create_file",
    [
        lambda path: path.write_text("[" * 100_000),
        lambda path: path.write_text('{"format_version":1,"study":' + "[" * 400 + "]" * 400 + "}"),
        lambda path: path.write_bytes(b"\xff\xfe\x00"),
        lambda path: path.write_text("null"),
        lambda path: path.symlink_to("nowhere"),
        Path.touch,
        Path.mkdir,
        os.mkfifo,
    ],
)
def test_an_unreadable_record_file_is_named(command, study, create_file):
    create_file(study / "records/x.json")
    assert "x.json is damaged" in command("compare", study, code=2)


def test_a_cached_array_of_another_shape_is_named(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    assert load_array(tmp_path / "a.npy", (3,)).sum() == 3
    with pytest.raises(pzbench.InputError, match="is damaged"):
        load_array(tmp_path / "a.npy", (4,))


@pytest.mark.parametrize("depth", [100, 400, 50_000])
@pytest.mark.parametrize(
    "build_nested_toml",
    [
        lambda n: "seeds=" + "[" * n + "]" * n,
        lambda n: "seeds=" + "{a=" * n + "1" + "}" * n,
        lambda n: "a." * n + "a=1",
    ],
)
def test_deep_toml_is_refused(command, build_nested_toml, depth):
    Path("deep.toml").write_text(build_nested_toml(depth))
    for option in (
        "--spec=deep.toml",
        f"--set={build_nested_toml(depth)}",
        f"--grid={build_nested_toml(depth)}",
    ):
        assert "nested too deeply" in command("tune", "--backend=numpy", "--out=w", option, code=2)


def test_settings_from_python_may_not_contain_themselves():
    recursive_list = []
    recursive_list.append(recursive_list)
    with pytest.raises(pzbench.InputError, match="nested too deeply"):
        load_spec("quick", {"seeds": recursive_list})


def run_main_with_setup(setup, *arguments, **options):
    script = f"import os, signal, sys\n{setup}\nfrom pzbench.cli import main\nmain()"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    ended = subprocess.run([sys.executable, "-c", script, *arguments], text=True, **streams)
    return ended.returncode, ended.stderr


@pytest.mark.parametrize(
    ("module", "expected_prefix"),
    [("pzbench.common", ""), ("typer", "Interrupted.\n"), ("numpy", "Inter")],
)
def test_ctrl_c_during_an_import(tmp_path, module, expected_prefix):
    setup = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
class InterruptingFinder:
    def find_spec(name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, InterruptingFinder)
"""
    code, errors = run_main_with_setup(
        setup, "mock", "--rows=1000000000", f"--out={tmp_path}/a.csv"
    )
    assert (code, errors.count("\n"), list(tmp_path.iterdir())) == (130, bool(expected_prefix), [])
    assert errors.startswith(expected_prefix)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_a_memory_limit_is_refused_only_if_it_is_too_low():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**44, -1))\n"
    assert run_main_with_setup(limit.replace("2**44", "2**28"), "--version")[0] == 3
    assert [run_main_with_setup(limit, option)[0] for option in ("--help", "--wrong")] == [0, 2]


def test_a_closed_pipe_is_not_a_verdict(study):
    reader, writer = os.pipe()
    os.close(reader)
    assert run_main_with_setup("", "compare", study, stdout=writer) == (141, "")
    os.close(writer)
