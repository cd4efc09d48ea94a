"""Functions that use every rule of the compiler, on edge values, for comparison with XLA.

Each `check_*` takes `assert_agrees(function, *items, tolerance=0.0, check_zero_signs=True)`, which
compares a target's results for `items` of shapes `[N, ...]` with those of XLA.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxpg.compiler import get_kernel_builder, sparse
from jaxpg.core.prng import unwrap_keys

EDGE_FLOATS = [0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3.5, np.inf, -np.inf, np.nan, 3e38, -1e-30, 2**31]
EDGE_INTEGERS = [0, 1, -1, 2, 5, 7, 31, 32, 33, -33, 255, 2**31 - 1, -(2**31)]
INTEGER_DTYPES = (np.int32, np.uint32, np.int8, np.uint16)


def draw_values(dtype, shape, seed=0):
    """Return an array in which about half of the elements are edge values."""
    rng = np.random.default_rng(seed)
    if dtype is np.float32:
        edge, ordinary = rng.choice(EDGE_FLOATS, shape), 3 * rng.normal(size=shape)
    else:
        edge, ordinary = rng.choice(EDGE_INTEGERS, shape), rng.integers(-9, 9, shape)
    mixed = np.where(rng.random(shape) < 0.5, edge, ordinary)
    return mixed % 2 == 1 if dtype is bool else mixed.astype(dtype)


def map_in_vectors(function, *items):
    """Return `vmap(function)(*items)` from a CPU kernel with an item in each lane."""

    def run_kernel(*items):
        steps = jax.tree.map(lambda x: x[None], items)
        lengths = jnp.ones(len(jax.tree.leaves(items)[0]), jnp.int32)
        builder = get_kernel_builder("cpu")
        results = builder.map_live_steps(lambda step: function(*step), steps, lengths)
        return jax.tree.map(lambda x: x[0], results)

    return jax.jit(run_kernel)(*items)


def assert_results_match(actual_tree, expected_tree, tolerance, check_zero_signs=False):
    """Compare dtypes, integers exactly, floats to `tolerance`, and optionally the signs of 0."""
    leaves = (jax.tree.leaves_with_path(unwrap_keys(x)) for x in (actual_tree, expected_tree))
    for (path, actual), (_, expected) in zip(*leaves, strict=True):
        actual, expected, name = (
            np.asarray(actual),
            np.asarray(expected),
            jax.tree_util.keystr(path),
        )
        assert actual.dtype == expected.dtype
        if actual.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected, name)
            continue
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=name)
        is_zero = (actual == 0) & (expected == 0) & check_zero_signs
        signs = np.signbit(actual[is_zero]), np.signbit(expected[is_zero])
        np.testing.assert_array_equal(*signs, name)


def apply_lax(names, *operands):
    return {name: getattr(lax, name)(*operands) for name in names.split()}


def check_exact_float_operations(assert_agrees):
    def compute_arithmetic(a, b):
        return (
            apply_lax("add sub mul div rem eq ne lt le gt ge", a, b),
            apply_lax("neg abs sign floor ceil is_finite square sqrt stop_gradient", a),
            [lax.round(a, method) for method in lax.RoundingMethod],
            [a.astype(dtype) for dtype in (*INTEGER_DTYPES, bool)],
            (a * 0, a * 1, a - 0, lax.bitcast_convert_type(b, np.int32), jnp.copy(a), a % 3.0),
        )

    def compute_extrema(a, b):  # Which of 0 and −0 these return is unspecified.
        clamped = lax.clamp(-1.0, a, 2.0), lax.clamp(a, b, 2.0)
        return apply_lax("max min", a, b), clamped, jnp.maximum(a, 0)

    a, b = (draw_values(np.float32, 1003, seed) for seed in (0, 1))
    assert_agrees(compute_arithmetic, a, b)
    assert_agrees(compute_extrema, a, b, check_zero_signs=False)


def check_integer_operations(assert_agrees):
    def compute_arithmetic(a, b):
        shifts = "shift_left shift_right_logical shift_right_arithmetic"
        return (
            apply_lax(f"add sub mul div rem max min eq ne lt le gt ge {shifts}", a, b),
            apply_lax("bitwise_and bitwise_or bitwise_xor", a, b),
            apply_lax("neg bitwise_not sign", a),
            [a.astype(dtype) for dtype in (*INTEGER_DTYPES, bool, np.float32)],
            (jnp.abs(a), a**3, a * 0, a // 7, lax.shift_left(a, a.dtype.type(40))),
            lax.select_n(jnp.clip(b, 0, 2).astype(np.int32), a, b, a + b),
        )

    def compute_logic(a, b):
        with_constants = a & True, a | False
        return a & b, a | b, a ^ b, ~a, a < b, with_constants, jnp.maximum(a, b), a.astype(float)

    for dtype in INTEGER_DTYPES:
        assert_agrees(compute_arithmetic, draw_values(dtype, 1003), draw_values(dtype, 1003, 1))
    assert_agrees(compute_logic, draw_values(bool, 21), draw_values(bool, 21, 1))


def check_rounded_float_operations(assert_agrees):
    def compute_functions(a, b):
        names = "exp exp2 expm1 log log1p tanh logistic rsqrt erf_inv atan asin acos sinh cosh"
        angle = jnp.where(jnp.isfinite(a), jnp.clip(a, -1e4, 1e4), a)
        return (
            apply_lax(names, a),
            apply_lax("atan2 pow", a, b),
            apply_lax("sin cos", angle),
            (jnp.tan(jnp.clip(b, -1, 1)), lax.erf_inv(jnp.tanh(b / 4))),
            jax.grad(jnp.tanh)(jnp.clip(b, -2, 2)),
            (a**-2, a**0, a ** jnp.int32(3)),
        )

    a, b = (draw_values(np.float32, 1003, seed) for seed in (0, 1))
    assert_agrees(compute_functions, a, b, tolerance=5e-6, check_zero_signs=False)


def check_movement_and_reductions(assert_agrees):
    def move_elements(x):
        large = jnp.tile(x, (9, 1, 9))
        return (
            (x.T, x[::-1, 1:, ::2], x.reshape(4, 6), lax.reshape(x, (24,), (2, 0, 1))),
            (jnp.split(x, [1], 2), jnp.unstack(x, axis=1), jnp.stack([x, -x], 1), x[:1].squeeze(0)),
            (jnp.concatenate([x, x[:, :1]], 1), jnp.concatenate([x[0, 0], x[1, 1, :2]])),
            lax.pad(x[0], x[1, 0, 0], [(1, -1, 1), (0, 2, 0)]),
            (large[::-5, 1, 3::7], jnp.arange(300).reshape(20, 15).T[3] * x[0, 0, 0]),
            (lax.optimization_barrier(x), checkpoint_name(x, "x")),
            jnp.zeros((0, 3)) + x[0, 0, 0],
        )

    def reduce_exactly(x, mask):
        row = x[0, 0]
        return (
            [reduce(x, axis) for reduce in (jnp.max, jnp.min) for axis in (None, 1)],
            (x.argmax(2), x.argmin(0), x.ravel().argmax(), mask.all(1), mask.any(), mask.sum(0)),
            (lax.reduce_xor(mask, (0,)), lax.cummax(row), lax.cummin(row, reverse=True)),
            (jnp.sort(x, 1), jnp.argsort(row), lax.sort((mask[0], row), num_keys=2)),
            [jnp.searchsorted(jnp.sort(row), x[1, 0], side) for side in ("left", "right")],
        )

    def compute_sums(x, w):
        return (
            (jnp.einsum("abi,aci->abc", x, x), x[0] @ w, w.T @ w, jnp.outer(w[0], w[1])),
            (x.sum(), x.sum((0, 1)), x[0, :, :3].prod(1), x[0, 0].cumsum(), jnp.cumprod(w[0])),
        )

    for dtype in (np.float32, np.int32):
        x = draw_values(dtype, (37, 2, 3, 4))
        assert_agrees(move_elements, x)
        assert_agrees(reduce_exactly, x, draw_values(bool, (37, 5, 4)), check_zero_signs=False)
    rng = np.random.default_rng(0)
    x, w = (np.float32(rng.normal(size=(19, *shape))) for shape in ((2, 3, 18), (18, 10)))
    assert_agrees(compute_sums, x, w, tolerance=1e-4, check_zero_signs=False)
    assert_agrees(compute_sums, draw_values(np.int32, x.shape), draw_values(np.int32, w.shape))


def check_indices_in_and_out_of_range(assert_agrees):
    table = np.arange(600, dtype=np.float32).reshape(20, 30)

    def index_array(x, indices):
        i, j, updates = indices[0], indices[1], ("add", "subtract", "mul", "min", "max")
        return (
            [x.at[indices].get(mode=mode) for mode in ("fill", "clip")],
            [getattr(x.at[indices, indices[::-1]], update)(2) for update in updates],
            (x[i], x[i, j], x[:, indices], x[0, :3][j], jnp.asarray(table)[i, j]),
            (x.at[i].set(x[0]), x.at[i, j].set(7, mode="clip")),
            (x.at[1, 2].set(5), x.at[9, 9].set(5)),
            lax.dynamic_slice(x, (i, j), (2, 3)),
            lax.dynamic_update_slice(x, x[:2, :2] + 1, (i, j)),
            jnp.take_along_axis(x[:3], indices[:, None], 1),
            ((x + 1)[i.astype(np.uint32)], x[j.astype(np.uint8)]),
        )

    x = np.float32(np.random.default_rng(0).integers(1, 9, (203, 4, 5)))
    assert_agrees(index_array, x, draw_values(np.int32, (203, 3)))


def check_control_flow(assert_agrees):
    def take_collatz_step(carry):
        value, count = carry
        return jnp.where(value % 2, 3 * value + 1, value // 2), count + 1

    def count_down(start):
        return lax.while_loop(lambda value: value != 0, lambda value: value - 1, start)

    def branch_and_loop(n, x):
        return (
            lax.while_loop(lambda carry: carry[0] > 1, take_collatz_step, (jnp.clip(n, 0, 99), 0)),
            lax.switch(n, [lambda: x[0], lambda: x[1] + 1, lambda: -x[2]]),
            lax.scan(lambda total, row: (total + row * n, total), x[0], x, reverse=True),
            lax.fori_loop(0, 3, lambda i, total: total + x[i], x[0]),
            lax.cond(n == 5, lambda: count_down(jnp.clip(n, 0, 9)), lambda: n),
            jax.grad(lambda y: jnp.sum(y * y))(x.astype(float)),
        )

    x = np.random.default_rng(0).integers(-9, 9, (53, 3, 2), np.int32)
    assert_agrees(branch_and_loop, draw_values(np.int32, 53), x)


def check_random_draws(assert_agrees):
    def draw_exactly(key, n):
        first, second, third = jax.random.split(key, 3)
        rewrapped = jax.random.clone(jax.random.wrap_key_data(jax.random.key_data(key)))
        return (
            (jax.random.fold_in(first, n), jax.random.key(n), jax.random.split(key, (2, 2))),
            (jax.random.bits(second, (2, 5), "uint32"), jax.random.bits(third, (2, 5), "uint8")),
            (jax.random.uniform(rewrapped, (2,)), jax.random.bernoulli(key, 0.3)),
            (jax.random.randint(key, (3,), -5, 70), jax.random.permutation(key, 5)),
            jax.random.choice(key, 4, p=jnp.array([0.1, 0.2, 0.3, 0.4])),
            jax.random.bits(jax.random.key(7)),
        )

    def draw_with_rounding(key):
        draws = jax.random.normal, jax.random.gumbel, jax.random.exponential, jax.random.laplace
        return [draw(key, (4,)) for draw in draws]

    keys = jax.random.split(jax.random.key(0), 301)
    assert_agrees(draw_exactly, keys, draw_values(np.int32, 301))
    assert_agrees(draw_with_rounding, keys, tolerance=1e-5)


def check_high_level_primitives(assert_agrees):
    """JAX 0.12 traces these as high-level primitives, or as primitives that 0.11 lacks."""

    def compute_functions(x, table):
        grid = jnp.arange(5.0)
        return (
            [jnp.searchsorted(grid, jnp.round(x), side) for side in ("left", "right")],
            (jnp.interp(x, grid, table), jnp.digitize(x, grid), jnp.nonzero(x > 0, size=2)),
            (jnp.polyval(table, x), jnp.polyval(jnp.arange(3), x.astype(int))),
            lax.fmuladd(x, x, table[0]) if hasattr(lax, "fmuladd") else (),
        )

    rng = np.random.default_rng(0)
    x, table = (np.float32(rng.uniform(-1, 3, (21, size))) for size in (3, 5))
    assert_agrees(compute_functions, x, table, tolerance=1e-4, check_zero_signs=False)


ARRAY_CHECKS = (
    check_movement_and_reductions,
    check_indices_in_and_out_of_range,
    check_control_flow,
    check_random_draws,
)
ALL_CHECKS = (
    check_exact_float_operations,
    check_integer_operations,
    check_rounded_float_operations,
    *ARRAY_CHECKS,
    check_high_level_primitives,
)


def assert_sparse_functions_agree(map_in_kernel):
    """Compare a sparse function with XLA, in `map_in_kernel(function, *items)` and on its own."""
    matrix = np.diag([2.0, -1, 0, 1]) + np.eye(4, k=2)

    def take_branches(x, weights):
        skippable = sparse.compute_if(
            x[0] > 1, lambda: (x @ weights, jnp.outer(x, -x) + jnp.outer(-x, x).T)
        )
        return skippable, lax.switch(x[1].astype(int), [lambda: x, lambda: -x, lambda: x[::-1] - x])

    def function(x, rows, start):
        def add_row(carry):
            index, total = carry
            return index + 3, total + lax.dynamic_index_in_dim(rows * x[None], index, 0, False)

        return (
            matrix @ x,
            [a * x[0] + b * x[1] - (b * x[1] - a * x[0]) for a in (-2, 1) for b in (-1, 0, 3)],
            x ** np.array([0.0, 1, 2, -1]),
            lax.while_loop(lambda carry: carry[0] < 12, add_row, (start, x - x)),
            sparse.map_sparse(take_branches)(rows[:4], matrix),
            x[:0].sum(),
        )

    rng = np.random.default_rng(0)
    items = np.float32(rng.normal(size=(37, 4))), np.float32(rng.normal(size=(37, 12, 4)))
    items = *items, rng.integers(0, 14, 37, np.int32)
    with sparse.marking_disabled(True):
        expected = jax.jit(jax.vmap(function))(*items)
    marked = sparse.mark_sparse(function)
    assert_results_match(map_in_kernel(marked, *items), expected, 1e-5)
    assert_results_match(jax.jit(jax.vmap(marked))(*items), expected, 1e-5)
    # One `vmap` inside a kernel, and two outside one.
    expected, *items = jax.tree.map(
        lambda x: x[:36].reshape(12, 3, *x.shape[1:]), (expected, *items)
    )
    assert_results_match(map_in_kernel(jax.vmap(marked), *items), expected, 1e-5)
    assert_results_match(jax.jit(jax.vmap(jax.vmap(marked)))(*items), expected, 1e-5)
