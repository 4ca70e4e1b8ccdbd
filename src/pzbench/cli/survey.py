"""Commands for a user's own catalogs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pzbench.arguments import DEFAULT_CONFIDENCE
from pzbench.cli import options
from pzbench.common.errors import InputError
from pzbench.common.terminal import escape_unprintable, log_info, show_progress

if TYPE_CHECKING:
    from pzbench.common.outputs import OutputPolicy

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file that `fit` wrote.")]
Catalogs = Annotated[list[str], Argument(metavar="CATALOG...", help="Files, read as one catalog.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw the scores' reliability plot.")]
NewModel = Annotated[Path, Option(metavar="MODEL", help="The model file to write.")]
MaxNoLoss = Annotated[
    str | None, Option(metavar="FRACTION", help="Flag at most this fraction of NOs, e.g. 1%.")
]
MaxCoRate = Annotated[
    str | None, Option(metavar="FRACTION", help="Leave at most this fraction of COs, e.g. 0.1%.")
]
PromiseBins = Annotated[
    str | None,
    Option(metavar="Z0,Z1,...", help="Edges of bins of z_phot, to keep --max-co-rate in each."),
]
Confidence = Annotated[
    str | None, Option(metavar="FRACTION", help="The limit's confidence level.", show_default="95%")
]
Target = Annotated[
    list[str] | None,
    Option(metavar="CATALOG", help="The catalog to be flagged, to adapt the model to."),
]
TargetPhotozFile = Annotated[
    list[str] | None, Option(metavar="FILE", help="The photo-z file of --target.")
]
AcceptShift = Annotated[
    bool,
    Option(
        "--accept-shift",
        help="Continue with a catalog that would be refused as unlike the training set.",
    ),
]
AllowTrainingRows = Annotated[
    bool,
    Option(
        "--allow-training-rows",
        help="Write a model that holds training galaxies, as the SVM's support vectors are.",
    ),
]


def fit(
    catalog: Catalogs,
    out: NewModel,
    bands: options.Bands = None,
    redshift: options.Redshift = None,
    photoz: options.Photoz = None,
    photoz_file: options.PhotozFile = None,
    photoz_id: options.PhotozId = None,
    fluxes: options.Fluxes = False,
    errors: options.Errors = None,
    extra: options.Extra = None,
    not_detected: options.NotDetected = None,
    not_observed: options.NotObserved = None,
    id: options.Id = None,
    preset: options.Preset = None,
    method: Annotated[
        str | None,
        Option(metavar="NAME", help="The flagger, such as paper.", show_default="density"),
    ] = None,
    max_no_loss: MaxNoLoss = None,
    max_co_rate: MaxCoRate = None,
    bins: PromiseBins = None,
    confidence: Confidence = None,
    calibration: Annotated[
        list[str] | None, Option(metavar="CATALOG", help="A representative follow-up sample.")
    ] = None,
    calibration_photoz_file: Annotated[
        list[str] | None, Option(metavar="FILE", help="The photo-z file of --calibration.")
    ] = None,
    target: Target = None,
    target_photoz_file: TargetPhotozFile = None,
    accept_shift: AcceptShift = False,
    backend: Annotated[
        str | None, Option(metavar="torch|tf|jax|numpy", show_default="the fastest installed")
    ] = None,
    device: options.Device = None,
    spec: Annotated[Path | None, Option(metavar="FILE.toml", help="A spec to start from.")] = None,
    settings: options.Settings = None,
    plot: Plot = None,
    allow_training_rows: AllowTrainingRows = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model on galaxies with redshifts, and print its held-out performance."""
    from pzbench import fitting
    from pzbench.common.files import write_files_atomically
    from pzbench.common.galaxies.catalog_input import CatalogInput
    from pzbench.common.outputs import OutputPolicy
    from pzbench.survey.model_file import is_model_file, require_no_training_rows

    training_input = CatalogInput.from_options(
        options.unpack_single_catalog(catalog),
        role="training",
        preset=preset,
        fluxes=fluxes,
        redshift=redshift,
        bands=bands,
        errors=errors,
        extra=extra,
        not_detected=not_detected,
        not_observed=not_observed,
        id=id,
        photoz=photoz,
        photoz_file=photoz_file,
        photoz_id=photoz_id,
    )
    calibration_input, target_input = fitting.build_secondary_inputs(
        calibration, calibration_photoz_file, target, target_photoz_file, photoz_id
    )
    spec_file = str(spec) if spec else None
    catalog_inputs = training_input, calibration_input, target_input
    output_policy = OutputPolicy(fitting.list_input_paths(catalog_inputs, spec_file), overwrite)
    output_policy.check_file(out, is_model_file)
    if plot and plot.resolve() == out.resolve():
        raise InputError("--plot and --out name the same file. Give each its own.")
    _check_plot_and_report(output_policy, plot)
    model = fitting.fit(
        training_input,
        calibration=calibration_input,
        target=target_input,
        method=method,
        max_no_loss=max_no_loss,
        max_co_rate=max_co_rate,
        bins=bins,
        confidence=confidence or DEFAULT_CONFIDENCE,
        accept_shift=accept_shift,
        backend=backend,
        device=device,
        spec=spec_file,
        settings=options.parse_spec_overrides(settings),
        check_spec=None if allow_training_rows else require_no_training_rows,
    )
    model.save(out, overwrite=overwrite, allow_training_rows=allow_training_rows)
    print(model.summary())
    log_info(f"Wrote {out}")
    if plot and model.card.performance:
        from pzbench.cli.evaluation_files import render_reliability_plot
        from pzbench.survey.inference.provenance import build_provenance

        _check_plot_and_report(
            output_policy, plot
        )  # again: a file may have appeared during training
        provenance = build_provenance(model.card, model.checksum, accept_shift, unchecked=True)
        write_files_atomically(
            {plot: render_reliability_plot(model.card.performance, provenance, plot)}
        )


def calibrate(
    model: ModelFile,
    out: NewModel,
    catalog: Annotated[
        list[str] | None,
        Argument(metavar="[CATALOG...]", help="A representative follow-up sample, with redshifts."),
    ] = None,
    target: Target = None,
    target_photoz_file: TargetPhotozFile = None,
    max_no_loss: MaxNoLoss = None,
    max_co_rate: MaxCoRate = None,
    bins: PromiseBins = None,
    confidence: Confidence = None,
    threshold: Annotated[
        str | None,
        Option(metavar="FRACTION", help="Flag above this co_score, and promise nothing."),
    ] = None,
    redshift: options.Redshift = None,
    bands: options.Bands = None,
    errors: options.Errors = None,
    extra: options.Extra = None,
    not_detected: options.NotDetected = None,
    not_observed: options.NotObserved = None,
    photoz: options.Photoz = None,
    photoz_file: options.PhotozFile = None,
    photoz_id: options.PhotozId = None,
    id: options.Id = None,
    accept_shift: AcceptShift = False,
    allow_training_rows: AllowTrainingRows = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Give a model a new calibration, threshold or promise, without training it again."""
    from pzbench.common.galaxies.catalog_input import CatalogInput
    from pzbench.model import load

    follow_up = CatalogInput.from_options(
        catalog or None,
        role="follow_up",
        redshift=redshift,
        bands=bands,
        errors=errors,
        extra=extra,
        not_detected=not_detected,
        not_observed=not_observed,
        id=id,
        photoz=photoz,
        photoz_file=photoz_file,
        photoz_id=photoz_id,
    )
    new_model = load(model).calibrate(
        follow_up,
        target=target,
        target_photoz_file=target_photoz_file,
        max_no_loss=max_no_loss,
        max_co_rate=max_co_rate,
        bins=bins,
        confidence=confidence,
        threshold=threshold,
        accept_shift=accept_shift,
    )
    new_model.save(out, overwrite=overwrite, allow_training_rows=allow_training_rows)
    print(new_model.summary())
    log_info(f"Wrote {out}")


def flag(
    model: ModelFile,
    catalog: Catalogs,
    out: Annotated[
        Path | None, Option(metavar="FILE", help=".parquet, .fits, .hdf5, .csv or .ecsv")
    ] = None,
    qp: Annotated[
        Path | None, Option(metavar="FILE.hdf5", help="Write p(z) and the flags as a qp file.")
    ] = None,
    id: options.Id = None,
    keep: Annotated[str | None, Option(metavar="A,B,...", help="Columns to copy.")] = None,
    bands: options.Bands = None,
    errors: options.Errors = None,
    extra: options.Extra = None,
    not_detected: options.NotDetected = None,
    not_observed: options.NotObserved = None,
    photoz: options.Photoz = None,
    photoz_file: options.PhotozFile = None,
    photoz_id: options.PhotozId = None,
    pdf: Annotated[bool, Option("--pdf", help="Also write p(z), a column per bin.")] = False,
    accept_shift: AcceptShift = False,
    scheduler: options.Scheduler = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Score every galaxy of a catalog of any size."""
    from pzbench.common.galaxies.catalog import format_exclusion_counts
    from pzbench.common.galaxies.catalog_input import CatalogInput
    from pzbench.model import load

    catalog_input = CatalogInput.from_options(
        catalog,
        bands=bands,
        errors=errors,
        extra=extra,
        not_detected=not_detected,
        not_observed=not_observed,
        id=id,
        photoz=photoz,
        photoz_file=photoz_file,
        photoz_id=photoz_id,
    )
    loaded_model = load(model)
    with show_progress("flag") as progress:
        counts = loaded_model.flag_file(
            catalog_input,
            out,
            qp=qp,
            keep=keep,
            pdf=pdf,
            overwrite=overwrite,
            accept_shift=accept_shift,
            scheduler=scheduler or None,
            progress=progress,
        )
    flagged_count = counts.pop("flagged")
    row_count = sum(counts.values())
    statuses = format_exclusion_counts({status: count for status, count in counts.items() if count})
    output_names = " and ".join(str(path) for path in (out, qp) if path)
    print(
        escape_unprintable(
            f"{output_names}: {row_count:,} rows, {flagged_count:,} flagged ({statuses})"
        )
    )
    if counts["unsupported"] > row_count / 5:
        log_info(
            "Warning: over a fifth of the galaxies are unlike the training set, and have no flag. "
            "That is usual for a deeper catalog. If this one is not, check its columns."
        )
    if accept_shift and loaded_model.card.limit:
        log_info("With --accept-shift, nothing is promised for this catalog.")


def evaluate(
    model: ModelFile,
    catalog: Catalogs,
    redshift: options.Redshift = None,
    bands: options.Bands = None,
    errors: options.Errors = None,
    extra: options.Extra = None,
    not_detected: options.NotDetected = None,
    not_observed: options.NotObserved = None,
    photoz: options.Photoz = None,
    photoz_file: options.PhotozFile = None,
    photoz_id: options.PhotozId = None,
    id: options.Id = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="Apply this preset's cuts.")] = None,
    bins: Annotated[
        str | None,
        Option(
            metavar="Z0,Z1,...", help="Edges of tomographic bins of z_phot, to measure n(z) in."
        ),
    ] = None,
    magnitude: Annotated[
        str | None,
        Option(metavar="BAND", help="The band to bin by.", show_default="the middle one"),
    ] = None,
    plot: Plot = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a page with tables and figures.")
    ] = None,
    accept_shift: AcceptShift = False,
    json: options.Json = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Score a model on galaxies with redshifts, and show what its cut does to the sample."""
    from pzbench.common.files import write_files_atomically
    from pzbench.common.galaxies.catalog_input import CatalogInput
    from pzbench.common.outputs import OutputPolicy
    from pzbench.model import load
    from pzbench.survey.evaluation.text_summary import describe_performance

    catalog_input = CatalogInput.from_options(
        catalog,
        preset=preset,
        redshift=redshift,
        bands=bands,
        errors=errors,
        extra=extra,
        not_detected=not_detected,
        not_observed=not_observed,
        id=id,
        photoz=photoz,
        photoz_file=photoz_file,
        photoz_id=photoz_id,
    )
    if plot or report:
        _check_plot_and_report(
            OutputPolicy([model, *catalog_input.list_paths()], overwrite), plot, report
        )
    loaded_model = load(model)
    evaluation = loaded_model.evaluate(
        catalog_input, bins=bins, magnitude=magnitude, accept_shift=accept_shift
    )
    if json:
        options.print_json(evaluation)
    else:
        print(describe_performance(evaluation, loaded_model.card.spec.outliers))
    if not (plot or report):
        return
    from pzbench.cli.evaluation_files import render_reliability_plot, render_report

    contents = {}
    if plot:
        contents[plot] = render_reliability_plot(evaluation, evaluation.provenance, plot)
    if report:
        contents[report] = render_report(model.name, loaded_model.card, evaluation)
    write_files_atomically(contents)
    if report:
        log_info(f"Wrote {report}")


def _check_plot_and_report(
    output_policy: "OutputPolicy", plot: Path | None, report: Path | None = None
) -> None:
    if not (plot or report):
        return
    from pzbench.common.report import figures, ownership

    if plot:
        figures.check_figure_suffix(plot)
        output_policy.check_file(plot, ownership.is_pzbench_figure)
    if report:
        if report.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"The report is a web page, so {report} should end in .html.")
        output_policy.check_file(report, ownership.is_pzbench_page)
