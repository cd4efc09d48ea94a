"""Stored steps, `[T, N, ...]`, of which the first `lengths[n]` of trajectory `n` are live.

The elements at all other steps are arbitrary, and may be NaN.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxpg.compiler import KernelBuilder
from jaxpg.core.types import Array, FloatLike, Params, PyTree
from jaxpg.execution.plan import Plan


class StepNetwork(NamedTuple):
    """A differentiable scalar function of one step.

    Attributes:
        apply: `apply(params, trajectory, step, memory)` returns the scalar and the next memory.
        initial_memory: The memory before a trajectory's first step, or None if it has none.
        reads_trajectory: Whether `apply` reads the index `trajectory`, which may be None otherwise.
    """

    apply: Callable[[Params, Array | None, PyTree, PyTree], tuple[Array, PyTree]]
    initial_memory: PyTree = None
    reads_trajectory: bool = False

    def apply_stateless(self, params: Params, trajectory: Array | None, step: PyTree) -> Array:
        """Return the scalar of a network without memory."""
        return self.apply(params, trajectory, step, None)[0]


class StepLayout(Protocol):
    """An arrangement of the live steps of some whole trajectories in two axes, `[A, B]`."""

    @property
    def is_last(self) -> Array:
        """`[A, B]`, true at the last step of each trajectory."""

    def take(self, values: PyTree) -> PyTree:
        """Return `values`, `[T, N]`, in this layout."""

    def broadcast(self, values: Array) -> Array:
        """Return the element of `values`, `[N]`, for each step, broadcastable to `[A, B]`."""

    def cumsum(
        self, values: Array, *, reverse: bool = False, decay: FloatLike | None = None
    ) -> Array:
        """Sum the live `values`, `[K, A, B]`, along each trajectory.

        The result at step t is Σₕ decay^|h − t| valuesₕ over h ≤ t, or with `reverse` over h ≥ t.
        """

    def add_steps(self, totals: Array, values: Array) -> Array:
        """Add the live `values`, `[A, B]`, to their elements of `totals`, `[T, N]`."""

    def add_last_steps(self, totals: Array, values: Array) -> Array:
        """Add `values`, `[A, B]`, at each trajectory's last step to its one of `totals`, `[N]`."""


class DenseLayout(NamedTuple):
    """The `StepLayout` in which the steps stay as they are stored, `[T, N]`.

    `builder` is set if kernels process the steps. They never read one that is not live.
    """

    plan: Plan
    lengths: Array
    step_count: int
    builder: KernelBuilder | None = None

    @property
    def is_last(self) -> Array:
        """See `StepLayout`."""
        return compute_last_mask(self.step_count, self.lengths)

    def take(self, values: PyTree) -> PyTree:
        """See `StepLayout`."""
        return values if self.builder else jax.tree.map(self._mask, values)

    def broadcast(self, values: Array) -> Array:
        """See `StepLayout`."""
        return values[None]

    def cumsum(
        self, values: Array, *, reverse: bool = False, decay: FloatLike | None = None
    ) -> Array:
        """See `StepLayout`."""
        if self.builder and decay is None:
            return self.builder.cumsum_steps(values, self.lengths, reverse)
        cumsum = partial(discounted_cumsum, self.plan, reverse=reverse)
        return jax.vmap(lambda x: cumsum(self._mask(x), 1.0 if decay is None else decay))(values)

    def add_steps(self, totals: Array, values: Array) -> Array:
        """See `StepLayout`."""
        return totals + self._mask(values).astype(totals.dtype)

    def add_last_steps(self, totals: Array, values: Array) -> Array:
        """See `StepLayout`."""
        lengths = self.lengths
        last_values = take_steps(values, lengths, lengths - 1, jnp.arange(len(lengths)))
        return totals + jnp.where(lengths > 0, last_values, 0).astype(totals.dtype)

    def _mask(self, values: Array) -> Array:
        return jnp.where(compute_live_mask(self.step_count, self.lengths), values, 0)


def count_steps(steps: PyTree) -> int:
    """Return the size of the first axis of `steps`."""
    return len(jax.tree.leaves(steps)[0])


def compute_live_mask(step_count: int, lengths: Array) -> Array:
    """Return `[step_count, N]`, true at the first `lengths[n]` steps of each trajectory `n`."""
    return jnp.arange(step_count)[:, None] < lengths[None]


def compute_last_mask(step_count: int, lengths: Array) -> Array:
    """Return `[step_count, N]`, true at the last live step of each trajectory."""
    return jnp.arange(1, step_count + 1)[:, None] == lengths[None]


def take_steps(values: PyTree, lengths: Array, time: Array, trajectory: Array) -> PyTree:
    """Gather `values[time, trajectory]`, with a trajectory's last step for any later `time`.

    A network thus sees only live steps, so nothing after the end can make it return NaN.
    """
    trajectory = jnp.broadcast_to(trajectory, time.shape)
    time = jnp.clip(time, 0, jnp.maximum(lengths[trajectory] - 1, 0))
    flat_index = time * len(lengths) + trajectory

    def take_rows(array: Array) -> Array:
        rows = array.reshape(-1, *array.shape[2:])
        return rows.at[flat_index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(take_rows, values)


def discounted_cumsum(plan: Plan, terms: Array, decay: FloatLike, *, reverse: bool) -> Array:
    """Return yₜ = termsₜ + decayₜ yₜ₋₁ along the first axis, or with `reverse` from yₜ₊₁.

    `decay` is a scalar, or an array of the shape of `terms`.
    """

    def add_term(previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        term, factor = inputs
        total = term + factor * previous
        return total, total

    inputs = terms, jnp.broadcast_to(decay, terms.shape).astype(terms.dtype)
    zeros = jnp.zeros_like(terms[0])
    return jax.lax.scan(add_term, zeros, inputs, reverse=reverse, unroll=plan.cumsum_unroll)[1]
