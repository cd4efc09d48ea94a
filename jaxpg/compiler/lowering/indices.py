"""Arithmetic on the indices of array elements, and loops over them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from jaxpg.compiler.lowering.emitter import Emitter, Index

MultiIndex = tuple[Index, ...]  # one index for each axis
SMALL_SIZE = 8  # Arrays up to this size are always unrolled.


def ravel_index(index: MultiIndex, shape: Sequence[int]) -> Index:
    """Return the flat, row-major form of an `index` into `shape`."""
    flat_index: Index = 0
    for axis_index, size in zip(index, shape, strict=True):
        flat_index = flat_index * size + axis_index
    return flat_index


def unravel_index(flat_index: Index, shape: Sequence[int]) -> MultiIndex:
    """Invert `ravel_index`."""
    inner_indices: list[Index] = []
    for size in reversed(shape[1:]):
        flat_index, inner_indices = flat_index // size, [flat_index % size, *inner_indices]
    return (flat_index, *inner_indices) if shape else ()


def replace_axis(index: MultiIndex, axis: int, axis_index: Index) -> MultiIndex:
    """Return `index` with `axis_index` in place of its component at `axis`."""
    return (*index[:axis], axis_index, *index[axis + 1 :])


def insert_axis(index: MultiIndex, axis: int, axis_index: Index) -> MultiIndex:
    """Return `index` with `axis_index` as a new component at `axis`."""
    return (*index[:axis], axis_index, *index[axis:])


def reverse_index(index: Index, size: int) -> Index:
    """Return the index that lies `index` elements before the end of an axis of this `size`."""
    return index * -1 + (size - 1)


def find_divisor(number: int, maximum: int) -> int:
    """Return the largest divisor of `number` that is at most `maximum`, or 1."""
    return next(divisor for divisor in range(max(maximum, 1), 0, -1) if number % divisor == 0)


def iterate_indices(emitter: Emitter, shape: Sequence[int]) -> Iterator[MultiIndex]:
    """Yield each index of a small `shape`, or one run-time index from inside the target's loops."""
    if math.prod(shape) <= SMALL_SIZE:
        yield from np.ndindex(*shape)
        return
    with emitter.target.loop_over_elements(emitter, shape) as index:
        yield index


@contextmanager
def loop_over_axes(emitter: Emitter, shape: Sequence[int]) -> Iterator[MultiIndex]:
    """Emit a nested loop for each axis of `shape` whose size is not 1, and yield their indices."""
    with ExitStack() as loops:
        yield tuple(
            0 if size == 1 else loops.enter_context(emitter.for_loop(size)) for size in shape
        )
