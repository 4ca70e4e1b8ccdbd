"""A catalog split and scaled for training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.scaling import Inputs, Scaling
from pzbench.common.galaxies.splits import Role, assign_roles
from pzbench.common.galaxies.values import Galaxies
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.settings import SharedSpec

_MIN_ROWS_PER_ROLE = 4
# A model stores each column's mean and variance, which would reveal the values of fewer galaxies.
_MIN_MEASUREMENTS_PER_COLUMN = 10
MIN_CO_COUNT = 10


@dataclass(frozen=True)
class Augmentation:
    """Random observations of a dataset's galaxies, of which its `inputs` are one."""

    galaxies: Galaxies
    observe: Callable[[Galaxies, np.random.Generator], Galaxies]

    def take(self, row_indices: Array) -> Self:
        return replace(self, galaxies=self.galaxies.take(row_indices))

    def sample_galaxies(self, row_indices: Array, seed: int) -> Galaxies:
        return self.observe(self.galaxies.take(row_indices), np.random.default_rng(seed))


@dataclass(frozen=True)
class Dataset:
    inputs: Inputs
    redshift: Array
    roles: Array
    outlier_criteria: OutlierCriteria
    labels: Array | None = None  # CO labels, if the user supplies them directly
    augmentation: Augmentation | None = None

    def get_row_indices(self, *roles: Role) -> Array:
        return np.flatnonzero(np.isin(self.roles, roles))

    @property
    def training_rows(self) -> Array:
        return self.get_row_indices(Role.REGRESSOR, Role.OTHER)

    @property
    def band_count(self) -> int:
        return int(self.inputs.magnitudes.shape[1])

    @property
    def is_co(self) -> Array:
        """Whether each galaxy's photo-z is a CO."""
        if self.labels is not None:
            return self.labels
        assert self.inputs.z_phot is not None
        return self.outlier_criteria.is_co(self.inputs.z_phot, self.redshift)

    def select_training_rows(self, row_indices: Array) -> Self:
        """Return a dataset of only `row_indices`, all with the role `REGRESSOR`."""
        roles = np.full(len(row_indices), Role.REGRESSOR, np.int8)
        return replace(
            self,
            inputs=self.inputs.take(row_indices),
            redshift=self.redshift[row_indices],
            roles=roles,
            augmentation=self.augmentation and self.augmentation.take(row_indices),
        )

    def with_photoz(self, z_phot: Array, second_peak: Array | None = None) -> Self:
        return replace(self, inputs=replace(self.inputs, z_phot=z_phot, second_peak=second_peak))


def require_co_count(is_co: Array, min_count: int = MIN_CO_COUNT) -> None:
    if is_co.sum() < min_count:
        raise InputError(
            f"There are too few catastrophic outliers to learn from: {is_co.sum()} of the "
            f"{len(is_co):,} training galaxies are COs, and the minimum is {min_count}. "
            "Use a larger catalog, or one that reaches higher redshifts."
        )


def prepare_dataset(catalog: Catalog, spec: SharedSpec, reserve_held_out: bool = False) -> Dataset:
    roles = assign_roles(catalog, spec, reserve_held_out)
    reserved_roles = [Role.VALIDATION, Role.CALIBRATION] if reserve_held_out else []
    for role in Role.EVALUATION, Role.REGRESSOR, *reserved_roles:
        if (row_count := (roles == role).sum()) < _MIN_ROWS_PER_ROLE:
            raise InputError(
                f"The split leaves {catalog.name} {row_count} {role.name.lower()} rows, and the "
                f"minimum is {_MIN_ROWS_PER_ROLE}. Change the fractions under [split], or use a "
                "catalog with more distinct galaxies."
            )
    return build_dataset(catalog, spec, roles)


def build_dataset(catalog: Catalog, spec: SharedSpec, roles: Array) -> Dataset:
    """Fit the scaling to the training rows only, and apply it to the whole catalog."""
    training = catalog.take(np.flatnonzero(np.isin(roles, [Role.REGRESSOR, Role.OTHER])))
    columns = catalog.columns
    is_measured = np.hstack([training.detected, ~np.isnan(training.compute_auxiliary_features())])
    min_count = min(_MIN_MEASUREMENTS_PER_COLUMN, len(training))
    for name, count in zip(
        [*columns.bands, *columns.auxiliary_columns], is_measured.sum(axis=0), strict=True
    ):
        if count < max(1, min_count):
            raise InputError(
                f"{count} of the {len(training):,} training galaxies have a measurement in "
                f"{name!r}, and the minimum is {_MIN_MEASUREMENTS_PER_COLUMN}. Leave it out."
            )
    scaling = Scaling.fit(training, columns.fluxes, spec.scaling, catalog.rules.partial)
    return Dataset(scaling.build_inputs(catalog), catalog.redshift, roles, spec.outliers)
