"""`pzbench.fit`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from pzbench.arguments import DEFAULT_CONFIDENCE, BinEdges, drop_unset, parse_risk_constraint
from pzbench.backends import get_default_backend
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import Catalog, load_catalog, read_catalog
from pzbench.common.galaxies.catalog_input import CatalogInput, NameList, SentinelList
from pzbench.common.methods.registry import FLAGGERS, PHOTOZ_SOURCES, get_flagger
from pzbench.common.settings import SplitSpec
from pzbench.common.spec import Spec
from pzbench.common.spec_files import (
    build_spec,
    flatten_tree,
    list_spec_paths,
    override_spec,
    read_spec_tree,
)
from pzbench.model import Model
from pzbench.survey.calibration.calibrator import TargetSample
from pzbench.survey.fitting.training import fit_model
from pzbench.survey.shift.shift_detection import ShiftDetector


def fit(
    catalog: object,
    *,
    bands: NameList = None,
    redshift: str | None = None,
    photoz: str | None = None,
    photoz_file: object = None,
    photoz_id: str | None = None,
    fluxes: bool = False,
    errors: NameList = None,
    extra: NameList = None,
    id: str | None = None,
    preset: str | None = None,
    not_detected: SentinelList = None,
    not_observed: SentinelList = None,
    method: str | None = None,
    max_no_loss: float | str | None = None,
    max_co_rate: float | str | None = None,
    bins: BinEdges = None,
    confidence: float | str = DEFAULT_CONFIDENCE,
    calibration: object = None,
    calibration_photoz_file: object = None,
    target: object = None,
    target_photoz_file: object = None,
    accept_shift: bool = False,
    backend: str | None = None,
    device: str | None = None,
    spec: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    check_spec: Callable[[Spec], None] | None = None,
) -> Model:
    """Train a model that flags catastrophic outliers (COs), and measure it on held-out rows.

    Args:
        catalog: Galaxies with redshifts: a pandas, astropy or Arrow table, a dict of arrays, one
            or more paths, or "mock", "cosmos" or "hsc-4k". It is not modified.
        bands: Columns of magnitudes, in order of wavelength.
        redshift: Column of true redshifts.
        photoz: Column of another code's photo-z, to flag instead of the model's own.
        photoz_file: The output of BPZ, EAZY or LePhare, a qp file or ensemble, or any table that
            holds that column. Rows are joined by ID, and those codes' columns need not be named.
        photoz_id: The ID column of the photo-z files.
        fluxes: Whether the bands are fluxes, in any one unit.
        errors: One column of errors per band, for the density method.
        extra: Further input columns, for the density method.
        id: Column of IDs. Rows that share one are one galaxy, in the split and in every bound.
        preset: "cosmos", "cosmos2015", "hsc", "lsst" or "mock", instead of the column names.
        not_detected: Sentinel values that mean a band was not detected, such as `[math.nan]`.
        not_observed: Sentinel values that mean a band was not observed, such as `[99]`.
        method: The flagger: "density" (the default, unless `spec` names one) or "paper".
        max_no_loss: Flag at most this fraction of the non-outliers (the false-positive rate),
            such as 0.01 or "1%".
        max_co_rate: Leave at most this fraction of COs among the galaxies kept.
        bins: The edges of up to 50 tomographic bins of `z_phot`. `max_co_rate` then holds in
            each bin, and galaxies outside the bins are flagged.
        confidence: The confidence level at which that limit holds.
        calibration: A representative follow-up catalog, on which to set the threshold and scores.
        calibration_photoz_file: The photo-z file of `calibration`.
        target: The catalog to be flagged. If its zero points differ or it is noisier, the model
            trains on `catalog` as the target would have observed it, which `card.transfer`
            records. The threshold and the figures are estimated for its galaxies.
        target_photoz_file: The photo-z file of `target`.
        accept_shift: Continue even if `calibration` or `target` seems miscalibrated.
        backend: "jax", "tf", "torch" or "numpy"; by default the fastest one installed.
        device: "auto", "cpu" or "cuda".
        spec: A spec file to start from, such as the one that `pzbench tune` writes.
        settings: Spec keys to override, such as `{"density.epochs": 20}`.
        check_spec: Called with the complete spec before training, which it can stop by raising.

    Returns:
        The fitted and calibrated `Model`.

    Raises:
        InputError: If an argument or a catalog is invalid, if there are too few rows to train on
            or to test the limit, or if `calibration` overlaps the training set.
    """
    training_input = CatalogInput.from_options(
        catalog,
        role="training",
        preset=preset,
        bands=bands,
        errors=errors,
        extra=extra,
        fluxes=fluxes,
        not_detected=not_detected,
        not_observed=not_observed,
        redshift=redshift,
        id=id,
        photoz=photoz,
        photoz_file=photoz_file,
        photoz_id=photoz_id,
    )
    calibration_input, target_input = build_secondary_inputs(
        calibration, calibration_photoz_file, target, target_photoz_file, photoz_id
    )
    overrides = {**(settings or {}), **drop_unset(method=method, device=device)}
    fit_spec = _build_fit_spec(spec, overrides | training_input.to_settings())
    constraint = parse_risk_constraint(max_no_loss, max_co_rate, confidence, bins)

    training_catalog = _read_training_catalog(training_input, fit_spec)
    fit_spec = _add_catalog_to_spec(fit_spec, training_catalog)
    if check_spec:
        check_spec(fit_spec)
    follow_up = _read_follow_up(calibration_input, training_catalog)
    read_target = _open_target(target_input, training_catalog, accept_shift)
    input_paths = list_input_paths([training_input, calibration_input, target_input], spec)

    backend = backend or get_default_backend()
    card, predictor, held_out = fit_model(
        training_catalog, fit_spec, backend, constraint, follow_up, read_target, accept_shift
    )
    return Model(card, predictor, held_out, fitted_from=input_paths)


def build_secondary_inputs(
    calibration: object,
    calibration_photoz_file: object,
    target: object,
    target_photoz_file: object,
    photoz_id: str | None,
) -> tuple[CatalogInput, CatalogInput]:
    """Return the calibration and target inputs. Fields may reuse IDs, so each has its own file."""
    build_input = partial(CatalogInput.from_options, photoz_id=photoz_id)
    return (
        build_input(calibration, role="calibration", photoz_file=calibration_photoz_file),
        build_input(target, role="target", photoz_file=target_photoz_file),
    )


def list_input_paths(catalogs: Iterable[CatalogInput], spec_file: str | Path | None) -> list[Path]:
    """List the paths that a fit reads, none of which an output may replace."""
    return [
        *(path for catalog in catalogs for path in catalog.list_paths()),
        *list_spec_paths(spec_file),
    ]


def _read_training_catalog(training_input: CatalogInput, spec: Spec) -> Catalog:
    if training_input.is_builtin:
        name = training_input.table
        if training_input.photoz_file is not None:
            raise InputError(f"{name} is built in. To join `photoz_file` to it, give it as a file.")
        return load_catalog(
            override_spec(spec, {"catalog.name": name}).catalog, allow_missing_bands=True
        )
    # The spec's ID column is required here, whereas a model's is only a default.
    source, joined_input = replace(training_input, id=spec.catalog.id).open(spec.catalog)
    joined_columns = drop_unset(id=joined_input.id, photoz=joined_input.photoz)
    return read_catalog(
        source, spec.catalog.model_copy(update=joined_columns), allow_missing_bands=True
    )


def _add_catalog_to_spec(spec: Spec, catalog: Catalog) -> Spec:
    """Return `spec` with the catalog's name, and its columns as they were resolved."""
    values = catalog.columns.model_dump() | {"name": catalog.name}
    return override_spec(spec, {f"catalog.{key}": value for key, value in values.items()})


def _read_follow_up(calibration_input: CatalogInput, training: Catalog) -> Catalog | None:
    if not calibration_input.has_table:
        return None
    source, joined_input = calibration_input.open(training.columns)
    overrides = {
        "id": calibration_input.find_id_column(source, training.columns),
        "photoz": joined_input.photoz or training.columns.photoz,
    }
    columns = training.columns.model_copy(update=overrides)
    return read_catalog(source, columns, (training.rules, training.units))


def _open_target(
    target_input: CatalogInput, training: Catalog, accept_shift: bool
) -> Callable[[ShiftDetector], TargetSample] | None:
    """Return a function that reads the target, once training has fitted the shift detector."""
    if not target_input.has_table:
        return None
    source, joined_input = target_input.open(training.columns)
    columns = joined_input.map_columns(training.columns)
    return partial(
        TargetSample.read, source, columns, (training.rules, training.units), accept_shift
    )


def _build_fit_spec(spec_file: str | Path | None, overrides: dict[str, object]) -> Spec:
    """Unlike a study, a fit defaults to the density flagger, and to a flagger's own photo-z.

    Split fractions that the user sets turn off cross-fitting.
    """
    settings = dict(flatten_tree(read_spec_tree(spec_file))) if spec_file else {}
    settings |= overrides
    method = str(settings.setdefault("method", "density"))
    if method in PHOTOZ_SOURCES:
        settings.setdefault("photoz.method", method)
    default_split = SplitSpec().model_dump(exclude={"calibration", "folds"})
    default_fractions = dict(flatten_tree({"split": default_split}))
    if any(settings.get(key, default) != default for key, default in default_fractions.items()):
        settings.setdefault("split.folds", 0)
    spec = build_spec({}, settings)
    _warn_of_unused_sections(spec, {key.partition(".")[0] for key in settings})
    return spec


def _warn_of_unused_sections(spec: Spec, sections: set[str]) -> None:
    """Warn if the user set the `sections` of other flaggers, and none of the selected one's."""
    flagger = get_flagger(spec)
    if not sections.isdisjoint([flagger.section, *flagger.shared_sections]):
        return
    method_by_section = {flagger_class.section: name for name, flagger_class in FLAGGERS.items()}
    for section, method in method_by_section.items():
        if section in sections:
            message = f'{section} settings have no effect without `method="{method}"`'
            warnings.warn(message, stacklevel=4)
