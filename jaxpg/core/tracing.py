"""Jaxpr utilities: evaluation with substitutions, and hashes of what a function computes.

Checkpoints store these hashes, so a change of what is hashed needs a new format.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxpg.core.prng import is_key
from jaxpg.core.symbolic.primitive import symbol_p
from jaxpg.core.types import Array, PyTree

# Primitives that only call a jaxpr. Inlining one changes no value.
CALL_PRIMITIVES = {
    "checkpoint",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "jaxpg_sparse",
    "jit",
    "remat2",
}


def is_outside_trace() -> bool:
    """Return whether no `jit`, `vmap` or other transformation is tracing the caller."""
    current_state = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return current_state == core.get_opaque_trace_state()


def restrict_to_arguments(
    function: Callable, args: Sequence[Any], indices: Sequence[int]
) -> Callable:
    """Return `function` as a function of its arguments at `indices`, with `args` for the others."""

    def call_restricted(*values: Array) -> Any:
        values_by_index = dict(zip(indices, values, strict=True))
        return function(*(values_by_index.get(index, arg) for index, arg in enumerate(args)))

    return call_restricted


def bind_equation(equation: core.JaxprEqn, inputs: Sequence[Any]) -> list:
    """Apply `equation` to `inputs` under the settings that it was traced with."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def evaluate_jaxpr(
    closed_jaxpr: core.ClosedJaxpr,
    args: Sequence[Any],
    constant: Callable[[Any, Any], Any] = lambda value, aval: value,
    replace: Callable[[core.JaxprEqn, list], Any] = lambda equation, inputs: None,
    *,
    inline_jit: bool = True,
) -> list:
    """Evaluate a jaxpr, substituting constants and equations.

    Substitutions never apply inside control flow or functions with custom derivatives.

    Args:
        closed_jaxpr: The program.
        args: Its flat arguments.
        constant: Maps `(value, aval)` of a constant or a literal to its substitute.
        replace: Maps `(equation, inputs)` to the single output of that equation, or to None to
            evaluate the equation unchanged.
        inline_jit: Whether nested `jit` calls are inlined, so that substitutions apply inside them.
    """
    jaxpr = closed_jaxpr.jaxpr
    values = {
        variable: constant(value, variable.aval)
        for variable, value in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True)
    }
    values.update(zip(jaxpr.invars, args, strict=True))

    def read_value(atom: Any) -> Any:
        is_literal = isinstance(atom, core.Literal)
        return constant(atom.val, atom.aval) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        inputs = list(map(read_value, equation.invars))
        if inline_jit and equation.primitive is core.primitives.jit_p:
            outputs = evaluate_jaxpr(equation.params["jaxpr"], inputs, constant, replace)
        elif (replacement := replace(equation, inputs)) is not None:
            outputs = [replacement]
        else:
            outputs = bind_equation(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_value, jaxpr.outvars))


def trace_with_copied_constants(
    function: Callable, *args: PyTree
) -> tuple[core.ClosedJaxpr, PyTree]:
    """Return the jaxpr and result shapes of `function(*args)`, with copies of its constants.

    A JAX array may share its memory with a NumPy array, which the user may modify later.
    """

    def copy_constant(value: Any, aval: Any) -> Any:
        return np.array(value, aval.dtype) if aval.ndim and not is_key(aval) else value

    def evaluate_with_copies(*inputs: Array) -> list:
        return evaluate_jaxpr(closed_jaxpr, inputs, copy_constant)

    # The lambda is a new function, so JAX does not reuse a cached trace of `function`.
    closed_jaxpr, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*args)
    return jax.make_jaxpr(evaluate_with_copies)(*closed_jaxpr.in_avals), shapes


def has_python_callback(jaxpr: core.Jaxpr) -> bool:
    """Return whether `jaxpr` has a callback or an effect, whose code no hash covers."""
    return bool(jaxpr.effects) or any(
        "callback" in equation.primitive.name
        or any(map(has_python_callback, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def expand_hi_primitive(equation: core.JaxprEqn) -> core.ClosedJaxpr:
    """Return the jaxpr that JAX lowers a `call_hi_primitive` to, such as that of `searchsorted`."""
    expand = partial(equation.primitive.to_lojax, **equation.params)
    with equation.ctx.manager, jax.numpy_dtype_promotion("standard"):
        return jax.make_jaxpr(expand)(*(atom.aval for atom in equation.invars))


def hash_jaxpr(closed_jaxpr: core.ClosedJaxpr) -> str:
    """Return one hash of the input types and all outputs of `closed_jaxpr`."""
    input_types = ((aval.shape, aval.dtype) for aval in closed_jaxpr.in_avals)
    return _hash_values(*input_types, *_hash_outputs(closed_jaxpr))


def hash_function_results(
    function: Callable[..., Mapping[str, PyTree]], *args: PyTree
) -> dict[str, str]:
    """Hash the operations and constants behind each value of the dict `function(*args)`.

    Names, source lines, unused values and the order of independent operations do not count.
    """
    return hash_results(*jax.make_jaxpr(function, return_shape=True)(*args))


def hash_results(closed_jaxpr: core.ClosedJaxpr, shapes: Mapping[str, PyTree]) -> dict[str, str]:
    """Return `hash_function_results` from a function's jaxpr and the `shapes` of its result."""
    leaf_hashes = jax.tree.unflatten(jax.tree.structure(shapes), _hash_outputs(closed_jaxpr))
    return {name: _hash_values(*jax.tree.leaves(tree)) for name, tree in leaf_hashes.items()}


def _hash_outputs(program: Any, input_hashes: Sequence[str] | None = None) -> list[str]:
    """Return a hash for each output of `program`, an open or closed jaxpr.

    A variable's hash covers its equation and, recursively, that equation's inputs.
    """
    jaxpr = getattr(program, "jaxpr", program)
    if input_hashes is None:
        input_hashes = [
            _hash_values(index, variable.aval.shape, variable.aval.dtype)
            for index, variable in enumerate(jaxpr.invars)
        ]
    constant_hashes = map(_hash_constant, getattr(program, "consts", ()))
    hashes = dict(zip(jaxpr.constvars, constant_hashes, strict=True))
    hashes.update(zip(jaxpr.invars, input_hashes, strict=True))

    def read_hash(atom: Any) -> str:
        if isinstance(atom, core.Literal):
            return _hash_constant(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        return hashes[atom]

    for equation in jaxpr.eqns:
        output_hashes = _hash_equation(equation, list(map(read_hash, equation.invars)))
        hashes.update(zip(equation.outvars, output_hashes, strict=True))
    return list(map(read_hash, jaxpr.outvars))


def _hash_equation(equation: core.JaxprEqn, input_hashes: Sequence[str]) -> list[str]:
    """Return a hash for each output of `equation`. Calls are inlined."""
    name, params = equation.primitive.name, equation.params
    if name in CALL_PRIMITIVES:
        return _hash_outputs(params.get("jaxpr") or params["call_jaxpr"], input_hashes)
    if name == "call_hi_primitive":  # Its only parameter is an object with no stable repr.
        return _hash_outputs(expand_hi_primitive(equation), input_hashes)
    # A symbol's result types do not count, so that a release may append results.
    is_symbol = equation.primitive is symbol_p
    canonical_params = params["label"] if is_symbol else _canonicalize_parameter(params)
    equation_hash = _hash_values(name, canonical_params, *input_hashes)
    return [_hash_values(equation_hash, index) for index in range(len(equation.outvars))]


def _canonicalize_parameter(value: Any) -> Any:
    """Return an equation's parameter in a form whose `repr` is the same in every process."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _hash_outputs(value)
    if isinstance(value, np.ndarray | jax.Array):
        return _hash_constant(value)
    if isinstance(value, Mapping):
        # JAX's releases add parameters that are None by default.
        keys = [key for key in sorted(value) if value[key] is not None]
        return [(key, _canonicalize_parameter(value[key])) for key in keys]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, tuple | list):
        return list(map(_canonicalize_parameter, value))
    if callable(value) and not isinstance(value, type):
        return "function"
    return re.sub(r" at 0x\w+", "", repr(value))


def _hash_constant(value: Any, dtype: Any = None) -> str:
    if is_key(value):
        value, dtype = jax.random.key_data(value), None
    array = np.asarray(value, dtype)
    return _hash_values(array.dtype, array.shape, hashlib.sha256(array.tobytes()).hexdigest())


def _hash_values(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
