import numpy as np
import pandas as pd
import pytest

from pzbench.benchmarks.tuning.search import TuningObjective
from pzbench.common.galaxies.catalog import load_catalog
from pzbench.common.galaxies.splits import Role, assign_roles
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.spec_files import load_spec

GRID = "--grid=classifier.co_fraction=0.1,0.5", "--grid=classifier.threshold=0.3,0.5,0.9"


def test_an_objective_counts_only_its_window_and_redshifts():
    z_spec, z_phot = np.array([0.1, 3.0, 0.5, 2.2, 2.2]), np.array([2.0, 0.2, 0.5, 2.2, 2.2])
    flagged = np.array([True, False, True, True, False])
    assert TuningObjective().compute_rates(OutlierCriteria(), z_phot, z_spec, flagged) == (
        1 / 2,
        2 / 3,
    )
    assert TuningObjective(above=2, window=(1, 4)).compute_rates(
        OutlierCriteria(), z_phot, z_spec, flagged
    ) == (1, 1 / 2)
    assert TuningObjective(window=(1, 4), window_on="z_spec").compute_rates(
        OutlierCriteria(), z_phot, z_spec, flagged
    ) == (
        0,
        1 / 2,
    )


@pytest.fixture
def run_tune(pzbench, tiny_options):
    def run_command(directory, *options, code=0):
        fixed_options = "--backend", "numpy", "--seeds", 2, "--out", directory
        return pzbench("tune", *fixed_options, *tiny_options, *options, code=code)

    return run_command


def test_tune_selects_the_best_candidate_within_max_no_loss_and_resumes(run_tune, tmp_path):
    summary = run_tune(tmp_path, *GRID, "--max-no-loss", "3%")
    assert "The winner on the evaluation set" in summary
    candidates = pd.read_csv(tmp_path / "cells.csv")
    assert candidates["lost"].max() > 0.03
    best = candidates.loc[candidates.query("lost <= 0.03")["caught"].idxmax()]
    best_settings = load_spec(tmp_path / "winner.toml").classifier
    assert [best_settings.co_fraction, best_settings.threshold] == list(best.iloc[:2])
    assert (tmp_path / "trade-off.png").read_bytes().startswith(b"\x89PNG")

    scores = sorted(tmp_path.glob("cache/scores-*"))
    assert len(scores) == 4  # thresholds need no training
    scores.pop().unlink()
    modification_times = [file.stat().st_mtime_ns for file in scores]
    assert run_tune(tmp_path, *GRID, "--max-no-loss", "3%") == summary
    assert [file.stat().st_mtime_ns for file in scores] == modification_times

    impossible = "--grid=classifier.threshold=0.01"
    assert "No cell meets the cap" in run_tune(tmp_path, impossible, code=1)
    assert load_spec(tmp_path / "winner.toml").classifier == best_settings
    assert "has no effect" in run_tune(tmp_path, "--grid=density.threshold=0.1,0.2", code=2)
    assert "cannot vary" in run_tune(tmp_path, "--grid=split_seed=0,1", code=2)


def test_tune_chooses_without_the_evaluation_rows(run_tune, tiny, tmp_path):
    spec = load_spec("quick", tiny)
    catalog = load_catalog(spec.catalog)
    evaluation = assign_roles(catalog, spec, reserve_held_out=True) == Role.EVALUATION
    summaries = []
    for name, redshift in {
        "a": catalog.redshift,
        "b": np.where(evaluation, 2.5, catalog.redshift),
    }.items():
        table = pd.DataFrame(catalog.photometry, columns=catalog.columns.bands)
        table.assign(redshift=redshift).to_parquet(file := tmp_path / f"{name}.parquet")
        summaries.append(run_tune(tmp_path / name, *GRID, "--catalog", file, "--max-no-loss", "3%"))
    assert (tmp_path / "a/cells.csv").read_text() == (tmp_path / "b/cells.csv").read_text()
    assert summaries[0] != summaries[1]


def test_a_second_backend_keeps_the_results_of_the_first(run_tune, second_backend, tmp_path):
    options = "--grid=classifier.threshold=0.9", "--max-no-loss=50%", "--seeds=1"
    run_tune(tmp_path, *options)
    first_results = {file: file.read_bytes() for file in tmp_path.glob("*.*")}
    for _ in range(2):
        run_tune(tmp_path, *options, "--grid=classifier.threshold=0.8", "--backend", second_backend)
    assert {file: file.read_bytes() for file in first_results} == first_results
    assert {file.name for file in tmp_path.glob("*.*") if file not in first_results} == {
        "cells-second.csv",
        "trade-off-second.png",
        "winner-second.toml",
    }
    assert list(pd.read_csv(tmp_path / "cells-second.csv")["backend"]) == ["second"] * 2
    run_tune(tmp_path, *options, "--grid=classifier.threshold=0.7")
    assert list(pd.read_csv(tmp_path / "cells.csv")["classifier.threshold"]) == [0.9, 0.7]
