"""Tables and numbers as text."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from pzbench.common.metrics.rates import METRICS
from pzbench.common.terminal import escape_unprintable

UNDEFINED = "undefined"


@dataclass(frozen=True)
class Table:
    header: list[str]
    sections: list[list[list[str]]]
    caption: str
    # The unrounded values for the CSV file, by column name. Without them, it has the cells.
    records: Sequence[Mapping[str, object]] = ()

    @property
    def record_columns(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records for name in record))

    @property
    def rows(self) -> list[list[str]]:
        return [row for section in self.sections for row in section]

    def __str__(self) -> str:
        """Render for a terminal. Lines are never truncated, so that no digit is lost."""
        grid = Grid(box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(self.header):
            grid.add_column(Text(name), justify="right" if index else "left")
        for section in self.sections:
            for row in section:
                grid.add_row(*map(Text, row))
            grid.add_section()
        buffer = io.StringIO()
        Console(file=buffer, width=1000, color_system=None, force_jupyter=False).print(grid)
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def build_table(
    header: Sequence[str],
    *sections: Iterable[Sequence[str]],
    caption: str = "",
    records: Sequence[Mapping[str, object]] = (),
) -> Table:
    """Pad short rows with empty cells, and omit empty sections."""

    def format_row(row: Sequence[str]) -> list[str]:
        return [*map(escape_unprintable, row), *[""] * (len(header) - len(row))]

    padded_sections = (list(map(format_row, section)) for section in sections)
    return Table(
        format_row(header),
        list(filter(None, padded_sections)),
        escape_unprintable(caption),
        records,
    )


def format_metric_label(metric: str) -> str:
    return METRICS[metric].label + (", %" if METRICS[metric].is_percentage else "")


def format_metric_value(metric: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return UNDEFINED
    return f"{100 * value:{sign}z.2f}" if METRICS[metric].is_percentage else f"{value:{sign}z.4f}"


def format_metric_interval(metric: str, bounds: tuple[float, float] | None, sign: str = "") -> str:
    return (
        " to ".join(format_metric_value(metric, bound, sign) for bound in bounds)
        if bounds
        else UNDEFINED
    )
