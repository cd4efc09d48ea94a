"""Symbolic tracing, which keeps the hash of a user's experiment stable across releases of jaxpg.

jaxpg declares a stored name for each of its functions that a user's code may call. While an
experiment is hashed, a declared function traces to one symbol (see `primitive.py`) that holds its
name and its arguments, instead of to its implementation. At all other times it runs normally.
"""

from jaxpg.core.symbolic.declarations import (
    call_with_derivatives,
    declare,
    declare_factory,
    declare_function,
    declare_methods,
    encode_value,
    is_declared,
    is_default,
    summarize_function,
    use_resolver,
)
from jaxpg.core.symbolic.primitive import make_symbolic_inputs

__all__ = [
    "call_with_derivatives",
    "declare",
    "declare_factory",
    "declare_function",
    "declare_methods",
    "encode_value",
    "is_declared",
    "is_default",
    "make_symbolic_inputs",
    "summarize_function",
    "use_resolver",
]
