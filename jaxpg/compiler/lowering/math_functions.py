"""Functions of float32 that processors lack, written in JAX with the operations that they have."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpg.core.types import Array
from jaxpg.networks import layers

# π/2 as a sum of three terms, and log 2 of two. The leading terms have so few bits that their
# multiples are exact.
HALF_PI_TERMS = (201 / 2**7, 2029 / 2**22, math.pi / 2 - 201 / 2**7 - 2029 / 2**22)
LOG_2_TERMS = (355 / 512, math.log(2) - 355 / 512)
# Giles (2010), "Approximating the erfinv function": single precision, for w < 5 and beyond.
ERF_INV_CENTER_COEFFICIENTS = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
ERF_INV_TAIL_COEFFICIENTS = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)
EXPONENT_BIAS, MANTISSA_BITS = 127, 23


def sin(x: Array) -> Array:
    """Return sin x. The error is below 2·10⁻⁷ for |x| < 10⁴, and beyond below the rounding of x."""
    value = _compute_shifted_sine(x, 0)
    return lax.select(x == 0, x, value)


def cos(x: Array) -> Array:
    """Return cos x, as accurately as `sin`."""
    return _compute_shifted_sine(x, 1)


def exp(x: Array) -> Array:
    """Return eˣ as 2ⁿ eʳ, with |r| ≤ ½ log 2."""
    x = lax.clamp(-104.0, x, 89.0)
    exponent = _round_to_even(x * (1 / math.log(2)))
    remainder = x - exponent * LOG_2_TERMS[0] - exponent * LOG_2_TERMS[1]
    series = _evaluate_polynomial(remainder, [1 / math.factorial(n) for n in range(7, -1, -1)])
    half = _convert_to_int(exponent) >> 1  # 2ⁿ itself may be out of range.
    return series * _make_power_of_two(half) * _make_power_of_two(_convert_to_int(exponent) - half)


def log(x: Array) -> Array:
    """Return log x as n log 2 + 2 artanh((m − 1)/(m + 1)), with x = 2ⁿ m and √½ ≤ m < √2."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    exponent = (bits - np.float32(math.sqrt(0.5)).view(np.int32)) >> MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (exponent << MANTISSA_BITS), jnp.float32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _evaluate_polynomial(ratio * ratio, [2 / n for n in (9, 7, 5, 3, 1)])
    value = series + exponent.astype(jnp.float32) * math.log(2)
    special = lax.select(x == 0, np.float32(-np.inf), lax.select(x > 0, x, np.float32(np.nan)))
    return lax.select((x > 0) & (x < np.inf), value, special)


def log1p(x: Array) -> Array:
    """Return log(1 + x), corrected for the rounding of 1 + x."""
    total = 1 + x
    return lax.select((total == 1) | (x == np.inf), x, log(total) * (x / (total - 1)))


def expm1(x: Array) -> Array:
    """Return eˣ − 1."""
    series = x * _evaluate_polynomial(x, [1 / math.factorial(n) for n in range(8, 0, -1)])
    return lax.select(abs(x) < 0.5, series, exp(x) - 1)


def tanh(x: Array) -> Array:
    """Return tanh x. For large |x| it is exactly ±1, so a saturated unit passes no gradient."""
    return lax.select(abs(x) > layers.TANH_LIMIT, sign(x), layers.tanh(x))


def power(x: Array, exponent: Array) -> Array:
    """Return C's `pow`, with a relative error below 3·10⁻⁷ (1 + |log of the result|)."""
    magnitude = exp(lax.select(abs(x) == 1, np.float32(0), exponent * log(abs(x))))
    is_integer = lax.floor(exponent) == exponent
    is_odd = is_integer & (lax.floor(exponent / 2) != exponent / 2)
    value = lax.select(is_odd & _has_sign_bit(x), -magnitude, magnitude)
    value = lax.select((x < 0) & (x > -np.inf) & ~is_integer, np.float32(np.nan), value)
    return lax.select(exponent == 0, np.float32(1), value)


def atan2(y: Array, x: Array) -> Array:
    """Return the angle of (x, y), from the series of atan at a ratio below tan π/8."""
    smaller, larger = lax.min(abs(x), abs(y)), lax.max(abs(x), abs(y))
    # A GPU's division overflows for a huge divisor.
    scale = lax.select(larger > 2.0**64, np.float32(2**-64), np.float32(1))
    ratio = lax.select(smaller == larger, sign(larger), smaller * scale / (larger * scale))
    is_reduced = ratio > math.tan(math.pi / 8)
    ratio = lax.select(is_reduced, (ratio - 1) / (ratio + 1), ratio)
    coefficients = [(-1) ** n / (2 * n + 1) for n in range(7, -1, -1)]
    angle = ratio * _evaluate_polynomial(ratio * ratio, coefficients)
    angle = lax.select(is_reduced, angle + math.pi / 4, angle)
    angle = lax.select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = lax.select(_has_sign_bit(x), math.pi - angle, angle)
    return lax.select(_has_sign_bit(y), -angle, angle)


def sinh(x: Array) -> Array:
    """Return sinh x. It uses the square of exp(|x| / 2), because exp |x| overflows earlier."""
    root, growth = exp(abs(x) / 2), expm1(abs(x))
    value = lax.select(abs(x) < 10, (growth + growth / (growth + 1)) / 2, root / 2 * root)
    return lax.select(_has_sign_bit(x), -value, value)


def cosh(x: Array) -> Array:
    """Return cosh x."""
    root = exp(abs(x) / 2)
    return root / 2 * root + exp(-abs(x)) / 2


def erf_inv(x: Array) -> Array:
    """Return the inverse of the error function."""
    w = -log((1 - x) * (1 + x))
    center = _evaluate_polynomial(w - 2.5, ERF_INV_CENTER_COEFFICIENTS)
    tail = _evaluate_polynomial(lax.sqrt(w) - 3, ERF_INV_TAIL_COEFFICIENTS)
    return x * lax.select(abs(x) == 1, np.float32(np.inf), lax.select(w < 5, center, tail))


def sign(x: Array) -> Array:
    """Return ±1, or `x` itself if it is a zero or NaN. `x` may also be an integer."""
    one = lax.full_like(x, 1)
    return lax.select(x > 0, one, lax.select(x < 0, -one, x))


def round_half_away(x: Array) -> Array:
    """Round `x` to the nearest integer, with ties away from 0."""
    truncated = lax.select(x < 0, lax.ceil(x), lax.floor(x))
    return lax.select(abs(x - truncated) >= 0.5, truncated + sign(x), truncated)


def compute_sort_key(x: Array) -> Array:
    """Return an int32 with the order that `sort` gives floats: −0 equals 0, and NaN is last."""
    bits = lax.bitcast_convert_type(lax.select(x == 0, np.float32(0), x), jnp.int32)
    return lax.select(x != x, np.int32(2**31 - 1), lax.select(bits < 0, bits ^ (2**31 - 1), bits))


def _compute_shifted_sine(x: Array, quadrant_shift: int) -> Array:
    """Return sin(x + quadrant_shift · π/2), from the series around the nearest multiple of π/2."""
    multiple, remainder = _round_to_even(x * (2 / math.pi)), x
    for term in HALF_PI_TERMS:
        remainder = remainder - multiple * term
    remainder = lax.clamp(-1.0, remainder, 1.0)
    square = remainder * remainder
    sine_coefficients = [(-1) ** n / math.factorial(2 * n + 1) for n in (4, 3, 2, 1)]
    cosine_coefficients = [(-1) ** n / math.factorial(2 * n) for n in (4, 3, 2, 1, 0)]
    sine = remainder + remainder * square * _evaluate_polynomial(square, sine_coefficients)
    cosine = _evaluate_polynomial(square, cosine_coefficients)
    quadrant = _convert_to_int(multiple) + quadrant_shift
    value = lax.select(quadrant & 1 == 1, cosine, sine)
    return lax.select(quadrant & 2 == 2, -value, value)


def _evaluate_polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Apply Horner's rule. The `coefficients` start at the highest degree."""
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _has_sign_bit(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32) < 0


def _round_to_even(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _convert_to_int(x: Array) -> Array:
    """Return an integer-valued float below 2²² as an int32, without a conversion's range checks."""
    offset = np.float32(3 * 2**22)
    return lax.bitcast_convert_type(x + offset, jnp.int32) - offset.view(np.int32)


def _make_power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type((exponent + EXPONENT_BIAS) << MANTISSA_BITS, jnp.float32)
