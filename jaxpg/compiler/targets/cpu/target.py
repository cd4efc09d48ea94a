"""The two targets on a CPU: an item in each lane, or the elements of one item in the lanes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.host.jit import import_llvm
from jaxpg.compiler.lowering import indices, memory, scalars, tensors
from jaxpg.compiler.lowering.dtypes import get_storage_type
from jaxpg.compiler.lowering.emitter import Emitter, Index, LaneIndex, Value, Variable
from jaxpg.compiler.lowering.indices import SMALL_SIZE, MultiIndex
from jaxpg.compiler.lowering.memory import Buffer
from jaxpg.compiler.lowering.reductions import Reduction, reduce_sequentially
from jaxpg.compiler.lowering.target import Target
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.compiler.targets.cpu import launch

# Beyond these, compiling takes longer than XLA does, and a thread's stack may overflow.
MAX_INSTRUCTIONS, MAX_STACK_BYTES = 20_000, 400_000
CACHE_LINE_BYTES = 64
# Without `alignstack`, LLVM spills vectors to addresses that straddle cache lines.
FUNCTION_ATTRIBUTES = f"nounwind noinline alignstack({CACHE_LINE_BYTES})"


@cache
def detect_lane_count() -> int:
    """Return 16 with AVX-512, and otherwise 8. LLVM uses pairs of narrower registers for those."""
    return 16 if import_llvm().get_host_cpu_features().get("avx512f") else 8


@dataclass(frozen=True)
class VectorTarget:
    """A `Target` with one item in each lane."""

    lane_count: int

    index_type = "i64"
    vector_load_size = 1
    has_math_library = True
    has_shared_arrays = False
    max_unrolled_size = tensors.MAX_UNROLLED_SIZE
    max_instructions = MAX_INSTRUCTIONS
    max_stack_bytes = MAX_STACK_BYTES
    stack_alignment = CACHE_LINE_BYTES
    function_attributes = FUNCTION_ATTRIBUTES
    rules: ClassVar[Mapping[str, Callable]] = {}

    allocate_private = staticmethod(memory.allocate_interleaved)
    allocate_array = staticmethod(memory.allocate_private_array)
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


@dataclass(frozen=True)
class SingleItemTarget:
    """A `Target` for one item. Its lanes hold equal values, except in loops over long axes."""

    lane_count: int

    index_type = "i64"
    vector_load_size = 1
    has_math_library = True
    has_shared_arrays = False
    max_unrolled_size = SMALL_SIZE
    max_instructions = MAX_INSTRUCTIONS
    max_stack_bytes = MAX_STACK_BYTES
    stack_alignment = CACHE_LINE_BYTES
    function_attributes = FUNCTION_ATTRIBUTES
    rules: ClassVar[Mapping[str, Callable]] = {}

    allocate_array = staticmethod(memory.allocate_private_array)
    stage_tensor = staticmethod(tensors.stage_privately)
    write_tensor = staticmethod(tensors.write_elements)
    get_argument = staticmethod(launch.get_argument)
    get_result = staticmethod(launch.get_result)
    select_rows = staticmethod(launch.select_rows)
    loop_over_items = staticmethod(launch.loop_over_items)

    def rewrite_equations(self, equations: Sequence[Any]) -> Sequence[Any]:
        """Return `equations` unchanged."""
        return equations

    def get_routine_target(self) -> Target:
        """Raise `UnsupportedError`, because a routine expects an item in each lane."""
        raise UnsupportedError("a routine in a kernel for one item")

    def record_branch(self, line: int, label: str | None, loop_label: str | None) -> None:
        """Do nothing, since there are no barriers."""

    def allocate_private(self, emitter: Emitter, dtype: np.dtype, size: int) -> Buffer:
        """Return stack memory for one array of `size` elements, which all lanes share."""
        pointer = emitter.allocate_stack(get_storage_type(dtype), size, dtype.itemsize)
        return Buffer(emitter, pointer, dtype)

    @contextmanager
    def loop_over_elements(self, emitter: Emitter, shape: Sequence[int]) -> Iterator[MultiIndex]:
        """Emit nested loops, of which that over the last axis that fills a vector is vectorised."""
        long_axes = [axis for axis, size in enumerate(shape) if size >= self.lane_count]
        with ExitStack() as loops:

            def open_loop(axis: int, size: int) -> Index:
                if axis in long_axes[-1:]:
                    return loops.enter_context(_loop_over_vectors(emitter, size))
                return 0 if size == 1 else loops.enter_context(emitter.for_loop(size))

            yield tuple(open_loop(axis, size) for axis, size in enumerate(shape))

    def emit_reduction(self, emitter: Emitter, reduction: Reduction) -> Tensor:
        """Divide the terms among the lanes, if the result is small and an axis fills a vector."""
        if math.prod(reduction.shape) > SMALL_SIZE or max(reduction.term_shape) < self.lane_count:
            return reduce_sequentially(emitter, reduction)
        compute_element = partial(_reduce_across_lanes, emitter, reduction)
        return Tensor.unroll(emitter, reduction.shape, reduction.identity.dtype, compute_element)


@contextmanager
def _loop_over_vectors(emitter: Emitter, count: int) -> Iterator[LaneIndex]:
    """Run the body for each vector of indices below `count`. The last one may overlap."""
    lane_count = emitter.lane_count
    with emitter.for_loop(math.ceil(count / lane_count)) as iteration:
        first_unvisited = iteration * lane_count
        start = first_unvisited.limit_to(count - lane_count)
        index = LaneIndex(emitter, emitter.get_lane_indices(), 0) + start
        threshold = emitter.broadcast_index(first_unvisited)
        is_first_visit = scalars.compare(emitter, "ge", index.indices, threshold)
        yield LaneIndex(emitter, index.indices, index.start, is_first_visit)


def _reduce_across_lanes(emitter: Emitter, reduction: Reduction, index: MultiIndex) -> Value:
    """Return one element of a `reduction`: a vector of terms at a time, and then a butterfly."""
    accumulator = Variable(emitter, reduction.identity)
    for term_index in indices.iterate_indices(emitter, reduction.term_shape):
        (is_first_visit,) = (
            i.is_first_visit for i in term_index if isinstance(i, LaneIndex) and i.is_first_visit
        )
        total = reduction.combine(accumulator.load(), reduction.compute_term(index, term_index))
        accumulator.store(scalars.select(emitter, is_first_visit, total, accumulator.load()))
    total, lanes = accumulator.load(), range(emitter.lane_count)
    for level in range(emitter.lane_count.bit_length() - 1):
        partners = scalars.shuffle(emitter, total, total, [lane ^ 2**level for lane in lanes])
        total = reduction.combine(total, partners)
    return total
