"""Clipped and self-normalised importance weights."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import parts
from tests.helpers.linear_task import (
    PARAMS,
    assert_close,
    compute_reference_gradient,
    make_drift_env,
    make_linear_problem,
)

KEY = jax.random.PRNGKey(0)


@pytest.mark.parametrize(
    ("options", "estimator"),
    [
        ({"self_normalize": True}, "gpomdp"),
        ({"self_normalize": True}, "reinforce"),
        ({"clip": 1.1}, "gpomdp"),
    ],
)
def test_biased_weight_options_equal_a_python_loop(options, estimator):
    problem = make_linear_problem(make_drift_env(9, [2, 5, 9]), estimator=estimator)
    anchor, correction = PARAMS + np.float32(0.3), parts.importance(**options)
    batch = jax.device_get(problem.sample(KEY, PARAMS, 6))
    estimate = jax.jit(lambda: correction.estimate(problem, KEY, 6, PARAMS, anchor))()
    expected, _ = compute_reference_gradient(batch, anchor, estimator, **options)
    unbiased, _ = compute_reference_gradient(batch, anchor, estimator)
    assert_close(estimate.gradient - estimate.difference, expected)
    assert np.abs(expected - unbiased).max() > 0.02


@pytest.mark.parametrize("distance", [0.3, 40.0])
def test_self_normalization_spans_all_chunks(distance):
    anchor, correction = PARAMS + np.float32(distance), parts.importance(self_normalize=True)

    def estimate_difference(plan):
        problem = make_linear_problem(make_drift_env(70, [2, 4]), baseline=None, plan=plan)
        return jax.jit(lambda: correction.estimate(problem, KEY, 11, PARAMS, anchor).difference)()

    small_chunks = dataclasses.replace(jaxpg.CPU, chunk_size=3, block=4, short_bytes=0)
    expected = estimate_difference(jaxpg.PLAIN)
    assert_close(estimate_difference(small_chunks), expected)
    assert np.isfinite(expected).all() and optax.tree.norm(expected) > 0.1
