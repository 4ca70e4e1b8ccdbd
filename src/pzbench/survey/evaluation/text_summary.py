"""A model and its performance as text."""

import math
import textwrap
from collections.abc import Sequence

from pzbench.common.galaxies.catalog import format_exclusion_counts
from pzbench.common.galaxies.dataset import MIN_CO_COUNT
from pzbench.common.methods.registry import get_flagger
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.report.formatting import (
    UNDEFINED,
    Table,
    build_table,
    format_metric_interval,
    format_metric_label,
    format_metric_value,
)
from pzbench.common.terminal import escape_unprintable
from pzbench.survey.calibration.risk_control import RiskGuarantee
from pzbench.survey.evaluation.accumulator import Evaluation
from pzbench.survey.evaluation.performance import (
    Bin,
    Estimate,
    FlagBin,
    Performance,
    SampleMetadata,
)
from pzbench.survey.evaluation.tables import (
    build_pdf_tables,
    build_tomography_tables,
    describe_bins,
)
from pzbench.survey.model_file import ModelCard

BIAS_WARNING = "These figures hold for galaxies like those that they were measured on."


def describe_model(card: ModelCard) -> str:
    spec, performance = card.spec, card.performance
    assert performance is not None
    training_metadata = card.training_catalog or performance
    photoz = f"the photo-z in {spec.catalog.photoz!r}" if spec.catalog.photoz else "its own photo-z"
    row_counts = {"training": card.training_row_count}
    row_counts |= {role: card.rows[role] for role in ("validation", "calibration")}
    row_counts["held out"] = card.rows["evaluation"]
    value_heading = (
        "held out"
        if performance.basis == "held out" and not performance.weighted_to
        else "estimate"
    )
    lines = [
        f"A {spec.method} model that flags {photoz}, trained in {card.backend}",
        f"{'Fluxes' if spec.catalog.fluxes else 'Magnitudes'}: {', '.join(spec.catalog.bands)}",
        f"Rows of {spec.catalog.name if card.follow_up else training_metadata.catalog}: "
        + ", ".join(f"{count:,} {role}" for role, count in row_counts.items() if count),
        *_describe_exclusions(card, training_metadata),
        *_describe_transfer(card),
        *_describe_custom_criteria(spec.outliers),
        "",
        _describe_basis(performance),
        str(_build_metrics_table(performance, value_heading)),
        "",
        f"Flagged {describe_threshold(card)}. {describe_cut_losses(performance)}",
        _describe_calibration(card),
        *_describe_risk_control(card),
    ]
    if not (card.follow_up or card.target):
        lines.append(
            "Spectroscopic samples are biased. To set the threshold for a deeper catalog, give it\n"
            "as --target, or a representative sample of it with redshifts as --calibration."
        )
    return escape_unprintable("\n".join(lines))


def describe_threshold(card: ModelCard) -> str:
    if not (thresholds := card.bin_score_thresholds):
        return f"above co_score {card.score_threshold:.3g}"
    values = ", ".join(f"{threshold:.3g}" for threshold in thresholds)
    return f"above co_score {values} by bin of z_phot, and outside the bins"


def _describe_exclusions(card: ModelCard, training_metadata: SampleMetadata) -> list[str]:
    samples = [card.training_catalog, card.follow_up] if card.follow_up else [training_metadata]
    lines = []
    for sample in filter(None, samples):
        origin = f" of {sample.catalog}" if card.follow_up else ""
        lines.append(
            f"Left out{origin}: {format_exclusion_counts(sample.excluded, sample.unobserved)}"
        )
        if count := sample.repeats_trained_on:
            lines.append(f"{count:,} rows repeat a galaxy. Figures and bounds count each once.")
    return lines


def _describe_transfer(card: ModelCard) -> list[str]:
    if not card.transfer:
        return []
    difference = card.transfer.describe(card.spec.catalog.bands)
    return [
        "Trained and calibrated on those rows as the target would have observed them, in which",
        textwrap.fill(f"{difference}.", 90, initial_indent="  ", subsequent_indent="  "),
    ]


def _describe_custom_criteria(criteria: OutlierCriteria) -> list[str]:
    return [] if criteria == OutlierCriteria() else [criteria.definitions]


def _describe_basis(performance: Performance) -> str:
    sample_text = f"{performance.galaxies:,} galaxies of {performance.catalog}"
    basis = {
        "held out": f"Measured on {sample_text} that were held out",
        "cross-fitted": f"Estimated by cross-fitting, on {sample_text}",
        "calibration": f"Estimated on {sample_text}, "
        "which also set the calibration and any threshold",
    }[performance.basis]
    target = performance.weighted_to
    return f"{basis},\nweighted to resemble {target}:" if target else f"{basis}:"


def _describe_calibration(card: ModelCard) -> str:
    co_count = card.calibration_cos
    if card.uncalibrated and co_count < MIN_CO_COUNT and get_flagger(card.spec).unweighted_settings:
        return (
            f"Too few COs to calibrate on ({co_count}), "
            "so co_score is the density's own probability."
        )
    caveat = ", too few to check them well" if co_count < 30 else ""
    return f"COs that the scores were calibrated on: {co_count:,}{caveat}."


def _describe_risk_control(card: ModelCard) -> list[str]:
    if not (result := card.limit):
        return []
    is_weighted = card.aim and card.performance and card.performance.weighted_to
    kept_label = "supported galaxies" if card.support else "galaxies"
    test_line = (
        f"  On {card.calibrated_on}: {result.failures:,} of {result.trials:,}"
        f"{' effective rows' if is_weighted else ''}, upper bound {result.upper_bound:.3%}, "
        f"{result.share_kept:.1%} of {kept_label} kept."
    )
    if result.bins:
        test_line = _describe_bin_tests(card, result, "effective rows" if is_weighted else "rows")
    failed_text = f"the {result.failed_spectra:,} failed spectra of supported galaxies"
    if card.promise:
        lines = [f"Promise: {result.goal}.", test_line]
        if result.failed_spectra:
            lines.append(f"  It holds whatever the redshifts of {failed_text} are.")
        elif card.has_unscored_failures:
            lines.append("  It ignores the failed spectra. Calibrate on a sample to include them.")
        return lines
    remedy = "A representative follow-up sample can make it a promise."
    if card.target:
        reason = "Weights cannot see a selection on the redshift itself"
    elif result.worst_case_bound is not None:
        reason = (
            f"This assumes that {failed_text}\n"
            "  are like successful ones with the same photometry. "
            f"Whatever their redshifts are,\n  at most {result.worst_case_bound:.2%} of "
            f"{result.goal.rate_description}, with {100 * result.goal.confidence:g}% confidence"
        )
        remedy = (
            "A promise needs more complete redshifts. Remove only rows that were never targeted."
        )
    elif card.has_unscored_failures:
        reason = "Some spectra failed, and the model's original format did not store their scores"
    else:
        reason = "The model trained on these rows, and networks like it scored them"
    return [
        f"Estimate only: {result.goal.describe_limit()}.",
        test_line,
        f"  {reason}.",
        f"  {remedy}",
    ]


def _describe_bin_tests(card: ModelCard, result: RiskGuarantee, unit: str) -> str:
    lines = [f"  On {card.calibrated_on}:"]
    for entry in result.bins:
        if test := entry.guarantee:
            lines.append(
                f"  z_phot {entry.label}: {test.failures:,} of {test.trials:,} {unit}, upper bound "
                f"{test.upper_bound:.3%}, {test.share_kept:.1%} kept."
            )
        else:
            lines.append(f"  {entry.describe_failure()}, so all its galaxies are flagged.")
    test_count = sum(entry.guarantee is not None for entry in result.bins)
    if card.promise and test_count > 1:
        # The bins share no rows, so their tests are independent.
        confidence = math.floor(100 * result.goal.confidence**test_count)
        lines.append(
            f"  The confidence that all {test_count} hold at once is {confidence}% or more."
        )
    return "\n".join(lines)


def describe_performance(performance: Performance, criteria: OutlierCriteria) -> str:
    tables = map(str, build_performance_tables(performance).values())
    paragraphs = [
        describe_sample(performance),
        *describe_limit_check(performance),
        *_describe_custom_criteria(criteria),
        *tables,
        describe_cut_losses(performance),
    ]
    if isinstance(performance, Evaluation):
        if performance.pdf_quality:
            paragraphs += map(str, build_pdf_tables(performance.pdf_quality).values())
        if tomography := performance.tomography:
            paragraphs += [
                describe_bins(tomography),
                *map(str, build_tomography_tables(tomography).values()),
            ]
    return escape_unprintable("\n\n".join(paragraphs))


def describe_limit_check(performance: Performance) -> list[str]:
    check = performance.limit_check if isinstance(performance, Evaluation) else None
    return [str(check)] if check else []


def describe_sample(performance: Performance) -> str:
    heading = (
        f"{performance.galaxies:,} galaxies of {performance.catalog} "
        f"(left out: {format_exclusion_counts(performance.excluded, performance.unobserved)})."
    )
    if performance.partial:
        heading += f"\n{performance.partial:,} lack a band."
    if performance.out_of_range:
        heading += f"\n{performance.out_of_range:,} lie just outside the training range."
    if performance.imputed:
        heading += f"\n{performance.imputed:,} lack an error or extra value."
    if performance.training_rows:
        heading += (
            f"\nThe model was trained on about {performance.training_rows:,} of them, so these "
            "figures flatter it. Those that fit printed do not."
        )
    return heading


def build_performance_tables(performance: Performance) -> dict[str, Table]:
    by_photoz = [
        [
            *_format_bin(entry),
            _format_percentage(entry.kept),
            *(
                format_metric_value("bias", bias, "+")
                for bias in (entry.bias_before, entry.bias_after)
            ),
        ]
        for entry in performance.by_photoz
    ]
    reliability = [
        [*_format_bin(entry), f"{100 * entry.mean_score:.2f}", _format_percentage(entry.co_rate)]
        for entry in performance.reliability
    ]
    return {
        "metrics": _build_metrics_table(performance, "value"),
        "by_redshift": _build_flag_rate_table("z_spec", performance.by_redshift),
        "by_magnitude": _build_flag_rate_table(
            performance.magnitude_band, performance.by_magnitude
        ),
        "by_photoz": build_table(
            ["z_phot", "galaxies", "kept, %", "mean z bias before", "after"],
            by_photoz,
            caption="By z_phot: the share kept, and mean z_phot minus mean z_spec.",
        ),
        "by_score": build_table(
            ["co_score", "galaxies", "mean score, %", "COs found, %"],
            reliability,
            caption="The scores against the share of COs found.",
        ),
    }


def _build_metrics_table(performance: Performance, heading: str) -> Table:
    rows = [
        [
            format_metric_label(name),
            format_metric_value(name, estimate.value),
            format_metric_interval(name, estimate.interval),
            _format_counts(estimate),
        ]
        for name, estimate in performance.metrics.items()
        if estimate.value is not None
        or performance.by_redshift  # a model's own rows lack redshifts
    ]
    return build_table(["metric", heading, "95% interval", "count"], rows, caption="Every metric.")


def _build_flag_rate_table(heading: str, bins: Sequence[FlagBin]) -> Table:
    rows = [
        [
            *_format_bin(entry),
            *map(_format_percentage, (entry.flagged, entry.co_flagged, entry.no_flagged)),
        ]
        for entry in bins
    ]
    header = [heading, "galaxies", "flagged, %", "COs flagged, %", "NOs flagged, %"]
    return build_table(header, rows, caption=f"Flag rates by {heading}.")


def describe_cut_losses(performance: Performance) -> str:
    metrics = performance.metrics
    unsupported, high_z_rate = performance.unsupported, metrics["no_flagged_z2"]
    unsupported_line = (
        f"Unsupported, and so not kept: {_format_percentage(unsupported, '%')}.\n"
        if unsupported and unsupported.count
        else ""
    )
    high_z_text = (
        f", and {_format_percentage(high_z_rate, '%')} at z >= 2" if high_z_rate.of else ""
    )
    return (
        f"Galaxies kept: {_format_percentage(performance.share_kept, '%')}.\n{unsupported_line}"
        f"NOs lost to the flag: {_format_percentage(metrics['no_flagged'], '%')} of "
        f"all{high_z_text}."
    )


def _format_bin(entry: Bin) -> list[str]:
    return [f"{entry.low:g} to {entry.high:g}", f"{entry.galaxies:,}"]


def _format_counts(estimate: Estimate) -> str:
    return "" if estimate.of is None else f"{estimate.count:,} of {estimate.of:,}"


def _format_percentage(estimate: Estimate, unit: str = "") -> str:
    value = UNDEFINED if estimate.value is None else f"{100 * estimate.value:.2f}{unit}"
    return f"{value} ({_format_counts(estimate)})"
