"""Statistics of the records' loss curves, and the time to a target validation loss."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

from pzbench.benchmarks.study.records import Run, Study
from pzbench.common.arrays import Array

type LossType = Literal["training", "validation"]


@dataclass(frozen=True)
class TimeToTarget:
    """Medians over seeds, counting a seed that misses the target as infinite; None if infinite."""

    seed_count: int
    reached_count: int
    steps: float | None
    seconds: float | None  # of wall-clock time, per seed


def list_networks_with_curves(groups: Mapping[str, Sequence[Run]]) -> list[str]:
    named_networks = (
        item for runs in groups.values() for run in runs for item in run.networks.items()
    )
    return list(dict.fromkeys(name for name, network in named_networks if network.curve))


def interpolate_losses(
    runs: Sequence[Run], network: str, loss_type: LossType, step_fractions: Array
) -> Array:
    """Return (seeds, points) losses at `step_fractions` of each seed's steps; NaN if unknown."""
    interpolated = [
        np.interp(
            step_fractions * curve.steps[-1],
            curve.steps,
            np.array(getattr(curve, loss_type), float),
            np.nan,
        )
        for run in runs
        if network in run.networks and (curve := run.networks[network].curve)
    ]
    return np.reshape(interpolated, (len(interpolated), len(step_fractions)))


def get_target_loss(
    study: Study, network: str, overrides: Mapping[str, float] | None = None
) -> float | None:
    """Return the target from `overrides` or the spec, which has none for an added flagger."""
    return {**study.spec.targets.model_dump(), **(overrides or {})}.get(network)


def compute_time_to_target(
    runs: Sequence[Run], network: str, target_loss: float
) -> TimeToTarget | None:
    """Find the first curve point of each seed with a validation loss <= `target_loss`."""
    first_points = [
        next(
            (
                (step, elapsed)
                for step, elapsed, validation_loss in points
                if validation_loss <= target_loss
            ),
            (math.inf, math.inf),
        )
        for run in runs
        if (points := _get_validation_points(run, network))
    ]
    if not first_points:
        return None
    steps, seconds = zip(*first_points, strict=True)
    reached_count = sum(map(math.isfinite, steps))
    return TimeToTarget(
        len(first_points),
        reached_count,
        _compute_finite_median(steps),
        _compute_finite_median(seconds),
    )


def _compute_finite_median(values: Sequence[float]) -> float | None:
    result = median(values)
    return result if math.isfinite(result) else None


def _get_validation_points(run: Run, network: str) -> list[tuple[float, float, float]]:
    """Step, seconds of the sweep and validation loss."""
    if network not in run.networks or not (curve := run.networks[network].curve):
        return []
    points = zip(curve.steps, curve.seconds, curve.validation, strict=True)
    return [
        (step, seconds / run.timing.workers, loss)
        for step, seconds, loss in points
        if loss is not None
    ]
