import numpy as np
import pytest

from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.study.records import Curve
from pzbench.benchmarks.verdict import convergence
from pzbench.benchmarks.verdict.convergence_report import build_section


@pytest.fixture
def make_run(finished_study):
    run = StudyDirectory(finished_study).read_runs()[0]

    def make_run_with_curve(validation, seconds_per_point=1):
        seconds = [seconds_per_point * run.timing.workers * index for index in (1, 2, 3)]
        curve = Curve(
            steps=[10, 20, 30], seconds=seconds, training=[3, 2, 1], validation=validation
        )
        network = run.networks["regressor"].model_copy(update={"curve": curve})
        return run.model_copy(update={"networks": {"regressor": network}})

    return make_run_with_curve


def test_frameworks_are_timed_to_one_target(make_run):
    groups = {
        "JAX": [make_run([2, 1.04, 1]), make_run([2, 1, 1]), make_run([2, 2, 2])],
        "PyTorch": [make_run([2, 1.06, 0.9], seconds_per_point=4)],
        "TensorFlow": [make_run([3, None, None])],
    }
    assert build_section(groups, {"regressor": 1.05})["time_to_target"].rows == [
        ["regressor", "1.05", "JAX", "2 of 3", "20", "2.00"],
        ["regressor", "1.05", "PyTorch", "1 of 1", "30", "12.00"],
        ["regressor", "1.05", "TensorFlow", "0 of 1", "not reached", "not reached"],
    ]


def test_the_specs_target_does_not_depend_on_other_runs(make_run):
    groups = {"PyTorch": [make_run([0.2, 0.09, 0.05])], "JAX": [make_run([0.2, 0.1, 0.09])]}
    expected = ["regressor", "0.091", "PyTorch", "1 of 1", "20", "2.00"]
    assert build_section(groups)["time_to_target"].rows[0] == expected
    groups["JAX"] += [make_run([3, 2, 1])] * 2
    assert build_section(groups)["time_to_target"].rows[0] == expected


def test_without_validation_rows_only_training_is_drawn(make_run):
    runs = [make_run([None] * 3)]
    assert list(build_section({"jax": runs})) == ["curves"]
    actual = convergence.interpolate_losses(runs, "regressor", "training", np.array([0, 0.5, 1]))
    np.testing.assert_equal(actual, [[np.nan, 2.5, 1]])


def test_records_hold_short_curves_and_their_origin(finished_study, pzbench):
    run = StudyDirectory(finished_study).read_runs()[0]
    for network in run.networks.values():
        curve = network.curve
        assert 10 <= len(curve.steps) <= 20
        assert curve.seconds[-1] == pytest.approx(network.train_seconds, abs=1e-3)
        assert min(curve.validation) < curve.validation[0]
    software = run.environment.software
    commit = f" (commit {software['pzbench commit']})" if "pzbench commit" in software else ""
    assert pzbench("--version") == f"pzbench {software['pzbench']}{commit}\n"
