"""Estimate a `PhotometricTransfer` from a catalog without redshifts, by maximum likelihood.

Nested hypotheses are compared by likelihood ratio, and the simplest adequate one is returned:
selection alone, offsets between bands, a common offset, and extra noise.
"""

from dataclasses import dataclass

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.galaxies.scaling import Scaling
from pzbench.common.galaxies.values import Galaxies
from pzbench.survey.shift.reference import (
    Components,
    PhotometryReference,
    measure_flux_errors,
    measure_magnitudes,
)
from pzbench.survey.shift.transfer import PhotometricTransfer, convert_to_flux
from pzbench.survey.shift.transfer_likelihood import (
    NOISE_VARIANCE,
    OFFSET,
    SCATTER_VARIANCE,
    TransferFit,
    TransferLikelihood,
)

_MAX_ROWS, _MIN_OVERLAP_ROWS = 3000, 50
_MAX_OVERLAP_ITERATIONS, _OVERLAP_TOLERANCE = 6, 0.05
# The mixture underestimates the density this close to a sharp faint limit, in components' sigmas.
_FAINT_MARGIN_IN_SIGMAS = 0.4
# The log likelihood per row that the mixture's own misfit can yield: on any catalog, and for each
# nat by which selection has moved the weights, since a narrow selection shows more of the misfit.
_MISFIT_GAIN, _MISFIT_GAIN_PER_DIVERGENCE = 0.02, 0.1
# A true transfer usually lowers the divergence. One that raises it needs this many times that gain.
_SELECTION_MISFIT_FACTOR = 2.5
_MAX_ARTEFACT_OFFSET = 0.1  # in magnitudes
# A fit that leaves more of the rows unexplained is poor.
_MAX_BACKGROUND_WEIGHT = 0.1
# A catalog whose weights diverge less, in nats, is an unselected sample of the reference.
_MAX_UNSELECTED_DIVERGENCE = 0.15
# The free weights absorb the rest, by moving galaxies to broader components. Measured by injection.
_RECOVERED_NOISE_FRACTION = 0.88
_MIN_ERROR_RATIO = 1.4  # errors vary this much between parts of one survey


@dataclass(frozen=True)
class Comparison:
    """One set of rows, fitted by selection alone and with the best transfer."""

    likelihood: TransferLikelihood
    null: TransferFit
    best: TransferFit

    @classmethod
    def fit(
        cls, components: Components, scaling: Scaling, magnitudes: Array, offsets: Array
    ) -> "Comparison":
        """Search from `offsets`, and unless selection suffices also from the catalog's medians."""
        likelihood = TransferLikelihood(components, scaling, magnitudes)
        null = likelihood.evaluate_offsets(0 * offsets)
        start = likelihood.evaluate_offsets(offsets) if offsets.any() else null
        fits = [likelihood.maximize(start)]
        if null.background_weight > _MAX_BACKGROUND_WEIGHT or is_significant_gain(fits[0], null):
            differences = _compute_median_differences(magnitudes, components)
            for offsets in differences, differences - np.median(differences):
                fits.append(likelihood.maximize(likelihood.evaluate_offsets(offsets)))
        return cls(likelihood, null, max(fits, key=lambda fit: fit.log_likelihood))


def is_significant_gain(fit: TransferFit, baseline: TransferFit, misfit_factor: float = 1) -> bool:
    """Whether `fit` is better by more than misfit, overfitting and two standard errors."""
    gains = fit.log_likelihoods - baseline.log_likelihoods
    gains = gains[~np.isnan(gains)]
    misfit = _MISFIT_GAIN + _MISFIT_GAIN_PER_DIVERGENCE * fit.divergence
    sampling_noise = fit.parameters.size / len(gains) + 2 * gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > misfit_factor * misfit + sampling_noise)


def _is_selection_artefact(fit: TransferFit, baseline: TransferFit) -> bool:
    """Whether `fit` gains little, and needs a stronger selection than `baseline` does."""
    return fit.divergence > baseline.divergence and not is_significant_gain(
        fit, baseline, _SELECTION_MISFIT_FACTOR
    )


def estimate_transfer(
    reference: PhotometryReference, scaling: Scaling, target: Galaxies
) -> PhotometricTransfer:
    """Return the identity unless `target`, in random order, differs by more than selection."""
    components, magnitudes = reference.build_components(), measure_magnitudes(target, scaling)
    offsets = np.zeros(magnitudes.shape[1])
    identity = PhotometricTransfer.make_identity(len(offsets), scaling.softening is not None)
    if not len(target):
        return identity
    # An offset changes which rows overlap the training range, so the fit is repeated on those.
    rows = select_overlap(components, scaling, magnitudes, offsets)
    for _ in range(_MAX_OVERLAP_ITERATIONS):
        fitted_rows = np.arange(len(target))[:_MAX_ROWS] if rows is None else rows
        comparison = Comparison.fit(components, scaling, magnitudes[fitted_rows], offsets)
        is_shifted = is_significant_gain(comparison.best, comparison.null)
        previous_offsets, offsets = offsets, comparison.best.parameters[OFFSET]
        tolerance = _OVERLAP_TOLERANCE * (1 if previous_offsets.any() else 4)
        if rows is None or not is_shifted or np.abs(offsets - previous_offsets).max() < tolerance:
            break
        # Rows beyond the range hold the fit back, so one that is still moving is extrapolated.
        step = (offsets - previous_offsets) * previous_offsets.any()
        rows = select_overlap(components, scaling, magnitudes, offsets + step)
    likelihood, null, best = comparison.likelihood, comparison.null, comparison.best
    # Beyond the training range a catalog may only be deeper, unless it is a shifted copy.
    if rows is None and not (is_shifted and best.is_unselected(_MAX_UNSELECTED_DIVERGENCE)):
        return identity

    is_shifted &= best.background_weight < 2 * _MAX_BACKGROUND_WEIGHT
    parameters = (
        _simplify_transfer(components, scaling, comparison, magnitudes)
        if is_shifted
        else null.parameters
    )
    is_shifted = bool(parameters.any())
    if abs(np.median(parameters[OFFSET])) > _OVERLAP_TOLERANCE:
        parameters = _refine_common_offset(components, scaling, magnitudes, parameters)
    reported_noise = _measure_reported_noise(reference, scaling, target, parameters[OFFSET])
    reported = np.zeros_like(parameters)
    reported[NOISE_VARIANCE] = (reported_noise / likelihood.noise_units) ** 2
    if is_shifted and (parameters[NOISE_VARIANCE:].any() or reported.any()):
        sliced = components.slice_by_brightness()
        refined = TransferLikelihood(sliced, scaling, magnitudes[fitted_rows])
        parameters = _refine_noise(refined, parameters, reported)
        # A faint subset of noisy photometry scatters more than its components do on average.
        has_offset = np.abs(parameters[OFFSET]).max() > _MAX_ARTEFACT_OFFSET
        if not (reported.any() or has_offset) and _is_selection_artefact(
            refined.fit_weights(parameters), refined.fit_weights(0 * parameters)
        ):
            return identity
    elif not is_shifted:
        # Errors reveal noise that is too small to be significant, unless the scatter denies it.
        if not reported.any() or is_significant_gain(null, likelihood.fit_weights(reported)):
            return identity
        parameters = reported
    noise = np.sqrt(parameters[NOISE_VARIANCE]) * likelihood.noise_units
    has_limit = (noise > 0) & (not identity.fluxes)
    return PhotometricTransfer(
        fluxes=identity.fluxes,
        offsets=parameters[OFFSET].round(3).tolist(),
        noise=noise.tolist(),
        scatter=np.sqrt(parameters[SCATTER_VARIANCE]).round(3).tolist(),
        reported_noise=reported_noise.tolist(),
        detection_limits=(likelihood.detection_limits * has_limit).tolist(),
    )


def are_equivalent_transfers(
    reference: PhotometryReference,
    scaling: Scaling,
    target: Galaxies,
    estimated: PhotometricTransfer,
    other: PhotometricTransfer,
) -> bool:
    """Whether `other` explains `target` about as well as the transfer `estimated` from it."""
    magnitudes = measure_magnitudes(target, scaling)[:_MAX_ROWS]
    sliced = reference.build_components().slice_by_brightness()
    likelihood = TransferLikelihood(sliced, scaling, magnitudes)
    estimated_fit, other_fit = (
        likelihood.fit_weights(likelihood.to_parameters(item)) for item in (estimated, other)
    )
    return not is_significant_gain(estimated_fit, other_fit)


def select_overlap(
    components: Components, scaling: Scaling, magnitudes: Array, offsets: Array
) -> Array | None:
    """Return rows in the training range both with and without `offsets`, or None if too few are."""
    band, bright, faint = _find_training_range(components, scaling)
    values = magnitudes[:, band, None] - [0, offsets[band]]
    rows = np.flatnonzero(~((values < bright) | (values > faint)).any(axis=1))
    return rows[:_MAX_ROWS] if len(rows) >= min(_MIN_OVERLAP_ROWS, len(values) / 2) else None


def _find_training_range(components: Components, scaling: Scaling) -> tuple[int, float, float]:
    """Return the band with the sharpest faint end (the selection band), and its training range."""
    mean, covariance = components.compute_moments()
    band = int(np.argmin((scaling.limit - mean) / np.sqrt(np.diag(covariance))))
    return band, scaling.central[0][1 + band], scaling.limit[band]


def _is_shifted_copy(
    components: Components, scaling: Scaling, magnitudes: Array, parameters: Array
) -> bool:
    """Whether the whole catalog, less its offsets, is an unselected sample of the reference."""
    refined = _refine_common_offset(components, scaling, magnitudes, parameters)
    likelihood = TransferLikelihood(components, scaling, magnitudes[:_MAX_ROWS])
    return likelihood.fit_weights(refined).is_unselected(_MAX_UNSELECTED_DIVERGENCE)


def _compute_median_differences(magnitudes: Array, components: Components) -> Array:
    differences = np.ma.masked_invalid(magnitudes - components.compute_moments()[0])
    return np.asarray(np.ma.median(differences, axis=0).filled(0))


def _simplify_transfer(
    components: Components, scaling: Scaling, comparison: Comparison, magnitudes: Array
) -> Array:
    """Drop the median offset, the noise and the other offsets, unless each is significant."""
    likelihood, best = comparison.likelihood, comparison.best
    parameters = best.parameters.copy()
    parameters[OFFSET] -= np.median(parameters[OFFSET])
    centred = likelihood.maximize(likelihood.fit_weights(parameters), fix_mean=True)
    has_common_offset = _has_common_offset(components, scaling, comparison, centred, magnitudes)
    fit = best if has_common_offset else centred
    if not is_significant_gain(fit, comparison.null):
        return comparison.null.parameters
    noiseless = likelihood.maximize(
        likelihood.evaluate_offsets(fit.parameters[OFFSET]), [OFFSET], fix_mean=True
    )
    is_noiseless = is_significant_gain(noiseless, comparison.null) and not is_significant_gain(
        fit, noiseless
    )
    parameters = (noiseless if is_noiseless else fit).parameters.copy()
    parameters[OFFSET] -= 0 if has_common_offset else np.median(parameters[OFFSET])
    return parameters


def _has_common_offset(
    components: Components,
    scaling: Scaling,
    comparison: Comparison,
    centred: TransferFit,
    catalog_magnitudes: Array,
) -> bool:
    """Brightness sets the width of the locus, so a change in noise can imitate a common offset."""
    best, magnitudes = comparison.best, comparison.likelihood.magnitudes
    if not is_significant_gain(best, centred):
        return False
    if is_significant_gain(best, comparison.likelihood.evaluate_offsets(best.parameters[OFFSET])):
        # Only the sliced components model that noise closely enough.
        sliced = TransferLikelihood(components.slice_by_brightness(), scaling, magnitudes)
        shifted, unshifted = (
            sliced.maximize(sliced.fit_weights(fit.parameters), fix_mean=True)
            for fit in (best, centred)
        )
        return is_significant_gain(shifted, unshifted)
    likelihood = TransferLikelihood(components.reduce_noise(), scaling, magnitudes)
    less_noisy = likelihood.fit_weights(centred.parameters)
    # Deeper photometry has the narrow locus of brighter galaxies, as with a positive offset.
    if np.median(best.parameters[OFFSET]) > 0 and _is_selection_artefact(best, less_noisy):
        return _is_shifted_copy(components, scaling, catalog_magnitudes, best.parameters)
    # A true offset brings the weights closer to the reference's, unless the catalog is a selection.
    return best.divergence < centred.divergence or is_significant_gain(best, less_noisy)


def _refine_common_offset(
    components: Components, scaling: Scaling, magnitudes: Array, parameters: Array
) -> Array:
    """Refit `parameters` on all rows that are in the training range once the offsets are removed.

    The rows of `select_overlap` cover only one end of that range. The mixture's Gaussian tails
    describe such a selection badly, which biases a common offset.
    """
    band, bright, faint = _find_training_range(components, scaling)
    mean_sigma = components.weights @ np.sqrt(components.covariances[:, band, band])
    faint -= _FAINT_MARGIN_IN_SIGMAS * mean_sigma
    free_rows = [row for row, values in enumerate(parameters) if values.any()]
    for _ in range(_MAX_OVERLAP_ITERATIONS):
        offset = parameters[OFFSET, band]
        values = magnitudes[:, band] - offset
        rows = np.flatnonzero(~((values < bright) | (values > faint)))[:_MAX_ROWS]
        if len(rows) < _MIN_OVERLAP_ROWS:
            break
        likelihood = TransferLikelihood(components, scaling, magnitudes[rows])
        parameters = likelihood.maximize(likelihood.fit_weights(parameters), free_rows).parameters
        if abs(parameters[OFFSET, band] - offset) < _OVERLAP_TOLERANCE / 2:
            break
    return parameters


def _refine_noise(likelihood: TransferLikelihood, parameters: Array, reported: Array) -> Array:
    """Prefer the noise that the errors report, and then any flux noise, to a free fit."""
    best = likelihood.maximize(likelihood.fit_weights(parameters), fix_mean=True)
    start = np.vstack([best.parameters[OFFSET], reported[NOISE_VARIANCE:]])
    if reported.any() and not is_significant_gain(best, likelihood.fit_weights(start)):
        return start
    start[NOISE_VARIANCE] = best.parameters[NOISE_VARIANCE]
    fit = likelihood.maximize(
        likelihood.evaluate(start, best.weights), [OFFSET, NOISE_VARIANCE], fix_mean=True
    )
    has_scatter = best.log_likelihood - fit.log_likelihood > _MISFIT_GAIN
    parameters = (best if has_scatter else fit).drop_negligible_variances()
    parameters[NOISE_VARIANCE] /= _RECOVERED_NOISE_FRACTION**2
    return parameters


def _measure_reported_noise(
    reference: PhotometryReference, scaling: Scaling, target: Galaxies, offsets: Array
) -> Array:
    """Return each band's flux error in excess of the training catalog's, for fainter galaxies.

    There is none unless some band is noisier than the training catalog's shallower parts.
    """
    is_noisier = False
    noise, errors = np.zeros(len(offsets)), measure_flux_errors(target, scaling)
    magnitudes, gains = measure_magnitudes(target, scaling) - offsets, convert_to_flux(offsets)
    for band, curve in enumerate(reference.error_curves):
        rows = np.flatnonzero(~np.isnan(errors[:, band]))
        if curve and len(rows):
            rows = rows[magnitudes[rows, band] >= np.median(magnitudes[rows, band])]
            actual = errors[rows, band]
            expected = gains[band] * curve.compute_errors(magnitudes[rows, band])
            ratio = np.median(actual / expected)
            is_noisier |= bool(ratio > max(_MIN_ERROR_RATIO, curve.high_ratio))
            if ratio > _MIN_ERROR_RATIO:
                noise[band] = np.sqrt(np.median(actual**2 - expected**2).clip(0))
    return noise * is_noisier
