"""Importance weights, in log space."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxpg.core.types import Array

# From the log-likelihood ratios log p / q of K policies, `[K, ...]`, to their log weights.
Reweight = Callable[[Array], Array]

LOG_ZERO = -1e30  # It replaces −inf, which would turn sums and products into NaN.


def compute_log_ratios(log_probs: Array, sampling_log_probs: Array | None) -> Array:
    """Return log π / q at each step, for the `log_probs` of K policies, `[K, ...]`.

    Without `sampling_log_probs`, q is the first of the K policies, held constant.
    """
    if sampling_log_probs is None:
        if len(log_probs) == 1:
            return _subtract_stop_gradient(log_probs)
        sampling_log_probs = jax.lax.stop_gradient(log_probs[0])
    return jnp.maximum(log_probs - sampling_log_probs[None], LOG_ZERO)


@jax.custom_jvp
def _subtract_stop_gradient(x: Array) -> Array:
    """Return x − stop_gradient(x) without reading x, which saves a pass through the network."""
    return jnp.zeros_like(x)


_subtract_stop_gradient.defjvp(
    lambda primals, tangents: (_subtract_stop_gradient(*primals), tangents[0])
)


def weigh_by_ratio(log_ratios: Array) -> Array:
    """Return the logarithm of the weight p / q."""
    return log_ratios


def weigh_against_mixture(log_ratios: Array) -> Array:
    """Return the logarithm of the weight pₖ / (½ p₀ + ½ p₁), which is at most 2."""
    return jnp.log(2) + jax.nn.log_softmax(log_ratios, 0)


def compute_effective_sample_size(log_weights: Array) -> Array:
    """Return (Σw)² / Σw², which lies between 1 and the number of weights."""
    weights = jnp.exp(log_weights - log_weights.max())
    return weights.sum() ** 2 / jnp.sum(weights**2)
