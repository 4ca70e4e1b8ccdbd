"""The paper's two stages as scikit-learn estimators, on plain arrays of measured magnitudes."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pzbench.backends import REFERENCE, load_backend
from pzbench.backends.pool.workers import open_pool
from pzbench.common.arrays import Array
from pzbench.common.errors import InputError
from pzbench.common.galaxies.dataset import Augmentation, Dataset
from pzbench.common.galaxies.scaling import Scaling
from pzbench.common.galaxies.splits import Role
from pzbench.common.galaxies.values import Galaxies, MissingValueRules
from pzbench.common.methods.classifier import Classifier
from pzbench.common.methods.paper import PaperNetwork
from pzbench.common.methods.pipeline import Pipeline
from pzbench.common.methods.protocols import Method, State
from pzbench.common.methods.regressor import Regressor
from pzbench.common.rng import derive_seed, shuffle_rows
from pzbench.common.settings import compute_log_odds
from pzbench.common.spec_files import build_spec
from pzbench.common.terminal import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from pzbench.survey.shift.transfer import PhotometricTransfer


class _NetworkEstimator(BaseEstimator):  # type: ignore[misc]
    def _fit_network(
        self,
        network_class: type[PaperNetwork],
        X: Array,
        redshift: Array,
        is_co: Array | None = None,
        transfer: "PhotometricTransfer | None" = None,
    ) -> Self:
        parameters = self.get_params()
        keys = parameters.keys() - {"backend", "random_state", "settings"}
        overrides = {f"{network_class.section}.{key}": parameters[key] for key in keys}
        spec = build_spec({}, {**overrides, **(self.settings or {})})
        galaxies = _build_detected_galaxies(X)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        augmentation = None
        if transfer:
            augmentation = Augmentation(galaxies, transfer.apply)
            galaxies = augmentation.sample_galaxies(np.arange(len(X)), seed)
        self.method_ = network_class(spec)
        self.scaling_ = Scaling.fit(galaxies, False, spec.scaling)
        roles = np.full(len(X), Role.REGRESSOR)
        dataset = Dataset(
            self.scaling_.build_inputs(galaxies),
            redshift,
            roles,
            spec.outliers,
            is_co,
            augmentation,
        )
        pipeline = Pipeline(partial(load_backend, self.backend, spec.device), spec, dataset)
        job = partial(_fit_method, pipeline, self.method_, seed)
        if self.backend == REFERENCE:
            self.state_, self.loss_curve_ = job(ignore_progress)
        else:
            with open_pool(self.backend, spec.device) as pool:
                ((self.state_, self.loss_curve_),) = pool.run_jobs("", [job])
        return self

    def _compute_outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        galaxies = _build_detected_galaxies(validate_data(self, X, reset=False, dtype=np.float64))
        return self.method_.compute_outputs(
            self.state_, self.scaling_.build_inputs(galaxies)
        ).astype(float)


class PhotozRegressor(RegressorMixin, _NetworkEstimator):  # type: ignore[misc]
    """The paper's photo-z network, as a scikit-learn regressor.

    Args:
        depth: The number of hidden layers.
        width: The number of units in each hidden layer.
        epochs: The number of passes over the training rows.
        learning_rate: The optimizer's learning rate.
        backend: The framework to train in: "numpy", "jax", "tf" or "torch".
        random_state: The seed, or a NumPy `RandomState`.
        settings: Other spec keys to override, such as `{"regressor.batch": 64}`.

    Attributes:
        loss_curve_: The mean training loss of each epoch, once it is fitted.
        transfer_: The offsets and extra noise that `fit` found in `target`, or None.
    """

    def __init__(
        self,
        depth: int = 5,
        width: int = 128,
        epochs: int = 200,
        learning_rate: float = 0.001,
        backend: str = REFERENCE,
        random_state: Any = 0,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.depth, self.width = depth, width
        self.epochs, self.learning_rate = epochs, learning_rate
        self.backend, self.random_state, self.settings = backend, random_state, settings

    def fit(self, X: Any, y: Any, target: Any = None) -> Self:
        """Train the network.

        Args:
            X: Magnitudes without missing values, of shape (rows, bands).
            y: The true redshift of each row.
            target: Magnitudes, like `X`, of the galaxies to be predicted. If their zero points
                differ or they are noisier, the network trains on `X` as they were observed.

        Returns:
            This estimator.

        Raises:
            ValueError: If a parameter or an array is invalid, if a value is missing or a sentinel
                such as 99, or if training diverges.
        """
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        redshift = _build_detected_galaxies(y[:, None]).photometry[:, 0]
        self.transfer_ = None
        if target is not None:
            target = validate_data(self, target, reset=False, dtype=np.float64)
            self.transfer_ = _find_transfer(X, target)
        return self._fit_network(Regressor, X, redshift, transfer=self.transfer_)

    def predict(self, X: Any) -> Array:
        """Estimate redshifts.

        Args:
            X: Magnitudes without missing values, of shape (rows, bands).

        Returns:
            The photo-z of each row.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` has another number of bands, or a missing or sentinel value.
        """
        return self._compute_outputs(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # The output is rectified, and the paper's slow SGD needs thousands of rows.
        tags.target_tags.positive_only = tags.regressor_tags.poor_score = True
        return tags


class OutlierClassifier(ClassifierMixin, _NetworkEstimator):  # type: ignore[misc]
    """The paper's classifier of catastrophic outliers (COs), as a scikit-learn classifier.

    Its probabilities are the network's raw outputs; `pzbench.fit` calibrates them.

    Args:
        co_fraction: The fraction of COs to which the training set is rebalanced.
        w_z1: The loss weight of a row that is not a CO, at 1 <= z < 2.
        w_z2: The loss weight of a row that is not a CO, at z >= 2.
        depth: The number of hidden layers.
        width: The number of units in each hidden layer.
        epochs: The number of passes over the training rows.
        backend: The framework to train in: "numpy", "jax", "tf" or "torch".
        random_state: The seed, or a NumPy `RandomState`.
        settings: Other spec keys to override, such as `{"classifier.batch": 64}`.

    Attributes:
        loss_curve_: The mean training loss of each epoch, once it is fitted.
    """

    def __init__(
        self,
        co_fraction: float = 0.1,
        w_z1: float = 2.0,
        w_z2: float = 5.0,
        depth: int = 5,
        width: int = 128,
        epochs: int = 200,
        backend: str = REFERENCE,
        random_state: Any = 0,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.co_fraction, self.w_z1, self.w_z2 = co_fraction, w_z1, w_z2
        self.depth, self.width, self.epochs = depth, width, epochs
        self.backend, self.random_state, self.settings = backend, random_state, settings

    def fit(self, X: Any, y: Any, redshift: Any = None) -> Self:
        """Train the network.

        Args:
            X: Magnitudes without missing values, of shape (rows, bands).
            y: Each row's class. Of the two labels, the greater one means a CO.
            redshift: The true redshift of each row. Without it, every row has weight 1.

        Returns:
            This estimator.

        Raises:
            ValueError: If a parameter or an array is invalid, if a value is missing or a sentinel
                such as 99, if `y` does not have two classes, or if training diverges.
        """
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, co = np.unique(y, return_inverse=True)
        if len(self.classes_) != 2:
            raise InputError(
                "Only binary classification is supported. `y` must label COs and others, but has "
                f"{len(self.classes_)} class(es)."
            )
        check_consistent_length(y, redshift)
        redshift = np.zeros(len(y)) if redshift is None else column_or_1d(redshift)
        return self._fit_network(Classifier, X, redshift, co == 1)

    def predict_proba(self, X: Any) -> Array:
        """Estimate uncalibrated class probabilities.

        Args:
            X: Magnitudes without missing values, of shape (rows, bands).

        Returns:
            An array of shape (rows, 2), whose second column is the probability of a CO.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` has another number of bands, or a missing or sentinel value.
        """
        return np.asarray(expit(np.outer(self._compute_outputs(X), [-1, 1])))

    def predict(self, X: Any) -> Array:
        """Classify each row at the threshold `classifier.threshold`.

        Args:
            X: Magnitudes without missing values, of shape (rows, bands).

        Returns:
            The label of each row, from `classes_`.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `X` has another number of bands, or a missing or sentinel value.
        """
        flagged = self._compute_outputs(X) > compute_log_odds(
            Classifier(self.method_.spec).settings.threshold
        )
        return np.asarray(self.classes_[flagged.astype(int)])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


def _build_detected_galaxies(values: Array) -> Galaxies:
    galaxies = Galaxies.from_arrays(MissingValueRules.make_unbounded(), values.astype(np.float64))
    if not galaxies.detected.all():
        raise InputError(
            f"The value {values[~galaxies.detected][0]:g} marks a missing measurement. Replace or "
            "drop such values, or use pzbench.fit, which handles them."
        )
    return galaxies


def _find_transfer(X: Array, target: Array) -> "PhotometricTransfer | None":
    from pzbench.survey.shift.reference import PhotometryReference
    from pzbench.survey.shift.transfer_estimation import estimate_transfer

    galaxies = _build_detected_galaxies(X)
    scaling = Scaling.fit(galaxies, False, "standard", allow_missing_bands=True)
    reference = PhotometryReference.fit(galaxies, scaling)
    shuffled_target = target[shuffle_rows(np.arange(len(target)), derive_seed("target"))]
    transfer = estimate_transfer(reference, scaling, _build_detected_galaxies(shuffled_target))
    return None if transfer.is_identity else transfer


def _fit_method(
    pipeline: Pipeline, method: Method, seed: int, progress: ProgressCallback
) -> tuple[State, Array]:
    outcomes = pipeline.init_results({0: seed})
    pipeline.fit_method(method, outcomes, progress)
    if outcomes[0].failure:
        raise InputError("Training diverged. Lower `learning_rate`.")
    return outcomes[0].state, outcomes[0].training_results[method.section].losses
