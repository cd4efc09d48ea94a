"""An algorithm's declaration of its components, and the four things that are derived from it.

Named settings, traces and probes identify the algorithm in storage. A template is the algorithm as
a function of its floats, so that an edit of those reuses compiled programs.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpg.algorithms.components.component import Component, merge_dicts
from jaxpg.algorithms.components.custom_method import probe_method, trace_method
from jaxpg.algorithms.components.lifting import Builder, Lifter, NotLiftableError, build_all
from jaxpg.algorithms.components.probing import create_probe_inputs
from jaxpg.algorithms.components.problem import (
    declare_problem,
    select_numbers,
    trace_components,
    use_symbols,
)
from jaxpg.algorithms.driver import Algorithm
from jaxpg.core import symbolic, tracing
from jaxpg.core.types import Array


class Template(NamedTuple):
    """An algorithm as a function of its floats."""

    build: Callable[[Array], Algorithm]  # `build(floats)` computes what the algorithm does.
    floats: np.ndarray  # [float_count]
    structure: Hashable  # Templates with equal structures have interchangeable `build` functions.


def collect_settings(algo: Algorithm) -> dict[str, Any]:
    """Return the named settings of all components of `algo`."""
    return merge_dicts(component.settings for component in _list_components(algo))


def trace_algorithm(algo: Algorithm) -> dict[str, list]:
    """Return the results of all components of `algo` on symbolic inputs, by the key of their hash.

    Each component is called directly, so that neither the driver nor the plan counts.
    """
    problem, declaration = algo.problem, algo.declaration
    components = list(declare_problem(problem, algo.method.batch_sizes).values())
    # A built-in method whose functions were replaced is user code too.
    if declaration.is_built_in and algo.method is declaration.method:
        components += declaration.components.values()
        scalars = merge_dicts(component.scalars for component in components)
        # The scalars that are not traced are compared by name.
        traced = {name: x for name, x in scalars.items() if isinstance(x, jax.core.Tracer)}
        method = Component(None, trace=lambda: {"method.settings": symbolic.encode_value(traced)})
    else:
        method = Component(None, trace=lambda: trace_method(algo.method, problem.shapes.params))
    with use_symbols(problem, algo.method.batch_sizes):
        return trace_components([*components, method])


def probe_algorithm(algo: Algorithm) -> dict[str, Array]:
    """Return the outputs of all components of `algo` on fixed inputs, each `[rows, values]`."""
    inputs = create_probe_inputs(algo.problem)
    outputs = merge_dicts(component.probe(inputs) for component in _list_components(algo))
    if not algo.declaration.is_built_in:
        outputs |= probe_method(algo.method, inputs.params)
    return outputs


def create_template(algo: Algorithm) -> Template | None:
    """Return the template of `algo`, or None if it has code that a template cannot represent."""
    problem, declaration, lifter = algo.problem, algo.declaration, Lifter()
    build_algorithm, batch_sizes = declaration.build, algo.method.batch_sizes
    is_modified = problem is not declaration.problem or algo.method is not declaration.method
    if build_algorithm is None or is_modified:
        return None
    try:
        method_builders = _lift_components(lifter, declaration.components)
        problem_builders = _lift_components(lifter, declare_problem(problem, batch_sizes))
    except NotLiftableError:
        return None

    def trace_constants() -> dict[str, list]:
        # A constant component may use the original problem, whose floats are then constants too.
        with use_symbols(None, batch_sizes):
            return {str(i): select_numbers(f()) for i, f in enumerate(lifter.constant_traces)}

    def build(floats: Array) -> Algorithm:
        rebuilt_problem = dataclasses.replace(problem, **build_all(problem_builders, floats))
        return build_algorithm(rebuilt_problem, **build_all(method_builders, floats))

    constant_hashes = tracing.hash_function_results(trace_constants).values()
    structure = build_algorithm, problem.backend, *lifter.structure, *constant_hashes
    return Template(build, np.array(lifter.floats), structure)


def _list_components(algo: Algorithm) -> list[Component]:
    problem_components = declare_problem(algo.problem, algo.method.batch_sizes)
    return [*problem_components.values(), *algo.declaration.components.values()]


def _lift_components(lifter: Lifter, components: Mapping[str, Component]) -> dict[str, Builder]:
    def lift_component(name: str, component: Component) -> Builder:
        lifter.structure.append(name)
        if builder := component.lift(lifter):
            return builder
        lifter.structure.append(component.value is None)
        lifter.constant_traces.append(component.trace)
        return lambda floats: component.value

    return {name: lift_component(name, component) for name, component in components.items()}
