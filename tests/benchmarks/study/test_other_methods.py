import shutil

import pytest

from pzbench.benchmarks.study.directory import StudyDirectory

SVM_OPTIONS = "--set=photoz.method=svm", "--set=method=svm_peak", "--set=svm.c=30"


@pytest.fixture(scope="module")
def one_seed_svm_study(run_study, tmp_path_factory):
    directory = tmp_path_factory.mktemp("svm")
    run_study(directory, *SVM_OPTIONS, seeds=1)
    return directory


def test_the_svm_is_fitted_once_for_all_seeds(run_study, one_seed_svm_study, tmp_path):
    shutil.copytree(one_seed_svm_study, tmp_path, dirs_exist_ok=True)
    modification_time = next(tmp_path.glob("photoz-*.npy")).stat().st_mtime_ns
    run_study(tmp_path, *SVM_OPTIONS, seeds=2)
    assert next(tmp_path.glob("photoz-*.npy")).stat().st_mtime_ns == modification_time
    first, second = StudyDirectory(tmp_path).read_runs()
    assert first.metrics == second.metrics
    assert first.metrics["auc"] > 0.6


@pytest.mark.parametrize("method", ["density", "boosting", "forest", "width", "broussard"])
def test_other_flaggers_use_the_same_photoz(run_study, finished_study, tmp_path, method):
    run_study(tmp_path, f"--set=method={method}", "--set=broussard.epochs=3", seeds=1)
    (record,), paper_record = (
        StudyDirectory(tmp_path).read_runs(),
        StudyDirectory(finished_study).read_runs()[0],
    )
    assert record.counts["co"] == paper_record.counts["co"]
    assert record.metrics["auc"] > 0.8
    assert record.counts["co_flagged"] > 0


def test_two_backends_that_train_no_network_are_equivalent(
    run_study, pzbench, one_seed_svm_study, tmp_path
):
    shutil.copytree(one_seed_svm_study, tmp_path, dirs_exist_ok=True)
    run_study(tmp_path, *SVM_OPTIONS, seeds=5)
    directory = StudyDirectory(tmp_path)
    directory.add_runs([run.model_copy(update={"backend": "b"}) for run in directory.read_runs()])
    summary = pzbench("compare", tmp_path)
    assert "Verdict: equivalent" in summary
    assert "Ratios of times" not in summary
    assert "give equivalent results" in pzbench("report", tmp_path)
