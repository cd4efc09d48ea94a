"""LQR-exact: a linear-quadratic regulator, with an exact return for linear Gaussian policies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.core.spaces import Continuous
from jaxpg.core.types import Array, Env, FloatLike, Key, Params, Policy

HORIZON = 10
START_MEAN = (1.0, -0.5)


class LQRModel(NamedTuple):
    """A damped point mass with the state s = (position, velocity), which the action accelerates.

    s′ = A s + B a + noise·ε and r = −‖s‖² − action_cost·‖a‖², where A = [[decay, dt], [0, decay]],
    B = [0, dt] and ε is standard normal. The initial state is N(`START_MEAN`, start_std²).
    """

    decay: FloatLike
    dt: FloatLike
    action_cost: FloatLike
    noise: FloatLike
    start_std: FloatLike

    def apply_dynamics(self, state: Array, action: Array) -> Array:
        """Return A s + B a, for `state` `[2]` and `action` `[1]`."""
        return self.decay * state + self.dt * jnp.stack([state[1], action[0]])

    def objective(self, policy: Policy, params: Params, discount: FloatLike, horizon: int) -> Array:
        """Return the expected discounted return, by propagating the state's mean and covariance."""

        def compute_action_moments(state: Array) -> tuple[Array, Array]:
            distribution = policy.distribution(params, state)
            return distribution.mean, distribution.std

        def linearize_policy(state: Array) -> tuple[Array, Array]:
            gain, _ = jax.jacfwd(compute_action_moments)(state)
            _, std = compute_action_moments(state)
            return gain, std

        try:  # With `out_axes=None`, `vmap` raises if a result depends on the state.
            gain, std = jax.vmap(linearize_policy, out_axes=None)(jnp.zeros((1, 2)))
        except ValueError as error:
            raise ValueError(
                "the exact objective of LQR-exact needs a linear policy whose std does not depend "
                "on the state: use policies.mlp(env, hidden=())"
            ) from error
        closed_loop = jax.vmap(self.apply_dynamics, 1, 1)(jnp.eye(2), gain)  # A + B gain
        action_noise = self.apply_dynamics(jnp.zeros(2), std.reshape(1))  # B std

        def step(moments: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            mean, covariance = moments
            mean_action, _std = compute_action_moments(mean)
            mean_squared_action = (
                mean_action @ mean_action + jnp.trace(gain @ covariance @ gain.T) + jnp.sum(std**2)
            )
            mean_squared_state = mean @ mean + jnp.trace(covariance)
            reward = -(mean_squared_state + self.action_cost * mean_squared_action)
            covariance = closed_loop @ covariance @ closed_loop.T
            covariance += jnp.outer(action_noise, action_noise)
            mean = self.apply_dynamics(mean, mean_action)
            return (mean, covariance + self.noise**2 * jnp.eye(2)), reward

        initial_moments = jnp.array(START_MEAN), self.start_std**2 * jnp.eye(2)
        with jax.default_matmul_precision("highest"):
            discounts = discount ** jnp.arange(horizon)
            _, rewards = jax.lax.scan(step, initial_moments, length=horizon)
            return discounts @ rewards


def make_lqr(
    decay: FloatLike = 0.9,
    dt: FloatLike = 0.2,
    action_cost: FloatLike = 0.1,
    noise: FloatLike = 0.05,
    start_std: FloatLike = 0.3,
) -> Env:
    """Return the task of steering an `LQRModel` to the origin. The observation is the state."""
    model = LQRModel(decay, dt, action_cost, noise, start_std)

    def reset(key: Key) -> tuple[Array, Array]:
        state = jnp.array(START_MEAN) + start_std * jax.random.normal(key, (2,))
        return state, state

    def step(key: Key, state: Array, action: Array) -> tuple[Array, Array, Array, bool]:
        reward = -jnp.sum(state**2) - action_cost * jnp.sum(action**2)
        state = model.apply_dynamics(state, action) + noise * jax.random.normal(key, (2,))
        return state, state, reward, False

    return Env(reset, step, HORIZON, Continuous((1,)), model=model)
