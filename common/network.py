"""A multilayer perceptron as plain data: its shape, initial weights and NumPy inference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.rng import derive_seed, sample_uniform

# Kernel (inputs, outputs) then bias (outputs,), layer by layer. Stacks add a leading model axis.
type Weights = list[Array]
type Initializer = Literal["torch", "glorot", "lecun", "he"]

# For a standard normal distribution truncated at two standard deviations.
_TRUNCATED_NORMAL_MASS = math.erf(math.sqrt(2))
_TRUNCATED_NORMAL_STD = math.sqrt(
    1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / _TRUNCATED_NORMAL_MASS
)
# A multiple of every BLAS tile height. Smaller blocks make threads contend for the interpreter,
# and larger ones leave the cache.
BLOCK_ROWS = 3072


@dataclass(frozen=True)
class Network:
    """`depth` ReLU layers of `width` units, then a linear layer.

    With `skip`, the first hidden layer's output is added to the last one's. With `rectified`,
    the output goes through a ReLU too.
    """

    inputs: int
    depth: int
    width: int
    outputs: int = 1
    skip: bool = False
    rectified: bool = False

    @property
    def layers(self) -> list[tuple[int, int]]:
        return list(pairwise([self.inputs, *[self.width] * self.depth, self.outputs]))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [shape for layer in self.layers for shape in (layer, layer[1:])]

    @property
    def multiplications(self) -> int:
        """Per row and forward pass; also the number of kernel weights."""
        return sum(inputs * outputs for inputs, outputs in self.layers)

    def initial_weights(self, stream: int, initializer: Initializer = "torch") -> Weights:
        weights = []
        for index, shape in enumerate(self.shapes):
            uniform_sample = (
                2 * sample_uniform(int(np.prod(shape)), derive_seed(stream, index)).reshape(shape)
                - 1
            )
            tensor = _transform_uniform_sample(initializer, uniform_sample, self.layers[index // 2])
            # Rounded, so that float32 and float64 runs start from the same numbers.
            weights.append(tensor.astype(np.float32))
        return weights

    def predict(self, weights: Weights, features: Array) -> Array:
        """Outputs of shape (rows, outputs), in the weights' precision."""
        evaluator = BlockEvaluator(self, weights)
        outputs = np.empty((len(features), self.outputs), weights[0].dtype)
        for start in range(0, len(features), BLOCK_ROWS):
            block = features[start : start + BLOCK_ROWS]
            outputs[start : start + len(block)] = next(evaluator(block))[: len(block)]
        return outputs


class BlockEvaluator:
    """Forward pass of an ensemble on one block of rows, in buffers that stay in cache.

    Every matrix product has `BLOCK_ROWS` rows, even for a shorter block, so that BLAS always uses
    the same kernel.
    """

    def __init__(self, network: Network, *members: Weights) -> None:
        self.network, dtype = network, members[0][0].dtype
        # A column of ones carries the bias through the product, saving a pass over each layer.
        self.member_kernels = [
            [np.vstack(layer) for layer in zip(weights[::2], weights[1::2], strict=True)]
            for weights in members
        ]
        self.inputs = np.ones((BLOCK_ROWS, network.inputs + 1), dtype)
        self.hidden = np.ones((3, BLOCK_ROWS, network.width + 1), dtype)
        # NumPy's maximum is vectorised against an array, and not against a scalar.
        self.zeros = np.zeros(self.hidden[0].size // 16, dtype)

    def __call__(self, features: Array) -> Iterator[Array]:
        """Yield each member's outputs, of shape (BLOCK_ROWS, outputs)."""
        self.inputs[: len(features), :-1] = features
        skip = self.network.skip
        for *hidden_kernels, output_kernel in self.member_kernels:
            layer_input = self.inputs
            for index, kernel in enumerate(hidden_kernels):
                layer_output = self.hidden[2 if skip and index == 0 else index % 2]
                np.matmul(layer_input, kernel, out=layer_output[:, :-1])
                activations = layer_output.reshape(-1, len(self.zeros))
                np.maximum(activations, self.zeros, out=activations)
                layer_input = layer_output
            if skip:
                layer_input[:, :-1] += self.hidden[2, :, :-1]
            outputs = layer_input @ output_kernel
            yield np.maximum(outputs, 0) if self.network.rectified else outputs


def _transform_uniform_sample(
    initializer: Initializer, uniform_sample: Array, layer_shape: tuple[int, int]
) -> Array:
    """Return a layer's kernel or bias from a sample of that shape, uniform in [-1, 1).

    torch   uniform within 1/sqrt(fan-in), biases too: PyTorch's default
    glorot  uniform, variance 2 / (fan-in + fan-out): Keras' default
    lecun   truncated normal, variance 1 / fan-in: Flax's default
    he      truncated normal, variance 2 / fan-in
    """
    fan_in, fan_out = layer_shape
    if initializer == "torch":
        return np.asarray(uniform_sample / np.sqrt(fan_in))
    if uniform_sample.ndim == 1:
        return np.zeros_like(uniform_sample)
    if initializer == "glorot":
        return uniform_sample * math.sqrt(6 / (fan_in + fan_out))

    from scipy.special import ndtri

    unit_variance_sample = (
        ndtri((1 + _TRUNCATED_NORMAL_MASS * uniform_sample) / 2) / _TRUNCATED_NORMAL_STD
    )
    return np.asarray(unit_variance_sample * math.sqrt((2 if initializer == "he" else 1) / fan_in))
