"""Data augmentation: new random features for every example of every step, in any backend."""

from collections.abc import Callable, Sequence

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.backend import NO_ROW, Trainer
from pzbench.common.network import Weights
from pzbench.common.rng import derive_seed
from pzbench.common.training.batches import share_across_stack

# Returns one random draw of the features of these row indices, from this seed.
type FeatureSampler = Callable[[Array, int], Array]


class AugmentingTrainer:
    """A `Trainer` that loads each block's own examples into another one before it runs the block.

    Every block has the same size, so nothing is compiled again, and memory does not grow with the
    number of draws.
    """

    def __init__(
        self, trainer: Trainer, sample_features: FeatureSampler, model_seeds: Sequence[int]
    ) -> None:
        self.trainer, self.sample_features, self.model_seeds = trainer, sample_features, model_seeds

    def load(self, features: Array, targets: Array, row_weights: Array) -> None:
        self.targets, self.row_weights = targets, row_weights

    def reset(self, weights: Weights) -> None:
        self.trainer.reset(weights)
        self.block_count = 0

    def run(self, rows: Array, rates: Array, steps: int) -> Array:
        self.block_count += 1
        step_count, stack_size, batch_size = rows.shape
        rows_by_model = rows.swapaxes(0, 1).reshape(stack_size, -1).clip(0)
        features = [
            self.sample_features(row_indices, derive_seed(seed, "augment", self.block_count))
            for row_indices, seed in zip(rows_by_model, self.model_seeds, strict=True)
        ]
        selection = np.arange(stack_size)[:, None], rows_by_model
        self.trainer.load(
            np.concatenate(features, dtype=self.targets.dtype),
            share_across_stack(self.targets[selection].reshape(rows.size, -1), stack_size),
            np.tile(self.row_weights[selection].ravel(), (stack_size, 1)),
        )
        shape = stack_size, step_count, batch_size
        example_indices = np.arange(rows.size, dtype=rows.dtype).reshape(shape).swapaxes(0, 1)
        block = np.ascontiguousarray(np.where(rows == NO_ROW, NO_ROW, example_indices))
        return self.trainer.run(block, rates, steps)

    def weights(self) -> Weights:
        return self.trainer.weights()
