"""Split the cells of a published table into the numeric columns of its CSV file."""

import re
from collections.abc import Sequence
from dataclasses import replace

from pzbench.common.report.formatting import UNDEFINED, Table

_NUMBER_PATTERN = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")
# A cell with `#` for each number, and the suffix of each number's column.
_SUFFIXES_BY_TEMPLATE = {
    "#": [""],
    "#%": [", %"],
    "# ± #": ["", ": SD"],
    "# ± # (# to #)": ["", ": SD", ": min", ": max"],
    "# (# to #)": ["", ": from", ": to"],
    "# to #": [": from", ": to"],
    "# of #": ["", ": of"],
    "# / #": [": first", ": second"],
    "# / # / #": [": first", ": second", ": third"],
}


def add_records(table: Table) -> Table:
    """Give a table without `records` one CSV column for each number in a cell, as displayed."""
    if table.records:
        return table
    records: list[dict[str, object]] = [{} for _ in table.rows]
    for index, name in enumerate(table.header):
        if duplicate_count := table.header[:index].count(name):
            name = f"{name} ({duplicate_count + 1})"
        for suffix, values in _split_column([row[index] for row in table.rows]).items():
            for record, value in zip(records, values, strict=True):
                record[name + suffix] = value
    return replace(table, records=records)


def _split_column(cells: Sequence[str]) -> dict[str, Sequence[object]]:
    """Text among numbers, such as "not measured", gets its own column."""
    numbers = list(map(_parse_cell, cells))
    texts = [
        None if parsed or cell in ("", UNDEFINED) else cell
        for cell, parsed in zip(cells, numbers, strict=True)
    ]
    suffixes = dict.fromkeys(suffix for parsed in numbers for suffix in parsed)
    if not suffixes:
        return {"": texts}
    columns = {suffix: [parsed.get(suffix) for parsed in numbers] for suffix in suffixes}
    return {**columns, ": note": texts} if any(texts) else {**columns}


def _parse_cell(cell: str) -> dict[str, float]:
    """Return the numbers by suffix, or none if `cell` matches no template."""
    suffixes = _SUFFIXES_BY_TEMPLATE.get(_NUMBER_PATTERN.sub("#", cell), [])
    numbers = (float(text.replace(",", "")) for text in _NUMBER_PATTERN.findall(cell))
    return dict(zip(suffixes, numbers, strict=False))
