"""The terms γʰ rₕ − bₕ of each step h, including the steps after an episode's end.

A trajectory's baseline bₕ never depends on its own later actions, so the estimate stays unbiased.
It comes from the other trajectories of its group. The groups are the same under every plan.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxpg.core import symbolic
from jaxpg.core.types import Array, FloatLike
from jaxpg.estimators.critic import Critic
from jaxpg.estimators.linear_baseline import compute_linear_values
from jaxpg.estimators.weights import LOG_ZERO
from jaxpg.execution.backend import Backend
from jaxpg.execution.plan import split_evenly
from jaxpg.rollout.trajectories import Trajectories

Baseline = FloatLike | str | Critic | Callable[[Array, Array], Array] | None
MAX_GROUP_SIZE = 256  # trajectories
MAX_GROUP_BYTES = 2**28  # of their stored steps


@symbolic.declare_function("parts.leave_one_out")
def leave_one_out(reward: Array, alive: Array) -> Array:
    """The baseline `"mean"`: at each step, the mean discounted reward of the other trajectories.

    A function with this signature can be passed as `Problem(..., baseline=)`. The estimate is
    unbiased if a trajectory's baseline at step h ignores its own actions from h on.

    Args:
        reward: The discounted rewards γʰ rₕ of a group of N trajectories, `[horizon, N]`, with
            zeros after each episode's end.
        alive: `[horizon, N]`, true up to and including each episode's last step.

    Returns:
        The baseline bₕ of each trajectory, `[horizon, N]`. It is 0 in a group of one.
    """
    other_count = jnp.maximum(alive[0].sum() - 1, 1)
    return (reward.sum(1, keepdims=True) - reward) / other_count


def get_group_size(baseline: Baseline, count: int, trajectory_bytes: int) -> int:
    """Return how many consecutive trajectories of a batch of `count` share `baseline`."""
    if not _is_fitted_to_group(baseline):
        return 1
    return split_evenly(count, max(2, min(MAX_GROUP_SIZE, MAX_GROUP_BYTES // trajectory_bytes)))


def compute_discount_factors(backend: Backend, discount: FloatLike, step_count: int) -> Array:
    """Return γʰ as `[step_count, 1]`."""

    def compute_powers() -> Array:
        log_discount = jnp.maximum(jnp.log(jnp.asarray(discount, float)), LOG_ZERO)
        return jnp.exp(jnp.arange(step_count, dtype=float) * log_discount)

    # In a separate kernel, since XLA would compute it again for each trajectory.
    return backend.run_fused(compute_powers)[:, None]


def subtract_baseline(
    backend: Backend,
    episodes: Trajectories,
    discount: FloatLike,
    baseline: Baseline,
    group_size: int,
    horizon: int,
) -> Array:
    """Return γʰ rₕ − bₕ as `[T, N]`, where `group_size` divides N.

    `baseline` is None, a number, "mean", "linear" or a function like `leave_one_out`.
    """
    step_count, count = episodes.reward.shape
    discount_factors = compute_discount_factors(backend, discount, step_count)
    if not _is_fitted_to_group(baseline):
        reward = discount_factors * episodes.live_reward
        return reward if baseline is None else reward.at[-1].add(-jnp.asarray(baseline))
    subtract_in_group = partial(_subtract_in_group, backend, discount_factors, baseline, horizon)
    steps = Trajectories(obs=episodes.obs, reward=episodes.reward)
    if group_size == count:
        return subtract_in_group(steps, episodes.lengths)
    groups = jax.tree.map(lambda x: x.reshape(step_count, -1, group_size, *x.shape[2:]), steps)
    lengths = episodes.lengths.reshape(-1, group_size)
    return jax.vmap(subtract_in_group, (1, 0), 1)(groups, lengths).reshape(step_count, count)


def _is_fitted_to_group(baseline: Baseline) -> bool:
    return isinstance(baseline, str) or callable(baseline)


def _subtract_in_group(
    backend: Backend,
    discount_factors: Array,
    baseline: Baseline,
    horizon: int,
    steps: Trajectories,
    lengths: Array,
) -> Array:
    group = steps._replace(lengths=lengths)
    reward = discount_factors * group.live_reward
    if callable(baseline):
        return reward - _call_user_baseline(baseline, reward, group.alive, horizon)
    if baseline == "mean":
        return reward - leave_one_out(reward, group.alive)
    # bₕ = γʰ V(sₕ) − γʰ⁺¹ V(sₕ₊₁), whose sum from step t on is γᵗ V(sₜ).
    values = compute_linear_values(backend, group, reward, discount_factors[:, 0])
    return reward - values + jnp.roll(values.at[0].set(0), -1, 0)


def _call_user_baseline(baseline: Callable, reward: Array, alive: Array, horizon: int) -> Array:
    """Call `baseline` on exactly `horizon` steps, since T depends on the plan and on the data."""

    def resize_steps(array: Array, step_count: int) -> Array:
        return jnp.pad(array[:step_count], ((0, max(step_count - len(array), 0)), (0, 0)))

    values = baseline(resize_steps(reward, horizon), resize_steps(alive, horizon))
    expected_shape = horizon, reward.shape[1]
    sizes = zip(jnp.shape(values), expected_shape, strict=False)
    if jnp.ndim(values) not in (0, 2) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"the baseline returned shape {jnp.shape(values)} for rewards of shape "
            f"{expected_shape}: keep both axes, [steps, trajectories], as keepdims=True does"
        )
    values = jnp.broadcast_to(jnp.asarray(values, reward.dtype), expected_shape)
    # If T is below the horizon, the last stored step takes the baselines of all later ones.
    return resize_steps(values, len(reward)).at[-1].add(values[len(reward) :].sum(0))
