"""A model file holds nothing from which a training galaxy can be recovered."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from pzbench import InputError, load
from pzbench.common.galaxies.catalog import read_catalog
from pzbench.common.tables import open_catalog
from pzbench.survey.calibration import calibrator
from pzbench.survey.calibration.held_out_summary import HeldOutSummary
from pzbench.survey.calibration.scored_sample import MIN_GROUP_SIZE
from pzbench.survey.evaluation.evaluator import score_catalog
from pzbench.survey.shift.support import Mixture

BANDS = [f"mock_{band}" for band in "ugriz"]
STORED = Path(__file__).parents[2] / "stored"


def read_card_numbers(path):
    numbers = []
    with safe_open(path, "numpy") as file:
        json.loads(file.metadata()["pzbench"], parse_float=numbers.append, parse_int=numbers.append)
    return np.array(numbers, float)


def score_table(model, table):
    catalog = read_catalog(open_catalog(table), model.card.spec.catalog, allow_missing_bands=True)
    return score_catalog(model.card, model.predictor, catalog, accept_shift=True)[0]


def count_feature_matches(stored, galaxies):
    """Stored rows whose magnitude and colours are a galaxy's, at half precision."""
    keys = [rows.features[:, :3].astype(np.float16) for rows in (stored, galaxies)]
    return len({*map(tuple, keys[0])} & {*map(tuple, keys[1])})


@pytest.fixture(scope="module")
def saved_path(fit, mock, tmp_path_factory):
    path = tmp_path_factory.mktemp("privacy") / "model"
    fit(mock(3000, 0), {"split.folds": 2}, max_no_loss="2%").save(path)
    return path


@pytest.fixture(scope="module")
def population(models, mock):
    return score_table(models["density"], mock(20_000, 5))


def test_stored_values_match_no_training_galaxy(saved_path, mock):
    model, table = load(saved_path), mock(3000, 0)
    training = score_table(model, table)
    assert count_feature_matches(training, training) > 2900
    assert count_feature_matches(model.held_out.expand_rows(), training) <= 2
    values = np.concatenate([table[BANDS].to_numpy().ravel(), training.score])
    unrounded = values[np.abs(values * 100 - np.round(values * 100)) > 0.01]
    # Some galaxy shares one band of a component's mean by chance, so whole rows are compared.
    means = np.array(model.card.reference.means)
    assert np.abs(means[:, None] - table[BANDS].to_numpy()).max(axis=2).min() > 0.005
    numbers = np.setdiff1d(read_card_numbers(saved_path), means)
    assert not np.isin(numbers.astype(np.float32), unrounded).any()
    assert not model.card.training_sample


def test_every_stored_group_has_several_galaxies(saved_path):
    model = load(saved_path)
    summary, performance = model.held_out, model.card.performance
    assert summary.bin_counts.sum() == summary.cell_counts.sum() == 3000
    assert summary.bin_counts[summary.bin_stratum > 0].sum(axis=(1, 2)).min() >= MIN_GROUP_SIZE
    assert summary.cell_counts[summary.cell_stratum > 0].sum(axis=1).min() >= MIN_GROUP_SIZE
    for name in "by_redshift", "by_magnitude", "by_photoz", "reliability":
        assert min(entry.galaxies for entry in getattr(performance, name)) >= MIN_GROUP_SIZE


def test_no_mixture_component_is_one_outlying_galaxy():
    points = np.hstack([np.random.default_rng(0).normal(size=(3, 500)), np.full((3, 1), 30.0)])
    assert np.abs(Mixture.fit(points, 4).means).max() < 3


def test_expanded_rows_have_exactly_the_real_counts(population):
    expanded = HeldOutSummary.from_sample(population).expand_rows()
    assert sorted(expanded.status) == sorted(population.status)
    for threshold in np.unique(expanded.bin_edge[expanded.supported]):
        actual, expected = (
            [(mask & rows.supported & (scores > threshold)).sum() for mask in (rows.co, rows.no)]
            for rows, scores in [(expanded, expanded.score_bound), (population, population.score)]
        )
        assert actual == expected


def test_target_weights_are_as_accurate_and_no_more_confident_than_from_real_rows(population):
    rng, threshold = np.random.default_rng(0), np.quantile(population.score, 0.95)
    selection = 1 / (1 + np.exp(2 * (population.magnitude.astype(float) - 24.3)))
    target, results = population.take(np.arange(4000)), []

    def measure_weights(rows):
        weights = calibrator._compute_target_weights(rows, target)
        effective_count = weights.sum() ** 2 / (weights @ weights)
        return effective_count, np.average(rows.co, weights=weights * (rows.score <= threshold))

    for _ in range(10):
        rows = population.take(rng.choice(len(population), 4000, p=selection / selection.sum()))
        results.append(
            [measure_weights(rows), measure_weights(HeldOutSummary.from_sample(rows).expand_rows())]
        )
    expected, actual = np.mean(results, axis=0)
    assert actual[0] == pytest.approx(expected[0], rel=0.1)
    assert actual[1] == pytest.approx(expected[1], rel=0.15)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize("method", ["paper", "density"])
def test_an_upgraded_file_has_the_same_promise_and_no_rows(version, method, mock, tmp_path):
    legacy_model = load(STORED / version / f"{method}.safetensors")
    legacy_model.calibrate().save(tmp_path / "new")
    legacy_model.save(tmp_path / "saved")
    np.testing.assert_equal(load_file(tmp_path / "new"), load_file(tmp_path / "saved"))
    assert load(tmp_path / "new").card == load(tmp_path / "saved").card
    upgraded_model, galaxies = load(tmp_path / "new"), mock(1000, 9)
    assert (upgraded_model.card.format_version, upgraded_model.card.training_sample) == (4, [])
    assert upgraded_model.card.promise == legacy_model.card.promise
    assert not [name for name in load_file(tmp_path / "new") if name.startswith("held_out.")]
    pd.testing.assert_frame_equal(upgraded_model.flag(galaxies), legacy_model.flag(galaxies))
    with pytest.raises(InputError, match="no part in training"):
        upgraded_model.calibrate(mock(3000, 0))


def test_an_upgrade_drops_a_mixture_component_of_two_galaxies():
    legacy_model = load(STORED / "v3/paper.safetensors")
    fitted_count = 0.75 * legacy_model.card.training_row_count
    assert min(legacy_model.card.support.mixture.weights) * fitted_count == pytest.approx(2)
    assert min(legacy_model.calibrate().card.support.mixture.weights) * fitted_count > 4


def test_the_svm_needs_an_opt_in_before_training(pzbench, tiny_options, tmp_path):
    options = "--method=paper", "--set=photoz.method=svm", "--set=svm.c=30", "--backend=numpy"
    command = "fit", "mock", *tiny_options, *options, "--set=catalog.rows=3000"
    assert "--allow-training-rows" in pzbench(*command, "--out", tmp_path / "model", code=2)
    assert not (tmp_path / "model").exists()
    pzbench(*command, "--out", tmp_path / "model", "--allow-training-rows")
    with pytest.raises(InputError, match="support vectors"):
        load(tmp_path / "model").calibrate(threshold=0.3).save(tmp_path / "other")
