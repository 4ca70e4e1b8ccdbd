"""Networks that learn p(z | photometry), from which any photo-z can be scored."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import Field

from pzbench.common.arrays import Array
from pzbench.common.backend import Adam, Recipe
from pzbench.common.galaxies.dataset import Dataset
from pzbench.common.galaxies.scaling import Inputs
from pzbench.common.methods.column import ColumnPhotoz
from pzbench.common.methods.density_bins import BinnedDensities, RedshiftBins
from pzbench.common.methods.density_calibration import (
    CALIBRATION_KEY,
    INTERVAL_QUANTILES,
    MAX_BIN_COUNT,
    PdfCalibrator,
)
from pzbench.common.methods.protocols import (
    SKIP_STATISTICS_KEY,
    Flagger,
    Prediction,
    State,
    TrainingTask,
    get_weights,
)
from pzbench.common.network import BLOCK_ROWS, BlockEvaluator, Network
from pzbench.common.settings import Fraction, Positive, SpecSection
from pzbench.common.training.batches import ModelInputs, build_unweighted_inputs
from pzbench.common.training.schedule import Schedule

# Inputs are clipped at this many standard deviations.
_MAX_STANDARD_SCORE = 10
_DISTILLED_NETWORK_NAME = "density_student"
_MIN_DISTILLED_WIDTH = 64
_MAX_DISTILLATION_ROWS = 150_000
_MAX_INTERPOLATION_STEP = 0.2


class DensitySpec(SpecSection):
    networks: int = Field(default=4, ge=1, le=32)
    depth: int = Field(default=4, ge=1, le=32)
    width: int = Field(default=128, ge=1, le=2048)
    bins: int = Field(default=96, ge=8, le=MAX_BIN_COUNT)
    smoothing: float = Field(default=0.5, ge=0.01, le=20)
    learning_rate: Positive = 0.005
    # `Density.build_training_config` derives the defaults of these two from the row count.
    weight_decay: float | None = Field(default=None, ge=0)
    epochs: int | None = Field(default=None, ge=1, le=100_000)
    batch: int = Field(default=256, ge=1, le=4096)
    outlier_weight: float = Field(default=0.2, ge=0, le=1)
    threshold: Fraction = 0.16
    distil: bool = True  # in `fit`


class Density(Flagger):
    section = "density"
    accepts_auxiliary_features = True
    needs_photoz = False
    supports_cross_fitting = True
    settings: DensitySpec
    unweighted_settings: ClassVar = {"outlier_weight": 1.0}
    default_grid: ClassVar = {"threshold": (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)}

    @property
    def network_names(self) -> list[str]:
        return [f"density_{index}" for index in range(self.settings.networks)]

    @property
    def pdf_bin_count(self) -> int:
        return self.settings.bins

    def build_training_config(
        self, band_count: int, row_count: int = 100_000
    ) -> tuple[Recipe, Schedule]:
        """Give a small catalog at least 600 steps, and more weight decay against overfitting."""
        settings = self.settings
        input_count = 2 * band_count - 1 + len(self.spec.catalog.auxiliary_columns)
        steps_per_epoch = math.ceil(row_count / settings.batch)
        epochs = settings.epochs or max(30, math.ceil(600 / steps_per_epoch))
        weight_decay = settings.weight_decay
        if weight_decay is None:
            weight_decay = min(1.0, max(0.1, 1200 / row_count))
        network = Network(input_count, settings.depth, settings.width, settings.bins)
        optimizer_config = Adam(0.9, 0.99, 1e-8, weight_decay)
        recipe = Recipe(
            network, "cross_entropy", optimizer_config, settings.batch, self.spec.precision
        )
        return recipe, Schedule(epochs, settings.learning_rate, "one_cycle")

    def fit_state(self, dataset: Dataset, seed: int) -> State:
        """Fit the input standardisation and bin width, and list the inputs that can be missing."""
        values = _compute_raw_features(dataset.inputs)[dataset.training_rows].astype(np.float64)
        std, max_redshift = np.nanstd(values, axis=0), dataset.redshift[dataset.training_rows].max()
        missing_mask = dataset.inputs.missing_mask
        is_ever_missing = (
            np.empty(0) if missing_mask is None else missing_mask[dataset.training_rows].any(axis=0)
        )
        return {
            "absences": np.flatnonzero(is_ever_missing).tolist(),
            "mean": np.nanmean(values, axis=0).tolist(),
            "sd": np.where(std > 0, std, 1).tolist(),
            "bin_width": 1.001 * float(np.log1p(max_redshift)) / self.settings.bins,
        }

    def build_training_tasks(self, dataset: Dataset) -> list[TrainingTask]:
        state, row_indices = self.fit_state(dataset, 0), dataset.training_rows
        recipe, schedule = self.build_training_config(dataset.band_count, len(row_indices))
        labels = self.build_redshift_bins(state).compute_soft_labels(
            dataset.redshift, self.settings.smoothing
        )
        compute_features = partial(_compute_features, state)
        features = compute_features(dataset.inputs)
        recipe = replace(recipe, network=replace(recipe.network, inputs=features.shape[1]))

        def build_model_inputs(
            name: str, settings: DensitySpec, seed_dataset: Dataset, seed: int
        ) -> ModelInputs:
            return build_unweighted_inputs(recipe.network, labels, row_indices, seed, name)

        return [
            TrainingTask(
                name,
                recipe,
                schedule,
                features,
                partial(build_model_inputs, name),
                compute_features,
            )
            for name in self.network_names
        ]

    def build_redshift_bins(self, state: State) -> RedshiftBins:
        return RedshiftBins(self.settings.bins, state["bin_width"], self.spec.outliers)

    def compute_scores(self, state: State, inputs: Inputs, z_phot: Array) -> Array:
        return self.predict(state, replace(inputs, z_phot=z_phot), include_pdf=False).score

    def predict(self, state: State, inputs: Inputs, include_pdf: bool) -> Prediction:
        """Score `inputs.z_phot`, or if that is None the point estimate of the p(z)."""
        bins = self.build_redshift_bins(state)
        calibration = state.get(CALIBRATION_KEY)
        calibrator = calibration and PdfCalibrator(calibration, bins.bin_count, bins.width)
        edges = (calibrator or bins).edges
        features = _compute_features(state, inputs)
        input_photoz = inputs.z_phot
        has_statistics = SKIP_STATISTICS_KEY not in state
        output_columns = np.empty((7 if has_statistics else 3, len(features)), np.float32)
        pdfs = np.empty((len(features), len(edges) - 1), np.float32) if include_pdf else None
        for rows, density in self._iter_densities(state, features):
            z_phot = bins.estimate_photoz(density) if input_photoz is None else input_photoz[rows]
            densities = BinnedDensities(bins, density, z_phot)
            scores = densities.compute_log_odds(self.settings.outlier_weight, 1)
            output_columns[:3, rows] = z_phot, *scores
            if calibrator:
                map_indices = calibrator.select_maps(density)
                if pdfs is not None:
                    calibrator.compute_pdf(densities.cdf, map_indices, out=pdfs[rows])
            elif pdfs is not None:
                pdfs[rows] = density
            if has_statistics:
                interval = (
                    calibrator.compute_interval(densities.cdf, map_indices)
                    if calibrator
                    else densities.compute_quantiles(INTERVAL_QUANTILES)
                )
                output_columns[3:, rows] = *interval, *densities.find_second_peak()
        z_phot, score, *pdf_statistics = output_columns
        return Prediction(z_phot, score, pdfs, tuple(edges), *pdf_statistics)

    def build_distillation_task(
        self, state: State, dataset: Dataset, seed: int
    ) -> TrainingTask | None:
        """Distil the ensemble's mean p(z), at training galaxies and at synthetic points nearby."""
        if not self.settings.distil or self.settings.networks == 1:
            return None
        training_inputs = dataset.inputs.take(dataset.training_rows)
        row_count = len(training_inputs.magnitudes)
        random = np.random.default_rng(seed)
        recipe, schedule = self.build_training_config(dataset.band_count, row_count)
        teacher_steps = schedule.epochs * math.ceil(row_count / recipe.batch)
        steps = round(80 * math.sqrt(teacher_steps))
        sampled_rows = random.permutation(row_count)[: _MAX_DISTILLATION_ROWS // 2]
        real_features = _compute_features(state, training_inputs.take(sampled_rows))
        total_count = min(
            max(2 * len(real_features), steps * recipe.batch // 8), _MAX_DISTILLATION_ROWS
        )
        synthetic_count = total_count - len(real_features)

        # Sample most densely where p(z) is broad, since that is where flags are decided.
        log_centres = np.log1p(self.build_redshift_bins(state).centres)
        variances = [
            density @ log_centres**2 - (density @ log_centres) ** 2
            for _, density in self._iter_densities(state, real_features)
        ]
        std = np.sqrt(np.nan_to_num(np.hstack(variances)).clip(1e-6))
        origin_rows = random.choice(len(real_features), synthetic_count, p=std / std.sum())
        synthetic_features = real_features[origin_rows]

        # Move each point along the line to another galaxy, so that its colours stay plausible.
        target_rows = random.integers(len(real_features), size=synthetic_count)
        continuous = slice(len(state["mean"]))  # excludes the missing-value indicators
        step_sizes = random.uniform(
            -_MAX_INTERPOLATION_STEP, _MAX_INTERPOLATION_STEP, (synthetic_count, 1)
        )
        directions = real_features[target_rows, continuous] - synthetic_features[:, continuous]
        synthetic_features[:, continuous] += step_sizes * directions

        features = np.vstack([real_features, synthetic_features])
        labels = np.empty((total_count, self.settings.bins), np.float32)
        for rows, density in self._iter_densities(state, features):
            labels[rows] = density
        network = _shrink_network(replace(recipe.network, inputs=features.shape[1]))
        recipe = replace(recipe, network=network, optimizer=Adam(0.9, 0.99, 1e-8, 0.01))
        # With larger initial weights and steps, the narrower network needs no more steps.
        model_inputs = build_unweighted_inputs(
            network, labels, np.arange(total_count), seed, _DISTILLED_NETWORK_NAME, "he"
        )
        return TrainingTask(
            _DISTILLED_NETWORK_NAME,
            recipe,
            replace(schedule, steps=steps, learning_rate=2.4 * schedule.learning_rate),
            features,
            lambda *_: model_inputs,
        )

    def _iter_densities(self, state: State, features: Array) -> Iterator[tuple[slice, Array]]:
        """Yield each block's row slice and the mean of the networks' p(z)."""
        settings, bins = self.settings, self.build_redshift_bins(state)
        network = Network(features.shape[1], settings.depth, settings.width, settings.bins)
        names = self.network_names
        if (first_kernel := state.get(f"{_DISTILLED_NETWORK_NAME}.0")) is not None:
            # Its width is read from the weights, because it differs between releases.
            network = replace(_shrink_network(network), width=first_kernel.shape[1])
            names = [_DISTILLED_NETWORK_NAME]
        members = [get_weights(state, name, network) for name in names]
        evaluator = BlockEvaluator(network, *members)
        for start in range(0, len(features), BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            member_terms = (
                bins.apply_softmax(logits, 1 / len(members)) for logits in evaluator(features[rows])
            )
            density = next(member_terms)
            for term in member_terms:
                density += term
            yield rows, density[: len(features) - start]


class DensityPhotoz(ColumnPhotoz):
    """Defers to the flagger, which derives both the photo-z and the score from one p(z)."""

    def validate_spec(self) -> None:
        if self.spec.method not in ("density", "width"):
            raise ValueError('photoz.method = "density" needs method = "density" or "width"')


def _shrink_network(network: Network) -> Network:
    """Return the distilled network's shape. Narrow networks are fast enough already."""
    width = max(min(network.width, _MIN_DISTILLED_WIDTH), network.width // 2)
    return replace(network, depth=max(1, network.depth - 1), width=width)


def _compute_raw_features(inputs: Inputs) -> Array:
    values = inputs.stack_magnitudes_and_colours()
    if inputs.auxiliary_features.shape[1]:  # even an empty float64 block would promote the dtype
        return np.hstack([values, inputs.auxiliary_features])
    return values


def _compute_features(state: State, inputs: Inputs) -> Array:
    """Standardise magnitudes, colours and auxiliary features, and append missing-value indicators.

    A missing auxiliary feature becomes the mean.
    """
    features = _compute_raw_features(inputs)
    mean, std = np.array([state["mean"], state["sd"]], features.dtype)
    features -= mean
    features /= std
    if inputs.auxiliary_features.size:
        features[np.isnan(features)] = 0
    features.clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE, out=features)
    if inputs.missing_mask is not None and (indicator_columns := state["absences"]):
        features = np.hstack([features, inputs.missing_mask[:, indicator_columns]])
    return np.asarray(features, np.float32)
