"""A fitted model, and what users do with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack

import pyarrow as pa

from pzbench.adapters import lazy_tables
from pzbench.adapters.ensembles import AncillaryColumns, build_catalog_ensemble, configure_qp_output
from pzbench.adapters.flag_files import write_flag_files
from pzbench.adapters.frames import convert_to_input_type
from pzbench.arguments import BinEdges, parse_bin_edges, parse_fraction
from pzbench.common.errors import InputError
from pzbench.common.files import write_bytes
from pzbench.common.galaxies.catalog_input import CatalogInput, NameList, SentinelList, parse_names
from pzbench.common.methods.predictor import Predictor
from pzbench.common.outputs import OutputPolicy
from pzbench.common.tables import Source
from pzbench.common.tables.writers.registry import check_column_count
from pzbench.common.terminal import ProgressCallback, ignore_progress
from pzbench.survey import model_file
from pzbench.survey.evaluation import evaluator
from pzbench.survey.evaluation.accumulator import Evaluation
from pzbench.survey.inference.flag_stream import FlagStream, get_status_counts
from pzbench.survey.inference.flagging import FlagJob, adapt_to_external_photoz
from pzbench.survey.inference.labelled_catalog import read_labelled_catalog
from pzbench.survey.inference.output_options import OutputOptions
from pzbench.survey.inference.provenance import build_provenance, read_checksum
from pzbench.survey.model_file import HeldOut, ModelCard


class _ColumnOptions(TypedDict, total=False):
    """The keyword arguments that tell a fitted model how to read a catalog."""

    id: str | None
    bands: NameList
    errors: NameList
    extra: NameList
    photoz: str | None
    photoz_file: Any
    photoz_id: str | None
    not_detected: SentinelList
    not_observed: SentinelList


def load(path: str | PathLike[str]) -> "Model":
    """Open a model file. This needs no deep-learning framework.

    Args:
        path: A file that `Model.save` or `pzbench fit` wrote, in this release or an earlier one.

    Returns:
        The `Model`.

    Raises:
        InputError: If the file is missing, damaged, not a pzbench model, or of a newer format.
    """
    card, predictor, held_out = model_file.read_model(Path(path))
    with Path(path).open("rb") as file:
        checksum = read_checksum(file)
    return Model(card, predictor, held_out, Path(path).absolute(), file_checksum=checksum)


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A trained and calibrated flagger of catastrophic outliers (COs). It is immutable.

    Get one from `pzbench.fit` or `pzbench.load`, and not from the constructor.

    Attributes:
        card: Everything but the weights: the spec, calibration, promise and held-out performance.
        path: The file that it was loaded from, or None.
    """

    card: ModelCard
    predictor: Predictor
    held_out: HeldOut = None  # what `calibrate` needs of the rows that it did not train on
    path: Path | None = None
    fitted_from: Sequence[Path] = ()  # the files that `fit` and `calibrate` read
    file_checksum: str | None = None  # as read by `load`, since saving upgrades an older format

    def __repr__(self) -> str:
        spec = self.card.spec
        return f"<pzbench.Model: {spec.method}, bands {spec.catalog.bands}>"

    @property
    def threshold(self) -> float:
        """The `co_score` above which a galaxy is flagged; with bins, the highest of theirs."""
        return self.card.score_threshold

    @cached_property
    def checksum(self) -> str:
        """The SHA-256 in the model file's header, which outputs record as `MODELSHA`."""
        return self.file_checksum or read_checksum(
            BytesIO(model_file.serialize_model(self.card, self.predictor, self.held_out))
        )

    @property
    def protected_paths(self) -> list[Path]:
        """The files that the model was fitted or loaded from, which no flags may replace."""
        return [*self.fitted_from, *filter(None, [self.path])]

    def summary(self) -> str:
        """Describe the training catalog, and the model's performance on held-out rows.

        Returns:
            The text that `pzbench fit` prints.
        """
        from pzbench.survey.evaluation.text_summary import describe_model

        return describe_model(self.card)

    def save(
        self,
        path: str | PathLike[str],
        *,
        overwrite: bool = False,
        allow_training_rows: bool = False,
    ) -> None:
        """Write the model as one safetensors file, in the current format.

        Args:
            path: The file to write. It may replace a pzbench model.
            overwrite: Also replace any other file, unless the model was fitted from it.
            allow_training_rows: Write the model even if it holds training galaxies, as the SVM's
                support vectors are.

        Raises:
            InputError: If `path` cannot be written or may not be replaced, or if the file would
                hold training galaxies without `allow_training_rows`.
        """
        if not allow_training_rows:
            model_file.require_no_training_rows(self.card.spec)
        OutputPolicy(self.fitted_from, overwrite).check_file(Path(path), model_file.is_model_file)
        write_bytes(
            Path(path), model_file.serialize_model(self.card, self.predictor, self.held_out)
        )

    def flag(
        self,
        table: Any,
        *,
        keep: NameList = None,
        pdf: bool = False,
        qp: bool = False,
        accept_shift: bool = False,
        **columns: Unpack[_ColumnOptions],
    ) -> Any:
        """Score every galaxy of a catalog, in memory or lazily.

        Args:
            table: A pandas, astropy, Arrow or Dask table, an LSDB catalog, a dict of arrays, or
                one or more paths. It is not modified.
            keep: Input columns to copy to the result.
            pdf: Add p(z), as one column per redshift bin.
            qp: Return a `qp.Ensemble` of p(z), with the columns as its ancillary data.
            accept_shift: Skip the check of the whole catalog, and so void the model's promise.
            **columns: The column options, where they differ from the training catalog's: `id`,
                `bands`, `errors`, `extra`, `photoz`, `photoz_file`, `photoz_id`, `not_detected`
                and `not_observed`. Each has the meaning that it has in `pzbench.fit`.

        Returns:
            One row per input row, with the ID, `keep`, `z_phot`, `co_score`, `co_flag`, `weight`
            and `status`. The type is that of `table`, and paths give an Arrow table. A Dask or
            LSDB result is lazy, so the whole catalog is not checked: call `check` for that.

        Raises:
            InputError: If an argument or a column is invalid, or if the catalog seems
                miscalibrated or breaks the model's promise without `accept_shift`.
        """
        catalog = _build_catalog_input(table, columns)
        options = OutputOptions(parse_names(keep), pdf)
        if lazy_tables.is_lazy(table):
            if qp:
                raise InputError("A qp.Ensemble cannot be lazy. Give table.compute() instead.")
            job, table = lazy_tables.prepare_job(self.card, self.predictor, catalog, options)
            provenance = build_provenance(job.card, self.checksum, accept_shift, unchecked=True)
            return lazy_tables.flag_table(job, table, provenance)
        job, source = self._prepare_job(catalog, options, qp)
        stream = FlagStream(job, source, accept_shift)
        provenance = build_provenance(job.card, self.checksum, accept_shift)
        if qp:
            flags = pa.concat_batches(list(stream.iter_batches_with_ids()))
            return build_catalog_ensemble(
                AncillaryColumns.from_job(job, source).select_columns(flags), provenance
            )
        return convert_to_input_type(
            table, pa.Table.from_batches(stream.iter_batches()), provenance
        )

    def check(
        self, table: Any, *, keep: NameList = None, **columns: Unpack[_ColumnOptions]
    ) -> dict[str, int]:
        """Check a whole catalog for miscalibration and covariate shift, as `flag` does.

        Args:
            table: Any catalog that `flag` takes. A lazy one is read now.
            keep: Further columns that must exist, as in `flag`.
            **columns: The column options, as in `flag`.

        Returns:
            The number of rows with each status, and under "flagged" the number flagged.

        Raises:
            InputError: If an argument or a column is invalid, or if the catalog seems
                miscalibrated or breaks the model's promise.
        """
        catalog, options = _build_catalog_input(table, columns), OutputOptions(parse_names(keep))
        if lazy_tables.is_lazy(table):
            job, table = lazy_tables.prepare_job(self.card, self.predictor, catalog, options)
            statistics = lazy_tables.compute_statistics(job, table)
            job.check_catalog("the table", statistics)
            return get_status_counts(statistics)
        stream = FlagStream(*self._prepare_job(catalog, options))
        for _ in stream.iter_batches():
            pass
        return get_status_counts(stream.statistics)

    def flag_file(
        self,
        catalog: str | PathLike[str] | Sequence[str | PathLike[str]] | CatalogInput,
        out: str | PathLike[str] | None = None,
        *,
        qp: str | PathLike[str] | None = None,
        keep: NameList = None,
        pdf: bool = False,
        overwrite: bool = False,
        accept_shift: bool = False,
        scheduler: str | None = None,
        progress: ProgressCallback = ignore_progress,
        **columns: Unpack[_ColumnOptions],
    ) -> dict[str, int]:
        """Stream the flags of a catalog of any size into a table file, a qp file or both.

        Args:
            catalog: One or more paths, which are read as one catalog.
            out: The table to write: .parquet, .fits, .hdf5, .csv or .ecsv. If the catalog has no
                ID column, its column `row` is the row index.
            qp: The qp file to write, with the suffix .hdf5.
            keep: Input columns to copy to the outputs.
            pdf: Add p(z) to `out`, as one column per redshift bin.
            overwrite: Also replace a file that pzbench did not write, unless it is an input.
            accept_shift: Skip the check of the whole catalog, and so void the model's promise.
            scheduler: The address of a Dask cluster, which then runs one task per file.
            progress: Called after each batch with the fraction of the rows that is done.
            **columns: The column options, as in `flag`.

        Returns:
            The number of rows with each status, and under "flagged" the number flagged.

        Raises:
            InputError: As in `flag`, or if an output cannot be written or may not be replaced.
                No file is then changed.
        """
        table_path, qp_path = Path(out) if out else None, Path(qp) if qp else None
        if not (table_path or qp_path):
            raise InputError("No output is set. Give `out`, `qp` or both.")
        if table_path and qp_path and table_path.resolve() == qp_path.resolve():
            raise InputError(f"`out` and `qp` name the same file, {out}. Give each its own.")
        catalog = _build_catalog_input(catalog, columns)
        if scheduler is not None:
            catalog.require_no_photoz_file("`scheduler`")
        options = OutputOptions(parse_names(keep), pdf)
        is_typed = bool(qp_path or (table_path and table_path.suffix.lower() != ".csv"))
        job, source = self._prepare_job(catalog, options, bool(qp_path), is_typed)
        if table_path:
            check_column_count(table_path, job.column_count)
        stream = FlagStream(job, source, accept_shift, scheduler)
        write_flag_files(
            stream,
            table_path,
            qp_path,
            input_paths=[*catalog.list_paths(source), *self.protected_paths],
            overwrite=overwrite,
            provenance=build_provenance(job.card, self.checksum, accept_shift),
            progress=progress,
        )
        return get_status_counts(stream.statistics)

    def evaluate(
        self,
        table: Any,
        *,
        redshift: str | None = None,
        preset: str | None = None,
        bins: BinEdges = None,
        magnitude: str | None = None,
        accept_shift: bool = False,
        **columns: Unpack[_ColumnOptions],
    ) -> Evaluation:
        """Measure the model on galaxies with known redshifts.

        Args:
            table: A pandas, astropy or Arrow table, a dict of arrays, or one or more paths.
            redshift: Column of true redshifts; by default the training catalog's.
            preset: The preset whose quality cuts to apply.
            bins: The edges of up to 50 tomographic bins of `z_phot`; by default the promise's.
            magnitude: The band by which to bin the flag rates; by default the middle one.
            accept_shift: Continue even if the catalog seems miscalibrated.
            **columns: The column options, as in `flag`.

        Returns:
            A pydantic model with the fields of `pzbench evaluate --json`. Its `metrics` maps
            each metric's name to a `value` and a 95% confidence `interval`. Other fields are
            `by_redshift`, `by_magnitude`, `by_photoz`, `reliability`, `pdf_quality`,
            `tomography`, `limit_check` and `provenance`.

        Raises:
            InputError: If an argument or a column is invalid, if no row is usable, or if the
                catalog seems miscalibrated without `accept_shift`.
        """
        catalog = _build_catalog_input(table, columns, redshift=redshift, preset=preset)
        edges = parse_bin_edges(bins)
        source, catalog = catalog.open(self.card.spec.catalog)
        card, predictor = adapt_to_external_photoz(self.card, self.predictor, catalog.photoz)
        band = magnitude and source.resolve_column(magnitude)
        # Without a name here, the catalog is freed as soon as `evaluate_model` is done with it.
        evaluation = evaluator.evaluate_model(
            card, predictor, read_labelled_catalog(card, source, catalog), band, accept_shift, edges
        )
        provenance = build_provenance(card, self.checksum, accept_shift)
        return evaluation.model_copy(update={"provenance": provenance})

    def calibrate(
        self,
        follow_up: Any = None,
        *,
        target: Any = None,
        target_photoz_file: Any = None,
        max_no_loss: float | str | None = None,
        max_co_rate: float | str | None = None,
        bins: BinEdges = None,
        confidence: float | str | None = None,
        threshold: float | str | None = None,
        redshift: str | None = None,
        accept_shift: bool = False,
        **columns: Unpack[_ColumnOptions],
    ) -> "Model":
        """Set a new calibration and threshold, without training the networks again.

        Without a new limit or `threshold`, the model's own limit is applied again. Without any
        argument, the threshold is unchanged and only the format is upgraded.

        Args:
            follow_up: A representative sample with redshifts, which had no part in training. By
                default, the model's summary of its held-out rows is used.
            target: The catalog to be flagged. The calibration rows are weighted to resemble it.
                If it is noisier than the training catalog, no threshold is raised.
            target_photoz_file: The photo-z file of `target`.
            max_no_loss: Flag at most this fraction of the non-outliers, such as 0.01 or "1%".
            max_co_rate: Leave at most this fraction of COs among the galaxies kept.
            bins: The edges of up to 50 tomographic bins of `z_phot`. `max_co_rate` then holds in
                each bin, and galaxies outside the bins are flagged. A new limit has no bins unless
                they are given again.
            confidence: The confidence level of the limit; by default the model's, or else 95%.
            threshold: Flag above this `co_score`, with no limit.
            redshift: Column of true redshifts in `follow_up`; by default the training catalog's.
            accept_shift: Continue even if `follow_up` or `target` seems miscalibrated.
            **columns: The column options of both catalogs, as in `flag`. `photoz_file` applies
                to `follow_up` alone.

        Returns:
            A new `Model` with the same networks.

        Raises:
            InputError: If the arguments conflict, if a catalog is invalid, if `follow_up` overlaps
                the training set, if there are too few rows to test the limit, or if the photometry
                of `target` differs enough to need `pzbench.fit(target=...)`.
        """
        from pzbench import recalibration

        follow_up = _build_catalog_input(follow_up, columns, role="follow_up", redshift=redshift)
        target = replace(follow_up, role="target", table=target, photoz_file=target_photoz_file)
        constraint = recalibration.choose_risk_constraint(
            self.card,
            max_no_loss,
            max_co_rate,
            confidence,
            bins,
            has_threshold=threshold is not None,
        )
        recalibration.require_same_photoz_source(self.card, follow_up)
        input_paths = [*self.protected_paths, *follow_up.list_paths(), *target.list_paths()]

        arguments = (
            follow_up.table,
            target.table,
            max_no_loss,
            max_co_rate,
            confidence,
            threshold,
            bins,
        )
        has_arguments = any(argument is not None for argument in arguments)
        if has_arguments or recalibration.has_invalid_guarantee(self.card, self.held_out):
            card, summary = recalibration.recalibrate_card(
                self.card,
                self.predictor,
                self.held_out,
                follow_up=follow_up,
                target=target,
                constraint=constraint,
                threshold=None if threshold is None else parse_fraction(threshold, "`threshold`"),
                accept_shift=accept_shift,
            )
        else:
            card = model_file.upgrade_card(self.card)
            summary = model_file.summarize_held_out(self.held_out)
        return Model(card, self.predictor, summary, fitted_from=input_paths)

    def _prepare_job(
        self, catalog: CatalogInput, options: OutputOptions, qp: bool = False, typed: bool = True
    ) -> tuple[FlagJob, Source]:
        source, catalog = catalog.open(self.card.spec.catalog)
        if qp:
            catalog, options = configure_qp_output(source, catalog, options)
        job = FlagJob.from_source(self.card, self.predictor, source, catalog, options, typed)
        return job, source


def _build_catalog_input(
    table: object, columns: Mapping[str, object], **options: object
) -> CatalogInput:
    """`columns` are the user's keyword arguments, which Python does not validate."""
    if unknown := columns.keys() - _ColumnOptions.__optional_keys__:
        raise TypeError(
            f"Unexpected keyword argument {min(unknown)!r}. The column options are "
            f"{', '.join(_ColumnOptions.__annotations__)}."
        )
    return CatalogInput.from_options(table, **columns, **options)
