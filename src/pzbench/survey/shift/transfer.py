"""The difference between two surveys' photometry of the same galaxies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.galaxies.values import NON_DETECTION_SENTINELS, Galaxies, Status
from pzbench.common.stored import FrozenModel

MAGNITUDES_PER_LOG_FLUX = 2.5 / np.log(10)
# Smaller offsets, in magnitudes, are applied but not described.
_MIN_DESCRIBED_OFFSET = 0.025
_MIN_UNIT_OFFSET = 0.4


def convert_to_flux(magnitudes: Array) -> Array:
    """Return fluxes in the unit of magnitude 0."""
    return np.asarray(np.exp(np.asarray(magnitudes, np.float64) / -MAGNITUDES_PER_LOG_FLUX))


class PhotometricTransfer(FrozenModel):
    """What a target catalog adds to the training photometry. Each list has one entry per band.

    Flux noise is in the catalog's unit if `fluxes`, and otherwise in the unit of magnitude 0.
    """

    fluxes: bool
    offsets: list[float]  # in magnitudes; positive if the target is fainter
    noise: list[float]  # the standard deviation of extra flux noise, as from a shallower exposure
    scatter: list[float]  # the same for extra noise in magnitudes, equal at every brightness
    reported_noise: list[float]  # the extra flux noise that the target's error columns state
    detection_limits: list[float]  # a noisy magnitude with a lower flux becomes a non-detection

    @classmethod
    def make_identity(cls, band_count: int, fluxes: bool = False) -> Self:
        per_band_fields = cls.model_fields.keys() - {"fluxes"}
        return cls(fluxes=fluxes, **{name: [0.0] * band_count for name in per_band_fields})

    @property
    def adds_noise(self) -> bool:
        return any(self.noise) or any(self.scatter)

    @property
    def is_identity(self) -> bool:
        return not (self.adds_noise or any(self.offsets))

    @property
    def changes_units(self) -> bool:
        """Whether several bands are off by more than any calibration is, as in Vega magnitudes."""
        second_largest, largest = np.sort(np.abs([0, *self.offsets]))[-2:]
        return bool(largest >= _MIN_UNIT_OFFSET and second_largest >= _MIN_UNIT_OFFSET / 2)

    def apply(self, galaxies: Galaxies, rng: np.random.Generator) -> Galaxies:
        """Return `galaxies` as the target would have observed them, with noise drawn from `rng`.

        Rows keep their order, and missing values stay missing. A row that is left with fewer than
        two detections gets the status `TOO_FEW_DETECTIONS`.
        """
        measured, shape = galaxies.detected, galaxies.photometry.shape
        values = np.where(measured, galaxies.photometry, 0)
        gain = convert_to_flux(np.array(self.offsets))
        mean_flux = gain * (values if self.fluxes else convert_to_flux(values))
        flux = mean_flux * convert_to_flux(self.scatter * rng.standard_normal(shape))
        flux += self.noise * rng.standard_normal(shape)
        detected = measured if self.fluxes else measured & (flux > self.detection_limits)
        flux = np.where(detected, flux, 1)
        observed = flux if self.fluxes else -2.5 * np.log10(flux)
        photometry = np.where(measured, NON_DETECTION_SENTINELS[0], galaxies.photometry)
        photometry[detected] = observed[detected]

        auxiliary_values = galaxies.auxiliary_values.copy()
        if error_count := galaxies.error_column_count:
            errors = auxiliary_values[:, :error_count]
            has_error = measured & ~np.isnan(galaxies.compute_auxiliary_features()[:, :error_count])
            if self.fluxes:
                new_errors = np.hypot(gain * errors, self.reported_noise)
            else:
                reported_error = MAGNITUDES_PER_LOG_FLUX * np.array(self.reported_noise)
                new_errors = np.hypot(mean_flux * errors, reported_error) / flux
            errors[has_error] = np.where(detected, new_errors, np.nan)[has_error]

        status = galaxies.status.copy()
        is_lost = detected.sum(axis=1) < np.minimum(2, measured.sum(axis=1))
        status[is_lost & (status <= Status.PARTIAL)] = Status.TOO_FEW_DETECTIONS
        return replace(
            galaxies,
            photometry=photometry,
            detected=detected,
            auxiliary_values=auxiliary_values,
            status=status,
        )

    def describe(self, bands: Sequence[str]) -> str:
        """Return one line, such as "'g' is 0.20 magnitudes too faint"."""
        offsets, clauses = np.array(self.offsets), []
        is_described = np.abs(offsets) >= _MIN_DESCRIBED_OFFSET
        if not (is_described.any() or self.adds_noise):
            is_described = offsets != 0

        def list_bands(values: Array, template: str) -> str:
            pairs = zip(bands, values, strict=True)
            return ", ".join(f"{band} {value:{template}}" for band, value in pairs if value)

        def describe_offset(subject: str, offset: float) -> str:
            direction = "faint" if offset > 0 else "bright"
            return f"{subject} is {abs(offset):.2f} magnitudes too {direction}"

        if is_described.sum() == 1:
            index = int(is_described.argmax())
            clauses.append(describe_offset(repr(bands[index]), offsets[index]))
        elif is_described.all() and np.ptp(offsets) < np.abs(offsets).min() / 4:
            clauses.append(describe_offset("every band", offsets.mean()))
        elif is_described.any():
            listing = list_bands(offsets * is_described, "+.2f")
            clauses.append(f"the zero points differ (offsets in magnitudes: {listing})")
        if (noise := np.array(self.noise)).any():
            if self.fluxes:
                listing = f"standard deviations: {list_bands(noise, '.2g')}"
            else:
                depths = -2.5 * np.log10(np.where(noise > 0, 5 * noise, 1))
                listing = f"5-sigma depths: {list_bands(depths, '.1f')}"
            clauses.append(f"the fluxes have extra noise ({listing})")
        if any(self.scatter):
            listing = list_bands(np.array(self.scatter), ".2f")
            clauses.append(f"the magnitudes have extra scatter ({listing})")
        return ", and ".join(clauses) or "the photometry is like the training catalog's"
