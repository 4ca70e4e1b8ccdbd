"""What needs no framework: the whole `pzbench flag` command, the SVM's votes, and start-up."""

import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

import pzbench
from pzbench.common.galaxies.catalog import load_catalog
from pzbench.common.galaxies.dataset import prepare_dataset
from pzbench.common.methods.svm import Svm
from pzbench.common.spec_files import load_spec

COMMAND = sys.executable, "-P", "-m", "pzbench"
ROW_COUNT = 2_000_000

# The baseline without pzbench, at the batch size at which Keras is fastest.
KERAS_SCRIPT = """
import sys
import keras, pandas as pd
table = pd.read_parquet(sys.argv[1])
features = (table.filter(like="mock_").to_numpy() - 15) / 15
flags = table[["id"]].copy()
for name, last in ("z_phot", "relu"), ("co_score", "sigmoid"):
    hidden = [keras.layers.Dense(128, "relu") for _ in range(5)]
    network = keras.Sequential([keras.Input((5,)), *hidden, keras.layers.Dense(1, last)])
    flags[name] = network.predict(features, batch_size=8192, verbose=0)[:, 0]
flags.assign(co_flag=flags["co_score"] > 0.5).to_parquet(sys.argv[2])
"""


# A child's peak memory starts from its parent's size, so a small parent must measure it.
MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_command(*command):
    return subprocess.check_output(list(map(str, command)))


def measure_peak_bytes(*command):
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return bytes_per_unit * int(run_command(sys.executable, "-c", MEMORY_SCRIPT, *command))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """Full-size models; how well they were trained does not affect their speed."""
    directory = tmp_path_factory.mktemp("flagging")
    one_epoch_settings = {
        f"{section}.epochs": 1 for section in ("regressor", "classifier", "density")
    }
    for method in "paper", "density":
        pzbench.fit("mock", method=method, backend="numpy", settings=one_epoch_settings).save(
            directory / method
        )
    return directory


def get_catalog_path(directory, row_count, suffix):
    path = directory / f"{row_count}.{suffix}"
    if not path.exists():
        run_command(*COMMAND, "mock", "--rows", row_count, "--out", path)
    return path


@pytest.mark.parametrize(
    ("method", "rows", "suffix"),
    [
        *[
            ("paper", rows, suffix)
            for rows in (1000, ROW_COUNT)
            for suffix in ("parquet", "fits", "hdf5", "csv")
        ],
        ("paper", 10 * ROW_COUNT, "parquet"),
        ("density", 1000, "parquet"),
        ("density", ROW_COUNT, "parquet"),
    ],
)
def test_flag(benchmark, model_directory, matmul_flops, method, rows, suffix):
    benchmark.group = f"flag, {rows} rows"
    command = (
        *COMMAND,
        "flag",
        model_directory / method,
        get_catalog_path(model_directory, rows, suffix),
    )
    arguments = *command, "--out", model_directory / f"flags.{suffix}"
    peak_bytes = measure_peak_bytes(*arguments)
    benchmark.pedantic(run_command, arguments, rounds=3 if rows <= ROW_COUNT else 1)
    if benchmark.stats:
        state = pzbench.load(model_directory / method).predictor.state
        multiplication_count = sum(
            np.size(kernel) for kernel in state.values() if np.ndim(kernel) == 2
        )
        seconds = benchmark.stats["median"]
        benchmark.extra_info.update(
            seconds=seconds,
            rows_per_second=rows / seconds,
            share_of_matrix_limit=2 * multiplication_count * rows / seconds / matmul_flops,
            peak_megabytes=peak_bytes / 1e6,
        )


def time_command(benchmark, row_count, *arguments):
    peak_bytes = measure_peak_bytes(*COMMAND, *arguments)
    benchmark.pedantic(
        run_command, (*COMMAND, *arguments), rounds=3 if row_count <= ROW_COUNT else 1
    )
    if benchmark.stats:
        seconds = benchmark.stats["median"]
        benchmark.extra_info.update(
            seconds=seconds, rows_per_second=row_count / seconds, peak_megabytes=peak_bytes / 1e6
        )


@pytest.mark.parametrize("rows", [1000, ROW_COUNT, 10 * ROW_COUNT])
@pytest.mark.parametrize("paired", [False, True])
def test_photoz_file(benchmark, model_directory, rows, paired):
    """From a file in shuffled order, beside the same values as a column of the catalog."""
    benchmark.group = f"another code's photo-z, {rows} rows"
    path = get_catalog_path(model_directory, rows, "parquet")
    options = ["--photoz", "redshift"]
    if paired:
        table = pq.read_table(path, columns=["id", "redshift"]).rename_columns(["id", "Z_B"])
        pq.write_table(
            table.take(np.random.default_rng(0).permutation(rows)), model_directory / "bpz.pq"
        )
        options = ["--photoz-file", model_directory / "bpz.pq"]
    output_path = model_directory / "flags.parquet"
    time_command(
        benchmark, rows, "flag", model_directory / "density", path, *options, "--out", output_path
    )


@pytest.mark.parametrize("rows", [1000, ROW_COUNT])
@pytest.mark.parametrize("binned", [False, True])
def test_evaluate(benchmark, model_directory, rows, binned):
    benchmark.group = f"evaluate, {rows} rows"
    path, options = (
        get_catalog_path(model_directory, rows, "parquet"),
        ["--bins=0.2,0.5,0.8,1.1,1.5,3"] * binned,
    )
    time_command(benchmark, rows, "evaluate", model_directory / "density", path, *options)


@pytest.mark.benchmark(group="the same rows in many files")
@pytest.mark.parametrize("files", [1, 3000])
def test_many_files(benchmark, model_directory, files):
    """The target is that 3,000 Parquet files take at most 3 times as long as one."""
    table = pq.read_table(get_catalog_path(model_directory, 300_000, "parquet"))
    partition_directory = model_directory / f"{files} files"
    partition_directory.mkdir()
    rows_per_file = len(table) // files
    for index in range(files):
        pq.write_table(
            table.slice(index * rows_per_file, rows_per_file),
            partition_directory / f"part.{index}.parquet",
        )
    arguments = (
        *COMMAND,
        "flag",
        model_directory / "density",
        partition_directory,
        "--out",
        model_directory / "flags.parquet",
    )
    benchmark.pedantic(run_command, arguments, rounds=3)
    if benchmark.stats:
        benchmark.extra_info["seconds"] = benchmark.stats["median"]


@pytest.mark.benchmark(group=f"flag, {ROW_COUNT} rows")
def test_pandas_and_keras(benchmark, model_directory):
    files = (
        get_catalog_path(model_directory, ROW_COUNT, "parquet"),
        model_directory / "keras.parquet",
    )
    benchmark.pedantic(run_command, (sys.executable, "-c", KERAS_SCRIPT, *files), rounds=3)
    if benchmark.stats:
        benchmark.extra_info["rows_per_second"] = ROW_COUNT / benchmark.stats["median"]


@pytest.mark.benchmark(group="SVM on one core")
@pytest.mark.parametrize("library", ["pzbench", "scikit-learn"])
def test_svm(benchmark, library):
    spec = load_spec("paper", {"catalog.name": "mock", "catalog.rows": 12_000})
    dataset = prepare_dataset(load_catalog(spec.catalog), spec)
    training_features, test_features = np.split(dataset.inputs.compute_features(), [8000])
    redshift = dataset.redshift[:8000]
    if library == "pzbench":
        predict = Svm.fit(training_features, redshift, spec.svm).estimate_photoz
    else:
        predict = SVC(C=spec.svm.c).fit(training_features, redshift // spec.svm.bin_width).predict
    with threadpool_limits(1):
        benchmark.pedantic(predict, [test_features], rounds=3)
    if benchmark.stats:
        benchmark.extra_info["rows_per_second"] = len(test_features) / benchmark.stats["median"]


@pytest.mark.benchmark(group="start-up")
def test_help(benchmark):
    benchmark.pedantic(run_command, (*COMMAND, "--help"), rounds=10)
