"""A forecast of a model's error rates on a catalog without redshifts.

The model's own p(z) is trusted only on photometry like the training catalog's. So the transfer is
undone on a sample of the catalog, which gives each galaxy's redshift distribution. The photo-z and
the flags from the photometry as observed are then scored against that distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from pzbench.common.arrays import Array
from pzbench.common.galaxies.values import Galaxies, Status
from pzbench.common.methods.predictor import Predictor
from pzbench.common.methods.protocols import Prediction
from pzbench.common.methods.registry import get_flagger
from pzbench.common.rng import derive_seed
from pzbench.survey.calibration.risk_control import RiskGuarantee
from pzbench.survey.model_file import ModelCard
from pzbench.survey.shift.deconvolution import undo_transfer
from pzbench.survey.shift.transfer import PhotometricTransfer

# A smaller sample is repeated, so that the draws of its noise average out.
_MIN_DRAWS, _MAX_DRAWS = 8000, 12_000
# A rate has doubled only if it has also risen by this much, since tiny rates are ill determined.
_MIN_CO_INCREASE, _MIN_OUTLIER_INCREASE = 0.001, 0.05
# A transfer is not blamed for a broken limit unless it multiplies the rate by this much.
_MIN_BLAMED_FACTOR = 1.1
_ERROR_NODE_COUNT = 49


@dataclass(frozen=True)
class ExpectedRates:
    kept_fraction: float
    co_rate: float  # among the galaxies kept
    outlier_rate: float  # among all scored galaxies
    limited_rates: Array  # the rate that the model limits, for each of its guarantees


@dataclass(frozen=True)
class Forecast:
    transfer: PhotometricTransfer
    observed: ExpectedRates
    clean: ExpectedRates  # of the same galaxies, with the transfer undone
    limit: RiskGuarantee | None
    # False if most of the corrected rows are still unsupported, as quasars are.
    explains_catalog: bool

    @property
    def breaks_limit(self) -> bool:
        """Whether the transfer takes a limited rate over the limit."""
        if not self.limit:
            return False
        allowed = np.maximum(self.limit.goal.limit, _MIN_BLAMED_FACTOR * self.clean.limited_rates)
        return bool((self.observed.limited_rates > allowed).any())

    @property
    def is_severe(self) -> bool:
        """Whether the units differ, the outliers double, or the galaxies kept halve."""
        return self.explains_catalog and (
            self.transfer.changes_units
            or _has_doubled(
                self.observed.outlier_rate, self.clean.outlier_rate, _MIN_OUTLIER_INCREASE
            )
            or self.observed.kept_fraction < self.clean.kept_fraction / 2 - _MIN_OUTLIER_INCREASE
        )

    @property
    def is_harmful(self) -> bool:
        has_co_limit = self.limit and self.limit.goal.kind == "max_co_rate"
        doubles_cos = _has_doubled(self.observed.co_rate, self.clean.co_rate, _MIN_CO_INCREASE)
        return self.breaks_limit or self.is_severe or (doubles_cos and not has_co_limit)

    def describe(self, bands: Sequence[str]) -> str:
        """Return the transfer and its effects, as the end of a sentence and a whole one."""
        observed, clean = self.observed, self.clean
        effects = [f"COs from {clean.co_rate:.2%} to {observed.co_rate:.2%} of the galaxies kept"]
        if self.limit and (self.limit.bins or self.limit.goal.kind == "max_no_loss"):
            index = observed.limited_rates.argmax()
            name = "those of the worst bin" if self.limit.bins else "flagged NOs"
            effects.append(
                f"{name} from {clean.limited_rates[index]:.2%} "
                f"to {observed.limited_rates[index]:.2%}"
            )
        return (
            f"{self.transfer.describe(bands)}. That is forecast to take {', '.join(effects)}, "
            f"outliers from {clean.outlier_rate:.1%} to {observed.outlier_rate:.1%}, and the "
            f"fraction kept from {clean.kept_fraction:.0%} to {observed.kept_fraction:.0%}"
        )


def _has_doubled(rate: float, baseline: float, min_increase: float) -> bool:
    """Compare odds, since a high rate cannot double."""
    return rate > max(2 * baseline / (1 + baseline), baseline + min_increase)


@dataclass(frozen=True)
class _ScoredGalaxies:
    prediction: Prediction
    supported: Array
    flagged: Array
    in_range_count: int

    @classmethod
    def predict(
        cls, card: ModelCard, predictor: Predictor, galaxies: Galaxies, include_pdf: bool
    ) -> Self:
        detector = card.shift_detector
        inputs, status, statistics = detector.inspect_galaxies(galaxies, include_sample=False)
        prediction, supported = predictor.predict(inputs, include_pdf), status < Status.UNSUPPORTED
        flagged = card.is_flagged(prediction.score, prediction.z_phot) & supported
        return cls(prediction, supported, flagged, statistics.counts["in range"])

    def compute_rates(self, card: ModelCard, p_co: Array, p_outlier: Array) -> ExpectedRates:
        kept, limited_rates = self.supported & ~self.flagged, []
        if limit := card.limit:
            counts = limit.compute_expected_counts(
                p_co, self.flagged, self.supported, self.prediction.z_phot
            )
            totals = [
                (
                    entry.guarantee,
                    counts.get(("failures", index), 0),
                    counts.get(("trials", index), 0),
                )
                for index, entry in enumerate(limit.bins)
            ] or [(limit, counts["failures"], counts["trials"])]
            limited_rates = [
                (guarantee.forecast_factor or 1) * failures / max(trials, 1) if guarantee else 0
                for guarantee, failures, trials in totals
            ]
        return ExpectedRates(
            kept_fraction=float(kept.mean()),
            co_rate=float(p_co[kept].sum() / max(kept.sum(), 1)),
            outlier_rate=float(p_outlier.mean()),
            limited_rates=np.array(limited_rates),
        )


def forecast_catalog(
    card: ModelCard,
    predictor: Predictor,
    sample: Galaxies,
    transfer: PhotometricTransfer | None = None,
) -> Forecast:
    """Forecast for a `sample` in random order. By default `transfer` is estimated from it."""
    detector = card.shift_detector
    transfer = transfer or detector.estimate_transfer(sample)
    rows = np.flatnonzero(sample.status <= Status.PARTIAL)[:_MAX_DRAWS]
    if transfer.adds_noise and 0 < len(rows) < _MIN_DRAWS:
        rows = np.tile(rows, _MIN_DRAWS // len(rows))
    galaxies = clean_galaxies = sample.take(rows)
    if not len(rows):
        no_rates = ExpectedRates(0, 0, 0, np.zeros(1))
        return Forecast(transfer, no_rates, no_rates, card.limit, explains_catalog=False)
    with threadpool_limits(1, "blas"):
        if not transfer.is_identity and (reference := detector.reference):
            rng = np.random.default_rng(derive_seed("forecast"))
            clean_galaxies = undo_transfer(transfer, reference, card.scaling, galaxies, rng)
        has_pdf = bool(get_flagger(card.spec).pdf_bin_count)
        clean = _ScoredGalaxies.predict(card, predictor, clean_galaxies, has_pdf)
        observed = _ScoredGalaxies.predict(card, predictor, galaxies, include_pdf=False)
    clean_p_co, clean_p_outlier = _compute_error_probabilities(card, clean.prediction, clean)
    p_co, p_outlier = _compute_error_probabilities(card, clean.prediction, observed)
    # The calibrated score is the better estimate of the risk that the transfer does not change.
    calibrated = card.calibration.compute_probability(clean.prediction.score)
    return Forecast(
        transfer,
        observed.compute_rates(card, (calibrated + p_co - clean_p_co).clip(0, 1), p_outlier),
        clean.compute_rates(card, calibrated, clean_p_outlier),
        card.limit,
        explains_catalog=bool(clean.supported.sum() >= clean.in_range_count / 2),
    )


def _compute_error_probabilities(
    card: ModelCard, truth: Prediction, scored: _ScoredGalaxies
) -> tuple[Array, Array]:
    """Return the probabilities that each photo-z is a CO and an outlier, if `truth` is right.

    Without a p(z), the errors of `truth` are those of similar held-out galaxies.
    """
    criteria, z_phot = card.spec.outliers, scored.prediction.z_phot[:, None]
    if truth.pdf is None:
        errors, weights = _estimate_errors(card, truth)
        redshifts = np.expm1(np.log1p(truth.z_phot.clip(0))[:, None] + errors).clip(0)
    else:
        weights = truth.pdf
        redshifts = np.convolve(truth.edges, [0.5, 0.5], "valid").astype(np.float32)
    p_co = np.vecdot(weights, criteria.is_co(z_phot, redshifts))
    return p_co, 1 - np.vecdot(weights, criteria.is_no(z_phot, redshifts))


def _estimate_errors(card: ModelCard, prediction: Prediction) -> tuple[Array, Array]:
    """Return possible errors in log(1 + z), and their probabilities.

    A model without an `error_distribution` gets a Laplace one with its held-out rate of outliers.
    """
    if distribution := card.error_distribution:
        errors = distribution.get_errors(prediction.z_phot, prediction.score)
        return errors, np.full(errors.shape[1], 1 / errors.shape[1])
    outlier_rate = card.performance and card.performance.metrics["outlier_rate"].value
    scale = card.spec.outliers.limit / -np.log(np.clip(outlier_rate or 0, 1e-3, 0.9))
    nodes = np.linspace(-6, 6, _ERROR_NODE_COUNT)
    return scale * nodes, np.exp(-np.abs(nodes)) / np.exp(-np.abs(nodes)).sum()
