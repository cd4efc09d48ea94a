"""Reductions with too many terms to unroll, and their computation by one thread."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxpg.compiler.lowering.dtypes import BOOL, FLOAT
from jaxpg.compiler.lowering.emitter import Emitter, Index, Value, Variable
from jaxpg.compiler.lowering.indices import MultiIndex, find_divisor, unravel_index
from jaxpg.compiler.lowering.tensors import Tensor

# This many independent accumulators hide the latency of an addition.
ACCUMULATOR_COUNT = 8


class Reduction(NamedTuple):
    """For each index of `shape`, the combination of the terms at all indices of `term_shape`.

    Attributes:
        shape: That of the result.
        term_shape: That of the reduced axes.
        compute_term: `compute_term(index, term_index)` returns one term.
        combine: Returns the combination of two values, such as their sum.
        identity: The value that `combine` ignores.
        is_strided: For each axis of the result, whether consecutive indices are apart in memory
            in the operand that has this axis.
        is_product: Whether the terms of a row of the result share an operand, as do a column's.
    """

    shape: tuple[int, ...]
    term_shape: Sequence[int]
    compute_term: Callable[[MultiIndex, MultiIndex], Value]
    combine: Callable[[Value, Value], Value]
    identity: Value
    is_strided: Sequence[bool]
    is_product: bool

    @property
    def term_count(self) -> int:
        """The number of terms for each element of the result."""
        return math.prod(self.term_shape)


def make_identity(emitter: Emitter, operator: str, dtype: np.dtype) -> Value:
    """Return the identity element of an `operator` of `scalars.apply_binary`."""
    if operator in ("max", "min") and dtype != BOOL:
        if dtype == FLOAT:
            return emitter.make_constant(-np.inf if operator == "max" else np.inf, dtype)
        limits = np.iinfo(dtype)
        return emitter.make_constant(limits.min if operator == "max" else limits.max, dtype)
    return emitter.make_constant({"mul": 1, "and": -1, "min": 1}.get(operator, 0), dtype)


def reduce_sequentially(emitter: Emitter, reduction: Reduction) -> Tensor:
    """Implement `Target.emit_reduction` with a loop over the terms of each group of elements."""
    shape, dtype, size = reduction.shape, reduction.identity.dtype, math.prod(reduction.shape)
    group_size = find_divisor(size, ACCUMULATOR_COUNT)
    if size == group_size:
        totals = dict(
            zip(np.ndindex(*shape), _reduce_group(emitter, reduction, 0, size), strict=True)
        )
        return Tensor.unroll(emitter, shape, dtype, totals.__getitem__)
    buffer = emitter.target.allocate_private(emitter, dtype, size)
    with emitter.for_loop(size // group_size) as group:
        start = group * group_size
        for offset, total in enumerate(_reduce_group(emitter, reduction, start, group_size)):
            buffer.store(start + offset, total)
    return Tensor.from_buffer(shape, buffer)


def _reduce_group(
    emitter: Emitter, reduction: Reduction, start: Index, group_size: int
) -> list[Value]:
    """Return `group_size` consecutive elements of the result, from the flat index `start` on."""
    # A small group gets its independent accumulators by splitting each element's terms.
    split_count = find_divisor(reduction.term_count, ACCUMULATOR_COUNT // 2 // group_size)
    accumulators = [
        [Variable(emitter, reduction.identity) for _ in range(split_count)]
        for _ in range(group_size)
    ]
    indices = [unravel_index(start + offset, reduction.shape) for offset in range(group_size)]
    with emitter.for_loop(reduction.term_count // split_count) as iteration:
        for split in range(split_count):
            for index, splits in zip(indices, accumulators, strict=True):
                total = splits[split].load()
                term_index = unravel_index(iteration * split_count + split, reduction.term_shape)
                term = reduction.compute_term(index, term_index)
                splits[split].store(reduction.combine(total, term))
    return [reduce(reduction.combine, map(Variable.load, splits)) for splits in accumulators]
