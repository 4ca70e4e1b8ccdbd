"""Train every candidate spec of a grid as stacked models, and cache each result."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pzbench.backends.pool.base import Job, Pool
from pzbench.benchmarks.study.shared_photoz import attach_shared_photoz, load_array, save_array
from pzbench.benchmarks.study.sweep import choose_parallelism, group_into_stacks
from pzbench.common.arrays import Array
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.dataset import Dataset, prepare_dataset
from pzbench.common.galaxies.splits import Role
from pzbench.common.methods import METHOD_VERSION
from pzbench.common.methods.pipeline import Pipeline, SeedResult, SeedResults
from pzbench.common.methods.registry import FLAGGERS, get_flagger, get_photoz_source
from pzbench.common.spec import Spec
from pzbench.common.spec_files import flatten_tree
from pzbench.common.terminal import ProgressCallback

HELD_OUT_ROLES = Role.EVALUATION, Role.VALIDATION, Role.CALIBRATION

# Spec keys, or whole sections, that a stage does not depend on.
_KEYS_IGNORED_BY_SCORES = {"seeds", "device", "margins", "targets", "catalog.name"}
_KEYS_IGNORED_BY_SCORES |= {
    f"{flagger.section}.{key}" for flagger in FLAGGERS.values() for key in flagger.threshold_keys
}
_KEYS_IGNORED_BY_STACK = _KEYS_IGNORED_BY_SCORES | {
    f"{flagger.section}.{key}" for flagger in FLAGGERS.values() for key in flagger.per_slot_keys
}
_KEYS_IGNORED_BY_PHOTOZ = _KEYS_IGNORED_BY_SCORES | {
    "method",
    *(flagger.section for flagger in FLAGGERS.values()),
}


class Trial(NamedTuple):
    """One seed of a candidate, and the file for its result."""

    spec: Spec
    seed: int
    file: Path


type ArraysByPath = dict[Path, Array]
type PathsBySlot = dict[int, Path]
type Stage = Callable[[Pipeline, PathsBySlot, SeedResults, ProgressCallback], ArraysByPath]


@dataclass(frozen=True)
class GridTrainer:
    """Result files are named by a hash of their inputs, so grids can share a cache."""

    cache_directory: Path
    catalog: Catalog
    # The backend, and unless configurations are pooled, the digest of its `Configuration`.
    backend_key: str

    def get_scores_path(self, spec: Spec, seed: int) -> Path:
        """Photo-z and scores of the held-out rows; NaN if training failed."""
        return (
            self.cache_directory
            / f"scores-{self._compute_cache_key(spec, _KEYS_IGNORED_BY_SCORES)}-{seed}.npy"
        )

    def train_candidates(self, pool: Pool, specs: Sequence[Spec]) -> None:
        for spec, *_ in self._group_specs(specs, _KEYS_IGNORED_BY_PHOTOZ):
            if get_photoz_source(spec).fit_scope == "per seed":
                trials = [
                    Trial(spec, seed, self._get_photoz_path(spec, seed)) for seed in spec.seed_range
                ]
                self._run_stage(pool, "photo-z", _compute_photoz, trials)
        for stackable_specs in self._group_specs(specs, _KEYS_IGNORED_BY_STACK):
            candidates = [
                equivalent_specs[0]
                for equivalent_specs in self._group_specs(stackable_specs, _KEYS_IGNORED_BY_SCORES)
            ]
            trials = [
                Trial(candidate, seed, self.get_scores_path(candidate, seed))
                for candidate in candidates
                for seed in candidate.seed_range
            ]
            self._run_stage(pool, "cells", _compute_scores, trials)

    def _run_stage(self, pool: Pool, label: str, stage: Stage, trials: list[Trial]) -> None:
        spec = trials[0].spec
        dataset = prepare_dataset(self.catalog, spec, reserve_held_out=True)
        dataset = attach_shared_photoz(pool, self._get_photoz_path(spec, "shared"), spec, dataset)
        _, stack_size = choose_parallelism(pool, spec, dataset, len(trials))
        pipeline = Pipeline(pool.backend_loader, spec, dataset, stack_size)
        pending_indices = [index for index, trial in enumerate(trials) if not trial.file.exists()]
        jobs: list[Job[ArraysByPath]] = []
        for stack in group_into_stacks(pending_indices, stack_size):
            outcomes = {
                slot: self._create_outcome(trials[index], dataset) for slot, index in stack.items()
            }
            paths_by_slot = {slot: trials[index].file for slot, index in stack.items()}
            jobs.append(partial(stage, pipeline, paths_by_slot, outcomes))
        pool.run_jobs(label, jobs, _save_results)

    def _create_outcome(self, trial: Trial, dataset: Dataset) -> SeedResult:
        """Include the seed's photo-z if it is cached."""
        if not (file := self._get_photoz_path(trial.spec, trial.seed)).exists():
            return SeedResult(trial.seed, trial.spec, dataset)
        z_phot = load_array(file, dataset.redshift.shape, (1,))
        failure = "no photo-z" if np.isnan(z_phot).any() else None
        return SeedResult(trial.seed, trial.spec, dataset.with_photoz(z_phot), failure=failure)

    def _get_photoz_path(self, spec: Spec, seed: int | str) -> Path:
        return (
            self.cache_directory
            / f"photoz-{self._compute_cache_key(spec, _KEYS_IGNORED_BY_PHOTOZ)}-{seed}.npy"
        )

    def _group_specs(self, specs: Sequence[Spec], ignored_keys: set[str]) -> list[list[Spec]]:
        groups = defaultdict(list)
        for spec in specs:
            groups[self._compute_cache_key(spec, ignored_keys)].append(spec)
        return list(groups.values())

    def _compute_cache_key(self, spec: Spec, ignored_keys: set[str]) -> str:
        settings = [
            item
            for item in flatten_tree(spec.model_dump(exclude=ignored_keys))
            if item[0] not in ignored_keys
        ]
        identity = json.dumps([METHOD_VERSION, self.backend_key, self._data_hash, settings])
        return hashlib.sha256(identity.encode()).hexdigest()[:16]

    @cached_property
    def _data_hash(self) -> str:
        return self.catalog.compute_digest()


def _save_results(results: ArraysByPath) -> None:
    for path, array in results.items():
        save_array(path, array)


def _compute_photoz(
    pipeline: Pipeline, paths_by_slot: PathsBySlot, stack: SeedResults, progress: ProgressCallback
) -> ArraysByPath:
    pipeline.estimate_redshifts(stack, progress)
    predictions = {
        slot: [np.nan] if outcome.failure else outcome.dataset.inputs.z_phot
        for slot, outcome in stack.items()
    }
    return {paths_by_slot[slot]: np.asarray(z_phot) for slot, z_phot in predictions.items()}


def _compute_scores(
    pipeline: Pipeline, paths_by_slot: PathsBySlot, stack: SeedResults, progress: ProgressCallback
) -> ArraysByPath:
    pipeline.fit_method(get_flagger(pipeline.spec), stack, progress)
    row_indices = pipeline.dataset.get_row_indices(*HELD_OUT_ROLES)
    predictions = {
        paths_by_slot[slot]: outcome.predict(row_indices)
        for slot, outcome in stack.items()
        if not outcome.failure
    }
    nan_results = dict.fromkeys(
        paths_by_slot.values(), np.full((2, len(row_indices)), np.nan, np.float32)
    )
    return nan_results | {
        file: np.array([prediction.z_phot, prediction.score])
        for file, prediction in predictions.items()
    }
