"""A comparison's results as rows of numbers, for its data frames and its report's CSV files."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from pzbench.benchmarks.verdict.equivalence import Difference, Interval
from pzbench.benchmarks.verdict.time_pairs import TimePair
from pzbench.benchmarks.verdict.timing_statistics import TimeRatio

if TYPE_CHECKING:
    import pandas as pd

    from pzbench.benchmarks.verdict.comparison import Comparison, PairComparison

type Row = dict[str, object]


def build_frame(rows: Sequence[Row]) -> "pd.DataFrame":
    """An undefined value becomes NaN, so that a column of them is numeric too."""
    import pandas as pd  # slow to import, and `pzbench run` needs no data frame

    return pd.DataFrame(
        [{key: math.nan if value is None else value for key, value in row.items()} for row in rows]
    )


def build_test_frame(comparison: "Comparison") -> "pd.DataFrame":
    """Without a pair, it has the columns of a test and no rows."""
    if not comparison.pairs:
        return build_frame([_build_test_row("", "", "", Difference(0, 0.0))]).head(0)
    return build_frame(add_arm_columns(comparison, list_test_rows(comparison.pairs)))


def build_time_ratio_frame(comparison: "Comparison") -> "pd.DataFrame":
    """Without a pair, it has the columns of a ratio and no rows."""
    if not comparison.time_pairs:
        placeholder = TimePair("", "", "", [], None, None, TimeRatio(None, None))
        return build_frame([_build_time_ratio_row(placeholder, "", "")]).head(0)
    return build_frame(add_arm_columns(comparison, list_time_ratio_rows(comparison)))


def list_test_rows(pairs: Sequence["PairComparison"]) -> list[Row]:
    return [
        _build_test_row(metric, pair.first_label, pair.second_label, test)
        for pair in pairs
        for metric, test in pair.metrics.items()
    ]


def _build_test_row(metric: str, first_label: str, second_label: str, test: Difference) -> Row:
    return {
        "metric": metric,
        "first": first_label,
        "second": second_label,
        "seeds": test.pairs,
        "difference": test.mean,
        **_split_interval("", test.interval),
        "margin": test.margin,
        "smallest_margin": test.smallest_margin,
        "verdict": test.verdict,
        "sd": test.sd,
        **_split_interval("adjusted_", test.adjusted_interval),
        "sd_ratio": test.sd_ratio,
        **_split_interval("sd_ratio_", test.sd_ratio_interval),
    }


def add_arm_columns(comparison: "Comparison", rows: Sequence[Row]) -> list[Row]:
    """Describe the arms `first` and `second` of each row, as `first_versions` and so on."""
    descriptions = {
        comparison.labels[arm_id]: group.describe() for arm_id, group in comparison.groups.items()
    }
    return [
        row
        | {
            f"{side}_{name}": value
            for side in ("first", "second")
            for name, value in descriptions.get(str(row[side]), {}).items()
        }
        for row in rows
    ]


def list_metric_rows(comparison: "Comparison") -> list[Row]:
    return [
        {"metric": metric, "arm": comparison.labels[arm_id], **asdict(values), **group.describe()}
        for arm_id, group in comparison.groups.items()
        for metric, values in group.metrics.items()
    ]


def list_arm_rows(comparison: "Comparison") -> list[Row]:
    return [
        {
            "arm": comparison.labels[arm_id],
            **group.describe(),
            "seeds": group.seeds,
            "failed": group.failed,
            **{
                f"{metric}_{statistic}": getattr(values, statistic)
                for metric, values in group.metrics.items()
                for statistic in ("mean", "sd")
            },
        }
        for arm_id, group in comparison.groups.items()
    ]


def list_time_rows(comparison: "Comparison") -> list[Row]:
    return [
        {
            "arm": comparison.labels[arm_id],
            "train_seconds": clock.train_seconds,
            **_split_interval("", clock.train_seconds_interval),
            "timings": clock.timings,
            "seeds": clock.seeds,
            "workers": max(clock.workers),
            "stack": max(clock.stacks),
            "sweep_seconds": clock.sweep_seconds,
            "compile_seconds": clock.compile_seconds,
            "parity_compile_seconds": group.parity_compile_seconds,
            "peak_host_bytes": clock.peak_host_bytes,
            "peak_gpu_bytes": clock.peak_gpu_bytes,
            **group.describe(),
            "device": clock.device,
            "hardware": clock.hardware,
            "loop": clock.loop,
        }
        for arm_id, group in comparison.groups.items()
        for clock in group.clocks
    ]


def list_time_ratio_rows(comparison: "Comparison") -> list[Row]:
    return [
        _build_time_ratio_row(pair, comparison.labels[pair.first], comparison.labels[pair.second])
        for pair in comparison.time_pairs
    ]


def _build_time_ratio_row(pair: TimePair, first_label: str, second_label: str) -> Row:
    return {
        "case": pair.case,
        "first": first_label,
        "second": second_label,
        "first_seconds": pair.first_seconds,
        "second_seconds": pair.second_seconds,
        "ratio": pair.result.ratio,
        **_split_interval("", pair.result.interval),
        "margin": pair.result.margin,
        "verdict": pair.result.verdict,
        "hardware": "; ".join(pair.hardware),
    }


def _split_interval(prefix: str, interval: Interval | None) -> Row:
    low, high = interval or (None, None)
    return {f"{prefix}low": low, f"{prefix}high": high}
