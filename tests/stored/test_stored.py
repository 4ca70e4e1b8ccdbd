"""Files of every format version, as users have them. They are added to, and never changed."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import pzbench
from pzbench.benchmarks.study import sweep
from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.study.parity import Parity
from pzbench.benchmarks.study.plan import SweepPlan
from pzbench.benchmarks.study.records import Run
from pzbench.benchmarks.verdict.comparison import compare_studies
from pzbench.benchmarks.verdict.study_report import build_study_report
from pzbench.common.galaxies.mock import generate_mock_batches
from pzbench.common.spec_files import flatten_tree, load_spec, override_spec


def parametrize_versions(name):
    directories = sorted(path.parent for path in Path(__file__).parent.glob(f"v*/{name}"))
    return pytest.mark.parametrize("directory", directories, ids=lambda path: path.name)


for_each_stored_study = parametrize_versions("study")


@parametrize_versions("density.safetensors")
@pytest.mark.parametrize("method", ["paper", "density"])
def test_a_model_reproduces_its_stored_flags(directory, method):
    model = pzbench.load(directory / f"{method}.safetensors")
    galaxies = pa.Table.from_batches(generate_mock_batches(8, 1)).to_pandas()
    if model.card.format_version >= 3:
        galaxies.loc[0, "mock_u"], galaxies.loc[1, "mock_z"] = -99, -99
        assert model.calibrate().card.promise == model.card.promise
    flags = model.flag(galaxies)
    expected = pd.read_csv(directory / f"{method}-flags.csv")
    assert list(flags) == list(expected)
    assert list(flags.pop("status")) == list(expected.pop("status"))
    pd.testing.assert_frame_equal(flags.astype(float), expected.astype(float), atol=1e-5)
    assert "Promise: at most 2% of NOs" in model.summary()


@pytest.mark.parametrize("method", ["paper", "density"])
def test_recalibrating_from_stored_rows_reproduces_the_stored_guarantee(method):
    model = pzbench.load(Path(__file__).parent / "v3" / f"{method}.safetensors")
    actual, expected = (
        dict(flatten_tree(card.promise.model_dump()))
        for card in (model.calibrate(max_no_loss="2%").card, model.card)
    )
    # A new threshold is rounded, so as to reveal no galaxy's score. It must flag the same rows.
    del expected["threshold"]
    for key, value in expected.items():  # Platt scaling rounds differently on each CPU model.
        assert actual[key] == (pytest.approx(value) if isinstance(value, float) else value), key


@for_each_stored_study
def test_a_spec_and_its_records_open(directory):
    result = compare_studies(directory / "study")
    assert result.studies[0].spec == load_spec(directory / "spec.toml")
    assert result.parity == {"jax": True}
    assert result.groups["jax"].metrics["auc"].mean > 0.8


@for_each_stored_study
def test_a_study_resumes_and_grows(directory, tmp_path):
    shutil.copytree(directory / "study", tmp_path, dirs_exist_ok=True)
    spec = override_spec(load_spec(directory / "spec.toml"), {"seeds": 2})
    sweep.run_sweep(SweepPlan(spec, ["numpy"], tmp_path), sweep.ExecutionOptions(worker_count=1))
    stored, same_seed, _ = StudyDirectory(tmp_path).read_runs()
    assert same_seed.hashes == stored.hashes
    assert same_seed.metrics["rms"] == pytest.approx(stored.metrics["rms"], rel=0.05)
    assert build_study_report(tmp_path).title.startswith("2 frameworks")


@pytest.mark.parametrize(("record_class", "subdirectory"), [(Run, "records"), (Parity, "parity")])
@for_each_stored_study
def test_records_round_trip_without_loss(directory, record_class, subdirectory):
    files = sorted(directory.glob(f"*/{subdirectory}/*.json"))
    assert files
    for file in files:
        serialized = record_class.parse(file.read_bytes(), file).model_dump_json(exclude_unset=True)
        assert json.loads(serialized) == json.loads(file.read_bytes())


@for_each_stored_study
def test_records_still_give_their_figures(directory):
    sections = build_study_report(directory / "study-with-detail").sections
    assert list(sections["The galaxies"]) == ["redshifts", "flags", "roc"]
    assert "drift" in sections["Parity"]


@pytest.mark.parametrize("version", ["v3", "v4"])
@pytest.mark.parametrize("method", ["paper", "density"])
def test_a_model_still_calibrates_without_a_follow_up_sample(version, method):
    model = pzbench.load(Path(__file__).parent / version / f"{method}.safetensors")
    assert model.calibrate(max_no_loss="5%").card.promise.trials == model.card.promise.trials
    target = pa.Table.from_batches(generate_mock_batches(2000, 1))
    weighted = model.calibrate(target=target, max_no_loss="5%")
    assert 0.01 < weighted.evaluate(target).limit_check.measured.value < 0.06


@parametrize_versions("target-bins.safetensors")
def test_a_model_keeps_its_transfer_and_its_bins(directory):
    model = pzbench.load(directory / "target-bins.safetensors")
    assert model.card.transfer.offsets[1] == pytest.approx(0.2, abs=0.03)
    assert len(model.card.limit.bins) == 2
    flags = model.flag(pa.Table.from_batches(generate_mock_batches(8, 1)).to_pandas())
    expected = pd.read_csv(directory / "target-bins-flags.csv")
    assert list(flags.pop("status")) == list(expected.pop("status"))
    pd.testing.assert_frame_equal(flags.astype(float), expected.astype(float), atol=1e-5)
