"""The Python API is discoverable and documented, and its errors name Python parameters."""

import inspect
import re
import subprocess
import sys
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import pytest

import pzbench as api
from pzbench.cli.app import app
from pzbench.cli.messages import convert_parameters_to_options

ROOT = Path(__file__).parents[2]
OPTION = re.compile(r"--[a-z]")
SECTION_HEADER = re.compile(r"(?m)^(Args|Attributes|Returns|Raises):\n")


def iter_public_api():
    """Yield each export, and the public members that it defines."""
    for name in api.__all__:
        yield name, (export := getattr(api, name))
        for member_name, member in vars(export).items():
            is_api = inspect.isfunction(member) or isinstance(member, property | cached_property)
            if is_api and not member_name.startswith("_"):
                yield f"{name}.{member_name}", member


PUBLIC_API = dict(iter_public_api())


@pytest.fixture(scope="module")
def stored_model():
    return api.load(ROOT / "tests/stored/v4/density.safetensors")


def test_dir_lists_the_api_and_the_version():
    assert set(dir(api)) == {*api.__all__, "__version__"}
    assert {"fit", "load", "Model", "InputError"} <= set(dir(api))
    assert api.__version__ == version("pzbench")


def test_importing_pzbench_imports_no_other_module():
    script = "import sys; old = {*sys.modules}; import pzbench; print(*{*sys.modules} - old)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["pzbench"]


@pytest.mark.parametrize("name", PUBLIC_API)
def test_a_docstring_covers_the_signature(name):
    value = PUBLIC_API[name]
    description, *parts = SECTION_HEADER.split(inspect.getdoc(value) or "")
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    assert description
    if not (inspect.isfunction(value) or hasattr(value, "get_params")):
        return
    signature = inspect.signature(value)
    documented = re.findall(r"(?m)^    \**(\w+): ", sections.get("Args", ""))
    assert documented == [key for key in signature.parameters if key != "self"]
    if inspect.isfunction(value):
        assert ("Returns" in sections) == (signature.return_annotation is not None)
        assert ("Raises" in sections) == bool(documented)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"max_no_loss": 5}, r"`max_no_loss` must be in \(0, 1\).*got 5\."),
        ({"max_co_rate": "x"}, "`max_co_rate` must be .*got 'x'"),
        ({"max_no_loss": 0.1, "max_co_rate": 0.1}, "`max_no_loss` or `max_co_rate`"),
        ({"max_no_loss": 0.1, "confidence": 0.2}, "`confidence` must be 50% or more"),
        ({"not_detected": "none"}, "`not_detected`: 'none'"),
        ({"target_photoz_file": "a.bpz"}, "`target_photoz_file` is set"),
        ({"calibration_photoz_file": "a.bpz"}, "`calibration_photoz_file` is set"),
        ({"photoz_file": "a.bpz"}, "join `photoz_file`"),
    ],
)
def test_an_error_of_fit_names_the_parameter(arguments, expected):
    with pytest.raises(api.InputError, match=expected) as raised:
        api.fit("mock", **arguments)
    assert not OPTION.search(str(raised.value))


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("flag", {"bands": "mock_u"}, "`bands` names 1 columns"),
        ("flag", {"photoz": "absent"}, "give `photoz_file`"),
        ("flag", {"not_detected": 99, "not_observed": 99}, "`not_detected` and `not_observed`"),
        ("flag_file", {}, "Give `out`, `qp` or both"),
        ("flag_file", {"out": "a.hdf5", "qp": "a.hdf5"}, "`out` and `qp` name the same file"),
        ("evaluate", {"bins": [1, 0]}, r"`bins` must .*got \[1, 0\]"),
        ("calibrate", {"threshold": 2}, "`threshold` must be .*got 2"),
        ("calibrate", {"threshold": 0.2, "max_no_loss": 0.1}, "Give `threshold` or a limit"),
        ("calibrate", {"photoz": "z"}, "fit with `photoz`"),
    ],
)
def test_an_error_of_a_model_names_the_parameter(stored_model, mock, method, arguments, expected):
    with pytest.raises(api.InputError, match=expected) as raised:
        getattr(stored_model, method)(mock(100, 1), **arguments)
    assert not OPTION.search(str(raised.value))


@pytest.mark.parametrize("method", ["flag", "check", "evaluate", "calibrate"])
def test_an_option_that_only_fit_takes_is_not_ignored(stored_model, mock, method):
    with pytest.raises(TypeError, match="'fluxes'"):
        getattr(stored_model, method)(mock(100, 1), fluxes=True)


def test_the_command_line_names_the_option_instead(command):
    errors = command("fit", "mock", "--out=model", "--max-no-loss=5", code=2)
    assert "--max-no-loss must be in (0, 1)" in errors


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`max_no_loss` or `overwrite=True`", "--max-no-loss or --overwrite"),
        ('`method="density"`', "--method density"),
        ("`model.calibrate(follow_up)`", "`pzbench calibrate MODEL FOLLOW_UP --out NEW`"),
        ("`co_score` and `pzbench fit`", "`co_score` and `pzbench fit`"),
    ],
)
def test_parameters_become_options(message, expected):
    assert convert_parameters_to_options(message, app) == expected
