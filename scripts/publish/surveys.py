"""The default model on real surveys, from the records of `compare_pdfs` and `check_safeguards`."""

import json
from collections.abc import Iterable
from statistics import median
from typing import Any

from pzbench.common.report.formatting import Table, build_table, format_metric_value
from scripts.publish.studies import RESULTS_DIRECTORY

CATALOGS = {"cosmos": "COSMOS", "dc2": "DC2", "zcosmos": "zCOSMOS", "vvds": "VVDS"}
METHODS = {
    "flexzboost": "FlexZBoost",
    "filled flexzboost": "FlexZBoost, filled",
    "forest": "forest",
    "filled forest": "forest, filled",
    "pzbench": "pzbench",
}
_SAFEGUARD_CATALOGS = {"cosmos": "COSMOS", "zcosmos": "zCOSMOS", "vvds": "VVDS", "sdss": "SDSS"}
_OUTCOME_HEADER = ["flag", "kept, %", "COs among those, %: forecast", "true"]
_RISK_LIMIT = 0.01


def build_tables() -> dict[str, Table]:
    safeguards = {name: _read_record(f"safeguards/{name}") for name in _SAFEGUARD_CATALOGS}
    return {
        "pdfs": _build_pdf_table(),
        "pdf-rows": _build_row_count_table(),
        "faults": _build_count_table(
            safeguards, "faults", ["offset", "copy", "noise"], "Faulty copies of real catalogs."
        ),
        "subsets": _build_count_table(
            safeguards, "subsets", ["magnitude", "colour", "redshift"], "Subsets of real catalogs."
        ),
        "safeguards": _build_example_table(safeguards),
        "remedies": _build_correction_table(safeguards["cosmos"]["remedies"]),
        "promises": _build_risk_control_table(safeguards["cosmos"]["draws"]),
    }


def _read_record(name: str) -> Any:
    return json.loads((RESULTS_DIRECTORY / f"{name}.json").read_text("utf-8"))


def _format_percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.2f}"


def _build_pdf_table() -> Table:
    def format_row(scores: dict[str, Any]) -> list[str]:
        point_columns = [
            format_metric_value(metric, scores[estimator][metric])
            for metric in ("outlier_rate", "sigma_mad")
            for estimator in ("mode", "our rule")
        ]
        return [*point_columns, f"{scores['cde_loss']:.2f}", f"{scores['pit_ks']:.3f}"]

    groups = [
        [
            [name, METHODS[method], *format_row(methods[method])]
            for method in METHODS
            if method in methods
        ]
        for catalog, name in CATALOGS.items()
        for methods in [_read_record(f"pdfs/{catalog}")["methods"]]
    ]
    point_columns = ["outliers, %: mode", "our rule", "sigma_MAD: mode", "our rule"]
    header = ["catalog", "method", *point_columns, "CDE loss", "PIT KS"]
    return build_table(header, *groups, caption="p(z) on held-out galaxies; lower is better.")


def _build_row_count_table() -> Table:
    rows = []
    for catalog, name in CATALOGS.items():
        record = _read_record(f"pdfs/{catalog}")
        pzbench_scores = record["methods"].pop("pzbench")["our rule"]
        counts = [
            record["rows"][key] for key in ("training", "tested", "with fewer than two bands")
        ]
        baseline_scores = [scores["mode"] for scores in record["methods"].values()]
        ratios = (
            pzbench_scores[key] / min(p[key] for p in baseline_scores)
            for key in ("outlier_rate", "outlier_rate_of_all")
        )
        rows.append([name, *(f"{count:,}" for count in counts), *(f"{r:.2f}" for r in ratios)])
    header = ["catalog", "training rows", "tested", "under two bands"]
    header += ["our outliers over the best peer's", "with those rows too"]
    return build_table(header, rows, caption="The rows behind the p(z) comparison.")


def _format_outcome(outcome: dict[str, Any]) -> list[str]:
    fractions = (outcome[key] for key in ("kept", "forecast", "co_rate_after"))
    return ["stops" if outcome["stops"] else "continues", *map(_format_percentage, fractions)]


def _breaks_promise(outcome: dict[str, Any]) -> bool:
    return bool((outcome["co_rate_after"] or 0) > _RISK_LIMIT)


def _build_count_table(
    records: dict[str, Any], section: str, kinds: list[str], caption: str
) -> Table:
    """Count the cases by the check's decision, and by whether the promise truly holds."""
    decisions = {
        "stopped, promise broken": (True, True),
        "stopped, promise holds": (True, False),
        "continued, promise holds": (False, False),
        "continued, promise broken": (False, True),
    }

    def count_cases(names: Iterable[str], counted_kinds: list[str]) -> list[str]:
        outcomes = [
            (case["stops"], _breaks_promise(case))
            for name in names
            for case in records[name][section]
            if case["kind"] in counted_kinds
        ]
        return [str(len(outcomes)), *(str(outcomes.count(pair)) for pair in decisions.values())]

    by_kind = [[kind, *count_cases(records, [kind])] for kind in kinds]
    by_catalog = [[_SAFEGUARD_CATALOGS[name], *count_cases([name], kinds)] for name in records]
    total = [["all", *count_cases(records, kinds)]]
    return build_table([section, "cases", *decisions], by_kind, by_catalog, total, caption=caption)


def _build_example_table(records: dict[str, Any]) -> Table:
    groups = [
        [
            [_SAFEGUARD_CATALOGS[name], case["case"], *_format_outcome(case)]
            for case in [*record["subsets"], *record["faults"]]
            if case["kind"] in ("whole", "other")
        ]
        for name, record in records.items()
    ]
    header = ["catalog", "fault", *_OUTCOME_HEADER]
    return build_table(header, *groups, caption="Forecast and true rates of COs.")


def _build_correction_table(outcomes: list[dict[str, Any]]) -> Table:
    rows = [[case["bias"], case["remedy"], *_format_outcome(case)] for case in outcomes]
    header = ["spectra chosen by", "remedy", *_OUTCOME_HEADER]
    return build_table(header, rows, caption="--max-co-rate 1% from biased parts of cosmos.")


def _build_risk_control_table(record: list[dict[str, Any]]) -> Table:
    rows = [
        [
            f"--{draws['constraint'].replace('_', '-')} 1%",
            f"{sum(rate > _RISK_LIMIT for rate in draws['rates'])} of {len(draws['rates'])}",
            _format_percentage(median(draws["rates"])),
            _format_percentage(min(draws["kept"])),
        ]
        for draws in record
    ]
    header = ["promise", "broken", "median true rate, %", "fewest galaxies kept, %"]
    return build_table(
        header, rows, caption="Promises at 95% confidence, from 5,000 galaxies each."
    )
