"""The NumPy reference: explicit forward, backward and update steps, for parity checks."""

from collections.abc import Callable
from importlib import import_module

import numpy as np

from pzbench.backends import choose_device
from pzbench.common.arrays import Array
from pzbench.common.backend import (
    MANTISSA_BITS,
    NO_ROW,
    Adam,
    DeviceChoice,
    MatmulPrecision,
    Recipe,
    Sgd,
)
from pzbench.common.network import Network, Weights
from pzbench.common.training.losses import compute_loss_and_output_gradient

type OperandConverter = Callable[[Array, MatmulPrecision], Array]


def normalize_sample_weights(row_weights: Array, row_mask: Array) -> Array:
    return np.asarray(row_weights * row_mask / row_mask.sum(dtype=row_weights.dtype))


def truncate_operand(operand: Array, precision: MatmulPrecision) -> Array:
    """Drop the mantissa bits that `precision` lacks, as Triton's TF32 kernels do."""
    if precision == "float32":
        return operand
    mask = 2**32 - 2 ** (MANTISSA_BITS["float32"] - MANTISSA_BITS[precision])
    return np.asarray((operand.view(np.uint32) & mask).view(np.float32))


def round_operand(operand: Array, precision: MatmulPrecision) -> Array:
    """Round a float32 `operand` to the mantissa of `precision`: to nearest, with ties to even.

    That is how bfloat16 is converted, and TF32 in cuBLAS, apart from ties. Both formats have
    float32's exponent, and tensor cores accumulate their products in float32.
    """
    if precision == "float32":
        return operand
    dropped_bits = MANTISSA_BITS["float32"] - MANTISSA_BITS[precision]
    bits = operand.view(np.uint32)
    rounded = bits >> dropped_bits
    rounded &= 1
    rounded += 2 ** (dropped_bits - 1) - 1
    rounded += bits
    return truncate_operand(rounded.view(np.float32), precision)


def compute_loss_and_gradient(
    recipe: Recipe,
    weights: Weights,
    features: Array,
    targets: Array,
    sample_weights: Array,
    convert_operand: OperandConverter = round_operand,
) -> tuple[float, Weights]:
    """One model's loss on one batch, and its gradient by backpropagation."""

    def to_operand(array: Array) -> Array:
        return convert_operand(array, recipe.matmul_precision)

    network, kernels, biases = recipe.network, list(map(to_operand, weights[::2])), weights[1::2]
    activations, layer_inputs = [features], []
    # NumPy's maximum is vectorised against an array, and not against a scalar.
    zeros = np.zeros(network.width, features.dtype)
    for kernel, bias in zip(kernels[:-1], biases[:-1], strict=True):
        layer_inputs.append(to_operand(activations[-1]))
        hidden = layer_inputs[-1] @ kernel
        hidden += bias
        activations.append(np.maximum(hidden, zeros, out=hidden))
    last_input = to_operand(activations[-1] + activations[1] if network.skip else activations[-1])
    pre_activations = last_input @ kernels[-1] + biases[-1]
    outputs = np.maximum(pre_activations, 0) if network.rectified else pre_activations
    losses, delta = compute_loss_and_output_gradient(recipe.loss, outputs, targets)

    delta = delta * sample_weights[:, None] * (pre_activations > 0 if network.rectified else 1)
    delta_operand = to_operand(delta)
    gradient = [last_input.T @ delta_operand, delta.sum(axis=0)]
    upstream_gradient = skip_gradient = delta_operand @ kernels[-1].T
    for layer in reversed(range(network.depth)):
        if network.skip and layer == 0:
            upstream_gradient = upstream_gradient + skip_gradient
        delta = upstream_gradient * (activations[layer + 1] > 0)
        delta_operand = to_operand(delta)
        gradient[:0] = [layer_inputs[layer].T @ delta_operand, delta.sum(axis=0)]
        if layer > 0:
            upstream_gradient = delta_operand @ kernels[layer].T
    return float(losses.sum(axis=1) @ sample_weights), gradient


class ReferenceTrainer:
    def __init__(self, recipe: Recipe, convert_operand: OperandConverter = round_operand) -> None:
        import_module("scipy.special")  # or the first loss would import it on the training clock
        self.recipe, self.convert_operand = recipe, convert_operand
        self.tensor_offsets = np.cumsum([np.prod(shape) for shape in recipe.network.shapes])[:-1]

    def load(self, features: Array, targets: Array, row_weights: Array) -> None:
        self.features, self.targets, self.row_weights = features, targets, row_weights

    def reset(self, weights: Weights) -> None:
        # One flat vector per model, so that an update is a few whole-array operations.
        self.flat_weights = np.hstack([tensor.reshape(self.recipe.stack, -1) for tensor in weights])
        self.first_moments, self.second_moments = np.zeros(
            (2, *self.flat_weights.shape), self.flat_weights.dtype
        )
        self.step_counts = [0] * self.recipe.stack

    def run(self, rows: Array, rates: Array, steps: int) -> Array:
        losses = np.zeros((steps, self.recipe.stack))
        with np.errstate(all="ignore"):  # divergence is reported through the losses
            for model_index in range(self.recipe.stack):
                weights = self._split_tensors(self.flat_weights[model_index])
                for step in np.flatnonzero(rows[:steps, model_index, 0] != NO_ROW):
                    batch = rows[step, model_index]
                    sample_weights = normalize_sample_weights(
                        self.row_weights[model_index, batch], batch != NO_ROW
                    )
                    examples = (
                        self.features[batch],
                        self.targets[model_index, batch],
                        sample_weights,
                    )
                    losses[step, model_index], gradient = compute_loss_and_gradient(
                        self.recipe, weights, *examples, self.convert_operand
                    )
                    self._update_weights(
                        model_index, np.concatenate(gradient, axis=None), float(rates[step])
                    )
        return losses

    def weights(self) -> Weights:
        return self._split_tensors(self.flat_weights.copy())

    def _split_tensors(self, flat_weights: Array) -> Weights:
        segments = zip(
            np.split(flat_weights, self.tensor_offsets, axis=-1),
            self.recipe.network.shapes,
            strict=True,
        )
        return [segment.reshape(*flat_weights.shape[:-1], *shape) for segment, shape in segments]

    def _update_weights(self, model_index: int, g: Array, learning_rate: float) -> None:
        config = self.recipe.optimizer
        w = self.flat_weights[model_index]
        m = self.first_moments[model_index]
        v = self.second_moments[model_index]
        t = self.step_counts[model_index] = self.step_counts[model_index] + 1
        if isinstance(config, Sgd):
            m *= config.momentum
            m += g
            w -= learning_rate * m
        else:
            m += (1 - config.beta1) * (g - m)
            v += (1 - config.beta2) * (g * g - v)
            w *= 1 - learning_rate * config.weight_decay
            correction = 1 - config.beta2**t
            epsilon = config.epsilon / correction**0.5 if config.early_epsilon else config.epsilon
            w -= learning_rate / (1 - config.beta1**t) * m / (np.sqrt(v / correction) + epsilon)
        if t % 32 == 0:
            # NumPy cannot flush denormals, which are slow, and a dead unit's moments decay to them.
            for moment in m, v:
                moment[np.abs(moment) < 1e4 * np.finfo(w.dtype).tiny] = 0


class ReferenceBackend:
    cpu_stack = 0  # it loops over models, so a stack gains nothing

    def __init__(
        self, device: DeviceChoice, convert_operand: OperandConverter = round_operand
    ) -> None:
        self.convert_operand = convert_operand
        self.device = choose_device(device, "the NumPy reference", has_gpu=False)

    def trainer(self, recipe: Recipe) -> ReferenceTrainer:
        return ReferenceTrainer(recipe, self.convert_operand)

    def native_weights(self, network: Network, seed: int) -> Weights:
        return network.initial_weights(seed)

    def native_adam(self, rule: Adam) -> Adam:
        return rule

    def native_matmul_precision(self) -> MatmulPrecision:
        return "float32"

    def describe(self) -> dict[str, str]:
        return {"loop": "interpreted"}

    def gpu_name(self) -> str:
        return ""

    def peak_gpu_bytes(self) -> int:
        return 0
