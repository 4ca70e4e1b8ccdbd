"""What the shared loop adds to a backend's steps: lengths, averages and curves."""

import subprocess
import sys
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pzbench.backends import load_backend
from pzbench.common.backend import NO_ROW, Adam, Recipe, Sgd
from pzbench.common.network import Network
from pzbench.common.training import loop
from pzbench.common.training.batches import BatchStream, ModelInputs
from pzbench.common.training.schedule import Schedule

BACKEND = load_backend("numpy", "cpu")
RECIPE = Recipe(Network(3, 2, 9), "mse", Adam(0.9, 0.99, 1e-8), 8, "float64", stack=2)
FEATURES = np.random.default_rng(0).random((100, 3))


def make_inputs(row_count, seed=0):
    weights, held_out = RECIPE.network.initial_weights(seed), np.arange(row_count, 100)
    return ModelInputs(
        weights, np.arange(row_count), FEATURES[:, :1], FEATURES[:, 1], seed, held_out
    )


def train_stack(schedule, *stack_inputs, **options):
    return loop.train_stacked_models(
        BACKEND, RECIPE, schedule, FEATURES, dict(enumerate(stack_inputs)), **options
    )


@pytest.mark.parametrize(
    ("schedule", "epoch_ends"),
    [
        (Schedule(10, 0.01, averaging=0.3), [64, 72, 80]),
        # 60 rows are 7.5 batches, and the fifth epoch is cut short.
        (Schedule(0, 0.01, averaging=0.6, steps=33), [23, 30, 33]),
    ],
)
def test_averaging_is_the_mean_at_the_last_epochs_ends(schedule, epoch_ends):
    averaged = train_stack(schedule, make_inputs(60), make_inputs(20, 1))[0]
    unaveraged = train_stack(
        replace(schedule, averaging=0), make_inputs(60), snapshot_steps=epoch_ends
    )[0]
    for index, tensor in enumerate(averaged.weights):
        np.testing.assert_allclose(
            tensor, np.mean([unaveraged.snapshots[e][index] for e in epoch_ends], 0)
        )
    assert (averaged.weights[0] != unaveraged.weights[0]).any()


def test_a_length_in_steps_runs_full_batches_through_whole_epochs():
    batches = BatchStream(make_inputs(20), 8, Schedule(0, 0.01, steps=5))
    rows = np.concatenate([batches.take_batches(2), batches.take_batches(3)], axis=None)
    assert NO_ROW not in rows
    assert sorted(rows[:20]) == sorted(rows[20:]) == list(range(20))
    assert list(rows[:20]) != list(rows[20:])


def test_cycles_of_unequal_lengths_train_as_they_would_alone():
    cycle = Schedule(5, 0.01, "one_cycle")
    stacked_results = train_stack(cycle, make_inputs(60), make_inputs(20, 1))
    for model, model_inputs in zip(
        stacked_results.values(), (make_inputs(60), make_inputs(20, 1)), strict=True
    ):
        np.testing.assert_equal(model.weights, train_stack(cycle, model_inputs)[0].weights)


def test_curves_give_the_losses_and_change_nothing():
    schedule, model_inputs = Schedule(50, 0.01), make_inputs(60)
    model = train_stack(schedule, model_inputs, make_inputs(20, 1), record_curves=True)[0]
    np.testing.assert_equal(model.weights, train_stack(schedule, model_inputs)[0].weights)
    assert [point.step for point in model.curve] == list(range(20, 401, 20))
    errors = RECIPE.network.predict(model.weights, FEATURES[60:]) - FEATURES[60:, :1]
    assert model.curve[-1].validation_loss == pytest.approx(
        np.mean(errors[:, 0] ** 2 * FEATURES[60:, 1])
    )
    # Two points span five epochs.
    assert np.mean([p.training_loss for p in model.curve[:2]]) == pytest.approx(
        model.losses[:5].mean(), rel=0.02
    )


@pytest.mark.parametrize("steps", [1, 19, 21, 339, 2055])
def test_a_curve_is_short_and_ends_at_the_last_step(steps):
    curve = train_stack(Schedule(0, 0.01, steps=steps), make_inputs(60), record_curves=True)[
        0
    ].curve
    assert min(steps, 10) <= len(curve) <= 20
    assert curve[-1].step == steps


def test_validation_is_excluded_from_the_training_time(monkeypatch):
    now, predict = [0.0], Network.predict

    def advance_clock():
        now[0] += 1
        return now[0]

    def predict_slowly(*arguments):
        now[0] += 1e6
        return predict(*arguments)

    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=advance_clock))
    monkeypatch.setattr(Network, "predict", predict_slowly)
    model = train_stack(Schedule(50, 0.01), make_inputs(60), record_curves=True)[0]
    assert now[0] > 20e6
    assert [point.seconds for point in model.curve] == list(range(1, 21))


def test_memory_does_not_grow_with_epochs():
    recipe = Recipe(Network(1, 1, 1), "mse", Sgd(0), 1024, "float32")
    ones = np.ones((100 * 1024, 1), np.float32)
    stack_inputs = {
        0: ModelInputs(recipe.network.initial_weights(0), np.arange(len(ones)), ones, ones[:, 0], 0)
    }
    peaks = []
    for epochs in 30, 120:
        tracemalloc.start()
        loop.train_stacked_models(
            load_backend("numpy", "cpu"), recipe, Schedule(epochs, 0.001), ones, stack_inputs
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_the_reference_imports_nothing_on_the_training_clock():
    script = """
import sys
import numpy as np
from pzbench.backends.reference import ReferenceBackend
from pzbench.common.backend import Adam, Recipe
from pzbench.common.network import Network
from pzbench.common.training.losses import compute_loss_and_output_gradient

recipe = Recipe(Network(2, 1, 2), "bce", Adam(0.9, 0.99, 1e-8), 4, "float32")
ReferenceBackend("cpu").trainer(recipe)
modules = {*sys.modules}
compute_loss_and_output_gradient("bce", np.ones((4, 1)), np.ones((4, 1)))
print(*{*sys.modules} - modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
