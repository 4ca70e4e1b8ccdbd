"""TensorFlow: Keras layers and optimisers and `tf.GradientTape`, a block of steps per XLA loop."""

import os
from collections.abc import Callable
from dataclasses import replace
from inspect import signature

from pzbench.backends.imports import hide_modules

# Both libraries read these as they are imported.
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ["KERAS_HOME"] = os.devnull  # no keras.json, whose `floatx` sets the learning rate's type
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

# Keras imports these if they are installed, for features that training does not use.
with hide_modules("matplotlib", "scipy.signal", "sklearn"):
    import keras

import numpy as np
import tensorflow as tf

from pzbench.backends import choose_device, deduplicate_targets, xla
from pzbench.common.arrays import Array
from pzbench.common.backend import NO_ROW, Adam, DeviceChoice, Loss, MatmulPrecision, Recipe, Sgd
from pzbench.common.network import Network, Weights


def build_perceptron(recipe: Recipe) -> keras.Model:
    """Maps (stack, batch, inputs) to (stack, batch, outputs), with weights for each model.

    Kernels are stored as (outputs, inputs), the layout in which XLA computes their gradients.
    """
    network, dtype = recipe.network, recipe.precision
    *hidden_layers, output_layer = (
        keras.layers.EinsumDense("mbi,moi->mbo", (recipe.batch, outputs), None, "mo", dtype=dtype)
        for _, outputs in network.layers
    )
    features = keras.Input((recipe.batch, network.inputs), recipe.stack, dtype)
    first_activations = activations = keras.ops.relu(hidden_layers[0](features))
    for layer in hidden_layers[1:]:
        activations = keras.ops.relu(layer(activations))
    outputs = output_layer(activations + first_activations if network.skip else activations)
    return keras.Model(
        features, keras.ops.relu(outputs) if network.rectified else outputs, dtype=dtype
    )


def compute_row_losses(loss: Loss, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    assert outputs.shape == targets.shape, (outputs.shape, targets.shape)
    match loss:
        case "mse":
            return tf.reduce_sum(tf.math.squared_difference(outputs, targets), -1)
        case "mae":
            return tf.reduce_sum(tf.abs(outputs - targets), -1)
        case "bce":
            return tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(targets, outputs), -1)
        case "cross_entropy":
            return -tf.reduce_sum(targets * tf.nn.log_softmax(outputs), -1)


def normalize_sample_weights(row_weights: tf.Tensor, row_mask: tf.Tensor) -> tf.Tensor:
    return row_weights * row_mask / tf.maximum(tf.reduce_sum(row_mask, -1, keepdims=True), 1)


class ExactSgd(keras.optimizers.SGD):  # type: ignore[misc]
    """Keras' step rounds the momentum to float32, and folds the learning rate into the velocity."""

    def update_step(
        self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor
    ) -> None:
        if self.momentum:
            velocity = self.momentums[self._get_variable_index(variable)]
            gradient = self.momentum * velocity.value + gradient
            self.assign(velocity, gradient)
        self.assign_sub(variable, tf.cast(learning_rate, gradient.dtype) * gradient)


class ExactAdam(keras.optimizers.Adam):  # type: ignore[misc]
    """Keras' step adds epsilon before the bias correction, and rounds its betas to float32."""

    def __init__(self, optimizer_config: Adam) -> None:
        super().__init__(
            beta_1=optimizer_config.beta1,
            beta_2=optimizer_config.beta2,
            epsilon=optimizer_config.epsilon,
        )
        self.decay, self.early_epsilon = (
            optimizer_config.weight_decay,
            optimizer_config.early_epsilon,
        )

    def update_step(
        self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor
    ) -> None:
        index = self._get_variable_index(variable)
        m, v = self._momentums[index], self._velocities[index]
        t, learning_rate = (
            tf.cast(self.iterations + 1, tf.float64),
            tf.cast(learning_rate, tf.float64),
        )
        bias_correction_root = tf.sqrt(1 - self.beta_2**t)
        step_size, epsilon, decay_factor = (
            tf.cast(constant, gradient.dtype)
            for constant in (
                learning_rate * bias_correction_root / (1 - self.beta_1**t),
                self.epsilon
                * (
                    tf.ones_like(bias_correction_root)
                    if self.early_epsilon
                    else bias_correction_root
                ),
                1 - learning_rate * self.decay,
            )
        )
        self.assign_add(m, (1 - self.beta_1) * (gradient - m.value))
        self.assign_add(v, (1 - self.beta_2) * (gradient * gradient - v.value))
        self.assign(
            variable, decay_factor * variable - step_size * m.value / (tf.sqrt(v.value) + epsilon)
        )


def build_optimizer(optimizer_config: Sgd | Adam) -> keras.optimizers.Optimizer:
    return (
        ExactSgd(momentum=optimizer_config.momentum)
        if isinstance(optimizer_config, Sgd)
        else ExactAdam(optimizer_config)
    )


class TensorFlowTrainer:
    def __init__(self, recipe: Recipe, device: str, chunked: bool) -> None:
        self.recipe, self.device, self.chunked = recipe, device, chunked
        with tf.device(device):
            self.model = build_perceptron(recipe)
            self.optimizer = build_optimizer(recipe.optimizer)
            self.optimizer.build(self.model.trainable_variables)
        self.gather = tf.function(self._gather_batches, jit_compile=True, autograph=False)
        loop = self._run_chunk if chunked else self._run_loop
        self.loop = tf.function(loop, jit_compile=True, autograph=False)

    def load(self, features: Array, targets: Array, row_weights: Array) -> None:
        with tf.device(self.device):
            self.data = [
                tf.identity(array)
                for array in (features, deduplicate_targets(targets), row_weights)
            ]

    def reset(self, weights: Weights) -> None:
        for variable, tensor in zip(self.model.trainable_variables, weights, strict=True):
            variable.assign(tensor.mT if tensor.ndim == 3 else tensor[:, None])
        for variable in self.optimizer.variables:
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        tf.test.experimental.sync_devices()

    def run(self, rows: Array, rates: Array, steps: int) -> Array:
        # The switch is global, and XLA reads it both to compile and to launch a product. There is
        # none for bfloat16: Keras' mixed precision also rounds each layer's bias and output.
        uses_tf32 = self.recipe.matmul_precision == "tf32"
        tf.config.experimental.enable_tensor_float_32_execution(uses_tf32)
        with tf.device(self.device):
            block = *self.gather(*self.data, rows), tf.identity(rates)
            # An int32 would live on the host, and XLA could compile again for each value of it.
            chunk_losses = [
                self.loop(block, tf.constant(first_step, tf.int64), tf.constant(steps, tf.int64))
                for first_step in range(0, steps, xla.CHUNK_STEPS if self.chunked else steps)
            ]
        assert chunk_losses[0].device.endswith(self.device), chunk_losses[0].device
        return np.concatenate([losses.numpy() for losses in chunk_losses])[:steps]

    def weights(self) -> Weights:
        layer_weights = (layer.get_weights() for layer in self.model.layers if layer.weights)
        return [tensor for kernel, bias in layer_weights for tensor in (kernel.mT, bias[:, 0])]

    def _gather_batches(
        self,
        features: tf.Tensor,
        targets: tf.Tensor,
        row_weights: tf.Tensor,
        row_indices: tf.Tensor,
    ) -> tuple[tf.Tensor, ...]:
        row_mask, row_indices = (
            tf.cast(row_indices != NO_ROW, features.dtype),
            tf.maximum(row_indices, 0),
        )
        model_indices = tf.broadcast_to(tf.range(self.recipe.stack)[:, None], row_indices.shape)
        sample_weights = normalize_sample_weights(
            tf.gather_nd(row_weights, tf.stack([model_indices, row_indices], -1)), row_mask
        )
        batch_targets = tf.gather_nd(
            targets, tf.stack([model_indices % targets.shape[0], row_indices], -1)
        )
        return tf.gather(features, row_indices), batch_targets, sample_weights

    def _compute_loss(
        self, features: tf.Tensor, targets: tf.Tensor, sample_weights: tf.Tensor
    ) -> tf.Tensor:
        outputs = self.model(features)
        return tf.reduce_sum(
            compute_row_losses(self.recipe.loss, outputs, targets) * sample_weights, -1
        )

    def _take_step(self, block: tuple[tf.Tensor, ...], index: tf.Tensor) -> tf.Tensor:
        variables = self.model.trainable_variables
        # XLA would take the start of a slice for a constant, and compile again for each chunk.
        *batch, learning_rate = (tf.gather(array, index) for array in block)
        with tf.GradientTape() as tape:
            loss = self._compute_loss(*batch)
        self.optimizer.learning_rate = learning_rate
        self.optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    def _run_loop(
        self, block: tuple[tf.Tensor, ...], first_step: tf.Tensor, end_step: tf.Tensor
    ) -> tf.Tensor:
        return self._run_while_loop(
            lambda step_offset: self._take_step(block, first_step + step_offset),
            end_step - first_step,
        )

    def _run_chunk(
        self, block: tuple[tf.Tensor, ...], first_step: tf.Tensor, end_step: tf.Tensor
    ) -> tf.Tensor:
        def take_masked_step(step_offset: tf.Tensor) -> tf.Tensor:
            state = [*self.model.trainable_variables, *self.optimizer.variables]
            previous_values = [tf.identity(variable.value) for variable in state]
            loss = self._take_step(block, first_step + step_offset)
            for variable, value in zip(state, previous_values, strict=True):
                variable.assign(
                    tf.where(first_step + step_offset < end_step, variable.value, value)
                )
            return loss

        return self._run_while_loop(take_masked_step, xla.CHUNK_STEPS)[: xla.CHUNK_STEPS]

    def _run_while_loop(
        self, take_step: Callable[[tf.Tensor], tf.Tensor], step_count: tf.Tensor | int
    ) -> tf.Tensor:
        def run_iteration(
            step_offset: tf.Tensor, losses: tf.TensorArray
        ) -> tuple[tf.Tensor, tf.TensorArray]:
            return step_offset + 1, losses.write(
                tf.cast(step_offset, tf.int32), take_step(step_offset)
            )

        losses = tf.TensorArray(
            self.recipe.precision, self.recipe.block_steps, element_shape=[self.recipe.stack]
        )
        initial_state = tf.zeros([], tf.int64), losses
        _, losses = tf.while_loop(
            lambda step_offset, _: step_offset < step_count, run_iteration, initial_state
        )
        return losses.stack()


class TensorFlowBackend:
    cpu_stack = 2

    def __init__(self, device: DeviceChoice) -> None:
        xla.configure_flags()
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        self.gpus = tf.config.list_physical_devices("GPU")
        self.device = choose_device(device, "TensorFlow", has_gpu=bool(self.gpus))
        tf.config.set_visible_devices(self.gpus[:1] if self.device == "cuda" else [], "GPU")
        if self.device == "cpu":
            xla.use_one_thread()

    def trainer(self, recipe: Recipe) -> TensorFlowTrainer:
        on_gpu = self.device == "cuda"
        return TensorFlowTrainer(recipe, "GPU:0" if on_gpu else "CPU:0", chunked=on_gpu)

    def native_weights(self, network: Network, seed: int) -> Weights:
        keras.utils.set_random_seed(seed)
        layers = (keras.layers.Dense(outputs) for _, outputs in network.layers)
        return list(keras.Sequential([keras.Input([network.inputs]), *layers]).get_weights())

    def native_adam(self, rule: Adam) -> Adam:
        epsilon = signature(keras.optimizers.Adam).parameters["epsilon"].default
        return replace(rule, epsilon=epsilon, early_epsilon=True)

    def native_matmul_precision(self) -> MatmulPrecision:
        return "tf32"

    def describe(self) -> dict[str, str]:
        return {"loop": "XLA", "tensorflow": tf.__version__, "keras": keras.__version__}

    def gpu_name(self) -> str:
        return str(tf.config.experimental.get_device_details(self.gpus[0])["device_name"])

    def peak_gpu_bytes(self) -> int:
        return int(tf.config.experimental.get_memory_info("GPU:0")["peak"])
