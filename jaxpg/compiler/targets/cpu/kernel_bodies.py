"""The kernels that only a CPU has. See also `lowering.kernel_bodies`."""

import numpy as np

from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.control_flow import Carry, if_any_lane
from jaxpg.compiler.lowering.dtypes import BOOL, INT
from jaxpg.compiler.lowering.emitter import (
    Emitter,
    FunctionBody,
    IndexVariable,
    UniformIndex,
    Value,
    Variable,
)
from jaxpg.compiler.lowering.interpreter import emit_jaxpr
from jaxpg.compiler.lowering.kernel_bodies import bind_closure_arguments, load_rows, write_row
from jaxpg.compiler.lowering.memory import Buffer
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.compiler.targets.cpu import launch
from jaxpg.compiler.targets.cpu.accumulators import Accumulator
from jaxpg.compiler.targets.cpu.masked_access import load_consecutive, store_rows
from jaxpg.compiler.targets.cpu.target import SingleItemTarget, VectorTarget
from jaxpg.compiler.traced import TracedFunction


def emit_single_call(target: SingleItemTarget, function: TracedFunction) -> FunctionBody:
    """Return a kernel that computes a `function` without arguments once."""
    emitter = Emitter(target)
    results = emit_jaxpr(emitter, bind_closure_arguments(emitter, function), [])
    for position, result in enumerate(results):
        result.write(target.get_result(emitter, position, result.dtype))
    return emitter.finish()


def emit_refilling_scan(
    target: VectorTarget, init: TracedFunction, step: TracedFunction, step_count: int
) -> FunctionBody:
    """Return the kernel of `emit_scan`, in which a lane takes the next item when its scan stops.

    The lanes then write to unrelated rows, which pays only if a step is costly.
    """
    emitter, first_position = Emitter(target), init.closure_size
    init, step = bind_closure_arguments(emitter, init), bind_closure_arguments(emitter, step)
    item_count, zero = (
        launch.load_axis_size(emitter, first_position, 0),
        emitter.make_constant(0, INT),
    )
    start, end = launch.get_chunk_range(emitter, item_count)
    item = Carry(emitter, [Tensor.make_zeros(emitter, x) for x in init.in_avals])
    carry = Carry(emitter, [Tensor.make_zeros(emitter, x) for x in step.in_avals[len(item) + 1 :]])
    item_indices, times = Variable(emitter, zero), Variable(emitter, zero)
    is_running = Variable(emitter, emitter.make_constant(False, BOOL))
    next_item = IndexVariable(emitter, start)

    def write_results(first_result: int, tensors: list[Tensor], time: Value) -> None:
        row_offsets = scalars.multiply(emitter, time, emitter.broadcast_index(item_count))
        rows = scalars.add(emitter, row_offsets, item_indices.load())
        for position, tensor in enumerate(tensors, first_result):
            write_row(tensor, position, rows)

    loop_label = emitter.emit_loop_label()
    is_idle = scalars.invert(emitter, is_running.load())
    new_indices, is_refilled = _assign_items(emitter, next_item, end, is_idle)
    with if_any_lane(emitter, is_refilled):
        item_indices.store(scalars.select(emitter, is_refilled, new_indices, item_indices.load()))
        new_item = load_rows(emitter, first_position, init.in_avals, item_indices.load())
        item.store(new_item, is_refilled)
        carry.store(emit_jaxpr(emitter, init, new_item), is_refilled)
        times.store(scalars.select(emitter, is_refilled, zero, times.load()))
        is_running.store(scalars.bitwise_or(emitter, is_running.load(), is_refilled))

    lanes, time = is_running.load(), times.load()
    with if_any_lane(emitter, lanes, loop_label):
        inputs = [*item.load(), Tensor.from_value(emitter, (), time), *carry.load()]
        continues, *results = emit_jaxpr(emitter, step, inputs)
        next_carry, record = results[: len(carry)], results[len(carry) :]
        write_results(len(carry), record, time)
        carry.store(next_carry, lanes)
        times.store(scalars.add(emitter, time, emitter.make_constant(1, INT)))
        last_time = emitter.make_constant(step_count - 1, INT)
        has_steps_left = scalars.compare(emitter, "lt", time, last_time)
        takes_next_step = scalars.bitwise_and(emitter, continues[()], has_steps_left)
        is_running.store(scalars.bitwise_and(emitter, lanes, takes_next_step))
        with if_any_lane(emitter, scalars.invert(emitter, is_running.load())):
            write_results(0, next_carry, zero)
    return emitter.finish()


def emit_map_reduce(target: VectorTarget, function: TracedFunction, sum_count: int) -> FunctionBody:
    """Return a kernel with a live step in each lane, packed across the columns of a chunk.

    After the closure, its arguments are the lengths `[N]` and the steps `[T, N, ...]`. The first
    `sum_count` results of `function(column, *step)` are summed, to results `[chunk_count, ...]`.
    The others become results `[T, N, ...]`.
    """
    emitter, lengths_position = Emitter(target), function.closure_size
    function = bind_closure_arguments(emitter, function)
    column_count = launch.load_axis_size(emitter, lengths_position, 0)
    start, end = launch.get_chunk_range(emitter, column_count)
    lengths = target.get_argument(emitter, lengths_position, INT)
    next_column, next_time = IndexVariable(emitter, start), IndexVariable(emitter, 0)

    line_before_loop, loop_label = len(emitter.lines), emitter.emit_loop_label()
    has_step, columns, times = _pack_next_steps(lengths, end, next_column, next_time)
    with emitter.if_block(emitter.reduce_any(has_step), jump_to=loop_label):
        row_offsets = scalars.multiply(emitter, times, emitter.broadcast_index(column_count))
        rows = scalars.add(emitter, row_offsets, columns)
        step = load_rows(emitter, lengths_position + 1, function.in_avals[1:], rows)
        results = emit_jaxpr(emitter, function, [Tensor.from_value(emitter, (), columns), *step])
        accumulators = []
        for term in results[:sum_count]:
            accumulators.append(Accumulator(emitter, term))
            accumulators[-1].add(term, has_step)
        for position, value in enumerate(results[sum_count:], sum_count):
            write_row(value, position, rows)

    for position, (accumulator, term) in enumerate(zip(accumulators, results, strict=False)):
        sums = target.get_result(emitter, position, term.dtype)
        accumulator.write(sums.get_row(launch.get_chunk_index(emitter), term.shape))
    # The layout of a sum depends on its term, so the resets could not be emitted any earlier.
    emitter.lines[line_before_loop:line_before_loop] = [x.format_reset() for x in accumulators]
    return emitter.finish()


def emit_cumsum(target: VectorTarget, dtype: np.dtype, reverse: bool) -> FunctionBody:
    """Return a kernel from lengths `[N]` and values `[K, T, N]` to cumulative sums along T."""
    emitter, lane_count = Emitter(target), target.lane_count
    all_lengths = target.get_argument(emitter, 0, INT)
    values, sums = target.get_argument(emitter, 1, dtype), target.get_result(emitter, 0, dtype)
    zero = emitter.make_constant(0, dtype)
    matrix_count, step_count, column_count = (
        launch.load_axis_size(emitter, 1, k) for k in range(3)
    )
    with (
        emitter.for_loop(matrix_count) as matrix,
        emitter.for_loop(launch.divide_rounding_up(column_count, lane_count)) as vector,
    ):
        first_column = vector * lane_count
        used_lanes = (column_count - first_column).limit_to(lane_count)
        total = Variable(emitter, zero)
        lengths = load_consecutive(all_lengths, first_column, used_lanes)
        name = f"llvm.vector.reduce.smax.{emitter.get_intrinsic_suffix('i32')}"
        call = emitter.format_call(name, "i32", (emitter.get_value_type(INT), lengths.text))
        max_length = emitter.extend_to_index(emitter.emit_cached(call))
        with emitter.for_loop(max_length) as iteration:
            time = max_length - 1 - iteration if reverse else iteration
            start = (matrix * step_count + time) * column_count + first_column
            is_live = scalars.compare(emitter, "lt", emitter.broadcast_index(time), lengths)
            term = scalars.select(
                emitter, is_live, load_consecutive(values, start, used_lanes), zero
            )
            total.store(scalars.add(emitter, total.load(), term))
            store_rows(sums, start, used_lanes, [total.load()])
    return emitter.finish()


def _assign_items(
    emitter: Emitter, next_item: IndexVariable, end: UniformIndex, is_idle: Value
) -> tuple[Value, Value]:
    """Give the idle lanes the next items below `end`. Return their indices, and who got one."""
    first_item, lane_count = next_item.load(), emitter.lane_count
    # An inclusive prefix sum gives each idle lane its rank among the idle lanes, from 1 on.
    ranks, zero = scalars.convert(emitter, is_idle, INT), emitter.make_constant(0, INT)
    for level in range(lane_count.bit_length() - 1):
        shifted_lanes = range(lane_count - 2**level, 2 * lane_count - 2**level)
        ranks = scalars.add(emitter, ranks, scalars.shuffle(emitter, zero, ranks, shifted_lanes))
    idle_count = emitter.extract_index(ranks, lane_count - 1)
    next_item.store((first_item + idle_count).limit_to(end))
    indices = scalars.add(emitter, ranks, emitter.broadcast_index(first_item - 1))
    is_in_chunk = scalars.compare(emitter, "lt", indices, emitter.broadcast_index(end))
    return indices, scalars.bitwise_and(emitter, is_idle, is_in_chunk)


def _pack_next_steps(
    lengths: Buffer, end: UniformIndex, next_column: IndexVariable, next_time: IndexVariable
) -> tuple[Value, Value, Value]:
    """Fill a vector with the next live steps of the columns below `end`.

    Returns:
        The mask of the lanes that got a step, and each lane's column and time. The other lanes
        repeat the last step.
    """
    emitter, lanes = lengths.emitter, lengths.emitter.get_lane_indices()
    columns, times = (Variable(emitter, emitter.make_constant(0, INT)) for _ in range(2))
    next_lane = IndexVariable(emitter, 0)

    loop_label = emitter.emit_loop_label()
    column, time, lane = next_column.load(), next_time.load(), next_lane.load()
    conditions = f"{column.is_below(end)}, {lane.is_below(emitter.lane_count)}"
    with emitter.if_block(emitter.emit_cached(f"and i1 {conditions}"), jump_to=loop_label):
        length_register = emitter.emit_cached(f"load i32, ptr {lengths.get_address(column)}")
        length = emitter.extend_to_index(length_register)
        taken_count = (length - time).limit_to(lane * -1 + emitter.lane_count)
        with emitter.if_block(time.is_below(length)):
            is_free = scalars.compare(emitter, "ge", lanes, emitter.broadcast_index(lane))
            new_times = scalars.add(emitter, lanes, emitter.broadcast_index(time - lane))
            last_time = emitter.broadcast_index(length - 1)
            new_times = scalars.apply_binary(emitter, "min", new_times, last_time)
            times.store(scalars.select(emitter, is_free, new_times, times.load()))
            new_columns = emitter.broadcast_index(column)
            columns.store(scalars.select(emitter, is_free, new_columns, columns.load()))
        next_lane.store(lane + taken_count)
        next_time.store(time + taken_count)
        with emitter.if_block((length - 1).is_below(time + taken_count)):
            next_column.store(column + 1)
            next_time.store(0)
    has_step = scalars.compare(emitter, "lt", lanes, emitter.broadcast_index(lane))
    return has_step, columns.load(), times.load()
