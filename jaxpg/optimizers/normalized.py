"""The normalised step and the harmonic schedule of HAPG, N-PG-IGT and (N)-HARPG."""

import jax.numpy as jnp
import optax

from jaxpg.core import symbolic
from jaxpg.core.types import Array, FloatLike


@symbolic.declare_factory("normalized")
def normalized(step_size: FloatLike | optax.Schedule) -> optax.GradientTransformation:
    """Return an optimiser that takes steps of a fixed length, as the HAPG authors' code does.

    For a gradient estimate `v`, the step is `η · v / ‖v‖`, where the Euclidean norm spans all
    parameters. If `v` is zero, so is the step.

    Args:
        step_size: The step length `η`, or an optax schedule of the update count, such as
            `jaxpg.harmonic`.

    Returns:
        An optax optimiser. Like any other, it minimises.
    """

    def normalize_updates(updates: optax.Updates, _: optax.Params | None) -> optax.Updates:
        # Dividing by the largest element first keeps the squares from overflowing or underflowing.
        max_norm = optax.tree.norm(updates, ord="inf")
        updates = optax.tree.scale(1 / jnp.where(max_norm > 0, max_norm, 1), updates)
        return optax.tree.scale(1 / jnp.where(max_norm > 0, optax.tree.norm(updates), 1), updates)

    return optax.chain(optax.stateless(normalize_updates), optax.scale_by_learning_rate(step_size))


@symbolic.declare_factory("harmonic")
def harmonic(initial: FloatLike = 1.0, power: FloatLike = 1.0) -> optax.Schedule:
    """Return the schedule `initial · (2 / (t + 2))^power` of Fatkhullin et al. (2023).

    Args:
        initial: The value at `t = 0`.
        power: The exponent of the decay.

    Returns:
        A function of the update count `t`, for use as a step size or as a momentum.
    """

    def compute_value(t: Array) -> Array:
        return initial * (2 / (t + 2)) ** power

    return compute_value
