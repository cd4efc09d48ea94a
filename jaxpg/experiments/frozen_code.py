"""A compilation group's policy and environment as jaxprs, which later edits of variables miss.

Agents are built from these after the sweep, when `make_algo` may have changed its globals.
"""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxpg.algorithms.state import State
from jaxpg.analysis.runs import GroupCode
from jaxpg.core import contract, observations, symbolic, tracing
from jaxpg.core.types import Env, Params, Policy, PyTree
from jaxpg.experiments.compilation_groups import CompilationGroup
from jaxpg.experiments.trace_cache import invalidate_traces
from jaxpg.networks import specs
from jaxpg.problem import Problem


def freeze_code(group: CompilationGroup, state_shapes: State) -> GroupCode:
    """Trace the policy and the environment of `group`, with the current values of all variables."""
    obs_shapes = group.example.problem.shapes.obs
    return GroupCode(state_shapes, obs_shapes, _freeze_policy(group), _freeze_env(group))


def _freeze_policy(group: CompilationGroup) -> Callable[[int], Policy]:
    """Return a function from the position of a cell in `group` to its policy."""
    policy, shapes = group.example.problem.policy, group.example.problem.shapes
    step = _freeze_function(
        group,
        lambda problem, *args: problem.policy.with_differentiable_statistics().step(*args),
        shapes.params,
        policy.memory,
        shapes.obs,
    )
    get_settings = _freeze_function(
        group, lambda problem: specs.get_traced_settings(problem.policy)
    )

    def make_policy(position: int) -> Policy:
        def network(params: Params, obs: PyTree, memory: PyTree = None) -> Any:
            obs = observations.validate_observation(obs, shapes.obs)
            distribution, memory = step(position, params, memory, obs)
            return (distribution, memory) if policy.is_recurrent else distribution

        frozen_policy = dataclasses.replace(policy, network=network)
        return specs.copy_spec(policy, frozen_policy, get_settings(position))

    return make_policy


def _freeze_env(group: CompilationGroup) -> Callable[[int], Env]:
    """Return a function from the position of a cell in `group` to its environment."""
    env, shapes = group.example.problem.env, group.example.problem.shapes
    # A built-in environment reads no variables, and a robot's jaxpr is slow to copy.
    if not group.floats and symbolic.is_declared(env.reset) and symbolic.is_declared(env.step):
        return lambda position: env
    key = contract.get_key_shape()
    reset = _freeze_function(group, lambda problem, key: problem.env.reset(key), key)
    step = _freeze_function(
        group,
        lambda problem, *args: contract.step_env(problem.env, shapes, *args),
        key,
        shapes.state,
        shapes.action,
    )
    get_swept_fields = _freeze_function(group, _select_traced_env_fields)

    def make_env(position: int) -> Env:
        settings, space_fields = get_swept_fields(position)
        spaces, tree = jax.tree.flatten(env.action_space)
        spaces = [dataclasses.replace(x, **y) for x, y in zip(spaces, space_fields, strict=True)]
        return dataclasses.replace(
            env,
            reset=partial(reset, position),
            step=contract.FourValueStep(partial(step, position)),
            action_space=jax.tree.unflatten(tree, spaces),
            settings={**env.settings, **jax.tree.map(lambda x: x.tolist(), settings)},
        )

    return make_env


def _select_traced_env_fields(problem: Problem) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the traced entries of `env.settings`, and the traced fields of each action space."""

    def select_traced(fields: Any) -> dict[str, Any]:
        return {
            name: value
            for name, value in fields.items()
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        }

    spaces = jax.tree.leaves(problem.env.action_space)
    return select_traced(problem.env.settings), [select_traced(vars(space)) for space in spaces]


def _freeze_function(group: CompilationGroup, function: Callable, *shapes: PyTree) -> Callable:
    """Trace `function(problem, *args)`, and return it with a cell's position for `problem`."""

    def call_on_floats(floats: dict[str, Any], *args: PyTree) -> PyTree:
        return function(group.build(**floats).problem, *args)

    values = group.floats
    float_shapes = dict.fromkeys(values, jax.ShapeDtypeStruct((), jnp.result_type(float)))
    with invalidate_traces() if values else nullcontext():
        closed, results = tracing.trace_with_copied_constants(call_on_floats, float_shapes, *shapes)

    def call(position: int, *args: PyTree) -> PyTree:
        leaves = jax.tree.leaves(({name: x[position] for name, x in values.items()}, args))
        operands = [
            x if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key) else jnp.asarray(x, aval.dtype)
            for x, aval in zip(leaves, closed.in_avals, strict=True)
        ]
        outputs = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *operands)
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    return call
