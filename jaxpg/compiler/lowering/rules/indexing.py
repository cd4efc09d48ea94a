"""Rules of the primitives whose indices each lane computes. No access leaves its array."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.dtypes import BOOL, INT
from jaxpg.compiler.lowering.emitter import Emitter, Value
from jaxpg.compiler.lowering.indices import SMALL_SIZE, MultiIndex, ravel_index
from jaxpg.compiler.lowering.interpreter import Operation, register_rule
from jaxpg.compiler.lowering.tensors import Tensor, check_unrollable

# The operator of `scalars.apply_binary` that combines an element with its update, if any.
SCATTER_OPERATORS = {
    "scatter": None,
    "scatter-add": "add",
    "scatter-sub": "sub",
    "scatter-mul": "mul",
    "scatter-min": "min",
    "scatter-max": "max",
}


class WindowAxes(NamedTuple):
    """The `dimension_numbers` of a gather or a scatter, which have the same layout.

    Each index vector addresses one window of the operand. The windowed array is the result of a
    gather, or the updates of a scatter.

    Attributes:
        window_axes: The axes of the windowed array that run within a window.
        collapsed_axes: The axes of the operand that the windowed array lacks.
        indexed_axes: The axis of the operand that each component of an index vector addresses.
        operand_batch_axes: The axes of the operand that are mapped together with the indices.
        index_batch_axes: The matching axes of the indices.
    """

    window_axes: Sequence[int]
    collapsed_axes: Sequence[int]
    indexed_axes: Sequence[int]
    operand_batch_axes: Sequence[int]
    index_batch_axes: Sequence[int]

    def is_in_window(self, operand_axis: int) -> bool:
        """Return whether `operand_axis` corresponds to one of the `window_axes`."""
        return operand_axis not in (*self.collapsed_axes, *self.operand_batch_axes)

    def locate_element(
        self, index: MultiIndex, indices: Tensor, operand_rank: int
    ) -> tuple[list[Value], MultiIndex]:
        """Return where the window of the windowed array's `index` starts, and the offset in it."""
        emitter = indices.emitter
        batch_index = tuple(i for axis, i in enumerate(index) if axis not in self.window_axes)
        starts = [emitter.make_constant(0, INT)] * operand_rank
        for component, axis in enumerate(self.indexed_axes):
            starts[axis] = indices[(*batch_index, component)]
        for axis, index_axis in zip(self.operand_batch_axes, self.index_batch_axes, strict=True):
            starts[axis] = emitter.broadcast_index(batch_index[index_axis])
        offsets = (index[axis] for axis in self.window_axes)
        return starts, tuple(
            next(offsets) if self.is_in_window(axis) else 0 for axis in range(operand_rank)
        )


def clamp_window(
    emitter: Emitter, starts: Sequence[Value], window_shape: Sequence[int], shape: Sequence[int]
) -> tuple[list[Value], Value]:
    """Return `starts` moved so that the window lies within `shape`, and whether it already did."""
    clamped_starts, is_inside = [], emitter.make_constant(True, BOOL)
    for start, window_size, size in zip(starts, window_shape, shape, strict=True):
        if start.dtype.itemsize != 4:
            start = scalars.convert(emitter, start, INT)
        minimum, maximum = (emitter.make_constant(x, start.dtype) for x in (0, size - window_size))
        clamped = scalars.clamp(emitter, minimum, start, maximum)
        is_unchanged = scalars.compare(emitter, "eq", clamped, start)
        is_inside = scalars.bitwise_and(emitter, is_inside, is_unchanged)
        clamped_starts.append(scalars.convert(emitter, clamped, INT))
    return clamped_starts, is_inside


def locate_gathered_element(
    op: Operation, x: Tensor, indices: Tensor, index: MultiIndex
) -> tuple[list[Value], MultiIndex, Value]:
    """Return for `index` of a gather's result: its window's start, its offset, and its validity."""
    axes = WindowAxes(*op.params["dimension_numbers"])
    starts, offsets = axes.locate_element(index, indices, x.rank)
    starts, is_inside = clamp_window(op.emitter, starts, op.params["slice_sizes"], x.shape)
    return starts, offsets, is_inside


def fill_out_of_range(op: Operation, element: Value, is_inside: Value) -> Value:
    """Return a gathered `element`, or the gather's `fill_value` where its mode asks for that."""
    if op.params["mode"] != GatherScatterMode.FILL_OR_DROP:
        return element
    fill_value = op.emitter.make_constant(op.params["fill_value"], element.dtype)
    return scalars.select(op.emitter, is_inside, element, fill_value)


def get_scatter_window(op: Operation, x: Tensor, updates: Tensor) -> tuple[WindowAxes, list[int]]:
    """Return the axes of a scatter of `updates` into `x`, and the shape of a window of `x`."""
    if op.name == "scatter" and op.params["update_jaxpr"] is not None:
        raise UnsupportedError("the operation scatter with a function")
    axes = WindowAxes(*op.params["dimension_numbers"])
    sizes = (updates.shape[axis] for axis in axes.window_axes)
    return axes, [next(sizes) if axes.is_in_window(axis) else 1 for axis in range(x.rank)]


def apply_update(op: Operation, element: Value, update: Value, is_hit: Value) -> Value:
    """Return `element`, replaced by or combined with `update` in the lanes of `is_hit`."""
    if name := SCATTER_OPERATORS.get(op.name):
        update = scalars.apply_binary(op.emitter, name, element, update)
    return scalars.select(op.emitter, is_hit, update, element)


@register_rule("dynamic_slice")
def _emit_dynamic_slice(op: Operation, x: Tensor, *starts: Tensor) -> Tensor:
    emitter = op.emitter
    flat_start, _ = _clamp_flat_window(emitter, [start[()] for start in starts], op.shape, x.shape)

    def gather_element(index: MultiIndex) -> Value:
        return x.gather(_add_offset(emitter, flat_start, index, x.shape))

    if x.buffer and flat_start.constant is None:  # such as one lane's row of large parameters
        return Tensor(emitter, op.shape, x.dtype, gather_element, is_lazy=True)
    if x.is_lazy or flat_start.constant is not None:
        return op.unroll_result(gather_element)
    start_counts = (size - window + 1 for size, window in zip(x.shape, op.shape, strict=True))
    possible_starts = list(np.ndindex(*start_counts))

    def select_element(index: MultiIndex) -> Value:
        result, *others = (x[tuple(map(operator.add, start, index))] for start in possible_starts)
        if len(possible_starts) > SMALL_SIZE and any(other != result for other in others):
            return gather_element(index)
        for start, other in zip(possible_starts[1:], others, strict=True):
            is_selected = scalars.is_equal(emitter, flat_start, _ravel_constant(start, x.shape))
            result = scalars.select(emitter, is_selected, other, result)
        return result

    return op.unroll_result(select_element)


@register_rule("dynamic_update_slice")
def _emit_dynamic_update_slice(op: Operation, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    emitter, elements = op.emitter, x.get_elements()
    start_values = [start[()] for start in starts]
    flat_start, _ = _clamp_flat_window(emitter, start_values, update.shape, x.shape)
    for offsets, value in zip(np.ndindex(*update.shape), update.get_elements(), strict=True):
        flat_index = _add_offset(emitter, flat_start, offsets, x.shape)
        _update_elements(op, elements, flat_index, value, emitter.make_constant(True, BOOL))
    return op.unroll_result(lambda index: elements[_ravel_constant(index, x.shape)])


@register_rule("gather")
def _emit_gather(op: Operation, x: Tensor, indices: Tensor) -> Tensor:
    emitter = op.emitter

    def compute_element(index: MultiIndex) -> Value:
        starts, offsets, is_inside = locate_gathered_element(op, x, indices, index)
        flat_index = _add_offset(emitter, _ravel_lanes(emitter, starts, x.shape), offsets, x.shape)
        return fill_out_of_range(op, x.gather(flat_index), is_inside)

    return op.unroll_result(compute_element)


@register_rule(*SCATTER_OPERATORS)
def emit_scatter(op: Operation, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Apply the `updates` sequentially to the unrolled elements of `x`."""
    emitter, (axes, window_shape) = op.emitter, get_scatter_window(op, x, updates)
    check_unrollable(emitter, updates.shape)
    elements = x.get_elements()
    for index in np.ndindex(*updates.shape):
        starts, offsets = axes.locate_element(index, indices, x.rank)
        flat_start, is_valid = _clamp_flat_window(emitter, starts, window_shape, x.shape)
        if op.params["mode"] == GatherScatterMode.CLIP:
            is_valid = emitter.make_constant(True, BOOL)
        flat_index = _add_offset(emitter, flat_start, offsets, x.shape)
        _update_elements(op, elements, flat_index, updates[index], is_valid)
    return op.unroll_result(lambda index: elements[_ravel_constant(index, x.shape)])


@register_rule("pad")
def emit_pad(op: Operation, x: Tensor, padding_value: Tensor) -> Tensor:
    """Surround and interleave the unrolled elements of `x` with the scalar `padding_value`."""

    def get_element(index: tuple[int, ...]) -> Value:
        source_index = []
        for i, size, (low, _, interior) in zip(
            index, x.shape, op.params["padding_config"], strict=True
        ):
            quotient, remainder = divmod(i - int(low), int(interior) + 1)
            if remainder or not 0 <= quotient < size:
                return padding_value[()]
            source_index.append(quotient)
        return x[tuple(source_index)]

    return op.unroll_result(get_element)


def _clamp_flat_window(
    emitter: Emitter, starts: Sequence[Value], window_shape: Sequence[int], shape: Sequence[int]
) -> tuple[Value, Value]:
    """Return the results of `clamp_window`, with the start as a flat index."""
    starts, is_inside = clamp_window(emitter, starts, window_shape, shape)
    return _ravel_lanes(emitter, starts, shape), is_inside


def _ravel_lanes(emitter: Emitter, index: Sequence[Value], shape: Sequence[int]) -> Value:
    """Return the flat form of each lane's `index` into `shape`."""
    flat_index = emitter.make_constant(0, INT)
    for axis_index, size in zip(index, shape, strict=True):
        flat_index = scalars.multiply(emitter, flat_index, emitter.make_constant(size, INT))
        flat_index = scalars.add(emitter, flat_index, axis_index)
    return flat_index


def _ravel_constant(index: tuple[int, ...], shape: Sequence[int]) -> int:
    return int(ravel_index(index, shape))  # type: ignore[arg-type]


def _add_offset(
    emitter: Emitter, flat_start: Value, offsets: MultiIndex, shape: Sequence[int]
) -> Value:
    """Return the flat index at `offsets` from `flat_start`, in an array of this `shape`."""
    return scalars.add(emitter, flat_start, emitter.broadcast_index(ravel_index(offsets, shape)))


def _update_elements(
    op: Operation, elements: list[Value], flat_index: Value, update: Value, is_valid: Value
) -> None:
    """Apply `update` to the one of `elements` at each lane's `flat_index`, where `is_valid`."""
    emitter, constant = op.emitter, flat_index.constant
    for candidate in range(len(elements)) if constant is None else [int(constant)]:
        is_addressed = scalars.is_equal(emitter, flat_index, candidate)
        is_hit = scalars.bitwise_and(emitter, is_valid, is_addressed)
        elements[candidate] = apply_update(op, elements[candidate], update, is_hit)
