"""The steady recipe in each matmul precision, as the NumPy reference emulates it."""

from pzbench.backends import REFERENCE
from pzbench.common.report.formatting import (
    Table,
    build_table,
    format_metric_label,
    format_metric_value,
)
from scripts.publish.studies import (
    VERDICT_METRICS,
    compute_paired_differences,
    format_difference_with_interval,
    format_mean_and_sd,
    load_comparison,
    load_runs,
)

BASELINE_STUDY = "steady-float32"
STUDIES = {"emulated TF32": "steady-tf32", "emulated bfloat16": "steady-bfloat16"}


def build_tables() -> dict[str, Table]:
    baseline_runs = load_runs(BASELINE_STUDY, REFERENCE)
    differences = [
        compute_paired_differences(study, BASELINE_STUDY, REFERENCE) for study in STUDIES.values()
    ]
    metric_rows = [
        [
            format_metric_label(metric),
            format_mean_and_sd(baseline_runs, metric),
            format_metric_value(metric, differences[0][metric].margin),
            *(format_difference_with_interval(metric, tests[metric]) for tests in differences),
        ]
        for metric in VERDICT_METRICS
    ]
    verdict_row = [
        "verdict",
        f"{len(baseline_runs)} seeds",
        "",
        *map(_format_verdict, STUDIES.values()),
    ]
    header = ["metric", "float32", "margin", *(f"{name} - float32" for name in STUDIES)]
    caption = "Matmul precision, emulated in NumPy: paired differences with 90% intervals."
    return {"matmul-precision": build_table(header, metric_rows, [verdict_row], caption=caption)}


def _format_verdict(study: str) -> str:
    comparison = load_comparison(study, BASELINE_STUDY)
    seed_count = comparison.seeds_to_decide
    return f"{comparison.verdict}, needs {seed_count} seeds" if seed_count else comparison.verdict
