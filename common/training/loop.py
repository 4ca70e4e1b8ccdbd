"""The training loop shared by all backends. It records weights, loss curves and timings."""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.backend import NO_ROW, Backend, Precision, Recipe, Trainer
from pzbench.common.network import Weights
from pzbench.common.terminal import ProgressCallback, ignore_progress, scale_progress
from pzbench.common.training.augmentation import AugmentingTrainer, FeatureSampler
from pzbench.common.training.batches import (
    BatchStream,
    ModelInputs,
    iter_blocks,
    make_empty_block,
    share_across_stack,
)
from pzbench.common.training.losses import compute_loss_and_output_gradient
from pzbench.common.training.matmul_probe import check_matmul_precision
from pzbench.common.training.schedule import Schedule

CURVE_POINT_COUNT = 20


class CurvePoint(NamedTuple):
    step: int
    seconds: float  # cumulative training time
    training_loss: float  # mean loss since the previous point
    validation_loss: float  # at this step; NaN without validation rows


@dataclass
class TrainingResult:
    """One trained model. Times are the stack's wall-clock time divided among its models."""

    steps: int
    losses: Array  # mean per epoch
    weights: Weights = field(default_factory=list)
    snapshots: dict[int, Weights] = field(default_factory=dict)  # after these steps
    curve: list[CurvePoint] = field(default_factory=list)
    order_hash: str = ""
    train_seconds: float = 0.0
    compile_seconds: float = 0.0

    @property
    def diverged(self) -> bool:
        return not all(np.isfinite(array).all() for array in [self.losses, *self.weights])


class _TrainingRecorder:
    """Accumulates one model's `TrainingResult`, block by block."""

    def __init__(
        self, model_inputs: ModelInputs, recipe: Recipe, schedule: Schedule, record_curve: bool
    ) -> None:
        self.model_inputs, self.recipe = model_inputs, recipe
        stream = BatchStream(model_inputs, recipe.batch, schedule)
        self.batch_stream = stream
        self.averaged_steps = stream.find_final_epoch_ends(schedule.averaging)
        self.curve_steps = _choose_curve_steps(stream.step_count) if record_curve else set()
        epoch_count = stream.compute_epoch_indices(stream.step_count - 1, stream.step_count)[0] + 1
        # Each entry is a loss sum and its row count.
        self.loss_by_epoch = np.zeros((epoch_count, 2))
        self.loss_since_point = np.zeros(2)
        self.weight_sums: Weights = []
        self.result = TrainingResult(stream.step_count, np.zeros(epoch_count))

    def add_losses(self, start: int, losses: Array, row_counts: Array) -> None:
        sums = np.column_stack([losses * row_counts, row_counts])
        np.add.at(
            self.loss_by_epoch,
            self.batch_stream.compute_epoch_indices(start, start + len(losses)),
            sums,
        )
        self.loss_since_point += sums.sum(axis=0)
        self.result.losses = self.loss_by_epoch[:, 0] / np.maximum(self.loss_by_epoch[:, 1], 1)

    def add_to_weight_average(self, step: int, weights: Weights) -> None:
        self.weight_sums = self.weight_sums or [np.zeros(tensor.shape) for tensor in weights]
        for total, tensor in zip(self.weight_sums, weights, strict=True):
            total += tensor
        if step == self.result.steps:
            count, dtype = len(self.averaged_steps), self.recipe.precision
            self.result.weights = [(total / count).astype(dtype) for total in self.weight_sums]
            self.result.order_hash = self.batch_stream.order_hasher.hexdigest()[:16]

    @np.errstate(all="ignore")
    def add_curve_point(self, step: int, weights: Weights, features: Array) -> None:
        model_inputs = self.model_inputs
        row_indices = model_inputs.validation_rows
        validation_loss = math.nan
        if len(row_indices):
            outputs = self.recipe.network.predict(weights, features[row_indices]).astype(float)
            targets = model_inputs.targets[row_indices].astype(float)
            losses, _ = compute_loss_and_output_gradient(self.recipe.loss, outputs, targets)
            weighted_losses = losses.sum(axis=1) * model_inputs.row_weights[row_indices]
            validation_loss = float(np.mean(weighted_losses))
        training_loss = float(self.loss_since_point[0] / self.loss_since_point[1])
        self.result.curve.append(
            CurvePoint(step, self.result.train_seconds, training_loss, validation_loss)
        )
        self.loss_since_point[:] = 0


def _choose_curve_steps(step_count: int) -> set[int]:
    """Space the steps evenly at a rounded stride, so that models of similar lengths share them."""
    stride = math.ceil(step_count / CURVE_POINT_COUNT)
    unit = 2 ** max(0, stride.bit_length() - 4)
    stride = unit * math.ceil(stride / unit)
    return {*range(stride, step_count, stride), step_count}


@lru_cache(maxsize=4)
def _get_trainer(backend: Backend, recipe: Recipe) -> Trainer:
    trainer = backend.trainer(recipe)
    if recipe.matmul_precision != "float32":
        check_matmul_precision(trainer, recipe)
    return trainer


def free_trainers() -> None:
    """Free the cached trainers, which hold their compiled loops and their last data."""
    _get_trainer.cache_clear()
    gc.collect()


def _stack_targets(stack_inputs: list[ModelInputs], precision: Precision) -> Array:
    """Stack the targets, without copying if all models share them, as large soft labels do."""
    targets = stack_inputs[0].targets
    interfaces = [model_inputs.targets.__array_interface__ for model_inputs in stack_inputs]
    if any(interface != targets.__array_interface__ for interface in interfaces):
        return np.stack([model_inputs.targets for model_inputs in stack_inputs], dtype=precision)
    return share_across_stack(np.require(targets, precision, ["C", "W"]), len(stack_inputs))


def _prepare_trainer(
    backend: Backend,
    recipe: Recipe,
    features: Array,
    stack_inputs: list[ModelInputs],
    sample_features: FeatureSampler | None = None,
) -> Trainer:
    """Load the data, and take one discarded warm-up step so that the loop is compiled."""

    def stack_arrays(arrays: Sequence[Array]) -> Array:
        return np.stack(arrays, dtype=recipe.precision)

    trainer = _get_trainer(backend, recipe)
    if sample_features:
        model_seeds = [model_inputs.shuffle_seed for model_inputs in stack_inputs]
        trainer = AugmentingTrainer(trainer, sample_features, model_seeds)
    trainer.load(
        features.astype(recipe.precision),
        _stack_targets(stack_inputs, recipe.precision),
        stack_arrays([model_inputs.row_weights for model_inputs in stack_inputs]),
    )
    weights_by_model = [model_inputs.initial_weights for model_inputs in stack_inputs]
    weights = [stack_arrays(tensors) for tensors in zip(*weights_by_model, strict=True)]
    trainer.reset(weights)
    trainer.run(make_empty_block(recipe), np.zeros(recipe.block_steps, np.float32), 1)
    trainer.reset(weights)
    return trainer


def train_stacked_models(
    backend: Backend,
    recipe: Recipe,
    schedule: Schedule,
    features: Array,
    inputs_by_slot: dict[int, ModelInputs],
    progress: ProgressCallback = ignore_progress,
    snapshot_steps: Collection[int] = (),
    record_curves: bool = False,
    thread_count: int = 1,
    sample_features: FeatureSampler | None = None,
) -> dict[int, TrainingResult]:
    """Train one model for each entry of `inputs_by_slot`, in that slot of the stack.

    Models may have unequal row counts: each runs its own epochs, and its weights are read at its
    last step. Results of unused slots are discarded, so that one compilation serves every stack.
    `thread_count` threads shuffle the rows and compute validation losses. With `sample_features`,
    every training example gets new features, and `features` serve only validation.
    """
    recorders = {
        slot: _TrainingRecorder(model_inputs, recipe, schedule, record_curves)
        for slot, model_inputs in inputs_by_slot.items()
    }
    # A stack has one learning rate per step, so cycles of unequal lengths train sequentially.
    groups: dict[int, dict[int, _TrainingRecorder]] = defaultdict(dict)
    for slot, recorder in recorders.items():
        cycle_length = 0 if schedule.shape == "constant" else recorder.result.steps
        groups[cycle_length][slot] = recorder
    for index, group in enumerate(groups.values()):
        group_progress = scale_progress(progress, index / len(groups), (index + 1) / len(groups))
        _train_stack(
            backend,
            recipe,
            schedule,
            features,
            group,
            group_progress,
            snapshot_steps,
            thread_count,
            sample_features,
        )
    return {slot: recorder.result for slot, recorder in recorders.items()}


@np.errstate(all="ignore")  # divergence is reported through the losses
def _record_losses(
    recorders: dict[int, _TrainingRecorder], start: int, losses: Array, row_indices: Array
) -> None:
    row_counts = (row_indices[: len(losses)] != NO_ROW).sum(axis=2)
    for slot, recorder in recorders.items():
        recorder.add_losses(start, losses[:, slot], row_counts[:, slot])


@np.errstate(all="ignore")
def _train_stack(
    backend: Backend,
    recipe: Recipe,
    schedule: Schedule,
    features: Array,
    recorders: dict[int, _TrainingRecorder],
    progress: ProgressCallback,
    snapshot_steps: Collection[int],
    thread_count: int,
    sample_features: FeatureSampler | None,
) -> None:
    start_time = time.perf_counter()
    first_recorder = next(iter(recorders.values()))  # fills the unused slots
    stack_inputs = [
        recorders.get(slot, first_recorder).model_inputs for slot in range(recipe.stack)
    ]
    trainer = _prepare_trainer(backend, recipe, features, stack_inputs, sample_features)
    for recorder in recorders.values():
        recorder.result.compile_seconds = (time.perf_counter() - start_time) / len(recorders)

    @lru_cache(maxsize=1)  # `step` is only the cache key: one device transfer serves every slot
    def fetch_stacked_weights(step: int) -> Weights:
        return trainer.weights()

    def copy_slot_weights(step: int, slot: int) -> Weights:
        return [tensor[slot].copy() for tensor in fetch_stacked_weights(step)]

    total_steps = max(recorder.result.steps for recorder in recorders.values())
    boundary_steps = set(snapshot_steps)
    for recorder in recorders.values():
        boundary_steps |= recorder.averaged_steps | recorder.curve_steps
    streams = {slot: recorder.batch_stream for slot, recorder in recorders.items()}
    # While the backend runs a block, another thread records the last one and prefetches the next.
    with (
        ThreadPoolExecutor(1) as prefetch_executor,
        ThreadPoolExecutor(thread_count) as thread_pool,
    ):
        block_iterator = iter_blocks(recipe, streams, boundary_steps, thread_pool.map)
        start_time = time.perf_counter()
        block = next(block_iterator, None)
        while block:
            next_block_future = prefetch_executor.submit(next, block_iterator, None)
            start, end, row_indices = block
            learning_rates = schedule.compute_learning_rates(
                (start + np.arange(recipe.block_steps)) / total_steps
            )
            losses = trainer.run(row_indices, learning_rates, end - start)
            active_recorders = {
                slot: recorder
                for slot, recorder in recorders.items()
                if recorder.result.steps > start
            }
            losses_future = prefetch_executor.submit(
                _record_losses, active_recorders, start, losses, row_indices
            )
            for slot, recorder in active_recorders.items():
                if end in recorder.averaged_steps:
                    recorder.add_to_weight_average(end, copy_slot_weights(end, slot))
            progress(end / total_steps)
            block = next_block_future.result()
            if end in boundary_steps:
                losses_future.result()
            seconds = (time.perf_counter() - start_time) / len(active_recorders)
            # Snapshots and validation are excluded from the training time.
            validation_futures = []
            for slot, recorder in active_recorders.items():
                recorder.result.train_seconds += seconds
                if end in snapshot_steps:
                    recorder.result.snapshots[end] = copy_slot_weights(end, slot)
                if end in recorder.curve_steps:
                    validation_futures.append(
                        thread_pool.submit(
                            recorder.add_curve_point, end, copy_slot_weights(end, slot), features
                        )
                    )
            for future in validation_futures:
                future.result()
            start_time = time.perf_counter()
            is_model_finite = np.isfinite(losses[:, list(active_recorders)]).all(axis=0)
            if not is_model_finite.any():
                break
