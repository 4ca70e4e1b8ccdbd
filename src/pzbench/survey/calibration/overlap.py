"""How many galaxies of a catalog were in the training set, without identifying any of them.

Galaxies are hashed by their cell in a grid of magnitudes, which rounding does not change. Displaced
cells are the control: they measure hash collisions and chance neighbours together.

A second test hashes each ID with its redshift, and so survives a change of photometry. Its control
pairs the IDs with their neighbours' redshifts, since unrelated catalogs can share row numbers.
"""

import base64
import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, Self

import numpy as np
from pydantic import Field

from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.scaling import Scaling
from pzbench.common.galaxies.values import Galaxies
from pzbench.common.rng import derive_seed, generate_keys, hash_rows
from pzbench.common.stored import FrozenModel
from pzbench.common.tables.arrow import get_storage, to_arrow
from pzbench.survey.calibration.scored_sample import (
    CROSS_FITTED,
    ScoredSample,
    compute_magnitude_and_colours,
)

# A training galaxy is this many times as likely to pass the filter as any other galaxy.
_LIKELIHOOD_RATIO = 3
# Cell widths in magnitudes. A rounded flux can move by more than a rounded magnitude.
_FINE_STEP, _FLUX_STEP, _COARSE_STEP = 0.01, 0.05, 0.1
_REDSHIFT_STEP = 0.01
# Wider, so that an ID still matches if its redshift was measured again.
_ID_REDSHIFT_STEP = 0.1
# For the magnitude and two colours that format 3 stored at half precision.
_FEATURE_STEPS = np.array([1 / 64, _FINE_STEP, _FINE_STEP])
# Below `_MIN_BANDS`, or in wider cells, photometry alone does not separate galaxies.
_MIN_BANDS, _MAX_BANDS = 4, 5
# In cells, and equal in all bands, so that a control keeps the galaxy's colours.
_CONTROL_SHIFTS = -5, -4, -3, -2, 2, 3, 4, 5
_SIGNIFICANCE, _EDGE_TOLERANCE, _MAX_QUERY_ROWS = 1e-4, 2e-3, 50_000
_MAX_OVERLAP_FRACTION = 0.01
# A cell width or, in a migrated model, what was hashed: exact photometry, or stored features.
type _Grid = float | Literal["exact", "features"]


class TrainingFilter(FrozenModel):
    """A Bloom filter of the training set, with one hash function and many false positives."""

    bits: str = Field(min_length=4)  # base64
    step: _Grid
    sampled_fraction: float = Field(gt=0, le=1)  # of the training rows, that were inserted
    id_bits: str | None = Field(default=None, min_length=4)  # a second filter, of IDs

    @classmethod
    def from_galaxies(cls, galaxies: Catalog, scaling: Scaling) -> Self:
        step = _choose_step(galaxies, scaling)
        bits = _encode_filter(_hash_cells(galaxies, scaling, step), 1)
        id_hashes = _hash_ids(*_read_ids(galaxies))
        id_bits = _encode_filter(id_hashes, 1) if len(id_hashes) else None
        return cls(bits=bits, step=step, sampled_fraction=1, id_bits=id_bits)

    @classmethod
    def from_stored_rows(cls, sample: ScoredSample, training_row_count: int) -> Self | None:
        """The cross-fitted rows of format 3 are training galaxies."""
        features = sample.features[sample.role == CROSS_FITTED, :3]
        if not features.any(axis=0).all():  # no such rows, or too few bands for two colours
            return None
        hashes = hash_rows((features / _FEATURE_STEPS).round() + 0.0)
        return cls.from_hashes(hashes, "features", len(hashes) / training_row_count)

    @classmethod
    def from_hashes(cls, hashes: Array, step: _Grid, sampled_fraction: float) -> Self:
        bits = _encode_filter(hashes, sampled_fraction)
        return cls(bits=bits, step=step, sampled_fraction=sampled_fraction)

    def contains(self, hashes: Array) -> Array:
        return _query_filter(self.bits, hashes)

    def estimate_overlap(self, galaxies: Catalog, scaling: Scaling) -> int:
        """The number of distinct `galaxies` in the training set; 0 unless it is significant."""
        fraction = _estimate_overlap_fraction(self.contains, galaxies, scaling, self.step)
        if self.id_bits:
            contains_id = partial(_query_filter, self.id_bits)
            fraction = max(fraction, _estimate_id_overlap_fraction(contains_id, galaxies))
        return round(len(galaxies) * min(1, fraction / self.sampled_fraction))


def count_shared_galaxies(training: Catalog, other: Catalog, scaling: Scaling) -> int:
    """As `TrainingFilter.estimate_overlap`, but more sensitive, as both catalogs are in memory."""
    step = max(_choose_step(training, scaling), _choose_step(other, scaling))
    cells = _hash_cells(training, scaling, step)
    fraction = _estimate_overlap_fraction(lambda query: np.isin(query, cells), other, scaling, step)
    id_hashes = _hash_ids(*_read_ids(training))
    id_fraction = _estimate_id_overlap_fraction(lambda query: np.isin(query, id_hashes), other)
    return round(len(other) * max(fraction, id_fraction))


def count_exact_matches(sampled_hashes: Sequence[int], photometry: Array, row_count: int) -> int:
    """For formats 1 to 3, which list the hashes of a sample of their `row_count` training rows."""
    present = np.isin(sampled_hashes, hash_photometry(photometry).view(np.int64))
    return min(len(photometry), round(present.mean() * row_count))


def hash_photometry(photometry: Array) -> Array:
    # Halved, to fit the signed integers that JSON readers expect.
    return hash_rows(photometry) >> np.uint64(1)


def has_overlap(overlap_count: int, galaxy_count: int) -> bool:
    return overlap_count > _MAX_OVERLAP_FRACTION * galaxy_count


def require_no_overlap(
    overlap_count: int, galaxy_count: int, sample_name: str, training_catalog_name: object
) -> None:
    if has_overlap(overlap_count, galaxy_count):
        raise InputError(
            f"About {overlap_count:,} galaxies of the calibration sample ({sample_name}) are also "
            f"in the training catalog ({training_catalog_name}). A calibration sample must have "
            "had no part in training: remove them from one of the two."
        )


def require_precision(
    training_filter: TrainingFilter, follow_up: Catalog, scaling: Scaling
) -> None:
    if training_filter.step == _FINE_STEP and _choose_step(follow_up, scaling) == _COARSE_STEP:
        raise InputError(
            f"The magnitudes of {follow_up.name} are rounded to {_COARSE_STEP}, so its overlap "
            "with the training set cannot be checked. Export them with 2 or more decimals."
        )


def _choose_step(galaxies: Galaxies, scaling: Scaling) -> float:
    if scaling.softening:
        return _FLUX_STEP
    values = galaxies.photometry[galaxies.detected].astype(np.float64) / _COARSE_STEP
    return _COARSE_STEP if np.allclose(values, values.round(), 0, 1e-4) else _FINE_STEP


def _encode_filter(hashes: Array, sampled_fraction: float) -> str:
    false_positive_rate = sampled_fraction / (_LIKELIHOOD_RATIO - 1 + sampled_fraction)
    byte_count = math.ceil(len(np.unique(hashes)) / -math.log1p(-false_positive_rate) / 8)
    bits = np.zeros(8 * byte_count, bool)
    bits[_compute_bit_indices(hashes, len(bits))] = True
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def _query_filter(encoded_bits: str, hashes: Array) -> Array:
    bits = np.unpackbits(np.frombuffer(base64.b64decode(encoded_bits), np.uint8))
    return np.asarray(bits[_compute_bit_indices(hashes, len(bits))], bool)


def _compute_bit_indices(hashes: Array, bit_count: int) -> Array:
    return generate_keys(hashes, derive_seed("training filter")) % np.uint64(bit_count)


def _compute_coordinates(
    galaxies: Galaxies, scaling: Scaling, step: float | Literal["features"]
) -> tuple[Array, Array]:
    """Each row's position in units of cells, and which coordinates are measured magnitudes."""
    if step == "features":
        features = np.column_stack(compute_magnitude_and_colours(scaling.build_inputs(galaxies)))
        return features / _FEATURE_STEPS, np.broadcast_to([True, False, False], features.shape)
    band_count = galaxies.photometry.shape[1]
    bands = np.linspace(0, band_count - 1, min(band_count, _MAX_BANDS)).round().astype(int)
    detected = galaxies.detected[:, bands]
    magnitudes = scaling.build_inputs(galaxies).magnitudes[:, bands].astype(np.float64)
    coordinates = np.where(detected, magnitudes / step, 0)
    if band_count >= _MIN_BANDS and step == _FINE_STEP:
        return coordinates, detected
    redshift = galaxies.redshift.astype(np.float64) / _REDSHIFT_STEP
    return np.column_stack([coordinates, redshift]), np.pad(detected, [(0, 0), (0, 1)])


def _hash_cells(galaxies: Galaxies, scaling: Scaling, step: float) -> Array:
    # Adding 0 turns -0.0, which has other bits, into 0.0.
    return hash_rows(_compute_coordinates(galaxies, scaling, step)[0].round() + 0.0)


def _estimate_overlap_fraction(
    contains: Callable[[Array], Array], galaxies: Galaxies, scaling: Scaling, step: _Grid
) -> float:
    galaxies = _limit_rows(galaxies)
    shifts = 0, *_CONTROL_SHIFTS
    if step == "exact":
        hashes = np.array([hash_photometry(galaxies.photometry * 2.0**shift) for shift in shifts])
    else:
        coordinates, detected = _compute_coordinates(galaxies, scaling, step)
        # A value that was rounded onto a cell's edge may have come from either side.
        is_off_edge = (np.abs(coordinates % 1 - 0.5) > _EDGE_TOLERANCE).all(axis=1)
        cells, detected = coordinates[is_off_edge].round(), detected[is_off_edge]
        hashes = np.array([hash_rows(cells + shift * detected) for shift in shifts])
    # Rows in one cell are not independent trials.
    return _test_excess_hits(contains(hashes[:, np.unique(hashes[0], return_index=True)[1]]))


def _estimate_id_overlap_fraction(contains: Callable[[Array], Array], catalog: Catalog) -> float:
    catalog = _limit_rows(catalog)
    ids, redshift = _read_ids(catalog)
    # Sorted, and one trial per ID, so that a placeholder such as -1 counts once.
    ids, rows = np.unique(ids, return_index=True)
    hashes = [_hash_ids(ids, np.roll(redshift[rows], shift)) for shift in (0, *_CONTROL_SHIFTS)]
    return _test_excess_hits(contains(np.array(hashes))) * len(ids) / len(catalog)


def _read_ids(catalog: Catalog) -> tuple[Array, Array]:
    """Return the IDs as integers, and their redshifts; both are empty without an ID column."""
    if catalog.id_values is None:
        return np.zeros(0, np.uint64), np.zeros(0)
    assert catalog.source_rows is not None
    values = get_storage(catalog.id_values).take(to_arrow(catalog.source_rows)).to_pylist()
    return np.array(list(map(_encode_id, values)), np.uint64), catalog.redshift


def _encode_id(value: object) -> int:
    """Give 7, 7.0 and "007" one code, and "a7" and "a8" consecutive codes."""
    text = value if isinstance(value, bytes) else str(value).encode()
    text = text.strip(b" \0").removesuffix(b".0")
    prefix = text.rstrip(b"0123456789")
    number = int(text[len(prefix) :][-20:] or 0)
    return ((zlib.crc32(prefix) << 32) + number) % 2**64


def _hash_ids(ids: Array, redshift: Array) -> Array:
    cells = (redshift.astype(np.float64) / _ID_REDSHIFT_STEP).round() + 0.0
    return np.asarray(generate_keys(ids, derive_seed("training IDs")) ^ hash_rows(cells[:, None]))


def _limit_rows[T: Galaxies](galaxies: T) -> T:
    return galaxies.take(np.arange(0, len(galaxies), 1 + len(galaxies) // _MAX_QUERY_ROWS))


def _test_excess_hits(hits: Array) -> float:
    """Return the overlap fraction in `hits[0]`, against the controls; 0 unless significant."""
    from scipy.special import bdtrc

    hit_count, trial_count = int(hits[0].sum()), hits.shape[1]
    control_rate = (hits[1:].sum() + 0.5) / (hits[1:].size + 1)
    if not hit_count or bdtrc(hit_count - 1, trial_count, control_rate) > _SIGNIFICANCE:
        return 0
    return float((hit_count / trial_count - control_rate) / (1 - control_rate))
