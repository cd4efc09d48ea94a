"""One argument of an algorithm, with everything that storage and program reuse need to know of it.

The keys of `settings`, `trace` and `probe`, and the labels of symbolic inputs, are stored in
checkpoints. Changing one needs a new format: see docs/format.md.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from jaxpg.algorithms.components.lifting import Builder, Lifter
from jaxpg.algorithms.components.probing import ProbeInputs
from jaxpg.core import symbolic
from jaxpg.core.types import Array, PyTree


@dataclass(frozen=True, eq=False)
class Component:
    """One argument of a method or of a `Problem`. Its functions are called only on demand.

    Attributes:
        value: The argument.
        settings: Values that a resume compares by name, and that `runs.settings` shows.
        scalars: The settings that a sweep may trace and that `trace` does not cover. The traced
            ones of all components share one hash.
        trace: Calls the component on symbolic inputs. Each entry of the result gets a hash.
        probe: Calls the component on fixed inputs. Each entry of the result, `[rows, values]`,
            is stored and compared with a tolerance.
        lift: Moves the component's floats into the `Lifter`, and returns a function that builds
            `value` from them. If it returns None, `value` is a constant of the program, and is
            compared by `trace`. It raises `NotLiftableError` if neither is safe.
    """

    value: Any
    _: KW_ONLY
    settings: Mapping[str, Any] = field(default_factory=dict)
    scalars: Mapping[str, Any] = field(default_factory=dict)
    trace: Callable[[], dict[str, PyTree]] = dict
    probe: Callable[[ProbeInputs], dict[str, Array]] = lambda inputs: {}
    lift: Callable[[Lifter], Builder | None] = lambda lifter: None


def declare_setting(name: str, value: Any) -> Component:
    """Return the component of the argument `name`, whose `value` is a number, a string or None."""
    return Component(
        value,
        settings={name: value},
        scalars={name: value},
        lift=lambda lifter: lifter.lift_setting(value),
    )


def declare_settings(**values: Any) -> dict[str, Component]:
    """Return `declare_setting` of each keyword, by name."""
    return {name: declare_setting(name, value) for name, value in values.items()}


def trace_function(function: Callable, *args: PyTree) -> PyTree:
    """Return the symbol of a declared `function`, or else its result on the symbolic `args`."""
    summary = symbolic.summarize_function(function)
    return function(*args) if summary is None else summary


def merge_dicts[T](dicts: Iterable[Mapping[str, T]]) -> dict[str, T]:
    """Return the union of the `dicts` of several components."""
    return {key: value for mapping in dicts for key, value in mapping.items()}


def is_built_in_type(value: Any) -> bool:
    """Return whether the class of `value` is defined in jaxpg."""
    return type(value).__module__.startswith("jaxpg.")
