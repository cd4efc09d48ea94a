"""What the lowering needs to know about the hardware that runs a kernel."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

# The modules that define these types import this one.
type Emitter = Any
type Value = Any
type MultiIndex = Any
type Buffer = Any
type Tensor = Any
type Reduction = Any


class Target(Protocol):
    """One way to map items (independent evaluations of a jaxpr) to lanes and threads.

    A target owns allocation, operations across lanes, barriers, and access to the arrays of the
    launch. Everything else in `lowering` is the same for all targets.
    """

    def __hash__(self) -> int:
        """Return a hash by which equal targets share their routines."""

    @property
    def lane_count(self) -> int:
        """The number of lanes in each `Value`."""

    @property
    def index_type(self) -> str:
        """The LLVM type of a `UniformIndex`."""

    @property
    def vector_load_size(self) -> int:
        """How many consecutive aligned elements one lane can access with one instruction."""

    @property
    def has_math_library(self) -> bool:
        """Whether LLVM may call the C library, for functions such as `tan`."""

    @property
    def has_shared_arrays(self) -> bool:
        """Whether several threads divide the elements of one item's large arrays.

        Each of those threads computes all small arrays, and all follow the same control flow.
        """

    @property
    def max_unrolled_size(self) -> int:
        """The largest array that is unrolled, if its operands are."""

    @property
    def max_instructions(self) -> int:
        """The size of the largest kernel, without its routines."""

    @property
    def max_stack_bytes(self) -> int:
        """The size of the largest stack frame."""

    @property
    def stack_alignment(self) -> int:
        """The alignment of each stack allocation, in bytes."""

    @property
    def function_attributes(self) -> str:
        """The LLVM attributes of a generated function."""

    @property
    def rules(self) -> Mapping[str, Callable]:
        """The rules that replace or extend `interpreter.RULES`, by primitive name."""

    def rewrite_equations(self, equations: Sequence[Any]) -> Sequence[Any]:
        """Return equivalent `equations` that suit this target better."""

    def get_routine_target(self) -> "Target":
        """Return the target of the routines that a kernel calls, or raise `UnsupportedError`."""

    # Allocation

    def allocate_private(self, emitter: Emitter, dtype: np.dtype, size: int) -> Buffer:
        """Return stack memory for `size` elements of each item, which no other thread sees."""

    def allocate_array(self, emitter: Emitter, dtype: np.dtype, shape: Sequence[int]) -> Buffer:
        """Return memory for an array of each item, which all threads of that item can access."""

    def stage_tensor(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in the fastest memory, because its elements are read repeatedly."""

    # Operations across lanes and threads

    def loop_over_elements(
        self, emitter: Emitter, shape: Sequence[int]
    ) -> AbstractContextManager[MultiIndex]:
        """Emit loops in which one thread visits each index of `shape`, and yield that index."""

    def write_tensor(self, tensor: Tensor, buffer: Buffer) -> None:
        """Copy all elements of `tensor` into `buffer`."""

    def emit_reduction(self, emitter: Emitter, reduction: Reduction) -> Tensor:
        """Return the result of a `reduction` with too many terms to unroll."""

    # Barriers

    def record_branch(self, line: int, label: str | None, loop_label: str | None) -> None:
        """Note a branch at `line`, which defines a loop's `label` or returns to `loop_label`."""

    # The launch

    def get_argument(self, emitter: Emitter, position: int, dtype: np.dtype) -> Buffer:
        """Return the kernel's argument at `position`."""

    def get_result(self, emitter: Emitter, position: int, dtype: np.dtype) -> Buffer:
        """Return the kernel's result at `position`."""

    def select_rows(self, buffer: Buffer, rows: Value, row_size: int) -> Buffer:
        """Return a view of `buffer` in which each lane sees its own row of `row_size` elements."""

    def loop_over_items(
        self, emitter: Emitter, position: int
    ) -> AbstractContextManager[tuple[Value, Callable[[int, Tensor, Any], None]]]:
        """Emit a loop over this thread's share of the N rows of the argument at `position`.

        It yields each lane's row index, and a function `write_result(position, tensor, time)`
        that writes each lane's tensor to row `[time, index]` of a result `[T, N, ...]`.
        """
