"""The command that searches a grid of settings."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from pzbench.arguments import parse_fraction
from pzbench.cli import options
from pzbench.common.errors import InputError
from pzbench.common.terminal import log_info

if TYPE_CHECKING:
    from pzbench.benchmarks.tuning.search import TuningObjective, TuningResult

_MAX_PRINTED_CANDIDATES = 15


def tune(
    backend: options.Backend,
    out: Annotated[Path, Option(metavar="DIR", help="For results, and the cache that resumes.")],
    grid: options.Grid = None,
    goal: Annotated[
        str | None, Option(metavar="NAME", help="weak-lensing, supernova or high-redshift.")
    ] = None,
    max_no_loss: Annotated[
        str | None, Option(metavar="FRACTION", help="The cap on NOs lost.", show_default="1%")
    ] = None,
    above: Annotated[
        float | None, Option(metavar="Z", min=0, help="Count only NOs from this redshift up.")
    ] = None,
    window: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="Count only galaxies in this range.")
    ] = None,
    window_on: Annotated[str, Option(metavar="z_phot|z_spec")] = "z_phot",
    spec: options.SpecName = "quick",
    settings: options.Settings = None,
    catalog: options.CatalogNames = None,
    bands: options.Bands = None,
    redshift: options.Redshift = None,
    photoz: options.Photoz = None,
    fluxes: options.Fluxes = False,
    preset: options.Preset = None,
    seeds: Annotated[int, Option(metavar="N", help="Seeds per cell.")] = 4,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    workers: options.Workers = None,
    pool_configurations: options.PoolConfigurations = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Find the settings that catch the most COs under a cap on the NOs lost."""
    from pzbench.benchmarks.study import sweep
    from pzbench.benchmarks.study.plan import build_catalog_settings
    from pzbench.benchmarks.tuning import search
    from pzbench.common.galaxies.catalog_input import CatalogInput
    from pzbench.common.outputs import OutputPolicy
    from pzbench.common.spec_files import list_spec_paths, load_spec

    values_by_key = options.parse_grid(grid)
    objective = _parse_objective(goal, max_no_loss, above, window, window_on)
    catalog_input = CatalogInput.from_options(
        options.unpack_single_catalog(catalog),
        role="training",
        bands=bands,
        fluxes=fluxes,
        redshift=redshift,
        photoz=photoz,
        preset=preset,
    )
    overrides = options.parse_spec_overrides(settings, seeds=seeds, device=device)
    base_spec = load_spec(spec, overrides | build_catalog_settings(catalog_input))
    execution_options = sweep.ExecutionOptions(
        scheduler, workers, pool_configurations=pool_configurations
    )
    output_policy = OutputPolicy(list_spec_paths(spec), overwrite)
    result = search.tune_spec(
        base_spec, values_by_key, objective, backend, out, execution_options, output_policy
    )
    print(_format_result(result))
    cells_name, trade_off_name, winner_name = (path.name for path in result.paths)
    winner_prefix = "" if result.best_index is None else f"{winner_name}, "
    log_info(f"Wrote {winner_prefix}{cells_name} and {trade_off_name} to {out}")
    if result.best_index is None and result.paths.winner.exists():
        log_info(f"The {winner_name} there is from an earlier search; its first line says which.")
    raise Exit(int(result.best_index is None))


def _parse_objective(
    goal: str | None,
    max_no_loss: str | None,
    above: float | None,
    window: str | None,
    window_on: str,
) -> "TuningObjective":
    from pzbench.benchmarks.tuning.search import OBJECTIVES, TuningObjective

    if goal and goal not in OBJECTIVES:
        raise InputError(f"There is no goal {goal!r}. Choose from {', '.join(OBJECTIVES)}.")
    if window_on not in ("z_phot", "z_spec"):
        raise InputError(f"--window-on is {window_on!r}. Choose z_phot or z_spec.")
    overrides: dict[str, Any] = {"window_on": window_on}
    if max_no_loss is not None:
        overrides["max_no_loss"] = parse_fraction(max_no_loss, "--max-no-loss")
    if above is not None:
        overrides["above"] = above
    if window is not None:
        try:
            low, high = overrides["window"] = tuple(map(float, window.split(",")))
        except ValueError:
            low = high = 0
        if not low < high:
            raise InputError(f"--window is {window!r}. Give two rising redshifts, as in 0.3,2.4.")
    objective = replace(OBJECTIVES[goal] if goal else TuningObjective(), **overrides)
    if objective.above >= objective.window[1]:
        raise InputError(
            f"The window ends below --above {objective.above:g}, so no NO would count."
        )
    return objective


def _format_result(result: "TuningResult") -> str:
    from pzbench.common.report.formatting import UNDEFINED, build_table

    def format_percentage(mean: float, sd: float) -> str:
        spread = "" if math.isnan(sd) else f" ± {100 * sd:.2f}"
        return UNDEFINED if math.isnan(mean) else f"{100 * mean:.2f}{spread}"

    def get_sort_key(index: int) -> tuple[bool, bool, float]:
        rates = result.validation[index]
        meets_cap = rates.no_flag_rate <= result.objective.max_no_loss
        is_undefined = math.isnan(rates.no_flag_rate + rates.co_recall)
        return is_undefined, not meets_cap, -rates.co_recall if meets_cap else rates.no_flag_rate

    def format_row(index: int) -> list[str]:
        rates = result.validation[index]
        remark = "over" if rates.no_flag_rate > result.objective.max_no_loss else ""
        return [
            *map(str, result.candidates[index].values()),
            format_percentage(rates.co_recall, rates.co_recall_sd),
            format_percentage(rates.no_flag_rate, rates.no_flag_rate_sd),
            "winner" if index == result.best_index else remark,
        ]

    ranking = sorted(range(len(result.candidates)), key=get_sort_key)
    rows = [format_row(index) for index in ranking[:_MAX_PRINTED_CANDIDATES]]
    keys = [key.removeprefix("classifier.") for key in result.candidates[0]]
    lines = [
        f"Aim: {result.objective}",
        f"The best {len(rows)} of {len(result.candidates)} cells on validation rows (mean ± SD)",
        "",
        str(build_table([*keys, "COs caught, %", "NOs lost, %", ""], rows)),
        "",
    ]
    if (final_rates := result.evaluation) is None:
        if all(math.isnan(rates.no_flag_rate + rates.co_recall) for rates in result.validation):
            cause = "Every cell is undefined: training failed, or the range has no COs or no NOs."
        else:
            cause = "No cell meets the cap. Widen the grid, or raise the cap."
        return "\n".join([*lines, cause])
    co_recall = format_percentage(final_rates.co_recall, final_rates.co_recall_sd)
    no_flag_rate = format_percentage(final_rates.no_flag_rate, final_rates.no_flag_rate_sd)
    conclusion = (
        f"The winner on the evaluation set: {co_recall}% of COs caught, "
        f"{no_flag_rate}% of NOs lost."
    )
    return "\n".join([*lines, conclusion])
