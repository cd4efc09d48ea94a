"""A second `run` with other floats compiles nothing, and its results do not depend on that."""

import chex
import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxpg
from jaxpg.experiments import preparation
from tests.helpers import oracle, tasks

ENV = tasks.make_pendulum(horizon=8)
SIZES = {"hidden": (4,), "batch_size": 2, "segment_length": 8}


def make_custom_method(rate):
    problem, optimizer = jaxpg.Problem(ENV, jaxpg.policies.mlp(ENV, ())), optax.adam(rate)

    def update(key, params, opt_state, batch):
        gradient = optax.tree.scale(-1, problem.gradient(params, batch))
        updates, opt_state = optimizer.update(gradient, opt_state)
        return optax.apply_updates(params, updates), opt_state, {}

    return jaxpg.method(problem, lambda key, params: optimizer.init(params), update, 2)


METHODS = {
    "default": lambda x: jaxpg.default_algorithm(ENV, learning_rate=x, **SIZES),
    "ppo": lambda x: jaxpg.default_algorithm(ENV, "ppo", clip=x, gae_lambda=x, **SIZES),
    "trpo": lambda x: jaxpg.default_algorithm(ENV, "trpo", max_kl=x, **SIZES),
    "npg": lambda x: jaxpg.default_algorithm(ENV, "npg", step_kl=x, **SIZES),
    "custom": make_custom_method,
}


@pytest.fixture
def compiled_names():
    """The names of the functions that XLA compiles, as a list that grows."""
    names = []

    def record_event(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_run_with_other_floats_reuses_programs_and_equals_fresh_run(method, compiled_names):
    def run(value):
        """Return the runs, and how many of the three programs were compiled for them."""
        compiled_names.clear()
        runs = jaxpg.run(METHODS[method](value), 1, steps=128, evaluations=1, progress=False)
        return runs, sum(
            map(compiled_names.count, ["jit(_start)", "jit(_train)", "jit(_evaluate)"])
        )

    preparation._program_cache.cache_clear()
    (first, first_count), (reused, reused_count) = run(0.001), run(0.01)
    preparation._program_cache.cache_clear()
    fresh, fresh_count = run(0.01)
    assert (first_count, reused_count, fresh_count) == (3, 0, 3)
    chex.assert_trees_all_equal(reused.state(0), fresh.state(0))
    frames = (runs.curves.drop(columns="wall_time") for runs in (reused, fresh))
    pd.testing.assert_frame_equal(*frames, check_exact=True)
    difference = oracle.flatten_tree(first.params(0)) - oracle.flatten_tree(reused.params(0))
    assert np.abs(difference).max() > 1e-4
