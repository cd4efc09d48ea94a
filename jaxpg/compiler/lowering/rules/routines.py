"""Rules of jaxpg's own primitives.

A sparse function becomes a routine: a fully unrolled LLVM function, which is generated once for
all the kernels that call it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.jaxprs import KERNEL_PRIMITIVE, SPARSE_PRIMITIVE
from jaxpg.compiler.lowering.dtypes import BOOL, get_dtype
from jaxpg.compiler.lowering.emitter import Emitter, Value, derive_symbol_name
from jaxpg.compiler.lowering.indices import MultiIndex
from jaxpg.compiler.lowering.interpreter import Operation, emit_jaxpr, register_rule
from jaxpg.compiler.lowering.memory import Buffer
from jaxpg.compiler.lowering.target import Target
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.core.resources import PROGRAM_CACHE_SIZE
from jaxpg.core.tracing import hash_jaxpr


@dataclass(frozen=True)
class _HashedJaxpr:
    """A cache key that is equal for all jaxprs which compute the same function."""

    digest: str
    jaxpr: Any = field(compare=False)


@register_rule(KERNEL_PRIMITIVE)
def reject_nested_kernel(op: Operation, *operands: Tensor) -> list[Tensor]:
    """Raise `UnsupportedError`, because one kernel cannot launch another."""
    raise UnsupportedError("a kernel within a kernel")


@register_rule(SPARSE_PRIMITIVE)
def _emit_routine_call(op: Operation, *operands: Tensor) -> list[Tensor]:
    emitter, target, jaxpr = op.emitter, op.emitter.target, op.params["jaxpr"]
    batch_shape = operands[0].shape[: op.params["batch_rank"]]
    if emitter.is_sparse:
        return _inline_for_each_element(op, operands, batch_shape)
    routine_target = target.get_routine_target()
    name, source = _generate_routine(routine_target, _HashedJaxpr(hash_jaxpr(jaxpr), jaxpr))
    emitter.routines[name] = source

    inputs = [target.allocate_private(emitter, x.dtype, x.size) for x in operands]
    outputs = [target.allocate_private(emitter, get_dtype(x), x.size) for x in op.out_avals]
    for operand, buffer in zip(operands, inputs, strict=True):
        operand.write(buffer)
    arrays = zip([*inputs, *outputs], [*jaxpr.in_avals, *jaxpr.out_avals], strict=True)
    with emitter.for_loop(math.prod(batch_shape)) as row:
        mask = emitter.get_value_type(BOOL), emitter.active_lanes.text
        pointers = [("ptr", buffer.get_row(row, aval.shape).pointer) for buffer, aval in arrays]
        emitter.emit(emitter.format_call(name, "void", mask, *pointers))
    return [
        Tensor.from_buffer(x.shape, buffer) for x, buffer in zip(op.out_avals, outputs, strict=True)
    ]


def _inline_for_each_element(
    op: Operation, operands: Sequence[Tensor], batch_shape: Sequence[int]
) -> list[Tensor]:
    """Emit the function once for each index of `batch_shape`, so each copy has its own branches."""
    emitter, batch_rank = op.emitter, len(batch_shape)

    def get_row(batch_index: MultiIndex, x: Tensor) -> Tensor:
        shape = x.shape[batch_rank:]
        return Tensor.unroll(emitter, shape, x.dtype, lambda index: x[batch_index + index])

    results = {
        batch_index: emit_jaxpr(
            emitter, op.params["jaxpr"], [get_row(batch_index, x) for x in operands]
        )
        for batch_index in np.ndindex(*batch_shape)
    }

    def get_element(position: int, index: tuple[int, ...]) -> Value:
        return results[index[:batch_rank]][position][index[batch_rank:]]

    return [op.unroll_result(partial(get_element, k), k) for k in range(len(op.out_avals))]


@lru_cache(maxsize=PROGRAM_CACHE_SIZE)
def _generate_routine(target: Target, function: _HashedJaxpr) -> tuple[str, str]:
    """Return the name and the LLVM module of a routine.

    Its parameters are the mask of the active lanes, and a pointer to each input and each result.
    """
    emitter, jaxpr = Emitter(target, is_sparse=True), function.jaxpr
    emitter.active_lanes = Value("%active", BOOL)
    buffers = [
        Buffer.from_interleaved(emitter, f"%array{position}", get_dtype(aval))
        for position, aval in enumerate([*jaxpr.in_avals, *jaxpr.out_avals])
    ]
    inputs = [Tensor.from_buffer(x.shape, b) for x, b in zip(jaxpr.in_avals, buffers, strict=False)]
    results = emit_jaxpr(emitter, jaxpr, inputs)
    for result, buffer in zip(results, buffers[len(inputs) :], strict=True):
        result.write(buffer)

    parameters = [emitter.format_operand(emitter.active_lanes)]
    parameters += [f"ptr noalias {buffer.pointer}" for buffer in buffers]
    body, signature = emitter.finish(), f"({', '.join(parameters)}) {target.function_attributes}"
    name = derive_symbol_name(body.format_module(signature))
    return name, body.format_module(f"define void @{name}{signature}")
