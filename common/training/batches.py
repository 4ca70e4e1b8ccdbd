"""The row indices of each model's batch at each training step."""

import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pzbench.common.arrays import Array
from pzbench.common.backend import NO_ROW, Recipe
from pzbench.common.network import Initializer, Network, Weights
from pzbench.common.rng import derive_seed, shuffle_rows
from pzbench.common.training.schedule import Schedule


@dataclass(frozen=True)
class EpochResampling:
    """Each epoch has the `fixed_rows`, and a new sample of `candidate_rows` for the remainder."""

    fixed_rows: Array
    candidate_rows: Array


@dataclass(frozen=True)
class ModelInputs:
    """One model's initial weights, targets and row order, identical for every framework."""

    initial_weights: Weights
    training_rows: Array  # indices into the features; with `resampling`, one example epoch
    targets: Array  # (rows of the features, outputs)
    row_weights: Array
    shuffle_seed: int
    validation_rows: Array = field(default_factory=lambda: np.empty(0, np.intp))
    resampling: EpochResampling | None = None
    is_rebalanced: bool = False  # whether the training rows were selected by their targets

    def compute_epoch_order(self, epoch: int) -> Array:
        row_indices = self.training_rows
        if self.resampling:
            sampled_rows = shuffle_rows(
                self.resampling.candidate_rows, derive_seed(self.shuffle_seed, "redraw", epoch)
            )
            row_indices = np.concatenate(
                [
                    self.resampling.fixed_rows,
                    sampled_rows[: len(row_indices) - len(self.resampling.fixed_rows)],
                ]
            )
        return shuffle_rows(row_indices, derive_seed(self.shuffle_seed, epoch))


class BatchStream:
    """One model's batches, over consecutive epochs."""

    def __init__(self, model_inputs: ModelInputs, batch_size: int, schedule: Schedule) -> None:
        row_count, self.batch_size = len(model_inputs.training_rows), batch_size
        # If the schedule counts epochs, each ends with a partial batch, which is padded.
        self.padded_epoch_size = (
            row_count if schedule.steps else batch_size * math.ceil(row_count / batch_size)
        )
        self.step_count = schedule.steps or schedule.epochs * self.padded_epoch_size // batch_size
        self.order_hasher = hashlib.sha256()
        self._epoch_orders = map(model_inputs.compute_epoch_order, itertools.count())
        self._buffered_rows = np.empty(0, np.int32)

    def compute_epoch_indices(self, start: int, end: int) -> Array:
        """Return the epoch in which each step from `start` to `end` begins."""
        return np.arange(start, end) * self.batch_size // self.padded_epoch_size

    def find_final_epoch_ends(self, fraction: float) -> set[int]:
        """Return the steps that end the final `fraction` of epochs, including the last step."""
        epoch_count = math.ceil(self.step_count * self.batch_size / self.padded_epoch_size)
        final_epochs = range(epoch_count - max(1, round(fraction * epoch_count)), epoch_count)
        return {
            min(self.step_count, math.ceil((epoch + 1) * self.padded_epoch_size / self.batch_size))
            for epoch in final_epochs
        }

    def take_batches(self, step_count: int) -> Array:
        chunks, row_count = [self._buffered_rows], step_count * self.batch_size
        for _ in range(math.ceil((row_count - len(self._buffered_rows)) / self.padded_epoch_size)):
            order = next(self._epoch_orders)
            self.order_hasher.update(order.data)
            chunks += [order, np.full(self.padded_epoch_size - len(order), NO_ROW, np.int32)]
        available_rows = np.concatenate(chunks) if len(chunks) > 1 else self._buffered_rows
        row_indices, self._buffered_rows = np.split(available_rows, [row_count])
        return row_indices.reshape(step_count, self.batch_size)


def share_across_stack(array: Array, stack_size: int) -> Array:
    """Add a first axis with a stride of 0. Unlike a broadcast it is writable, as PyTorch needs."""
    return as_strided(array, (stack_size, *array.shape), (0, *array.strides))


def make_empty_block(recipe: Recipe) -> Array:
    return np.full((recipe.block_steps, recipe.stack, recipe.batch), NO_ROW, np.int32)


def iter_blocks(
    recipe: Recipe,
    streams: dict[int, BatchStream],
    boundary_steps: Collection[int],
    map_function: Callable[..., Iterator[Array]] = map,
) -> Iterator[tuple[int, int, Array]]:
    """Yield (start step, end step, row indices) for each block of steps.

    A block ends at each of `boundary_steps` and at every model's last step. `map_function` maps
    over the models, and may do so in threads.
    """
    start, last_steps = 0, {stream.step_count for stream in streams.values()}
    for boundary in sorted(
        step for step in {*boundary_steps, *last_steps} if step <= max(last_steps)
    ):
        while start < boundary:
            end, block = min(boundary, start + recipe.block_steps), make_empty_block(recipe)
            active_streams = {
                slot: stream for slot, stream in streams.items() if stream.step_count > start
            }
            batches = map_function(
                BatchStream.take_batches,
                active_streams.values(),
                [end - start] * len(active_streams),
            )
            for slot, row_indices in zip(active_streams, batches, strict=True):
                block[: end - start, slot] = row_indices
            yield start, end, block
            start = end


def build_unweighted_inputs(
    network: Network,
    targets: Array,
    training_rows: Array,
    seed: int,
    name: str,
    initializer: Initializer = "torch",
) -> ModelInputs:
    weights = network.initial_weights(derive_seed(seed, name, "weights"), initializer)
    row_weights = np.broadcast_to(np.float32(1), len(targets))
    return ModelInputs(
        weights,
        training_rows,
        targets.reshape(len(targets), -1),
        row_weights,
        derive_seed(seed, name, "shuffle"),
    )
