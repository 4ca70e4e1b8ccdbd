"""Bounds count each galaxy once and each failed spectrum too, and `evaluate` checks them."""

import json
from dataclasses import replace
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pzbench import InputError, load
from pzbench.common.galaxies.catalog import read_catalog
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.settings import ColumnMapping
from pzbench.common.tables import open_catalog
from pzbench.survey.calibration.deduplication import label_galaxies
from pzbench.survey.calibration.risk_control import RiskConstraint, find_no_loss_threshold
from pzbench.survey.evaluation.performance_report import build_performance_report

BANDS = [f"mock_{band}" for band in "ugriz"]


def repeat_rows(table, identified_by, count=12):
    """With only the ID, only the photometry or only the rounded photometry in common."""
    repeated = pd.concat([table] * count, ignore_index=True)
    if identified_by == "id":
        noise = np.random.default_rng(0).normal(0, 0.01, (len(repeated), len(BANDS)))
        return repeated.assign(**(repeated[BANDS] + noise))
    if identified_by == "rounding":
        repeated.loc[::7, BANDS] = repeated[BANDS].astype(float).round(3).astype(np.float32)
    return repeated.assign(id=repeated.index)


def mask_redshifts(table, fraction):
    """Mark a `fraction` of the spectra as failed, mostly at high redshift."""
    odds = (table["redshift"] ** 2).to_numpy(float)
    count = round(fraction * len(table))
    indices = np.random.default_rng(0).choice(len(table), count, replace=False, p=odds / odds.sum())
    return table.assign(redshift=table["redshift"].mask(table.index.isin(indices), -99))


@pytest.fixture(scope="module")
def density_model(models):
    return models["density"]


@pytest.fixture(scope="module")
def promised_model(density_model, mock):
    return density_model.calibrate(mock(6000, 2), max_co_rate="1%")


@pytest.mark.parametrize("identified_by", ["id", "photometry", "rounding"])
def test_repeats_in_a_follow_up_sample_count_once(density_model, mock, identified_by):
    table = repeat_rows(mock(300, 3), identified_by)
    with pytest.raises(InputError, match=r"from (29\d|300) calibration rows"):
        density_model.calibrate(table, max_co_rate="0.1%")
    model = density_model.calibrate(table, max_no_loss="5%")
    assert 200 < model.card.promise.trials <= 300
    assert "3,300 repeated" in model.summary()
    assert density_model.evaluate(table).metrics["co_rate"].of == 300


@pytest.mark.parametrize("float_format", ["%.2f", "%.3f", "%.4f", "%.5g"])
def test_a_rounded_copy_without_ids_is_a_repeat(density_model, mock, float_format):
    # At 4 decimals, a tenth of the values are ties when they are rounded to 3.
    table = mock(2000, 3).drop(columns="id").astype(float).round(4)
    copy = pd.read_csv(StringIO(table.to_csv(index=False, float_format=float_format)))
    evaluation = density_model.evaluate(pd.concat([table, copy]))
    assert (evaluation.galaxies, evaluation.excluded) == (2000, {"repeated": 2000})


@pytest.mark.parametrize("fluxes", [False, True])
def test_copies_with_numerical_noise_get_one_label(mock, fluxes):
    table = pd.concat([mock(300, 3).drop(columns="id")] * 12, ignore_index=True)
    table[BANDS] += np.random.default_rng(0).normal(0, 1e-4, (len(table), len(BANDS)))
    if fluxes:
        table[BANDS] = 10 ** (-0.4 * (table[BANDS] - 23.9))
    labels = label_galaxies(read_catalog(open_catalog(table), ColumnMapping(fluxes=fluxes)))
    assert len(set(labels)) == 300
    assert (labels.reshape(12, 300) == labels[:300]).all()


def test_the_training_set_cannot_confirm_a_promise(density_model, mock):
    model = density_model.calibrate(mock(1000, 2), max_no_loss="5%", confidence="99.9%")
    check = model.evaluate(mock(8000, 0)).limit_check
    assert check.measured.interval[1] < 0.05
    assert check.verdict == "inconclusive"
    assert "trained on cannot confirm" in str(check)


def test_the_id_option_identifies_repeats(density_model, mock):
    table = repeat_rows(mock(300, 3), "id").rename(columns={"id": "name"})
    assert density_model.calibrate(table, id="name").card.performance.galaxies == 300
    assert density_model.evaluate(table, id="name").galaxies == 300


@pytest.mark.parametrize("fold_count", [0, 2])
def test_repeats_in_a_training_set_count_once(fit, mock, fold_count):
    table = repeat_rows(mock(1000, 0), "id", 4)
    model = fit(table, {"split.folds": fold_count}, max_no_loss="5%")
    assert model.card.promise.trials <= 100
    assert model.card.performance.galaxies == (1000 if fold_count else 300)
    assert model.calibrate(max_no_loss="10%").card.promise.trials <= 100
    assert "3,000 rows repeat a galaxy" in model.summary()


def test_repeats_stored_in_format_3_count_once():
    model = load(Path(__file__).parents[2] / "stored/v3/density.safetensors")
    repeated = replace(model, held_out=model.held_out.take(np.arange(36_000) % 3000))
    assert repeated.calibrate(max_no_loss="5%").card.promise.trials == model.card.promise.trials


@pytest.mark.parametrize("limit_name", ["max_co_rate", "max_no_loss"])
def test_many_failed_spectra_give_a_bound_that_holds(density_model, mock, limit_name):
    table = mask_redshifts(mock(5000, 3), 1557 / 5000)
    model = density_model.calibrate(table, **{limit_name: "1%"})
    assert "1,557 unknown redshift" in model.summary()
    limit = model.card.limit
    assert limit.failed_spectra > 1500
    true_rate = model.evaluate(mock(20_000, 4)).limit_check.measured.value
    assert true_rate < (limit.upper_bound if model.card.promise else limit.worst_case_bound)
    if limit_name == "max_co_rate":
        assert model.card.promise is None
        assert "Estimate only" in model.summary()
        assert model.calibrate(max_co_rate="2%").card.promise is None


def test_a_refusal_counts_the_failed_spectra(density_model, mock):
    with pytest.raises(InputError, match="calibration rows and 100 failed spectra"):
        density_model.calibrate(mask_redshifts(mock(500, 3), 0.2), max_co_rate="0.1%")


def test_rare_failed_spectra_count_as_cos(density_model, mock):
    table = mock(5000, 3)
    failed = table.index % 250 == 0
    incomplete = table.assign(redshift=table["redshift"].mask(failed))
    model = density_model.calibrate(incomplete, max_co_rate="2%")
    flags = model.flag(table)
    kept, is_co = (
        flags["co_flag"].isin([0]),
        OutlierCriteria().is_co(flags["z_phot"], table["redshift"]),
    )
    assert model.card.promise.failures == (kept & (is_co | failed)).sum() > (kept & is_co).sum()
    assert "holds whatever the redshifts" in model.summary()


def test_a_spectrum_that_later_succeeded_has_not_failed(density_model, promised_model, mock):
    table = pd.concat([mock(6000, 2)[:2000].assign(redshift=-99), mock(6000, 2)])
    assert (
        density_model.calibrate(table, max_co_rate="1%").card.promise == promised_model.card.promise
    )


def test_failed_spectra_of_the_training_set_prevent_a_promise(fit, mock):
    model = fit(mask_redshifts(mock(8000, 0), 0.2), max_co_rate="3%")
    assert model.card.promise is None
    assert model.card.aim.worst_case_bound > 0.1


def test_a_failed_spectrum_counts_as_an_no_only_if_flagged():
    constraint, scores = (
        RiskConstraint(kind="max_no_loss", limit=0.05, confidence=0.9),
        np.arange(1000.0),
    )
    failed = (scores < 500) | (scores >= 995)
    guarantee = find_no_loss_threshold(constraint, scores, ~failed, np.ones(1000), failed)
    assert (guarantee.failures, guarantee.trials) == (999 - guarantee.threshold, 500)


def test_evaluate_reports_a_broken_promise(promised_model, pzbench, mock, tmp_path):
    table = mock(4000, 4)
    table.loc[::25, "redshift"] += 2
    promised_model.save(tmp_path / "model")
    table.to_parquet(tmp_path / "check.parquet")
    command = "evaluate", tmp_path / "model", tmp_path / "check.parquet"
    assert "BROKEN: this catalog breaks the model's promise" in pzbench(*command)
    assert json.loads(pzbench(*command, "--json"))["limit_check"]["verdict"] == "broken"
    report = build_performance_report("model", promised_model.card, promised_model.evaluate(table))
    assert "BROKEN" in report.lead


def test_evaluate_confirms_a_promise_only_on_enough_complete_rows(density_model, mock):
    model, table = density_model.calibrate(mock(1000, 2), max_no_loss="5%"), mock(20_000, 4)
    assert model.evaluate(table).limit_check.verdict == "kept"
    assert model.evaluate(table[:50]).limit_check.verdict == "inconclusive"
    assert model.evaluate(mask_redshifts(table, 0.5)).limit_check.verdict != "kept"
    assert density_model.evaluate(table[:50]).limit_check is None


def test_evaluate_does_not_depend_on_row_order(promised_model, mock):
    table = repeat_rows(mock(1500, 4), "id", 2)
    tables = table, table.sample(frac=1, random_state=0)
    actual, expected = (promised_model.evaluate(rows, bins=[0, 1, 4]) for rows in tables)
    assert actual.metrics["auc"].interval
    assert actual.model_dump() == expected.model_dump()
