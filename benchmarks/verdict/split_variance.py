"""How much variance the split adds to a metric, beside the seed and the framework."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pzbench.benchmarks.study.records import NON_IDENTITY_KEYS
from pzbench.benchmarks.verdict.arms import Arm, build_metric_matrix
from pzbench.benchmarks.verdict.labels import find_axes, find_differing_settings, format_setting
from pzbench.benchmarks.verdict.variance import compute_split_components


@dataclass(frozen=True)
class SplitVariance:
    """Variances of one metric. Those that need several frameworks are None with one."""

    metric: str
    settings: str  # what distinguishes these studies from the other sets of splits
    other_axes: list[str]  # what else differs between the splits, such as the library version
    split: float
    seed: float
    framework: float | None
    residual: float | None


def compute_split_variances(arms: Sequence[Arm], metrics: Sequence[str]) -> list[SplitVariance]:
    """Analyse each set of studies whose specs differ in split_seed alone. `arms` must have runs."""
    arms_by_spec: dict[tuple[str, str], list[Arm]] = defaultdict(list)
    for arm in arms:
        study = arm.source.runs[0].study
        spec = study.spec.model_dump_json(exclude={"split_seed", *NON_IDENTITY_KEYS})
        arms_by_spec[study.data_hash, spec].append(arm)
    grids = [grid for members in arms_by_spec.values() if (grid := _arrange_by_split(members))]
    settings = find_differing_settings([grid[0][0].source.runs[0].study for grid in grids])
    settings.pop("split_seed", None)
    variances = []
    for index, grid in enumerate(grids):
        label = ", ".join(f"{key}={format_setting(item[index])}" for key, item in settings.items())
        axes = {axis for peers in zip(*grid, strict=True) for axis in find_axes(peers)}
        for metric in metrics:
            if components := _compute_components(grid, metric):
                variances += [
                    SplitVariance(metric, label, sorted(axes - {"split_seed"}), *components)
                ]
    return variances


def _arrange_by_split(arms: Sequence[Arm]) -> list[list[Arm]]:
    """(splits, backends in every split); empty without two splits, or if a cell has two arms."""
    splits: dict[int, dict[str, Arm]] = defaultdict(dict)
    for arm in arms:
        if splits[arm.source.runs[0].study.spec.split_seed].setdefault(arm.backend, arm) is not arm:
            return []
    backends = sorted(set.intersection(*map(set, splits.values())))
    if len(splits) < 2 or not backends:
        return []
    return [[split[backend] for backend in backends] for split in splits.values()]


def _compute_components(
    grid: list[list[Arm]], metric: str
) -> tuple[float, float, float | None, float | None] | None:
    matrix = build_metric_matrix([arm for split in grid for arm in split], metric)
    if matrix.shape[1] < 2:
        return None
    values = matrix.reshape(len(grid), len(grid[0]), -1)
    if len(grid[0]) > 1:
        split, components = compute_split_components(values)
        return split, components.seed, components.framework, components.residual
    # One framework, taken twice, gives the split's and the seed's variances unchanged.
    split, components = compute_split_components(np.repeat(values, 2, axis=1))
    return split, components.seed, None, None
