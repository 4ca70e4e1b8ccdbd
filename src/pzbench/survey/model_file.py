"""The model file: one safetensors file, whose metadata holds a JSON card. Never a pickle."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import JsonValue
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pzbench.common.arrays import Array, compute_digest
from pzbench.common.errors import InputError
from pzbench.common.galaxies.scaling import Scaling
from pzbench.common.galaxies.values import MissingValueRules
from pzbench.common.methods.density_calibration import PdfCalibration
from pzbench.common.methods.predictor import Predictor
from pzbench.common.methods.protocols import State
from pzbench.common.methods.registry import get_flagger, get_methods
from pzbench.common.outputs import read_prefix
from pzbench.common.spec import Spec
from pzbench.common.stored import VersionedDocument
from pzbench.survey.calibration.error_distribution import ErrorDistribution
from pzbench.survey.calibration.held_out_summary import HeldOutSummary
from pzbench.survey.calibration.overlap import TrainingFilter
from pzbench.survey.calibration.platt import Calibration
from pzbench.survey.calibration.risk_control import RiskGuarantee
from pzbench.survey.calibration.scored_sample import ScoredSample
from pzbench.survey.evaluation.performance import Performance, SampleMetadata
from pzbench.survey.fitting.anonymization import suppress_small_bins
from pzbench.survey.shift.reference import PhotometryReference
from pzbench.survey.shift.shift_detection import ShiftDetector
from pzbench.survey.shift.support import Support
from pzbench.survey.shift.transfer import PhotometricTransfer

MODEL_FORMAT = 4
# Prefixes of tensor names: the rows of format 3, and the aggregates that replace them.
_HELD_OUT_PREFIX, _SUMMARY_PREFIX = "held_out.", "held_out_summary."
type HeldOut = HeldOutSummary | ScoredSample | None
_TENSOR_TYPE = np.ndarray | np.generic
STORABLE_TYPES = _TENSOR_TYPE, list, dict, str, float, int, type(None)


class ModelCard(VersionedDocument):
    """Everything in a model except its tensors. `spec.catalog` names the columns."""

    DOCUMENT_TYPE: ClassVar[str] = "model"
    REMEDY: ClassVar[str] = "Copy it again, or make a new one with `pzbench fit`."

    format_version: int = MODEL_FORMAT
    spec: Spec
    units: list[str | None]
    rules: MissingValueRules
    scaling: Scaling
    layout: dict[str, JsonValue] | None  # the fitted state that is not a tensor
    calibration: Calibration
    threshold: float  # flag above these log odds, before calibration
    promise: RiskGuarantee | None
    calibrated_on: str
    calibration_cos: int
    backend: str
    software: dict[str, str]
    rows: dict[str, int]  # by role
    training_sample: list[int] = []  # noqa: RUF012  # hashes of training rows, before format 4
    performance: Performance | None
    # From format 3.
    support: Support | None = None
    uncalibrated: Calibration | None = None  # the prior of every recalibration
    interval_scale: float = 1  # stretches the 68% interval of a model without `pdf_calibration`
    aim: RiskGuarantee | None = None  # replaces `promise` if the bound is only an estimate
    target: str | None = None  # the catalog that the held-out rows were weighted to
    training_catalog: SampleMetadata | None = None
    follow_up: SampleMetadata | None = None  # the sample that replaced the held-out rows
    # From format 4.
    training_filter: TrainingFilter | None = None
    pdf_calibration: PdfCalibration | None = None
    error_distribution: ErrorDistribution | None = None  # of a model without a p(z)
    reference: PhotometryReference | None = None
    transfer: PhotometricTransfer | None = None  # applied to the training photometry
    follow_up_transfer: PhotometricTransfer | None = None  # already reflected in the calibration

    @property
    def training_row_count(self) -> int:
        return self.rows["regressor"] + self.rows["other"]

    @property
    def pdf_subdivisions(self) -> int:
        return self.pdf_calibration.subdivisions if self.pdf_calibration else 1

    @property
    def pdf_sharpening(self) -> float:
        """The factor by which calibration sharpens the network's sharpest p(z)."""
        calibration = self.pdf_calibration
        return float(calibration.compute_sharpening(np.ones(1))[0]) if calibration else 1

    @property
    def pdf_bin_count(self) -> int:
        """The number of bins of the exported p(z), or 0 if the model has none."""
        return self.pdf_subdivisions * get_flagger(self.spec).pdf_bin_count

    @property
    def has_unscored_failures(self) -> bool:
        """Before format 4, failed spectra were counted, but their scores were not stored."""
        sample = self.follow_up or self.training_catalog
        return bool(
            sample and sample.failed_spectra is None and "unknown_redshift" in sample.excluded
        )

    @property
    def limit(self) -> RiskGuarantee | None:
        """The result of risk control, whether it is a guarantee or an estimate."""
        return self.promise or self.aim

    @property
    def score_threshold(self) -> float:
        return float(self.calibration.compute_probability(np.array(self.threshold)))

    @property
    def bin_score_thresholds(self) -> list[float]:
        """The `co_score` threshold of each bin of the limit: 0 where every galaxy is flagged."""
        return [
            float(self.calibration.compute_probability(np.array(entry.guarantee.threshold)))
            if entry.guarantee
            else 0.0
            for entry in (self.limit.bins if self.limit else [])
        ]

    def is_flagged(self, score: Array, z_phot: Array) -> Array:
        """Compare raw scores with the threshold, or with that of each row's bin of `z_phot`."""
        if self.limit and self.limit.bins:
            return np.asarray(score > self.limit.get_row_thresholds(z_phot))
        return score > self.threshold

    @property
    def shift_detector(self) -> ShiftDetector:
        columns, reference = self.spec.catalog, self.reference
        if self.support and not reference:
            reference = PhotometryReference.from_support(
                self.support, len(columns.bands), self.training_row_count
            )
        return ShiftDetector(columns, self.scaling, self.support, reference)


def extract_layout(state: State) -> State | None:
    return {
        key: value for key, value in state.items() if not isinstance(value, _TENSOR_TYPE)
    } or None


def is_model_file(path: Path) -> bool:
    """Check only the header, so that a damaged or newer model is recognised too."""
    start = read_prefix(path)
    return start[8:].startswith(b'{"__metadata__":{') and b'"pzbench":"{' in start


def upgrade_card(card: ModelCard) -> ModelCard:
    """Migrate to `MODEL_FORMAT`, removing the values that identify training galaxies."""
    if card.format_version == MODEL_FORMAT:
        return card
    hashes, row_count = np.array(card.training_sample, np.uint64), card.training_row_count
    changes = {
        "format_version": MODEL_FORMAT,
        "training_sample": [],
        "training_filter": card.training_filter
        or TrainingFilter.from_hashes(hashes, "exact", len(hashes) / row_count),
        "support": card.support and card.support.drop_single_galaxies(row_count),
        "performance": card.performance and suppress_small_bins(card.performance),
    }
    return card.model_copy(update=changes)


def summarize_held_out(held_out: HeldOut) -> HeldOutSummary | None:
    if isinstance(held_out, ScoredSample):
        return HeldOutSummary.from_sample(held_out.drop_duplicates())  # of format 3
    return held_out


def require_no_training_rows(spec: Spec) -> None:
    for method in get_methods(spec):
        if method.stored_training_rows:
            raise InputError(
                f"This model's file would hold training galaxies: {method.stored_training_rows}. "
                "If all its recipients may see them, save it with `allow_training_rows=True`. "
                "Otherwise use another method."
            )


def serialize_model(card: ModelCard, predictor: Predictor, held_out: HeldOut) -> bytes:
    """Return the file's content, always in `MODEL_FORMAT`."""
    card, summary = upgrade_card(card), summarize_held_out(held_out)
    aggregates = vars(summary) if summary else {}
    state = predictor.state | {
        _SUMMARY_PREFIX + name: tensor for name, tensor in aggregates.items()
    }
    tensors = {
        name: np.asarray(value, order="C")
        for name, value in state.items()
        if isinstance(value, _TENSOR_TYPE)
    }
    card_json = card.model_dump_json()
    return save(tensors, {"pzbench": card_json, "sha256": _compute_checksum(card_json, tensors)})


def read_model(path: Path) -> tuple[ModelCard, Predictor, HeldOut]:
    if not path.is_file():
        raise InputError(f"There is no model file {path}. Make one with `pzbench fit`.")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if "pzbench" not in metadata:
                raise InputError(f"{path} is some other program's safetensors file, not a model.")
            card = ModelCard.parse(metadata["pzbench"], path)
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
    except (SafetensorError, OSError, TypeError) as error:
        raise InputError(
            f"{path} is damaged or is not a pzbench model ({error}). {ModelCard.REMEDY}"
        ) from None
    if metadata.get("sha256") != _compute_checksum(metadata["pzbench"], tensors):
        raise InputError(f"{path} is damaged: its checksum differs. {ModelCard.REMEDY}")
    row_tensors = _pop_tensors(tensors, _HELD_OUT_PREFIX)
    aggregates = _pop_tensors(tensors, _SUMMARY_PREFIX)
    held_out: HeldOut = HeldOutSummary(**aggregates) if aggregates else None
    if row_tensors:
        held_out = ScoredSample.from_tensors(row_tensors)
        training_filter = TrainingFilter.from_stored_rows(held_out, card.training_row_count)
        card = card.model_copy(update={"training_filter": training_filter})
    state: State = {**(card.layout or {}), **tensors}
    if quantiles := state.get("side_quantiles"):  # format 1 stored them in the state
        card = card.model_copy(update={"scaling": replace(card.scaling, side_quantiles=quantiles)})
    return card, Predictor(card.spec, state), held_out


def _pop_tensors(tensors: dict[str, Array], prefix: str) -> dict[str, Array]:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


def _compute_checksum(card_json: str, tensors: dict[str, Array]) -> str:
    listing = "".join(f"{name}={compute_digest(tensors[name])};" for name in sorted(tensors))
    return hashlib.sha256((card_json + listing).encode()).hexdigest()
