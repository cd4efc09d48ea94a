"""Maps and sums over steps `[T, N, ...]`, in tiles of which a thread block takes one at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from jaxpg.compiler.lowering.indices import find_divisor
from jaxpg.compiler.references import mask_rows
from jaxpg.compiler.sparse import compute_if
from jaxpg.compiler.targets.cuda.hardware import H100_MULTIPROCESSOR_COUNT
from jaxpg.compiler.targets.cuda.tasks import MAX_ELEMENTS, Task, run_tasks
from jaxpg.core.types import Array, Params, PyTree

# With two layers of 64, the activations of MAX_ROWS fill most of an H100's shared memory.
MIN_ROWS, MAX_ROWS, ROW_MULTIPLE = 32, 128, 8
MAX_SINGLE_BLOCK_ROWS = 512  # Up to here, one block sums all rows, and needs no second launch.
MAX_BLOCKS = H100_MULTIPROCESSOR_COUNT  # that share a sum, for each batch element
SUM_COLUMNS = 32  # that one block adds over the partial sums


class StepTiles(NamedTuple):
    """A division of arrays `[T, N, ...]` into tiles of `row_count` steps of one column."""

    step_count: int
    column_count: int
    row_count: int

    @classmethod
    def from_steps(cls, steps: PyTree, block_count: int) -> Self:
        """Return the smallest tiles of `steps` of which `block_count` blocks need only one each."""
        step_count, column_count = jax.tree.leaves(steps)[0].shape[:2]
        rows_per_block = 2 ** (step_count * column_count // block_count).bit_length()
        tiles_per_column = math.ceil(step_count / min(max(rows_per_block, MIN_ROWS), MAX_ROWS))
        row_count = ROW_MULTIPLE * math.ceil(step_count / tiles_per_column / ROW_MULTIPLE)
        return cls(step_count, column_count, row_count)

    @property
    def tile_count(self) -> int:
        """The number of tiles."""
        return self.column_count * math.ceil(self.step_count / self.row_count)

    def load_tile(
        self, index: Array, steps: PyTree, lengths: Array | None
    ) -> tuple[Array, PyTree, Array]:
        """Return the column of the tile at `index`, its steps `[row_count, ...]`, and their mask.

        The steps beyond `lengths`, `[N]`, repeat the last live one, so that they give no NaN. A
        tile with an `index` of `tile_count` or more has no live step.
        """
        tiles_per_column = jnp.int32(self.tile_count // self.column_count)
        column = jnp.minimum(jax.lax.div(index, tiles_per_column), self.column_count - 1)
        times = self.row_count * (index - column * tiles_per_column) + jnp.arange(self.row_count)
        length = self.step_count if lengths is None else lengths[column]
        length = jnp.minimum(length, self.step_count)
        nearest_live_times = jnp.clip(times, 0, jnp.maximum(length - 1, 0))

        def gather_rows(x: Array) -> Array:
            rows = x.at[nearest_live_times, column]
            return rows.get(mode="promise_in_bounds", wrap_negative_indices=False)

        return column, jax.tree.map(gather_rows, steps), times < length


def map_steps(
    function: Callable, steps: PyTree, lengths: Array | None, is_selected: Array | None = None
) -> PyTree:
    """Return `function(column, step)` as `[T, N, ...]`, with a block for each tile.

    A tile is skipped if it has no step within `lengths`, `[N]`, or in `is_selected`, `[T, N]`.
    """
    tiles = StepTiles.from_steps(steps, MAX_BLOCKS)

    def map_tile(index: Array) -> PyTree:
        column, (rows, mask), is_live = tiles.load_tile(index, (steps, is_selected), lengths)
        is_needed = (is_live if mask is None else mask).any()
        return compute_if(is_needed, lambda: jax.vmap(partial(function, column))(rows))

    def join_tiles(x: Array) -> Array:
        columns = x.reshape(tiles.column_count, -1, *x.shape[2:])
        return columns[:, : tiles.step_count].swapaxes(0, 1)

    (results,) = run_tasks([Task(map_tile, tiles.tile_count)])
    return jax.tree.map(join_tiles, results)


def sum_gradients(
    term: Callable, params: Params, steps: PyTree, lengths: Array | None, scale: float = 1.0
) -> tuple[Params, PyTree]:
    """Implement `KernelBuilder.sum_gradients`, with a partial sum for each block."""
    total_rows = math.prod(jax.tree.leaves(steps)[0].shape[:2])
    max_blocks = 1 if lengths is None and total_rows <= MAX_SINGLE_BLOCK_ROWS else MAX_BLOCKS
    tiles = StepTiles.from_steps(steps, max_blocks)
    tiles_per_block = math.ceil(tiles.tile_count / max_blocks)
    block_count = math.ceil(tiles.tile_count / tiles_per_block)
    needs_mask = (
        lengths is not None or total_rows != tiles.row_count * tiles_per_block * block_count
    )

    def sum_tile(index: Array) -> tuple[Params, PyTree]:
        column, rows, is_live = tiles.load_tile(index, steps, lengths)

        def sum_terms(params: Params) -> tuple[Array, PyTree]:
            terms = jax.vmap(partial(term, params, column))(rows)
            if needs_mask:
                terms = jax.tree.map(partial(mask_rows, is_live), terms)
            return jax.tree.map(lambda x: (scale * x).sum(0), terms)

        compute_sums = partial(jax.grad(sum_terms, has_aux=True), params)
        return compute_if(is_live.any(), compute_sums) if needs_mask else compute_sums()

    def sum_block(block_index: Array) -> tuple[Params, PyTree]:
        if tiles_per_block == 1:
            return sum_tile(block_index)
        jitted = jax.jit(sum_tile)
        zeros = jax.tree.map(jnp.zeros_like, jitted.eval_shape(block_index))

        def add_tile(iteration: Array, sums: PyTree) -> PyTree:
            return optax.tree.add(sums, jitted(block_index + block_count * iteration))

        return jax.lax.fori_loop(0, tiles_per_block, add_tile, zeros)

    (partial_sums,) = run_tasks([Task(sum_block, block_count)])
    return _add_partial_sums(partial_sums)


def _add_partial_sums(partial_sums: PyTree) -> PyTree:
    """Return the sums along the first axis, in a fixed order. Large ones share one launch."""
    arrays, structure = jax.tree.flatten(partial_sums)
    if optax.tree.size(arrays) <= MAX_ELEMENTS or len(arrays[0]) == 1:
        return jax.tree.map(lambda x: x.sum(0) if len(x) > 1 else x[0], partial_sums)

    def make_task(array: Array) -> Task:
        size = math.prod(array.shape[1:])
        column_count = find_divisor(size, SUM_COLUMNS)
        groups = array.reshape(len(array), size // column_count, column_count)
        return Task(lambda block_index: groups[:, block_index].sum(0), size // column_count)

    sums = iter(run_tasks([make_task(x) for x in arrays if x.size]))
    leaves = [next(sums).reshape(x.shape[1:]) if x.size else x[0] for x in arrays]
    return jax.tree.unflatten(structure, leaves)
