"""Missing bands, few COs, few rows, and users' own conventions."""

import numpy as np
import pandas as pd
import pytest

import pzbench
from pzbench import InputError, load
from pzbench.common.galaxies.catalog import read_catalog
from pzbench.common.galaxies.splits import compute_split_quantiles
from pzbench.common.methods.density_bins import BinnedDensities, RedshiftBins
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.tables import open_catalog
from pzbench.survey.shift.support import MissingPatterns

BANDS = [f"mock_{band}" for band in "ugriz"]
CROSS_FIT_SETTINGS = {"split.folds": 3}


def mask_bands(table):
    table.loc[table.index % 3 == 0, "mock_u"] = -99
    table.loc[table.index % 10 == 1, BANDS[:3]] = np.nan
    table.loc[table.index % 10 == 2, "mock_g"] = 99
    return table


@pytest.fixture(scope="module")
def missing_band_model(fit, mock):
    return fit(mask_bands(mock(5000, 0)), CROSS_FIT_SETTINGS)


def test_galaxies_with_missing_bands_are_trained_on_and_scored(missing_band_model, mock):
    flags = missing_band_model.flag(test_table := mask_bands(mock(6000, 1)))
    has_missing_band = ~(test_table[BANDS] > 0).all(axis=1)
    assert missing_band_model.card.rows["regressor"] == 5000
    assert set(flags["status"][has_missing_band]) == {"partial", "unsupported"}
    assert (flags["status"] == "unsupported").mean() < 0.01
    is_no = OutlierCriteria().is_no(flags["z_phot"], test_table["redshift"])
    assert is_no[test_table["mock_u"] == -99].mean() > 0.6
    width, two_bands = flags["z_high"] - flags["z_low"], test_table["mock_r"].isna()
    assert width[two_bands].median() > 1.5 * width[~has_missing_band].median()
    is_covered = test_table["redshift"].between(flags["z_low"], flags["z_high"])
    assert is_covered.mean() == pytest.approx(0.68, abs=0.03)
    subset = test_table.sample(50, random_state=0)
    pd.testing.assert_frame_equal(
        missing_band_model.flag(subset), flags.loc[subset.index], check_exact=True
    )


def test_a_new_missing_pattern_is_unsupported_and_a_single_band_is_unscored(
    missing_band_model, galaxies
):
    galaxies.loc[0, "mock_z"], galaxies.loc[1, BANDS[1:]] = np.nan, np.nan
    flags = missing_band_model.flag(galaxies)[:2]
    assert list(flags["status"]) == ["unsupported", "missing_band"]
    assert (flags["weight"][0], list(flags["z_phot"].notna())) == (0, [True, False])


def test_patterns_too_varied_to_enumerate_are_checked_by_column_and_count():
    missing_mask = np.random.default_rng(0).random((4000, 30)) < 0.1
    missing_mask[:, 0] = False
    patterns = MissingPatterns.fit(missing_mask[:2000])
    assert patterns.are_supported(missing_mask[2000:]).mean() > 0.995
    assert not patterns.are_supported(np.array([np.arange(30) == 0, np.arange(30) > 5])).any()


def test_cross_fitted_metrics_are_unbiased_and_labelled_as_estimates(missing_band_model, mock):
    estimate = missing_band_model.card.performance
    true_rate = (
        missing_band_model.evaluate(mask_bands(mock(30_000, 2))).metrics["outlier_rate"].value
    )
    assert (estimate.basis, estimate.galaxies) == ("cross-fitted", 5000)
    assert estimate.metrics["outlier_rate"].value == pytest.approx(true_rate, abs=0.02)
    assert "Estimated by cross-fitting" in missing_band_model.summary()
    assert {key.split(".")[0] for key in missing_band_model.predictor.state if "." in key} == {
        "density_student"
    }


def test_a_guarantee_is_tested_on_rows_outside_the_final_training_set(fit, mock):
    table = mock(4000, 0)
    model = fit(table, CROSS_FIT_SETTINGS, max_no_loss="5%")
    is_reserved = (
        compute_split_quantiles(read_catalog(open_catalog(table), model.card.spec.catalog), 0)
        >= 0.9
    )
    table.loc[is_reserved, [*BANDS, "redshift"]] += np.float32([0.1, -0.1, 0.1, 0, 0, 0.2])
    altered = fit(table, CROSS_FIT_SETTINGS, max_no_loss="5%")
    np.testing.assert_equal(altered.predictor.state, model.predictor.state)
    assert altered.card.promise.trials < model.card.promise.trials <= is_reserved.sum() == 400


def test_explicit_split_fractions_disable_cross_fitting(mock, tiny):
    model = pzbench.fit(mock(2000, 0), backend="numpy", settings=tiny | {"split.evaluation": 0.1})
    assert (model.card.performance.basis, model.card.performance.galaxies) == ("held out", 200)


def test_the_interval_has_nominal_coverage_even_from_a_tiny_catalog(fit, mock, galaxies):
    flags = fit(mock(150, 0), CROSS_FIT_SETTINGS | {"density.epochs": 200}).flag(galaxies)
    assert 0.55 < galaxies["redshift"].between(flags["z_low"], flags["z_high"]).mean() < 0.85


def test_without_cos_the_score_is_the_densitys_own_probability(fit, mock):
    model = fit(table := mock(6000, 0).query("redshift < 0.6"))
    assert "the density's own probability" in model.summary()
    assert model.flag(table)["co_flag"].sum() == 0
    assert model.card.spec.density.outlier_weight == 1


def test_sentinel_values_are_configurable(fit, missing_band_model, mock, pzbench, tmp_path):
    def convert_sentinels(table):
        unobserved = ~(table[BANDS] > 0)
        return table.assign(**table[BANDS].replace(99, np.nan).mask(unobserved, 99))

    test_table = mask_bands(mock(500, 1))
    expected, sentinels = (
        missing_band_model.flag(test_table),
        {"not_detected": np.nan, "not_observed": [99]},
    )
    pd.testing.assert_frame_equal(
        missing_band_model.flag(convert_sentinels(test_table), **sentinels), expected
    )
    fit(convert_sentinels(mask_bands(mock(5000, 0))), CROSS_FIT_SETTINGS, **sentinels).save(
        tmp_path / "model"
    )
    sentinel_model = load(tmp_path / "model")
    pd.testing.assert_frame_equal(sentinel_model.flag(convert_sentinels(test_table)), expected)

    test_table.to_csv(catalog := tmp_path / "new.csv")
    command = "flag", tmp_path / "model", catalog, "--out", tmp_path / "out.parquet"
    pzbench(*command, "--not-detected", "99", "--not-observed", "NaN")
    assert list(pd.read_parquet(tmp_path / "out.parquet")["status"]) == list(expected["status"])
    assert "'none' is not a number" in pzbench(*command, "--not-detected", "none", code=2)
    with pytest.raises(InputError, match="99 cannot mean both"):
        missing_band_model.flag(test_table, not_detected=99, not_observed="99.0")


def test_the_spec_defines_outliers_and_cos(fit, mock):
    criteria = {"outliers.limit": 0.1, "outliers.co_limit": 0.3, "outliers.co_scaled": True}
    model, test_table = fit(settings=criteria), mock(20_000, 1)
    flags, metrics = model.flag(test_table), model.evaluate(test_table).metrics
    error = (flags["z_phot"] - test_table["redshift"]).abs() / (1 + test_table["redshift"])
    assert metrics["outlier_rate"].count == (error > 0.1).sum()
    assert metrics["co_rate"].count == (error > 0.3).sum()
    assert flags["co_score"].mean() == pytest.approx((error > 0.3).mean(), rel=0.2)
    assert "(1 + z_spec) > 0.3" in model.summary()


def test_the_interval_and_second_peak_of_known_densities():
    from scipy.stats import norm

    bins = RedshiftBins(200, np.log(5) / 200, OutlierCriteria())
    low_z_pdf, high_z_pdf = (np.diff(norm.cdf(bins.edges, z, 0.05)) for z in (0.5, 3))
    pdf = np.array([low_z_pdf, 0.7 * low_z_pdf + 0.3 * high_z_pdf], np.float32) + np.float32(1e-12)
    densities = BinnedDensities(bins, pdf, np.array([0.5, 0.5]))
    quantiles = densities.compute_quantiles(np.array([[0.1587], [0.8413]]))
    assert quantiles[:, 0] == pytest.approx([0.45, 0.55], abs=1e-3)
    z_second, second_probability = densities.find_second_peak()
    assert (np.isnan(z_second[0]), second_probability[0]) == (True, 0)
    assert (z_second[1], second_probability[1]) == pytest.approx((3, 0.3), abs=0.02)
    assert densities.compute_log_odds(1)[0][1] == pytest.approx(np.log(0.3 / 0.7), abs=1e-3)
