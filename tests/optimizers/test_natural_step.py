"""The Fisher product and the natural step, against closed forms."""

import dataclasses
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import parts
from tests.helpers.actor_critic import LINEAR_STD, make_linear_problem

OBS = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


@pytest.mark.parametrize("plan", [jaxpg.CPU, jaxpg.PLAIN])
def test_fisher_product_of_linear_gaussian_matches_closed_form(plan):
    problem, params = make_linear_problem(jaxpg.Continuous((2,)), plan)
    vector, weights = optax.tree.random_like(jax.random.key(0), params), np.linspace(0, 2, 20)
    actual = jax.jit(partial(parts.fisher_product, problem))(params, OBS, vector, weights)
    (layer,) = jax.device_get(vector["network"])
    cotangent = weights[:, None] * (OBS @ layer["weight"] + layer["bias"]) / LINEAR_STD**2 / 20
    network = [{"weight": OBS.T @ cotangent, "bias": cotangent.sum(0)}]
    expected = {"network": network, "log_std": 2 * vector["log_std"]}
    chex.assert_trees_all_close(actual, expected, rtol=1e-4)


def test_fisher_product_equals_score_covariance_with_masked_action():
    def compute_logits(params, obs):
        return jnp.tanh(params @ obs).at[2].set(-jnp.inf)

    params, vector = np.random.default_rng(1).normal(size=(2, 4, 3)).astype(np.float32)
    policy = jaxpg.policies.categorical(lambda _: jnp.asarray(params), compute_logits)
    problem = dataclasses.replace(make_linear_problem(jaxpg.Discrete(4))[0], policy=policy)

    def compute_term(obs, action):
        log_prob, score = jax.value_and_grad(policy.log_prob)(params, obs, action)
        return jnp.exp(log_prob) * score * jnp.vdot(score, vector)

    compute_terms = jax.jit(jax.vmap(jax.vmap(compute_term, (None, 0)), (0, None)))
    expected = compute_terms(OBS, np.array([0, 1, 3])).sum(1).mean(0)
    actual = jax.jit(partial(parts.fisher_product, problem))(params, OBS, vector)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_natural_step_solves_damped_system_and_has_requested_kl():
    fisher, gradient = OBS.T @ OBS / 20, np.float32([1.0, -2.0, 0.5])
    optimizer, damped = jaxpg.natural(0.02, 0.3), fisher + 0.3 * np.eye(3)

    @jax.jit
    def compute_step(gradient):
        return optimizer.update(gradient, optimizer.init(gradient), fisher=lambda v: fisher @ v)[0]

    direction = np.linalg.solve(damped, gradient)
    expected = -direction * np.sqrt(0.04 / (direction @ damped @ direction))
    for scale in (1e-25, 1.0, 1e25):
        np.testing.assert_allclose(compute_step(np.float32(scale) * gradient), expected, rtol=1e-4)
    assert not compute_step(0 * gradient).any()
    assert np.isnan(compute_step(np.nan * gradient)).all()


def test_episodic_method_takes_natural_step():
    """With a fixed std σ and one mean, F = 1/σ², so each step has the length σ √(2 kl)."""
    env = jaxpg.Env(lambda _: (0, 0.0), lambda _, s, a: (s, 0.0, a, False), 3, jaxpg.Continuous(()))
    policy = jaxpg.policies.gaussian(lambda _: jnp.zeros(()), lambda mean, _: mean, std=3.0)
    algo = jaxpg.svrpg(jaxpg.Problem(env, policy), jaxpg.natural(0.02, 0.0), 200, 100, 2)
    runs = jaxpg.run(algo, 1, 400, evaluations=0, progress=False)
    assert runs.params(0) == pytest.approx(3 * 0.6, 1e-4)
