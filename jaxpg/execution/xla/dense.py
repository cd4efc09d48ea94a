"""Dense layers with few inputs or few outputs, in the forms that XLA runs fastest."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxpg.core.types import Array

MAX_NARROW_INPUTS, MAX_NARROW_OUTPUTS = 8, 4


def is_narrow(input_count: int, output_count: int) -> bool:
    """Return whether `apply_narrow_layer` is faster than a matrix product for these sizes."""
    return input_count <= MAX_NARROW_INPUTS or output_count <= MAX_NARROW_OUTPUTS


def apply_narrow_layer(x: Array, weight: Array) -> Array:
    """Return `x @ weight`, for one vector `x` and sizes that are narrow."""
    if x.size <= MAX_NARROW_INPUTS:
        return _sum_scaled_rows_with_jvp(x, weight)
    return jnp.stack([x @ column for column in weight.T])


def _sum_scaled_rows(x: Array, weight: Array) -> Array:
    """Return `x @ weight` from elementwise operations, which fuse with the activation."""
    return reduce(jnp.add, (x[index] * weight[index] for index in range(x.size)))


def _compute_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """Keep the derivative a product for each input, whose transpose sums over steps far faster."""
    (x, weight), (x_tangent, weight_tangent) = primals, tangents
    factors = [] if isinstance(x_tangent, SymbolicZero) else [(x_tangent, weight)]
    if not isinstance(weight_tangent, SymbolicZero):
        factors += zip(x[:, None], weight_tangent[:, None], strict=True)
    tangent = reduce(jnp.add, (jnp.dot(*pair, precision="highest") for pair in factors))
    return _sum_scaled_rows(x, weight), tangent


_sum_scaled_rows_with_jvp = jax.custom_jvp(_sum_scaled_rows)
_sum_scaled_rows_with_jvp.defjvp(_compute_jvp, symbolic_zeros=True)
