"""Sums of a float array over all the steps that a kernel takes."""

import math
from functools import partial, reduce

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.dtypes import FLOAT
from jaxpg.compiler.lowering.emitter import Emitter, Index, Value
from jaxpg.compiler.lowering.indices import MultiIndex, iterate_indices, ravel_index
from jaxpg.compiler.lowering.memory import Buffer
from jaxpg.compiler.lowering.tensors import Tensor

# A sum in each lane takes a vector for each element, and only this many stay in the cache.
MAX_LANEWISE_SIZE = 512


class Accumulator:
    """The sum of a term over lanes and iterations.

    Usually each lane has its own sum, and the lanes are added at the end. A large sum of outer
    products, such as a layer's gradient, is added across the lanes at once. It is then stored as
    one matrix, whose longer axis is divided into vectors.
    """

    def __init__(self, emitter: Emitter, term: Tensor) -> None:
        """Allocate the sum of terms that are like `term`."""
        if term.dtype != FLOAT:
            raise UnsupportedError(f"a sum of the type {term.dtype}")
        self._emitter, self._shape = emitter, term.shape
        self._is_matrix = (
            bool(term.outer_products)
            and term.size > MAX_LANEWISE_SIZE
            and max(term.shape) >= emitter.lane_count
        )
        self._vector_count = term.size
        if self._is_matrix:
            self._is_transposed = term.shape[0] > term.shape[1]
            self._vectors_per_row = math.ceil(max(term.shape) / emitter.lane_count)
            self._vector_count = min(term.shape) * self._vectors_per_row
        self._sums = emitter.target.allocate_private(emitter, FLOAT, self._vector_count)

    def format_reset(self) -> str:
        """Return the instruction that sets the sum to 0, which belongs before the loop."""
        byte_count = FLOAT.itemsize * self._emitter.lane_count * self._vector_count
        operands = ("ptr", self._sums.pointer), ("i8", 0), ("i64", byte_count), ("i1", 0)
        return self._emitter.format_call("llvm.memset.p0.i64", "void", *operands)

    def add(self, term: Tensor, mask: Value) -> None:
        """Add the lanes of `term` that are in `mask`."""
        if self._is_matrix:
            for pair in term.outer_products:
                left, right = reversed(pair) if self._is_transposed else pair
                self._add_outer_product(left, right, mask)
        else:
            for index in term.iterate_indices():
                self._add_vector(
                    ravel_index(index, term.shape), self._mask_lanes(term[index], mask)
                )

    def write(self, result: Buffer) -> None:
        """Copy the sum to `result`, which is one array for all lanes."""
        for index in iterate_indices(self._emitter, self._shape):
            total = self._load_element(index) if self._is_matrix else self._add_lanes(index)
            address = result.get_address(ravel_index(index, self._shape))
            self._emitter.emit(f"store float {total}, ptr {address}")

    def _load_element(self, index: MultiIndex) -> str:
        row, column = reversed(index) if self._is_transposed else index
        row_size = self._vectors_per_row * self._emitter.lane_count
        address = _view_as_flat(self._sums).get_address(row * row_size + column)
        return self._emitter.emit_uncached(f"load float, ptr {address}")

    def _add_lanes(self, index: MultiIndex) -> str:
        emitter, sums = self._emitter, self._load_vector(ravel_index(index, self._shape))
        name = f"llvm.vector.reduce.fadd.{emitter.get_intrinsic_suffix('float')}"
        operands = ("float", "-0.0"), (emitter.get_value_type(FLOAT), sums.text)
        return emitter.emit_uncached(emitter.format_call(name, "float", *operands, flags="reassoc"))

    def _add_outer_product(self, left: Tensor, right: Tensor, mask: Value) -> None:
        """Add the sum over lanes of `left ⊗ right`, transposing tiles of `right` in registers."""
        emitter, lane_count = self._emitter, self._emitter.lane_count
        add = partial(scalars.add, emitter)
        left_buffer = left.materialize()
        if not left_buffer.is_interleaved:
            left_buffer = emitter.target.allocate_private(emitter, FLOAT, left.size)
            left.write(left_buffer)
        left_scalars, right_buffer = _view_as_flat(left_buffer), right.materialize()
        with emitter.for_loop(self._vectors_per_row) as tile:
            start = tile * lane_count
            columns = [(start + offset).limit_to(right.size - 1) for offset in range(lane_count)]
            tile_by_lane = _transpose_vectors(
                emitter, [self._mask_lanes(right_buffer.load(column), mask) for column in columns]
            )
            with emitter.for_loop(left.size) as row:
                products = [
                    scalars.multiply(emitter, left_scalars.load(row * lane_count + lane), vector)
                    for lane, vector in enumerate(tile_by_lane)
                ]
                # Two independent chains of additions hide half of their latency.
                chains = (reduce(add, products[first::2]) for first in (0, 1))
                self._add_vector(row * self._vectors_per_row + tile, add(*chains))

    def _mask_lanes(self, value: Value, mask: Value) -> Value:
        return scalars.select(self._emitter, mask, value, self._emitter.make_constant(0, FLOAT))

    def _add_vector(self, index: Index, value: Value) -> None:
        self._sums.store(index, scalars.add(self._emitter, self._load_vector(index), value))

    def _load_vector(self, index: Index) -> Value:
        """Return the current sums. `Buffer.load` would reuse a load from before the last store."""
        load = f"load {self._emitter.get_value_type(FLOAT)}, ptr {self._sums.get_address(index)}"
        return Value(self._emitter.emit_uncached(load), FLOAT)


def _view_as_flat(buffer: Buffer) -> Buffer:
    """Return an interleaved `buffer` as one array that all lanes share."""
    return buffer._replace(lane_offsets=None, is_interleaved=False)


def _transpose_vectors(emitter: Emitter, vectors: list[Value]) -> list[Value]:
    """Return the transpose of a square of `vectors`, by repeatedly interleaving its halves."""
    lane_count, half = emitter.lane_count, emitter.lane_count // 2

    def interleave(a: Value, b: Value, start: int) -> Value:
        lanes = [start + lane // 2 + lane % 2 * lane_count for lane in range(lane_count)]
        return scalars.shuffle(emitter, a, b, lanes)

    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [interleave(a, b, start) for a, b in pairs for start in (0, half)]
    return vectors
