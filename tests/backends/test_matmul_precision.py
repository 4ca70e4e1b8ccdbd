"""A framework computes in the requested matmul precision or is refused, on any device."""

from dataclasses import replace

import pytest

from pzbench.common.backend import Adam, Recipe
from pzbench.common.errors import InputError
from pzbench.common.network import Network
from pzbench.common.spec_files import load_spec
from pzbench.common.training.matmul_probe import measure_matmul_precision
from pzbench.common.training.overrides import apply_recipe_overrides, resolve_matmul_precision
from pzbench.common.training.schedule import Schedule

RECIPE = Recipe(Network(8, 2, 64), "bce", Adam(0.9, 0.99, 1e-8), 64, "float32", stack=2)


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_a_reduced_precision_has_parity_or_is_refused(backend, check_network, precision):
    try:
        recipe = apply_recipe_overrides(
            backend, load_spec("steady", {"matmul_precision": precision}), RECIPE
        )
    except InputError as error:
        refusal = str(error)
    else:
        checks = check_network(backend, recipe, Schedule(2, 0.001), 2)
        assert [check.passed for check in checks] == [True, True]
        return
    assert f"matmul_precision is {precision}, but" in refusal


def test_a_trainer_keeps_its_precision_after_another_one_ran(backend):
    float32_trainer = backend.trainer(RECIPE)
    reduced_recipe = replace(RECIPE, matmul_precision="tf32")
    reduced_trainer = backend.trainer(reduced_recipe)
    reduced_precision = measure_matmul_precision(reduced_trainer, reduced_recipe)
    assert measure_matmul_precision(float32_trainer, RECIPE) == "float32"
    assert measure_matmul_precision(reduced_trainer, reduced_recipe) == reduced_precision


def test_the_native_precision_is_the_one_that_the_device_uses(backend):
    if not hasattr(backend, "native_matmul_precision"):
        pytest.skip("the method is optional")
    recipe = replace(RECIPE, matmul_precision=backend.native_matmul_precision())
    spec = load_spec("steady", {"native.matmul_precision": True})
    expected = measure_matmul_precision(backend.trainer(recipe), recipe)
    assert resolve_matmul_precision(backend, spec) == expected
