"""Small problems and algorithms for the tests of methods on segments."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxpg

LINEAR_STD = np.array([0.5, 2.0])


def make_linear_problem(action_space, plan=None):
    """Return a problem with a linear policy on 3 features, and the policy's initial parameters."""
    obs = jnp.zeros(3)
    env = jaxpg.Env(lambda _: (0, obs), lambda *_: (0, obs, 0.0, False), 2, action_space)
    policy = jaxpg.policies.mlp(env, (), LINEAR_STD, learn_std=True)
    return jaxpg.Problem(env, policy, plan=plan), policy.init(jax.random.key(0))


def make_small_problem(env, policy=None, hidden=(), **options):
    """Return a problem with a linear policy by default, and a critic with the `hidden` layers."""
    critic = jaxpg.Critic(hidden=hidden, epochs=1)
    return jaxpg.Problem(env, policy or jaxpg.policies.mlp(env, ()), baseline=critic, **options)
