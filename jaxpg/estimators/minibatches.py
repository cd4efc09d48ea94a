"""One pass over rows of steps, in random minibatches."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxpg.core import prng
from jaxpg.core.types import Array, Key, PyTree
from jaxpg.execution.backend import Backend


def run_epoch(
    backend: Backend,
    term: Callable,
    apply_gradient: Callable,
    key: Key,
    carry: tuple,
    rows: PyTree,
    size: int,
) -> tuple[tuple, PyTree]:
    """Return the carry after a step on each minibatch, and the means of the metrics of `term`.

    Args:
        backend: That of the problem.
        term: `term(params, row)` returns a float to differentiate, and a pytree of float metrics.
        apply_gradient: `apply_gradient(gradient, params, opt_state)` returns the next carry.
        key: Determines the minibatches.
        carry: The parameters and the optimiser's state.
        rows: Arrays `[B, ...]`.
        size: The approximate number of rows in a minibatch.
    """
    row_indices = shuffle_indices(key, len(jax.tree.leaves(rows)[0]), size)
    carry, metrics = backend.scan_minibatches(term, apply_gradient, carry, rows, row_indices)
    return carry, jax.tree.map(jnp.mean, metrics)


def shuffle_indices(key: Key, row_count: int, size: int) -> Array:
    """Return distinct indices below `row_count` as equal minibatches of about `size`, `[M, size]`.

    A random remainder is left out. The indices form a grid, of which each column, each row and
    again each column is rotated at random: sorting would cost as much as the gradients do.
    """
    minibatch_count = max(1, round(row_count / size))
    size = row_count // minibatch_count
    all_lines = jnp.arange(max(minibatch_count, size))

    def rotate_lines(position: Array, line: Array, stage: int, length: int) -> Array:
        shifts = prng.draw_uniform(key, all_lines, jnp.int32(stage)) * length
        return (position + shifts.astype(jnp.int32)[line]) % length

    row, column = jnp.indices((minibatch_count, size))
    row = rotate_lines(row, column, 0, minibatch_count)
    column = rotate_lines(column, row, 1, size)
    row = rotate_lines(row, column, 2, minibatch_count)
    return rotate_lines(row * size + column, jnp.int32(0), 3, row_count)
