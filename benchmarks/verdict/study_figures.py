"""Figures that compare the arms of a comparison, which they take by label."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle, product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pzbench.benchmarks.study.parity import FLOAT64_TOLERANCE, Parity
from pzbench.benchmarks.study.parity_cases import LONG_STEPS
from pzbench.benchmarks.study.records import Run, get_metric_values, group_networks_by_method
from pzbench.benchmarks.verdict.arm_summary import TimingSummary
from pzbench.benchmarks.verdict.comparison import PairComparison
from pzbench.benchmarks.verdict.equivalence import DEFAULT_CONFIDENCE
from pzbench.benchmarks.verdict.terms import format_metric_term, format_percentage
from pzbench.common.metrics.rates import METRICS
from pzbench.common.report.figures import add_side_legend, create_panels, get_series_style
from pzbench.common.report.formatting import format_metric_value

_PAIR_COLORS = "#332288", "#aa4499", "#b8860b", "#44aa99", "#cc3311", "#33bbee"
_PAIR_MARKERS = "o", "^", "D", "v", "P"


def format_difference_axis_label(confidence: float = DEFAULT_CONFIDENCE) -> str:
    return (
        f"mean paired difference and its {format_percentage(confidence)} confidence interval, "
        "in margins"
    )


def plot_seed_metrics(groups: Mapping[str, Sequence[Run]], metrics: Sequence[str]) -> Figure:
    figure, axes_row = create_panels(len(metrics), height=1.5 + 0.5 * len(groups))
    for axes, metric in zip(axes_row, metrics, strict=True):
        scale = 100 if METRICS[metric].is_percentage else 1
        for position, (label, runs) in enumerate(groups.items()):
            values = [scale * value for value in get_metric_values(runs, metric)]
            y = position + np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]
            color = get_series_style(label, list(groups))["color"]
            axes.plot(values, y, ".", color=color, alpha=0.7)
            if values:
                axes.vlines(fmean(values), position - 0.4, position + 0.4, color="k", zorder=3)
        axes.set_yticks(
            range(len(groups)), list(groups) if axes is axes_row[0] else [""] * len(groups)
        )
        axes.set_ylim(len(groups) - 0.5, -0.5)
        axes.locator_params(axis="x", nbins=3)
        axes.tick_params(axis="x", labelsize="small", labelrotation=45)
        axes.set_title(format_metric_term(metric, "\n"), fontsize="small")
    return figure


def plot_differences(
    pairs: Sequence[PairComparison],
    noise_floors: Sequence[PairComparison] = (),
    confidence: float = DEFAULT_CONFIDENCE,
) -> Figure:
    series = [*pairs, *noise_floors]
    column_count = 2 if max(len(pair.label) for pair in series) < 36 else 1
    legend_height = 0.2 * len(series) / column_count
    height = 1.1 + legend_height + len(series[0].metrics) * (0.45 + 0.06 * len(series))
    figure, (axes,) = create_panels(1, height=height, width=7.5)
    draw_differences(axes, pairs, noise_floors)
    axes.set_xlabel(format_difference_axis_label(confidence))
    figure.legend(loc="outside upper center", ncols=column_count, frameon=False)
    return figure


def draw_differences(
    axes: Axes, pairs: Sequence[PairComparison], noise_floors: Sequence[PairComparison] = ()
) -> None:
    """In units of each metric's margin, so that one axis serves all."""
    styles = cycle(product(_PAIR_MARKERS, _PAIR_COLORS))
    series = [(pair, *style) for pair, style in zip(pairs, styles, strict=False)]
    series += [(pair, "s", "0.35") for pair in noise_floors]
    metrics = series[0][0].metrics
    axes.axvspan(-1, 1, color="#e8f0e8", zorder=0)
    axes.axvline(0, color="0.6", linewidth=0.8)
    offsets = np.linspace(-0.42, 0.42, len(series) + 2)[1:-1]
    for (pair, marker, color), offset in zip(series, offsets, strict=True):
        estimates = [
            (difference.mean, difference.interval and difference.interval[1], difference.margin)
            for difference in pair.metrics.values()
        ]
        mean, high, margin = np.array(estimates, float).T
        positions = np.arange(len(metrics)) + offset
        style: dict[str, Any] = {"color": color, "label": pair.label, "markersize": 4}
        axes.errorbar(mean / margin, positions, xerr=(high - mean) / margin, fmt=marker, **style)
    names = [
        format_metric_term(metric, "\n") + f"\nmargin {format_metric_value(metric, test.margin)}"
        for metric, test in metrics.items()
    ]
    axes.set_yticks(range(len(metrics)), names)
    axis_limit = max(1.25, *np.abs(axes.get_xlim()))
    axes.set(xlim=(-axis_limit, axis_limit), ylim=(len(metrics) - 0.5, -0.5))


def plot_drift(parities: Sequence[Parity]) -> Figure:
    """Each backend's largest stack: that is the loop that its sweep ran."""
    networks = sorted({check.network for parity in parities for check in parity.checks})
    figure, axes_row = create_panels(len(networks), height=3.8)
    backends = [parity.backend for parity in parities]
    for axes, network in zip(axes_row, networks, strict=True):
        for parity in parities:
            network_checks = [check for check in parity.checks if check.network == network]
            if not network_checks:  # two studies may train different networks
                continue
            checks = {
                check.precision: check
                for check in sorted(network_checks, key=lambda check: check.stack)
            }
            style = get_series_style(parity.backend, backends)
            if parity.environment.gpu:
                style["marker"] = "."
            for precision, check in checks.items():
                line_style = style if precision == "float32" else {**style, "label": None}
                axes.plot(list(check.drift), list(check.drift.values()), **line_style)
            reference_drift = checks["float32"].reference_drift
            (line,) = axes.plot(
                list(reference_drift), list(reference_drift.values()), "0.8", linewidth=6, zorder=0
            )
        line.set_label("NumPy in float32")
        axes.plot(LONG_STEPS, FLOAT64_TOLERANCE, "kv", label="float64 tolerance")
        axes.text(1, 1e-4, "float32", color="0.3")
        axes.text(1, 1e-12, "float64", color="0.3")
        axes.set(xscale="log", yscale="log", xlabel="steps", title=network, ylim=(1e-21, 10))
        axes.xaxis.set_major_formatter("{x:g}")
    axes_row[0].set_ylabel("relative L2 distance from the reference")
    add_side_legend(figure)
    return figure


class TimedGroup(NamedTuple):
    """An arm's runs on one hardware model, with the summary of their times."""

    label: str
    runs: Sequence[Run]
    timing: TimingSummary


def plot_training_time(groups: Sequence[TimedGroup]) -> Figure:
    """A panel per hardware model, since times compare frameworks only within one."""
    groups_by_machine: dict[str, list[TimedGroup]] = defaultdict(list)
    for group in groups:
        machine = f"{group.timing.hardware}, {max(group.timing.workers)} worker(s)"
        groups_by_machine[machine].append(group)
    bar_counts = [len(members) for members in groups_by_machine.values()]
    figure = Figure((7.5, 0.5 + 0.6 * len(bar_counts) + 0.4 * len(groups)), layout="constrained")
    all_axes = figure.subplots(
        len(bar_counts), squeeze=False, sharex=True, height_ratios=bar_counts
    )
    methods = group_networks_by_method({"all": [run for group in groups for run in group.runs]})
    for (axes,), (machine, members) in zip(all_axes, groups_by_machine.items(), strict=True):
        _draw_time_bars(axes, members, methods)
        axes.set_title(machine, fontsize="medium", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlim(0, 1.12 * axes.get_xlim()[1])  # room for the labels of the bars
    axes.set_xlabel("amortised training time per seed, s; lower is better")
    add_side_legend(figure)
    return figure


def _draw_time_bars(
    axes: Axes, groups: Sequence[TimedGroup], methods: Mapping[str, Sequence[str]]
) -> None:
    positions, left = np.arange(len(groups)), np.zeros(len(groups))
    colors = cycle(["#56b4e9", "#e69f00", "0.6", "#cc79a7"])
    for (method, names), color in zip(methods.items(), colors, strict=False):
        seconds = [fmean(_sum_train_seconds(run, names) for run in group.runs) for group in groups]
        axes.barh(positions, seconds, 0.6, left, color=color, label=method)
        left += seconds
    for position, group in enumerate(groups):
        mean, interval = group.timing.train_seconds, group.timing.train_seconds_interval
        low, high = interval or (mean, mean)
        if interval:
            errors = [[mean - low], [high - mean]]
            axes.errorbar(mean, position, xerr=errors, fmt="none", color="k", capsize=4)
        axes.annotate(
            f"{mean:.3g} s", (high, position), (5, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(positions, [group.label for group in groups])
    axes.invert_yaxis()


def _sum_train_seconds(run: Run, network_names: Sequence[str]) -> float:
    return sum(item.train_seconds for name, item in run.networks.items() if name in network_names)
