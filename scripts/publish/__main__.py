"""Write the tables and figures in results, and fill the marked blocks of the Markdown pages."""

import re
from itertools import product
from pathlib import Path

from pzbench.benchmarks.verdict.convergence_report import plot_loss_curves
from pzbench.benchmarks.verdict.study_report import build_study_report
from pzbench.common.files import write_files_atomically
from pzbench.common.report import figures
from pzbench.common.report.markup import render_markdown, render_table_files
from scripts.publish import (
    cause,
    claims,
    contributions,
    flaggers,
    frameworks,
    headlines,
    limits,
    matmul_precision,
    overview,
    software,
    steady,
    surveys,
    timing,
    trends,
)
from scripts.publish.csv_records import add_records
from scripts.publish.studies import RESULTS_DIRECTORY, get_study_directory, load_runs_by_framework
from scripts.publish.verdict_figure import draw_verdict_figure

GENERATED_BLOCK_PATTERN = re.compile(
    r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL
)


def main() -> None:
    tables = {
        **overview.build_tables(),
        **frameworks.build_tables(),
        **steady.build_tables(),
        **matmul_precision.build_tables(),
        **cause.build_tables(),
        **claims.build_tables(),
        **trends.build_tables(),
        **flaggers.build_tables(),
        **surveys.build_tables(),
        **limits.build_tables(),
        **timing.build_tables(),
        **contributions.build_tables(),
    }
    for name, table in tables.items():
        files = render_table_files(add_records(table), RESULTS_DIRECTORY / "tables", name)
        write_files_atomically(files)
    build_study_report(
        get_study_directory("study"), floor_path=get_study_directory("nudged")
    ).write(RESULTS_DIRECTORY / "report")
    for name in "steady-split0", "steady-native-split0":
        build_study_report(get_study_directory(name)).write(RESULTS_DIRECTORY / "reports" / name)
    networks = "regressor", "classifier"
    figures_by_name = {
        "verdicts": draw_verdict_figure(),
        "curves-steady": plot_loss_curves(load_runs_by_framework("steady-split0"), networks),
        "curves-paper": plot_loss_curves(
            load_runs_by_framework(trends.PAPER_STUDY, ["jax"]), networks
        ),
    }
    for (name, figure), suffix in product(figures_by_name.items(), ("png", "pdf")):
        write_files_atomically(
            {RESULTS_DIRECTORY / f"figures/{name}.{suffix}": figures.render_figure(figure, suffix)}
        )
    blocks = {name: render_markdown(table) for name, table in tables.items()}
    blocks |= headlines.build_blocks() | software.build_blocks()
    blocks |= timing.build_blocks()
    result_pages = RESULTS_DIRECTORY.rglob("README.md")
    for page in Path("README.md"), *result_pages, *Path("docs").glob("*.md"):
        text = page.read_text("utf-8")
        updated_text = GENERATED_BLOCK_PATTERN.sub(
            lambda match: f"{match[1]}{blocks[match[2]]}\n{match[3]}", text
        )
        write_files_atomically({page: updated_text.encode()})


main()
