"""Rules of the primitives that compute each element from the same element of their operands."""

import math
from collections.abc import Callable
from functools import partial, reduce

from jax import lax

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.lowering import math_functions, scalars
from jaxpg.compiler.lowering.dtypes import BOOL, FLOAT
from jaxpg.compiler.lowering.emitter import Emitter, Value
from jaxpg.compiler.lowering.indices import MultiIndex
from jaxpg.compiler.lowering.interpreter import Operation, emit_scalar_function, register_rule
from jaxpg.compiler.lowering.tensors import MATERIALIZE_COST, Tensor

# Primitives that are emitted as JAX functions of simpler ones.
EXPANSIONS: dict[str, Callable] = {
    "sin": math_functions.sin,
    "cos": math_functions.cos,
    "exp": math_functions.exp,
    "expm1": math_functions.expm1,
    "log": math_functions.log,
    "log1p": math_functions.log1p,
    "tanh": math_functions.tanh,
    "erf_inv": math_functions.erf_inv,
    "sign": math_functions.sign,
    "logistic": lambda x: 1 / (1 + math_functions.exp(-x)),
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "is_finite": lambda x: abs(x) < math.inf,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
}
# Primitives that LLVM has an intrinsic for, which is an instruction on every target.
NATIVE_INTRINSICS = ("sqrt", "floor", "ceil")
# Those whose intrinsic calls the C library, each with its expansion for a target that has none.
LIBRARY_INTRINSICS: dict[str, Callable] = {
    "tan": lambda x: math_functions.sin(x) / math_functions.cos(x),
    "asin": lambda x: math_functions.atan2(x, lax.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: math_functions.atan2(lax.sqrt((1 - x) * (1 + x)), x),
    "atan": lambda x: math_functions.atan2(x, lax.full_like(x, 1)),
    "atan2": math_functions.atan2,
    "sinh": math_functions.sinh,
    "cosh": math_functions.cosh,
    "exp2": lambda x: math_functions.exp(x * math.log(2)),
    "pow": math_functions.power,
}
_CHEAP_EXPANSIONS = {"is_finite", "square", "one_minus_square"}
_COSTLY = {*EXPANSIONS, *NATIVE_INTRINSICS, *LIBRARY_INTRINSICS, "div", "rem"} - _CHEAP_EXPANSIONS


def register_elementwise[F: Callable[..., Value]](*names: str) -> Callable[[F], F]:
    """Return a decorator that makes `function(operation, *values)` the rule of these primitives."""

    def register(function: F) -> F:
        register_rule(*names)(partial(map_elements, function))
        return function

    return register


def map_elements(function: Callable[..., Value], op: Operation, *operands: Tensor) -> Tensor:
    """Return `function(op, *elements)` at each index. Scalars and axes of size 1 broadcast."""

    def get_broadcast(operand: Tensor, index: MultiIndex) -> Value:
        axes = zip(operand.shape, index, strict=False)
        return operand[tuple(0 if size == 1 else axis_index for size, axis_index in axes)]

    def compute_element(index: MultiIndex) -> Value:
        return function(op, *(get_broadcast(operand, index) for operand in operands))

    if op.name == "is_finite":  # An array that is checked is also used afterwards.
        operands[0].materialize_if_costly()
    result = op.make_result(compute_element, *operands)
    if result.is_lazy and op.name in _COSTLY:
        result.cost += MATERIALIZE_COST
    if op.name in ("add", "add_any") and all(operand.outer_products for operand in operands):
        result.outer_products = [pair for operand in operands for pair in operand.outer_products]
    return result


def emit_sort_key(emitter: Emitter, value: Value) -> Value:
    """Return a value whose comparisons give the order in which `sort` puts `value`."""
    if value.dtype != FLOAT:
        return value
    return emit_scalar_function(emitter, math_functions.compute_sort_key, value)[0]


@register_elementwise("select_n")
def select_case(op: Operation, case_index: Value, result: Value, *later_cases: Value) -> Value:
    """Return the case at `case_index`. An index out of range selects the nearest case."""
    emitter = op.emitter
    for position, case in enumerate(later_cases, 1):
        is_selected = case_index
        if case_index.dtype != BOOL:
            threshold = emitter.make_constant(position, case_index.dtype)
            is_selected = scalars.compare(emitter, "ge", case_index, threshold)
        result = scalars.select(emitter, is_selected, case, result)
    return result


@register_elementwise("add", "add_any", "sub", "mul", "and", "or", "xor", "max", "min")
def _emit_binary(op: Operation, a: Value, b: Value) -> Value:
    a, b = (scalars.convert(op.emitter, x, op.dtype) for x in (a, b))
    return scalars.apply_binary(op.emitter, op.name.removesuffix("_any"), a, b)


@register_elementwise("div", "rem")
def _emit_division(op: Operation, a: Value, b: Value) -> Value:
    return scalars.divide(op.emitter, op.name, a, b)


@register_elementwise(*scalars.SHIFT_OPCODES)
def _emit_shift(op: Operation, a: Value, amount: Value) -> Value:
    return scalars.shift(op.emitter, op.name, a, amount)


@register_elementwise(*scalars.COMPARISONS)
def _emit_comparison(op: Operation, a: Value, b: Value) -> Value:
    return scalars.compare(op.emitter, op.name, a, b)


@register_elementwise("lt_to", "le_to")
def _emit_total_order_comparison(op: Operation, a: Value, b: Value) -> Value:
    keys = (emit_sort_key(op.emitter, x) for x in (a, b))
    return scalars.compare(op.emitter, op.name.removesuffix("_to"), *keys)


@register_elementwise("neg")
def _emit_neg(op: Operation, a: Value) -> Value:
    return scalars.negate(op.emitter, a)


@register_elementwise("not")
def _emit_not(op: Operation, a: Value) -> Value:
    return scalars.invert(op.emitter, a)


@register_elementwise("abs")
def _emit_abs(op: Operation, a: Value) -> Value:
    if a.dtype == FLOAT:
        return scalars.call_intrinsic(op.emitter, "fabs", a)
    return scalars.apply_binary(op.emitter, "max", a, scalars.negate(op.emitter, a))


@register_elementwise("clamp")
def _emit_clamp(op: Operation, minimum: Value, a: Value, maximum: Value) -> Value:
    return scalars.clamp(op.emitter, minimum, a, maximum)


@register_elementwise("convert_element_type")
def _emit_conversion(op: Operation, a: Value) -> Value:
    return scalars.convert(op.emitter, a, op.dtype)


@register_elementwise("bitcast_convert_type")
def _emit_bitcast(op: Operation, a: Value) -> Value:
    if op.dtype.itemsize != a.dtype.itemsize:
        raise UnsupportedError("the operation bitcast_convert_type to another size")
    return scalars.reinterpret(op.emitter, a, op.dtype)


@register_elementwise("integer_pow")
def _emit_integer_pow(op: Operation, base: Value) -> Value:
    return _raise_by_squaring(op.emitter, base, op.params["y"])


@register_elementwise("fmuladd")
def _emit_multiply_add(op: Operation, a: Value, b: Value, addend: Value) -> Value:
    return scalars.add(op.emitter, scalars.multiply(op.emitter, a, b), addend)


@register_elementwise("polynomial")
def _emit_polynomial(op: Operation, x: Value, *coefficients: Value) -> Value:
    """Apply Horner's rule. The `coefficients` start at degree 0."""
    return reduce(lambda total, c: _emit_multiply_add(op, total, x, c), reversed(coefficients))


@register_elementwise("round")
def _emit_round(op: Operation, a: Value) -> Value:
    if op.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return scalars.call_intrinsic(op.emitter, "roundeven", a)
    return emit_scalar_function(op.emitter, math_functions.round_half_away, a)[0]


@register_elementwise(*EXPANSIONS)
def _emit_expansion(op: Operation, a: Value) -> Value:
    return emit_scalar_function(op.emitter, EXPANSIONS[op.name], a)[0]


@register_elementwise(*NATIVE_INTRINSICS, *(LIBRARY_INTRINSICS.keys() - {"pow"}))
def _emit_intrinsic(op: Operation, *operands: Value) -> Value:
    if op.name in LIBRARY_INTRINSICS and not op.emitter.target.has_math_library:
        return emit_scalar_function(op.emitter, LIBRARY_INTRINSICS[op.name], *operands)[0]
    return scalars.call_intrinsic(op.emitter, op.name, *operands)


@register_elementwise("pow")
def _emit_pow(op: Operation, base: Value, exponent: Value) -> Value:
    exponent = scalars.convert(op.emitter, exponent, FLOAT)
    if exponent.constant in (0, 1, 2, -1):  # These round at most once, so they equal `pow`.
        return _raise_by_squaring(op.emitter, base, int(exponent.constant))
    return _emit_intrinsic(op, base, exponent)


def _raise_by_squaring(emitter: Emitter, base: Value, exponent: int) -> Value:
    factors: list[Value] = []
    for bit in reversed(f"{abs(exponent):b}"):
        if bit == "1":
            factors.append(base)
        base = scalars.multiply(emitter, base, base)
    one = emitter.make_constant(1, base.dtype)
    power = reduce(partial(scalars.multiply, emitter), factors, one)
    return power if exponent >= 0 else scalars.divide(emitter, "div", one, power)
