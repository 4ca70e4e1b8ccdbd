import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest

from pzbench import InputError, load
from pzbench.adapters import qp_file
from pzbench.survey.inference import flagging

qp = pytest.importorskip("qp")
STORED = Path(__file__).parents[1] / "stored/v1"


def read_files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_the_command_writes_an_entry_for_every_row(pzbench, model, galaxies):
    model.save("model")
    galaxies.to_csv("in.csv", index=False)
    outputs = "--out", "flags.pq", "--qp", "pz.hdf5", "--keep", "redshift", "--pdf"
    assert "flags.pq and pz.hdf5: 1,000 rows" in pzbench("flag", "model", "in.csv", *outputs)
    ensemble, flags = qp.read("pz.hdf5"), pd.read_parquet("flags.pq").filter(regex="^(?!p_)")
    ancillary, scored = ensemble.ancil, np.arange(1000) != 1
    assert ensemble.npdf == 1000
    assert {*ancillary} == {*flags} - {"id"} | {"object_id", "zmode"}
    assert ancillary["object_id"].tolist() == galaxies["id"].tolist()  # integers, from text
    for name in "z_phot", "co_score", "status", "redshift":
        np.testing.assert_array_equal(ancillary[name], flags[name])
    np.testing.assert_array_equal(ancillary["co_flag"], flags["co_flag"].fillna(-1))
    np.testing.assert_array_equal(ancillary["zmode"], np.where(scored, flags["z_phot"], -1))
    np.testing.assert_array_equal(ancillary["weight"], np.where(scored, flags["weight"], 0))
    densities = ensemble.objdata["pdfs"]
    np.testing.assert_allclose(densities[1], densities[scored].mean(axis=0), rtol=1e-4)


def test_qp_gives_the_models_own_probabilities_and_means(model, galaxies):
    galaxies = galaxies[2:200]
    ensemble = model.flag(galaxies, qp=True)
    model_pdf = model.flag(galaxies, pdf=True).filter(regex="^p_").to_numpy()
    max_redshift = ensemble.metadata["bins"].max()
    edges = np.expm1(np.linspace(0, np.log1p(max_redshift), model_pdf.shape[1] + 1))
    np.testing.assert_allclose(ensemble.cdf(edges[1:]), model_pdf.cumsum(axis=1), atol=0.02)
    grid = ensemble.metadata["bins"].ravel()
    expected = [np.interp(grid, edges, [0, *row.cumsum()]) for row in model_pdf]
    np.testing.assert_allclose(ensemble.cdf(grid), expected, atol=1e-4)
    flags = ensemble.ancil
    interval = np.column_stack([flags["z_low"], flags["z_high"]])
    np.testing.assert_allclose(ensemble.ppf([0.15866, 0.84134]), interval, atol=grid[1] / 2)
    np.testing.assert_allclose(ensemble.cdf(max_redshift), 1, atol=1e-5)
    means = model_pdf @ (edges[1:] + edges[:-1]) / 2
    np.testing.assert_allclose(ensemble.mean().ravel(), means, atol=1e-3)


@pytest.mark.parametrize("row_count", [0, 1, 1000])
def test_a_file_of_many_batches_equals_the_ensemble(model, galaxies, monkeypatch, row_count):
    # The longest ID comes in the last batch, which has one row.
    galaxies = galaxies.assign(id=[*map(str, range(999)), "γαλαξίας 1000"])[:row_count]
    galaxies.to_parquet("in.pq")
    expected = model.flag(galaxies, qp=True)
    monkeypatch.setattr(flagging.FlagJob, "batch_size", 111)
    model.flag_file("in.pq", qp="pz.hdf5")
    actual = qp.read("pz.hdf5")
    assert actual.npdf == row_count
    assert actual.ancil["object_id"].tolist() == galaxies["id"].tolist()
    np.testing.assert_equal(dict(actual.ancil), expected.ancil)
    np.testing.assert_allclose(actual.objdata["pdfs"], expected.objdata["pdfs"], rtol=1e-5)


def test_written_batches_are_freed(model, galaxies, monkeypatch):
    references, live_counts, compute_densities = [], [], qp_file.compute_densities

    def track_densities(*arguments):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(densities := compute_densities(*arguments)))
        return densities

    monkeypatch.setattr(qp_file, "compute_densities", track_densities)
    monkeypatch.setattr(flagging.FlagJob, "batch_size", 100)
    galaxies.to_parquet("in.pq")
    model.flag_file("in.pq", qp="pz.hdf5")
    assert live_counts == [0] * 10


def test_the_file_has_the_layout_of_qps_own_writer(model, galaxies):
    def read_layout(path):
        with h5py.File(path) as file:
            return {
                dataset.name: (dataset.shape, dataset.dtype.kind)
                for group in file.values()
                for dataset in group.values()
            }

    galaxies.to_parquet("in.pq")
    model.flag_file("in.pq", qp="pz.hdf5")
    qp.read("pz.hdf5").write_to("rewritten.hdf5")
    assert read_layout("pz.hdf5") == read_layout("rewritten.hdf5")
    assert [len(chunk) for *_, chunk in qp.iterator("pz.hdf5", chunk_size=600)] == [600, 400]


def test_object_id_is_the_catalogs_own_or_else_the_row(model, galaxies):
    table = galaxies.assign(object_id=-galaxies.index)
    assert model.flag(table, qp=True).ancil["object_id"][7] == -7
    assert model.flag(galaxies.drop(columns="id"), qp=True).ancil["object_id"][7] == 7
    with pytest.raises(InputError, match="its own 'object_id'"):
        model.flag(table, id="id", keep="object_id", qp=True)


def test_only_its_own_untouched_file_is_replaced(model, galaxies):
    galaxies.to_parquet("in.pq")
    for keep in "redshift", None:
        model.flag_file("in.pq", qp="pz.hdf5", keep=keep)
    qp.read("pz.hdf5").write_to("user_file.hdf5")
    with h5py.File("pz.hdf5", "a") as file:
        file["ancil/bin"] = np.zeros(1000)
    original_files = read_files()
    for name in "pz.hdf5", "user_file.hdf5":
        with pytest.raises(InputError, match="overwrite=True"):
            model.flag_file("in.pq", "flags.csv", qp=name)
    assert read_files() == original_files
    model.flag_file("in.pq", qp="pz.hdf5", overwrite=True)
    assert "bin" not in qp.read("pz.hdf5").ancil


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`out`, `qp` or both"),
        ({"qp": "pz.h5"}, "should end in .hdf5"),
        ({"qp": "pz.hdf5", "out": "./pz.hdf5"}, "the same file"),
        ({"qp": "pz.hdf5", "keep": "a/b"}, "slash"),
        ({"qp": "pz.hdf5", "out": "flags.unknown"}, "no output format"),
        (
            {"qp": "pz.hdf5", "out": "flags.csv", "bands": "a/b,mock_g,mock_r,mock_i,mock_z"},
            "shift",
        ),
    ],
)
def test_a_refusal_writes_neither_file(model, galaxies, options, message):
    galaxies.assign(**{"a/b": galaxies["mock_u"] - 10}).to_parquet("in.pq")
    with pytest.raises(InputError, match=message):
        model.flag_file("in.pq", **options)
    assert [*read_files()] == ["in.pq"]


def test_a_full_disk_leaves_neither_file(model, galaxies, monkeypatch):
    galaxies.to_parquet("in.pq")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(InputError, match=r"Cannot write pz\.hdf5: No space"):
        model.flag_file("in.pq", "flags.csv", qp="pz.hdf5")
    assert [*read_files()] == ["in.pq"]


@pytest.mark.parametrize("byte_limit", [2000, 600_000, 1_250_000])
def test_a_write_that_fails_midway_leaves_no_file(model, galaxies, byte_limit):
    resource = pytest.importorskip("resource")
    galaxies.to_parquet("in.pq")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_limit, limits[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot write pz\.hdf5: File too large"):
            model.flag_file("in.pq", qp="pz.hdf5")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [*read_files()] == ["in.pq"]


def test_an_impossible_ensemble_is_refused_with_the_cause(model, galaxies, monkeypatch):
    import dask.dataframe as dd

    with pytest.raises(InputError, match=r"no p\(z\)"):
        load(STORED / "paper.safetensors").flag(galaxies, qp=True)
    with pytest.raises(InputError, match="lazy"):
        model.flag(dd.from_pandas(galaxies), qp=True)
    monkeypatch.setitem(sys.modules, "qp", None)
    with pytest.raises(InputError, match="qp extra"):
        model.flag(galaxies, qp=True)


def test_the_extras_are_imported_only_on_request(model, galaxies):
    model.save("model")
    galaxies.to_parquet("in.pq")
    script = """
import sys, pzbench
pzbench.load("model").flag_file("in.pq", "flags.pq")
print(*{"ceci", "dask", "lsdb", "qp", "rail", "tables_io"} & {*sys.modules})
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def test_unscored_rows_leave_the_stacked_pdf_unchanged(model, galaxies, monkeypatch):
    galaxies.loc[:149, "mock_g"] = 1e6
    galaxies.to_parquet("in.pq")
    expected = model.flag(galaxies[150:], qp=True).objdata["pdfs"].mean(axis=0)
    monkeypatch.setattr(flagging.FlagJob, "batch_size", 100)
    model.flag_file("in.pq", qp="pz.hdf5")
    for ensemble in qp.read("pz.hdf5"), model.flag(galaxies, qp=True):
        np.testing.assert_allclose(ensemble.objdata["pdfs"].mean(axis=0), expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["match:sep", "co_flag.mask", "a b", "é", ".."])
def test_unusual_column_names_are_kept(model, galaxies, name):
    galaxies.assign(**{name: galaxies["redshift"]}).to_parquet("in.pq")
    model.flag_file("in.pq", qp="pz.hdf5", keep=[name])
    np.testing.assert_array_equal(qp.read("pz.hdf5").ancil[name], galaxies["redshift"])


@pytest.mark.parametrize("name", [".", "a\0b"])
def test_names_that_hdf5_cannot_link_are_refused(model, galaxies, name):
    galaxies.assign(**{name: 1}).to_parquet("in.pq")
    with pytest.raises(InputError, match="Rename"):
        model.flag_file("in.pq", qp="pz.hdf5", keep=[name])
