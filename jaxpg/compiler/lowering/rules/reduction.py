"""Rules of the primitives that combine elements along axes: reductions, products and sorting."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.dtypes import BOOL, FLOAT
from jaxpg.compiler.lowering.emitter import Emitter, Value
from jaxpg.compiler.lowering.indices import SMALL_SIZE, MultiIndex, insert_axis, replace_axis
from jaxpg.compiler.lowering.interpreter import Operation, register_rule
from jaxpg.compiler.lowering.reductions import Reduction, make_identity
from jaxpg.compiler.lowering.rules.elementwise import emit_sort_key
from jaxpg.compiler.lowering.rules.movement import unpermute_index
from jaxpg.compiler.lowering.tensors import Tensor

# The operator of `scalars.apply_binary` that each primitive applies.
REDUCTION_OPERATORS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
    "reduce_xor": "xor",
}
CUMULATIVE_OPERATORS = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}


@register_rule(*REDUCTION_OPERATORS)
def emit_reduce(op: Operation, x: Tensor) -> Tensor:
    """Combine the elements of `x` along the parameter `axes`."""
    reduced_axes = list(op.params["axes"])
    kept_axes = [axis for axis in range(x.rank) if axis not in reduced_axes]
    x.materialize_if_costly()

    def get_term(index: MultiIndex, term_index: MultiIndex) -> Value:
        return x[unpermute_index(index + term_index, kept_axes + reduced_axes)]

    term_shape = [x.shape[axis] for axis in reduced_axes]
    is_strided = [axis != x.rank - 1 for axis in kept_axes]
    return _combine_terms(op, REDUCTION_OPERATORS[op.name], term_shape, get_term, is_strided, x)


@register_rule("dot_general")
def _emit_dot(op: Operation, left: Tensor, right: Tensor) -> Tensor:
    emitter, dtype = op.emitter, op.dtype
    if dtype == BOOL:
        raise UnsupportedError("the operation dot_general on bools")
    (left_summed, right_summed), (left_batch, right_batch) = op.params["dimension_numbers"]
    left_free = [axis for axis in range(left.rank) if axis not in (*left_summed, *left_batch)]
    right_free = [axis for axis in range(right.rank) if axis not in (*right_summed, *right_batch)]
    left_axes = [*left_batch, *left_free, *left_summed]
    right_axes = [*right_batch, *right_free, *right_summed]
    term_shape = [left.shape[axis] for axis in left_summed]
    # The axes of the result are the batch axes, then `left_free`, then `right_free`.
    batch_end, left_end = len(left_batch), len(left_batch) + len(left_free)

    def prepare_operand(operand: Tensor) -> Tensor:
        if operand.is_lazy and operand.size < math.prod(op.shape) * math.prod(term_shape):
            return emitter.target.stage_tensor(operand)  # Each element is in several terms.
        operand.materialize_if_costly()  # an activation, which the backward pass reads too
        return operand

    left, right = prepare_operand(left), prepare_operand(right)

    def compute_term(index: MultiIndex, term_index: MultiIndex) -> Value:
        a = left[unpermute_index(index[:left_end] + term_index, left_axes)]
        b = right[unpermute_index(index[:batch_end] + index[left_end:] + term_index, right_axes)]
        return scalars.multiply(emitter, *(scalars.convert(emitter, x, dtype) for x in (a, b)))

    is_strided = [axis != left.rank - 1 for axis in (*left_batch, *left_free)]
    is_strided += [axis != right.rank - 1 for axis in right_free]
    result = _combine_terms(op, "add", term_shape, compute_term, is_strided, left, right)
    if dtype == FLOAT and left.rank == right.rank == 1 and not (term_shape or left_batch):
        result.outer_products = [(left, right)]
    return result


@register_rule("argmax", "argmin")
def _emit_argmax(op: Operation, x: Tensor) -> Tensor:
    return op.unroll_result(partial(find_extremum, op, x))


def find_extremum(op: Operation, x: Tensor, index: MultiIndex) -> Value:
    """Return the element at `index` of the `argmax` or `argmin` of `x`.

    The first of equal elements is chosen, and so is the first NaN.
    """
    emitter, (axis,) = op.emitter, op.params["axes"]
    best, *candidates = (x[insert_axis(index, axis, i)] for i in range(x.shape[axis]))
    best_index = emitter.make_constant(0, op.dtype)
    for candidate_index, candidate in enumerate(candidates, 1):
        comparison = "le" if op.name == "argmax" else "ge"
        is_no_better = scalars.compare(emitter, comparison, candidate, best)
        keeps_best = scalars.bitwise_or(emitter, is_no_better, scalars.is_nan(emitter, best))
        best = scalars.select(emitter, keeps_best, best, candidate)
        new_index = emitter.make_constant(candidate_index, op.dtype)
        best_index = scalars.select(emitter, keeps_best, best_index, new_index)
    return best_index


@register_rule(*CUMULATIVE_OPERATORS)
def emit_cumulative(op: Operation, x: Tensor) -> Tensor:
    """Combine each element of `x` with all before it along the parameter `axis`, unrolled."""
    axis, direction = op.params["axis"], -1 if op.params["reverse"] else 1
    elements = list(zip(np.ndindex(*x.shape), x.get_elements(), strict=True))
    totals: dict[MultiIndex, Value] = {}
    for index, value in elements[::direction]:
        if previous := totals.get(replace_axis(index, axis, index[axis] - direction)):
            value = scalars.apply_binary(op.emitter, CUMULATIVE_OPERATORS[op.name], previous, value)
        totals[index] = value
    return op.unroll_result(totals.__getitem__)


@register_rule("sort")
def _emit_sort(op: Operation, *operands: Tensor) -> list[Tensor]:
    """Sort by odd-even transposition, which is stable and takes one pass for each element."""
    emitter, shape = op.emitter, operands[0].shape
    axis, key_count = op.params["dimension"], op.params["num_keys"]
    columns = [operand.get_elements() for operand in operands]
    keys = [[emit_sort_key(emitter, value) for value in column] for column in columns[:key_count]]
    # A row has the sort keys at one index, and then the element of each operand.
    rows: dict[Any, tuple] = dict(
        zip(np.ndindex(*shape), zip(*keys, *columns, strict=True), strict=True)
    )
    for sweep, index in itertools.product(range(shape[axis]), list(rows)):
        successor = replace_axis(index, axis, index[axis] + 1)
        if (index[axis] + sweep) % 2 == 0 and successor in rows:
            pairs = list(zip(rows[index], rows[successor], strict=True))
            swaps = _is_greater(emitter, pairs[:key_count])
            rows[index] = tuple(scalars.select(emitter, swaps, b, a) for a, b in pairs)
            rows[successor] = tuple(scalars.select(emitter, swaps, a, b) for a, b in pairs)

    def get_element(position: int, index: MultiIndex) -> Value:
        return rows[index][key_count + position]

    return [op.unroll_result(partial(get_element, k), k) for k in range(len(operands))]


def _is_greater(emitter: Emitter, key_pairs: Sequence[tuple[Value, Value]]) -> Value:
    """Return whether the first keys of `key_pairs` exceed the second ones lexicographically."""
    result = emitter.make_constant(False, BOOL)
    for a, b in reversed(key_pairs):
        is_tie = scalars.compare(emitter, "eq", a, b)
        result = scalars.select(emitter, is_tie, result, scalars.compare(emitter, "gt", a, b))
    return result


def _combine_terms(
    op: Operation,
    operator: str,
    term_shape: Sequence[int],
    compute_term: Callable[[MultiIndex, MultiIndex], Value],
    is_strided: Sequence[bool],
    *sources: Tensor,
) -> Tensor:
    """Return the `Reduction` with these fields, whose terms read `sources`. Few are unrolled."""
    emitter, term_count = op.emitter, math.prod(term_shape)
    identity = make_identity(emitter, operator, op.dtype)
    combine = partial(scalars.apply_binary, emitter, operator)
    if not term_count:
        return Tensor.from_value(emitter, op.shape, identity)
    is_unrolled = term_count <= SMALL_SIZE or all(source.is_unrolled for source in sources)
    if emitter.is_sparse or is_unrolled or not math.prod(op.shape):
        term_indices = list(np.ndindex(*term_shape))
        return op.make_result(
            lambda index: reduce(combine, map(partial(compute_term, index), term_indices)), *sources
        )
    for source in sources:
        if source.is_unrolled:
            source.materialize()
    reduction = Reduction(
        op.shape, term_shape, compute_term, combine, identity, is_strided, len(sources) > 1
    )
    return emitter.target.emit_reduction(emitter, reduction)
