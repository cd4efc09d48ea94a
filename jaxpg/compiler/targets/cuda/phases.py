"""Loops whose iterations the threads of a block divide among themselves."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol, cast

import numpy as np

from jaxpg.compiler.lowering.emitter import Emitter, UniformIndex
from jaxpg.compiler.lowering.indices import MultiIndex, find_divisor, unravel_index
from jaxpg.compiler.lowering.memory import Buffer
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.compiler.targets.cuda.block_memory import Allocation, BlockMemory


class ThreadBlock(Protocol):
    """What `BlockTarget` has beyond `Target`."""

    thread_count: int
    memory: BlockMemory


def get_block(emitter: Emitter) -> ThreadBlock:
    """Return the target of an `emitter` that generates code for a thread block."""
    return cast(ThreadBlock, emitter.target)


def prioritize_buffer(buffer: Buffer) -> None:
    """Give `buffer`, which the block has allocated, priority for shared memory."""
    assert isinstance(buffer.allocation, Allocation)
    buffer.allocation.has_priority = True


@contextmanager
def parallel_loop(emitter: Emitter, count: int) -> Iterator[UniformIndex]:
    """Run the body as one phase, for each index below `count`, divided among the threads."""
    block, index = get_block(emitter), UniformIndex(emitter, "%thread")
    block.memory.begin_phase(len(emitter.lines))
    with ExitStack() as scopes:
        if count > block.thread_count:
            iteration_count = math.ceil(count / block.thread_count)
            iteration = scopes.enter_context(emitter.for_loop(iteration_count))
            index = iteration * block.thread_count + index
        if count % block.thread_count:
            scopes.enter_context(emitter.if_block(index.is_below(count)))
        yield index
    block.memory.end_phase(len(emitter.lines))


def distribute_elements(tensor: Tensor) -> Iterator[list[MultiIndex]]:
    """Yield once, from inside a phase, the indices of `tensor` that a thread takes at a time."""
    emitter, shape = tensor.emitter, tensor.shape
    if tensor.size <= 1 or tensor.is_unrolled:
        with parallel_loop(emitter, 1):
            yield list(np.ndindex(*shape))
        return
    axis = max(axis for axis, size in enumerate(shape) if size > 1)
    # Consecutive elements share one load, as long as that leaves no thread idle.
    elements_per_thread = tensor.size // get_block(emitter).thread_count
    group_size = find_divisor(
        shape[axis], min(emitter.target.vector_load_size, elements_per_thread)
    )
    with parallel_loop(emitter, tensor.size // group_size) as flat_group:
        *leading, group = unravel_index(flat_group, (*shape[:axis], shape[axis] // group_size))
        trailing = (0,) * (len(shape) - axis - 1)
        yield [(*leading, group * group_size + offset, *trailing) for offset in range(group_size)]
