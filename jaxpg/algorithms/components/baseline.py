"""The baseline as a component: plain data, a function or a critic."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxpg.algorithms.components import probing
from jaxpg.algorithms.components.component import Component, trace_function
from jaxpg.algorithms.components.lifting import Builder, Lifter, build_all
from jaxpg.algorithms.components.optimizer import lift_optimizer, probe_optimizer, trace_optimizer
from jaxpg.algorithms.components.probing import ProbeInputs
from jaxpg.core import contract, symbolic
from jaxpg.core.symbolic import make_symbolic_inputs
from jaxpg.core.types import Array, Params, PyTree
from jaxpg.estimators.critic import Critic, ValueFunction
from jaxpg.problem import Problem

CRITIC_OPTIMIZER = "the critic's optimizer"  # The name of that argument in error messages.


def declare_baseline(problem: Problem, batch_sizes: Sequence[int]) -> Component:
    """Return the component of `problem.baseline`, for a method with these `batch_sizes`."""
    baseline = problem.baseline
    if problem.critic:
        return _declare_critic(problem, problem.critic)
    if callable(baseline):
        return _declare_function(problem, baseline, batch_sizes)
    return Component(
        baseline,
        settings={"baseline": baseline},
        trace=lambda: {"baseline": symbolic.encode_value(baseline)},
        lift=lambda lifter: lifter.lift_setting(baseline),
    )


def _declare_function(
    problem: Problem, baseline: Callable, batch_sizes: Sequence[int]
) -> Component:
    def trace() -> dict[str, PyTree]:
        group_sizes = map(problem.batch_estimator.get_group_size, batch_sizes)
        shapes = [(problem.env.horizon, size) for size in group_sizes]
        examples = [(jnp.zeros(shape), jnp.zeros(shape, bool)) for shape in shapes]
        calls = make_symbolic_inputs("baseline", examples)
        return {"baseline": [trace_function(baseline, *args) for args in calls]}

    def probe(inputs: ProbeInputs) -> dict[str, Array]:
        is_alive = jnp.tri(6, 4, dtype=bool)[::-1]
        rewards = is_alive * probing.create_pattern(is_alive).astype(float)
        with suppress(TypeError, ValueError):  # It may accept only as many rows as the horizon.
            return {"baseline": jnp.asarray(baseline(rewards, is_alive), float)}
        return {}

    return Component(baseline, settings={"baseline": "function"}, trace=trace, probe=probe)


def _declare_critic(problem: Problem, critic: Critic) -> Component:
    settings = {f"critic.{name}": value for name, value in _get_critic_settings(critic).items()}
    return Component(
        problem.baseline,
        settings={"baseline": "critic"} | settings,
        trace=lambda: {"baseline": trace_critic(problem.value_function)},
        probe=lambda inputs: _probe_critic(problem.value_function, inputs),
        lift=lambda lifter: _lift_critic(problem.value_function, lifter),
    )


def trace_critic(value_function: ValueFunction) -> list:
    """Return the settings, the activation and the optimiser of a critic, on symbolic inputs."""
    critic = value_function.critic
    defaults = {field.name: field.default for field in dataclasses.fields(Critic)}
    settings = {
        name: value
        for name, value in _get_critic_settings(critic).items()
        if not symbolic.is_default(value, defaults[name])
    }
    shapes = _infer_weight_shapes(value_function)
    optimizer = trace_optimizer(CRITIC_OPTIMIZER, critic.optimizer, shapes)
    return [symbolic.encode_value(settings), _trace_activation(critic), optimizer]


def _trace_activation(critic: Critic) -> list:
    inputs = (make_symbolic_inputs("activation", jnp.zeros(n)) for n in sorted(set(critic.hidden)))
    return [symbolic.call_with_derivatives(critic.activation, x) for x in inputs]


def _probe_critic(value_function: ValueFunction, inputs: ProbeInputs) -> dict[str, Array]:
    state = value_function.init(probing.create_key(0))
    weights, optimizer = probing.perturb_params(state.weights), value_function.critic.optimizer
    values = jax.vmap(partial(value_function.value, state._replace(weights=weights)))(inputs.obs)
    return {
        "critic.network": values[None],
        "critic.optimizer": probe_optimizer(CRITIC_OPTIMIZER, optimizer, weights),
    }


def _lift_critic(value_function: ValueFunction, lifter: Lifter) -> Builder | None:
    critic, shapes = value_function.critic, _infer_weight_shapes(value_function)
    if not (build_optimizer := lift_optimizer(CRITIC_OPTIMIZER, critic.optimizer, shapes, lifter)):
        return None
    builders = {name: lifter.lift_setting(x) for name, x in _get_critic_settings(critic).items()}
    builders["optimizer"] = build_optimizer
    lifter.constant_traces.append(partial(_trace_activation, critic))
    return lambda floats: dataclasses.replace(critic, **build_all(builders, floats))


def _get_critic_settings(critic: Critic) -> dict[str, Any]:
    """Return the fields of `critic` that are plain data."""
    return {name: x for name, x in vars(critic).items() if name not in ("activation", "optimizer")}


def _infer_weight_shapes(value_function: ValueFunction) -> Params:
    with symbolic.use_resolver(None):
        return jax.eval_shape(value_function.init, contract.get_key_shape()).weights
