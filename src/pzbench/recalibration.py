"""The steps of `Model.calibrate`."""

import warnings
from functools import partial

from pzbench.arguments import DEFAULT_CONFIDENCE, BinEdges, parse_confidence, parse_risk_constraint
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog_input import CatalogInput
from pzbench.common.methods.predictor import Predictor
from pzbench.survey.calibration.calibrator import TargetSample, calibrate_card, score_follow_up
from pzbench.survey.calibration.held_out_summary import HeldOutSummary
from pzbench.survey.calibration.risk_control import RiskConstraint
from pzbench.survey.calibration.scored_sample import ScoredSample
from pzbench.survey.inference.catalog_check import is_new_transfer
from pzbench.survey.inference.forecast import forecast_catalog
from pzbench.survey.inference.labelled_catalog import read_labelled_catalog
from pzbench.survey.model_file import HeldOut, ModelCard, summarize_held_out
from pzbench.survey.shift.shift_detection import ACCEPT_SHIFT_HINT


def choose_risk_constraint(
    card: ModelCard,
    max_no_loss: float | str | None,
    max_co_rate: float | str | None,
    confidence: float | str | None,
    bins: BinEdges,
    has_threshold: bool,
) -> RiskConstraint | None:
    """Return the requested constraint, or else the model's, unless the threshold is explicit."""
    current = card.limit.goal if card.limit else None
    if confidence is None:
        confidence = current.confidence if current else DEFAULT_CONFIDENCE
    elif current is None and max_no_loss is None and max_co_rate is None:
        raise InputError("`confidence` applies to a limit. Add `max_no_loss` or `max_co_rate`.")
    if bins is not None and max_co_rate is None and max_no_loss is None:
        max_co_rate = current.limit if current and current.kind == "max_co_rate" else None
    requested = parse_risk_constraint(max_no_loss, max_co_rate, confidence, bins)
    if requested and has_threshold:
        raise InputError("Give `threshold` or a limit, which sets the threshold, but not both.")
    if requested or has_threshold or current is None:
        return requested
    return current.model_copy(update={"confidence": parse_confidence(confidence)})


def require_same_photoz_source(card: ModelCard, follow_up: CatalogInput) -> None:
    if (follow_up.photoz or follow_up.photoz_file is not None) and not card.spec.catalog.photoz:
        raise InputError("This model is for its own photo-z. For another, fit with `photoz`.")


def has_invalid_guarantee(card: ModelCard, held_out: HeldOut) -> bool:
    """Whether the guarantee counted repeated rows as independent, as format 3 did."""
    if not (card.promise and isinstance(held_out, ScoredSample)):
        return False
    return len(held_out.drop_duplicates()) < len(held_out)


def recalibrate_card(
    card: ModelCard,
    predictor: Predictor,
    held_out: HeldOut,
    *,
    follow_up: CatalogInput,
    target: CatalogInput,
    constraint: RiskConstraint | None,
    threshold: float | None,
    accept_shift: bool,
) -> tuple[ModelCard, HeldOutSummary | None]:
    """Return the new card, and the summary of the rows on which it was calibrated."""
    if follow_up.has_table:
        source, follow_up = follow_up.open(card.spec.catalog)
        catalog = read_labelled_catalog(card, source, follow_up)
        card, sample = score_follow_up(card, predictor, catalog, accept_shift)
        summary = HeldOutSummary.from_sample(sample)
    else:
        sample, summary = _restore_sample(held_out, constraint), summarize_held_out(held_out)
    target_sample = _read_target(card, target, accept_shift) if target.has_table else None
    calibrate = partial(calibrate_card, card, predictor, sample, constraint)
    is_current = card.limit and card.limit.goal == constraint and not follow_up.has_table
    new_card = calibrate(target_sample, threshold)
    # Noise that is too small to be estimated still makes the target's galaxies harder.
    has_co_limit = constraint and constraint.kind == "max_co_rate"
    if target_sample and is_current and has_co_limit and _has_more_outliers(new_card, card):
        new_card = calibrate(target_sample, threshold, card.limit)
    if not (target_sample and is_new_transfer(card, target_sample.transfer, target_sample.sample)):
        return new_card, summary

    # Weights cannot represent noise: they match noisy galaxies to clean ones with fewer COs.
    is_capped = bool(constraint) and target_sample.transfer.adds_noise
    baseline = calibrate(None) if is_capped and not is_current else card
    if is_capped:
        new_card = calibrate(target_sample, threshold, baseline.limit)
    is_loosened = is_capped and new_card.threshold > baseline.threshold  # for `max_no_loss` only
    _report_transfer(new_card, predictor, target_sample, is_loosened, accept_shift)
    return (baseline if is_loosened else new_card), summary


def _has_more_outliers(card: ModelCard, baseline: ModelCard) -> bool:
    rate, baseline_rate = (
        (item.performance and item.performance.metrics["outlier_rate"].value) or 0
        for item in (card, baseline)
    )
    return rate > baseline_rate


def _report_transfer(
    card: ModelCard,
    predictor: Predictor,
    target: TargetSample,
    is_loosened: bool,
    accept_shift: bool,
) -> None:
    """Raise an InputError if the target's photometry needs retraining, and otherwise warn."""
    forecast = forecast_catalog(card, predictor, target.sample, target.transfer)
    message = (
        f"In {target.name}, {forecast.describe(card.spec.catalog.bands)}, at the new threshold. "
        "Calibration cannot correct photometry. Train again for it, with "
        "`pzbench.fit(training, target=catalog)`."
    )
    if (forecast.is_harmful or is_loosened) and not accept_shift:
        raise InputError(f"{message} {ACCEPT_SHIFT_HINT}")
    warnings.warn(message, stacklevel=4)


def _restore_sample(held_out: HeldOut, constraint: RiskConstraint | None) -> ScoredSample:
    if held_out is None:
        raise InputError("This model holds no rows to calibrate on. Give a follow-up sample.")
    if isinstance(held_out, ScoredSample):
        return held_out.drop_duplicates()
    has_bins = constraint and constraint.bins
    return held_out.expand_photoz_rows() if has_bins else held_out.expand_rows()


def _read_target(card: ModelCard, target: CatalogInput, accept_shift: bool) -> TargetSample:
    source, target = target.open(card.spec.catalog)
    columns = target.map_columns(card.spec.catalog)
    return TargetSample.read(
        source, columns, (card.rules, card.units), accept_shift, card.shift_detector
    )
