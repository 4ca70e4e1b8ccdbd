"""Compare studies from Python."""

import os
import re
from collections.abc import Mapping
from typing import Any

from pzbench.arguments import parse_confidence, parse_fraction
from pzbench.benchmarks.verdict import comparison
from pzbench.benchmarks.verdict.equivalence import DEFAULT_CONFIDENCE, DEFAULT_POWER
from pzbench.benchmarks.verdict.sources import StudyPath
from pzbench.benchmarks.verdict.time_pairs import TIME_METRIC
from pzbench.common.errors import InputError
from pzbench.common.metrics.rates import METRICS


def compare_studies(
    *studies: StudyPath,
    margins: Mapping[str, float | str] | None = None,
    confidence: float | str = DEFAULT_CONFIDENCE,
    power: float | str = DEFAULT_POWER,
    within_studies: bool = False,
    pool_configurations: bool = False,
) -> comparison.Comparison:
    """Test whether the frameworks of one study agree, or whether several studies do.

    Args:
        studies: Studies, their directories, or files from `pzbench bench`. With several, each
            framework is paired with itself in every other one.
        margins: Margins that replace or add to the first study's, such as `{"co_flagged": "2%"}`.
            The margin `train_seconds` is the slowdown that is allowed.
        confidence: The level of every confidence interval.
        power: The probability of a verdict with `seeds_to_decide` seeds.
        within_studies: Pair the frameworks within each study instead.
        pool_configurations: Average a backend's runs in one study even if their versions or
            devices differ.

    Returns:
        The comparison. Its `verdict` is `"equivalent"`, `"different"` or `"inconclusive"`. Its
        `tests`, `metrics`, `times` and `time_ratios` are DataFrames, in which rates are fractions.
        It also has the fields of `pzbench compare --json`.

    Raises:
        InputError: If a path has no records, a record is damaged, or an option is out of range.
    """
    for study in studies:
        if not isinstance(study, str | os.PathLike):
            raise InputError(
                f"Each of `studies` must be a study or a path; got a {type(study).__name__}. "
                "Unpack a list, as in compare_studies(*studies)."
            )
    return comparison.compare_studies(
        *studies,
        within_studies=within_studies,
        pool_configurations=pool_configurations,
        **parse_test_options(margins or {}, confidence, power),
    )


def parse_test_options(
    margins: Mapping[str, float | str], confidence: float | str, power: float | str
) -> dict[str, Any]:
    """Return these fields of `ComparisonOptions`, from numbers or from text such as "2%"."""
    if not isinstance(margins, Mapping):
        raise InputError(
            '`margins` must map metrics to margins, such as {"co_flagged": "2%"}; '
            f"got {margins!r}."
        )
    margin_by_metric = {}
    for name, value in margins.items():
        metric = name.removeprefix("margins.")
        if metric not in (*METRICS, TIME_METRIC):
            raise InputError(
                f"`margins` names {name!r}, which is not a metric. The metrics are "
                f"{', '.join(METRICS)} and {TIME_METRIC}."
            )
        margin_by_metric[metric] = _parse_margin(metric, value)
    return {
        "margins": margin_by_metric,
        "confidence": parse_confidence(confidence),
        "power": parse_fraction(power, "`power`"),
    }


def _parse_margin(metric: str, value: float | str) -> float:
    """A slowdown of 100% or more needs its percent sign, since 10 or 1.1 probably means 10%."""
    text = str(value).strip()
    if metric == TIME_METRIC and re.fullmatch(r"[1-9]\d{2,5}(\.\d*)?%", text):
        return float(text.removesuffix("%")) / 100
    return parse_fraction(value, f"`margins` {metric}")
