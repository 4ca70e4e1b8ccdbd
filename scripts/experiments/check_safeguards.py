"""What default models do with faulty copies, ordinary subsets and biased samples of real catalogs.

Usage: python -m scripts.experiments.check_safeguards cosmos|sdss|vvds|zcosmos FILE

A model with `max_co_rate` of 1% is trained on a random 70% of the catalog, and tried on the rest.
The script adds the missing sections to results/safeguards/NAME.json, so it can be stopped and
resumed; `--only` measures sections again. Models are kept in `--models`: delete them to train anew.
"""

import argparse
import io
import json
import re
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import pzbench
from pzbench.common.files import write_bytes
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.settings import ColumnMapping
from scripts.experiments import compare_pdfs
from scripts.experiments.catalog_faults import Case, CaseGenerator

CATALOGS = {name: compare_pdfs.CATALOGS[name] for name in ("cosmos", "vvds", "zcosmos")}
CATALOGS["sdss"] = ColumnMapping(bands=list("ugriz"), redshift="redshift")
DRAW_COUNT, FOLLOW_UP_ROWS, RISK_LIMIT = 100, 5000, 0.01
# The checks were developed on the cases of other seeds.
PUBLISHED_SEED = 2028
_FORECAST = re.compile(r"([\d.]+)% of the (?:[\d,]+ )?galaxies kept(?! are COs, with)")


def read_catalog(name: str, path: Path) -> pd.DataFrame:
    """Return the rows that have a redshift, in random order."""
    columns = CATALOGS[name]
    if name == "sdss":  # its header lacks a name
        names = [columns.redshift, *columns.bands]
        table = pd.read_csv(path, sep=r"\s+", comment="#", usecols=range(6), names=names)
    else:
        table = pd.read_csv(path, usecols=columns.numeric_columns)
    table = table[table[columns.redshift].between(0, 9, inclusive="neither")]
    return table.iloc[np.random.default_rng(0).permutation(len(table))]


def load_or_fit(path: Path, table: pd.DataFrame, columns: ColumnMapping) -> pzbench.Model:
    if not path.exists():
        options = columns.model_dump(include={"bands", "errors", "redshift"})
        path.parent.mkdir(parents=True, exist_ok=True)
        pzbench.fit(table, max_co_rate=RISK_LIMIT, **options).save(path)
    return pzbench.load(path)


def measure_rates(model: pzbench.Model, table: pd.DataFrame) -> dict[str, float | None]:
    """Return the true rates, with `accept_shift=True`."""
    flags, criteria = model.flag(table, accept_shift=True), OutlierCriteria()
    kept, redshift = flags["co_flag"].isin([0]), table[model.card.spec.catalog.redshift]
    is_no = criteria.is_no(flags["z_phot"], redshift)
    rates = {
        "unsupported": (flags["status"] == "unsupported").mean(),
        "kept": kept.mean(),
        "co_rate_after": pd.Series(criteria.is_co(flags["z_phot"], redshift)[kept]).mean(),
        "no_flagged": flags["co_flag"][is_no].mean(),
        "outlier_rate": 1 - is_no[flags["z_phot"].notna()].mean(),
    }
    return {key: None if pd.isna(rate) else round(float(rate), 5) for key, rate in rates.items()}


def measure_outcome(model: pzbench.Model, table: pd.DataFrame) -> dict[str, object]:
    """Return the check's decision and printed forecast, beside the true rates."""
    try:
        with redirect_stderr(io.StringIO()) as output:
            model.check(table)
        stops, message = False, output.getvalue().strip()
    except pzbench.InputError as error:
        stops, message = True, str(error)
    match = _FORECAST.search(message)
    return {
        "rows": len(table),
        "stops": stops,
        # The finding, without the remedies.
        "finding": message.split(". ")[0].split(": ", stops)[-1],
        "forecast": round(float(match[1]) / 100, 5) if match else None,
    } | measure_rates(model, table)


def measure_cases(model: pzbench.Model, cases: Iterable[Case]) -> list[dict[str, object]]:
    return [
        {"kind": kind, "case": description} | measure_outcome(model, table)
        for kind, description, table in cases
    ]


def select_biased_samples(training: pd.DataFrame) -> dict[str, pd.DataFrame]:
    probability = 1 / (1 + np.exp(2 * (training["i_mag"] - 24)))
    draws = np.random.default_rng(0).random(len(training))
    redshift_factor = np.where(training[CATALOGS["cosmos"].redshift] > 1.4, 0.2, 1)
    return {
        "magnitude": training[draws < probability],
        "magnitude and redshift": training[draws < probability * redshift_factor],
    }


def measure_remedies(model: pzbench.Model, survey: pd.DataFrame) -> list[dict[str, object]]:
    follow_up, remaining_rows = survey[:FOLLOW_UP_ROWS], survey[FOLLOW_UP_ROWS:]
    remedies = {
        "none": model,
        "--target": model.calibrate(target=remaining_rows[model.card.spec.catalog.bands]),
        "a follow-up sample": model.calibrate(follow_up),
    }
    return [
        {"remedy": name} | measure_outcome(calibrated_model, remaining_rows)
        for name, calibrated_model in remedies.items()
    ]


def measure_draws(model: pzbench.Model, survey: pd.DataFrame) -> list[dict[str, object]]:
    """Draw without replacement, since `calibrate` counts a repeated galaxy once."""
    draws = []
    for constraint, metric in ("max_co_rate", "co_rate_after"), ("max_no_loss", "no_flagged"):
        outcomes = []
        for seed in range(DRAW_COUNT):
            sample = survey.sample(FOLLOW_UP_ROWS, random_state=seed)
            calibrated_model = model.calibrate(sample, **{constraint: RISK_LIMIT})
            outcomes.append(measure_rates(calibrated_model, survey.drop(sample.index)))
        rates, kept = ([outcome[key] for outcome in outcomes] for key in (metric, "kept"))
        draws.append({"constraint": constraint, "rates": rates, "kept": kept})
    return draws


def list_sections(
    name: str, catalog: pd.DataFrame, model_directory: Path, seed: int
) -> dict[str, Callable[[], list[dict[str, object]]]]:
    training_count, columns = int(compare_pdfs.TRAINING_FRACTION * len(catalog)), CATALOGS[name]
    training, survey = catalog[:training_count], catalog[training_count:]
    samples = {"all": training} | (select_biased_samples(training) if name == "cosmos" else {})

    def get_model(sample: str) -> pzbench.Model:
        path = model_directory / f"{name}-{sample.replace(' ', '-')}.safetensors"
        return load_or_fit(path, samples[sample], columns)

    def measure_generated(generate: Callable[..., Iterable[Case]]) -> list[dict[str, object]]:
        rng = np.random.default_rng([seed, *name.encode()])
        return measure_cases(get_model("all"), generate(CaseGenerator(name, survey, columns, rng)))

    sections = {
        "faults": partial(measure_generated, CaseGenerator.generate_faults),
        "subsets": partial(measure_generated, CaseGenerator.generate_subsets),
    }
    if name != "cosmos":
        return sections
    return sections | {
        "remedies": lambda: [
            {"bias": bias} | outcome
            for bias in list(samples)[1:]
            for outcome in measure_remedies(get_model(bias), survey)
        ],
        "draws": lambda: measure_draws(get_model("magnitude and redshift"), survey),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CATALOGS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", nargs="+", choices=["faults", "subsets", "remedies", "draws"])
    parser.add_argument("--models", type=Path, default=Path("runs/safeguards"))
    parser.add_argument("--out", type=Path, default=Path("results/safeguards"))
    parser.add_argument("--seed", type=int, default=PUBLISHED_SEED)
    arguments = parser.parse_args()
    path = arguments.out / f"{arguments.name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    record = json.loads(path.read_text("utf-8")) if path.exists() else {}
    catalog = read_catalog(arguments.name, arguments.file)
    sections = list_sections(arguments.name, catalog, arguments.models, arguments.seed)
    for section, measure in sections.items():
        if section in arguments.only if arguments.only else section not in record:
            record[section] = measure()
            write_bytes(path, json.dumps(record, indent=0).encode() + b"\n")


if __name__ == "__main__":
    main()
