from functools import cache

import pytest

from pzbench.backends import load_backend
from pzbench.benchmarks.study.parity import evaluate_parity
from pzbench.benchmarks.study.parity_cases import ParitySuite


@pytest.fixture(scope="session")
def backend(backend_name, device):
    return load_backend(backend_name, device)


@pytest.fixture(scope="session")
def check_network():
    """Run one network's parity cases in this process. Return the float64 and float32 checks."""

    @cache
    def run_reference_cases(suite: ParitySuite):
        return suite.collect_reference_results()

    def run_checks(backend, recipe, schedule, stack_size):
        suite = ParitySuite(recipe, schedule, (stack_size,))
        backend_results = suite.run_cases(backend, suite.backend_cases)
        return evaluate_parity("test", suite, backend_results, run_reference_cases(suite))

    return run_checks
