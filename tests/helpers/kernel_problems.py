"""Small problems for tests of kernels, and their comparison with the plan `PLAIN`."""

import dataclasses

import jax
import numpy as np
import optax

import jaxpg

KEY = jax.random.PRNGKey(0)


def make_reward_problem(compute_reward, is_terminal=lambda time, action: time > 2, **options):
    """Return a problem whose state is the time, with the reward `compute_reward(action, time)`."""

    def step(key, time, action):
        return time + 1, time.astype(float), compute_reward(action, time), is_terminal(time, action)

    env = jaxpg.Env(lambda _: (0, 0.0), step, 6, jaxpg.Continuous(()))
    return jaxpg.Problem(env, jaxpg.policies.mlp(env, (3,)), **options)


def assert_matches_plain_plan(problem, batch_size=5, rtol=1e-4):
    """Compare a batch, its gradient and its Hessian product with those under `PLAIN`."""
    params = problem.policy.init(KEY)

    def compute_estimates(problem):
        batch = problem.sample(KEY, params, batch_size)
        nearby = optax.tree.scale(0.99, params)
        return jax.tree.leaves(
            (batch, problem.gradient(nearby, batch), problem.hvp(nearby, batch, params))
        )

    plain = dataclasses.replace(problem, plan=jaxpg.PLAIN)
    for actual, expected in zip(compute_estimates(problem), compute_estimates(plain), strict=True):
        np.testing.assert_allclose(actual, expected, rtol, rtol * np.abs(expected).max() + 1e-7)
