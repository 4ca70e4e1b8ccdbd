"""Both recipes, from a shared start and with native defaults, on one scale."""

from matplotlib.figure import Figure

from pzbench.benchmarks.verdict.study_figures import draw_differences, format_difference_axis_label
from pzbench.common.report.figures import create_panels
from scripts.publish.studies import load_comparison

TITLES = {
    "steady-split0": "steady, shared start",
    "steady-native-split0": "steady, own defaults",
    "study": "paper, shared start",
    "native": "paper, own defaults",
}


def draw_verdict_figure() -> Figure:
    figure, all_axes = create_panels(len(TITLES), height=4.2)
    for axes, (study, title) in zip(all_axes, TITLES.items(), strict=True):
        draw_differences(axes, load_comparison(study).pairs)
        axes.set_title(f"{title}\n{load_comparison(study).verdict}", fontsize="medium")
    x_limit = max(axes.get_xlim()[1] for axes in all_axes)
    for axes in all_axes:
        axes.set_xlim(-x_limit, x_limit)
        axes.tick_params(labelleft=axes is all_axes[0])
    figure.supxlabel(format_difference_axis_label(), fontsize="medium")
    figure.legend(
        *all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return figure
