"""The CSV files of the published tables hold numbers."""

import io
from pathlib import Path

import pandas as pd

from pzbench.common.report.formatting import build_table
from pzbench.common.report.markup import render_table_files
from scripts.publish.csv_records import add_records

TABLES = Path(__file__).parents[2] / "results/tables"


def test_each_number_of_a_cell_gets_a_column():
    table = build_table(
        ["version", "rate", "gap", "rows", "rows"],
        [
            ["0.1.0", "9.38 ± 0.07", "+0.67 (-0.50 to +1.84)", "41,033", "5 of 100"],
            ["0.2.0", "not measured", "undefined"],
        ],
    )
    content = render_table_files(add_records(table), Path(), "table")[Path("table.csv")]
    rows = [row.dropna().to_dict() for _, row in pd.read_csv(io.BytesIO(content)).iterrows()]
    assert rows[0] == {
        "version": "0.1.0",
        "rate": 9.38,
        "rate: SD": 0.07,
        "gap": 0.67,
        "gap: from": -0.5,
        "gap: to": 1.84,
        "rows": 41033,
        "rows (2)": 5,
        "rows (2): of": 100,
    }
    assert rows[1] == {"version": "0.2.0", "rate: note": "not measured"}


def test_no_published_csv_file_has_a_statistic_as_text():
    paths = list(TABLES.glob("*.csv"))
    assert paths
    for path in paths:
        cells = pd.read_csv(path, dtype=str).stack().dropna()
        assert not cells.str.contains(r"±|^'?[-+]?[\d.,]+ (?:\(|to |of |/ )").any(), path.name
