"""The unrolled Threefry hash is JAX's own."""

import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_2x32

from jaxpg.core import prng


def test_hash_equals_that_of_jax():
    key, counters = jnp.uint32([123, 2**32 - 5]), jnp.arange(64, dtype=jnp.uint32) * 66_000_007
    actual = jnp.concatenate(prng.hash_threefry(key, counters[:32], counters[32:]))
    np.testing.assert_array_equal(actual, threefry_2x32(key, counters))
