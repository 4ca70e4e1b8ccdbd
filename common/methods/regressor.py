"""The paper's photo-z: a network from magnitudes to redshift."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from pzbench.common.galaxies.dataset import Dataset
from pzbench.common.galaxies.scaling import Inputs
from pzbench.common.galaxies.splits import Role
from pzbench.common.methods.paper import NetworkSpec, PaperNetwork
from pzbench.common.methods.protocols import PhotozSource, State, TrainingTask
from pzbench.common.network import Network
from pzbench.common.training.batches import ModelInputs, build_unweighted_inputs


class RegressorSpec(NetworkSpec):
    loss: Literal["mse", "mae"] = "mse"
    optimizer: Literal["sgd", "adam"] = "sgd"


class Regressor(PaperNetwork, PhotozSource):
    section = "regressor"
    rectified = True
    settings: RegressorSpec

    def build_training_tasks(self, dataset: Dataset) -> list[TrainingTask]:
        row_indices = dataset.get_row_indices(Role.REGRESSOR)
        task = self.build_training_task(dataset, row_indices, build_regressor_inputs)
        compute_features = partial(Inputs.compute_features, colours=self.settings.colours)
        return [task._replace(compute_features=compute_features)]

    def estimate_photoz(self, state: State, inputs: Inputs) -> Inputs:
        return replace(inputs, z_phot=self.compute_outputs(state, inputs))


class SharedRegressor(Regressor):
    fit_scope = "once"
    unstorable_reason = (
        "it exists to give a study's seeds one photo-z; a model has its own, `network`"
    )


def build_regressor_inputs(
    network: Network, settings: RegressorSpec, dataset: Dataset, seed: int
) -> ModelInputs:
    row_indices = dataset.get_row_indices(Role.REGRESSOR)
    model_inputs = build_unweighted_inputs(
        network, dataset.redshift, row_indices, seed, "regressor", settings.initializer
    )
    # From a random bias, the output's ReLU would be dead from the start for half of all seeds.
    model_inputs.initial_weights[-1][:] = dataset.redshift[row_indices].mean(dtype=np.float64)
    return replace(model_inputs, validation_rows=dataset.get_row_indices(Role.OTHER))
