"""`PhotometricTransfer` and its estimator, without any network."""

import numpy as np
import pytest

from pzbench.common.galaxies.scaling import Scaling
from pzbench.common.galaxies.values import Galaxies, MissingValueRules, Status
from pzbench.survey.shift.reference import PhotometryReference
from pzbench.survey.shift.transfer import PhotometricTransfer, convert_to_flux
from pzbench.survey.shift.transfer_estimation import estimate_transfer

BANDS = [f"mock_{band}" for band in "ugriz"]
NOISE = convert_to_flux(np.array([25.4, 26, 25.6, 25, 24.4])) / 5


def build_galaxies(values, errors=None, fluxes=False):
    rules = (
        MissingValueRules.from_fluxes(values)
        if fluxes
        else MissingValueRules.make_for_magnitudes(values.shape[1])
    )
    rules = MissingValueRules(**vars(rules) | {"partial": True})
    return Galaxies.from_arrays(rules, values, errors, 0 if errors is None else errors.shape[1])


def build_transfer(fluxes=False, **fields):
    values = {name: np.broadcast_to(value, 5).tolist() for name, value in fields.items()}
    return PhotometricTransfer.make_identity(5, fluxes).model_copy(update=values)


def fit_estimator(training, fluxes=False):
    scaling = Scaling.fit(training, fluxes, "standard", allow_missing_bands=True)
    reference = PhotometryReference.fit(training, scaling)
    return lambda target: estimate_transfer(reference, scaling, target)


@pytest.fixture(scope="module")
def magnitudes(mock):
    """Training rows and target rows."""
    return np.split(mock(7000, 0)[BANDS].to_numpy(float), [4000])


@pytest.fixture(scope="module")
def estimate(magnitudes):
    return fit_estimator(build_galaxies(magnitudes[0]))


def test_apply_adds_offsets_noise_errors_and_non_detections():
    values = np.tile([24.0, 24, 28, 99, -99], (20_000, 1))
    noise = convert_to_flux(np.array([np.inf, 26.5, 28, 28, 28]))
    transfer = build_transfer(offsets=[0.2, 0, 0, 0, 0], noise=noise, reported_noise=noise)
    galaxies = build_galaxies(values, np.full_like(values, 0.05))
    observed = transfer.apply(galaxies, np.random.default_rng(0))
    np.testing.assert_allclose(
        observed.photometry[:, [0, 3, 4]], values[:, [0, 3, 4]] + [0.2, 0, 0]
    )
    assert observed.photometry[:, 1].std() == pytest.approx(0.11, rel=0.03)
    assert np.median(observed.auxiliary_values[:, 1]) == pytest.approx(0.12, rel=0.02)
    assert observed.detected[:, 2].mean() == pytest.approx(0.84, abs=0.01)
    assert (observed.photometry[~observed.detected[:, 2], 2] == 99).all()
    assert (observed.status == Status.PARTIAL).all()
    assert transfer.describe("ugriz").startswith("'u' is 0.20 magnitudes too faint, and the fluxes")


@pytest.mark.parametrize(
    "offsets", [[0.15, 0, 0, 0, 0], [0, 0, 0, -2, 0], [0.08, -0.1, 0, 0.05, -0.04], [0.8] * 5]
)
def test_offsets_are_recovered(estimate, magnitudes, offsets):
    transfer = estimate(build_galaxies(magnitudes[1] + offsets))
    np.testing.assert_allclose(transfer.offsets, offsets, atol=0.05)
    assert not transfer.adds_noise


def test_noise_is_recovered_and_told_from_scatter(estimate, magnitudes):
    galaxies, rng = build_galaxies(magnitudes[1]), np.random.default_rng(0)
    transfer = estimate(build_transfer(noise=NOISE).apply(galaxies, rng))
    np.testing.assert_allclose(transfer.noise, NOISE, rtol=0.3)
    assert not any(transfer.scatter)
    transfer = estimate(build_transfer(scatter=0.15).apply(galaxies, rng))
    np.testing.assert_allclose(transfer.scatter, 0.15, rtol=0.3)


def test_a_selection_is_no_transfer(estimate, mock):
    table = mock(8000, 1)
    for cut in (
        "mock_i < 22",
        "mock_r > 25",
        "mock_g - mock_r < 0.3",
        "mock_u - mock_r > 2.2",
        "mock_g - mock_r > 1 and mock_r - mock_i > 0.6 and mock_i < 23",
        "redshift > 1.5",
    ):
        assert estimate(build_galaxies(table.query(cut)[BANDS].to_numpy())).is_identity, cut


def test_fluxes_with_missing_bands_and_errors(magnitudes):
    rng = np.random.default_rng(0)

    def observe(values):
        fluxes = convert_to_flux(values - 23.9)
        fluxes[rng.random(fluxes.shape) < [0.4, 0, 0, 0, 0.2]] = np.nan
        return build_galaxies(fluxes, np.full_like(fluxes, 0.01), fluxes=True)

    estimate = fit_estimator(observe(magnitudes[0]), fluxes=True)
    noise = NOISE / convert_to_flux(np.array(23.9))
    expected = build_transfer(True, offsets=[0, 0.2, 0, 0, 0], noise=noise, reported_noise=noise)
    assert estimate(observe(magnitudes[1])).is_identity
    actual = estimate(expected.apply(observe(magnitudes[1]), rng))
    np.testing.assert_allclose(actual.offsets, expected.offsets, atol=0.04)
    # The error columns give it far more precisely than the scatter could.
    np.testing.assert_allclose(actual.noise, noise, rtol=0.02)


@pytest.mark.parametrize("band_count", [1, 2])
def test_very_few_bands_and_rows(magnitudes, band_count):
    estimate = fit_estimator(build_galaxies(magnitudes[0][:300, :band_count]))
    for row_count in 10, 1000:
        assert estimate(build_galaxies(magnitudes[1][:row_count, :band_count])).is_identity


def test_deeper_photometry_is_not_a_common_offset(magnitudes):
    training, target = map(build_galaxies, magnitudes)
    shallow = build_transfer(noise=NOISE).apply(training, np.random.default_rng(0))
    transfer = fit_estimator(shallow.take(np.flatnonzero(shallow.status <= Status.PARTIAL)))(target)
    assert np.abs(transfer.offsets).max() < 0.15


@pytest.mark.parametrize("band_index", [2, 3, 4])
def test_a_faint_subset_of_noisy_photometry_has_no_transfer(mock, band_index):
    galaxies = build_galaxies(mock(20_000, 0)[BANDS].to_numpy(float))
    shallow = build_transfer(noise=NOISE).apply(galaxies, np.random.default_rng(0))
    training_rows, target_rows = np.array_split(np.flatnonzero(shallow.status <= Status.PARTIAL), 2)
    values = shallow.photometry[target_rows, band_index]
    target = shallow.take(target_rows[(values > 24.2) & (values < 24.8)])
    assert fit_estimator(shallow.take(training_rows))(target).is_identity
