"""The exact mean of an estimator, by enumeration of all batches."""

import jax
import numpy as np
import pytest

from tests.helpers import oracle
from tests.helpers.oracle import OTHER_PARAMS, PARAMS, PARAMS_DIFFERENCE, flatten_tree


def is_exact(estimate, exact):
    return np.abs(estimate - exact).max() <= 2e-5


def is_inexact(estimate, exact):
    """Return whether the error is 100 times that which `is_exact` allows. NaN is neither."""
    return np.abs(estimate - exact).max() > 2e-3


def compute_mean_estimates(problem, use_weights=True):
    """Return the mean gradient and Hessian product at `PARAMS`, and those at `OTHER_PARAMS`.

    The mean is over all batches of two episodes, sampled at `PARAMS`.
    """
    batches, probabilities = oracle.enumerate_batches(PARAMS)
    assert probabilities.sum() == pytest.approx(1)

    def estimate_derivatives(batch, params):
        if not use_weights:
            log_prob = jax.vmap(jax.vmap(problem.policy.log_prob, (None, 0, 0)), (None, 0, 0))
            batch = batch._replace(log_prob=log_prob(params, batch.obs, batch.action))
        gradient = problem.gradient(params, batch)
        return flatten_tree(gradient), flatten_tree(problem.hvp(params, batch, PARAMS_DIFFERENCE))

    estimate_all = jax.jit(jax.vmap(estimate_derivatives, (0, None)))
    return [
        [probabilities @ np.asarray(values, float) for values in estimate_all(batches, params)]
        for params in (PARAMS, OTHER_PARAMS)
    ]


def assert_exact_derivatives(estimator, baseline, plan):
    problem = oracle.make_problem(estimator=estimator, baseline=baseline, plan=plan)
    means = compute_mean_estimates(problem)
    for (gradient, product), params in zip(means, (PARAMS, OTHER_PARAMS), strict=True):
        assert is_exact(gradient, oracle.compute_exact_gradient(params))
        assert is_exact(product, oracle.compute_exact_hvp(params, PARAMS_DIFFERENCE))
