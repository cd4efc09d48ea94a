"""A run's counts do not overflow."""

import jax.numpy as jnp

from jaxpg.algorithms.counts import Count


def test_count_exceeds_32_bits():
    count = Count(jnp.uint32(0), jnp.uint32(0))
    for _ in range(5):
        count = count.add(jnp.uint32(2**31 + 7))
    assert int(count) == 5 * (2**31 + 7)
