"""Whole jobs, each from the start of its workers."""

from functools import partial

import pytest

import pzbench
from pzbench.backends.pool.workers import open_pool
from pzbench.benchmarks.timing import timed_jobs
from pzbench.common.methods.registry import build_training_configs
from pzbench.common.spec_files import load_spec


@pytest.mark.benchmark(group="fit")
def test_fit(benchmark, backend_name, device):
    """The default model, on as many simulated galaxies as cosmos has."""
    model = benchmark.pedantic(pzbench.fit, ["mock"], {"backend": backend_name, "device": device})
    assert model.card.performance.metrics["auc"].value > 0.8


@pytest.mark.benchmark(group="compilation")
def test_compilation(benchmark, backend_name, device):
    """The paper's classifier, in a new process that has imported the framework."""
    recipe, _ = build_training_configs(load_spec("paper"), 5)["classifier"]
    with open_pool(backend_name, device) as pool:
        job = partial(timed_jobs.time_cold_compilation, pool.backend_loader, recipe)
        (result,) = benchmark.pedantic(lambda: pool.run_jobs("", [job]))
    assert result["compile_seconds"] > 0
    benchmark.extra_info["compile_seconds"] = result["compile_seconds"]
