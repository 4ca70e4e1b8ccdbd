"""What `evaluate` measures beyond a model's performance: its p(z), and tomographic bins."""

from collections.abc import Sequence

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.galaxies.values import Status
from pzbench.common.methods.protocols import Prediction
from pzbench.common.metrics.pdf_quality import compute_cde_terms, compute_pit_values
from pzbench.survey.evaluation.limit_check import LimitCheck
from pzbench.survey.evaluation.pdf_check import PdfQuality, compute_pdf_quality
from pzbench.survey.evaluation.performance import Performance
from pzbench.survey.evaluation.tomography import Tomography, TomographyAccumulator
from pzbench.survey.model_file import ModelCard


class Evaluation(Performance):
    # For a model with a p(z): "before" the cut, and for the galaxies that the "cut" keeps, if any.
    pdf_quality: dict[str, PdfQuality] = {}  # noqa: RUF012
    tomography: Tomography | None = None
    limit_check: LimitCheck | None = None  # for a model with a promise or an estimate
    provenance: dict[str, str | float | bool] = {}  # noqa: RUF012  # set by `Model.evaluate`


class EvaluationAccumulator:
    """Accumulates batch by batch, so that only one batch's p(z) is in memory."""

    def __init__(self, card: ModelCard, bin_edges: Sequence[float] | None) -> None:
        self._card, self._tomography = card, TomographyAccumulator(bin_edges) if bin_edges else None
        self._pdf_statistics: list[tuple[Array, Array, Array]] = []

    def add_batch(self, prediction: Prediction, redshift: Array, status: Array) -> None:
        supported = status < Status.UNSUPPORTED
        kept = supported & ~self._card.is_flagged(prediction.score, prediction.z_phot)
        if prediction.pdf is not None:
            pdf_arguments = prediction.pdf, prediction.edges, redshift
            self._pdf_statistics.append(
                (compute_pit_values(*pdf_arguments), compute_cde_terms(*pdf_arguments), kept)
            )
        if self._tomography:
            weight = supported * (1 - self._card.calibration.compute_probability(prediction.score))
            self._tomography.add_batch(prediction, redshift, kept, weight)

    def compute_fields(self) -> dict[str, object]:
        """Return the fields that `Evaluation` adds to `Performance`."""
        qualities = {}
        if self._pdf_statistics:
            pit, cde, kept = map(np.concatenate, zip(*self._pdf_statistics, strict=True))
            qualities["before"] = compute_pdf_quality(pit, cde)
            if kept.any():
                qualities["cut"] = compute_pdf_quality(pit[kept], cde[kept])
        return {
            "pdf_quality": qualities,
            "tomography": self._tomography and self._tomography.compute_tomography(),
        }
