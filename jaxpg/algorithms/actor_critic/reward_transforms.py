"""Transforms of the rewards that a method learns from, and the default's bonus for novelty."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxpg.algorithms.actor_critic.segments import ActorCriticState
from jaxpg.algorithms.components.component import Component
from jaxpg.algorithms.phases import Method
from jaxpg.core import contract, symbolic, validation
from jaxpg.core.observations import features
from jaxpg.core.types import Array, FloatLike, Params, PyTree
from jaxpg.networks import normalization
from jaxpg.networks.normalization import Statistics
from jaxpg.rollout.trajectories import Trajectories, flatten_steps

type RewardTransform = Callable[[Trajectories, ActorCriticState], Array]

NOVELTY_NAME = "parts.novelty"
DECAY_STEPS = 100_000  # The bonus falls by a factor of e over this many environment steps.
# Rewards with this correlation between steps depend on the state, and get no bonus.
AUTOCORRELATION_THRESHOLD = 0.5
# The scale of rewards that are all 0. Returns are standardised, so the bonus is still learned
# from, and any nonzero reward dominates it.
MIN_REWARD_SCALE = 1e-6


@symbolic.declare_factory(NOVELTY_NAME)
def novelty(bonus: FloatLike) -> RewardTransform:
    """Reward unusual observations early in a run, as `default_algorithm` does.

        r + bonus · exp(−steps / 100,000) · f · u · s · (d − mean d)

    d is the root mean square of an observation's standardised features. s is the mean absolute
    deviation of the rewards, or their magnitude if they are all equal. u falls from 1 to 0 as the
    correlation of consecutive rewards rises to 0.5: rewards that depend on the state are
    correlated, and a cost of noisy actions is not. f is the fraction of parallel environments in
    which no episode has terminated, since a termination is either a goal that was found or a
    failure that novelty would lead towards.

    Args:
        bonus: The weight of the bonus, in units of s. It is at least 0, and 1.5 in the default.

    Returns:
        A `reward_transform` for `ppo`.
    """
    validation.validate_float("novelty_bonus", bonus, lambda x: x >= 0, "at least 0")

    def transform(segments: Trajectories, state: ActorCriticState) -> Array:
        weight = bonus * jnp.mean(~state.env_state.has_terminated, dtype=float)
        return add_novelty(segments, state.critic.observation_statistics, weight)

    return transform


def add_novelty(segments: Trajectories, statistics: Statistics, weight: FloatLike) -> Array:
    """Return the rewards of `segments` with the bonus of `novelty`, `[T, N]`.

    `statistics` are those of all earlier observations, and `weight` is bonus · f.
    """
    inputs, reward = jax.vmap(jax.vmap(features))(segments.obs), segments.reward
    moments = normalization.measure_features(
        statistics, flatten_steps(inputs), segments.alive.ravel()
    )
    statistics = normalization.update_statistics(statistics, moments)
    z_scores = jax.vmap(jax.vmap(lambda x: normalization.standardize_values(statistics, x)))(inputs)
    distance = jnp.sqrt(jnp.mean(z_scores**2, -1))
    deviation = reward - reward.mean()
    gate = jnp.clip(1 - _compute_autocorrelation(deviation) / AUTOCORRELATION_THRESHOLD, 0, 1)
    reward_scale = jnp.where(
        reward.max() == reward.min(),
        jnp.maximum(jnp.abs(reward.max()), MIN_REWARD_SCALE),
        jnp.abs(deviation).mean() * gate,
    )
    scale = weight * jnp.exp(-statistics["count"] / DECAY_STEPS) * reward_scale
    return reward + scale * (distance - distance.mean())


def _compute_autocorrelation(deviation: Array) -> Array:
    """Return the correlation of consecutive steps of `deviation`, `[T, N]`, whose mean is 0."""
    square_sum = jnp.sum(deviation**2)
    return jnp.sum(deviation[1:] * deviation[:-1]) / jnp.where(square_sum > 0, square_sum, 1)


def declare_reward_transform(
    transform: RewardTransform | None, method: Method, shapes: Params
) -> Component:
    """Return the component of the `transform` in a segment `method`, for params with `shapes`."""
    if transform is None:
        return Component(None, settings={"reward_transform": None})
    declaration = symbolic.is_declared(transform) and transform.declaration  # type: ignore[attr-defined]
    if declaration and declaration.name == f"{NOVELTY_NAME}.call":
        bonus = {"novelty_bonus": declaration.arguments[0]}
        return Component(
            transform,
            settings={"reward_transform": "novelty"} | bonus,
            scalars=bonus,
            lift=lambda lifter: lifter.lift_arguments(transform, NOVELTY_NAME, novelty),
        )

    def create_inputs(key: Array, params: Params) -> tuple[Trajectories, ActorCriticState]:
        state = method.init(key, params)
        (segments, _), _ = method.phases[0].collect(key, params, state)
        return segments, state

    def create_symbol(path: tuple, shape: jax.ShapeDtypeStruct) -> Array:
        # Labels by path stay the same if a release adds fields.
        return symbolic.make_symbolic_inputs(jax.tree_util.keystr(path), shape)

    def trace() -> dict[str, PyTree]:
        with symbolic.use_resolver(None):
            input_shapes = jax.eval_shape(create_inputs, contract.get_key_shape(), shapes)
        return {"reward_transform": transform(*jax.tree.map_with_path(create_symbol, input_shapes))}

    return Component(transform, settings={"reward_transform": "custom"}, trace=trace)
