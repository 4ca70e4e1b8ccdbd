"""PyTorch: `torch.nn` modules, autograd and fused `torch.optim`; on a GPU, one CUDA graph."""

import gc
import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from inspect import signature
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from pzbench.backends import choose_device, deduplicate_targets
from pzbench.common.arrays import Array
from pzbench.common.backend import NO_ROW, Adam, DeviceChoice, Loss, MatmulPrecision, Recipe, Sgd
from pzbench.common.errors import InputError
from pzbench.common.network import Network, Weights

type LossFunction = Callable[[Tensor], Tensor]

# "medium" is bfloat16 on Intel's AMX units alone: CUDA computes it in TF32, which is then refused.
_PRECISION_SETTINGS = {"float32": "highest", "tf32": "high", "bfloat16": "medium"}


class StackedLinear(nn.Module):
    """A linear layer for each model. `nn.Linear` under `vmap` would take a third longer."""

    def __init__(self, stack_size: int, input_count: int, output_count: int) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.zeros(stack_size, input_count, output_count))
        self.bias = nn.Parameter(torch.zeros(stack_size, 1, output_count))

    def forward(self, activations: Tensor) -> Tensor:
        return torch.bmm(activations, self.kernel).add_(self.bias)


class Perceptron(nn.Module):
    def __init__(self, network: Network, stack_size: int) -> None:
        super().__init__()
        self.network = network
        self.layers = nn.ModuleList(StackedLinear(stack_size, *shape) for shape in network.layers)

    def forward(self, features: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.layers
        first_activations = activations = torch.relu_(hidden_layers[0](features))
        for layer in hidden_layers[1:]:
            activations = torch.relu_(layer(activations))
        outputs: Tensor = output_layer(
            activations + first_activations if self.network.skip else activations
        )
        return torch.relu_(outputs) if self.network.rectified else outputs


def compute_row_losses(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    assert outputs.shape == targets.shape, (outputs.shape, targets.shape)
    match loss:
        case "mse":
            return functional.mse_loss(outputs, targets, reduction="none").sum(-1)
        case "mae":
            return functional.l1_loss(outputs, targets, reduction="none").sum(-1)
        case "bce":
            bce = functional.binary_cross_entropy_with_logits
            return bce(outputs, targets, reduction="none").sum(-1)
        case "cross_entropy":
            return -(targets * functional.log_softmax(outputs, -1)).sum(-1)


def normalize_sample_weights(row_weights: Tensor, row_mask: Tensor) -> Tensor:
    return row_weights * row_mask / row_mask.sum(-1, keepdim=True).clamp(min=1)


def build_optimizer(
    config: Sgd | Adam, params: list[Tensor], learning_rate: Tensor
) -> torch.optim.Optimizer:
    if isinstance(config, Sgd):
        return torch.optim.SGD(params, learning_rate, config.momentum, fused=True)
    return torch.optim.AdamW(
        params,
        learning_rate,
        (config.beta1, config.beta2),
        config.epsilon,
        config.weight_decay,
        fused=True,
        capturable=learning_rate.is_cuda,
    )


class TorchTrainer:
    """`_take_step` reads its batch from fixed addresses, as a CUDA graph requires."""

    def __init__(self, recipe: Recipe, device: str, compiled: bool) -> None:
        network, dtype = recipe.network, getattr(torch, recipe.precision)
        self.recipe, self.device = recipe, device
        self._set_matmul_precision()
        self.model = Perceptron(network, recipe.stack).to(device, dtype)
        self.params: list[Tensor] = list(self.model.parameters())
        block_shape = recipe.block_steps, recipe.stack, recipe.batch
        shapes = (*block_shape, network.inputs), (*block_shape, network.outputs), block_shape
        with torch.device(device):
            self.batches = [torch.zeros(shape, dtype=dtype) for shape in shapes]
            self.learning_rates = torch.zeros(recipe.block_steps)
            self.learning_rate = torch.zeros(())
            self.losses = torch.zeros(block_shape[:2], dtype=dtype)
            self.step_index = torch.zeros(1, dtype=torch.long)
        self.optimizer = build_optimizer(recipe.optimizer, self.params, self.learning_rate)
        self.loss_function: LossFunction = self._compute_losses
        if compiled:
            self.loss_function = compile_loss(self._compute_losses, self.step_index)
        self.model.zero_grad()
        self.step = capture_cuda_graph(self._take_step) if device == "cuda" else self._take_step

    def load(self, features: Array, targets: Array, row_weights: Array) -> None:
        arrays = features, deduplicate_targets(targets), row_weights
        self.data = [torch.from_numpy(array).to(self.device) for array in arrays]

    def reset(self, weights: Weights) -> None:
        for param, tensor in zip(self.params, weights, strict=True):
            param.detach().copy_(torch.from_numpy(tensor).reshape(param.shape))
            for moment in self.optimizer.state[param].values():
                moment.zero_()
        torch.get_device_module(self.device).synchronize()

    def run(self, rows: Array, rates: Array, steps: int) -> Array:
        self._set_matmul_precision()
        batches = self._gather_batches(torch.from_numpy(rows[:steps]).to(self.device).long())
        for buffer, array in zip(self.batches, batches, strict=True):
            buffer[:steps] = array
        self.learning_rates.copy_(torch.from_numpy(rates))
        self.step_index.zero_()
        for _ in range(steps):
            self.step()
        return self.losses[:steps].cpu().numpy().copy()

    def weights(self) -> Weights:
        pairs = zip(self.params, self.recipe.network.shapes, strict=True)
        return [param.numpy(force=True).reshape(-1, *shape).copy() for param, shape in pairs]

    def _set_matmul_precision(self) -> None:
        """The switch is global. Eager steps read it, Dynamo's guards and Inductor's cache key
        include it, and a CUDA graph keeps the kernels that it selected during the capture.
        """
        precision = self.recipe.matmul_precision
        torch.set_float32_matmul_precision(_PRECISION_SETTINGS[precision])
        if precision == "float32" and self.device == "cpu" and is_onednn_exact():
            torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]

    def _gather_batches(self, row_indices: Tensor) -> tuple[Tensor, ...]:
        features, targets, row_weights = self.data
        row_mask, row_indices = (row_indices != NO_ROW).to(features.dtype), row_indices.clamp(min=0)
        model_indices = torch.arange(self.recipe.stack, device=self.device)[:, None]
        sample_weights = normalize_sample_weights(row_weights[model_indices, row_indices], row_mask)
        return (
            features[row_indices],
            targets[model_indices % len(targets), row_indices],
            sample_weights,
        )

    def _compute_losses(self, step_index: Tensor) -> Tensor:
        """Return each model's loss on the batch at `step_index`."""
        features, targets, sample_weights = (
            buffer.index_select(0, step_index)[0] for buffer in self.batches
        )
        row_losses = compute_row_losses(self.recipe.loss, self.model(features), targets)
        return (row_losses * sample_weights).sum(-1)

    def _take_step(self) -> None:
        losses = self.loss_function(self.step_index)
        losses.sum().backward()  # type: ignore[no-untyped-call]
        self.learning_rate.copy_(self.learning_rates.index_select(0, self.step_index)[0])
        self.optimizer.step()
        for param in self.params:
            param.grad = None  # the next step then reuses memory that is still in cache
        self.losses.index_copy_(0, self.step_index, losses.detach()[None])
        self.step_index += 1


def compile_loss(loss_function: LossFunction, example_input: Tensor) -> LossFunction:
    """Compile `loss_function` and its gradient with Inductor. This calls it once."""
    compiled = torch.compile(loss_function, fullgraph=True, dynamic=False)
    try:
        compiled(example_input).sum().backward()  # type: ignore[no-untyped-call]
    except torch._dynamo.exc.ShortenTraceback as error:
        cause = getattr(error, "inner_exception", error)
        raise InputError(
            "PyTorch could not compile its step. Set TORCH_COMPILE_DISABLE=1 to run it uncompiled, "
            f"or fix this: {type(cause).__name__}: {' '.join(str(cause).split())}"
        ) from error
    return compiled


def capture_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Capture `step` as a CUDA graph, so that it costs one kernel launch. This calls it once."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    gc.collect()  # an older trainer's graph must not be freed during this capture
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def can_compile() -> bool:
    """Inductor's GPU kernels need Triton, which builds a launcher in C."""
    return (
        os.environ.get("TORCH_COMPILE_DISABLE") != "1"
        and find_spec("triton") is not None
        and torch.cuda.get_device_capability() >= (7, 0)
        and shutil.which(os.environ.get("CC", "gcc")) is not None
        and Path(sysconfig.get_path("include"), "Python.h").exists()
    )


@cache
def is_onednn_exact() -> bool:
    """MKL leaves AVX-512 unused on AMD processors, where oneDNN is up to twice as fast.

    PyTorch dispatches float32 products to oneDNN only if rounding to bfloat16 is allowed. oneDNN
    rounds only on Intel's AMX units; a probe product verifies that it does not round here.
    """
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if not has_avx512 or "AuthenticAMD" not in Path("/proc/cpuinfo").read_text():
        return False
    matmul_settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    matmul_settings.fp32_precision = "bf16"
    probe = torch.full((2, 128, 128), 1 + 2**-23)
    is_exact = torch.equal(probe @ torch.eye(128).repeat(2, 1, 1), probe)
    matmul_settings.fp32_precision = "ieee"
    return is_exact


class TorchBackend:
    cpu_stack = 16

    def __init__(self, device: DeviceChoice) -> None:
        self.device = choose_device(device, "PyTorch", has_gpu=torch.cuda.is_available())
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        # Each recipe is one more compilation of the same function.
        torch.compiler.config.recompile_limit = 256
        # On a CPU, compiling takes longer than a short study and saves a tenth of a step at most.
        self.compiled = self.device == "cuda" and can_compile()
        self.uses_onednn = self.device == "cpu" and is_onednn_exact()

    def trainer(self, recipe: Recipe) -> TorchTrainer:
        # Float64 is used by parity checks, which take less time than a compilation.
        return TorchTrainer(recipe, self.device, self.compiled and recipe.precision == "float32")

    def native_weights(self, network: Network, seed: int) -> Weights:
        torch.manual_seed(seed)
        layers = (nn.Linear(*shape) for shape in network.layers)
        return [tensor.detach().numpy().T for layer in layers for tensor in layer.parameters()]

    def native_adam(self, rule: Adam) -> Adam:
        return replace(rule, epsilon=signature(torch.optim.Adam).parameters["eps"].default)

    def native_matmul_precision(self) -> MatmulPrecision:
        return "float32"

    def describe(self) -> dict[str, str]:
        loop = "Inductor" if self.compiled else "eager, oneDNN" if self.uses_onednn else "eager"
        return {"loop": loop, "torch": str(torch.__version__)}

    def gpu_name(self) -> str:
        return torch.cuda.get_device_name()

    def peak_gpu_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()
