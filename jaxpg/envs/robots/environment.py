"""A `Task` and its model, combined into an `Env`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg import physics
from jaxpg.core import symbolic, validation
from jaxpg.core.spaces import Continuous
from jaxpg.core.types import Array, Env, Key
from jaxpg.envs.robots.registry import TASKS
from jaxpg.envs.robots.task import Task, Transition
from jaxpg.envs.robots.xml_files import read_model
from jaxpg.physics import integrators
from jaxpg.physics.data import Data
from jaxpg.physics.mujoco_api import INT_EULER
from jaxpg.physics.world import jit_stages, validate_ctrl, validate_state

PHYSICS_SETTINGS = ("gravity", "mass_scale", "friction_scale")  # the keywords of `physics.load`


class _EulerFields(NamedTuple):  # A `NamedTuple` class cannot override `_replace` itself.
    qpos: Array
    qvel: Array
    qacc: Array
    has_stale_pose: Array


class EulerState(_EulerFields):
    """A `physics.State` for an Euler model whose task reads `Transition.previous_data`.

    With the Euler integrator, `mj_step` leaves the poses in `mjData` one time step behind `qpos`,
    and Gymnasium computes velocities from those. After a reset or `set_state` they are current.
    """

    __slots__ = ()

    def _replace(self, **fields: Any) -> Self:  # type: ignore[misc]
        """Replace `fields`. As in `set_state`, a new `qpos` or `qvel` clears `has_stale_pose`."""
        if fields.keys() & {"qpos", "qvel"}:
            fields.setdefault("has_stale_pose", self.has_stale_pose & False)
        return super()._replace(**fields)

    __replace__ = _replace


def make_env(
    name: str, horizon: int | None, clip_actions: bool, overrides: Mapping[str, Any]
) -> Env:
    """Return one of `TASKS` as an `Env`, with `overrides` of its default settings."""
    spec = TASKS[name]
    _, *parameters = inspect.signature(spec.make_task).parameters.values()
    task_defaults = {parameter.name: parameter.default for parameter in parameters}
    defaults = {"xml_file": spec.xml_file, "frame_skip": spec.frame_skip, **task_defaults}
    defaults |= dict.fromkeys(PHYSICS_SETTINGS)
    validation.check_parameter_names(name, overrides, ["horizon", *defaults])
    for keyword, value in overrides.items():
        if keyword in task_defaults:
            _check_setting(keyword, value, task_defaults[keyword])
    settings: dict[str, Any] = {**defaults, **overrides}
    frame_skip = validation.validate_int("frame_skip", settings["frame_skip"])

    world = load_world(settings)
    m = world.model.mj_model
    task_settings = {keyword: settings[keyword] for keyword in task_defaults}
    task = spec.make_task(m, **task_settings)
    low, high = np.where(m.actuator_ctrllimited, m.actuator_ctrlrange.T, [[-np.inf], [np.inf]])
    action_space = Continuous((m.nu,), low=low, high=high, clip=clip_actions)
    reset, step = _make_reset_and_step(world, task, action_space, frame_skip)
    env = Env(reset, step, horizon or spec.horizon, action_space, name, settings)

    # In the stored hash, the numbers of `world` represent `xml_file` and the `PHYSICS_SETTINGS`.
    arguments = {"world": world, "frame_skip": settings["frame_skip"], "clip_actions": clip_actions}
    return symbolic.declare(env, name, task_settings | arguments, defaults)


def load_world(settings: Mapping[str, Any]) -> physics.World:
    """Return the `World` for the `xml_file` and the `PHYSICS_SETTINGS` in a robot's `settings`."""
    keywords = {keyword: settings[keyword] for keyword in PHYSICS_SETTINGS}
    return physics.load(read_model(settings["xml_file"]), **keywords)


def _make_reset_and_step(
    world: physics.World, task: Task, action_space: Continuous, frame_skip: int
) -> tuple[Callable, Callable]:
    """Return the functions of the `Env`. They read `world.model` when traced, for its precision."""
    m = world.model.mj_model
    tracks_stale_pose = task.reads_previous_data and m.opt.integrator == INT_EULER

    @partial(jit_stages, world.model)
    def compute_initial_obs(state: physics.State) -> Array:
        return task.compute_obs(state, Data(world.model, state, jnp.zeros(m.nu), is_solved=False))

    @partial(jit_stages, world.model)
    def simulate_step(state: physics.State, has_stale_pose: Array, action: Array) -> tuple:
        model, ctrl = world.model, action_space.clip_action(action)
        result = integrators.simulate_steps(model, state, ctrl, frame_skip)
        previous_qpos, stale_displacement = state.qpos, jnp.zeros(m.nv)
        if tracks_stale_pose:
            stale_qpos, last_displacement = integrators.undo_euler_step(model, state)
            previous_qpos = jnp.where(has_stale_pose, stale_qpos, previous_qpos)
            stale_displacement = jnp.where(has_stale_pose, last_displacement, stale_displacement)
        transition = Transition(
            result=result,
            previous_data=Data(model, state._replace(qpos=previous_qpos), ctrl),
            data=Data(model, result.forward_state, ctrl),
            stale_displacement=stale_displacement,
            duration=frame_skip * m.opt.timestep,
        )
        reward, terminated = task.compute_reward(transition)
        obs = task.compute_obs(result.state, transition.data)
        return result.state, obs, jnp.asarray(reward, float), jnp.asarray(terminated)

    def make_env_state(state: physics.State, has_stale_pose: bool) -> physics.State | EulerState:
        return EulerState(*state, jnp.bool(has_stale_pose)) if tracks_stale_pose else state

    def reset(key: Key) -> tuple[physics.State | EulerState, Array]:
        state = world.state(*task.sample_initial_state(key))
        return make_env_state(state, has_stale_pose=False), compute_initial_obs(state)

    def step(key: Key, state: Any, action: Array) -> tuple:
        has_stale_pose = getattr(state, "has_stale_pose", False) if tracks_stale_pose else None
        state, action = validate_state(world.model, state), validate_ctrl(world.model, action)
        state, obs, reward, terminated = simulate_step(state, has_stale_pose, action)
        return make_env_state(state, has_stale_pose=True), obs, reward, terminated

    return reset, step


def _check_setting(name: str, value: Any, default: Any) -> None:
    """Raise unless `value` is, like `default`, a concrete bool, a float, or a pair of floats."""
    if isinstance(default, bool):
        if isinstance(value, jax.core.Tracer) or value not in (True, False):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    elif isinstance(default, float | tuple):
        for element in value if isinstance(value, tuple | list) else [value]:
            validation.validate_float(name, element, lambda x: ~np.isnan(x), "a number")
        if jnp.asarray(value).shape != np.shape(default):
            raise ValueError(f"{name} must have the shape of its default {default}, not {value!r}")
