"""Figures of a photo-z and its flags, for a study or for one model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from pzbench.common.arrays import Array
from pzbench.common.metrics.curves import RedshiftMap
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.report.figures import add_side_legend, create_panels, get_series_style

_RATE_LABELS = {"COs": "recall: COs flagged, %", "NOs": "false-positive rate: NOs flagged, %"}
EDGE_BINS_CAPTION = "The edge bins also hold whatever lies beyond them."
ROC_CAPTION = (
    "The ROC curve counts NOs, while ROC AUC counts every galaxy that is no CO. A dot marks the "
    "threshold, if that flags any NO."
)


class RateBand(NamedTuple):
    """Rates along an axis with their lower and upper bounds, NaN where undefined."""

    centre: Array
    low: Array
    high: Array

    @classmethod
    def from_seed_rates(cls, rates: Array) -> "RateBand":
        """Return the mean and the central 68% of `rates`, which is (seeds, points)."""
        band = np.full((3, rates.shape[1]), np.nan)
        is_defined = ~np.isnan(rates).all(axis=0)
        defined_rates = rates[:, is_defined]
        if is_defined.any():
            band[:, is_defined] = [
                np.nanmean(defined_rates, 0),
                *np.nanquantile(defined_rates, [0.16, 0.84], 0),
            ]
        return cls(*band)


def plot_redshifts(redshift_map: RedshiftMap, outlier_criteria: OutlierCriteria) -> Figure:
    figure, (histogram_axes, map_axes) = create_panels(2, height=4)
    counts, max_redshift = np.array(redshift_map.counts), redshift_map.highest
    edges = np.linspace(0, max_redshift, len(counts) + 1)
    histogram_axes.stairs(counts.sum(axis=1), edges, fill=True, color="0.8", label="z_spec")
    histogram_axes.stairs(counts.sum(axis=0), edges, linewidth=1.5, label="z_phot")
    histogram_axes.set(
        xlabel="redshift", ylabel=f"galaxies per {edges[1]:.3f} in z", xlim=(0, max_redshift)
    )
    histogram_axes.legend()

    image = map_axes.pcolormesh(
        edges, edges, counts.T, norm=LogNorm(1, max(10, counts.max())), rasterized=True
    )
    figure.colorbar(image, ax=map_axes, label="galaxies")
    for sign, label_prefix in (1, ""), (-1, "_"):  # a legend leaves out labels that start with _
        outlier_boundary = edges + sign * outlier_criteria.limit * (1 + edges)
        map_axes.plot(
            edges, outlier_boundary, "k--", linewidth=1, label=f"{label_prefix}outliers lie outside"
        )
        co_boundary = edges + sign * outlier_criteria.co_limit * (
            1 + edges * outlier_criteria.co_scaled
        )
        map_axes.plot(edges, co_boundary, "C3", linewidth=1, label=f"{label_prefix}COs lie outside")
    map_axes.set(
        xlabel="z_spec", ylabel="z_phot", xlim=(0, max_redshift), ylim=(0, max_redshift), aspect=1
    )
    map_axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, fontsize="small")
    return figure


def plot_flags_by_redshift(
    edges: Sequence[float], bands: Mapping[str, Sequence[RateBand]]
) -> Figure:
    """`bands` has, for each series, the flag rates of COs and then of NOs."""
    figure, all_axes = create_panels(2, height=3.6)
    steps = np.repeat(edges, 2)[1:-1]
    for name, pair in bands.items():
        style = get_series_style(name, list(bands))
        for axes, band in zip(all_axes, pair, strict=True):
            centre, low, high = np.repeat(100 * np.array(band), 2, axis=1)
            axes.fill_between(steps, low, high, color=style["color"], alpha=0.15, linewidth=0)
            axes.plot(steps, centre, **style)
    x_max = max(1, *(axes.dataLim.x1 for axes in all_axes))
    for axes, (class_name, label) in zip(all_axes, _RATE_LABELS.items(), strict=True):
        y_max = max(1, axes.get_ylim()[1])
        axes.set(xlabel="z_spec", ylabel=label)
        axes.set(xlim=(0, x_max), ylim=(-0.02 * y_max, y_max))
        if x_max > edges[-2]:
            _shrink_last_bin(axes, *edges[-2:])
        if not np.isfinite(axes.dataLim.x1):
            axes.text(0.5, 0.5, f"no {class_name}", ha="center", transform=axes.transAxes)
    add_side_legend(figure)
    return figure


def _shrink_last_bin(axes: Axes, low: float, high: float) -> None:
    """Draw the last bin one unit wide, between ticks at its true edges."""

    def make_transform(factor: float) -> Callable[[Any], Any]:
        return lambda z: np.where(z > low, low + (z - low) * factor, z)

    axes.set_xscale(
        "function", functions=(make_transform(1 / (high - low)), make_transform(high - low))
    )
    axes.set_xticks([*np.arange(low), low, high])
    axes.axvspan(low, high, color="0.94", linewidth=0, zorder=0)
    axes.set_xlabel(f"{axes.get_xlabel()} (shaded: one bin, not to scale)")


def plot_roc_curve(
    false_positive_rates: Sequence[float],
    recall_bands: Mapping[str, RateBand],
    operating_points: Mapping[str, Sequence[float]],
) -> Figure:
    """`operating_points` has each series' false-positive rate and recall at its threshold."""
    figure, (axes,) = create_panels(1, height=4)
    x = 100 * np.array(false_positive_rates)
    for name, band in recall_bands.items():
        style = get_series_style(name, list(recall_bands))
        centre, low, high = 100 * np.array(band)
        axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
        axes.plot(x, centre, **style)
        axes.plot(
            *100 * np.array(operating_points[name]), "o", color=style["color"], markeredgecolor="w"
        )
    axes.set(xlabel=_RATE_LABELS["NOs"], ylabel=_RATE_LABELS["COs"], xscale="log", ylim=(0, 101))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(loc="lower right")
    return figure
