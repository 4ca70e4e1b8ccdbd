"""What a reader must know to interpret a comparison's tables."""

from collections import Counter

from pzbench.backends.pool.configuration import POOLING_OPTION, format_configurations
from pzbench.benchmarks.verdict.comparison import Comparison


def describe_environments(comparison: Comparison) -> list[str]:
    return [*_describe_hardware(comparison), *_describe_configurations(comparison)]


def describe_caveats(comparison: Comparison) -> list[str]:
    precisions = {
        configuration.format_matmul_precision()
        for group in comparison.groups.values()
        for configuration in group.configurations
        if configuration.matmul_precision != "float32"
    }
    precision_note = f"Reduced matmul precision: {', '.join(sorted(precisions))}."
    if any(precision.startswith("emulated") for precision in precisions):
        precision_note += " Emulation adds work, so its times do not predict those of a GPU."
    return [
        *comparison.warnings,
        *[precision_note] * bool(precisions),
        *_describe_tests(comparison),
    ]


def _describe_hardware(comparison: Comparison) -> list[str]:
    labels_by_hardware: dict[str, list[str]] = {}
    loop_notes = []
    for arm_id, group in comparison.groups.items():
        label = comparison.labels[arm_id]
        hardware_models = dict.fromkeys(clock.hardware for clock in group.clocks)
        for hardware in hardware_models:
            labels_by_hardware.setdefault(hardware, []).append(label)
        if len(hardware_models) < len(group.clocks):
            loop_notes.append(
                f"{label} ran with several loop types, whose times are listed separately."
            )
    if len(labels_by_hardware) < 2:
        return [f"Hardware: {hardware}." for hardware in labels_by_hardware] + loop_notes
    return [
        *(
            f"Hardware: {hardware} for {', '.join(labels)}."
            for hardware, labels in labels_by_hardware.items()
        ),
        "Times from different hardware are not pooled, and do not compare frameworks.",
        *loop_notes,
    ]


def _describe_configurations(comparison: Comparison) -> list[str]:
    """Each arm's configuration, for the backends that ran in more than one."""
    groups = comparison.groups
    distinct = {item for group in groups.values() for item in group.configurations}
    counts = Counter(configuration.backend for configuration in distinct)
    lines = [
        f"{comparison.labels[arm_id]} {'pools' if len(group.configurations) > 1 else 'ran with'} "
        f"{format_configurations(group.configurations)}."
        for arm_id, group in groups.items()
        if counts[group.backend] > 1
    ]
    if len({(group.source, group.backend) for group in groups.values()}) < len(groups):
        lines.append(f"A backend's configurations are averaged only with {POOLING_OPTION}.")
    return lines


def _describe_tests(comparison: Comparison) -> list[str]:
    if not comparison.pairs:
        return []
    lines = []
    spec_margins = comparison.studies[0].spec.margins.model_dump()
    if names := [
        name for name, margin in comparison.margins.items() if margin != spec_margins.get(name)
    ]:
        lines.append(f"Margins set after the study ran, and not by its spec: {', '.join(names)}.")
    paired = {arm_id for pair in comparison.pairs for arm_id in (pair.first, pair.second)}
    if labels := [label for arm_id, label in comparison.labels.items() if arm_id not in paired]:
        lines.append(f"Metrics not tested, since no arm pairs with them: {', '.join(labels)}.")
    overlaps = [pair.training_rows_overlap for pair in comparison.pairs]
    if known_overlaps := sorted(overlap for overlap in overlaps if overlap is not None):
        bounds = dict.fromkeys(f"{known_overlaps[index]:.0%}" for index in (0, -1))
        lines.append(
            f"Paired runs share about {' to '.join(bounds)} of the classifier's training rows."
        )
    return lines
