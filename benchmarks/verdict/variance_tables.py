"""Tables of the analyses of variance."""

from collections.abc import Iterable, Sequence

from pzbench.benchmarks.verdict.comparison import Comparison
from pzbench.benchmarks.verdict.labels import join_words
from pzbench.benchmarks.verdict.split_variance import SplitVariance
from pzbench.benchmarks.verdict.terms import format_metric_term
from pzbench.common.report.formatting import Table, build_table, format_metric_value

_MAX_HEADER_AXIS_COUNT = 2
_EXPLANATION = (
    "An SD of means excludes the noise of the seeds, and is 0 if that noise explains all of their "
    "differences. The residual is the scatter of one seed about those means."
)


def build_variance_table(comparison: Comparison) -> Table:
    axes = join_words(comparison.variance_axes)
    rows, records = [], []
    for metric, variance in comparison.variance.items():
        sds = _compute_sds(
            [variance.seed, variance.framework, variance.residual] if variance else [None] * 3
        )
        rows.append([format_metric_term(metric), *(format_metric_value(metric, sd) for sd in sds)])
        columns = zip(["sd_over_seeds", "sd_of_arm_means", "residual_sd"], sds, strict=True)
        records.append({"metric": metric, "axes": axes, **dict(columns)})
    subject = axes if len(comparison.variance_axes) <= _MAX_HEADER_AXIS_COUNT else "arm"
    return build_table(
        ["metric", "SD over seeds", f"SD of {subject} means", "residual SD"],
        rows,
        caption=f"Analysis of variance, over arms that differ in {axes}. {_EXPLANATION}",
        records=records,
    )


def build_split_table(variances: Sequence[SplitVariance]) -> Table:
    """A section for each set of splits."""
    has_settings = any(item.settings for item in variances)
    names = ["sd_of_split_means", "sd_over_seeds", "sd_of_framework_means", "residual_sd"]
    sections: dict[str, list[list[str]]] = {}
    records = []
    for item in variances:
        sds = _compute_sds([item.split, item.seed, item.framework, item.residual])
        cells = (format_metric_value(item.metric, sd) for sd in sds)
        row = [format_metric_term(item.metric), *[item.settings] * has_settings, *cells]
        sections.setdefault(item.settings, []).append(row)
        columns = dict(zip(names, sds, strict=True))
        records.append({"metric": item.metric, "settings": item.settings, **columns})
    caption = f"Analysis of variance by split, seed and framework. {_EXPLANATION}"
    if other_axes := sorted({axis for item in variances for axis in item.other_axes}):
        caption += f" The splits also differ in {join_words(other_axes)}."
    header = ["SD of split means", "SD over seeds", "SD of framework means", "residual SD"]
    return build_table(
        ["metric", *["settings"] * has_settings, *header],
        *sections.values(),
        caption=caption,
        records=records,
    )


def _compute_sds(variances: Iterable[float | None]) -> list[float | None]:
    return [None if variance is None else variance**0.5 for variance in variances]
