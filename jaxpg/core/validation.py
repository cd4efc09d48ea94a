"""Validation of user arguments.

`validate_*` returns the validated value, and `check_*` only raises. The parameter `name` is the
argument's name in the error message.
"""

import difflib
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

INT32_MAX = 2**31 - 1


def validate_int(name: str, value: Any, minimum: int = 1, maximum: int = INT32_MAX) -> int:
    """Return `value` as an `int`, if it is a static integer from `minimum` to `maximum`."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is a size, so it cannot be traced: pass a Python int")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}: pass an int")
    integer = operator.index(value)
    if not minimum <= integer <= maximum:
        raise ValueError(
            f"{name} must be at least {minimum} and at most {maximum:,}, not {integer}"
        )
    return integer


def validate_float[T](
    name: str, value: T, predicate: Callable[[np.ndarray], Any], requirement: str
) -> T:
    """Return `value` unchanged, if it is numeric and all its elements satisfy `predicate`.

    Args:
        name: The argument's name.
        value: A number or an array. A tracer is accepted, since its value is not known yet.
        predicate: An elementwise test of a NumPy array.
        requirement: The predicate in words, to complete "`name` must be ...".
    """
    if isinstance(value, jax.core.Tracer):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "iufV":  # bfloat16 has the kind "V".
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not np.all(predicate(array)):
        raise ValueError(f"{name} must be {requirement}, not {value}")
    return value


def validate_fraction[T](name: str, value: T) -> T:
    """Return `value`, if 0 ≤ `value` ≤ 1."""
    return validate_float(name, value, lambda x: (x >= 0) & (x <= 1), "between 0 and 1")


def validate_positive[T](name: str, value: T) -> T:
    """Return `value`, if 0 < `value` < ∞."""
    return validate_float(name, value, lambda x: (x > 0) & np.isfinite(x), "positive and finite")


def validate_choice(name: str, value: Any, choices: Iterable[str]) -> str:
    """Return the element of `choices` that `value` matches, ignoring case and separators."""
    choices_by_key = {_normalize_choice(choice): choice for choice in choices}
    if value in choices_by_key.values():
        return value
    key = _normalize_choice(value)
    if key in choices_by_key:
        return choices_by_key[key]
    if close_keys := difflib.get_close_matches(key, choices_by_key):
        hint = f"did you mean {' or '.join(choices_by_key[x] for x in close_keys)}?"
    else:
        hint = f"use {', '.join(choices_by_key.values())}"
    raise ValueError(f"unknown {name} {value!r}: {hint}")


def check_optimizer(name: str, value: Any) -> None:
    """Raise unless `value` has the `init` and `update` of an optax optimiser."""
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"{name} must be an optax optimiser, such as optax.adam(0.01), not {value!r}"
        )


def check_parameter_names(owner: str, names: Iterable[str], valid_names: Sequence[str]) -> None:
    """Raise unless each of `names` is one of `valid_names`, the parameters of `owner`."""
    for name in names:
        if name not in valid_names:
            raise ValueError(
                f"{owner} has no parameter {name!r}. Its parameters: {', '.join(valid_names)}"
            )


def has_tracer(tree: Any) -> bool:
    """Return whether any leaf of `tree` is traced, so that its value cannot be inspected."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _normalize_choice(value: Any) -> str:
    return "".join(filter(str.isalnum, str(value).lower()))
