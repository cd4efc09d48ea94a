"""The environment as a component."""

import dataclasses
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.algorithms.components import probing
from jaxpg.algorithms.components.component import Component, is_built_in_type, trace_function
from jaxpg.algorithms.components.lifting import Builder, Lifter, NotLiftableError
from jaxpg.algorithms.components.probing import EPISODE_COUNT
from jaxpg.core import contract, prng, spaces, symbolic
from jaxpg.core.symbolic import make_symbolic_inputs
from jaxpg.core.types import Array, Env, Key, PyTree
from jaxpg.execution import control_flow
from jaxpg.problem import Problem

DETAILED_PROBE_STEPS = 20  # The probe stores each of these first steps, and only totals after.
MAX_PROBE_STEPS = 1000
# A function with more floats is a physics engine, whose speed depends on constant folding.
MAX_LIFTED_FLOATS = 256


def declare_environment(problem: Problem) -> Component:
    """Return the component of `problem.env`."""
    env = problem.env
    parameters = {f"env.{name}": value for name, value in env.settings.items()}
    return Component(
        env,
        settings={"env": env.name, "horizon": env.horizon} | parameters,
        trace=partial(_trace_environment, problem),
        probe=lambda inputs: _probe_environment(env, problem.shapes),
        lift=partial(_lift_environment, problem),
    )


def _trace_environment(problem: Problem) -> dict[str, PyTree]:
    env, shapes = problem.env, problem.shapes
    key = make_symbolic_inputs("key", contract.get_key_shape())
    step = env.step.six_value_step if isinstance(env.step, contract.FourValueStep) else env.step
    traces = {
        "environment.reset": trace_function(env.reset, key),
        "environment.step": symbolic.summarize_function(step),
        "action_space": symbolic.encode_value(env.action_space),
    }
    if traces["environment.step"] is None:
        state = make_symbolic_inputs("state", shapes.state)
        action = make_symbolic_inputs("action", contract.get_action_shapes(env))
        state, obs, reward, terminated, *extras = step(key, state, action)
        truncated, info = extras or (False, dict[str, Array]())
        scalars = symbolic.encode_value({name: info[name] for name in shapes.scalar_names})
        traces["environment.rewards"] = reward
        traces["environment.step"] = state, obs, terminated, truncated, scalars
    if (model := env.model) is not None and not is_built_in_type(model):
        with suppress(TypeError, ValueError):  # The model may not support this policy.
            traces["environment.model"] = symbolic.call_with_derivatives(
                lambda x: model.objective(problem.policy, x, problem.discount, env.horizon),
                make_symbolic_inputs("params", shapes.params),
            )
    return traces


def _probe_environment(env: Env, shapes: contract.Shapes) -> dict[str, Array]:
    """Run episodes under fixed random actions."""
    step_count = min(env.horizon, MAX_PROBE_STEPS)
    generator = np.random.RandomState(0)  # NumPy never changes the sequence of this class.

    def draw_actions(space: spaces.Space) -> Array:
        if isinstance(space, spaces.Continuous):
            scales = np.geomspace(0.1, 10, EPISODE_COUNT).reshape(-1, 1, *[1] * len(space.shape))
            noise = generator.standard_normal((EPISODE_COUNT, step_count, *space.shape))
            return jnp.asarray(scales * noise)
        counts = spaces.get_category_counts(space)
        shape = EPISODE_COUNT, step_count, *counts.shape
        return jnp.asarray(generator.randint(counts.tolist(), size=shape), jnp.int32)

    def step(carry: tuple, inputs: tuple[Key, PyTree]) -> tuple[tuple, tuple]:
        (state, obs, is_alive), (key, action) = carry, inputs
        result = contract.step_env(env, shapes, key, state, action)
        summary = jnp.where(is_alive, probing.summarize_tree(obs), 0)
        outputs = summary, jnp.where(is_alive, result.reward, 0), is_alive
        is_alive &= ~result.terminated & ~result.truncated
        # `env.step` may not return on a terminal state, so an ended episode repeats a step.
        state = control_flow.select_tree(is_alive, result.state, state)
        return (state, result.obs, is_alive), outputs

    def run_episode(index: Array, actions: PyTree) -> tuple:
        state, obs = shapes.cast_state_and_obs(*env.reset(probing.create_key(index)))
        keys = prng.derive_keys(jnp.zeros(2, jnp.uint32), index, jnp.arange(1, step_count + 1))
        return jax.lax.scan(step, (state, obs, jnp.bool(True)), (keys, actions))[1]

    actions = jax.tree.map(draw_actions, env.action_space)
    summaries, rewards, is_alive = jax.vmap(run_episode)(jnp.arange(EPISODE_COUNT), actions)
    absolute_return = jnp.abs(rewards).sum()
    return {
        "environment.observations": summaries[:, :DETAILED_PROBE_STEPS].reshape(EPISODE_COUNT, -1),
        "environment.rewards": rewards[:, :DETAILED_PROBE_STEPS],
        "environment.episodes": jnp.stack([absolute_return, is_alive.sum()])[:, None],
        "environment.returns": jnp.stack([absolute_return, rewards.sum()])[None],
    }


def _lift_environment(problem: Problem, lifter: Lifter) -> Builder:
    env, shapes, key = problem.env, problem.shapes, contract.get_key_shape()
    if env.model is not None and not is_built_in_type(env.model):
        raise NotLiftableError("a custom model may read attributes that lifting does not keep")
    wrap = problem.backend.wrap_environment
    lift = partial(lifter.lift_function, max_float_count=MAX_LIFTED_FLOATS)
    build_reset = lift(wrap(lambda key: shapes.cast_state_and_obs(*env.reset(key))), key)
    step = wrap(partial(contract.step_env, env, shapes))
    build_step = lift(step, key, shapes.state, shapes.action)
    model_fields, model_tree = jax.tree.flatten(env.model)
    field_builders = [lifter.lift_setting(field) for field in model_fields]
    action_space = spaces.remove_bounds(env.action_space)  # The lifted step clips the action.
    lifter.structure += [env.horizon, str(action_space), model_tree]

    return lambda floats: dataclasses.replace(
        env,
        reset=build_reset(floats),
        step=build_step(floats),
        action_space=action_space,
        model=jax.tree.unflatten(model_tree, [build(floats) for build in field_builders]),
    )
