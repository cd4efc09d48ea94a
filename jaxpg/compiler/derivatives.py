"""Forward derivatives of the compiler's primitives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxpg.core.tracing import restrict_to_arguments
from jaxpg.core.types import Array

type Tangents = Mapping[int, Array]  # by the position of the argument; all others are zero


def drop_zero_tangents(tangents: Sequence[Any]) -> Tangents:
    """Return those of a JVP rule's `tangents` that are not symbolic zeros."""
    return {position: x for position, x in enumerate(tangents) if not isinstance(x, ad.Zero)}


def compute_jvp(function: Callable, primals: Sequence[Any], tangents: Tangents) -> tuple[Any, Any]:
    """Return `function(*primals)`, and its derivative along `tangents`."""
    restricted = restrict_to_arguments(function, primals, list(tangents))
    return jax.jvp(restricted, [primals[position] for position in tangents], [*tangents.values()])
