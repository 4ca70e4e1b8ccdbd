"""Train the seeds of a plan that have no record, one backend after another."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module

from pzbench.backends.pool.base import Pool
from pzbench.backends.pool.machine import (
    choose_stack_size,
    estimate_model_bytes,
    estimate_step_cost,
)
from pzbench.backends.pool.workers import open_pool
from pzbench.benchmarks.study.parity import Parity, check_parity
from pzbench.benchmarks.study.parity_cache import ReferenceCache
from pzbench.benchmarks.study.plan import Cell, SweepPlan
from pzbench.benchmarks.study.records import Study
from pzbench.benchmarks.study.seed_job import SeedJob
from pzbench.benchmarks.study.shared_photoz import attach_shared_photoz
from pzbench.common.galaxies.dataset import Dataset
from pzbench.common.methods.registry import build_training_configs, get_flagger
from pzbench.common.spec import Spec
from pzbench.common.terminal import log_info

# Cells that differ only in these spec keys run the same arithmetic, and share a parity check.
_KEYS_IGNORED_BY_PARITY = {
    "seeds", "first_seed", "split_seed", "split", "catalog", "scaling", "margins", "outliers",
    "targets",
}  # fmt: skip


class ParityError(RuntimeError):
    """A backend's arithmetic differs from the NumPy reference's, so it trained no seed.

    Attributes:
        parities: The records of the checks that failed.
    """

    def __init__(self, parities: list[Parity]) -> None:
        super().__init__(parities)
        self.parities = parities

    def __str__(self) -> str:
        backends = ", ".join(dict.fromkeys(parity.backend for parity in self.parities))
        return f"{backends} failed parity with the NumPy reference. `pzbench parity` has details."


@dataclass(frozen=True)
class ExecutionOptions:
    """Where and how seeds train. `choose_parallelism` sets the counts that are None."""

    scheduler: str | None = None
    worker_count: int | None = None
    stack_size: int | None = None
    # Whether results from different framework versions or devices may be combined.
    pool_configurations: bool = False

    @contextmanager
    def open_pool(self, backend: str, spec: Spec, model_count: int = 1) -> Iterator[Pool]:
        with open_pool(
            backend,
            spec.device,
            self.scheduler,
            self.worker_count,
            model_count,
            self.pool_configurations,
        ) as pool:
            pool.record_matmul_precision(spec)
            yield pool


def run_sweep(plan: SweepPlan, execution: ExecutionOptions) -> None:
    """Train the missing seeds of every cell in every backend.

    Raises:
        ParityError: After all else has trained, if a backend failed a parity check.
    """
    cells_by_device = defaultdict(list)
    for cell in plan.cells:
        cells_by_device[cell.spec.device].append(cell)
    # A worker process holds one framework on one device, so each pair has its own pool.
    stages = [(backend, cells) for backend in plan.backends for cells in cells_by_device.values()]
    for backend, cells in stages[1:]:
        with execution.open_pool(backend, cells[0].spec) as pool:
            _check_cells(pool, cells)
    failed_parities = []
    for backend, cells in stages:
        start_time = time.perf_counter()
        with execution.open_pool(backend, cells[0].spec, cells[0].spec.seeds) as pool:
            _check_cells(pool, cells)
            plan.register_grid()
            runner = _CellRunner(plan, execution, pool)
            for cell in cells:
                runner.run_cell(cell)
        failed_parities += [parity for parity in runner.parities.values() if not parity.passed]
        log_info(f"{backend}: done in {time.perf_counter() - start_time:.1f} s")
    if failed_parities:
        raise ParityError(failed_parities)


def _check_cells(pool: Pool, cells: list[Cell]) -> None:
    """Run the checks that need the framework, which `SweepPlan` cannot."""
    for cell in cells:
        pool.record_matmul_precision(cell.spec)
        cell.directory.check_study(cell.study, pool.configuration)


class _CellRunner:
    """Runs cells in one pool, so that they share its imports, compilations and parity checks."""

    def __init__(self, plan: SweepPlan, execution: ExecutionOptions, pool: Pool) -> None:
        self.plan, self.execution, self.pool = plan, execution, pool
        self.parities: dict[tuple[str, int, int], Parity] = {}

    def run_cell(self, cell: Cell) -> None:
        pool, spec, study, directory = self.pool, cell.spec, cell.study, cell.directory
        pool.record_matmul_precision(spec)
        backend, environment = pool.backend, pool.machine.environment
        log_info(cell.description)
        directory.register_study(study, pool.configuration)
        directory.add_runs([])  # rebuilds runs.csv, which a killed process may not have updated
        dataset = self.plan.load_dataset(spec)
        worker_count, stack_size = choose_parallelism(pool, spec, dataset, spec.seeds)
        stack_size = min(self.execution.stack_size or stack_size, spec.seeds)
        if self.plan.needs_parity_check(backend, spec):
            parity = self._get_parity(spec, dataset.band_count, stack_size)
            directory.add_parity(parity.model_copy(update={"study": study.id}))
            if not parity.passed:
                log_info(f"{backend}: parity is broken, so no seed is trained")
                return

        finished_seeds = {run.seed for run in directory.read_runs() if run.backend == backend}
        missing_seeds = [seed for seed in spec.seed_range if seed not in finished_seeds]
        log_info(
            f"{backend}: {len(missing_seeds)} of {spec.seeds} seeds to train on "
            f"{environment.hardware}, {worker_count} worker(s), stacks of {stack_size}"
        )
        if not missing_seeds:
            return
        dataset = attach_shared_photoz(
            pool, directory.path / f"photoz-{study.id}.npy", spec, dataset
        )
        jobs = build_seed_jobs(pool, study, dataset, missing_seeds, worker_count, stack_size)
        # Arrow would import it for the first record, and take a core from a timed worker.
        import_module("pandas")
        pool.run_jobs(backend, jobs, directory.add_runs)

    def _get_parity(self, spec: Spec, band_count: int, stack_size: int) -> Parity:
        key = spec.model_dump_json(exclude=_KEYS_IGNORED_BY_PARITY), band_count, stack_size
        if key not in self.parities:
            log_info(f"{self.pool.backend}: checking parity with the NumPy reference")
            cache = ReferenceCache(self.pool.machine.environment)
            self.parities[key] = check_parity(self.pool, spec, band_count, {stack_size}, cache)
        return self.parities[key]


def build_seed_jobs(
    pool: Pool,
    study: Study,
    dataset: Dataset,
    seeds: Iterable[int],
    worker_count: int,
    stack_size: int,
) -> list[SeedJob]:
    stacks = group_into_stacks(seeds, stack_size, study.spec.first_seed)
    device, sweep_id = pool.machine.environment.device, secrets.token_hex(4)
    active_count = min(worker_count, len(stacks))
    return [
        SeedJob(pool.backend, device, study, dataset, stack, stack_size, active_count, sweep_id)
        for stack in stacks
    ]


def group_into_stacks(
    indices: Iterable[int], stack_size: int, first_index: int = 0
) -> list[dict[int, int]]:
    """Return each stack's indices by slot. Slots are fixed, so a resumed job rounds identically."""
    stacks: dict[int, dict[int, int]] = defaultdict(dict)
    for index in indices:
        stack_index, slot = divmod(index - first_index, stack_size)
        stacks[stack_index][slot] = index
    return list(stacks.values())


def choose_parallelism(
    pool: Pool, spec: Spec, dataset: Dataset, model_count: int
) -> tuple[int, int]:
    """Start workers for `model_count` models; return the worker count and the stack size."""
    row_count, band_count = dataset.inputs.magnitudes.shape
    recipes = [recipe for recipe, _ in build_training_configs(spec, band_count).values()]
    bytes_per_model = max(1, sum(estimate_model_bytes(recipe, row_count) for recipe in recipes))
    worker_count = pool.resize(model_count, bytes_per_model + 8 * dataset.inputs.magnitudes.nbytes)
    if not get_flagger(spec).network_names:
        return worker_count, 1  # the flagger fits one seed at a time
    max_step_cost = max(estimate_step_cost(recipe) for recipe in recipes)
    stack_size = choose_stack_size(
        pool.machine, model_count, worker_count, bytes_per_model, max_step_cost
    )
    return worker_count, stack_size
