"""Counter-based random numbers, and conversions between typed keys and their uint32 data.

A random value is the Threefry-2x32 hash of a key and two counters. The counters identify its use
(trajectory and step, or update and purpose), so it never depends on how many are drawn together.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpg.core.types import Array, Key, PyTree

# Values of the second counter within a trajectory. Step t uses 2t + 1 for the environment's key,
# and even values for action noise. A segment's reset after step t uses AUXILIARY_COUNTER − 1 − t.
RESET_COUNTER = np.uint32(2**32 - 1)
AUXILIARY_COUNTER = np.uint32(2**32 - 2)  # for draws outside a rollout, such as a shuffle's key

THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
THREEFRY_PARITY = np.uint32(0x1BD11BDA)


def derive_keys(key: Key, first_counter: Array, second_counter: Array | np.uint32) -> Key:
    """Return a typed JAX key for each pair of counters, which broadcast against each other."""
    key_data = jnp.stack(hash_threefry(get_key_data(key), first_counter, second_counter), -1)
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def draw_uniform(key: Key, first_counter: Array, second_counter: Array | np.uint32) -> Array:
    """Return a uniform float in the open interval (0, 1) for each pair of counters."""
    return _convert_bits_to_uniform(
        *hash_threefry(get_key_data(key), first_counter, second_counter)
    )


def convert_key_to_uniform(key: Key) -> Array:
    """Return `draw_uniform` of the arguments from which `derive_keys` computed `key`."""
    return _convert_bits_to_uniform(*get_key_data(key))


def get_key_data(key: Key) -> Array:
    """Return one typed or raw `key` as `uint32[2]`."""
    key_data = unwrap_keys(key)
    if jnp.ndim(key_data) != 1 or getattr(key_data, "dtype", None) != jnp.uint32:
        raise TypeError(
            f"expected one key, such as jax.random.key(0), not a {type(key).__name__} of shape "
            f"{np.shape(key)}: use jax.vmap for several keys"
        )
    return jnp.asarray(key_data)[-2:]


def unwrap_keys(tree: PyTree) -> PyTree:
    """Return `tree` with each typed key replaced by its uint32 data.

    The states of environments and optimisers may hold keys, which kernels and files cannot.
    """
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def wrap_keys(tree: PyTree, shapes: PyTree) -> PyTree:
    """Invert `unwrap_keys`: wrap the leaves of `tree` at which `shapes` has a key dtype."""

    def wrap_leaf(leaf: Array, shape: Any) -> Array:
        if not is_key(shape):
            return leaf
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(jnp.zeros_like(shape)))

    return jax.tree.map(wrap_leaf, tree, shapes)


def is_key(value: Any) -> bool:
    """Return whether `value` has the dtype of a typed PRNG key."""
    return jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)


@jax.jit
def hash_threefry(
    key_data: Array | tuple[Array, Array], first_counter: Array, second_counter: Array
) -> tuple[Array, Array]:
    """Return two uint32 words for each pair of counters, equal to JAX's Threefry-2x32.

    The rounds are unrolled, since JAX runs them on a CPU as a loop of 13 kernels.
    """
    key_schedule = key_data[0], key_data[1], key_data[0] ^ key_data[1] ^ THREEFRY_PARITY
    x, y = jnp.broadcast_arrays(first_counter.astype(jnp.uint32), second_counter.astype(jnp.uint32))
    x, y = x + key_schedule[0], y + key_schedule[1]
    for group in range(1, 6):
        for rotation in THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = lax.add(x, y)
            y = lax.bitwise_xor(_rotate_left(y, rotation), x)
        x, y = x + key_schedule[group % 3], y + (key_schedule[(group + 1) % 3] + group)
    return x, y


def _rotate_left(word: Array, bit_count: int) -> Array:
    high_bits = lax.shift_left(word, np.uint32(bit_count))
    low_bits = lax.shift_right_logical(word, np.uint32(32 - bit_count))
    return lax.bitwise_or(high_bits, low_bits)


def _convert_bits_to_uniform(first_word: Array, second_word: Array) -> Array:
    """Return the midpoint of one of 2²³ equal intervals of (0, 1), selected by the top 23 bits."""
    interval_index = ((first_word ^ second_word) >> 9).astype(jnp.int32)
    return (interval_index.astype(float) + 0.5) / 2**23
