"""The title and summary sentences of a comparison."""

from collections.abc import Iterable

from pzbench.backends import REFERENCE
from pzbench.benchmarks.verdict.comparison import Comparison
from pzbench.benchmarks.verdict.labels import join_words
from pzbench.benchmarks.verdict.terms import format_percentage
from pzbench.benchmarks.verdict.time_pairs import TIME_METRIC, TimePair
from pzbench.common.metrics.rates import METRICS
from pzbench.common.spec import Spec

_MAX_LISTED_ARM_COUNT = 4
_NATIVE_NAMES = {
    "initializer": "initialisers",
    "epsilon": "Adam epsilons",
    "matmul_precision": "matmul precisions",
}


def format_title(comparison: Comparison) -> str:
    catalog_clause = _format_catalog_clause(comparison)
    if not (comparison.pairs or comparison.time_pairs):
        return _format_arm_list(comparison, comparison.labels) + catalog_clause
    if comparison.within_studies:
        subject = f"{len({group.backend for group in comparison.groups.values()})} frameworks"
    else:
        subject = f"Comparison by {join_words(comparison.axes)}"
    return f"{subject}{catalog_clause}: {comparison.verdict}"


def format_lead(comparison: Comparison) -> str:
    sentence = format_verdict_sentence(comparison)
    return f"{sentence} {format_time_check(comparison)}" if comparison.time_verdict else sentence


def format_verdict_sentence(comparison: Comparison) -> str:
    """The verdict on the metrics."""
    catalog_clause = _format_catalog_clause(comparison)
    if not comparison.groups:
        return f"Only times are compared: {'; '.join(comparison.reasons)}."
    if not comparison.pairs:
        blocking_clauses = "".join(f"; {reason}" for reason in comparison.obstacles)
        verb = "has" if len(comparison.groups) == 1 else "have"
        return (
            f"Only {_format_arm_list(comparison, comparison.groups)} {verb} run{catalog_clause}, "
            f"so there is no verdict yet{blocking_clauses}."
        )
    paired = {arm_id for pair in comparison.pairs for arm_id in (pair.first, pair.second)}
    arm_ids = [arm_id for arm_id in comparison.groups if arm_id in paired]
    subject = _format_arm_list(comparison, arm_ids)
    if len(arm_ids) > _MAX_LISTED_ARM_COUNT:
        subject = f"the {len(comparison.pairs)} pairs that differ in {join_words(comparison.axes)}"
    seed_counts = [comparison.groups[arm_id].seeds for arm_id in arm_ids]
    min_seeds, max_seeds = min(seed_counts), max(seed_counts)
    seed_range = str(max_seeds) if min_seeds == max_seeds else f"{min_seeds} to {max_seeds}"
    prefix = f"Over {seed_range} {'seed' if max_seeds == 1 else 'seeds'} each{catalog_clause},"
    if len(comparison.studies) == 1:
        prefix += _format_native_clause(comparison.studies[0].spec)
    test_count = sum(len(pair.metrics) for pair in comparison.pairs)
    if comparison.metric_verdict == "equivalent":
        inside_clause = f"all {test_count} differences lie inside their margins"
        return f"{prefix} {subject} give equivalent results: {inside_clause}."
    if comparison.metric_verdict == "different":
        different_metrics = [
            METRICS[metric].label for metric in comparison.get_metrics_with_verdict("different")
        ]
        predicate = (
            "lies beyond its margin" if len(different_metrics) == 1 else "lie beyond their margins"
        )
        outside_clause = f"{len(different_metrics)} of {test_count} differences {predicate}"
        metrics = "; ".join(dict.fromkeys(different_metrics))
        undecided_count = len(comparison.get_metrics_with_verdict("inconclusive"))
        undecided_clause = f", with {undecided_count} undecided" if undecided_count else ""
        return (
            f"{prefix} {subject} give different results: "
            f"{outside_clause} ({metrics}){undecided_clause}."
        )
    advice = f" {format_seed_advice(comparison)}." if comparison.seeds_to_decide else ""
    return (
        f"{prefix} it is undecided whether {subject} agree: "
        f"{'; '.join(comparison.reasons)}.{advice}"
    )


def format_seed_advice(comparison: Comparison) -> str:
    return (
        f"About {comparison.seeds_to_decide} seeds would decide, "
        f"with {format_percentage(comparison.power)} power"
    )


def format_time_check(comparison: Comparison) -> str:
    """The time verdict, with the reasons of the checks that have it."""
    checks = [pair for pair in comparison.time_pairs if pair.result.verdict]
    checks_by_reason: dict[str, list[TimePair]] = {}
    for pair in checks:
        if pair.result.verdict == comparison.time_verdict:
            checks_by_reason.setdefault(pair.result.reason, []).append(pair)

    def format_subject(pairs: list[TimePair]) -> str:
        if len(pairs) > 1:
            return f"in {len(pairs)} of {len(checks)} checks"
        (pair,) = pairs
        case = "" if pair.case == TIME_METRIC else f" in {pair.case}"
        return f"{comparison.labels[pair.second]} against {comparison.labels[pair.first]}{case}"

    clauses = [f"{format_subject(pairs)}: {reason}" for reason, pairs in checks_by_reason.items()]
    reasons = "; ".join(clauses) or "no two arms have times to compare"
    return f"Time check: {comparison.time_verdict}; {reasons}."


def _format_catalog_clause(comparison: Comparison) -> str:
    catalogs = dict.fromkeys(study.catalog for study in comparison.studies)
    return f" on {join_words(catalogs)}" if catalogs else ""


def _format_native_clause(spec: Spec) -> str:
    names = [_NATIVE_NAMES[key] for key, is_native in spec.native if is_native]
    return f" with their own {join_words(names)}," if names else ""


def format_parity_sentence(comparison: Comparison) -> list[str]:
    reference_ids = {key for key, group in comparison.groups.items() if group.backend == REFERENCE}
    results = {key: passed for key, passed in comparison.parity.items() if key not in reference_ids}
    outcomes = {True: "passed by", False: "FAILED by", None: "not checked for"}
    clauses = [
        f"{phrase} {_format_arm_list(comparison, arm_ids)}"
        for outcome, phrase in outcomes.items()
        if (arm_ids := [arm_id for arm_id, passed in results.items() if passed is outcome])
    ]
    prefix = "Parity, step by step, with a float64 NumPy reference was"
    return [f"{prefix} {', and '.join(clauses)}."] if clauses else []


def _format_arm_list(comparison: Comparison, arm_ids: Iterable[str]) -> str:
    return join_words(comparison.labels[arm_id] for arm_id in arm_ids)
