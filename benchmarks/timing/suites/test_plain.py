"""Wall-clock step times of the baseline loops, which do not use pzbench's backends."""

import time
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial

import loky
import pytest

from pzbench.benchmarks.timing import SWEEP_MODEL_COUNTS, timed_jobs
from pzbench.benchmarks.timing.step_timer import mark_step_group, time_steps

# (loop, whether it trains the sweep's models at once)
BASELINE_LOOPS = {
    "torch": [("paper", False), ("stacked", True)],
    "tf": [("fit", False), ("fit-tuned", False)],
    "jax": [("scan", False), ("scan", True)],
}
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "PJRT_NPROC",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


def pytest_generate_tests(metafunc):
    backend, device = map(metafunc.config.getoption, ("--backend", "--device"))
    loops = BASELINE_LOOPS.get(backend, [])
    names = [loop + ("-all-models" if together else "") for loop, together in loops]
    metafunc.parametrize("models", SWEEP_MODEL_COUNTS[device][:1])
    metafunc.parametrize(("loop", "together"), loops, ids=names)
    process_modes = {"one-process": False} | ({"process-per-core": True} if device == "cpu" else {})
    metafunc.parametrize(
        "per_core", list(process_modes.values()), ids=list(process_modes), scope="module"
    )


@pytest.fixture(scope="module")
def executors(machine, device, per_core):
    environment = dict.fromkeys(THREAD_VARIABLES if per_core else [], "1") | {
        "KERAS_BACKEND": "tensorflow"
    }
    environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} if device == "cpu" else {}
    with ExitStack() as stack:
        yield [
            stack.enter_context(loky.ProcessPoolExecutor(1, env=environment))
            for _ in range(
                min(machine.environment.cores, *SWEEP_MODEL_COUNTS["cpu"]) if per_core else 1
            )
        ]


@mark_step_group("plain loops")
def test_plain(benchmark, backend_name, device, executors, loop, together, models):
    models_per_process, step_count = (models // len(executors), 200) if together else (1, 500)
    job = partial(
        timed_jobs.run_baseline_epoch, backend_name, loop, device, models_per_process, step_count
    )

    def run_epochs():
        start_time = time.perf_counter()
        for future in wait([executor.submit(job) for executor in executors]).done:
            future.result()
        return time.perf_counter() - start_time

    time_steps(benchmark, run_epochs, len(executors) * models_per_process * step_count)
