import json
import re

import numpy as np
import pytest

from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.study.overlap import compute_sketch, estimate_overlap
from pzbench.benchmarks.study.parity import Parity
from pzbench.benchmarks.verdict.comparison import compare_studies
from pzbench.benchmarks.verdict.summary import summarise_comparison
from pzbench.common.errors import InputError


def test_equal_results_are_equivalent(pzbench, make_paired_study):
    report = json.loads(pzbench("compare", make_paired_study(), "--json"))
    assert report["verdict"] == "equivalent"
    assert report["pairs"][0]["training_rows_overlap"] == 1


def test_a_large_difference_exits_with_1(pzbench, make_paired_study):
    directory = make_paired_study(
        lambda run: {"metrics": run.metrics | {"auc": run.metrics["auc"] - 0.05}}
    )
    assert "Verdict: different; a and b differ in auc" in pzbench("compare", directory, code=1)


@pytest.mark.parametrize(
    ("get_changes", "reason"),
    [
        (
            lambda run: {"failure": "x", "metrics": dict.fromkeys(run.metrics)},
            "1 of 8 b seeds failed, as x",
        ),
        (lambda run: {"metrics": run.metrics | {"auc": None}}, "1 of 8 b seeds left auc undefined"),
        (lambda run: {"counts": run.counts | {"flagged": 0}}, "1 of 8 b seeds flagged nothing"),
    ],
)
def test_one_bad_seed_makes_it_inconclusive(make_paired_study, get_changes, reason):
    result = compare_studies(
        make_paired_study(lambda run: get_changes(run) if run.seed == 3 else {})
    )
    assert result.verdict == "inconclusive"
    assert reason in result.reasons
    assert result.seeds_to_decide is None


@pytest.mark.parametrize("seeds", [1, 2, 4])
def test_too_few_pairs_are_inconclusive(make_paired_study, seeds):
    summary = summarise_comparison(compare_studies(make_paired_study(seeds=seeds)), details=True)
    assert f"inconclusive; a verdict needs 5 paired seeds, and this has {seeds}" in summary
    assert ("About 5 seeds" in summary) == (seeds > 1)


def test_failed_parity_is_printed_with_the_verdict(pzbench, make_paired_study):
    directory = StudyDirectory(make_paired_study())
    run = directory.read_runs()[0]
    directory.add_parity(
        Parity(
            backend="b", study=run.study.id, environment=run.environment, passed=False, checks=[]
        )
    )
    summary = pzbench("compare", directory.path, code=1)
    assert "a not checked, b FAILED\nVerdict: inconclusive" in summary


def test_runs_with_different_inputs_are_not_paired(make_paired_study):
    with pytest.raises(InputError, match="not given the same split"):
        compare_studies(make_paired_study(lambda run: {"hashes": run.hashes | {"split": "0"}}))


def test_times_from_different_devices_are_not_a_ratio(make_paired_study):
    assert "b / a" in summarise_comparison(compare_studies(make_paired_study()))
    gpu = {"device": "cuda", "gpu": "Some GPU"}
    summary = summarise_comparison(
        compare_studies(
            make_paired_study(lambda run: {"environment": run.environment.model_copy(update=gpu)})
        )
    )
    assert "Ratios of times" not in summary
    assert "Some GPU for b" in summary


def test_backends_missing_from_the_other_study_are_listed(make_paired_study, tmp_path):
    both_backends, one_backend = make_paired_study(), StudyDirectory(tmp_path / "alone")
    one_backend.add_runs(
        run for run in StudyDirectory(both_backends).read_runs() if run.backend == "a"
    )
    assert "no arm pairs with them: b." in summarise_comparison(
        compare_studies(both_backends, one_backend.path)
    )
    assert "not tested" not in summarise_comparison(compare_studies(both_backends))


def test_studies_are_paired_on_purpose_and_never_pooled(
    pzbench, run_study, finished_study, tmp_path
):
    run_study(tmp_path, "--set=classifier.threshold=0.02", seeds=5)
    summary = pzbench("compare", finished_study, tmp_path, code=1)
    assert "classifier.threshold: 0.5 against 0.02" in summary
    assert "Verdict: different" in summary
    assert "never pooled" in run_study(tmp_path, code=2)
    (tmp_path / "records/x.json").write_bytes(
        (finished_study / "records/numpy-0000.json").read_bytes()
    )
    assert "mixes studies" in pzbench("compare", tmp_path, code=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "is damaged"), ("[]", "is damaged"), ('{"format_version": 99}', "Upgrade pzbench")],
)
def test_a_bad_record_is_named(make_paired_study, text, message):
    directory = make_paired_study()
    (directory / "records/a-0002.json").write_text(text)
    with pytest.raises(InputError, match=f"a-0002.json .*{message}"):
        compare_studies(directory)


def test_overlap_is_estimated_without_bias():
    first, second = np.arange(9000), np.arange(1000, 10_000)
    estimates = [
        estimate_overlap(compute_sketch(first, seed), compute_sketch(second, seed))
        for seed in range(48)
    ]
    assert np.mean(estimates) == pytest.approx(0.8, abs=0.01)


def test_margins_can_be_set_after_a_run(pzbench, make_paired_study):
    directory = make_paired_study(
        lambda run: {"metrics": run.metrics | {"auc": run.metrics["auc"] - 0.005}}
    )
    assert "Verdict: equivalent" in pzbench("compare", directory)
    summary = pzbench("compare", directory, "--margin", "auc=0.002", "--margin=co_rate=1%", code=1)
    assert "differ in auc by more than its margin" in summary
    assert "not by its spec: auc, co_rate." in summary
    assert re.search(r"COs, %.* 1\.00 +equivalent", summary)
    assert "The metrics are outlier_rate" in pzbench(
        "compare", directory, "--margin=roc=0.1", code=2
    )
    assert "as 0.01 or as 1%" in pzbench("compare", directory, "--margin=co_flagged=5", code=2)
