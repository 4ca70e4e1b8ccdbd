"""Render a table as Markdown, LaTeX and CSV, with each cell escaped as text."""

import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
from tabulate import LATEX_ESCAPE_RULES, tabulate

from pzbench.common.report.formatting import Table
from pzbench.common.tables.writers.text import encode_csv
from pzbench.common.terminal import escape_unprintable

LATEX_PACKAGES = r"% \usepackage{adjustbox,booktabs}"
_LATEX_ESCAPES = str.maketrans({**LATEX_ESCAPE_RULES, "|": r"\textbar{}", "[": "{[}"})
# An underscore within a word is no markup.
_MARKDOWN_SYNTAX_PATTERN = re.compile(r"[\\`*\[<|&$~]|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", text.replace("\n", "; "))


def render_markdown(table: Table) -> str:
    header, *rows = ([escape_markdown(cell) for cell in row] for row in [table.header, *table.rows])
    return _render_grid(header, rows, "pipe")


def render_latex(table: Table, name: str) -> str:
    """Render a floating table, which needs the booktabs and adjustbox packages."""

    def escape_latex(text: str) -> str:
        escaped = text.replace("\n", "; ").translate(_LATEX_ESCAPES)
        escaped = escaped.replace(r"\ensuremath{>}=", r"\ensuremath{\geq}")
        escaped = re.sub(r"\b(sigma|z)\\_(MAD|IQR|spec|phot)\b", r"$\1_\\mathrm{\2}$", escaped)
        return re.sub(
            r"(?<![\w-])-(?=\d)", "$-$", escaped.replace(r"$sigma_\mathrm", r"$\sigma_\mathrm")
        )

    header, *rows = ([escape_latex(cell) for cell in row] for row in [table.header, *table.rows])
    opening, _, header_line, _, *body, _, closing = _render_grid(
        header, rows, "latex_raw"
    ).splitlines()
    lines = [
        LATEX_PACKAGES,
        r"\begin{table*}\centering",
        rf"\caption{{{escape_latex(table.caption)}}}\label{{tab:{name}}}\smallskip",
        r"\begin{adjustbox}{max totalsize={\textwidth}{0.85\textheight}}",
        *[opening, r"\toprule", header_line, r"\midrule", *body, r"\bottomrule", closing],
        r"\end{adjustbox}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def render_table_files(table: Table, directory: Path, name: str) -> dict[Path, bytes]:
    """Return the contents of NAME.md, NAME.tex and NAME.csv, by path."""
    return {
        directory
        / f"{name}.md": f"{escape_markdown(table.caption)}\n\n{render_markdown(table)}\n".encode(),
        directory / f"{name}.tex": render_latex(table, name).encode(),
        directory / f"{name}.csv": encode_csv(_build_csv_batch(table)),
    }


def _build_csv_batch(table: Table) -> pa.RecordBatch:
    if table.records:
        names = table.record_columns
        columns = [[record.get(name) for record in table.records] for name in names]
    else:
        names = table.header
        columns = [[row[index] or None for row in table.rows] for index in range(len(names))]
    return pa.record_batch(list(map(_build_csv_column, columns)), names)


def _build_csv_column(values: Sequence[object]) -> pa.Array:
    """A spec key may have values of several types, as `epochs` has, which then become text."""
    types = {type(value) for value in values if value is not None}
    if types == {bool} or (types and types <= {int, float}):
        return pa.array(values)
    texts = [None if value is None else escape_unprintable(str(value)) for value in values]
    return pa.array(texts, pa.string())


def _render_grid(header: list[str], rows: list[list[str]], table_format: str) -> str:
    alignments = ["left", *["right"] * (len(header) - 1)]
    return tabulate(
        rows, header, table_format, disable_numparse=True, colalign=alignments if rows else None
    )
