"""The interface of a worker pool, which local processes and a Dask cluster both implement."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from functools import partial
from typing import Protocol, Self

from pzbench.backends import load_backend
from pzbench.backends.environment_variables import KEEP_VARIABLE
from pzbench.backends.pool.configuration import Configuration
from pzbench.backends.pool.machine import measure_capacity, measure_environment
from pzbench.common.backend import DeviceChoice
from pzbench.common.errors import is_out_of_memory
from pzbench.common.settings import SharedSpec
from pzbench.common.terminal import ProgressCallback, ignore_progress, log_info, show_progress

type Job[T] = Callable[[ProgressCallback], T]

POLL_SECONDS = 0.5
# Trainers are cached per process, and a Dask worker may have several threads.
_JOB_LOCK = threading.Lock()


class SharedProgress(Protocol):
    """A job's completed fraction, which its worker sets and the main process reads."""

    def set(self, value: float) -> object: ...

    def get(self) -> float: ...


class Pool(ABC):
    """Workers for one backend. `machine` describes the first worker's machine."""

    def start(self, backend: str, device: DeviceChoice) -> Self:
        self.backend = backend
        self.machine = self.submit(measure_capacity, backend, device).result()
        self.configuration = Configuration.from_environment(backend, self.machine.environment)
        self.backend_loader = partial(load_backend, backend, self.machine.environment.device)
        if ignored_names := self.machine.ignored_variables:
            log_info(
                f"{backend}: ignoring {', '.join(ignored_names)}, which could change the "
                f"arithmetic. To apply a variable, list its name in {KEEP_VARIABLE}."
            )
        if unused_gpu := self.machine.unused_gpu:
            log_info(
                f"Warning: {backend} fell back to the CPU, although this machine has a GPU "
                f"or its driver ({unused_gpu}). Check CUDA_VISIBLE_DEVICES, and that the framework "
                "is a CUDA build that the driver supports. "
                "Set the device to cpu to silence this warning."
            )
        return self

    def record_matmul_precision(self, spec: SharedSpec) -> None:
        """Put the precision that `spec` results in into `machine` and `configuration`.

        Raises:
            InputError: If the device ignores `spec.matmul_precision`.
        """
        device = self.machine.environment.device
        environment = self.submit(measure_environment, self.backend, device, spec).result()
        self.machine = self.machine.model_copy(update={"environment": environment})
        self.configuration = Configuration.from_environment(self.backend, environment)

    @abstractmethod
    def submit[T](self, function: Callable[..., T], *arguments: object) -> Future[T]: ...

    @abstractmethod
    def create_shared_progress(self) -> SharedProgress: ...

    @abstractmethod
    def resize(self, model_count: int, data_bytes: int = 0) -> int:
        """Start the workers for `model_count` models, and return the worker count."""

    def run_jobs[T](
        self, label: str, jobs: Sequence[Job[T]], on_result: Callable[[T], object] | None = None
    ) -> list[T]:
        """Return the results in completion order, or pass each to `on_result` and return none."""
        results: list[T] = []
        handle_result = on_result or results.append
        pending: dict[Future[T], SharedProgress] = {}
        for job in jobs:
            job_progress = self.create_shared_progress()
            pending[self.submit(_run_job, job, job_progress)] = job_progress
        with show_progress(label) if label else nullcontext(ignore_progress) as progress:
            while pending:
                for future in wait(pending, POLL_SECONDS, FIRST_COMPLETED).done:
                    del pending[future]
                    handle_result(future.result())
                remaining_jobs = sum(1 - job_progress.get() for job_progress in pending.values())
                progress(1 - remaining_jobs / len(jobs))
        return results


def _run_job[T](job: Job[T], shared_progress: SharedProgress) -> T:
    last_report_time = 0.0

    def report_progress(fraction: float) -> None:
        nonlocal last_report_time
        if time.monotonic() - last_report_time > POLL_SECONDS:
            last_report_time = time.monotonic()
            shared_progress.set(fraction)

    try:
        with _JOB_LOCK:
            return job(report_progress)
    except Exception as error:
        # Unpickling a framework's exception class would import that framework in the main process.
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from None
        raise
