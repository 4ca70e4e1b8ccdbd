"""The training photometry as a target catalog would have observed it."""

from dataclasses import fields, replace

import numpy as np

from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.dataset import Augmentation, build_dataset
from pzbench.common.galaxies.values import Galaxies, Status
from pzbench.common.rng import derive_seed
from pzbench.survey.fitting.training_set import TrainingSet
from pzbench.survey.shift.shift_detection import ACCEPT_SHIFT_HINT
from pzbench.survey.shift.transfer import PhotometricTransfer


def transfer_training_set(training_set: TrainingSet, transfer: PhotometricTransfer) -> TrainingSet:
    """Keep the split. Networks get new noise at every step; everything else uses one draw."""
    spec, original = training_set.spec, training_set.catalog
    catalog = _apply_transfer(transfer, original, derive_seed(spec.first_seed, "training noise"))
    dataset = build_dataset(catalog, spec, training_set.dataset.roles)
    if transfer.adds_noise:
        galaxies = Galaxies(*(getattr(original, field.name) for field in fields(Galaxies)))
        dataset = replace(dataset, augmentation=Augmentation(galaxies, transfer.apply))
    is_scorable = training_set.is_scorable & (catalog.status <= Status.PARTIAL)
    return TrainingSet.from_dataset(spec, catalog, dataset, is_scorable)


def transfer_follow_up(
    training_set: TrainingSet, transfer: PhotometricTransfer, follow_up: Catalog
) -> Catalog:
    """Apply `transfer` if `follow_up` has the photometry of the original `training_set`."""
    own_transfer, _ = training_set.shift_detector.check_catalog(follow_up, accept_shift=True)
    if not own_transfer.is_identity:
        return follow_up
    follow_up = _apply_transfer(transfer, follow_up, derive_seed("follow-up noise"))
    return follow_up.take(np.flatnonzero(follow_up.status <= Status.PARTIAL))


def require_own_photoz(catalog: Catalog, transfer: PhotometricTransfer, target_name: str) -> None:
    """Another code's photo-z fail more often on noisier photometry, which cannot be simulated."""
    if catalog.columns.photoz and transfer.adds_noise:
        raise InputError(
            f"In {target_name}, {transfer.describe(catalog.columns.bands)}, so its photo-z have "
            f"more COs than those in {catalog.columns.photoz!r} of {catalog.name}. Give galaxies "
            "of the target that have redshifts as `calibration`, or leave out `photoz` to flag "
            f"the model's own. {ACCEPT_SHIFT_HINT}"
        )


def _apply_transfer(transfer: PhotometricTransfer, catalog: Catalog, seed: int) -> Catalog:
    rng = np.random.default_rng(seed)
    observed = transfer.apply(catalog, rng)
    assert isinstance(observed, Catalog)
    if not catalog.failed_spectra:
        return observed
    failed_spectra = transfer.apply(catalog.failed_spectra, rng)
    usable_rows = np.flatnonzero(failed_spectra.status <= Status.PARTIAL)
    return replace(observed, failed_spectra=failed_spectra.take(usable_rows))
