"""Schedules of the recursion. After each update, one decides whether the next is a refresh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpg.core import symbolic, validation
from jaxpg.core.types import Array, FloatLike, Params


class Update(NamedTuple):
    """The update that was just made, as the input of a `Schedule`.

    Attributes:
        refreshed: Whether it began with a refresh.
        inner_updates: The updates on inner batches since the last refresh, including this one.
        batch_size: The trajectories of its batch, N or B.
        step: The change Δθ of the parameters.
        gradient: The estimate vₜ that it used.
        opt_state: The new state of the optimiser that made it.
        uniform: A new sample of U(0, 1).
    """

    refreshed: Array
    inner_updates: Array
    batch_size: Array
    step: Params
    gradient: Params
    opt_state: optax.OptState
    uniform: Array


class Schedule(NamedTuple):
    """A rule for when `recursion` refreshes its estimate from a large batch.

    Attributes:
        decide: `decide(update, memory) -> (refresh, memory)`. `update` is an `Update`, `refresh`
            says whether the next update is one, and `memory` is one float that starts at 0.
        settings: Names the schedule in stored results, with its name under `"kind"`.
    """

    decide: Callable[[Update, Array], tuple[Any, Array]]
    settings: dict[str, Any] | None = None


@symbolic.declare_factory("parts.every")
def every(epoch_length: int) -> Schedule:
    """Refresh after a fixed number of inner updates.

    Args:
        epoch_length: The number m of inner updates between two refreshes.

    Returns:
        A schedule for `recursion`.
    """
    epoch_length = validation.validate_int("epoch_length", epoch_length)
    return Schedule(
        lambda update, memory: (update.inner_updates >= epoch_length, memory),
        {"kind": "every", "epoch_length": epoch_length},
    )


@symbolic.declare_factory("parts.with_probability")
def with_probability(refresh_prob: FloatLike) -> Schedule:
    """Refresh at random.

    Args:
        refresh_prob: The probability that an update is a refresh. With 0, only the first one is.

    Returns:
        A schedule for `recursion`.
    """
    validation.validate_fraction("refresh_prob", refresh_prob)
    return Schedule(
        lambda update, memory: (update.uniform < refresh_prob, memory),
        {"kind": "with_probability", "refresh_prob": refresh_prob},
    )


@symbolic.declare_factory("parts.adaptive")
def adaptive(epoch_length: int) -> Schedule:
    """Refresh once outer step size / N > inner step size / B, as in Papini et al. (2018).

    A step size is ‖Δθ‖ / ‖first moment‖. The first moment is the optimiser's `mu` without bias
    correction, or all of them if it has several. If it has none, it is the gradient.

    Args:
        epoch_length: The maximum number of inner updates between two refreshes.

    Returns:
        A schedule for `recursion`.
    """
    fixed_schedule = every(epoch_length)

    def decide(update: Update, outer_rate: Array) -> tuple[Array, Array]:
        moment = _find_first_moments(update.opt_state) or update.gradient
        step_size = optax.tree.norm(update.step) / jnp.maximum(optax.tree.norm(moment), 1e-30)
        rate = step_size / update.batch_size
        has_shrunk = ~update.refreshed & (outer_rate > rate)
        is_epoch_over, _ = fixed_schedule.decide(update, outer_rate)
        return has_shrunk | is_epoch_over, jnp.where(update.refreshed, rate, outer_rate)

    return Schedule(decide, {"kind": "adaptive", "epoch_length": epoch_length})


def _find_first_moments(opt_state: optax.OptState) -> list[Params]:
    """Return the `mu` of each optax state in `opt_state`, but no parameter that has this name."""

    def has_moment(node: Any) -> bool:
        is_optax = type(node).__module__.partition(".")[0] == "optax"
        return is_optax and "mu" in getattr(node, "_fields", ())

    return [node.mu for node in jax.tree.leaves(opt_state, has_moment) if has_moment(node)]
