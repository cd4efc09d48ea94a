"""The resets, observations, rewards and terminations of Gymnasium's MuJoCo tasks, version 5.

Each factory takes an `MjModel` and Gymnasium's keywords, with Gymnasium's defaults. Gymnasium's
documentation defines the keywords, and checkpoints store their names.
"""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import compress
from math import inf, pi
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxpg.core import validation
from jaxpg.core.types import Array, FloatLike, Key
from jaxpg.envs.robots.task import Task, Transition
from jaxpg.physics import State, smooth
from jaxpg.physics.data import Data
from jaxpg.physics.mujoco_api import find_body_id

if TYPE_CHECKING:
    from mujoco import MjModel

Range = tuple[FloatLike, FloatLike]


def make_inverted_pendulum(m: "MjModel", reset_noise_scale: FloatLike = 0.01) -> Task:
    """Return the task of balancing a pole on a cart."""

    def compute_reward(transition: Transition) -> tuple[FloatLike, Array]:
        state = transition.state
        is_upright = jnp.isfinite(_flatten_state(state)).all() & (jnp.abs(state.qpos[1]) <= 0.2)
        return is_upright, ~is_upright

    sampler = _make_noise_sampler(m, reset_noise_scale)
    return Task(sampler, lambda state, _: _flatten_state(state), compute_reward)


def make_inverted_double_pendulum(
    m: "MjModel", healthy_reward: FloatLike = 10.0, reset_noise_scale: FloatLike = 0.1
) -> Task:
    """Return the task of balancing two poles, one on top of the other, on a cart."""

    def compute_obs(state: State, data: Data) -> Array:
        angles = state.qpos[1:]
        qvel_and_force = jnp.append(state.qvel, data.qfrc_constraint[0])
        pose = state.qpos[0], jnp.sin(angles), jnp.cos(angles)
        return jnp.hstack([*pose, qvel_and_force.clip(-10, 10)])

    def compute_reward(transition: Transition) -> tuple[FloatLike, Array]:
        (tip_x, _, tip_z), qvel = transition.data.site_xpos[0], transition.state.qvel
        distance_cost = 0.01 * tip_x**2 + (tip_z - 2) ** 2
        cost = distance_cost + 1e-3 * qvel[1] ** 2 + 5e-3 * qvel[2] ** 2
        return jnp.where(tip_z <= 1, 0, healthy_reward) - cost, tip_z <= 1

    sampler = _make_noise_sampler(m, reset_noise_scale, has_normal_qvel=True)
    return Task(sampler, compute_obs, compute_reward)


def make_reacher(
    m: "MjModel", reward_dist_weight: FloatLike = 1.0, reward_control_weight: FloatLike = 1.0
) -> Task:
    """Return the task of moving an arm's fingertip to a target, whose position ends `qpos`."""
    fingertip_id, target_id = find_body_id(m, "fingertip"), find_body_id(m, "target")

    def sample_initial_state(key: Key) -> tuple[Array, Array]:
        qpos_noise, qvel_noise = jax.random.uniform(key, (2, m.nq), minval=-1)
        # The target is uniformly distributed over a disc.
        radius, angle = 0.2 * jnp.sqrt(jnp.abs(qpos_noise[-2])), pi * qpos_noise[-1]
        target = radius * jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        qpos = (jnp.array(m.qpos0, float) + 0.1 * qpos_noise).at[-2:].set(target)
        qvel = (0.005 * qvel_noise).at[-2:].set(0)
        return qpos, qvel

    def compute_target_error(data: Data) -> Array:
        return data.xpos[fingertip_id] - data.xpos[target_id]

    def compute_obs(state: State, data: Data) -> Array:
        angles, error = state.qpos[:2], compute_target_error(data)
        pose = jnp.cos(angles), jnp.sin(angles), state.qpos[2:]
        return jnp.concatenate([*pose, state.qvel[:2], error[:2]])

    def compute_reward(transition: Transition) -> tuple[FloatLike, bool]:
        distance = jnp.linalg.norm(compute_target_error(transition.data))
        reward = -reward_dist_weight * distance - reward_control_weight * transition.squared_action
        return reward, False

    return Task(sample_initial_state, compute_obs, compute_reward)


def make_swimmer(
    m: "MjModel",
    forward_reward_weight: FloatLike = 1.0,
    ctrl_cost_weight: FloatLike = 1e-4,
    reset_noise_scale: FloatLike = 0.1,
    exclude_current_positions_from_observation: bool = True,
) -> Task:
    """Return the task of swimming along x."""
    excluded_count = 2 if exclude_current_positions_from_observation else 0

    def compute_reward(transition: Transition) -> tuple[FloatLike, bool]:
        return _compute_planar_reward(transition, forward_reward_weight, ctrl_cost_weight), False

    sampler = _make_noise_sampler(m, reset_noise_scale)
    return Task(sampler, lambda state, _: _flatten_state(state)[excluded_count:], compute_reward)


def make_half_cheetah(
    m: "MjModel",
    forward_reward_weight: FloatLike = 1.0,
    ctrl_cost_weight: FloatLike = 0.1,
    reset_noise_scale: FloatLike = 0.1,
    exclude_current_positions_from_observation: bool = True,
) -> Task:
    """Return the task of running along x."""
    excluded_count = 1 if exclude_current_positions_from_observation else 0

    def compute_reward(transition: Transition) -> tuple[FloatLike, bool]:
        return _compute_planar_reward(transition, forward_reward_weight, ctrl_cost_weight), False

    sampler = _make_noise_sampler(m, reset_noise_scale, has_normal_qvel=True)
    return Task(sampler, lambda state, _: _flatten_state(state)[excluded_count:], compute_reward)


def make_hopper(
    m: "MjModel",
    forward_reward_weight: FloatLike = 1.0,
    ctrl_cost_weight: FloatLike = 1e-3,
    healthy_reward: FloatLike = 1.0,
    terminate_when_unhealthy: bool = True,
    healthy_state_range: Range = (-100.0, 100.0),
    healthy_z_range: Range = (0.7, inf),
    healthy_angle_range: Range = (-0.2, 0.2),
    reset_noise_scale: FloatLike = 5e-3,
    exclude_current_positions_from_observation: bool = True,
) -> Task:
    """Return the task of hopping along x without falling."""
    excluded_count = 1 if exclude_current_positions_from_observation else 0

    def compute_obs(state: State, _: Data) -> Array:
        return jnp.append(state.qpos[excluded_count:], state.qvel.clip(-10, 10))

    def compute_reward(transition: Transition) -> tuple[FloatLike, Array]:
        flat_state = _flatten_state(transition.state)  # x, z, the torso's angle, ...
        is_healthy = _is_strictly_inside(flat_state[1], healthy_z_range)
        is_healthy &= _is_strictly_inside(flat_state[2], healthy_angle_range)
        is_healthy &= _is_strictly_inside(flat_state[2:], healthy_state_range).all()
        reward = _compute_planar_reward(transition, forward_reward_weight, ctrl_cost_weight)
        reward += jnp.where(is_healthy, healthy_reward, 0)
        return reward, ~is_healthy & terminate_when_unhealthy

    return Task(_make_noise_sampler(m, reset_noise_scale), compute_obs, compute_reward)


def make_walker2d(
    m: "MjModel",
    forward_reward_weight: FloatLike = 1.0,
    ctrl_cost_weight: FloatLike = 1e-3,
    healthy_reward: FloatLike = 1.0,
    terminate_when_unhealthy: bool = True,
    healthy_z_range: Range = (0.8, 2.0),
    healthy_angle_range: Range = (-1.0, 1.0),
    reset_noise_scale: FloatLike = 5e-3,
    exclude_current_positions_from_observation: bool = True,
) -> Task:
    """Return the task of walking along x, which is Hopper's without a `healthy_state_range`."""
    return make_hopper(
        m,
        forward_reward_weight=forward_reward_weight,
        ctrl_cost_weight=ctrl_cost_weight,
        healthy_reward=healthy_reward,
        terminate_when_unhealthy=terminate_when_unhealthy,
        healthy_state_range=(-inf, inf),
        healthy_z_range=healthy_z_range,
        healthy_angle_range=healthy_angle_range,
        reset_noise_scale=reset_noise_scale,
        exclude_current_positions_from_observation=exclude_current_positions_from_observation,
    )


def make_ant(
    m: "MjModel",
    forward_reward_weight: FloatLike = 1.0,
    ctrl_cost_weight: FloatLike = 0.5,
    contact_cost_weight: FloatLike = 5e-4,
    healthy_reward: FloatLike = 1.0,
    main_body: int | str = 1,
    terminate_when_unhealthy: bool = True,
    healthy_z_range: Range = (0.2, 1.0),
    contact_force_range: Range = (-1.0, 1.0),
    reset_noise_scale: FloatLike = 0.1,
    exclude_current_positions_from_observation: bool = True,
    include_cfrc_ext_in_observation: bool = True,
) -> Task:
    """Return the task of walking along x on four legs."""
    excluded_count = 2 if exclude_current_positions_from_observation else 0
    if isinstance(main_body, str):
        main_body_id = find_body_id(m, main_body)
    else:
        main_body_id = validation.validate_int("main_body", main_body, 0, m.nbody - 1)

    def compute_obs(state: State, data: Data) -> Array:
        contact_forces = data.cfrc_ext[1:].clip(*contact_force_range).ravel()
        obs = _flatten_state(state)[excluded_count:]
        return jnp.concatenate([obs, contact_forces]) if include_cfrc_ext_in_observation else obs

    def compute_reward(transition: Transition) -> tuple[FloatLike, Array]:
        flat_state, (min_z, max_z) = _flatten_state(transition.state), healthy_z_range
        is_healthy = jnp.isfinite(flat_state).all()
        is_healthy = is_healthy & (min_z <= flat_state[2]) & (flat_state[2] <= max_z)
        x_velocities = transition.compute_x_velocities(lambda data: data.poses.position)
        reward = forward_reward_weight * x_velocities[main_body_id]
        healthy_bonus = jnp.where(is_healthy, healthy_reward, 0)
        reward += healthy_bonus - ctrl_cost_weight * transition.squared_action
        squared_forces = jnp.sum(transition.data.cfrc_ext.clip(*contact_force_range) ** 2)
        return reward - contact_cost_weight * squared_forces, ~is_healthy & terminate_when_unhealthy

    sampler = _make_noise_sampler(m, reset_noise_scale, has_normal_qvel=True)
    return Task(sampler, compute_obs, compute_reward, reads_previous_data=True)


def make_humanoid(
    m: "MjModel",
    forward_reward_weight: FloatLike = 1.25,
    ctrl_cost_weight: FloatLike = 0.1,
    contact_cost_weight: FloatLike = 5e-7,
    contact_cost_range: Range = (-inf, 10.0),
    healthy_reward: FloatLike = 5.0,
    terminate_when_unhealthy: bool = True,
    healthy_z_range: Range = (1.0, 2.0),
    reset_noise_scale: FloatLike = 1e-2,
    exclude_current_positions_from_observation: bool = True,
    include_cinert_in_observation: bool = True,
    include_cvel_in_observation: bool = True,
    include_qfrc_actuator_in_observation: bool = True,
    include_cfrc_ext_in_observation: bool = True,
) -> Task:
    """Return the task of walking along x on two legs."""

    def compute_reward(transition: Transition) -> tuple[FloatLike, Array]:
        masses = smooth.compute_body_masses(transition.data.model)
        x_velocities = transition.compute_x_velocities(lambda data: data.body_coms)
        com_velocity = masses @ x_velocities / masses.sum()
        is_healthy = _is_strictly_inside(transition.state.qpos[2], healthy_z_range)
        reward = forward_reward_weight * com_velocity + jnp.where(is_healthy, healthy_reward, 0)
        cost = _compute_humanoid_cost(
            transition, ctrl_cost_weight, contact_cost_weight, contact_cost_range
        )
        return reward - cost, ~is_healthy & terminate_when_unhealthy

    compute_obs = partial(
        _compute_humanoid_obs,
        exclude_positions=exclude_current_positions_from_observation,
        include_cinert=include_cinert_in_observation,
        include_cvel=include_cvel_in_observation,
        include_qfrc_actuator=include_qfrc_actuator_in_observation,
        include_cfrc_ext=include_cfrc_ext_in_observation,
    )
    sampler = _make_noise_sampler(m, reset_noise_scale)
    return Task(sampler, compute_obs, compute_reward, reads_previous_data=True)


def make_humanoid_standup(
    m: "MjModel",
    uph_cost_weight: FloatLike = 1.0,
    ctrl_cost_weight: FloatLike = 0.1,
    impact_cost_weight: FloatLike = 5e-7,
    impact_cost_range: Range = (-inf, 10.0),
    reset_noise_scale: FloatLike = 1e-2,
    exclude_current_positions_from_observation: bool = True,
    include_cinert_in_observation: bool = True,
    include_cvel_in_observation: bool = True,
    include_qfrc_actuator_in_observation: bool = True,
    include_cfrc_ext_in_observation: bool = True,
) -> Task:
    """Return the task of standing up from the floor."""
    if not isinstance(uph_cost_weight, jax.core.Tracer) and uph_cost_weight != 1:
        message = f"as in Gymnasium, uph_cost_weight={uph_cost_weight} changes nothing"
        warnings.warn(message, stacklevel=4)  # at the caller of `envs.make`

    def compute_reward(transition: Transition) -> tuple[FloatLike, bool]:
        cost = _compute_humanoid_cost(
            transition, ctrl_cost_weight, impact_cost_weight, impact_cost_range
        )
        height_reward = transition.state.qpos[2] / m.opt.timestep
        return height_reward - cost + 1, False

    compute_obs = partial(
        _compute_humanoid_obs,
        exclude_positions=exclude_current_positions_from_observation,
        include_cinert=include_cinert_in_observation,
        include_cvel=include_cvel_in_observation,
        include_qfrc_actuator=include_qfrc_actuator_in_observation,
        include_cfrc_ext=include_cfrc_ext_in_observation,
    )
    return Task(_make_noise_sampler(m, reset_noise_scale), compute_obs, compute_reward)


def _make_noise_sampler(
    m: "MjModel", scale: FloatLike, *, has_normal_qvel: bool = False
) -> Callable[[Key], tuple[Array, Array]]:
    """Return a sampler of (`qpos0`, 0) plus `scale` times noise, by default uniform in [−1, 1]."""
    draw_uniform = partial(jax.random.uniform, minval=-1)
    draw_qvel_noise = jax.random.normal if has_normal_qvel else draw_uniform

    def sample_initial_state(key: Key) -> tuple[Array, Array]:
        qpos_key, qvel_key = jax.random.split(key)
        qvel_noise = draw_qvel_noise(qvel_key, (m.nv,))
        qpos = jnp.array(m.qpos0, float) + scale * draw_uniform(qpos_key, (m.nq,))
        return qpos, scale * qvel_noise

    return sample_initial_state


def _flatten_state(state: State) -> Array:
    """Return `qpos` and `qvel` as one vector: Gymnasium's `state_vector`."""
    return jnp.append(state.qpos, state.qvel)


def _compute_planar_reward(
    transition: Transition, forward_weight: FloatLike, ctrl_weight: FloatLike
) -> Array:
    """Return the forward reward minus the control cost, where the first joint slides along x."""
    forward_reward = forward_weight * transition.result.displacement[0] / transition.duration
    return forward_reward - ctrl_weight * transition.squared_action


def _compute_humanoid_obs(
    state: State,
    data: Data,
    *,
    exclude_positions: bool,
    include_cinert: bool,
    include_cvel: bool,
    include_qfrc_actuator: bool,
    include_cfrc_ext: bool,
) -> Array:
    """Return the state and the included fields, without the world body and the free joint."""
    fields = data.cinert[1:], data.cvel[1:], data.qfrc_actuator[6:], data.cfrc_ext[1:]
    is_included = include_cinert, include_cvel, include_qfrc_actuator, include_cfrc_ext
    flat_state = _flatten_state(state)[2 if exclude_positions else 0 :]
    return jnp.concatenate([flat_state, *map(jnp.ravel, compress(fields, is_included))])


def _compute_humanoid_cost(
    transition: Transition, ctrl_weight: FloatLike, contact_weight: FloatLike, contact_range: Range
) -> Array:
    """Return the control cost plus the contact cost, which is clipped to `contact_range`."""
    contact_cost = contact_weight * jnp.sum(transition.data.cfrc_ext**2)
    return ctrl_weight * transition.squared_action + contact_cost.clip(*contact_range)


def _is_strictly_inside(value: Array, bounds: Range) -> Array:
    return (bounds[0] < value) & (value < bounds[1])
