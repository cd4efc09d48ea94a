"""Measurements of variance reduction: a gradient estimate's error, and the weights' variance."""

import dataclasses
import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxpg.algorithms.driver import Algorithm
from jaxpg.algorithms.state import State
from jaxpg.algorithms.variance_reduced.corrections import on_policy
from jaxpg.core import prng, validation
from jaxpg.core.resources import PROGRAM_CACHE_SIZE
from jaxpg.core.types import Array, Key, Params
from jaxpg.problem import Problem
from jaxpg.rollout.trajectories import Trajectories

__all__ = ["Error", "Errors", "WeightVariance", "errors", "weight_variance"]

MAX_VMAP_SIZE = 64  # The number of repeats that run at once.
REFERENCE_BATCH_COUNT = 32  # The spread of their gradients gives the reference's variance.
# PRNG counters, which make the three sets of samples independent.
REFERENCE_COUNTER, METHOD_COUNTER, GPOMDP_COUNTER = range(3)


class Error(NamedTuple):
    """The error of an estimator `v` of the gradient `∇J`. Each field is a scalar.

    Attributes:
        squared_bias: An unbiased estimate of `‖E[v] − ∇J‖²`, so it may be slightly negative.
        variance: `E[‖v − E[v]‖²]`, which is the sum of the variances of all elements.
        mse: The mean squared error, `squared_bias + variance`.
    """

    squared_bias: Array
    variance: Array
    mse: Array


class Errors(NamedTuple):
    """The result of `errors`, which `jaxpg.plot_errors` draws.

    Attributes:
        method: The error of the method's next estimate.
        gpomdp: The error of GPOMDP at the same parameters.
        trajectories: The batch size of GPOMDP.
        squared_gradient_norm: `‖∇J‖²`, or an unbiased estimate of it.
    """

    method: Error
    gpomdp: Error
    trajectories: int
    squared_gradient_norm: Array


class WeightVariance(NamedTuple):
    """The result of `weight_variance`, which `jaxpg.plot_weight_variance` draws.

    Attributes:
        distance: The distances `‖θ − anchor‖`, `[D]`.
        variance: The variance of the importance weight at each, `[D]`.
        mean: The sample mean of the weight, `[D]`. Its expectation is 1, so a value far below 1
            shows that the sample is too small to measure the variance.
    """

    distance: Array
    variance: Array
    mean: Array


def errors(
    algo: Algorithm,
    state: State,
    key: Key,
    repeats: int = 256,
    reference: int = 65536,
    trajectories: int | None = None,
) -> Errors:
    """Measure the bias and variance of a method's next gradient estimate, and those of GPOMDP.

    The next update from `state` is repeated with independent samples. The state's anchor gradient
    stays fixed, so its error appears as bias. GPOMDP uses the problem's baseline, or `"mean"` if
    that is a critic.

    Args:
        algo: An algorithm on whole episodes, whose update reports its estimate as `"gradient"`.
        state: One run's state.
        key: A PRNG key.
        repeats: The number of independent estimates of each kind, at least 2.
        reference: The number of trajectories from which `∇J` is estimated, at least 32. That
            estimate's variance is subtracted from the bias. An environment with an exact model
            gives the exact gradient instead.
        trajectories: The batch size of GPOMDP. The default is the cost of the next update. Pass
            an epoch's mean cost per update to account for refreshes too.

    Returns:
        The errors of both estimators.

    Raises:
        ValueError: `algo` samples segments, or does not report its estimate.
    """
    if algo.samples_segments:
        raise ValueError(f"{algo.name} samples segments, and gives no estimate of ∇J to measure")
    if trajectories is None:
        trajectories = int(algo.count_next_trajectories(state))
    batch_size = validation.validate_int("trajectories", trajectories)
    repeats = validation.validate_int("repeats", repeats, minimum=2)
    reference = validation.validate_int("reference", reference, minimum=REFERENCE_BATCH_COUNT)
    measure = _jit_with_static_args(_measure_errors, algo, batch_size, repeats, reference)
    method_error, gpomdp_error, squared_gradient_norm = measure(state, key)
    return Errors(method_error, gpomdp_error, batch_size, squared_gradient_norm)


def weight_variance(
    problem: Problem,
    anchor: Params,
    direction: Params,
    distances: Any,
    key: Key,
    count: int = 4096,
) -> WeightVariance:
    """Measure the variance of whole-trajectory importance weights along a line of parameters.

    At each `θ = anchor + distance · direction / ‖direction‖`, the weight is
    `p(τ | anchor) / p(τ | θ)`, for trajectories `τ` sampled with `θ`.

    Args:
        problem: The problem to sample from.
        anchor: The parameters at distance 0.
        direction: A pytree with the structure and shapes of `anchor`. Its norm is irrelevant.
        distances: The Euclidean distances from `anchor`, `[D]`.
        key: A PRNG key, which all distances share.
        count: The number of trajectories at each distance.

    Returns:
        The variance and the mean of the weights at each distance.
    """
    count = validation.validate_int("count", count)
    measure = _jit_with_static_args(_measure_weight_variance, problem, count)
    return measure(anchor, direction, jnp.asarray(distances, float), key)


@lru_cache(maxsize=PROGRAM_CACHE_SIZE)
def _jit_with_static_args(function: Callable, *static_args: Any) -> Callable:
    return jax.jit(lambda *args: function(*static_args, *args))


def _measure_weight_variance(
    problem: Problem, count: int, anchor: Params, direction: Params, distances: Array, key: Key
) -> WeightVariance:
    def measure_at_distance(distance: Array) -> tuple[Array, Array]:
        params = optax.tree.add_scale(anchor, distance / optax.tree.norm(direction), direction)

        def compute_log_weights(estimator: Any, chunk: Trajectories, _: Array) -> tuple:
            return (), estimator.compute_log_weights(chunk, anchor, params)[-1]

        outputs = problem.batch_estimator.reduce_chunks(key, params, count, compute_log_weights)
        deviations = jnp.expm1(outputs[1])  # From the weights' expectation, which is 1.
        return jnp.mean(deviations**2), 1 + deviations.mean()

    return WeightVariance(distances, *jax.lax.map(measure_at_distance, distances))


def _measure_errors(
    algo: Algorithm, batch_size: int, repeats: int, reference: int, state: State, key: Key
) -> tuple[Error, Error, Array]:
    """Return the errors of the method and of GPOMDP, and ‖∇J‖²."""
    problem = dataclasses.replace(algo.problem, estimator="gpomdp")
    if problem.critic:  # With λ < 1 a critic would bias the reference.
        problem = dataclasses.replace(problem, baseline="mean")

    def compute_moments(
        estimate: Callable[[Key], Params], count: int, counter: int, vmap_size: int | None
    ) -> tuple[Array, Array]:
        """Return the flattened mean of `count` independent estimates, and their total variance."""

        def estimate_flat(key: Key) -> Array:
            return ravel_pytree(problem.backend.run_program(lambda: estimate(key)))[0]

        keys = prng.derive_keys(key, jnp.arange(count), jnp.uint32(counter))
        estimates = jax.lax.map(estimate_flat, keys, batch_size=vmap_size)
        return estimates.mean(0), estimates.var(0, ddof=1).sum()

    def estimate_with_gpomdp(count: int, key: Key) -> Params:
        return on_policy(problem, key, count, state.params).gradient

    def estimate_with_method(key: Key) -> Params:
        _, info = algo.step_masked(state._replace(key=prng.get_key_data(key)), jnp.bool(True))
        if info.gradient is None:
            raise ValueError(f'{algo.name} gives no estimate: return it from update as "gradient"')
        return info.gradient

    if problem.env.model is None:
        estimate_batch = partial(estimate_with_gpomdp, reference // REFERENCE_BATCH_COUNT)
        reference_gradient, batch_variance = compute_moments(
            estimate_batch, REFERENCE_BATCH_COUNT, REFERENCE_COUNTER, vmap_size=None
        )
        reference_variance = batch_variance / REFERENCE_BATCH_COUNT
    else:
        reference_gradient = ravel_pytree(jax.grad(problem.objective)(state.params))[0]
        reference_variance = jnp.zeros(())

    def measure_error(estimate: Callable[[Key], Params], counter: int) -> Error:
        vmap_size = math.gcd(repeats, MAX_VMAP_SIZE)
        mean, variance = compute_moments(estimate, repeats, counter, vmap_size)
        squared_distance = jnp.sum((mean - reference_gradient) ** 2)
        squared_bias = squared_distance - variance / repeats - reference_variance
        return Error(squared_bias, variance, squared_bias + variance)

    return (
        measure_error(estimate_with_method, METHOD_COUNTER),
        measure_error(partial(estimate_with_gpomdp, batch_size), GPOMDP_COUNTER),
        jnp.sum(reference_gradient**2) - reference_variance,
    )
