"""The two targets on a GPU: a thread for each item, or a thread block for each item."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from jaxpg.compiler.lowering import indices, tensors
from jaxpg.compiler.lowering.emitter import Emitter, FunctionBody
from jaxpg.compiler.lowering.memory import Buffer, allocate_interleaved, allocate_private_array
from jaxpg.compiler.lowering.reductions import reduce_sequentially
from jaxpg.compiler.lowering.target import Target
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.compiler.targets.cuda import block_rules, launch
from jaxpg.compiler.targets.cuda.block_memory import ALIGNMENT, BlockMemory
from jaxpg.compiler.targets.cuda.hardware import VECTOR_LOAD_SIZE
from jaxpg.compiler.targets.cuda.phases import distribute_elements, prioritize_buffer
from jaxpg.compiler.targets.cuda.ptx import FLUSH_DENORMALS
from jaxpg.compiler.targets.cuda.tiling import reduce_in_tiles

MAX_STACK_BYTES = 16_000  # The driver reserves this for every thread that the GPU can hold.
FUNCTION_ATTRIBUTES = f"alwaysinline {FLUSH_DENORMALS}"


@dataclass(frozen=True)
class ThreadTarget:
    """A `Target` in which one thread computes each item."""

    lane_count = 1
    index_type = "i32"
    vector_load_size = VECTOR_LOAD_SIZE
    has_math_library = False
    has_shared_arrays = False
    max_unrolled_size = tensors.MAX_UNROLLED_SIZE
    max_instructions = 20_000  # Beyond this, compiling takes longer than XLA does.
    max_stack_bytes = MAX_STACK_BYTES
    stack_alignment = ALIGNMENT
    function_attributes = FUNCTION_ATTRIBUTES
    rules: ClassVar[Mapping[str, Callable]] = {}

    allocate_private = staticmethod(allocate_interleaved)
    allocate_array = staticmethod(allocate_private_array)
    stage_tensor = staticmethod(tensors.stage_privately)
    loop_over_elements = staticmethod(indices.loop_over_axes)
    write_tensor = staticmethod(tensors.write_elements)
    emit_reduction = staticmethod(reduce_sequentially)
    get_argument = staticmethod(launch.get_argument)
    get_result = staticmethod(launch.get_result)
    select_rows = staticmethod(launch.select_rows)
    loop_over_items = staticmethod(launch.loop_over_items)

    def rewrite_equations(self, equations: Sequence[Any]) -> Sequence[Any]:
        """Return `equations` unchanged."""
        return equations

    def get_routine_target(self) -> Target:
        """Return this target."""
        return self

    def record_branch(self, line: int, label: str | None, loop_label: str | None) -> None:
        """Do nothing, since there are no barriers."""


@dataclass(eq=False)
class BlockTarget:
    """A `Target` in which a block of `thread_count` threads computes each item.

    It records the accesses to its `memory`, so one instance serves one kernel.
    """

    thread_count: int
    memory: BlockMemory = field(default_factory=BlockMemory)

    lane_count = 1
    index_type = "i32"
    vector_load_size = VECTOR_LOAD_SIZE
    has_math_library = False
    has_shared_arrays = True
    max_unrolled_size = indices.SMALL_SIZE
    max_instructions = 200_000  # One such kernel replaces hundreds of XLA's.
    max_stack_bytes = MAX_STACK_BYTES
    stack_alignment = ALIGNMENT
    function_attributes = FUNCTION_ATTRIBUTES
    rules: ClassVar[Mapping[str, Callable]] = block_rules.BLOCK_RULES

    rewrite_equations = staticmethod(block_rules.rewrite_equations)
    allocate_private = staticmethod(allocate_interleaved)
    loop_over_elements = staticmethod(indices.loop_over_axes)
    emit_reduction = staticmethod(reduce_in_tiles)
    get_argument = staticmethod(launch.get_argument)
    get_result = staticmethod(launch.get_result)
    select_rows = staticmethod(launch.select_rows)
    loop_over_items = staticmethod(launch.loop_over_items)

    def get_routine_target(self) -> Target:
        """Return the target of one thread, since every thread runs the whole routine."""
        return ThreadTarget()

    def record_branch(self, line: int, label: str | None, loop_label: str | None) -> None:
        """Note a branch, before which a barrier may be needed."""
        self.memory.record_branch(line, label, loop_label)

    def allocate_array(self, emitter: Emitter, dtype: np.dtype, shape: Sequence[int]) -> Buffer:
        """Return an array in the block's memory."""
        # With 4 more elements, 8 consecutive rows start in different banks of shared memory.
        is_padded = math.prod(shape[:-1]) > 1 and shape[-1] % 8 == 0
        padded_shape = (*shape[:-1], shape[-1] + 4) if is_padded else None
        allocation = self.memory.allocate(math.prod(padded_shape or shape) * dtype.itemsize)
        return Buffer(
            emitter,
            allocation.pointer,
            dtype,
            is_aligned=True,
            padded_shape=padded_shape,
            allocation=allocation,
        )

    def stage_tensor(self, tensor: Tensor) -> Tensor:
        """Return a lazy `tensor` in the block's memory, with priority for shared memory."""
        if not tensor.is_lazy:
            return tensor

        def copy_to_block() -> Buffer:
            buffer = self.allocate_array(tensor.emitter, tensor.dtype, tensor.shape)
            tensor.write(buffer)
            return buffer

        buffer = tensor.materialize()
        if buffer.allocation is None:  # an argument of the kernel, a table, or a private array
            buffer = tensor.emitter.memoize(("staged", tensor), copy_to_block)
        prioritize_buffer(buffer)
        return Tensor.from_buffer(tensor.shape, buffer)

    def write_tensor(self, tensor: Tensor, buffer: Buffer) -> None:
        """Divide the elements among the threads, unless `buffer` is private to each."""
        if buffer.is_interleaved:
            tensors.write_elements(tensor, buffer)
            return
        for group in distribute_elements(tensor):
            buffer.store_all([(buffer.ravel_index(i, tensor.shape), tensor[i]) for i in group])


def emit_for_threads(emit: Callable[[Target], FunctionBody]) -> launch.GridBody:
    """Return the kernel `emit(target)` with a thread for each item."""
    return launch.GridBody(emit(ThreadTarget()))


def emit_for_blocks(emit: Callable[[Target], FunctionBody], thread_count: int) -> launch.GridBody:
    """Return the kernel `emit(target)` with a block of `thread_count` threads for each item."""
    target = BlockTarget(thread_count)
    return launch.GridBody(emit(target), thread_count, target.memory)
