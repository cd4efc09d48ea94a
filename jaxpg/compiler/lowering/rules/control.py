"""Rules of branches and loops, in which each lane follows its own control flow."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.jaxprs import find_scan_carry
from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.control_flow import Carry, if_any_lane, restrict_lanes
from jaxpg.compiler.lowering.dtypes import INT, get_dtype
from jaxpg.compiler.lowering.emitter import Emitter, Index, Value
from jaxpg.compiler.lowering.indices import SMALL_SIZE, MultiIndex, reverse_index
from jaxpg.compiler.lowering.interpreter import Operation, emit_jaxpr, register_rule
from jaxpg.compiler.lowering.rules.elementwise import map_elements, select_case
from jaxpg.compiler.lowering.tensors import Tensor

# Takes a scan's constants and scanned arrays before its loop, and returns a function that gives
# the row of each scanned array at an index.
type ScanPreparation = Callable[
    [Sequence[Tensor], Sequence[Tensor]], Callable[[Index], list[Tensor]]
]


def clamp_branch_index(op: Operation, branch_index: Tensor) -> Value:
    """Return the index of the branch of a `cond` that each lane takes."""
    if op.params.get("branches_platforms"):
        raise UnsupportedError("the operation platform_dependent")
    first, last = (op.emitter.make_constant(i, INT) for i in (0, len(op.params["branches"]) - 1))
    return scalars.clamp(op.emitter, first, branch_index[()], last)


@register_rule("cond")
def emit_cond(op: Operation, branch_index: Tensor, *operands: Tensor) -> list[Tensor]:
    """Compute all branches and select. In a routine, skip a later branch that no lane takes."""
    emitter, branches = op.emitter, op.params["branches"]
    index = clamp_branch_index(op, branch_index)
    if emitter.is_sparse:
        results = emit_jaxpr(emitter, branches[0], operands)
        for position, branch in enumerate(branches[1:], 1):
            is_taken = scalars.is_equal(emitter, index, position)
            results = _emit_skippable_branch(emitter, is_taken, branch, operands, results)
        return results
    branch_results = []
    for position, branch in enumerate(branches):
        with restrict_lanes(emitter, scalars.is_equal(emitter, index, position)):
            branch_results.append(emit_jaxpr(emitter, branch, operands))
    return [
        map_elements(select_case, op._replace(out_avals=[aval]), branch_index, *cases)
        for aval, *cases in zip(op.out_avals, *branch_results, strict=True)
    ]


@register_rule("while")
def _emit_while(op: Operation, *operands: Tensor) -> list[Tensor]:
    emitter, body = op.emitter, op.params["body_jaxpr"]
    body_start = op.params["cond_nconsts"]
    carry_start = body_start + op.params["body_nconsts"]
    condition_constants, body_constants = operands[:body_start], operands[body_start:carry_start]
    for position in _find_sliced_inputs(body.jaxpr):
        if position < len(body_constants) and body_constants[position].size > SMALL_SIZE:
            body_constants[position].materialize()  # now, and not in each iteration
    carry = Carry(emitter, operands[carry_start:])

    loop_label = emitter.emit_loop_label()
    current = carry.load()
    (continues,) = emit_jaxpr(emitter, op.params["cond_jaxpr"], [*condition_constants, *current])
    if continues.shape:
        raise UnsupportedError("the operation while under vmap")
    with if_any_lane(emitter, continues[()], loop_label) as lanes:
        carry.store(emit_jaxpr(emitter, body, [*body_constants, *current]), lanes)
    return current


def _materialize_scanned(
    constants: Sequence[Tensor], scanned: Sequence[Tensor]
) -> Callable[[Index], list[Tensor]]:
    buffers = [(tensor.shape[1:], tensor.materialize()) for tensor in scanned]
    return lambda row: [Tensor.from_buffer(shape, x.get_row(row, shape)) for shape, x in buffers]


@register_rule("scan")
def emit_scan_loop(
    op: Operation, *operands: Tensor, prepare: ScanPreparation = _materialize_scanned
) -> list[Tensor]:
    """Emit a `scan` as a loop, which reads the rows of its inputs as `prepare` arranges."""
    emitter, body, length = op.emitter, op.params["jaxpr"], op.params["length"]
    carry_start, carry_size = find_scan_carry(body, operands, op.out_avals)
    constants, carry_end = operands[:carry_start], carry_start + carry_size
    carry = Carry(emitter, operands[carry_start:carry_end])
    get_rows = prepare(constants, operands[carry_end:])
    stacked = [
        (aval.shape, emitter.target.allocate_array(emitter, get_dtype(aval), aval.shape))
        for aval in op.out_avals[carry_size:]
    ]
    with emitter.for_loop(length) as iteration:
        row = reverse_index(iteration, length) if op.params["reverse"] else iteration
        rows = get_rows(row)
        results = emit_jaxpr(emitter, body, [*constants, *carry.load(), *rows])
        for (_, buffer), result in zip(stacked, results[carry_size:], strict=True):
            result.write(buffer.get_row(row, result.shape))
        carry.store(results[:carry_size])
    return carry.load() + [Tensor.from_buffer(shape, buffer) for shape, buffer in stacked]


def _emit_skippable_branch(
    emitter: Emitter, is_taken: Value, branch: Any, operands: Sequence[Tensor], defaults: list
) -> list[Tensor]:
    """Return the results of `branch` in the lanes of `is_taken`, and `defaults` in the others."""
    carry = Carry(emitter, defaults)
    with if_any_lane(emitter, is_taken) as lanes:
        results = [
            Tensor.unroll(emitter, x.shape, x.dtype, x.__getitem__)
            for x in emit_jaxpr(emitter, branch, operands)
        ]
        carry.store(results, lanes)
    # Elements that are identical on each side stay identical, and shared constants stay constant.
    merged_values: dict[tuple[Value, Value], Value] = {}

    def merge(result: Tensor, default: Tensor, selected: Tensor) -> Tensor:
        def get_element(index: MultiIndex) -> Value:
            sides = result[index], default[index]
            if sides[0] == sides[1]:
                return sides[1]
            return merged_values.setdefault(sides, selected[index])

        return Tensor.unroll(emitter, default.shape, default.dtype, get_element)

    return list(map(merge, results, defaults, carry.load()))


def _find_sliced_inputs(jaxpr: Any) -> list[int]:
    """Return the positions of the inputs of which `jaxpr` or its loops take a dynamic slice."""
    sliced_ids = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dynamic_slice":
            sliced_ids.add(id(equation.invars[0]))
        elif equation.primitive.name == "while":
            body_inputs = equation.invars[equation.params["cond_nconsts"] :]
            positions = _find_sliced_inputs(equation.params["body_jaxpr"].jaxpr)
            sliced_ids.update(id(body_inputs[position]) for position in positions)
    return [position for position, x in enumerate(jaxpr.invars) if id(x) in sliced_ids]
