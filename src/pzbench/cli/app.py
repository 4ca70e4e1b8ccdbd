"""The commands. They import what they need as they run, so that --help is instant."""

import io
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Annotated

import typer

from pzbench.cli import bench, compare, study, survey, tune
from pzbench.cli.failures import handle_failures
from pzbench.cli.messages import convert_parameters_to_options
from pzbench.common.errors import InputError, WorkerError
from pzbench.common.terminal import log_info

app = typer.Typer(
    help="Flag catastrophic photo-z outliers, and test whether the framework matters.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        from pzbench.backends.pool.provenance import get_commit

        suffix = f" (commit {commit_hash})" if (commit_hash := get_commit()) else ""
        print(f"pzbench {version('pzbench')}{suffix}")
        raise typer.Exit


_VERSION_OPTION = typer.Option(
    "--version", help="Print the version and commit.", callback=_print_version
)


@app.callback()
def _define_global_options(version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    pass


def _add_error_handling(command: Callable[..., None]) -> Callable[..., None]:
    """Inside Typer, which would turn a closed pipe or an early end of file into exit code 1."""

    @wraps(command)
    def run_command(**options: object) -> None:
        with handle_failures():
            try:
                command(**options)
            except typer.Exit as exit_request:
                sys.exit(exit_request.exit_code)
            except (InputError, WorkerError) as error:
                error.args = (convert_parameters_to_options(str(error), app),)
                raise

    return run_command


_STUDY_COMMANDS = study.run, study.parity, compare.compare, compare.report, tune.tune, bench.bench
for command in (
    *_STUDY_COMMANDS,
    survey.fit,
    survey.calibrate,
    survey.flag,
    survey.evaluate,
    study.mock,
):
    app.command()(_add_error_handling(command))


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    log_info(f"Warning: {convert_parameters_to_options(str(message), app)}")


def run_app() -> None:
    warnings.showwarning = _print_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    app()
