"""Control flow that stays conditional under `vmap`.

With a batched predicate, `cond` runs both branches and `while_loop` selects over its whole carry.
A predicate that is reduced over all batch elements stays unbatched, which avoids both.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxpg.compiler import sparse
from jaxpg.core.types import Array


@jax.custom_batching.custom_vmap
def any_across_batch(flags: Array) -> Array:
    """Return whether any of `flags` is set in any batch element, as an unbatched scalar."""
    return jnp.any(flags)


@any_across_batch.def_vmap
def _batch_any(axis_size: int, is_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_across_batch(flags), False


@jax.custom_batching.custom_vmap
def choose_majority(is_active: Array, flags: list[Array]) -> list[Array]:
    """Return the unbatched majority value of each of `flags`, with ties resolved to false.

    A batch element votes on a flag if it `is_active` and agrees with all earlier majorities.
    """
    majorities = []
    for flag in flags:
        majority = jnp.sum(is_active * jnp.where(flag, 1, -1), dtype=jnp.int32) > 0
        majorities.append(majority)
        is_active &= flag == majority
    return majorities


@choose_majority.def_vmap
def _batch_majority(axis_size: int, is_batched: list, *operands: Any) -> tuple[list, list]:
    def add_batch_axis(operand: Array, has_axis: bool) -> Array:
        return operand if has_axis else jnp.broadcast_to(operand, (axis_size, *operand.shape))

    majorities = choose_majority(*jax.tree.map(add_batch_axis, list(operands), is_batched))
    return majorities, [False] * len(majorities)


def map_sequentially[T](compute: Callable[[], T]) -> T:
    """Return `compute()`. Under `vmap`, the batch elements run unbatched, one after another."""
    closed_jaxpr, shapes = jax.make_jaxpr(compute, return_shape=True)()
    # A custom vmap rule sees only arguments, so the arrays that `compute` closes over become some.
    evaluate = partial(jax.core.eval_jaxpr, closed_jaxpr.jaxpr)
    # JAX's own derivative of a custom vmap fails when only the tangents are batched.
    mapped = jax.custom_jvp(jax.custom_batching.sequential_vmap(lambda inputs: evaluate(inputs)))
    mapped.defjvp(partial(jax.jvp, evaluate))
    return jax.tree.unflatten(jax.tree.structure(shapes), mapped(closed_jaxpr.consts))


def run_if[T](is_needed: Array, compute: Callable[[], T]) -> T:
    """Return `compute()` if `is_needed`, which should be unbatched, and otherwise zeros."""
    return sparse.compute_if(is_needed, compute)


def run_if_any[T](is_needed: Array, compute: Callable[[], T]) -> T:
    """Return `compute()` if `is_needed` in any batch element, and otherwise zeros at no cost."""
    return run_if(any_across_batch(is_needed), compute)


def select_tree[T](flag: Array, on_true: T, on_false: T) -> T:
    """Return `on_true` if the scalar `flag` is set, or else `on_false`, in the latter's dtypes."""
    return jax.tree.map(partial(jnp.where, flag), _cast_like(on_true, on_false), on_false)


def select_with_cond[T](flag: Array, on_true: T, on_false: T) -> T:
    """Return what `select_tree` does, for a costly `flag` that XLA would compile for each leaf."""
    on_true = _cast_like(on_true, on_false)
    return jax.lax.cond(flag, lambda: on_true, lambda: on_false)


def _cast_like[T](tree: T, reference: T) -> T:
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, reference)
