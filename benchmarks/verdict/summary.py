"""Comparisons and parity checks as tables and text."""

from collections.abc import Sequence
from textwrap import fill

from pzbench.benchmarks.study.parity import PACE_TOLERANCE, Parity
from pzbench.benchmarks.verdict import metric_tables, time_tables, variance_tables
from pzbench.benchmarks.verdict.comparison import Comparison
from pzbench.benchmarks.verdict.labels import find_differing_settings, format_setting, join_words
from pzbench.benchmarks.verdict.notes import describe_caveats, describe_environments
from pzbench.benchmarks.verdict.terms import PARITY_LABELS
from pzbench.benchmarks.verdict.text_summary import format_seed_advice, format_time_check
from pzbench.common.report.formatting import Table, build_table
from pzbench.common.terminal import escape_unprintable

_MAX_REASON_COUNT = 6


def summarise_comparison(comparison: Comparison, details: bool = False) -> str:
    """The means, the times and the verdict; with `details`, every test and variance too."""
    tables = (
        [metric_tables.build_overview_table(comparison, max_arm_columns=6)]
        if comparison.groups
        else []
    )
    if details and comparison.pairs:
        tables += [
            metric_tables.build_differences_table(comparison.pairs, comparison.confidence),
            variance_tables.build_variance_table(comparison),
        ]
    tables.append(variance_tables.build_split_table(comparison.split_variance))
    tables.append(time_tables.build_time_table(comparison))
    if details or len(comparison.studies) == 1:
        tables.append(time_tables.build_time_ratio_table(comparison))
    paragraphs = [
        _format_heading(comparison),
        *(f"{fill(table.caption, 100)}\n\n{table}" for table in tables if table.rows),
        "\n".join(
            fill(line, 100)
            for line in [*describe_environments(comparison), *describe_caveats(comparison)]
        ),
        _format_verdict(comparison),
    ]
    return escape_unprintable("\n\n".join(filter(None, paragraphs)))


def summarise_parity(parity: Parity) -> str:
    subject = f"{parity.backend} on {parity.environment.hardware}"
    return f"{build_parity_table([parity])}\n\nParity of {subject}: {PARITY_LABELS[parity.passed]}"


def build_parity_table(parities: Sequence[Parity]) -> Table:
    rows = [
        [
            f"{parity.backend}, {parity.environment.device}",
            check.network,
            "float64" if check.precision == "float64" else parity.environment.matmul_precision,
            *map(str, (check.stack, check.steps)),
            "not finite" if check.error is None else f"{check.error:.1e}",
            f"{check.tolerance:.1e}",
            "" if check.pace is None else f"{check.pace:.2f}",
            PARITY_LABELS[check.passed],
        ]
        for parity in parities
        for check in parity.checks
    ]
    header = ["backend", "network", "precision", "stack", "steps", "error", "tolerance", "pace"]
    caption = (
        "Relative L2 error of the weights against the reference. The pace is how far they moved "
        f"in a long block, over the reference's, and must be within {PACE_TOLERANCE} of 1."
    )
    records = [
        {"backend": parity.backend}
        | parity.environment.model_dump(include={"device", "matmul_precision"})
        | check.model_dump(exclude={"drift", "reference_drift"})
        for parity in parities
        for check in parity.checks
    ]
    return build_table([*header, "result"], rows, caption=caption, records=records)


def _format_heading(comparison: Comparison) -> str:
    studies = comparison.studies
    labels_by_source: dict[str, list[str]] = {}
    for arm_id, group in comparison.groups.items():
        labels_by_source.setdefault(group.source, []).append(comparison.labels[arm_id])
    lines = []
    for (source, labels), study in zip(labels_by_source.items(), studies, strict=True):
        text = f"{study.id}: {study.catalog}, {study.galaxies:,} galaxies, {study.spec.precision}"
        if study.spec.matmul_precision != "float32":
            text += f" with {study.spec.matmul_precision} matrix products"
        if len(studies) == 1:
            lines.append(f"Study {text}")
        else:
            arm_list = "" if comparison.within_studies else f"; {', '.join(labels)}"
            lines.append(f"{source}: study {text}{arm_list}")
    lines += [
        f"  {key}: {' against '.join(dict.fromkeys(map(format_setting, values)))}"
        for key, values in find_differing_settings(studies).items()
    ]
    if comparison.axes and comparison.axes != ["framework"]:
        lines.append(f"Compared by {join_words(comparison.axes)}.")
    return "\n".join(lines)


def _format_verdict(comparison: Comparison) -> str:
    parity = ", ".join(
        f"{comparison.labels[arm_id]} {PARITY_LABELS[passed]}"
        for arm_id, passed in comparison.parity.items()
    )
    reasons = comparison.reasons
    if (omitted_count := len(reasons) - _MAX_REASON_COUNT) > 1:
        reasons = [*reasons[:_MAX_REASON_COUNT], f"and {omitted_count} more (--json lists them)"]
    subject = "Metrics" if comparison.time_verdict else "Verdict"
    lines = [
        f"Parity with the NumPy reference: {parity}",
        f"{subject}: {comparison.metric_verdict}; {'; '.join(reasons)}.",
    ]
    if comparison.seeds_to_decide:
        lines.append(f"{format_seed_advice(comparison)} (--seeds).")
    if comparison.time_verdict:
        lines += [format_time_check(comparison), f"Verdict: {comparison.verdict}."]
    return "\n".join(lines)
