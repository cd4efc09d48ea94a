"""Loads and stores of consecutive rows, one for each lane, which are faster than gathers."""

from collections.abc import Sequence

from jaxpg.compiler.lowering.emitter import Emitter, Index, UniformIndex, Value
from jaxpg.compiler.lowering.memory import Buffer


def load_consecutive(buffer: Buffer, start: Index, count: UniformIndex) -> Value:
    """Return the `count` elements from the flat index `start` on, and 0 in the remaining lanes."""
    emitter = buffer.emitter
    vector_type = emitter.get_vector_type(buffer.element_type)
    name = f"llvm.masked.load.{emitter.get_intrinsic_suffix(buffer.element_type)}.p0"
    address = "ptr", buffer.get_address(start)
    mask = _emit_prefix_mask(emitter, emitter.lane_count, count)
    call = emitter.format_call(name, vector_type, address, mask, (vector_type, "zeroinitializer"))
    return buffer.decode(emitter.emit_cached(call))


def store_rows(
    buffer: Buffer, first_row: Index, row_count: UniformIndex, columns: Sequence[Value]
) -> None:
    """Write the `columns` of the first `row_count` lanes as rows, from `first_row` on."""
    emitter, row_size, lane_count = buffer.emitter, len(columns), buffer.emitter.lane_count
    size = lane_count * row_size
    column_type = emitter.get_vector_type(buffer.element_type)
    matrix_type = f"<{size} x {buffer.element_type}>"
    column_suffix = emitter.get_intrinsic_suffix(buffer.element_type)
    matrix_suffix = emitter.get_intrinsic_suffix(buffer.element_type, row_size)

    matrix, insert = "poison", f"llvm.vector.insert.{matrix_suffix}.{column_suffix}"
    for position, column in enumerate(columns):
        operands = (matrix_type, matrix), (column_type, buffer.encode(column))
        call = emitter.format_call(insert, matrix_type, *operands, ("i64", position * lane_count))
        matrix = emitter.emit_cached(call)
    order = ", ".join(f"i32 {i % row_size * lane_count + i // row_size}" for i in range(size))
    transposed = emitter.emit_cached(
        f"shufflevector {matrix_type} {matrix}, {matrix_type} poison, <{size} x i32> <{order}>"
    )
    address = "ptr", buffer.get_address(first_row * row_size)
    mask = _emit_prefix_mask(emitter, size, row_count * row_size)
    store = f"llvm.masked.store.{matrix_suffix}.p0"
    emitter.emit(emitter.format_call(store, "void", (matrix_type, transposed), address, mask))


def _emit_prefix_mask(emitter: Emitter, size: int, count: UniformIndex) -> tuple[str, str]:
    """Return the (type, text) of a mask of this `size` whose first `count` elements are set."""
    mask_type, limit = f"<{size} x i1>", emitter.emit_cached(f"trunc i64 {count} to i32")
    name = f"llvm.get.active.lane.mask.v{size}i1.i32"
    call = emitter.format_call(name, mask_type, ("i32", 0), ("i32", limit))
    return mask_type, emitter.emit_cached(call)
