"""Step times as pytest-benchmark's own statistics, so that its tables and histograms rank them.

Cases take different numbers of steps, on different numbers of models. Their timer therefore
advances by a round's seconds per model and step, in place of its wall-clock time.
"""

from collections.abc import Callable
from typing import Any

import pytest

from pzbench.benchmarks.timing import ROUND_COUNT

_total_seconds = 0.0


def read_step_timer() -> float:
    return _total_seconds


def mark_step_group(name: str) -> pytest.MarkDecorator:
    """Mark a test that calls `time_steps`."""
    return pytest.mark.benchmark(group=f"{name}, per model and step", timer=read_step_timer)


def time_steps(benchmark: Any, run_round: Callable[[], float], model_step_count: int) -> None:
    """`run_round` takes `model_step_count` steps over all its models, and returns their seconds."""

    def advance_timer() -> None:
        global _total_seconds
        _total_seconds += run_round() / model_step_count

    benchmark.pedantic(advance_timer, rounds=ROUND_COUNT, warmup_rounds=1)
    if benchmark.stats:
        assert benchmark.stats["median"] > 0
        benchmark.extra_info["us_per_model_step"] = 1e6 * benchmark.stats["median"]
