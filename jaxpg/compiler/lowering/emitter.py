"""Builds the text of one LLVM function, in which each value is a vector with one element a lane."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.lowering.dtypes import BOOL, INT, format_literal, get_scalar_type
from jaxpg.compiler.lowering.target import Target

# Far above any target's limit for a kernel, because XLA runs sparse functions very slowly.
MAX_ROUTINE_INSTRUCTIONS = 300_000


@dataclass(frozen=True, slots=True)
class Value:
    """One scalar in each lane.

    Attributes:
        text: The name of its LLVM register, or a literal.
        dtype: That of each lane.
        constant: The NumPy scalar in all lanes, if it is known at compile time.
        negation_of: The value that was negated to make this one, if any.
    """

    text: str
    dtype: np.dtype
    constant: Any = None
    negation_of: "Value | None" = None


@dataclass(frozen=True, slots=True)
class UniformIndex:
    """An array index that is the same in all lanes, and known only at run time.

    Its value is `text + offset`, and `text` is a multiple of `factor`. Both are tracked only for a
    target with vector loads, where they show which accesses can share one instruction.
    """

    emitter: "Emitter"
    text: str
    offset: int = 0
    factor: int = 1

    def __str__(self) -> str:
        if not self.offset:
            return self.text
        return self._emit_signed("add", self.offset)

    def __add__(self, other: "Index") -> Any:
        if isinstance(other, LaneIndex):
            return other + self
        if not self._tracks_alignment:
            return self if other == 0 else self._apply("add", other)
        if not isinstance(other, UniformIndex):
            return replace(self, offset=self.offset + int(other))
        text, factor = self._emit_signed("add", other.text), math.gcd(self.factor, other.factor)
        return UniformIndex(self.emitter, text, self.offset + other.offset, factor)

    def __sub__(self, other: "Index") -> "UniformIndex":
        return self._apply("sub", other)

    def __mul__(self, other: "Index") -> Any:
        if other in (0, 1):
            return self if other else 0
        if not (self._tracks_alignment and isinstance(other, int)):
            return self._apply("mul", other)
        text = self._emit_signed("mul", other)
        return UniformIndex(self.emitter, text, self.offset * other, self.factor * abs(other))

    def __floordiv__(self, divisor: int) -> "UniformIndex":
        return self if divisor == 1 else self._apply("udiv", divisor)

    def __mod__(self, divisor: int) -> "Index":
        return 0 if divisor == 1 else self._apply("urem", divisor)

    __radd__, __rmul__ = __add__, __mul__

    def is_below(self, limit: "Index") -> str:
        """Return an i1 that is set if this index is less than `limit`."""
        return self.emitter.emit_cached(f"icmp slt {self._type} {self}, {limit}")

    def limit_to(self, maximum: "Index") -> "UniformIndex":
        """Return the smaller of this index and `maximum`."""
        operands = (self._type, self), (self._type, maximum)
        call = self.emitter.format_call(f"llvm.smin.{self._type}", self._type, *operands)
        return self.emitter.emit_index(call)

    @property
    def _type(self) -> str:
        return self.emitter.target.index_type

    @property
    def _tracks_alignment(self) -> bool:
        return self.emitter.target.vector_load_size > 1

    def _apply(self, opcode: str, other: "Index") -> "UniformIndex":
        return self.emitter.emit_index(f"{opcode} {self._type} {self}, {other}")

    def _emit_signed(self, opcode: str, operand: str | int) -> str:
        """Apply `opcode` to `text`, without the offset. The result cannot overflow."""
        return self.emitter.emit_cached(f"{opcode} nsw {self._type} {self.text}, {operand}")


@dataclass(frozen=True, slots=True)
class LaneIndex:
    """An array index that differs by lane, where the lanes hold elements of one item's array.

    Attributes:
        emitter: That of the function.
        indices: The int32 index of each lane.
        start: The index of lane 0, if the indices are consecutive.
        is_first_visit: In a loop, the lanes whose index no earlier iteration had.
    """

    emitter: "Emitter"
    indices: Value
    start: "Index | None" = None
    is_first_visit: Value | None = None

    def __add__(self, other: "Index") -> "LaneIndex":
        if self.start is None or isinstance(other, LaneIndex):
            return self._apply("add", other)
        return self._apply("add", other, self.start + other)

    def __mul__(self, other: "Index") -> "LaneIndex":
        return self if other == 1 else self._apply("mul", other)

    def __floordiv__(self, divisor: int) -> "LaneIndex":
        return self if divisor == 1 else self._apply("udiv", divisor)

    def __mod__(self, divisor: int) -> "Index":
        return 0 if divisor == 1 else self._apply("urem", divisor)

    __radd__, __rmul__ = __add__, __mul__

    def _apply(self, opcode: str, other: "Index", start: "Index | None" = None) -> "LaneIndex":
        emitter = self.emitter
        operands = f"{emitter.format_operand(self.indices)}, {emitter.broadcast_index(other).text}"
        return LaneIndex(emitter, emitter.emit_value(f"{opcode} {operands}", INT), start)


Index = int | UniformIndex | LaneIndex  # An int is known at compile time.


class FunctionBody(NamedTuple):
    """The finished instructions of a function, and what they refer to.

    Attributes:
        declarations: The declarations of functions and the constant tables, by name.
        routines: The LLVM module of each routine that the function calls.
        allocations: The stack allocations, which precede all other instructions.
        lines: The other instructions and the labels.
    """

    declarations: dict[str, str]
    routines: tuple[str, ...]
    allocations: list[str]
    lines: list[str]

    def format_definition(self, header: str, terminator: str = "ret void") -> str:
        """Return the function's definition, which starts with `header`, without declarations."""
        return "\n".join([header + " {", *self.allocations, *self.lines, terminator, "}"])

    def format_module(self, header: str, terminator: str = "ret void") -> str:
        """Return the declarations, followed by the function's definition."""
        return "\n".join([*self.declarations.values(), self.format_definition(header, terminator)])


class Emitter:
    """Collects the instructions of one function, and emits identical pure ones only once.

    Attributes:
        target: The hardware mapping that the function is generated for.
        is_sparse: Whether every array is unrolled, and products with a constant 0 are dropped.
        active_lanes: The mask of the lanes whose results are used at this point.
        cache: The results that are computed on every path to this point.
    """

    def __init__(self, target: Target, *, is_sparse: bool = False) -> None:
        self.target = target
        self.lane_count = target.lane_count
        self.is_sparse = is_sparse
        self.active_lanes = self.make_constant(True, BOOL)
        self.cache: dict[Hashable, Any] = {}
        self.declarations: dict[str, str] = {}
        self.routines: dict[str, str] = {}
        self.lines: list[str] = []
        self._allocations: list[str] = []
        self._stack_bytes = 0
        self._max_lines = MAX_ROUTINE_INSTRUCTIONS if is_sparse else target.max_instructions

    def finish(self) -> FunctionBody:
        """Return what has been emitted."""
        routines = tuple(self.routines.values())
        return FunctionBody(self.declarations, routines, self._allocations, self.lines)

    # Types and operands

    def get_vector_type(self, scalar_type: str) -> str:
        """Return the LLVM type that has a `scalar_type` in each lane."""
        return f"<{self.lane_count} x {scalar_type}>"

    def get_value_type(self, dtype: np.dtype) -> str:
        """Return the LLVM type of a `Value` of this `dtype`."""
        return self.get_vector_type(get_scalar_type(dtype))

    def get_intrinsic_suffix(self, scalar_type: str, vector_count: int = 1) -> str:
        """Return the end of an intrinsic's name, for `vector_count` concatenated vectors."""
        name = {"float": "f32", "double": "f64", "ptr": "p0"}.get(scalar_type, scalar_type)
        return f"v{self.lane_count * vector_count}{name}"

    def format_operand(self, value: Value) -> str:
        """Return `value` after its type."""
        return f"{self.get_value_type(value.dtype)} {value.text}"

    def format_call(
        self, name: str, result_type: str, *operands: tuple[str, Any], flags: str = ""
    ) -> str:
        """Declare the function `name`, and return its call on `operands`, each (type, text)."""
        types = ", ".join(operand_type for operand_type, _ in operands)
        self.declarations.setdefault(name, f"declare {result_type} @{name}({types})")
        arguments = ", ".join(f"{operand_type} {text}" for operand_type, text in operands)
        opcode = f"call {flags}" if flags else "call"
        return f"{opcode} {result_type} @{name}({arguments})"

    def make_constant(self, scalar: Any, dtype: np.dtype) -> Value:
        """Return `scalar` in all lanes."""
        constant: Any = np.asarray(scalar).astype(dtype)[()]
        if self.is_sparse and not constant:
            constant = dtype.type(0)  # not −0
        text = f"splat ({get_scalar_type(dtype)} {format_literal(constant)})"
        return Value(text, dtype, constant)

    def get_lane_indices(self) -> Value:
        """Return 0, 1, 2, ... across the lanes."""
        elements = ", ".join(f"i32 {lane}" for lane in range(self.lane_count))
        return Value(f"<{elements}>", INT)

    # Instructions

    def emit(self, *lines: str) -> None:
        """Append labels, or instructions that have no result."""
        self.lines += lines
        if len(self.lines) > self._max_lines:
            raise UnsupportedError(f"a size of more than {self._max_lines:,} operations")

    def emit_uncached(self, instruction: str) -> str:
        """Return the register of an `instruction` whose result may differ each time."""
        register = f"%v{len(self.lines)}"
        self.emit(f"{register} = {instruction}")
        return register

    def emit_cached(self, instruction: str) -> str:
        """Return the register of an `instruction` whose result depends only on its operands."""
        return self.memoize(instruction, lambda: self.emit_uncached(instruction))

    def emit_value(self, instruction: str, dtype: np.dtype) -> Value:
        """Return the result of `emit_cached(instruction)` as a value."""
        return Value(self.emit_cached(instruction), dtype)

    def emit_index(self, instruction: str) -> UniformIndex:
        """Return the result of `emit_cached(instruction)` as an index."""
        return UniformIndex(self, self.emit_cached(instruction))

    def memoize[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, or the earlier result for `key` if every path here computed it."""
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]

    def allocate_stack(self, element_type: str, count: int = 1, element_bytes: int = 0) -> str:
        """Return a pointer to `count` elements on the stack.

        `element_bytes` counts towards the target's limit. It is 0 for single values, which LLVM
        keeps in registers.
        """
        self._stack_bytes += count * element_bytes
        if self._stack_bytes > (limit := self.target.max_stack_bytes):
            raise UnsupportedError(f"a size of more than {limit:,} bytes on the stack")
        pointer, alignment = f"%s{len(self._allocations)}", self.target.stack_alignment
        self._allocations.append(
            f"{pointer} = alloca {element_type}, i32 {count}, align {alignment}"
        )
        return pointer

    # Conversions between scalars and lanes

    def broadcast_scalar(self, scalar_type: str, scalar: str) -> str:
        """Return the register of a vector with the LLVM `scalar` in each lane."""
        vector_type, mask_type = self.get_vector_type(scalar_type), self.get_vector_type("i32")
        first = self.emit_cached(
            f"insertelement {vector_type} poison, {scalar_type} {scalar}, i32 0"
        )
        operands = f"{vector_type} {first}, {vector_type} poison"
        return self.emit_cached(f"shufflevector {operands}, {mask_type} zeroinitializer")

    def broadcast_condition(self, condition: str) -> Value:
        """Return the i1 `condition` as a mask."""
        return Value(self.broadcast_scalar("i1", condition), BOOL)

    def broadcast_index(self, index: Index) -> Value:
        """Return `index` as an int32 in each lane."""
        if isinstance(index, LaneIndex):
            return index.indices
        if isinstance(index, int):
            return self.make_constant(index, INT)
        scalar, index_type = str(index), self.target.index_type
        if index_type != "i32":
            scalar = self.emit_cached(f"trunc {index_type} {scalar} to i32")
        return Value(self.broadcast_scalar("i32", scalar), INT)

    def extend_to_index(self, scalar: str) -> UniformIndex:
        """Return the i32 `scalar` as an index."""
        if self.target.index_type == "i32":
            return UniformIndex(self, scalar)
        return self.emit_index(f"sext i32 {scalar} to {self.target.index_type}")

    def extract_index(self, value: Value, lane: int = 0) -> Index:
        """Return one `lane` of an int32 `value` as an index."""
        if value.constant is not None:
            return int(value.constant)
        scalar = self.emit_cached(f"extractelement {self.format_operand(value)}, i32 {lane}")
        return self.extend_to_index(scalar)

    def reduce_any(self, mask: Value) -> str:
        """Return an i1 that is set if any lane of `mask` is."""
        name = f"llvm.vector.reduce.or.{self.get_intrinsic_suffix('i1')}"
        return self.emit_cached(
            self.format_call(name, "i1", (self.get_value_type(BOOL), mask.text))
        )

    # Control flow

    def emit_loop_label(self) -> str:
        """Start a basic block to which an `if_block` can return, and return its label."""
        label = f"l{len(self.lines)}"
        self.target.record_branch(len(self.lines), label, None)
        self.emit(f"br label %{label}", f"{label}:")
        return label

    @contextmanager
    def if_block(self, condition: str, *, jump_to: str | None = None) -> Iterator[None]:
        """Run the body if the i1 `condition` is set, and then go to the label `jump_to`, if any."""
        label, cache_size = f"b{len(self.lines)}", len(self.cache)
        self.target.record_branch(len(self.lines), None, None)
        self.emit(f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:")
        yield
        self.target.record_branch(len(self.lines), None, jump_to)
        self.emit(f"br label %{jump_to or label + '.end'}", f"{label}.end:")
        while len(self.cache) > cache_size:
            self.cache.popitem()

    @contextmanager
    def for_loop(self, count: Index) -> Iterator[UniformIndex]:
        """Run the body for each index below `count`."""
        counter = IndexVariable(self, 0)
        loop_label = self.emit_loop_label()
        index = counter.load()
        with self.if_block(index.is_below(count), jump_to=loop_label):
            yield index
            counter.store(index + 1)


class Variable:
    """A `Value` that a loop or a branch changes."""

    def __init__(self, emitter: Emitter, initial: Value) -> None:
        self._emitter = emitter
        self._dtype = initial.dtype
        self._pointer = emitter.allocate_stack(emitter.get_value_type(initial.dtype))
        self.store(initial)

    def load(self) -> Value:
        """Return the current value."""
        instruction = f"load {self._emitter.get_value_type(self._dtype)}, ptr {self._pointer}"
        return Value(self._emitter.emit_uncached(instruction), self._dtype)

    def store(self, value: Value) -> None:
        """Replace the current value by `value`."""
        self._emitter.emit(f"store {self._emitter.format_operand(value)}, ptr {self._pointer}")


class IndexVariable:
    """A `UniformIndex` that a loop changes."""

    def __init__(self, emitter: Emitter, initial: Index) -> None:
        self._emitter = emitter
        self._type = emitter.target.index_type
        self._pointer = emitter.allocate_stack(self._type)
        self.store(initial)

    def load(self) -> UniformIndex:
        """Return the current index."""
        register = self._emitter.emit_uncached(f"load {self._type}, ptr {self._pointer}")
        return UniformIndex(self._emitter, register)

    def store(self, index: Index) -> None:
        """Replace the current index by `index`."""
        self._emitter.emit(f"store {self._type} {index}, ptr {self._pointer}")


def derive_symbol_name(text: str) -> str:
    """Return a name for a function that no function with another `text` has."""
    return "jaxpg_" + hashlib.sha256(text.encode()).hexdigest()[:32]
