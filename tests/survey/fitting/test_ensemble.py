"""Which rows each network trains on, and which networks score each fold."""

import numpy as np
import pytest

from pzbench.common.galaxies.catalog import load_catalog
from pzbench.common.galaxies.dataset import build_dataset
from pzbench.common.galaxies.splits import Role
from pzbench.common.methods.registry import get_flagger
from pzbench.common.spec_files import build_spec
from pzbench.survey.fitting.ensemble import EnsemblePlan


@pytest.mark.parametrize(
    ("settings", "scored_fold_count", "network_count", "final_count"),
    [
        ({}, 5, 5, 5),
        ({}, 2, 4, 4),
        ({}, 0, 4, 4),
        ({"split.folds": 2}, 2, 12, 4),
        ({"density.distil": False}, 2, 12, 4),
        ({"density.networks": 1}, 5, 6, 1),
    ],
)
def test_no_network_scores_a_row_that_it_trained_on(
    settings, scored_fold_count, network_count, final_count
):
    spec = build_spec(
        {}, {"method": "density", "catalog.name": "mock", "catalog.rows": 100, **settings}
    )
    dataset = build_dataset(load_catalog(spec.catalog), spec, np.full(100, Role.REGRESSOR))
    fold_indices = np.arange(100) % spec.split.folds
    fold_indices[fold_indices >= scored_fold_count] = -1
    plan = EnsemblePlan.from_folds(spec, fold_indices)
    tasks = get_flagger(plan.training_spec).build_training_tasks(dataset)
    tasks = plan.select_tasks(slice(None), tasks)
    # Each network's only tensor is the list of its training rows.
    state = {
        f"{task.name}.0": task.build_model_inputs(spec.density, dataset, 0).training_rows
        for task in tasks
    }
    final_rows, *fold_rows = (
        [predictor.state[f"{name}.0"] for name in get_flagger(predictor.spec).network_names]
        for predictor in plan.build_predictors(state)
    )
    assert (len(tasks), len(final_rows)) == (network_count, final_count)
    assert set(np.concatenate(final_rows)) == set(range(100))
    assert len(fold_rows) == scored_fold_count
    for fold_index, rows in enumerate(fold_rows):
        assert set(np.concatenate(rows)) == set(np.flatnonzero(fold_indices != fold_index))
