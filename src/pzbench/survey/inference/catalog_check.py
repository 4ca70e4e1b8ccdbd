"""The check of a whole catalog: it stops on faulty columns and on forecast harm."""

from collections.abc import Sequence

from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.values import Galaxies
from pzbench.common.methods.predictor import Predictor
from pzbench.common.settings import ColumnMapping
from pzbench.common.tables.readers.memory import qualify_table_name
from pzbench.common.terminal import log_info
from pzbench.survey.inference.forecast import Forecast, forecast_catalog
from pzbench.survey.model_file import ModelCard
from pzbench.survey.shift.shift_detection import ACCEPT_SHIFT_HINT, CatalogStatistics
from pzbench.survey.shift.transfer import PhotometricTransfer
from pzbench.survey.shift.transfer_estimation import are_equivalent_transfers


def check_flagged_catalog(
    card: ModelCard,
    predictor: Predictor,
    catalog_name: str,
    columns: ColumnMapping,
    statistics: CatalogStatistics,
) -> None:
    """Print the forecast, or raise it as an InputError. `statistics` are from `FlagJob.flag`."""
    transfer = card.shift_detector.require_no_shift(catalog_name, columns, statistics)
    counts, summary = statistics.counts, None
    if statistics.sample and is_new_transfer(card, transfer, statistics.sample):
        forecast = forecast_catalog(card, predictor, statistics.sample, transfer)
        if forecast.is_harmful:
            raise _make_harm_error(card, forecast, catalog_name, columns.bands)
        if forecast.explains_catalog:
            summary = f"In {catalog_name}, {forecast.describe(columns.bands)}."
    if card.limit and (violation := card.limit.describe_violation(counts)):
        calibration_name = qualify_table_name(card.target or card.calibrated_on, "calibration")
        raise InputError(
            f"{catalog_name} breaks {_describe_limit(card)}: by its galaxies' scores, {violation}. "
            f"They are harder than those of {calibration_name}. Set the threshold "
            "for them, with `model.calibrate(follow_up)` if you have a representative sample of "
            f"their redshifts, or else `model.calibrate(target=catalog)`. {ACCEPT_SHIFT_HINT}"
        )
    if summary:
        log_info(summary)
    elif counts["kept"]:
        rate = counts["expected COs"] / counts["kept"]
        summary = f"Forecast: {rate:.2%} of the {counts['kept']:,} galaxies kept are COs"
        log_info(f"{summary}{_describe_worst_bin(card, statistics)}.")


def check_labelled_catalog(card: ModelCard, predictor: Predictor, catalog: Catalog) -> None:
    """Stop only on faulty columns and on severe offsets, since the redshifts measure other harm."""
    transfer, sample = card.shift_detector.check_catalog(catalog)
    if sample and not transfer.adds_noise and is_new_transfer(card, transfer, sample):
        forecast = forecast_catalog(card, predictor, sample, transfer)
        if forecast.is_severe:
            raise _make_harm_error(card, forecast, catalog.name, catalog.columns.bands)


def is_new_transfer(card: ModelCard, transfer: PhotometricTransfer, sample: Galaxies) -> bool:
    """The scores were calibrated on the follow-up sample, and so allow for its transfer."""
    if transfer.is_identity or not card.follow_up_transfer:
        return not transfer.is_identity
    reference = card.shift_detector.reference
    assert reference
    return not are_equivalent_transfers(
        reference, card.scaling, sample, transfer, card.follow_up_transfer
    )


def _make_harm_error(
    card: ModelCard, forecast: Forecast, catalog_name: str, bands: Sequence[str]
) -> InputError:
    verdict = f" This breaks {_describe_limit(card)}." if forecast.breaks_limit else ""
    remedy = "Fit a model for this photometry, with `pzbench.fit(training, target=catalog)`"
    if not forecast.transfer.adds_noise:
        remedy += ", or convert it to the training catalog's zero points"
    if forecast.transfer.changes_units:
        verdict += " The units may differ, as when Vega and AB magnitudes are mixed up."
    training_name = qualify_table_name(str(card.spec.catalog.name), "training")
    return InputError(
        f"{catalog_name} is unlike {training_name}: {forecast.describe(bands)}.{verdict} "
        f"{remedy}. {ACCEPT_SHIFT_HINT}"
    )


def _describe_worst_bin(card: ModelCard, statistics: CatalogStatistics) -> str:
    counts = statistics.counts
    forecasts = [
        (counts["failures", index] / kept_count, kept_count, entry.label)
        for index, entry in enumerate(card.limit.bins if card.limit else [])
        if (kept_count := counts["trials", index])
    ]
    if not forecasts:
        return ""
    rate, kept_count, label = max(forecasts)
    return f", and {rate:.2%} of the {kept_count:,.0f} in the worst bin, z_phot {label}"


def _describe_limit(card: ModelCard) -> str:
    assert card.limit
    return f"the model's {'promise' if card.promise else 'aim'} that {card.limit.goal}"
