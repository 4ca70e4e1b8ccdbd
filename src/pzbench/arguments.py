"""Parse arguments that may be text from the command line, or values from Python."""

from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from pzbench.common.errors import InputError

if TYPE_CHECKING:
    from pzbench.survey.calibration.risk_control import RiskConstraint

type BinEdges = str | Iterable[float] | None

DEFAULT_CONFIDENCE = 0.95
MAX_BIN_COUNT = 50


def parse_bin_edges(bins: BinEdges) -> list[float] | None:
    if bins is None:
        return None
    try:
        edges = [float(edge) for edge in (bins.split(",") if isinstance(bins, str) else bins)]
    except (TypeError, ValueError):
        edges = []
    if len(edges) < 2 or not all(0 <= low < high <= 100 for low, high in pairwise(edges)):
        raise InputError(
            "`bins` must be the edges of the bins: two or more rising redshifts in [0, 100], such "
            f"as 0.2,0.6,1,1.5; got {bins}."
        )
    if (bin_count := len(edges) - 1) > MAX_BIN_COUNT:
        raise InputError(f"`bins` must define at most {MAX_BIN_COUNT} bins; got {bin_count:,}.")
    return edges


def parse_fraction(value: float | str, label: str) -> float:
    """Parse 0.01 or "1%". `label` is how an error names the parameter."""
    text = str(value).strip()
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = 0
    if not 0 < fraction < 1:
        raise InputError(f"{label} must be in (0, 1), written as 0.01 or as 1%; got {value!r}.")
    return fraction


def parse_confidence(confidence: float | str) -> float:
    if (level := parse_fraction(confidence, "`confidence`")) < 0.5:
        raise InputError(f"`confidence` must be 50% or more, such as 95%; got {confidence!r}.")
    return level


def parse_risk_constraint(
    max_no_loss: float | str | None,
    max_co_rate: float | str | None,
    confidence: float | str,
    bins: BinEdges = None,
) -> "RiskConstraint | None":
    from pzbench.survey.calibration.risk_control import RiskConstraint

    if max_no_loss is not None and max_co_rate is not None:
        raise InputError(
            "Give `max_no_loss` or `max_co_rate`, not both: one threshold controls one rate."
        )
    if bins is not None and max_co_rate is None:
        raise InputError(
            "`bins` applies `max_co_rate` to each bin of z_phot, so it needs that limit."
        )
    level = parse_confidence(confidence)
    if max_no_loss is not None:
        limit = parse_fraction(max_no_loss, "`max_no_loss`")
        return RiskConstraint(kind="max_no_loss", limit=limit, confidence=level)
    if max_co_rate is not None:
        limit = parse_fraction(max_co_rate, "`max_co_rate`")
        return RiskConstraint(
            kind="max_co_rate", limit=limit, confidence=level, bins=parse_bin_edges(bins)
        )
    return None


def drop_unset(**options: Any) -> dict[str, Any]:
    """Return the `options` that are neither None nor empty."""
    return {name: value for name, value in options.items() if value}
