import time

import pytest

from pzbench.benchmarks.study.directory import StudyDirectory


@pytest.fixture(scope="session")
def run_study(pzbench, tiny_options):
    """`pzbench run` of the tiny spec on the NumPy backend."""

    def run_command(directory, *options, seeds=2, code=0):
        fixed_options = "--backend", "numpy", "--out", directory, "--seeds", seeds
        return pzbench("run", *fixed_options, *tiny_options, *options, code=code)

    return run_command


@pytest.fixture(scope="session")
def finished_study(run_study, tmp_path_factory):
    """The directory of a study with eight seeds, which tests must not modify."""
    directory = tmp_path_factory.mktemp("finished")
    run_study(directory, seeds=8)
    return directory


@pytest.fixture
def make_paired_study(finished_study, tmp_path):
    """Write a study in which backend b has backend a's records, updated by `get_changes(run)`."""

    def make_study(get_changes=lambda run: {}, seeds=8):
        runs = StudyDirectory(finished_study).read_runs()[:seeds]
        directory = StudyDirectory(tmp_path, pool_configurations=True)
        directory.add_runs(run.model_copy(update={"backend": "a"}) for run in runs)
        directory.add_runs(
            run.model_copy(update={"backend": "b", **get_changes(run)}) for run in runs
        )
        return tmp_path

    return make_study


@pytest.fixture
def second_backend(tmp_path_factory, monkeypatch):
    """The name of one more backend, which is the NumPy reference. It runs in this process."""
    site = tmp_path_factory.mktemp("site")
    (package := site / "second-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: second\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[pzbench.backends]\nsecond = pzbench.backends.reference:ReferenceBackend\n"
    )
    monkeypatch.syspath_prepend(site)
    return "second"


@pytest.fixture(scope="session")
def wait_until():
    def poll(condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return poll
