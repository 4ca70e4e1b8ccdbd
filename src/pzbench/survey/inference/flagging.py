"""A model applied to a catalog, batch by batch."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa

from pzbench.backends.pool.blas import use_single_blas_thread
from pzbench.backends.pool.cores import count_usable_cores
from pzbench.backends.pool.prefetch import map_with_prefetch
from pzbench.common.arrays import Array, retain_freed_memory
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import require_distinct_columns
from pzbench.common.galaxies.catalog_input import CatalogInput
from pzbench.common.galaxies.conversion import UnitConversion
from pzbench.common.galaxies.failed_fits import mask_failed_fits
from pzbench.common.galaxies.values import Galaxies, Status
from pzbench.common.methods.predictor import Predictor
from pzbench.common.methods.registry import FLAGGERS, get_flagger
from pzbench.common.network import BLOCK_ROWS
from pzbench.common.settings import ColumnMapping, compute_log_odds
from pzbench.common.tables import Batch, Source, build_text_array, coalesce_batches, to_arrow
from pzbench.survey.calibration.platt import Calibration
from pzbench.survey.inference.catalog_check import check_flagged_catalog
from pzbench.survey.inference.output_options import OutputOptions
from pzbench.survey.inference.pdf_column import PDF_COLUMN, append_pdf_column
from pzbench.survey.model_file import ModelCard
from pzbench.survey.shift.shift_detection import CatalogStatistics

BATCH_ROWS = 32 * BLOCK_ROWS
STATUSES = [status.name.lower() for status in Status]
_FLAG_COLUMNS = "z_phot", "co_score", "co_flag", "weight", "status"
PDF_STATISTIC_COLUMNS = "z_low", "z_high", "z_second", "second_prob"


@dataclass(frozen=True)
class FlagJob:
    """A model with one catalog's columns. It is picklable, so that Dask workers can run it."""

    card: ModelCard
    predictor: Predictor
    columns: ColumnMapping
    copied_columns: list[str]  # input columns to copy: the ID first, if there is one
    options: OutputOptions
    number_types: dict[str, pa.DataType]  # of the copied text columns that become numbers

    @classmethod
    def from_source(
        cls,
        card: ModelCard,
        predictor: Predictor,
        source: Source,
        catalog: CatalogInput,
        options: OutputOptions,
        typed: bool = True,
    ) -> Self:
        """For `typed` output, copied text other than the ID becomes numbers if that is lossless."""
        model_columns = card.spec.catalog
        columns = catalog.map_columns(model_columns)
        card, predictor = adapt_to_external_photoz(card, predictor, catalog.photoz)
        predictor = predictor.with_pdf_calibration(card.pdf_calibration)
        if options.needs_pdf and not card.pdf_bin_count:
            raise InputError('This model has no p(z). Fit one with `method="density"`.')
        id_column = catalog.find_id_column(source, model_columns)
        requested = filter(None, [id_column, *options.keep])
        kept = list(dict.fromkeys(map(source.resolve_column, requested)))
        columns = columns.model_copy(update={"id": kept[0] if id_column else None})
        require_distinct_columns(list(map(source.resolve_column, columns.numeric_columns)))
        _require_aligned_header(source, model_columns.redshift, columns.numeric_columns)
        if collisions := set(kept) & {
            *_FLAG_COLUMNS,
            *_get_pdf_statistic_columns(card),
            PDF_COLUMN,
        }:
            raise InputError(
                f"The output has its own {collisions.pop()!r}. Rename yours to keep it."
            )
        types = (
            source.infer_number_types([name for name in kept if name != columns.id])
            if typed
            else {}
        )
        return cls(card, predictor, columns, kept, options, types)

    @property
    def column_names(self) -> list[str]:
        """The output's column names, apart from p(z)."""
        return [*self.copied_columns, *_FLAG_COLUMNS, *_get_pdf_statistic_columns(self.card)]

    @property
    def column_count(self) -> int:
        """The width of an output table, including the row index that replaces an absent ID."""
        bin_count = self.options.pdf * self.card.pdf_bin_count
        return len(self.column_names) + bin_count + self.needs_row_index

    @property
    def needs_row_index(self) -> bool:
        return self.columns.id is None and "row" not in self.copied_columns

    @property
    def batch_size(self) -> int:
        """Wide rows come in smaller batches, so that memory use is constant."""
        # A column per bin takes about twice the memory of one column of arrays.
        bin_count = (2 * self.options.pdf + self.options.pdf_column) * self.card.pdf_bin_count // 2
        value_count = len(self.columns.numeric_columns) + len(self.copied_columns) + bin_count
        return BATCH_ROWS // (1 + value_count // 24)

    def read_batches(self, source: Source, batch_size: int | None = None) -> Iterator[Batch]:
        batch_size = batch_size or self.batch_size
        conversion = UnitConversion.from_source(source, self.columns, self.card.units)
        source = mask_failed_fits(source, self.columns.photoz)
        batches = source.iter_batches(
            self.columns.numeric_columns, self.copied_columns, batch_size, self.number_types
        )
        return coalesce_batches(map(conversion.apply, batches), batch_size // 4)

    def stream_flags(self, source: Source) -> Iterator[tuple[pa.RecordBatch, CatalogStatistics]]:
        """Flag one batch per core, each in a thread: BLAS's threads waste time on small layers."""
        retain_freed_memory()
        core_count = count_usable_cores()
        # A source with less than a full batch per core, such as a RAIL chunk, is still divided.
        row_count = source.row_count or core_count * BATCH_ROWS
        rows_per_core = max(math.ceil(row_count / core_count), BLOCK_ROWS)
        with use_single_blas_thread(), ThreadPoolExecutor(core_count) as thread_pool:
            batches = self.read_batches(source, min(rows_per_core, self.batch_size))
            yield from map_with_prefetch(
                lambda batch: thread_pool.submit(self.flag, batch), batches, core_count + 1
            )

    def flag(
        self, batch: Batch, include_sample: bool = True
    ) -> tuple[pa.RecordBatch, CatalogStatistics]:
        card = self.card
        galaxies = Galaxies.from_columns(self.columns, card.rules, batch.numbers)
        inputs, status, statistics = card.shift_detector.inspect_galaxies(galaxies, include_sample)
        unscored, z_phot = status > Status.UNSUPPORTED, galaxies.z_phot
        scored_indices = np.flatnonzero(~unscored)
        scorable_inputs = inputs.take(scored_indices) if unscored.any() else inputs
        prediction = self.predictor.predict(scorable_inputs, self.options.needs_pdf)
        score = card.calibration.compute_probability(prediction.score).astype(np.float32)
        supported = status[scored_indices] < Status.UNSUPPORTED
        flagged = card.is_flagged(prediction.score, prediction.z_phot) & supported
        statistics.counts.update(dict(zip(STATUSES, np.bincount(status).tolist(), strict=False)))
        statistics.counts["flagged"] = int(flagged.sum())
        kept_scores = score[supported & ~flagged]
        statistics.counts.update(
            {"kept": len(kept_scores), "expected COs": float(kept_scores.sum(dtype=np.float64))}
        )
        if card.limit:
            statistics.counts.update(
                card.limit.compute_expected_counts(score, flagged, supported, prediction.z_phot)
            )

        def expand_to_all_rows(scored_values: Array) -> Array:
            if len(scored_values) == len(batch):
                return scored_values
            values = np.zeros((len(batch), *scored_values.shape[1:]), scored_values.dtype)
            values[scored_indices] = scored_values
            return values

        def build_column(scored_values: Array, null_mask: Array = unscored) -> pa.Array:
            values = expand_to_all_rows(scored_values)
            null_mask = null_mask | np.isnan(values)
            return to_arrow(values, null_mask if null_mask.any() else None)

        predicted_z_phot = build_column(prediction.z_phot.astype(np.float32))
        columns = dict(zip(self.copied_columns, batch.kept, strict=True)) | {
            "z_phot": predicted_z_phot if z_phot is None else to_arrow(z_phot, np.isnan(z_phot)),
            "co_score": build_column(score),
            "co_flag": build_column(flagged.astype(np.int8), status >= Status.UNSUPPORTED),
            "weight": build_column((1 - score) * supported),
            "status": pa.DictionaryArray.from_arrays(to_arrow(status), build_text_array(STATUSES)),
        }
        if names := _get_pdf_statistic_columns(card):
            low, high, *second_peak = (getattr(prediction, name) for name in names)
            padding = (card.interval_scale - 1) * (high - low) / 2
            pdf_statistics = np.maximum(low - padding, 0), high + padding, *second_peak
            columns |= dict(zip(names, map(build_column, pdf_statistics), strict=True))
        if self.options.pdf and prediction.pdf is not None:
            bins = zip(pairwise(prediction.edges), prediction.pdf.T, strict=True)
            for (low, high), probabilities in bins:
                if (name := f"p_{low:.4f}_{high:.4f}") in self.copied_columns:
                    raise InputError(f"`pdf` writes its own {name!r}. Rename yours to keep it.")
                columns[name] = build_column(probabilities)
        flags = pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
        if self.options.pdf_column and prediction.pdf is not None:
            pdf = expand_to_all_rows(prediction.pdf)
            flags = append_pdf_column(
                flags, pdf, prediction.edges, card.pdf_subdivisions, card.pdf_sharpening
            )
        return flags, statistics

    def check_catalog(self, catalog_name: str, statistics: CatalogStatistics) -> None:
        """Call it once per catalog, so that the result depends on neither chunks nor row order."""
        check_flagged_catalog(self.card, self.predictor, catalog_name, self.columns, statistics)


def _get_pdf_statistic_columns(card: ModelCard) -> tuple[str, ...]:
    """Model formats 1 and 2 store neither a support model nor the scale of the interval."""
    has_pdf_statistics = card.support and card.pdf_bin_count
    return PDF_STATISTIC_COLUMNS if has_pdf_statistics else ()


def _require_aligned_header(source: Source, redshift: str | None, input_columns: list[str]) -> None:
    """A text header can be offset by a column, and still have one name for each column."""
    # A column called z may be a band.
    if (
        source.is_typed
        or not redshift
        or redshift not in {*source.columns} - {*input_columns, "z", "Z"}
    ):
        return
    try:
        [values] = next(source.iter_batches([redshift], batch_rows=1000)).numbers
    except InputError:  # It is not an input, so it may hold anything, or be in one file alone.
        return
    if len(np.unique(values)) > 3 and np.mean((values > 15) & (values < 40)) > 0.5:
        raise InputError(
            f"{source.name}: column {redshift!r} holds magnitudes, so the header's names are "
            "shifted, as when it is one name short. Put each name over its own column."
        )


def adapt_to_external_photoz(
    card: ModelCard, predictor: Predictor, photoz_column: str | None
) -> tuple[ModelCard, Predictor]:
    """For a photo-z that the model was not calibrated on, use the flagger's uncalibrated P(CO)."""
    if card.spec.catalog.photoz or not photoz_column:
        return card, predictor
    if not get_flagger(card.spec).unweighted_settings:
        methods = [name for name, flagger in FLAGGERS.items() if flagger.unweighted_settings]
        alternatives = " or ".join(f'`method="{name}"`' for name in methods)
        raise InputError(
            "This model knows only the outliers of its own photo-z. To flag another, fit with "
            f"`photoz` or with {alternatives}."
        )
    if card.limit:
        raise InputError(
            f"This model's limit, that {card.limit.goal}, was tested on its own photo-z. "
            "Fit with `photoz` to set it for another."
        )
    overrides = {"calibration": Calibration(), "threshold": compute_log_odds(card.score_threshold)}
    return card.model_copy(update=overrides), predictor.with_unweighted_scores()
