"""Parity: compares a backend's arithmetic with the reference's, on the loops that sweeps time."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import ClassVar, Self, get_args

import numpy as np
from pydantic import Field, model_validator

from pzbench.backends.pool.base import Pool
from pzbench.backends.pool.machine import MAX_GPU_STACK, Environment
from pzbench.backends.pool.workers import open_pool, run_jobs_in_threads
from pzbench.benchmarks.study.parity_cache import ReferenceCache
from pzbench.benchmarks.study.parity_cases import (
    LONG_STEPS,
    TRIAL_STEPS,
    ParityCase,
    ParityResults,
    ParitySuite,
    ReferenceJob,
)
from pzbench.common.arrays import Array
from pzbench.common.backend import Precision, Recipe
from pzbench.common.errors import InputError
from pzbench.common.methods.registry import build_training_configs
from pzbench.common.network import Weights
from pzbench.common.spec import Spec
from pzbench.common.stored import (
    FrozenModel,
    Name,
    NonNegativeNumber,
    PositiveCount,
    VersionedDocument,
)
from pzbench.common.terminal import ProgressCallback
from pzbench.common.training.loop import TrainingResult
from pzbench.common.training.overrides import apply_recipe_overrides
from pzbench.common.training.schedule import Schedule

FLOAT64_TOLERANCE, FLOAT32_TOLERANCE_FACTOR = 1e-9, 10
# Ten times bfloat16's error would admit a backend that leaves the weights unchanged.
REDUCED_PRECISION_TOLERANCE_FACTOR = 2
PACE_STEPS, PACE_TOLERANCE = (100, 200), 0.3
# The backend's results for the network of that name, or the reference's for one job.
type _JobResult = tuple[str, ParityResults] | tuple[ReferenceJob, list[TrainingResult]]


class Check(FrozenModel):
    network: Name
    precision: Precision
    stack: int
    steps: int
    error: float | None  # None: the backend's weights were not finite
    tolerance: float
    passed: bool
    compile_seconds: NonNegativeNumber
    # Float32: the worst ratio of weight displacement between PACE_STEPS to the reference's.
    pace: float | None = None
    # Informational: the first model's relative L2 error after each number of steps, while finite.
    drift: dict[PositiveCount, float] = Field(default={})
    reference_drift: dict[PositiveCount, float] = Field(default={})  # the reference, in float32


class Parity(VersionedDocument):
    DOCUMENT_TYPE: ClassVar[str] = "parity record"
    REMEDY: ClassVar[str] = "Delete it, and `pzbench run` writes it again."

    format_version: int = 2
    backend: Name
    study: str | None = None
    environment: Environment
    passed: bool
    checks: list[Check]

    @model_validator(mode="after")
    def _validate_checks(self) -> Self:
        checked = {(check.network, check.precision) for check in self.checks}
        required = product({network for network, _ in checked}, get_args(Precision.__value__))
        if not checked.issuperset(required):
            raise ValueError("a network lacks the check of one precision")
        if self.passed != (bool(self.checks) and all(check.passed for check in self.checks)):
            raise ValueError(f"passed is {self.passed}, which does not follow from its checks")
        return self


def check_backend(backend: str, spec: Spec) -> Parity:
    """Check one model alone, and a full stack."""
    if not build_training_configs(spec, 1):
        raise InputError("This spec trains no network, so it has no parity to check.")
    with open_pool(backend, spec.device, model_count=2) as pool:
        pool.record_matmul_precision(spec)
        pool.resize(model_count=2)
        on_gpu = pool.machine.environment.device == "cuda"
        full_stack_size = min(spec.seeds, MAX_GPU_STACK) if on_gpu else pool.machine.cpu_stack
        return check_parity(pool, spec, len(spec.catalog.bands) or 5, {1, max(full_stack_size, 2)})


def check_parity(
    pool: Pool,
    spec: Spec,
    band_count: int,
    stack_sizes: set[int],
    reference_cache: ReferenceCache | None = None,
) -> Parity:
    """The backend always trains. The reference does so unless `reference_cache` has its results."""

    def build_suite(recipe: Recipe, schedule: Schedule) -> ParitySuite:
        return ParitySuite(
            apply_recipe_overrides(load_backend(), spec, recipe),
            schedule,
            tuple(sorted(stack_sizes)),
        )

    def run_reference_job(job: ReferenceJob, progress: ProgressCallback) -> _JobResult:
        return job, job.run(progress)

    def run_backend_cases(
        name: str, precision: Precision, progress: ProgressCallback
    ) -> _JobResult:
        cases = [case for case in suites[name].backend_cases if case.precision == precision]
        return name, suites[name].run_cases(load_backend(), cases, progress)

    def store_result(job_result: _JobResult) -> None:
        match job_result:
            case str(name), dict(case_results):
                backend_results[name] |= case_results
            case ReferenceJob() as job, list(models):
                reference_results[job] = models
                if reference_cache:
                    reference_cache.save(job, models)

    load_backend, environment = pool.backend_loader, pool.machine.environment
    training_by_network = sorted(get_networks_to_check(spec, band_count).items())
    suites = {
        name: pool.submit(build_suite, *training).result() for name, training in training_by_network
    }
    backend_results: dict[str, ParityResults] = defaultdict(dict)
    reference_results: dict[ReferenceJob, list[TrainingResult]] = {}
    reference_jobs = []
    for job in _list_reference_jobs(suites.values()):
        if reference_cache and (models := reference_cache.load(job)):
            reference_results[job] = models
        else:
            reference_jobs.append(partial(run_reference_job, job))
    # Float32 is last, so that its compiled loops are in the trainer cache when the sweep starts.
    precisions: list[Precision] = ["float64", "float32"]
    backend_jobs = [
        partial(run_backend_cases, name, precision) for precision in precisions for name in suites
    ]
    # A GPU has one worker, so the reference runs concurrently in this process. On a CPU it runs
    # first, or it would evict the backend's compiled loops from the trainer cache.
    if environment.device == "cuda":
        local_jobs, pool_jobs = reference_jobs, backend_jobs
    else:
        local_jobs, pool_jobs = [], reference_jobs + backend_jobs
    with run_jobs_in_threads(local_jobs) as futures:
        pool.run_jobs(f"{pool.backend} parity", pool_jobs, store_result)
        for future in futures:
            store_result(future.result())
    checks = [
        check
        for name, suite in suites.items()
        for check in evaluate_parity(
            name,
            suite,
            backend_results[name],
            suite.collect_reference_results(reference_results.__getitem__),
        )
    ]
    passed = all(check.passed for check in checks)
    return Parity(backend=pool.backend, environment=environment, passed=passed, checks=checks)


def _list_reference_jobs(suites: Iterable[ParitySuite]) -> list[ReferenceJob]:
    """Each distinct job, longest first, so that the workers finish together."""
    jobs = dict.fromkeys(
        job
        for suite in suites
        for case in suite.reference_cases
        for job in suite.list_reference_jobs(case)
    )
    return sorted(jobs, key=lambda job: (job.is_long_run, job.recipe.precision), reverse=True)


def get_networks_to_check(spec: Spec, band_count: int) -> dict[str, tuple[Recipe, Schedule]]:
    """Use the paper's learning rate: a larger one can amplify rounding errors without bound."""
    training_by_network = build_training_configs(spec, band_count)
    return {
        name: (recipe, replace(schedule, learning_rate=0.001))
        for name, (recipe, schedule) in training_by_network.items()
    }


def evaluate_parity(
    network_name: str,
    suite: ParitySuite,
    backend_results: ParityResults,
    reference_results: ParityResults,
) -> list[Check]:
    """Float64: every tensor of every model after a long run. Float32: the first steps.

    In float32 a rounding error now and then flips a ReLU and makes one trial's error large, in the
    reference too; a fault makes every trial's large. So for each model the lower quartile of the
    backend's errors must not exceed a multiple of the upper quartile of the reference's errors.
    A loop may have another code path for long blocks, so the long run's pace is checked too.
    """
    float64_runs, float64_trials, float32_trials, float32_runs = (
        reference_results[case] for case in suite.reference_cases
    )
    float64_models, float32_model = float64_runs[0], float32_runs[0][0]

    def compute_trial_errors(trials: list[list[TrainingResult]]) -> Array:
        return np.array(
            [
                [
                    _compute_relative_error(actual.weights, expected.weights)
                    for actual, expected in zip(trial, float64_trial, strict=False)
                ]
                for trial, float64_trial in zip(trials, float64_trials, strict=True)
            ]
        )

    def compute_drift(actual: TrainingResult) -> dict[int, float]:
        errors = {
            step: _compute_relative_error(weights, float64_models[0].snapshots[step])
            for step, weights in actual.snapshots.items()
        }
        return {
            step: float(f"{error:.3g}") for step, error in errors.items() if math.isfinite(error)
        }

    def build_check(
        precision: Precision, stack_size: int, step_count: int, error: float, tolerance: float
    ) -> Check:
        (long_run,) = backend_results[ParityCase(precision, stack_size, is_long_run=True)]
        paces = [
            _compute_weight_displacement(actual) / _compute_weight_displacement(expected)
            for actual, expected in zip(long_run, float64_models, strict=False)
        ]
        worst_index = np.argmax(np.abs(np.subtract(paces, 1)))
        pace = paces[worst_index] if precision == "float32" else 1
        return Check(
            network=network_name,
            precision=precision,
            stack=stack_size,
            steps=step_count,
            error=error if math.isfinite(error) else None,
            tolerance=tolerance,
            passed=error <= tolerance and abs(pace - 1) <= PACE_TOLERANCE,
            pace=round(pace, 3) if precision == "float32" and math.isfinite(pace) else None,
            compile_seconds=round(sum(model.compile_seconds for model in long_run), 4),
            drift=compute_drift(long_run[0]),
            reference_drift=compute_drift(float32_model) if precision == "float32" else {},
        )

    is_reduced = suite.recipe.matmul_precision != "float32"
    factor = REDUCED_PRECISION_TOLERANCE_FACTOR if is_reduced else FLOAT32_TOLERANCE_FACTOR
    float32_tolerance = factor * float(np.quantile(compute_trial_errors(float32_trials), 0.75))
    checks = []
    for stack_size in suite.stack_sizes:
        tensor_errors = [
            _compute_relative_error([actual_tensor], [expected_tensor])
            for actual, expected in zip(
                backend_results[ParityCase("float64", stack_size, True)][0],
                float64_models,
                strict=False,
            )
            for actual_tensor, expected_tensor in zip(actual.weights, expected.weights, strict=True)
        ]
        model_errors = np.quantile(
            compute_trial_errors(backend_results[ParityCase("float32", stack_size, False)]),
            0.25,
            axis=0,
        )
        checks += [
            build_check(
                "float64", stack_size, LONG_STEPS, float(np.max(tensor_errors)), FLOAT64_TOLERANCE
            ),
            build_check(
                "float32", stack_size, TRIAL_STEPS, float(model_errors.max()), float32_tolerance
            ),
        ]
    return checks


def _compute_weight_displacement(model: TrainingResult) -> float:
    """Relative weight change between PACE_STEPS, or NaN if the model diverged earlier.

    The lower bound keeps the ratio of two converged networks at 1.
    """
    if not {*PACE_STEPS} <= model.snapshots.keys():
        return math.nan
    return max(_compute_relative_error(*(model.snapshots[step] for step in PACE_STEPS)), 1e-5)


def _compute_relative_error(actual: Weights, expected: Weights) -> float:
    """Relative L2 norm of the difference."""
    actual_vector = np.concatenate(actual, axis=None)
    expected_vector = np.concatenate(expected, axis=None)
    return float(np.linalg.norm(actual_vector - expected_vector) / np.linalg.norm(expected_vector))
