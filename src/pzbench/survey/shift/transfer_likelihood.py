"""The likelihood of a catalog, if it is a selection of transferred training galaxies.

Selection is a nuisance parameter with two parts. The weights of the reference mixture are free,
which absorbs smooth selection and cuts in redshift. Each component is also truncated at the
catalog's extremes in every magnitude and colour, which are the maximum-likelihood estimates of any
sharp cuts. Neither part can move galaxies off the training locus, as a transfer does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.galaxies.scaling import Scaling
from pzbench.survey.shift.masked_gaussians import MaskedGaussians, MaskedRows
from pzbench.survey.shift.reference import Components
from pzbench.survey.shift.transfer import (
    MAGNITUDES_PER_LOG_FLUX,
    PhotometricTransfer,
    convert_to_flux,
)

# The rows of a parameter array, whose columns are bands. Variances are in squared magnitudes, and
# that of the flux noise is at the reference's mean magnitude.
OFFSET, NOISE_VARIANCE, SCATTER_VARIANCE = _ALL_ROWS = range(3)
_NORMAL_GRID = np.linspace(-6, 6, 601)
_NORMAL_CDF = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in _NORMAL_GRID])
_MAGNITUDE_NODES, _MAGNITUDE_WEIGHTS = np.array([-1, 0, 1]) * 3**0.5, np.array([1, 4, 1]) / 6
# The quantiles at one standard deviation, which ignore the long faint tail of a noisy magnitude.
_NOISE_LEVELS = np.interp([-1, 1], _NORMAL_GRID, _NORMAL_CDF)
# A component cannot be reduced to a smaller tail, where it describes the galaxies badly.
_MIN_SELECTED_MASS = 0.02
_MAX_COLOUR_SPAN = 6  # in bands
_MIN_CUT_ROWS = 10
_NEGLIGIBLE_GAIN = 1e-3  # in log likelihood per row
_WEIGHT_ITERATIONS, _MAX_SCORING_ITERATIONS, _TOLERANCE = 10, 30, 5e-4
_MAX_OFFSET, _MAX_VARIANCE = 30, 1e4


@dataclass(frozen=True)
class TransferFit:
    parameters: Array
    weights: Array  # the fraction of rows in each component, and last in the background
    divergence: float  # Kullback-Leibler, of those weights from the reference's
    responsibilities: Array  # (rows, weights)
    log_likelihoods: Array  # in the order of the input; NaN for the rows that were omitted
    gradient: Array  # of their sum; like `information`, it is over the flattened parameters
    information: Array

    @property
    def log_likelihood(self) -> float:
        return float(np.nanmean(self.log_likelihoods))

    @property
    def background_weight(self) -> float:
        return float(self.weights[-1])

    def is_unselected(self, max_divergence: float) -> bool:
        """Whether the weights are the reference's, apart from sampling noise."""
        return self.divergence < max_divergence + len(self.weights) / 2 / len(self.responsibilities)

    def drop_negligible_variances(self) -> Array:
        """Return the parameters, with 0 for each variance that barely affects the likelihood."""
        information = np.diag(self.information).reshape(self.parameters.shape)
        gains = self.parameters**2 * information / 2 / len(self.responsibilities)
        gains[OFFSET] = np.inf
        return np.where(gains > _NEGLIGIBLE_GAIN, self.parameters, 0)

    def compute_step(self, free_rows: Sequence[int], fix_mean: bool) -> Array:
        """Return the Fisher scoring step, in which a variance at 0 may only grow."""
        parameter_rows = np.indices(self.parameters.shape)[0].ravel()
        is_offset = parameter_rows == OFFSET
        is_active = np.isin(parameter_rows, free_rows) & (
            is_offset | (self.parameters.ravel() > 0) | (self.gradient > 0)
        )
        diagonal = np.diag(self.information)
        information = self.information + np.diag(1e-6 * diagonal + 1)
        information += fix_mean * 1e3 * diagonal[is_offset].max() * np.outer(is_offset, is_offset)
        step = np.zeros(len(is_active))
        step[is_active] = np.linalg.solve(
            information[is_active][:, is_active], self.gradient[is_active]
        )
        return step.reshape(self.parameters.shape)


class TransferLikelihood:
    def __init__(self, components: Components, scaling: Scaling, magnitudes: Array) -> None:
        self.rows = MaskedRows.from_values(magnitudes)
        self.row_count, self.band_count = int(self.rows.row_counts.sum()), magnitudes.shape[1]
        self.weights, self.means, self.covariances = components
        self.magnitudes, self._softening = magnitudes, scaling.softening
        self._is_flux = scaling.softening is not None
        self._pivots, total_covariance = components.compute_moments()

        identity = np.eye(self.band_count)
        colours = [identity[:-span] - identity[span:] for span in range(1, _MAX_COLOUR_SPAN)]
        self._directions = np.vstack([identity, *colours])
        values = np.nan_to_num(magnitudes) @ self._directions.T
        is_known = np.isnan(magnitudes) @ np.abs(self._directions.T) == 0
        is_known &= is_known.sum(axis=0) >= _MIN_CUT_ROWS
        lower = values.min(axis=0, where=is_known, initial=np.inf)
        upper = values.max(axis=0, where=is_known, initial=-np.inf)
        self._bounds = np.where(is_known.any(axis=0), [lower, upper], [[-1e3], [1e3]])
        faintest = np.fmax.reduce(magnitudes, axis=0)
        self.detection_limits = np.nan_to_num(convert_to_flux(faintest))

        # Rows that fit no component, such as stars, get the density of a broad Gaussian's tail.
        total = total_covariance + identity / 10
        self._log_background = np.repeat(
            [
                -np.linalg.slogdet(total[mask][:, mask])[1] / 2 - mask.sum() / 2 - 2
                for mask in self.rows.masks
            ],
            self.rows.row_counts,
        )

    def compute_flux(self, magnitudes: Array) -> Array:
        """Return fluxes in the unit of `PhotometricTransfer.noise`."""
        if self._softening is None:
            return convert_to_flux(magnitudes)
        return np.asarray(2 * np.sinh(magnitudes / -MAGNITUDES_PER_LOG_FLUX) * self._softening)

    @property
    def noise_units(self) -> Array:
        """The flux noise of each band whose `NOISE_VARIANCE` is 1."""
        slope = np.hypot(self.compute_flux(self._pivots), 2 * np.array(self._softening or 0))
        return np.asarray(slope / MAGNITUDES_PER_LOG_FLUX)

    def to_parameters(self, transfer: PhotometricTransfer) -> Array:
        variances = np.vstack([transfer.noise / self.noise_units, transfer.scatter]) ** 2
        return np.vstack([transfer.offsets, variances])

    def compute_changes(self, parameters: Array) -> Array:
        """Return the mean and variance of the change in each component's detected magnitudes."""
        deviations = np.sqrt(np.diagonal(self.covariances, 0, 1, 2))
        clean = self.means + _MAGNITUDE_NODES[:, None, None] * deviations
        flux = self.compute_flux(clean) * convert_to_flux(parameters[OFFSET])
        noise = np.sqrt(parameters[NOISE_VARIANCE]) * self.noise_units
        # Without noise no galaxy crosses the limit, so its magnitude is unchanged.
        limits = np.minimum(self.detection_limits, flux / 2)
        lost = _compute_normal_cdf((limits - flux) / (noise + 1e-300)) * (not self._is_flux)
        levels = lost + (1 - lost) * _NOISE_LEVELS[:, None, None, None]
        flux = flux + noise * np.interp(levels, _NORMAL_CDF, _NORMAL_GRID)
        if self._softening is None:
            log_flux = np.log(np.maximum(flux, limits))
        else:
            log_flux = np.arcsinh(flux / 2 / self._softening)
        changes = -MAGNITUDES_PER_LOG_FLUX * log_flux - clean
        weights = _MAGNITUDE_WEIGHTS[:, None, None] * (1 - lost)
        weights /= weights.sum(axis=0) * len(_NOISE_LEVELS)
        mean = (weights * changes).sum(axis=(0, 1))
        variance = (weights * (changes - changes.mean(axis=0)) ** 2).sum(axis=(0, 1))
        return np.array([mean, variance + parameters[SCATTER_VARIANCE]])

    def build_gaussians(self, changes: Array) -> MaskedGaussians:
        extra_covariances = changes[1][:, :, None] * np.eye(self.band_count)
        return MaskedGaussians(
            self.rows, self.means + changes[0], self.covariances + extra_covariances
        )

    def evaluate(
        self,
        parameters: Array,
        weights: Array | None = None,
        iteration_count: int = _WEIGHT_ITERATIONS,
    ) -> TransferFit:
        """Refit the `weights` at `parameters`, and differentiate the likelihood there."""
        changes = self.compute_changes(parameters)
        gaussians = self.build_gaussians(changes)
        log_masses, mass_gradients = self._compute_selected_masses(gaussians)
        log_ratios = gaussians.compute_log_densities(-log_masses)
        log_ratios = np.column_stack([log_ratios, self._log_background])
        log_peaks = log_ratios.max(axis=1)
        densities = np.exp((log_ratios - log_peaks[:, None]).clip(-40).astype(np.float32))
        weights = np.append(self.weights, 0.01) if weights is None else weights + 1e-4
        weights = weights.astype(np.float32)
        for _ in range(iteration_count):
            weights = weights * (1 / (densities @ weights) @ densities) / self.row_count + 1e-9
        totals = densities @ weights
        responsibilities = densities * weights / totals[:, None]
        gradients = gaussians.compute_gradients(responsibilities[:, :-1])

        # A band's changes depend on its own parameters alone, so each row is perturbed at once.
        steps = 1e-5 + 1e-2 * parameters * (np.arange(3) != OFFSET)[:, None]
        jacobian = np.array(
            [
                (self.compute_changes(parameters + steps * is_row[:, None]) - changes) / step
                for is_row, step in zip(np.eye(3), steps, strict=True)
            ]
        )
        change_gradients = np.array(
            [gradients.mean, np.diagonal(gradients.covariance, 0, 1, 2) / 2]
        )
        change_gradients -= (gradients.counts[..., None] * mass_gradients).sum(axis=1)
        change_information = np.array([gradients.mean_information, gradients.variance_information])
        information = np.einsum("pmka,mkab,qmkb->paqb", jacobian, change_information, jacobian)
        log_likelihoods = np.full(len(self.magnitudes), np.nan)
        log_likelihoods[np.concatenate(self.rows.row_indices)] = np.log(totals) + log_peaks
        return TransferFit(
            parameters,
            weights,
            float(weights[:-1] @ np.log(weights[:-1] / self.weights)),
            responsibilities,
            log_likelihoods,
            np.einsum("pmkb,mkb->pb", jacobian, change_gradients).ravel(),
            information.reshape(parameters.size, -1),
        )

    def fit_weights(self, parameters: Array) -> TransferFit:
        """`evaluate` from the reference's weights, which need more iterations."""
        return self.evaluate(parameters, iteration_count=4 * _WEIGHT_ITERATIONS)

    def evaluate_offsets(self, offsets: Array) -> TransferFit:
        """`fit_weights` with no extra noise."""
        return self.fit_weights(np.vstack([offsets, np.zeros((2, self.band_count))]))

    def maximize(
        self, fit: TransferFit, free_rows: Sequence[int] = _ALL_ROWS, fix_mean: bool = False
    ) -> TransferFit:
        """Run Fisher scoring with an adaptive step. `fix_mean` holds the mean of the offsets."""
        step_size = 1.0
        for _ in range(_MAX_SCORING_ITERATIONS):
            parameters = fit.parameters + step_size * fit.compute_step(free_rows, fix_mean)
            parameters[OFFSET] = parameters[OFFSET].clip(-_MAX_OFFSET, _MAX_OFFSET)
            parameters[NOISE_VARIANCE:] = parameters[NOISE_VARIANCE:].clip(0, _MAX_VARIANCE)
            candidate = self.evaluate(parameters, fit.weights)
            gain = candidate.log_likelihood - fit.log_likelihood
            if gain > 0:
                fit = candidate
            if abs(gain) < _TOLERANCE or step_size < 0.1:
                break
            step_size = step_size * 1.5 if gain > 0 else step_size / 3
        return fit

    def _compute_selected_masses(self, gaussians: MaskedGaussians) -> tuple[Array, Array]:
        """Return the log mass within the cuts, by pattern and component, and its gradient.

        Only the tightest cut that a pattern observes is applied. The others mostly follow from it.
        """
        directions, components = self._directions, np.arange(len(self.means))
        deviations = np.sqrt((directions @ gaussians.covariances * directions).sum(axis=2))
        scores = (self._bounds[:, None] - gaussians.means @ directions.T) / deviations
        masses = np.diff(_compute_normal_cdf(scores), axis=0)[0] + _MIN_SELECTED_MASS
        is_hidden = ~self.rows.masks @ directions.T.astype(bool)
        cuts = np.where(is_hidden[:, None], np.inf, masses).argmin(axis=2)
        mass, score = masses[components, cuts], scores[:, components, cuts]
        slopes = directions[cuts] / deviations[components, cuts, None]
        edges = np.exp(-(score**2) / 2) / math.sqrt(2 * math.pi) / mass
        by_mean, by_variance = edges[0] - edges[1], edges[0] * score[0] - edges[1] * score[1]
        gradients = by_mean[..., None] * slopes, by_variance[..., None] * slopes**2 / 2
        return np.log(mass), np.array(gradients)


def _compute_normal_cdf(values: Array) -> Array:
    """Interpolate a table, since importing SciPy takes longer than the whole check."""
    return np.asarray(np.interp(values, _NORMAL_GRID, _NORMAL_CDF))
