"""Sweeps over several backends and a grid, and the Python API for studies."""

import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import pzbench as api
from pzbench.benchmarks.study import sweep
from pzbench.benchmarks.study.grid import list_study_paths
from pzbench.benchmarks.study.parity import Parity
from pzbench.benchmarks.verdict.variance_tables import build_split_table
from pzbench.cli.options import parse_grid

ROOT = Path(__file__).parents[3]
SHORT = {"catalog.rows": 3000, "regressor.epochs": 3, "classifier.epochs": 3}
SHORT_OPTIONS = [f"--set={key}={value}" for key, value in SHORT.items()]


@pytest.fixture
def run_api(tiny, tmp_path):
    def run_study(**options):
        defaults = {"backend": "numpy", "out": tmp_path / "out", "seeds": 1}
        return api.run_study(settings=tiny | SHORT, **defaults | options)

    return run_study


def read_records(directory):
    return {file: file.read_bytes() for file in directory.rglob("records/*.json")}


def test_a_grid_trains_every_cell_in_every_backend_and_extends(run_study, second_backend, tmp_path):
    options = *SHORT_OPTIONS, "--no-parity", f"--backend=numpy,{second_backend}"
    grid = "--grid=split_seed=5,0", "--grid=classifier.w_z2=1,1.0"
    assert "SD of split means" in run_study(tmp_path, *options, *grid)
    records = read_records(tmp_path)
    assert len(records) == 8
    run_study(tmp_path, *options, "--grid=classifier.w_z2=1", "--grid=split_seed=0,2")
    assert read_records(tmp_path).items() > records.items()
    assert [path.name for path in list_study_paths(tmp_path)] == [
        f"classifier.w_z2=1.0,split_seed={split}" for split in (5, 0, 2)
    ]
    runs = api.load_study(tmp_path).runs
    assert runs.groupby(["split_seed", "backend"]).size().tolist() == [2] * 6
    assert "holds a grid" in run_study(tmp_path, code=2)
    assert "a single study" in run_study(list_study_paths(tmp_path)[0], *grid, code=2)


def test_a_cell_equals_the_study_run_alone(run_api, tiny, tmp_path):
    cells = run_api(grid={"split_seed": range(2)}).runs
    alone = api.run_study(
        backend="numpy", out=tmp_path / "alone", seeds=1, settings=tiny | SHORT | {"split_seed": 1}
    ).runs
    columns = ["study", "auc", "rms"]
    assert cells[columns].iloc[1].tolist() == alone[columns].iloc[0].tolist()
    assert cells["auc"].nunique() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"classifier.co_fraction": [0.1, 7]}}, "co_fraction = 7"),
        ({"grid": {"classifier.epoch": [1]}}, "not a spec key"),
        ({"grid": {"density.width": [8, 16]}}, "has no effect"),
        ({"grid": {"split.evaluation": [0.3, 0.0001]}}, "evaluation rows"),
        ({"grid": {"catalog.name": ["mock", "absent.csv"]}}, "absent.csv"),
        ({"grid": {"device": ["cpu", "cuda"]}}, "no CUDA GPU"),
        ({"grid": {"split_seed": range(10**9)}}, "the limit is 5,000"),
        ({"grid": {"split_seed": "01"}}, "must list"),
        ({"backend": "numpy,pytorch"}, "no backend 'pytorch'"),
        ({"backend": ","}, "must name a backend"),
        ({"workers": 0}, "`workers` must be"),
    ],
)
def test_an_invalid_cell_stops_the_sweep_before_anything_is_written(
    run_api, tmp_path, options, message
):
    with pytest.raises(api.InputError, match=message):
        run_api(**options)
    assert not (tmp_path / "out").exists()


def test_a_conflict_in_a_later_cell_stops_the_first(run_api, mock, tmp_path):
    run_api(grid={"split_seed": [1]})
    with pytest.raises(api.InputError, match="holds another study"):
        run_api(grid={"split_seed": [0, 1]}, catalog=mock(3000, 1))
    assert len(read_records(tmp_path)) == 1


def test_broken_parity_stops_only_its_backend(run_api, second_backend, tmp_path, monkeypatch):
    checked_backends = []

    def make_failed_parity(pool, *_):
        checked_backends.append(pool.backend)
        environment = pool.machine.environment
        return Parity(backend=pool.backend, environment=environment, passed=False, checks=[])

    monkeypatch.setattr(sweep, "check_parity", make_failed_parity)
    with pytest.raises(api.ParityError, match="second failed parity") as error:
        run_api(backend=[second_backend, "numpy"], grid={"split_seed": [0, 1]})
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)
    assert checked_backends == [second_backend]  # once for both splits
    assert api.load_study(tmp_path / "out").runs["backend"].tolist() == ["numpy"] * 2


def test_runs_have_numbers_versions_and_spec_keys(finished_study):
    study = api.load_study(finished_study)
    runs, stored = study.runs, pd.read_csv(finished_study / "runs.csv")
    assert Path(study) == study.path == finished_study
    for column in "co_flagged", "precision", "train_seconds", "n_co":
        assert runs[column].tolist() == pytest.approx(stored[column].tolist())
    assert runs["peak_gpu_bytes"].dtype == float
    first_run = runs.iloc[0]
    assert (first_run["device"], first_run["classifier.co_fraction"]) == ("cpu", 0.5)
    assert first_run["pzbench_version"] == api.__version__


def test_load_study_reads_a_bench_file_and_refuses_other_paths(tmp_path):
    runs = api.load_study(next(ROOT.glob("results/timing/*jax.json"))).runs
    assert set(runs["backend"]) == {"jax"}
    assert runs["jax_version"].notna().all()
    (tmp_path / "other.json").write_text("{}")
    for path in tmp_path, tmp_path / "absent", tmp_path / "other.json":
        with pytest.raises(api.InputError, match=path.name):
            api.load_study(path)


def test_a_table_in_memory_is_the_same_study_as_its_file(run_api, mock, tmp_path):
    (table := mock(3000, 1)).to_parquet(tmp_path / "table.parquet")
    from_table = run_api(catalog=table).runs
    from_file = run_api(catalog=tmp_path / "table.parquet", seeds=2).runs
    assert from_file["study"].tolist() == from_table["study"].tolist() * 2


def test_run_study_works_in_a_script_without_a_main_guard(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import pzbench\n"
        f"study = pzbench.run_study(backend='numpy', seeds=1, settings={tiny | SHORT})\n"
        "print(study.path.parent, len(study.runs))"
    )
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True) == "runs 1\n"


def test_grid_values_are_toml_or_words():
    assert parse_grid(["a=1,2.5", "b=float32,tf32", "c={},{x=true,y=1}", "a=3"]) == {
        "a": [1, 2.5, 3],
        "b": ["float32", "tf32"],
        "c": [{}, {"x": True, "y": 1}],
    }


def test_the_split_table_has_the_published_numbers():
    paths = [
        ROOT / f"results/studies/steady-{start}split{split}"
        for start in ("", "native-")
        for split in (0, 5, 6, 7, 8)
    ]
    published = (ROOT / "results/README.md").read_text().replace(" ", "")
    table = build_split_table(api.compare_studies(*paths, within_studies=True).split_variance)
    for start, section in zip(["shared", "native"], table.sections, strict=True):
        for _, _, *cells in section:
            assert f"|{start}|{'|'.join(cells)}|" in published
    assert not api.compare_studies(paths[0]).split_variance
