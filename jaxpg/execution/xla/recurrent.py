"""A network with memory on stored steps: a scan through time, over all trajectories at once."""

import math
from functools import partial

import jax
import jax.numpy as jnp

from jaxpg.core.types import Array, Params, PyTree
from jaxpg.execution import control_flow
from jaxpg.execution.plan import minimize_padding
from jaxpg.execution.steps import StepNetwork, compute_live_mask, count_steps, take_steps

# A backward pass keeps the activations of this many steps at a time, and recomputes the others.
# Intervals after the end of the longest trajectory are skipped.
CHECKPOINT_INTERVAL = 32


def apply_network(network: StepNetwork, steps: PyTree, lengths: Array, params: Params) -> Array:
    """Return the values of `network` as `[T, N]`, with zeros at the steps that are not live.

    Each is differentiable through the memory of all earlier steps of its trajectory.
    """
    step_count, trajectory_count = count_steps(steps), len(lengths)
    trajectories = jnp.arange(trajectory_count)
    interval_length = minimize_padding(step_count, CHECKPOINT_INTERVAL)
    interval_count = math.ceil(step_count / interval_length)
    intervals = jnp.arange(interval_count * interval_length).reshape(-1, interval_length)
    apply = jax.vmap(partial(network.apply, params))

    def step(memory: PyTree, time: Array) -> tuple[PyTree, Array]:
        inputs = take_steps(steps, lengths, jnp.full(trajectory_count, time), trajectories)
        values, next_memory = apply(trajectories, inputs, memory)
        # The memory of an ended trajectory is frozen, so that it cannot grow without bound.
        return jax.vmap(control_flow.select_tree)(time + 1 < lengths, next_memory, memory), values

    def scan_interval(memory: PyTree, times: Array) -> tuple[PyTree, Array]:
        scan = partial(jax.lax.scan, step, memory, times)
        return control_flow.run_if_any(times[0] < lengths, scan)

    memory = jax.tree.map(
        lambda x: jax.lax.broadcast(x, (trajectory_count,)), network.initial_memory
    )
    body = jax.checkpoint(scan_interval) if interval_count > 1 else scan_interval
    _, values = jax.lax.scan(body, memory, intervals)
    values = values.reshape(-1, trajectory_count)[:step_count]
    return jnp.where(compute_live_mask(step_count, lengths), values, 0)
