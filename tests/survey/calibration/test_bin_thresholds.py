"""A promise for each tomographic bin: how it is set, applied, stored and checked."""

import json

import numpy as np
import pytest

from pzbench import InputError, load
from pzbench.common.spec import Spec
from pzbench.survey.calibration.bin_thresholds import enlarge_calibration_split
from pzbench.survey.calibration.held_out_summary import HeldOutSummary
from pzbench.survey.calibration.photoz_bins import OUTSIDE, assign_bins
from pzbench.survey.calibration.risk_control import RiskConstraint
from pzbench.survey.calibration.scored_sample import MIN_GROUP_SIZE
from scripts.experiments.check_bin_promises import EDGES, simulate_promises, simulate_sample

BINS = [0.2, 0.6, 1, 2]


@pytest.fixture(scope="module")
def binned_model(models, mock):
    return models["density"].calibrate(mock(8000, 2), max_co_rate="3%", bins=BINS)


def test_only_the_last_bin_includes_its_upper_edge():
    z_phot = np.array([0.1, 0.3, 0.7, 1.1, 1.2, np.nan])
    assert assign_bins(z_phot, [0.3, 0.7, 1.1]).tolist() == [OUTSIDE, 0, 1, 1, OUTSIDE, OUTSIDE]


def test_each_bin_meets_the_limit_where_a_single_threshold_does_not(models):
    results = simulate_promises(models["density"].card, trial_count=12)
    assert results["one threshold"]["broken"][-1] > 0.9
    for name in "bins", "bins, from the model file":
        assert max(results[name]["broken"]) <= 1 / 12
        assert min(results[name]["kept"]) > 0.3


@pytest.mark.parametrize("edges", [EDGES, [0.13, 0.777, 2.345]])
def test_stored_counts_never_understate_a_bins_errors_or_overstate_its_successes(edges):
    sample, _ = simulate_sample(5000, np.random.default_rng(0))
    summary = HeldOutSummary.from_sample(sample)
    assert summary.group_counts.sum(axis=(1, 2)).min() >= MIN_GROUP_SIZE
    restored = summary.expand_photoz_rows()
    for index in range(len(edges) - 1):
        for threshold in -6, -4, -2, 0, 100:
            kept, restored_kept = (
                rows.co[rows.select_bin(edges, index) & (rows.score_bound <= threshold)]
                for rows in (sample, restored)
            )
            assert restored_kept.sum() >= kept.sum()
            assert (~restored_kept).sum() <= (~kept).sum()
        assert len(restored_kept) > 0.8 * len(kept)


def test_flag_applies_each_bins_threshold_and_evaluate_agrees(binned_model, mock, tmp_path):
    binned_model.save(tmp_path / "model.safetensors")
    model, table = load(tmp_path / "model.safetensors"), mock(3000, 3)
    flags = model.flag(table).dropna(subset="co_flag")
    bin_indices = assign_bins(flags["z_phot"].to_numpy(), BINS)
    thresholds = np.array([*model.card.bin_score_thresholds, 0])
    assert len(set(thresholds)) > 2
    assert (bin_indices == OUTSIDE).any()
    assert (flags["co_flag"] == (flags["co_score"] > thresholds[bin_indices])).all()
    evaluation = model.evaluate(table)
    kept_counts = np.bincount(bin_indices[flags["co_flag"] == 0]).tolist()
    assert [entry.measured.of for entry in evaluation.limit_check.bins] == kept_counts
    assert [entry.cut.galaxies for entry in evaluation.tomography.bins] == kept_counts
    assert json.loads(f"[{evaluation.provenance['BINTHRES']}]") == thresholds[:-1].tolist()
    assert "in each z_phot bin of 0.2,0.6,1,2" in evaluation.provenance["PROMISE"]
    assert "all 3 hold at once is 85% or more" in model.summary()


def test_evaluate_reports_one_broken_bin_although_the_overall_rate_is_within_the_limit(
    binned_model, mock
):
    table = mock(4000, 3)
    in_first_bin = assign_bins(binned_model.flag(table)["z_phot"].to_numpy(), BINS) == 0
    is_changed = in_first_bin & (np.arange(len(table)) % 16 == 0)
    check = binned_model.evaluate(
        table.assign(redshift=table["redshift"].mask(is_changed, 3))
    ).limit_check
    assert check.measured.value < 0.035
    assert [entry.verdict == "broken" for entry in check.bins] == [True, False, False]
    assert str(check).startswith("BROKEN")


def test_a_forecast_violation_in_one_bin_is_named(binned_model):
    counts = {"failures": 100, "trials": 100_000, ("failures", 1): 100, ("trials", 1): 200}
    assert binned_model.card.limit.describe_violation(counts).endswith("at z_phot 0.6 to 1")


def test_the_forecast_names_the_worst_bin(binned_model, mock, capsys):
    table = mock(6000, 1)
    flags = binned_model.flag(table)
    kept = flags[flags["co_flag"].isin([0])]
    bin_indices = assign_bins(kept["z_phot"].to_numpy(), binned_model.card.limit.goal.bins)
    rates = kept.groupby(bin_indices)["co_score"].mean()
    label = binned_model.card.limit.bins[rates.idxmax()].label
    kept_count = (bin_indices == rates.idxmax()).sum()
    expected = f"{rates.max():.2%} of the {kept_count:,} in the worst bin, z_phot {label}."
    assert expected in capsys.readouterr().err


def test_a_bin_with_too_few_rows_is_flagged_with_a_warning(binned_model, galaxies):
    with pytest.warns(UserWarning, match="z_phot 1 to 1.01 has .* rows, and needs about"):
        model = binned_model.calibrate(bins="0,1,1.01")
    assert model.card.promise.goal.limit == 0.03
    assert model.card.bin_score_thresholds[1] == 0
    assert "so all its galaxies are flagged" in model.summary()
    flags = model.flag(galaxies)
    assert flags["z_phot"][flags["co_flag"] == 0].max() < 1
    with pytest.raises(InputError, match=r"Cannot promise.*Use wider `bins`"):
        binned_model.calibrate(bins="8,9")


def test_a_target_gives_an_estimate_for_the_same_bins(binned_model, mock):
    model = binned_model.calibrate(target=mock(2000, 4))
    assert model.card.promise is None
    assert model.card.aim.goal.bins == BINS
    assert all(entry.guarantee.upper_bound <= 0.03 for entry in model.card.aim.bins)


def test_bins_need_a_limit_on_the_co_rate(models, fit):
    with pytest.raises(InputError, match="needs that limit"):
        models["density"].calibrate(bins=BINS)
    with pytest.raises(InputError, match="needs that limit"):
        fit(max_no_loss="1%", bins=BINS)


def test_fit_reserves_more_rows_for_a_small_bin(fit):
    constraint = RiskConstraint(kind="max_co_rate", limit=0.01, confidence=0.95, bins=[0, 1, 2, 3])
    redshift = np.repeat([0.5, 1.5, 2.5], [50_000, 6000, 20])
    assert enlarge_calibration_split(Spec(), redshift, constraint).split.calibration == 0.2
    card = fit(max_co_rate="5%", bins="0,0.8,4").card
    assert [entry.guarantee.upper_bound <= 0.05 for entry in card.promise.bins] == [True, True]
