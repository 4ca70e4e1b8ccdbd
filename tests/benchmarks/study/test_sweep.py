import csv
import getpass
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from pzbench.backends.pool.machine import choose_stack_size, count_workers, measure_capacity
from pzbench.backends.reference import ReferenceTrainer
from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.study.records import Study
from pzbench.benchmarks.study.seed_job import SeedJob
from pzbench.common.galaxies.catalog import load_catalog
from pzbench.common.galaxies.dataset import prepare_dataset
from pzbench.common.network import Network
from pzbench.common.spec_files import load_spec

# For sweeps that a test stops: far more seeds than can finish before it does.
MANY_SEEDS = 200


def read_metrics(directory):
    return [(run.seed, run.metrics) for run in StudyDirectory(directory).read_runs()]


def read_csv_rows(directory):
    with (directory / "runs.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture
def start_sweep(start_pzbench, tiny_options, wait_until, tmp_path):
    """Start `pzbench run` in a subprocess, and return once `is_ready()` or a seed is recorded."""

    def start_process(*options, seeds, is_ready=lambda: False):
        fixed_options = "--backend", "numpy", "--out", tmp_path, "--seeds", seeds
        process = start_pzbench("run", *fixed_options, *tiny_options, *options)
        wait_until(
            lambda: (
                is_ready() or any(tmp_path.glob("records/*-*.json")) or process.poll() is not None
            )
        )
        return process

    return start_process


def test_runs_csv_has_the_documented_columns(finished_study):
    table = read_csv_rows(finished_study)
    assert [row["seed"] for row in table] == list("01234567")
    assert {(row["backend"], row["device"], row["catalog"]) for row in table} == {
        ("numpy", "cpu", "mock (simulated)")
    }
    for row in table:
        for name in ["outlier_rate", "co_rate", "co_flagged", "no_flagged", "no_flagged_z2", "auc"]:
            assert 0 <= float(row[name]) <= 1
        assert float(row["co_flagged"]) == pytest.approx(
            int(row["n_co_flagged"]) / int(row["n_co"])
        )
        assert float(row["auc"]) > 0.7
        assert {"train_seconds", "compile_seconds"} < row.keys()


def test_records_name_no_host_user_or_directory(pzbench, run_study, tmp_path):
    pzbench("mock", "--rows", 8000, "--out", tmp_path / "m.csv")
    run_study(tmp_path / "out", "--catalog", tmp_path / "m.csv", seeds=1)
    text = "".join(file.read_text() for file in (tmp_path / "out").rglob("*.json"))
    assert '"m.csv"' in text
    for private in tmp_path.name, f'"{socket.gethostname()}"', f'"{getpass.getuser()}"':
        assert private not in text


def test_a_killed_sweep_resumes_to_the_same_results(
    start_sweep, run_study, finished_study, wait_until, tmp_path
):
    process = start_sweep("--workers", 1, seeds=8)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    wait_until(
        lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers)
    )
    saved_records = {file: file.read_bytes() for file in tmp_path.glob("records/[!.]*.json")}
    assert 0 < len(saved_records) < 8
    run_study(tmp_path, seeds=8)
    assert {file: file.read_bytes() for file in saved_records} == saved_records
    assert read_metrics(tmp_path) == read_metrics(finished_study)


def test_sighup_ends_every_process_without_a_traceback(start_sweep):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup passes on SIG_IGN
    process = start_sweep(seeds=MANY_SEEDS)
    parent = psutil.Process(process.pid)
    signal.signal(signal.SIGHUP, previous_handler)
    for member in parent, *parent.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGHUP)
    # The pipe closes only when the last of them has ended.
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGHUP


def test_a_dead_worker_is_a_clear_error(start_sweep):
    process = start_sweep(seeds=MANY_SEEDS)
    for child in psutil.Process(process.pid).children():
        if "popen_loky" in " ".join(child.cmdline()):
            child.kill()
    assert "Finished seeds are kept" in process.communicate()[1]
    assert process.returncode == 3


@pytest.mark.filterwarnings("ignore")
def test_a_dask_cluster_gives_the_same_results_despite_killed_workers(
    start_sweep, finished_study, tmp_path
):
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:

        def is_training():
            workers = list(cluster.scheduler.workers.values())
            return (tmp_path / "study.json").exists() and all(
                worker.processing for worker in workers
            )

        process = start_sweep(
            "--scheduler", cluster.scheduler_address, seeds=4, is_ready=is_training
        )
        for nanny in cluster.workers.values():
            psutil.Process(nanny.pid).kill()
        assert len(read_metrics(tmp_path)) < 4
        errors = process.communicate(timeout=90)[1]
    assert process.returncode == 0, errors
    assert read_metrics(tmp_path) == read_metrics(finished_study)[:4]


def test_a_dask_worker_holds_one_framework(monkeypatch):
    from pzbench.backends.pool import cluster

    monkeypatch.setattr(cluster, "is_installed", lambda name: name != "jax")
    monkeypatch.setattr(cluster, "_claimed_backend", {})
    claims = [cluster._claim_backend(name) for name in ("jax", "torch", "tf", "torch", "numpy")]
    assert claims == [False, True, False, True, True]


def test_more_seeds_extend_a_study(run_study, finished_study, tmp_path):
    run_study(tmp_path, seeds=1)
    first_record = (tmp_path / "records/numpy-0000.json").read_bytes()
    run_study(tmp_path, "--device", "cpu", seeds=3)
    assert (tmp_path / "records/numpy-0000.json").read_bytes() == first_record
    assert read_metrics(tmp_path) == read_metrics(finished_study)[:3]


def test_concurrent_writers_lose_no_record(finished_study, tmp_path):
    runs = StudyDirectory(finished_study).read_runs()

    def write_runs(backend):
        StudyDirectory(tmp_path).register_study(runs[0].study)
        for run in runs:
            StudyDirectory(tmp_path).add_runs([run.model_copy(update={"backend": backend})])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write_runs, "abc"))
    assert len(read_csv_rows(tmp_path)) == 24


def test_a_diverged_seed_is_recorded_as_failed(run_study, tmp_path):
    assert "2 of 2 numpy seeds failed, as the regressor diverged" in run_study(
        tmp_path, "--set=regressor.learning_rate=1e6"
    )
    assert all(
        row["status"].startswith("failed: the regressor diverged")
        for row in read_csv_rows(tmp_path)
    )
    assert {row["co_flagged"] for row in read_csv_rows(tmp_path)} == {""}


def test_a_shared_photoz_isolates_the_classifier(run_study, tmp_path):
    run_study(tmp_path, "--set=photoz.method=shared")
    first, second = StudyDirectory(tmp_path).read_runs()
    assert first.hashes["shared_photoz"] == second.hashes["shared_photoz"]
    assert first.metrics["outlier_rate"] == second.metrics["outlier_rate"]
    assert list(first.networks) == ["classifier"]
    assert first.hashes["classifier_batches"] != second.hashes["classifier_batches"]


def test_a_directory_without_records_accepts_another_study_and_its_cache_is_not_reused(
    run_study, tmp_path
):
    shared_option = "--set=photoz.method=shared"
    small_fraction_option = "--set=classifier.train_fraction=0.001"
    assert "too few catastrophic" in run_study(
        tmp_path / "a", shared_option, small_fraction_option, "--set=regressor.epochs=1", code=2
    )
    for name in "ab":
        run_study(tmp_path / name, shared_option, seeds=1)
    assert read_metrics(tmp_path / "a") == read_metrics(tmp_path / "b")


def test_each_phase_of_a_job_is_charged_to_its_own_clock(tiny, monkeypatch):
    """On a simulated clock, which advances only in training steps, set-up and prediction."""
    elapsed = Counter()

    def charge_calls(cls, method_name, get_cost):
        method = getattr(cls, method_name)

        def call_and_charge(*arguments):
            elapsed.update(get_cost(*arguments))
            return method(*arguments)

        monkeypatch.setattr(cls, method_name, call_and_charge)

    def get_block_cost(trainer, row_indices, learning_rates, step_count):
        is_warm_up = not learning_rates.any()
        return {"compile" if is_warm_up else "train": step_count}

    charge_calls(ReferenceTrainer, "run", get_block_cost)
    charge_calls(ReferenceTrainer, "load", lambda *_: {"compile": 300})
    charge_calls(Network, "predict", lambda *_: {"other": 70})
    spec = load_spec("quick", tiny | {"regressor.epochs": 4, "classifier.epochs": 4})
    catalog = load_catalog(spec.catalog)
    dataset = prepare_dataset(catalog, spec)
    study = Study.from_dataset(spec, catalog, dataset)
    job = SeedJob("numpy", "cpu", study, dataset, {0: 0, 1: 1, 2: 2}, 3, 1)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(elapsed.values()))
    timings = [record.timing for record in job(lambda fraction: None)]
    recorded = {
        "train": sum(timing.train_seconds for timing in timings),
        "compile": sum(timing.compile_seconds for timing in timings),
        "other": sum(timing.other_seconds for timing in timings),
    }
    assert recorded == pytest.approx(dict(elapsed), abs=1e-3)
    assert timings[0].label == "share of a stack of 3"


def test_stacks_and_workers_adapt_to_seeds_and_memory():
    cpu = measure_capacity("numpy", "cpu").model_copy(
        update={"cpu_stack": 8, "host_bytes": 8 * 10**9}
    )
    assert [choose_stack_size(cpu, seeds, 2, 10**6) for seeds in (1, 4, 18, 48)] == [1, 2, 3, 8]
    assert choose_stack_size(cpu, 48, 2, 300 * 10**6) == 3
    assert [choose_stack_size(cpu, 48, 2, 10**6, size) for size in (0.26, 8, 15)] == [24, 1, 1]
    many_core_cpu = cpu.model_copy(
        update={"environment": cpu.environment.model_copy(update={"cores": 64})}
    )
    assert count_workers(many_core_cpu, 48, 0) == 5
    cuda = cpu.environment.model_copy(update={"device": "cuda"})
    gpu = cpu.model_copy(update={"environment": cuda, "gpu_bytes": 10**9})
    assert count_workers(gpu, 48, 0) == 1
    assert [choose_stack_size(gpu, 48, 1, size) for size in (10**6, 10**7)] == [48, 24]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend", "pytorch"], "Choose from jax, numpy, tf, torch"),
        (["--set", "classifier.epoch=1"], "classifier.epoch is not a spec key"),
        (["--catalog", "cosmo"], "one of mock, cosmos, hsc-4k"),
        (["--device", "cuda"], "sees no CUDA GPU"),
    ],
)
def test_bad_input_exits_with_2_before_anything_is_written(run_study, tmp_path, options, message):
    assert message in run_study(tmp_path / "out", *options, code=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_lost_scheduler_is_a_clear_error(start_sweep):
    from distributed import LocalCluster

    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        process = start_sweep("--scheduler", cluster.scheduler_address, seeds=MANY_SEEDS)
    assert "went away. Finished seeds are kept" in process.communicate(timeout=90)[1]
    assert process.returncode == 3
