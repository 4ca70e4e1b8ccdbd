"""JAX: Flax layers, `jax.grad` and optax, with a block of steps compiled as one XLA loop."""

import logging
import os
from dataclasses import replace
from importlib.metadata import version
from inspect import signature
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.backend import clear_backends

from pzbench.backends import choose_device, deduplicate_targets, xla
from pzbench.common.arrays import Array
from pzbench.common.backend import NO_ROW, Adam, DeviceChoice, Loss, MatmulPrecision, Recipe, Sgd
from pzbench.common.network import Network, Weights

type State = tuple[Any, Any]  # the weights and the optimiser state
type Block = tuple[jax.Array, ...]  # features, targets, sample weights and learning rates, by step

# JAX's "bfloat16" is an alias of "default", which is TF32 on a GPU, so the algorithm is named.
# Its "tensorfloat32" keeps XLA's Triton kernels from using TF32, so it is not the GPU's default.
_PRECISION_SETTINGS = {"float32": "highest", "tf32": "default", "bfloat16": "BF16_BF16_F32"}


class Perceptron(nn.Module):
    """With `transposed`, the hidden activations are (units, batch) instead of (batch, units)."""

    network: Network
    transposed: bool

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        equation = "ib,oi->ob" if self.transposed else "bi,oi->bo"
        *hidden_layers, output_layer = (
            nn.Einsum((outputs, inputs), equation) for inputs, outputs in self.network.layers
        )
        features = features.T if self.transposed else features
        first_activations = activations = nn.relu(hidden_layers[0](features))
        for layer in hidden_layers[1:]:
            activations = nn.relu(layer(activations))
        outputs = output_layer(
            activations + first_activations if self.network.skip else activations
        )
        outputs = outputs.T if self.transposed else outputs
        return nn.relu(outputs) if self.network.rectified else outputs


class DenseLayers(nn.Module):
    """The network's layers as `nn.Dense`, for their default initial weights."""

    network: Network

    @nn.compact
    def __call__(self) -> None:
        for inputs, outputs in self.network.layers:
            nn.Dense(outputs)(jnp.zeros(inputs, jnp.float32))


def compute_row_losses(loss: Loss, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    assert outputs.shape == targets.shape, (outputs.shape, targets.shape)
    match loss:
        case "mse":
            return jnp.sum(optax.squared_error(outputs, targets), -1)
        case "mae":
            return jnp.sum(jnp.abs(outputs - targets), -1)
        case "bce":
            return jnp.sum(optax.sigmoid_binary_cross_entropy(outputs, targets), -1)
        case "cross_entropy":
            return jnp.asarray(optax.softmax_cross_entropy(outputs, targets))


def normalize_sample_weights(row_weights: jax.Array, row_mask: jax.Array) -> jax.Array:
    return row_weights * row_mask / jnp.maximum(row_mask.sum(-1, keepdims=True), 1)


def build_optimizer(optimizer_config: Sgd | Adam) -> optax.GradientTransformation:
    """Use a learning rate of 1: each step scales the update by the scheduled learning rate."""
    if isinstance(optimizer_config, Sgd):
        return optax.sgd(1.0, optimizer_config.momentum)
    return optax.adamw(
        1.0,
        optimizer_config.beta1,
        optimizer_config.beta2,
        optimizer_config.epsilon,
        weight_decay=optimizer_config.weight_decay,
    )


def transpose_kernels(weights: Weights) -> Weights:
    """Kernels are stored as (outputs, inputs), the layout in which XLA computes their gradients."""
    return [tensor.mT if tensor.ndim == 3 else tensor for tensor in weights]


class JaxTrainer:
    def __init__(self, recipe: Recipe, device: jax.Device, chunked: bool) -> None:
        self.recipe, self.device, self.chunked = recipe, device, chunked
        # XLA's CPU kernels repack a product's right operand at every step: make it the smaller one.
        is_transposed = device.platform == "cpu" and recipe.batch < recipe.network.width
        self.model = Perceptron(recipe.network, is_transposed)
        self.optimizer = build_optimizer(recipe.optimizer)
        self.gather = jax.jit(self._gather_batches)
        self.loop = jax.jit(self._run_chunk if chunked else self._run_loop, donate_argnums=0)

    def load(self, features: Array, targets: Array, row_weights: Array) -> None:
        self.data = jax.device_put(
            (features, deduplicate_targets(targets), row_weights), self.device
        )

    def reset(self, weights: Weights) -> None:
        # The copies protect the caller's arrays, since the loop updates its buffers in place.
        params = jax.device_put(
            [tensor.copy() for tensor in transpose_kernels(weights)], self.device
        )
        optimizer_state = jax.eval_shape(self.optimizer.init, params)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), optimizer_state)
        self.state = params, jax.device_put(zeros, self.device)
        for leaf in jax.tree.leaves(self.state):
            leaf.block_until_ready()

    def run(self, rows: Array, rates: Array, steps: int) -> Array:
        block = *self.gather(*self.data, rows), jax.device_put(rates, self.device)
        chunk_losses = []
        for first_step in range(0, steps, xla.CHUNK_STEPS if self.chunked else steps):
            self.state, losses = self.loop(self.state, block, first_step, steps)
            assert losses.devices() == {self.device}, losses.devices()
            chunk_losses.append(losses)
        return np.concatenate(jax.device_get(chunk_losses))[:steps]

    def weights(self) -> Weights:
        return transpose_kernels([np.array(tensor) for tensor in self.state[0]])

    def _gather_batches(
        self,
        features: jax.Array,
        targets: jax.Array,
        row_weights: jax.Array,
        row_indices: jax.Array,
    ) -> tuple[jax.Array, ...]:
        row_mask, row_indices = (
            (row_indices != NO_ROW).astype(features.dtype),
            jnp.maximum(row_indices, 0),
        )
        model_indices = jnp.arange(self.recipe.stack)[:, None]
        sample_weights = normalize_sample_weights(row_weights[model_indices, row_indices], row_mask)
        return (
            features[row_indices],
            targets[model_indices % len(targets), row_indices],
            sample_weights,
        )

    def _compute_loss(
        self,
        params: list[jax.Array],
        features: jax.Array,
        targets: jax.Array,
        sample_weights: jax.Array,
    ) -> jax.Array:
        layers = {
            f"Einsum_{index}": {"kernel": kernel, "bias": bias}
            for index, (kernel, bias) in enumerate(zip(params[::2], params[1::2], strict=True))
        }
        # Tracing stores the precision in each product, and its gradient inherits it.
        with jax.default_matmul_precision(_PRECISION_SETTINGS[self.recipe.matmul_precision]):
            outputs = jnp.asarray(self.model.apply({"params": layers}, features))
        return jnp.sum(compute_row_losses(self.recipe.loss, outputs, targets) * sample_weights)

    def _take_step(self, state: State, block: Block, index: jax.Array) -> tuple[State, jax.Array]:
        (params, optimizer_state), (*batch, learning_rate) = (
            state,
            (array[index] for array in block),
        )
        loss, gradient = jax.vmap(jax.value_and_grad(self._compute_loss))(params, *batch)
        updates, optimizer_state = self.optimizer.update(gradient, optimizer_state, params)
        return (
            optax.apply_updates(params, optax.tree.scale(learning_rate, updates)),
            optimizer_state,
        ), loss

    def _run_loop(
        self, state: State, block: Block, first_step: jax.Array, end_step: jax.Array
    ) -> Any:
        def take_step(index: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            next_state, loss = self._take_step(carry[0], block, index)
            return next_state, carry[1].at[index].set(loss)

        losses = jnp.zeros((self.recipe.block_steps, self.recipe.stack), self.recipe.precision)
        return jax.lax.fori_loop(first_step, end_step, take_step, (state, losses))

    def _run_chunk(
        self, state: State, block: Block, first_step: jax.Array, end_step: jax.Array
    ) -> Any:
        def take_masked_step(previous_state: State, index: jax.Array) -> tuple[State, jax.Array]:
            next_state, loss = self._take_step(previous_state, block, index)
            return optax.tree.where(index < end_step, next_state, previous_state), loss

        return jax.lax.scan(take_masked_step, state, first_step + jnp.arange(xla.CHUNK_STEPS))


def strip_traceback(record: logging.LogRecord) -> bool:
    """JAX logs a whole traceback when its CUDA plug-in finds no GPU, although it then continues."""
    if record.exc_info:
        record.msg, record.args = f"{record.getMessage()}: {record.exc_info[1]}", ()
        record.exc_info = None
    return True


class JaxBackend:
    cpu_stack = 1

    def __init__(self, device: DeviceChoice) -> None:
        xla.configure_flags()
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        settings = {
            "jax_enable_x64": True,
            "jax_default_matmul_precision": "highest",
            "jax_cpu_enable_async_dispatch": False,
            **({"jax_platforms": "cpu"} if device == "cpu" else {}),
        }
        for name, value in settings.items():
            jax.config.update(name, value)  # type: ignore[no-untyped-call]
        logging.getLogger("jax._src.xla_bridge").addFilter(strip_traceback)
        self.device = choose_device(device, "JAX", has_gpu=jax.default_backend() == "gpu")
        if self.device == "cpu":
            xla.use_one_thread()
            clear_backends()  # type: ignore[no-untyped-call]  # GPU detection initialised them
        self.jax_device = jax.devices(self.device)[0]

    def trainer(self, recipe: Recipe) -> JaxTrainer:
        return JaxTrainer(recipe, self.jax_device, chunked=self.device == "cuda")

    def native_weights(self, network: Network, seed: int) -> Weights:
        params = DenseLayers(network).init(jax.random.key(seed))["params"]
        layers = (params[f"Dense_{index}"] for index in range(len(params)))
        return [np.array(layer[name]) for layer in layers for name in ("kernel", "bias")]

    def native_adam(self, rule: Adam) -> Adam:
        return replace(rule, epsilon=signature(optax.adam).parameters["eps"].default)

    def native_matmul_precision(self) -> MatmulPrecision:
        return "tf32"

    def describe(self) -> dict[str, str]:
        libraries = "jax", "jaxlib", "flax", "optax"
        return {"loop": "XLA", **{name: version(name) for name in libraries}}

    def gpu_name(self) -> str:
        return str(self.jax_device.device_kind)

    def peak_gpu_bytes(self) -> int:
        return int(self.jax_device.memory_stats()["peak_bytes_in_use"])
