"""Covariate shift detection: a status for each row, and checks of the whole catalog."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.scaling import Inputs, Scaling
from pzbench.common.galaxies.values import Galaxies, MissingValueRules, Status
from pzbench.common.rng import hash_rows
from pzbench.common.settings import CatalogSpec, ColumnMapping
from pzbench.common.tables.readers.memory import qualify_table_name
from pzbench.survey.shift.band_faults import (
    detect_copied_band,
    detect_noisy_copy,
    detect_swapped_bands,
)
from pzbench.survey.shift.reference import PhotometryReference
from pzbench.survey.shift.support import Support
from pzbench.survey.shift.transfer import PhotometricTransfer
from pzbench.survey.shift.transfer_estimation import estimate_transfer

# Smaller catalogs get only the per-row statuses.
MIN_CHECKED_ROWS = 10
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS, _MAX_DIAGNOSED_ROWS = 20_000, 500_000, 4000
# In magnitudes: a band this far outside the training range is unsupported, whatever the colours,
# and one this far outside its central 99% may be in other units.
_RANGE_MARGIN, _UNIT_MARGIN, _UNIT_MARGIN_WITHOUT_SUPPORT = 0.25, 4, 1.5
ACCEPT_SHIFT_HINT = "To skip this check, pass `accept_shift=True`."


@dataclass(frozen=True)
class CatalogStatistics:
    """Statistics of a catalog, which can be summed over its batches in any order."""

    # Row counts by status, and sums for the checks. A key (name, index) is for one column.
    counts: Counter[str | tuple[str, int]] = field(default_factory=Counter)
    sample: Galaxies | None = None  # the distinct usable rows with the lowest hashes

    def __add__(self, other: Self) -> Self:
        samples = [
            statistics.sample for statistics in (self, other) if statistics.sample is not None
        ]
        sample = _sample_by_hash(Galaxies.concatenate(samples)) if samples else None
        return type(self)(self.counts + other.counts, sample)


def _count_rows(mask: Array) -> int:
    return int(np.count_nonzero(mask))


def _sample_by_hash(galaxies: Galaxies, mask: Array | bool = True) -> Galaxies:
    """Take the distinct rows with the lowest hashes, a sample independent of the row order."""
    hashes = hash_rows(galaxies.photometry)
    row_indices = np.flatnonzero(np.broadcast_to(mask, len(hashes)))
    size = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // galaxies.photometry.shape[1])
    # A sort finds the cutoff much faster than an argsort of every row would.
    sorted_hashes = np.sort(hashes[row_indices])
    if len(cutoffs := sorted_hashes[1:][np.diff(sorted_hashes) > 0][size - 1 : size]):
        row_indices = row_indices[hashes[row_indices] < cutoffs[0]]
    row_indices = row_indices[hashes[row_indices].argsort()]
    is_first = np.ones(len(row_indices), bool)
    is_first[1:] = np.diff(hashes[row_indices]) > 0
    return galaxies.take(row_indices[is_first])


@dataclass(frozen=True)
class ShiftDetector:
    catalog_spec: CatalogSpec
    scaling: Scaling
    support: Support | None  # None before format 3
    reference: PhotometryReference | None

    def inspect_galaxies(
        self, galaxies: Galaxies, include_sample: bool = True
    ) -> tuple[Inputs, Array, CatalogStatistics]:
        """Return the model inputs, each row's `Status`, and the input to `require_no_shift`."""
        inputs, status = self.scaling.build_inputs(galaxies), galaxies.status.copy()
        scored, invalid = status <= Status.PARTIAL, status == Status.INVALID_VALUE
        usable = scored | (status == Status.MISSING_PHOTOZ)
        band_count = len(self.catalog_spec.bands)
        missing_mask = (
            galaxies.compute_missing_mask(inputs.auxiliary_features)
            if inputs.missing_mask is None
            else inputs.missing_mask
        )
        margin = _UNIT_MARGIN if self.support else _UNIT_MARGIN_WITHOUT_SUPPORT
        range_excess, is_auxiliary_out_of_range, far_out_mask = self.scaling.measure_out_of_range(
            galaxies, inputs, margin
        )
        is_complete = status == Status.OK
        status[is_complete & missing_mask[:, 2 * band_count :].any(axis=1)] = Status.IMPUTED
        status[is_complete & ((range_excess > 0) | is_auxiliary_out_of_range)] = Status.OUT_OF_RANGE
        # A deeper catalog has larger errors than any training galaxy, in the same units.
        in_range = usable & (range_excess == 0) if self.support else usable
        masks = {"usable": usable, "invalid": invalid, "in range": in_range}
        statistics = CatalogStatistics(
            Counter({name: _count_rows(mask) for name, mask in masks.items()})
        )
        for index, column in enumerate(far_out_mask.T):
            statistics.counts["far", index] = _count_rows(
                column & (usable if index <= band_count else in_range)
            )
        if self.catalog_spec.fluxes:
            detected, _, status_as_magnitudes = MissingValueRules.make_for_magnitudes(
                band_count
            ).classify_values(galaxies.photometry)
            plausible = (status_as_magnitudes != Status.INVALID_VALUE) & detected.any(axis=1)
            statistics.counts["like magnitudes"] = _count_rows(plausible & (usable | invalid))
        if include_sample:
            statistics = CatalogStatistics(statistics.counts, _sample_by_hash(galaxies, usable))
        if self.support is None:
            return inputs, status, statistics
        with np.errstate(all="ignore"):  # in rows that are not scored
            supported = self.support.contains(inputs) & (range_excess <= _RANGE_MARGIN)
        supported &= ~far_out_mask[:, band_count + 1 :].any(axis=1)
        status[scored & ~supported] = Status.UNSUPPORTED
        # Fluxes in too small a unit are all near zero, where the support may include them.
        statistics.counts["supported"] = _count_rows(usable & supported & ~far_out_mask[:, 0])
        return inputs, status, statistics

    def estimate_transfer(self, sample: Galaxies | None) -> PhotometricTransfer:
        """Return the identity if `sample` is too small to tell, or the model has no density."""
        if not (sample and len(sample) >= MIN_CHECKED_ROWS and (reference := self.reference)):
            columns = self.catalog_spec
            return PhotometricTransfer.make_identity(len(columns.bands), columns.fluxes)
        with threadpool_limits(1, "blas"):
            return estimate_transfer(reference, self.scaling, sample)

    def require_no_shift(
        self, catalog_name: str, columns: ColumnMapping, statistics: CatalogStatistics
    ) -> PhotometricTransfer:
        """Raise InputError for wrong units, or for an empty, copied or swapped column.

        Return the remaining difference in photometry, whose harm depends on the model.
        """
        counts, sample = statistics.counts, statistics.sample
        training_name = qualify_table_name(str(self.catalog_spec.name), "training")

        def require_no_cause(cause: str | None) -> None:
            if cause:
                subject = f"{catalog_name} is unlike {training_name}"
                raise InputError(f"{subject}: {cause}. {ACCEPT_SHIFT_HINT}")

        def require_same_units(cause: str | None) -> None:
            if cause and counts["usable"] + counts["invalid"] >= MIN_CHECKED_ROWS:
                raise InputError(
                    f"In most rows of {catalog_name}, {cause}. Convert to the units of "
                    f"{training_name}, or fit a model on data like these. "
                    f"{ACCEPT_SHIFT_HINT}"
                )

        require_same_units(self._detect_band_units(columns, statistics))
        if not (sample and len(sample) >= MIN_CHECKED_ROWS):
            return self.estimate_transfer(None)
        head = sample.take(np.arange(min(len(sample), _MAX_DIAGNOSED_ROWS)))
        require_no_cause(self._detect_empty_column(columns, head) if self.support else None)
        require_no_cause(detect_copied_band(self.scaling, head, columns.bands))
        transfer = self.estimate_transfer(sample)
        require_same_units(_detect_auxiliary_units(columns, statistics, transfer))
        is_suspect = not transfer.is_identity or counts["supported"] < 0.8 * counts["usable"]
        if reference := self.reference:
            arguments = reference, self.scaling, head, columns.bands, transfer
            with threadpool_limits(1, "blas"):
                require_no_cause(detect_noisy_copy(*arguments))
                require_no_cause(detect_swapped_bands(*arguments) if is_suspect else None)
        return transfer

    def check_catalog(
        self, catalog: Catalog, accept_shift: bool = False
    ) -> tuple[PhotometricTransfer, Galaxies | None]:
        """Apply `require_no_shift` to an in-memory catalog. Return its transfer and a sample."""
        _, _, statistics = self.inspect_galaxies(catalog)
        statistics.counts["invalid"] += catalog.excluded.get("invalid_value", 0)
        if accept_shift:
            return self.estimate_transfer(statistics.sample), statistics.sample
        return self.require_no_shift(catalog.name, catalog.columns, statistics), statistics.sample

    def _detect_band_units(
        self, columns: ColumnMapping, statistics: CatalogStatistics
    ) -> str | None:
        counts, labels = statistics.counts, ["the bands", *map(repr, columns.bands)]
        invalid_count, checked_count = counts["invalid"], counts["usable"] + counts["invalid"]
        far_out_counts = [counts["far", index] for index in range(len(labels))]
        if counts["like magnitudes"] > 0.99 * checked_count:
            return "the bands look like magnitudes, and the model was fitted on fluxes"
        # A much deeper catalog has the same units if its brightest galaxies are supported.
        is_deeper = counts["supported"] > checked_count / 1000 and invalid_count < checked_count / 2
        suspect_labels = [
            label
            for label, count in zip(labels, far_out_counts, strict=True)
            if not is_deeper and invalid_count + count > checked_count / 2
        ]
        if suspect_labels and invalid_count > max(far_out_counts) and not self.catalog_spec.fluxes:
            return "the bands hold values that cannot be magnitudes. They may be fluxes"
        return _describe_other_units(suspect_labels[0]) if suspect_labels else None

    def _detect_empty_column(self, columns: ColumnMapping, sample: Galaxies) -> str | None:
        """Test only galaxies brighter than the training mean, since faint ones often lack values.

        True dropouts also lack a band, but they are supported by the training set's dropouts.
        """
        assert self.support and self.scaling.gaps
        inputs, status, _ = self.inspect_galaxies(sample, include_sample=False)
        missing_mask = sample.compute_missing_mask(inputs.auxiliary_features)
        band_count = len(columns.bands)
        is_zero_flux = (sample.photometry == 0) & sample.detected
        missing_mask[:, band_count : 2 * band_count] |= is_zero_flux
        magnitude_excess = (inputs.magnitudes - self.scaling.gaps.mean) * (
            sample.detected & ~is_zero_flux
        )
        is_bright = magnitude_excess.sum(axis=1) < 0
        if is_bright.sum() < MIN_CHECKED_ROWS:
            return None
        missing_mask = missing_mask[is_bright]
        is_unsupported = status[is_bright] == Status.UNSUPPORTED
        missing_fractions = missing_mask.mean(axis=0)
        unsupported_fractions = missing_mask[is_unsupported].sum(axis=0) / len(missing_mask)
        training_fractions = np.array(self.support.absences.shares)
        empty_indices = np.flatnonzero(
            (missing_fractions > training_fractions + 0.5) & (unsupported_fractions > 0.1)
        )
        if not len(empty_indices):
            return None
        column_name = [*columns.bands, *columns.bands, *columns.auxiliary_columns][empty_indices[0]]
        problem = "no detection" if band_count <= empty_indices[0] < 2 * band_count else "no value"
        return (
            f"{column_name!r} has {problem} for {missing_fractions[empty_indices[0]]:.0%} "
            "of the brighter galaxies, as when a column is empty or a band is dead. "
            "Fix the column, or fit a model without it"
        )


def _detect_auxiliary_units(
    columns: ColumnMapping, statistics: CatalogStatistics, transfer: PhotometricTransfer
) -> str | None:
    """Large errors are in the right units if the photometry has about the noise that they state."""
    counts = statistics.counts
    for index, name in enumerate(columns.auxiliary_columns):
        is_error = index < len(columns.errors)
        if is_error and transfer.noise[index] > transfer.reported_noise[index] / 2:
            continue
        far_out_count = counts["far", 1 + len(columns.bands) + index]
        if far_out_count > max(counts["in range"], MIN_CHECKED_ROWS) / 2:
            return _describe_other_units(repr(name))
    return None


def _describe_other_units(label: str) -> str:
    return f"values of {label} lie far outside the training range, as in other units"
