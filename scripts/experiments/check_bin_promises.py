"""Whether a promise for each tomographic bin holds: in simulation, and on COSMOS.

Usage: python -m scripts.experiments.check_bin_promises > results/limits/bins.json

The model is trained on a random 70% of COSMOS, and measured on the rest.
"""

import json
import warnings

import numpy as np
import pandas as pd

import pzbench
from pzbench.common.arrays import Array
from pzbench.common.galaxies.downloads import DOWNLOADS
from pzbench.common.galaxies.presets import PRESETS
from pzbench.common.galaxies.splits import Role
from pzbench.survey.calibration.calibrator import control_risk
from pzbench.survey.calibration.held_out_summary import HeldOutSummary
from pzbench.survey.calibration.photoz_bins import assign_bins
from pzbench.survey.calibration.platt import Calibration
from pzbench.survey.calibration.risk_control import RiskConstraint
from pzbench.survey.calibration.scored_sample import ScoredSample
from pzbench.survey.model_file import ModelCard
from scripts.experiments.compare_pdfs import TRAINING_FRACTION

EDGES = [0, 0.5, 1, 1.5, 2, 4]
LIMIT, CONFIDENCE = 0.01, 0.95
SIMULATED_ROWS, POPULATION_ROWS, TRIAL_COUNT = 20_000, 400_000, 300


def simulate_sample(row_count: int, rng: np.random.Generator) -> tuple[ScoredSample, Array]:
    """Return rows and their true P(CO), which rises with z_phot faster than their scores do."""
    z_phot = rng.gamma(3, 0.4, row_count).clip(0, 3.9).astype(np.float32)
    score = rng.normal(-8 + z_phot, 2.2).astype(np.float32)
    probability = 1 / (1 + np.exp(-score - 0.5 * (z_phot > 2)))
    is_co, features = rng.random(row_count) < probability, rng.normal(size=(row_count, 4))
    sample = ScoredSample(
        z_phot=z_phot,
        score=score,
        width=features[:, 0],
        magnitude=features[:, 1],
        colour=features[:, 2:],
        status=np.zeros(row_count, np.int8),
        role=np.full(row_count, Role.CALIBRATION, np.int8),
        co=is_co,
        no=~is_co,
        redshift=z_phot,
        failed=np.zeros(row_count, bool),
    )
    return sample, probability


def simulate_promises(card: ModelCard, trial_count: int) -> dict[str, dict[str, list[float]]]:
    """Return for each bin how often its true CO rate exceeds the limit, and the fraction kept."""
    rng = np.random.default_rng(0)
    card = card.model_copy(update={"uncalibrated": Calibration()})
    population, probability = simulate_sample(POPULATION_ROWS, rng)
    bin_indices, bin_count = assign_bins(population.z_phot, EDGES), len(EDGES) - 1
    outcomes: dict[str, list[list[Array]]] = {}
    for _ in range(trial_count):
        sample, _ = simulate_sample(SIMULATED_ROWS, rng)
        summary = HeldOutSummary.from_sample(sample)
        assert summary
        for name, rows, bins in (
            ("one threshold", sample, None),
            ("bins", sample, EDGES),
            ("bins, from the model file", summary.expand_photoz_rows(), EDGES),
        ):
            goal = RiskConstraint(kind="max_co_rate", limit=LIMIT, confidence=CONFIDENCE, bins=bins)
            with warnings.catch_warnings(action="ignore"):  # of bins that are flagged entirely
                promise, _ = control_risk(card, goal, rows, np.ones(len(rows)), Calibration(), None)
            promised = card.model_copy(update={"promise": promise, "threshold": promise.threshold})
            kept = ~promised.is_flagged(population.score, population.z_phot)
            kept_counts = np.bincount(bin_indices, kept, bin_count)
            is_broken = (
                np.bincount(bin_indices, kept * probability, bin_count) > LIMIT * kept_counts
            )
            kept_fractions = kept_counts / np.bincount(bin_indices)
            outcomes.setdefault(name, []).append([is_broken, kept_fractions])
    return {
        name: dict(zip(("broken", "kept"), np.mean(trials, axis=0).tolist(), strict=True))
        for name, trials in outcomes.items()
    }


def count_by_bin(model: pzbench.Model, table: pd.DataFrame) -> dict[str, list[int]]:
    flags = model.flag(table, accept_shift=True)
    z_phot, kept = flags["z_phot"].to_numpy(), flags["co_flag"].isin([0]).to_numpy()
    is_co = model.card.spec.outliers.is_co(z_phot, table[PRESETS["cosmos"].redshift].to_numpy())
    bin_indices = assign_bins(z_phot, EDGES)
    masks = {"galaxies": np.ones_like(kept), "kept": kept, "co_kept": kept & is_co}
    return {
        name: [int(mask[bin_indices == index].sum()) for index in range(len(EDGES) - 1)]
        for name, mask in masks.items()
    }


def main() -> None:
    catalog = pd.read_csv(DOWNLOADS["cosmos"].fetch())
    catalog = catalog.iloc[np.random.default_rng(0).permutation(len(catalog))]
    training_count = int(TRAINING_FRACTION * len(catalog))
    training, survey = catalog[:training_count], catalog[training_count:]
    binned_model = pzbench.fit(training, max_co_rate=LIMIT, bins=EDGES)
    models = {
        "1%, one threshold": binned_model.calibrate(max_co_rate=LIMIT),
        "1% in each bin": binned_model,
        "5% in each bin": binned_model.calibrate(max_co_rate=0.05, bins=EDGES),
    }
    record = {
        "edges": EDGES,
        "trials": TRIAL_COUNT,
        "cosmos": {name: count_by_bin(model, survey) for name, model in models.items()},
        "simulation": simulate_promises(binned_model.card, TRIAL_COUNT),
    }
    print(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
