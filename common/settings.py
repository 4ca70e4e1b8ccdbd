"""The spec keys that are not specific to one method. Defaults are the paper's recipe."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pzbench.common.backend import DeviceChoice, MatmulPrecision, Precision
from pzbench.common.metrics.outlier_criteria import OutlierCriteria

Fraction = Annotated[float, Field(gt=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]


def normalize_sentinel(value: object) -> str:
    """Return a sentinel value as text, since JSON has no NaN or infinity."""
    try:
        return repr(float(str(value))).removesuffix(".0")
    except ValueError:
        raise ValueError(f"{value!r} is not a number, nan or inf") from None


Sentinel = Annotated[str, BeforeValidator(normalize_sentinel)]


def compute_log_odds(probability: float) -> float:
    return math.log(probability / (1 - probability))


class SpecSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class ColumnMapping(SpecSection):
    """Which column holds each quantity. Unset fields come from the preset."""

    preset: Literal["mock", "cosmos", "hsc", "lsst", "cosmos2015"] | None = None
    bands: list[str] = []
    redshift: str | None = None
    id: str | None = None
    photoz: str | None = None
    fluxes: bool = False
    errors: list[str] = []
    extra: list[str] = []
    # Sentinel values in the bands, which override the default missing-value rules.
    not_detected: list[Sentinel] = []
    not_observed: list[Sentinel] = []

    @model_validator(mode="after")
    def _check_sentinels_are_disjoint(self) -> Self:
        if overlap := {*self.not_detected} & {*self.not_observed}:
            raise ValueError(f"{overlap.pop()} cannot mean both not detected and not observed")
        return self

    @property
    def auxiliary_columns(self) -> list[str]:
        """The input columns that some flaggers accept besides the bands."""
        return [*self.errors, *self.extra]

    @property
    def numeric_columns(self) -> list[str]:
        """All numeric columns, in the order that `Galaxies.from_columns` expects."""
        return [*self.bands, *self.auxiliary_columns, *filter(None, [self.photoz, self.redshift])]


class CatalogSpec(ColumnMapping):
    name: str | list[str] = "cosmos"
    rows: int = Field(default=58_619, ge=100, le=50_000_000)  # of the mock


class SplitSpec(SpecSection):
    evaluation: Fraction = 0.3
    regressor: Fraction = 0.5
    # Reserved by `fit` and `tune` alone.
    validation: Fraction = 0.1
    calibration: Fraction = 0.1
    # `fit` cross-fits a small catalog in this many folds instead. 0 disables cross-fitting.
    folds: int = Field(default=5, ge=0, le=20)

    @model_validator(mode="after")
    def _check_fractions_and_folds(self) -> Self:
        if self.evaluation + self.regressor > 1:
            raise ValueError("split.evaluation and split.regressor must add up to 1 at most")
        if self.folds == 1:
            raise ValueError("split.folds must be 2 or more, or 0 for no cross-fitting")
        return self


class PhotozSpec(SpecSection):
    method: str = "network"


class NativeSpec(SpecSection):
    """Which framework defaults replace the shared settings, as in a casual port of the method."""

    initializer: bool = False
    epsilon: bool = False
    matmul_precision: bool = False


class Margins(SpecSection):
    """Equivalence margins: the largest mean difference between frameworks that is negligible."""

    co_flagged: Fraction = 0.05
    no_flagged: Fraction = 0.003
    no_flagged_z2: Fraction = 0.03
    auc: Fraction = 0.01
    outlier_rate: Fraction = 0.01


class Targets(SpecSection):
    """The validation loss whose time to reach is reported, for each network.

    Each default is the loss that all 24 seeds of an earlier study of the paper's recipe reached on
    their validation rows (results/studies/cause-minmax-torch-last), rounded up to two digits.
    """

    regressor: Positive = 0.091
    classifier: Positive = 0.26


class SharedSpec(SpecSection):
    """The part of `Spec` that every method reads. `Spec` adds one section per method."""

    format_version: Literal[1, 2, 3] = 3
    method: str = "paper"
    seeds: int = Field(default=48, ge=1, le=10_000)
    first_seed: int = Field(default=0, ge=0, le=2**31)
    device: DeviceChoice = "auto"
    precision: Precision = "float32"
    matmul_precision: MatmulPrecision = "float32"
    split_seed: int = Field(default=0, ge=0)
    scaling: Literal["minmax", "standard"] = "minmax"
    nudge: bool = False
    native: NativeSpec = NativeSpec()
    catalog: CatalogSpec = CatalogSpec()
    split: SplitSpec = SplitSpec()
    photoz: PhotozSpec = PhotozSpec()
    outliers: OutlierCriteria = OutlierCriteria()
    margins: Margins = Margins()
    targets: Targets = Targets()

    @model_validator(mode="after")
    def _check_matmul_precision(self) -> Self:
        is_reduced = self.matmul_precision != "float32"
        if is_reduced and self.native.matmul_precision:
            raise ValueError(
                f'matmul_precision = "{self.matmul_precision}" conflicts with '
                "native.matmul_precision, which lets the framework choose. Set one of them"
            )
        if self.precision == "float64" and (is_reduced or self.native.matmul_precision):
            raise ValueError(
                "matmul_precision and native.matmul_precision apply to float32 products only, "
                'and precision is "float64". Remove one of the settings'
            )
        return self

    @property
    def seed_range(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)
