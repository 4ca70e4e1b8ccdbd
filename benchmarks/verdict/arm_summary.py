"""The means, errors and times of one arm."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from pzbench.backends.pool.configuration import Configuration
from pzbench.benchmarks.study.records import Run, get_metric_values
from pzbench.benchmarks.verdict.arms import Arm, get_loop_type
from pzbench.benchmarks.verdict.equivalence import Interval
from pzbench.benchmarks.verdict.time_pairs import sample_clock
from pzbench.benchmarks.verdict.timing_statistics import estimate_time
from pzbench.common.metrics.rates import METRICS


@dataclass(frozen=True)
class MetricSummary:
    seeds: int
    mean: float | None
    sd: float | None
    lowest: float | None
    highest: float | None
    # For a rate: the galaxies in its denominator, and the standard error that they cause.
    galaxies: float | None
    binomial_error: float | None


@dataclass(frozen=True)
class TimingSummary:
    """Means over the seeds that ran on one hardware model, with one loop type."""

    device: str
    hardware: str
    loop: str
    seeds: int
    stacks: list[int]
    workers: list[int]
    train_seconds: float  # amortised: the worker's time divided among the seeds of its stack
    train_seconds_interval: Interval | None
    timings: int  # independent clock readings behind the interval
    sweep_seconds: float  # train_seconds divided by the number of concurrent workers
    compile_seconds: float  # total over the seeds
    peak_host_bytes: int
    peak_gpu_bytes: int | None


@dataclass(frozen=True)
class ArmSummary:
    backend: str
    source: str
    study: str
    settings: dict[str, object]  # the spec keys that differ between the compared studies
    configurations: list[Configuration]  # one, unless they were pooled on request
    seeds: int
    failed: int
    parity: bool | None
    # The latest parity check compiles the loops that the sweep then reuses.
    parity_compile_seconds: float
    metrics: dict[str, MetricSummary]
    clocks: list[TimingSummary]

    def describe(self) -> dict[str, object]:
        """Return the columns that identify this arm in a data frame or a CSV file."""
        return {
            "backend": self.backend,
            "versions": "; ".join(item.format_versions() for item in self.configurations),
            "device": "; ".join(sorted({item.device for item in self.configurations})),
            "hardware": "; ".join(sorted({clock.hardware for clock in self.clocks})),
            "source": self.source,
            "study": self.study,
            **self.settings,
            "matmul_precision": "; ".join(
                sorted({item.format_matmul_precision() for item in self.configurations})
            ),
        }


def summarise_arm(arm: Arm, settings: Mapping[str, object], confidence: float) -> ArmSummary:
    runs = list(arm.runs.values())
    return ArmSummary(
        backend=arm.backend,
        source=arm.source.name,
        study=runs[0].study.id,
        settings=dict(settings),
        configurations=arm.configurations,
        seeds=len(runs),
        failed=len(runs) - len(arm.successful_runs),
        parity=arm.get_parity_result(),
        parity_compile_seconds=sum(
            check.compile_seconds for parity in arm.parities for check in parity.checks
        ),
        metrics={metric: _summarise_metric(runs, metric) for metric in METRICS},
        clocks=[_summarise_timings(arm, group, confidence) for group in arm.group_runs_by_clock()],
    )


def _summarise_metric(runs: Sequence[Run], metric: str) -> MetricSummary:
    if not (values := get_metric_values(runs, metric)):
        return MetricSummary(0, None, None, None, None, None, None)
    mean, galaxy_count, binomial_error = fmean(values), None, None
    if ratio := METRICS[metric].ratio:
        # Every seed is evaluated on the same galaxies, so more seeds do not shrink this error.
        counts = [run.counts.get(ratio[1], 0) for run in runs if run.metrics[metric] is not None]
        galaxy_count = fmean(counts)
        binomial_error = math.sqrt(mean * (1 - mean) / galaxy_count) if galaxy_count else None
    sd = stdev(values) if len(values) > 1 else None
    return MetricSummary(
        len(values), mean, sd, min(values), max(values), galaxy_count, binomial_error
    )


def _summarise_timings(arm: Arm, runs: Sequence[Run], confidence: float) -> TimingSummary:
    timings, environment = [run.timing for run in runs], runs[0].environment
    estimate = estimate_time(sample_clock(arm, runs), confidence)
    return TimingSummary(
        device=environment.device,
        hardware=environment.hardware,
        loop=get_loop_type(environment),
        seeds=len(timings),
        stacks=sorted({timing.stack for timing in timings}),
        workers=sorted({timing.workers for timing in timings}),
        train_seconds=estimate.mean if estimate else 0.0,
        train_seconds_interval=estimate.interval if estimate else None,
        timings=estimate.timings if estimate else 0,
        sweep_seconds=fmean(timing.train_seconds / timing.workers for timing in timings),
        compile_seconds=sum(timing.compile_seconds for timing in timings),
        peak_host_bytes=max(timing.peak_host_bytes for timing in timings),
        peak_gpu_bytes=max(timing.peak_gpu_bytes or 0 for timing in timings) or None,
    )
