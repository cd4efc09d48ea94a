"""Fuses the small operations between a program's kernels, for which XLA would launch dozens.

A jaxpr is cut into stages. Each operation runs as late as possible, so stages of small operations
alternate with stages of large operations and kernels. A small stage becomes one thread block.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxpg.compiler import jaxprs
from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.jaxprs import KERNEL_PRIMITIVE, SPARSE_PRIMITIVE, contains_primitive
from jaxpg.compiler.lowering.interpreter import RULES
from jaxpg.compiler.targets.cuda import tasks
from jaxpg.compiler.targets.cuda.block_rules import BLOCK_RULES
from jaxpg.compiler.traced import trace_uncached
from jaxpg.core.tracing import CALL_PRIMITIVES, bind_equation, evaluate_jaxpr
from jaxpg.core.types import PyTree

MAX_EQUATION_OPERATIONS = 2**20  # of a matrix product, loop or inlined kernel that counts as small
# A stage with fewer equations and fewer results is left to XLA, which fuses it with its neighbours.
MIN_EQUATIONS, MIN_RESULTS = 16, 2
_is_fusing = jax.make_user_context(False)


class Stage(NamedTuple):
    """Equations that run together, the variables that later stages read, and their size class."""

    equations: list[core.JaxprEqn]
    outputs: list[Any]
    is_small: bool

    @property
    def deserves_block(self) -> bool:
        """Whether one thread block would save launches."""
        is_long = len(self.equations) >= MIN_EQUATIONS or any(map(_has_body, self.equations))
        return self.is_small and (is_long or len(self.outputs) >= MIN_RESULTS)


def run_fused(compute: Callable[[], PyTree]) -> PyTree:
    """Return `compute()`, fused. Within another such call, that one fuses the operations."""
    if _is_fusing.value:
        return compute()
    with _is_fusing(True):
        closed, shapes = trace_uncached(compute)
        # Stages reorder operations, which callbacks and other effects would reveal.
        results = core.jaxpr_as_fun(closed)() if closed.effects else _evaluate_fused(closed)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate_fused(closed: Any, *arguments: Any) -> list:
    """Return the results of the jaxpr `closed` on `arguments`, computed stage by stage."""
    inlined = jax.make_jaxpr(lambda *inputs: evaluate_jaxpr(closed, inputs))(*arguments)  # no `jit`
    jaxpr = inlined.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*inlined.consts, *arguments], strict=True)
    )
    views = _find_views(jaxpr.eqns)

    def read(scope: dict, variable: Any) -> Any:
        if isinstance(variable, core.Literal):
            return variable.val
        if variable in views and variable not in scope:  # Each stage that reads it repeats it.
            view = views[variable]
            (scope[variable],) = bind_equation(view, [read(scope, x) for x in view.invars])
        return scope[variable]

    def evaluate_stage(stage: Stage) -> list:
        scope, bind = dict(values), bind_equation if stage.is_small else _bind_with_fused_body
        for equation in stage.equations:
            results = bind(equation, [read(scope, x) for x in equation.invars])
            scope.update(zip(equation.outvars, results, strict=True))
        return [scope[variable] for variable in stage.outputs]

    for stage in _split_into_stages(jaxpr, views):
        results = None
        if stage.deserves_block:
            with suppress(UnsupportedError):
                results = tasks.run_single_block(partial(evaluate_stage, stage))
        results = evaluate_stage(stage) if results is None else results
        values.update(zip(stage.outputs, results, strict=True))
    return [read(values, variable) for variable in jaxpr.outvars]


def _split_into_stages(jaxpr: Any, views: dict) -> list[Stage]:
    """Return the stages of the live equations of `jaxpr` other than `views`, in execution order."""
    # A stage's depth counts from the end of the jaxpr, and is even if its operations are small.
    equations_by_depth: dict[int, list] = defaultdict(list)
    max_read_depth: dict[Any, int] = {}
    min_read_depth: dict[Any, int] = {}

    def record_reads(variables: Sequence[Any], *depths: int) -> None:
        for variable in variables:
            if not isinstance(variable, core.Literal):
                max_read_depth[variable] = max(*depths, max_read_depth.get(variable, depths[0]))
                min_read_depth[variable] = min(*depths, min_read_depth.get(variable, depths[0]))

    record_reads(jaxpr.outvars, -1)
    for equation in reversed(jaxpr.eqns):
        live_outputs = [x for x in equation.outvars if x in max_read_depth]
        if not live_outputs:
            continue
        if (output := live_outputs[0]) in views:
            record_reads(equation.invars, max_read_depth[output], min_read_depth[output])
            continue
        depth = max(0, *(max_read_depth[x] for x in live_outputs))
        if (depth % 2 == 0) != _is_small(equation):
            depth += 1
        equations_by_depth[depth].append(equation)
        record_reads(equation.invars, depth)

    def make_stage(depth: int) -> Stage:
        equations = equations_by_depth[depth][::-1]
        results = (variable for equation in equations for variable in equation.outvars)
        outputs = [x for x in results if min_read_depth.get(x, depth) < depth]
        return Stage(equations, outputs, is_small=depth % 2 == 0)

    return list(map(make_stage, sorted(equations_by_depth, reverse=True)))


def _bind_with_fused_body(equation: core.JaxprEqn, inputs: list) -> list:
    """Return the results of `equation`. Control flow that contains a kernel is fused inside."""
    name, params = equation.primitive.name, equation.params
    if name not in ("cond", "scan", "while") or not contains_primitive(
        [equation], {KERNEL_PRIMITIVE}
    ):
        return bind_equation(equation, inputs)
    if name == "cond":
        branches = tuple(
            jax.make_jaxpr(partial(_evaluate_branch, branch))(*branch.in_avals)
            for branch in params["branches"]
        )
        return bind_equation(equation.replace(params=params | {"branches": branches}), inputs)

    body_name = "jaxpr" if name == "scan" else "body_jaxpr"
    body, out_avals = params[body_name], [x.aval for x in equation.outvars]
    if name == "scan":
        in_avals = [x.aval for x in equation.invars]
        carry_start, carry_size = jaxprs.find_scan_carry(body, in_avals, out_avals)
    else:
        carry_start, carry_size = len(inputs) - len(out_avals), len(out_avals)

    def evaluate_body(*arguments: Any) -> list:
        outputs = _evaluate_fused(body, *arguments)
        return _copy_carry(outputs[:carry_size], arguments) + outputs[carry_size:]

    carry = slice(carry_start, carry_start + carry_size)
    inputs[carry] = _copy_carry(inputs[carry])
    fused_body = jax.make_jaxpr(evaluate_body)(*body.in_avals)
    return bind_equation(equation.replace(params=params | {body_name: fused_body}), inputs)


def _evaluate_branch(branch: Any, *arguments: Any) -> list:
    """Return the fused results of `branch`. Its last kernel also writes the constant scalars."""

    def evaluate_with_barriers(*inputs: Any) -> list:
        results = core.jaxpr_as_fun(branch)(*inputs)
        return [x if jnp.size(x) > 1 else jax.lax.optimization_barrier(x) for x in results]

    return _evaluate_fused(jax.make_jaxpr(evaluate_with_barriers)(*arguments), *arguments)


def _copy_carry(carry: list, unchanged: Sequence[Any] = ()) -> list:
    """Return `carry` with its small arrays copied in one launch, except for those in `unchanged`.

    A loop overwrites its carry, and a kernel cannot write what it reads. So XLA would launch a
    copy for each array, before the loop and in each iteration.
    """
    unchanged_ids = set(map(id, unchanged))
    copies: dict[int, Any] = {
        position: x
        for position, x in enumerate(carry)
        if isinstance(x, jax.core.Tracer)
        and x.size <= tasks.MAX_ELEMENTS
        and id(x) not in unchanged_ids
    }
    if len(copies) > 1:
        with suppress(UnsupportedError):
            copies = dict(zip(copies, tasks.copy_arrays(list(copies.values())), strict=True))
    return [copies.get(position, x) for position, x in enumerate(carry)]


def _find_views(equations: Sequence[Any]) -> dict[Any, core.JaxprEqn]:
    """Return the equations that belong to no stage, by their result.

    They change no byte, or they compute a scalar that is the same for all elements of a `vmap`. A
    kernel's results are batched, and a branch on a batched predicate would run both sides.
    """
    views, unbatched = {}, set()
    for equation in equations:
        name, outputs = equation.primitive.name, equation.outvars
        inputs = {x for x in equation.invars if not isinstance(x, core.Literal)}
        is_scalar = len(outputs) == 1 and not outputs[0].aval.shape
        can_repeat = name != "optimization_barrier" and not _has_body(equation)
        if name == "custom_vmap_call":
            unbatched.update(outputs)
        elif is_scalar and can_repeat and inputs <= unbatched:
            unbatched.update(outputs)
            views[outputs[0]] = equation
        elif _preserves_bytes(equation):
            views[outputs[0]] = equation
    return views


def _preserves_bytes(equation: Any) -> bool:
    name = equation.primitive.name
    if name in ("random_wrap", "random_unwrap"):
        return True
    is_reshape = name == "reshape" and not equation.params["dimensions"]
    if is_reshape or name in ("broadcast_in_dim", "squeeze", "slice"):
        return equation.invars[0].aval.size == equation.outvars[0].aval.size
    return False


def _is_small(equation: Any) -> bool:
    """Return whether one thread block should compute `equation`."""
    name = equation.primitive.name
    if not (name in RULES or name in BLOCK_RULES or name in CALL_PRIMITIVES):
        return False
    # A reduction over the batch, or a sparse function, is no work for one batch element's block.
    if contains_primitive([equation], {"custom_vmap_call", SPARSE_PRIMITIVE}):
        return False
    variables = [*equation.outvars, *(() if name in jaxprs.SLICING_PRIMITIVES else equation.invars)]
    if any(x.aval.size > tasks.MAX_ELEMENTS for x in variables):
        return False
    return jaxprs.count_operations([equation], tasks.PRODUCT_COST) <= MAX_EQUATION_OPERATIONS


def _has_body(equation: Any) -> bool:
    return equation.primitive.name in ("cond", "scan", KERNEL_PRIMITIVE)
