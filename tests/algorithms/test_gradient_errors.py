"""`diagnostics.errors`, against exact gradients and exact variances."""

import jax
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import diagnostics, theory
from tests.helpers import oracle

KEY = jax.random.PRNGKey(0)


def test_errors_measure_injected_bias_and_exact_variance():
    env = jaxpg.envs.make("Chain-exact")
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()), 0.9, baseline=None)
    algo = jaxpg.svrpg(problem, optax.sgd(0.01), 20, 10, 3)
    state, _ = algo.step(algo.init(KEY))
    exact_gradient = jax.jit(jax.grad(problem.objective))(state.anchor)
    biased_gradient = jax.tree.map(lambda leaf: leaf + 0.1, exact_gradient)
    state = state._replace(memory=state.memory._replace(anchor_gradient=biased_gradient))

    errors = diagnostics.errors(algo, state, KEY, repeats=4096)
    assert errors.trajectories == 10
    assert errors.method.squared_bias == pytest.approx(10 * 0.1**2, 0.02)
    expected_variance = theory.gradient_variance(problem, state.params) / 10
    assert errors.gpomdp.variance == oracle.approx_relative(expected_variance, 0.1)
    assert abs(errors.gpomdp.squared_bias) < 0.005 * errors.gpomdp.variance
    assert errors.method.variance < 0.01 * errors.gpomdp.variance
    bar_heights = [bar.get_height() for bar in jaxpg.plot_errors({"_$a$": errors}).patches]
    assert sum(bar_heights[:2]) == oracle.approx_relative(errors.method.mse, 1e-5)


def test_errors_use_reference_batch_without_exact_gradient():
    algo = jaxpg.reinforce(oracle.make_problem(baseline=None), optax.sgd(0.1), 10)
    errors = diagnostics.errors(algo, algo.init(KEY), KEY, repeats=2048)
    expected = np.sum(oracle.compute_exact_gradient(oracle.PARAMS) ** 2)
    assert errors.squared_gradient_norm == oracle.approx_relative(expected, 0.1)
    assert errors.method.variance > errors.gpomdp.variance > 100 * abs(errors.method.squared_bias)
