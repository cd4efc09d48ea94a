"""Transitions recorded in Gymnasium, as the reference for the robots."""

from typing import NamedTuple

import gymnasium
import jax
import mujoco
import numpy as np

from tests.helpers.mujoco_reference import compute_relative_errors


class Recording(NamedTuple):
    """N transitions. The inputs are float32, so that jaxpg receives exactly the same values."""

    qpos: np.ndarray
    qvel: np.ndarray
    action: np.ndarray  # before clipping
    next_obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


class ReplayErrors(NamedTuple):
    """The relative errors `[N]` of each result of `env.step`."""

    obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def make_random_actor():
    """Return `act(obs, space)`, which samples normal actions. A third of them are out of bounds."""
    rng = np.random.default_rng(0)
    return lambda _, space: np.float32(rng.normal(0, space.high))


def make_agent_actor(agent):
    """Return `act(obs, space)`, which samples the actions of `agent`."""
    rng = np.random.default_rng(0)
    return lambda obs, _: np.asarray(
        agent.act(np.float32(obs), jax.random.key(rng.integers(2**31)))
    )


def record_transitions(name, act, count, use_newton=True, **settings):
    """Return a `Recording` of `count` consecutive steps of `act` in Gymnasium's task `name`.

    `use_newton` replaces the model's solver by Newton's method, run to convergence.
    """
    env, transitions = gymnasium.make(name, **settings), []
    model, data = env.unwrapped.model, env.unwrapped.data
    if use_newton:
        model.opt.solver, model.opt.tolerance = mujoco.mjtSolver.mjSOL_NEWTON, 1e-12
    obs, _ = env.reset(seed=0)
    for _ in range(count):
        qpos, qvel = np.float32(data.qpos), np.float32(data.qvel)
        action = act(obs, env.action_space)
        env.unwrapped.set_state(qpos, qvel)
        clipped_action = np.clip(action, *model.actuator_ctrlrange.T)
        obs, reward, terminated, truncated, _ = env.step(clipped_action)
        transitions.append((qpos, qvel, action, obs, reward, terminated))
        if terminated or truncated:
            obs, _ = env.reset()
    return Recording(*map(np.array, zip(*transitions, strict=True)))


def compute_replay_errors(env, recording):
    """Repeat each transition of `recording` in jaxpg's `env`, and return the `ReplayErrors`."""
    key = jax.random.key(0)
    state, _ = env.reset(key)

    def step(qpos, qvel, action):
        return env.step(key, state._replace(qpos=qpos, qvel=qvel), action)[1:]

    actual = jax.vmap(step)(recording.qpos, recording.qvel, recording.action)
    expected = recording.next_obs, recording.reward, recording.terminated
    return ReplayErrors(*map(compute_relative_errors, actual, expected))
