"""Models for a shallower survey, from the records of `check_transfer`."""

import json
from typing import Any

from pzbench.common.report.formatting import Table, build_table
from scripts.publish.studies import RESULTS_DIRECTORY

CASES = {
    "cosmos-noise": "COSMOS, noise",
    "cosmos-offsets": "COSMOS, noise and offsets",
    "dc2": "DC2",
    "vvds": "VVDS",
}
METHODS = {"flexzboost": "FlexZBoost", "forest": "forest", "pzbench": "pzbench"}
TRAINING_SETS = {"deep": "deep", "corrected": "corrected", "target": "target's own"}
_FRACTIONS = {"outlier_rate": 2, "co_rate": 2, "kept_fraction": 1, "coverage": 1}  # decimals


def build_tables() -> dict[str, Table]:
    groups = [
        [
            [label, method_label, training_label, *_format_scores(scores)]
            for method, method_label in METHODS.items()
            for training_set, training_label in TRAINING_SETS.items()
            if (scores := record["methods"].get(f"{method}-{training_set}"))
        ]
        for case, label in CASES.items()
        if (path := RESULTS_DIRECTORY / "transfer" / f"{case}.json").exists()
        for record in [json.loads(path.read_text("utf-8"))]
    ]
    header = ["target", "method", "training photometry", "outliers, %"]
    header += ["COs among the kept, %", "kept, %", "coverage, %", "flag"]
    return {"transfer": build_table(header, *groups, caption="Photo-z of a shallower survey.")}


def _format_scores(scores: dict[str, Any]) -> list[str]:
    percentages = [
        f"{100 * scores[name]:.{decimals}f}" if name in scores else ""
        for name, decimals in _FRACTIONS.items()
    ]
    return [*percentages, {True: "stops", False: "passes", None: ""}[scores.get("stopped")]]
