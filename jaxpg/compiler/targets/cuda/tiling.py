"""Reductions and matrix products that the threads of a block compute together.

The result is viewed as a matrix, of which each thread accumulates one tile in registers. If there
are fewer tiles than threads, the terms are split too, and a second pass adds the partial results.
"""

import itertools
import math
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.dtypes import BOOL
from jaxpg.compiler.lowering.emitter import Emitter, Index, UniformIndex, Value, Variable
from jaxpg.compiler.lowering.indices import SMALL_SIZE, MultiIndex, find_divisor, unravel_index
from jaxpg.compiler.lowering.reductions import Reduction
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.compiler.targets.cuda.hardware import SCHEDULER_COUNT, VECTOR_LOAD_SIZE, WARP_SIZE
from jaxpg.compiler.targets.cuda.phases import get_block, parallel_loop, prioritize_buffer

MAX_TILE_SIDE, MAX_TILE_SIZE = 8, 32
# An iteration has about this many terms, so that its loads overlap, and at most this many for
# each element of the tile.
ITERATION_TERMS, MAX_ELEMENT_TERMS = 128, 32
# Estimated times in multiply-adds: of a load, and of a barrier with the phase after it.
LOAD_COST, PHASE_COST = 1.5, 100


class Tiling(NamedTuple):
    """The shape of a thread's tile, and the number of threads among which its terms are split."""

    height: int
    width: int
    split_count: int


def reduce_in_tiles(emitter: Emitter, reduction: Reduction) -> Tensor:
    """Implement `Target.emit_reduction` for a thread block."""
    shape, thread_count = reduction.shape, get_block(emitter).thread_count
    height, width = math.prod(shape[:-1]), math.prod(shape[-1:])
    tiling = choose_tiling(height, width, reduction.term_count, reduction.is_product, thread_count)
    row_tiles, column_tiles = math.ceil(height / tiling.height), math.ceil(width / tiling.width)
    partial_shape = (tiling.split_count, *shape)
    partials = emitter.target.allocate_array(emitter, reduction.identity.dtype, partial_shape)
    prioritize_buffer(partials)
    *_, has_strided_rows, has_strided_columns = False, False, *reduction.is_strided
    # If threads t and t + 1 share columns, and t and t + 2 rows, their loads take half the time.
    pair_size = find_divisor(row_tiles, 2 if reduction.is_product else 1)
    task_shape = tiling.split_count, row_tiles // pair_size, column_tiles, pair_size
    with parallel_loop(emitter, math.prod(task_shape)) as task:
        split, row_pair, column_tile, pair_offset = unravel_index(task, task_shape)
        split = 0 if tiling.split_count == 1 else split
        row_tile = row_pair * pair_size + pair_offset
        rows = _get_tile_indices(row_tile, tiling.height, height, has_strided_rows)
        columns = _get_tile_indices(column_tile, tiling.width, width, has_strided_columns)
        indices = [
            (*unravel_index(row, shape[:-1]), column)[: len(shape)]
            for row in rows
            for column in columns
        ]
        totals = _accumulate_tile(emitter, reduction, indices, split, tiling.split_count)
        flat_indices = [partials.ravel_index((split, *index), partial_shape) for index in indices]
        partials.store_all(list(zip(flat_indices, totals, strict=True)))
    first_partial = Tensor.from_buffer(shape, partials.get_row(0, shape))
    if tiling.split_count == 1:
        return first_partial
    return _combine_partials(emitter, reduction, Tensor.from_buffer(partial_shape, partials))


@cache
def choose_tiling(
    height: int, width: int, term_count: int, is_product: bool, thread_count: int
) -> Tiling:
    """Return the tiling with the lowest estimated time, for a result `[height, width]`."""
    scheduler_count = min(SCHEDULER_COUNT, math.ceil(thread_count / WARP_SIZE))
    group_size, result_size = _get_group_size(term_count), height * width
    group_count = term_count // group_size

    def count_tasks(tiling: Tiling) -> int:
        tile_count = math.ceil(height / tiling.height) * math.ceil(width / tiling.width)
        return tile_count * tiling.split_count

    def estimate_time(tiling: Tiling) -> float:
        tile_size, task_count = tiling.height * tiling.width, count_tasks(tiling)
        load_count = tiling.height + tiling.width if is_product else tile_size
        task_terms = math.ceil(group_count / tiling.split_count) * group_size
        # A scheduler issues for its warps sequentially, and each pass of the block also stalls.
        pass_count = math.ceil(task_count / WARP_SIZE / scheduler_count)
        pass_count += math.ceil(task_count / thread_count)
        time = pass_count * (task_terms * (tile_size + LOAD_COST * load_count) + 4 * tile_size)
        if tiling.split_count == 1:
            return time
        partial_count = tiling.split_count * result_size
        is_unrolled = tiling.split_count <= _get_max_unrolled_splits(result_size)
        if is_unrolled and result_size <= SMALL_SIZE:  # Every thread adds all partial results.
            return time + 2 * LOAD_COST * partial_count
        load_time = 4 * LOAD_COST * partial_count / WARP_SIZE / scheduler_count
        return time + load_time + (0 if is_unrolled else PHASE_COST)

    heights, widths = (
        {side for side in (1, 2, 4, 8, size) if side <= min(size, MAX_TILE_SIDE)}
        for size in (height, width)
    )
    max_split_count = max(1, min(group_count, term_count // 2, thread_count))
    split_counts = [
        n for n in range(1, max_split_count + 1) if n.bit_count() == 1 or group_count % n == 0
    ]
    candidates = (
        tiling
        for tiling in itertools.starmap(Tiling, itertools.product(heights, widths, split_counts))
        if tiling.height * tiling.width <= MAX_TILE_SIZE
        and (tiling.split_count == 1 or count_tasks(tiling) <= thread_count)
    )
    return min(candidates, key=lambda tiling: (estimate_time(tiling), tiling))


def _accumulate_tile(
    emitter: Emitter,
    reduction: Reduction,
    indices: list[MultiIndex],
    split: Index,
    split_count: int,
) -> list[Value]:
    """Return at each of `indices` the combination of every `split_count`-th group of terms."""
    group_size = _get_group_size(reduction.term_count)
    group_count = reduction.term_count // group_size
    step_count = math.ceil(group_count / split_count)
    element_terms = min(MAX_ELEMENT_TERMS, ITERATION_TERMS // len(indices))
    unroll_count = find_divisor(step_count, element_terms // group_size)
    accumulators = [Variable(emitter, reduction.identity) for _ in indices]
    with emitter.for_loop(step_count // unroll_count) as iteration:
        totals = [accumulator.load() for accumulator in accumulators]
        for step in range(unroll_count):
            group = (iteration * unroll_count + step) * split_count + split
            is_valid = emitter.make_constant(True, BOOL)
            if group_count % split_count:
                is_valid = emitter.broadcast_condition(group.is_below(group_count))
                group = group.limit_to(group_count - 1)
            for offset, element in np.ndindex(group_size, len(indices)):
                term_index = unravel_index(group * group_size + offset, reduction.term_shape)
                term = reduction.compute_term(indices[element], term_index)
                total = reduction.combine(totals[element], term)
                totals[element] = scalars.select(emitter, is_valid, total, totals[element])
        for accumulator, total in zip(accumulators, totals, strict=True):
            accumulator.store(total)
    return [accumulator.load() for accumulator in accumulators]


def _combine_partials(emitter: Emitter, reduction: Reduction, partials: Tensor) -> Tensor:
    """Return the result of `reduction` from its `partials`, `[split_count, *reduction.shape]`."""
    shape, split_count = reduction.shape, partials.shape[0]
    if split_count > _get_max_unrolled_splits(math.prod(shape)):
        second_pass = reduction._replace(
            term_shape=(split_count,),
            compute_term=lambda index, split: partials[(*split, *index)],
            is_strided=[False] * len(shape),
            is_product=False,
        )
        return reduce_in_tiles(emitter, second_pass)

    def compute_element(index: MultiIndex) -> Value:
        values = [partials[(split, *index)] for split in range(split_count)]
        chain_count = min(VECTOR_LOAD_SIZE, split_count)
        chains = (values[start::VECTOR_LOAD_SIZE] for start in range(chain_count))
        return reduce(reduction.combine, (reduce(reduction.combine, chain) for chain in chains))

    return Tensor.from_function(emitter, shape, partials.dtype, compute_element, partials)


def _get_tile_indices(tile: Index, side: int, size: int, is_strided: bool) -> list[Index]:
    """Return the `side` indices of a `tile` along an axis. Those beyond `size` repeat the last.

    They are consecutive where that gives vector loads, and otherwise interleaved with those of
    other tiles, so that adjacent threads read from different banks.
    """
    tile_count = math.ceil(size / side)
    if tile_count == 1:
        return list(range(size))
    assert isinstance(tile, UniformIndex)
    group_size = 1 if is_strided else find_divisor(side, VECTOR_LOAD_SIZE)
    offsets = (k // group_size * group_size * tile_count + k % group_size for k in range(side))
    indices = [tile * group_size + offset for offset in offsets]
    return [index.limit_to(size - 1) for index in indices] if size % side else indices


def _get_group_size(term_count: int) -> int:
    """Return how many consecutive terms a thread takes at a time."""
    return math.gcd(term_count, VECTOR_LOAD_SIZE)


def _get_max_unrolled_splits(result_size: int) -> int:
    """Return how many partial results are added without a phase of their own."""
    return max(SMALL_SIZE, WARP_SIZE // result_size)
