"""Tables from the records of `check_support` and `check_bin_promises`."""

import json
from itertools import pairwise
from typing import Any

from pzbench.common.report.formatting import Table, build_table
from scripts.publish.studies import RESULTS_DIRECTORY


def build_tables() -> dict[str, Table]:
    support, bins = (
        json.loads((RESULTS_DIRECTORY / f"limits/{name}.json").read_text("utf-8"))
        for name in ("support", "bins")
    )
    header = ["z_phot", *(f"{low:g} to {high:g}" for low, high in pairwise(bins["edges"]))]
    return {
        "support": _build_support_table(support),
        "bins-cosmos": build_table(header, *map(_format_cosmos_rows, bins["cosmos"].items())),
        "bins-simulated": build_table(
            header, *map(_format_simulated_rows, bins["simulation"].items())
        ),
    }


def _build_support_table(record: dict[str, list[dict[str, list[int]]]]) -> Table:
    def format_range(splits: list[dict[str, list[int]]], name: str) -> str:
        rates = [100 * split[name][0] / split[name][1] for split in splits]
        spread = f" ({min(rates):.1f} to {max(rates):.1f})"
        return f"{sum(rates) / len(rates):.1f}{spread}"

    classes = "galaxies", "quasars", "stars"
    rows = [
        [inputs, *(format_range(splits, name) for name in classes)]
        for inputs, splits in record.items()
    ]
    return build_table(["trained on", *(f"{name} kept, %" for name in classes)], rows)


def _format_cosmos_rows(item: tuple[str, Any]) -> list[list[str]]:
    name, counts = item

    def format_rates(numerator: str, denominator: str) -> list[str]:
        pairs = zip(counts[numerator], counts[denominator], strict=True)
        return [f"{100 * count / total:.1f}" if total else "" for count, total in pairs]

    return [
        [f"{name}: kept, %", *format_rates("kept", "galaxies")],
        ["COs among those, %", *format_rates("co_kept", "kept")],
    ]


def _format_simulated_rows(item: tuple[str, Any]) -> list[list[str]]:
    name, fractions = item
    return [
        [label, *(f"{100 * fraction:.1f}" for fraction in fractions[key])]
        for key, label in (("kept", f"{name}: kept, %"), ("broken", "trials over the limit, %"))
    ]
