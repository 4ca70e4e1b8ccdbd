"""From run records and timing files to timings that do not share a clock reading."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from operator import attrgetter
from statistics import fmean

import numpy as np

from pzbench.benchmarks.study.records import Run
from pzbench.benchmarks.timing.timing_file import TimingFile

BATCH_COUNT = 5
_MIN_WAVE_COUNT = 3


@dataclass(frozen=True)
class TimingSample:
    """The times of one execution of `pzbench run`, or of one case of `pzbench bench`."""

    mean: float
    batch_means: list[float]  # of consecutive periods of the execution
    hardware: frozenset[str]
    is_busy: bool = False
    weight: int = 1  # in the mean over executions: a study's execution has its number of seeds
    parallelism: tuple[int, int] | None = None  # a study's worker count and stack size


def sample_runs(runs: Iterable[Run], is_busy: bool = False) -> list[TimingSample]:
    """Return the amortised training seconds per seed, for each execution that trained `runs`.

    Failed runs are left out. Records without a `sweep_id` count as one execution.
    """
    runs_by_sweep = defaultdict(list)
    for run in runs:
        if not run.failure and run.timing.train_seconds > 0:
            runs_by_sweep[run.timing.sweep_id].append(run)
    return [_sample_sweep(sweep_runs, is_busy) for sweep_runs in runs_by_sweep.values()]


def sample_study(timing_file: TimingFile) -> list[TimingSample]:
    """`sample_runs` for the study that `pzbench bench` ran."""
    return sample_runs(timing_file.findings.records, "test_study" in timing_file.busy_cases)


def sample_steps(timing_files: Iterable[TimingFile]) -> dict[str, list[TimingSample]]:
    """Return microseconds per model and step, by case title, with a sample from each file.

    The plain loops are left out, since they do not run a backend.
    """
    samples = defaultdict(list)
    for timing_file in timing_files:
        hardware = frozenset([timing_file.machine.hardware])
        for case in timing_file.cases:
            if "stack" in case.extra_info and (rounds := case.compute_step_microseconds()):
                is_busy = case.name in timing_file.busy_cases
                sample = TimingSample(fmean(rounds), rounds, hardware, is_busy)
                samples[case.title].append(sample)
    return dict(samples)


def _sample_sweep(runs: Sequence[Run], is_busy: bool) -> TimingSample:
    """Each wave of concurrent stacks is one timing.

    The seeds of a stack share a clock, and concurrent stacks share the machine's state. If there
    are too few waves, as on a GPU, the clock readings in the loss curves divide each into periods.
    """
    waves = _group_into_waves(runs)
    has_curves = all(network.curve for run in runs for network in run.networks.values())
    if len(waves) < _MIN_WAVE_COUNT and has_curves:
        timings = [seconds for wave in waves for seconds in _split_into_periods(wave)]
    else:
        timings = [fmean(run.timing.train_seconds for run in wave) for wave in waves]
    mean = fmean(run.timing.train_seconds for run in runs)
    hardware = frozenset(run.environment.hardware for run in runs)
    parallelism = max((run.timing.workers, run.timing.stack) for run in runs)
    batch_means = _compute_batch_means(timings)
    return TimingSample(mean, batch_means, hardware, is_busy, len(runs), parallelism)


def _group_into_waves(runs: Sequence[Run]) -> list[list[Run]]:
    """Stacks start in the order of their seeds, one for each worker."""
    stacks: dict[object, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=attrgetter("seed")):
        # These fields are measured once per stack.
        timing = run.timing
        key = timing.stack, timing.other_seconds, timing.peak_host_bytes
        stacks[key if timing.stack > 1 else run.seed].append(run)
    worker_count = max(run.timing.workers for run in runs)
    return [list(chain(*wave)) for wave in batched(stacks.values(), worker_count)]


def _split_into_periods(runs: Sequence[Run]) -> list[float]:
    """Return the seconds per seed at the pace of each consecutive part of the steps."""
    fractions = np.linspace(0, 1, BATCH_COUNT + 1)
    clock = sum(
        np.interp(fractions * curve.steps[-1], [0, *curve.steps], [0, *curve.seconds])
        for run in runs
        for network in run.networks.values()
        if (curve := network.curve)
    )
    return list(map(float, np.diff(clock) * BATCH_COUNT / len(runs)))


def _compute_batch_means(timings: Sequence[float]) -> list[float]:
    """A machine's speed drifts, so neighbouring timings are correlated and are merged."""
    return [fmean(batch) for batch in np.array_split(timings, min(BATCH_COUNT, len(timings)))]
