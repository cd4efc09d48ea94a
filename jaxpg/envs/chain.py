"""Chain-exact: a tabular MDP whose expected return is exact for every policy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.core import validation
from jaxpg.core.spaces import Discrete
from jaxpg.core.types import Array, Env, FloatLike, Key, Params, Policy

HORIZON = 10


class ChainModel(NamedTuple):
    """A row of S states with one-hot observations. Action 0 moves left, and action 1 right."""

    state_count: int
    slip: FloatLike  # the probability of moving in the opposite direction
    left_reward: FloatLike  # for action 0 in the first state
    right_reward: FloatLike  # for action 1 in the last state

    def get_next_state(self, state: Array, direction: Array) -> Array:
        """Return the neighbour of `state` in `direction` (0 or 1), or `state` at an end."""
        return jnp.clip(state + 2 * direction - 1, 0, self.state_count - 1)

    def compute_reward(self, state: Array, action: Array) -> Array:
        """Return the reward for `action` in `state`, which does not depend on a slip."""
        earns_left = (state == 0) & (action == 0)
        earns_right = (state == self.state_count - 1) & (action == 1)
        return self.left_reward * earns_left + self.right_reward * earns_right

    def compute_tables(self) -> tuple[Array, Array]:
        """Return the transition probabilities `[S, 2, S]` and the rewards `[S, 2]`."""
        states, actions = jnp.indices((self.state_count, 2))
        intended = jax.nn.one_hot(self.get_next_state(states, actions), self.state_count)
        transitions = (1 - self.slip) * intended + self.slip * intended[:, ::-1]
        return transitions, self.compute_reward(states, actions)

    def compute_log_probs(self, policy: Policy, params: Params) -> Array:
        """Return log π(action | state), `[S, 2]`."""
        distributions = jax.vmap(policy.distribution, (None, 0))(params, jnp.eye(self.state_count))
        return jax.nn.log_softmax(distributions.logits)

    def objective(self, policy: Policy, params: Params, discount: FloatLike, horizon: int) -> Array:
        """Return the expected discounted return from the first state, by backward induction."""
        transitions, rewards = self.compute_tables()
        probabilities = jnp.exp(self.compute_log_probs(policy, params))

        def apply_bellman_operator(values: Array, _: None) -> tuple[Array, None]:
            next_values = jnp.dot(transitions, values, precision="highest")
            return jnp.sum(probabilities * (rewards + discount * next_values), 1), None

        terminal_values = jnp.zeros(self.state_count)
        values, _ = jax.lax.scan(apply_bellman_operator, terminal_values, length=horizon)
        return values[0]


def make_chain(
    states: int = 4,
    slip: FloatLike = 0.1,
    left_reward: FloatLike = 0.2,
    right_reward: FloatLike = 1.0,
) -> Env:
    """Return a `ChainModel` of `states` states as a task, which starts at the left end."""
    validation.validate_fraction("slip", slip)
    state_count = validation.validate_int("states", states, minimum=2)
    model = ChainModel(state_count, slip, left_reward, right_reward)

    def reset(key: Key) -> tuple[Array, Array]:
        return jnp.int32(0), jax.nn.one_hot(0, state_count)

    def step(key: Key, state: Array, action: Array) -> tuple[Array, Array, Array, bool]:
        direction = jnp.where(jax.random.uniform(key) < slip, 1 - action, action)
        next_state = model.get_next_state(state, direction)
        obs = jax.nn.one_hot(next_state, state_count)
        return next_state, obs, model.compute_reward(state, action), False

    return Env(reset, step, HORIZON, Discrete(2), model=model)
