"""The rules that differ in a thread block, where a large array is lazy or in shared memory.

Each falls back on the common rule for the cases that it does not improve.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.lax import GatherScatterMode

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.jaxprs import KERNEL_PRIMITIVE
from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.control_flow import Carry, if_any_lane
from jaxpg.compiler.lowering.dtypes import BOOL, FLOAT, INT
from jaxpg.compiler.lowering.emitter import Emitter, Index, Value, Variable
from jaxpg.compiler.lowering.indices import (
    SMALL_SIZE,
    MultiIndex,
    find_divisor,
    replace_axis,
    reverse_index,
    unravel_index,
)
from jaxpg.compiler.lowering.interpreter import Operation, emit_jaxpr, register_rule
from jaxpg.compiler.lowering.reductions import ACCUMULATOR_COUNT, make_identity
from jaxpg.compiler.lowering.rules import control, indexing, movement, random, reduction, routines
from jaxpg.compiler.lowering.tensors import MATERIALIZE_COST, MAX_STATE_SIZE, Tensor
from jaxpg.compiler.targets.cuda.jacobi import diagonalize
from jaxpg.compiler.targets.cuda.phases import distribute_elements, parallel_loop

BLOCK_RULES: dict[str, Callable] = {}
register_block_rule = partial(register_rule, table=BLOCK_RULES)

MAX_STAGED_SIZE = 2**12  # of a scanned array that is copied to shared memory
MAX_SCATTER_WINDOWS = 16  # that each element of a large array has to search
MAX_EIGH_SIDE = 128


def rewrite_equations(equations: Sequence[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """Implement `Target.rewrite_equations` for a thread block."""
    products = {id(x.outvars[0]): x for x in equations if x.primitive.name == "dot_general"}

    def rewrite(equation: core.JaxprEqn) -> core.JaxprEqn:
        if equation.primitive.name == "custom_vmap_call":  # A block sees no `vmap`.
            params = {"jaxpr": equation.params["call"]}
            return equation.replace(primitive=core.primitives.jit_p, params=params)
        if equation.primitive.name == "transpose" and id(equation.invars[0]) in products:
            return _fold_transpose(equation, products[id(equation.invars[0])])
        return equation

    return list(map(rewrite, equations))


def _fold_transpose(transpose: core.JaxprEqn, product: Any) -> core.JaxprEqn:
    """Replace (AB)ᵀ by BᵀAᵀ, as in a layer's gradient. Reading a column has bank conflicts."""
    summed_axes, batch_axes = product.params["dimension_numbers"]
    free_ranks = {x.aval.ndim - len(summed_axes[0]) for x in product.invars}
    if any(batch_axes) or free_ranks != {1} or tuple(transpose.params["permutation"]) != (1, 0):
        return transpose
    params = product.params | {"dimension_numbers": (summed_axes[::-1], batch_axes)}
    return product.replace(invars=product.invars[::-1], outvars=transpose.outvars, params=params)


# Movement, reductions and random bits


@register_block_rule("concatenate", "stack")
def _emit_concatenate(op: Operation, *operands: Tensor) -> Tensor:
    return movement.emit_concatenate(
        op,
        *operands,
        iterate_indices=lambda x: itertools.chain.from_iterable(distribute_elements(x)),
    )


@register_block_rule(*reduction.REDUCTION_OPERATORS)
def _emit_reduce(op: Operation, x: Tensor) -> Tensor:
    if x.dtype == FLOAT and x.cost >= MATERIALIZE_COST // 2:
        x.materialize()  # a layer's cotangent, which the matrix products read next
    return reduction.emit_reduce(op, x)


@register_block_rule("argmax", "argmin")
def _emit_argmax(op: Operation, x: Tensor) -> Tensor:
    return op.make_result(partial(reduction.find_extremum, op, x), x)


@register_block_rule(*reduction.CUMULATIVE_OPERATORS)
def _emit_cumulative(op: Operation, x: Tensor) -> Tensor:
    """Give each thread whole lines of `x` along the axis."""
    if x.is_unrolled or x.size <= SMALL_SIZE:
        return reduction.emit_cumulative(op, x)
    emitter, axis, operator = op.emitter, op.params["axis"], reduction.CUMULATIVE_OPERATORS[op.name]
    x, length = emitter.target.stage_tensor(x), x.shape[axis]
    result = emitter.target.allocate_array(emitter, x.dtype, x.shape)
    unroll_count = find_divisor(length, ACCUMULATOR_COUNT)
    with parallel_loop(emitter, x.size // length) as line:
        start = unravel_index(line, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        total = Variable(emitter, make_identity(emitter, operator, x.dtype))
        with emitter.for_loop(length // unroll_count) as iteration:
            elements = []
            for offset in range(unroll_count):
                step = iteration * unroll_count + offset
                axis_index = reverse_index(step, length) if op.params["reverse"] else step
                index = replace_axis(start, axis, axis_index)
                total.store(scalars.apply_binary(emitter, operator, total.load(), x[index]))
                elements.append((result.ravel_index(index, x.shape), total.load()))
            result.store_all(elements)
    return Tensor.from_buffer(x.shape, result)


@register_block_rule("random_bits")
def _emit_random_bits(op: Operation, keys: Tensor) -> list[Tensor]:
    if math.prod(op.shape) <= SMALL_SIZE:
        return random.emit_random_bits(op, keys)

    def draw_stream(position: int) -> Tensor:
        def draw_element(index: MultiIndex) -> Value:
            return random.draw_bits(op, keys, index)[position]

        bits = Tensor(op.emitter, op.shape, op.dtype, draw_element, is_lazy=True)
        return Tensor.from_buffer(op.shape, bits.materialize())

    return list(map(draw_stream, range(len(op.out_avals))))


# Indexing. A thread's value is also an index, so these results can be lazy.


@register_block_rule("dynamic_slice")
def _emit_dynamic_slice(op: Operation, x: Tensor, *starts: Tensor) -> Tensor:
    emitter = op.emitter
    start, _ = indexing.clamp_window(emitter, [scalar[()] for scalar in starts], op.shape, x.shape)
    return op.make_result(lambda index: x[_add_offsets(emitter, start, index)], x)


@register_block_rule("dynamic_update_slice")
def _emit_dynamic_update_slice(op: Operation, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    if not update.size:
        return x
    start_values = [scalar[()] for scalar in starts]
    start, _ = indexing.clamp_window(op.emitter, start_values, update.shape, x.shape)
    return _overlay_window(op, x, update, start)


@register_block_rule("pad")
def _emit_pad(op: Operation, x: Tensor, padding_value: Tensor) -> Tensor:
    emitter, config = op.emitter, op.params["padding_config"]
    if any(interior for _, _, interior in config):
        return indexing.emit_pad(op, x, padding_value)
    background = Tensor.from_value(emitter, op.shape, padding_value[()])
    start = [emitter.make_constant(low, INT) for low, _, _ in config]
    return _overlay_window(op, background, x, start) if x.size else background


@register_block_rule("gather")
def _emit_gather(op: Operation, x: Tensor, indices: Tensor) -> Tensor:
    def compute_element(index: MultiIndex) -> Value:
        start, offsets, is_inside = indexing.locate_gathered_element(op, x, indices, index)
        element = x[_add_offsets(op.emitter, start, offsets)]
        return indexing.fill_out_of_range(op, element, is_inside)

    return op.make_result(compute_element, x, indices)


@register_block_rule(*indexing.SCATTER_OPERATORS)
def _emit_scatter(op: Operation, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """For large arrays, let each element search the windows of its own batch index."""
    if max(x.size, updates.size) <= MAX_STATE_SIZE:
        return indexing.emit_scatter(op, x, indices, updates)
    emitter, (axes, window_shape) = op.emitter, indexing.get_scatter_window(op, x, updates)
    operand_axis_of = dict(zip(axes.index_batch_axes, axes.operand_batch_axes, strict=True))
    search_shape = [1 if k in operand_axis_of else n for k, n in enumerate(indices.shape[:-1])]
    if (window_count := math.prod(search_shape)) > MAX_SCATTER_WINDOWS:
        raise UnsupportedError(f"the operation {op.name} with {window_count:,} windows")
    operand_window_axes = [axis for axis in range(x.rank) if axes.is_in_window(axis)]

    def compute_element(index: MultiIndex) -> Value:
        element = x[index]
        for window in np.ndindex(*search_shape):
            update_index = [
                index[operand_axis_of[k]] if k in operand_axis_of else i
                for k, i in enumerate(window)
            ]
            for axis in axes.window_axes:
                update_index.insert(axis, 0)
            start, _ = axes.locate_element(tuple(update_index), indices, x.rank)
            start, is_valid = indexing.clamp_window(emitter, start, window_shape, x.shape)
            offsets, is_hit = _find_in_window(emitter, index, start, window_shape, x.shape)
            if op.params["mode"] != GatherScatterMode.CLIP:
                is_hit = scalars.bitwise_and(emitter, is_hit, is_valid)
            for axis, operand_axis in zip(axes.window_axes, operand_window_axes, strict=True):
                update_index[axis] = offsets[operand_axis]
            element = indexing.apply_update(op, element, updates[tuple(update_index)], is_hit)
        return element

    return op.make_result(compute_element, x, indices, updates, _make_varying_source(x))


def _add_offsets(emitter: Emitter, start: Sequence[Value], offsets: MultiIndex) -> MultiIndex:
    return tuple(
        emitter.extract_index(i) + offset for i, offset in zip(start, offsets, strict=True)
    )


def _overlay_window(op: Operation, x: Tensor, update: Tensor, start: Sequence[Value]) -> Tensor:
    """Return `x` with the elements of `update` from the index `start` on."""

    def compute_element(index: MultiIndex) -> Value:
        offsets, is_inside = _find_in_window(op.emitter, index, start, update.shape, x.shape)
        return scalars.select(op.emitter, is_inside, update[offsets], x[index])

    return op.make_result(compute_element, x, update, _make_varying_source(x))


def _find_in_window(
    emitter: Emitter,
    index: MultiIndex,
    start: Sequence[Value],
    window_shape: Sequence[int],
    shape: Sequence[int],
) -> tuple[MultiIndex, Value]:
    """Return the offsets in a window that are nearest to `index`, and whether `index` is in it."""
    offsets, is_inside = [], emitter.make_constant(True, BOOL)
    for i, axis_start, window_size, size in zip(index, start, window_shape, shape, strict=True):
        if axis_start.constant == 0 and window_size == size:
            offsets.append(i)
            continue
        offset = scalars.apply_binary(emitter, "sub", emitter.broadcast_index(i), axis_start)
        minimum, maximum = (emitter.make_constant(limit, INT) for limit in (0, window_size - 1))
        nearest = scalars.clamp(emitter, minimum, offset, maximum)
        is_unchanged = scalars.compare(emitter, "eq", nearest, offset)
        is_inside = scalars.bitwise_and(emitter, is_inside, is_unchanged)
        offsets.append(emitter.extract_index(nearest))
    return tuple(offsets), is_inside


def _make_varying_source(x: Tensor) -> Tensor:
    """Return a source that tells `Tensor.from_function` that the result depends on the index."""
    return Tensor(x.emitter, x.shape, x.dtype, x.__getitem__, is_lazy=True)


# Control flow and nested computations


@register_block_rule("cond")
def _emit_cond(op: Operation, branch_index: Tensor, *operands: Tensor) -> list[Tensor]:
    """Run only the branch that is taken, which is the same in all threads."""
    emitter, branches = op.emitter, op.params["branches"]
    if not any(branch.jaxpr.eqns for branch in branches):
        return control.emit_cond(op, branch_index, *operands)
    index = control.clamp_branch_index(op, branch_index)
    zeros = [Tensor.make_zeros(emitter, aval) for aval in op.out_avals]
    results = Carry(emitter, zeros, is_initialized=False)
    for position, branch in enumerate(branches):
        with if_any_lane(emitter, scalars.is_equal(emitter, index, position)):
            results.overwrite(emit_jaxpr(emitter, branch, operands))
    return results.load()


@register_block_rule("scan")
def _emit_scan(op: Operation, *operands: Tensor) -> list[Tensor]:
    """Read rows lazily. Small scanned arrays are copied first, to avoid the latency of DRAM."""
    emitter = op.emitter

    def get_row(x: Tensor, row: Index) -> Tensor:
        return Tensor.from_function(emitter, x.shape[1:], x.dtype, lambda i: x[(row, *i)], x)

    def prepare(constants: Sequence[Tensor], scanned: Sequence[Tensor]) -> Callable:
        staged = [
            emitter.target.stage_tensor(x) if x.size <= MAX_STAGED_SIZE else x for x in scanned
        ]
        for constant in constants:
            constant.materialize_if_costly()  # now, and not in each iteration
        return lambda row: [get_row(x, row) for x in staged]

    return control.emit_scan_loop(op, *operands, prepare=prepare)


@register_block_rule(KERNEL_PRIMITIVE)
def _inline_kernel(op: Operation, *operands: Tensor) -> list[Tensor]:
    """Compute the function of another kernel here, if that kernel is a single block."""
    kernel = op.params["kernel"]
    if not (kernel.inlinable_function and kernel.batch_size == 1):
        return routines.reject_nested_kernel(op)
    return _emit_function(op.emitter, kernel.evaluate, *operands)


@register_block_rule("eigh")
def _emit_eigh(op: Operation, matrix: Tensor) -> list[Tensor]:
    """Use Jacobi's method, so that an optimiser such as SOAP needs no call from the host."""
    if not (op.params["lower"] and op.params["subset_by_index"] is None and matrix.rank == 2):
        raise UnsupportedError("the operation eigh")
    if (side := matrix.shape[0]) > MAX_EIGH_SIDE:
        raise UnsupportedError(f"the operation eigh of size {side}, above {MAX_EIGH_SIDE}")
    return _emit_function(op.emitter, diagonalize, matrix)


def _emit_function(emitter: Emitter, function: Callable, *operands: Tensor) -> list[Tensor]:
    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    return emit_jaxpr(emitter, jax.make_jaxpr(function)(*shapes), operands)
