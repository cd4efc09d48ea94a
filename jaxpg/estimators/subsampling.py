"""A few weighted steps that represent a batch of any size, for a critic and for Fisher products.

A subsample is `Trajectories` as rows, with `obs`, `episode_step`, `weight` and, for a critic,
`value_target`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core.types import Array
from jaxpg.rollout.trajectories import Trajectories, mask_leading_axes

MAX_SUBSAMPLE_SIZE = 1024
GOLDEN_RATIO = (1 + 5**0.5) / 2  # Any number of its multiples, modulo 1, spread evenly over (0, 1).


def subsample_chunk(
    chunk: Trajectories, first_index: Array | int, count: int, horizon: int
) -> Trajectories:
    """Return the subsample of a batch of `count` episodes, with zeros in the rows of other chunks.

    So a batch's subsample is the sum over its chunks. The rows are dealt to the episodes in
    rotation, and those of one episode are evenly spaced along it. `chunk` begins at the episode
    `first_index`.
    """
    row_count = min(MAX_SUBSAMPLE_SIZE, count * horizon)
    rank, episode = np.divmod(np.arange(row_count), count)
    fraction = (episode * GOLDEN_RATIO % 1 + rank) / np.bincount(episode)[episode]
    trajectory = jnp.asarray(episode, jnp.int32) - first_index
    is_in_chunk = (trajectory >= 0) & (trajectory < len(chunk.lengths))
    trajectory = jnp.where(is_in_chunk, trajectory, 0)
    length = chunk.lengths[trajectory]
    time = (jnp.asarray(fraction, float) * length).astype(jnp.int32)
    obs, value_target = chunk.take_steps((chunk.obs, chunk.value_target), time, trajectory)
    rows = Trajectories(
        obs=obs, episode_step=time, value_target=value_target, weight=length * (count / row_count)
    )
    return mask_leading_axes(is_in_chunk, rows)


def concatenate_subsamples(subsamples: Sequence[Trajectories]) -> Trajectories:
    """Return the rows of all `subsamples`, with a valid observation in each row of weight 0."""
    rows = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *subsamples)
    source = jnp.where(rows.weight > 0, jnp.arange(len(rows.weight)), rows.weight.argmax())
    return rows._replace(obs=jax.tree.map(lambda x: x[source], rows.obs))
