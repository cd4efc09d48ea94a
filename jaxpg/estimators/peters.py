"""The estimate under Peters and Schaal's baseline, bₕₖ = E[(wS)ₕₖ² γʰ rₕ] / E[(wS)ₕₖ²].

w is the importance weight and S the score of the steps up to h. The baseline differs by coordinate
k, so the estimate is no sum of gradients with scalar coefficients. Each trajectory's score is
carried through time instead, which costs trajectories × parameters for each step.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxpg.core.types import Array, Params
from jaxpg.estimators.weights import Reweight, compute_log_ratios
from jaxpg.execution import control_flow
from jaxpg.execution.steps import StepNetwork
from jaxpg.rollout.trajectories import Trajectories


class _Carry(NamedTuple):
    """The sums up to `time`, for K points, N trajectories and P parameters."""

    time: Array
    gradients: Array  # [K, P]
    scores: Array  # [K, N, P]
    log_ratios: Array  # [K, N]


def compute_gradients(
    log_prob: StepNetwork,
    episodes: Trajectories,
    points: tuple[Params, ...],
    reward: Array,
    reweight: Reweight | None,
    *,
    scale: Array | None,
    is_reinforce: bool,
    group_size: int,
) -> tuple[tuple[Params, ...], Array]:
    """Return what `GradientEstimator.compute_gradients` does, from γʰ rₕ as `reward`, `[T, N]`."""
    count, max_length = len(episodes.lengths), episodes.lengths.max()
    trajectories = jnp.arange(count)
    _, unravel = ravel_pytree(points[0])
    flat_points = jnp.stack([ravel_pytree(point)[0] for point in points])
    point_count, parameter_count = flat_points.shape
    if is_reinforce:
        reward = jnp.zeros_like(reward).at[max_length - 1].set(reward.sum(0))
    reweight = reweight or jnp.zeros_like
    compute_score = jax.value_and_grad(
        lambda flat_point, *inputs: log_prob.apply_stateless(unravel(flat_point), *inputs)
    )
    compute_scores = jax.vmap(jax.vmap(compute_score, (None, 0, 0)), (0, None, None))

    def step(carry: _Carry) -> _Carry:
        time = carry.time
        take = partial(episodes.take_steps, time=jnp.full(count, time), trajectory=trajectories)
        is_live = time < episodes.lengths
        inputs = take((episodes.obs, episodes.action))
        log_probs, step_scores = compute_scores(flat_points, trajectories, inputs)
        step_log_ratios = compute_log_ratios(log_probs, take(episodes.log_prob))
        scores = carry.scores + jnp.where(is_live[None, :, None], step_scores, 0)
        log_ratios = carry.log_ratios + jnp.where(is_live[None], step_log_ratios, 0)

        weighted_scores = jnp.exp(reweight(log_ratios))[..., None] * scores
        squares = jax.lax.stop_gradient(weighted_scores) ** 2
        rewards = reward[time][None, :, None]
        baseline = jax.vmap(_compute_baseline, 1, 1)(
            squares.reshape(point_count, -1, group_size, parameter_count),
            rewards.reshape(1, -1, group_size, 1),
        )
        terms = weighted_scores * (rewards - baseline.reshape(scores.shape))
        if scale is not None:
            terms *= scale[time][None, :, None]
        gradients = carry.gradients + terms.sum(1).astype(carry.gradients.dtype)
        return _Carry(time + 1, gradients, scores, log_ratios)

    initial = _Carry(
        jnp.int32(0),
        jnp.zeros_like(flat_points),
        jnp.zeros((point_count, count, parameter_count), flat_points.dtype),
        jnp.zeros((point_count, count)),
    )
    final = jax.lax.while_loop(
        lambda carry: control_flow.any_across_batch(carry.time < max_length), step, initial
    )
    return tuple(map(unravel, final.gradients)), reweight(final.log_ratios)[-1]


def _compute_baseline(squares: Array, rewards: Array) -> Array:
    """Return the mean of the other `rewards` of one group, weighted by `squares`, `[K, N, P]`."""
    is_largest = jnp.arange(squares.shape[1])[None, :, None] == squares.argmax(1, keepdims=True)

    def sum_others(terms: Array) -> Array:
        # Subtracting the largest term from the sum would leave only its rounding error.
        sum_without_largest = jnp.where(is_largest, 0, terms).sum(1, keepdims=True)
        return jnp.where(is_largest, sum_without_largest, terms.sum(1, keepdims=True) - terms)

    total_weight = sum_others(squares)
    return sum_others(squares * rewards) / jnp.where(total_weight > 0, total_weight, jnp.inf)
