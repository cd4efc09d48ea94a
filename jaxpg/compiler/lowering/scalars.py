"""Operations on one scalar in each lane, with XLA's results where LLVM's are undefined.

They are named after the instructions, as in LLVM's own builder.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxpg.compiler.lowering.dtypes import BOOL, FLOAT, KEY, UINT, get_scalar_type
from jaxpg.compiler.lowering.emitter import Emitter, Value, Variable


class BinaryOperator(NamedTuple):
    """An operator's LLVM opcodes, and the NumPy function that folds constants."""

    float_opcode: str
    integer_opcode: str
    fold: Callable


BINARY_OPERATORS = {
    "add": BinaryOperator("fadd contract", "add", np.add),
    "sub": BinaryOperator("fsub contract", "sub", np.subtract),
    "mul": BinaryOperator("fmul contract", "mul", np.multiply),
    "div": BinaryOperator("fdiv", "", np.divide),
    "and": BinaryOperator("", "and", np.bitwise_and),
    "or": BinaryOperator("", "or", np.bitwise_or),
    "xor": BinaryOperator("", "xor", np.bitwise_xor),
}
SHIFT_OPCODES = {
    "shift_left": "shl",
    "shift_right_logical": "lshr",
    "shift_right_arithmetic": "ashr",
}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def apply_binary(emitter: Emitter, name: str, a: Value, b: Value) -> Value:
    """Return the operator `name` of `a` and `b`: one of `BINARY_OPERATORS`, "max" or "min"."""
    if name in ("max", "min"):
        return _select_extremum(emitter, "gt" if name == "max" else "lt", a, b)
    float_opcode, integer_opcode, fold = BINARY_OPERATORS[name]
    is_sparse = emitter.is_sparse and a.dtype == FLOAT and name != "div"
    if is_sparse and a.constant == 0:
        return {"mul": a, "add": b}.get(name) or negate(emitter, b)
    if is_sparse and b.constant == 0:
        return b if name == "mul" else a
    if a.constant is not None and b.constant is not None:
        with np.errstate(all="ignore"):
            return emitter.make_constant(fold(a.constant, b.constant), a.dtype)
    if is_sparse:
        return _apply_canonically(emitter, name, a, b)
    if a.constant is not None and name not in ("sub", "div"):
        a, b = b, a
    # Nothing else folds, since x·0 and x + 0 are wrong for NaN, infinities and −0.
    if name in ("mul", "div") and b.constant == 1:
        return a
    if a.dtype != FLOAT and b.constant == 0:
        return b if name in ("mul", "and") else a
    if a.dtype == BOOL and b.constant and name != "xor":
        return b if name == "or" else a
    return _emit_binary(emitter, float_opcode if a.dtype == FLOAT else integer_opcode, a, b)


def add(emitter: Emitter, a: Value, b: Value) -> Value:
    """Return `a + b`."""
    return apply_binary(emitter, "add", a, b)


def multiply(emitter: Emitter, a: Value, b: Value) -> Value:
    """Return `a * b`."""
    return apply_binary(emitter, "mul", a, b)


def bitwise_and(emitter: Emitter, a: Value, b: Value) -> Value:
    """Return `a & b`."""
    return apply_binary(emitter, "and", a, b)


def bitwise_or(emitter: Emitter, a: Value, b: Value) -> Value:
    """Return `a | b`."""
    return apply_binary(emitter, "or", a, b)


def negate(emitter: Emitter, a: Value) -> Value:
    """Return `-a`."""
    if a.dtype != FLOAT:
        return apply_binary(emitter, "sub", emitter.make_constant(0, a.dtype), a)
    if a.constant is not None:
        return emitter.make_constant(-a.constant, FLOAT)
    if a.negation_of:
        return a.negation_of
    return Value(emitter.emit_cached(f"fneg {emitter.format_operand(a)}"), FLOAT, negation_of=a)


def invert(emitter: Emitter, a: Value) -> Value:
    """Return `~a`."""
    return apply_binary(emitter, "xor", a, emitter.make_constant(-1, a.dtype))


def compare(emitter: Emitter, name: str, a: Value, b: Value) -> Value:
    """Return the mask of one of the `COMPARISONS`. With a NaN, only "ne" is true."""
    if a.constant is not None and b.constant is not None:
        return emitter.make_constant(getattr(operator, name)(a.constant, b.constant), BOOL)
    if a.dtype == FLOAT:
        opcode = "fcmp une" if name == "ne" else f"fcmp o{name}"
    elif name in ("eq", "ne"):
        opcode = f"icmp {name}"
    else:
        opcode = f"icmp {_get_sign_prefix(a.dtype)}{name}"
    return emitter.emit_value(f"{opcode} {emitter.format_operand(a)}, {b.text}", BOOL)


def is_equal(emitter: Emitter, a: Value, constant: int) -> Value:
    """Return the mask of the lanes in which `a` equals `constant`."""
    return compare(emitter, "eq", a, emitter.make_constant(constant, a.dtype))


def is_nan(emitter: Emitter, a: Value) -> Value:
    """Return the mask of the lanes in which `a` is NaN."""
    return compare(emitter, "ne", a, a)


def select(emitter: Emitter, mask: Value, if_true: Value, if_false: Value) -> Value:
    """Return `if_true` in the lanes of `mask`, and `if_false` in the others."""
    if mask.constant is not None or if_true.text == if_false.text:
        return if_true if mask.constant else if_false
    operands = ", ".join(map(emitter.format_operand, (mask, if_true, if_false)))
    return emitter.emit_value(f"select {operands}", if_true.dtype)


def clamp(emitter: Emitter, minimum: Value, a: Value, maximum: Value) -> Value:
    """Return `a` limited to the range from `minimum` to `maximum`."""
    if emitter.is_sparse and minimum.text == maximum.text:
        return minimum
    return apply_binary(emitter, "min", apply_binary(emitter, "max", a, minimum), maximum)


def shift(emitter: Emitter, name: str, a: Value, amount: Value) -> Value:
    """Return one of the `SHIFT_OPCODES` of `a`. An `amount` out of range shifts every bit out."""
    unsigned = np.dtype(f"u{a.dtype.itemsize}")
    amount = reinterpret(emitter, amount, unsigned)
    max_amount = emitter.make_constant(8 * a.dtype.itemsize - 1, unsigned)
    limited_amount = apply_binary(emitter, "min", amount, max_amount)
    shifted = _emit_binary(emitter, SHIFT_OPCODES[name], a, limited_amount)
    if name == "shift_right_arithmetic":
        return shifted
    is_out_of_range = compare(emitter, "gt", amount, max_amount)
    return select(emitter, is_out_of_range, emitter.make_constant(0, a.dtype), shifted)


def divide(emitter: Emitter, name: str, a: Value, b: Value) -> Value:
    """Return the "div" or the "rem" of `a` and `b`.

    For integers, `a / 0` has all bits set, `a % 0` is `a`, and the minimum over −1 is itself.
    """
    if a.dtype == FLOAT:
        return apply_binary(emitter, name, a, b) if name == "div" else _emit_fmod(emitter, a, b)
    is_by_zero = is_equal(emitter, b, 0)
    is_minimum = is_equal(emitter, a, np.iinfo(a.dtype).min)
    overflows = bitwise_and(emitter, is_minimum, is_equal(emitter, b, -1))
    would_trap = bitwise_or(emitter, is_by_zero, overflows) if a.dtype.kind == "i" else is_by_zero
    divisor = select(emitter, would_trap, emitter.make_constant(1, b.dtype), b)
    result = _emit_binary(emitter, _get_sign_prefix(a.dtype) + name, a, divisor)
    by_zero = emitter.make_constant(-1, a.dtype) if name == "div" else a
    return select(emitter, is_by_zero, by_zero, result)


def call_intrinsic(emitter: Emitter, name: str, *operands: Value) -> Value:
    """Return LLVM's float function `name`. One without an instruction calls the C library."""
    float_type = emitter.get_value_type(FLOAT)
    full_name = f"llvm.{name}.{emitter.get_intrinsic_suffix('float')}"
    call = emitter.format_call(full_name, float_type, *((float_type, x.text) for x in operands))
    return emitter.emit_value(call, FLOAT)


def convert(emitter: Emitter, a: Value, dtype: np.dtype) -> Value:
    """Return `a` as `dtype`. A float saturates at the limits of an integer, and NaN becomes 0."""
    if a.dtype == dtype:
        return a
    if dtype == BOOL:
        return compare(emitter, "ne", a, emitter.make_constant(0, a.dtype))
    if a.dtype == FLOAT:
        return _convert_saturating(emitter, a, dtype)
    if a.constant is not None:
        return emitter.make_constant(a.constant, dtype)
    if dtype == FLOAT:
        return _emit_cast(emitter, f"{_get_sign_prefix(a.dtype)}itofp", a, dtype)
    if a.dtype == BOOL or a.dtype.itemsize < dtype.itemsize:
        return _emit_cast(emitter, "sext" if a.dtype.kind == "i" else "zext", a, dtype)
    if a.dtype.itemsize > dtype.itemsize:
        return _emit_cast(emitter, "trunc", a, dtype)
    return Value(a.text, dtype)


def reinterpret(emitter: Emitter, a: Value, dtype: np.dtype) -> Value:
    """Return the bits of `a` as another `dtype` of the same size."""
    if a.constant is not None:
        return emitter.make_constant(a.constant.view(dtype), dtype)
    if get_scalar_type(a.dtype) == get_scalar_type(dtype):
        return Value(a.text, dtype)
    return _emit_cast(emitter, "bitcast", a, dtype)


def shuffle(emitter: Emitter, a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """Return the given `lanes` of the concatenation of `a` and `b`."""
    mask = ", ".join(f"i32 {lane}" for lane in lanes)
    operands = f"{emitter.format_operand(a)}, {emitter.format_operand(b)}"
    mask_type = emitter.get_vector_type("i32")
    return emitter.emit_value(f"shufflevector {operands}, {mask_type} <{mask}>", a.dtype)


def pack_key(emitter: Emitter, first_word: Value, second_word: Value) -> Value:
    """Return the Threefry key that consists of two uint32 words."""
    word_bits = emitter.make_constant(32, KEY)
    high_bits = shift(emitter, "shift_left", convert(emitter, second_word, KEY), word_bits)
    key = bitwise_or(emitter, high_bits, convert(emitter, first_word, KEY))
    emitter.memoize(("words", key.text), lambda: (first_word, second_word))
    return key


def unpack_key(emitter: Emitter, key: Value) -> tuple[Value, Value]:
    """Return the two uint32 words of a Threefry `key`."""

    def compute_words() -> tuple[Value, Value]:
        high_bits = shift(emitter, "shift_right_logical", key, emitter.make_constant(32, KEY))
        return convert(emitter, key, UINT), convert(emitter, high_bits, UINT)

    return emitter.memoize(("words", key.text), compute_words)


def _select_extremum(emitter: Emitter, comparison: str, a: Value, b: Value) -> Value:
    """Return the maximum for the `comparison` "gt" and the minimum for "lt". NaN propagates."""
    if b.constant is not None and not np.isnan(b.constant):
        a, b = b, a
    takes_a = compare(emitter, comparison, a, b)
    if a.dtype == FLOAT:
        takes_a = bitwise_or(emitter, takes_a, is_nan(emitter, a))
    return select(emitter, takes_a, a, b)


def _apply_canonically(emitter: Emitter, name: str, a: Value, b: Value) -> Value:
    """Return "add", "sub" or "mul" in a form that ignores the order and the signs of the operands.

    The matching elements of a planar rotation or a symmetric matrix are then computed once.
    """

    def split_sign(x: Value, is_negative: bool) -> tuple[Value, bool]:
        if x.negation_of or (x.constant is not None and x.constant < 0):
            return negate(emitter, x), not is_negative
        return x, is_negative

    operands = split_sign(a, False), split_sign(b, name == "sub")
    (a, is_negative), (b, is_b_negative) = sorted(operands, key=lambda pair: pair[0].text)
    if name == "mul":
        is_negative ^= is_b_negative
    else:
        name = "add" if is_negative == is_b_negative else "sub"
    if name == "sub" and a.text == b.text:
        return emitter.make_constant(0, FLOAT)
    if name == "mul" and b.constant == 1:  # Constants sort last.
        result = a
    else:
        result = _emit_binary(emitter, BINARY_OPERATORS[name].float_opcode, a, b)
    return negate(emitter, result) if is_negative else result


def _emit_fmod(emitter: Emitter, a: Value, b: Value) -> Value:
    """Return C's `fmod`. Doubles give it exactly for a quotient below 2²⁴, and `frem` beyond."""
    double_type, float_type = emitter.get_vector_type("double"), emitter.get_value_type(FLOAT)

    def narrow(register: str) -> Value:
        return emitter.emit_value(f"fptrunc {double_type} {register} to {float_type}", FLOAT)

    dividend, divisor = (
        emitter.emit_cached(f"fpext {emitter.format_operand(x)} to {double_type}") for x in (a, b)
    )
    ratio = emitter.emit_cached(f"fdiv {double_type} {dividend}, {divisor}")
    truncate = f"llvm.trunc.{emitter.get_intrinsic_suffix('double')}"
    quotient = emitter.emit_cached(emitter.format_call(truncate, double_type, (double_type, ratio)))
    multiple = emitter.emit_cached(f"fmul {double_type} {quotient}, {divisor}")
    remainder = emitter.emit_cached(f"fsub {double_type} {dividend}, {multiple}")
    result = Variable(emitter, call_intrinsic(emitter, "copysign", narrow(remainder), a))

    magnitude = call_intrinsic(emitter, "fabs", narrow(quotient))
    infinity = emitter.make_constant(np.inf, FLOAT)
    is_finite = compare(emitter, "lt", call_intrinsic(emitter, "fabs", b), infinity)
    is_small = compare(emitter, "lt", magnitude, emitter.make_constant(2**24, FLOAT))
    is_inexact = invert(emitter, bitwise_and(emitter, is_small, is_finite))
    needs_frem = bitwise_and(emitter, is_inexact, emitter.active_lanes)
    with emitter.if_block(emitter.reduce_any(needs_frem)):
        result.store(_emit_binary(emitter, "frem", a, b))
    return result.load()


def _convert_saturating(emitter: Emitter, a: Value, dtype: np.dtype) -> Value:
    result, limits = (
        _emit_cast(emitter, f"fpto{_get_sign_prefix(dtype)}i", a, dtype),
        np.iinfo(dtype),
    )
    for comparison, limit in (("le", limits.min), ("ge", limits.max)):
        is_saturated = compare(emitter, comparison, a, emitter.make_constant(limit, FLOAT))
        result = select(emitter, is_saturated, emitter.make_constant(limit, dtype), result)
    return select(emitter, is_nan(emitter, a), emitter.make_constant(0, dtype), result)


def _emit_binary(emitter: Emitter, opcode: str, a: Value, b: Value) -> Value:
    return emitter.emit_value(f"{opcode} {emitter.format_operand(a)}, {b.text}", a.dtype)


def _emit_cast(emitter: Emitter, opcode: str, a: Value, dtype: np.dtype) -> Value:
    instruction = f"{opcode} {emitter.format_operand(a)} to {emitter.get_value_type(dtype)}"
    return emitter.emit_value(instruction, dtype)


def _get_sign_prefix(dtype: np.dtype) -> str:
    return "s" if dtype.kind == "i" else "u"
