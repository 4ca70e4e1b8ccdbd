"""The default model's p(z) beside FlexZBoost's and a forest's, from the same 70% of a catalog.

Usage: python -m scripts.experiments.compare_pdfs cosmos|dc2|zcosmos|vvds FILE... [--only METHOD...]

It adds what is missing to results/pdfs/NAME.json, so it can be stopped and resumed. `--only`
measures those methods again: `--only pzbench` keeps the peers' figures. FlexZBoost needs
pz-rail-flexzboost.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import pzbench
from pzbench.common.arrays import Array
from pzbench.common.files import write_bytes
from pzbench.common.galaxies.presets import PRESETS
from pzbench.common.galaxies.values import Galaxies, MissingValueRules, Status
from pzbench.common.methods.density_bins import RedshiftBins
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.metrics.pdf_quality import (
    compute_cde_loss,
    compute_ks_distance,
    compute_pit_values,
)
from pzbench.common.metrics.rates import compute_metrics
from pzbench.common.settings import ColumnMapping
from pzbench.common.tables import concatenate_batches, open_catalog
from scripts.experiments import pdf_peers
from scripts.experiments.pdf_peers import Photometry

_ZCOSMOS = [f"{band}_photzi25" for band in ("fuv", "nuv", *"ubgvrizjk")]
CATALOGS = {
    "cosmos": ColumnMapping(bands=PRESETS["cosmos"].bands, redshift="Spec z"),
    "dc2": ColumnMapping(
        bands=PRESETS["lsst"].bands,
        errors=[f"mag_err_{band}_lsst" for band in "ugrizy"],
        redshift="redshift",
    ),
    "zcosmos": ColumnMapping(
        bands=_ZCOSMOS, errors=[f"e{band}" for band in _ZCOSMOS], redshift="zpec"
    ),
    "vvds": ColumnMapping(
        bands=[f"ds_cfh12k.MAG_AUTO_{band}" for band in "UBVRI"],
        errors=[f"ds_cfh12k.MAGERR_AUTO_{band}" for band in "UBVRI"],
        redshift="ds_spectra.Z",
    ),
}
TRAINING_FRACTION, BASELINE_BIN_COUNT, CRITERIA = 0.7, 300, OutlierCriteria()
# The p(z), NaN for a row without one; its bin edges; and pzbench's point estimate.
type PdfEstimate = tuple[Array, Array, Array]


def estimate_with_pzbench(
    columns: ColumnMapping, training: Galaxies, evaluation: Galaxies
) -> PdfEstimate:
    """Return the p(z) that `flag --pdf` exports."""

    def to_table(galaxies: Galaxies) -> pa.Table:
        values = [*galaxies.photometry.T, *galaxies.auxiliary_values.T, galaxies.redshift]
        return pa.table(values, columns.numeric_columns)

    model = pzbench.fit(
        to_table(training), **columns.model_dump(include={"bands", "errors", "redshift"})
    )
    flags = model.flag(to_table(evaluation), pdf=True, accept_shift=True).to_pandas()
    pdf = flags.filter(regex="^p_")
    edges = [0, *(float(name.split("_")[2]) for name in pdf)]
    return pdf.to_numpy(float), np.array(edges), flags["z_phot"].to_numpy(float)


def estimate_with_baseline(
    method: Callable[..., Array], impute: bool, training: Galaxies, evaluation: Galaxies
) -> PdfEstimate:
    def to_photometry(galaxies: Galaxies) -> Photometry:
        detected, errors = galaxies.detected, galaxies.auxiliary_values
        errors = np.where(detected[:, : errors.shape[1]] & (errors > 0), errors, np.nan)
        magnitudes = np.where(detected, galaxies.photometry, np.nan).astype(float)
        return Photometry(magnitudes, errors, galaxies.redshift.astype(float))

    samples = to_photometry(training), to_photometry(evaluation)
    bins = RedshiftBins(
        BASELINE_BIN_COUNT,
        1.001 * np.log1p(samples[0].redshift.max()) / BASELINE_BIN_COUNT,
        CRITERIA,
    )
    pdf = method(*(pdf_peers.impute_missing_values(*samples) if impute else samples), bins.edges)
    return pdf, bins.edges, bins.estimate_photoz(np.nan_to_num(pdf).astype(np.float32))


def measure_quality(estimate: PdfEstimate, evaluation: Galaxies) -> dict[str, object]:
    """Evaluate the rows with two bands or more; a row without a p(z) is an outlier."""
    (pdf, edges, z_phot), usable = estimate, evaluation.status <= Status.PARTIAL
    scored = np.isfinite(pdf).all(axis=1)
    rows, widths = usable & scored, np.diff(edges)
    mode = (edges[:-1] + widths / 2)[np.nan_to_num(pdf / widths).argmax(axis=1)]

    def measure_point_estimate(redshifts: Array) -> dict[str, float | None]:
        outlier = ~(CRITERIA.is_no(redshifts, evaluation.redshift) & scored)
        values, _ = compute_metrics(
            CRITERIA,
            redshifts[rows],
            evaluation.redshift[rows],
            redshifts[rows],
            redshifts[rows] < 0,
        )
        return {
            "outlier_rate": outlier[usable].mean(),
            "outlier_rate_of_all": outlier.mean(),
            "sigma_mad": values["sigma_mad"],
        }

    return {
        "mode": measure_point_estimate(mode),
        "our rule": measure_point_estimate(z_phot),
        "cde_loss": compute_cde_loss(pdf[rows], edges, evaluation.redshift[rows]),
        "pit_ks": compute_ks_distance(
            compute_pit_values(pdf[rows], edges, evaluation.redshift[rows])
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CATALOGS)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--only", nargs="+", metavar="METHOD")
    arguments = parser.parse_args()
    columns, path = CATALOGS[arguments.name], Path(f"results/pdfs/{arguments.name}.json")
    numbers = concatenate_batches(
        open_catalog(arguments.files).iter_batches(columns.numeric_columns)
    ).numbers
    rules = MissingValueRules(
        **vars(MissingValueRules.make_for_magnitudes(len(columns.bands))) | {"partial": True}
    )
    galaxies = Galaxies.from_columns(columns, rules, numbers)
    labelled_rows = np.random.default_rng(0).permutation(
        np.flatnonzero(~np.isnan(galaxies.redshift))
    )
    training_rows, evaluation_rows = np.split(
        labelled_rows, [int(TRAINING_FRACTION * len(labelled_rows))]
    )
    training, evaluation = (
        galaxies.take(training_rows[galaxies.status[training_rows] <= Status.PARTIAL]),
        galaxies.take(evaluation_rows),
    )

    methods = {"pzbench": partial(estimate_with_pzbench, columns)}
    baselines = {
        "forest": pdf_peers.estimate_with_forest,
        "flexzboost": pdf_peers.estimate_with_flexzboost,
    }
    for name, method in baselines.items():
        methods[name] = partial(estimate_with_baseline, method, False)
        if not training.detected.all():
            methods[f"filled {name}"] = partial(estimate_with_baseline, method, True)
    record = json.loads(path.read_text("utf-8")) if path.exists() else {"methods": {}}
    row_counts = {
        "training": len(training),
        "tested": int((evaluation.status <= Status.PARTIAL).sum()),
        "with fewer than two bands": int((evaluation.status > Status.PARTIAL).sum()),
    }
    if record.setdefault("rows", row_counts) != row_counts:
        parser.error(f"{path} is for the rows {record['rows']}, not {row_counts}. Delete it.")
    path.parent.mkdir(exist_ok=True)
    for name in methods:
        if name in arguments.only if arguments.only else name not in record["methods"]:
            record["methods"][name] = measure_quality(
                methods[name](training, evaluation), evaluation
            )
            write_bytes(path, json.dumps(record, indent=1, sort_keys=True).encode() + b"\n")


if __name__ == "__main__":
    main()
