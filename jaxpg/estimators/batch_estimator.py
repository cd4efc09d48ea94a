"""Estimates from whole batches: from a stored `Batch`, or from chunks as they are sampled."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpg.core.contract import Shapes
from jaxpg.core.resources import check_fits_in_memory, count_bytes
from jaxpg.core.types import Array, Batch, Key, Params, PyTree
from jaxpg.estimators import baselines
from jaxpg.estimators.critic import CriticState
from jaxpg.estimators.gradient_estimator import GradientEstimator
from jaxpg.estimators.subsampling import subsample_chunk
from jaxpg.estimators.weights import weigh_by_ratio
from jaxpg.execution.trajectory_scan import PerTrajectory, select_params
from jaxpg.networks import normalization
from jaxpg.networks.normalization import Moments
from jaxpg.rollout.sampler import RolloutSampler
from jaxpg.rollout.trajectories import BATCH_FIELDS, END_FIELDS, SEGMENT_FIELDS, Trajectories

GRADIENT_FIELDS = ("obs", "action")  # that every estimate needs
RESULT_BYTES = 24  # for each episode: its `Episodes`, twice


class Episodes(NamedTuple):
    """The totals of N episodes, without their steps.

    Attributes:
        returns: The undiscounted sum of each episode's rewards, `[N]`.
        discounted_returns: Σₕ γʰ rₕ, `[N]`.
        lengths: The number of steps, `[N]`.
    """

    returns: Array
    discounted_returns: Array
    lengths: Array


class Experience(NamedTuple):
    """`Episodes` that were sampled for training, with what else is learned from them.

    Attributes:
        returns: The undiscounted sum of each episode's rewards, `[N]`.
        discounted_returns: Σₕ γʰ rₕ, `[N]`.
        lengths: The number of steps, `[N]`.
        moments: Those of the observations, if the policy has running statistics.
        subsample: A few weighted steps, if a critic or a natural step needs them.
    """

    returns: Array
    discounted_returns: Array
    lengths: Array
    moments: Moments | None
    subsample: Trajectories | None


class BatchEstimator(NamedTuple):
    """A problem's sampler and estimator, combined. Its methods trust their arguments.

    Attributes:
        sampler: Samples the episodes.
        estimator: Sums over them. Each method sets its `group_size` from the batch's size.
        keeps_subsample: Whether each `Experience` has a `subsample`.
    """

    sampler: RolloutSampler
    estimator: GradientEstimator
    keeps_subsample: bool = False

    # Batches that are never stored as a whole.

    def reduce_chunks(
        self,
        key: Key,
        params: Params | PerTrajectory,
        count: int,
        reduce_chunk: Callable[[GradientEstimator, Trajectories, Array], tuple[PyTree, PyTree]],
        *,
        records_log_prob: bool = False,
    ) -> tuple[PyTree, PyTree, Experience]:
        """Sample `count` episodes in chunks, and reduce each chunk before the next is stored.

        Args:
            key: Determines the episodes, which are those of `Problem.sample`.
            params: Those of the sampling policy.
            count: The number of episodes.
            reduce_chunk: `reduce_chunk(estimator, chunk, first_index)` returns sums over the
                chunk's episodes, and arrays `[N]` with an element for each.
            records_log_prob: Whether the chunks have their `log_prob`.

        Returns:
            The sums divided by `count`, the arrays as `[count]`, and the episodes' totals.
        """
        estimator, policy = self._get_estimator(count), self.estimator.policy
        has_statistics = normalization.has_running_statistics(policy, self._shapes.params)
        first_params = select_params(params, jnp.int32(0)) if has_statistics else None

        def reduce_with_experience(chunk: Trajectories, first_index: Array) -> tuple:
            sums, arrays = reduce_chunk(estimator, chunk, first_index)
            moment_sums = subsample = None
            if first_params is not None:
                moments = normalization.measure_observations(
                    policy, first_params, chunk.obs, chunk.alive
                )
                moment_sums = moments.to_sums(first_params["mean"])
            if self.keeps_subsample:
                subsample = self._subsample_chunk(chunk, first_index, count)
            return (sums, moment_sums, subsample), (arrays, self._total_episodes(chunk))

        sampler = self._get_training_sampler(records_log_prob)
        (sums, moment_sums, subsample), (arrays, episodes) = sampler.reduce_episodes(
            key, params, count, reduce_with_experience, group_size=estimator.group_size
        )
        moments = first_params and Moments.from_sums(moment_sums, first_params["mean"])
        experience = Experience(**episodes._asdict(), moments=moments, subsample=subsample)
        return optax.tree.scale(1 / count, sums), arrays, experience

    def estimate_gradient(self, key: Key, params: Params, count: int) -> tuple[Params, Experience]:
        """Return the estimate of ∇J(params) from `count` new episodes, and their totals."""

        def sum_gradient(estimator: GradientEstimator, chunk: Trajectories, _: Array) -> tuple:
            (gradient,), _ = estimator.compute_gradients(chunk, (params,))
            return gradient, None

        gradient, _, experience = self.reduce_chunks(key, params, count, sum_gradient)
        return gradient, experience

    def sum_log_weights(
        self,
        key: Key,
        params: Params,
        count: int,
        compute_log_weights: Callable[[GradientEstimator, Trajectories], Array],
    ) -> Array | None:
        """Return log Σ w at each step, `[horizon]`, over the episodes of `reduce_chunks`.

        `compute_log_weights(estimator, chunk)` returns log w as `[T, N]`. A batch of one chunk
        needs no such pass, so the result is None.
        """
        estimator, sampler = self._get_estimator(count), self._get_training_sampler()
        if sampler.get_chunk_size(count, estimator.group_size) >= count:
            return None

        def sum_chunk(chunk: Trajectories, _: Array) -> tuple[Array, None]:
            totals = jax.nn.logsumexp(compute_log_weights(estimator, chunk), 1)
            return totals.take(jnp.arange(estimator.horizon), mode="clip"), None

        return sampler.reduce_episodes(
            key, params, count, sum_chunk, group_size=estimator.group_size, in_log_space=True
        )[0]

    def evaluate_episodes(
        self, key: Key, params: Params, *, count: int, greedy: bool
    ) -> tuple[Episodes, dict[str, Array]]:
        """Return the totals of `count` episodes, and each one's sums of the scalars in `info`."""

        def total_chunk(chunk: Trajectories, _: Array) -> tuple[None, tuple]:
            info_sums = jax.tree.map(lambda x: jnp.where(chunk.alive, x, 0).sum(0), chunk.info)
            return None, (self._total_episodes(chunk), info_sums)

        sampler = self.sampler.with_fields("info", greedy=greedy)
        return sampler.reduce_episodes(key, params, count, total_chunk)[1]

    # Stored batches.

    def sample_batch(self, key: Key, params: Params, *, count: int, per_trajectory: bool) -> Batch:
        """Return `count` episodes. With `per_trajectory`, `params` has a leading axis `[count]`."""
        return self._batch_sampler.reduce_episodes(
            key,
            PerTrajectory.from_stacked(params) if per_trajectory else params,
            count,
            lambda chunk, _: (None, chunk.to_batch(self.estimator.horizon)),
            allows_prefix=False,
        )[1]

    def compute_gradient(
        self,
        params: Params,
        batch: Batch,
        advantages: Array | None,
        critic_state: CriticState | None,
    ) -> Params:
        """Return the result of `Problem.gradient`."""
        estimator, episodes = self._prepare_batch(batch, critic_state)
        if advantages is None:
            (total,), _ = estimator.compute_gradients(episodes, (params,), weigh_by_ratio)
        else:
            advantages = _pad_episodes(advantages, len(episodes.lengths))
            total = estimator.compute_gradient_from_advantages(episodes, params, advantages)
        return optax.tree.scale(1 / batch.reward.shape[1], total)

    def compute_hvp(
        self,
        params: Params,
        batch: Batch,
        direction: Params,
        critic_state: CriticState | None,
        *,
        per_trajectory: bool,
    ) -> Params:
        """Return the result of `Problem.hvp`."""
        estimator, episodes = self._prepare_batch(batch, critic_state)
        point = PerTrajectory.from_stacked(params) if per_trajectory else params
        total = estimator.compute_hvp(episodes, point, optax.tree.cast_like(direction, params))
        return optax.tree.scale(1 / batch.reward.shape[1], total)

    def fit_critic(self, key: Key, critic_state: CriticState, batch: Batch) -> CriticState:
        """Return the result of `Problem.fit_critic`."""
        assert self.estimator.value_function is not None
        bound = self._replace(estimator=self.estimator._replace(critic_state=critic_state))
        return self.estimator.value_function.fit(key, critic_state, bound.subsample_steps(batch))[0]

    def subsample_steps(self, episodes: Batch | Experience) -> Trajectories:
        """Return a few weighted rows that represent `episodes`. See `subsampling`."""
        if isinstance(episodes, Batch):
            return self._subsample_chunk(self._convert_batch(episodes), 0, episodes.reward.shape[1])
        if not isinstance(episodes, Experience) or episodes.subsample is None:
            raise TypeError(
                "a critic or a natural step needs the steps: give a Batch as episodes, "
                f"not {type(episodes).__name__}"
            )
        return episodes.subsample

    # Sizes.

    def get_group_size(self, count: int) -> int:
        """Return how many consecutive episodes of a batch of `count` share a baseline."""
        trajectory_bytes = self.sampler.with_fields(*GRADIENT_FIELDS).trajectory_bytes
        return baselines.get_group_size(self.estimator.baseline, count, trajectory_bytes)

    def estimate_episode_bytes(self, count: int) -> int:
        """Return roughly the peak memory of `reduce_chunks` on `count` episodes."""
        sampler, params_bytes = self._get_training_sampler(), count_bytes(self._shapes.params)
        chunk_size = sampler.get_chunk_size(count, self.get_group_size(count), per_trajectory=True)
        chunk_bytes = chunk_size * (sampler.trajectory_bytes + params_bytes)
        tile_count, tile_length = sampler.backend.get_block_shape(
            self.estimator.horizon, chunk_size
        )
        block_bytes = tile_count * (tile_length * self._shapes.activation_bytes + params_bytes)
        return 3 * chunk_bytes + 2 * block_bytes + RESULT_BYTES * count

    def estimate_segment_bytes(self, step_count: int) -> int:
        """Return roughly the peak memory of an update on segments of `step_count` steps in all."""
        step_bytes = self.sampler.with_fields(*SEGMENT_FIELDS).step_bytes
        return step_count * (4 * step_bytes + 2 * self._shapes.activation_bytes)

    def check_batch_fits(self, count: int) -> None:
        """Raise `MemoryError` if a `Batch` of `count` episodes exceeds the memory."""
        check_fits_in_memory(
            f"a Batch of {count:,} trajectories",
            count * self._batch_sampler.trajectory_bytes,
            "lower count, or use problem.evaluate or a method that works in chunks",
        )

    def check_evaluation_fits(self, name: str, count: int) -> None:
        """Raise `MemoryError` if evaluating `count` episodes, the argument `name`, exceeds it."""
        chunk_bytes = self.sampler.get_chunk_size(count) * self.sampler.trajectory_bytes
        total_bytes = 2 * chunk_bytes + RESULT_BYTES * count
        check_fits_in_memory(f"{name}={count:,}", total_bytes, f"lower {name} or the horizon")

    @property
    def _shapes(self) -> Shapes:
        return self.sampler.step_function.shapes

    @property
    def _bootstraps(self) -> bool:
        value_function = self.estimator.value_function
        return value_function is not None and value_function.critic.bootstrap

    @property
    def _batch_sampler(self) -> RolloutSampler:
        end_fields = () if self.estimator.value_function is None else END_FIELDS
        return self.sampler.with_fields(*BATCH_FIELDS, *end_fields)

    def _get_training_sampler(self, records_log_prob: bool = False) -> RolloutSampler:
        fields = BATCH_FIELDS if records_log_prob else GRADIENT_FIELDS
        return self.sampler.with_fields(*fields, *(END_FIELDS if self._bootstraps else ()))

    def _get_estimator(self, count: int) -> GradientEstimator:
        return self.estimator._replace(group_size=self.get_group_size(count))

    def _prepare_batch(
        self, batch: Batch, critic_state: CriticState | None
    ) -> tuple[GradientEstimator, Trajectories]:
        """Return the estimator for `batch`, and its episodes padded to whole groups."""
        step_count, count = batch.reward.shape
        estimator = self._get_estimator(count)._replace(
            horizon=step_count, critic_state=critic_state
        )
        padded_count = estimator.group_size * math.ceil(count / estimator.group_size)
        padded = jax.tree.map(lambda x: _pad_episodes(x, padded_count), batch)
        lengths = jnp.pad(batch.lengths, (0, padded_count - count))
        return estimator, self._convert_batch(padded)._replace(lengths=lengths)

    def _convert_batch(self, batch: Batch) -> Trajectories:
        if self._bootstraps and any(getattr(batch, name) is None for name in END_FIELDS):
            raise ValueError(
                "this critic bootstraps, so a Batch needs next_obs, terminated and truncated: "
                "give them, or use baseline=jaxpg.Critic(bootstrap=False)"
            )
        return Trajectories.from_batch(batch)

    def _subsample_chunk(
        self, chunk: Trajectories, first_index: Array | int, count: int
    ) -> Trajectories:
        value_function, critic_state = self.estimator.value_function, self.estimator.critic_state
        if value_function is not None and critic_state is not None:
            _, value_target = value_function.compute_advantages(critic_state, chunk)
            chunk = chunk._replace(value_target=value_target)
        return subsample_chunk(chunk, first_index, count, self.estimator.horizon)

    def _total_episodes(self, chunk: Trajectories) -> Episodes:
        reward, backend = chunk.live_reward, self.sampler.backend
        factors = baselines.compute_discount_factors(backend, self.estimator.discount, len(reward))
        return Episodes(reward.sum(0), (factors * reward).sum(0), chunk.lengths)


def _pad_episodes(array: Array, count: int) -> Array:
    """Repeat the last episode of `array` up to `[T, count, ...]`, so that all inputs are valid."""
    if array.shape[1] == count:
        return array
    return jnp.take(array, jnp.arange(count), 1, mode="clip")
