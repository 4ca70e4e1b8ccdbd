"""Tables of a comparison's metrics: each arm's means, and each pair's tests."""

from collections.abc import Iterable, Sequence

from pzbench.benchmarks.verdict import result_rows
from pzbench.benchmarks.verdict.arm_summary import MetricSummary
from pzbench.benchmarks.verdict.comparison import Comparison, PairComparison
from pzbench.benchmarks.verdict.equivalence import Difference, combine_verdicts
from pzbench.benchmarks.verdict.terms import PARITY_LABELS, format_metric_term, format_percentage
from pzbench.common.metrics.rates import METRICS
from pzbench.common.report.formatting import UNDEFINED, Table, build_table, format_metric_value

_BINOMIAL_HEADER = "binomial SE", "n"
_LARGEST_ERROR_NOTE = " The binomial SE shown is the largest among the arms."


def build_overview_table(comparison: Comparison, max_arm_columns: int = 4) -> Table:
    """A column for each arm, or a row for each if they are many or come from a grid."""
    is_grid = comparison.within_studies and len(comparison.studies) > 1
    if is_grid or len(comparison.groups) > max_arm_columns:
        return _build_arm_rows(comparison)
    return _build_arm_columns(comparison)


def _build_arm_columns(comparison: Comparison) -> Table:
    groups = comparison.groups.values()

    def format_verdict_cells(metric: str) -> list[str]:
        tests = [pair.metrics[metric] for pair in comparison.pairs if metric in pair.metrics]
        if not tests:
            return []
        return [format_metric_value(metric, tests[0].margin), combine_verdicts(tests)]

    metric_rows = [
        [
            format_metric_term(metric),
            *(_format_mean_and_sd(metric, group.metrics[metric]) for group in groups),
            *_format_binomial_error(metric, (group.metrics[metric] for group in groups)),
            *format_verdict_cells(metric),
        ]
        for metric in METRICS
    ]
    run_rows = [
        ["seeds (failed)", *(f"{group.seeds} ({group.failed})" for group in groups)],
        ["parity", *(PARITY_LABELS[group.parity] for group in groups)],
    ]
    header = [
        "metric",
        *(comparison.labels[arm_id] for arm_id in comparison.groups),
        *_BINOMIAL_HEADER,
    ]
    caption = (
        "Mean ± SD over seeds, on the evaluation set. The binomial standard error (SE) comes from "
        "the n galaxies that a rate counts, and more seeds do not reduce it."
    )
    if len(comparison.studies) > 1:
        caption += _LARGEST_ERROR_NOTE
    return build_table(
        header + ["margin", "result"] * bool(comparison.pairs),
        metric_rows,
        run_rows,
        caption=caption,
        records=result_rows.list_arm_rows(comparison),
    )


def _build_arm_rows(comparison: Comparison) -> Table:
    def format_verdict(arm_id: str) -> str:
        pairs = (pair for pair in comparison.pairs if arm_id in (pair.first, pair.second))
        tests = [test for pair in pairs for test in pair.metrics.values()]
        return combine_verdicts(tests) if tests else "not tested"

    metrics = list(comparison.margins)
    sections: dict[str, list[list[str]]] = {}
    for arm_id, group in comparison.groups.items():
        sections.setdefault(group.source, []).append(
            [
                comparison.labels[arm_id],
                f"{group.seeds} ({group.failed})",
                *(_format_mean_and_sd(metric, group.metrics[metric]) for metric in metrics),
                format_verdict(arm_id),
            ]
        )
    summaries = [group.metrics for group in comparison.groups.values()]
    errors = [_format_binomial_error(name, (item[name] for item in summaries)) for name in metrics]
    metric_names = (format_metric_term(metric, "\n") for metric in metrics)
    return build_table(
        ["arm", "seeds (failed)", *metric_names, "result"],
        *sections.values(),
        [[title, "", *cells] for title, *cells in zip(_BINOMIAL_HEADER, *errors, strict=True)],
        caption="Mean ± SD over seeds, on the evaluation set, with the result of each arm's tests."
        + _LARGEST_ERROR_NOTE,
        records=result_rows.list_arm_rows(comparison),
    )


def _format_mean_and_sd(metric: str, values: MetricSummary) -> str:
    sd = "" if values.sd is None else f" ± {format_metric_value(metric, values.sd)}"
    return format_metric_value(metric, values.mean) + sd


def _format_binomial_error(metric: str, summaries: Iterable[MetricSummary]) -> tuple[str, str]:
    """The largest error among the arms, and its number of galaxies."""
    errors = [
        (item.binomial_error, item.galaxies)
        for item in summaries
        if item.binomial_error is not None and item.galaxies
    ]
    if not errors:
        return "", ""
    error, galaxy_count = max(errors)
    return format_metric_value(metric, error), f"{galaxy_count:,.0f}"


def build_differences_table(pairs: Sequence[PairComparison], confidence: float) -> Table:
    def format_sd_ratio(test: Difference) -> str:
        interval = test.sd_ratio_interval
        bounds = " ({:.2f} to {:.2f})".format(*interval) if interval else ""
        return UNDEFINED if test.sd_ratio is None else f"{test.sd_ratio:.2f}{bounds}"

    def format_row(metric: str, test: Difference) -> list[str]:
        estimates = test.mean, *(test.interval or (None, None))
        return [
            format_metric_term(metric),
            *(format_metric_value(metric, value, "+") for value in estimates),
            format_metric_value(metric, test.smallest_margin),
            test.verdict,
            format_sd_ratio(test),
        ]

    def format_heading(pair: PairComparison) -> list[str]:
        return [f"{pair.label}, {pair.seed_count} seeds"]

    header = ["pair and metric", "difference", "from", "to", "smallest margin", "result"]
    caption = (
        "Equivalence tests (TOST): mean paired differences, and ratios of the SDs over seeds, with "
        f"{format_percentage(confidence)} confidence intervals. A pair is equivalent at any margin "
        "above its smallest margin."
    )
    return build_table(
        [*header, "SD ratio"],
        *(
            [format_heading(pair), *(format_row(*item) for item in pair.metrics.items())]
            for pair in pairs
        ),
        caption=caption,
        records=result_rows.list_test_rows(pairs),
    )


def build_spread_table(comparison: Comparison) -> Table:
    def format_row(metric: str, label: str, values: MetricSummary) -> list[str]:
        statistics = values.mean, values.sd, values.lowest, values.highest
        return [
            format_metric_term(metric),
            label,
            str(values.seeds),
            *(format_metric_value(metric, value) for value in statistics),
            *_format_binomial_error(metric, [values]),
        ]

    sections = (
        [
            format_row(metric, comparison.labels[arm_id], group.metrics[metric])
            for arm_id, group in comparison.groups.items()
        ]
        for metric in METRICS
    )
    return build_table(
        ["metric", "arm", "seeds", "mean", "SD", "lowest", "highest", *_BINOMIAL_HEADER],
        *sections,
        caption="Each metric over the seeds in which it is defined.",
        records=result_rows.list_metric_rows(comparison),
    )
