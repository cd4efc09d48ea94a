"""Arrays in memory, addressed by flat indices."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.dtypes import BOOL, BYTE, INT, format_literal, get_storage_type
from jaxpg.compiler.lowering.emitter import Emitter, Index, LaneIndex, UniformIndex, Value
from jaxpg.compiler.lowering.indices import MultiIndex, ravel_index


class SharedAllocation(Protocol):
    """Memory of several threads, whose target derives barriers from the accesses to it."""

    def record_read(self) -> None:
        """Note that the next instruction reads the memory."""

    def record_write(self) -> None:
        """Note that the next instruction writes the memory."""


class Buffer(NamedTuple):
    """An array in memory. Lane `l` has element `i` at `pointer[lane_offsets[l] + i * stride]`.

    Attributes:
        emitter: That of the function which accesses it.
        pointer: The LLVM register or global with its address.
        dtype: That of its elements.
        lane_offsets: The start of each lane's own array, or None if all lanes share one array.
        is_interleaved: Whether the stride is the number of lanes, so that element `i` of all lanes
            is one vector. Otherwise the stride is 1.
        is_aligned: Whether `pointer` is aligned for the target's vector loads.
        padded_shape: The shape by which flat indices are computed, if the rows are padded.
        allocation: The memory that it lies in, if several threads share that.
    """

    emitter: Emitter
    pointer: str
    dtype: np.dtype
    lane_offsets: Value | None = None
    is_interleaved: bool = False
    is_aligned: bool = False
    padded_shape: tuple[int, ...] | None = None
    allocation: SharedAllocation | None = None

    @classmethod
    def from_interleaved(cls, emitter: Emitter, pointer: str, dtype: np.dtype) -> "Buffer":
        """Return the buffer at `pointer` that has a vector for each element."""
        return cls(emitter, pointer, dtype, emitter.get_lane_indices(), is_interleaved=True)

    @classmethod
    def from_constant(cls, emitter: Emitter, array: np.ndarray) -> "Buffer":
        """Return `array` as a constant table of the kernel."""
        element_type = get_storage_type(array.dtype)
        name = "table" + hashlib.sha256(element_type.encode() + array.tobytes()).hexdigest()[:16]
        if name not in emitter.declarations:
            elements = ", ".join(f"{element_type} {format_literal(x)}" for x in array.flat)
            table = f"[{array.size} x {element_type}] [{elements}]"
            emitter.declarations[name] = f"@{name} = private constant {table}"
        return cls(emitter, f"@{name}", array.dtype)

    @property
    def element_type(self) -> str:
        """The LLVM type of an element in memory."""
        return get_storage_type(self.dtype)

    def ravel_index(self, index: MultiIndex, shape: Sequence[int]) -> Index:
        """Return the flat index of an element of an array of this `shape`, with any padding."""
        return ravel_index(index, self.padded_shape or shape)

    def get_row(self, index: Index, row_shape: Sequence[int]) -> "Buffer":
        """Return row `index` of an array of the shape `[..., *row_shape]`."""
        padded_shape = self.padded_shape and self.padded_shape[1:]
        row_size = math.prod(padded_shape or row_shape)
        return self._replace(
            pointer=self.get_address(index * row_size),
            is_aligned=self.is_aligned and row_size % self.emitter.target.vector_load_size == 0,
            padded_shape=padded_shape,
        )

    def get_address(self, index: Index) -> str:
        """Return a pointer to the first lane's element at the flat `index`."""
        emitter, index_type = self.emitter, self.emitter.target.index_type
        stride_type = self.element_type
        if self.is_interleaved:
            stride_type = emitter.get_vector_type(stride_type)
        base = self.pointer
        if isinstance(index, UniformIndex) and index.offset:
            base, index = self.get_address(UniformIndex(emitter, index.text)), index.offset
        return emitter.emit_cached(f"getelementptr {stride_type}, ptr {base}, {index_type} {index}")

    def load(self, index: Index) -> Value:
        """Return each lane's element at the flat `index`."""
        emitter, element_type = self.emitter, self.element_type
        if self.allocation:
            self.allocation.record_read()
        start, offset, size = self._find_aligned_group(index)
        if size > 1:
            group_type, address = f"<{size} x {element_type}>", self.get_address(start)
            group = emitter.emit_cached(f"load {group_type}, ptr {address}, align {4 * size}")
            operands = f"{group_type} {group}, {group_type} poison, <1 x i32> <i32 {offset}>"
            return self.decode(emitter.emit_cached(f"shufflevector {operands}"))
        address, lane_offsets, is_contiguous = self._locate(index)
        if is_contiguous:
            vector_type = emitter.get_vector_type(element_type)
            load = f"load {vector_type}, ptr {address}, align {self._element_alignment}"
            return self.decode(emitter.emit_cached(load))
        if lane_offsets is None:
            scalar = emitter.emit_cached(f"load {element_type}, ptr {address}")
            return self.decode(emitter.broadcast_scalar(element_type, scalar))
        return self._emit_gather(address, lane_offsets)

    def gather(self, indices: Value) -> Value:
        """Return each lane's element at that lane's flat index, which must be in range."""
        emitter = self.emitter
        if self.is_interleaved:
            stride = emitter.make_constant(emitter.lane_count, INT)
            indices = scalars.multiply(emitter, indices, stride)
        if self.lane_offsets is not None:
            indices = scalars.add(emitter, indices, self.lane_offsets)
        return self._emit_gather(self.pointer, indices)

    def store(self, index: Index, value: Value) -> None:
        """Write each lane's `value` at the flat `index`. A scatter omits the inactive lanes."""
        emitter, element_type = self.emitter, self.element_type
        address, lane_offsets, is_contiguous = self._locate(index)
        if self.allocation:
            self.allocation.record_write()
        vector_type, vector = emitter.get_vector_type(element_type), self.encode(value)
        if is_contiguous:
            alignment = self._element_alignment
            emitter.emit(f"store {vector_type} {vector}, ptr {address}, align {alignment}")
        elif lane_offsets is None:
            scalar = emitter.emit_cached(f"extractelement {vector_type} {vector}, i32 0")
            emitter.emit(f"store {element_type} {scalar}, ptr {address}")
        else:
            pointers = self._emit_pointers(address, lane_offsets)
            mask = emitter.get_value_type(BOOL), emitter.active_lanes.text
            name = self._get_masked_intrinsic("scatter")
            emitter.emit(emitter.format_call(name, "void", (vector_type, vector), pointers, mask))

    def store_all(self, elements: Sequence[tuple[Index, Value]]) -> None:
        """Write (flat index, value) pairs, with one instruction for each complete aligned group."""
        groups: dict[tuple[Index, int], dict[int, Value]] = {}
        for index, value in elements:
            start, offset, size = self._find_aligned_group(index)
            groups.setdefault((start, size), {})[offset] = value
        for (start, size), values in groups.items():
            if len(values) == size > 1:
                self._store_group(start, values)
            else:
                for offset, value in values.items():
                    self.store(start + offset, value)

    def encode(self, value: Value) -> str:
        """Return the text of `value` in the type that it has in memory."""
        return (scalars.convert(self.emitter, value, BYTE) if self.dtype == BOOL else value).text

    def decode(self, register: str) -> Value:
        """Return the value of a `register` that was loaded from this buffer."""
        if self.dtype == BOOL:
            return scalars.convert(self.emitter, Value(register, BYTE), BOOL)
        return Value(register, self.dtype)

    @property
    def _element_alignment(self) -> int:
        """A vector may start at any element. With less than this, a GPU would read single bytes."""
        return min(self.dtype.itemsize, 4)

    def _find_aligned_group(self, index: Index) -> tuple[Index, int, int]:
        """Return the aligned elements around `index`: their start, its offset, and their count."""
        if not (self.is_aligned and self.dtype.itemsize == 4) or isinstance(index, LaneIndex):
            return index, 0, 1
        is_dynamic = isinstance(index, UniformIndex)
        factor, constant = (index.factor, index.offset) if is_dynamic else (0, index)  # type: ignore[union-attr]
        size = math.gcd(factor, self.emitter.target.vector_load_size)
        offset: int = constant % size  # type: ignore[assignment]
        return index + -offset, offset, size

    def _store_group(self, start: Index, values: dict[int, Value]) -> None:
        """Write `values`, by their offsets from the aligned index `start`, as one vector."""
        emitter, size = self.emitter, len(values)
        group_type, group = f"<{size} x {self.element_type}>", "poison"
        for offset, value in values.items():
            scalar = emitter.emit_cached(f"extractelement {emitter.format_operand(value)}, i32 0")
            operands = f"{group_type} {group}, {self.element_type} {scalar}, i32 {offset}"
            group = emitter.emit_cached(f"insertelement {operands}")
        emitter.emit(f"store {group_type} {group}, ptr {self.get_address(start)}, align {4 * size}")
        if self.allocation:
            self.allocation.record_write()

    def _locate(self, index: Index) -> tuple[str, Value | None, bool]:
        """Return an address, any offsets of the lanes from it, and whether they are contiguous."""
        if not isinstance(index, LaneIndex):
            return self.get_address(index), self.lane_offsets, self.is_interleaved
        if index.start is None:
            return self.pointer, index.indices, False
        return self.get_address(index.start), None, True

    def _emit_gather(self, address: str, lane_offsets: Value) -> Value:
        emitter = self.emitter
        vector_type = emitter.get_vector_type(self.element_type)
        pointers = self._emit_pointers(address, lane_offsets)
        mask = emitter.get_value_type(BOOL), emitter.make_constant(True, BOOL).text
        name = self._get_masked_intrinsic("gather")
        call = emitter.format_call(name, vector_type, pointers, mask, (vector_type, "poison"))
        return self.decode(emitter.emit_cached(call))

    def _emit_pointers(self, address: str, lane_offsets: Value) -> tuple[str, str]:
        """Return the (type, text) of the pointers of a gather or a scatter."""
        emitter = self.emitter
        operands = f"{self.element_type}, ptr {address}, {emitter.format_operand(lane_offsets)}"
        return emitter.get_vector_type("ptr"), emitter.emit_cached(f"getelementptr {operands}")

    def _get_masked_intrinsic(self, name: str) -> str:
        values, pointers = map(self.emitter.get_intrinsic_suffix, (self.element_type, "ptr"))
        return f"llvm.masked.{name}.{values}.{pointers}"


def allocate_interleaved(emitter: Emitter, dtype: np.dtype, size: int) -> Buffer:
    """Return stack memory for `size` elements in each lane."""
    vector_type = emitter.get_vector_type(get_storage_type(dtype))
    pointer = emitter.allocate_stack(vector_type, size, emitter.lane_count * dtype.itemsize)
    return Buffer.from_interleaved(emitter, pointer, dtype)


def allocate_private_array(emitter: Emitter, dtype: np.dtype, shape: Sequence[int]) -> Buffer:
    """Implement `Target.allocate_array` for a target in which one thread computes a whole item."""
    return emitter.target.allocate_private(emitter, dtype, math.prod(shape))
