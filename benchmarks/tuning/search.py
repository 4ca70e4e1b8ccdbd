"""Grid search: choose the candidate that best meets an objective on validation rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from pzbench.benchmarks.study.grid import Grid, expand_grid, require_used_keys
from pzbench.benchmarks.study.shared_photoz import load_array
from pzbench.benchmarks.study.sweep import ExecutionOptions
from pzbench.benchmarks.tuning.directory import ResultPaths, TuningDirectory, plot_trade_off
from pzbench.benchmarks.tuning.grid import HELD_OUT_ROLES, GridTrainer
from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.files import create_directory
from pzbench.common.galaxies.catalog import load_catalog
from pzbench.common.galaxies.input_paths import list_training_paths
from pzbench.common.galaxies.splits import Role, assign_roles
from pzbench.common.methods.registry import get_flagger
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.outputs import DEFAULT_OUTPUT_POLICY, OutputPolicy
from pzbench.common.spec import Spec
from pzbench.common.spec_files import flatten_tree, override_spec
from pzbench.common.terminal import log_info

# All candidates must be evaluated on the same rows and seeds.
_FIXED_KEY_PREFIXES = (
    "split",
    "catalog",
    "seeds",
    "first_seed",
    "device",
    "margins",
    "targets",
    "outliers",
    "format_version",
)


@dataclass(frozen=True)
class TuningObjective:
    """Maximise CO recall in `window`, flagging at most `max_no_loss` of its NOs at z >= `above`."""

    max_no_loss: float = 0.01
    above: float = 0
    window: tuple[float, float] = (0, math.inf)
    window_on: Literal["z_phot", "z_spec"] = "z_phot"

    def compute_rates(
        self, criteria: OutlierCriteria, z_phot: Array, redshift: Array, flagged: Array
    ) -> tuple[float, float]:
        """Return CO recall and the NOs' false-positive rate; NaN where the class is empty."""
        z = z_phot if self.window_on == "z_phot" else redshift
        in_window = (z >= self.window[0]) & (z <= self.window[1])
        co_mask = in_window & criteria.is_co(z_phot, redshift)
        no_mask = in_window & criteria.is_no(z_phot, redshift) & (redshift >= self.above)
        co_recall, no_flag_rate = (
            float(flagged[mask].mean()) if mask.any() else math.nan for mask in (co_mask, no_mask)
        )
        return co_recall, no_flag_rate

    def __str__(self) -> str:
        above = f" at z >= {self.above:g}" if self.above else ""
        low, high = self.window
        window = (
            f", within {low:g} <= {self.window_on} <= {high:g}" if low or high < math.inf else ""
        )
        return f"most COs caught for at most {100 * self.max_no_loss:g}% of NOs lost{above}{window}"


# The redshift ranges are those that Singal et al. 2022 discuss; the limits are pzbench's.
OBJECTIVES = {
    "weak-lensing": TuningObjective(0.02, window=(0.3, 2.4)),
    "supernova": TuningObjective(0.01, window=(0, 1.2)),
    "high-redshift": TuningObjective(0.02, above=2),
}


@dataclass(frozen=True)
class CandidateRates:
    """Mean and SD over seeds; NaN if undefined for any seed, or if one failed."""

    co_recall: float
    no_flag_rate: float
    co_recall_sd: float
    no_flag_rate_sd: float


@dataclass(frozen=True)
class TuningResult:
    objective: TuningObjective
    candidates: list[dict[str, object]]
    validation: list[CandidateRates]
    best_index: int | None
    evaluation: CandidateRates | None
    paths: ResultPaths


def tune_spec(
    spec: Spec,
    grid_values: Grid,
    objective: TuningObjective,
    backend: str,
    output_directory: Path,
    execution: ExecutionOptions,
    outputs: OutputPolicy = DEFAULT_OUTPUT_POLICY,
) -> TuningResult:
    """Write the `ResultPaths`; the best spec only if a candidate meets `max_no_loss`."""
    flagger = get_flagger(spec)
    default_grid = {
        f"{flagger.section}.{key}": choices for key, choices in flagger.default_grid.items()
    }
    candidates = _list_candidates(grid_values or default_grid)
    candidate_keys = dict.fromkeys(key for candidate in candidates for key in candidate)
    specs = [override_spec(spec, candidate) for candidate in candidates]
    require_used_keys(candidate_keys, specs)
    # A table in the grid sets only some keys of its section, and `spec` supplies the others.
    spec_values = dict(flatten_tree(spec.model_dump()))
    candidates = [
        {key: candidate.get(key, spec_values[key]) for key in candidate_keys}
        for candidate in candidates
    ]
    catalog = load_catalog(spec.catalog)
    directory = TuningDirectory(
        output_directory, backend, outputs.with_inputs(list_training_paths(spec.catalog.name))
    )
    directory.check_outputs()
    log_info(f"{len(candidates)} cells x {spec.seeds} seeds on {catalog.label}: {objective}")
    with execution.open_pool(backend, spec) as pool:
        log_info(f"Training with {pool.configuration}")
        digest = "" if execution.pool_configurations else pool.configuration.compute_digest()
        for candidate in {(each.matmul_precision, each.native): each for each in specs}.values():
            pool.record_matmul_precision(candidate)  # refuses before any cell trains
        grid = GridTrainer(directory.cache_directory, catalog, backend + digest)
        create_directory(grid.cache_directory)
        grid.train_candidates(pool, specs)

    roles = assign_roles(catalog, spec, reserve_held_out=True)
    held_out_mask = np.isin(roles, HELD_OUT_ROLES)

    def evaluate_candidate(candidate: Spec, row_mask: Array) -> CandidateRates:
        rates_by_seed = np.full((candidate.seeds, 2), np.nan)
        for seed_index, seed in enumerate(candidate.seed_range):
            scores = load_array(
                grid.get_scores_path(candidate, seed), (2, int(held_out_mask.sum()))
            )
            z_phot, score = scores[:, row_mask[held_out_mask]]
            if np.isfinite(score).all():
                flagged = get_flagger(candidate).apply_threshold(score)
                rates_by_seed[seed_index] = objective.compute_rates(
                    spec.outliers, z_phot, catalog.redshift[row_mask], flagged
                )
        sd = rates_by_seed.std(axis=0, ddof=1) if candidate.seeds > 1 else np.full(2, np.nan)
        return CandidateRates(*rates_by_seed.mean(axis=0).tolist(), *sd.tolist())

    validation = [
        evaluate_candidate(candidate, held_out_mask & (roles != Role.EVALUATION))
        for candidate in specs
    ]
    no_flag_rates = [rates.no_flag_rate for rates in validation]
    co_recalls = [rates.co_recall for rates in validation]
    feasible_indices = [
        index
        for index in range(len(specs))
        if no_flag_rates[index] <= objective.max_no_loss and not math.isnan(co_recalls[index])
    ]
    best_index = max(
        feasible_indices, key=lambda index: (co_recalls[index], -no_flag_rates[index]), default=None
    )
    figure = plot_trade_off(no_flag_rates, co_recalls, objective.max_no_loss, best_index)
    best_spec = None if best_index is None else specs[best_index]
    paths = directory.write_results(
        _build_csv_rows(candidates, validation, best_index), figure, str(objective), best_spec
    )
    evaluation = evaluate_candidate(best_spec, roles == Role.EVALUATION) if best_spec else None
    return TuningResult(objective, candidates, validation, best_index, evaluation, paths)


def _list_candidates(grid_values: Grid) -> list[dict[str, object]]:
    for key in grid_values:
        if key.startswith(_FIXED_KEY_PREFIXES):
            raise InputError(f"{key} cannot vary between cells. Fix it with --set.")
    if not grid_values:
        raise InputError("This method has no default grid. Pass --grid KEY=A,B,...")
    return expand_grid(grid_values)


def _build_csv_rows(
    candidates: list[dict[str, object]], validation: list[CandidateRates], best_index: int | None
) -> list[Mapping[str, object]]:
    rows: list[Mapping[str, object]] = []
    for index, (candidate, rates) in enumerate(zip(candidates, validation, strict=True)):
        rate_columns = {
            "caught": rates.co_recall,
            "lost": rates.no_flag_rate,
            "caught_sd": rates.co_recall_sd,
            "lost_sd": rates.no_flag_rate_sd,
        }
        row: dict[str, object] = {key: str(value) for key, value in candidate.items()}
        row |= {name: None if math.isnan(rate) else rate for name, rate in rate_columns.items()}
        rows.append(row | {"winner": index == best_index})
    return rows
