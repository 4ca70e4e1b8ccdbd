"""One training loop per framework, each imported only in the process that trains with it."""

from contextlib import nullcontext
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec

from pzbench.backends.environment_variables import sanitize_environment
from pzbench.backends.imports import pause_garbage_collection
from pzbench.common.arrays import Array
from pzbench.common.backend import Backend, Device, DeviceChoice
from pzbench.common.errors import InputError

REFERENCE = "numpy"
# What each built-in backend imports; fastest first.
_PACKAGES = {"jax": ["jax", "flax", "optax"], "tf": ["tensorflow", "keras"], "torch": ["torch"]}


def get_packages(name: str) -> list[str]:
    """Empty unless `name` is a built-in framework."""
    return _PACKAGES.get(name, [])


def is_installed(name: str) -> bool:
    return all(find_spec(package) for package in get_packages(name))


def get_default_backend() -> str:
    """The fastest installed framework, or else the NumPy reference."""
    return next(filter(is_installed, _PACKAGES), REFERENCE)


def check_backend_name(name: str) -> None:
    backend_names = entry_points(group="pzbench.backends").names
    if name not in backend_names:
        raise InputError(
            f"There is no backend {name!r}. Choose from {', '.join(sorted(backend_names))}."
        )


@cache
def load_backend(name: str, device: DeviceChoice) -> Backend:
    check_backend_name(name)
    if not is_installed(name):
        raise InputError(
            f"The {name} backend needs {', '.join(_PACKAGES[name])}. "
            f"Install pzbench with its {name} extra: pip install '.[{name}]' in a clone."
        )
    if name != REFERENCE:
        sanitize_environment()
    with pause_garbage_collection() if get_packages(name) else nullcontext():
        backend = _construct_backend(name, device)
    choose_device(device, name, has_gpu=backend.device == "cuda")
    return backend


def _construct_backend(name: str, device: DeviceChoice) -> Backend:
    backend_class = entry_points(group="pzbench.backends")[name].load()
    try:
        backend: Backend = backend_class(device)
    except Exception as error:
        if device != "cuda" or isinstance(error, InputError):
            raise
        raise _make_no_gpu_error(name, f" that it can use ({error})") from error
    return backend


def choose_device(choice: DeviceChoice, framework: str, has_gpu: bool) -> Device:
    if choice == "cuda" and not has_gpu:
        raise _make_no_gpu_error(framework)
    return "cuda" if has_gpu and choice != "cpu" else "cpu"


def _make_no_gpu_error(framework: str, cause: str = "") -> InputError:
    return InputError(
        f"`device` is cuda, but {framework} sees no CUDA GPU{cause}. Set `device` to cpu, or "
        "check the driver (nvidia-smi), CUDA_VISIBLE_DEVICES and that this is a CUDA build."
    )


def deduplicate_targets(targets: Array) -> Array:
    """Return one model's `targets` if the array is a zero-stride view over the stack."""
    return targets if targets.strides[0] else targets[:1]
