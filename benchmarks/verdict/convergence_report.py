"""A report's section on convergence: loss curves, and each arm's time to a target loss."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import product
from statistics import fmean
from typing import get_args

import numpy as np
from matplotlib.figure import Figure

from pzbench.benchmarks.study.records import Run, group_networks_by_method
from pzbench.benchmarks.verdict import convergence
from pzbench.common.report.figures import add_side_legend, create_panels, get_series_style
from pzbench.common.report.formatting import Table, build_table
from pzbench.common.report.galaxy_figures import RateBand
from pzbench.common.report.page import Plot

_STEP_FRACTIONS = np.linspace(0, 1, 101)


def build_section(
    groups: Mapping[str, Sequence[Run]], target_losses: Mapping[str, float] | None = None
) -> dict[str, Table | Plot]:
    """`groups` has each arm's runs by label. `target_losses` override the specs', by network."""
    # A method's networks are similar, so the first represents all.
    first_networks = [names[0] for names in group_networks_by_method(groups).values()]
    networks = [
        name for name in first_networks if name in convergence.list_networks_with_curves(groups)
    ]
    if not networks:
        return {}
    caption = (
        "Losses during training, before any averaging of weights. Thick lines are the validation "
        "loss, as the mean over seeds in a band from their 16th to 84th percentile, and thin lines "
        "are the training loss. No evaluation row has a part in either."
    )
    items: dict[str, Table | Plot] = {
        "curves": Plot(plot_loss_curves(groups, networks, target_losses), caption)
    }
    time_table = build_time_to_target_table(groups, target_losses)
    return items | ({"time_to_target": time_table} if time_table.rows else {})


def plot_loss_curves(
    groups: Mapping[str, Sequence[Run]],
    networks: Sequence[str],
    target_losses: Mapping[str, float] | None = None,
) -> Figure:
    figure, axes_row = create_panels(len(networks), height=3.8)
    titles = {names[0]: section for section, names in group_networks_by_method(groups).items()}
    for axes, network in zip(axes_row, networks, strict=True):
        step_counts, upper_losses = [], []
        for name, runs in groups.items():
            training, validation = (
                RateBand.from_seed_rates(
                    convergence.interpolate_losses(runs, network, loss_type, _STEP_FRACTIONS)
                )
                for loss_type in get_args(convergence.LossType.__value__)
            )
            if np.isnan(training.centre).all():
                continue
            step_counts.append(
                fmean(run.networks[network].steps for run in runs if network in run.networks)
            )
            steps, style = _STEP_FRACTIONS * step_counts[-1], get_series_style(name, list(groups))
            axes.fill_between(steps, *validation[1:], color=style["color"], alpha=0.12, linewidth=0)
            axes.plot(steps, validation.centre, linewidth=2.2, **style)
            style["label"] = None
            axes.plot(steps, training.centre, linewidth=0.8, **style)
            upper_losses += list(validation.high[np.isfinite(validation.high)])
        if not step_counts:
            continue
        targets = {
            convergence.get_target_loss(runs[0].study, network, target_losses)
            for runs in groups.values()
        }
        for index, loss in enumerate(sorted(filter(None, targets))):
            axes.axhline(loss, color="0.4", linewidth=0.8, label=None if index else "target")
        if upper_losses:  # the first steps' training loss would dominate the axis
            axes.set_ylim(0.95 * axes.dataLim.y0, 1.1 * max(upper_losses))
        if max(step_counts) > 5 * min(step_counts):
            axes.set_xscale("log")
        else:
            axes.set_xlim(0, None)
            axes.locator_params(axis="x", nbins=5)
        axes.set(xlabel="steps", ylabel="loss", title=titles[network])
        axes.xaxis.set_major_formatter("{x:,.0f}")
    add_side_legend(figure)
    return figure


def build_time_to_target_table(
    groups: Mapping[str, Sequence[Run]], target_losses: Mapping[str, float] | None = None
) -> Table:
    has_mixed_hardware = (
        len({run.environment.hardware for runs in groups.values() for run in runs}) > 1
    )
    runs_by_label: dict[str, list[Run]] = defaultdict(list)
    for label, runs in groups.items():
        for run in runs:
            suffix = f" on {run.environment.hardware}" if has_mixed_hardware else ""
            runs_by_label[label + suffix].append(run)
    sections: dict[str, list[list[str]]] = defaultdict(list)
    records: list[dict[str, object]] = []
    for network, (label, runs) in product(
        convergence.list_networks_with_curves(groups), runs_by_label.items()
    ):
        target_loss = convergence.get_target_loss(runs[0].study, network, target_losses)
        result = target_loss and convergence.compute_time_to_target(runs, network, target_loss)
        if not result:
            continue
        records.append(
            {"network": network, "target_loss": target_loss, "arm": label} | asdict(result)
        )
        sections[network].append(
            [
                network,
                f"{target_loss:g}",
                label,
                f"{result.reached_count} of {result.seed_count}",
                "not reached" if result.steps is None else f"{result.steps:,.0f}",
                "not reached" if result.seconds is None else f"{result.seconds:.2f}",
            ]
        )
    header = ["network", "target loss", "arm", "seeds that reach it", "steps", "seconds"]
    origin = (
        f"--target-loss set for {', '.join(target_losses)} after the study ran"
        if target_losses
        else "the spec fixes"
    )
    caption = (
        f"Time to a target validation loss, which {origin}. Steps and wall-clock seconds per seed "
        "are medians over seeds."
    )
    if any(record["reached_count"] == 0 for record in records):
        caption += (
            " If a target does not suit the data, set [targets] in the spec, or --target-loss."
        )
    return build_table(header, *sections.values(), caption=caption, records=records)
