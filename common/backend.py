"""What a framework must provide. A backend knows networks and arrays, and nothing of galaxies."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal, Protocol

from pzbench.common.arrays import Array
from pzbench.common.network import Network, Weights

type Device = Literal["cpu", "cuda"]
type DeviceChoice = Literal["auto", "cpu", "cuda"]
type Loss = Literal["mse", "mae", "bce", "cross_entropy"]
type Precision = Literal["float32", "float64"]
type MatmulPrecision = Literal["float32", "tf32", "bfloat16"]

# Returns the backend. It is picklable, so that only the worker that calls it imports the framework.
type BackendLoader = Callable[[], "Backend"]

NO_ROW = -1
MANTISSA_BITS: dict[MatmulPrecision, int] = {"float32": 23, "tf32": 10, "bfloat16": 7}


@dataclass(frozen=True)
class Sgd:
    """v = momentum v + g;  w = w - rate v."""

    momentum: float


@dataclass(frozen=True)
class Adam:
    """m = beta1 m + (1 - beta1) g;  v = beta2 v + (1 - beta2) g^2;  at step t = 1, 2, ...

    w = w - rate (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + epsilon) + weight_decay w)

    Biases decay as kernels do.
    With `early_epsilon`, as in Keras, it is added before v's correction, which amounts to
    epsilon / sqrt(1 - beta2^t). Only a backend whose `native_adam` asks for that is given it.
    """

    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float = 0.0
    early_epsilon: bool = False


@dataclass(frozen=True)
class Recipe:
    """Everything that a compiled training loop is specialised to.

    A batch's loss is sum(row weight x row loss) / rows in the batch, where the row loss is, summed
    over outputs o and targets y: (o - y)^2, |o - y|, softplus(o) - o y, or -y log softmax(o).

    A `matmul_precision` below float32 rounds both operands of each matrix product, forward and
    backward, and nothing else. A backend passes it to its framework's switch and need not check
    the device: pzbench measures the trainer's precision, and refuses it if that differs.
    """

    network: Network
    loss: Loss
    optimizer: Sgd | Adam
    batch: int
    precision: Precision
    stack: int = 1
    matmul_precision: MatmulPrecision = "float32"

    @property
    def block_steps(self) -> int:
        """Steps per call: enough to hide the call, few enough to hold the block's rows."""
        values = self.stack * self.batch * (self.network.inputs + self.network.outputs)
        return max(32, min(1024, 2**15 // self.batch, 2**24 // values) // 32 * 32)


class Trainer(Protocol):
    """Trains `recipe.stack` independent models in lockstep.

    Data and weights come in `recipe.precision`, row numbers as int32 and rates as float32.
    """

    def load(self, features: Array, targets: Array, row_weights: Array) -> None:
        """Put (rows, inputs), (stack, rows, outputs) and (stack, rows) arrays on the device.

        If all models have the same targets, those come as one array with a first stride of 0.
        """

    def reset(self, weights: Weights) -> None:
        """Start afresh from stacked `weights`, without recompiling."""

    def run(self, rows: Array, rates: Array, steps: int) -> Array:
        """Take the first `steps` steps of a block, wait for them, and return their losses.

        `rows` is (block_steps, stack, batch), padded with NO_ROW; `rates` is (block_steps,); the
        losses are (steps, stack). A model whose batch is empty has finished: the caller has its
        weights already, and ignores what becomes of them.
        """

    def weights(self) -> Weights:
        """A copy of the stacked weights."""


class Backend(Hashable, Protocol):
    """Constructed once per process, with a `DeviceChoice` as its one argument.

    If that is "cuda" and it has no GPU, it may raise, or set `device` to "cpu": either is reported.
    """

    device: Device
    # Networks of the paper's size that a CPU core trains fastest at once: more share a step's
    # overhead, but crowd the cache.
    cpu_stack: int

    def trainer(self, recipe: Recipe) -> Trainer: ...

    def native_weights(self, network: Network, seed: int) -> Weights:
        """Float32, as the framework's dense layers draw them by default."""

    def native_adam(self, rule: Adam) -> Adam:
        """`rule` with the epsilon of the framework's default Adam."""

    def native_matmul_precision(self) -> MatmulPrecision:
        """The lowest precision that the framework's defaults allow, whatever the device.

        Optional: without it, the spec key `native.matmul_precision` is refused.
        """

    def describe(self) -> dict[str, str]:
        """Library versions, and how the loop is compiled, under any keys. Records keep them."""

    def gpu_name(self) -> str:
        """This and `peak_gpu_bytes` are called only on a GPU."""

    def peak_gpu_bytes(self) -> int: ...
