"""One step of one trajectory: apply the policy, draw an action, step, and detect the end.

Each draw is determined by the key, the trajectory's index and the time. So it depends on neither
the horizon, the batch size nor the plan.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.core import prng
from jaxpg.core.contract import Shapes, StepResult
from jaxpg.core.prng import unwrap_keys, wrap_keys
from jaxpg.core.types import Array, Key, Params, PyTree
from jaxpg.execution.control_flow import select_tree
from jaxpg.networks.distributions import flag_empty_support


class RolloutState(NamedTuple):
    """One trajectory between two steps. `Problem.start_segments` gives each field an axis `[N]`.

    Attributes:
        state: The environment's state.
        obs: The observation on which the policy acts next.
        memory: The policy's memory, or None if it has none.
        episode_step: The number of steps made in the current episode.
        is_active: Whether the trajectory continues. A segment always does.
    """

    state: PyTree
    obs: PyTree
    memory: PyTree
    episode_step: Array
    is_active: Array


class Noise(NamedTuple):
    """The random inputs of one step."""

    action: PyTree
    step_key: Key
    reset_key: Key | None  # only within a segment


class StepFunction(NamedTuple):
    """An environment and a policy, and what to record of each step.

    Attributes:
        reset_env: `reset_env(key)` returns a state and an observation.
        step_env: `step_env(key, state, action)` returns a `StepResult`.
        step_policy: `step_policy(params, memory, obs)` returns a distribution and a memory.
        initial_memory: The policy's memory at an episode's start.
        horizon: The number of steps after which an episode is truncated.
        shapes: Those of the environment and the policy.
        fields: The names to record besides "reward": fields of `Trajectories`, or "state" and
            "next_state" for the environment's states with their keys unwrapped.
        auto_reset: Whether a new episode begins after each end, which makes a segment.
        greedy: Whether each action is the most likely one instead of a random one.
    """

    reset_env: Callable[[Key], tuple[PyTree, PyTree]]
    step_env: Callable[[Key, PyTree, Array], StepResult]
    step_policy: Callable[[Params, PyTree, PyTree], tuple[Any, PyTree]]
    initial_memory: PyTree
    horizon: int
    shapes: Shapes
    fields: tuple[str, ...] = ()
    auto_reset: bool = False
    greedy: bool = False

    def init(self, key: Key, index: Array) -> RolloutState:
        """Return the first state of trajectory `index`."""
        return self._begin_episode(prng.derive_keys(key, index, prng.RESET_COUNTER))

    def apply_policy(self, params: Params, current: RolloutState) -> tuple[Any, PyTree]:
        """Return the distribution of the next action, and the policy's next memory."""
        return self.step_policy(params, current.memory, current.obs)

    def draw_noise(self, key: Key, index: Array, time: Array) -> Noise:
        """Return the noise of trajectory `index` at step `time`. See `prng` for the counters."""
        distribution = self.shapes.distribution
        action_counters = 2 * (distribution.uniforms * time + jnp.arange(distribution.uniforms))
        action_noise = distribution.noise(prng.draw_uniform(key, index, action_counters))
        reset_key = None
        if self.auto_reset:
            reset_counter = prng.AUXILIARY_COUNTER - 1 - time.astype(jnp.uint32)
            reset_key = prng.derive_keys(key, index, reset_counter)
        return Noise(action_noise, prng.derive_keys(key, index, 2 * time + 1), reset_key)

    def step(
        self, current: RolloutState, policy_outputs: tuple[Any, PyTree], noise: Noise
    ) -> tuple[RolloutState, dict[str, PyTree]]:
        """Return the state after one step and its record, given the result of `apply_policy`."""
        distribution, memory = policy_outputs
        action = distribution.mode() if self.greedy else distribution.draw(noise.action)
        result = self.step_env(noise.step_key, current.state, action)
        episode_step = current.episode_step + current.is_active
        truncated = result.truncated | (episode_step >= self.horizon)
        has_ended = result.terminated | truncated
        record = {
            "obs": current.obs,
            "action": action,
            "reward": flag_empty_support(distribution, result.reward),
            "memory": current.memory,
            "next_obs": result.obs,
            "terminated": result.terminated,
            "truncated": truncated,
            "info": result.scalars,
            "episode_step": current.episode_step,
        }
        if "log_prob" in self.fields:
            record["log_prob"] = distribution.log_prob(action).astype(result.reward.dtype)
        if "state" in self.fields:
            record["state"], record["next_state"] = unwrap_keys((current.state, result.state))
        is_active = current.is_active & ~has_ended
        following = RolloutState(result.state, result.obs, memory, episode_step, is_active)
        if noise.reset_key is not None:
            following = select_tree(has_ended, self._begin_episode(noise.reset_key), following)
        return following, self._select_fields(record)

    def get_record_shapes(self) -> dict[str, PyTree]:
        """Return the shapes and dtypes of the record of one step."""
        scalar, flag = (jax.ShapeDtypeStruct((), jnp.result_type(kind)) for kind in (float, bool))
        shapes = {
            "obs": self.shapes.obs,
            "action": self.shapes.action,
            "reward": scalar,
            "log_prob": scalar,
            "memory": jax.tree.map(jax.typeof, self.initial_memory),
            "next_obs": self.shapes.obs,
            "terminated": flag,
            "truncated": flag,
            "info": dict.fromkeys(self.shapes.scalar_names, scalar),
            "episode_step": jax.ShapeDtypeStruct((), jnp.int32),
        }
        if "state" in self.fields:
            shapes["state"] = shapes["next_state"] = jax.eval_shape(unwrap_keys, self.shapes.state)
        return self._select_fields(shapes)

    def _select_fields(self, record: dict[str, PyTree]) -> dict[str, PyTree]:
        return {name: record[name] for name in (*self.fields, "reward")}

    def _begin_episode(self, key: Key) -> RolloutState:
        state, obs = self.shapes.cast_state_and_obs(*self.reset_env(key))
        return RolloutState(state, obs, self.initial_memory, jnp.int32(0), jnp.bool(True))


def freeze_if_ended(current: RolloutState, following: RolloutState) -> RolloutState:
    """Return `following`, but with the inputs of the step from `current` if the episode has ended.

    `env.step` may never return on a terminal state. So an ended episode that cannot be skipped
    repeats its last step, with new noise, and the results are ignored.
    """
    old, new = ((x.state, x.obs, x.memory) for x in (current, following))
    # The keys are unwrapped, since `jax_debug_key_reuse` rejects one that a step has consumed.
    selected = select_tree(following.is_active, unwrap_keys(new), unwrap_keys(old))
    state, obs, memory = wrap_keys(selected, new)
    return following._replace(state=state, obs=obs, memory=memory)
