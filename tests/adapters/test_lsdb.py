import os
import signal
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from threadpoolctl import threadpool_info

from pzbench import InputError
from pzbench.survey.inference.flagging import FlagJob

lsdb = pytest.importorskip("lsdb")
BANDS = [f"mock_{band}" for band in "ugriz"]
NO_PROGRESS_BAR = {"progress_bar": False}


def make_lsdb_catalog(galaxies, **options):
    """In four pixels, near enough to their corner to have margins."""
    ra, dec = np.random.default_rng(0).uniform([[44], [-1]], [[46], [1]], (2, len(galaxies)))
    orders = {"lowest_order": 0, "highest_order": 0}
    return lsdb.from_dataframe(galaxies.assign(ra=ra, dec=dec), **orders, **options)


@pytest.fixture(scope="module")
def hats_path(mock, tmp_path_factory):
    galaxies, path = mock(1000, 1), tmp_path_factory.mktemp("hats") / "galaxies"
    galaxies.loc[1, "mock_g"] = 1e6
    make_lsdb_catalog(galaxies, margin_threshold=600).write_catalog(path, **NO_PROGRESS_BAR)
    return path


@pytest.fixture
def read_columns(monkeypatch):
    """The columns of each read of a partition's file."""
    from hats.io.file_io import file_io

    columns_by_read, read = [], file_io.read_parquet_file_to_pandas

    def record_read(*arguments, **options):
        frame = read(*arguments, **options)
        columns_by_read.append(set(frame.columns) - {"_healpix_29"})
        return frame

    monkeypatch.setattr(file_io, "read_parquet_file_to_pandas", record_read)
    return columns_by_read


def assert_flags_match(catalog, flags, model):
    inputs, actual = catalog.compute(**NO_PROGRESS_BAR), flags.compute(**NO_PROGRESS_BAR)
    expected = model.flag(inputs, keep="ra,dec", accept_shift=True)
    assert len(actual) > 0
    assert (list(actual), list(actual.index)) == (list(expected), list(inputs.index))
    for name in actual:
        np.testing.assert_array_equal(actual[name].isna(), expected[name].isna())
        assert actual[name].dropna().tolist() == expected[name].dropna().tolist()


def test_flags_are_lazy_and_are_written_as_hats_with_their_margin(model, hats_path, read_columns):
    catalog = lsdb.open_catalog(hats_path)
    flags = model.flag(catalog)
    assert isinstance(flags, lsdb.Catalog)
    assert not read_columns
    flags.write_catalog("flags", **NO_PROGRESS_BAR)
    assert read_columns == [{"id", "ra", "dec", *BANDS}] * (
        flags.npartitions + flags.margin.npartitions
    )
    written = lsdb.open_catalog("flags")
    assert_flags_match(catalog, written, model)
    assert_flags_match(catalog.margin, written.margin, model)
    assert written.query("status == 'invalid_value'").compute(**NO_PROGRESS_BAR)["id"].tolist() == [
        1
    ]


@pytest.mark.parametrize(
    ("derive", "narrowed"),
    [
        (lambda path: lsdb.open_catalog(path).cone_search(45, 0.3, 1500), True),
        (lambda path: lsdb.open_catalog(path, filters=[("redshift", "<", 1)]), True),
        (
            lambda path: lsdb.open_catalog(path).partitions[1][["redshift", "ra", "dec", *BANDS]],
            True,
        ),
        (lambda path: lsdb.open_catalog(path).query("redshift < 1"), False),
    ],
)
@pytest.mark.filterwarnings("ignore:The catalog has the ID column")
def test_searches_and_filters_are_kept(model, hats_path, read_columns, derive, narrowed):
    catalog = derive(hats_path)
    flags = model.flag(catalog)
    assert len(flags.compute(**NO_PROGRESS_BAR)) < 1000
    assert {"redshift" not in columns for columns in read_columns} == {narrowed}
    assert_flags_match(catalog, flags, model)


def test_columns_are_checked_before_any_read(model, hats_path):
    catalog = lsdb.open_catalog(hats_path)
    assert list(model.flag(catalog, id="_healpix_29", keep="REDSHIFT").columns)[2] == "redshift"
    with pytest.raises(InputError, match="no column 'size'"):
        model.flag(catalog, keep="size")
    with pytest.raises(InputError, match="has mock_u, but was opened without"):
        model.flag(lsdb.open_catalog(hats_path, columns=BANDS[1:]))
    with pytest.raises(InputError, match=r"table\.compute"):
        model.evaluate(catalog)


def test_a_shifted_catalog_gets_statuses_and_is_checked_on_request(
    model, hats_path, swapped_galaxies, read_columns
):
    catalog = lsdb.open_catalog(hats_path)
    counts = model.check(catalog)
    assert (
        read_columns == [{"id", "ra", "dec", *BANDS}] * catalog.npartitions
    )  # and not the margins
    assert counts == model.check(catalog.compute(**NO_PROGRESS_BAR))
    statuses = model.flag(make_lsdb_catalog(swapped_galaxies)).compute(**NO_PROGRESS_BAR)["status"]
    assert (statuses == "unsupported").mean() > 0.5
    with pytest.raises(InputError, match="accept_shift"):
        model.check(make_lsdb_catalog(swapped_galaxies))


def test_partitions_use_one_blas_thread_each(model, hats_path, monkeypatch):
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    before, during, flag = get_thread_counts(), set(), FlagJob.flag
    flags = model.flag(lsdb.open_catalog(hats_path))

    def record_thread_counts(*arguments, **options):
        during.update(get_thread_counts())
        return flag(*arguments, **options)

    monkeypatch.setattr(FlagJob, "flag", record_thread_counts)
    flags.compute(**NO_PROGRESS_BAR)
    assert (during, get_thread_counts()) == ({1}, before)


@pytest.mark.filterwarnings("ignore")
def test_a_killed_worker_loses_no_row(model, hats_path, tmp_path):
    from distributed import Client

    def kill_once(frame, marker):
        if len(frame) and not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return frame

    catalog, marker = lsdb.open_catalog(hats_path), tmp_path / "killed"
    flags = model.flag(catalog).map_partitions(kill_once, str(marker))
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None):
        flags.write_catalog(tmp_path / "flags", **NO_PROGRESS_BAR)
        counts = model.check(catalog)
    assert marker.exists()
    assert counts == model.check(catalog)
    assert_flags_match(catalog, lsdb.open_catalog(tmp_path / "flags"), model)


def test_a_written_catalog_has_rubins_id_and_the_provenance(model, galaxies):
    make_lsdb_catalog(galaxies.rename(columns={"id": "objectId"})).write_catalog(
        "survey", **NO_PROGRESS_BAR
    )
    catalog = lsdb.open_catalog("survey")
    model.flag(catalog).write_catalog("flags", **NO_PROGRESS_BAR)
    flags = lsdb.open_catalog("flags")
    assert sorted(flags.compute(**NO_PROGRESS_BAR)["objectId"]) == galaxies["id"].tolist()
    properties = flags.hc_structure.catalog_info.extra_dict()
    assert (properties["MODELSHA"], properties["CHECKED"]) == (model.checksum, "False")
    assert "MODELSHA" not in catalog.hc_structure.catalog_info.extra_dict()
    with pytest.warns(UserWarning, match="ID column 'objectId', but was opened without"):
        model.flag(lsdb.open_catalog("survey", columns=BANDS))


def test_writing_flags_compiles_no_pixel_search(model, hats_path, monkeypatch):
    from lsdb.core.search.region_search import PixelSearch

    flags = model.flag(lsdb.open_catalog(hats_path))
    assert flags.partitions[:2].get_healpix_pixels() == flags.get_healpix_pixels()[:2]
    monkeypatch.setattr(PixelSearch, "filter_hc_catalog", lambda *_: pytest.fail("it searched"))
    flags.write_catalog("flags", **NO_PROGRESS_BAR)
    assert len(lsdb.open_catalog("flags")) == 1000


@pytest.mark.parametrize(
    ("table_options", "expected"), [(None, "ZSTD"), ({"compression": "snappy"}, "SNAPPY")]
)
def test_written_flags_have_the_requested_compression(model, hats_path, table_options, expected):
    flags = model.flag(lsdb.open_catalog(hats_path))
    flags.write_catalog("flags", write_table_kwargs=table_options, **NO_PROGRESS_BAR)
    metadata = pq.read_metadata(next(Path("flags").rglob("Npix=*.parquet")))
    assert metadata.row_group(0).column(0).compression == expected


def test_the_check_reads_the_task_graph_once():
    from pzbench.adapters.lazy_tables import build_statistics_task

    class Partition:
        graph_read_count = 0

        def __init__(self, key):
            self.key = key

        @property
        def dask(self):
            Partition.graph_read_count += 1
            return dict.fromkeys(range(512))

    task = build_statistics_task(None, [Partition(key) for key in range(512)])
    assert Partition.graph_read_count == 1
    assert len(task.dask) == 512 + 1 + 512 + 64 + 8 + 1
