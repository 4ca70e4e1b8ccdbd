"""The cases that share workers and their compiled loops: parity, the study, and step times.

Step times are on the training clock; lower is better. Other modules' tests start workers
of their own, which would stop the shared ones.
"""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import attrgetter

import pytest

from pzbench.backends.pool.base import Pool
from pzbench.backends.pool.machine import (
    choose_stack_size,
    estimate_model_bytes,
    estimate_step_cost,
)
from pzbench.backends.pool.workers import open_pool
from pzbench.benchmarks.study import sweep
from pzbench.benchmarks.study.parity import check_parity
from pzbench.benchmarks.study.records import Study
from pzbench.benchmarks.timing import SWEEP_MODEL_COUNTS, timed_jobs
from pzbench.benchmarks.timing.step_timer import mark_step_group, time_steps
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import load_catalog
from pzbench.common.galaxies.dataset import prepare_dataset
from pzbench.common.methods.registry import build_training_configs
from pzbench.common.spec_files import load_spec, override_spec

CPU_STEPS, GPU_STEPS = 512, 1024  # a round of about a second
SHAPES = {
    "3-bands": (3, {}),
    "30-bands": (30, {}),
    "width-64": (5, {"classifier.width": 64}),
    "width-512": (5, {"classifier.width": 512}),
}


def pytest_generate_tests(metafunc):
    if "models" in metafunc.fixturenames:
        metafunc.parametrize("models", SWEEP_MODEL_COUNTS[metafunc.config.getoption("--device")])


def get_recipe(network, band_count=5, settings=None, spec="paper"):
    return build_training_configs(load_spec(spec, settings), band_count)[network][0]


@pytest.fixture(scope="module")
def pool_holder():
    """Holds the open pool and the `ExitStack` that closes it."""
    with ExitStack() as exit_stack:
        yield {"exit_stack": exit_stack}


@pytest.fixture
def pool(request, pool_holder, backend_name, device, suite_results, matmul_flops):
    """Shared, so that the framework is imported once. It is reopened after a failed case."""
    if "pool" not in pool_holder:
        pool_holder["pool"] = pool_holder["exit_stack"].enter_context(
            open_pool(backend_name, device, model_count=2)
        )
        suite_results.machine = pool_holder["pool"].machine
    yield pool_holder["pool"]
    if request.node.name in suite_results.failures:
        del pool_holder["pool"]
        pool_holder["exit_stack"].close()


def choose_recipe_parallelism(pool: Pool, recipe, model_count):
    """Return the worker count and stack size that a sweep would use."""
    worker_count = min(model_count, pool.resize(max(model_count, 2)))
    costs = estimate_model_bytes(recipe, 0), estimate_step_cost(recipe)
    return worker_count, choose_stack_size(pool.machine, model_count, worker_count, *costs)


@pytest.fixture
def time_training(benchmark, pool: Pool, device, matmul_flops):
    def time_recipe(recipe, model_count):
        worker_count, stack_size = choose_recipe_parallelism(pool, recipe, model_count)
        if device == "cpu":
            step_count = round(CPU_STEPS / max(1, estimate_step_cost(recipe))) * (
                4 if model_count == 1 else 1
            )
        else:
            step_count = max(GPU_STEPS, 4 * recipe.block_steps)
        job = partial(
            timed_jobs.train_stack,
            pool.backend_loader,
            replace(recipe, stack=stack_size),
            step_count,
        )
        jobs = [job] * math.ceil(model_count / stack_size)

        def run_round():
            worker_seconds = sum(result["train_seconds"] for result in pool.run_jobs("", jobs))
            return worker_seconds / min(worker_count, len(jobs))

        time_steps(benchmark, run_round, model_count * step_count)
        info = benchmark.extra_info
        info.update(workers=worker_count, stack=stack_size)
        if device == "cpu":
            # A step is three products per layer: forward, and two for the gradients.
            operations = 6 * recipe.batch * recipe.network.multiplications
            cores = pool.machine.environment.cores / worker_count
            info["us_at_matrix_limit"] = 1e6 * operations * cores / matmul_flops

    return time_recipe


@pytest.fixture(scope="module")
def steady_study(device):
    """The study and its dataset. A GPU's host may have no network: records name the catalog."""
    spec = load_spec("steady", {"device": device})
    try:
        catalog = load_catalog(spec.catalog)
    except InputError:
        spec = override_spec(spec, {"catalog.name": "mock"})
        catalog = load_catalog(spec.catalog)
    dataset = prepare_dataset(catalog, spec)
    return Study.from_dataset(spec, catalog, dataset), dataset


@pytest.fixture
def time_parity(benchmark, pool, suite_results):
    def time_check(spec, stack_size, study_id=None):
        parity = benchmark.pedantic(check_parity, (pool, spec, 5, {stack_size}))
        suite_results.parity.append(parity.model_copy(update={"study": study_id}))
        assert parity.passed, "it does not do the reference's arithmetic: see `pzbench parity`"

    return time_check


@pytest.mark.benchmark(group="parity")
def test_parity(time_parity, pool, steady_study):
    """Of the steady networks in the study's stack, so that the study reuses the compiled loops."""
    study, dataset = steady_study
    _, stack_size = sweep.choose_parallelism(pool, study.spec, dataset, study.spec.seeds)
    time_parity(study.spec, stack_size, study.id)


@pytest.mark.benchmark(group="study")
def test_study(benchmark, pool: Pool, suite_results, steady_study):
    """Train and evaluate the seeds of `pzbench run --spec steady`."""
    study, dataset = steady_study
    parallelism = sweep.choose_parallelism(pool, study.spec, dataset, study.spec.seeds)
    jobs = sweep.build_seed_jobs(pool, study, dataset, study.spec.seed_range, *parallelism)
    runs = chain.from_iterable(benchmark.pedantic(pool.run_jobs, ("", jobs)))
    suite_results.records = sorted(runs, key=attrgetter("seed"))
    assert [run.failure for run in suite_results.records] == [None] * study.spec.seeds


@pytest.mark.benchmark(group="sweep parity")
def test_sweep_parity(time_parity, pool, device):
    """Of the paper's networks in the first sweep's stack, whose loops that sweep reuses."""
    _, stack_size = choose_recipe_parallelism(
        pool, get_recipe("classifier"), SWEEP_MODEL_COUNTS[device][0]
    )
    time_parity(load_spec("paper"), stack_size)


@mark_step_group("sweep")
@pytest.mark.parametrize("network", ["regressor", "classifier"])
def test_sweep(time_training, network, models):
    time_training(get_recipe(network), models)


@mark_step_group("steady sweep")
def test_steady_sweep(time_training, models):
    """Its two networks differ only in their losses."""
    time_training(get_recipe("regressor", spec="steady"), models)


@mark_step_group("one model alone")
@pytest.mark.parametrize("network", ["regressor", "classifier"])
def test_alone(time_training, network):
    time_training(get_recipe(network), 1)


@mark_step_group("other shapes")
@pytest.mark.parametrize("shape", SHAPES)
def test_shape(time_training, shape, models, device):
    if device == "cuda":
        pytest.skip("each shape is another compilation, which on a GPU outlasts its steps")
    time_training(get_recipe("classifier", *SHAPES[shape]), models)
