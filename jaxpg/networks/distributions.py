"""Distributions over the actions at one observation.

Sampling has two stages, so that a rollout can compute the noise of many steps at once:
`action = draw(noise(uniform))`. `noise` takes `uniforms` values in (0, 1) along its last axis, may
have leading batch axes, and depends only on the distribution's shapes. A user's distribution class
implements the same members, so their names are fixed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core import symbolic
from jaxpg.core.spaces import (
    Continuous,
    Discrete,
    Space,
    SpaceTree,
    count_continuous_dimensions,
    count_outputs,
)
from jaxpg.core.types import Array, PyTree


@symbolic.declare_methods("Gaussian", "noise", "draw", "mode", "log_prob", "entropy", "kl")
class Gaussian(NamedTuple):
    """A normal distribution with a diagonal covariance.

    Attributes:
        mean: The mean, in the shape of an action.
        std: The standard deviation, which broadcasts to the shape of `mean`.
    """

    mean: Array
    std: Array

    @property
    def uniforms(self) -> int:
        """The number of uniform values that one sample needs."""
        return self.mean.size

    def noise(self, uniform: Array) -> Array:
        """Transform `uniform`, `[..., uniforms]`, to standard normal noise in an action's shape."""
        normal = math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)
        return normal.reshape(uniform.shape[:-1] + self.mean.shape)

    def draw(self, noise: Array) -> Array:
        """Return the action `mean + std * noise`."""
        return self.mean + jnp.broadcast_to(self.std, noise.shape) * noise.astype(self.mean.dtype)

    def mode(self) -> Array:
        """Return the most likely action, which is the mean."""
        return self.mean

    def log_prob(self, action: Array) -> Array:
        """Return the normalised log-density of `action`, summed over its dimensions."""
        std = jnp.broadcast_to(self.std, self.mean.shape)
        z = (action - self.mean) / std
        return -jnp.sum(0.5 * z * z + (jnp.log(std) + 0.5 * math.log(2 * math.pi)))

    def entropy(self) -> Array:
        """Return the differential entropy, in nats."""
        std = jnp.broadcast_to(self.std, self.mean.shape)
        return jnp.sum(jnp.log(std) + 0.5 * math.log(2 * math.pi * math.e))

    def kl(self, other: "Gaussian") -> Array:
        """Return KL(`self` ‖ `other`), in nats."""
        std_ratio = self.std / other.std
        z = (self.mean - other.mean) / other.std
        return jnp.sum(0.5 * (z * z + (std_ratio * std_ratio - 1)) - jnp.log(std_ratio))


@symbolic.declare_methods("Categorical", "noise", "draw", "mode", "log_prob", "entropy", "kl")
class Categorical(NamedTuple):
    """A softmax distribution over `n` actions, or `K` independent ones.

    Attributes:
        logits: `[n]` or `[K, n]`. A logit of −inf masks its action.
    """

    logits: Array

    @property
    def uniforms(self) -> int:
        """The number of uniform values that one sample needs."""
        return self.logits.size

    def noise(self, uniform: Array) -> Array:
        """Transform `uniform`, `[..., uniforms]`, to Gumbel noise in the shape of `logits`."""
        return -jnp.log(-jnp.log(uniform)).reshape(uniform.shape[:-1] + self.logits.shape)

    def draw(self, noise: Array) -> Array:
        """Return the action `argmax(logits + noise)`."""
        return jax.lax.argmax(self.logits + noise, noise.ndim - 1, jnp.int32)

    def mode(self) -> Array:
        """Return the most likely action."""
        return jax.lax.argmax(self.logits, self.logits.ndim - 1, jnp.int32)

    def log_prob(self, action: Array) -> Array:
        """Return the log-probability of `action`, summed over its elements."""
        is_selected = jax.nn.one_hot(action, self.logits.shape[-1], dtype=bool)
        return jnp.where(is_selected, jax.nn.log_softmax(self.logits), 0).sum()

    def entropy(self) -> Array:
        """Return the entropy, in nats."""
        return -self._compute_expectation(jax.nn.log_softmax(self.logits))

    def kl(self, other: "Categorical") -> Array:
        """Return KL(`self` ‖ `other`), in nats."""
        log_ratios = jax.nn.log_softmax(self.logits) - jax.nn.log_softmax(other.logits)
        return self._compute_expectation(log_ratios)

    def _compute_expectation(self, values: Array) -> Array:
        """Return the expectation of `values`, which may be infinite or NaN at masked actions."""
        probabilities = jnp.exp(jax.nn.log_softmax(self.logits))
        return jnp.sum(probabilities * jnp.where(probabilities > 0, values, 0))


class Joint(NamedTuple):
    """The product of independent distributions, for an action space that is a pytree.

    Attributes:
        components: A `Gaussian` or a `Categorical` for each space, in the action's structure.
    """

    components: PyTree

    @property
    def uniforms(self) -> int:
        """The number of uniform values that one sample needs."""
        return self._sum_components(lambda component: component.uniforms)

    def noise(self, uniform: Array) -> PyTree:
        """Split `uniform`, `[..., uniforms]`, and transform one slice for each component."""
        sizes = jax.tree.leaves(self._map_components(lambda component: component.uniforms))
        slices = iter(jnp.split(uniform, np.cumsum(sizes)[:-1], -1))
        return self._map_components(lambda component: component.noise(next(slices)))

    def draw(self, noise: PyTree) -> PyTree:
        """Return the action that each component draws from its leaf of `noise`."""
        return self._map_components(lambda component, leaf: component.draw(leaf), noise)

    def mode(self) -> PyTree:
        """Return the most likely action."""
        return self._map_components(lambda component: component.mode())

    def log_prob(self, action: PyTree) -> Array:
        """Return the sum of the components' log-probabilities of `action`."""
        return self._sum_components(lambda component, leaf: component.log_prob(leaf), action)

    def entropy(self) -> Array:
        """Return the sum of the components' entropies."""
        return self._sum_components(lambda component: component.entropy())

    def kl(self, other: "Joint") -> Array:
        """Return KL(`self` ‖ `other`), in nats."""
        return self._sum_components(lambda first, second: first.kl(second), other.components)

    def _map_components(self, function: Callable, *trees: PyTree) -> PyTree:
        return jax.tree.map(function, self.components, *trees, is_leaf=_is_component)

    def _sum_components(self, function: Callable, *trees: PyTree) -> Any:
        return sum(jax.tree.leaves(self._map_components(function, *trees)))


def build_distribution(action_space: SpaceTree, outputs: Array, std: Array) -> Any:
    """Return the distribution over `action_space` that a network's outputs describe.

    Args:
        action_space: A space, or a pytree of spaces.
        outputs: `[count_outputs(action_space)]`, the means or logits of each leaf in order.
        std: A scalar, or one value for each continuous dimension.
    """
    leaf_spaces, treedef = jax.tree.flatten(action_space)
    leaf_outputs = jnp.split(outputs, np.cumsum(list(map(count_outputs, leaf_spaces)))[:-1])
    components = map(_build_component, leaf_spaces, leaf_outputs, _split_std(leaf_spaces, std))
    tree = jax.tree.unflatten(treedef, list(components))
    return tree if isinstance(action_space, Space) else Joint(tree)


@symbolic.declare_function("distributions.in_units")
def scale_to_action_range(
    action_space: SpaceTree, distribution: Any, std: Array | None = None
) -> Any:
    """Transform the Gaussians of `distribution`, so that [−1, 1] maps to the action's bounds.

    See `Continuous.get_center_and_scale`. If `std` is passed, with one value for each continuous
    dimension, it replaces the distribution's standard deviation before the transformation.
    """

    def scale_component(space: Space, component: Any, component_std: Any) -> Any:
        if not isinstance(space, Continuous):
            return component
        center, scale = space.get_center_and_scale()
        return Gaussian(center + scale * component.mean, scale * component_std)

    leaf_spaces = jax.tree.leaves(action_space)
    components, treedef = jax.tree.flatten(distribution, _is_component)
    if std is None:
        stds = [getattr(component, "std", None) for component in components]
    else:
        stds = _split_std(leaf_spaces, std)
    return jax.tree.unflatten(treedef, list(map(scale_component, leaf_spaces, components, stds)))


def flag_empty_support(distribution: Any, reward: Array) -> Array:
    """Return `reward`, or NaN if a categorical component of `distribution` masks all its actions.

    A mask blocks the NaN gradient of such a step, so the reward has to signal the divergence.
    """
    for component in jax.tree.leaves(distribution, _is_component):
        if isinstance(component, Categorical):
            has_valid_action = (component.logits > -jnp.inf).any(-1).all()
            reward = jnp.where(has_valid_action, reward, jnp.nan)
    return reward


def _build_component(space: Space, outputs: Array, std: Any) -> Gaussian | Categorical:
    if isinstance(space, Continuous):
        return Gaussian(outputs.reshape(space.shape), std)
    if isinstance(space, Discrete):
        return Categorical(outputs)
    # The rows of a MultiDiscrete differ in length, so they are padded with masked actions.
    rows = jnp.split(outputs, np.cumsum(space.nvec)[:-1])
    padded_rows = [jnp.append(row, np.full(max(space.nvec) - len(row), -np.inf)) for row in rows]
    return Categorical(jnp.stack(padded_rows))


def _split_std(leaf_spaces: list[Space], std: Array) -> list[Any]:
    """Return the slice of `std` of each continuous space, in its shape, and None for the others."""
    offsets = np.cumsum(list(map(count_continuous_dimensions, leaf_spaces)))
    slices = jnp.split(jnp.broadcast_to(std.ravel(), offsets[-1]), offsets[:-1])
    return [
        values.reshape(space.shape) if isinstance(space, Continuous) else None
        for space, values in zip(leaf_spaces, slices, strict=True)
    ]


def _is_component(node: Any) -> bool:
    return isinstance(node, Gaussian | Categorical)
