"""The held-out errors that a model without a p(z) stores for its forecast."""

import numpy as np
import pytest

from pzbench import load


def test_stored_errors_predict_those_of_new_galaxies(models, mock, tmp_path):
    assert models["density"].card.error_distribution is None
    models["paper"].save(tmp_path / "model")
    model, table = load(tmp_path / "model"), mock(5000, 3)
    flags = model.flag(table)
    z_phot, card = flags["z_phot"].to_numpy(), model.card
    scores = np.array([card.calibration.compute_raw_score(float(p)) for p in flags["co_score"]])
    predicted = card.error_distribution.get_errors(z_phot, scores)
    actual = np.log1p(table["redshift"].to_numpy()) - np.log1p(z_phot.clip(0))
    for mask in scores < np.median(scores), scores > np.median(scores):
        assert predicted[mask].std() == pytest.approx(actual[mask].std(), rel=0.1)
        assert predicted[mask].mean() == pytest.approx(actual[mask].mean(), abs=0.02)
    recalibrated = model.calibrate(threshold="30%")
    assert recalibrated.card.error_distribution == card.error_distribution
