"""Faulty copies and ordinary subsets of a catalog, drawn at random for `check_safeguards`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pzbench.common.settings import ColumnMapping

SUBSET_COUNT, MIN_SUBSET_ROWS = 84, 100
_VEGA_MINUS_AB = {
    "cosmos": [-0.91, 0.08, -0.16, -0.37, -0.54],
    "sdss": [-0.91, 0.08, -0.16, -0.37, -0.54],
    "vvds": [-0.79, 0.09, -0.02, -0.21, -0.45],
    "zcosmos": [-2.2, -1.7, -0.38, 0.11, 0.09, 0, -0.13, -0.38, -0.53, -0.9, -1.85],
}
_LSST_YEAR_1_DEPTHS = 24.9, 26.2, 26.3, 25.6, 24.9
# The kind of a fault or subset, its description, and the table.
type Case = tuple[str, str, pd.DataFrame]


@dataclass(frozen=True)
class CaseGenerator:
    name: str
    table: pd.DataFrame
    columns: ColumnMapping
    rng: np.random.Generator

    @property
    def magnitudes(self) -> pd.DataFrame:
        """NaN replaces the sentinels."""
        values = self.table[self.columns.bands]
        return values.where((values > 5) & (values < 40))

    def replace_magnitudes(self, magnitudes: pd.DataFrame) -> pd.DataFrame:
        return self.table.assign(**magnitudes.fillna(self.table[self.columns.bands]))

    def add_offsets(self, offsets: ArrayLike) -> pd.DataFrame:
        return self.replace_magnitudes(self.magnitudes + np.asarray(offsets))

    def add_noise(self, depths: ArrayLike, update_errors: bool = True) -> pd.DataFrame:
        """Add flux noise with the 5-sigma `depths`. A negative flux becomes 99."""
        clean, sigma = 10 ** (-0.4 * self.magnitudes), 10 ** (-0.4 * np.asarray(depths)) / 5
        flux = clean + sigma * self.rng.standard_normal(clean.shape)
        table = self.replace_magnitudes((-2.5 * np.log10(flux.abs())).mask(flux <= 0, 99))
        if self.columns.errors and update_errors:
            errors = table[self.columns.errors]
            noisy = np.hypot(errors * clean.to_numpy(), 1.0857 * sigma) / flux.abs().to_numpy()
            table = table.assign(**noisy.where((errors > 0) & (errors < 90)).fillna(errors))
        return table

    def generate_faults(self) -> Iterator[Case]:
        bands, table, rng = self.columns.bands, self.table, self.rng
        one_band = np.eye(len(bands))
        for index in rng.permutation(len(bands))[:5]:
            sign = rng.choice([-1, 1])
            for offset in 0.15 * sign, -sign * rng.uniform(0.15, 0.3), sign * rng.uniform(0.3, 1):
                description = f"{bands[index]} {offset:+.2f}"
                yield "offset", description, self.add_offsets(offset * one_band[index])
        for pair in rng.permutation(list(pairwise(bands)))[:4].tolist():
            source, copy = rng.permutation(pair).tolist()
            yield "copy", f"{copy} from {source}", table.assign(**{copy: table[source]})
        medians = self.magnitudes.median().to_numpy()
        for index, margin in enumerate(np.linspace(0.5, 3.5, 7) + rng.uniform(-0.25, 0.25, 7)):
            depths = medians + margin + rng.uniform(-0.4, 0.4, len(bands))
            noisy = self.add_noise(depths, update_errors=index % 2 == 0)
            if index % 3 == 0:
                noisy = noisy[noisy[bands[-2]] < depths[-2] - 1]
            yield "noise", f"depths {margin:.1f} below the median", noisy
        for index in rng.permutation(len(bands))[:2]:
            depths = np.where(one_band[index], medians + rng.uniform(0, 1.5), np.inf)
            yield "noise", f"{bands[index]} to depth {depths[index]:.1f}", self.add_noise(depths)
        for scatter in rng.uniform([0.03, 0.1], [0.1, 0.3]):
            noise = scatter * rng.standard_normal((len(table), len(bands)))
            yield "noise", f"scatter of {scatter:.2f}", self.add_offsets(noise)

        first, second = rng.choice(bands, 2, replace=False).tolist()
        swapped = table.rename(columns={first: second, second: first})
        yield "other", f"{first} and {second} swapped", swapped
        yield "other", "Vega magnitudes", self.add_offsets(_VEGA_MINUS_AB[self.name])
        for offset in 0.5, 1.1, -1.4:
            yield "other", f"every band {offset:+}", self.add_offsets(offset)
        if self.name == "cosmos":
            yield "other", "u_mag set to 99", table.assign(u_mag=99)
            yield "other", "g_mag +0.2", self.add_offsets(0.2 * one_band[1])
            noisy = self.add_noise(_LSST_YEAR_1_DEPTHS)
            yield "other", "LSST Year 1 noise, i < 24.1", noisy[noisy["i_mag"] < 24.1]

    def generate_subsets(self) -> Iterator[Case]:
        """Yield the lower end, the upper end or a middle range of a random quantity."""
        table, magnitudes, count = self.table, self.magnitudes, 0
        yield "whole", "as it is", table
        if self.name == "sdss":
            yield "colour", "u - r > 2.22", table[table["u"] - table["r"] > 2.22]
        while count < SUBSET_COUNT:
            first, second = self.rng.choice(self.columns.bands, 2, replace=False)
            kind, label, values = [
                ("magnitude", first, magnitudes[first]),
                ("colour", f"{first} - {second}", magnitudes[first] - magnitudes[second]),
                ("redshift", "z", table[self.columns.redshift]),
            ][count % 3]
            fraction = np.exp(self.rng.uniform(np.log(0.05), np.log(0.8)))
            start = self.rng.choice([0, 1, self.rng.random()]) * (1 - fraction)
            low, high = values.quantile([start, min(1, start + fraction)])
            if len(subset := table[values.between(low, high)]) >= MIN_SUBSET_ROWS:
                count += 1
                yield kind, f"{low:.3f} <= {label} <= {high:.3f}", subset
