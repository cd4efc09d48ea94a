"""A pytree packed into one array per dtype, since each array in a call costs microseconds."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core.types import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree:
    """The leaves of a pytree, flattened and concatenated by dtype.

    Attributes:
        arrays: For each dtype's name, an array `[*batch_shape, total size]`.
        structure: The tree definition.
        leaf_types: The dtype's name and the shape, without `batch_shape`, of each leaf.
    """

    arrays: dict[str, Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    leaf_types: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(
        metadata={"static": True}
    )

    @classmethod
    def from_tree(cls, tree: PyTree, batch_shape: tuple[int, ...] = ()) -> "PackedTree":
        """Pack one run's traced `tree`, or NumPy arrays whose leading axes are `batch_shape`."""
        leaves, structure = jax.tree.flatten(tree)
        leaf_types = tuple((leaf.dtype.name, leaf.shape[len(batch_shape) :]) for leaf in leaves)
        leaves_by_dtype: dict[str, list] = {}
        for leaf, (dtype, shape) in zip(leaves, leaf_types, strict=True):
            flat_leaf = leaf.reshape(*batch_shape, math.prod(shape))
            leaves_by_dtype.setdefault(dtype, []).append(flat_leaf)
        concatenate: Any = np.concatenate if batch_shape else jnp.concatenate
        arrays = {dtype: concatenate(group, -1) for dtype, group in leaves_by_dtype.items()}
        return cls(arrays, structure, leaf_types)

    def unpack(self) -> PyTree:
        """Return the tree, whose leaves keep the leading axes of `arrays`."""
        offsets, leaves = dict.fromkeys(self.arrays, 0), []
        for dtype, shape in self.leaf_types:
            array, start = self.arrays[dtype], offsets[dtype]
            end = offsets[dtype] = start + math.prod(shape)
            leaves.append(array[..., start:end].reshape(array.shape[:-1] + shape))
        return jax.tree.unflatten(self.structure, leaves)
