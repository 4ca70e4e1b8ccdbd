"""How much of a metric's variance is due to the arm, the seed and the split."""

from dataclasses import dataclass

import numpy as np

from pzbench.common.arrays import Array


@dataclass(frozen=True)
class VarianceComponents:
    """Components of a two-way analysis of variance; `seed` includes the residual."""

    # Between the arms' means, minus the part due to seed noise. `compare --json` fixes the name.
    framework: float
    seed: float
    residual: float  # the same seed differing between arms


def compute_variance_components(table: Array) -> VarianceComponents | None:
    """From a complete (frameworks, seeds) table."""
    if min(table.shape) < 2:
        return None
    return _clip_components(*_estimate_components(table))


def compute_split_components(table: Array) -> tuple[float, VarianceComponents]:
    """Between the splits' means and within a split, from a table of (splits, frameworks, seeds)."""
    framework, seed, residual = np.mean([_estimate_components(split) for split in table], axis=0)
    # A split's mean has the seeds' noise in it too. The frameworks are the same in every split.
    noise = table.mean(axis=1).var(axis=1, ddof=1).mean() / table.shape[2]
    between_splits = table.mean(axis=(1, 2)).var(ddof=1) - noise
    return max(0.0, float(between_splits)), _clip_components(framework, seed, residual)


def _estimate_components(table: Array) -> tuple[float, float, float]:
    """Unbiased estimates, so the framework component can be negative."""
    framework_count, seed_count = table.shape
    framework_means = table.mean(axis=1, keepdims=True)
    residual = table - framework_means - table.mean(axis=0) + table.mean()
    residual_variance = (residual**2).sum() / ((framework_count - 1) * (seed_count - 1))
    return (
        framework_means.var(ddof=1) - residual_variance / seed_count,
        table.var(axis=1, ddof=1).mean(),
        residual_variance,
    )


def _clip_components(framework: float, seed: float, residual: float) -> VarianceComponents:
    return VarianceComponents(max(0.0, float(framework)), float(seed), float(residual))
