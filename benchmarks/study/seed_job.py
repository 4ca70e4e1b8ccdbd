"""A worker's job in a sweep: train a stack of seeds and record each."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pzbench.backends import load_backend
from pzbench.backends.pool.cores import count_usable_cores
from pzbench.backends.pool.machine import get_peak_host_bytes, measure_environment
from pzbench.benchmarks.study.overlap import compute_sketch
from pzbench.benchmarks.study.records import (
    Curve,
    EvaluationDetail,
    NetworkRecord,
    Run,
    Study,
    Timing,
)
from pzbench.common.arrays import Array, compute_digest
from pzbench.common.backend import Device
from pzbench.common.galaxies.dataset import Dataset
from pzbench.common.galaxies.splits import Role
from pzbench.common.methods.classifier import compute_sampling_orders
from pzbench.common.methods.pipeline import Pipeline, SeedResult
from pzbench.common.methods.registry import get_flagger
from pzbench.common.metrics.curves import RedshiftCounts, RedshiftMap, compute_roc_curve
from pzbench.common.metrics.rates import METRICS, compute_metrics
from pzbench.common.rng import derive_seed, shuffle_rows
from pzbench.common.settings import compute_log_odds
from pzbench.common.terminal import ProgressCallback
from pzbench.common.training.batches import ModelInputs
from pzbench.common.training.loop import TrainingResult

_ALTERNATIVE_THRESHOLDS = 0.1, 0.25, 0.5, 0.75
_SPLIT_HALF_METRICS = "co_flagged", "no_flagged", "auc", "pr_auc"


@dataclass(frozen=True)
class SeedJob:
    backend: str
    device: Device
    study: Study
    dataset: Dataset
    seeds_by_slot: dict[int, int]
    stack_size: int
    worker_count: int
    sweep_id: str | None = None

    def __call__(self, progress: ProgressCallback) -> list[Run]:
        spec = self.study.spec
        on_gpu = self.device == "cuda"
        backend = load_backend(self.backend, self.device)
        start_time = time.perf_counter()
        thread_count = count_usable_cores() if on_gpu else 1
        pipeline = Pipeline(
            lambda: backend,
            spec,
            self.dataset,
            self.stack_size,
            record_curves=True,
            thread_count=thread_count,
        )
        seed_results = pipeline.fit(self.seeds_by_slot, progress).values()
        with ThreadPoolExecutor(thread_count) as thread_pool:
            fields_by_seed = list(thread_pool.map(self._evaluate_seed, seed_results))

        network_seconds = np.array(
            [_sum_network_seconds(seed_result) for seed_result in seed_results]
        )
        other_seconds = (time.perf_counter() - start_time - network_seconds.sum()) / len(
            seed_results
        )
        make_timing = partial(
            Timing,
            stack=len(self.seeds_by_slot),
            workers=self.worker_count,
            sweep_id=self.sweep_id,
            other_seconds=round(other_seconds, 4),
            peak_host_bytes=get_peak_host_bytes(),
            peak_gpu_bytes=backend.peak_gpu_bytes() if on_gpu else None,
        )
        timings = (
            make_timing(train_seconds=train_seconds, compile_seconds=compile_seconds)
            for train_seconds, compile_seconds in network_seconds.round(4)
        )
        environment = measure_environment(self.backend, self.device, spec)
        make_run = partial(Run, study=self.study, backend=self.backend, environment=environment)
        return [
            make_run(timing=seed_timing, **run_fields)
            for seed_timing, run_fields in zip(timings, fields_by_seed, strict=True)
        ]

    def _evaluate_seed(self, seed_result: SeedResult) -> dict[str, Any]:
        """Return the fields of the seed's `Run` that do not describe the whole stack."""
        sampled_rows = next(
            (
                model_inputs.training_rows
                for model_inputs in seed_result.model_inputs.values()
                if model_inputs.is_rebalanced
            ),
            None,
        )
        sketch = None if sampled_rows is None else compute_sketch(sampled_rows, seed_result.seed)
        run_fields = {
            "seed": seed_result.seed,
            "failure": seed_result.failure or "the scores diverged",
            "hashes": self._compute_input_hashes(seed_result),
            "metrics": dict.fromkeys(METRICS),
            "counts": {},
            "networks": {
                name: _build_network_record(seed_result.model_inputs[name], model)
                for name, model in seed_result.training_results.items()
            },
            "training_rows_sketch": sketch,
        }
        row_indices = self.dataset.get_row_indices(Role.EVALUATION)
        if seed_result.failure:
            return run_fields
        prediction = seed_result.predict(row_indices)
        if not np.isfinite(prediction.score).all():
            return run_fields
        flagged = get_flagger(seed_result.spec).apply_threshold(prediction.score)
        columns = prediction.z_phot, self.dataset.redshift[row_indices], prediction.score, flagged
        metrics, counts = compute_metrics(seed_result.spec.outliers, *columns)
        detail = self._compute_detail(seed_result.seed, *columns)
        return run_fields | {
            "failure": None,
            "metrics": metrics,
            "counts": counts,
            "detail": detail,
        }

    def _compute_detail(
        self, seed: int, z_phot: Array, redshift: Array, score: Array, flagged: Array
    ) -> EvaluationDetail:
        spec = self.study.spec
        criteria = spec.outliers
        thresholds = _ALTERNATIVE_THRESHOLDS if get_flagger(spec).has_log_odds else ()
        co_scores = score[criteria.is_co(z_phot, redshift)]
        no_scores = score[criteria.is_no(z_phot, redshift)]
        counts = {}
        for threshold in thresholds:
            cutoff = compute_log_odds(threshold)
            counts[threshold] = int((co_scores > cutoff).sum()), int((no_scores > cutoff).sum())
        halves = []
        for offset in 0, 1:
            columns = (column[offset::2] for column in (z_phot, redshift, score, flagged))
            metrics, _ = compute_metrics(criteria, *columns)
            halves.append({name: _round_metric(metrics[name]) for name in _SPLIT_HALF_METRICS})
        is_first_seed = seed == spec.first_seed
        return EvaluationDetail(
            by_redshift=RedshiftCounts.from_flags(criteria, z_phot, redshift, flagged),
            roc=compute_roc_curve(criteria, z_phot, redshift, score),
            by_threshold=counts,
            halves=halves,
            redshift_map=RedshiftMap.from_redshifts(z_phot, redshift) if is_first_seed else None,
        )

    def _compute_input_hashes(self, seed_result: SeedResult) -> dict[str, str]:
        dataset, shared_photoz = self.dataset, self.dataset.inputs.z_phot
        hashes = {
            "data": self.study.data_hash,
            "split": compute_digest(dataset.roles),
            "draw_keys": compute_digest(
                *compute_sampling_orders(dataset.training_rows, seed_result.seed)
            ),
        }
        if shared_photoz is not None:
            hashes["shared_photoz"] = compute_digest(shared_photoz)
        for name, model_inputs in seed_result.model_inputs.items():
            batch_order_hash = seed_result.training_results[name].order_hash
            first_epoch = shuffle_rows(
                dataset.training_rows, derive_seed(model_inputs.shuffle_seed, 0)
            )
            if not self.study.spec.native.initializer:
                hashes[f"{name}_weights"] = compute_digest(*model_inputs.initial_weights)
            hashes[f"{name}_shuffle_keys"] = compute_digest(first_epoch)
            # Sampled rows depend on a framework's own COs, unless the photo-z is shared.
            if batch_order_hash and (shared_photoz is not None or not model_inputs.is_rebalanced):
                hashes[f"{name}_batches"] = batch_order_hash
        return hashes


def _round_metric(value: float | None) -> float | None:
    return None if value is None else round(value, 5)


def _sum_network_seconds(seed_result: SeedResult) -> tuple[float, float]:
    models = seed_result.training_results.values()
    train_seconds = sum(model.train_seconds for model in models)
    compile_seconds = sum(model.compile_seconds for model in models)
    return train_seconds, compile_seconds


def _build_network_record(
    model_inputs: ModelInputs, training_result: TrainingResult
) -> NetworkRecord:
    def round_loss(loss: float) -> float | None:
        return float(f"{loss:.4g}") if np.isfinite(loss) else None

    return NetworkRecord(
        rows=len(model_inputs.training_rows),
        steps=training_result.steps,
        train_seconds=round(training_result.train_seconds, 4),
        compile_seconds=round(training_result.compile_seconds, 4),
        curve=Curve(
            steps=[point.step for point in training_result.curve],
            seconds=[round(point.seconds, 3) for point in training_result.curve],
            training=[round_loss(point.training_loss) for point in training_result.curve],
            validation=[round_loss(point.validation_loss) for point in training_result.curve],
        ),
    )
