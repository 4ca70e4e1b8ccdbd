"""The arms of a comparison: runs and parity checks grouped by configuration, and their pairs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, groupby, product

import numpy as np

from pzbench.backends.pool.configuration import Configuration
from pzbench.backends.pool.machine import Environment
from pzbench.benchmarks.study.directory import get_configuration
from pzbench.benchmarks.study.parity import Parity
from pzbench.benchmarks.study.records import Run
from pzbench.benchmarks.verdict.sources import Source
from pzbench.common.arrays import Array


def get_loop_type(environment: Environment) -> str:
    """Such as "eager" or "Inductor". The math library after a comma varies with the CPU model."""
    return environment.software.get("loop", "").partition(",")[0]


@dataclass(frozen=True, eq=False)
class Arm:
    """One source's records of one configuration, or of one backend if those are pooled."""

    source: Source
    configurations: list[Configuration]
    runs: dict[int, Run]  # by seed
    parities: list[Parity]

    @property
    def backend(self) -> str:
        return self.configurations[0].backend

    @property
    def successful_runs(self) -> list[Run]:
        return [run for run in self.runs.values() if not run.failure]

    @property
    def environments(self) -> list[Environment]:
        if timing_file := self.source.timing_file:
            return [timing_file.machine]
        return [run.environment for run in self.runs.values()]

    def get_parity_result(self) -> bool | None:
        """None unless every configuration and loop type that trained a seed was checked."""
        timing_file = self.source.timing_file
        has_crashed = timing_file and timing_file.findings.parity_failed
        if has_crashed or not all(parity.passed for parity in self.parities):
            return False
        checked, trained = (
            {(get_configuration(record), get_loop_type(record.environment)) for record in records}
            for records in (self.parities, list(self.runs.values()))
        )
        return True if checked and checked >= trained else None

    def group_runs_by_clock(self) -> list[list[Run]]:
        """Times are averaged only over one device, hardware model and loop type."""
        groups: dict[tuple[str, str, str], list[Run]] = defaultdict(list)
        for run in self.successful_runs:
            environment = run.environment
            groups[environment.device, environment.hardware, get_loop_type(environment)].append(run)
        return [groups[key] for key in sorted(groups)]


type ArmPair = tuple[Arm, Arm]


def group_arms(sources: Sequence[Source], pool_configurations: bool = False) -> list[Arm]:
    """Return the arms in the order of `sources`. Two sources never share an arm."""
    return [
        Arm(
            source,
            configurations,
            {run.seed: run for run in source.runs if get_configuration(run) in configurations},
            [parity for parity in source.parities if get_configuration(parity) in configurations],
        )
        for source in sources
        for configurations in _group_configurations(source, pool_configurations)
    ]


def _group_configurations(source: Source, pool_configurations: bool) -> list[list[Configuration]]:
    configurations = set(map(get_configuration, source.runs))
    if not configurations and source.timing_file:
        machine = source.timing_file.machine
        configurations.add(Configuration.from_environment(machine.backend, machine))
    # A backend that failed parity has no runs, and its check must still be reported.
    backends = {configuration.backend for configuration in configurations}
    configurations |= {
        get_configuration(parity) for parity in source.parities if parity.backend not in backends
    }
    groups: dict[object, list[Configuration]] = defaultdict(list)
    for configuration in sorted(configurations, key=lambda item: (item.backend, str(item))):
        groups[configuration.backend if pool_configurations else configuration] += [configuration]
    return list(groups.values())


def build_metric_matrix(arms: Sequence[Arm], metric: str) -> Array:
    """(arms, seeds), for the seeds in which every arm has the metric."""
    seeds_with_metric = [
        {seed for seed, run in arm.runs.items() if run.metrics[metric] is not None} for arm in arms
    ]
    seeds = sorted(set.intersection(*seeds_with_metric))
    return np.array([[arm.runs[seed].metrics[metric] for seed in seeds] for arm in arms], float)


def _group_by_source(arms: Sequence[Arm]) -> list[list[Arm]]:
    return [list(members) for _, members in groupby(arms, lambda arm: arm.source)]


def pair_within_sources(arms: Sequence[Arm]) -> list[ArmPair]:
    """A backend has one record per seed, so its configurations in one source are not paired."""
    return [
        (first, second)
        for source_arms in _group_by_source(arms)
        for first, second in combinations(source_arms, 2)
        if first.backend != second.backend
    ]


def pair_across_sources(arms: Sequence[Arm]) -> list[ArmPair]:
    """Pair the same backend in every two sources, or all their arms if they share no backend.

    Grids that share cells are paired cell by cell, since their other cells differ by design.
    """
    source_pairs = list(combinations(_group_by_source(arms), 2))
    cell_pairs = [
        (first_arms, second_arms)
        for first_arms, second_arms in source_pairs
        if first_arms[0].source.cell_name == second_arms[0].source.cell_name
    ]
    are_grids = all(arm.source.cell_name for arm in arms)
    pairs = []
    for first_arms, second_arms in cell_pairs if are_grids and cell_pairs else source_pairs:
        candidates = list(product(first_arms, second_arms))
        pairs += [pair for pair in candidates if pair[0].backend == pair[1].backend] or candidates
    return pairs
