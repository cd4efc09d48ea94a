"""The kinds of component that only `recursion` has."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.algorithms.components.component import Component, declare_setting, trace_function
from jaxpg.algorithms.components.lifting import Builder, Lifter, NotLiftableError
from jaxpg.algorithms.components.probing import ProbeInputs, create_key, summarize_tree
from jaxpg.algorithms.variance_reduced.corrections import Correction, Estimate, importance
from jaxpg.algorithms.variance_reduced.schedules import Schedule, Update, with_probability
from jaxpg.core import contract, symbolic
from jaxpg.core.symbolic import make_symbolic_inputs
from jaxpg.core.types import Array, Key, Params, PyTree
from jaxpg.estimators.critic import CriticState
from jaxpg.optimizers.maximizing import Optimizer
from jaxpg.problem import Problem, bind_critic

PROBE_UPDATE_COUNT = 1024


class SymbolicInputs(NamedTuple):
    """The inputs on which these components are hashed. Their labels and order are stored."""

    params: Params
    anchor: Params
    gradient: Params
    key: Key
    time: Array
    batch_size: Array
    flag: Array
    fraction: Array
    memory: Array


def declare_schedule(
    schedule: Schedule | None, optimizers: Mapping[str, Optimizer], shapes: Params
) -> Component:
    """Return the component of `schedule`, which is given the state of each of `optimizers`."""
    if schedule is None:
        return _declare_absent("schedule")

    def trace_decision(name: str) -> PyTree:
        x = _create_symbolic_inputs(shapes)
        opt_state = make_symbolic_inputs(name, optimizers[name].init(x.params))
        update = Update(x.flag, x.time, x.batch_size, x.anchor, x.gradient, opt_state, x.fraction)
        return schedule.decide(update, x.memory)

    def trace() -> dict[str, PyTree]:
        summary = symbolic.summarize_function(schedule.decide)
        return {"schedule": list(map(trace_decision, optimizers)) if summary is None else summary}

    def probe(inputs: ProbeInputs) -> dict[str, Array]:
        opt_state = optimizers["optimizer"].init(inputs.params)

        def decide(memory: Array, time: Array) -> tuple[Array, Array]:
            step, gradient, uniform = inputs.initial_params, inputs.params, time * 0.618 % 1
            update = Update(time == 0, time, jnp.int32(1), step, gradient, opt_state, uniform)
            refresh, memory = schedule.decide(update, memory)
            return jnp.asarray(memory, float), jnp.asarray(refresh, float)

        times = jnp.arange(PROBE_UPDATE_COUNT)
        return {
            "schedule": jax.vmap(decide, (None, 0))(jnp.zeros(()), times)[1][None],
            "schedule.memory": jax.lax.scan(decide, jnp.zeros(()), times)[1][None],
        }

    def lift(lifter: Lifter) -> Builder | None:
        build = lifter.lift_arguments(schedule.decide, "parts.with_probability", with_probability)
        return build and (lambda floats: schedule._replace(decide=build(floats)))

    settings = _flatten_settings("schedule", schedule.settings)
    return Component(schedule, settings=settings, trace=trace, probe=probe, lift=lift)


def declare_correction(correction: Correction | None, problem: Problem, count: int) -> Component:
    """Return the component of `correction`, which samples `count` trajectories of `problem`."""
    if correction is None:
        return _declare_absent("correction")

    def call_correction(critic: CriticState | None, key: Key, *points: Params) -> Estimate:
        bound_problem = problem if critic is None else bind_critic(problem, critic)
        return correction.estimate(bound_problem, key, count, *points)

    def init_critic(key: Key) -> CriticState | None:
        return problem.init_critic(key) if problem.critic else None

    def trace() -> dict[str, PyTree]:
        outputs: PyTree = symbolic.summarize_function(correction.estimate)
        if outputs is None:
            x = _create_symbolic_inputs(problem.shapes.params)
            critic = make_symbolic_inputs("critic", init_critic(x.key))
            episodes, *estimates = call_correction(critic, x.key, x.params, x.anchor)
            outputs = episodes.returns, episodes.lengths, estimates
        return {"correction": (outputs, correction.gives_gradient)}

    def probe(inputs: ProbeInputs) -> dict[str, Array]:
        if correction.settings:  # It is compared by name.
            return {}
        key = create_key(0)
        estimate = call_correction(init_critic(key), key, inputs.params, inputs.initial_params)
        return {"correction": summarize_tree(estimate.difference)[None]}

    def lift(lifter: Lifter) -> Builder | None:
        if not symbolic.is_declared(correction.estimate):
            raise NotLiftableError("a custom correction may need the problem's floats in Python")
        lifter.structure.append(correction.gives_gradient)
        build = lifter.lift_arguments(correction.estimate, "parts.importance", importance)
        return build and (lambda floats: correction._replace(estimate=build(floats)))

    settings = _flatten_settings("correction", correction.settings)
    return Component(correction, settings=settings, trace=trace, probe=probe, lift=lift)


def declare_momentum(momentum: Any, shapes: Params) -> Component:
    """Return the component of `momentum`, which is None, a number or a function of the time."""
    if not callable(momentum):
        return replace(declare_setting("momentum", momentum), trace=lambda: {"momentum": momentum})

    def trace() -> dict[str, PyTree]:
        return {"momentum": trace_function(momentum, _create_symbolic_inputs(shapes).time)}

    def probe(inputs: ProbeInputs) -> dict[str, Array]:
        values = jax.vmap(lambda t: jnp.asarray(momentum(t), float))(jnp.arange(PROBE_UPDATE_COUNT))
        return {"momentum": values[:, None]}

    return Component(momentum, settings={"momentum": "given"}, trace=trace, probe=probe)


def declare_gradient_point(function: Callable | None, shapes: Params) -> Component:
    """Return the component of the argument `gradient_point`, for parameters with `shapes`."""
    if function is None:
        return _declare_absent("gradient_point")

    def trace() -> dict[str, PyTree]:
        x = _create_symbolic_inputs(shapes)
        return {"gradient_point": trace_function(function, x.params, x.anchor, x.fraction)}

    def probe(inputs: ProbeInputs) -> dict[str, Array]:
        point = function(inputs.params, inputs.initial_params, 0.3)
        return {"gradient_point": summarize_tree(point)[None]}

    return Component(function, settings={"gradient_point": "given"}, trace=trace, probe=probe)


def _declare_absent(name: str) -> Component:
    return Component(None, settings={name: None}, trace=lambda: {name: None})


def _flatten_settings(name: str, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the `settings` of the argument `name`, with its kind under `name`."""
    settings = settings or {"kind": "custom"}
    return {name if key == "kind" else key: value for key, value in settings.items()}


def _create_symbolic_inputs(shapes: Params) -> SymbolicInputs:
    return SymbolicInputs(
        *make_symbolic_inputs("point", [shapes] * 3),
        *make_symbolic_inputs("draw", (contract.get_key_shape(), 0, 0, True)),
        *make_symbolic_inputs("real", (0.0, 0.0)),
    )
