"""The commands that compare studies and report on them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from pzbench.cli import options
from pzbench.common.errors import InputError
from pzbench.common.terminal import escape_unprintable, log_info

Paths = Annotated[
    list[Path],
    Argument(metavar="PATH...", help="Directories from `run`, or files from `bench`."),
]
Margins = Annotated[
    list[str] | None,
    Option(
        "--margin",
        metavar="METRIC=VALUE",
        help="Use this equivalence margin, such as co_flagged=2% or auc=0.005. With "
        "train_seconds=10%, a larger slowdown fails. May be repeated.",
    ),
]
Confidence = Annotated[str, Option(metavar="P", help="The level of the confidence intervals.")]
Power = Annotated[str, Option(metavar="P", help="The power behind the number of seeds advised.")]
WithinStudies = Annotated[
    bool,
    Option("--within-studies", help="Pair the frameworks in each study, not across the studies."),
]


def compare(
    paths: Paths,
    margins: Margins = None,
    confidence: Confidence = "90%",
    power: Power = "90%",
    within_studies: WithinStudies = False,
    pool_configurations: options.PoolConfigurations = False,
    json: options.Json = False,
) -> None:
    """Test whether the frameworks of a study agree, or whether several studies do."""
    from pzbench.benchmarks.verdict.summary import summarise_comparison
    from pzbench.comparisons import compare_studies

    result = compare_studies(
        *paths,
        margins=_split_assignments(margins, "--margin", "co_flagged=2%"),
        confidence=confidence,
        power=power,
        within_studies=within_studies,
        pool_configurations=pool_configurations,
    )
    if json:
        options.print_json(result)
    else:
        print(summarise_comparison(result, details=True))
    raise Exit(int(result.failed))


def report(
    paths: Paths,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where to write.", show_default="PATH/report")
    ] = None,
    floor: Annotated[
        Path | None, Option(metavar="DIR", help="The same study with nudge = true, to draw beside.")
    ] = None,
    margins: Margins = None,
    confidence: Confidence = "90%",
    power: Power = "90%",
    target_losses: Annotated[
        list[str] | None,
        Option(
            "--target-loss",
            metavar="NETWORK=LOSS",
            help="Use this target validation loss, such as regressor=0.09. May be repeated.",
        ),
    ] = None,
    within_studies: WithinStudies = False,
    pool_configurations: options.PoolConfigurations = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a comparison's tables (Markdown, CSV, LaTeX), its figures and one HTML page."""
    from pzbench.benchmarks.verdict.sources import list_input_files
    from pzbench.benchmarks.verdict.study_report import build_study_report
    from pzbench.common.outputs import OutputPolicy
    from pzbench.comparisons import parse_test_options

    margin_texts = _split_assignments(margins, "--margin", "co_flagged=2%")
    document = build_study_report(
        *paths,
        floor_path=floor,
        target_losses=_parse_target_losses(target_losses),
        within_studies=within_studies,
        pool_configurations=pool_configurations,
        **parse_test_options(margin_texts, confidence, power),
    )
    out = out or _choose_report_directory(paths)
    document.write(out, OutputPolicy(list_input_files(filter(None, [*paths, floor])), overwrite))
    print(escape_unprintable(document.lead))
    log_info(f"Wrote {out / 'report.html'}, and report.md, tables and figures beside it")


def _choose_report_directory(paths: list[Path]) -> Path:
    """In the first directory, or beside the first file."""
    first, *others = paths
    name = "report"
    if others:
        name += f"-against-{others[0].stem if others[0].is_file() else others[0].resolve().name}"
    if len(others) > 1:
        name += f"-and-{len(others) - 1}-more"
    return first.with_name(f"{first.stem}-{name}") if first.is_file() else first / name


def _split_assignments(assignments: list[str] | None, option: str, example: str) -> dict[str, str]:
    values = {}
    for assignment in assignments or []:
        name, equals, value = map(str.strip, assignment.partition("="))
        if not equals:
            raise InputError(f"{option} must be NAME=VALUE, such as {example}; got {assignment!r}.")
        values[name] = value
    return values


def _parse_target_losses(assignments: list[str] | None) -> dict[str, float]:
    """Validate them as the spec's section `targets`."""
    from pzbench.common.spec_files import build_spec, parse_value

    texts = _split_assignments(assignments, "--target-loss", "regressor=0.09")
    spec = build_spec({}, {f"targets.{name}": parse_value(text) for name, text in texts.items()})
    return spec.targets.model_dump(exclude_unset=True)
