"""Overrides of what all frameworks share: native defaults, matmul precision and `nudge`."""

from dataclasses import replace
from functools import cache

import numpy as np

from pzbench.common.backend import Adam, Backend, MatmulPrecision, Recipe, Sgd
from pzbench.common.errors import InputError
from pzbench.common.network import Network
from pzbench.common.rng import derive_seed
from pzbench.common.settings import SharedSpec
from pzbench.common.training.batches import ModelInputs
from pzbench.common.training.matmul_probe import check_matmul_precision, measure_matmul_precision

# Large enough for tensor cores.
_PROBE_RECIPE = Recipe(Network(128, 1, 128, 128), "mse", Sgd(0.9), 128, "float32", stack=2)


def resolve_matmul_precision(backend: Backend, spec: SharedSpec) -> MatmulPrecision:
    """Return the precision in which `backend` multiplies on its device, as `spec` configures it.

    Raises:
        InputError: If that is not `spec.matmul_precision`, or the backend has no native default.
    """
    if not spec.native.matmul_precision:
        return _probe_device(backend, spec.matmul_precision, is_required=True)
    if not hasattr(backend, "native_matmul_precision"):
        raise InputError(
            f"native.matmul_precision is true, but {type(backend).__name__} has no method "
            "native_matmul_precision. Add it, or remove that setting."
        )
    return _probe_device(backend, backend.native_matmul_precision(), is_required=False)


@cache
def _probe_device(
    backend: Backend, precision: MatmulPrecision, is_required: bool
) -> MatmulPrecision:
    if precision == "float32":  # parity checks this one
        return precision
    recipe = replace(_PROBE_RECIPE, matmul_precision=precision)
    trainer = backend.trainer(recipe)
    if not is_required:
        return measure_matmul_precision(trainer, recipe)
    check_matmul_precision(trainer, recipe)
    return precision


def apply_recipe_overrides(backend: Backend, spec: SharedSpec, recipe: Recipe) -> Recipe:
    recipe = replace(recipe, matmul_precision=resolve_matmul_precision(backend, spec))
    if spec.native.epsilon and isinstance(recipe.optimizer, Adam):
        return replace(recipe, optimizer=backend.native_adam(recipe.optimizer))
    return recipe


def apply_weight_overrides(
    backend: Backend, spec: SharedSpec, network: Network, model_inputs: ModelInputs
) -> ModelInputs:
    weights = model_inputs.initial_weights
    if spec.native.initializer:
        weights = backend.native_weights(
            network, derive_seed(model_inputs.shuffle_seed, "native") % 2**31
        )
        if network.rectified:  # under any initialiser, half of all seeds would start dead
            weights[-1] = model_inputs.initial_weights[-1]
    if spec.nudge:
        weights = [np.nextafter(tensor.astype(spec.precision), np.inf) for tensor in weights]
    return replace(model_inputs, initial_weights=weights)
