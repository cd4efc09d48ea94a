"""Baselines do not depend on the plan."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jaxpg
from jaxpg import parts
from jaxpg.estimators import baselines
from tests.helpers.linear_task import (
    PARAMS,
    assert_close,
    compute_reference_gradient,
    make_drift_env,
    make_linear_problem,
)

KEY = jax.random.PRNGKey(0)


@pytest.mark.matrix
@pytest.mark.parametrize("baseline", ["mean", "linear", "peters", lambda reward, alive: 0.5])
def test_baselines_are_the_same_under_every_plan(baseline, monkeypatch):
    monkeypatch.setattr(baselines, "MAX_GROUP_SIZE", 4)  # 11 episodes form groups of 4, 4 and 3.
    small_chunks = dataclasses.replace(jaxpg.CPU, chunk_size=2, block=4, short_bytes=0)
    chunked, plain = (
        make_linear_problem(make_drift_env(70, [2, 4]), baseline=baseline, plan=plan)
        for plan in (small_chunks, jaxpg.PLAIN)
    )
    actual, expected = (
        jax.jit(lambda problem=problem: parts.on_policy(problem, KEY, 11, PARAMS).gradient)()
        for problem in (chunked, plain)
    )
    assert_close(actual, expected)
    if baseline == "mean":
        batch = jax.device_get(plain.sample(KEY, PARAMS, 11))
        assert_close(plain.gradient(PARAMS, batch), expected)
        groups = [jax.tree.map(lambda x, i=i: x[:, i : i + 4], batch) for i in (0, 4, 8)]
        group_sums = [len(x.lengths) * compute_reference_gradient(x, PARAMS)[0] for x in groups]
        assert_close(sum(group_sums) / 11, expected)
        assert np.abs(compute_reference_gradient(batch, PARAMS)[0] - expected).max() > 0.01


def test_linear_baseline_solves_one_system_at_a_time_on_a_cpu(monkeypatch):
    """jaxlib distributes a large batch of systems over its threads, and deadlocks if all wait."""
    monkeypatch.setattr(baselines, "MAX_GROUP_SIZE", 4)
    problem = make_linear_problem(make_drift_env(9, [2, 4]), baseline="linear")
    estimate_gradients = jax.vmap(lambda key: parts.on_policy(problem, key, 8, PARAMS).gradient)
    program = jax.jit(estimate_gradients).lower(jax.random.split(KEY, 3)).as_text()
    assert set(re.findall(r'num_batch_dims = "(\d)"', program)) == {"0"}
