"""What one arm of a comparison ran on. Runs of different configurations are not averaged."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Self

from pzbench.backends import REFERENCE, get_packages
from pzbench.backends.pool.machine import Environment
from pzbench.common.backend import Device, MatmulPrecision

POOLING_OPTION = "--pool-configurations"
# Keys of `Environment.software` that do not identify the framework.
_HOST_KEYS = {"python", "pzbench", "pzbench commit", "numpy", "loop"}


@dataclass(frozen=True)
class Configuration:
    """The CPU model is left out, so that a cluster's different CPUs can share a study."""

    backend: str
    device: Device
    gpu: str | None
    # (library, version) pairs, and (name, digest) for each variable that PZBENCH_KEEP_ENV kept.
    versions: tuple[tuple[str, str], ...]
    matmul_precision: MatmulPrecision = "float32"

    @classmethod
    def from_environment(cls, backend: str, environment: Environment) -> Self:
        ignored_keys = _HOST_KEYS - {"numpy"} if backend == REFERENCE else _HOST_KEYS
        # Records of format 2 have no jaxlib, whose version normally equals JAX's.
        if environment.software.get("jaxlib") == environment.software.get("jax"):
            ignored_keys = ignored_keys | {"jaxlib"}
        versions = (
            # A build tag, as in 2.14.1+cu126, names GPU libraries, which a CPU does not use.
            (name, version.partition("+")[0] if environment.device == "cpu" else version)
            for name, version in environment.software.items()
            if name not in ignored_keys
        )
        # The framework itself comes first, since a label shows the first version that differs.
        framework = get_packages(backend)[:1]
        ordered = sorted(versions, key=lambda item: (item[0] not in framework, item))
        precision = environment.matmul_precision
        return cls(backend, environment.device, environment.gpu, tuple(ordered), precision)

    def compute_digest(self) -> str:
        fields = asdict(self)
        if self.matmul_precision == "float32":  # stored file names have digests without it
            del fields["matmul_precision"]
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:8]

    def format_versions(self) -> str:
        return ", ".join(map(" ".join, self.versions))

    def format_matmul_precision(self) -> str:
        is_emulated = self.backend == REFERENCE and self.matmul_precision != "float32"
        return f"emulated {self.matmul_precision}" if is_emulated else self.matmul_precision

    def __str__(self) -> str:
        text = f"{self.format_versions() or self.backend} on {self.gpu or self.device}"
        is_reduced = self.matmul_precision != "float32"
        return f"{text} in {self.format_matmul_precision()}" if is_reduced else text


def format_configurations(configurations: Iterable[Configuration]) -> str:
    return "; ".join(sorted(set(map(str, configurations))))
