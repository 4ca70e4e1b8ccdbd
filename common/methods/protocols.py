"""The interfaces of a photo-z source and a flagger. `docs/architecture.md` has an example."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from pzbench.common.arrays import Array, RowArrays
from pzbench.common.backend import Recipe
from pzbench.common.galaxies.dataset import Dataset
from pzbench.common.galaxies.scaling import Inputs
from pzbench.common.galaxies.splits import Role
from pzbench.common.network import Network, Weights
from pzbench.common.settings import SharedSpec, compute_log_odds
from pzbench.common.training.batches import ModelInputs
from pzbench.common.training.schedule import Schedule

# One seed's fitted parameters. A model file stores arrays as tensors, and the rest as JSON.
type State = dict[str, Any]

# If a state has this key, a prediction has no interval and no second peak.
SKIP_STATISTICS_KEY = "skip_pdf_statistics"


@dataclass(frozen=True)
class Prediction(RowArrays):
    z_phot: Array
    score: Array  # rises with the risk of being a CO; not yet calibrated
    pdf: Array | None = None  # (rows, bins)
    edges: tuple[float, ...] = ()  # of those bins, in redshift
    # Set only by flaggers that estimate p(z).
    unweighted_score: Array | None = None  # the true log odds of a CO
    z_low: Array | None = None  # the 16th and 84th percentiles
    z_high: Array | None = None
    z_second: Array | None = None  # the second peak; NaN if there is none
    second_prob: Array | None = None
    # Set only for rows that calibrate p(z): its smooth CDF at the true redshift, and its sharpness.
    pit: Array | None = None
    sharpness: Array | None = None


class TrainingTask(NamedTuple):
    """A network for the backend to train, once for each seed of a stack."""

    name: str
    recipe: Recipe
    schedule: Schedule
    features: Array
    # Called with one slot's settings, dataset and seed.
    build_model_inputs: Callable[[Any, Dataset, int], ModelInputs]
    # Set if the targets do not depend on the inputs, so that `Dataset.augmentation` can vary them.
    compute_features: Callable[[Inputs], Array] | None = None


class Method:
    """Holds only settings. Fitted parameters are in a `State`, so one instance serves any seed."""

    # The spec section, such as [svm]. The subclass's annotation of `settings` defines its keys.
    section: ClassVar[str] = ""
    settings: Any
    # Why `fit` cannot store the method in a model file, such as state that needs a pickle.
    unstorable_reason: ClassVar[str | None] = None
    # The per-galaxy training data in its `State`. Saving that needs `allow_training_rows=True`.
    stored_training_rows: ClassVar[str | None] = None

    def __init__(self, spec: SharedSpec) -> None:
        self.spec, self.settings = spec, getattr(spec, self.section, None)

    def validate_spec(self) -> None:
        """Raise a ValueError if the method is incompatible with the rest of the spec."""

    def fit_state(self, dataset: Dataset, seed: int) -> State:
        """Fit the parameters that need no backend, using training rows only."""
        return {}

    @property
    def network_names(self) -> list[str]:
        """The names of its training tasks, all of which use `build_training_config`."""
        return []

    def build_training_config(
        self, band_count: int, row_count: int = 100_000
    ) -> tuple[Recipe, Schedule]:
        """Return the recipe and schedule of its networks, for `row_count` training rows."""
        raise TypeError(f"{type(self).__name__} has no network")

    def build_training_tasks(self, dataset: Dataset) -> list[TrainingTask]:
        """`dataset` has no per-seed photo-z: only a task's `build_model_inputs` receives that."""
        return []


class PhotozSource(Method, ABC):
    # A source that is fitted once is shared by every seed and backend.
    fit_scope: ClassVar[Literal["per seed", "once", "never"]] = "per seed"

    @abstractmethod
    def estimate_photoz(self, state: State, inputs: Inputs) -> Inputs:
        """Return `inputs` with `z_phot` set. Fitting may use only `Role.REGRESSOR` rows."""

    def make_folds(self, dataset: Dataset) -> list[tuple[Array, Array]]:
        """Return (training rows, rows to estimate) pairs for a source that is fitted once.

        The state of the first fold is the one that is kept.
        """
        return [(dataset.get_row_indices(Role.REGRESSOR), np.arange(len(dataset.roles)))]


class Flagger(Method, ABC):
    # Whether it uses the error and extra columns.
    accepts_auxiliary_features: ClassVar[bool] = False
    # The spec sections of other flaggers that it also reads.
    shared_sections: ClassVar[Sequence[str]] = ()
    # Whether training needs a photo-z. If not, `fit` trains its networks concurrently.
    needs_photoz: ClassVar[bool] = True
    # Whether separately trained models give comparable scores, as cross-fitting requires.
    supports_cross_fitting: ClassVar[bool] = False
    # Whether the score is log odds, with a `threshold` among the settings.
    has_log_odds: ClassVar[bool] = True
    # Settings under which the score is the true log odds of a CO, for any photo-z.
    unweighted_settings: ClassVar[Mapping[str, object]] = {}
    # The grid that `tune` searches by default.
    default_grid: ClassVar[Mapping[str, Sequence[object]]] = {
        "threshold": (0.05, 0.1, 0.25, 0.5, 0.75)
    }
    # Keys that `tune` can vary without retraining.
    threshold_keys: ClassVar[Sequence[str]] = ("threshold",)
    # Keys that may differ between the slots of one stack.
    per_slot_keys: ClassVar[Sequence[str]] = ()

    @abstractmethod
    def compute_scores(self, state: State, inputs: Inputs, z_phot: Array) -> Array:
        """Return the log odds that each `z_phot` is a CO. `fit` calibrates them."""

    def predict(self, state: State, inputs: Inputs, include_pdf: bool) -> Prediction:
        assert inputs.z_phot is not None
        return Prediction(
            inputs.z_phot, self.compute_scores(state, inputs, inputs.z_phot).astype("f4")
        )

    def build_distillation_task(
        self, state: State, dataset: Dataset, seed: int
    ) -> TrainingTask | None:
        """Return a task that distils all its networks into one faster network, or None."""
        return None

    def apply_threshold(self, score: Array) -> Array:
        return score > compute_log_odds(self.settings.threshold)

    @property
    def pdf_bin_count(self) -> int:
        """The number of p(z) bins that `predict` returns with `include_pdf`."""
        return 0

    @property
    def training_co_fraction(self) -> float | None:
        """The fraction of COs among its training rows, if it rebalances them."""
        return None


def convert_weights_to_state(name: str, weights: Weights) -> State:
    return {f"{name}.{index}": tensor for index, tensor in enumerate(weights)}


def get_weights(state: State, name: str, network: Network) -> Weights:
    return [state[f"{name}.{index}"] for index in range(len(network.shapes))]
