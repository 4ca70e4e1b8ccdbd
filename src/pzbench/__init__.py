"""Flag catastrophic photo-z outliers, and compare frameworks on that task.

study = pzbench.run_study(backend=["torch", "tf", "jax"])
model = pzbench.fit(spectroscopic, bands=["u", "g", "r", "i", "z"], redshift="z_spec")
flags = model.flag(photometric)
"""

# Not imported from typing: until the command line starts, Ctrl-C in an import prints a traceback.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from pzbench.benchmarks.study.sweep import ParityError
    from pzbench.common.errors import InputError
    from pzbench.comparisons import compare_studies
    from pzbench.estimators import OutlierClassifier, PhotozRegressor
    from pzbench.fitting import fit
    from pzbench.model import Model, load
    from pzbench.studies import Study, load_study, run_study

    __version__: str

__all__ = [
    "InputError",
    "Model",
    "OutlierClassifier",
    "ParityError",
    "PhotozRegressor",
    "Study",
    "compare_studies",
    "fit",
    "load",
    "load_study",
    "run_study",
]

_MODULE_BY_NAME = {
    "InputError": "common.errors",
    "Model": "model",
    "load": "model",
    "fit": "fitting",
    "run_study": "studies",
    "load_study": "studies",
    "Study": "studies",
    "compare_studies": "comparisons",
    "ParityError": "benchmarks.study.sweep",
    "OutlierClassifier": "estimators",
    "PhotozRegressor": "estimators",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that the command line starts at once."""
    from importlib import import_module

    if name == "__version__":
        return import_module("importlib.metadata").version("pzbench")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'pzbench' has no attribute {name!r}")
    return getattr(import_module(f"pzbench.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
