"""A model's performance on a catalog as a report."""

import numpy as np
from matplotlib.figure import Figure

from pzbench.common.metrics.curves import Z_EDGES
from pzbench.common.report import galaxy_figures
from pzbench.common.report.figures import create_panels
from pzbench.common.report.formatting import Table
from pzbench.common.report.galaxy_figures import RateBand
from pzbench.common.report.page import Plot, Report
from pzbench.survey.evaluation.accumulator import Evaluation
from pzbench.survey.evaluation.figures import plot_pit_histogram, plot_tomography
from pzbench.survey.evaluation.performance import Performance, stack_estimates
from pzbench.survey.evaluation.tables import build_pdf_tables, build_tomography_tables
from pzbench.survey.evaluation.text_summary import (
    BIAS_WARNING,
    build_performance_tables,
    describe_cut_losses,
    describe_limit_check,
    describe_sample,
    describe_threshold,
)
from pzbench.survey.model_file import ModelCard


def build_performance_report(model_name: str, card: ModelCard, performance: Performance) -> Report:
    tables, metrics = build_performance_tables(performance), performance.metrics
    overall: dict[str, Table | Plot] = {"metrics": tables["metrics"]}
    if performance.redshift_map:
        figure = galaxy_figures.plot_redshifts(performance.redshift_map, card.spec.outliers)
        overall["redshifts"] = Plot(figure, f"The photo-z. {galaxy_figures.EDGE_BINS_CAPTION}")
    if curve := performance.roc:
        operating_point = [metrics[name].value or 0 for name in ("no_flagged", "co_flagged")]
        recall = np.array(list(curve.values()))
        recall_band = RateBand(recall, recall, recall)  # one model has no spread
        figure = galaxy_figures.plot_roc_curve(
            list(curve), {"this model": recall_band}, {"this model": operating_point}
        )
        overall["roc"] = Plot(figure, galaxy_figures.ROC_CAPTION)

    def build_rate_band(field_name: str) -> RateBand:
        rates_by_edge = {z_bin.low: getattr(z_bin, field_name) for z_bin in performance.by_redshift}
        return RateBand(*stack_estimates(map(rates_by_edge.get, Z_EDGES[:-1])))

    bands = {"this model": [build_rate_band("co_flagged"), build_rate_band("no_flagged")]}
    flag_rate_figure = galaxy_figures.plot_flags_by_redshift(Z_EDGES, bands)
    descriptions = describe_sample(performance), describe_cut_losses(performance)
    return Report(
        title=f"A pzbench model on {performance.catalog}",
        lead=" ".join([_format_lead(performance), *describe_limit_check(performance)]),
        paragraphs=[
            _describe_model_origin(model_name, card),
            *descriptions,
            str(card.spec.outliers),
            BIAS_WARNING,
        ],
        sections={
            "Overall": overall,
            "What the cut does": {
                "flags": Plot(flag_rate_figure, "Flag rates by z_spec, with 95% intervals."),
                **{key: tables[key] for key in ("by_redshift", "by_magnitude", "by_photoz")},
            },
            "Calibration": {
                "reliability": Plot(
                    plot_reliability(performance),
                    "Perfectly calibrated scores would lie on the line.",
                ),
                "by_score": tables["by_score"],
            },
            **(
                _build_evaluation_sections(performance)
                if isinstance(performance, Evaluation)
                else {}
            ),
        },
    )


def _build_evaluation_sections(evaluation: Evaluation) -> dict[str, dict[str, Table | Plot]]:
    sections: dict[str, dict[str, Table | Plot]] = {}
    if qualities := evaluation.pdf_quality:
        sections["The quality of p(z)"] = {
            "pit": plot_pit_histogram(qualities),
            **build_pdf_tables(qualities),
        }
    if tomography := evaluation.tomography:
        items = sections["Tomographic bins"] = {}
        plots = plot_tomography(tomography)
        for name, table in build_tomography_tables(tomography).items():
            if name in plots:
                items[f"{name}_figure"] = plots[name]
            items[name] = table
    return sections


def plot_reliability(performance: Performance) -> Figure:
    bins, simulated = performance.reliability, performance.simulated
    scores = np.array([score_bin.mean_score for score_bin in bins])
    rates = stack_estimates(score_bin.co_rate for score_bin in bins)
    figure, (axes,) = create_panels(1, height=5, width=5)
    axes.plot([0, 1], [0, 1], color="0.6", linewidth=1, label="calibrated")
    axes.errorbar(
        scores, rates[0], np.abs(rates[1:] - rates[0]), fmt="o", label="found, 95% interval"
    )
    axes.set_xscale("symlog", linthresh=1e-3, linscale=0.4)
    axes.set_yscale("symlog", linthresh=1e-3, linscale=0.4)
    axes.set(xlabel="mean co_score in a bin", ylabel="share of the bin that are COs")
    axes.set(xlim=(-2e-4, 1.1), ylim=(-2e-4, 1.1))
    axes.set_title(f"{performance.galaxies:,} galaxies{' (simulated)' if simulated else ''}")
    axes.legend(frameon=False, loc="upper left")
    return figure


def _describe_model_origin(model_name: str, card: ModelCard) -> str:
    guarantee_text = (
        f" For galaxies like those, it promises that {card.promise.goal}." if card.promise else ""
    )
    return (
        f"{model_name} is a {card.spec.method} model, fitted to {card.spec.catalog.name}, which "
        f"flags {describe_threshold(card)}.{guarantee_text}"
    )


def _format_lead(performance: Performance) -> str:
    def format_rate(metric: str, class_name: str) -> str:
        estimate = performance.metrics[metric]
        return f"{estimate.count:,} of {estimate.of:,} {class_name}" + (
            f" ({estimate.value:.1%})" if estimate.of else ""
        )

    co_recall = format_rate("co_flagged", "catastrophic outliers")
    no_flag_rate = format_rate("no_flagged", "non-outliers")
    return f"On {performance.catalog}, the model flags {co_recall} and {no_flag_rate}."
