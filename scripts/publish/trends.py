"""Tests of what the paper says of convergence, of general trends and of its Table 2."""

from itertools import product
from statistics import fmean
from typing import get_args

import numpy as np
from scipy.stats import ttest_ind

from pzbench.benchmarks.study.records import Run, get_metric_values
from pzbench.benchmarks.verdict import convergence
from pzbench.benchmarks.verdict.equivalence import DEFAULT_CONFIDENCE
from pzbench.common.methods.classifier import Classifier
from pzbench.common.report.formatting import (
    Table,
    build_table,
    format_metric_interval,
    format_metric_label,
    format_metric_value,
)
from scripts.publish.claims import CATALOGS, FLAG_RATES, PHOTOZ_METHODS, load_configuration_runs
from scripts.publish.studies import format_mean_and_sd, load_runs

# The paper's recipe itself, with curves in its records.
PAPER_STUDY = "cause-minmax-torch-last"
CO_FRACTION_STUDIES = {
    "network": ["cosmos-network-co5", PAPER_STUDY, "cosmos-network-co20", "cosmos-network-co30"],
    "svm": ["cosmos-svm-co5", "cosmos-svm", "cosmos-svm-co20", "wrong"],
}


def build_tables() -> dict[str, Table]:
    return {
        "convergence": _build_convergence_table(),
        "co-fraction": _build_co_fraction_table(),
        "equal-loss": _build_matched_rate_table(),
        "high-redshift": _build_high_redshift_table(),
    }


def _build_convergence_table() -> Table:
    """Each seed's curve is averaged over ten points per quarter, as single points are noisy."""
    quarters = np.linspace(0, 1, 41)[1:].reshape(4, 10)
    rows = []
    for network, loss_type in product(
        ("regressor", "classifier"), get_args(convergence.LossType.__value__)
    ):
        means = [
            np.nanmean(
                convergence.interpolate_losses(
                    load_runs(PAPER_STUDY), network, loss_type, progress_points
                ),
                axis=1,
            )
            for progress_points in quarters
        ]
        decreasing_cell = f"{np.sum(means[3] < means[2])} of {len(means[3])}"
        rows.append(
            [network, loss_type, *(f"{mean.mean():.4f}" for mean in means), decreasing_cell]
        )
    epochs = Classifier(load_runs(PAPER_STUDY)[0].study.spec).settings.epochs
    assert isinstance(epochs, int)
    spans = (f"epochs to {epochs * quarter // 4}" for quarter in range(1, 5))
    header = ["network", "loss", *spans, "seeds still falling"]
    return build_table(
        header, rows, caption="The paper's recipe: mean loss in each quarter of training."
    )


def _build_co_fraction_table() -> Table:
    def format_row(photoz: str, study_runs: list[Run], default_runs: list[Run]) -> list[str]:
        cells = [
            PHOTOZ_METHODS[photoz],
            f"{Classifier(study_runs[0].study.spec).settings.co_fraction:g}",
        ]
        for metric in "co_flagged", "no_flagged":
            factor = fmean(get_metric_values(study_runs, metric)) / fmean(
                get_metric_values(default_runs, metric)
            )
            cells += [format_mean_and_sd(study_runs, metric), f"{factor:.2f}"]
        return cells

    sections = (
        [format_row(photoz, load_runs(study), load_runs(studies[1])) for study in studies]
        for photoz, studies in CO_FRACTION_STUDIES.items()
    )
    header = [
        "photo-z",
        "CO fraction",
        "COs flagged, %",
        "CO factor",
        "NOs flagged, %",
        "NO factor",
    ]
    return build_table(
        header, *sections, caption="On COSMOS. Factors are against a CO fraction of 0.1."
    )


def _build_matched_rate_table() -> Table:
    no_flag_rates = 0.005, 0.01, 0.02, 0.05

    def format_co_recall(study_runs: list[Run], no_flag_rate: float) -> str:
        recalls = 100 * np.array([run.detail.roc[no_flag_rate] for run in study_runs if run.detail])
        return f"{recalls.mean():.1f} ± {recalls.std(ddof=1):.1f}"

    rows = [
        [
            CATALOGS[catalog],
            PHOTOZ_METHODS[photoz],
            *(
                format_co_recall(load_configuration_runs(catalog, photoz), rate)
                for rate in no_flag_rates
            ),
        ]
        for catalog, photoz in product(CATALOGS, PHOTOZ_METHODS)
    ]
    header = ["catalog", "photo-z", *(f"for {100 * rate:g}% of NOs" for rate in no_flag_rates)]
    return build_table(
        header, rows, caption="COs flagged, %, with each seed cut at one loss of NOs."
    )


def _build_high_redshift_table() -> Table:
    def format_difference(catalog: str, tuned: bool, metric: str) -> str:
        network, svm = (
            get_metric_values(load_configuration_runs(catalog, photoz, tuned), metric)
            for photoz in PHOTOZ_METHODS
        )
        bounds = ttest_ind(network, svm, equal_var=False).confidence_interval(DEFAULT_CONFIDENCE)
        mean = format_metric_value(metric, fmean(network) - fmean(svm), "+")
        return (
            f"{mean} "
            f"({format_metric_interval(metric, (float(bounds.low), float(bounds.high)), '+')})"
        )

    rows = [
        [
            CATALOGS[catalog],
            "tuned" if tuned else "default",
            *(format_difference(catalog, tuned, metric) for metric in FLAG_RATES),
        ]
        for catalog, tuned in product(CATALOGS, (False, True))
    ]
    caption = "The network's photo-z minus the SVM's, with Welch's 90% intervals over seeds."
    return build_table(
        ["catalog", "setting", *map(format_metric_label, FLAG_RATES)], rows, caption=caption
    )
