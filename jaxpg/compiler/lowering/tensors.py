"""The arrays of one item.

An unrolled tensor has a `Value` for each element, so that moving elements costs nothing and
constants fold. A lazy tensor is a function of a run-time index, which is evaluated in the loop that
finally reads it. So elementwise operations fuse, and the code does not grow with the array.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.dtypes import KEY, get_dtype
from jaxpg.compiler.lowering.emitter import Emitter, Value
from jaxpg.compiler.lowering.indices import (
    SMALL_SIZE,
    MultiIndex,
    iterate_indices,
    ravel_index,
    unravel_index,
)
from jaxpg.compiler.lowering.memory import Buffer

MAX_UNROLLED_SIZE = 256  # where a loop could be used instead
MAX_STATE_SIZE = 384  # where unrolling is required: for a carry, or an array that is scattered to
MAX_SPARSE_SIZE = 2**16  # of any array in a routine
MAX_CONSTANT_SIZE = 2**14
# From this cost on, a lazy tensor with several readers is computed once and stored.
MATERIALIZE_COST = 8
# Evaluating a lazy tensor takes a few Python frames for each operation behind it.
MAX_LAZY_DEPTH = 48


@dataclass(eq=False)
class Tensor:
    """An array, as a function from an index to a value.

    Attributes:
        emitter: That of the function which computes it.
        shape: That of one item's array.
        dtype: That of its elements.
        compute_element: Returns the element at an index, and emits any instructions for it.
        is_lazy: Whether `compute_element` takes run-time indices. Otherwise it takes only ints.
        cost: Roughly the number of operations behind each element of a lazy tensor.
        fill_value: The value of all elements, if they are the same.
        buffer: The memory that the elements are loaded from, if any.
        outer_products: The pairs of vectors whose outer products sum to this matrix, if known.
    """

    emitter: Emitter
    shape: tuple[int, ...]
    dtype: np.dtype
    compute_element: Callable[[Any], Value]
    is_lazy: bool = False
    cost: int = 0
    fill_value: Value | None = None
    buffer: Buffer | None = None
    outer_products: Sequence[tuple["Tensor", "Tensor"]] = ()

    @classmethod
    def from_function(
        cls,
        emitter: Emitter,
        shape: Sequence[int],
        dtype: np.dtype,
        compute_element: Callable[[MultiIndex], Value],
        *sources: "Tensor",
    ) -> "Tensor":
        """Return an unrolled or a lazy tensor, whichever suits its size and its `sources`.

        `compute_element(index)` must depend on `index` only through elements of `sources`, if
        there are any.
        """
        size = math.prod(shape)
        if size and sources and all(source.fill_value for source in sources):
            return cls.from_value(emitter, shape, compute_element((0,) * len(shape)))
        has_lazy_source = any(source.is_lazy for source in sources)
        max_unrolled_size = SMALL_SIZE if has_lazy_source else emitter.target.max_unrolled_size
        if emitter.is_sparse or size <= max_unrolled_size:
            return cls.unroll(emitter, shape, dtype, compute_element)
        for source in sources:
            if source.is_unrolled:
                source.materialize()  # now, and not in each iteration of the loop that reads it
            elif emitter.target.has_shared_arrays and source.size < size:
                source.materialize_if_costly()  # Several threads read each element.
        cost = 1 + max((x.cost for x in sources if not x._is_materialized), default=0)
        tensor = cls(emitter, tuple(shape), dtype, compute_element, is_lazy=True, cost=cost)
        if cost > MAX_LAZY_DEPTH:
            tensor.materialize()
        return tensor

    @classmethod
    def unroll(
        cls,
        emitter: Emitter,
        shape: Sequence[int],
        dtype: np.dtype,
        compute_element: Callable[[Any], Value],
    ) -> "Tensor":
        """Return a tensor whose elements are all computed now, by `compute_element(index)`."""
        check_unrollable(emitter, shape)
        elements = {index: compute_element(index) for index in np.ndindex(*shape)}
        is_filled = len({value.text for value in elements.values()}) == 1
        fill_value = next(iter(elements.values())) if is_filled else None
        return cls(emitter, tuple(shape), dtype, elements.__getitem__, fill_value=fill_value)

    @classmethod
    def from_value(cls, emitter: Emitter, shape: Sequence[int], value: Value) -> "Tensor":
        """Return a tensor whose elements all equal `value`."""
        return cls(emitter, tuple(shape), value.dtype, lambda _: value, fill_value=value)

    @classmethod
    def from_buffer(cls, shape: Sequence[int], buffer: Buffer) -> "Tensor":
        """Return the array of this `shape` that `buffer` holds."""

        def load_element(index: MultiIndex) -> Value:
            return buffer.load(buffer.ravel_index(index, shape))

        emitter, dtype = buffer.emitter, buffer.dtype
        return cls(emitter, tuple(shape), dtype, load_element, is_lazy=True, buffer=buffer)

    @classmethod
    def from_constant(cls, emitter: Emitter, constant: Any, aval: Any) -> "Tensor":
        """Return a jaxpr's `constant`, which is an array of the type `aval` or already a tensor."""
        if isinstance(constant, Tensor):
            return constant
        dtype = get_dtype(aval)
        if dtype == KEY:
            words = np.asarray(jax.random.key_data(constant), KEY)
            constant = words[..., 1] << KEY.type(32) | words[..., 0]
        array = np.asarray(constant).astype(dtype)
        if emitter.is_sparse or array.size <= MAX_UNROLLED_SIZE:
            return cls.unroll(
                emitter, array.shape, dtype, lambda i: emitter.make_constant(array[i], dtype)
            )
        if array.size > MAX_CONSTANT_SIZE:
            limit = f"{MAX_CONSTANT_SIZE:,}"
            raise UnsupportedError(f"a constant of size {array.size:,}, above {limit}")
        return cls.from_buffer(array.shape, Buffer.from_constant(emitter, array))

    @classmethod
    def make_zeros(cls, emitter: Emitter, aval: Any) -> "Tensor":
        """Return zeros of the type `aval`."""
        return cls.from_value(emitter, aval.shape, emitter.make_constant(0, get_dtype(aval)))

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def is_unrolled(self) -> bool:
        """Whether the elements are distinct values, which a loop can read only through memory."""
        return not (self.is_lazy or self.fill_value)

    def __getitem__(self, index: MultiIndex) -> Value:
        """Return the element at `index`, which must be in range."""
        emitter = self.emitter
        if self.fill_value:
            return self.fill_value
        if self.is_lazy and not self._is_materialized:
            return emitter.memoize((self, index), lambda: self.compute_element(index))
        if not self.is_lazy and all(isinstance(axis_index, int) for axis_index in index):
            return self.compute_element(index)
        if not self.is_lazy and emitter.target.has_shared_arrays and self.size <= SMALL_SIZE:
            return self.gather(emitter.broadcast_index(ravel_index(index, self.shape)))
        buffer = self.materialize()
        return buffer.load(buffer.ravel_index(index, self.shape))

    def gather(self, flat_indices: Value) -> Value:
        """Return for each lane the element at that lane's flat index, which must be in range."""
        emitter = self.emitter
        if self.fill_value:
            return self.fill_value
        # `Buffer.gather` would neither skip the padding of shared arrays nor record the read.
        is_shared = self.is_lazy and emitter.target.has_shared_arrays
        if flat_indices.constant is not None or is_shared:
            return self[unravel_index(emitter.extract_index(flat_indices), self.shape)]
        if self.size > SMALL_SIZE:
            return self.materialize().gather(flat_indices)
        result, *other_elements = self.get_elements()
        for flat_index, element in enumerate(other_elements, 1):
            is_selected = scalars.is_equal(emitter, flat_indices, flat_index)
            result = scalars.select(emitter, is_selected, element, result)
        return result

    def get_elements(self) -> list[Value]:
        """Return all elements, in row-major order."""
        check_unrollable(self.emitter, self.shape)
        return [self[index] for index in np.ndindex(*self.shape)]

    def iterate_indices(self) -> Iterator[MultiIndex]:
        """Yield the index of each element. For a large tensor, the caller's code is in a loop."""
        if self.is_unrolled:
            return np.ndindex(*self.shape)
        return iterate_indices(self.emitter, self.shape)

    def materialize(self) -> Buffer:
        """Return the tensor in memory, where it is computed once however often it is read."""
        return self.buffer or self.emitter.memoize(self, self._copy_to_memory)

    def materialize_if_costly(self) -> None:
        """Compute a lazy tensor now, if that is cheaper than computing it for each reader."""
        if self.cost >= MATERIALIZE_COST:
            self.materialize()

    def write(self, buffer: Buffer) -> None:
        """Copy all elements into `buffer`."""
        self.emitter.target.write_tensor(self, buffer)

    @property
    def _is_materialized(self) -> bool:
        return self in self.emitter.cache

    def _copy_to_memory(self) -> Buffer:
        emitter = self.emitter
        if not self.is_lazy and (emitter.is_sparse or self.size <= MAX_UNROLLED_SIZE):
            constants = [value.constant for value in self.get_elements()]
            if all(constant is not None for constant in constants):
                return Buffer.from_constant(emitter, np.array(constants, self.dtype))
        if self.is_lazy:
            buffer = emitter.target.allocate_array(emitter, self.dtype, self.shape)
        else:  # Every thread has all values of an unrolled tensor, so none is exchanged.
            buffer = emitter.target.allocate_private(emitter, self.dtype, self.size)
        self.write(buffer)
        return buffer


def write_elements(tensor: Tensor, buffer: Buffer) -> None:
    """Implement `Target.write_tensor` with one thread that stores the elements sequentially."""
    needs_scatter = buffer.lane_offsets is not None and not buffer.is_interleaved
    if needs_scatter and tensor.is_unrolled and tensor.size > SMALL_SIZE:
        # A scatter is many machine instructions, so one in a loop replaces one for each element.
        tensor = Tensor.from_buffer(tensor.shape, tensor.materialize())
    for index in tensor.iterate_indices():
        buffer.store(ravel_index(index, tensor.shape), tensor[index])


def stage_privately(tensor: Tensor) -> Tensor:
    """Implement `Target.stage_tensor` for a target that has only one kind of memory."""
    tensor.materialize()
    return tensor


def check_unrollable(emitter: Emitter, shape: Sequence[int]) -> None:
    """Raise `UnsupportedError` if `shape` has too many elements to emit instructions for each."""
    size, limit = math.prod(shape), MAX_SPARSE_SIZE if emitter.is_sparse else MAX_STATE_SIZE
    if size > limit:
        raise UnsupportedError(f"a state or an indexed array of size {size:,}, above {limit:,}")
