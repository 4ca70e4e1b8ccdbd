"""A Dask cluster as a pool of workers."""

import operator
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from pzbench.backends import REFERENCE, is_installed
from pzbench.backends.pool.base import Pool, SharedProgress
from pzbench.backends.pool.configuration import Configuration
from pzbench.backends.pool.machine import measure_capacity
from pzbench.common.backend import DeviceChoice
from pzbench.common.errors import InputError, WorkerError

# In a worker's process: the one framework that it may load.
_claimed_backend: dict[str, str] = {}


def _claim_backend(backend: str) -> bool:
    if backend == REFERENCE:
        return True
    return is_installed(backend) and _claimed_backend.setdefault("backend", backend) == backend


def _get_resource_name(backend: str) -> str:
    return f"pzbench-{backend}"


def _create_resource_plugin(backend: str) -> Any:
    """Dask runs the plugin on each worker, including those that restart or join later."""
    from distributed import Status, WorkerPlugin

    class BackendResourcePlugin(WorkerPlugin):
        async def setup(self, worker: Any) -> None:
            if _claim_backend(backend):
                await worker.set_resources(**{_get_resource_name(backend): 1})
                if worker.status == Status.running:
                    # The scheduler reschedules waiting jobs only when a worker resumes.
                    worker.status = Status.paused
                    worker.status = Status.running

    return BackendResourcePlugin()


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Any]:
    try:
        import distributed
    except ImportError:
        raise InputError(
            "`scheduler` needs Dask. Install pzbench with its dask extra: "
            "pip install '.[dask]' in a clone."
        ) from None
    dask: Any = distributed
    try:
        client = dask.Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Use the form tcp://HOST:PORT."
        ) from error
    with client, warnings.catch_warnings():
        # Each job includes its data on purpose: scattered data are lost if their worker dies.
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            yield client
        except dask.KilledWorker as error:
            raise WorkerError(
                "Several Dask workers died on the same job, most often for lack of memory. "
                "Raise their --memory-limit and run the command again."
            ) from error
        except (OSError, CancelledError) as error:
            if client.status == "running" and not isinstance(error, dask.comm.CommClosedError):
                raise
            raise WorkerError(
                f"The scheduler at {address} went away. Finished seeds are kept: run the command "
                "again when it is back."
            ) from error


def _call_in_configuration[T](
    expected: Configuration, device: DeviceChoice, function: Callable[..., T], *arguments: object
) -> T:
    """Checked for each job, since workers can join or restart during a sweep."""
    environment = measure_capacity(expected.backend, device).environment
    if (actual := Configuration.from_environment(expected.backend, environment)) != expected:
        raise InputError(
            f"The cluster's workers differ in configuration: one has {expected}, and another "
            f"{actual}. Start workers with equal versions and devices, or add "
            "`pool_configurations=True`."
        )
    return function(*arguments)


class ClusterPool(Pool):
    def __init__(self, client: Any, backend: str, pool_configurations: bool) -> None:
        self.client, self.pool_configurations = client, pool_configurations
        self.call_job: Callable[..., Any] = operator.call
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        self.worker_count = sum(
            _get_resource_name(backend) in worker["resources"] for worker in workers
        )
        if not self.worker_count:
            raise InputError(
                f"None of the cluster's {len(workers)} workers can run {backend}. A worker needs "
                "pzbench and that framework, and loads only one per process: start or restart "
                "some in such an environment."
            )
        # A worker has one unit of the resource, so it takes one job at a time.
        self.executor = client.get_executor(resources={_get_resource_name(backend): 1}, pure=False)

    def start(self, backend: str, device: DeviceChoice) -> Self:
        super().start(backend, device)
        if not self.pool_configurations:
            self.call_job = partial(_call_in_configuration, self.configuration, device)
        return self

    def submit[T](self, function: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = self.executor.submit(self.call_job, function, *arguments)
        return future

    def create_shared_progress(self) -> SharedProgress:
        import distributed

        dask: Any = distributed
        variable: SharedProgress = dask.Variable(client=self.client)
        variable.set(0.0)
        return variable

    def resize(self, model_count: int, data_bytes: int = 0) -> int:
        return min(model_count, self.worker_count)


@contextmanager
def open_cluster_pool(
    address: str, backend: str, pool_configurations: bool
) -> Iterator[ClusterPool]:
    with connect_to_scheduler(address) as client:
        plugin_name = f"{_get_resource_name(backend)}-{client.id}"
        client.register_plugin(_create_resource_plugin(backend), plugin_name)
        try:
            yield ClusterPool(client, backend, pool_configurations)
        finally:
            if client.status == "running":
                client.unregister_worker_plugin(plugin_name)
