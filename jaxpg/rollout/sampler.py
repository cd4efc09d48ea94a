"""Episodes and segments of one policy in one environment."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.core import contract, prng
from jaxpg.core.resources import count_bytes
from jaxpg.core.types import Array, Env, Key, Params, Policy, PyTree
from jaxpg.execution.backend import Backend
from jaxpg.execution.trajectory_scan import PerTrajectory, Recurrence
from jaxpg.rollout.step_function import RolloutState, StepFunction, freeze_if_ended
from jaxpg.rollout.trajectories import Trajectories


class RolloutSampler(NamedTuple):
    """A step function, and the backend that scans it."""

    step_function: StepFunction
    backend: Backend

    @classmethod
    def create(
        cls, env: Env, policy: Policy, shapes: contract.Shapes, backend: Backend
    ) -> "RolloutSampler":
        """Return the sampler of `policy` in `env`, which records only rewards and lengths."""
        reset_env = backend.wrap_environment(env.reset)
        step_env = backend.wrap_environment(partial(contract.step_env, env, shapes))
        step_function = StepFunction(
            reset_env, step_env, policy.step, policy.memory, env.horizon, shapes
        )
        return cls(step_function, backend)

    def with_fields(self, *fields: str, greedy: bool = False) -> "RolloutSampler":
        """Return the sampler that also records `fields`, with the likeliest actions if `greedy`."""
        step_function = self.step_function._replace(fields=fields, greedy=greedy)
        return self._replace(step_function=step_function)

    @property
    def step_bytes(self) -> int:
        """The size of what one step of one trajectory records."""
        return count_bytes(self.step_function.get_record_shapes())

    @property
    def trajectory_bytes(self) -> int:
        """The size of what one episode of full length records."""
        return self.step_function.horizon * self.step_bytes

    def get_chunk_size(self, count: int, group_size: int = 1, per_trajectory: bool = False) -> int:
        """Return how many of `count` episodes are sampled at once: a multiple of `group_size`.

        With `per_trajectory`, each also holds separate parameters.
        """
        params_bytes = count_bytes(self.step_function.shapes.params) if per_trajectory else 0
        return self.backend.get_chunk_size(count, self.trajectory_bytes + params_bytes, group_size)

    def reduce_episodes(
        self,
        key: Key,
        params: Params | PerTrajectory,
        count: int,
        reduce_chunk: Callable[[Trajectories, Array], tuple[PyTree, PyTree]],
        *,
        group_size: int = 1,
        allows_prefix: bool = True,
        in_log_space: bool = False,
    ) -> tuple[PyTree, PyTree]:
        """Sample `count` episodes in chunks, and reduce each chunk before the next is stored.

        Args:
            key: Determines all draws.
            params: Those of the policy.
            count: The number of episodes.
            reduce_chunk: `reduce_chunk(chunk, first_index)` returns totals, and arrays `[N]` or
                `[T, N, ...]`. The last chunk may be padded with episodes of length 0.
            group_size: Each chunk holds whole groups of this many episodes.
            allows_prefix: Whether a chunk's T may be less than the horizon.
            in_log_space: Whether the totals are logarithms, which are added by `logaddexp`.

        Returns:
            The sums of the totals, and the arrays concatenated along N.
        """
        chunk_size = self.get_chunk_size(count, group_size, isinstance(params, PerTrajectory))

        def process_chunk(key: Key, first_index: Array) -> tuple[PyTree, PyTree]:
            indices = first_index + jnp.arange(chunk_size, dtype=jnp.int32)
            return self.sample_episodes(
                key,
                params,
                indices,
                indices < count,
                lambda chunk: reduce_chunk(chunk, first_index),
                allows_prefix=allows_prefix,
            )

        return self.backend.reduce_chunks(
            process_chunk, prng.get_key_data(key), count, chunk_size, in_log_space=in_log_space
        )

    def sample_episodes[T](
        self,
        key: Key,
        params: Params | PerTrajectory,
        indices: Array,
        is_requested: Array,
        consume: Callable[[Trajectories], T],
        *,
        allows_prefix: bool = True,
    ) -> T:
        """Return `consume(episodes)` for the episodes with these `indices`, `[N]`.

        Those that are not `is_requested` have the length 0. With `allows_prefix`, T depends on the
        data, which is why the episodes go to a callback.
        """

        def consume_records(final: RolloutState, records: dict[str, PyTree]) -> T:
            return consume(Trajectories(**records, lengths=final.episode_step))

        return self._scan_episodes(
            key, params, indices, is_requested, consume_records, allows_prefix
        )

    def record_episode(
        self, key: Key, params: Params, *, greedy: bool = False
    ) -> tuple[Array, PyTree, PyTree, PyTree, Array]:
        """Sample the episode with index 0, and keep the environment's states too.

        Returns:
            Its length, the states with their keys unwrapped and the observations, both
            `[horizon + 1, ...]`, and the actions and the rewards, both `[horizon, ...]`. Elements
            after its end are arbitrary.
        """
        sampler = self.with_fields(
            "state", "next_state", "obs", "next_obs", "action", greedy=greedy
        )

        def prepend_first(before: Array, after: Array) -> Array:
            return jnp.concatenate([before[:1], after])

        def assemble_results(final: RolloutState, records: dict[str, PyTree]) -> tuple:
            steps = jax.tree.map(lambda x: x[: self.step_function.horizon, 0], records)
            states = jax.tree.map(prepend_first, steps["state"], steps["next_state"])
            observations = jax.tree.map(prepend_first, steps["obs"], steps["next_obs"])
            return final.episode_step[0], states, observations, steps["action"], steps["reward"]

        indices, is_requested = jnp.zeros(1, jnp.int32), jnp.ones(1, bool)
        return sampler._scan_episodes(key, params, indices, is_requested, assemble_results, False)

    def start_segments(self, key: Key, count: int) -> RolloutState:
        """Return the first states of `count` parallel environments."""
        init = partial(self.step_function.init, prng.get_key_data(key))
        return jax.vmap(init)(jnp.arange(count, dtype=jnp.int32))

    def sample_segments(
        self, key: Key, params: Params, rollout_states: RolloutState, step_count: int
    ) -> tuple[Trajectories, RolloutState]:
        """Return `step_count` steps from each of `rollout_states`, and the states after them."""
        count = len(rollout_states.episode_step)
        step_function = self.step_function._replace(auto_reset=True)
        recurrence = _build_recurrence(step_function, key, init=lambda _, state: state)

        def assemble_results(final: RolloutState, records: dict[str, PyTree]) -> tuple:
            return Trajectories(**records, lengths=jnp.full(count, step_count, jnp.int32)), final

        indices = jnp.arange(count, dtype=jnp.int32)
        return self.backend.scan_trajectories(
            recurrence, params, indices, rollout_states, step_count, assemble_results
        )

    def _scan_episodes(
        self,
        key: Key,
        params: Params | PerTrajectory,
        indices: Array,
        is_requested: Array,
        consume: Callable[[RolloutState, dict[str, PyTree]], Any],
        allows_prefix: bool,
    ) -> Any:
        key, horizon = prng.get_key_data(key), self.step_function.horizon

        def init(index: Array, is_active: Array) -> RolloutState:
            return self.step_function.init(key, index)._replace(is_active=is_active)

        recurrence = _build_recurrence(self.step_function, key, init)
        return self.backend.scan_trajectories(
            recurrence, params, indices, is_requested, horizon, consume, allows_prefix=allows_prefix
        )


def _build_recurrence(step_function: StepFunction, key: Key, init: Callable) -> Recurrence:
    """Return `step_function` as the scan of one trajectory whose carry is a `RolloutState`."""
    return Recurrence(
        init=init,
        apply_network=step_function.apply_policy,
        draw_inputs=partial(step_function.draw_noise, prng.get_key_data(key)),
        step=step_function.step,
        get_progress=lambda state: (state.is_active, state.episode_step),
        freeze=None if step_function.auto_reset else freeze_if_ended,
        record_shapes=step_function.get_record_shapes(),
    )
