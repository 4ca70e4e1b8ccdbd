"""Tables of the main question: the two studies, the controls, and the cause of any difference."""

from itertools import combinations

import numpy as np

from pzbench.benchmarks.verdict.equivalence import Verdict, compute_paired_difference
from pzbench.common.report.figures import format_framework_label
from pzbench.common.report.formatting import (
    Table,
    build_table,
    format_metric_label,
    format_metric_value,
)
from pzbench.common.spec_files import load_spec
from scripts.publish.studies import (
    BACKENDS,
    RESULTS_DIRECTORY,
    VERDICT_METRICS,
    compute_paired_differences,
    format_difference_with_interval,
    format_mean_and_sd,
    load_comparison,
    load_runs,
)

METRIC_LABELS = [format_metric_label(metric) for metric in VERDICT_METRICS]
VERDICTS_BY_HEADER: dict[str, Verdict] = {
    "inside": "equivalent",
    "undecided": "inconclusive",
    "beyond": "different",
}


def build_tables() -> dict[str, Table]:
    return {
        "verdicts": _build_verdict_table(),
        "sizes": _build_sample_size_table(),
        "study": _build_mean_table("study", "From a shared start"),
        "study-differences": _build_difference_table("study", "From a shared start"),
        "floor": _build_noise_floor_table(),
        "native": _build_mean_table("native", "With native defaults"),
        "native-differences": _build_difference_table("native", "With native defaults"),
        "native-matched": _build_matched_rate_table(),
        "native-cause": _build_default_effect_table(),
    }


def _build_verdict_table() -> Table:
    comparisons = {
        "steady: three frameworks, from a shared start": load_comparison("steady-split0"),
        "steady: three frameworks, with native defaults": load_comparison("steady-native-split0"),
        "steady, control: a wrong CO fraction": load_comparison("steady-split0", "steady-wrong"),
        "paper: three frameworks, from a shared start": load_comparison("study"),
        "paper: three frameworks, with native defaults": load_comparison("native"),
        "paper, control: nudged initial weights": load_comparison("study", "nudged"),
        "paper, control: a wrong CO fraction": load_comparison("cosmos-svm", "wrong"),
    }
    rows = []
    for name, comparison in comparisons.items():
        seed_count = min(test.pairs for pair in comparison.pairs for test in pair.metrics.values())
        counts = (
            len(comparison.get_metrics_with_verdict(verdict))
            for verdict in VERDICTS_BY_HEADER.values()
        )
        rows.append([name, comparison.verdict, str(seed_count), *map(str, counts)])
    header = ["comparison", "verdict", "seeds", *VERDICTS_BY_HEADER]
    return build_table(
        header, rows, caption="Verdicts, and how many tests fell inside their margins."
    )


def _build_sample_size_table() -> Table:
    rows = [
        [
            study,
            str(len(load_runs(pilot))),
            load_comparison(pilot).verdict,
            str(load_comparison(pilot).seeds_to_decide or "no more"),
            str(load_spec(RESULTS_DIRECTORY / f"specs/{study}.toml").seeds),
        ]
        for study, pilot in [("study", "pilot"), ("native", "native-pilot")]
    ]
    header = ["spec", "pilot seeds", "pilot's verdict", "seeds for 90% power", "seeds fixed"]
    return build_table(header, rows, caption="How each study was sized.")


def _build_mean_table(study: str, caption: str) -> Table:
    metrics = [*VERDICT_METRICS, "co_rate", "sigma_mad"]
    rows = [
        [format_metric_label(m), *(format_mean_and_sd(load_runs(study, b), m) for b in BACKENDS)]
        for m in metrics
    ]
    header = ["metric", *map(format_framework_label, BACKENDS)]
    return build_table(header, rows, caption=f"{caption}: mean ± SD over seeds.")


def _build_difference_table(study: str, caption: str) -> Table:
    pairs = load_comparison(study).pairs
    rows = [
        [
            format_metric_label(metric),
            format_metric_value(metric, pairs[0].metrics[metric].margin),
            *(format_difference_with_interval(metric, pair.metrics[metric]) for pair in pairs),
        ]
        for metric in VERDICT_METRICS
    ]
    names = (pair.label for pair in pairs)
    caption += ": mean paired differences, with 90% intervals."
    return build_table(["metric", "margin", *names], rows, caption=caption)


def _build_noise_floor_table() -> Table:
    pairs = {pair.label: pair.metrics for pair in load_comparison("study").pairs}
    pairs["floor: JAX - JAX nudged"] = compute_paired_differences("study", "nudged")
    rows = [
        [name, *(format_metric_value(m, tests[m].sd) for m in VERDICT_METRICS)]
        for name, tests in pairs.items()
    ]
    return build_table(
        ["pair", *METRIC_LABELS], rows, caption="The SD of one seed's paired difference."
    )


def _build_matched_rate_table() -> Table:
    """Recall at equal false-positive rates, which separates the ranking from the threshold."""
    metric, pairs = "co_flagged", list(combinations(sorted(BACKENDS), 2))
    margin = load_runs("native")[0].study.spec.margins.co_flagged
    rows = []
    for no_flag_rate in 0.005, 0.01:
        co_recalls = {
            backend: np.array(
                [r.detail.roc[no_flag_rate] for r in load_runs("native", backend) if r.detail]
            )
            for backend in BACKENDS
        }
        tests = (
            compute_paired_difference(co_recalls[a], co_recalls[b], margin, len(pairs))
            for a, b in pairs
        )
        rows.append(
            [
                f"{no_flag_rate:.1%}",
                *(format_difference_with_interval(metric, test) for test in tests),
            ]
        )
    header = [
        "NOs lost",
        *(f"{format_framework_label(a)} - {format_framework_label(b)}" for a, b in pairs),
    ]
    caption = "With native defaults: differences in % of COs flagged, with 90% intervals."
    return build_table(header, rows, caption=caption)


def _build_default_effect_table() -> Table:
    """Only TensorFlow's epsilon differs from the spec's, so only it has separate effects."""
    effects = {
        "PyTorch's initialiser": ("native", "torch"),
        "JAX's initialiser": ("native", "jax"),
        "TensorFlow's initialiser and epsilon": ("native", "tf"),
        "TensorFlow's initialiser alone": ("native-initializer", "tf"),
        "TensorFlow's epsilon alone": ("native-epsilon", "tf"),
    }
    rows = [
        [
            name,
            str(tests["auc"].pairs),
            *(format_difference_with_interval(m, tests[m]) for m in VERDICT_METRICS),
        ]
        for name, (study, backend) in effects.items()
        for tests in [compute_paired_differences(study, "study", backend)]
    ]
    caption = "What each native default changes, paired by seed, with 90% intervals."
    return build_table(["default", "seeds", *METRIC_LABELS], rows, caption=caption)
