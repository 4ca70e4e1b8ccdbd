"""The support model rejects another population, even if some training rows are bad."""

from dataclasses import replace

import numpy as np
import pytest

from pzbench.common.galaxies.scaling import Inputs
from pzbench.survey.shift.support import Support

BANDS = [f"mock_{band}" for band in "ugriz"]


def build_inputs(magnitudes):
    row_count = len(magnitudes)
    missing_mask = np.zeros((row_count, 2 * len(BANDS)), bool)
    return Inputs(None, magnitudes, np.zeros((row_count, 0)), missing_mask=missing_mask)


def simulate_locus(row_count, rng):
    """Red galaxies, whose colours lie along a curve."""
    position = rng.uniform(0, 1, (row_count, 1))
    colours = np.array([3, 1.2, 0.5, 0.2, 0]) * (0.7 + position**2)
    return rng.normal(17, 0.7, (row_count, 1)) + colours + rng.normal(0, 0.05, (row_count, 5))


@pytest.mark.parametrize("bad_count", [0, 30])
def test_bad_training_rows_do_not_extend_the_support_to_blue_objects(bad_count):
    rng = np.random.default_rng(0)
    training = simulate_locus(2000, rng)
    training[:bad_count] += rng.normal(0, 1.5, (bad_count, 5))
    support = Support.fit(build_inputs(training), 0)
    blue_objects = rng.normal(18, 0.5, (500, 1)) + rng.normal(0, 0.1, (500, 5))
    assert support.contains(build_inputs(blue_objects)).mean() < 0.05
    assert support.contains(build_inputs(simulate_locus(2000, rng))).mean() > 0.985


def test_the_early_exit_gives_the_result_of_all_components(models):
    mixture = models["density"].card.support.mixture
    points = np.random.default_rng(0).normal(size=(5, 3000))
    log_densities = mixture.compute_max_log_density(points)
    for floor in np.quantile(log_densities, [0.1, 0.9]):
        assert (mixture.reaches_density(points, floor) == (log_densities >= floor)).all()


def test_a_size_rejects_point_sources_with_the_colours_of_galaxies():
    rng = np.random.default_rng(0)
    inputs = build_inputs(simulate_locus(1000, rng))

    def add_sizes(sizes):
        return replace(inputs, auxiliary_features=sizes[:, None])

    support = Support.fit(add_sizes(rng.lognormal(0.3, 0.4, 1000)), 0)
    assert support.contains(add_sizes(rng.normal(0, 0.03, 1000))).mean() < 0.01
    for sizes in rng.lognormal(0.3, 0.4, 1000), np.full(1000, np.nan):
        assert support.contains(add_sizes(sizes)).mean() > 0.98
