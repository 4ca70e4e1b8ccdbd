"""Which SDSS quasars and stars a model of SDSS galaxies keeps.

Usage: python -m scripts.experiments.check_support SDSS.csv > results/limits/support.json

The file has the columns u, g, r, i, z, redshift and class. Each model trains on a random 70% of
the galaxies. The first half of the quasars was used to choose the constants of the support model,
so only the second half is measured.
"""

import json
import sys

import numpy as np
import pandas as pd

import pzbench
from scripts.experiments.compare_pdfs import TRAINING_FRACTION

BANDS = list("ugriz")
BAD_FRACTION, BAD_SCATTER = 0.01, 2
SEEDS = range(100, 105)
# The support model does not depend on the networks, so one small network is enough.
SETTINGS = {
    "density.networks": 1,
    "density.depth": 2,
    "density.width": 64,
    "density.epochs": 10,
    "density.learning_rate": 0.02,
}


def simulate_concentration(table: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Add a PSF minus model magnitude, which the file lacks: 0 for a point source, plus noise."""
    extension = rng.lognormal(0.3, 0.4, len(table)) * (table["class"] == "GALAXY")
    return table.assign(concentration=extension + rng.normal(0, 0.03, len(table)))


def measure_kept_fractions(
    table: pd.DataFrame, seed: int, bad_fraction: float = 0, extra: str | None = None
) -> dict[str, list[int]]:
    """Return how many objects of each class are kept, and how many there are."""
    rng = np.random.default_rng(seed)
    galaxies = table[table["class"] == "GALAXY"].sample(frac=1, random_state=rng)
    training_count = int(TRAINING_FRACTION * len(galaxies))
    training = galaxies[:training_count].copy()
    bad_rows = training.index[: int(bad_fraction * training_count)]
    training.loc[bad_rows, BANDS] += rng.normal(0, BAD_SCATTER, (len(bad_rows), len(BANDS)))
    model = pzbench.fit(
        training, bands=BANDS, redshift="redshift", extra=extra, backend="numpy", settings=SETTINGS
    )
    quasars = table[(table["class"] == "QSO") & (table["redshift"] > 1)]
    samples = {
        "galaxies": galaxies[training_count:],
        "quasars": quasars[len(quasars) // 2 :],
        "stars": table[table["class"] == "STAR"],
    }
    return {
        name: [int(model.flag(sample, accept_shift=True)["co_flag"].isin([0]).sum()), len(sample)]
        for name, sample in samples.items()
    }


def main() -> None:
    table, rng = pd.read_csv(sys.argv[1]), np.random.default_rng(0)
    table = simulate_concentration(table.iloc[rng.permutation(len(table))], rng)
    record = {
        "magnitudes": [measure_kept_fractions(table, seed) for seed in SEEDS],
        "magnitudes, 1% of training rows corrupted": [
            measure_kept_fractions(table, seed, BAD_FRACTION) for seed in SEEDS
        ],
        "magnitudes and a simulated size": [
            measure_kept_fractions(table, seed, extra="concentration") for seed in SEEDS
        ],
    }
    print(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
