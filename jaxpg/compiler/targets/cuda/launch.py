"""A GPU kernel as one launch, with a thread or a thread block for each item of each batch element.

Each array is `[batch_size, ...]`, or `[1, ...]` if all batch elements share it. The kernel's body
sees one batch element, in the registers `%argsN` and `%retsN`, and computes item `%item` of
`%item_count`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from jaxpg.compiler.lowering.emitter import Emitter, FunctionBody, Index, UniformIndex, Value
from jaxpg.compiler.lowering.memory import Buffer
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.compiler.targets.cuda.block_memory import BlockMemory, MemoryPlan
from jaxpg.compiler.targets.cuda.hardware import CACHE_LINE_BYTES, WARP_SIZE

# Where a thread is an item, a block is one warp, so a small grid spreads over many multiprocessors.
ITEMS_PER_BLOCK = WARP_SIZE
MAX_ARRAYS = 2000  # A launch takes 32 kB of parameters.


class GridBody(NamedTuple):
    """The code for one item, and the threads that run it.

    Attributes:
        body: The instructions of one thread, without barriers.
        threads_per_item: The size of an item's thread block, or 1 if it has none.
        memory: The accesses to the memory of that block, if there is one.
    """

    body: FunctionBody
    threads_per_item: int = 1
    memory: BlockMemory | None = None


class Parameter(NamedTuple):
    """A parameter of a kernel, in LLVM's terms."""

    type: str
    name: str
    attributes: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.type, self.attributes, self.name)))


class Launch(NamedTuple):
    """A kernel for arrays of known shapes, and the sizes of its grid.

    Attributes:
        source: Defines `@thread(parameters..., i32 block, i32 thread, ptr shared)`. That calls
            `@barrier()`, which the entry point has to define.
        routines: The LLVM module of each routine that `source` calls.
        parameters: A pointer to each argument, to each result and to any scratch space, and then
            an i64 for each of `scalars`.
        argument_count: The number of arguments.
        scalars: The byte stride of each array's batch axis, the item count, and that of the batch.
        block_count: The size of the grid.
        thread_count: The size of each block.
        shared_bytes: The shared memory of each block.
        scratch_bytes: The DRAM of all blocks, which is one more result that only the kernel uses.
    """

    source: str
    routines: tuple[str, ...]
    parameters: tuple[Parameter, ...]
    argument_count: int
    scalars: tuple[int, ...]
    block_count: int
    thread_count: int
    shared_bytes: int
    scratch_bytes: int


def get_argument(emitter: Emitter, position: int, dtype: np.dtype) -> Buffer:
    """Implement `Target.get_argument`."""
    return Buffer(emitter, f"%args{position}", dtype, is_aligned=True)


def get_result(emitter: Emitter, position: int, dtype: np.dtype) -> Buffer:
    """Implement `Target.get_result`."""
    return Buffer(emitter, f"%rets{position}", dtype, is_aligned=True)


def get_item_index(emitter: Emitter) -> UniformIndex:
    """Return the index of the item that this thread works on."""
    return UniformIndex(emitter, "%item")


def select_rows(buffer: Buffer, rows: Value, row_size: int) -> Buffer:
    """Implement `Target.select_rows`. With one lane, the row is part of the address."""
    return buffer.get_row(buffer.emitter.extract_index(rows), (row_size,))


@contextmanager
def loop_over_items(emitter: Emitter, position: int) -> Iterator[tuple[Value, Callable]]:
    """Implement `Target.loop_over_items`. The grid is that loop, so the body runs once."""
    item, item_count = get_item_index(emitter), UniformIndex(emitter, "%item_count")

    def write_result(position: int, tensor: Tensor, time: Index) -> None:
        result = get_result(emitter, position, tensor.dtype)
        tensor.write(result.get_row(item_count * time + item, (tensor.size,)))

    yield emitter.broadcast_index(item), write_result


def plan_launch(
    code: GridBody,
    argument_shapes: Sequence[Any],
    result_shapes: Sequence[Any],
    item_count: int,
    max_shared_bytes: int,
) -> Launch:
    """Return the launch of a kernel.

    Args:
        code: The code for one item.
        argument_shapes: Each `[batch_size or 1, ...]`.
        result_shapes: Each `[batch_size, ...]`.
        item_count: The items of one batch element.
        max_shared_bytes: The device's limit for one block.
    """
    arguments = [f"%args{position}" for position in range(len(argument_shapes))]
    results = [f"%rets{position}" for position in range(len(result_shapes))]
    plan = code.memory.create_plan(max_shared_bytes) if code.memory else MemoryPlan({}, set())
    scratch_bytes = math.ceil(plan.get_size("scratch") / CACHE_LINE_BYTES) * CACHE_LINE_BYTES

    parameters = [Parameter("ptr", f"{x}.all", "noalias readonly align 16") for x in arguments]
    parameters += [Parameter("ptr", f"{x}.all", "noalias align 16") for x in results]
    if scratch_bytes:
        parameters.append(Parameter("ptr", "%scratch.all", "align 16"))
    parameters += [Parameter("i64", f"{x}.stride") for x in (*arguments, *results)]
    parameters += [Parameter("i64", "%item_count.wide"), Parameter("i64", "%total_count")]

    lines = _format_prologue([*arguments, *results], has_block=code.memory is not None)
    if scratch_bytes:
        stride_type = f"[{scratch_bytes} x i8]"
        lines.append(f"%scratch = getelementptr {stride_type}, ptr %scratch.all, i64 %block.wide")
    for array, region in plan.regions.items():
        lines.append(f"{array.pointer} = getelementptr i8, ptr %{region.space}, i32 {region.start}")
    for line_index, line in enumerate(code.body.lines):
        if line_index in plan.barrier_lines:
            lines.append("call void @barrier()")
        lines.append(line)
    signature = ", ".join(f"{x.type} {x.name}" for x in parameters)
    signature += ", i32 %block, i32 %thread, ptr %shared"
    header = f"define private void @thread({signature}) alwaysinline"

    strides = [
        math.prod(x.shape[1:]) * x.dtype.itemsize if x.shape[0] > 1 else 0
        for x in (*argument_shapes, *result_shapes)
    ]
    total_count = result_shapes[0].shape[0] * item_count
    return Launch(
        source=code.body._replace(lines=lines).format_module(header),
        routines=code.body.routines,
        parameters=tuple(parameters),
        argument_count=len(arguments),
        scalars=(*strides, item_count, total_count),
        block_count=total_count if code.memory else math.ceil(total_count / ITEMS_PER_BLOCK),
        thread_count=code.threads_per_item if code.memory else ITEMS_PER_BLOCK,
        shared_bytes=plan.get_size("shared"),
        scratch_bytes=scratch_bytes * total_count,
    )


def _format_prologue(arrays: Sequence[str], has_block: bool) -> list[str]:
    """Return the instructions that define `%item`, `%item_count` and the pointers `arrays`."""
    lines = [
        "%item_count = trunc i64 %item_count.wide to i32",
        "%block.wide = zext i32 %block to i64",
    ]
    if has_block:
        lines.append("%index.wide = add i64 %block.wide, 0")
    else:
        lines += [
            "%thread.wide = zext i32 %thread to i64",
            f"%block_start = mul i64 %block.wide, {ITEMS_PER_BLOCK}",
            "%index.wide = add i64 %block_start, %thread.wide",
        ]
    lines += [
        "%is_used = icmp ult i64 %index.wide, %total_count",
        "br i1 %is_used, label %used, label %unused",
        "unused:",
        "ret void",
        "used:",
        "%index = trunc i64 %index.wide to i32",
        "%batch_index = udiv i32 %index, %item_count",
        "%batch_index.wide = zext i32 %batch_index to i64",
        "%item = urem i32 %index, %item_count",
    ]
    for array in arrays:
        lines += [
            f"{array}.offset = mul i64 %batch_index.wide, {array}.stride",
            f"{array} = getelementptr i8, ptr {array}.all, i64 {array}.offset",
        ]
    return lines
