"""Each rule against XLA on both CPU targets, on edge values and on random programs."""

import math
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend import core

from jaxpg.compiler import UnsupportedError, get_kernel_builder, sparse
from jaxpg.compiler.lowering.interpreter import RULES
from jaxpg.compiler.targets.cpu import builder
from tests.helpers import rule_cases
from tests.helpers.rule_cases import assert_results_match, draw_values, map_in_vectors

CPU = get_kernel_builder("cpu")


def assert_agrees(function, *items, tolerance=0.0, check_zero_signs=True):
    """Compare XLA with a kernel of all `items`, and with a kernel of only the last one."""
    expected = jax.jit(jax.vmap(function))(*items)
    assert_results_match(map_in_vectors(function, *items), expected, tolerance, check_zero_signs)
    item, expected = jax.tree.map(lambda x: x[-1], (items, expected))
    with mock.patch.object(builder, "MAX_SINGLE_KERNEL_OPERATIONS", math.inf):
        actual = jax.jit(lambda *item: CPU.run_single_kernel(partial(function, *item)))(*item)
    assert_results_match(actual, expected, tolerance, check_zero_signs)


def assert_reshard_is_identity():
    def add_one(x):
        return CPU.run_single_kernel(lambda: jax.reshard(x, jax.P("x")) + 1)

    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))):
        np.testing.assert_array_equal(jax.jit(add_one)(np.ones(3, "f")), [2, 2, 2])


def assert_nested_kernel_is_rejected():
    with pytest.raises(UnsupportedError, match="a kernel within a kernel"):
        map_in_vectors(lambda x: CPU.run_single_kernel(lambda: x + 1), jnp.ones(3))


def test_every_rule_agrees_with_xla(monkeypatch):
    applied_rules = set()

    def record_rule(name, rule, *args):
        applied_rules.add(name)
        return rule(*args)

    for name, rule in list(RULES.items()):
        monkeypatch.setitem(RULES, name, partial(record_rule, name, rule))
    for check in rule_cases.ALL_CHECKS:
        check(assert_agrees)
    rule_cases.assert_sparse_functions_agree(map_in_vectors)
    assert_reshard_is_identity()
    assert_nested_kernel_is_rejected()
    missing_from_jax = {name for name in ("fmuladd", "polynomial") if not hasattr(lax, name)}
    assert applied_rules == RULES.keys() - missing_from_jax


def test_incorrect_rule_fails_the_comparison(monkeypatch):
    def shift_arithmetically(op, *operands):
        return RULES["shift_left"](op._replace(name="shift_right_arithmetic"), *operands)

    monkeypatch.setitem(RULES, "shift_right_logical", shift_arithmetically)
    with pytest.raises(AssertionError, match="shift_right_logical"):
        rule_cases.check_integer_operations(assert_agrees)


def test_only_sparse_functions_drop_products_with_zero():
    def multiply_by_zero(x):
        return x * 0

    marked = sparse.mark_sparse(multiply_by_zero)
    actual = map_in_vectors(lambda x: (multiply_by_zero(x), marked(x)), jnp.full(1, jnp.nan))
    np.testing.assert_array_equal(actual, [[np.nan], [0]])


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="num_streams is new in JAX 0.12")
def test_two_streams_of_random_bits_agree_with_xla():
    def draw_bits(key, num_streams=2):
        types = [((), "uint32"), ((2,), "uint8"), ((2, 3), "uint32")]
        return [
            jax.random.bits(key, shape, dtype, num_streams=num_streams) for shape, dtype in types
        ]

    keys = jax.random.split(jax.random.key(0), 21)
    assert_agrees(draw_bits, keys)
    with pytest.raises(UnsupportedError, match="num_streams=4"):
        map_in_vectors(partial(draw_bits, num_streams=4), keys)


def test_unknown_primitives_and_parameters_are_unsupported():
    future_sine = core.Primitive("sin")
    future_sine.def_abstract_eval(lambda x, **_: x)
    with pytest.raises(UnsupportedError, match="sin with in_degrees=True"):
        map_in_vectors(partial(future_sine.bind, in_degrees=True), jnp.ones(3))
    with pytest.raises(UnsupportedError, match="the operation lgamma"):
        map_in_vectors(lax.lgamma, jnp.ones(3))
    with jax.threefry_partitionable(False):
        draw_legacy_bits = core.jaxpr_as_fun(jax.make_jaxpr(jax.random.bits)(jax.random.key(0)))
    with pytest.raises(UnsupportedError, match="jax_threefry_partitionable"):
        map_in_vectors(draw_legacy_bits, jax.random.split(jax.random.key(0), 3))


# Each takes and returns a float array and an integer array of the same shape.
STATEMENTS = [
    lambda x, n: (jnp.where(n > 2, x, -x), n * n + 1),
    lambda x, n: (x / n.astype(float), n // x.astype(int)),
    lambda x, n: (jnp.roll(x, 1, -1) - x, n[::-1] % n),
    lambda x, n: (jnp.floor(x) % 3, n << n.ravel()[0]),
    lambda x, n: (x.at[n.ravel()[-1]].set(jnp.abs(x[0])), n >> 3),
    lambda x, n: (x[n.ravel()[0]][None] + x, n ^ jnp.isnan(x)),
    lambda x, n: (jnp.minimum(x, x.max(0, keepdims=True)), n + n.sum(-1, keepdims=True)),
    lambda x, n: (x.T.reshape(x.shape), n + x.argmin(0)[None]),
    lambda x, n: lax.cond(n.sum() > 0, lambda: (x * 0, n), lambda: (jnp.sign(x), -n)),
    lambda x, n: lax.fori_loop(0, n.ravel()[0] & 3, lambda i, c: (c[0] + 1, c[1] * i), (x, n)),
]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    statements=st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=5),
    shape=st.sampled_from([(1,), (3,), (2, 3), (4, 5), (17,), (18, 2), (2, 21)]),
    item_count=st.integers(1, 70),
    lane_count=st.sampled_from([8, 16]),
)
def test_random_programs_agree_with_xla(statements, shape, item_count, lane_count):
    def run_program(*arrays):
        for statement in statements:
            arrays = lax.optimization_barrier(statement(*arrays))
        return arrays

    items = (
        draw_values(dtype, (item_count, *shape), item_count) for dtype in (np.float32, np.int32)
    )
    with mock.patch.object(builder, "detect_lane_count", lambda: lane_count):
        assert_agrees(run_program, *items, check_zero_signs=False)


def test_long_chain_on_a_lazy_array_needs_no_deep_recursion():
    def iterate_affine_map(x):
        for _ in range(600):
            x = 0.5 * x + 1
        return x

    assert_agrees(iterate_affine_map, np.float32(np.arange(3 * 20).reshape(3, 20)), tolerance=1e-6)
