"""Branches that only some lanes take, and the arrays that loops and branches change."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.dtypes import BOOL
from jaxpg.compiler.lowering.emitter import Emitter, Value, Variable
from jaxpg.compiler.lowering.indices import SMALL_SIZE
from jaxpg.compiler.lowering.tensors import Tensor


@contextmanager
def restrict_lanes(emitter: Emitter, mask: Value) -> Iterator[Value]:
    """Deactivate the lanes outside `mask` in the body, so that they keep no loop running."""
    outer_lanes = emitter.active_lanes
    emitter.active_lanes = scalars.bitwise_and(emitter, outer_lanes, mask)
    yield emitter.active_lanes
    emitter.active_lanes = outer_lanes


@contextmanager
def if_any_lane(emitter: Emitter, mask: Value, jump_to: str | None = None) -> Iterator[Value]:
    """Run the body for the active lanes in `mask`, which it yields, unless there is none.

    After the body, control goes to the label `jump_to`, if any.
    """
    with (
        restrict_lanes(emitter, mask) as lanes,
        emitter.if_block(emitter.reduce_any(lanes), jump_to=jump_to),
    ):
        if emitter.lane_count == 1:  # That lane is active, so no old value has to stay live.
            emitter.active_lanes = emitter.make_constant(True, BOOL)
        yield emitter.active_lanes


class Carry:
    """Arrays that a loop or a branch changes.

    Each has a variable for each element. If the target shares arrays, a large one is in memory.
    """

    def __init__(
        self, emitter: Emitter, initial: Sequence[Tensor], *, is_initialized: bool = True
    ) -> None:
        """Allocate the arrays. Without `is_initialized`, those in memory start undefined."""
        self._emitter = emitter
        self._initial = initial
        self._slots = [self._allocate_slot(tensor, is_initialized) for tensor in initial]

    def __len__(self) -> int:
        return len(self._slots)

    def load(self) -> list[Tensor]:
        """Return the current arrays."""
        return list(map(self._load_slot, self._slots, self._initial))

    def store(self, tensors: Sequence[Tensor], mask: Value | None = None) -> None:
        """Replace the arrays by `tensors`, which may read them, in the lanes of `mask` or all."""
        tensors = list(tensors)
        overwritten = [x.materialize().allocation for x in self._slots if isinstance(x, Tensor)]
        for position, (slot, tensor) in enumerate(zip(self._slots, tensors, strict=True)):
            if not (isinstance(slot, Tensor) and tensor.is_lazy) or tensor is slot:
                continue
            if tensor.buffer and tensor.buffer.allocation in overwritten:
                # Without its buffer, `materialize` makes a copy.
                tensor = tensors[position] = Tensor(
                    self._emitter, tensor.shape, tensor.dtype, tensor.__getitem__, is_lazy=True
                )
            tensor.materialize()
        self.overwrite(tensors, mask)

    def overwrite(self, tensors: Sequence[Tensor], mask: Value | None = None) -> None:
        """Do what `store` does, for `tensors` that do not read the arrays in memory."""
        pairs = list(zip(self._slots, tensors, strict=True))
        for slot, tensor in pairs:
            if isinstance(slot, list):
                for variable, value in zip(slot, tensor.get_elements(), strict=True):
                    if mask is not None:
                        value = scalars.select(self._emitter, mask, value, variable.load())
                    variable.store(value)
        for slot, tensor in pairs:
            if isinstance(slot, Tensor) and tensor is not slot:
                tensor.write(slot.materialize())

    def _allocate_slot(self, tensor: Tensor, is_initialized: bool) -> Tensor | list[Variable]:
        emitter = self._emitter
        if not (emitter.target.has_shared_arrays and tensor.size > SMALL_SIZE):
            return [Variable(emitter, value) for value in tensor.get_elements()]
        buffer = emitter.target.allocate_array(emitter, tensor.dtype, tensor.shape)
        if is_initialized:
            tensor.write(buffer)
        return Tensor.from_buffer(tensor.shape, buffer)

    def _load_slot(self, slot: Tensor | list[Variable], initial: Tensor) -> Tensor:
        if isinstance(slot, Tensor):
            return slot
        variables = dict(zip(np.ndindex(*initial.shape), slot, strict=True))
        return Tensor.unroll(
            self._emitter, initial.shape, initial.dtype, lambda index: variables[index].load()
        )
