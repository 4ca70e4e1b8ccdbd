"""The wording that a comparison's tables, figures and sentences share."""

from pzbench.common.report.formatting import format_metric_label

PARITY_LABELS = {True: "passed", False: "FAILED", None: "not checked"}
_TERMS = {"co_flagged": "recall", "no_flagged": "false-positive rate"}


def format_metric_term(metric: str, separator: str = " ") -> str:
    """The metric's label, after the term from machine learning if there is one."""
    label = format_metric_label(metric)
    return f"{_TERMS[metric]}:{separator}{label}" if metric in _TERMS else label


def format_percentage(fraction: float) -> str:
    return f"{100 * fraction:g}%"
