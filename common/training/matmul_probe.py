"""Measures the precision of a trainer's matrix products, since devices ignore settings silently."""

import numpy as np

from pzbench.common.backend import MANTISSA_BITS, MatmulPrecision, Recipe, Trainer
from pzbench.common.errors import InputError

# A logit at which every loss has a slope that float32 resolves.
_SIGNAL = 4


def measure_matmul_precision(trainer: Trainer, recipe: Recipe) -> MatmulPrecision:
    """Return the lowest precision among the forward products of the trainer's compiled loop.

    The first unit of each layer passes a signal on with weight 1. Adding a quarter of a format's
    epsilon to that weight changes the loss, unless the operand is rounded or truncated to that
    format. The trainer's data and weights are replaced.
    """
    network, stack_size = recipe.network, recipe.stack
    targets = np.zeros((stack_size, 1, network.outputs), np.float32)
    targets[..., -1] = network.outputs > 1
    features = np.full((1, network.inputs), _SIGNAL, np.float32)
    trainer.load(features, targets, np.ones((stack_size, 1), np.float32))
    row_indices = np.zeros((recipe.block_steps, stack_size, recipe.batch), np.int32)

    def compute_loss(layer_index: int, perturbation: float) -> float:
        weights = [np.zeros((stack_size, *shape), np.float32) for shape in network.shapes]
        for kernel in weights[::2]:
            kernel[:, 0, 0] = 1
        weights[2 * layer_index][:, 0, 0] += perturbation
        trainer.reset(weights)
        return float(trainer.run(row_indices, np.zeros(recipe.block_steps, np.float32), 1)[0, 0])

    unperturbed_loss = compute_loss(0, 0)
    for precision in ("bfloat16", "tf32"):
        perturbation = 2.0 ** -(MANTISSA_BITS[precision] + 2)
        losses = (compute_loss(index, perturbation) for index in range(len(network.layers)))
        if unperturbed_loss in losses:
            return precision
    return "float32"


def check_matmul_precision(trainer: Trainer, recipe: Recipe) -> None:
    """Raise InputError unless the trainer computes in `recipe.matmul_precision`.

    Libraries choose kernels by shape, so a device that has the precision may not use it here.
    """
    expected = recipe.matmul_precision
    if (actual := measure_matmul_precision(trainer, recipe)) != expected:
        raise InputError(
            f"matmul_precision is {expected}, but on this device the backend computed a test "
            f"product in {actual} (width {recipe.network.width}, batch {recipe.batch}). tf32 needs "
            "an NVIDIA GPU from Ampere on, and matrices large enough for its tensor cores; "
            "bfloat16 also needs jax. Set `backend` to numpy to emulate either on any machine."
        )
