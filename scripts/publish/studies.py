"""The published studies, and cells that summarise their seeds."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean, stdev

from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.study.records import Run, get_metric_values
from pzbench.benchmarks.verdict.arms import group_arms
from pzbench.benchmarks.verdict.comparison import Comparison, ComparisonOptions, compare_arms
from pzbench.benchmarks.verdict.equivalence import Difference
from pzbench.benchmarks.verdict.sources import load_sources
from pzbench.common.report.figures import format_framework_label
from pzbench.common.report.formatting import UNDEFINED, format_metric_interval, format_metric_value
from pzbench.common.settings import Margins

RESULTS_DIRECTORY = Path("results")
BACKENDS = "torch", "tf", "jax"
VERDICT_METRICS = list(Margins.model_fields)


def get_study_directory(study: str) -> Path:
    return RESULTS_DIRECTORY / "studies" / study


def load_runs(study: str, backend: str = "jax") -> list[Run]:
    return [run for run in load_all_runs(study) if run.backend == backend]


def load_runs_by_framework(study: str, backends: Sequence[str] = BACKENDS) -> dict[str, list[Run]]:
    return {format_framework_label(backend): load_runs(study, backend) for backend in backends}


@cache
def load_all_runs(study: str) -> list[Run]:
    all_runs = StudyDirectory(get_study_directory(study)).read_runs()
    if failed_seeds := [run.seed for run in all_runs if run.failure]:
        raise SystemExit(f"Seeds {failed_seeds} of {study} failed, and its tables would hide that.")
    return all_runs


@cache
def load_comparison(study: str, other_study: str | None = None) -> Comparison:
    sources = load_sources(map(get_study_directory, filter(None, [study, other_study])))
    return compare_arms(group_arms(sources), ComparisonOptions(), format_framework_label)


def compute_paired_differences(
    study: str, baseline_study: str, backend: str = "jax"
) -> dict[str, Difference]:
    """Each metric in `study` minus that in `baseline_study`, paired by seed."""
    comparison = load_comparison(study, baseline_study)
    return next(
        p.metrics for p in comparison.pairs if comparison.groups[p.first].backend == backend
    )


def format_mean_and_sd(study_runs: Sequence[Run], metric: str, with_range: bool = False) -> str:
    if not (values := get_metric_values(study_runs, metric)):
        return UNDEFINED
    if min(values) == max(values):
        return format_metric_value(metric, values[0])
    cell = (
        f"{format_metric_value(metric, fmean(values))} ± "
        f"{format_metric_value(metric, stdev(values))}"
    )
    return (
        f"{cell} ({format_metric_interval(metric, (min(values), max(values)))})"
        if with_range
        else cell
    )


def format_difference_with_interval(metric: str, difference: Difference) -> str:
    return (
        f"{format_metric_value(metric, difference.mean, '+')} "
        f"({format_metric_interval(metric, difference.interval, '+')})"
    )
