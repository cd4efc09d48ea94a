"""Observations as feature vectors, and validation of those that come from outside a rollout.

`shapes` is always the pytree of `jax.ShapeDtypeStruct` of one observation of the environment.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core import symbolic
from jaxpg.core.types import Array, PyTree
from jaxpg.core.validation import has_tracer

__all__ = ["features"]


@symbolic.declare_function("observations.features")
def features(obs: PyTree) -> Array:
    """Flatten one observation to the input vector of the built-in networks.

    Args:
        obs: An array or a pytree of arrays, without batch axes.

    Returns:
        A float vector `[F]` of all elements, in the order of `jax.tree.leaves`. Leaves of dtype
        `uint8` are taken as pixels, and divided by 255.
    """

    def flatten_leaf(leaf: Array) -> Array:
        return leaf.astype(float).ravel() / (255 if leaf.dtype == jnp.uint8 else 1)

    return jnp.concatenate([flatten_leaf(jnp.asarray(leaf)) for leaf in jax.tree.leaves(obs)])


def count_features(shapes: PyTree) -> int:
    """Return the length of `features(obs)` for an observation of these `shapes`."""
    return jax.eval_shape(features, shapes).size


def validate_observation(obs: PyTree, shapes: PyTree) -> PyTree:
    """Return `obs` as arrays, if it is a single observation of these `shapes`.

    `features` scales by dtype, so a leaf is cast if its dtype or the expected one is `uint8`.
    """

    def cast_pixels(leaf: Any, shape: jax.ShapeDtypeStruct) -> Array:
        has_pixels = jnp.uint8 in (leaf.dtype, shape.dtype)
        return cast_losslessly(leaf, shape.dtype) if has_pixels else leaf

    obs = convert_to_arrays(obs, shapes)
    if get_batch_shape(obs, shapes):
        raise ValueError(
            f"a policy takes one observation, {describe_shapes(shapes)}, not "
            f"{describe_shapes(obs)}: use jax.vmap or an Agent for a batch"
        )
    return jax.tree.map(cast_pixels, obs, shapes)


def convert_to_arrays(obs: PyTree, shapes: PyTree) -> PyTree:
    """Return `obs` with one array for each leaf of `shapes`. Host data stays on the host."""

    def convert_leaf(_: jax.ShapeDtypeStruct, value: Any) -> Any:
        is_on_device = isinstance(value, jax.Array) or has_tracer(value)
        return jnp.asarray(value) if is_on_device else np.asarray(value)

    try:
        return jax.tree.map(convert_leaf, shapes, obs)
    except ValueError as error:
        raise ValueError(
            f"obs must have the structure {describe_shapes(shapes)}: {error}"
        ) from error


def get_batch_shape(obs: PyTree, shapes: PyTree) -> tuple[int, ...]:
    """Return the leading axes that every leaf of `obs` has in addition to those of `shapes`."""
    actual_shapes = [leaf.shape for leaf in jax.tree.leaves(obs)]
    unbatched_shapes = [leaf.shape for leaf in jax.tree.leaves(shapes)]
    batch_rank = len(actual_shapes[0]) - len(unbatched_shapes[0])
    batch_shape = actual_shapes[0][:batch_rank]
    if actual_shapes != [batch_shape + shape for shape in unbatched_shapes]:
        raise ValueError(
            f"obs has the shapes {describe_shapes(obs)}, but the environment's observations have "
            f"{describe_shapes(shapes)}: pass one of those, or a batch along leading axes"
        )
    return batch_shape


def cast_losslessly(array: Any, dtype: Any) -> Array:
    """Return `array` as `dtype`, if that changes no value except by floating-point rounding."""
    if array.dtype == dtype:
        return array
    if not _is_lossless_cast(array, dtype):
        raise TypeError(
            f"the environment's observations are {np.dtype(dtype)}, and these {array.dtype} "
            f"values may not fit in that dtype: pass {np.dtype(dtype)} values"
        )
    return array.astype(dtype)


def describe_shapes(tree: PyTree) -> str:
    """Return the dtypes and shapes of `tree` for an error message, such as `{x: float32[4]}`."""
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)).replace("'", "")


def _is_lossless_cast(array: Any, dtype: Any) -> bool:
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"):
        return False
    if jnp.issubdtype(dtype, jnp.floating) or np.can_cast(array.dtype, dtype):
        return True
    if isinstance(array, jax.core.Tracer):
        return False
    with np.errstate(invalid="ignore"):
        return np.array_equal(np.asarray(array).astype(dtype), array)
