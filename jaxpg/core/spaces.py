"""Action spaces. An environment's action space is one of these, or any pytree of them."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core import symbolic, validation

# A bound of at least this magnitude counts as infinite: some tasks use the largest float for that.
UNBOUNDED_THRESHOLD = 1e18


@dataclass(frozen=True)
class Continuous:
    """Float actions, with optional bounds.

    `scale`, `low` and `high` are numbers, or arrays that broadcast to `shape`, and may be traced.
    Two spaces compare equal if their shapes do.

    Attributes:
        shape: The shape of one action, such as `(3,)`, or `()` for a scalar.
        scale: The magnitude of a large action, in dimensions that lack a bound.
            `default_algorithm` scales its policy's outputs by it.
        low: The lower bound.
        high: The upper bound.
        clip: Whether actions are clipped to the bounds before `env.step` receives them.
        integer: Whether actions are rounded to the nearest integer before `env.step` receives them.

    Raises:
        TypeError: If `shape` is not a tuple of integers.
        ValueError: If `low` exceeds `high`, `scale` is not positive, or one of the three does not
            broadcast to `shape`.
    """

    shape: tuple[int, ...]
    scale: Any = field(default=1.0, compare=False, repr=False)
    _: KW_ONLY
    low: Any = field(default=-math.inf, compare=False, repr=False)
    high: Any = field(default=math.inf, compare=False, repr=False)
    clip: bool = field(default=True, compare=False, repr=False)
    integer: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple | list):
            raise TypeError(f"shape must be a tuple, such as Continuous(({self.shape!r},))")
        shape = tuple(validation.validate_int("each size in shape", size) for size in self.shape)
        object.__setattr__(self, "shape", shape)
        validation.validate_positive("scale", self.scale)
        for name in ("scale", "low", "high"):
            object.__setattr__(self, name, _broadcast_field(name, getattr(self, name), shape))
        if not self._is_traced and not np.all(self.low <= self.high):
            raise ValueError(f"low must not exceed high, but they are {self.low} and {self.high}")

    @symbolic.declare_function("Continuous.clipped")
    def clip_action(self, action: jax.Array, *, strict: bool = False) -> jax.Array:
        """Return `action` as `env.step` receives it: clipped if `clip`, and rounded if `integer`.

        Args:
            action: An array whose last axes are `shape`.
            strict: Whether a bound that the dtype cannot represent is rounded towards the interior
                of the interval, instead of to the nearest float.
        """
        if self.clip and (self._is_traced or np.isfinite([self.low, self.high]).any()):
            low, high = self.low, self.high
            if strict and not self._is_traced:
                low, high = _round_bound(low, direction=1), _round_bound(high, direction=-1)
            action = jnp.clip(action, jnp.asarray(low, float), jnp.asarray(high, float))
        return jnp.round(action) if self.integer else action

    @symbolic.declare_function("Continuous.units")
    def get_center_and_scale(self) -> tuple[jax.Array, jax.Array]:
        """Return the midpoint and the half-width of the bounds, each of shape `shape`.

        For a dimension that lacks a bound, they are the valid action nearest to 0, and `scale`.
        """
        xp = jnp if self._is_traced else np  # With NumPy the results are constants of the program.
        has_bounds = (self.low > -UNBOUNDED_THRESHOLD) & (self.high < UNBOUNDED_THRESHOLD)
        is_interval = has_bounds & (self.low < self.high)
        low, high = xp.where(is_interval, self.low, 0), xp.where(is_interval, self.high, 0)
        center = xp.where(is_interval, (low + high) / 2, xp.clip(0, self.low, self.high))
        scale = xp.where(is_interval, (high - low) / 2, self.scale)
        return jnp.asarray(center, float), jnp.asarray(scale, float)

    @property
    def _is_traced(self) -> bool:
        return validation.has_tracer((self.scale, self.low, self.high))


@dataclass(frozen=True)
class Discrete:
    """One `int32` action from 0 to `n − 1`.

    Attributes:
        n: The number of actions, at least 1.
    """

    n: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", validation.validate_int("n", self.n))


@dataclass(frozen=True)
class MultiDiscrete:
    """An `int32` vector of actions, whose element `k` is from 0 to `nvec[k] − 1`.

    Attributes:
        nvec: The number of values of each element, such as `(3, 4)`.
    """

    nvec: tuple[int, ...]

    def __post_init__(self) -> None:
        if np.ndim(self.nvec) != 1 or not len(self.nvec):
            raise TypeError(f"nvec must be a list of sizes, such as (3, 4), not {self.nvec!r}")
        nvec = tuple(validation.validate_int("each size in nvec", size) for size in self.nvec)
        object.__setattr__(self, "nvec", nvec)


Space = Continuous | Discrete | MultiDiscrete
SpaceTree = Any  # a space, or any pytree of spaces


def check_spaces(spaces: SpaceTree) -> None:
    """Raise unless `spaces` is a space, or a pytree of at least one space."""
    for leaf in jax.tree.leaves(spaces, is_leaf=lambda node: node is None) or [spaces]:
        if not isinstance(leaf, Space):
            raise TypeError(
                "action_space must be jaxpg.Continuous(shape), jaxpg.Discrete(n), "
                "jaxpg.MultiDiscrete(nvec), or a dict or tuple of them, "
                f"not {leaf!r} from {type(leaf).__module__}"
            )


def get_action_shapes(spaces: SpaceTree) -> Any:
    """Return the shapes and dtypes of one action, in the structure of `spaces`."""

    def get_shape(space: Space) -> jax.ShapeDtypeStruct:
        if isinstance(space, Continuous):
            return jax.ShapeDtypeStruct(space.shape, jnp.result_type(float))
        return jax.ShapeDtypeStruct(get_category_counts(space).shape, jnp.int32)

    return jax.tree.map(get_shape, spaces)


def get_category_counts(space: Discrete | MultiDiscrete) -> np.ndarray:
    """Return the number of values of each element of an action, in the action's shape."""
    return np.array(space.n if isinstance(space, Discrete) else space.nvec)


def count_outputs(spaces: SpaceTree) -> int:
    """Count the outputs that a network needs in order to act in an action space.

    Args:
        spaces: An action space, or a pytree of them.

    Returns:
        One mean for each continuous dimension, plus one logit for each value of each discrete one.
    """
    discrete_spaces = (x for x in jax.tree.leaves(spaces) if not isinstance(x, Continuous))
    logit_count = sum(int(get_category_counts(space).sum()) for space in discrete_spaces)
    return count_continuous_dimensions(spaces) + logit_count


def count_continuous_dimensions(spaces: SpaceTree) -> int:
    """Return the number of floats in one action of `spaces`."""
    return sum(math.prod(x.shape) for x in jax.tree.leaves(spaces) if isinstance(x, Continuous))


def clip_action(spaces: SpaceTree, action: Any, *, strict: bool = False) -> Any:
    """Apply `Continuous.clip_action` to each continuous leaf of `action`."""

    def clip_leaf(space: Space, leaf: jax.Array) -> jax.Array:
        return space.clip_action(leaf, strict=strict) if isinstance(space, Continuous) else leaf

    return jax.tree.map(clip_leaf, spaces, action)


def remove_bounds(spaces: SpaceTree) -> SpaceTree:
    """Return `spaces` without bounds, for an `env.step` that clips its action itself."""
    return jax.tree.map(lambda x: Continuous(x.shape) if isinstance(x, Continuous) else x, spaces)


def _round_bound(bound: np.ndarray, direction: int) -> np.ndarray:
    """Round `bound` to JAX's float dtype: up if `direction` is 1, and down if it is −1.

    Rounding to nearest can leave the interval: `float32(0.4)` exceeds 0.4.
    """
    with np.errstate(over="ignore", under="ignore"):
        rounded = bound.astype(jnp.result_type(float))
        is_outside = direction * rounded < direction * bound
        return np.where(is_outside, np.nextafter(rounded, direction * math.inf), rounded)


def _broadcast_field(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """Return `value` as a float array of `shape`, which is a NumPy array unless it is traced."""
    xp = jnp if validation.has_tracer(value) else np
    try:
        return xp.broadcast_to(xp.asarray(value, float), shape)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number or have shape {shape}, not {value!r}") from None
