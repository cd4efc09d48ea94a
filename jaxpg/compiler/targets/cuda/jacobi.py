"""Symmetric eigendecomposition by Jacobi's method, in operations that a thread block supports."""

import jax
import jax.numpy as jnp

from jaxpg.core.types import Array

MAX_SWEEPS = 20
TOLERANCE = 2e-7  # of the off-diagonal elements, relative to the largest element


def diagonalize(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvectors of `matrix`, `[n, n]`, as columns, and its ascending eigenvalues.

    Only the lower triangle is read. Round r of a sweep rotates all planes (i, j) with i + j = r
    modulo n, which are disjoint.
    """
    size, indices = len(matrix), jnp.arange(len(matrix))
    rows, columns = indices[:, None], indices[None]
    scale = jnp.maximum(jnp.abs(matrix).max(), jnp.finfo(matrix.dtype).tiny)

    def rotate_planes(round_index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rotated, vectors = carry
        partners = jnp.where(indices > round_index, round_index + size, round_index) - indices
        low, high = jnp.minimum(indices, partners), jnp.maximum(indices, partners)
        gap = _gather_in_bounds(rotated, high, high) - _gather_in_bounds(rotated, low, low)
        coupling = _gather_in_bounds(rotated, high, low)
        denominator = jnp.abs(gap) + jnp.sqrt(gap**2 + 4 * coupling**2)
        tangent = jnp.where(gap < 0, -2.0, 2.0) * coupling / denominator
        tangent = jnp.where((low == high) | (jnp.abs(coupling) < TOLERANCE / 8), 0, tangent)
        cosine = jax.lax.rsqrt(1 + tangent**2)
        sine = jnp.where(indices == low, -tangent, tangent) * cosine

        def rotate_columns(array: Array) -> Array:
            return (
                array * cosine[None] + _gather_in_bounds(array, rows, partners[None]) * sine[None]
            )

        rotated = rotated * cosine[:, None] + _gather_in_bounds(rotated, partners) * sine[:, None]
        return rotate_columns(rotated), rotate_columns(vectors)

    def needs_sweep(state: tuple) -> Array:
        sweep_count, (rotated, _) = state
        has_sweeps_left = sweep_count < MAX_SWEEPS
        return has_sweeps_left & (jnp.abs(jnp.where(rows > columns, rotated, 0)).max() > TOLERANCE)

    def run_sweep(state: tuple) -> tuple:
        sweep_count, carry = state
        return sweep_count + 1, jax.lax.fori_loop(0, size, rotate_planes, carry)

    symmetric = jnp.where(rows >= columns, matrix, matrix.T) / scale
    identity = (rows == columns).astype(matrix.dtype)
    _, (rotated, vectors) = jax.lax.while_loop(needs_sweep, run_sweep, (0, (symmetric, identity)))

    # A stable sort by counting, since a block's `sort` is unrolled.
    values = _gather_in_bounds(rotated, indices, indices)
    is_smaller = values[None] < values[:, None]
    is_earlier_tie = (values[None] == values[:, None]) & (columns < rows)
    ranks = (is_smaller | is_earlier_tie).sum(1)
    order = jnp.where(ranks[None] == rows, columns, 0).sum(1)
    return _gather_in_bounds(vectors, rows, order[None]), scale * _gather_in_bounds(values, order)


def _gather_in_bounds(array: Array, *index: Array) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
