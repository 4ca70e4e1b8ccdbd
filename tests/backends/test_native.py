"""Each framework's own defaults, for the study that keeps them."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from pzbench.common.backend import Adam, Recipe
from pzbench.common.network import Network
from pzbench.common.settings import NativeSpec
from pzbench.common.spec import Spec
from pzbench.common.training.batches import ModelInputs
from pzbench.common.training.loop import train_stacked_models
from pzbench.common.training.overrides import apply_recipe_overrides, apply_weight_overrides
from pzbench.common.training.schedule import Schedule

NETWORK = Network(5, 3, 128, rectified=True)
RECIPE = Recipe(Network(3, 2, 9), "bce", Adam(0.9, 0.999, 1e-3), 8, "float64")
NATIVE_SPEC = Spec(native=NativeSpec(initializer=True, epsilon=True))
# Documented defaults: a 128 x 128 kernel's variance times 128, whether biases are 0, and epsilon.
DOCUMENTED_DEFAULTS = {
    "numpy": (1 / 3, False, 1e-3),
    "torch": (1 / 3, False, 1e-8),
    "tf": (1, True, 1e-7),
    "jax": (1, True, 1e-8),
}


def get_initial_weights(backend, spec, stream=0):
    rows = np.arange(8)
    model_inputs = ModelInputs(NETWORK.initial_weights(0), rows, rows, rows, stream)
    return apply_weight_overrides(backend, spec, NETWORK, model_inputs).initial_weights


def test_the_defaults_are_the_documented_ones(backend, backend_name):
    if backend_name not in DOCUMENTED_DEFAULTS:
        pytest.skip("this backend's defaults are not known here")
    variance, zero_bias, epsilon = DOCUMENTED_DEFAULTS[backend_name]
    weights = get_initial_weights(backend, NATIVE_SPEC)
    assert 128 * weights[2].var() == pytest.approx(variance, rel=0.05)
    assert weights[3].any() != zero_bias
    assert apply_recipe_overrides(backend, NATIVE_SPEC, RECIPE).optimizer.epsilon == epsilon


def test_native_weights_depend_on_the_seed_and_keep_the_output_bias(backend):
    first, repeated, other = (
        get_initial_weights(backend, NATIVE_SPEC, stream) for stream in (0, 0, 1)
    )
    assert [(tensor.shape, tensor.dtype) for tensor in first] == [
        (shape, np.float32) for shape in NETWORK.shapes
    ]
    np.testing.assert_array_equal(first[2], repeated[2])
    assert (first[2] != other[2]).mean() > 0.99
    assert first[-1] == NETWORK.initial_weights(0)[-1]


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_a_nudge_moves_every_weight_to_the_next_number(backend, precision):
    baseline, nudged = (
        get_initial_weights(backend, Spec(nudge=nudge, precision=precision))
        for nudge in (False, True)
    )
    for before, after in zip(baseline, nudged, strict=True):
        assert (after > before).all()
        np.testing.assert_array_equal(np.nextafter(after, -np.inf), before)


def test_the_native_adam_has_parity(backend, check_network):
    recipe = apply_recipe_overrides(backend, NATIVE_SPEC, RECIPE)
    assert all(check.passed for check in check_network(backend, recipe, Schedule(1, 0.001), 3))


def test_tensorflows_native_adam_takes_the_steps_of_keras_own(backend, backend_name, monkeypatch):
    if backend_name != "tf":
        pytest.skip("the other frameworks' optimisers are used as they are")
    module, features = sys.modules[type(backend).__module__], np.eye(8, 3)
    # Gradients this small make epsilon matter.
    model_inputs = ModelInputs(
        RECIPE.network.initial_weights(0), np.arange(8), features[:, :1], [1e-5] * 8, 0
    )

    def compute_displacement(recipe):
        final_weights = train_stacked_models(
            backend, recipe, Schedule(20, 0.001), features, {0: model_inputs}
        )[0].weights
        return final_weights[2] - model_inputs.initial_weights[2]

    native = apply_recipe_overrides(backend, NATIVE_SPEC, RECIPE)
    late_epsilon_recipe = replace(native, optimizer=replace(native.optimizer, early_epsilon=False))
    actual, late_epsilon_result = (
        compute_displacement(native),
        compute_displacement(late_epsilon_recipe),
    )
    monkeypatch.setattr(
        module, "build_optimizer", lambda optimizer_config: module.keras.optimizers.Adam()
    )
    expected = compute_displacement(
        replace(native, stack=2)
    )  # a new recipe, to bypass the trainer cache
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)
    assert np.linalg.norm(late_epsilon_result - expected) > 0.1 * np.linalg.norm(expected)
