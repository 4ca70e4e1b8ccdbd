"""Every backend trains on features that are drawn again for each example."""

from dataclasses import replace

import numpy as np

from pzbench.common.backend import Adam, Recipe
from pzbench.common.network import Network
from pzbench.common.training.batches import ModelInputs
from pzbench.common.training.loop import train_stacked_models
from pzbench.common.training.schedule import Schedule

RECIPE = Recipe(Network(1, 1, 8), "mse", Adam(0.9, 0.99, 1e-8), 512, "float32", stack=2)
SCHEDULE = Schedule(0, 0.03, "one_cycle", steps=200)
FEATURES = np.random.default_rng(0).normal(size=(700, 1)).astype(np.float32)


def train_models(backend, schedule=SCHEDULE, **options):
    """Model 0 learns y = x, and model 1 learns y = -x with other row weights."""
    inputs_by_slot = {
        slot: ModelInputs(
            RECIPE.network.initial_weights(slot),
            np.arange(700),
            sign * FEATURES,
            1 + slot * (np.arange(700) % 2),
            slot,
        )
        for slot, sign in enumerate([1, -1])
    }
    results = train_stacked_models(backend, RECIPE, schedule, FEATURES, inputs_by_slot, **options)
    return [results[slot].weights for slot in inputs_by_slot]


def test_a_sampler_without_noise_changes_no_weight(backend):
    schedule = replace(SCHEDULE, epochs=40, steps=None)  # with padded batches, in two blocks
    actual = train_models(backend, schedule, sample_features=lambda rows, _: FEATURES[rows])
    np.testing.assert_equal(actual, train_models(backend, schedule))


def test_unit_noise_halves_the_slope_and_is_never_repeated(backend):
    seeds = []

    def add_noise(row_indices, seed):
        seeds.append(seed)
        noise = np.random.default_rng(seed).normal(size=(len(row_indices), 1))
        return FEATURES[row_indices] + noise

    outputs = [
        RECIPE.network.predict(weights, np.float32([[-1], [1]]))[:, 0]
        for weights in train_models(backend, sample_features=add_noise)
    ]
    np.testing.assert_allclose(np.diff(outputs)[:, 0] / 2, [0.5, -0.5], atol=0.05)
    assert len(set(seeds[2:])) == len(seeds[2:]) == 8  # after the warm-up: 4 blocks of 2 models
