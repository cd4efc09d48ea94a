"""The components of the recursion that sample: gradients G and corrections D.

G estimates ∇J(θ), D estimates ∇J(θ) − ∇J(anchor), and d = θ − anchor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpg.core import prng, symbolic, validation
from jaxpg.core.types import Array, FloatLike, Key, Params
from jaxpg.estimators.gradient_estimator import GradientEstimator
from jaxpg.estimators.weights import weigh_against_mixture
from jaxpg.execution.trajectory_scan import PerTrajectory
from jaxpg.problem import Problem
from jaxpg.rollout.trajectories import Trajectories


class Estimate(NamedTuple):
    """The estimates from one batch of `count` trajectories.

    Attributes:
        episodes: A `Batch`, or any object with `returns` and `lengths` of shape `[count]`.
        difference: The estimate D of ∇J(θ) − ∇J(anchor).
        gradient: The estimate G of ∇J(θ), if the batch gives one.
        log_weights: The log importance weight of each trajectory, `[count]`, for the effective
            sample size. None means that the trajectories are unweighted.
    """

    episodes: Any
    difference: Params = None
    gradient: Params = None
    log_weights: Array | None = None


class Correction(NamedTuple):
    """An estimator of D = ∇J(θ) − ∇J(anchor), for the inner updates of `recursion`.

    Attributes:
        estimate: `estimate(problem, key, count, params, anchor) -> Estimate`. It must sample
            exactly `count` trajectories.
        gives_gradient: Whether the `Estimate` also has G. If not, a method with momentum samples
            a second batch for G.
        settings: Names the correction in stored results, with its name under `"kind"`.
    """

    estimate: Callable[[Problem, Key, int, Params, Params], Estimate]
    gives_gradient: bool = False
    settings: dict[str, Any] | None = None


@symbolic.declare_function("parts.on_policy")
def on_policy(problem: Problem, key: Key, count: int, params: Params) -> Estimate:
    """Estimate ∇J from new trajectories, in chunks, without storing the whole batch.

    Args:
        problem: Gives the environment, the policy, the estimator and the baseline.
        key: A PRNG key.
        count: The number of trajectories.
        params: The parameters at which to sample and to differentiate.

    Returns:
        An `Estimate` with `gradient` and `episodes`.
    """
    gradient, episodes = problem.batch_estimator.estimate_gradient(key, params, count)
    return Estimate(episodes, gradient=gradient)


@symbolic.declare_function("parts.extrapolated")
def extrapolated(params: Params, anchor: Params, momentum: FloatLike) -> Params:
    """Return the point at which implicit gradient transport samples, as a `gradient_point`.

    Args:
        params: The current parameters θ.
        anchor: The previous parameters.
        momentum: The weight β of the new gradient, above 0.

    Returns:
        θ + (θ − anchor)(1 − β)/β.
    """
    return optax.tree.add_scale(params, (1 - momentum) / momentum, optax.tree.sub(params, anchor))


@symbolic.declare_factory("parts.importance")
def importance(clip: FloatLike | None = None, self_normalize: bool = False) -> Correction:
    """Estimate D = g(θ) − g_w(anchor) on one batch sampled at θ, with per-decision weights w.

    Args:
        clip: An upper bound on each weight, at least 1. It biases the estimate.
        self_normalize: Whether to divide each decision's weights by their sum over the batch
            instead of by the batch size. It biases the estimate.

    Returns:
        A correction for `recursion`, which also gives G.
    """
    if clip is not None:
        requirement = "at least 1, the weight of an unchanged policy"
        validation.validate_float("clip", clip, lambda x: x >= 1, requirement)

    def clip_weights(log_weights: Array) -> Array:
        return log_weights if clip is None else jnp.minimum(log_weights, jnp.log(clip))

    estimate = _estimate_self_normalized if self_normalize else _estimate_weighted
    settings = {"kind": "importance", "clip": clip, "self_normalize": self_normalize}
    return Correction(partial(estimate, clip_weights), True, settings)


def _estimate_weighted(
    clip_weights: Callable, problem: Problem, key: Key, count: int, params: Params, anchor: Params
) -> Estimate:
    def reduce_chunk(estimator: GradientEstimator, chunk: Trajectories, _: Array) -> tuple:
        points = params, anchor
        return estimator.compute_gradients(chunk, points, clip_weights, is_sampled_at_first=True)

    batches = problem.batch_estimator
    return _subtract(
        *batches.reduce_chunks(key, params, count, reduce_chunk, records_log_prob=True)
    )


def _estimate_self_normalized(
    clip_weights: Callable, problem: Problem, key: Key, count: int, params: Params, anchor: Params
) -> Estimate:
    def compute_log_weights(estimator: GradientEstimator, chunk: Trajectories) -> Array:
        log_weights = clip_weights(estimator.compute_log_weights(chunk, anchor, params))
        return jnp.where(chunk.lengths[None] > 0, log_weights, -jnp.inf)  # Padding has length 0.

    batches = problem.batch_estimator
    log_totals = batches.sum_log_weights(key, params, count, compute_log_weights)

    def reduce_chunk(estimator: GradientEstimator, chunk: Trajectories, _: Array) -> tuple:
        log_weights = compute_log_weights(estimator, chunk)
        if log_totals is None:  # The chunk is the whole batch.
            weights = jax.nn.softmax(log_weights, 1)
        else:  # A weight is constant after the end of its episode.
            chunk_totals = log_totals.take(jnp.arange(len(log_weights)), mode="clip")
            weights = jnp.exp(log_weights - chunk_totals[:, None])
        (at_params,), _ = estimator.compute_gradients(chunk, (params,))
        (at_anchor,), _ = estimator.compute_gradients(chunk, (anchor,), scale=count * weights)
        return (at_params, at_anchor), log_weights[-1]

    return _subtract(*batches.reduce_chunks(key, params, count, reduce_chunk))


@symbolic.declare_factory("parts.hessian")
def hessian() -> Correction:
    """Estimate D as the mean of Ĥ(anchor + a·d) d, with d = θ − anchor (Shen et al. 2019).

    Each trajectory draws its own a ~ U(0, 1), and is sampled at that point.

    Returns:
        A correction for `recursion`, which does not give G.
    """

    def estimate(
        problem: Problem, key: Key, count: int, params: Params, anchor: Params
    ) -> Estimate:
        fractions = prng.draw_uniform(key, jnp.arange(count), prng.AUXILIARY_COUNTER)
        points, direction = _interpolate(anchor, params, fractions), optax.tree.sub(params, anchor)

        def reduce_chunk(estimator: GradientEstimator, chunk: Trajectories, start: Array) -> tuple:
            return estimator.compute_hvp(chunk, points.shift(start), direction), None

        batches = problem.batch_estimator
        difference, _, episodes = batches.reduce_chunks(key, points, count, reduce_chunk)
        return Estimate(episodes, difference)

    return Correction(estimate, False, {"kind": "hessian"})


@symbolic.declare_factory("parts.defensive")
def defensive() -> Correction:
    """Estimate D = g_w(θ) − g_w(anchor), on trajectories from an even mixture of both policies.

    Both gradients are weighted against the mixture, so no weight exceeds 2.

    Returns:
        A correction for `recursion`, which also gives G.
    """

    def estimate(
        problem: Problem, key: Key, count: int, params: Params, anchor: Params
    ) -> Estimate:
        def reduce_chunk(estimator: GradientEstimator, chunk: Trajectories, _: Array) -> tuple:
            return estimator.compute_gradients(chunk, (params, anchor), weigh_against_mixture)

        is_at_params = prng.draw_uniform(key, jnp.arange(count), prng.AUXILIARY_COUNTER) < 0.5
        points = _interpolate(anchor, params, is_at_params)
        return _subtract(*problem.batch_estimator.reduce_chunks(key, points, count, reduce_chunk))

    return Correction(estimate, True, {"kind": "defensive"})


def _subtract(gradients: tuple[Params, Params], log_weights: Array, episodes: Any) -> Estimate:
    """Return the `Estimate` for the `gradients` at θ and at the anchor."""
    return Estimate(episodes, optax.tree.sub(*gradients), gradients[0], log_weights)


def _interpolate(start: Params, end: Params, fractions: Array) -> PerTrajectory:
    """Return the parameters `start + fractions[i] * (end - start)` for each trajectory i."""

    def add_fraction(fraction: Array, origin: Array, offset: Array) -> Array:
        return origin + fraction.astype(origin.dtype) * offset

    difference = optax.tree.sub(end, start)
    return PerTrajectory(
        lambda index: jax.tree.map(partial(add_fraction, fractions[index]), start, difference)
    )
