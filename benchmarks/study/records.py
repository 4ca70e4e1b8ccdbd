"""The stored form of a study: its identity, and one record per backend and seed."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Annotated, ClassVar, Self

from pydantic import field_validator, model_validator

from pzbench.backends.pool.machine import Environment
from pzbench.common.arrays import compute_digest
from pzbench.common.galaxies.catalog import Catalog
from pzbench.common.galaxies.dataset import Dataset
from pzbench.common.methods import METHOD_VERSION
from pzbench.common.methods.registry import SECTIONS, get_methods
from pzbench.common.metrics.curves import ROC_FALSE_POSITIVE_RATES, RedshiftCounts, RedshiftMap
from pzbench.common.metrics.rates import METRICS
from pzbench.common.spec import Spec
from pzbench.common.spec_files import flatten_tree, override_spec
from pzbench.common.stored import (
    Count,
    FrozenModel,
    Name,
    NonNegativeNumber,
    Number,
    PositiveCount,
    UnitInterval,
    VersionedDocument,
    make_validator,
)

# Spec keys for the seed count, device and input path, which are not part of a study's identity.
NON_IDENTITY_KEYS = {"format_version", "seeds", "device", "catalog"}
COUNT_NAMES = {name for metric in METRICS.values() for name in metric.ratio or ()}
_ROC_POINTS_VALIDATOR = make_validator(
    lambda roc: tuple(roc) in ((), ROC_FALSE_POSITIVE_RATES), "are at other points"
)
_SKETCH_LENGTH_VALIDATOR = make_validator(
    lambda text: len(base64.b64decode(text, validate=True)) % 4 == 0, "are truncated"
)


class Study(VersionedDocument):
    DOCUMENT_TYPE: ClassVar[str] = "study"
    REMEDY: ClassVar[str] = "Delete it, and `pzbench run` writes it again."

    format_version: int = 3
    id: str
    method_version: int
    spec: Spec
    catalog: str
    simulated: bool
    galaxies: Count
    excluded: dict[str, Count]
    data_hash: str
    split_hash: str

    @classmethod
    def from_dataset(cls, spec: Spec, catalog: Catalog, dataset: Dataset) -> Self:
        data_hash, split_hash = catalog.compute_digest(), compute_digest(dataset.roles)
        # Without defaults, so that a key added later does not change older studies' identity.
        non_default_settings = spec.model_dump(exclude=NON_IDENTITY_KEYS, exclude_defaults=True)
        identity = [
            METHOD_VERSION,
            data_hash,
            split_hash,
            catalog.columns.fluxes,
            non_default_settings,
        ]
        return cls(
            id=hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12],
            method_version=METHOD_VERSION,
            spec=override_spec(spec, {"catalog.name": catalog.name}),
            catalog=catalog.label,
            simulated=catalog.simulated,
            galaxies=len(catalog),
            excluded=catalog.excluded,
            data_hash=data_hash,
            split_hash=split_hash,
        )

    def describe_differences(self, other: "Study") -> list[str]:
        def get_fields(study: Study) -> dict[str, object]:
            return {
                "method version": study.method_version,
                "data": f"{study.catalog}, {study.galaxies:,} rows, {study.data_hash}",
                **dict(flatten_tree(study.spec.model_dump(exclude=NON_IDENTITY_KEYS))),
            }

        fields, other_fields = get_fields(self), get_fields(other)
        if self.data_hash == other.data_hash:
            del fields["data"]
        differing_keys = (key for key in fields if fields[key] != other_fields[key])
        descriptions = [
            f"{key}: {fields[key]} against {other_fields[key]}" for key in differing_keys
        ]
        return descriptions or (
            ["the catalog's ID column or fluxes"] if self.id != other.id else []
        )


class Curve(FrozenModel):
    """Losses during training; None where they are not finite, or there are no validation rows."""

    steps: list[Count]
    seconds: list[NonNegativeNumber]  # on the training clock
    training: list[float | None]  # the mean since the point before
    validation: list[float | None]  # of the weights at that step, before any averaging

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if not len(self.steps) == len(self.seconds) == len(self.training) == len(self.validation):
            raise ValueError("steps, seconds, training and validation differ in length")
        return self


class NetworkRecord(FrozenModel):
    rows: Count
    steps: Count
    train_seconds: NonNegativeNumber
    compile_seconds: NonNegativeNumber
    curve: Curve | None = None  # from format 2
    losses: list[float | None] | None = None  # format 1 has the mean per epoch instead


class Timing(FrozenModel):
    """Amortised times: one worker's wall-clock time, divided among the seeds of its stack."""

    stack: PositiveCount
    workers: PositiveCount
    train_seconds: NonNegativeNumber
    compile_seconds: NonNegativeNumber
    other_seconds: Number
    peak_host_bytes: Count
    peak_gpu_bytes: Count | None
    # Shared by the seeds that one command trained. Times vary more between commands than in one.
    sweep_id: Name | None = None

    @property
    def label(self) -> str:
        return "alone" if self.stack == 1 else f"share of a stack of {self.stack}"


class EvaluationDetail(FrozenModel):
    """Binned counts and curves on the evaluation set, for figures and further analysis."""

    by_redshift: RedshiftCounts
    roc: Annotated[dict[float, UnitInterval], _ROC_POINTS_VALIDATOR]
    # COs and NOs that the networks would flag at other probability thresholds.
    by_threshold: dict[float, tuple[Count, Count]]
    # Metrics on alternate rows: a seed chosen on one half can be scored fairly on the other.
    halves: list[dict[str, UnitInterval | None]]
    redshift_map: RedshiftMap | None  # of a study's first seed alone


class Run(VersionedDocument):
    DOCUMENT_TYPE: ClassVar[str] = "run record"
    REMEDY: ClassVar[str] = "Move it away, and `pzbench run` trains that seed again."

    format_version: int = 3
    study: Study
    backend: Name
    seed: Count
    failure: str | None
    environment: Environment
    timing: Timing
    # Of the inputs that must be identical in every backend for this seed.
    hashes: dict[str, str]
    metrics: dict[str, Number | None]
    counts: dict[str, Count]
    networks: dict[Name, NetworkRecord]
    training_rows_sketch: Annotated[str, _SKETCH_LENGTH_VALIDATOR] | None
    detail: EvaluationDetail | None = None

    @field_validator("metrics")
    @classmethod
    def _validate_metrics(cls, metrics: dict[str, float | None]) -> dict[str, float | None]:
        _require_keys(metrics, METRICS)
        for name, value in metrics.items():
            if METRICS[name].is_percentage and not 0 <= (value or 0) <= 1:
                raise ValueError(f"{name} must be in [0, 1]; got {value}")
        return metrics

    @model_validator(mode="after")
    def _validate_completeness(self) -> Self:
        if self.counts or not self.failure:
            _require_keys(self.counts, COUNT_NAMES, "counts: ")
        curves = (network.curve for network in self.networks.values())
        if not self.failure and any(curve and not curve.steps for curve in curves):
            raise ValueError("a network's curve is empty")
        flag_rates = self.metrics["co_flagged"], self.metrics["no_flagged"]
        if not self.failure and self.detail and self.detail.roc and None in flag_rates:
            raise ValueError("it has a ROC curve, and no flag rates")
        return self


def _require_keys(actual: Iterable[str], expected: Iterable[str], message_prefix: str = "") -> None:
    for problem, keys in ("missing", {*expected} - {*actual}), ("unknown", {*actual} - {*expected}):
        if keys:
            raise ValueError(f"{message_prefix}{min(keys)} is {problem}")


def get_metric_values(runs: Iterable[Run], metric: str) -> list[float]:
    """The metric's values, in the seeds that have one."""
    return [value for run in runs if (value := run.metrics[metric]) is not None]


def group_networks_by_method(groups: Mapping[str, Sequence[Run]]) -> dict[str, list[str]]:
    """The names of the networks in these runs, by their method's section of the spec."""
    trained_methods = (
        (method.section, method.network_names)
        for run in chain(*groups.values())
        for method in get_methods(run.study.spec)
        if run.networks.keys() & method.network_names
    )
    # A section that occurs more than once keeps its longest list of networks.
    return dict(
        sorted(trained_methods, key=lambda item: (list(SECTIONS).index(item[0]), len(item[1])))
    )
