"""A hash for each component of an algorithm. See docs/format.md.

A user's code counts by its operations and constants, and jaxpg's by its declared name and its
arguments.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.algorithms.declaration import trace_algorithm
from jaxpg.algorithms.driver import Algorithm
from jaxpg.core import tracing


class Fingerprint(NamedTuple):
    """What an algorithm computes."""

    hashes: dict[str, str]  # by the keys of `Component.trace`
    calls_python: bool  # whether it has a callback, whose code no hash covers


def compute_fingerprint(build: Callable[..., Algorithm], float_names: Iterable[str]) -> Fingerprint:
    """Hash the algorithm `build(**floats)`, as a function of the keywords `float_names`."""
    floats = dict.fromkeys(float_names, jax.ShapeDtypeStruct((), jnp.result_type(float)))
    trace = jax.make_jaxpr(lambda floats: trace_algorithm(build(**floats)), return_shape=True)
    closed, shapes = trace(floats)
    hashes = tracing.hash_results(closed, shapes)
    return Fingerprint(hashes, tracing.has_python_callback(closed.jaxpr))
