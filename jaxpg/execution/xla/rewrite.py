"""Replaces the operations of a network that XLA runs slowly by faster, equivalent ones."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxpg.core.tracing import evaluate_jaxpr
from jaxpg.core.types import Array
from jaxpg.execution.xla import dense
from jaxpg.networks import layers

# By primitive name: `rule(the equation's params, *operands)` returns the result, or None to keep
# the equation as it is.
Rules = Mapping[str, Callable[..., Array | None]]


def rewrite_function(function: Callable, rules: Rules) -> Callable:
    """Return `function` with `rules` applied to its float32 operations outside control flow."""

    def call(*args: Any) -> Any:
        closed_jaxpr, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
        outputs = evaluate_jaxpr(closed_jaxpr, [], replace=partial(_apply_rule, rules))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call


def _apply_rule(rules: Rules, equation: core.JaxprEqn, inputs: list) -> Array | None:
    avals: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if equation.primitive.name in rules and all(x.dtype == jnp.float32 and x.size for x in avals):
        return rules[equation.primitive.name](equation.params, *map(jnp.asarray, inputs))
    return None


def _rewrite_narrow_layer(params: dict, left: Array, right: Array) -> Array | None:
    """Rewrite the product of a vector and a matrix with few rows or few columns."""
    (left_axes, right_axes), batch_axes = params["dimension_numbers"]
    if any(batch_axes) or len(left_axes) != 1 or sorted([left.ndim, right.ndim]) != [1, 2]:
        return None
    x, weight, (axis,) = (left, right, right_axes) if left.ndim == 1 else (right, left, left_axes)
    if not dense.is_narrow(x.size, weight.shape[1 - axis]):
        return None
    with jax.default_matmul_precision("highest"):  # as in `Policy.step`
        return dense.apply_narrow_layer(x, jnp.moveaxis(weight, axis, 0))


def _rewrite_sum_over_tiles(params: dict, left: Array, right: Array) -> Array | None:
    """Contract two leading axes as one, since XLA would transpose the activations for two."""
    if params["dimension_numbers"] != (((0, 1), (0, 1)), ((), ())):
        return None
    left, right = jax.lax.collapse(left, 0, 2), jax.lax.collapse(right, 0, 2)
    return jnp.tensordot(left, right, (0, 0), precision=params["precision"])


# For a network on one observation.
LAYER_RULES: Rules = {"dot_general": _rewrite_narrow_layer, "tanh": lambda _, x: layers.tanh(x)}
# For the backward pass over the tiles of a packed block.
TILE_RULES: Rules = {"dot_general": _rewrite_sum_over_tiles}
