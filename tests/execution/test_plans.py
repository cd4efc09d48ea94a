"""Every plan samples the same episodes and gives the estimates of a Python loop."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxpg
from tests.helpers.linear_task import (
    PARAMS,
    assert_close,
    compute_reference_gradient,
    make_drift_env,
    make_linear_problem,
)

# The sizes are tiny, so that small cases span several blocks and tiles, and use the prefix.
TINY_KERNELS = dataclasses.replace(jaxpg.CPU, block=4, tile=3, gradient_steps=40, short_bytes=0)
TINY_XLA = dataclasses.replace(TINY_KERNELS, kernels=False)
TINY_ACCELERATOR = dataclasses.replace(jaxpg.ACCELERATOR, block=8, tile=4)


@pytest.mark.slow
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(
    horizon=st.integers(1, 70),
    count=st.integers(1, 12),
    lengths=st.lists(st.integers(1, 80), min_size=1, max_size=4),
    plan=st.sampled_from([TINY_KERNELS, TINY_XLA, TINY_ACCELERATOR, jaxpg.PLAIN]),
    estimator=st.sampled_from(["gpomdp", "reinforce"]),
)
@example(horizon=16, count=9, lengths=[3, 4, 5, 16], plan=TINY_XLA, estimator="gpomdp")
@example(horizon=67, count=7, lengths=[1, 4], plan=TINY_KERNELS, estimator="gpomdp")
@example(horizon=67, count=7, lengths=[4, 5, 66, 68], plan=TINY_KERNELS, estimator="reinforce")
@example(horizon=67, count=7, lengths=[1, 4], plan=TINY_XLA, estimator="gpomdp")
@example(horizon=5, count=70, lengths=[1, 2, 5], plan=jaxpg.CPU, estimator="gpomdp")
@example(horizon=2, count=2, lengths=[9], plan=TINY_ACCELERATOR, estimator="gpomdp")
@example(horizon=9, count=5, lengths=[2, 9, 11], plan=jaxpg.PLAIN, estimator="gpomdp")
def test_episodes_and_estimates_equal_a_python_loop(horizon, count, lengths, plan, estimator):
    problem = make_linear_problem(make_drift_env(horizon, lengths), plan=plan, estimator=estimator)
    anchor, direction = PARAMS + np.float32(0.02), np.float32([1, 0.5])

    @jax.jit
    def sample_and_estimate(key):
        batch = problem.sample(key, PARAMS, count)
        estimate = jaxpg.parts.importance().estimate(problem, key, count, PARAMS, anchor)
        return batch, estimate, problem.hvp(PARAMS, batch, direction)

    batch, estimate, product = jax.device_get(sample_and_estimate(jax.random.PRNGKey(horizon)))
    for episode in range(count):
        x, length = 0.5, min(round(100 * batch.obs[0, episode, 1]), horizon)
        assert batch.alive[:, episode].tolist() == [time < length for time in range(horizon)]
        for time in range(length):
            assert_close(batch.obs[time, episode, 0], x)
            x = 0.5 * x + np.sin(batch.action[time, episode])
            assert_close(batch.reward[time, episode], 1 + x)
        assert not batch.reward[length:, episode].any()
        assert estimate.episodes.lengths[episode] == length
    gradient, _ = compute_reference_gradient(batch, PARAMS, estimator)
    anchor_gradient, weights = compute_reference_gradient(batch, anchor, estimator)
    assert_close(estimate.episodes.returns, batch.reward.sum(0))
    assert_close(estimate.gradient, gradient)
    assert_close(estimate.gradient - estimate.difference, anchor_gradient)
    assert_close(np.exp(estimate.log_weights), weights)
    forward, backward = (
        compute_reference_gradient(batch, PARAMS + offset * direction.astype(float), estimator)[0]
        for offset in (1e-5, -1e-5)
    )
    assert_close(product, (forward - backward) / 2e-5)


def test_draws_depend_on_neither_count_nor_plan():
    key, env = jax.random.key(1), make_drift_env(20, [7, 20])
    small_batch = make_linear_problem(env).sample(key, PARAMS, 3)
    chunked = make_linear_problem(env, plan=dataclasses.replace(TINY_ACCELERATOR, chunk_size=4))
    large_batch = chunked.sample(jax.random.key_data(key), PARAMS, 11)
    assert large_batch.action.shape == (20, 11)
    assert_close(large_batch.action[:, :3], small_batch.action)
    assert len(np.unique(large_batch.action[0])) == 11


def test_plain_plan_is_one_scan_of_the_users_own_operations():
    policy = jaxpg.policies.gaussian(lambda _: PARAMS, lambda params, obs: jnp.tanh(params @ obs))
    problem = jaxpg.Problem(make_drift_env(9, [4]), policy, plan=jaxpg.PLAIN)
    jaxpr = str(jax.make_jaxpr(lambda: problem.sample(jax.random.PRNGKey(0), PARAMS, 3))())
    assert all(name in jaxpr for name in (" sin ", " tanh ", "scan["))
    assert not any(name in jaxpr for name in ("while[", "custom_vmap", "jaxpg_kernel"))
