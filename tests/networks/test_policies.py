"""Policies on a user's network. docs/extending.md tests the Flax and Equinox examples."""

import jax
import jax.numpy as jnp
import optax

import jaxpg
from tests.helpers import oracle


def test_gradient_with_state_dependent_std_is_unbiased():
    """With one step from the state s = 2 and the reward −a² − s·a, J = −(μ² + σ²) − s·μ."""
    obs = 2.0

    def step(key, state, action):
        return state, obs, -action * action - obs * action, True

    def compute_mean(params, obs):
        return params[0] * obs

    def compute_std(params, obs):
        return jnp.exp(params[1] * obs)

    def compute_objective(params):
        mean, std = compute_mean(params, obs), compute_std(params, obs)
        return -(mean**2 + std**2) - obs * mean

    env = jaxpg.Env(lambda key: (0, obs), step, 1, jaxpg.Continuous(()))
    policy = jaxpg.policies.gaussian(lambda key: jnp.array([0.3, -0.2]), compute_mean, compute_std)
    algorithm = jaxpg.gpomdp(jaxpg.Problem(env, policy), optax.sgd(0.0), 256)

    def estimate_gradient(key):
        _, info = algorithm.step(algorithm.init(key))
        return info.gradient

    samples = jax.vmap(estimate_gradient)(oracle.make_keys(200))
    expected = jax.grad(compute_objective)(policy.init(None))
    assert oracle.compute_max_z_score(samples, expected) < 4
    assert oracle.compute_max_z_score(samples, 1.1 * expected) > 4
