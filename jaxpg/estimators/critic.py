"""A learned value function V, and generalised advantage estimation (Schulman et al. 2016).

    δₕ = rₕ + γV(sₕ₊₁) − V(sₕ),   Aₜ = Σ_{h≥t} (γλ)ʰ⁻ᵗ δₕ

V is 0 after a termination. It is also 0 after a truncation, unless the critic bootstraps.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpg.core import prng, symbolic, validation
from jaxpg.core.observations import features
from jaxpg.core.types import Array, FloatLike, Key, Params, PyTree
from jaxpg.estimators import minibatches
from jaxpg.execution.backend import Backend
from jaxpg.networks import layers, normalization
from jaxpg.networks.normalization import Moments, Statistics
from jaxpg.rollout.trajectories import Trajectories


@dataclass(frozen=True, eq=False)
class Critic:
    """The settings of a learned value function V: `Problem(..., baseline=Critic(...))`.

    `baseline="critic"` is `Critic()`. V is an MLP on standardised observations and returns. The
    advantages are those of GAE (Schulman et al. 2016): Aₜ = Σ_{h≥t} (γλ)ʰ⁻ᵗ δₕ, with
    δₕ = rₕ + γV(sₕ₊₁) − V(sₕ).

    Attributes:
        gae_lambda: λ, between 0 and 1. With 1 and no `bootstrap`, estimates are unbiased.
        bootstrap: Whether a truncated episode continues with V of its final observation.
            Otherwise its value ends there, and V also takes the episode's step as an input.
        target_lambda: The λ of the returns that V is fitted to. None means `gae_lambda`.
        hidden: The sizes of the hidden layers.
        activation: The activation function of the hidden layers.
        optimizer: The optax optimiser of the squared error. The default is Adam at 10⁻³.
        epochs: The number of passes over each update's steps. `ppo` ignores it, and makes one
            pass in each of its own epochs.
        minibatch_size: The approximate number of steps in each minibatch.

    Raises:
        ValueError: If a setting is out of range.
        TypeError: If a setting has the wrong type.
    """

    gae_lambda: FloatLike = 0.95
    bootstrap: bool = True
    _: KW_ONLY
    target_lambda: FloatLike | None = None
    hidden: Sequence[int] = (64, 64)
    activation: Callable[[Array], Array] = layers.tanh
    optimizer: optax.GradientTransformation = field(default_factory=partial(optax.adam, 1e-3))
    epochs: int = 5
    minibatch_size: int = 128

    def __post_init__(self) -> None:
        validation.validate_fraction("gae_lambda", self.gae_lambda)
        if self.target_lambda is not None:
            validation.validate_fraction("target_lambda", self.target_lambda)
        if not isinstance(self.bootstrap, bool):
            raise TypeError(f"bootstrap must be True or False, not {self.bootstrap!r}")
        layers.validate_hidden_sizes(self.hidden)
        validation.check_optimizer("the critic's optimizer", self.optimizer)
        validation.validate_int("epochs", self.epochs)
        validation.validate_int("minibatch_size", self.minibatch_size)


class CriticState(NamedTuple):
    """What a critic has learned. `Problem.init_critic` and `Problem.fit_critic` return one.

    Attributes:
        weights: The network's layers, each a dict of "weight" and "bias".
        observation_statistics: The running statistics that standardise the network's inputs.
        return_statistics: The running statistics that standardise its targets.
        opt_state: The state of `Critic.optimizer`.
    """

    weights: Params
    observation_statistics: Statistics
    return_statistics: Statistics
    opt_state: optax.OptState


@symbolic.declare_methods("ValueFunction", "init", "value", "fit")
class ValueFunction(NamedTuple):
    """A `Critic` on one problem, as pure functions of a `CriticState`: `problem.value_function`.

    The methods that learn take rows of steps: `Trajectories` with `obs`, `episode_step` and
    `value_target` of the shape `[B, ...]`, and optionally a `weight`.
    """

    critic: Critic
    obs_shapes: PyTree
    discount: FloatLike
    horizon: int
    backend: Backend

    def init(self, key: Key) -> CriticState:
        """Return a state with random hidden layers, in which V is 0 everywhere."""
        init_network, _ = self._network
        weights = init_network(key)
        return CriticState(
            weights,
            normalization.init_statistics((self._feature_count,)),
            normalization.init_statistics(()),
            self.critic.optimizer.init(weights),
        )

    def value(self, state: CriticState, obs: PyTree, episode_step: Array | int = 0) -> Array:
        """Evaluate V at one observation.

        Args:
            state: The critic's state. Its statistics have no gradient.
            obs: One observation, without a batch axis.
            episode_step: The number of earlier steps in the episode. Only a critic that does not
                bootstrap reads it.

        Returns:
            The expected discounted return, a scalar in the units of the rewards.
        """
        observation_statistics, return_statistics = jax.lax.stop_gradient(
            (state.observation_statistics, state.return_statistics)
        )
        inputs = self._compute_inputs(observation_statistics, obs, episode_step)
        standardized = self._apply_network(state.weights, inputs)
        return return_statistics["mean"] + standardized / return_statistics["scale"]

    def compute_td_errors(
        self, state: CriticState, trajectories: Trajectories
    ) -> tuple[Array, Array]:
        """Return δₕ and V(sₕ), both `[T, N]` with zeros after each trajectory's end."""
        reward, is_live = trajectories.reward, trajectories.alive
        episode_step = trajectories.episode_step
        if episode_step is None:
            episode_step = jnp.broadcast_to(jnp.arange(len(reward))[:, None], reward.shape)
        values = self.backend.map_steps(
            lambda step: self.value(state, *step),
            state.weights,
            (trajectories.obs, episode_step),
            trajectories.lengths,
        )
        values = jnp.where(is_live, values, 0)
        bootstrap_values = self._compute_bootstrap_values(state, trajectories, episode_step)
        next_values = jnp.where(trajectories.is_boundary, bootstrap_values, jnp.roll(values, -1, 0))
        return jnp.where(is_live, reward + self.discount * next_values - values, 0), values

    @symbolic.declare_function("ValueFunction.advantages")
    def compute_advantages(
        self, state: CriticState, trajectories: Trajectories
    ) -> tuple[Array, Array]:
        """Return Aₜ and the λ-returns that V is fitted to, both `[T, N]`."""
        td_errors, values = self.compute_td_errors(state, trajectories)
        discounts = jnp.where(trajectories.is_boundary, 0, self.discount)

        def sum_td_errors(trace_decay: FloatLike) -> Array:
            return self.backend.discounted_cumsum(td_errors, discounts * trace_decay, reverse=True)

        advantages, target_lambda = sum_td_errors(self.critic.gae_lambda), self.critic.target_lambda
        target_errors = advantages if target_lambda is None else sum_td_errors(target_lambda)
        return advantages, values + target_errors

    def fit(self, key: Key, state: CriticState, rows: Trajectories) -> tuple[CriticState, Array]:
        """Return the state after all `Critic.epochs` on `rows`, and the last epoch's error."""
        epoch_keys = prng.derive_keys(key, jnp.arange(self.critic.epochs), prng.AUXILIARY_COUNTER)
        initial_state = self.update_statistics(state, rows)

        def run_epochs() -> tuple[CriticState, Array]:
            return jax.lax.scan(
                lambda state, key: self.run_epoch(key, state, rows), initial_state, epoch_keys
            )

        ((state, errors),) = self.backend.run_minibatch_loops(run_epochs)
        return state, errors[-1]

    def update_statistics(self, state: CriticState, rows: Trajectories) -> CriticState:
        """Add `rows` to both statistics.

        The last layer is rescaled so that the new statistics of the returns leave V unchanged
        (van Hasselt et al. 2016).
        """
        row_weights, old = _get_row_weights(rows), state.return_statistics
        new = normalization.update_statistics(
            old, Moments.from_values(rows.value_target, row_weights)
        )
        last_layer = optax.tree.scale(new["scale"] / old["scale"], state.weights[-1])
        # Before any data V is no estimate, and the mean return is a better one.
        shift = jnp.where(old["count"] > 0, old["mean"] - new["mean"], 0)
        last_layer["bias"] += shift * new["scale"]
        moments = normalization.measure_features(
            state.observation_statistics, jax.vmap(features)(rows.obs), row_weights
        )
        return CriticState(
            [*state.weights[:-1], last_layer],
            normalization.update_statistics(state.observation_statistics, moments),
            new,
            state.opt_state,
        )

    def run_epoch(
        self, key: Key, state: CriticState, rows: Trajectories
    ) -> tuple[CriticState, Array]:
        """Return the state after one pass over `rows`, and the error during that pass.

        The error is the mean squared one, as a fraction of the variance of the returns.
        """

        def compute_loss(weights: Params, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            inputs, target, row_weight = row
            loss = row_weight * (self._apply_network(weights, inputs) - target) ** 2
            return loss, loss

        def apply_gradient(gradient: Params, weights: Params, opt_state: optax.OptState) -> tuple:
            updates, opt_state = self.critic.optimizer.update(gradient, opt_state, weights)
            return optax.apply_updates(weights, updates), opt_state

        compute_inputs = partial(self._compute_inputs, state.observation_statistics)
        row_weights, statistics = _get_row_weights(rows), state.return_statistics
        standardized_rows = (
            jax.vmap(compute_inputs)(rows.obs, rows.episode_step),
            (rows.value_target - statistics["mean"]) * statistics["scale"],
            row_weights / row_weights.mean(),
        )
        (weights, opt_state), error = minibatches.run_epoch(
            self.backend,
            compute_loss,
            apply_gradient,
            key,
            (state.weights, state.opt_state),
            standardized_rows,
            self.critic.minibatch_size,
        )
        return state._replace(weights=weights, opt_state=opt_state), error

    @property
    def _feature_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.obs_shapes))

    @property
    def _network(self) -> tuple[Callable, Callable]:
        input_count = self._feature_count + (0 if self.critic.bootstrap else 1)
        return layers.build_mlp(input_count, self.critic.hidden, 1, self.critic.activation, 0.0)

    def _apply_network(self, weights: Params, inputs: Array) -> Array:
        _, apply = self._network
        return apply(weights, inputs)[0]

    def _compute_inputs(
        self, statistics: Statistics, obs: PyTree, episode_step: Array | int
    ) -> Array:
        """Return the standardised `obs`, and without bootstrapping the time, from −1 to 1."""
        inputs = normalization.standardize_values(statistics, features(obs))
        if self.critic.bootstrap:
            return inputs
        return jnp.append(inputs, 2 * episode_step / self.horizon - 1)

    def _compute_bootstrap_values(
        self, state: CriticState, trajectories: Trajectories, episode_step: Array
    ) -> Array:
        """Return V(sₕ₊₁) at each boundary after which the value continues, and 0 elsewhere."""
        is_episodes = trajectories.episode_step is None
        if is_episodes and not self.critic.bootstrap:
            return jnp.zeros_like(trajectories.reward)
        is_final = trajectories.terminated
        if not self.critic.bootstrap:
            is_final = is_final | trajectories.truncated
        is_needed = trajectories.is_boundary & ~is_final
        values = self.backend.map_selected_steps(
            lambda step: self.value(state, *step),
            state.weights,
            (trajectories.next_obs, episode_step + 1),
            is_needed,
            len(trajectories.lengths) if is_episodes else None,  # An episode has one boundary.
        )
        return jnp.where(is_needed, values, 0)


def _get_row_weights(rows: Trajectories) -> Array:
    return jnp.ones_like(rows.value_target) if rows.weight is None else rows.weight
