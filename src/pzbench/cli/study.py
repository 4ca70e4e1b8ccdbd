"""The commands that run a study, check parity and simulate a catalog."""

import shlex
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from pzbench.cli import options
from pzbench.common.errors import InputError
from pzbench.common.terminal import log_info


def run(
    backend: Annotated[
        str, Option(metavar="torch,tf,jax,numpy", help="One or more frameworks to train in.")
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The study's directory.", show_default="runs/STUDY")
    ] = None,
    spec: options.SpecName = "quick",
    settings: options.Settings = None,
    grid: options.Grid = None,
    catalog: options.CatalogNames = None,
    bands: options.Bands = None,
    redshift: options.Redshift = None,
    photoz: options.Photoz = None,
    fluxes: options.Fluxes = False,
    preset: options.Preset = None,
    seeds: Annotated[int | None, Option(help="How many seeds to train.", metavar="N")] = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    workers: options.Workers = None,
    stack: Annotated[
        int | None, Option(min=1, help="Seeds that one worker trains at once.")
    ] = None,
    parity: Annotated[bool, Option(help="Check parity before training.")] = True,
    pool_configurations: options.PoolConfigurations = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a spec's seeds, or a grid of specs, resuming where it stopped; print the verdict."""
    from pzbench.benchmarks.study.sweep import ParityError
    from pzbench.benchmarks.verdict import summary
    from pzbench.comparisons import compare_studies
    from pzbench.studies import run_study

    try:
        study = run_study(
            spec,
            backend=backend,
            out=out,
            settings=options.parse_spec_overrides(settings),
            grid=options.parse_grid(grid),
            seeds=seeds,
            catalog=options.unpack_single_catalog(catalog),
            bands=bands,
            redshift=redshift,
            photoz=photoz,
            fluxes=fluxes,
            preset=preset,
            device=device,
            scheduler=scheduler,
            workers=workers,
            stack=stack,
            parity=parity,
            pool_configurations=pool_configurations,
            overwrite=overwrite,
        )
    except ParityError as error:
        print("\n\n".join(map(summary.summarise_parity, error.parities)))
        raise Exit(1) from None
    # A grid's cells are meant to differ, so the verdict is on the frameworks within each cell.
    result = compare_studies(study, within_studies=True, pool_configurations=pool_configurations)
    print(summary.summarise_comparison(result))
    arguments = shlex.quote(str(study.path))
    if pool_configurations:
        arguments += " --pool-configurations"
    if grid:
        log_info(f"Cell against cell: pzbench compare {arguments}")
        arguments += " --within-studies"
    log_info(
        f"Every test: pzbench compare {arguments}\nTables and figures: pzbench report {arguments}"
    )
    raise Exit(int(result.failed))


def parity(
    backend: options.Backend,
    spec: options.SpecName = "paper",
    settings: options.Settings = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Check a framework's training loops against the float64 NumPy reference."""
    from pzbench.backends import REFERENCE
    from pzbench.benchmarks.study.parity import check_backend
    from pzbench.benchmarks.verdict.summary import summarise_parity
    from pzbench.common.spec_files import load_spec

    if backend == REFERENCE:
        raise InputError(f"{REFERENCE} is the reference itself. Choose torch, tf or jax.")
    parity_report = check_backend(
        backend, load_spec(spec, options.parse_spec_overrides(settings, device=device))
    )
    if json:
        options.print_json(parity_report)
    else:
        print(summarise_parity(parity_report))
    raise Exit(int(not parity_report.passed))


def mock(
    rows: Annotated[int, Option(min=1, metavar="N", help="Galaxies to simulate.")],
    out: Annotated[Path, Option(metavar="FILE", help=".parquet, .fits, .hdf5, .csv or .ecsv")],
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Another seed, other galaxies.")] = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a simulated catalog that resembles COSMOS."""
    from pzbench.common.galaxies.mock import generate_mock_batches
    from pzbench.common.tables import open_writer
    from pzbench.common.terminal import show_progress

    batches, written_count = generate_mock_batches(rows, seed), 0
    first_batch = next(batches)
    with (
        open_writer(out, first_batch.schema, (), overwrite) as write,
        show_progress("mock") as progress,
    ):
        for batch in chain([first_batch], batches):
            write(batch)
            written_count += len(batch)
            progress(written_count / rows)
    log_info(f"Wrote {rows:,} simulated galaxies to {out}")
