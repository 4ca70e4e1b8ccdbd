"""The inverse of a transfer: a catalog as the training survey might have observed it."""

from dataclasses import replace

import numpy as np

from pzbench.common.arrays import Array
from pzbench.common.galaxies.scaling import Scaling
from pzbench.common.galaxies.values import Galaxies
from pzbench.survey.shift.reference import PhotometryReference, measure_magnitudes
from pzbench.survey.shift.transfer import (
    MAGNITUDES_PER_LOG_FLUX,
    PhotometricTransfer,
    convert_to_flux,
)
from pzbench.survey.shift.transfer_likelihood import NOISE_VARIANCE, TransferLikelihood


def undo_transfer(
    transfer: PhotometricTransfer,
    reference: PhotometryReference,
    scaling: Scaling,
    galaxies: Galaxies,
    rng: np.random.Generator,
) -> Galaxies:
    """Subtract the offsets, and replace each noisy value with a draw from its posterior."""
    inverse = PhotometricTransfer.make_identity(len(transfer.offsets), transfer.fluxes)
    inverse = inverse.model_copy(update={"offsets": [-offset for offset in transfer.offsets]})
    clean = inverse.apply(galaxies, rng)
    if not transfer.adds_noise:
        return clean
    likelihood = TransferLikelihood(
        reference.build_components().slice_by_brightness(),
        scaling,
        measure_magnitudes(galaxies, scaling),
    )
    parameters = likelihood.to_parameters(transfer)
    magnitudes = np.full(galaxies.photometry.shape, np.nan)
    rows, draws = _draw_clean_magnitudes(likelihood, parameters, rng)
    magnitudes[rows] = draws
    is_drawn = (
        parameters[NOISE_VARIANCE:].any(axis=0) & ~galaxies.unobserved & ~np.isnan(magnitudes)
    )
    # Noise explains a non-detection only if the training survey could have detected the galaxy.
    is_drawn &= galaxies.detected | (magnitudes < scaling.limit)

    flux = likelihood.compute_flux(magnitudes)
    photometry, auxiliary_values = clean.photometry.copy(), clean.auxiliary_values.copy()
    photometry[is_drawn] = (flux if transfer.fluxes else magnitudes)[is_drawn]
    for band, curve in enumerate(reference.error_curves):
        if curve:
            rows = is_drawn[:, band] & (
                transfer.reported_noise[band] > 0 or ~clean.detected[:, band]
            )
            errors = curve.compute_errors(magnitudes[rows, band])
            if not transfer.fluxes:
                errors *= MAGNITUDES_PER_LOG_FLUX / convert_to_flux(magnitudes[rows, band])
            auxiliary_values[rows, band] = errors
    return replace(
        clean,
        photometry=photometry,
        auxiliary_values=auxiliary_values,
        detected=clean.detected | is_drawn,
    )


def _draw_clean_magnitudes(
    likelihood: TransferLikelihood, parameters: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the rows that the mixture explains, and posterior draws by Matheron's rule."""
    changes = likelihood.compute_changes(parameters)
    cumulative = likelihood.fit_weights(parameters).responsibilities.cumsum(axis=1)
    components = (cumulative < rng.random((len(cumulative), 1))).sum(axis=1)
    is_explained = components < len(likelihood.means)
    rows = np.concatenate(likelihood.rows.row_indices)[is_explained]
    patterns = np.repeat(np.arange(len(likelihood.rows.masks)), likelihood.rows.row_counts)
    components, patterns = components[is_explained], patterns[is_explained]

    standard_normals = rng.standard_normal((2, len(rows), likelihood.band_count))
    roots = np.linalg.cholesky(likelihood.covariances)[components]
    prior_draws = likelihood.means[components] + np.matvec(roots, standard_normals[0])
    shifts, variances = changes[:, components]
    simulated = prior_draws + shifts + np.sqrt(variances) * standard_normals[1]
    gains = likelihood.covariances @ likelihood.build_gaussians(changes).precisions
    residuals = np.nan_to_num(likelihood.magnitudes[rows] - simulated)
    return rows, prior_draws + np.matvec(gains[patterns, components], residuals)
