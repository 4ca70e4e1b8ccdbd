"""The reference's results on disk, so that each framework's parity check need not recompute them.

Every file is disposable: one that is absent, damaged or cannot be written is computed again.
"""

import hashlib
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from platformdirs import user_cache_path

from pzbench import common
from pzbench.backends import reference
from pzbench.backends.pool.machine import Environment
from pzbench.benchmarks.study import parity_cases
from pzbench.benchmarks.study.parity_cases import ReferenceJob
from pzbench.common.errors import InputError
from pzbench.common.files import write_atomically
from pzbench.common.network import Weights
from pzbench.common.temporary_files import remove_orphaned_files
from pzbench.common.training.loop import TrainingResult

MAX_CACHE_BYTES = 256 * 2**20
_FINAL_STEP = 0  # the key of the final weights, among the snapshots' steps


class ReferenceCache:
    """A file's name is a digest of the job, the source code, NumPy's version and the CPU."""

    def __init__(self, environment: Environment) -> None:
        self.directory = user_cache_path("pzbench") / "parity"
        self._context = _compute_source_digest(), environment.software["numpy"], environment.cpu

    def load(self, job: ReferenceJob) -> list[TrainingResult] | None:
        """The results have only their weights and snapshots."""
        weights_by_run: dict[int, dict[int, Weights]] = defaultdict(lambda: defaultdict(list))
        try:
            with self._get_path(job).open("rb") as stream, np.load(stream) as archive:
                for name, tensor in archive.items():
                    run_index, step, _ = map(int, name.split("-"))
                    weights_by_run[run_index][step].append(tensor)
        except (OSError, ValueError, EOFError, BadZipFile):
            return None
        return [
            TrainingResult(0, np.empty(0), snapshots.pop(_FINAL_STEP), dict(snapshots))
            for snapshots in weights_by_run.values()
        ]

    def save(self, job: ReferenceJob, results: list[TrainingResult]) -> None:
        tensors = {
            f"{run_index}-{step}-{tensor_index}": tensor
            for run_index, result in enumerate(results)
            for step, weights in {_FINAL_STEP: result.weights, **result.snapshots}.items()
            for tensor_index, tensor in enumerate(weights)
        }
        with suppress(OSError, InputError):
            self.directory.mkdir(parents=True, exist_ok=True)
            with (
                write_atomically(self._get_path(job), flush=False) as path,
                path.open("wb") as file,
            ):
                np.savez(file, allow_pickle=False, **tensors)
            self._evict_oldest_files()

    def _get_path(self, job: ReferenceJob) -> Path:
        digest = hashlib.sha256(repr((job, self._context)).encode()).hexdigest()
        return self.directory / f"reference-{digest[:32]}.npz"

    def _evict_oldest_files(self) -> None:
        remove_orphaned_files(self.directory)
        statuses = {path: path.stat() for path in self.directory.glob("reference-*.npz")}
        total_bytes = 0
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
            total_bytes += statuses[path].st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()


@cache
def _compute_source_digest() -> str:
    paths = [
        Path(reference.__file__),
        Path(parity_cases.__file__),
        *sorted(Path(common.__file__).parent.rglob("*.py")),
    ]
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()
