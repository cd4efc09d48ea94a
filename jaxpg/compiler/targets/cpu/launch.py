"""How a CPU kernel finds its arrays and its share of the items.

A kernel is a function `(ptr %frame, i64 %chunk)` of XLA's call frame and a chunk of the items. It
reads the number of items from the frame, so one kernel serves batches of any size.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from jaxpg.compiler.host import ffi
from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.dtypes import INT
from jaxpg.compiler.lowering.emitter import Emitter, Index, UniformIndex, Value
from jaxpg.compiler.lowering.indices import SMALL_SIZE
from jaxpg.compiler.lowering.kernel_bodies import write_row
from jaxpg.compiler.lowering.memory import Buffer
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.compiler.targets.cpu.masked_access import store_rows

PARAMETERS = "ptr %frame, i64 %chunk"
CHUNK_SIZE = 64  # items that a thread takes at a time


def get_argument(emitter: Emitter, position: int, dtype: np.dtype) -> Buffer:
    """Implement `Target.get_argument`."""
    return Buffer(emitter, ffi.load_buffer_field(emitter, "args", position, "data"), dtype)


def get_result(emitter: Emitter, position: int, dtype: np.dtype) -> Buffer:
    """Implement `Target.get_result`."""
    return Buffer(emitter, ffi.load_buffer_field(emitter, "rets", position, "data"), dtype)


def load_axis_size(emitter: Emitter, position: int, axis: int) -> UniformIndex:
    """Return the size of an `axis` of the argument at `position`."""
    sizes = ffi.load_buffer_field(emitter, "args", position, "dims")
    pointer = emitter.emit_cached(f"getelementptr i64, ptr {sizes}, i64 {axis}")
    return emitter.emit_index(f"load i64, ptr {pointer}")


def get_chunk_index(emitter: Emitter) -> UniformIndex:
    """Return the index of the chunk that this call computes."""
    return UniformIndex(emitter, "%chunk")


def get_chunk_range(emitter: Emitter, item_count: Index) -> tuple[UniformIndex, UniformIndex]:
    """Return the index of the chunk's first item, and the index after its last."""
    start = get_chunk_index(emitter) * CHUNK_SIZE
    return start, (start + CHUNK_SIZE).limit_to(item_count)


def divide_rounding_up(dividend: UniformIndex, divisor: int) -> UniformIndex:
    """Return how many groups of `divisor` hold `dividend` items."""
    return (dividend + (divisor - 1)) // divisor


def select_rows(buffer: Buffer, rows: Value, row_size: int) -> Buffer:
    """Implement `Target.select_rows`."""
    stride = buffer.emitter.make_constant(row_size, INT)
    return buffer._replace(lane_offsets=scalars.multiply(buffer.emitter, rows, stride))


@contextmanager
def loop_over_items(emitter: Emitter, position: int) -> Iterator[tuple[Value, Callable]]:
    """Implement `Target.loop_over_items`, with a vector of the chunk's items in each iteration."""
    item_count, lane_count = load_axis_size(emitter, position, 0), emitter.lane_count
    start, end = get_chunk_range(emitter, item_count)
    with emitter.for_loop(divide_rounding_up(end - start, lane_count)) as iteration:
        first_item = start + iteration * lane_count
        items = scalars.add(
            emitter, emitter.broadcast_index(first_item), emitter.get_lane_indices()
        )
        # Lanes beyond the last item repeat it, so they access nothing out of range.
        items = scalars.apply_binary(emitter, "min", items, emitter.broadcast_index(item_count - 1))

        def write_result(position: int, tensor: Tensor, time: Index) -> None:
            result, row_offset = get_result(emitter, position, tensor.dtype), item_count * time
            if 0 < tensor.size <= SMALL_SIZE:
                first_row = first_item + row_offset
                row_count = (item_count - first_item).limit_to(lane_count)
                store_rows(result, first_row, row_count, tensor.get_elements())
            else:
                rows = scalars.add(emitter, items, emitter.broadcast_index(row_offset))
                write_row(tensor, position, rows)

        yield items, write_result
