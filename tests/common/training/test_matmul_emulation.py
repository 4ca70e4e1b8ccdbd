"""The NumPy reference's TF32 and bfloat16, the probe that detects them, and parity's tolerance."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from pzbench.backends import reference
from pzbench.backends.pool.configuration import Configuration
from pzbench.backends.pool.machine import measure_environment
from pzbench.backends.reference import round_operand, truncate_operand
from pzbench.benchmarks.study.parity import evaluate_parity
from pzbench.benchmarks.study.parity_cases import ParitySuite
from pzbench.common.backend import MANTISSA_BITS, Adam, Recipe
from pzbench.common.errors import InputError
from pzbench.common.network import Network
from pzbench.common.spec_files import load_spec
from pzbench.common.training.matmul_probe import measure_matmul_precision
from pzbench.common.training.overrides import resolve_matmul_precision
from pzbench.common.training.schedule import Schedule

RECIPE = Recipe(Network(3, 2, 32), "bce", Adam(0.9, 0.99, 1e-8), 16, "float32")
for_each_precision = pytest.mark.parametrize("precision", ["tf32", "bfloat16"])


class StubBackend:
    """Builds the reference's trainers for `edit_recipe(recipe)`, and has no other method."""

    def __init__(self, edit_recipe):
        self.trainer = lambda recipe: reference.ReferenceTrainer(edit_recipe(recipe))


def ignore_precision(recipe):
    return replace(recipe, matmul_precision="float32")


@cache
def run_reference_cases(suite):
    return suite.collect_reference_results()


@for_each_precision
def test_rounding_is_to_nearest_with_ties_to_even(precision):
    bit_count = MANTISSA_BITS[precision] + 1
    generator = np.random.default_rng(0)
    values = generator.normal(size=5000) * 10.0 ** generator.integers(-30, 30, 5000)
    ties = 1 + np.arange(1, 20, 2) * 2.0**-bit_count
    values = np.concatenate([values, ties, -ties, [0, np.inf, -np.inf, np.nan]]).astype(np.float32)
    mantissas, exponents = np.frexp(values.astype(float))
    expected = np.ldexp(np.rint(mantissas * 2**bit_count), exponents - bit_count)
    np.testing.assert_array_equal(round_operand(values, precision), expected)


@for_each_precision
def test_both_operands_of_every_product_are_rounded(precision):
    products = []

    class RecordedArray(np.ndarray):
        def __matmul__(self, other):
            if self.ndim == 2:
                products.append((np.array(self), np.array(other)))
            return super().__matmul__(other)

    def convert_operand(operand, precision):
        return round_operand(operand, precision).view(RecordedArray)

    recipe = replace(RECIPE, network=Network(3, 3, 8, skip=True), matmul_precision=precision)
    batch = (np.random.default_rng(0).random(shape, np.float32) for shape in [(16, 3), (16, 1), 16])
    reference.compute_loss_and_gradient(
        recipe, recipe.network.initial_weights(0), *batch, convert_operand
    )
    assert len(products) == 3 * len(recipe.network.layers) - 1  # the features need no gradient
    for operand in (operand for product in products for operand in product):
        np.testing.assert_array_equal(round_operand(operand, precision), operand)


@pytest.mark.parametrize("precision", MANTISSA_BITS)
@pytest.mark.parametrize("convert_operand", [round_operand, truncate_operand])
@pytest.mark.parametrize(
    ("loss", "network"),
    [
        ("mse", Network(1, 1, 1)),
        ("mae", Network(5, 3, 4, skip=True, rectified=True)),
        ("bce", Network(5, 2, 4)),
        ("cross_entropy", Network(5, 2, 4, 1000)),
    ],
)
def test_the_probe_identifies_each_precision(precision, convert_operand, loss, network):
    recipe = replace(RECIPE, network=network, loss=loss, matmul_precision=precision, stack=2)
    assert (
        measure_matmul_precision(reference.ReferenceTrainer(recipe, convert_operand), recipe)
        == precision
    )


@for_each_precision
def test_a_backend_that_predates_the_field_is_refused(precision):
    backend = StubBackend(ignore_precision)
    with pytest.raises(InputError, match=f"matmul_precision is {precision}, but .* in float32"):
        resolve_matmul_precision(backend, load_spec("steady", {"matmul_precision": precision}))
    with pytest.raises(InputError, match="no method native_matmul_precision"):
        resolve_matmul_precision(backend, load_spec("steady", {"native.matmul_precision": True}))
    assert resolve_matmul_precision(backend, load_spec("steady")) == "float32"


def test_tf32_under_the_name_bfloat16_is_refused():
    backend = StubBackend(lambda recipe: replace(recipe, matmul_precision="tf32"))
    with pytest.raises(InputError, match=r"is bfloat16, but .* in tf32"):
        resolve_matmul_precision(backend, load_spec("steady", {"matmul_precision": "bfloat16"}))


def test_a_network_too_small_for_tensor_cores_is_refused():
    backend = StubBackend(lambda recipe: ignore_precision(recipe) if recipe.batch < 64 else recipe)
    spec = load_spec("steady", {"matmul_precision": "tf32"})
    assert resolve_matmul_precision(backend, spec) == "tf32"
    suite = ParitySuite(replace(RECIPE, matmul_precision="tf32"), Schedule(2, 0.001), (1,))
    with pytest.raises(InputError, match=r"in float32 \(width 32, batch 16\)"):
        suite.run_cases(backend, suite.backend_cases[-1:])


@pytest.mark.parametrize("device_precision", ["float32", "tf32"])
def test_the_native_precision_is_measured_and_not_declared(device_precision):
    backend = StubBackend(lambda recipe: replace(recipe, matmul_precision=device_precision))
    backend.native_matmul_precision = lambda: "tf32"
    spec = load_spec("steady", {"native.matmul_precision": True})
    assert resolve_matmul_precision(backend, spec) == device_precision


@for_each_precision
@pytest.mark.parametrize(("beta1", "has_parity"), [(0.9, True), (0.0, False)])
def test_parity_admits_rounding_errors_but_no_fault(precision, beta1, has_parity):
    suite = ParitySuite(replace(RECIPE, matmul_precision=precision), Schedule(2, 0.001), (1,))
    expected = run_reference_cases(suite)
    backend = StubBackend(lambda recipe: replace(recipe, optimizer=Adam(beta1, 0.99, 1e-8)))
    actual = expected | suite.run_cases(backend, suite.backend_cases[1:])
    _, float32_check = evaluate_parity("test", suite, actual, expected)
    assert (float32_check.error <= float32_check.tolerance) == float32_check.passed == has_parity


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"matmul_precision": "tf32", "precision": "float64"}, "float32 products only"),
        ({"native.matmul_precision": True, "precision": "float64"}, "float32 products only"),
        ({"matmul_precision": "tf32", "native.matmul_precision": True}, "Set one of them"),
        ({"matmul_precision": "tf32", "method": "forest", "catalog.photoz": "z"}, "trains none"),
    ],
)
def test_a_precision_without_effect_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_spec("steady", settings)


def test_a_configuration_names_its_emulated_precision():
    float32, tf32 = (
        Configuration.from_environment(
            "numpy", measure_environment("numpy", "cpu", load_spec("steady", settings))
        )
        for settings in ({}, {"matmul_precision": "tf32"})
    )
    assert str(tf32) == f"{float32} in emulated tf32"
    assert tf32.compute_digest() != float32.compute_digest()


def test_jaxlib_splits_configurations_only_if_it_differs_from_jax():
    environment = measure_environment("numpy", "cpu", load_spec("steady"))
    stored, matching, differing = (
        Configuration.from_environment(
            "jax", environment.model_copy(update={"software": {"jax": "0.11.1", **jaxlib}})
        )
        for jaxlib in ({}, {"jaxlib": "0.11.1"}, {"jaxlib": "0.11.0"})
    )
    assert stored == matching
    assert differing.format_versions() == "jax 0.11.1, jaxlib 0.11.0"
