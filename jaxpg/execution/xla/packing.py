"""Live steps packed into blocks, so that XLA's work is proportional to the sum of the lengths.

A trajectory is cut into tiles of a few consecutive steps, and a block is a fixed number of tiles.
A block holds only whole trajectories, so cumulative sums along them need no second pass through
the network.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.core.types import Array, FloatLike, Params, PyTree
from jaxpg.execution import control_flow
from jaxpg.execution.plan import Plan, minimize_padding
from jaxpg.execution.steps import StepNetwork, take_steps
from jaxpg.execution.xla import rewrite

MAX_SEARCH_COMPARISONS = 2**16  # Up to here, comparing all pairs beats a binary search.


class PackedLayout(NamedTuple):
    """The `StepLayout` of one block: M tiles of L steps. Padding repeats a live step."""

    trajectory: Array  # [M]
    time: Array  # [M, L]
    is_live: Array  # [M, L]
    is_last: Array  # [M, L]
    lengths: Array  # [N], of all trajectories
    tiles_per_trajectory: int  # the maximum

    def take(self, values: PyTree) -> PyTree:
        """See `StepLayout`. `values` may have trailing axes."""
        return take_steps(values, self.lengths, self.time, self.trajectory[:, None])

    def broadcast(self, values: Array) -> Array:
        """See `StepLayout`."""
        return values[self.trajectory, None]

    def cumsum(
        self, values: Array, *, reverse: bool = False, decay: FloatLike | None = None
    ) -> Array:
        """See `StepLayout`."""
        return jax.vmap(lambda x: self._cumsum_tiles(self.mask(x), reverse, decay))(values)

    def add_steps(self, totals: Array, values: Array) -> Array:
        """See `StepLayout`."""
        live_values = self.mask(values).astype(totals.dtype)
        return totals.at[self.time, self.trajectory[:, None]].add(live_values, mode="drop")

    def add_last_steps(self, totals: Array, values: Array) -> Array:
        """See `StepLayout`."""
        last_values = jnp.where(self.is_last, values, 0).sum(1)
        return totals.at[self.trajectory].add(last_values.astype(totals.dtype))

    def mask(self, values: Array) -> Array:
        """Return `values`, `[M, L]`, with zeros in the padding."""
        return jnp.where(self.is_live, values, 0)

    def _cumsum_tiles(self, values: Array, reverse: bool, decay: FloatLike | None) -> Array:
        """Sum within each tile by a matrix product, and add the totals of the preceding tiles."""
        tile_count, tile_length = values.shape
        offset = jnp.arange(tile_length)
        triangle = jnp.tri(tile_length, dtype=values.dtype)
        if decay is not None:
            triangle *= decay ** jnp.abs(offset[:, None] - offset[None]).astype(values.dtype)
        within_tile = jnp.dot(values, triangle if reverse else triangle.T, precision="highest")

        tile_distance = jnp.arange(1, self.tiles_per_trajectory)
        other_tile = jnp.arange(tile_count)[None] + (1 if reverse else -1) * tile_distance[:, None]
        clipped_tile = jnp.clip(other_tile, 0, tile_count - 1)
        is_same_trajectory = self.trajectory[clipped_tile] == self.trajectory[None]
        tile_totals = within_tile[:, 0 if reverse else -1][clipped_tile]
        other_totals = jnp.where((clipped_tile == other_tile) & is_same_trajectory, tile_totals, 0)
        if decay is None:
            return within_tile + other_totals.sum(0)[:, None]
        distance = (
            tile_length * tile_distance[:, None] - (offset if reverse else offset[::-1])[None]
        )
        factors = decay ** distance.astype(values.dtype)
        return within_tile + jnp.dot(other_totals.T, factors, precision="highest")


def get_block_shape(plan: Plan, step_count: int, trajectory_count: int) -> tuple[int, int]:
    """Return M and L for stored steps of the shape `[step_count, trajectory_count]`."""
    tile_length = minimize_padding(step_count, max(plan.tile, math.isqrt(step_count)))
    max_trajectories = max(1, plan.gradient_steps // step_count)
    full_trajectories = minimize_padding(trajectory_count, max_trajectories)
    return full_trajectories * math.ceil(step_count / tile_length), tile_length


def fold_blocks[T](
    plan: Plan,
    accumulate: Callable[[T, PackedLayout], T],
    initial: T,
    step_count: int,
    lengths: Array,
) -> T:
    """Fold `accumulate(totals, block)` over blocks that hold each live step exactly once."""
    trajectory_count = len(lengths)
    tile_count, tile_length = get_block_shape(plan, step_count, trajectory_count)
    tiles_per_trajectory = math.ceil(step_count / tile_length)
    tile_offsets = jnp.arange(tile_count, dtype=jnp.int32)

    def create_block(trajectory: Array, tile_in_trajectory: Array, is_used: Array) -> PackedLayout:
        trajectory = jnp.where(is_used, trajectory, 0)
        time = tile_length * tile_in_trajectory[:, None] + jnp.arange(tile_length)[None]
        end = jnp.where(is_used, lengths[trajectory], 0)[:, None]
        is_live, is_last = time < end, time == end - 1
        return PackedLayout(trajectory, time, is_live, is_last, lengths, tiles_per_trajectory)

    # If one block holds all steps there is no loop, whose condition a GPU would send to the host.
    if tile_count == trajectory_count * tiles_per_trajectory:
        trajectory, tile_in_trajectory = jnp.divmod(tile_offsets, tiles_per_trajectory)
        block = create_block(trajectory, tile_in_trajectory, lengths[trajectory] > 0)
        return control_flow.select_tree(lengths.any(), accumulate(initial, block), initial)

    # The live tiles of all trajectories are numbered consecutively.
    tile_counts = (lengths + tile_length - 1) // tile_length
    end_tiles = jnp.cumsum(tile_counts)
    is_small = tile_count * trajectory_count <= MAX_SEARCH_COMPARISONS
    search_method = "compare_all" if is_small else "scan_unrolled"

    def has_tiles_left(carry: tuple[Array, T]) -> Array:
        return control_flow.any_across_batch(carry[0] < end_tiles[-1])

    def accumulate_next_block(carry: tuple[Array, T]) -> tuple[Array, T]:
        first_tile, totals = carry
        tile = first_tile + tile_offsets
        trajectory = jnp.searchsorted(end_tiles, tile, "right", method=search_method)
        trajectory = jnp.minimum(trajectory, trajectory_count - 1)
        end_tile = end_tiles[trajectory]
        is_used = (tile < end_tile) & (end_tile <= first_tile + tile_count)
        block = create_block(trajectory, tile - (end_tiles - tile_counts)[trajectory], is_used)
        return first_tile + is_used.sum(dtype=jnp.int32), accumulate(totals, block)

    return jax.lax.while_loop(has_tiles_left, accumulate_next_block, (jnp.int32(0), initial))[1]


def apply_network(
    plan: Plan, block: PackedLayout, network: StepNetwork, steps: PyTree, params: Params
) -> Array:
    """Return the values of `network` at the `steps` of `block`, `[M, L]`, with zero padding."""
    apply: Callable = network.apply_stateless
    if plan.rewrites:
        apply = rewrite.rewrite_function(apply, rewrite.LAYER_RULES)
    tiles = block.take(steps)
    if network.reads_trajectory:
        return block.mask(_apply_to_tiles(apply, params, block.trajectory, tiles))
    # With two leading axes, XLA would transpose the activations in the backward pass.
    rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tiles)
    return block.mask(jax.vmap(partial(apply, params, None))(rows).reshape(block.time.shape))


def _apply_to_tiles(apply: Callable, params: Params, trajectory: Array, tiles: PyTree) -> Array:
    """Return `apply(params, trajectory, step)` as `[M, L]`, with one `trajectory` for each tile."""

    def map_tiles(function: Callable) -> PyTree:
        return jax.vmap(jax.vmap(function, (None, 0)))(trajectory, tiles)

    def compute_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        # Inside the maps the tangent stays shared, so no gradient is formed for each tile.
        return map_tiles(lambda *inputs: jax.jvp(lambda x: apply(x, *inputs), primals, tangents))

    try:
        jax.eval_shape(compute_jvp, (params,), (params,))
    except TypeError:  # A network with a `custom_vjp` has no forward mode.
        return map_tiles(partial(apply, params))
    apply_to_all = jax.custom_jvp(lambda params: map_tiles(partial(apply, params)))
    apply_to_all.defjvp(compute_jvp)
    return apply_to_all(params)
