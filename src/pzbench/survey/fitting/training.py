"""The stages of `fit`: split, train, calibrate, set the threshold, and measure performance."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import attrgetter

import numpy as np

from pzbench.backends.pool.workers import open_pool
from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.dataset import (
    MIN_CO_COUNT,
    Dataset,
    build_dataset,
    prepare_dataset,
    require_co_count,
)
from pzbench.common.galaxies.splits import Role, compute_split_quantiles
from pzbench.common.methods.predictor import Predictor
from pzbench.common.methods.protocols import Prediction
from pzbench.common.methods.registry import (
    format_flagger_names,
    get_flagger,
    get_methods,
    get_photoz_source,
)
from pzbench.common.rng import derive_seed, sample_uniform
from pzbench.common.settings import compute_log_odds
from pzbench.common.spec import Spec
from pzbench.common.spec_files import override_spec
from pzbench.survey.calibration.bin_thresholds import enlarge_calibration_split
from pzbench.survey.calibration.calibrator import TargetSample, calibrate_card, score_follow_up
from pzbench.survey.calibration.deduplication import (
    drop_duplicates,
    label_galaxies,
    select_distinct_rows,
)
from pzbench.survey.calibration.held_out_summary import HeldOutSummary
from pzbench.survey.calibration.overlap import (
    TrainingFilter,
    count_shared_galaxies,
    require_no_overlap,
)
from pzbench.survey.calibration.pit_calibration import match_sharpness
from pzbench.survey.calibration.platt import Calibration
from pzbench.survey.calibration.risk_control import InsufficientRowsError, RiskConstraint
from pzbench.survey.calibration.scored_sample import CROSS_FITTED, ScoredSample, predict_in_batches
from pzbench.survey.evaluation.evaluator import append_failed_spectra, build_sample_metadata
from pzbench.survey.fitting.anonymization import round_valid_range
from pzbench.survey.fitting.networks import (
    count_concurrent_networks,
    distil_predictor,
    train_predictors,
)
from pzbench.survey.fitting.target_correction import (
    require_own_photoz,
    transfer_follow_up,
    transfer_training_set,
)
from pzbench.survey.fitting.training_set import TrainingSet
from pzbench.survey.model_file import ModelCard, extract_layout
from pzbench.survey.shift.shift_detection import ShiftDetector

# Above this row count, holding rows out costs little accuracy, so there is no cross-fitting.
_MAX_CROSS_FITTED_ROWS = 100_000
# Folds are added until they score this many rows. Importance weighting needs more.
_SCORED_ROW_QUOTA = 10_000
_WEIGHTED_ROW_QUOTA = 25_000
_NO_FOLD = -1


def fit_model(
    catalog: Catalog,
    spec: Spec,
    backend: str,
    constraint: RiskConstraint | None,
    follow_up: Catalog | None = None,
    read_target: Callable[[ShiftDetector], TargetSample] | None = None,
    accept_shift: bool = False,
) -> tuple[ModelCard, Predictor, HeldOutSummary | None]:
    """Fit a model to `catalog`, whose columns `spec` names.

    A `follow_up` sample replaces the held-out rows in calibration. `read_target` reads the catalog
    whose photometry is simulated, and to which those rows are weighted. The threshold is set to
    meet `constraint`, if there is one.
    """
    _check_fittable(spec, catalog)
    failed_spectra = drop_duplicates(catalog).failed_spectra if catalog.failed_spectra else None
    galaxy_ids = label_galaxies(catalog)
    catalog = replace(catalog, ids=galaxy_ids, failed_spectra=failed_spectra)
    if follow_up:
        follow_up = drop_duplicates(follow_up)
    is_distinct = np.isin(np.arange(len(catalog)), select_distinct_rows(catalog, galaxy_ids))
    reserve_calibration_rows = bool(constraint and not follow_up and not read_target)
    if constraint and reserve_calibration_rows:
        spec = enlarge_calibration_split(spec, catalog.redshift, constraint)
    scored_row_quota = _WEIGHTED_ROW_QUOTA if read_target else _SCORED_ROW_QUOTA
    dataset, fold_indices = _split_into_folds(
        catalog, spec, reserve_calibration_rows, scored_row_quota
    )
    training_set = TrainingSet.from_dataset(spec, catalog, dataset, is_distinct)
    if follow_up:
        overlap_count = count_shared_galaxies(catalog, follow_up, training_set.scaling)
        require_no_overlap(overlap_count, len(follow_up), follow_up.name, catalog.name)
        test_row_count = len(follow_up)
    else:
        test_row_count = int(is_distinct[dataset.get_row_indices(Role.CALIBRATION)].sum())
    has_test_rows = bool(follow_up) or reserve_calibration_rows
    if constraint and has_test_rows and test_row_count < constraint.min_trial_count:
        # Doubled, since outliers or flagged rows are not trials of the binomial test.
        calibration_fraction = None if follow_up else spec.split.calibration
        raise InsufficientRowsError(2 * constraint.min_trial_count).to_input_error(
            constraint, test_row_count, calibration_fraction
        )

    target = read_target(training_set.shift_detector) if read_target else None
    transfer = target.transfer if target and not target.transfer.is_identity else None
    if target and transfer:
        if follow_up:
            follow_up = transfer_follow_up(training_set, transfer, follow_up)
        elif not accept_shift:
            require_own_photoz(catalog, transfer, target.name)
        training_set = transfer_training_set(training_set, transfer)
    if follow_up:
        training_set.shift_detector.check_catalog(follow_up, accept_shift)

    dataset, scaling = training_set.dataset, training_set.scaling
    predictor, scored_rows, prediction, software = _train_and_predict(
        training_set, fold_indices, backend
    )
    inputs, status, _ = training_set.shift_detector.inspect_galaxies(
        training_set.catalog.take(scored_rows)
    )
    roles = np.where(fold_indices == _NO_FOLD, dataset.roles, CROSS_FITTED)[scored_rows]
    sample = ScoredSample.from_prediction(
        spec.outliers, prediction, inputs, status, dataset.redshift[scored_rows], roles
    )
    predictor, sample, initial_calibration = _initialize_calibration(
        predictor, sample, prediction.unweighted_score
    )
    card = ModelCard(
        spec=override_spec(spec, predictor.spec.model_dump()),
        units=catalog.units,
        rules=round_valid_range(catalog.rules),
        scaling=scaling,
        support=training_set.shift_detector.support,
        reference=training_set.shift_detector.reference,
        transfer=transfer,
        layout=extract_layout(predictor.state),
        calibration=initial_calibration,
        calibration_cos=0,
        threshold=compute_log_odds(get_flagger(spec).settings.threshold),
        promise=None,
        calibrated_on=catalog.label,
        backend=backend,
        software=software,
        rows={role.name.lower(): len(dataset.get_row_indices(role)) for role in Role},
        training_filter=TrainingFilter.from_galaxies(catalog.take(dataset.training_rows), scaling),
        training_catalog=build_sample_metadata(catalog).model_copy(
            update={"repeats_trained_on": int((~is_distinct).sum())}
        ),
        performance=None,
    )
    if follow_up:
        card, sample = score_follow_up(card, predictor, follow_up, accept_shift)
    elif (failed_spectra := training_set.catalog.failed_spectra) and card.rows["calibration"]:
        quantiles = sample_uniform(len(failed_spectra), derive_seed("failed spectra"))
        calibration_rows = np.flatnonzero(quantiles < spec.split.calibration)
        sample = append_failed_spectra(
            card, predictor, sample, failed_spectra.take(calibration_rows)
        )
    card = calibrate_card(card, predictor, sample, constraint, target)
    return card, predictor, HeldOutSummary.from_sample(sample)


def _train_and_predict(
    training_set: TrainingSet, fold_indices: Array, backend: str
) -> tuple[Predictor, Array, Prediction, dict[str, str]]:
    """Return the predictor, the held-out and cross-fitted rows, their prediction, and versions."""
    spec, dataset = training_set.spec, training_set.dataset
    row_groups = [
        dataset.get_row_indices(Role.VALIDATION, Role.CALIBRATION, Role.EVALUATION),
        *(np.flatnonzero(fold_indices == index) for index in range(fold_indices.max() + 1)),
    ]
    held_out_rows, *fold_rows = map(training_set.drop_unscorable, row_groups)

    def predict_rows(predictor: Predictor, row_indices: Array) -> Prediction:
        inputs, redshift = dataset.inputs.take(row_indices), dataset.redshift[row_indices]
        return predict_in_batches(predictor, inputs, redshift=redshift)

    with (
        ThreadPoolExecutor(1) as executor,
        open_pool(
            backend, spec.device, model_count=max(1, count_concurrent_networks(spec))
        ) as pool,
    ):
        ensemble, *fold_predictors = train_predictors(pool, spec, dataset, fold_indices)
        # Distillation occupies one worker, so this process works on another core meanwhile.
        detector_future = executor.submit(attrgetter("shift_detector"), training_set)
        fold_predictions = executor.map(predict_rows, fold_predictors, fold_rows)
        predictor = distil_predictor(pool, spec, dataset, ensemble)
    detector_future.result()
    predictions = [predict_rows(predictor, held_out_rows)]
    if fold_rows:
        reference = predict_rows(predictor, np.concatenate(fold_rows))
        predictions.append(match_sharpness(Prediction.concatenate([*fold_predictions]), reference))
    scored_rows = np.concatenate([held_out_rows, *fold_rows])
    software = pool.machine.environment.software
    return predictor, scored_rows, Prediction.concatenate(predictions), software


def _split_into_folds(
    catalog: Catalog, spec: Spec, reserve_calibration_rows: bool, scored_row_quota: int
) -> tuple[Dataset, Array]:
    """Return the dataset, and the index of the fold that scores each row, or `_NO_FOLD`.

    Only as many folds are used as it takes to score `scored_row_quota` rows.
    """
    split = spec.split
    can_cross_fit = (
        get_flagger(spec).supports_cross_fitting and get_photoz_source(spec).fit_scope == "never"
    )
    if not (split.folds and can_cross_fit and len(catalog) <= _MAX_CROSS_FITTED_ROWS):
        dataset = prepare_dataset(catalog, spec, reserve_held_out=True)
        return dataset, np.full(len(catalog), _NO_FOLD)

    # Rescaled so that training rows span [0, 1), and reserved calibration rows lie above.
    training_fraction = 1 - split.calibration if reserve_calibration_rows else 1
    quantiles = compute_split_quantiles(catalog, spec.split_seed) / training_fraction
    is_training = quantiles < 1
    roles = np.where(is_training, Role.REGRESSOR, Role.CALIBRATION).astype(np.int8)

    fold_indices = (quantiles * split.folds).astype(int)
    fold_size = np.count_nonzero(fold_indices == 0)
    if not 0 < fold_size < np.count_nonzero(is_training):
        raise InputError(f"{catalog.name} has too few distinct galaxies to hold any out. Add more.")
    # In pairs: no network would train on a single fold, and three folds would need six networks.
    is_scored = fold_indices < min(2 * math.ceil(scored_row_quota / fold_size / 2), split.folds)
    fold_indices[~is_scored] = _NO_FOLD
    # A galaxy with very many rows can leave a fold empty, so renumber the folds consecutively.
    _, fold_indices[is_scored] = np.unique(fold_indices[is_scored], return_inverse=True)
    return build_dataset(catalog, spec, roles), fold_indices


def _check_fittable(spec: Spec, catalog: Catalog) -> None:
    for name, method in zip((spec.photoz.method, spec.method), get_methods(spec), strict=True):
        if method.unstorable_reason:
            raise InputError(
                f"fit cannot store {name}: {method.unstorable_reason}. Study it with `pzbench "
                "run`, or set `method` to "
                f"{format_flagger_names(lambda flagger: not flagger.unstorable_reason)}."
            )
    redshift_range = np.array([catalog.redshift.min(), catalog.redshift.max()])
    if not get_flagger(spec).needs_photoz:
        return
    if catalog.z_phot is not None:
        require_co_count(spec.outliers.is_co(catalog.z_phot, catalog.redshift), min_count=1)
    # The largest possible error is to mistake one end of the range for the other.
    elif not spec.outliers.is_co(redshift_range[::-1], redshift_range).any():
        raise InputError(
            f"{catalog.name} has no catastrophic outliers to learn from: its redshifts run only "
            f"from {redshift_range[0]:.2f} to {redshift_range[1]:.2f}. "
            "Set `method` to density, which needs none."
        )


def _initialize_calibration(
    predictor: Predictor, sample: ScoredSample, unweighted_scores: Array | None
) -> tuple[Predictor, ScoredSample, Calibration]:
    """Derive the calibration that the flagger implies, as the prior for Platt scaling.

    With fewer than `MIN_CO_COUNT` COs, the returned predictor and sample use `unweighted_scores`.
    """
    flagger = get_flagger(predictor.spec)
    is_fitting_row = sample.supported & (sample.role != Role.EVALUATION)
    co_count = sample.co[is_fitting_row].sum()
    if unweighted_scores is not None and co_count < MIN_CO_COUNT:
        unweighted_sample = replace(sample, score=unweighted_scores)
        return predictor.with_unweighted_scores(), unweighted_sample, Calibration()
    if unweighted_scores is not None:
        # The unweighted P(CO) exists for every row, so it is a less noisy label than `co`.
        unweighted_probability = Calibration().compute_probability(
            unweighted_scores[is_fitting_row]
        )
        calibration = Calibration().refit(sample.score[is_fitting_row], unweighted_probability, 1)
        return predictor, sample, calibration
    if flagger.training_co_fraction:
        # Correct for the known oversampling of COs in training.
        co_fraction = (co_count + 1) / (is_fitting_row.sum() + 2)  # with Laplace smoothing
        prior_shift = compute_log_odds(co_fraction) - compute_log_odds(flagger.training_co_fraction)
        return predictor, sample, Calibration(softness=2, intercept=min(prior_shift, 0))
    return predictor, sample, Calibration()
