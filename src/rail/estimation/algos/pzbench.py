"""pzbench as a pair of RAIL stages.

This is installed as `rail.estimation.algos.pzbench`. Its directories are namespaces shared by
RAIL's packages, so an `__init__.py` in any of them would hide the others. The stages are
defined here, and not imported, because ceci starts a stage by the name of its module.
"""
# RAIL's classes have no types here, as the checks also run without it.
# mypy: disable-error-code=misc

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np
import pyarrow as pa

try:
    import qp
    import tables_io
    from ceci.config import StageParameter
    from rail.core.common_params import SHARED_PARAMS
    from rail.core.data import DataHandle, ModelHandle, QPHandle, TableHandle
    from rail.estimation.estimator import CatEstimator
    from rail.estimation.informer import CatInformer
except ModuleNotFoundError as error:
    error.add_note("Install pzbench with its rail extra: pip install '.[rail]' in a clone.")
    raise

import os

from pzbench import InputError, Model, fit, load
from pzbench.adapters.ensembles import (
    OBJECT_ID,
    freeze_garbage_collector,
    require_numbers_or_text,
    to_ensemble,
)
from pzbench.adapters.imputed_pdfs import MeanPdfImputer
from pzbench.adapters.rail_chunks import (
    add_estimates,
    add_index_columns,
    concatenate_ensembles,
    encode_text_ids,
)
from pzbench.adapters.rail_files import check_input_storage, check_stage_output, is_qp_file
from pzbench.common.arrays import Array
from pzbench.common.galaxies.catalog_input import CatalogInput
from pzbench.common.tables import Source, open_catalog, to_filled_numpy
from pzbench.common.tables.readers.memory import unwrap_table
from pzbench.common.tables.writers.provenance import PROVENANCE_KEYS
from pzbench.survey.inference.flagging import FlagJob
from pzbench.survey.inference.output_options import OutputOptions
from pzbench.survey.inference.pdf_column import get_pdf_edges
from pzbench.survey.inference.provenance import build_provenance
from pzbench.survey.model_file import is_model_file, require_no_training_rows
from pzbench.survey.shift.shift_detection import CatalogStatistics

_COMMON_OPTIONS = {
    **dict.fromkeys(["bands", "err_bands", "nondetect_val", "nonobserved_val"], SHARED_PARAMS),
    "object_id_col": SHARED_PARAMS,
    "overwrite": StageParameter(bool, False, msg="Let the output replace any file but an input."),
}


def _is_set(config: Any, setting: str) -> bool:
    return bool(config[setting] != config.get(setting).default)


def _get_id_setting(config: Any, source: Source) -> str | None:
    """`id_col` or `object_id_col`: one that the user set, or else one that `source` has."""
    settings = [setting for setting in ("id_col", "object_id_col") if config[setting]]
    names = [config[setting] for setting in settings if _is_set(config, setting)]
    names += [config[setting] for setting in settings if config[setting] in source.columns]
    return next(iter(names), None)


@contextmanager
def _override_config(config: Any, **settings: Any) -> Iterator[None]:
    original = {name: config[name] for name in settings}
    try:
        for name, value in settings.items():
            config[name] = value
        yield
    finally:
        for name, value in original.items():
            config[name] = value


def _require_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise InputError("`model` must be the informer's result, or a file from `pzbench fit`.")
    return model


def _get_sentinel_options(config: Any) -> dict[str, Any]:
    """Among magnitudes, 99 and -99 mean this already, and a flux of 99 is a measurement."""
    return {
        "not_detected": None if config.nondetect_val == 99 else config.nondetect_val,
        "not_observed": None if config.nonobserved_val == -99 else config.nonobserved_val,
    }


class PzbenchModelHandle(ModelHandle):
    """A `pzbench.Model` in its safetensors file, where RAIL's own handle would use a pickle."""

    suffix, interactive_type = "safetensors", "pzbench.Model"
    allow_training_rows = False  # set by the informer, since RAIL calls `write` without arguments

    def write(self, **kwargs: Any) -> None:
        super().write(**{"allow_training_rows": self.allow_training_rows} | kwargs)

    @classmethod
    def _read(cls, path: str, **_: Any) -> Model:
        return load(path)

    @classmethod
    def _open(cls, path: str, **_: Any) -> Model:
        return load(path)

    @classmethod
    def _write(cls, data: Model, path: str, allow_training_rows: bool = False, **_: Any) -> None:
        data.save(path, allow_training_rows=allow_training_rows)


class PzbenchOutputHandle(QPHandle):
    """An ordinary qp file, whose p(z) are known to be normalised.

    `estimate` ends by reading its output. `qp.read` would normalise that twice over, in double
    precision, which takes longer than the estimates did and several times the memory.
    """

    @classmethod
    def _read(cls, path: str, **_: Any) -> Any:
        tables = tables_io.read(path, "numpyDict")
        tables["meta"] |= {"norm": [False], "warn": [False]}
        ensemble = qp.from_tables(tables, decode=True, ext="hdf5")
        with h5py.File(path) as file:
            keys = [key for key in PROVENANCE_KEYS if key in file.attrs]
            ensemble.provenance = {key: np.asarray(file.attrs[key]).item() for key in keys}
        return ensemble


class _InputCheckMixin:
    """Checks the input file before RAIL reads it, which `inform` and `estimate` do before `run`."""

    config: Any

    def set_data(self, tag: str, data: Any, path: str | None = None, do_read: bool = True) -> Any:
        if tag == "input":
            input_path = data.path if isinstance(data, DataHandle) else path
            check_input_storage(input_path, self.config.hdf5_groupname)
        return super().set_data(tag, data, path, do_read)

    def _check_input(self: Any) -> None:
        """For `run`, since a ceci pipeline never calls `set_data`."""
        handle = self.get_handle("input", allow_missing=True)
        check_input_storage(handle.path, self.config.hdf5_groupname)


class PzbenchInformer(_InputCheckMixin, CatInformer):
    """Fit a pzbench model, which gives p(z) and flags catastrophic outliers (COs).

    `inform(table)` returns a handle to the `pzbench.Model`. Besides RAIL's shared settings,
    `make_stage` takes those below.

    Args:
        fluxes: Whether the bands are fluxes.
        max_no_loss: Flag at most this fraction of the non-outliers, such as "1%".
        max_co_rate: Leave at most this fraction of COs among the galaxies kept.
        bins: The edges of tomographic bins of z_phot, as a list, to keep `max_co_rate` in each.
        confidence: The confidence level of that limit.
        target: The path of the catalog to be estimated, whose zero points, depth and population
            the model is adapted to, as by `pzbench.fit`.
        accept_shift: Continue even if `target` seems to have a faulty column.
        backend: "jax", "tf", "torch" or "numpy"; by default the fastest one installed.
        settings: Spec keys to override.
        allow_training_rows: Write the model even if it holds training galaxies.
        overwrite: Let the model replace any file but an input.

    Raises:
        InputError: As `pzbench.fit` and `Model.save` do. The checks of `Model.save` come before
            training.
    """

    name, interactive_function = "PzbenchInformer", "pzbench_informer"
    outputs: ClassVar = [("model", PzbenchModelHandle)]
    config_options: ClassVar = (
        CatInformer.config_options
        | _COMMON_OPTIONS
        | {
            "redshift_col": SHARED_PARAMS,
            "id_col": SHARED_PARAMS,
            "fluxes": StageParameter(bool, False, msg="The bands are fluxes, not magnitudes."),
            "max_no_loss": StageParameter(
                str, "", msg="Flag at most this fraction of the non-outliers."
            ),
            "max_co_rate": StageParameter(
                str, "", msg="Leave at most this fraction of COs unflagged."
            ),
            "bins": StageParameter(list, [], msg="Edges of z_phot bins, for max_co_rate in each."),
            "confidence": StageParameter(str, "95%", msg="The confidence level of that limit."),
            "target": StageParameter(str, "", msg="The path of the catalog to adapt the model to."),
            "accept_shift": StageParameter(
                bool, False, msg="Continue if the target seems to have a faulty column."
            ),
            "backend": StageParameter(
                str, "", msg="jax, tf, torch or numpy; by default the fastest."
            ),
            "settings": StageParameter(
                dict, {}, msg="Spec keys to change, as {density.epochs: 20}."
            ),
            "allow_training_rows": StageParameter(
                bool, False, msg="Write a model that holds training galaxies, as the SVM's does."
            ),
        }
    )

    def run(self) -> None:
        if self.rank > 0:  # Under MPI, the first process alone writes the model.
            return
        self._check_input()
        target = os.path.expandvars(self.config.target) or None
        check_stage_output(self, "model", is_model_file, CatalogInput(target).list_paths())
        config, table = self.config, self.get_data("input")
        if isinstance(table, Mapping):
            table = table.get(config.hdf5_groupname, table)
        may_hold_rows = config.allow_training_rows or config.output_mode == "return"
        self.model = fit(
            table,
            bands=config.bands,
            errors=config.err_bands,
            redshift=config.redshift_col,
            id=_get_id_setting(config, open_catalog(table)),
            fluxes=config.fluxes,
            **_get_sentinel_options(config),
            max_no_loss=config.max_no_loss or None,
            max_co_rate=config.max_co_rate or None,
            bins=config.bins or None,
            confidence=config.confidence,
            target=target,
            accept_shift=config.accept_shift,
            backend=config.backend or None,
            settings=config.settings,
            check_spec=None if may_hold_rows else require_no_training_rows,
        )
        self.log.info(self.model.summary())
        self.add_data("model", self.model)
        self.get_handle("model").allow_training_rows = config.allow_training_rows


class PzbenchEstimator(_InputCheckMixin, CatEstimator):
    """Give each galaxy a p(z), with its CO score, flag, weight and status as ancillary data.

    `estimate(table)` returns a handle to the `qp.Ensemble`. The columns, sentinel values and grid
    are the model's unless they are set. Besides RAIL's shared settings, `make_stage` takes those
    below.

    Args:
        model: The informer's result, a `pzbench.Model`, or the path of a model file.
        accept_shift: Skip the check of the whole catalog, and so void the model's promise.
        overwrite: Let the output replace any file but an input.

    Raises:
        InputError: As `Model.flag_file` does. No output is then left.
    """

    name, interactive_function = "PzbenchEstimator", "pzbench_estimator"
    inputs: ClassVar = [("model", PzbenchModelHandle), ("input", TableHandle)]
    outputs: ClassVar = [("output", PzbenchOutputHandle)]
    config_options: ClassVar = (
        CatEstimator.config_options
        | _COMMON_OPTIONS
        | {
            "zmax": StageParameter(float, np.inf, msg="The grid's end; by default the model's."),
            "accept_shift": StageParameter(
                bool, False, msg="Continue if the catalog as a whole is unlike the training set."
            ),
        }
    )

    def __init__(self, args: Any, **kwargs: Any) -> None:
        super().__init__(args, **kwargs)
        self._job: FlagJob | None = None
        self._partial_output: dict[tuple[int, int], Any] = {}
        self._is_running = False
        self._reset_totals()

    def run(self) -> None:
        self._reset_totals()
        model = _require_model(self.open_model(**self.config))
        self._check_input()
        check_stage_output(self, "output", is_qp_file, model.protected_paths)
        self._is_running = True
        try:
            with freeze_garbage_collector():  # RAIL collects after each chunk
                super().run()
        except BaseException:
            self._discard_output()
            raise
        finally:
            self._is_running = False

    def calculate_point_estimates(self, qp_dist: Any, grid: Any = None) -> Any:
        if not self.config.calculated_point_estimates:
            return qp_dist
        calculate = super().calculate_point_estimates
        return add_estimates(qp_dist, lambda ensemble: calculate(ensemble, grid))

    def _calculate_summary_stats(self, qp_dstn: Any) -> Any:
        return add_estimates(qp_dstn, super()._calculate_summary_stats)

    def _reset_totals(self) -> None:
        self._job, self._statistics, self._imputer = None, CatalogStatistics(), MeanPdfImputer()
        self._partial_output.clear()

    def _process_chunk(self, start: int, end: int, data: Any, first: bool) -> None:
        if self._is_running:
            self._estimate_chunk(start, end, data, first)
            return
        # `PZFactory.estimate_single_pz` bypasses `run`. Its table is a whole catalog, and it
        # returns the ensemble without ever completing an output file.
        self._reset_totals()
        with _override_config(self.config, output_mode="return"):
            self._estimate_chunk(start, end, data, first)
            self._finalize_run()

    def _estimate_chunk(self, start: int, end: int, data: Any, first: bool) -> None:
        if unwrap_table(data) is not data:  # RAIL then counts the group's columns as rows
            raise InputError(
                f"The columns are in the group {next(iter(data))!r}. Set `hdf5_groupname` to it."
            )
        data = add_index_columns(data)
        source, model = open_catalog(data), _require_model(self.model)
        if self._job is None:
            catalog = self._build_catalog_input(data, source, model)
            options = OutputOptions(pdf_column=True)
            self._job = FlagJob.from_source(model.card, model.predictor, source, catalog, options)
        batches = []
        for batch, statistics in self._job.stream_flags(source):
            batches.append(batch)
            self._statistics += statistics
        flags, id_column = pa.concat_batches(batches), self._job.columns.id
        require_numbers_or_text(flags, self._job.copied_columns)
        grid = self._build_grid(get_pdf_edges(flags.schema)[-1])
        ensemble = to_ensemble(flags.drop_columns(self._job.copied_columns), grid)
        self._imputer.add_chunk(start, ensemble)
        ids = to_filled_numpy(flags[id_column]) if id_column else np.arange(start, end)
        if self.config.output_mode != "return":
            # HDF5 takes no NumPy text, and the first chunk sets the types for all.
            ensemble.ancil["status"] = ensemble.ancil["status"].astype(bytes)
            if ids.dtype.kind == "U":
                ids = encode_text_ids(ids, data[id_column])
        ensemble.ancil[OBJECT_ID] = ids
        # RAIL copies these two to the ancillary data, and its classifiers read the ID from there.
        copied_columns = {self.config.id_col: ids} if id_column else {}
        if (redshift := self.config.redshift_col) in source.columns:
            copied_columns[redshift] = np.asarray(data[redshift])
        # RAIL evaluates modes and `zbest` on the grid of its settings, and not on the ensemble's.
        bins = ensemble.metadata["bins"].ravel()
        with _override_config(self.config, zmin=bins[0], zmax=bins[-1], nzbins=len(bins)):
            self._do_chunk_output(ensemble, start, end, first, data=copied_columns)

    def _finalize_run(self) -> None:
        """The catalog is checked here, once and as a whole, whatever the chunks and processes."""
        if self._job is None:
            raise InputError("The catalog has no rows. Check the input and hdf5_groupname.")
        accept_shift = self.config.accept_shift
        if not accept_shift:
            rank_statistics = (
                self.comm.allgather(self._statistics) if self.comm else [self._statistics]
            )
            self._job.check_catalog("the catalog", sum(rank_statistics, CatalogStatistics()))
        provenance = build_provenance(self._job.card, self.model.checksum, accept_shift)
        if self.config.output_mode == "return":
            chunks = [chunk for _, chunk in sorted(self._partial_output.items())]
            ensemble = concatenate_ensembles(chunks)
            ensemble.provenance = provenance
            self._imputer.fill_rows(ensemble.dist.pdfs)
            self._partial_output = {(0, ensemble.npdf): ensemble}
        else:
            file = self._output_handle.fileObj
            file.attrs.update(provenance)
            self._imputer.fill_rows(file["data/pdfs"], self.comm)
        super()._finalize_run()

    def _build_catalog_input(self, table: Any, source: Source, model: Model) -> CatalogInput:
        config, model_columns = self.config, model.card.spec.catalog

        def choose_columns(setting: str, model_names: list[str]) -> Any:
            """RAIL's default names apply only if the catalog lacks `model_names`."""
            has_model_names = {*model_names} <= {*source.columns}
            use_setting = model_names and (_is_set(config, setting) or not has_model_names)
            return config[setting] if use_setting else None

        return CatalogInput.from_options(
            table,
            id=_get_id_setting(config, source),
            bands=choose_columns("bands", model_columns.bands),
            errors=choose_columns("err_bands", model_columns.errors),
            **_get_sentinel_options(config),
        )

    def _build_grid(self, model_zmax: float) -> Array | None:
        """None for the model's own: RAIL's default grid would cut off a model beyond z = 3."""
        config = self.config
        is_default = config.zmax in (np.inf, CatEstimator.config_options["zmax"].default)
        if is_default and not (_is_set(config, "zmin") or _is_set(config, "nzbins")):
            return None
        zmax = config.zmax if _is_set(config, "zmax") else model_zmax
        if not config.zmin < zmax or config.nzbins < 3:
            raise InputError(
                "The grid needs `zmin` below `zmax`, and `nzbins` of 3 or more; got "
                f"{config.zmin}, {zmax} and {config.nzbins}."
            )
        return np.linspace(config.zmin, zmax, config.nzbins)

    def _discard_output(self) -> None:
        """Remove the partial file, so that the stage can be run again."""
        handle = self.data_store.pop(self.get_aliased_tag("output"), None)
        if handle is not None and handle.fileObj:
            handle.fileObj.close()
            Path(handle.path).unlink(missing_ok=True)
