"""What the kernels compute, in plain JAX: for exports, other devices and derivatives.

The `arrays` of each function are the arguments of its kernel, which start with the closure.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxpg.compiler.traced import TracedFunction
from jaxpg.core.types import Array, PyTree


def evaluate_map(function: TracedFunction, *arrays: Array) -> list[Array]:
    """Return the results of the kernel of `kernel_bodies.emit_map`."""
    closure, items = arrays[: function.closure_size], arrays[function.closure_size :]
    return jax.vmap(partial(function.evaluate, *closure))(*items)


def evaluate_scan(
    init: TracedFunction, step: TracedFunction, step_count: int, *arrays: Array
) -> list[Array]:
    """Return the results of the kernel of `kernel_bodies.emit_scan`."""
    closure, items = arrays[: init.closure_size], arrays[init.closure_size :]

    def scan_item(*item: Array) -> tuple[list, list]:
        def advance(state: tuple, time: Array) -> tuple[tuple, list]:
            is_running, inputs, carry = state
            continues, *results = step.evaluate(*closure, *item, time, *inputs)
            next_carry, record = results[: len(carry)], results[len(carry) :]
            carry = jax.tree.map(partial(jnp.where, is_running), next_carry, carry)
            # A finished scan repeats its last step, since `step` may not return on the final carry.
            is_running &= continues
            inputs = jax.tree.map(partial(jnp.where, is_running), next_carry, inputs)
            return (is_running, inputs, carry), record

        initial = init.evaluate(*closure, *item)
        times = jnp.arange(step_count, dtype=jnp.int32)
        (_, _, carry), records = jax.lax.scan(advance, (jnp.bool(True), initial, initial), times)
        return carry, records

    return jax.tree.leaves(jax.vmap(scan_item, out_axes=(0, 1))(*items))


def evaluate_map_reduce(function: TracedFunction, *arrays: Array) -> tuple[list, list]:
    """Return the sums of the terms of `function`, and its values as `[T, N, ...]`.

    After the closure, `arrays` are the lengths `[N]` and the steps `[T, N, ...]`.
    `function(column, *step)` returns a pytree of terms and a pytree of values.
    """
    closure, (lengths, *steps) = arrays[: function.closure_size], arrays[function.closure_size :]

    def add_column(sums: list, column: Array) -> tuple[list, list]:
        times, length = jnp.arange(len(steps[0])), lengths[column]
        nearest_live_times = jnp.clip(times, 0, jnp.maximum(length - 1, 0))
        live_steps = [x[nearest_live_times, column] for x in steps]
        results = jax.vmap(partial(function.evaluate, *closure, column))(*live_steps)
        terms, values = results[: len(sums)], results[len(sums) :]
        column_sums = [mask_rows(times < length, x).sum(0) for x in terms]
        return jax.tree.map(jnp.add, sums, column_sums), values

    zeros = [jnp.zeros_like(term) for term in jax.tree.leaves(function.out_shapes[0])]
    sums, values = jax.lax.scan(add_column, zeros, jnp.arange(len(lengths), dtype=jnp.int32))
    return sums, [x.swapaxes(0, 1) for x in values]


def cumsum_steps(values: Array, lengths: Array, reverse: bool) -> Array:
    """Return the result of `KernelBuilder.cumsum_steps`."""
    is_live = jnp.arange(values.shape[1])[:, None] < lengths[None]
    return jax.lax.cumsum(jnp.where(is_live[None], values, 0), 1, reverse)


def mask_rows(mask: Array, rows: Array) -> Array:
    """Return `rows`, `[R, ...]`, with zeros where `mask`, `[R]`, is false."""
    return jax.vmap(jnp.where, (0, 0, None))(mask, rows, 0)


def map_compacted(
    map_live_steps: Callable, steps: PyTree, is_selected: Array, max_count: int | None
) -> PyTree:
    """Gather the selected steps into one column, map them, and scatter the results back.

    Args:
        map_live_steps: Takes the column `[M, 1, ...]` and its length `[1]`, and maps its steps.
        steps: Arrays `[T, N, ...]`.
        is_selected: `[T, N]`. The results at the other steps are 0.
        max_count: An upper bound M on the number of selected steps, or None for T × N.
    """
    shape, size = is_selected.shape, is_selected.size
    column = jax.tree.map(lambda x: x.reshape(size, 1, *x.shape[2:]), steps)
    (indices,) = jnp.nonzero(is_selected.ravel(), size=max_count or size, fill_value=size)
    selected = jax.tree.map(lambda x: x.take(indices, 0, mode="clip"), column)
    results = map_live_steps(selected, is_selected.sum(dtype=jnp.int32)[None])

    def scatter(values: Array) -> Array:
        zeros = jnp.zeros((size, *values.shape[1:]), values.dtype)
        return zeros.at[indices].set(values, mode="drop").reshape(shape + values.shape[2:])

    return jax.tree.map(scatter, results)
