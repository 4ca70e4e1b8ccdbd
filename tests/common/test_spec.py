import pytest

from pzbench.common.errors import InputError
from pzbench.common.spec import Spec
from pzbench.common.spec_files import load_spec, parse_settings


def test_the_paper_spec_states_the_defaults():
    assert load_spec("paper") == Spec()
    assert (Spec().seeds, Spec().catalog.name, Spec().regressor.optimizer) == (48, "cosmos", "sgd")


def test_quick_is_steady_on_the_mock():
    assert load_spec("quick") == load_spec("steady", {"catalog.name": "mock", "seeds": 8})


def test_steady_keeps_the_papers_networks_losses_and_margins():
    steady, paper = load_spec("steady"), load_spec("paper")
    shared_keys = {"depth", "width", "skip", "loss", "co_fraction", "w_z1", "w_z2", "threshold"}
    for name in "regressor", "classifier":
        actual, expected = (
            getattr(spec, name).model_dump(include=shared_keys) for spec in (steady, paper)
        )
        assert actual == expected
    assert (steady.margins, steady.split) == (paper.margins, paper.split)


def test_a_file_extends_a_built_in_spec_key_by_key(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_text('extends = "steady"\n[classifier]\nw_z1 = 3\n')
    assert load_spec(path) == load_spec("steady", {"classifier.w_z1": 3})
    path.write_text('extends = "custom.toml"')
    with pytest.raises(InputError, match="Name one of quick, steady, paper"):
        load_spec(path)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("regressor.epocs=3", "regressor.epocs is not a spec key. Did you mean regressor.epochs"),
        ("clasifier.w_z1=3", "clasifier.w_z1 is not a spec key. Did you mean classifier.w_z1"),
        ("epochs=3", "Did you mean regressor.epochs or classifier.epochs"),
        ("classifier.co_fraction=10", "classifier.co_fraction = 10: it should be less than 1"),
        ("classifier.w_z2=nan", "classifier.w_z2 = nan"),
        ("regressor.epochs=true", "regressor.epochs = True"),
        ("regressor.epochs=2.5", "regressor.epochs = 2.5"),
        ("regressor.epochs=many", "regressor.epochs = 'many'.* or 'auto'"),
        ("regressor.optimizer=sgd", "regressor: weight_decay needs optimizer"),
        ("classifier.initializer=xavier", "'torch', 'glorot', 'lecun' or 'he'"),
        ("seeds=0", "seeds = 0"),
        ("seeds.count=1", "seeds has no keys"),
        ("regressor=3", "regressor is a section"),
        ("split.regressor=0.9", "must add up to 1 at most"),
        ("device=gpu", "device = 'gpu'"),
        ("format_version=99", "Upgrade pzbench"),
        ("seeds", "is not KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_rejected_by_name(setting, message):
    with pytest.raises(InputError, match=message):
        load_spec("quick", parse_settings([setting]))


def test_a_file_saved_on_windows_loads_with_its_catalog_path_relative_to_it(tmp_path):
    path = tmp_path / "study.toml"
    path.write_bytes(b'\xef\xbb\xbf[catalog]\r\nname = "a.csv"\r\n[classifier]\r\nw_z1 = 3\r\n')
    spec = load_spec(path, parse_settings(["precision=float64"]))
    assert spec.catalog.name == str(tmp_path / "a.csv")
    assert (spec.classifier.w_z1, spec.classifier.w_z2, spec.precision) == (3, 5, "float64")


@pytest.mark.parametrize(
    ("text", "message"), [(None, "quick, steady, paper"), ("seeds 4", "line 1")]
)
def test_an_unreadable_file_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_spec(tmp_path / "s.toml")
