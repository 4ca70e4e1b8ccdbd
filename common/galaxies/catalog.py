"""Galaxies with known redshifts, cleaned for training or evaluation."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pzbench.common.arrays import Array, compute_digest
from pzbench.common.errors import InputError
from pzbench.common.galaxies.conversion import UnitConversion
from pzbench.common.galaxies.downloads import DOWNLOADS
from pzbench.common.galaxies.duplicates import (
    mask_shared_placeholders,
    merge_id_codes,
    warn_if_ids_collide,
)
from pzbench.common.galaxies.failed_fits import mask_failed_fits
from pzbench.common.galaxies.id_columns import DEDUPLICATION_ID_NAMES, find_id_column
from pzbench.common.galaxies.mock import generate_mock_batches
from pzbench.common.galaxies.presets import NAMED_CATALOGS, PRESETS, SIMULATED_COLUMN, Preset
from pzbench.common.galaxies.values import Galaxies, MissingValueRules, Status, stack_bands
from pzbench.common.settings import CatalogSpec, ColumnMapping
from pzbench.common.tables import Source, concatenate_batches, open_catalog, to_arrow, to_numpy
from pzbench.common.tables.arrow import get_storage

MIN_ROWS = 50
MAX_BANDS = 256
# Not every negative ID is a placeholder: hashed IDs and DESI's can be negative.
_PLACEHOLDER_ID_PATTERN = re.compile(r"(?i)|-(1|9+)(\.0*)?|-+|nan|none|null|n/?a")
# hsc-4k is published scaled to 0-1. This line was fitted to 2,619 of its rows matched to HSC PDR2.
_HSC_SCALE, _HSC_OFFSET = 20.590195, 12.939250
# The missing-value rules and units of a model's training catalog, for reading another catalog.
type TrainingConventions = tuple[MissingValueRules, list[str | None]]


@dataclass(frozen=True)
class Catalog(Galaxies):
    """The usable rows of a catalog. `excluded` counts the other rows by reason."""

    name: str
    simulated: bool
    columns: ColumnMapping
    rules: MissingValueRules
    excluded: dict[str, int]
    unobserved_counts: dict[str, int]  # by band, among rows excluded for a missing band
    units: list[str | None]  # of the bands, then of the auxiliary columns
    failed_spectra: Galaxies | None = None  # rows that lack only a redshift
    id_values: pa.Array | None = None  # the source's whole ID column
    source_rows: Array | None = None  # each row's index in `id_values`

    @property
    def label(self) -> str:
        return f"{self.name} (simulated)" if self.simulated else self.name

    def compute_digest(self) -> str:
        optional_arrays = [
            array
            for array in (self.z_phot, self.auxiliary_values)
            if array is not None and array.size
        ]
        return compute_digest(self.photometry, self.redshift, *optional_arrays)


def load_catalog(spec: CatalogSpec, allow_missing_bands: bool = False) -> Catalog:
    """Load the built-in catalog or the files that `spec` names."""
    name = spec.name
    if name == "mock":
        source = open_catalog(pa.Table.from_batches(generate_mock_batches(spec.rows)))
    elif name == "cosmos":
        source = open_catalog(DOWNLOADS[name].fetch())
    elif name == "hsc-4k":
        source = open_catalog(_load_unscaled_hsc(DOWNLOADS[name].fetch()))
    elif isinstance(name, str) and name == Path(name).stem and not Path(name).exists():
        raise InputError(
            f"There is no catalog {name!r}. Give a file, or one of {', '.join(NAMED_CATALOGS)}."
        )
    else:
        return read_catalog(open_catalog(name), spec, allow_missing_bands=allow_missing_bands)
    return replace(read_catalog(source, spec, allow_missing_bands=allow_missing_bands), name=name)


def read_catalog(
    source: Source,
    requested_columns: ColumnMapping,
    training_conventions: TrainingConventions | None = None,
    allow_missing_bands: bool = False,
) -> Catalog:
    """Read the usable rows of `source`.

    With a model's `training_conventions`, the result is a test catalog and may have any size.
    `allow_missing_bands` keeps the rows in which some bands were not observed.
    """
    columns = resolve_columns(source, requested_columns)
    source = mask_failed_fits(source, columns.photoz)
    preset = PRESETS[columns.preset] if columns.preset else Preset([], "")
    rules, units = training_conventions or (None, None)
    conversion = UnitConversion.from_source(source, columns, units)
    numeric_columns = [*columns.numeric_columns, *preset.cut_columns]
    id_columns = [columns.id] if columns.id else []
    kept_columns = [*id_columns, *_list_secondary_id_columns(source, columns.id)]
    table = concatenate_batches(
        map(conversion.apply, source.iter_batches(numeric_columns, kept_columns))
    )
    rules = rules or replace(
        _infer_missing_value_rules(source, table.numbers, columns), partial=allow_missing_bands
    )
    galaxies = Galaxies.from_columns(columns, rules, table.numbers)
    id_codes = [_encode_ids(ids, galaxies.redshift) for ids in table.kept]
    pa.default_memory_pool().release_unused()  # NumPy cannot reuse what Arrow's allocator keeps
    primary_codes = id_codes.pop(0) if columns.id else None
    if primary_codes is not None:
        warn_if_ids_collide(primary_codes, galaxies.redshift, f"{columns.id!r} of {source.name}")
    galaxies = replace(galaxies, ids=merge_id_codes(primary_codes, id_codes, galaxies.redshift))

    status = galaxies.status
    min_row_count = 1 if training_conventions else MIN_ROWS
    band_counts = galaxies.unobserved[status == Status.MISSING_BAND].sum(axis=0).tolist()
    unobserved_counts = {
        band: count for band, count in zip(columns.bands, band_counts, strict=True) if count
    }
    exclusion_masks = {"unknown_redshift": np.isnan(galaxies.redshift)}
    lacks_only_redshift = np.isnan(galaxies.redshift) & (status <= Status.UNSUPPORTED)
    if preset.cut:
        cut_arrays = table.numbers[len(columns.numeric_columns) :]
        exclusion_masks[f"{columns.preset}_cuts"] = ~preset.cut(*cut_arrays)
        # A cut on the redshift cannot exclude a row that has none.
        cut_values = dict(zip(preset.cut_columns, cut_arrays, strict=True))
        cut_values[preset.redshift] = np.ones(len(status))
        lacks_only_redshift &= preset.cut(*cut_values.values())
    exclusion_masks |= {
        code.name.lower(): status == code for code in Status if code > Status.UNSUPPORTED
    }
    is_usable, excluded = np.ones(len(status), bool), {}
    for reason, mask in exclusion_masks.items():
        if count := int((is_usable & mask).sum()):
            excluded[reason] = count
        is_usable &= ~mask
    if is_usable.sum() < min_row_count:
        raise InputError(
            f"{source.name} has {is_usable.sum():,} usable rows, and the minimum is "
            f"{min_row_count}. Excluded: {format_exclusion_counts(excluded, unobserved_counts)}. "
            "Check the columns, or use fewer bands."
        )
    return Catalog(
        **vars(galaxies.take(np.flatnonzero(is_usable))),
        name=get_display_name(source),
        simulated=SIMULATED_COLUMN in source.columns,
        columns=columns,
        rules=rules,
        excluded=excluded,
        unobserved_counts=unobserved_counts,
        units=conversion.units,
        id_values=table.kept[0] if columns.id else None,
        source_rows=np.flatnonzero(is_usable),
        failed_spectra=galaxies.take(np.flatnonzero(lacks_only_redshift)),
    )


def resolve_columns(source: Source, requested_columns: ColumnMapping) -> ColumnMapping:
    """Match `requested_columns` to the names in `source`, and fill unset ones from a preset."""
    preset_name = requested_columns.preset
    if preset_name is None and not requested_columns.bands:
        matching_presets = (
            key for key, preset in PRESETS.items() if _has_columns(source, *preset.bands)
        )
        preset_name = next(matching_presets, None)  # type: ignore[arg-type]
    preset = PRESETS[preset_name] if preset_name else Preset([], "")
    bands = requested_columns.bands or preset.bands
    redshift = requested_columns.redshift or preset.redshift
    if not (bands and redshift):
        raise InputError(
            f"Say which columns of {source.name} to use, with `bands` A,B,... and `redshift` COL. "
            f"It has {', '.join(map(repr, source.columns[:60]))}."
        )
    if len(bands) > MAX_BANDS:
        raise InputError(f"`bands` must name at most {MAX_BANDS} columns; got {len(bands)}.")
    id_column = requested_columns.id or find_id_column(source.columns, preset.id)
    columns = ColumnMapping(
        preset=preset_name,
        bands=list(map(source.resolve_column, bands)),
        redshift=source.resolve_column(redshift),
        id=id_column and source.resolve_column(id_column),
        photoz=requested_columns.photoz and source.resolve_column(requested_columns.photoz),
        fluxes=requested_columns.fluxes,
        not_detected=requested_columns.not_detected,
        not_observed=requested_columns.not_observed,
        errors=list(map(source.resolve_column, requested_columns.errors)),
        extra=list(map(source.resolve_column, requested_columns.extra)),
    )
    if len(columns.errors) not in (0, len(bands)):
        raise InputError(
            f"`errors` must name one column for each of the {len(bands)} bands, in order; "
            f"got {len(columns.errors)}."
        )
    require_distinct_columns(columns.numeric_columns)
    return columns


def require_distinct_columns(column_names: list[str]) -> None:
    if repeated := [name for name, count in Counter(column_names).items() if count > 1]:
        raise InputError(
            f"The column {repeated[0]!r} is given twice. Every input and the redshift need "
            "their own; a band called z is not the redshift."
        )


def format_exclusion_counts(
    counts: dict[str, int], unobserved_counts: dict[str, int] | None = None
) -> str:
    entries = [f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts.items()]
    text = ", ".join(entries) or "none"
    band_text = ", ".join(
        f"{band} in {count:,}" for band, count in (unobserved_counts or {}).items()
    )
    return f"{text}; not observed: {band_text}" if band_text else text


def get_display_name(source: Source) -> str:
    """Omit directories, which may contain user names: run records and models get published."""
    if not source.paths:
        return source.name
    suffix = f" and {len(source.paths) - 1} more" if len(source.paths) > 1 else ""
    return source.paths[0].name + suffix


def _has_columns(source: Source, *names: str) -> bool:
    available_names = {column.strip().casefold() for column in source.columns}
    return all(name.casefold() in available_names for name in names)


def _infer_missing_value_rules(
    source: Source, column_values: Sequence[Array], columns: ColumnMapping
) -> MissingValueRules:
    """Return the rules for magnitudes or fluxes, after checking that the values fit."""
    photometry = stack_bands(column_values[: len(columns.bands)], columns.fluxes)
    rules = MissingValueRules.make_for_magnitudes(len(columns.bands))
    detected, _, status = rules.classify_values(photometry)
    invalid_count = int((status == Status.INVALID_VALUE).sum())
    if not columns.fluxes and invalid_count > len(status) / 4:
        is_undetected = ~detected[status == Status.INVALID_VALUE]
        band_index = int(is_undetected.sum(axis=0).argmax())
        invalid_rows = photometry[status == Status.INVALID_VALUE]
        example = invalid_rows[is_undetected[:, band_index], band_index][0]
        raise InputError(
            f"{invalid_count:,} of {len(status):,} rows of {source.name} hold values that cannot "
            f"be magnitudes, such as {example:g} in {columns.bands[band_index]!r}. If they are "
            "fluxes, add `fluxes=True`; otherwise check that `bands` names apparent magnitudes."
        )
    if not columns.fluxes:
        return rules
    if detected.any() and invalid_count < len(status) / 100:
        raise InputError(
            f"The bands of {source.name} look like magnitudes, not fluxes: nearly all lie between "
            "5 and 40. Leave out `fluxes=True`."
        )
    return MissingValueRules.from_fluxes(photometry)


def _list_secondary_id_columns(source: Source, primary_column: str | None) -> list[str]:
    """List the other columns with an ID's name, since `primary_column` may be a row number."""
    secondary_columns = []
    for name in DEDUPLICATION_ID_NAMES:
        # The user did not ask for the column, so one that some file lacks is skipped.
        with suppress(InputError):
            if (
                _has_columns(source, name)
                and (column := source.resolve_column(name)) != primary_column
            ):
                source.iter_batches(keep=[column])  # checks every file's column, and reads no row
                if not any(map(pa.types.is_nested, source.get_types(column))):
                    secondary_columns.append(column)
    return secondary_columns


def _encode_ids(ids: pa.Array, redshift: Array) -> Array:
    """Return codes that are equal where `ids` are, and -1 for a null or a placeholder."""
    # Arrow's hash table takes 100 bytes a row, and unique integers need none.
    is_integer = pa.types.is_integer(ids.type) and not ids.null_count
    if is_integer and np.diff(np.sort(to_numpy(ids))).all():
        return np.arange(len(ids), dtype=np.int32)
    encoded_ids = pc.dictionary_encode(get_storage(ids))
    codes = to_numpy(encoded_ids.indices, -1)
    counts = np.bincount(codes + 1, minlength=len(encoded_ids.dictionary) + 1)[1:]
    # A placeholder matters only if it repeats. A value on over a tenth of the rows is always one.
    repeated_codes = np.flatnonzero(counts > 1)
    repeated_ids = encoded_ids.dictionary.take(to_arrow(repeated_codes)).to_pylist()
    placeholder_codes = [
        code
        for code, value in zip(repeated_codes, repeated_ids, strict=True)
        if counts[code] > max(10, len(codes) / 10) or _is_placeholder_id(value)
    ]
    codes = np.where(np.isin(codes, placeholder_codes), -1, codes)
    return mask_shared_placeholders(codes, redshift) if repeated_ids else codes


def _is_placeholder_id(value: object) -> bool:
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return _PLACEHOLDER_ID_PATTERN.fullmatch(text.strip()) is not None


def _load_unscaled_hsc(path: Path) -> pa.Table:
    values = np.loadtxt(path, delimiter=",")
    values[:, :-1] = (_HSC_SCALE * values[:, :-1] + _HSC_OFFSET).round(4)
    preset = PRESETS["hsc"]
    return pa.Table.from_arrays(list(map(to_arrow, values.T)), [*preset.bands, preset.redshift])
