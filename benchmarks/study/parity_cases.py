"""The synthetic problems of a parity check, which a backend and the reference both train on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pzbench.backends.reference import ReferenceBackend, truncate_operand
from pzbench.common.arrays import Array
from pzbench.common.backend import Backend, Precision, Recipe
from pzbench.common.rng import derive_seed, sample_uniform
from pzbench.common.terminal import ProgressCallback, ignore_progress, scale_progress
from pzbench.common.training.batches import ModelInputs
from pzbench.common.training.loop import TrainingResult, train_stacked_models
from pzbench.common.training.schedule import Schedule

LONG_STEPS, TRIAL_STEPS, TRIAL_COUNT = 1000, 6, 9
SNAPSHOT_STEPS = 1, 2, 5, 10, 20, 50, 100, 200, 500, LONG_STEPS
_MAX_MODEL_COUNT = 3


class ParityCase(NamedTuple):
    precision: Precision
    stack_size: int
    is_long_run: bool  # one long run, or else the short trials


# By run, then by model.
type ParityResults = dict[ParityCase, list[list[TrainingResult]]]


@dataclass(frozen=True)
class ReferenceJob:
    """One model of one case. Its fields determine the result, so every backend can share that."""

    recipe: Recipe
    schedule: Schedule
    is_long_run: bool
    model_index: int

    def run(self, progress: ProgressCallback = ignore_progress) -> list[TrainingResult]:
        """Emulate a reduced matmul precision by truncation, the worst that a valid kernel does."""
        # A new backend for each call, so that threads share no trainer.
        backend = ReferenceBackend("cpu", truncate_operand)
        model_indices = range(self.model_index, self.model_index + 1)
        runs = _train_runs(
            backend, self.recipe, self.schedule, self.is_long_run, model_indices, progress
        )
        return [model for (model,) in runs]


@dataclass(frozen=True)
class ParitySuite:
    """One network, to be checked in stacks of these sizes."""

    recipe: Recipe
    schedule: Schedule
    stack_sizes: tuple[int, ...]

    @property
    def model_count(self) -> int:
        return min(_MAX_MODEL_COUNT, max(self.stack_sizes))

    @property
    def reference_cases(self) -> list[ParityCase]:
        return [
            ParityCase("float64", self.model_count, is_long_run=True),
            ParityCase("float64", self.model_count, is_long_run=False),
            ParityCase("float32", self.model_count, is_long_run=False),
            ParityCase("float32", 1, is_long_run=True),
        ]

    @property
    def backend_cases(self) -> list[ParityCase]:
        variants: list[tuple[Precision, bool]] = [
            ("float64", True),
            ("float32", True),
            ("float32", False),
        ]
        return [
            ParityCase(precision, stack_size, is_long_run)
            for stack_size in self.stack_sizes
            for precision, is_long_run in variants
        ]

    def list_reference_jobs(self, case: ParityCase) -> list[ReferenceJob]:
        """One job per model: the reference's result for a model does not depend on the stack."""
        recipe = self._specialise_recipe(case._replace(stack_size=1))
        schedule = Schedule(2, self.schedule.learning_rate, self.schedule.shape)
        return [
            ReferenceJob(recipe, schedule, case.is_long_run, model_index)
            for model_index in range(case.stack_size)
        ]

    def collect_reference_results(
        self, get_results: Callable[[ReferenceJob], list[TrainingResult]] = ReferenceJob.run
    ) -> ParityResults:
        results: ParityResults = {}
        for case in self.reference_cases:
            results_by_model = map(get_results, self.list_reference_jobs(case))
            results[case] = list(map(list, zip(*results_by_model, strict=True)))
        return results

    def run_cases(
        self,
        backend: Backend,
        cases: Sequence[ParityCase],
        progress: ProgressCallback = ignore_progress,
    ) -> ParityResults:
        return {
            case: _train_runs(
                backend,
                self._specialise_recipe(case),
                self.schedule,
                case.is_long_run,
                range(min(self.model_count, case.stack_size)),
                scale_progress(progress, index / len(cases), (index + 1) / len(cases)),
            )
            for index, case in enumerate(cases)
        }

    def _specialise_recipe(self, case: ParityCase) -> Recipe:
        recipe = replace(self.recipe, precision=case.precision, stack=case.stack_size)
        is_float64 = case.precision == "float64"
        return replace(recipe, matmul_precision="float32") if is_float64 else recipe


def _train_runs(
    backend: Backend,
    recipe: Recipe,
    schedule: Schedule,
    is_long_run: bool,
    model_indices: range,
    progress: ProgressCallback,
) -> list[list[TrainingResult]]:
    step_count, run_count = (LONG_STEPS, 1) if is_long_run else (TRIAL_STEPS, TRIAL_COUNT)
    problems = (
        _SyntheticProblem(recipe, schedule, step_count, model_indices, run_index)
        for run_index in range(run_count)
    )
    snapshot_steps = SNAPSHOT_STEPS if is_long_run else ()
    return [problem.train_models(backend, snapshot_steps, progress) for problem in problems]


class _SyntheticProblem:
    """Two epochs on synthetic data. Models differ in weights, rows, order and last batch size.

    Random values depend on the row index alone, so a model's rows do not depend on `model_indices`.
    """

    def __init__(
        self,
        recipe: Recipe,
        schedule: Schedule,
        step_count: int,
        model_indices: range,
        trial_index: int,
    ) -> None:
        self.recipe, self.schedule = recipe, Schedule(2, schedule.learning_rate, schedule.shape)
        network, batch_size = recipe.network, recipe.batch
        row_count = (step_count // 2 + model_indices.stop) * batch_size

        def draw_uniform(label: str, *shape: int) -> Array:
            values = sample_uniform(math.prod(shape), derive_seed("parity", trial_index, label))
            return values.reshape(shape).astype(np.float32)

        self.features = draw_uniform("features", row_count, network.inputs)
        self.model_inputs = []
        for model_index in model_indices:
            targets = self.features[:, :1] ** 2 + draw_uniform(
                f"noise {model_index}", row_count, network.outputs
            )
            if recipe.loss == "bce":
                targets = targets > 1
            elif recipe.loss == "cross_entropy":
                targets = targets**8 / (targets**8).sum(axis=1, keepdims=True)
            weights = network.initial_weights(derive_seed("parity", trial_index, model_index))
            weights[-1] += network.rectified
            batch_count = step_count // 2 + (model_index if schedule.shape == "constant" else 0)
            training_row_count = batch_count * batch_size - batch_size * (model_index + 1) // (
                _MAX_MODEL_COUNT + 1
            )
            row_weights = np.ceil(5 * draw_uniform(f"weights {model_index}", row_count))
            self.model_inputs.append(
                ModelInputs(
                    weights, np.arange(training_row_count), targets, row_weights, model_index
                )
            )

    def train_models(
        self, backend: Backend, snapshot_steps: Sequence[int], progress: ProgressCallback
    ) -> list[TrainingResult]:
        """The models are spread from the stack's first slot to its last."""
        recipe = self.recipe
        slots = np.linspace(0, recipe.stack - 1, len(self.model_inputs)).astype(int)
        inputs_by_slot = dict(zip(slots.tolist(), self.model_inputs, strict=True))
        models = train_stacked_models(
            backend, recipe, self.schedule, self.features, inputs_by_slot, progress, snapshot_steps
        )
        for slot, model in models.items():
            if model.diverged:
                model.weights = [
                    np.full_like(tensor, np.nan) for tensor in inputs_by_slot[slot].initial_weights
                ]
        return list(models.values())
