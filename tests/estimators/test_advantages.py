"""Advantages on segments, a user's own advantages, and the minibatches in which they are used."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg.estimators.minibatches import shuffle_indices
from tests.helpers import oracle, tasks
from tests.helpers.oracle import OTHER_PARAMS, PARAMS

KEY = jax.random.key(0)


@pytest.mark.parametrize("bootstrap", [True, False])
def test_segment_advantages_stop_at_episode_ends_and_bootstrap_at_truncations(bootstrap):
    env = tasks.make_cartpole(time_limit=14)
    critic = jaxpg.Critic(0.7, bootstrap, target_lambda=1.0, hidden=(3,))
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()), 0.9, baseline=critic)
    state, value_function = problem.init_critic(KEY), problem.value_function
    state = state._replace(weights=optax.tree.random_like(KEY, state.weights))

    @jax.jit
    def sample_and_evaluate():
        start = problem.start_segments(KEY, 6)
        segments, _ = problem.segments(KEY, problem.policy.init(KEY), start, 40)
        compute_values = jax.vmap(jax.vmap(partial(value_function.value, state)))
        values = compute_values(segments.obs, segments.episode_step)
        next_values = compute_values(segments.next_obs, segments.episode_step + 1)
        return segments, values, next_values, value_function.compute_advantages(state, segments)

    segments, values, next_values, (advantages, targets) = jax.device_get(sample_and_evaluate())
    assert segments.terminated.any() and (segments.truncated & ~segments.terminated).any()
    is_end = segments.terminated | segments.truncated
    next_values = np.where(segments.terminated if bootstrap else is_end, 0, next_values)
    expected = np.zeros((2, 6))  # for λ = 0.7 and λ = 1
    for t in reversed(range(40)):
        td_error = segments.reward[t] + 0.9 * next_values[t] - values[t]
        expected = td_error + np.outer([0.63, 0.9], ~is_end[t]) * expected
        np.testing.assert_allclose([advantages[t], targets[t] - values[t]], expected, atol=1e-4)


def test_given_advantages_equal_built_in_estimate_and_get_importance_weights():
    problem = oracle.make_problem(baseline=None)
    batch = problem.sample(jax.random.key(3), PARAMS, 9)
    discounted = batch.reward * oracle.DISCOUNT ** np.arange(3)[:, None]
    returns = jnp.where(batch.alive, jnp.cumsum(discounted[::-1], 0)[::-1], jnp.nan)
    actual = oracle.make_problem().gradient(PARAMS, batch, advantages=returns)
    chex.assert_trees_all_close(actual, problem.gradient(PARAMS, batch), rtol=1e-5)

    def compute_surrogate(params):
        compute_log_probs = jax.vmap(jax.vmap(partial(oracle.POLICY.log_prob, params)))
        log_prob = compute_log_probs(batch.obs, batch.action)
        weights = jnp.exp(jnp.cumsum(log_prob - batch.log_prob, 0))
        return jnp.sum(jax.lax.stop_gradient(weights) * jnp.nan_to_num(returns) * log_prob) / 9

    actual = problem.gradient(OTHER_PARAMS, batch, returns)
    chex.assert_trees_all_close(actual, jax.grad(compute_surrogate)(OTHER_PARAMS), rtol=1e-4)
    with pytest.raises(ValueError, match="advantages has shape"):
        problem.gradient(PARAMS, batch, returns[0])


def test_minibatches_use_each_step_at_most_once_and_mix_uniformly():
    shuffle = jax.jit(jax.vmap(lambda key: shuffle_indices(key, 50, 12)))
    indices = np.asarray(shuffle(oracle.make_keys(3000)))
    assert indices.shape[1:] == (4, 12) and all(len(np.unique(x)) == 48 for x in indices)
    is_member = (indices[..., None] == np.arange(50)).any(2).astype(float)
    pair_frequency = np.einsum("kmi,kmj->ij", is_member, is_member) / 3000
    np.testing.assert_allclose(np.diag(pair_frequency), 48 / 50, atol=0.02)
    off_diagonal = pair_frequency[~np.eye(50, dtype=bool)]
    np.testing.assert_allclose(off_diagonal, 48 * 11 / (50 * 49), atol=0.05)
