"""The first primitive: a scan for each of N trajectories, each of which may end early.

A kernel runs each scan to its own end. XLA advances all scans together: in blocks of steps until
all have ended, or, as the reference, in one `vmap` of a `scan` of full length.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.compiler import KernelBuilder, UnsupportedError
from jaxpg.core.prng import unwrap_keys, wrap_keys
from jaxpg.core.resources import count_bytes
from jaxpg.core.types import Array, Params, PyTree
from jaxpg.execution import control_flow
from jaxpg.execution.dispatch import ROLLOUTS, dispatch
from jaxpg.execution.plan import Plan, minimize_padding
from jaxpg.execution.xla import rewrite

# If all scans end within the first 1 / PREFIX_DIVISOR of the steps, only that prefix is consumed.
PREFIX_DIVISOR = 16
MAX_PARAMETER_BYTES = 2**20  # Larger networks leave the cache, where XLA's matrix products win.


class PerTrajectory(NamedTuple):
    """Parameters that differ between trajectories: `get_params(index)` returns those of one."""

    get_params: Callable[[Array], Params]

    @classmethod
    def from_stacked(cls, stacked: Params) -> "PerTrajectory":
        """Return the parameters that are stacked along the first axis of each leaf."""
        return cls(lambda index: jax.tree.map(lambda leaf: leaf[index], stacked))

    def shift(self, first_index: Array) -> "PerTrajectory":
        """Return the same parameters, with trajectory `first_index` renumbered as 0."""
        return PerTrajectory(lambda index: self.get_params(first_index + index))


def select_params(params: Params | PerTrajectory, index: Array) -> Params:
    """Return the parameters of trajectory `index`."""
    return params.get_params(index) if isinstance(params, PerTrajectory) else params


class Recurrence(NamedTuple):
    """The scan of one trajectory. A step is split in three, so that XLA can treat each part best.

    Attributes:
        init: `init(index, start)` returns the first carry.
        apply_network: `apply_network(params, carry)` returns the outputs of the network.
        draw_inputs: `draw_inputs(index, time)` returns the inputs that no carry affects.
        step: `step(carry, outputs, inputs)` returns the next carry and a record.
        get_progress: `get_progress(carry)` returns whether the scan continues, and its length.
        freeze: `freeze(carry, next_carry)` returns a carry on which `step` is safe even if the
            scan has ended, since XLA cannot skip one scan of a batch. None if no scan ends early.
        record_shapes: The shapes and dtypes of one record.
    """

    init: Callable[[Array, PyTree], PyTree]
    apply_network: Callable[[Params, PyTree], PyTree]
    draw_inputs: Callable[[Array, Array], PyTree]
    step: Callable[[Any, Any, Any], tuple[PyTree, PyTree]]
    get_progress: Callable[[PyTree], tuple[Array, Array]]
    freeze: Callable[[PyTree, PyTree], PyTree] | None
    record_shapes: PyTree

    def advance(
        self, params: Params, index: Array, time: Array, carry: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Return the next carry and the record of step `time` of trajectory `index`."""
        outputs = self.apply_network(params, carry)
        return self.step(carry, outputs, self.draw_inputs(index, time))


def scan_trajectories[T](
    plan: Plan,
    recurrence: Recurrence,
    params: Params | PerTrajectory,
    indices: Array,
    starts: PyTree,
    step_count: int,
    consume: Callable[[PyTree, PyTree], T],
    *,
    allows_prefix: bool = False,
) -> T:
    """Run `recurrence` for each trajectory, and return `consume(final carries, records)`.

    The records are `[T, N, ...]`, and arbitrary after the end of a scan. T may exceed `step_count`.

    Args:
        plan: Decides the implementation.
        recurrence: The scan of one trajectory.
        params: Those of the network.
        indices: The index of each trajectory, `[N]`.
        starts: The second argument of `recurrence.init` for each trajectory, `[N, ...]`.
        step_count: The maximum length of a scan.
        consume: Takes the results. It is a callback because their T may depend on the data.
        allows_prefix: Whether T may be below `step_count` if it covers all scans.
    """
    scan = _Scan(plan, recurrence, params, indices, starts, step_count)
    prefix_length = scan.get_prefix_length() if allows_prefix else None

    # Both return a continuation, so that the choices within `consume` are made outside this one.
    def run_kernel(builder: KernelBuilder) -> Callable[[], T]:
        carries, records = scan.run_kernel(builder)
        return partial(scan.consume_shortest, consume, carries, records, prefix_length)

    def run_xla() -> Callable[[], T]:
        if plan.rewrites and recurrence.freeze is not None:
            return partial(scan.run_blocks, consume, prefix_length)
        return partial(consume, *scan.run_reference())

    return dispatch(plan, ROLLOUTS, run_kernel, run_xla)()


def get_block_length(plan: Plan, step_count: int, step_bytes: int) -> int:
    """Return the number of steps in a block, such that the last one barely passes `step_count`.

    `step_bytes` is the size of one step's records of all trajectories.
    """
    max_length = max(4, plan.unroll, min(plan.block, plan.block_bytes // step_bytes))
    iterations = minimize_padding(math.ceil(step_count / plan.unroll), max_length // plan.unroll)
    return min(step_count, plan.unroll * iterations)


class _BlockState(NamedTuple):
    """XLA's scans between two blocks."""

    time: Array
    carries: PyTree  # [N, ...]
    records: PyTree  # [T, N, ...]


class _Scan(NamedTuple):
    """The arguments of `scan_trajectories`, and its implementations."""

    plan: Plan
    recurrence: Recurrence
    params: Params | PerTrajectory
    indices: Array
    starts: PyTree
    step_count: int

    @property
    def step_bytes(self) -> int:
        """The size of one step's records of all trajectories."""
        return len(self.indices) * count_bytes(self.recurrence.record_shapes)

    @property
    def block_length(self) -> int:
        """The number of steps in one of XLA's blocks."""
        return get_block_length(self.plan, self.step_count, self.step_bytes)

    def get_prefix_length(self) -> int | None:
        """Return the length of the prefix that short scans use, or None if the records are small.

        One pass over large records costs more than short scans do.
        """
        has_many_blocks = self.step_count >= PREFIX_DIVISOR * self.block_length
        is_large = self.step_count * self.step_bytes > self.plan.short_bytes
        return self.step_count // PREFIX_DIVISOR if has_many_blocks and is_large else None

    @jax.named_scope("rollout")
    def run_kernel(self, builder: KernelBuilder) -> tuple[PyTree, PyTree]:
        """Return the final carries and the records from one kernel."""
        size = count_bytes(jax.eval_shape(partial(select_params, self.params), jnp.int32(0)))
        if size > MAX_PARAMETER_BYTES:
            raise UnsupportedError(
                f"a network of size {size:,} bytes, above {MAX_PARAMETER_BYTES:,}"
            )

        def step(item: tuple, time: Array, carry: PyTree) -> tuple[Array, PyTree, PyTree]:
            index, _ = item
            params = select_params(self.params, index)
            carry, record = self.recurrence.advance(params, index, time, carry)
            is_active, _ = self.recurrence.get_progress(carry)
            return is_active, carry, record

        items = self.indices, self.starts
        init = self.recurrence.init
        return builder.scan_items(lambda item: init(*item), step, items, self.step_count)

    def consume_shortest[T](
        self,
        consume: Callable[[PyTree, PyTree], T],
        carries: PyTree,
        records: PyTree,
        prefix_length: int | None,
    ) -> T:
        """Call `consume`, on only the first `prefix_length` records if no scan is longer."""
        consume_all = partial(consume, carries, records)
        if prefix_length is None:
            return consume_all()
        prefix = jax.tree.map(lambda x: x[:prefix_length], records)
        _, lengths = self.recurrence.get_progress(carries)
        is_longer = lengths.max() > prefix_length
        return _run_either(is_longer, consume_all, partial(consume, carries, prefix))

    def run_reference(self) -> tuple[PyTree, PyTree]:
        """Return the final carries and the records from a `vmap` of a `scan`."""
        recurrence, times = self.recurrence, jnp.arange(self.step_count, dtype=jnp.int32)

        def scan_trajectory(index: Array, start: PyTree) -> tuple[PyTree, PyTree]:
            params = select_params(self.params, index)

            def step(carry: PyTree, time: Array) -> tuple[PyTree, PyTree]:
                next_carry, record = recurrence.advance(params, index, time, carry)
                if recurrence.freeze is not None:
                    next_carry = recurrence.freeze(carry, next_carry)
                return next_carry, record

            return jax.lax.scan(step, recurrence.init(index, start), times)

        return jax.vmap(scan_trajectory, out_axes=(0, 1))(self.indices, self.starts)

    def run_blocks[T](self, consume: Callable[[PyTree, PyTree], T], prefix_length: int | None) -> T:
        """Advance in blocks until all scans have ended, and return the result of `consume`."""
        apply_network = rewrite.rewrite_function(self.recurrence.apply_network, rewrite.LAYER_RULES)
        if isinstance(self.params, PerTrajectory):
            params = jax.vmap(self.params.get_params)(self.indices)
            apply_networks = partial(jax.vmap(apply_network), params)
        else:
            apply_networks = jax.vmap(partial(apply_network, self.params))
        no_records = jax.tree.map(
            lambda x: jnp.zeros((0, len(self.indices), *x.shape), x.dtype),
            self.recurrence.record_shapes,
        )
        carries = jax.vmap(self.recurrence.init)(self.indices, self.starts)
        initial = _BlockState(jnp.int32(0), carries, no_records)

        def finish(state: _BlockState) -> T:
            final = self._advance_until(self.step_count, apply_networks, state)
            return consume(final.carries, final.records)

        if prefix_length is None:
            return finish(initial)
        prefix = self._advance_until(prefix_length, apply_networks, initial)
        is_active, _ = self.recurrence.get_progress(prefix.carries)
        consume_prefix = partial(consume, prefix.carries, prefix.records)
        return _run_either(is_active.any(), partial(finish, prefix), consume_prefix)

    @jax.named_scope("rollout")
    def _advance_until(
        self, end_time: int, apply_networks: Callable, state: _BlockState
    ) -> _BlockState:
        """Run whole blocks up to `end_time`, or until no scan is active."""
        capacity = self.block_length * math.ceil(end_time / self.block_length)

        def pad_to_capacity(records: Array) -> Array:
            return jnp.pad(records, [(0, capacity - len(records))] + [(0, 0)] * (records.ndim - 1))

        def is_unfinished(state: _BlockState) -> Array:
            is_active, _ = self.recurrence.get_progress(state.carries)
            return (state.time < end_time) & control_flow.any_across_batch(is_active)

        state = state._replace(records=jax.tree.map(pad_to_capacity, state.records))
        return jax.lax.while_loop(is_unfinished, partial(self._run_block, apply_networks), state)

    def _run_block(self, apply_networks: Callable, state: _BlockState) -> _BlockState:
        """Make `block_length` steps, whose inputs are all drawn at once."""
        recurrence, freeze = self.recurrence, self.recurrence.freeze
        assert freeze is not None

        def step(carries: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            outputs = apply_networks(carries)
            next_carries, records = jax.vmap(recurrence.step)(carries, outputs, inputs)
            # On a CPU, XLA would otherwise compute the step again within each select of `freeze`.
            arrays = jax.lax.platform_dependent(
                unwrap_keys(next_carries), cpu=jax.lax.optimization_barrier, default=lambda x: x
            )
            return jax.vmap(freeze)(carries, wrap_keys(arrays, next_carries)), records

        times = state.time + jnp.arange(self.block_length, dtype=jnp.int32)
        draw_inputs = jax.vmap(jax.vmap(recurrence.draw_inputs, (0, None)), (None, 0))
        inputs = draw_inputs(self.indices, times)
        carries, records = jax.lax.scan(step, state.carries, inputs, unroll=self.plan.unroll)
        store = partial(jax.lax.dynamic_update_slice_in_dim, start_index=state.time, axis=0)
        all_records = jax.tree.map(store, state.records, records)
        return _BlockState(state.time + self.block_length, carries, all_records)


def _run_either[T](flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Return the result that `flag` selects. A function runs only if a batch element needs it."""
    return control_flow.select_tree(
        flag, control_flow.run_if_any(flag, if_true), control_flow.run_if_any(~flag, if_false)
    )
