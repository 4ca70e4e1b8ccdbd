"""Covariate shift: its detection, and recalibration for it."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from pzbench import InputError, load
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.metrics.weighted import compute_effective_counts, compute_weight_moments

BANDS = [f"mock_{band}" for band in "ugriz"]
VEGA = [-0.91, 0.08, -0.16, -0.37, -0.54]


def add_offsets(table, offsets):
    return table.assign(**(table[BANDS] + np.float32(offsets)))


def swap_columns(table, first, second):
    return table.rename(columns={first: second, second: first})


def measure_co_rate_after_cut(model, table, **options):
    flags = model.flag(table, **options)
    return (
        OutlierCriteria()
        .is_co(flags["z_phot"], table["redshift"])[flags["co_flag"].isin([0])]
        .mean()
    )


@pytest.fixture(scope="module")
def deep_table(mock):
    return mock(30_000, 1)


@pytest.fixture(scope="module")
def biased_model(fit, mock):
    """Spectra are rarer the fainter the galaxy."""
    table = mock(60_000, 0)
    selection_probability = 1 / (1 + np.exp(2 * (table["mock_i"] - 23.5)))
    table = table[np.random.default_rng(0).random(len(table)) < selection_probability]
    return fit(table, {"split.calibration": 0.2, "density.epochs": 10}, max_co_rate="1%")


@pytest.fixture(scope="module")
def bright_model(fit, mock):
    return fit(mock(20_000, 0).query("mock_i < 23.5"))


FAULTS = {
    "'mock_u' has no detection": lambda table: table.assign(
        mock_u=table["mock_u"].where(table.index % 5 == 0, 99)
    ),
    "'mock_r' has no value for 100%": lambda table: table.assign(mock_r=np.nan),
    "'mock_g' and 'mock_r' seem to be swapped": lambda table: swap_columns(
        table, "mock_g", "mock_r"
    ),
    "'mock_u' and 'mock_g' seem to be swapped": lambda table: swap_columns(
        table, "mock_u", "mock_g"
    ),
    "'mock_i' and 'mock_z' seems to be a copy": lambda table: table.assign(mock_i=table["mock_z"]),
    "Vega": lambda table: add_offsets(table, VEGA),
    r"is 1\.[0-2]\d magnitudes too faint": lambda table: add_offsets(table, 1.1),
    r"every band is 1\.[34]\d magnitudes too bright": lambda table: add_offsets(table, -1.4),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_catalog_stops_with_its_cause(models, bright_model, deep_table, cause):
    for model in models["density"], bright_model:
        with pytest.raises(InputError, match=cause):
            model.flag(FAULTS[cause](deep_table))


@pytest.mark.parametrize(
    "cut",
    ["mock_i < 22", "mock_i > 25", "mock_u < 24", "mock_g - mock_i > 1.5", "mock_u - mock_g < 0.2"],
)
def test_a_subset_or_a_deeper_catalog_is_accepted(models, bright_model, deep_table, cut):
    subset = deep_table.query(cut)
    assert models["density"].check(subset)["unsupported"] < 0.05 * len(subset)
    status = bright_model.flag(subset)["status"]
    assert (status[subset["mock_i"] > 24] == "unsupported").all()
    assert (status[subset["mock_i"] < 23] == "unsupported").sum() < 0.03 * len(subset)


@pytest.mark.parametrize("method", ["density", "paper"])
def test_the_forecast_decides_and_is_near_the_true_rate(models, deep_table, method, capsys):
    model, table = models[method], deep_table[:10_000]
    model.check(table)
    assert "Forecast: " in capsys.readouterr().err
    model.check(add_offsets(table, [0, 0, 0, 0.06, 0]))
    assert re.search(r"'mock_i' is 0\.0[5-7] magnitudes too faint", capsys.readouterr().err)

    faulty = add_offsets(table, [0, 0.6, 0, 0, 0])
    with pytest.raises(InputError, match=r"'mock_g' is 0\.(59|6\d) .*target=catalog") as error:
        model.check(faulty)
    forecast = float(re.search(r"to ([\d.]+)% of the galaxies kept", str(error.value))[1]) / 100
    true_rate = measure_co_rate_after_cut(model, faulty, accept_shift=True)
    assert forecast == pytest.approx(true_rate, rel=0.35)
    with pytest.raises(InputError) as reordered_error:
        model.check(pd.concat([faulty[::-1], faulty]))
    assert str(reordered_error.value) == str(error.value)


def test_noise_stops_until_a_follow_up_sample_has_it(command, models, mock, tmp_path):
    table = mock(12_000, 5)
    table[BANDS] += np.random.default_rng(0).normal(0, 0.12, (len(table), 5)).astype("f4")
    model = models["density"]
    with pytest.raises(InputError, match="extra scatter"):
        model.check(table[6000:])
    assert model.calibrate(table[:6000], max_co_rate="2%").check(table[6000:])["ok"] > 3000

    model.save(tmp_path / "model")
    table.to_parquet(tmp_path / "noisy.parquet")
    flag = "flag", tmp_path / "model", tmp_path / "noisy.parquet", "--out", tmp_path / "out.csv"
    assert "pzbench fit TRAINING --target CATALOG" in command(*flag, code=2)
    assert "forecast to take COs" in command(*flag, "--accept-shift")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_models_forecast_and_find_faults(mock, version, capsys):
    model = load(Path(__file__).parents[2] / f"stored/v{version}/density.safetensors")
    table = mock(2000, 1)
    model.check(table)
    assert "Forecast: " in capsys.readouterr().err
    with pytest.raises(InputError, match="a copy"):
        model.check(table.assign(mock_u=table["mock_g"] + 0.5))
    if version == 3:
        with pytest.raises(InputError, match=r"'mock_g' is 0\.[45]\d magnitudes too faint"):
            model.check(add_offsets(table, [0, 0.5, 0, 0, 0]))


@pytest.mark.parametrize(("source", "copy"), [("mock_g", "mock_u"), ("mock_i", "mock_z")])
def test_a_copy_with_added_noise_is_named_as_a_copy(models, deep_table, source, copy):
    noise = np.random.default_rng(0).normal(0, 0.04, len(deep_table))
    with pytest.raises(InputError, match=f"unlike the training table: one of .*{copy}.* a copy"):
        models["density"].check(deep_table.assign(**{copy: deep_table[source] + noise}))


def test_a_narrow_colour_cut_with_an_offset_is_not_a_copy(models, deep_table):
    subset = deep_table.query("0.25 < mock_i - mock_z < 0.35")
    with pytest.raises(InputError, match=r"mock_g.*forecast"):
        models["density"].check(add_offsets(subset, [0, 0.4, 0, 0, 0]))


def test_unsupported_galaxies_are_dropped_by_a_cut_and_by_weights(models, deep_table):
    assert 0 < models["density"].check(deep_table)["unsupported"] < 0.01 * len(deep_table)
    flags = models["density"].flag(add_offsets(deep_table, VEGA), accept_shift=True, pdf=True)
    unsupported = flags[flags["status"] == "unsupported"]
    assert len(unsupported) > 0.8 * len(deep_table)
    assert (unsupported["co_flag"].notna().sum(), unsupported["weight"].sum()) == (0, 0)
    assert unsupported.filter(regex="^(z_phot|co_score|p_)").notna().all(axis=None)


def test_an_empty_extra_column_stops(fit, mock):
    table = mock(3000, 0).eval("size = 1 / (1 + redshift)")
    with pytest.raises(InputError, match="'size' has no value for 100%"):
        fit(table, extra="size").flag(table.assign(size=np.nan))


def test_large_errors_are_noise_only_if_the_photometry_scatters_as_much(fit, mock):
    errors = [f"{band}_error" for band in BANDS]

    def observe(table, depth):
        sigma, clean = 10 ** (-0.4 * depth) / 5, 10 ** (-0.4 * table[BANDS].astype(float))
        flux = (clean + sigma * np.random.default_rng(0).standard_normal(clean.shape)).abs()
        flux_errors = (1.0857 * sigma / flux).set_axis(errors, axis=1)
        return table.assign(**(-2.5 * np.log10(flux)), **flux_errors)

    model = fit(observe(mock(3000, 0), 32), errors=errors)
    with pytest.raises(InputError, match=r"extra noise \(5-sigma depths: mock_u 2[45]"):
        model.check(observe(mock(1500, 1), 25))
    table = observe(mock(1500, 1), 32)
    with pytest.raises(InputError, match="'mock_u_error' lie far outside"):
        model.check(table.assign(**(table[errors] * 1000)))


def test_a_catalog_is_checked_as_a_whole_and_a_lazy_one_on_request(models, deep_table):
    import dask.dataframe as dd

    model = models["density"]
    one_bad_tile = pd.concat([deep_table, add_offsets(deep_table[:1000], VEGA)], ignore_index=True)
    lazy = dd.from_pandas(one_bad_tile, npartitions=31)
    assert model.check(lazy) == model.check(one_bad_tile[::-1])
    lazy = dd.from_pandas(add_offsets(deep_table, VEGA), npartitions=3)
    assert (model.flag(lazy)["status"] == "unsupported").mean().compute() > 0.8
    with pytest.raises(InputError, match="Vega"):
        model.check(lazy)


def test_a_violated_guarantee_is_refused_and_recalibration_fixes_it(
    pzbench, biased_model, deep_table, mock, tmp_path
):
    assert measure_co_rate_after_cut(biased_model, deep_table, accept_shift=True) > 0.0125
    assert biased_model.check(deep_table.query("mock_i < 23.5"))["ok"] > 5000
    biased_model.save(model := tmp_path / "model")
    deep_table[BANDS].to_parquet(catalog := tmp_path / "deep.parquet")
    mock(5000, 2).to_parquet(follow_up := tmp_path / "follow_up.parquet")
    flag = "flag", model, catalog, "--out", (output_path := tmp_path / "out.csv")
    assert "pzbench calibrate MODEL --target" in pzbench(*flag, code=2)
    assert not output_path.exists()
    assert "30,000 rows" in pzbench(*flag, "--accept-shift")

    summary = pzbench("calibrate", model, "--target", catalog, "--out", tmp_path / "weighted")
    assert "Estimate only: at most 1%" in summary
    assert "Promise" not in summary
    summary = pzbench("calibrate", model, follow_up, "--out", tmp_path / "promised")
    assert "Promise: at most 1%" in summary
    assert "5,000 galaxies of follow_up.parquet" in summary
    for name in "weighted", "promised":
        recalibrated = load(tmp_path / name)
        np.testing.assert_equal(recalibrated.predictor.state, biased_model.predictor.state)
        assert 0.002 < measure_co_rate_after_cut(recalibrated, deep_table) < 0.01
        kept = recalibrated.flag(deep_table)["co_flag"].isin([0]).mean()
        assert 0.7 < kept == pytest.approx(recalibrated.card.performance.share_kept.value, abs=0.03)
    for input_path in model, follow_up:
        assert "would change the input" in pzbench(
            "calibrate", model, follow_up, "--out", input_path, code=2
        )


def test_fit_reports_for_its_target_or_its_follow_up_sample(fit, mock):
    faint_table = mock(30_000, 3).query("mock_i > 24.7")
    for option in {"target": faint_table[BANDS]}, {"calibration": faint_table[:4000]}:
        model = fit(max_no_loss="3%", **option)
        reported, measured = model.card.performance.metrics, model.evaluate(faint_table).metrics
        assert reported["outlier_rate"].value == pytest.approx(
            measured["outlier_rate"].value, rel=0.15
        )
        assert 0.005 < measured["no_flagged"].value < 0.033
        assert (model.card.promise is None) == ("target" in option)
    assert (
        model.evaluate(mock(8000, 4)).metrics["outlier_rate"].value
        < 0.8 * reported["outlier_rate"].value
    )


def test_calibrate_sets_a_threshold_and_refuses_training_rows(models, mock, model_file):
    model = load(model_file)
    assert model.calibrate(threshold="30%").threshold == pytest.approx(0.3)
    fresh, stored = (m.calibrate(max_no_loss="2%").card.promise for m in (models["density"], model))
    assert fresh == stored
    with pytest.raises(InputError, match="no part in training"):
        model.calibrate(mock(500, 0))
    assert not [name for name in load_file(model_file) if "redshift" in name]


def test_a_model_of_format_1_can_be_calibrated(mock, tmp_path):
    legacy_model = load(Path(__file__).parents[2] / "stored/v1/density.safetensors")
    with pytest.raises(InputError, match="Give a follow-up sample"):
        legacy_model.calibrate(max_no_loss="5%")
    legacy_model.calibrate(mock(4000, 7), max_no_loss="5%").save(tmp_path / "new")
    no_flag_rate = load(tmp_path / "new").evaluate(mock(20_000, 8)).metrics["no_flagged"].value
    assert 0.035 < no_flag_rate < 0.055


def test_weighted_counts_have_the_variance_of_the_weighted_rate():
    rng = np.random.default_rng(0)
    weights = np.repeat([1.0, 10.0], [900, 100])
    hits = rng.random((2000, 1000)) < np.repeat([0.01, 0.2], [900, 100])
    count, total = compute_effective_counts(
        compute_weight_moments(weights) @ hits.T,
        compute_weight_moments(weights).sum(1, keepdims=True),
    )
    rate = count / total
    assert np.mean(rate * (1 - rate) / total) == pytest.approx(rate.var(), rel=0.2)


@pytest.mark.parametrize("offset", [-1.4, 0.5, 0.8])
def test_a_common_offset_is_unbiased_beyond_the_training_range(
    bright_model, deep_table, offset, capsys
):
    try:
        bright_model.check(add_offsets(deep_table, offset))
        message = capsys.readouterr().err
    except InputError as error:
        message = str(error)
    amount = float(re.search(r"every band is ([\d.]+) magnitudes", message)[1])
    assert amount == pytest.approx(abs(offset), abs=0.08)
