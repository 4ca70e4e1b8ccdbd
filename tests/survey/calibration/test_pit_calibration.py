"""One calibrated p(z) gives the interval, the exported bins and the evaluation."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

import pzbench
from pzbench.common.methods.density_calibration import (
    INTERVAL_QUANTILES,
    PdfCalibrator,
    compute_sharpness,
    compute_smooth_pit,
)
from pzbench.common.methods.density_cdf import BinnedCdf
from pzbench.common.metrics.pdf_quality import (
    compute_cde_loss,
    compute_ks_distance,
    compute_pit_values,
)
from pzbench.survey.calibration.pit_calibration import fit_pdf_calibration

BIN_COUNT, BIN_WIDTH = 96, 0.015
EDGES = np.expm1(BIN_WIDTH * np.arange(BIN_COUNT + 1))


def simulate_pdfs(row_count, seed, smoothing, sigma_range=(0.6, 4)):
    """Gaussian p(z), widened by `smoothing` bins, and their true redshifts."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(35, 60, row_count)
    sigmas = np.exp(rng.uniform(*np.log(sigma_range), row_count))
    cdf = norm.cdf(np.arange(BIN_COUNT + 1), centres[:, None], np.hypot(sigmas, smoothing)[:, None])
    pdf = (np.diff(cdf) + 1e-15).astype(np.float32)
    return pdf, np.expm1(BIN_WIDTH * rng.normal(centres, sigmas))


def fit_calibration(pdf, redshift, prior=None, weights=None):
    weights = np.ones(len(pdf)) if weights is None else weights
    pit = compute_smooth_pit(pdf, EDGES, redshift)
    return fit_pdf_calibration(pit, compute_sharpness(pdf), weights, BIN_COUNT, prior)


def apply_calibration(calibration, pdf):
    calibrator, cdf = PdfCalibrator(calibration, BIN_COUNT, BIN_WIDTH), BinnedCdf(pdf)
    map_indices = calibrator.select_maps(pdf)
    calibrated = np.empty((len(pdf), len(calibrator.edges) - 1), np.float32)
    calibrator.compute_pdf(cdf, map_indices, calibrated)
    return calibrated, calibrator.edges, calibrator.compute_interval(cdf, map_indices)


def get_exported_pdf(flags):
    pdf = flags.filter(regex="^p_")
    return pdf.to_numpy(), np.array([0, *(float(name.split("_")[2]) for name in pdf)])


@pytest.mark.parametrize("bin_count", [9, 24, 96, 100])
def test_the_two_level_cdf_equals_the_cumulative_sum(bin_count):
    pdf = np.random.default_rng(0).dirichlet(np.ones(bin_count), 50).astype(np.float32)
    cdf, expected = BinnedCdf(pdf), pdf.cumsum(axis=1, dtype=float) - pdf
    np.testing.assert_allclose(cdf.to_array(), expected, atol=1e-6)
    expected_bins = (expected <= INTERVAL_QUANTILES[..., None]).sum(axis=-1) - 1
    assert (cdf.find_bins(INTERVAL_QUANTILES) - cdf.row_offsets == expected_bins).all()


def test_sharp_and_broad_pdfs_are_both_calibrated():
    calibration = fit_calibration(*simulate_pdfs(5000, 0, smoothing=0.7))
    pdf, redshift = simulate_pdfs(6000, 1, smoothing=0.7)
    calibrated, edges, (low, high) = apply_calibration(calibration, pdf)
    raw_distance = compute_ks_distance(compute_pit_values(pdf, EDGES, redshift))
    assert compute_ks_distance(compute_pit_values(calibrated, edges, redshift)) < raw_distance / 2
    assert compute_cde_loss(calibrated, edges, redshift) < compute_cde_loss(pdf, EDGES, redshift)
    for rows in np.array_split(compute_sharpness(pdf).argsort(), 3):
        is_covered = ((low <= redshift) & (redshift <= high))[rows]
        assert is_covered.mean() == pytest.approx(0.683, abs=0.04)


@pytest.mark.parametrize("subdivisions", [1, 2, 4])
def test_the_interval_is_that_of_the_calibrated_bins(subdivisions):
    pdf, redshift = simulate_pdfs(1000, 0, smoothing=1)
    calibration = fit_calibration(pdf, redshift).model_copy(update={"subdivisions": subdivisions})
    pdf[:2] = 1e-15
    pdf[0, 0] = pdf[1, -1] = 1  # at the ends of the grid
    calibrated, edges, interval = apply_calibration(calibration, pdf)
    assert calibrated.min() > 0
    np.testing.assert_allclose(calibrated.sum(axis=1), 1, atol=1e-5)
    for bound, probability in zip(interval, INTERVAL_QUANTILES[:, 0], strict=True):
        actual = compute_pit_values(calibrated, edges, bound)
        np.testing.assert_allclose(actual, probability, atol=1e-4)


def test_the_resolution_follows_the_sharpness():
    sigma_ranges = (3, 5), (0.9, 1), (0.3, 0.5)
    calibrations = [fit_calibration(*simulate_pdfs(500, 0, 0.1, sigmas)) for sigmas in sigma_ranges]
    assert [calibration.subdivisions for calibration in calibrations] == [2, 3, 4]


def test_weights_select_the_population_and_few_rows_keep_the_prior():
    pdf, redshift = map(
        np.concatenate, zip(simulate_pdfs(2000, 0, 0), simulate_pdfs(2000, 1, 2), strict=True)
    )
    calibrated_half, widened_half = (
        fit_calibration(pdf, redshift, weights=np.repeat(weights, 2000))
        for weights in ([1, 0], [0, 1])
    )
    assert np.abs(calibrated_half.coefficients).max() < 0.1
    assert np.abs(widened_half.coefficients).max() > 0.5
    assert fit_calibration(pdf[:20], redshift[:20], widened_half) == widened_half


@pytest.fixture(scope="module")
def model(mock, tiny):
    settings = tiny | {"density.networks": 1, "density.epochs": 8, "split.folds": 0}
    return pzbench.fit(mock(8000, 0), backend="numpy", settings=settings)


def test_flags_and_evaluation_have_the_same_pdf(model, mock, tmp_path):
    model.save(tmp_path / "model")
    loaded, galaxies = pzbench.load(tmp_path / "model"), mock(3000, 1)
    flags = loaded.flag(galaxies, pdf=True)
    pdf, edges = get_exported_pdf(flags)
    for name, probability in zip(("z_low", "z_high"), INTERVAL_QUANTILES[:, 0], strict=True):
        actual = compute_pit_values(pdf, edges, flags[name].to_numpy())
        np.testing.assert_allclose(actual, probability, atol=2e-3)  # the edges have 4 decimals
    distance = compute_ks_distance(compute_pit_values(pdf, edges, galaxies["redshift"].to_numpy()))
    assert distance < 0.04
    assert loaded.evaluate(galaxies).pdf_quality["before"].pit_ks == pytest.approx(
        distance, abs=1e-3
    )

    raw_model = replace(model, card=model.card.model_copy(update={"pdf_calibration": None}))
    assert raw_model.evaluate(galaxies).pdf_quality["before"].pit_ks > 0.06
    columns = ["z_phot", "co_score", "z_second"]
    assert raw_model.flag(galaxies)[columns].equals(flags[columns])


def test_a_follow_up_sample_recalibrates_the_pdf(model, mock):
    def make_scattered_mock(seed):
        galaxies = mock(3000, seed)
        scatter = np.random.default_rng(seed).lognormal(0, 0.04, len(galaxies))
        return galaxies.assign(redshift=((1 + galaxies["redshift"]) * scatter - 1).clip(0.01))

    galaxies, recalibrated = make_scattered_mock(1), model.calibrate(make_scattered_mock(2))
    before, after = (candidate.flag(galaxies, pdf=True) for candidate in (model, recalibrated))
    assert list(after) == list(before)
    assert galaxies["redshift"].between(before["z_low"], before["z_high"]).mean() < 0.62
    coverage = galaxies["redshift"].between(after["z_low"], after["z_high"]).mean()
    assert coverage == pytest.approx(0.683, abs=0.04)
    assert model.calibrate(threshold=0.3).card.pdf_calibration == model.card.pdf_calibration


def test_a_follow_up_sample_replaces_a_stored_models_interval_scale(mock):
    stored = pzbench.load(Path(__file__).parents[2] / "stored/v3/density.safetensors")
    flags = stored.calibrate(mock(2000, 5)).flag(mock(200, 6), pdf=True)
    actual = compute_pit_values(*get_exported_pdf(flags), flags["z_high"].to_numpy())
    assert stored.card.interval_scale != 1
    np.testing.assert_allclose(actual, INTERVAL_QUANTILES[1, 0], atol=2e-3)
