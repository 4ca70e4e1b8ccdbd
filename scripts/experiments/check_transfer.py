"""Train on 70% of a catalog, and flag the other 30% as a shallower survey would observe them.

Usage: python -m scripts.experiments.check_transfer CASE FILE... [--only METHOD...]

It adds what is missing to results/transfer/CASE.json, so it can be stopped and resumed; `--only`
measures those methods again. FlexZBoost needs pz-rail-flexzboost.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pzbench
from pzbench.common.arrays import Array
from pzbench.common.files import write_bytes
from pzbench.common.galaxies.values import Galaxies, MissingValueRules, Status
from pzbench.common.settings import ColumnMapping
from pzbench.common.tables import concatenate_batches, open_catalog
from pzbench.survey.shift.transfer import PhotometricTransfer
from scripts.experiments import pdf_peers
from scripts.experiments.compare_pdfs import (
    CATALOGS,
    CRITERIA,
    TRAINING_FRACTION,
    estimate_with_baseline,
)

type Scores = dict[str, Any]

_NOT_DETECTED, _MAGNITUDES_PER_LOG_FLUX = 99, 2.5 / np.log(10)


@dataclass(frozen=True)
class Survey:
    """A simulated survey. It shares no code with `PhotometricTransfer`, which it tests."""

    catalog: str
    depths: Sequence[float]  # the magnitudes at which the extra noise is a fifth of the flux
    offsets: Sequence[float]
    limit: tuple[int, float]  # a band's index, and the faintest observed magnitude that is kept
    min_snr: float = 0  # of a detection
    requires_every_band: bool = False

    def observe(self, table: pd.DataFrame, seed: int) -> pd.DataFrame:
        columns, table = CATALOGS[self.catalog], table.copy()
        magnitudes = table[columns.bands].to_numpy(float)
        is_measured = (magnitudes > 5) & (magnitudes < 40)
        true_flux = 10 ** (-0.4 * (np.where(is_measured, magnitudes, 40) + self.offsets))
        noise = 10 ** (-0.4 * np.array(self.depths)) / 5
        flux = true_flux + noise * np.random.default_rng(seed).standard_normal(true_flux.shape)
        is_detected = is_measured & (flux > self.min_snr * noise)
        observed = np.where(is_detected, -2.5 * np.log10(np.abs(flux)), _NOT_DETECTED)
        table[columns.bands] = np.where(is_measured, observed, magnitudes)
        if columns.errors:
            errors = table[columns.errors].to_numpy(float)
            errors = np.hypot(errors * true_flux, _MAGNITUDES_PER_LOG_FLUX * noise) / flux
            table[columns.errors] = np.where(is_detected, errors, np.nan)
        band_index, faintest_magnitude = self.limit
        min_band_count = len(columns.bands) if self.requires_every_band else 2
        is_kept = observed[:, band_index] < faintest_magnitude
        return table[is_kept & (is_detected.sum(axis=1) >= min_band_count)]


_LSST_YEAR_1 = Survey(
    "cosmos", [24.9, 26.2, 26.3, 25.6, 24.9], [0] * 5, (3, 24.1), requires_every_band=True
)
SURVEYS = {
    "cosmos-noise": _LSST_YEAR_1,
    "cosmos-offsets": replace(_LSST_YEAR_1, offsets=[0.1, -0.05, 0, 0.05, -0.1]),
    "dc2": Survey(
        "dc2", [24.2, 25.1, 25.0, 24.7, 23.9, 23.2], [-0.08, 0.06, 0, -0.04, 0.05, 0.1], (3, 24), 1
    ),
    "vvds": Survey("vvds", [23.8, 24.3, 23.9, 23.7, 23.2], [0.1, 0, -0.08, 0.04, 0], (4, 22.3), 2),
}


def measure_pzbench(
    columns: ColumnMapping, training: pd.DataFrame, target: pd.DataFrame, is_corrected: bool = False
) -> Scores:
    photometry, redshift = target.drop(columns=columns.redshift), target[columns.redshift]
    model = pzbench.fit(
        training,
        **columns.model_dump(include={"bands", "errors", "redshift"}),
        max_co_rate="1%",
        target=photometry if is_corrected else None,
    )
    try:
        flags, is_stopped = model.flag(photometry), False
    except pzbench.InputError:
        flags, is_stopped = model.flag(photometry, accept_shift=True), True
    z_phot, redshift = flags["z_phot"].to_numpy(), redshift.to_numpy()
    is_kept = flags["co_flag"].isin([0]).to_numpy()
    is_covered = (flags["z_low"].to_numpy() <= redshift) & (redshift <= flags["z_high"].to_numpy())
    return {
        "outlier_rate": compute_outlier_rate(z_phot, redshift),
        "co_rate": CRITERIA.is_co(z_phot, redshift)[is_kept].mean(),
        "kept_fraction": is_kept.mean(),
        "coverage": is_covered.mean(),
        "stopped": is_stopped,
        "transfer": model.card.transfer and model.card.transfer.model_dump(),
    }


def compute_outlier_rate(z_phot: Array, redshift: Array) -> float:
    """A galaxy without a photo-z counts as an outlier."""
    return float(1 - CRITERIA.is_no(z_phot, redshift).mean())


def convert_to_galaxies(columns: ColumnMapping, table: pd.DataFrame) -> Galaxies:
    rules = replace(MissingValueRules.make_for_magnitudes(len(columns.bands)), partial=True)
    return Galaxies.from_columns(columns, rules, list(table[columns.numeric_columns].to_numpy().T))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=SURVEYS)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--only", nargs="+", metavar="METHOD")
    arguments = parser.parse_args()
    survey, path = SURVEYS[arguments.case], Path(f"results/transfer/{arguments.case}.json")
    columns = CATALOGS[survey.catalog]
    batches = open_catalog(arguments.files).iter_batches(columns.numeric_columns)
    numbers = concatenate_batches(batches).numbers
    table = pd.DataFrame(dict(zip(columns.numeric_columns, numbers, strict=True)))
    galaxies = convert_to_galaxies(columns, table)
    table = table[~np.isnan(galaxies.redshift) & (galaxies.status <= Status.PARTIAL)]
    training = table.sample(frac=TRAINING_FRACTION, random_state=0)
    target = survey.observe(table.drop(training.index), seed=0)

    def read_scores() -> dict[str, Scores]:
        return json.loads(path.read_text("utf-8"))["methods"] if path.exists() else {}

    def measure_peer(method: Callable[..., Array], is_corrected: bool) -> Scores:
        peer_training, evaluation = (convert_to_galaxies(columns, t) for t in (training, target))
        if is_corrected:
            transfer = PhotometricTransfer(**read_scores()["pzbench-corrected"]["transfer"])
            peer_training = transfer.apply(peer_training, np.random.default_rng(0))
        *_, z_phot = estimate_with_baseline(method, False, peer_training, evaluation)
        return {"outlier_rate": compute_outlier_rate(z_phot, evaluation.redshift)}

    methods = {
        "pzbench-corrected": partial(measure_pzbench, columns, training, target, True),
        "pzbench-target": partial(measure_pzbench, columns, survey.observe(training, 1), target),
        "pzbench-deep": partial(measure_pzbench, columns, training, target),
    }
    peers = {
        "forest": pdf_peers.estimate_with_forest,
        "flexzboost": pdf_peers.estimate_with_flexzboost,
    }
    for name, method in peers.items():
        methods[f"{name}-deep"] = partial(measure_peer, method, False)
        methods[f"{name}-corrected"] = partial(measure_peer, method, True)
    path.parent.mkdir(exist_ok=True)
    for name in arguments.only or [name for name in methods if name not in read_scores()]:
        scores = methods[name]()
        # Read again, since another process may have measured another method meanwhile.
        record = {
            "methods": read_scores() | {name: scores},
            "rows": {"training": len(training), "target": len(target)},
        }
        write_bytes(path, json.dumps(record, indent=1, sort_keys=True).encode() + b"\n")


if __name__ == "__main__":
    main()
