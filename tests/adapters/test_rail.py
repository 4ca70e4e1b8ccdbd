import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import pzbench
from pzbench import InputError
from pzbench.survey.inference.flagging import FlagJob

pytest.importorskip("rail.core")

import qp
import tables_io
from rail.core.common_params import SHARED_PARAMS
from rail.core.data import TableHandle
from rail.utils.path_utils import find_rail_file

from rail.estimation.algos.pzbench import PzbenchEstimator, PzbenchInformer

ROOT = Path(__file__).parents[2]
DC2 = {
    name: find_rail_file(f"examples_data/testdata/test_dc2_{name}_9816.hdf5")
    for name in ("training", "validation")
}


@pytest.fixture
def informer_settings(tiny):
    settings = {key: value for key, value in tiny.items() if key.startswith("density")}
    return {"backend": "numpy", "settings": settings | {"density.networks": 1, "split.folds": 0}}


def to_arrays(frame):
    return {name: column.to_numpy() for name, column in frame.items()}


def write_input(frame):
    tables_io.write({"photometry": to_arrays(frame)}, "in.hdf5")
    return TableHandle("input", path="in.hdf5")


def run_estimator(model, table, **settings):
    return PzbenchEstimator.make_stage(model=model, **settings).estimate(table).data


def test_shared_settings_have_rails_defaults():
    names = "bands", "err_bands", "nondetect_val", "nonobserved_val", "redshift_col"
    for stage in PzbenchInformer, PzbenchEstimator:
        config = stage.make_stage().config
        assert all(config[name] == SHARED_PARAMS[name] for name in (*names, "hdf5_groupname"))


def test_a_ceci_pipeline_fits_estimates_and_evaluates_dc2(informer_settings):
    def build_stage(name, module, classname, **aliases):
        return {"name": name, "module_name": module, "classname": classname, "aliases": aliases}

    pzbench_module, evaluator_module = (
        PzbenchInformer.__module__,
        "rail.evaluation.single_evaluator",
    )
    metrics = ["cdeloss", "point_outlier_rate"]
    pipeline = {
        "launcher": {"name": "mini", "interval": 0.1},
        "site": {"name": "local", "max_threads": 1},
        "modules": f"{pzbench_module} {evaluator_module}",
        "stages": [
            build_stage("inform", pzbench_module, "PzbenchInformer", input="training"),
            build_stage(
                "estimate", pzbench_module, "PzbenchEstimator", input="validation", output="pz"
            ),
            build_stage(
                "evaluate", evaluator_module, "SingleEvaluator", input="pz", truth="validation"
            ),
        ],
        "inputs": DC2,
        "config": "config.yml",
        "resume": False,
        "output_dir": "out",
        "log_dir": "logs",
    }
    evaluator_settings = {
        "metrics": metrics,
        "force_exact": True,  # or it needs pytdigest, which has to be compiled
        "point_estimates": ["zmode"],
        "truth_point_estimates": ["redshift"],
    }
    Path("pipeline.yml").write_text(json.dumps(pipeline))
    Path("config.yml").write_text(
        json.dumps({"inform": informer_settings, "evaluate": evaluator_settings})
    )
    # ceci starts each stage with the `python3` that it finds.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [shutil.which("ceci", path=path), "pipeline.yml"]
    process = subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr

    model, actual = pzbench.load("out/model.safetensors"), qp.read("out/pz.hdf5")
    assert model.card.spec.catalog.errors == SHARED_PARAMS["err_bands"]
    model.flag_file(DC2["validation"], qp="own.hdf5")
    expected = qp.read("own.hdf5")
    np.testing.assert_equal(
        {name: actual.ancil[name] for name in expected.ancil}, dict(expected.ancil)
    )
    np.testing.assert_allclose(actual.objdata["pdfs"], expected.objdata["pdfs"], rtol=1e-5)
    summary = {key: value.item() for key, value in tables_io.read("out/summary.hdf5").items()}
    assert summary["cdeloss_redshift"] < -3
    assert 0 < summary["point_outlier_rate_zmode_redshift"] < 0.15


@pytest.mark.parametrize("mode", ["default", "return"])
def test_chunks_of_any_size_give_the_same(model, galaxies, mode):
    model.save("model")
    galaxies = galaxies[::-1]  # so that the first chunks have only short statuses
    actual = run_estimator("model", write_input(galaxies), chunk_size=333, output_mode=mode)
    expected = model.flag(galaxies, qp=True)
    for name, values in expected.ancil.items():
        np.testing.assert_array_equal(actual.ancil[name], values)
    assert Path("output.hdf5").exists() == (mode == "default")


def test_the_catalog_is_checked_once_and_a_refusal_leaves_no_file(
    model, galaxies, swapped_galaxies, monkeypatch
):
    calls, original_check = [], FlagJob.check_catalog

    def record_call(*arguments):
        calls.append(arguments)
        return original_check(*arguments)

    monkeypatch.setattr(FlagJob, original_check.__name__, record_call)
    stage = PzbenchEstimator.make_stage(model=model, chunk_size=250)
    with pytest.raises(InputError, match="accept_shift"):
        stage.estimate(write_input(swapped_galaxies))
    assert [path.name for path in Path().iterdir()] == ["in.hdf5"]
    accepted = run_estimator(model, write_input(swapped_galaxies), accept_shift=True)
    assert np.mean(accepted.ancil["status"] == "unsupported") > 0.5
    # One bad chunk, which would be refused if it were a catalog, and nothing left of the last run.
    galaxies[:20] = swapped_galaxies[:20]
    stage.config.chunk_size = 20
    stage.data_store.clear()  # or RAIL keeps the last input
    assert stage.estimate(write_input(galaxies)).data.npdf == 1000
    assert len(calls) == 2


def test_sentinel_values_reach_the_model(mock, informer_settings):
    bands = [f"mock_{band}" for band in "ugriz"]
    training, table = mock(3000, 0), mock(300, 1)
    for frame in training, table:
        frame.loc[::10, "mock_u"], frame.loc[1::10, "mock_r"] = np.nan, -5
    sentinels = {"nondetect_val": np.nan, "nonobserved_val": -5}
    informer = PzbenchInformer.make_stage(
        bands=bands, err_bands=[], **sentinels, **informer_settings
    )
    handle = informer.inform({"photometry": to_arrays(training)})
    assert handle.path == "model.safetensors"
    status = run_estimator(handle, table, hdf5_groupname="").ancil["status"]
    assert [np.mean(status[start::10] == "partial") > 0.8 for start in (0, 1)] == [False, True]
    renamed = table.replace(-5, -7).rename(columns={"mock_u": "u"})
    settings = {"bands": ["u", *bands[1:]], "nonobserved_val": -7, "hdf5_groupname": ""}
    np.testing.assert_array_equal(
        run_estimator(handle, renamed, **settings).ancil["status"], status
    )


def test_rails_own_grid_ids_and_point_estimates(model, galaxies):
    table = galaxies.assign(name=[f"galaxy {index}" for index in range(1000)])
    settings = {"zmax": 2.0, "nzbins": 41, "calculated_point_estimates": ["zmean", "zmode"]}
    actual = run_estimator(model, table, hdf5_groupname="", id_col="name", **settings)
    np.testing.assert_array_equal(actual.metadata["bins"].ravel(), np.linspace(0, 2, 41))
    assert actual.ancil["object_id"][999] == actual.ancil["id"][999] == b"galaxy 999"
    assert np.median(abs(actual.ancil["zmean"] - actual.ancil["zmode"])) < 0.1


def test_a_pickle_is_never_opened(galaxies):
    Path("model.pkl").write_bytes(b"cbuiltins\nopen\n(Vopened\nVw\ntR.")
    with pytest.raises(InputError, match="not a pzbench model"):
        run_estimator("model.pkl", write_input(galaxies))
    assert not Path("opened").exists()


def test_rail_discovers_its_own_and_pzbenchs_stages_in_an_editable_install(tmp_path):
    """The other tests run on what tox installs, which is the wheel."""
    ignored = shutil.ignore_patterns(".*", "build", "results", "runs", "tests", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    build = "from setuptools import build_meta; build_meta.build_editable('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, capture_output=True, check=True)
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall("site")
    script = """
import site, sys
site.addsitedir("site")
sys.path += sys.argv[1:]
import rail.estimation.algos.train_z, rail.interactive
from rail.stages import PzbenchEstimator, TrainZEstimator
assert rail.interactive.estimation.algos.pzbench.pzbench_informer
print(*rail.estimation.algos.__path__)
"""
    command = [sys.executable, "-S", "-c", script, *sys.path]  # with no other editable install
    assert str(source) in subprocess.check_output(command, text=True)


def test_a_grouped_input_without_hdf5_groupname_is_refused(model, galaxies):
    model.save("model")
    with pytest.raises(InputError, match=r"group 'photometry'\. Set `hdf5_groupname`"):
        run_estimator("model", write_input(galaxies), hdf5_groupname="")


def test_the_informer_adapts_to_a_target_file_and_protects_it(informer_settings, mock):
    bands = [f"mock_{band}" for band in "ugriz"]
    write_input(mock(2000, 1)[bands].eval("mock_g = mock_g + 0.2"))
    settings = informer_settings | {"bands": bands, "err_bands": [], "target": "in.hdf5"}
    training = to_arrays(mock(3000, 0))
    with pytest.raises(InputError, match="input"):
        PzbenchInformer.make_stage(**settings, model="in.hdf5", overwrite=True).inform(training)
    transfer = PzbenchInformer.make_stage(**settings).inform(training).data.card.transfer
    assert transfer.offsets[1] == pytest.approx(0.2, abs=0.04)
