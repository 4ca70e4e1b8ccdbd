"""The report of a comparison, from its records alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from pzbench.benchmarks.study.records import NON_IDENTITY_KEYS, Run, get_metric_values
from pzbench.benchmarks.verdict import (
    convergence_report,
    metric_tables,
    result_rows,
    study_figures,
    summary,
    time_tables,
    variance_tables,
)
from pzbench.benchmarks.verdict.arms import Arm, group_arms
from pzbench.benchmarks.verdict.comparison import (
    Comparison,
    ComparisonOptions,
    PairComparison,
    compare_arms,
)
from pzbench.benchmarks.verdict.labels import format_setting
from pzbench.benchmarks.verdict.notes import describe_caveats, describe_environments
from pzbench.benchmarks.verdict.sources import Source, StudyPath, load_sources
from pzbench.benchmarks.verdict.terms import format_percentage
from pzbench.benchmarks.verdict.text_summary import (
    format_lead,
    format_parity_sentence,
    format_title,
)
from pzbench.common.errors import InputError
from pzbench.common.report import galaxy_figures
from pzbench.common.report.figures import format_framework_label
from pzbench.common.report.formatting import Table, build_table
from pzbench.common.report.galaxy_figures import RateBand
from pzbench.common.report.page import Plot, Report
from pzbench.common.spec import Spec
from pzbench.common.spec_files import flatten_tree

type Section = dict[str, Table | Plot]

_MAX_PLOTTED_PAIR_COUNT = 30  # the number of distinct colours and markers


def build_study_report(
    *studies: StudyPath,
    floor_path: StudyPath | None = None,
    target_losses: Mapping[str, float] | None = None,
    **options: Any,
) -> Report:
    """`options` are the fields of `ComparisonOptions`.

    `floor_path` holds the first study with `nudge = true`, which gives the noise floor.
    """
    parsed_options, sources = ComparisonOptions(**options), load_sources(studies)
    arm_list = group_arms(sources, parsed_options.pool_configurations)
    comparison = compare_arms(arm_list, parsed_options, format_framework_label)
    arms = dict(zip(comparison.labels.values(), arm_list, strict=True))
    groups = {label: arm.successful_runs for label, arm in arms.items() if arm.successful_runs}
    noise_floors = _compare_noise_floors(arms, floor_path, parsed_options) if floor_path else []
    sections: dict[str, Section] = {
        "The verdict": _build_verdict_section(comparison, noise_floors),
        "Seed to seed": _build_seeds_section(comparison, groups),
        "Convergence": convergence_report.build_section(groups, target_losses),
        "The galaxies": _build_galaxies_section(groups),
        "Parity": _build_parity_section(arms),
        "Training time": _build_time_section(comparison, arms),
        "How it was run": {"settings": _build_settings_table(comparison, sources)},
    }
    criteria = dict.fromkeys(str(study.spec.outliers) for study in comparison.studies)
    paragraphs = [
        *format_parity_sentence(comparison),
        *criteria,
        " ".join(describe_caveats(comparison)),
    ]
    return Report(
        title=format_title(comparison),
        lead=format_lead(comparison),
        paragraphs=list(filter(None, paragraphs)),
        sections={heading: items for heading, items in sections.items() if items},
    )


def _build_verdict_section(
    comparison: Comparison, noise_floors: Sequence[PairComparison]
) -> Section:
    items: Section = {}
    pairs, confidence = comparison.pairs, comparison.confidence
    if 0 < len(pairs) + len(noise_floors) <= _MAX_PLOTTED_PAIR_COUNT:
        caption = (
            "Two one-sided tests (TOST). Results are equivalent if every confidence interval lies "
            "within the shaded margins, and different if one lies wholly outside after the "
            "Bonferroni correction."
        )
        if noise_floors:
            caption += " Grey is the noise floor: initial weights moved by one rounding unit."
        figure = study_figures.plot_differences(pairs, noise_floors, confidence)
        items["differences"] = Plot(figure, caption)
    if comparison.groups:
        items["overview"] = metric_tables.build_overview_table(comparison)
    if pairs:
        tests = metric_tables.build_differences_table(pairs, confidence)
        records = result_rows.add_arm_columns(comparison, result_rows.list_test_rows(pairs))
        items["tests"] = replace(tests, records=records)
        items["variances"] = variance_tables.build_variance_table(comparison)
    if comparison.split_variance:
        items["splits"] = variance_tables.build_split_table(comparison.split_variance)
    if noise_floors:
        floors = metric_tables.build_differences_table(noise_floors, confidence)
        items["floor"] = replace(floors, caption=f"The noise floor. {floors.caption}")
    return items


def _compare_noise_floors(
    arms: Mapping[str, Arm], floor_path: StudyPath, options: ComparisonOptions
) -> list[PairComparison]:
    """Pair each arm of the first source with the same configuration in `floor_path`."""
    source, floor_sources = next(iter(arms.values())).source, load_sources([floor_path])
    nudged_arms = group_arms(floor_sources, options.pool_configurations)
    pairs = [
        replace(pair, first_label=label, second_label="itself, nudged")
        for label, arm in arms.items()
        for nudged_arm in nudged_arms
        if arm.source is source and arm.backend == nudged_arm.backend
        if options.pool_configurations or arm.configurations == nudged_arm.configurations
        for pair in compare_arms([arm, nudged_arm], replace(options, within_studies=False)).pairs
    ]
    baseline, nudged = source.study, floor_sources[0].study
    differences = baseline.describe_differences(nudged) if baseline and nudged else []
    is_nudged = baseline and nudged and nudged.spec.nudge and not baseline.spec.nudge
    if len(differences) != 1 or not is_nudged or not pairs:
        raise InputError(
            f"{floor_path} is no noise floor for {source.name} "
            f"({'; '.join(differences) or 'nothing is nudged'}). "
            "The first path must be the study without a nudge, and --floor the same spec, "
            "framework version and device with nudge=true."
        )
    return pairs


def _build_seeds_section(comparison: Comparison, groups: Mapping[str, Sequence[Run]]) -> Section:
    if not groups:
        return {}
    figure = study_figures.plot_seed_metrics(groups, list(comparison.margins))
    return {
        "seeds": Plot(figure, "A dot per seed, and a line at their mean."),
        "spread": metric_tables.build_spread_table(comparison),
    }


def _build_galaxies_section(groups: Mapping[str, Sequence[Run]]) -> Section:
    details = {name: [run.detail for run in runs if run.detail] for name, runs in groups.items()}
    details = {name: seed_details for name, seed_details in details.items() if seed_details}
    items: Section = {}
    maps = (
        (
            f"seed {run.seed} in {name}",
            run.detail.redshift_map,
            run.study.spec.outliers,
        )
        for name, runs in groups.items()
        for run in runs
        if run.detail and run.detail.redshift_map
    )
    if first_map := next(maps, None):
        run_label, redshift_map, criteria = first_map
        caption = (
            f"The evaluation set, with the photo-z of {run_label}. "
            f"{galaxy_figures.EDGE_BINS_CAPTION}"
        )
        items["redshifts"] = Plot(galaxy_figures.plot_redshifts(redshift_map, criteria), caption)
    if not details:
        return items

    def compute_rate_band(counts: list[tuple[list[int], list[int]]]) -> RateBand:
        flagged, total = np.array(counts, float).transpose(1, 0, 2)
        return RateBand.from_seed_rates(flagged / np.where(total, total, np.nan))

    bands = {
        name: [
            compute_rate_band(
                [(detail.by_redshift.co_flagged, detail.by_redshift.co) for detail in seed_details]
            ),
            compute_rate_band(
                [(detail.by_redshift.no_flagged, detail.by_redshift.no) for detail in seed_details]
            ),
        ]
        for name, seed_details in details.items()
    }
    edges = next(iter(details.values()))[0].by_redshift.edges
    items["flags"] = Plot(
        galaxy_figures.plot_flags_by_redshift(edges, bands),
        "Flag rates by z_spec: the mean over seeds, in a band from their 16th to 84th percentile.",
    )
    curves = {name: [detail.roc for detail in details[name] if detail.roc] for name in details}
    curves = {name: rocs for name, rocs in curves.items() if rocs}
    if curves:
        recall_bands = {
            name: RateBand.from_seed_rates(np.array([list(roc.values()) for roc in rocs]))
            for name, rocs in curves.items()
        }
        operating_points = {
            name: [
                fmean(get_metric_values(groups[name], metric))
                for metric in ("no_flagged", "co_flagged")
            ]
            for name in curves
        }
        items["roc"] = Plot(
            galaxy_figures.plot_roc_curve(
                list(next(iter(curves.values()))[0]), recall_bands, operating_points
            ),
            f"Means and bands are over seeds. {galaxy_figures.ROC_CAPTION}",
        )
    return items


def _build_parity_section(arms: Mapping[str, Arm]) -> Section:
    parities = [
        parity.model_copy(update={"backend": label})
        for label, arm in arms.items()
        for parity in arm.parities
    ]
    items: Section = {}
    if parities_with_drift := [
        parity for parity in parities if all(check.drift for check in parity.checks)
    ]:
        items["drift"] = Plot(
            study_figures.plot_drift(parities_with_drift),
            "Drift of the weights from the float64 reference, on synthetic data. In float32, "
            "rounding errors grow in every implementation, including the reference (a grey "
            "band for each Adam epsilon in use).",
        )
    return items | ({"parity": summary.build_parity_table(parities)} if parities else {})


def _build_time_section(comparison: Comparison, arms: Mapping[str, Arm]) -> Section:
    groups = []
    for arm_id, group in comparison.groups.items():
        label = comparison.labels[arm_id]
        has_several_loops = len({timing.loop for timing in group.clocks}) > 1
        for runs, timing in zip(arms[label].group_runs_by_clock(), group.clocks, strict=True):
            if timing.train_seconds:
                bar_label = f"{label}, {timing.loop}" if has_several_loops else label
                groups.append(study_figures.TimedGroup(bar_label, runs, timing))
    items: Section = {}
    if groups:
        caption = (
            "Training time of the networks, without compilation, trees and SVMs. Error bars are "
            f"{format_percentage(comparison.confidence)} confidence intervals."
        )
        items["time"] = Plot(study_figures.plot_training_time(groups), caption)
        items["times"] = time_tables.build_time_table(comparison)
    if comparison.time_pairs:
        items["time_ratios"] = time_tables.build_time_ratio_table(comparison)
    return items


def _build_settings_table(comparison: Comparison, sources: Sequence[Source]) -> Table:
    """A column for each source."""
    paper_settings = dict(flatten_tree(Spec().model_dump()))
    data, specs, software = [], [], []
    for source in sources:
        study, timing_file = source.study, source.timing_file
        data.append(study.model_dump(include={"id", "catalog", "galaxies"}) if study else {})
        specs.append(
            dict(flatten_tree(study.spec.model_dump(exclude=NON_IDENTITY_KEYS))) if study else {}
        )
        versions: dict[str, set[str]] = {}
        environments = [run.environment for run in source.runs]
        for environment in [timing_file.machine] if timing_file else environments:
            for name, version in environment.software.items():
                versions.setdefault(name, set()).add(version)
        software.append({name: ", ".join(sorted(values)) for name, values in versions.items()})

    def format_row(title: str, key: str, columns: Sequence[Mapping[str, object]]) -> list[str]:
        return [title, *(format_setting(column.get(key, "")) for column in columns)]

    data_keys = {"study": "id", "catalog": "catalog", "galaxies": "galaxies"} if any(data) else {}
    changed_keys = [
        key
        for key, default in paper_settings.items()
        if any(spec.get(key, default) != default for spec in specs)
    ]
    caption = "The data, the keys that differ from the paper's recipe, and the software."
    library_names = sorted({name for versions in software for name in versions} - {"loop"})
    return build_table(
        ["setting", *(["value"] if len(sources) == 1 else [source.name for source in sources])],
        [format_row(title, key, data) for title, key in data_keys.items()],
        [format_row(key, key, specs) for key in changed_keys],
        [format_row(name, name, software) for name in library_names],
        caption=" ".join([caption, *describe_environments(comparison)]),
    )
