"""pzbench replaces its own files, others only when told to, and never an input."""

import errno
import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import h5py
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from astropy.io import fits
from astropy.table import Table
from matplotlib.figure import Figure

import pzbench
from pzbench import fitting
from pzbench.benchmarks.study import sweep
from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.tuning.directory import TuningDirectory
from pzbench.common import files
from pzbench.common.outputs import OutputPolicy
from pzbench.common.report import figures
from pzbench.common.report.ownership import is_pzbench_figure
from pzbench.common.spec_files import load_spec, to_toml
from pzbench.common.tables import open_catalog, open_writer

SUFFIXES = ["parquet", "fits", "hdf5", "csv", "ecsv"]
USER_TEXT = "my only copy\n"
REFUSAL, INPUT = "--overwrite", "would change the input"
GRID = "--grid=classifier.threshold=0.5,0.9", "--max-no-loss=50%"


def write_user_file(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(USER_TEXT)
    return Path(name)


@pytest.fixture
def train(command, tiny_options):
    """Call `run` or `tune` with one seed and two epochs."""
    short_training = (
        "--set=regressor.epochs=2",
        "--set=classifier.epochs=2",
        "--seeds=1",
        "--backend=numpy",
    )
    return lambda name, *options, code=0: command(
        name, *tiny_options, *short_training, *options, code=code
    )


@pytest.fixture
def catalog(command):
    command("mock", "--rows", 4000, "--out", "catalog.csv")
    return Path("catalog.csv")


@pytest.fixture
def no_training(monkeypatch):
    def reject_training(*_):
        raise AssertionError("training began")

    monkeypatch.setattr(fitting, "fit_model", reject_training)
    monkeypatch.setattr(sweep, "open_pool", reject_training)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_a_users_table_requires_overwrite(command, model, catalog, suffix):
    out = Path(f"out.{suffix}")
    for arguments, rows in (["mock", "--rows", 7], 7), (["flag", model, catalog], 4000):
        table = Table({"id": [1, 2], "z": [0.5, 0.7]})
        if suffix == "parquet":
            table.to_pandas().to_parquet(out)
        else:
            table.write(out, overwrite=True, **({"path": "data"} if suffix == "hdf5" else {}))
        before = out.read_bytes()
        assert REFUSAL in command(*arguments, "--out", out, code=2)
        assert out.read_bytes() == before
        command(*arguments, "--out", out, "--overwrite")
        command(*arguments, "--out", out)
        assert len(open_catalog(out).read(["id"])) == rows
    # Only a CSV has no signature to show that pzbench wrote it with other columns.
    command("flag", model, catalog, "--keep=redshift", "--out", out, code=2 * (suffix == "csv"))


@pytest.mark.parametrize("suffix", ["parquet", "fits", "hdf5", "ecsv"])
def test_an_unsigned_table_with_the_same_columns_is_not_replaced(command, suffix):
    command("mock", "--rows", 5, "--out", output_path := Path(f"out.{suffix}"))
    if suffix == "parquet":
        table = pq.read_table(output_path).replace_schema_metadata()
        pq.write_table(table, output_path, write_statistics=False)
    elif suffix == "fits":
        fits.delval(output_path, "pzbench")
    elif suffix == "hdf5":
        with h5py.File(output_path, "a") as file:
            del file.attrs["pzbench"]
    else:
        lines = output_path.read_text().splitlines(keepends=True)
        output_path.write_text("".join(line for line in lines if "pzbench" not in line))
    assert REFUSAL in command("mock", "--rows", 5, "--out", output_path, code=2)


def add_column(path):
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        pq.write_table(table.append_column("user_data", table["id"]), path, write_statistics=False)
    else:
        table = Table.read(path)
        table["user_data"] = 1
        table.write(path, overwrite=True, **({"path": "data"} if path.suffix == ".hdf5" else {}))


def add_dataset(path):
    with h5py.File(path, "a") as file:
        file["user_data"] = [1]


@pytest.mark.parametrize(
    ("suffix", "edit"),
    [
        *((suffix, add_column) for suffix in SUFFIXES),
        *((suffix, write_user_file) for suffix in SUFFIXES),
        ("parquet", lambda path: pq.write_table(pq.read_table(path)[:2], path)),
        ("parquet", lambda path: pd.read_parquet(path).to_parquet(path)),
        ("fits", lambda path: fits.append(path, Table({"a": [1]}).as_array())),
        ("fits", lambda path: fits.setval(path, "TUNIT2", value="mag", ext=1)),
        ("hdf5", add_dataset),
    ],
)
def test_an_edited_output_requires_overwrite(command, suffix, edit):
    command("mock", "--rows", 5, "--out", out := Path(f"out.{suffix}"))
    edit(out)
    assert REFUSAL in command("mock", "--rows", 5, "--out", out, code=2)


def test_a_file_created_during_writing_is_kept(tmp_path):
    with (
        pytest.raises(pzbench.InputError, match="overwrite=True"),
        open_writer(tmp_path / "out.csv", pa.schema({"a": pa.int8()})),
    ):
        write_user_file(tmp_path / "out.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == [USER_TEXT]


def test_an_empty_file_and_the_longest_name_can_be_written(command):
    (out := Path("x" * 251 + ".csv")).touch()
    command("mock", "--rows", 5, "--out", out)
    assert len(pd.read_csv(out)) == 5


def test_python_has_the_same_rule(command, tiny, catalog):
    spec = Path("spec.toml")
    spec.write_text("[density]\nthreshold = 0.3")
    short_training = tiny | {"density.epochs": 1}
    fitted = pzbench.fit(catalog, backend="numpy", spec=spec, settings=short_training)
    for write in fitted.save, lambda out, **options: fitted.flag_file(catalog, out, **options):
        with pytest.raises(pzbench.InputError, match="overwrite=True"):
            write(out := write_user_file("out.csv"))
        assert out.read_text() == USER_TEXT
        write(out, overwrite=True)
        write(out)
        with pytest.raises(pzbench.InputError, match=INPUT):
            write(catalog, overwrite=True)
    with pytest.raises(pzbench.InputError, match=INPUT):
        fitted.save(spec, overwrite=True)


@pytest.mark.parametrize(
    ("option", "name"),
    [("--plot", "a.png"), ("--plot", "a.pdf"), ("--plot", "a.svg"), ("--report", "a.html")],
)
def test_evaluate_replaces_only_its_own_figures(command, model, blank_figures, option, name):
    command("mock", "--rows", 100, "--out", "small.csv")
    write_user_file(name) if option == "--report" else Figure((1, 1)).savefig(name)
    arguments = "evaluate", model, "small.csv", option, name
    assert REFUSAL in command(*arguments, code=2)
    command(*arguments, "--overwrite")
    command(*arguments)


def test_a_pdf_that_embeds_a_signed_figure_is_not_recognized(tmp_path):
    (tmp_path / "paper.pdf").write_bytes(
        b"%PDF-1.5\n" + figures.render_figure(Figure((1, 1)), "pdf")
    )
    assert not is_pzbench_figure(tmp_path / "paper.pdf")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["fit", "mock", "--out", "w/m"], "m"),
        (["fit", "mock", "--out", "w/m", "--plot", "w/p.png"], "p.png"),
        *((["tune", "--out=w"], name) for name in ("cells.csv", "winner.toml", "trade-off.png")),
        *((["run", "--out=w"], n) for n in ("runs.csv", "study.json", "records/numpy-0000.json")),
    ],
)
def test_a_users_file_stops_a_command_before_it_trains(
    command, no_training, snapshot, arguments, name
):
    write_user_file(f"w/{name}")
    before = snapshot()
    errors = command(*arguments, "--backend=numpy", "--set=catalog.rows=500", code=2)
    assert f"w/{name} exists" in errors
    assert snapshot() == before


@pytest.mark.parametrize("link", [shutil.copy, os.link, os.symlink])
@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        ("flag model {} --out w/a.csv", "a.csv"),
        ("fit {} --out w/a", "a"),
        ("fit mock --calibration {} --out w/a", "a"),
        ("fit {} --out m --plot w/a.png", "a.png"),
        ("evaluate model {} --plot w/a.png", "a.png"),
        ("evaluate model {} --report w/a.html", "a.html"),
        ("run --backend numpy --catalog {} --out w", "runs.csv"),
        ("tune --backend numpy --catalog {} --out w", "cells.csv"),
    ],
)
def test_a_catalog_is_never_replaced(
    command, model, catalog, no_training, snapshot, link, arguments, output
):
    Path("w").mkdir()
    link(catalog.resolve(), f"w/{output}")
    before, input_path = snapshot(), f"w/{output}" if link is shutil.copy else catalog
    assert INPUT in command(*arguments.format(input_path).split(), "--overwrite", code=2)
    assert snapshot() == before


def test_no_other_input_is_replaced(command, model, catalog, no_training, snapshot):
    Path("winner.toml").write_text('# Tuned for x.\nextends = "quick"\ncatalog.rows = 500')
    Path("runs.csv").symlink_to("winner.toml")
    Path("model.csv").symlink_to(model)
    Path("parts").mkdir()
    Path("parts/0.parquet").symlink_to("../far.parquet")
    for name in "far.parquet", "two.fits":
        command("mock", "--rows", 100, "--out", name)
    before = snapshot()
    for arguments in [
        "tune --backend numpy --spec winner.toml --out .",
        "run --backend numpy --spec winner.toml --out .",
        "fit mock --spec winner.toml --out winner.toml",
        "flag model catalog.csv --out model.csv",
        "flag model parts --out far.parquet",
        "fit parts --out far.parquet",
        "fit two.fits[1] --out two.fits",
    ]:
        assert INPUT in command(*arguments.split(), "--overwrite", code=2)
    assert snapshot() == before


def test_run_overwrites_on_request_and_then_resumes(train):
    notes = write_user_file("w/notes.txt")
    for name in "runs.csv", "study.json", "records/numpy-0000.json":
        write_user_file(f"w/{name}")
    train("run", "--out=w", "--overwrite")
    assert "0 of 1 seeds to train" in train("run", "--out=w")
    assert "never pooled" in train("run", "--out=w", "--set=split_seed=1", "--overwrite", code=2)
    assert (len(pd.read_csv("w/runs.csv")), notes.read_text()) == (1, USER_TEXT)
    pd.read_csv("w/runs.csv").assign(remark="good").to_csv("w/runs.csv", index=False)
    assert REFUSAL in train("run", "--out=w", code=2)


def test_a_stored_version_1_study_is_recognized(study, snapshot):
    before = snapshot()
    StudyDirectory(study).check_outputs(OutputPolicy(), "jax", [3], ["cpu"])
    assert snapshot() == before


def test_runs_csv_escapes_control_characters(study):
    (run,) = StudyDirectory(study).read_runs()
    renamed_study = run.study.model_copy(update={"catalog": "a\x1b[2J\x9b\x07é.csv"})
    StudyDirectory(study).add_runs(
        [run.model_copy(update={"study": renamed_study, "failure": "\x1b]0;x"})]
    )
    (row,) = pd.read_csv(study / "runs.csv").to_dict("records")
    assert (row["catalog"], row["status"]) == (r"a\x1b[2J\x9b\x07é.csv", r"failed: \x1b]0;x")


def test_a_search_reruns_and_its_best_spec_moves_with_its_catalog(train, catalog, tmp_path):
    write_user_file("w/winner.toml")
    train("tune", "--out=w", "--catalog", catalog.resolve(), *GRID, "--overwrite")
    train("tune", "--out=w", "--catalog", catalog, "--grid=classifier.threshold=0.9", GRID[1])
    assert 'catalog.name = ["../catalog.csv"]' in Path("w/winner.toml").read_text()
    Path("moved").mkdir()
    for name in "w", catalog:
        shutil.move(name, "moved")
    (catalog_path,) = load_spec("moved/w/winner.toml").catalog.name
    assert Path(catalog_path).samefile("moved/catalog.csv")


@pytest.mark.parametrize("name", ["w/mock", "data/a.h5[deep/table]", "link/../b.csv", "link/c"])
@pytest.mark.parametrize("directory", ["w", "link"])
def test_a_written_spec_finds_its_catalog(command, tmp_path, name, directory):
    for created_directory in "w", "far/away":
        Path(created_directory).mkdir(parents=True)
    Path("link").symlink_to("far/away")
    text = to_toml(load_spec("quick", {"catalog.name": name}), Path(directory))
    Path(directory, "s.toml").write_text(text)
    (catalog_path,) = load_spec(Path(directory, "s.toml")).catalog.name
    assert Path(catalog_path).resolve() == Path(name).resolve()
    assert str(tmp_path) not in text


def test_a_report_replaces_only_its_own_files(command, study, blank_figures, snapshot):
    arguments = "report", study, "--out=w"
    command(*arguments)
    user_files = write_user_file("w/tables/roc.csv"), write_user_file("w/figures/overview.png")
    command(*arguments)
    for name in "report.html", "report.md", "figures/roc.pdf", "tables/spread.csv":
        write_user_file(f"w/{name}")
        before = snapshot()
        assert f"w/{name} exists" in command(*arguments, code=2)
        assert snapshot() == before
        command(*arguments, "--overwrite")
    assert [path.read_text() for path in user_files] == [USER_TEXT, USER_TEXT]


def test_a_report_follows_changed_records(command, study, blank_figures):
    command("report", study)
    record = study / "records/jax-0003.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"detail": None, "backend": "b"}))
    edited = write_user_file(study / "report/figures/flags.png")
    command("report", study)
    assert "Only b has run" in (study / "report/report.md").read_text()
    assert (edited.read_text(), (study / "report/figures/roc.png").exists()) == (USER_TEXT, False)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_report_never_replaces_a_record(command, study, blank_figures, link):
    link(study / "records/jax-0003.json", "report.md")
    assert INPUT in command("report", study, "--out=.", "--overwrite", code=2)


def simulate_full_disk(monkeypatch, count):
    remaining_calls = iter(range(count - 1))

    def fsync(_):
        if next(remaining_calls, None) is None:
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_full_disk_leaves_the_earlier_report_and_no_part_of_a_new_one(
    command, study, blank_figures, snapshot, monkeypatch
):
    command("report", study)
    before, count = snapshot(), len(list(study.glob("report/**/*.*")))
    for out in study / "report", "new/report":
        simulate_full_disk(monkeypatch, count)
        assert "No space left" in command("report", study, "--margin=auc=1%", "--out", out, code=2)
        assert snapshot() == before


@pytest.mark.parametrize("name", ["fit", "run", "tune"])
def test_an_unwritable_output_is_found_before_training(command, no_training, monkeypatch, name):
    arguments = name, *["mock"] * (name == "fit"), "--backend=numpy", "--set=catalog.rows=500"
    write_user_file("file")
    for out in "file/out", "x" * 300:
        command(*arguments, "--out", out, code=2)
    monkeypatch.setattr(files, "create_temporary_path", lambda _: nullcontext(Path("absent/file")))
    assert "Cannot write out" in command(*arguments, "--out=out", code=2)
    assert list(Path().iterdir()) == [Path("file")]


@pytest.mark.parametrize("suffix", ["png", "pdf"])
def test_a_report_does_not_replace_a_users_figure(command, study, blank_figures, suffix):
    command("report", study)
    figures.Figure().savefig(user_path := study / f"report/figures/roc.{suffix}")
    before = user_path.read_bytes()
    assert user_path.name in command("report", study, code=2)
    assert user_path.read_bytes() == before


def test_an_unsigned_trade_off_figure_is_not_replaced(tmp_path):
    (tmp_path / "cells.csv").write_text("caught,lost,caught_sd,lost_sd,winner,backend\n")
    figures.Figure((6, 4.5)).savefig(tmp_path / "trade-off.png", dpi=150)
    with pytest.raises(pzbench.InputError, match="trade-off"):
        TuningDirectory(tmp_path, "numpy", OutputPolicy()).check_outputs()


def test_a_replaced_file_stays_private_and_its_link_stays_a_link(command, tmp_path):
    command("mock", "--rows=1", "--out=real.csv")
    (real := tmp_path / "real.csv").chmod(0o600)
    (tmp_path / "link.csv").symlink_to("real.csv")
    command("mock", "--rows=3", "--out=link.csv")
    assert (tmp_path / "link.csv").is_symlink()
    assert (real.read_text().count("\n"), real.stat().st_mode & 0o777) == (4, 0o600)


def test_a_table_in_memory_is_flagged_to_a_file(model, catalog, tmp_path):
    table = Table.read(catalog)[:5]
    pzbench.load(model).flag_file(table, tmp_path / "flags.csv")
    assert list(Table.read(tmp_path / "flags.csv")["id"]) == list(table["id"])
