"""Styles, layout and rendering for all figures."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pzbench.common.errors import InputError

# In each figure's metadata, by which a rerun knows that it may replace the file.
CREATOR = "pzbench, with Matplotlib"
FRAMEWORK_LABELS = {"torch": "PyTorch", "tf": "TensorFlow", "jax": "JAX", "numpy": "NumPy"}
# Okabe and Ito's colours, which the colour-blind can tell apart, and Tol's indigo. Lines often
# coincide, so each has its own dashes too.
_STYLES = [
    ("#d55e00", "-"),
    ("#009e73", "--"),
    ("#0072b2", ":"),
    ("#cc79a7", "-."),
    ("#000000", (0, (6, 1.5, 1, 1.5, 1, 1.5))),
    ("#e69f00", (0, (9, 2))),
    ("#56b4e9", (0, (2, 2))),
    ("#332288", (0, (1, 1, 1, 4))),
]


def format_framework_label(backend: str) -> str:
    return FRAMEWORK_LABELS.get(backend, backend)


def get_series_style(name: str, all_names: Sequence[str]) -> dict[str, Any]:
    """Return the fixed style of a series named after a framework, or else an unused one."""
    reserved_indices = {label: index for index, label in enumerate(FRAMEWORK_LABELS.values())}
    other_names = [other for other in all_names if other not in reserved_indices]
    free_indices = [*range(len(FRAMEWORK_LABELS), len(_STYLES)), *range(len(FRAMEWORK_LABELS))]
    free_indices = [
        style_index
        for style_index in free_indices
        if style_index not in map(reserved_indices.get, all_names)
    ]
    if name in reserved_indices or len(all_names) == 1:
        style_index = reserved_indices.get(name, 0)
    else:
        style_index = free_indices[other_names.index(name) % len(free_indices)]
    color, line_style = _STYLES[style_index]
    return {
        "color": color,
        "linestyle": line_style if len(all_names) > 1 else "-",
        "label": name,
    }


def create_panels(
    panel_count: int, height: float, width: float | None = None
) -> tuple[Figure, list[Axes]]:
    figure = Figure(
        figsize=(width or (6 if panel_count == 1 else 9.5), height), layout="constrained"
    )
    all_axes = list(figure.subplots(1, panel_count, squeeze=False)[0])
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, all_axes


def add_side_legend(figure: Figure) -> None:
    """One legend for all panels, outside them, since long labels would hide the data."""
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside right center", frameon=False)


def check_figure_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"The suffix of {path} names no figure format. Use .png, .pdf or .svg.")


def render_figure(figure: Figure, file_format: str) -> bytes:
    # Undated, so that the same records give the same file.
    undated = {"CreationDate": None} if file_format == "pdf" else {"Date": None}
    metadata = {**undated, "Creator": CREATOR}
    if description := figure.get_label():  # such as the provenance of a model's figures
        metadata["Subject" if file_format == "pdf" else "Description"] = str(description)
    figure.savefig(content := io.BytesIO(), format=file_format, dpi=150, metadata=metadata)
    return content.getvalue()
