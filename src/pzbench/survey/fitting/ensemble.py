"""The networks of a density ensemble: which rows each trains on, and which model it belongs to.

Cross-fitting needs networks that have not seen a fold, and distillation needs an ensemble. The same
networks serve both purposes, since together they have seen every row, as in bagging.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.galaxies.dataset import Dataset
from pzbench.common.methods.density import Density
from pzbench.common.methods.predictor import Predictor
from pzbench.common.methods.protocols import State, TrainingTask
from pzbench.common.methods.registry import get_flagger
from pzbench.common.spec import Spec
from pzbench.common.training.batches import ModelInputs

# With fewer folds, a fold's network lacks too many rows to be a member of the final ensemble.
_MIN_BAGGED_FOLDS = 5
# A large catalog gives the same ensemble with this fraction of the default steps.
_STEP_FRACTION, _MIN_REDUCED_STEPS = 0.62, 3000


@dataclass(frozen=True)
class EnsemblePlan:
    """All networks share one state and one recipe, and so one compilation."""

    spec: Spec
    # The fold that each network is not trained on, or None if it trains on every row.
    excluded_folds: list[int | None]
    fold_indices: Array  # of each training row

    @classmethod
    def from_folds(cls, spec: Spec, fold_indices: Array) -> Self:
        """`fold_indices` is negative for the training rows that no fold scores."""
        fold_count, size = int(fold_indices.max()) + 1, len(get_flagger(spec).network_names)
        folds: list[int | None] = list(range(fold_count))
        is_distilled = Density(spec).settings.distil and size > 1
        if is_distilled and fold_count > 1 and spec.split.folds >= _MIN_BAGGED_FOLDS:
            return cls(spec, folds * math.ceil(size / fold_count), fold_indices)
        return cls(spec, [None] * size + folds * size, fold_indices)

    @property
    def training_spec(self) -> Spec:
        """The spec under which the flagger has one training task for each planned network."""
        return self._resize_ensemble(len(self.excluded_folds))

    def select_tasks(self, network_slice: slice, tasks: list[TrainingTask]) -> list[TrainingTask]:
        """Return the `tasks` in `network_slice`, each without the rows of its excluded fold."""
        if self.fold_indices.max() < 0:
            return tasks[network_slice]
        # Each takes the steps of all rows, since a precise photo-z improves with every step.
        recipe, schedule = tasks[0].recipe, tasks[0].schedule
        steps = schedule.epochs * math.ceil(len(self.fold_indices) / recipe.batch)
        if Density(self.spec).settings.epochs is None:
            steps = min(steps, max(_MIN_REDUCED_STEPS, round(_STEP_FRACTION * steps)))
        schedule = replace(schedule, steps=steps)
        return [
            _restrict_task(task._replace(schedule=schedule), self._get_training_rows(fold))
            for task, fold in zip(
                tasks[network_slice], self.excluded_folds[network_slice], strict=True
            )
        ]

    def build_predictors(self, state: State) -> list[Predictor]:
        """Return the final ensemble, then the ensemble that scores each fold."""
        folds: Sequence[int | None] = [None, *range(self.fold_indices.max() + 1)]
        groups = [
            [index for index, excluded in enumerate(self.excluded_folds) if excluded == fold]
            for fold in folds
        ]
        groups[0] = groups[0] or list(range(len(self.excluded_folds)))
        return [self._build_predictor(state, network_indices) for network_indices in groups]

    def _get_training_rows(self, excluded_fold: int | None) -> Array:
        return np.flatnonzero(self.fold_indices != excluded_fold)

    def _resize_ensemble(self, network_count: int) -> Spec:
        if network_count == len(get_flagger(self.spec).network_names):
            return self.spec
        density = Density(self.spec).settings.model_copy(update={"networks": network_count})
        return self.spec.model_copy(update={"density": density})

    def _build_predictor(self, state: State, network_indices: list[int]) -> Predictor:
        """Keep only the networks at `network_indices`, and renumber them from 0."""
        names = get_flagger(self.training_spec).network_names
        new_names = {names[old]: names[new] for new, old in enumerate(network_indices)}
        selected_state = {}
        for key, value in state.items():
            name, separator, suffix = key.partition(".")
            if name in new_names or name not in names:
                selected_state[new_names.get(name, name) + separator + suffix] = value
        return Predictor(self._resize_ensemble(len(network_indices)), selected_state)


def _restrict_task(task: TrainingTask, training_rows: Array) -> TrainingTask:
    def build_model_inputs(settings: object, dataset: Dataset, seed: int) -> ModelInputs:
        return replace(
            task.build_model_inputs(settings, dataset, seed), training_rows=training_rows
        )

    return task._replace(build_model_inputs=build_model_inputs)
