"""Rules of the primitives that only move elements, to indices known at compile time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.emitter import Value
from jaxpg.compiler.lowering.indices import (
    SMALL_SIZE,
    MultiIndex,
    insert_axis,
    ravel_index,
    replace_axis,
    reverse_index,
    unravel_index,
)
from jaxpg.compiler.lowering.interpreter import Operation, register_rule
from jaxpg.compiler.lowering.tensors import MAX_UNROLLED_SIZE, Tensor


@register_rule("copy", "stop_gradient", "name", "random_clone", "reshard", "optimization_barrier")
def _emit_identity(op: Operation, *operands: Tensor) -> Sequence[Tensor]:
    return operands


@register_rule("iota")
def _emit_iota(op: Operation) -> Tensor:
    emitter, axis = op.emitter, op.params["dimension"]
    return op.make_result(
        lambda index: scalars.convert(emitter, emitter.broadcast_index(index[axis]), op.dtype)
    )


@register_rule("broadcast_in_dim")
def _emit_broadcast(op: Operation, x: Tensor) -> Tensor:
    axes = list(zip(x.shape, op.params["broadcast_dimensions"], strict=True))
    return _make_view(op, x, lambda index: (0 if size == 1 else index[axis] for size, axis in axes))


@register_rule("reshape", "squeeze")
def _emit_reshape(op: Operation, x: Tensor) -> Tensor:
    permutation = op.name == "reshape" and op.params["dimensions"]
    if x.buffer and not (permutation or x.buffer.padded_shape):
        return Tensor.from_buffer(op.shape, x.buffer)
    source_shape = [x.shape[axis] for axis in permutation] if permutation else x.shape
    keeps_long_axes = [n for n in op.shape if n != 1] == [n for n in source_shape if n != 1]

    def get_source_index(index: MultiIndex) -> Iterable:
        if keeps_long_axes and not permutation:  # Then no division is needed.
            long_axes = (i for i, size in zip(index, op.shape, strict=True) if size != 1)
            return (0 if size == 1 else next(long_axes) for size in source_shape)
        source_index = unravel_index(ravel_index(index, op.shape), source_shape)
        return unpermute_index(source_index, permutation) if permutation else source_index

    return _make_view(op, x, get_source_index)


@register_rule("transpose")
def _emit_transpose(op: Operation, x: Tensor) -> Tensor:
    permutation = tuple(op.params["permutation"])
    result = _make_view(op, x, lambda index: unpermute_index(index, permutation))
    if permutation == (1, 0):
        result.outer_products = [(right, left) for left, right in x.outer_products]
    return result


@register_rule("tile")
def _emit_tile(op: Operation, x: Tensor) -> Tensor:
    return _make_view(op, x, lambda index: (i % n for i, n in zip(index, x.shape, strict=True)))


@register_rule("rev")
def _emit_reverse(op: Operation, x: Tensor) -> Tensor:
    def get_source_index(index: MultiIndex) -> Iterable:
        for axis, axis_index in enumerate(index):
            is_reversed = axis in op.params["dimensions"]
            yield reverse_index(axis_index, x.shape[axis]) if is_reversed else axis_index

    return _make_view(op, x, get_source_index)


@register_rule("slice")
def _emit_slice(op: Operation, x: Tensor) -> Tensor:
    starts, strides = op.params["start_indices"], op.params["strides"] or [1] * x.rank

    def get_source_index(index: MultiIndex) -> Iterable:
        for axis_index, start, stride in zip(index, starts, strides, strict=True):
            yield int(start) + axis_index * int(stride)

    return _make_view(op, x, get_source_index)


@register_rule("split")
def _emit_split(op: Operation, x: Tensor) -> list[Tensor]:
    axis = op.params["axis"]
    starts = itertools.accumulate(map(int, op.params["sizes"][:-1]), initial=0)

    def make_slice(position: int, start: int) -> Tensor:
        return _make_view(
            op, x, lambda index: replace_axis(index, axis, index[axis] + start), position
        )

    return list(itertools.starmap(make_slice, enumerate(starts)))


@register_rule("unstack")
def _emit_unstack(op: Operation, x: Tensor) -> list[Tensor]:
    axis = op.params["axis"]

    def make_slice(position: int) -> Tensor:
        return _make_view(op, x, lambda index: insert_axis(index, axis, position), position)

    return list(map(make_slice, range(len(op.out_avals))))


@register_rule("concatenate", "stack")
def emit_concatenate(
    op: Operation,
    *operands: Tensor,
    iterate_indices: Callable[[Tensor], Iterable[MultiIndex]] = Tensor.iterate_indices,
) -> Tensor:
    """Join the `operands`. A large result is copied to memory, in loops from `iterate_indices`."""
    emitter, is_stack = op.emitter, op.name == "stack"
    axis = op.params["axis" if is_stack else "dimension"]

    def iterate_elements(iterate: Callable) -> Iterator[tuple[MultiIndex, Value]]:
        start = 0
        for operand in operands:
            for index in iterate(operand):
                if is_stack:
                    yield insert_axis(index, axis, start), operand[index]
                else:
                    yield replace_axis(index, axis, index[axis] + start), operand[index]
            start += 1 if is_stack else operand.shape[axis]

    has_large_lazy_operand = any(x.is_lazy and x.size > SMALL_SIZE for x in operands)
    is_large = has_large_lazy_operand or math.prod(op.shape) > MAX_UNROLLED_SIZE
    if emitter.is_sparse or not is_large:
        elements = dict(iterate_elements(lambda operand: np.ndindex(*operand.shape)))
        return op.unroll_result(elements.__getitem__)
    buffer = emitter.target.allocate_array(emitter, operands[0].dtype, op.shape)
    for index, value in iterate_elements(iterate_indices):
        buffer.store(buffer.ravel_index(index, op.shape), value)
    return Tensor.from_buffer(op.shape, buffer)


def unpermute_index(index: MultiIndex, axes: Sequence[int]) -> MultiIndex:
    """Return the index whose component at `axes[k]` is `index[k]`."""
    return tuple(index[axes.index(axis)] for axis in range(len(axes)))


def _make_view(
    op: Operation, x: Tensor, get_source_index: Callable[[MultiIndex], Iterable], position: int = 0
) -> Tensor:
    """Return the result at `position`, whose element at `index` is `x[get_source_index(index)]`."""
    return op.make_result(lambda index: x[tuple(get_source_index(index))], x, position=position)
