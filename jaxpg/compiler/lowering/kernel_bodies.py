"""The kernels that several targets share, as loops around the jaxprs of one item.

The first arguments of every kernel are the traced arrays that its functions close over.
"""

from collections.abc import Sequence
from typing import Any

from jaxpg.compiler.lowering import rules, scalars  # noqa: F401 (the import registers the rules)
from jaxpg.compiler.lowering.control_flow import Carry, if_any_lane
from jaxpg.compiler.lowering.dtypes import BOOL, get_dtype
from jaxpg.compiler.lowering.emitter import Emitter, FunctionBody, IndexVariable, Value, Variable
from jaxpg.compiler.lowering.interpreter import emit_jaxpr
from jaxpg.compiler.lowering.target import Target
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.compiler.traced import TracedFunction


def emit_map(target: Target, function: TracedFunction) -> FunctionBody:
    """Return a kernel that maps `function` over arguments `[N, ...]` to results `[N, ...]`."""
    emitter, first_position = Emitter(target), function.closure_size
    function = bind_closure_arguments(emitter, function)
    with target.loop_over_items(emitter, first_position) as (rows, write_result):
        inputs = load_rows(emitter, first_position, function.in_avals, rows)
        for position, result in enumerate(emit_jaxpr(emitter, function, inputs)):
            write_result(position, result, 0)
    return emitter.finish()


def emit_scan(
    target: Target, init: TracedFunction, step: TracedFunction, step_count: int
) -> FunctionBody:
    """Return a kernel with one item's scan in each lane, which runs until all lanes have stopped.

    Its arguments are the items `[N, ...]`. Its results are the final carries `[N, ...]`, and then
    the records `[step_count, N, ...]`.

    Args:
        target: The hardware mapping.
        init: `init(*item)` returns the first carry.
        step: `step(*item, time, *carry)` returns whether to continue, the carry and the record.
        step_count: The maximum length of a scan.
    """
    emitter, first_position = Emitter(target), init.closure_size
    init, step = bind_closure_arguments(emitter, init), bind_closure_arguments(emitter, step)
    with target.loop_over_items(emitter, first_position) as (rows, write_result):
        item = load_rows(emitter, first_position, init.in_avals, rows)
        carry = Carry(emitter, emit_jaxpr(emitter, init, item))
        is_running = Variable(emitter, emitter.make_constant(True, BOOL))
        next_time = IndexVariable(emitter, 0)

        loop_label = emitter.emit_loop_label()
        time = next_time.load()
        has_steps_left = emitter.broadcast_condition(time.is_below(step_count))
        takes_step = scalars.bitwise_and(emitter, is_running.load(), has_steps_left)
        with if_any_lane(emitter, takes_step, loop_label) as lanes:
            time_tensor = Tensor.from_value(emitter, (), emitter.broadcast_index(time))
            continues, *results = emit_jaxpr(emitter, step, [*item, time_tensor, *carry.load()])
            for position, record in enumerate(results[len(carry) :], len(carry)):
                write_result(position, record, time)
            carry.store(results[: len(carry)], lanes)
            is_running.store(scalars.bitwise_and(emitter, lanes, continues[()]))
            next_time.store(time + 1)

        for position, final in enumerate(carry.load()):
            write_result(position, final, 0)
    return emitter.finish()


def bind_closure_arguments(emitter: Emitter, function: TracedFunction) -> TracedFunction:
    """Return `function` with the kernel's first arguments for the arrays that it closes over."""

    def get_tensor(position: int, aval: Any) -> Tensor:
        argument = emitter.target.get_argument(emitter, position, get_dtype(aval))
        return Tensor.from_buffer(aval.shape, argument.get_row(0, aval.shape))

    return function.bind_closure([get_tensor(*x) for x in enumerate(function.closure_avals)])


def load_rows(
    emitter: Emitter, first_position: int, avals: Sequence[Any], rows: Value
) -> list[Tensor]:
    """Return each lane's row of the arguments from `first_position` on, whose rows are `avals`."""

    def load_row(position: int, aval: Any) -> Tensor:
        argument = emitter.target.get_argument(emitter, position, get_dtype(aval))
        row = Tensor.from_buffer(aval.shape, emitter.target.select_rows(argument, rows, aval.size))
        copy = Tensor.from_function(emitter, aval.shape, row.dtype, row.__getitem__, row)
        # A large row is copied once, so that loops do not repeat the gathers.
        return Tensor.from_buffer(aval.shape, copy.materialize()) if copy.is_lazy else copy

    return [load_row(*x) for x in enumerate(avals, first_position)]


def write_row(tensor: Tensor, position: int, rows: Value) -> None:
    """Write each lane's `tensor` to that lane's row of the kernel's result at `position`."""
    emitter = tensor.emitter
    result = emitter.target.get_result(emitter, position, tensor.dtype)
    tensor.write(emitter.target.select_rows(result, rows, tensor.size))
