"""MountainCar-rllab: Gym's continuous mountain car, with rllab's clipping of actions."""

import jax
import jax.numpy as jnp

from jaxpg.core.spaces import Continuous
from jaxpg.core.types import Array, Env, FloatLike, Key

HORIZON = 999
MIN_POSITION, MAX_POSITION = -1.2, 0.6


def make_mountain_car(
    power: FloatLike = 0.0015,
    gravity: FloatLike = 0.0025,
    max_speed: FloatLike = 0.07,
    goal_position: FloatLike = 0.45,
) -> Env:
    """Return the task of driving an underpowered car out of a valley, to `goal_position`.

    The state and observation are (position, velocity), and the unit of time is one step. The reward
    is 100 at the goal, minus 0.1 times the square of the action, which is clipped to [−1, 1].
    """

    def reset(key: Key) -> tuple[Array, Array]:
        state = jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0])
        return state, state

    def step(key: Key, state: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        position, velocity = state
        force = jnp.clip(action[0], -1, 1)
        velocity = velocity + power * force - gravity * jnp.cos(3 * position)
        velocity = jnp.clip(velocity, -max_speed, max_speed)
        position = jnp.clip(position + velocity, MIN_POSITION, MAX_POSITION)
        hits_left_wall = (position <= MIN_POSITION) & (velocity < 0)
        state = jnp.stack([position, jnp.where(hits_left_wall, 0, velocity)])
        terminated = position >= goal_position
        return state, state, 100 * terminated - 0.1 * force**2, terminated

    return Env(reset, step, HORIZON, Continuous((1,)))
