"""A model's predictions for a catalog with redshifts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.values import Galaxies
from pzbench.common.methods.predictor import Predictor
from pzbench.common.methods.protocols import Prediction
from pzbench.survey.calibration.deduplication import drop_duplicates
from pzbench.survey.calibration.overlap import count_exact_matches
from pzbench.survey.calibration.scored_sample import (
    ScoredSample,
    map_batches,
    predict_batch,
    predict_in_batches,
)
from pzbench.survey.evaluation.accumulator import Evaluation, EvaluationAccumulator
from pzbench.survey.evaluation.limit_check import check_limit
from pzbench.survey.evaluation.performance import SampleMetadata, compute_performance_fields
from pzbench.survey.inference.catalog_check import check_labelled_catalog
from pzbench.survey.model_file import ModelCard

_MAX_CHECKED_ROWS = 50_000


def score_catalog(
    card: ModelCard, predictor: Predictor, catalog: Catalog, accept_shift: bool
) -> tuple[ScoredSample, SampleMetadata]:
    """Return one row per distinct galaxy, failed spectra last."""
    return _score_distinct_rows(card, predictor, drop_duplicates(catalog), accept_shift)


def _score_distinct_rows(
    card: ModelCard,
    predictor: Predictor,
    catalog: Catalog,
    accept_shift: bool,
    band_index: int | None = None,
    accumulator: EvaluationAccumulator | None = None,
) -> tuple[ScoredSample, SampleMetadata]:
    """`catalog` is from `drop_duplicates`. The sample's magnitudes are of `band_index`."""
    if not accept_shift:
        check_labelled_catalog(card, predictor, _take_checked_rows(catalog))
    metadata = build_sample_metadata(catalog, band_index, _count_training_rows(card, catalog))
    if accumulator:
        predictor = predictor.with_pdf_calibration(card.pdf_calibration).without_pdf_statistics()

    def score_rows(rows: Array) -> tuple[ScoredSample, Prediction]:
        galaxies = catalog.take(rows)
        inputs, status, _ = card.shift_detector.inspect_galaxies(galaxies, include_sample=False)
        if accumulator:
            prediction = predictor.predict(inputs, include_pdf=True)
        else:
            prediction = predict_batch(predictor, inputs, galaxies.redshift)
        batch = ScoredSample.from_prediction(
            card.spec.outliers, prediction, inputs, status, galaxies.redshift
        )
        if band_index is not None:
            batch = replace(batch, magnitude=inputs.magnitudes[:, band_index])
        return batch, prediction

    def iter_batches() -> Iterator[ScoredSample]:
        for batch, prediction in map_batches(score_rows, len(catalog)):
            if accumulator:
                accumulator.add_batch(prediction, batch.redshift, batch.status)
            yield batch

    sample = ScoredSample.from_batches(iter_batches(), len(catalog))
    sample = append_failed_spectra(card, predictor, sample, catalog.failed_spectra)
    return sample, metadata


def _take_checked_rows(catalog: Catalog) -> Catalog:
    """The first rows, which are a random sample since `drop_duplicates` orders them by hash."""
    row_count = min(len(catalog), _MAX_CHECKED_ROWS)
    excluded = {
        reason: round(count * row_count / len(catalog))
        for reason, count in catalog.excluded.items()
    }
    return replace(catalog.take(np.arange(row_count)), excluded=excluded)


def append_failed_spectra(
    card: ModelCard, predictor: Predictor, sample: ScoredSample, failed_spectra: Galaxies | None
) -> ScoredSample:
    if not failed_spectra:
        return sample
    inputs, status, _ = card.shift_detector.inspect_galaxies(failed_spectra)
    redshift = None if sample.pit is None else failed_spectra.redshift
    prediction = predict_in_batches(predictor, inputs, redshift=redshift)
    scored = ScoredSample.from_prediction(
        card.spec.outliers, prediction, inputs, status, failed_spectra.redshift
    )
    return ScoredSample.concatenate([sample, scored])


def evaluate_model(
    card: ModelCard,
    predictor: Predictor,
    catalog: Catalog,
    band: str | None,
    accept_shift: bool,
    bin_edges: Sequence[float] | None = None,
) -> Evaluation:
    """Bin by the magnitude in `band`, and by z_phot between `bin_edges` or the limit's."""
    bands = catalog.columns.bands
    if band and band not in bands:
        raise InputError(f"`magnitude` must be one of the bands {', '.join(bands)}; got {band!r}.")
    band_index = bands.index(band) if band else None
    promised_edges = card.limit.goal.bins if card.limit else None
    accumulator = EvaluationAccumulator(card, bin_edges or promised_edges)
    catalog = drop_duplicates(catalog)  # rebound, and later deleted, to free its memory
    sample, metadata = _score_distinct_rows(
        card, predictor, catalog, accept_shift, band_index, accumulator
    )
    del catalog
    labelled_sample = sample.take(np.flatnonzero(~sample.failed)) if sample.failed.any() else sample
    flagged = card.is_flagged(labelled_sample.score, labelled_sample.z_phot)
    fields = compute_performance_fields(
        card.spec.outliers, labelled_sample, card.calibration, flagged
    )
    fields["limit_check"] = check_limit(card, sample, metadata.training_rows)
    del sample, labelled_sample
    return Evaluation.model_validate(metadata.model_dump() | fields | accumulator.compute_fields())


def build_sample_metadata(
    catalog: Catalog, band_index: int | None = None, training_row_count: int = 0
) -> SampleMetadata:
    bands = catalog.columns.bands
    return SampleMetadata(
        catalog=catalog.label,
        simulated=catalog.simulated,
        excluded=catalog.excluded,
        unobserved=catalog.unobserved_counts,
        training_rows=training_row_count,
        failed_spectra=len(catalog.failed_spectra or ()),
        magnitude_band=bands[len(bands) // 2 if band_index is None else band_index],
    )


def _count_training_rows(card: ModelCard, catalog: Catalog) -> int:
    counts, row_count = [], card.training_row_count
    if card.training_sample:
        counts.append(count_exact_matches(card.training_sample, catalog.photometry, row_count))
    if card.training_filter:
        counts.append(card.training_filter.estimate_overlap(catalog, card.scaling))
    return min(max(counts), row_count)
