"""A fixed workload between timed cases, which shows whether the machine was busy."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

CALIBRATION_SECONDS = 0.2
MIN_CPU_SHARE = 0.8
MIN_RELATIVE_SPEED = 0.75
_MATRIX_SIZE = 384

type CaseInfo = Mapping[str, float]  # a case's `extra_info`


class Calibration(NamedTuple):
    """The field names are keys of a case's `extra_info`."""

    calibration_cpu_share: float  # CPU time over wall-clock time; other processes lower it
    calibration_gflops: float  # per core; other virtual machines and throttling lower it too


def calibrate_machine(thread_count: int) -> Calibration:
    """Multiply matrices in `thread_count` threads. The better of two trials ignores brief load."""
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(thread_count) as thread_pool:

        def run_trial() -> Calibration:
            results = thread_pool.map(_multiply_matrices, [CALIBRATION_SECONDS / 2] * thread_count)
            return Calibration(*map(fmean, zip(*results, strict=True)))

        return max(run_trial(), run_trial())


def _multiply_matrices(seconds: float) -> Calibration:
    matrix, product = np.ones((2, _MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    product_count, start_time, start_cpu_time = 0, time.perf_counter(), time.thread_time()
    while (elapsed := time.perf_counter() - start_time) < seconds or not product_count:
        np.matmul(matrix, matrix, out=product)
        product_count += 1
    cpu_share = (time.thread_time() - start_cpu_time) / elapsed
    return Calibration(cpu_share, 2e-9 * _MATRIX_SIZE**3 * product_count / elapsed)


def combine_calibrations(before: Calibration, after: Calibration) -> dict[str, float]:
    """Return the `extra_info` of the case between them: the lower value of each field."""
    return Calibration(*map(min, before, after))._asdict()


def find_busy_cases(info_by_case: Mapping[str, CaseInfo]) -> list[str]:
    """Return the cases whose calibration lacked CPU time, or was much slower than the best."""
    calibrations = _read_calibrations(info_by_case)
    best_gflops = max((gflops for _, gflops in calibrations.values()), default=0)
    return [
        name
        for name, (cpu_share, gflops) in calibrations.items()
        if cpu_share < MIN_CPU_SHARE or gflops < MIN_RELATIVE_SPEED * best_gflops
    ]


def describe_load(info_by_case: Mapping[str, CaseInfo]) -> str | None:
    """Return a clause for a warning, or None if no case ran on a busy machine."""
    if not (busy_cases := find_busy_cases(info_by_case)):
        return None
    cpu_shares, gflops = zip(*_read_calibrations(info_by_case).values(), strict=True)
    return (
        f"the machine was busy during {len(busy_cases)} of {len(info_by_case)} cases: a "
        f"calibration got as little as {min(1, *cpu_shares):.0%} of the CPU time, and ran at "
        f"{min(gflops):.0f} to {max(gflops):.0f} GFLOP/s per core"
    )


def _read_calibrations(info_by_case: Mapping[str, CaseInfo]) -> dict[str, Calibration]:
    """Files from 0.2.0 have none."""
    return {
        name: Calibration(*(info[field] for field in Calibration._fields))
        for name, info in info_by_case.items()
        if info.keys() >= set(Calibration._fields)
    }
