"""Tables of a comparison's times: each arm's, and each pair's ratio."""

import math
from collections.abc import Callable

from pzbench.benchmarks.verdict import result_rows
from pzbench.benchmarks.verdict.arm_summary import ArmSummary, TimingSummary
from pzbench.benchmarks.verdict.comparison import Comparison
from pzbench.benchmarks.verdict.equivalence import Interval
from pzbench.benchmarks.verdict.terms import format_percentage
from pzbench.benchmarks.verdict.time_pairs import TIME_METRIC, TimePair
from pzbench.common.report.formatting import UNDEFINED, Table, build_table


def build_time_table(comparison: Comparison) -> Table:
    """A row for each arm, hardware model and loop type."""

    def format_row(arm_id: str, group: ArmSummary, clock: TimingSummary) -> list[str]:
        label = comparison.labels[arm_id]
        if len(group.clocks) > 1:
            label += f" on {', '.join(filter(None, [clock.hardware, clock.loop]))}"
        gpu_memory = f"; GPU {clock.peak_gpu_bytes / 1e9:.2f}" if clock.peak_gpu_bytes else ""
        return [
            label,
            clock.device,
            f"{max(clock.workers)} x {max(clock.stacks)}",
            _format_estimate(clock.train_seconds, clock.train_seconds_interval, _format_time),
            _format_time(clock.sweep_seconds),
            f"{clock.compile_seconds:.1f} + {group.parity_compile_seconds:.1f}",
            f"{clock.peak_host_bytes / 1e9:.2f}{gpu_memory}",
        ]

    header = ["arm", "device", "workers x stack", "training, s", "wall clock, s", "compiling, s"]
    caption = (
        f"Amortised training time per seed, with its {format_percentage(comparison.confidence)} "
        "confidence interval, and wall-clock time per seed with all workers. Compilation is the "
        "total in training + in the parity check. Memory is one worker's peak."
    )
    rows = [
        format_row(arm_id, group, clock)
        for arm_id, group in comparison.groups.items()
        for clock in group.clocks
    ]
    records = result_rows.list_time_rows(comparison)
    return build_table([*header, "memory, GB"], rows, caption=caption, records=records)


def build_time_ratio_table(comparison: Comparison) -> Table:
    has_margin = comparison.time_verdict is not None
    has_mixed_hardware = len({name for pair in comparison.time_pairs for name in pair.hardware}) > 1

    def format_row(pair: TimePair) -> list[str]:
        is_study = pair.case == TIME_METRIC
        case = "training, s per seed" if is_study else f"{pair.case}, us per step"
        scale = 1 if is_study else 1e6
        times = (
            UNDEFINED if seconds is None else _format_time(scale * seconds)
            for seconds in (pair.second_seconds, pair.first_seconds)
        )
        if has_mixed_hardware:
            case += f", on {pair.hardware[0] if len(pair.hardware) == 1 else 'different hardware'}"
        result = pair.result
        row = [
            f"{comparison.labels[pair.second]} / {comparison.labels[pair.first]}",
            case,
            " / ".join(times),
            _format_estimate(result.ratio, result.interval, "{:.2f}".format),
        ]
        if result.verdict and result.margin is not None:
            row += [f"{1 + result.margin:g}", result.verdict]
        return row

    return build_table(
        ["pair", "case", "times", "ratio", *["limit", "result"] * has_margin],
        map(format_row, comparison.time_pairs),
        caption=f"Ratios of times, with {format_percentage(comparison.confidence)} confidence "
        "intervals.",
        records=result_rows.add_arm_columns(
            comparison, result_rows.list_time_ratio_rows(comparison)
        ),
    )


def _format_time(value: float) -> str:
    """At least three significant digits, without an exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value else 0
    return f"{value:.{decimals}f}"


def _format_estimate(
    value: float | None, interval: Interval | None, format_number: Callable[[float], str]
) -> str:
    if value is None:
        return UNDEFINED
    bounds = " to ".join(map(format_number, interval or ()))
    return format_number(value) + (f" ({bounds})" if bounds else "")
