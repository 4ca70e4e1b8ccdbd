"""Training of one model's networks, distributed over a worker pool."""

from dataclasses import replace
from functools import partial

from pzbench.backends.pool.base import Job, Pool
from pzbench.backends.pool.machine import (
    choose_stack_size,
    estimate_model_bytes,
    estimate_step_cost,
)
from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.dataset import Dataset
from pzbench.common.methods.pipeline import Pipeline, SeedResult
from pzbench.common.methods.predictor import Predictor
from pzbench.common.methods.protocols import State
from pzbench.common.methods.registry import get_flagger, get_photoz_source
from pzbench.common.spec import Spec
from pzbench.common.terminal import ProgressCallback
from pzbench.common.training.loop import free_trainers
from pzbench.survey.fitting.ensemble import EnsemblePlan
from pzbench.survey.model_file import STORABLE_TYPES


def count_concurrent_networks(spec: Spec) -> int:
    """Return the number of the flagger's networks that can train before there is a photo-z."""
    flagger = get_flagger(spec)
    return 0 if flagger.needs_photoz else len(flagger.network_names)


def train_predictors(
    pool: Pool, spec: Spec, dataset: Dataset, fold_indices: Array
) -> list[Predictor]:
    """Return the predictor for `distil_predictor`, then one that has not seen each fold.

    `fold_indices` has each row's fold, which is negative if no fold scores the row.
    """
    photoz_source, flagger = get_photoz_source(spec), get_flagger(spec)
    plan = EnsemblePlan.from_folds(spec, fold_indices[dataset.training_rows])
    network_count = len(plan.excluded_folds) if count_concurrent_networks(spec) else 0
    photoz_folds = photoz_source.make_folds(dataset) if photoz_source.fit_scope == "once" else []
    # Each worker holds a network's float32 labels, and its framework holds a copy.
    label_bytes = 8 * len(dataset.training_rows) * max(1, flagger.pdf_bin_count)
    worker_count = pool.resize(max(1, len(photoz_folds), network_count), label_bytes)
    pipeline = Pipeline(pool.backend_loader, spec, dataset)
    state: State = {}
    if photoz_folds:
        estimates, state = pipeline.fit_shared_photoz(partial(pool.run_jobs, "photo-z"))
        pipeline = replace(pipeline, dataset=dataset.with_photoz(*estimates))
    jobs: list[Job[State]] = []
    if photoz_source.fit_scope == "per seed" or not network_count:
        jobs.append(partial(_fit_pipeline, pipeline, not network_count))
    if network_count:
        recipe, _ = flagger.build_training_config(dataset.band_count)
        bytes_per_model = estimate_model_bytes(recipe, 0)
        stack_size = choose_stack_size(
            pool.machine, network_count, worker_count, bytes_per_model, estimate_step_cost(recipe)
        )
        training_set = pipeline.dataset.select_training_rows(dataset.training_rows)
        pipeline = replace(pipeline, spec=plan.training_spec, dataset=training_set)
        jobs += [
            partial(_fit_networks, pipeline, plan, slice(start, start + stack_size))
            for start in range(0, network_count, stack_size)
        ]
    for job_state in pool.run_jobs(f"training in {pool.backend}", jobs):
        state |= job_state
    for key, value in state.items():
        if not isinstance(value, STORABLE_TYPES):
            raise InputError(
                f"A model cannot hold {key!r}, of type {type(value).__name__}. "
                "Use arrays, or set `unstorable_reason`."
            )
    return plan.build_predictors(state)


def distil_predictor(pool: Pool, spec: Spec, dataset: Dataset, ensemble: Predictor) -> Predictor:
    """Return `ensemble` as one network if `spec` asks for that. This occupies one worker."""
    if not count_concurrent_networks(spec):
        return ensemble
    training_set = dataset.select_training_rows(dataset.training_rows)
    pipeline = Pipeline(pool.backend_loader, ensemble.spec, training_set)
    (state,) = pool.run_jobs("distilling", [partial(_distil_ensemble, pipeline, ensemble.state)])
    return Predictor(spec, state)


def _fit_pipeline(pipeline: Pipeline, include_flagger: bool, progress: ProgressCallback) -> State:
    """Fit the photo-z source and, with `include_flagger`, the flagger."""
    seeds_by_slot = {0: pipeline.spec.first_seed}
    if include_flagger:
        seed_results = pipeline.fit(seeds_by_slot, progress)
    else:
        seed_results = pipeline.init_results(seeds_by_slot)
        pipeline.estimate_redshifts(seed_results, progress)
    return _get_fitted_state(seed_results[0])


def _fit_networks(
    pipeline: Pipeline, plan: EnsemblePlan, network_slice: slice, progress: ProgressCallback
) -> State:
    seed_results = pipeline.init_results({0: pipeline.spec.first_seed})
    select_tasks = partial(plan.select_tasks, network_slice)
    pipeline.fit_method(get_flagger(pipeline.spec), seed_results, progress, select_tasks)
    return _get_fitted_state(seed_results[0])


def _distil_ensemble(pipeline: Pipeline, state: State, progress: ProgressCallback) -> State:
    free_trainers()
    return _get_fitted_state(pipeline.distil(state, pipeline.spec.first_seed, progress))


def _get_fitted_state(seed_result: SeedResult) -> State:
    if seed_result.failure:
        raise InputError(f"Training failed: {seed_result.failure}. Lower its learning_rate.")
    return seed_result.state
