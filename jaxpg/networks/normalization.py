"""Running means and variances, and standardisation with them.

A policy that `normalizes` keeps its statistics as items of its params dict. So checkpoints store
them, and importance weights and corrections treat their change like any other change of the
params. `Policy.step` stops their gradient.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.core.observations import features
from jaxpg.core.types import Array, Params, Policy, PyTree

# "mean" and "scale" (1 / std), and for running statistics also "variance" and "count".
Statistics = dict[str, Array]

MAX_Z_SCORE = 10.0  # Standardised values are clipped to this many standard deviations.
ROUNDING_ERROR = 4  # machine epsilons; a smaller relative spread may be floating-point noise
OUTLIER_THRESHOLD = 100.0  # typical deviations from the centre
OUTLIER_REPLACEMENT = 3.0  # standard deviations from the centre
MAX_OUTLIER_FRACTION, MAX_OUTLIER_COUNT = 0.05, 2  # Their sum bounds the outliers of a batch.
PRIOR_COUNT = 32  # the weight of the running std in the typical deviation, in samples
MASKED_LOGIT = -1e8  # Each element of an additive action mask is 0, or at most this.


class Moments(NamedTuple):
    """The mean and the variance of a set of samples."""

    sample_count: Array  # [], the sum of the samples' weights
    mean: Array
    variance: Array

    @classmethod
    def from_values(cls, values: Array, weights: Array) -> "Moments":
        """Return the moments of `values` over its leading axes, which are those of `weights`.

        A value of weight 0 may be NaN.
        """
        sample_axes, feature_axes = range(weights.ndim), range(weights.ndim, values.ndim)
        sample_count = weights.sum(dtype=float)
        fractions = jnp.expand_dims(weights / _replace_zero_with_one(sample_count), feature_axes)

        def compute_average(x: Array) -> Array:
            return jnp.where(fractions > 0, fractions * x, 0).sum(sample_axes, keepdims=True)

        mean = compute_average(values)
        mean += compute_average(values - mean)  # This cancels the rounding error of a long sum.
        variance = compute_average((values - mean) ** 2)
        return cls(sample_count, mean.squeeze(sample_axes), variance.squeeze(sample_axes))

    @classmethod
    def from_sums(cls, sums: tuple[Array, ...], center: Array) -> "Moments":
        """Return the moments of several chunks, from the sum of their `to_sums(center)`."""
        sample_count, *totals = sums
        offset, squared_offset, within_variance = (
            total / _replace_zero_with_one(sample_count) for total in totals
        )
        between_variance = squared_offset - offset**2  # the variance of the chunks' means
        is_significant = between_variance > _get_rounding_error(squared_offset)
        between_variance = jnp.where(is_significant, between_variance, 0)
        return cls(sample_count, center + offset, within_variance + between_variance)

    def to_sums(self, center: Array) -> tuple[Array, ...]:
        """Return a form that is additive over chunks, and precise for a `center` near the mean."""
        count, offset = self.sample_count, self.mean - center
        return count, count * offset, count * offset**2, count * self.variance

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of the union of these samples and those of `other`."""
        sample_count = self.sample_count + other.sample_count
        delta = other.mean - self.mean
        weight = other.sample_count / _replace_zero_with_one(sample_count)
        variance = (1 - weight) * (self.variance + weight * delta**2) + weight * other.variance
        return Moments(sample_count, self.mean + weight * delta, variance)


def init_statistics(shape: tuple[int, ...], is_running: bool = True) -> Statistics:
    """Return statistics of `shape` with a mean of 0 and a scale of 1.

    If `is_running`, they accumulate all samples. Otherwise calibration sets them once.
    """
    statistics = {"mean": jnp.zeros(shape), "scale": jnp.ones(shape)}
    if is_running:
        statistics |= {"variance": jnp.zeros(shape), "count": jnp.zeros(())}
    return statistics


def update_statistics(statistics: Statistics, moments: Moments) -> Statistics:
    """Return `statistics` with `moments` merged in, or replaced by them if they are not running."""
    is_running = "count" in statistics
    if is_running:
        previous = Moments(statistics["count"], statistics["mean"], statistics["variance"])
        moments = previous.merge(moments)
    std, magnitude = jnp.sqrt(moments.variance), jnp.abs(moments.mean)
    rounding_error = _get_rounding_error(magnitude)
    # Rounding noise is never amplified. A constant is scaled by its magnitude, in case it changes.
    fallback_std = jnp.maximum(jnp.where(std > 0, rounding_error, magnitude), 1)
    scale = 1 / jnp.where(std > rounding_error, std, fallback_std)
    result = {"mean": moments.mean, "scale": scale}
    if is_running:
        result |= {"variance": moments.variance, "count": moments.sample_count}
    return result


def standardize_values(statistics: Statistics, values: Array) -> Array:
    """Return the z-scores of `values`, clipped to ±`MAX_Z_SCORE`."""
    z_scores = (values - statistics["mean"]) * statistics["scale"]
    return jnp.clip(z_scores, -MAX_Z_SCORE, MAX_Z_SCORE)


def standardize_except_masks(statistics: Statistics, values: Array) -> Array:
    """Return `standardize_values`, but with the elements of an additive action mask unclipped."""
    is_masked = _is_always_zero(statistics) & (values <= MASKED_LOGIT)
    z_scores = standardize_values(statistics, jnp.where(is_masked, 0, values))
    return jnp.where(is_masked, values, z_scores)


def measure_observations(policy: Policy, params: Params, obs: PyTree, alive: Array) -> Moments:
    """Return the moments of the features of `obs`, `[T, N, ...]`, at the steps that are `alive`.

    If the policy `keeps_masks`, a feature that has held only the values of an action mask counts
    as the constant 0. Its mean then stays 0 and its scale 1, so it passes unchanged.
    """
    statistics, is_live = policy.get_statistics(params), alive.ravel()
    values = jax.lax.collapse(jax.vmap(jax.vmap(features))(obs), 0, 2)
    if policy.keeps_masks:
        is_mask_value = (values == 0) | (jnp.abs(values) == 1) | (values <= MASKED_LOGIT)
        is_mask = _is_always_zero(statistics) & (is_mask_value | ~is_live[:, None]).all(0)
        values = jnp.where(is_mask[None], 0, values)
    return measure_features(statistics, values, is_live)


def measure_features(statistics: Statistics, values: Array, weights: Array) -> Moments:
    """Return the moments of `values`, `[B, F]`, under `weights`, `[B]`, with outliers replaced.

    Otherwise one value of 10⁶ would shrink all z-scores to 0. Values more than `OUTLIER_THRESHOLD`
    typical deviations from the centre are outliers if they are rare in the batch: frequent ones
    are a shift of the distribution. Without outliers the moments are exact.
    """
    is_live = weights > 0
    count = statistics.get("count", 0)
    std = jnp.sqrt(statistics.get("variance", jnp.zeros(values.shape[1])))
    center = jnp.where(count > 0, statistics["mean"], _estimate_median(values, is_live))
    deviation = jnp.where(is_live[:, None], values - center[None], 0)
    distance = jnp.abs(deviation)
    typical_deviation = _compute_typical_deviation(distance, std, count)[None]

    is_distant = distance > OUTLIER_THRESHOLD * typical_deviation
    max_outlier_count = MAX_OUTLIER_COUNT + MAX_OUTLIER_FRACTION * is_live.sum(dtype=float)
    is_rare = is_distant.sum(0, float, keepdims=True) <= max_outlier_count
    is_outlier = (is_distant & is_rare) | jnp.isinf(distance)
    # Outliers raise the typical deviation a little, so the running std is used if there is one.
    offset = jnp.where(std[None] > 0, OUTLIER_REPLACEMENT * std[None], typical_deviation)
    replacement = center[None] + offset * jnp.sign(deviation)
    return Moments.from_values(jnp.where(is_outlier, replacement, values), weights)


def has_running_statistics(policy: Policy, params: Params) -> bool:
    """Return whether the statistics in `params` accumulate all observations that are sampled."""
    return "count" in policy.get_statistics(params)


def restore_statistics(policy: Policy, updated_params: Params, params: Params) -> Params:
    """Return `updated_params` with the statistics of `params`, undoing any optimiser step."""
    statistics = policy.get_statistics(params)
    return updated_params | statistics if statistics else updated_params


def zero_statistics_gradient(policy: Policy, gradient: Params) -> Params:
    """Return `gradient` with zeros for the statistics, which are not trained."""
    zeros = jax.tree.map(jnp.zeros_like, policy.get_statistics(gradient))
    return restore_statistics(policy, gradient, zeros)


def _compute_typical_deviation(distance: Array, std: Array, count: Array | int) -> Array:
    """Return the geometric mean of each column's nonzero distances, or `std` if that is larger.

    Args:
        distance: `[B, F]`, the absolute deviations from the centre.
        std: `[F]`, the running standard deviation. It also enters the geometric mean, as a prior.
        count: The number of samples behind `std`.
    """
    is_counted = (distance > 0) & jnp.isfinite(distance)
    prior_count = jnp.where(std > 0, jnp.minimum(count, PRIOR_COUNT), 0)
    log_sum = jnp.log(jnp.where(is_counted, distance, 1)).sum(0)
    log_sum += prior_count * jnp.log(_replace_zero_with_one(std))
    total_count = prior_count + is_counted.sum(0, dtype=float)
    return jnp.maximum(jnp.exp(log_sum / _replace_zero_with_one(total_count)), std)


def _estimate_median(values: Array, is_live: Array) -> Array:
    """Return the median of three live rows of `values`, `[B, F]`, with 0 for an infinity."""
    # XLA would take seconds to fold the cumulative sum of a large constant mask.
    ranks = jnp.cumsum(jax.lax.optimization_barrier(is_live), dtype=jnp.int32)
    selected_ranks = (jnp.array([1 / 6, 1 / 2, 5 / 6]) * ranks[-1]).astype(jnp.int32)
    indices = jnp.sum(ranks[None] <= selected_ranks[:, None], 1)
    a, b, c = values.take(indices, 0, mode="clip")
    median = jnp.clip(c, jnp.minimum(a, b), jnp.maximum(a, b))
    return jnp.where(jnp.isinf(median), 0, median)


def _is_always_zero(statistics: Statistics) -> Array:
    return (statistics["mean"] == 0) & (statistics["variance"] == 0)


def _get_rounding_error(magnitude: Array) -> Array:
    return ROUNDING_ERROR * jnp.finfo(magnitude.dtype).eps * magnitude


def _replace_zero_with_one(value: Array) -> Array:
    return jnp.where(value > 0, value, 1)
