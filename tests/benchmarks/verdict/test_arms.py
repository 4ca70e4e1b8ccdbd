"""Comparisons of several paths, built from the published records so that nothing trains."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pzbench as api
from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.study.grid import GridDirectory
from pzbench.benchmarks.verdict.study_report import build_study_report
from pzbench.benchmarks.verdict.summary import summarise_comparison
from pzbench.common.spec_files import override_spec

RESULTS = Path(__file__).parents[3] / "results"
STEADY, BENCH_FILE = RESULTS / "studies/steady-split0", RESULTS / "timing/epyc-jax.json"


@pytest.fixture(scope="module")
def jax_runs():
    return [run for run in StudyDirectory(STEADY).read_runs() if run.backend == "jax"]


@pytest.fixture
def write_study(jax_runs, tmp_path):
    """Write the published JAX runs with other settings, environment fields, versions or times."""

    def write(name, settings=(), software=(), backend="jax", slowdown=1, stack=1, **environment):
        directory = StudyDirectory(tmp_path / name)
        runs = []
        for run in jax_runs:
            spec = override_spec(run.study.spec, dict(settings))
            versions = run.environment.software | {"jax": "1.0", "numpy": "2.0"} | dict(software)
            updates = {
                "study": {"spec": spec},
                "environment": environment | {"software": versions},
                "timing": {"train_seconds": run.timing.train_seconds * slowdown, "stack": stack},
            }
            fields = {key: getattr(run, key).model_copy(update=updates[key]) for key in updates}
            runs.append(run.model_copy(update=fields | {"backend": backend}))
        directory.add_runs(runs)
        return directory.path

    return write


@pytest.mark.parametrize(
    ("changes", "labels", "axis"),
    [
        ({"software": {"jax": "2.0", "flax": "9"}}, ["jax 1.0", "jax 2.0"], "library version"),
        ({"device": "cuda", "gpu": "T4"}, ["jax (cpu)", "jax (T4)"], "device"),
        ({"backend": "torch"}, ["jax", "torch"], "framework"),
        (
            {"settings": {"split_seed": 5}},
            ["jax (split_seed=0)", "jax (split_seed=5)"],
            "split_seed",
        ),
        ({"cpu": "Xeon"}, ["jax (EPYC)", "jax (Xeon)"], "hardware"),
        ({}, ["jax (a)", "jax (b)"], "repeat"),
    ],
)
def test_labels_and_headings_name_what_differs(write_study, changes, labels, axis):
    paths = write_study("a", cpu="EPYC"), write_study("b", **{"cpu": "EPYC"} | changes)
    result = api.compare_studies(*paths)
    assert (list(result.labels.values()), result.axes) == (labels, [axis])
    assert list(result.groups) == ["A:jax", f"B:{changes.get('backend', 'jax')}"]
    assert f"SD of {axis} means" in summarise_comparison(result, details=True)


def test_three_precisions_give_three_pairs_labelled_as_emulated(write_study):
    paths = [
        write_study(name, {"matmul_precision": name}, backend="numpy", matmul_precision=name)
        for name in ("float32", "tf32", "bfloat16")
    ]
    result = api.compare_studies(*paths)
    assert [pair.label for pair in result.pairs] == [
        "numpy (float32) - numpy (emulated tf32)",
        "numpy (float32) - numpy (emulated bfloat16)",
        "numpy (emulated tf32) - numpy (emulated bfloat16)",
    ]
    assert (result.axes, result.verdict) == (["matmul precision"], "equivalent")
    text = " ".join(summarise_comparison(result).split())
    assert "float32 with tf32 matrix products" in text
    assert "its times do not predict those of a GPU" in text


def test_two_grids_are_paired_cell_by_cell(write_study, tmp_path):
    for name, version in ("before", "1.0"), ("after", "2.0"):
        cells = [
            write_study(f"{name}/split_seed={seed}", {"split_seed": seed}, {"jax": version})
            for seed in (0, 5)
        ]
        GridDirectory(tmp_path / name).register_cells(cell.name for cell in cells)
    result = api.compare_studies(tmp_path / "before", tmp_path / "after")
    assert [pair.label for pair in result.pairs] == [
        f"jax 1.0 (split_seed={seed}) - jax 2.0 (split_seed={seed})" for seed in (0, 5)
    ]
    assert result.axes == ["library version"]
    assert api.compare_studies(tmp_path / "before").axes == ["split_seed"]
    (reason,) = api.compare_studies(tmp_path / "before", within_studies=True).reasons
    assert "not tested against each other" in reason
    assert not result.warnings

    GridDirectory(tmp_path / "before").register_cells(["split_seed=6"])
    (warning,) = api.compare_studies(tmp_path / "before").warnings
    assert "1 of 3 cells" in warning
    assert "split_seed=6" in warning


def test_equal_records_under_two_paths_give_a_warning(write_study):
    (warning,) = api.compare_studies(write_study("a"), write_study("b")).warnings
    assert "a and b hold the same records" in warning
    assert not api.compare_studies(write_study("c"), write_study("d", slowdown=1.01)).warnings


def test_disjoint_seeds_are_named_as_the_cause(jax_runs, tmp_path):
    StudyDirectory(tmp_path / "a").add_runs(jax_runs[:5])
    StudyDirectory(tmp_path / "b").add_runs(jax_runs[5:])
    (reason,) = api.compare_studies(tmp_path / "a", tmp_path / "b").reasons
    assert "jax (a) and jax (b) finished no seed in common" in reason


def test_one_arm_has_empty_time_ratios_with_columns(write_study):
    assert api.compare_studies(write_study("a")).time_ratios["ratio"].empty


def test_invalid_arguments_name_their_cause(tmp_path):
    with pytest.raises(api.InputError, match="does not exist"):
        api.compare_studies(tmp_path / "missing")
    with pytest.raises(api.InputError, match="`margins` must map metrics to margins"):
        api.compare_studies(STEADY, margins=0.02)


def test_many_differing_keys_are_labelled_by_directory(write_study):
    settings = {"split_seed": 1, "nudge": True, "scaling": "minmax", "regressor.width": 8}
    result = api.compare_studies(write_study("x/a"), write_study("y/a", settings))
    assert list(result.labels.values()) == ["jax (x/a)", "jax (y/a)"]
    assert set(result.tests["second_regressor.width"]) == {8}


@pytest.mark.parametrize(
    ("changes", "time_verdict", "verdict"),
    [
        ({}, "pass", "equivalent"),
        ({"slowdown": 0.5}, "pass", "equivalent"),
        ({"slowdown": 1.25}, "fail", "different"),
        ({"slowdown": 1.25, "cpu": "Xeon"}, "undecided", "inconclusive"),
        ({"slowdown": 1.5, "stack": 2}, "undecided", "inconclusive"),
        ({"slowdown": 0.5, "stack": 2}, "undecided", "inconclusive"),
    ],
)
def test_a_time_margin_decides_the_verdict(pzbench, write_study, changes, time_verdict, verdict):
    arguments = "compare", write_study("a"), write_study("b", **changes)
    code = int(time_verdict == "fail")
    result = json.loads(pzbench(*arguments, "--margin=train_seconds=10%", "--json", code=code))
    assert (result["time_verdict"], result["verdict"]) == (time_verdict, verdict)
    assert result["metric_verdict"] == "equivalent"
    assert result["time_pairs"][0]["result"]["ratio"] == pytest.approx(changes.get("slowdown", 1))


def test_a_time_margin_above_one_needs_a_percent_sign(write_study):
    paths = write_study("a"), write_study("b", slowdown=2)
    assert api.compare_studies(*paths, margins={"train_seconds": "150%"}).time_verdict == "pass"
    with pytest.raises(api.InputError, match="train_seconds must be in"):
        api.compare_studies(*paths, margins={"train_seconds": 10})


def test_times_of_different_hardware_are_not_pooled(jax_runs, tmp_path):
    def move_to_slow_cpu(run):
        environment = run.environment.model_copy(update={"cpu": "Xeon"})
        timing = run.timing.model_copy(update={"train_seconds": 100})
        return run.model_copy(update={"environment": environment, "timing": timing})

    StudyDirectory(tmp_path).add_runs([*jax_runs[:5], *map(move_to_slow_cpu, jax_runs[5:])])
    expected = np.mean([run.timing.train_seconds for run in jax_runs[:5]])
    result = api.compare_studies(tmp_path)
    assert result.times["train_seconds"].tolist() == pytest.approx([expected, 100])
    assert result.tests["difference"].empty


def test_bench_files_compare_with_or_without_their_study(pzbench, tmp_path):
    assert api.compare_studies(STEADY, BENCH_FILE).tests["seeds"].tolist() == [10] * 5
    content = json.loads(BENCH_FILE.read_text())
    content["pzbench"]["records"] = []
    (path := tmp_path / "steps.json").write_text(json.dumps(content))
    ratios = api.compare_studies(BENCH_FILE, path).time_ratios
    assert len(ratios) > 1
    assert set(ratios["ratio"]) == {1}
    assert "Time check: " in pzbench("compare", path, path, "--margin=train_seconds=10%")
    assert pzbench("report", path, path).startswith("Only times are compared")
    assert (tmp_path / "steps-report-against-steps/tables/time_ratios.csv").is_file()
    assert "give its directory" in pzbench("compare", STEADY / "runs.csv", code=2)


@pytest.mark.parametrize("confidence", [0.9, 0.99])
def test_intervals_and_smallest_margins_match_scipy(confidence):
    runs = pd.read_csv(STEADY / "runs.csv").pivot(index="seed", columns="backend")["co_flagged"]
    expected = stats.ttest_rel(runs["jax"], runs["tf"]).confidence_interval(confidence)
    test = api.compare_studies(STEADY, confidence=confidence).tests.iloc[0]
    assert [test["low"], test["high"]] == pytest.approx(list(expected))
    for factor, verdict in (1.001, "equivalent"), (0.999, "inconclusive"):
        margins = {"co_flagged": factor * test["smallest_margin"]}
        result = api.compare_studies(STEADY, confidence=confidence, margins=margins)
        assert result.tests["verdict"][0] == verdict


def test_more_power_or_confidence_needs_more_seeds():
    def estimate_seed_count(**options):
        return api.compare_studies(
            STEADY, margins={"co_flagged": "0.5%"}, **options
        ).seeds_to_decide

    seed_count = estimate_seed_count()
    assert estimate_seed_count(power="50%") < seed_count < estimate_seed_count(confidence="99%")
    with pytest.raises(api.InputError, match="`power` must be in"):
        estimate_seed_count(power=90)


def test_the_binomial_error_is_that_of_one_evaluation_set(jax_runs):
    recall = np.mean([run.metrics["co_flagged"] for run in jax_runs])
    co_count = np.mean([run.counts["co"] for run in jax_runs])
    errors = api.compare_studies(STEADY).metrics.set_index(["arm", "metric"])["binomial_error"]
    assert errors["jax", "co_flagged"] == pytest.approx(math.sqrt(recall * (1 - recall) / co_count))
    assert math.isnan(errors["jax", "auc"])


def test_a_report_has_numbers_error_bars_and_one_name_per_framework(tmp_path):
    report = build_study_report(STEADY)
    sections = report.sections
    bars = sections["Training time"]["time"].figure.axes[0].containers[2:]
    actual = [bar.lines[2][0].get_segments()[0][:, 0] for bar in bars]
    np.testing.assert_allclose(actual, api.compare_studies(STEADY).times[["low", "high"]])

    for items in sections.values():
        for name in [name for name, item in items.items() if hasattr(item, "figure")]:
            del items[name]  # rendering is slow
    for _ in range(2):  # the second must recognise the CSV files of the first
        report.write(tmp_path)
    for name in "overview", "tests", "variances", "spread", "times", "time_ratios", "parity":
        table = pd.read_csv(tmp_path / f"tables/{name}.csv")
        assert table.select_dtypes("number").shape[1] >= 3
        assert "±" not in table.to_csv()
    results = (tmp_path / "report.md").read_text().partition("## How it was run")[0]
    assert not {"jax", "tf", "torch"} & set(results.replace(",", " ").split())
