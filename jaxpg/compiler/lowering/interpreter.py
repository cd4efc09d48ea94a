"""The loop over the equations of a jaxpr, and the table of their rules."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.lowering.dtypes import get_dtype
from jaxpg.compiler.lowering.emitter import Emitter, Value
from jaxpg.compiler.lowering.parameters import check_parameters
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.core.tracing import CALL_PRIMITIVES, expand_hi_primitive

# By primitive name. `rule(operation, *operands)` returns a list of tensors, or the only one.
RULES: dict[str, Callable] = {}


class Operation(NamedTuple):
    """The equation that a rule emits.

    Attributes:
        emitter: That of the function which is being generated.
        name: That of the primitive.
        params: The parameters of the equation.
        out_avals: The abstract value of each result.
    """

    emitter: Emitter
    name: str
    params: dict[str, Any]
    out_avals: list[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first result."""
        return self.out_avals[0].shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the first result."""
        return get_dtype(self.out_avals[0])

    def make_result(self, compute_element: Callable, *sources: Tensor, position: int = 0) -> Tensor:
        """Return the result at `position`, from `Tensor.from_function`."""
        aval = self.out_avals[position]
        return Tensor.from_function(
            self.emitter, aval.shape, get_dtype(aval), compute_element, *sources
        )

    def unroll_result(self, compute_element: Callable, position: int = 0) -> Tensor:
        """Return the result at `position`, from `Tensor.unroll`."""
        aval = self.out_avals[position]
        return Tensor.unroll(self.emitter, aval.shape, get_dtype(aval), compute_element)


def register_rule[F: Callable](*names: str, table: dict = RULES) -> Callable[[F], F]:
    """Return a decorator that enters a function in `table` as the rule of these primitives."""

    def register(rule: F) -> F:
        table.update(dict.fromkeys(names, rule))
        return rule

    return register


def emit_jaxpr(
    emitter: Emitter, program: Any, inputs: Sequence[Tensor], is_used: Sequence[bool] = ()
) -> list[Any]:
    """Emit the equations that the used results depend on, and return a tensor for each of those.

    Args:
        emitter: That of the function which is being generated.
        program: A jaxpr, or an object with a `jaxpr` and its `consts`, which may be tensors.
        inputs: A tensor for each input.
        is_used: For each result, whether it is needed; by default all are. Others may be None.
    """
    jaxpr = getattr(program, "jaxpr", program)
    if jaxpr.effects:
        raise UnsupportedError("a callback, or another operation with an effect")
    is_used = is_used or [True] * len(jaxpr.outvars)
    live_ids = {id(x) for x, is_live in zip(jaxpr.outvars, is_used, strict=True) if is_live}
    live_equations = []
    for equation in reversed(emitter.target.rewrite_equations(jaxpr.eqns)):
        if not live_ids.isdisjoint(map(id, equation.outvars)):
            live_ids.update(map(id, equation.invars))
            live_equations.append(equation)

    tensors = dict(zip(jaxpr.invars, inputs, strict=True))
    constants = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))

    def read(variable: Any) -> Tensor:
        if isinstance(variable, core.Literal):
            return Tensor.from_constant(emitter, variable.val, variable.aval)
        if variable not in tensors:
            tensors[variable] = Tensor.from_constant(emitter, constants[variable], variable.aval)
        return tensors[variable]

    for equation in reversed(live_equations):
        operands = list(map(read, equation.invars))
        is_live = [id(variable) in live_ids for variable in equation.outvars]
        results = _emit_equation(emitter, equation, operands, is_live)
        tensors.update(zip(equation.outvars, results, strict=True))
    return [read(variable) if id(variable) in live_ids else None for variable in jaxpr.outvars]


def emit_scalar_function(emitter: Emitter, function: Callable, *operands: Value) -> list[Value]:
    """Return the results of a JAX `function` of scalars."""
    jaxpr = _trace_scalar_function(function, *(operand.dtype for operand in operands))
    inputs = [Tensor.from_value(emitter, (), operand) for operand in operands]
    return [result[()] for result in emit_jaxpr(emitter, jaxpr, inputs)]


@cache
def _trace_scalar_function(function: Callable, *dtypes: np.dtype) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))


def _emit_equation(
    emitter: Emitter, equation: core.JaxprEqn, operands: list[Tensor], is_used: list[bool]
) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    rule = emitter.target.rules.get(name) or RULES.get(name)
    if rule is None:
        return emit_jaxpr(emitter, _get_called_jaxpr(equation), operands, is_used)
    check_parameters(name, params)
    if name in ("random_bits", "random_split") and not _is_threefry_partitionable(equation):
        raise UnsupportedError(f"the operation {name} with jax_threefry_partitionable off")
    operation = Operation(emitter, name, params, [x.aval for x in equation.outvars])
    results = rule(operation, *operands)
    return [results] if isinstance(results, Tensor) else list(results)


def _get_called_jaxpr(equation: core.JaxprEqn) -> Any:
    """Return the jaxpr that an `equation` without a rule expands to, or raise if there is none."""
    name = equation.primitive.name
    if name in CALL_PRIMITIVES:
        return equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    if name != "call_hi_primitive":
        raise UnsupportedError(f"the operation {name}")
    variables = [*equation.invars, *equation.outvars]
    if not all(isinstance(x.aval, jax.core.ShapedArray) for x in variables):
        raise UnsupportedError("the operation call_hi_primitive on values that are not arrays")
    return expand_hi_primitive(equation)


def _is_threefry_partitionable(equation: core.JaxprEqn) -> bool:
    """Return the value that `jax_threefry_partitionable` had when `equation` was traced."""
    with equation.ctx.manager:
        return jax.threefry_partitionable.value
