"""A batch of any size, as chunks that fit the cache or the memory, on one device or several."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core.types import Array, PyTree
from jaxpg.execution.plan import Plan, split_evenly

MESH_AXIS = "chunks"


def get_chunk_size(
    plan: Plan, devices: Sequence[jax.Device], count: int, trajectory_bytes: int, group_size: int
) -> int:
    """Return how many of `count` trajectories form a chunk: a multiple of `group_size`."""
    count_per_device = math.ceil(count / max(len(devices), 1))
    max_size = max(2, min(plan.chunk_size, plan.chunk_bytes // trajectory_bytes))
    group_count = math.ceil(count_per_device / group_size)
    return group_size * split_evenly(group_count, max(1, max_size // group_size))


def reduce_chunks(
    devices: Sequence[jax.Device],
    process_chunk: Callable[[Array, Array], tuple[PyTree, PyTree]],
    key_data: Array,
    count: int,
    chunk_size: int,
    *,
    in_log_space: bool = False,
) -> tuple[PyTree, PyTree]:
    """Process `count` trajectories in chunks, and combine the results.

    Args:
        devices: The devices over which the chunks are sharded, if any.
        process_chunk: `process_chunk(key_data, first_index)` returns totals, and arrays
            `[chunk_size]` or `[T, chunk_size, ...]`. Indices from `count` on are padding.
        key_data: The words of a PRNG key, which each device gets.
        count: The number of trajectories.
        chunk_size: The number of trajectories in each chunk.
        in_log_space: Whether the totals are logarithms, which are added by `logaddexp`.

    Returns:
        The sums of the totals, and the arrays as `[count]` or `[T, count, ...]`.
    """
    concatenate = partial(_concatenate_chunks, count)
    if chunk_size >= count:
        totals, arrays = process_chunk(key_data, jnp.int32(0))
        return totals, jax.tree.map(lambda x: concatenate(x[None]), arrays)
    add, zero = (jnp.logaddexp, -jnp.inf) if in_log_space else (jnp.add, 0)

    def add_across_devices(total: Array) -> Array:
        if in_log_space:
            return jax.nn.logsumexp(jax.lax.all_gather(total, MESH_AXIS), 0)
        return jax.lax.psum(total, MESH_AXIS)

    def scan_chunks(key_data: Array, first_indices: Array) -> tuple[PyTree, PyTree]:
        process = jax.jit(partial(process_chunk, key_data))  # Traced once, for both uses.

        def accumulate(totals: PyTree, first_index: Array) -> tuple[PyTree, PyTree]:
            chunk_totals, arrays = process(first_index)
            return jax.tree.map(add, totals, chunk_totals), arrays

        total_shapes, _ = process.eval_shape(first_indices[0])
        zeros = jax.tree.map(lambda x: jnp.full_like(x, zero), total_shapes)
        totals, arrays = jax.lax.scan(accumulate, zeros, first_indices)
        return (jax.tree.map(add_across_devices, totals) if devices else totals), arrays

    run: Callable = scan_chunks
    if devices:
        mesh = jax.sharding.Mesh(np.array(devices), (MESH_AXIS,))
        specs = jax.P(), jax.P(MESH_AXIS)
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    shard_count = max(len(devices), 1)
    chunk_count = shard_count * math.ceil(count / chunk_size / shard_count)
    totals, arrays = run(key_data, chunk_size * jnp.arange(chunk_count, dtype=jnp.int32))
    return totals, jax.tree.map(concatenate, arrays)


def _concatenate_chunks(count: int, chunks: Array) -> Array:
    """Return C chunks, `[C, N]` or `[C, T, N, ...]`, as `[count]` or `[T, count, ...]`."""
    axis = min(chunks.ndim - 2, 1)
    padded = jax.lax.collapse(jnp.moveaxis(chunks, 0, axis), axis, axis + 2)
    return jax.lax.slice_in_dim(padded, 0, count, axis=axis)
