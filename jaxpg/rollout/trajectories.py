"""The one internal type for stored steps: episodes, segments and rows of steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.core.types import Array, Batch, PyTree
from jaxpg.execution import steps

BATCH_FIELDS = ("obs", "action", "log_prob")  # that every `Batch` has, besides the rewards
END_FIELDS = ("next_obs", "terminated", "truncated")  # that a bootstrapping critic needs
SEGMENT_FIELDS = (*BATCH_FIELDS, *END_FIELDS, "episode_step", "memory")


class Trajectories(NamedTuple):
    """The steps of N episodes or segments, time-major. A field that was not requested is None.

    The steps after a trajectory's end are arbitrary, and may be NaN. T covers the longest
    trajectory, but need not be the horizon.

    The same type holds rows of single steps, `[B, ...]`, as `to_rows` returns. Their `lengths` is
    None, so the properties do not apply.

    Attributes:
        obs: The observation before each step, `[T, N, ...]`.
        action: The action as it was sampled, never clipped, `[T, N, ...]`.
        reward: `[T, N]`.
        log_prob: log π(action | obs) under the sampling policy, `[T, N]`.
        lengths: The number of live steps, `[N]`. It is 0 for the padding of a chunk.
        memory: The policy's memory before each step, `[T, N, ...]`.
        next_obs: The observation after each step and before any reset, `[T, N, ...]`.
        terminated: Whether the step reached a terminal state, `[T, N]`.
        truncated: Whether the environment's time limit or the horizon ended the episode, `[T, N]`.
        info: The scalars in the `info` of the environment's `step`, `[T, N]` each.
        episode_step: The number of earlier steps in the same episode, `[T, N]`. Segments have it.
        advantage: The critic's advantage estimate, `[T, N]`.
        value_target: The return that the critic is fitted to, `[T, N]`.
        weight: The number of live steps that each row of a subsample represents, `[B]`.
    """

    # Stored hashes depend on the order of the fields, so new ones are appended.
    obs: PyTree = None
    action: PyTree = None
    reward: PyTree = None
    log_prob: PyTree = None
    lengths: PyTree = None
    memory: PyTree = None
    next_obs: PyTree = None
    terminated: PyTree = None
    truncated: PyTree = None
    info: PyTree = None
    episode_step: PyTree = None
    advantage: PyTree = None
    value_target: PyTree = None
    weight: PyTree = None

    @classmethod
    def from_batch(cls, batch: Batch) -> "Trajectories":
        """Return the episodes of `batch`."""
        return cls(
            obs=batch.obs,
            action=batch.action,
            reward=batch.reward.astype(float),
            log_prob=batch.log_prob.astype(float),
            lengths=batch.lengths,
            next_obs=batch.next_obs,
            terminated=batch.terminated,
            truncated=batch.truncated,
        )

    def to_batch(self, horizon: int) -> Batch:
        """Return the first `horizon` steps as a `Batch`, with zeros after each episode's end."""
        batch = Batch(*(getattr(self, name) for name in Batch._fields))
        return jax.tree.map(lambda x: x[:horizon], mask_leading_axes(self.alive, batch))

    def to_rows(self) -> "Trajectories":
        """Return all steps as rows, `[T × N, ...]`. All must be live, as those of segments are."""
        return flatten_steps(self._replace(lengths=None))

    @property
    def alive(self) -> Array:
        """`[T, N]`, true up to and including each trajectory's last step."""
        return steps.compute_live_mask(len(self.reward), self.lengths)

    @property
    def is_boundary(self) -> Array:
        """`[T, N]`, true at each live step whose episode does not continue at the next index."""
        is_last = steps.compute_last_mask(len(self.reward), self.lengths)
        if self.episode_step is None:
            return is_last
        return is_last | (jnp.roll(self.episode_step, -1, 0) == 0)

    @property
    def live_reward(self) -> Array:
        """`[T, N]`, the rewards with zeros after each trajectory's end."""
        return jnp.where(self.alive, self.reward, 0)

    def take_steps(self, values: PyTree, time: Array, trajectory: Array) -> PyTree:
        """Gather `values[time, trajectory]`, with a trajectory's last step for any later `time`."""
        return steps.take_steps(values, self.lengths, time, trajectory)


def flatten_steps(tree: PyTree) -> PyTree:
    """Return arrays `[T, N, ...]` as `[T × N, ...]`."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def mask_leading_axes(mask: Array, tree: PyTree) -> PyTree:
    """Return `tree` with zeros wherever `mask`, which spans its leading axes, is false."""

    def mask_array(array: Array) -> Array:
        expanded = jnp.expand_dims(mask, range(mask.ndim, array.ndim))
        return jnp.where(expanded, array, jnp.zeros_like(array))

    return jax.tree.map(mask_array, tree)
