"""The symbol: a JAX primitive with a label and result types, which is hashed and never executed.

Each transformation of a symbol creates another symbol, with the transformation's name appended to
the label. Stored hashes cover the labels, so their text must not change.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching

symbol_p = core.Primitive("jaxpg_symbol")
symbol_p.multiple_results = True


def bind_symbol(label: str, operands: Sequence[Any], avals: Sequence[Any]) -> list[jax.Array]:
    """Return arrays of the types `avals`, whose hashes depend on `label` and `operands` only."""
    return symbol_p.bind(*operands, label=label, avals=tuple(avals))


def make_symbolic_inputs(name: str, shapes: Any) -> Any:
    """Return a pytree of symbols without operands, labelled `name`, with the types of `shapes`."""

    def create_input(index: int, leaf: Any) -> jax.Array:
        aval = jax.core.ShapedArray(jax.typeof(leaf).shape, jax.typeof(leaf).dtype)
        return bind_symbol(f"{name} {index} {aval.dtype}{list(aval.shape)}", (), [aval])[0]

    leaves, tree = jax.tree.flatten(shapes)
    return jax.tree.unflatten(tree, [create_input(*pair) for pair in enumerate(leaves)])


def _differentiate_symbol(
    primals: Sequence, tangents: Sequence, *, label: str, avals: tuple
) -> tuple:
    """Return the primal results, and tangents from a symbol of all nonzero input tangents."""
    nonzero = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    inexact = {i: x for i, x in enumerate(avals) if jnp.issubdtype(x.dtype, jnp.inexact)}
    results = bind_symbol(
        f"{label} jvp{list(nonzero)}", [*primals, *nonzero.values()], list(inexact.values())
    )
    by_index = dict(zip(inexact, results, strict=True))
    output_tangents = [by_index.get(i, ad.Zero(x.to_tangent_aval())) for i, x in enumerate(avals)]
    return bind_symbol(label, primals, avals), output_tangents


def _transpose_symbol(cotangents: Sequence, *operands: Any, label: str, avals: tuple) -> list:
    """Return the cotangents of the linear `operands`, and None for the others."""
    nonzero = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    constants = [x for i, x in enumerate(operands) if i not in linear]
    results = bind_symbol(
        f"{label} transpose{list(linear)}{list(nonzero)}",
        [*constants, *nonzero.values()],
        list(linear.values()),
    )
    by_index = dict(zip(linear, results, strict=True))
    return [by_index.get(i) for i in range(len(operands))]


def _batch_symbol(
    axis: Any, operands: Sequence, dims: Sequence, *, label: str, avals: tuple
) -> tuple:
    """Return results with a leading batch axis, unless no operand is batched."""
    if all(dim is None for dim in dims):
        return bind_symbol(label, operands, avals), [None] * len(avals)
    batched = [aval.update(shape=(axis.size, *aval.shape)) for aval in avals]
    return bind_symbol(f"{label} vmap{list(dims)}", operands, batched), [0] * len(avals)


symbol_p.def_abstract_eval(lambda *_, label, avals: list(avals))
ad.primitive_jvps[symbol_p] = _differentiate_symbol
ad.primitive_transposes[symbol_p] = _transpose_symbol
batching.fancy_primitive_batchers[symbol_p] = _batch_symbol
