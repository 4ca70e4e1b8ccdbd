"""A trained model's calibration, threshold and performance, computed on held-out rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import Catalog, TrainingConventions, get_display_name
from pzbench.common.galaxies.conversion import UnitConversion
from pzbench.common.galaxies.dataset import MIN_CO_COUNT
from pzbench.common.galaxies.splits import Role
from pzbench.common.galaxies.values import Galaxies, Status
from pzbench.common.methods.predictor import Predictor
from pzbench.common.methods.registry import get_flagger
from pzbench.common.settings import ColumnMapping
from pzbench.common.tables import Source
from pzbench.survey.calibration.bin_thresholds import find_bin_thresholds
from pzbench.survey.calibration.error_distribution import ErrorDistribution
from pzbench.survey.calibration.overlap import require_no_overlap, require_precision
from pzbench.survey.calibration.pit_calibration import fit_pdf_calibration
from pzbench.survey.calibration.platt import Calibration
from pzbench.survey.calibration.risk_control import (
    InsufficientRowsError,
    RiskConstraint,
    RiskGuarantee,
)
from pzbench.survey.calibration.scored_sample import CROSS_FITTED, ScoredSample, predict_in_batches
from pzbench.survey.calibration.thresholding import (
    NEGLIGIBLE_FAILURE_ODDS,
    find_threshold,
    find_threshold_with_failures,
)
from pzbench.survey.calibration.weighting import estimate_importance_weights
from pzbench.survey.evaluation.evaluator import score_catalog
from pzbench.survey.evaluation.performance import Performance, compute_performance_fields
from pzbench.survey.fitting.anonymization import suppress_small_bins
from pzbench.survey.model_file import ModelCard, upgrade_card
from pzbench.survey.shift.shift_detection import CatalogStatistics, ShiftDetector
from pzbench.survey.shift.transfer import PhotometricTransfer

_MIN_TARGET_ROWS = 50


@dataclass(frozen=True)
class TargetSample:
    """A sample of the catalog that is to be flagged."""

    name: str
    sample: Galaxies
    transfer: PhotometricTransfer  # from the photometry that the shift detector describes

    @classmethod
    def read(
        cls,
        source: Source,
        columns: ColumnMapping,
        fitted: TrainingConventions,
        accept_shift: bool,
        shift_detector: ShiftDetector,
    ) -> Self:
        """Check all of `source` for covariate shift, as `flag` does, and keep a sample."""
        rules, units = fitted
        statistics = CatalogStatistics()
        conversion = UnitConversion.from_source(source, columns, units)
        for batch in map(conversion.apply, source.iter_batches(columns.numeric_columns)):
            galaxies = Galaxies.from_columns(columns, rules, batch.numbers)
            _, _, batch_statistics = shift_detector.inspect_galaxies(galaxies)
            statistics += batch_statistics
        if accept_shift:
            transfer = shift_detector.estimate_transfer(statistics.sample)
        else:
            transfer = shift_detector.require_no_shift(source.name, columns, statistics)
        if statistics.sample is None or shift_detector.support is None:
            raise InputError("`target` needs a model of format 3 or later. Fit the model again.")
        return cls(get_display_name(source), statistics.sample, transfer)


def score_follow_up(
    card: ModelCard, predictor: Predictor, catalog: Catalog, accept_shift: bool
) -> tuple[ModelCard, ScoredSample]:
    """Score a follow-up `catalog`, and record in the card that it replaces the held-out rows."""
    sample, metadata = score_catalog(card, predictor, catalog, accept_shift)
    if card.training_filter:
        require_precision(card.training_filter, catalog, card.scaling)
    require_no_overlap(
        metadata.training_rows, int((~sample.failed).sum()), catalog.name, card.spec.catalog.name
    )
    transfer, _ = card.shift_detector.check_catalog(catalog, accept_shift=True)
    changes = {
        "calibrated_on": catalog.label,
        "follow_up": metadata,
        "follow_up_transfer": None if transfer.is_identity else transfer,
    }
    return card.model_copy(update=changes), sample


def calibrate_card(
    card: ModelCard,
    predictor: Predictor,
    sample: ScoredSample,
    constraint: RiskConstraint | None,
    target: TargetSample | None,
    score_threshold: float | None = None,
    ceiling: RiskGuarantee | None = None,
) -> ModelCard:
    """Return `card` with a new calibration, threshold and performance, fitted to `sample`.

    `card.uncalibrated` is the prior. The threshold meets `constraint`, or else is
    `score_threshold`; with neither, it is unchanged. With a `target`, rows get importance weights.
    No estimated threshold for a CO rate exceeds that of `ceiling`, which has the same goal.
    """
    card, has_redshift = upgrade_card(card), ~sample.failed
    if not (sample.supported & has_redshift).any():
        raise InputError(f"No galaxy of {card.calibrated_on} is like those of the training set.")
    weights, weighted_to, target_rows = has_redshift.astype(float), None, None
    successes = sample.take(np.flatnonzero(has_redshift))
    # Failed spectra are sampled at the same rate as the calibration rows.
    calibration_count = (successes.role == Role.CALIBRATION).sum()
    failure_odds = sample.failed.sum() / max(1, calibration_count)
    if target:
        scored_target = _score_target(card, predictor, target)
        weights[has_redshift] = _compute_target_weights(successes, scored_target)
        weighted_to = target.name
        target_rows = scored_target.take(np.flatnonzero(scored_target.supported))
    elif failure_odds > NEGLIGIBLE_FAILURE_ODDS and (constraint or card.follow_up):
        failures = sample.take(np.flatnonzero(sample.failed))
        weights[has_redshift] += failure_odds * estimate_importance_weights(successes, failures)
        weighted_to = "all its galaxies, including those with failed spectra"

    is_fitting_row = _is_usable(sample) & has_redshift
    calibration = _refit_calibration(card, sample, weights, is_fitting_row)
    guarantee, is_guaranteed = None, False
    if constraint:
        guarantee, is_guaranteed = control_risk(
            card, constraint, sample, weights, calibration, target_rows, ceiling
        )
    threshold = (
        card.threshold
        if score_threshold is None
        else calibration.compute_raw_score(score_threshold)
    )
    changes = {
        "uncalibrated": card.uncalibrated or card.calibration,
        "calibration": calibration,
        "calibration_cos": int(sample.co[is_fitting_row].sum()),
        "threshold": guarantee.threshold if guarantee else threshold,
        "promise": guarantee if is_guaranteed else None,
        "aim": None if is_guaranteed else guarantee,
        "target": target and target.name,
    }
    if sample.pit is not None and sample.sharpness is not None:
        pit, sharpness, row_weights = (
            v[is_fitting_row] for v in (sample.pit, sample.sharpness, weights)
        )
        bin_count = get_flagger(card.spec).pdf_bin_count
        if fitted := fit_pdf_calibration(
            pit, sharpness, row_weights, bin_count, card.pdf_calibration
        ):
            changes |= {"pdf_calibration": fitted, "interval_scale": 1.0}
    if not card.pdf_bin_count:
        changes["error_distribution"] = ErrorDistribution.fit(sample) or card.error_distribution
    success_weights = weights[has_redshift] if weighted_to else None
    return _record_performance(
        card.model_copy(update=changes), successes, success_weights, weighted_to
    )


def _is_usable(sample: ScoredSample) -> Array:
    """Evaluation rows are reserved for measuring performance."""
    return np.asarray(sample.supported & (sample.role != Role.EVALUATION))


def _refit_calibration(
    card: ModelCard, sample: ScoredSample, weights: Array, mask: Array
) -> Calibration:
    """Fit Platt scaling to the rows in `mask`, or return the prior if they are too few."""
    prior = card.uncalibrated or card.calibration
    is_density = get_flagger(card.spec).unweighted_settings
    if not mask.any() or (is_density and sample.co[mask].sum() < MIN_CO_COUNT):
        return prior
    # A density's probability is a tight prior, except on a follow-up sample's population.
    prior_scale = 0.2 if is_density and not card.follow_up else 1
    return prior.refit(sample.score[mask], sample.co[mask], prior_scale, weights[mask])


def control_risk(
    card: ModelCard,
    constraint: RiskConstraint,
    sample: ScoredSample,
    weights: Array,
    calibration: Calibration,
    target: ScoredSample | None,
    ceiling: RiskGuarantee | None = None,
) -> tuple[RiskGuarantee, bool]:
    """Return the threshold that meets `constraint`, and whether it is guaranteed or estimated."""
    is_usable = _is_usable(sample)
    is_fitting_row = is_usable & ~sample.failed
    is_calibration_row = is_fitting_row & (sample.role == Role.CALIBRATION)
    is_guaranteed = (
        bool(is_calibration_row.any()) and target is None and not card.has_unscored_failures
    )
    is_tested = is_calibration_row if is_guaranteed else is_fitting_row
    # The order of the tests must not depend on the labels of the rows that are tested.
    independent_calibration = _refit_calibration(card, sample, weights, is_fitting_row & ~is_tested)
    is_included = is_tested | (is_usable & sample.failed & is_guaranteed)

    def search_threshold(bin_index: int | None = None) -> tuple[RiskGuarantee, bool]:
        def select_rows(rows: ScoredSample) -> Array:
            if constraint.bins and bin_index is not None:
                return rows.select_bin(constraint.bins, bin_index)
            return np.ones(len(rows), bool)

        goal, is_selected = constraint.model_copy(update={"bins": None}), select_rows(sample)
        indices = np.flatnonzero(is_included & is_selected)
        test_inputs = goal, sample.take(indices), weights[indices], independent_calibration
        if is_guaranteed:
            guarantee, holds_in_worst_case = find_threshold_with_failures(*test_inputs)
        else:
            max_threshold = np.inf
            if target is not None:
                target_scores = target.score[select_rows(target)]
                max_threshold = _compute_max_threshold(goal, calibration, target_scores)
            if ceiling:
                previous = ceiling if bin_index is None else ceiling.bins[bin_index].guarantee
                max_threshold = min(max_threshold, previous.threshold if previous else -np.inf)
            guarantee, holds_in_worst_case = find_threshold(*test_inputs, max_threshold), False
        is_counted = is_tested & is_selected
        scores = sample.score[is_counted]
        expected_counts = goal.compute_expected_counts(
            calibration.compute_probability(scores),
            scores > guarantee.threshold,
            weights[is_counted],
        )
        return guarantee.fit_forecast_factor(expected_counts), holds_in_worst_case

    if constraint.bins:
        masks = [
            is_tested & sample.select_bin(constraint.bins, index)
            for index in range(len(constraint.bins) - 1)
        ]
        row_counts = [int(mask.sum()) for mask in masks]
        fractions = [weights[mask].sum() / weights[is_tested].sum() for mask in masks]
        return find_bin_thresholds(constraint, search_threshold, row_counts, fractions)
    try:
        return search_threshold()
    except InsufficientRowsError as error:
        is_from_split = is_guaranteed and not card.follow_up
        fraction = card.spec.split.calibration if is_from_split else None
        row_count, failed_count = int(is_tested.sum()), int(sample.failed.sum())
        raise error.to_input_error(constraint, row_count, fraction, failed_count) from None


def _record_performance(
    card: ModelCard, sample: ScoredSample, weights: Array | None, weighted_to: str | None
) -> ModelCard:
    """Measure on the evaluation rows or, if there are none, on all of `sample`."""
    is_evaluation_row = sample.role == Role.EVALUATION
    row_indices = (
        np.flatnonzero(is_evaluation_row) if is_evaluation_row.any() else np.arange(len(sample))
    )
    basis = "cross-fitted" if (sample.role == CROSS_FITTED).any() else "calibration"
    metadata = card.follow_up or card.training_catalog
    assert metadata
    fields = compute_performance_fields(
        card.spec.outliers,
        sample.take(row_indices),
        card.calibration,
        card.is_flagged(sample.score, sample.z_phot)[row_indices],
        None if weights is None else weights[row_indices],
    )
    fields |= {
        "basis": "held out" if is_evaluation_row.any() else basis,
        "weighted_to": weighted_to,
    }
    # The round trip drops the fields that only figures use, as saving does.
    performance = Performance.model_validate(metadata.model_dump() | fields).model_dump()
    stored = suppress_small_bins(Performance.model_validate(performance))
    return card.model_copy(update={"performance": stored})


def _compute_target_weights(sample: ScoredSample, target: ScoredSample) -> Array:
    weights = estimate_importance_weights(sample, target)
    # Match the target's supported fraction exactly, however few held-out rows are unsupported.
    for is_supported in True, False:
        mask = sample.supported == is_supported
        if mask.any():
            weights[mask] *= np.mean(target.supported == is_supported) / weights[mask].sum()
    return weights * len(sample)


def _score_target(card: ModelCard, predictor: Predictor, target: TargetSample) -> ScoredSample:
    inputs, status, _ = card.shift_detector.inspect_galaxies(target.sample)
    row_indices = np.flatnonzero(target.sample.status <= Status.PARTIAL)
    inputs, redshift = inputs.take(row_indices), target.sample.redshift[row_indices]
    scored = ScoredSample.from_prediction(
        card.spec.outliers,
        predict_in_batches(predictor, inputs),
        inputs,
        status[row_indices],
        redshift,
    )
    if (supported_count := scored.supported.sum()) < _MIN_TARGET_ROWS:
        raise InputError(
            f"Only {supported_count} galaxies of {target.name} are like those of the training "
            f"set, and `target` needs at least {_MIN_TARGET_ROWS}. Add rows, or train on "
            "similar galaxies."
        )
    return scored


def _compute_max_threshold(
    constraint: RiskConstraint, calibration: Calibration, scores: Array
) -> float:
    """Return the highest threshold at which the target's `scores` predict a CO rate within limit.

    Importance weights cannot represent target galaxies that resemble no held-out row.
    """
    sorted_scores = np.sort(scores)
    expected_co_rates = calibration.compute_probability(sorted_scores).cumsum(
        dtype=float
    ) / np.arange(1, len(sorted_scores) + 1)
    kept_count = np.searchsorted(expected_co_rates, constraint.limit)
    return (
        np.inf
        if constraint.kind == "max_no_loss" or kept_count == len(sorted_scores)
        else sorted_scores[kept_count]
    )
