"""64-bit counters, for which JAX has no dtype unless x64 is enabled."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core.types import Array
from jaxpg.core.validation import INT32_MAX

# With at most this many points, the products in `compute_even_points` fit in 32 bits.
MAX_POINT_COUNT = 2**15


class Count(NamedTuple):
    """A 64-bit counter, or an array of them. Read it with `int(count)` or `count.value`.

    Attributes:
        high: The upper 32 bits, as uint32.
        low: The lower 32 bits, as uint32.
    """

    high: Any
    low: Any

    @classmethod
    def from_int(cls, value: Any) -> "Count":
        """Return `value`, an integer or an integer array, as a count. It may be traced."""
        if not isinstance(value, jax.core.Tracer):
            high, low = np.divmod(np.int64(value), 2**32)
            return cls(np.asarray(high, np.uint32), np.asarray(low, np.uint32))
        value = jnp.maximum(value, 0)
        high = value // 2**16 // 2**16  # The divisor 2**32 would overflow an int32.
        return cls(high.astype(jnp.uint32), value.astype(jnp.uint32))

    @property
    def value(self) -> Any:
        """The count as NumPy int64. It cannot be read while tracing."""
        return (np.asarray(self.high, np.int64) << 32) + np.asarray(self.low, np.int64)

    @property
    def int32(self) -> Array:
        """The count as an int32 array, saturated at 2³¹ − 1."""
        low = jnp.minimum(self.low, jnp.uint32(INT32_MAX)).astype(jnp.int32)
        return jnp.where(self.high > 0, jnp.int32(INT32_MAX), low)

    def __int__(self) -> int:
        return int(self.value)

    def add(self, increment: Array | int) -> "Count":
        """Return this count plus `increment`, which must be below 2³²."""
        low = self.low + jnp.asarray(increment).astype(jnp.uint32)
        carry = (low < self.low).astype(jnp.uint32)
        return Count(self.high + carry, low)

    def is_at_most(self, limit: "Count") -> Array:
        """Return whether this count is less than or equal to `limit`."""
        return (self.high < limit.high) | ((self.high == limit.high) & (self.low <= limit.low))


def compute_even_points(start: Count, end: Count, point_count: int) -> Count:
    """Return start + ⌊(end − start) · i / point_count⌋ for i = 1, …, `point_count`.

    The result is exact: it comes from long division and multiplication in base 2¹⁶.
    """
    borrow = end.low < start.low
    high, low = end.high - start.high - borrow, end.low - start.low

    # Divide end − start by point_count, starting at the most significant digit.
    remainder, quotient_digits = jnp.uint32(0), []
    for digit in (high >> 16, high & 0xFFFF, low >> 16, low & 0xFFFF):
        quotient, remainder = jnp.divmod(remainder << 16 | digit, jnp.uint32(point_count))
        quotient_digits.append(quotient)

    # Multiply by i, starting at the least significant digit. The remainder gives the first carry.
    multipliers = jnp.arange(1, point_count + 1, dtype=jnp.uint32)
    carry = remainder * multipliers // point_count
    digits: list[Array] = []
    for quotient in reversed(quotient_digits):
        product = quotient * multipliers + carry
        carry = product >> 16
        digits.insert(0, product & 0xFFFF)

    offset_high, offset_low = digits[0] << 16 | digits[1], digits[2] << 16 | digits[3]
    return Count(start.high + offset_high, start.low).add(offset_low)
