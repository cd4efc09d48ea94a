"""The rules of a thread block against XLA, in the emulator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxpg
from jaxpg.compiler import get_kernel_builder
from jaxpg.compiler.targets.cuda.jacobi import diagonalize
from jaxpg.compiler.targets.cuda.ptx import compile_ptx
from tests.helpers import rule_cases
from tests.helpers.gpu_emulator import NEEDS_LINUX
from tests.helpers.ptx import assemble_ptx
from tests.helpers.thread_blocks import assert_block_agrees, draw_normal, run_in_block

pytestmark = NEEDS_LINUX


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.tuples(*[st.sampled_from([1, 2, 6, 17, 32, 52, 131])] * 3),
    summed_axes=st.tuples(st.sampled_from([0, 1]), st.sampled_from([0, 1])),
)
def test_products_and_reductions_of_any_shape_agree_with_xla(sizes, summed_axes):
    def reduce_matrices(left, right):
        dimension_numbers = ((summed_axes[0],), (summed_axes[1],)), ((), ())
        product = lax.dot_general(left, right, dimension_numbers)
        return product.T, left.sum(0), right.max(1), left.min(), (right > 0).all(0)

    summed_size, *free_sizes = sizes
    shapes = [
        (size, summed_size) if axis else (summed_size, size)
        for size, axis in zip(free_sizes, summed_axes, strict=True)
    ]
    assert_block_agrees(reduce_matrices, *draw_normal(*shapes), tolerance=1e-4)


def test_indexing_and_control_flow_on_large_arrays_agree_with_xla():
    def swap_carry(carry):
        count, first, second, matrix = carry
        return count + 1, second, first, matrix.T[::-1] + 1

    def function(x, indices, key):
        def sum_selected_columns(x):
            return jnp.take_along_axis(x, indices[:, None] % 8, 1).sum()

        predicates = x[0, 0] > 0, x[0, 0] < 0
        return (
            (x[indices], x.at[indices].get(mode="fill", fill_value=7)),
            jax.grad(sum_selected_columns)(x),
            x.at[indices[:3], 2:5].add(x[:3, :3], mode="drop"),
            lax.dynamic_update_slice(x, -x[:9, :3], (indices[0], indices[1])),
            lax.dynamic_slice(x, (indices[2], 1), (20, 5)),
            (lax.pad(x, 2.0, [(2, -1, 0), (-3, 1, 0)]), jnp.pad(jnp.ones_like(x), 1)),
            jnp.concatenate([x, x[:7] * 2]).reshape(-1, 4),
            (lax.cumsum(x, 0), lax.cummax(x, 1, reverse=True), jnp.ones_like(x).cumsum(0)),
            x.argmax(1),
            [lax.cond(predicate, lambda: x @ x.T @ x, lambda: -x) for predicate in predicates],
            lax.while_loop(lambda carry: carry[0] < 3, swap_carry, (0, x, 2 * x, x[:8])),
            jax.random.uniform(key, (30, 20)),
        )

    indices = np.random.default_rng(0).integers(-70, 70, 60, np.int32)
    assert_block_agrees(function, *draw_normal((60, 8)), indices, jax.random.key(0), tolerance=1e-4)


def test_block_inlines_single_block_kernels_and_custom_vmap_calls():
    def function(x):
        doubled = get_kernel_builder("cuda").run_single_kernel(lambda: 2 * x)
        return jax.custom_batching.sequential_vmap(lambda y: -y)(doubled)

    (x,) = draw_normal((20,))
    np.testing.assert_array_equal(run_in_block(function, x)[0], -2 * x)


@pytest.mark.slow
@pytest.mark.parametrize("check", rule_cases.ARRAY_CHECKS)
def test_array_rules_agree_with_xla_and_assemble(check):
    def assert_agrees(function, *items, tolerance=0.0, check_zero_signs=True):
        for index in (0, -1):
            item = [x[index] for x in items]
            launch = assert_block_agrees(function, *item, tolerance=max(tolerance, 1e-6))
        assemble_ptx(compile_ptx(launch))

    check(assert_agrees)


@pytest.mark.parametrize(
    ("size", "rank", "scale", "is_in_block"),
    [(17, 40, 1e-12, True), (24, 3, 1e9, False), (9, 0, 1.0, False)],
)
def test_jacobis_method_gives_an_orthonormal_eigenbasis(size, rank, scale, is_in_block):
    (factor,) = draw_normal((size, rank))
    matrix = scale * factor @ factor.T
    results = run_in_block(lax.linalg.eigh, matrix)[0] if is_in_block else diagonalize(matrix)
    vectors, values = map(np.float64, results)
    tolerance = 2e-5 * np.abs(matrix).max()
    np.testing.assert_allclose(values, np.linalg.eigvalsh(np.float64(matrix)), atol=tolerance)
    np.testing.assert_allclose(matrix @ vectors, vectors * values, atol=tolerance)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(size), atol=2e-5)


def test_soap_steps_agree_with_xla():
    """The gradients have full rank, since a singular covariance has arbitrary eigenvectors."""

    def take_steps(gradients):
        optimizer = jaxpg.soap(0.1, period=2)

        def step(state, gradient):
            update, state = optimizer.update(gradient, state)
            return state, update

        return lax.scan(step, optimizer.init(gradients[0]), gradients)[1]

    assert_block_agrees(take_steps, *draw_normal((4, 5, 5)), tolerance=2e-3)
