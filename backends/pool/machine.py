"""The hardware and software that a run used, and how many models fit on it."""

import math
import os
import platform
import resource
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import loky
import proclimits
import psutil

from pzbench.backends import REFERENCE, load_backend
from pzbench.backends.environment_variables import VariableReport, sanitize_environment
from pzbench.backends.pool.cores import count_allowed_cores
from pzbench.backends.pool.provenance import get_commit
from pzbench.common.backend import Device, DeviceChoice, MatmulPrecision, Recipe
from pzbench.common.settings import SharedSpec
from pzbench.common.stored import FrozenModel
from pzbench.common.training.overrides import resolve_matmul_precision

MAX_GPU_STACK = 128
_PAPER_WEIGHT_COUNT, _PAPER_BATCH_SIZE = 66_000, 32
# A worker with its framework imported and its loops compiled.
_WORKER_BYTES = 800e6
_NO_DEVICES_EXIT_CODE = 6  # of nvidia-smi


class Environment(FrozenModel):
    """Names no host and no user, so that records can be published."""

    device: Device
    cpu: str
    cores: int
    gpu: str | None
    driver: str | None
    system: str
    software: dict[str, str]  # versions, and pzbench's commit if that is known
    matmul_precision: MatmulPrecision = "float32"  # as measured on the device

    @property
    def hardware(self) -> str:
        return self.gpu or self.cpu


class Capacity(FrozenModel):
    environment: Environment
    cpu_stack: int
    host_bytes: int
    gpu_bytes: int | None
    ignored_variables: list[str]
    unused_gpu: str | None  # a GPU's model or driver error, if "auto" fell back to the CPU


@cache
def measure_capacity(backend_name: str, device: DeviceChoice) -> Capacity:
    """Imports the framework, so call it in a worker."""
    backend = load_backend(backend_name, device)
    on_gpu = backend.device == "cuda"
    is_framework = backend_name != REFERENCE
    driver, gpu_bytes = _query_driver_and_memory() if on_gpu else (None, None)
    fell_back = is_framework and device == "auto" and not on_gpu
    variables = sanitize_environment() if is_framework else VariableReport([], {})
    libraries = {name: version(name) for name in ("pzbench", "numpy")}
    if commit_id := get_commit():
        libraries["pzbench commit"] = commit_id
    environment = Environment(
        device=backend.device,
        cpu=_read_cpu_name(),
        cores=min(loky.cpu_count(only_physical_cores=True), count_allowed_cores()),
        gpu=backend.gpu_name() if on_gpu else None,
        driver=driver,
        system=f"{platform.system()} {platform.machine()}",
        software={
            "python": platform.python_version(),
            **libraries,
            **backend.describe(),
            **variables.kept_digests,
        },
    )
    return Capacity(
        environment=environment,
        cpu_stack=backend.cpu_stack,
        host_bytes=_get_host_memory_limit(),
        gpu_bytes=gpu_bytes,
        ignored_variables=variables.ignored_names,
        unused_gpu=_describe_unused_gpu() if fell_back else None,
    )


def measure_environment(backend_name: str, device: DeviceChoice, spec: SharedSpec) -> Environment:
    """Include the matmul precision that `spec` results in. Call it in a worker."""
    precision = resolve_matmul_precision(load_backend(backend_name, device), spec)
    environment = measure_capacity(backend_name, device).environment
    return environment.model_copy(update={"matmul_precision": precision})


def estimate_model_bytes(recipe: Recipe, row_count: int) -> int:
    """Weights with their gradients and moments, and the arrays that a model keeps per row."""
    item_bytes = 8 if recipe.precision == "float64" else 4
    network = recipe.network
    activations = 3 * recipe.batch * network.width * network.depth
    return item_bytes * (
        8 * network.multiplications + activations + row_count * (8 + 3 * network.outputs)
    )


def estimate_step_cost(recipe: Recipe) -> float:
    """The paper's step costs 1. A smaller batch saves little, as the weights fill the cache."""
    return (
        recipe.network.multiplications
        / _PAPER_WEIGHT_COUNT
        * max(1, recipe.batch / _PAPER_BATCH_SIZE)
    )


def count_workers(machine: Capacity, model_count: int, data_bytes: int) -> int:
    """One process for a GPU; for a CPU, one per core that memory allows."""
    if machine.environment.device == "cuda":
        return 1
    memory_limited_count = int(0.5 * machine.host_bytes / (_WORKER_BYTES + data_bytes))
    return max(1, min(machine.environment.cores, model_count, memory_limited_count))


def choose_stack_size(
    machine: Capacity,
    model_count: int,
    worker_count: int,
    bytes_per_model: int,
    step_cost: float = 1,
) -> int:
    """Return the fastest stack size that fits in memory, for networks of cost `step_cost`.

    Rounding can depend on it, so it follows from total memory and never from what is free now.
    """
    on_gpu = machine.environment.device == "cuda"
    available_bytes = min(machine.host_bytes / worker_count, machine.gpu_bytes or math.inf)
    # On a CPU, smaller steps amortise their overhead better, and larger ones overflow the cache.
    scaled_cpu_stack = round(machine.cpu_stack * min(4, 1 / step_cost))
    optimal_stack = MAX_GPU_STACK if on_gpu else max(1, scaled_cpu_stack)
    max_stack = max(1, min(optimal_stack, int(0.25 * available_bytes / bytes_per_model)))

    def estimate_duration(stack: int) -> float:
        # A step has a fixed cost besides its models: a tenth of a full stack, or more on a GPU.
        return math.ceil(model_count / (worker_count * stack)) * (stack + optimal_stack / 10)

    return min(range(1, max_stack + 1), key=estimate_duration)


def get_peak_host_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def _read_cpu_name() -> str:
    with suppress(OSError, KeyError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        fields = (line.partition(":") for line in lines)
        info = {key.strip(): value.strip() for key, _, value in fields}
        # Virtual machines often give one name to several generations.
        return f"{info['model name']} (family {info['cpu family']}, model {info['model']})"
    return platform.processor() or platform.machine()


def _get_host_memory_limit() -> int:
    """The minimum of physical memory, the cgroups' limits, RLIMIT_RSS and SLURM's allocation."""
    budget = proclimits.get_memory_budget()
    # Linux does not enforce RLIMIT_RSS, but batch systems state a job's allocation in it.
    rss_limit, _ = resource.getrlimit(resource.RLIMIT_RSS)
    limits = psutil.virtual_memory().total, budget.limit if budget else 0, rss_limit
    return min(limit for limit in (*limits, _get_slurm_memory_bytes()) if limit > 0)


def _get_slurm_memory_bytes() -> int:
    """The job's allocation on this node, or 0. Some sites enforce it by polling, with no cgroup."""
    megabytes_per_node = _read_integer_variable("SLURM_MEM_PER_NODE")
    megabytes_per_cpu = _read_integer_variable("SLURM_MEM_PER_CPU")
    cpu_count = _read_integer_variable("SLURM_CPUS_ON_NODE")
    return (megabytes_per_node or megabytes_per_cpu * cpu_count) * 2**20


def _read_integer_variable(name: str) -> int:
    """Return the environment variable `name`, or 0 if it is unset or not a decimal integer."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _query_driver_and_memory() -> tuple[str | None, int | None]:
    with suppress(IndexError, ValueError, OSError, subprocess.SubprocessError):
        gpus = [line.split(", ") for line in _query_gpus("driver_version,memory.total")]
        return gpus[0][0], min(int(mebibytes) for _, mebibytes in gpus) * 2**20
    return None, None


def _describe_unused_gpu() -> str | None:
    """Return the first GPU's model, or the driver's error. None if the machine has no GPU."""
    try:
        return next(iter(_query_gpus("name")), None)
    except FileNotFoundError:
        return None
    except subprocess.CalledProcessError as error:
        if error.returncode == _NO_DEVICES_EXIT_CODE:
            return None
        cause = " ".join(f"{error.stdout} {error.stderr}".split())[:200]
        return f"nvidia-smi fails with code {error.returncode}: {cause}"
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nvidia-smi fails: {error}"


def _query_gpus(fields: str) -> list[str]:
    """One line of comma-separated `fields` for each GPU that the driver reports."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    result = subprocess.run(command, capture_output=True, errors="replace", timeout=30, check=True)
    return result.stdout.splitlines()
