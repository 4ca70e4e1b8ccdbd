"""Runs of different framework versions or devices are averaged on request only."""

import csv
import json
import shutil
from dataclasses import replace
from statistics import fmean

import pytest

from pzbench.backends.pool import cluster
from pzbench.backends.pool.configuration import Configuration
from pzbench.backends.pool.machine import measure_capacity
from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.study.parity import Check, Parity
from pzbench.benchmarks.verdict.comparison import compare_studies
from pzbench.benchmarks.verdict.study_report import build_study_report
from pzbench.benchmarks.verdict.summary import summarise_comparison
from pzbench.common.errors import InputError

SOFTWARE = {"loop": "XLA", "flax": "0.12.8", "jax": "0.10.2", "optax": "0.2.9", "numpy": "2.4.6"}
NEWER_JAX = {"software": SOFTWARE | {"jax": "0.12.2", "flax": "0.12.12"}}
GPU = {"device": "cuda", "gpu": "T4"}


def convert_to_jax(run, **environment_changes):
    environment = run.environment.model_copy(update={"software": SOFTWARE} | environment_changes)
    return run.model_copy(update={"backend": "jax", "environment": environment})


def make_parity(run, passed=True):
    fields = {"network": "regressor", "stack": 1, "steps": 1, "error": 0, "tolerance": 1}
    checks = [
        Check(precision=precision, passed=passed, compile_seconds=0, **fields)
        for precision in ("float32", "float64")
    ]
    identity = {"backend": run.backend, "study": run.study.id, "environment": run.environment}
    return Parity(passed=passed, checks=checks, **identity)


@pytest.fixture
def make_mixed_study(finished_study, tmp_path):
    """Seeds 0 to 3 in one JAX environment, with parity, and seeds 4 to 7 in a changed one."""

    def make_study(environment_changes):
        runs = StudyDirectory(finished_study).read_runs()
        directory = StudyDirectory(tmp_path / "mixed", pool_configurations=True)
        directory.add_runs(convert_to_jax(run) for run in runs[:4])
        directory.add_parity(make_parity(convert_to_jax(runs[0])))
        directory.add_runs(convert_to_jax(run, **environment_changes) for run in runs[4:])
        return directory

    return make_study


@pytest.mark.parametrize(
    ("changes", "first_label", "second_label"),
    [
        (NEWER_JAX, "jax (jax 0.10.2)", "jax (jax 0.12.2)"),
        ({"software": SOFTWARE | {"optax": "0.3"}}, "jax (optax 0.2.9)", "jax (optax 0.3)"),
        ({"software": SOFTWARE | {"XLA_FLAGS": "0a"}}, "jax (no XLA_FLAGS)", "jax (XLA_FLAGS 0a)"),
        ({"software": SOFTWARE | {"jax": "$\\x$"}}, "jax (jax 0.10.2)", "jax (jax __x_)"),
        (GPU, "jax (cpu)", "jax (T4)"),
    ],
)
def test_each_configuration_has_its_own_mean_and_parity(
    make_mixed_study, changes, first_label, second_label
):
    directory = make_mixed_study(changes)
    values = [run.metrics["auc"] for run in directory.read_runs()]
    result = compare_studies(directory.path)
    means = {name: group.metrics["auc"].mean for name, group in result.groups.items()}
    assert means == {first_label: fmean(values[:4]), second_label: fmean(values[4:])}
    assert result.parity == {first_label: True, second_label: None}

    pooled = compare_studies(directory.path, pool_configurations=True)
    assert pooled.groups["jax"].metrics["auc"].mean == fmean(values)
    assert pooled.parity == {"jax": None}
    assert "jax pools jax " in summarise_comparison(pooled)


@pytest.mark.parametrize(
    "changes",
    [
        {"cpu": "Another CPU"},
        {"cpu": "Another CPU", "software": SOFTWARE | {"loop": "XLA, oneDNN"}},
        {"software": SOFTWARE | {"python": "3.11.7", "pzbench": "0.1.0", "numpy": "2.0"}},
        {"software": SOFTWARE | {"jax": "0.10.2+cpu", "pzbench commit": "0123"}},
    ],
)
def test_the_same_framework_version_on_another_host_is_one_group(make_mixed_study, changes):
    result = compare_studies(make_mixed_study(changes).path)
    assert (result.groups["jax"].seeds, result.parity) == (8, {"jax": True})


def test_another_loop_type_has_its_own_times_and_needs_its_own_parity(make_mixed_study):
    result = compare_studies(make_mixed_study({"software": SOFTWARE | {"loop": "eager"}}).path)
    assert [timing.seeds for timing in result.groups["jax"].clocks] == [4, 4]
    assert result.parity == {"jax": None}
    assert "jax ran with several loop types" in summarise_comparison(result)


def test_gpu_models_and_cuda_builds_are_different_configurations(finished_study):
    run = StudyDirectory(finished_study).read_runs()[0]
    variants = {}, {"gpu": "H100"}, {"software": SOFTWARE | {"jax": "0.10.2+cu126"}}
    environments = (convert_to_jax(run, **GPU | changes).environment for changes in variants)
    assert (
        len({Configuration.from_environment("jax", environment) for environment in environments})
        == 3
    )


def test_a_second_configurations_parity_does_not_replace_the_first(make_mixed_study):
    directory = make_mixed_study(NEWER_JAX)
    for passed in False, True:
        directory.add_parity(make_parity(directory.read_runs()[-1], passed))
        assert list(compare_studies(directory.path).parity.values()) == [True, passed]
        assert compare_studies(directory.path, pool_configurations=True).parity == {"jax": passed}


@pytest.mark.parametrize("passed", [True, False])
def test_the_parity_of_a_version_without_runs_is_not_reported(finished_study, tmp_path, passed):
    run, directory = StudyDirectory(finished_study).read_runs()[0], StudyDirectory(tmp_path)
    directory.add_parity(make_parity(convert_to_jax(run), passed))
    directory.add_runs([convert_to_jax(run, **NEWER_JAX)])
    assert compare_studies(tmp_path).parity == {"jax": None}
    assert "Parity" not in build_study_report(tmp_path).sections


def test_a_report_separates_configurations(make_mixed_study, finished_study, pzbench):
    directory = make_mixed_study(NEWER_JAX)
    directory.add_runs(StudyDirectory(finished_study).read_runs())
    assert [
        (pair.first, pair.metrics["auc"].pairs) for pair in compare_studies(directory.path).pairs
    ] == [
        ("jax (jax 0.10.2)", 4),
        ("jax (jax 0.12.2)", 4),
    ]
    pzbench("report", directory.path)
    with (directory.path / "report/tables/spread.csv").open() as file:
        seed_counts = {row["arm"]: row["seeds"] for row in csv.DictReader(file)}
    assert seed_counts == {"JAX 0.10.2": "4", "JAX 0.12.2": "4", "NumPy": "8"}
    pooled = json.loads(pzbench("compare", directory.path, "--pool-configurations", "--json"))
    assert (pooled["verdict"], list(pooled["groups"])) == ("equivalent", ["jax", "numpy"])


def test_two_studies_name_their_different_versions(finished_study, tmp_path):
    runs = StudyDirectory(finished_study).read_runs()
    StudyDirectory(tmp_path / "a").add_runs(map(convert_to_jax, runs))
    StudyDirectory(tmp_path / "b").add_runs(convert_to_jax(run, **NEWER_JAX) for run in runs)
    summary = summarise_comparison(compare_studies(tmp_path / "a", tmp_path / "b"))
    assert "jax 0.12.2 ran with jax 0.12.2, flax 0.12.12, optax 0.2.9 on cpu." in summary
    assert "Verdict: equivalent" in summary


def test_a_concurrent_writer_of_another_version_is_refused(finished_study, tmp_path):
    first, second = StudyDirectory(finished_study).read_runs()[:2]
    StudyDirectory(tmp_path).add_runs([convert_to_jax(first)])
    with pytest.raises(InputError, match=r"used jax 0\.10\.2.* uses jax 0\.12\.2"):
        StudyDirectory(tmp_path).add_runs([convert_to_jax(second, **NEWER_JAX)])
    assert len(StudyDirectory(tmp_path).read_runs()) == 1


def test_run_resumes_another_version_on_request_only(run_study, finished_study, tmp_path):
    shutil.copytree(finished_study, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("records/*.json"):
        record = json.loads(file.read_text())
        record["environment"]["software"]["numpy"] = "1.0"
        file.write_text(json.dumps(record))

    def read_files():
        return {file: file.read_bytes() for file in tmp_path.rglob("*.*")}

    before = read_files()
    assert "used numpy 1.0 on cpu" in run_study(tmp_path, seeds=9, code=2)
    assert read_files() == before
    assert "numpy pools numpy 1.0 on cpu; " in run_study(tmp_path, "--pool-configurations", seeds=9)
    assert "numpy 1.0 ran with" in run_study(tmp_path, seeds=10)
    assert [group.seeds for group in compare_studies(tmp_path).groups.values()] == [8, 2]
    with (tmp_path / "runs.csv").open() as file:
        assert [row["versions"] for row in csv.DictReader(file)].count("numpy 1.0") == 8


def test_tune_reuses_no_scores_of_another_version(
    pzbench, tiny_options, tmp_path, monkeypatch, request
):
    metadata_directory = tmp_path / "site/numpy-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: numpy\nVersion: 1.0\n")
    arguments = "tune", "--backend=numpy", "--seeds=1", "--out", tmp_path / "out", *tiny_options

    def tune_and_count_files():
        pzbench(*arguments, "--grid=classifier.threshold=0.9", "--max-no-loss=50%")
        return len(list(tmp_path.glob("out/cache/scores-*")))

    assert [tune_and_count_files(), tune_and_count_files()] == [1, 1]
    monkeypatch.syspath_prepend(tmp_path / "site")
    # The pool runs in this process, which caches the library versions.
    measure_capacity.cache_clear()
    request.addfinalizer(measure_capacity.cache_clear)
    assert tune_and_count_files() == 2


def test_a_cluster_worker_of_another_version_refuses_jobs():
    configuration = Configuration.from_environment(
        "numpy", measure_capacity("numpy", "cpu").environment
    )
    assert cluster._call_in_configuration(configuration, "cpu", abs, -1) == 1
    older = replace(configuration, versions=(("numpy", "1.0"),))
    with pytest.raises(InputError, match=r"one has numpy 1\.0 on cpu"):
        cluster._call_in_configuration(older, "cpu", abs, -1)
