"""Tables of the steady recipe: its verdicts on several splits, and where its variance lies."""

from dataclasses import replace
from statistics import fmean

from pzbench.benchmarks.study.records import Run, get_metric_values
from pzbench.benchmarks.verdict.comparison import compare_studies
from pzbench.benchmarks.verdict.convergence_report import build_time_to_target_table
from pzbench.benchmarks.verdict.variance_tables import build_split_table
from pzbench.common.report.formatting import Table, build_table, format_metric_label
from scripts.publish.studies import (
    BACKENDS,
    format_mean_and_sd,
    get_study_directory,
    load_all_runs,
    load_comparison,
    load_runs,
    load_runs_by_framework,
)

STUDY_PREFIXES = {"shared": "steady", "native": "steady-native"}
SPLITS = {f"COSMOS, split {split}": f"split{split}" for split in (0, 5, 6, 7, 8)}
SAMPLES = SPLITS | {"HSC sample": "hsc"}
RATES = "co_flagged", "no_flagged", "outlier_rate"


def build_tables() -> dict[str, Table]:
    return {
        "recipes": _build_recipe_table(),
        "steady": _build_sample_table(),
        "steady-variance": _build_variance_table(),
        "time-to-target": build_time_to_target_table(load_runs_by_framework("steady-split0")),
    }


def _build_recipe_table() -> Table:
    """The README's table."""
    recipes = {"steady": ("steady-split0", "steady-native-split0"), "paper": ("study", "native")}
    columns = [
        [
            load_comparison(shared).verdict,
            load_comparison(native).verdict,
            str(len(load_runs(shared))),
            *(format_mean_and_sd(load_all_runs(shared), metric) for metric in RATES),
            f"{_compute_training_minutes(shared):.1f}",
        ]
        for shared, native in recipes.values()
    ]
    names = [
        "verdict from a shared start",
        "verdict with each framework's defaults",
        "seeds",
        *map(format_metric_label, RATES),
        "training all three, minutes",
    ]
    header = ["on COSMOS", *(f"--spec {name}" for name in recipes)]
    rows = map(list, zip(names, *columns, strict=True))
    return build_table(header, rows, caption="The two recipes; rates are from the shared start.")


def _compute_training_minutes(study: str) -> float:
    return sum(run.timing.train_seconds / run.timing.workers for run in load_all_runs(study)) / 60


def _build_sample_table() -> Table:
    def format_co_recall(study_runs: list[Run]) -> str:
        return f"{100 * fmean(get_metric_values(study_runs, 'co_flagged')):.1f}"

    sections = [
        [
            [
                sample,
                start,
                load_comparison(study).verdict,
                str(len(load_comparison(study).get_metrics_with_verdict("equivalent"))),
                " / ".join(format_co_recall(load_runs(study, backend)) for backend in BACKENDS),
                *(format_mean_and_sd(load_all_runs(study), metric) for metric in RATES),
            ]
            for sample, suffix in SAMPLES.items()
            for study in [f"{prefix}-{suffix}"]
        ]
        for start, prefix in STUDY_PREFIXES.items()
    ]
    recall_header = "COs flagged, PyTorch / TensorFlow / JAX"
    header = [
        "sample",
        "start",
        "verdict",
        "tests inside",
        recall_header,
        *map(format_metric_label, RATES),
    ]
    caption = "The steady recipe. Mean ± SD is over the seeds of all three frameworks."
    return build_table(header, *sections, caption=caption)


def _build_variance_table() -> Table:
    variances = [
        replace(variance, settings=start)
        for start, prefix in STUDY_PREFIXES.items()
        for variance in compare_studies(
            *(get_study_directory(f"{prefix}-{suffix}") for suffix in SPLITS.values()),
            within_studies=True,
        ).split_variance
    ]
    table = build_split_table(variances)
    return replace(table, caption=f"Five splits of COSMOS. {table.caption}")
