"""Small environments, so that tests of other subjects run without gymnax."""

import jax
import jax.numpy as jnp

import jaxpg


def make_cartpole(horizon=500, gravity=9.8, time_limit=500):
    """Return Barto, Sutton and Anderson's cart-pole, which is truncated at `time_limit` steps."""

    def reset(key):
        obs = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return (obs, 0), obs

    def step(key, state, action):
        obs, time = state[0], state[1] + 1
        _, velocity, angle, angular_velocity = obs
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        force_per_mass = (20.0 * action - 10 + 0.05 * angular_velocity**2 * sin) / 1.1
        angular_acceleration = (gravity * sin - cos * force_per_mass) / (
            0.5 * (4 / 3 - cos**2 / 11)
        )
        acceleration = force_per_mass - angular_acceleration * cos / 22
        derivative = jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration])
        obs = obs + 0.02 * derivative
        terminated = (abs(obs[0]) > 2.4) | (abs(obs[2]) > jnp.pi / 15)
        return (obs, time), obs, 1.0, terminated, time >= time_limit, {}

    return jaxpg.Env(reset, step, horizon, jaxpg.Discrete(2))


def make_pendulum(horizon=200, g=10.0, max_torque=2.0):
    """Return the pendulum swing-up, whose episodes end only at the horizon."""

    def make_state_and_obs(angle, velocity):
        return (angle, velocity), jnp.stack([jnp.cos(angle), jnp.sin(angle), velocity])

    def reset(key):
        return make_state_and_obs(
            *jax.random.uniform(key, (2,), minval=-1) * jnp.array([jnp.pi, 1])
        )

    def step(key, state, action):
        (angle, velocity), torque = state, jnp.clip(action[0], -max_torque, max_torque)
        angle_error = (angle + jnp.pi) % (2 * jnp.pi) - jnp.pi
        cost = angle_error**2 + 0.1 * velocity**2 + 0.001 * torque**2
        velocity = jnp.clip(velocity + 0.05 * (1.5 * g * jnp.sin(angle) + 3 * torque), -8, 8)
        return *make_state_and_obs(angle + 0.05 * velocity, velocity), -cost, False

    return jaxpg.Env(reset, step, horizon, jaxpg.Continuous((1,), low=-2.0, high=2.0))


def make_memory_chain(length=6):
    """Return bsuite's memory chain, which shows a cue for two steps, and rewards its recall."""

    def make_state_and_obs(cue, time):
        remaining = jnp.minimum((length - time) / (length - 1), 1)
        return (cue, time), jnp.stack([remaining, 0.0, (time < 2) * (2.0 * cue - 1)])

    def step(key, state, action):
        cue, time = state
        reward = (time == length - 1) * (2.0 * (action == cue) - 1)
        return *make_state_and_obs(cue, time + 1), reward, False

    def reset(key):
        cue = jax.random.bernoulli(jax.random.split(key)[0]).astype(jnp.int32)
        return make_state_and_obs(cue, jnp.int32(0))

    return jaxpg.Env(reset, step, length, jaxpg.Discrete(2))


def make_constant_env(obs, action_space):
    """Return an environment of two steps whose observation is always `obs`."""

    def step(key, state, action):
        return state, obs, 0, False

    return jaxpg.Env(lambda key: (0, obs), step, 2, action_space)
