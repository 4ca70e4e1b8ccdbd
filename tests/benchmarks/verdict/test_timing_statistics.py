"""Intervals of times, and the check for a slowdown."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pzbench.benchmarks.timing.timing_file import TimingFile
from pzbench.benchmarks.verdict.timing_samples import TimingSample, sample_runs, sample_steps
from pzbench.benchmarks.verdict.timing_statistics import (
    combine_time_verdicts,
    compare_times,
    estimate_time,
)

TIMING_FILE = TimingFile.read(Path(__file__).parents[3] / "results/timing/epyc-jax.json")


def make_sample(timings, hardware="cpu"):
    return TimingSample(float(np.mean(timings)), list(timings), frozenset([hardware]))


def simulate_executions(generator, mean, execution_sd=0.02, count=1):
    means = mean * generator.lognormal(0, execution_sd, count)
    return [make_sample(mean * generator.lognormal(0, 0.03, 5)) for mean in means]


def make_runs(stack_seconds, stack_size, worker_count, **timing_fields):
    template = TIMING_FILE.findings.records[0]
    runs = []
    for index, seconds in enumerate(stack_seconds):
        fields = {"stack": stack_size, "workers": worker_count, "other_seconds": index}
        timing = template.timing.model_copy(
            update=fields | {"train_seconds": seconds} | timing_fields
        )
        seeds = range(index * stack_size, (index + 1) * stack_size)
        runs += [template.model_copy(update={"seed": seed, "timing": timing}) for seed in seeds]
    return runs


def test_a_slowdown_fails_and_an_unchanged_backend_does_not():
    generator = np.random.default_rng(0)

    def run_trials(factor):
        return [
            compare_times(
                simulate_executions(generator, 1), simulate_executions(generator, factor), 0.1
            ).verdict
            for _ in range(200)
        ]

    assert run_trials(1.25).count("fail") >= 180
    assert "fail" not in run_trials(1)
    assert set(run_trials(0.7)) == {"pass"}


@pytest.mark.parametrize(("execution_sd", "count"), [(0.02, 1), (0.1, 3)])
def test_the_interval_covers_the_true_ratio(execution_sd, count):
    generator = np.random.default_rng(0)
    intervals = [
        compare_times(
            *(simulate_executions(generator, mean, execution_sd, count) for mean in (1, 2))
        ).interval
        for _ in range(300)
    ]
    assert 0.85 < np.mean([low < 2 < high for low, high in intervals]) < 0.96


def test_seeds_of_a_stack_and_concurrent_stacks_are_one_timing():
    seconds = [1.0, 1.2, 2.0, 2.2, 3.0, 3.2]
    (sample,) = sample_runs(make_runs(seconds, stack_size=8, worker_count=2))
    assert sample.batch_means == pytest.approx([1.1, 2.1, 3.1])
    unstacked_samples = sample_runs(make_runs(seconds, stack_size=1, worker_count=2))
    assert estimate_time([sample]).interval == pytest.approx(
        estimate_time(unstacked_samples).interval
    )


def test_executions_that_disagree_widen_the_interval():
    def estimate_two_sweeps(second_seconds):
        runs = make_runs([1.0] * 6, 1, 1, sweep_id="first")
        runs += make_runs([second_seconds] * 3, 1, 1, sweep_id="second")
        return estimate_time(sample_runs(runs))

    agreeing, disagreeing = estimate_two_sweeps(1.0), estimate_two_sweeps(1.3)
    assert (disagreeing.executions, disagreeing.mean) == (2, pytest.approx(1.1))
    assert np.ptp(agreeing.interval) < 0.06 < 0.3 < np.ptp(disagreeing.interval)


def test_one_stack_is_divided_into_periods_by_its_curves():
    seconds = TIMING_FILE.findings.records[0].timing.train_seconds
    runs = make_runs([seconds], stack_size=10, worker_count=1)
    (sample,) = sample_runs(runs)
    assert np.mean(sample.batch_means) == pytest.approx(seconds, rel=1e-3)
    assert estimate_time([sample]).interval


def test_a_check_without_evidence_is_undecided():
    fast, slow = make_sample([1.0, 1.01, 0.99]), make_sample([2.0, 2.02, 1.98])
    busy_fast, busy_slow = (replace(sample, is_busy=True) for sample in (fast, slow))
    pairs_by_reason = {
        "no training time": ([], [fast]),
        "single timing": ([make_sample([1.0])], [slow]),
        "different hardware": ([fast], [make_sample(slow.batch_means, "gpu")]),
        "neither shown nor excluded": ([fast], [make_sample([1.1, 1.11, 1.09])]),
        "busy": ([fast], [busy_slow]),
        "was busy": ([busy_fast], [fast]),
    }
    passed = compare_times([fast], [fast], 0.1)
    for reason, pair in pairs_by_reason.items():
        check = compare_times(*pair, margin=0.1)
        assert reason in check.reason
        assert combine_time_verdicts([passed, check]) == "undecided"
    assert compare_times([busy_fast], [slow], 0.1).verdict == "fail"
    assert combine_time_verdicts([passed]) == "pass"
    assert combine_time_verdicts([]) == "undecided"


def test_step_rounds_of_a_stored_file_are_scaled_to_its_step_time():
    samples = sample_steps([TIMING_FILE])
    (case,) = (case for case in TIMING_FILE.cases if case.title == "sweep: 16-classifier")
    (sample,) = samples[case.title]
    assert np.median(sample.batch_means) == pytest.approx(case.extra_info["us_per_model_step"])
    assert not any(title.startswith(("plain", "fit")) for title in samples)


@pytest.mark.parametrize(
    ("unit_seconds", "expected"), [(1e-6, [200, 100, 100]), (5e-3, [100, 100])]
)
def test_only_wall_clock_rounds_lose_the_first_round(unit_seconds, expected):
    """0.2.0 stored wall-clock times, of which the first could include a compilation."""
    case = next(case for case in TIMING_FILE.cases if case.family == "alone").model_copy(
        update={
            "seconds": 100 * unit_seconds,
            "round_seconds": [value * unit_seconds for value in (200, 100, 100)],
            "extra_info": {"us_per_model_step": 100},
        }
    )
    assert case.compute_step_microseconds() == pytest.approx(expected)
