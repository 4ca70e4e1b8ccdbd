"""A target with other zero points and more noise than the training catalog."""

import numpy as np
import pytest

from pzbench import InputError, PhotozRegressor, load
from pzbench.common.metrics.outlier_criteria import OutlierCriteria

BANDS = [f"mock_{band}" for band in "ugriz"]
OFFSETS, DEPTHS = np.array([0.15, -0.1, 0, 0, 0.1]), np.array([24.9, 26.2, 26.3, 25.6, 24.9])
SETTINGS = {"density.networks": 1, "split.evaluation": 0.1}


def observe(table, offsets=OFFSETS, depths=DEPTHS):
    flux = 10 ** (-0.4 * (table[BANDS] + offsets))
    flux += 10 ** (-0.4 * depths) / 5 * np.random.default_rng(0).standard_normal(flux.shape)
    return table.assign(**-2.5 * np.log10(flux.where(flux > 0))).dropna().query("mock_i < 24.1")


def compute_outlier_rate(z_phot, table):
    return 1 - OutlierCriteria().is_no(z_phot, table["redshift"]).mean()


@pytest.fixture(scope="module")
def shallow(mock):
    return observe(mock(16_000, 1))


@pytest.fixture(scope="module")
def deep_model(fit):
    return fit(settings=SETTINGS, max_co_rate="2%")


def test_fit_corrects_for_the_target_and_says_how(fit, deep_model, shallow, tmp_path):
    fit(settings=SETTINGS, max_co_rate="2%", target=shallow[BANDS]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    offsets = np.array(model.card.transfer.offsets)
    np.testing.assert_allclose(offsets - offsets.mean(), OFFSETS - OFFSETS.mean(), atol=0.05)
    assert "extra noise" in model.summary()
    flags, deep_flags = model.flag(shallow), deep_model.flag(shallow, accept_shift=True)
    outlier_rate = compute_outlier_rate(flags["z_phot"], shallow)
    assert outlier_rate < 0.6 * compute_outlier_rate(deep_flags["z_phot"], shallow)
    is_kept = flags["co_flag"].isin([0])
    assert is_kept.mean() > 0.9
    assert OutlierCriteria().is_co(flags["z_phot"], shallow["redshift"])[is_kept].mean() < 0.02
    assert 0.62 < shallow["redshift"].between(flags["z_low"], flags["z_high"]).mean() < 0.74
    assert model.card.performance.weighted_to


def test_a_subset_or_a_less_noisy_target_gets_no_correction(fit, mock):
    settings = SETTINGS | {"density.epochs": 1}
    assert fit(settings=settings, target=mock(8000, 1).query("mock_i < 23")).card.transfer is None
    noisy, target = observe(mock(12_000, 0), offsets=0), mock(4000, 1).query("mock_i < 24.1")
    assert fit(noisy, settings, target=target).card.transfer is None


def test_another_codes_photoz_needs_a_follow_up_sample_of_a_noisier_target(fit, mock, shallow):
    with pytest.raises(InputError, match=r"(?s)extra noise.*`calibration`"):
        fit(mock(4000, 0).eval("bpz = redshift"), photoz="bpz", target=shallow.assign(bpz=1.0))


def test_the_regressor_corrects_for_a_target(mock, shallow):
    table = mock(6000, 0)
    settings = {"regressor.optimizer": "adam", "regressor.batch": 128, "regressor.colours": True}
    regressor = PhotozRegressor(2, 32, 20, 0.005, settings=settings)
    scores = [
        regressor.fit(table[BANDS], table["redshift"], target).score(
            shallow[BANDS], shallow["redshift"]
        )
        for target in (None, shallow[BANDS])
    ]
    assert regressor.transfer_.adds_noise
    assert scores[1] > scores[0] + 0.1


def test_calibrate_asks_for_retraining_and_never_loosens_a_threshold(deep_model, shallow, mock):
    with pytest.raises(InputError, match=r"(?s)extra noise.*Train again"):
        deep_model.calibrate(target=shallow)
    strict_model = deep_model.calibrate(max_no_loss="2%")
    # Bright galaxies have few COs, so their weights alone would raise the threshold.
    bright = observe(mock(16_000, 1), offsets=0).query("mock_i < 23.5")
    for model in deep_model, strict_model:
        with pytest.warns(UserWarning, match="extra noise"):
            weighted_model = model.calibrate(target=bright, accept_shift=True)
        assert weighted_model.card.threshold <= model.card.threshold


def test_calibrate_never_loosens_a_threshold_for_noise_too_small_to_estimate(models, mock):
    # The promise's few calibration rows give a stricter threshold than all weighted rows would.
    model = models["density"].calibrate(max_co_rate="2%")
    table = mock(8000, 1).query("mock_i > 22.5")
    flux = 10 ** (-0.4 * table[BANDS]) + np.random.default_rng(0).normal(0, 1e-12, (len(table), 5))
    target = -2.5 * np.log10(flux.where(flux > 0))
    assert model.calibrate(target=target).card.threshold <= model.card.threshold
