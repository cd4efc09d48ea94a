"""The third primitive: a scan that makes one optimiser step for each minibatch.

`scan_minibatches` is the scan, whose iterations consist of kernels or of XLA's operations.
`run_minibatch_loops` turns whole such scans into one kernel, on a target that can do so.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxpg.core.types import Array, Params, PyTree
from jaxpg.execution.dispatch import MINIBATCH_LOOPS, dispatch
from jaxpg.execution.plan import Plan, get_builder
from jaxpg.execution.single_kernel import run_fused, trace_once
from jaxpg.execution.step_sum import compute_mean_gradient

MAX_UNROLLED_MINIBATCHES = 8


def scan_minibatches(
    plan: Plan,
    term: Callable,
    apply_gradient: Callable,
    carry: tuple[Params, PyTree],
    rows: PyTree,
    row_indices: Array,
) -> tuple[tuple[Params, PyTree], PyTree]:
    """Return the carry after a step on each of M minibatches, and their mean metrics, `[M]`.

    Args:
        plan: Decides the implementation.
        term: `term(params, row)` returns a float to differentiate, and a pytree of float metrics.
        apply_gradient: `apply_gradient(gradient, params, opt_state)` returns the next carry.
        carry: The parameters and the optimiser's state.
        rows: Arrays `[B, ...]`.
        row_indices: The rows of each minibatch, `[M, size]`.
    """
    minibatch_count, minibatch_size = row_indices.shape

    def take_rows(indices: Array) -> PyTree:
        return jax.tree.map(lambda x: x.take(indices, 0, mode="clip"), rows)

    def step(carry: tuple, row_term: Callable, minibatch: PyTree) -> tuple[tuple, PyTree]:
        gradient, metrics = compute_mean_gradient(plan, row_term, carry[0], minibatch)
        return run_fused(plan, partial(apply_gradient, gradient, *carry)), metrics

    if minibatch_size <= get_builder(plan).max_loop_rows:
        return jax.lax.scan(
            lambda carry, indices: step(carry, term, take_rows(indices)), carry, row_indices
        )

    # Each minibatch now takes separate launches, so the gradient's kernel also gathers the rows.
    @jax.jit
    def step_with_gather(carry: tuple, minibatch_index: Array) -> tuple[tuple, PyTree]:
        def gather_term(params: Params, position: Array) -> tuple:
            return term(params, take_rows(row_indices[minibatch_index, position]))

        return step(carry, gather_term, jnp.arange(minibatch_size))

    if minibatch_count > MAX_UNROLLED_MINIBATCHES:
        return jax.lax.scan(step_with_gather, carry, jnp.arange(minibatch_count))
    all_metrics = []
    for minibatch_index in range(minibatch_count):  # XLA's loop would double the launches.
        carry, metrics = step_with_gather(carry, jnp.int32(minibatch_index))
        all_metrics.append(metrics)
    return carry, jax.tree.map(lambda *values: jnp.stack(values), *all_metrics)


def run_minibatch_loops(plan: Plan, *loops: Callable[[], Any]) -> list[Any]:
    """Return the results of independent `loops` that consist of `scan_minibatches`.

    On a GPU, each is one thread block of the same launch if its minibatches are small enough.
    """
    if not get_builder(plan).has_loop_kernels:
        return [loop() for loop in loops]
    traced_loops = [trace_once(loop) for loop in loops]
    return dispatch(
        plan,
        MINIBATCH_LOOPS,
        lambda builder: builder.run_loops(traced_loops),
        lambda: [loop() for loop in traced_loops],
    )
