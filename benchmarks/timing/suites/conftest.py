"""Frameworks run in worker processes here too, so the suites time what a sweep runs."""

import re

import pytest

from pzbench.backends.pool.cores import count_usable_cores
from pzbench.backends.pool.provenance import get_commit
from pzbench.backends.pool.workers import open_pool
from pzbench.benchmarks.timing import calibration
from pzbench.benchmarks.timing.timed_jobs import measure_matmul_flops
from pzbench.benchmarks.timing.timing_file import Machine, SuiteRecord, record_load


class SuiteResults:
    """Results that the cases collect for the timing file."""

    def __init__(self):
        self.parity, self.records, self.failures, self.machine = [], [], {}, None
        self.last_calibration = None

    def build_findings(self):
        return SuiteRecord(parity=self.parity, records=self.records, failures=self.failures)


SUITE_RESULTS_KEY = pytest.StashKey()


def pytest_configure(config):
    config.stash[SUITE_RESULTS_KEY] = SuiteResults()


def pytest_collection_modifyitems(items):
    # In priority order, in case the run is interrupted: parity, the study, the sweeps, the rest.
    items.sort(key=lambda item: item.path.name != "test_steps.py")


def _calibrate_machine(config):
    """A GPU's worker needs only two threads of the host."""
    thread_count = count_usable_cores()
    if config.getoption("--device") == "cuda":
        thread_count = min(2, thread_count)
    return calibration.calibrate_machine(thread_count)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # Before the fixtures, whose workers would count as load while they start.
    suite_results = item.config.stash[SUITE_RESULTS_KEY]
    if suite_results.last_calibration is None:
        suite_results.last_calibration = _calibrate_machine(item.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    yield
    suite_results = item.config.stash[SUITE_RESULTS_KEY]
    before, after = suite_results.last_calibration, _calibrate_machine(item.config)
    item.funcargs["benchmark"].extra_info.update(calibration.combine_calibrations(before, after))
    suite_results.last_calibration = after


def pytest_runtest_makereport(item, call):
    suite_results = item.config.stash[SUITE_RESULTS_KEY]
    if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
        # Results get published, and paths can name their user.
        cause = re.sub(r"(?<![\w.])(/[^\s/]+)+/?", "PATH", call.excinfo.exconly())
        suite_results.failures[item.name] = " ".join(cause.split())[:1000]
    if suite_results.build_findings().parity_failed:
        item.session.shouldfail = "parity failed, so nothing more is timed"


def _get_capacity(config):
    suite_results = config.stash[SUITE_RESULTS_KEY]
    if suite_results.machine is None:
        with open_pool(config.getoption("--backend"), config.getoption("--device")) as pool:
            suite_results.machine = pool.machine
    return suite_results.machine


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info.pop("node", None)  # the host's name
    machine = Machine.from_environment(
        config.getoption("--backend"), _get_capacity(config).environment
    )
    machine_info["pzbench"] = machine.model_dump()


def pytest_benchmark_update_commit_info(commit_info):
    commit_info.clear()  # it describes the working directory, which may be any project's
    commit_info.update(project="pzbench", id=get_commit() or "unversioned")


def pytest_benchmark_update_json(config, output_json):
    findings = config.stash[SUITE_RESULTS_KEY].build_findings()
    output_json["pzbench"] = findings.model_dump(mode="json")
    record_load(output_json)


def pytest_benchmark_compare_machine_info(machine_info, compared_benchmark):
    # Clock speeds drift between runs, which is not a change of machine.
    compared_benchmark["machine_info"]["cpu"] = machine_info["cpu"]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    session = config._benchmarksession
    if config.getoption("benchmark_quiet"):
        return
    rows = [(bench.name, bench.extra_info) for bench in session.benchmarks if bench.extra_info]
    for name, info in sorted(rows):
        entries = (f"{key} = {value:,.4g}" for key, value in info.items())
        terminalreporter.line(f"{name}: {', '.join(entries)}")
    if load := calibration.describe_load(dict(rows)):
        terminalreporter.line(f"Warning: {load}.", yellow=True)


@pytest.fixture(scope="session")
def suite_results(request):
    return request.config.stash[SUITE_RESULTS_KEY]


@pytest.fixture(scope="session")
def machine(request):
    return _get_capacity(request.config)


@pytest.fixture(scope="session")
def matmul_flops():
    """The CPU's compute roofline: matrix-product FLOP/s with all cores busy."""
    with open_pool("numpy", "cpu") as pool:
        worker_count = pool.resize(pool.machine.environment.cores)
        return sum(pool.run_jobs("", [measure_matmul_flops] * worker_count))
