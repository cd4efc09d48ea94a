"""What PPO, TRPO and NPG share: a critic, and segments of episodes that continue across updates."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.algorithms.driver import check_problem
from jaxpg.algorithms.phases import Method, Phase
from jaxpg.core import prng
from jaxpg.core.types import Array, Key, ObservationSequence, Params, PyTree
from jaxpg.estimators.critic import CriticState
from jaxpg.problem import Problem
from jaxpg.rollout.step_function import RolloutState
from jaxpg.rollout.trajectories import Trajectories, flatten_steps


class VectorEnvState(NamedTuple):
    """N parallel environments, each at some step of an episode.

    Attributes:
        rollout_state: Where each episode continues, `[N, ...]`.
        episode_return: The rewards so far of the current episode, `[N]`.
        last_return: The return of the last complete episode, or `episode_return` if none, `[N]`.
        has_ended: Whether any episode has ended, `[N]`.
        has_terminated: Whether any episode has ended before its time limit, `[N]`.
    """

    rollout_state: RolloutState
    episode_return: Array
    last_return: Array
    has_ended: Array
    has_terminated: Array


class ActorCriticState(NamedTuple):
    """The memory of a method on segments.

    Attributes:
        env_state: The parallel environments.
        critic: The state of the critic.
        opt_state: The state of the policy's optimiser.
    """

    env_state: VectorEnvState
    critic: CriticState
    opt_state: PyTree


class SegmentEpisodes(NamedTuple):
    """The `episodes` of a `Phase` that samples N segments of T steps."""

    returns: Array  # [N]
    is_complete: Array  # [N], whether the return is that of a whole episode
    lengths: Array  # [N]
    episodes_started: Array
    obs: PyTree  # [T, N, ...], for the running statistics
    alive: Array  # [T, N]


type SegmentUpdate = Callable[
    [Key, Params, ActorCriticState, Trajectories], tuple[Params, ActorCriticState, dict[str, Any]]
]


def ensure_critic(problem: Problem) -> Problem:
    """Return `problem`, with `Critic()` as its baseline unless it has a critic."""
    check_problem(problem)
    if problem.devices:
        raise ValueError(
            "segments are not sharded: build the Problem without devices=, and `run` shards seeds"
        )
    return problem if problem.critic else dataclasses.replace(problem, baseline="critic")


def create_segment_method(
    problem: Problem,
    init_optimizer: Callable[[Params], PyTree],
    update: SegmentUpdate,
    batch_size: int,
    segment_length: int,
) -> Method:
    """Return a method that calls `update` on `batch_size` segments of `segment_length` steps.

    `update(key, params, state, segments)` returns the new params, the new state and a dict of
    scalars. Its `state.env_state` is already at the end of `segments`.
    """

    def init(key: Key, params: Params) -> ActorCriticState:
        env_key, critic_key = prng.derive_keys(key, jnp.arange(2), prng.AUXILIARY_COUNTER)
        zeros, flags = jnp.zeros(batch_size), jnp.zeros(batch_size, bool)
        rollout_state = problem.start_segments(env_key, batch_size)
        env_state = VectorEnvState(rollout_state, zeros, zeros, flags, flags)
        return ActorCriticState(env_state, problem.init_critic(critic_key), init_optimizer(params))

    def collect(key: Key, params: Params, state: ActorCriticState) -> tuple[tuple, SegmentEpisodes]:
        start = state.env_state.rollout_state
        segments, end = problem.segments(key, params, start, segment_length)
        env_state = _accumulate_returns(state.env_state, segments)._replace(rollout_state=end)
        episodes = SegmentEpisodes(
            returns=env_state.last_return,
            is_complete=env_state.has_ended,
            lengths=segments.lengths,
            episodes_started=jnp.sum(segments.episode_step == 0, dtype=jnp.uint32),
            obs=segments.obs,
            alive=segments.alive,
        )
        return (segments, env_state), episodes

    def update_on_summaries(
        key: Key, params: Params, state: ActorCriticState, summaries: tuple
    ) -> tuple:
        ((segments, env_state),) = summaries
        return update(key, params, state._replace(env_state=env_state), segments)

    phase = Phase(batch_size, collect, steps=segment_length)
    return Method(init, update_on_summaries, (phase,), batch_size)


def compute_advantages(
    problem: Problem, critic: CriticState, segments: Trajectories
) -> tuple[Trajectories, Trajectories]:
    """Return the rows from which the policy and the critic learn, for `segments` `[T, N, ...]`.

    Returns:
        The policy's rows have `obs`, `action`, `log_prob` and a standardised `advantage`. Each is
        one step, `[T·N, ...]`, or for a recurrent policy one segment, `[N, T, ...]`. The critic's
        rows are single steps with a `value_target`.
    """
    advantages, targets = problem.value_function.compute_advantages(critic, segments)
    if advantages.size == 1:  # Its own mean would cancel it, so use the running scale of returns.
        advantages *= critic.return_statistics["scale"]
    else:
        advantages -= advantages.mean()
        std = advantages.std()
        advantages /= jnp.where(std > 0, std, 1)
    critic_rows = segments._replace(value_target=targets).to_rows()
    steps = Trajectories(
        obs=segments.obs, action=segments.action, log_prob=segments.log_prob, advantage=advantages
    )
    if not problem.policy.is_recurrent:
        return flatten_steps(steps), critic_rows
    rows, episode_step = jax.tree.map(lambda x: x.swapaxes(0, 1), (steps, segments.episode_step))
    initial_memory = jax.tree.map(lambda x: x[0], segments.memory)
    sequences = ObservationSequence(rows.obs, episode_step == 0, initial_memory)
    return rows._replace(obs=sequences), critic_rows


def _accumulate_returns(env_state: VectorEnvState, segments: Trajectories) -> VectorEnvState:
    """Add the rewards of `segments` to the returns of episodes, which may span several segments."""

    def add_step(carry: tuple, step: tuple[Array, Array]) -> tuple[tuple, None]:
        (episode_return, last_return, has_ended), (reward, is_end) = carry, step
        episode_return += reward
        last_return = jnp.where(is_end | ~has_ended, episode_return, last_return)
        return (jnp.where(is_end, 0, episode_return), last_return, has_ended | is_end), None

    initial = env_state.episode_return, env_state.last_return, env_state.has_ended
    steps = segments.reward, segments.terminated | segments.truncated
    (episode_return, last_return, has_ended), _ = jax.lax.scan(add_step, initial, steps)
    return env_state._replace(
        episode_return=episode_return,
        last_return=last_return,
        has_ended=has_ended,
        has_terminated=env_state.has_terminated | segments.terminated.any(0),
    )
