"""Train a stack of seeds through both stages: a photo-z source, then a flagger.

A stack is a set of models that a backend trains in lockstep. Dictionaries with integer keys are
keyed by slot, which is a model's index in the stack.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.backend import BackendLoader
from pzbench.common.errors import InputError
from pzbench.common.galaxies.dataset import Dataset
from pzbench.common.galaxies.splits import Role
from pzbench.common.methods.predictor import Predictor
from pzbench.common.methods.protocols import (
    Method,
    Prediction,
    State,
    TrainingTask,
    convert_weights_to_state,
)
from pzbench.common.methods.registry import get_flagger, get_photoz_source
from pzbench.common.settings import SharedSpec
from pzbench.common.terminal import ProgressCallback, ignore_progress, scale_progress
from pzbench.common.training.augmentation import FeatureSampler
from pzbench.common.training.batches import ModelInputs
from pzbench.common.training.loop import TrainingResult, train_stacked_models
from pzbench.common.training.overrides import apply_recipe_overrides, apply_weight_overrides

# For progress bars: the fraction of the work spent on a per-seed photo-z in the paper's recipe.
_PHOTOZ_WORK_FRACTION = 0.8


@dataclass
class SeedResult:
    """One seed's results so far. Each stage of the pipeline updates it in place."""

    seed: int
    spec: SharedSpec  # which may differ between slots in the flagger's `per_slot_keys`
    dataset: Dataset  # with the seed's own photo-z, once it has one
    state: State = field(default_factory=dict)
    model_inputs: dict[str, ModelInputs] = field(default_factory=dict)
    training_results: dict[str, TrainingResult] = field(default_factory=dict)
    failure: str | None = None

    @np.errstate(all="ignore")  # the caller reports scores that are not finite
    def predict(self, row_indices: Array) -> Prediction:
        return Predictor(self.spec, self.state).predict(self.dataset.inputs.take(row_indices))


type SeedResults = dict[int, SeedResult]
# A fold's index, its photo-z and any second peak, and its fitted state.
type FoldResult = tuple[int, Array, State]


@dataclass(frozen=True)
class Pipeline:
    """`run`, `tune`, `fit` and the estimators all train through this."""

    backend_loader: BackendLoader
    spec: SharedSpec
    dataset: Dataset
    stack_size: int = 1
    record_curves: bool = False
    thread_count: int = 1  # for per-seed work on the host, during which a GPU is idle

    def init_results(self, seeds_by_slot: dict[int, int]) -> SeedResults:
        return {
            slot: SeedResult(seed, self.spec, self.dataset) for slot, seed in seeds_by_slot.items()
        }

    def fit(
        self, seeds_by_slot: dict[int, int], progress: ProgressCallback = ignore_progress
    ) -> SeedResults:
        photoz_fraction = (
            _PHOTOZ_WORK_FRACTION if get_photoz_source(self.spec).fit_scope == "per seed" else 0.0
        )
        results = self.init_results(seeds_by_slot)
        self.estimate_redshifts(results, scale_progress(progress, 0, photoz_fraction))
        self.fit_method(
            get_flagger(self.spec), results, scale_progress(progress, photoz_fraction, 1)
        )
        return results

    def estimate_redshifts(
        self, results: SeedResults, progress: ProgressCallback = ignore_progress
    ) -> None:
        source = get_photoz_source(self.spec)

        def estimate_for_seed(result: SeedResult) -> None:
            inputs = source.estimate_photoz(result.state, self.dataset.inputs)
            result.dataset = replace(self.dataset, inputs=inputs)
            result.failure = self._diagnose_photoz(inputs.z_phot)

        if source.fit_scope == "per seed":
            self.fit_method(source, results, progress)
            with ThreadPoolExecutor(self.thread_count) as thread_pool:
                list(thread_pool.map(estimate_for_seed, _drop_failed(results).values()))

    def fit_method(
        self,
        method: Method,
        results: SeedResults,
        progress: ProgressCallback = ignore_progress,
        select_stack: Callable[[list[TrainingTask]], list[TrainingTask]] | None = None,
    ) -> None:
        """Run one stage: fit the state of `method`, then train its networks in the backend.

        The networks train sequentially. If `select_stack` is set, only the tasks that it returns
        train, in one stack.
        """
        for result in _drop_failed(results).values():
            slot_method = type(method)(result.spec)
            result.state |= slot_method.fit_state(result.dataset, result.seed)
        tasks = method.build_training_tasks(self.dataset)
        task_groups = [select_stack(tasks)] if select_stack else [[task] for task in tasks]
        for index, task_group in enumerate(task_groups):
            group_progress = scale_progress(
                progress, index / len(task_groups), (index + 1) / len(task_groups)
            )
            self._train_tasks(task_group, method.section, _drop_failed(results), group_progress)

    def distil(self, state: State, seed: int, progress: ProgressCallback) -> SeedResult:
        """Return `state` with the flagger's networks distilled into one, if it supports that."""
        flagger = get_flagger(self.spec)
        result = SeedResult(seed, self.spec, self.dataset, state)
        if task := flagger.build_distillation_task(state, self.dataset, seed):
            result.state = {
                key: value
                for key, value in state.items()
                if key.split(".")[0] not in flagger.network_names
            }
            self._train_tasks([task], flagger.section, {0: result}, progress)
        return result

    def fit_shared_photoz(
        self, run_jobs: Callable[[list[Any]], Iterable[FoldResult]]
    ) -> tuple[Array, State]:
        """Fit a source that all seeds share. Return `Dataset.with_photoz`'s arrays and the state.

        `run_jobs` may run the jobs in any order and in any process.
        """
        folds = get_photoz_source(self.spec).make_folds(self.dataset)
        jobs = [partial(self._fit_fold, index, *rows) for index, rows in enumerate(folds)]
        fold_results = sorted(run_jobs(jobs), key=lambda fold: fold[0])
        _, fold_estimates, states = zip(*fold_results, strict=True)
        estimated_rows = np.concatenate([rows for _, rows in folds])
        estimates = np.hstack(fold_estimates)[:, estimated_rows.argsort()]
        if failure := self._diagnose_photoz(estimates[0]):
            raise InputError(
                f"No shared photo-z: {failure}. Change its settings, such as learning_rate."
            )
        return estimates, states[0]

    def _fit_fold(
        self, index: int, training_rows: Array, estimated_rows: Array, progress: ProgressCallback
    ) -> FoldResult:
        roles = np.full_like(self.dataset.roles, Role.EVALUATION)
        roles[training_rows] = Role.REGRESSOR
        fold_pipeline = replace(self, dataset=replace(self.dataset, roles=roles))
        source = get_photoz_source(self.spec)
        results = fold_pipeline.init_results({0: 0})
        fold_pipeline.fit_method(source, results, progress)
        if results[0].failure:
            raise InputError(f"No shared photo-z: {results[0].failure}. Lower its learning_rate.")
        inputs = source.estimate_photoz(results[0].state, self.dataset.inputs.take(estimated_rows))
        columns = [column for column in (inputs.z_phot, inputs.second_peak) if column is not None]
        return index, np.array(columns), results[0].state

    def _train_tasks(
        self,
        tasks: list[TrainingTask],
        section: str,
        results: SeedResults,
        progress: ProgressCallback,
    ) -> None:
        backend = self.backend_loader()
        recipe, schedule, features = tasks[0].recipe, tasks[0].schedule, tasks[0].features
        recipe = apply_recipe_overrides(
            backend, self.spec, replace(recipe, stack=self.stack_size * len(tasks))
        )
        tasks_by_slot = {
            index * self.stack_size + slot: (task, result)
            for index, task in enumerate(tasks)
            for slot, result in results.items()
        }
        inputs_by_slot = {}
        for slot, (task, result) in tasks_by_slot.items():
            model_inputs = task.build_model_inputs(
                getattr(result.spec, section), result.dataset, result.seed
            )
            inputs_by_slot[slot] = apply_weight_overrides(
                backend, self.spec, recipe.network, model_inputs
            )
        training_results = train_stacked_models(
            backend,
            recipe,
            schedule,
            features,
            inputs_by_slot,
            progress,
            record_curves=self.record_curves,
            thread_count=self.thread_count,
            sample_features=self._build_feature_sampler(tasks[0]),
        )
        for slot, (task, result) in tasks_by_slot.items():
            name = task.name
            result.model_inputs[name] = inputs_by_slot[slot]
            result.training_results[name] = training_results[slot]
            result.state |= convert_weights_to_state(name, training_results[slot].weights)
            if training_results[slot].diverged:
                result.failure = f"the {name} diverged"

    def _build_feature_sampler(self, task: TrainingTask) -> FeatureSampler | None:
        augmentation, compute_features = self.dataset.augmentation, task.compute_features
        if not (augmentation and compute_features):
            return None
        build_inputs = self.dataset.inputs.scaling.build_inputs
        return lambda row_indices, seed: compute_features(
            build_inputs(augmentation.sample_galaxies(row_indices, seed))
        )

    def _diagnose_photoz(self, z_phot: Array | None) -> str | None:
        """Return a failure message if `z_phot` is not finite or is constant, and otherwise None."""
        assert z_phot is not None
        regressor_rows = self.dataset.get_row_indices(Role.REGRESSOR)
        if np.isfinite(z_phot).all() and np.ptp(z_phot[regressor_rows]) > 0:
            return None
        return f"the {get_photoz_source(self.spec).section} diverged to a useless photo-z"


def _drop_failed(results: SeedResults) -> SeedResults:
    return {slot: result for slot, result in results.items() if not result.failure}
