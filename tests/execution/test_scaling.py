"""Work, memory and program size grow only with what a run needs."""

import dataclasses

import jax
import optax
import pytest

import jaxpg
from tests.helpers import oracle
from tests.helpers.linear_task import make_drift_env, make_linear_problem


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("plan", "recipe", "schedule_setting", "max_reset_ratio"),
    [
        (jaxpg.CPU, jaxpg.svrpg, 3, 1.0),
        (jaxpg.ACCELERATOR, jaxpg.page_pg, 0.2, 2.5),
        pytest.param(jaxpg.CPU, jaxpg.page_pg, 0.2, 2.5, marks=pytest.mark.slow),
        pytest.param(jaxpg.ACCELERATOR, jaxpg.svrpg, 3, 1.0, marks=pytest.mark.slow),
    ],
)
def test_vmap_over_seeds_skips_unneeded_rollouts(plan, recipe, schedule_setting, max_reset_ratio):
    reset_calls, step_calls, env = [], [], make_drift_env(500, [3])

    def reset(key):
        jax.debug.callback(lambda _: reset_calls.append(1), jax.random.key_data(key))
        return env.reset(key)

    def step(key, state, action):
        jax.debug.callback(lambda: step_calls.append(1))
        return env.step(key, state, action)

    problem = make_linear_problem(dataclasses.replace(env, reset=reset, step=step), plan=plan)
    algo = recipe(problem, optax.sgd(0.01), 12, 2, schedule_setting)
    state, _ = jax.vmap(lambda key: jaxpg.train(algo, key, 120))(oracle.make_keys(8))
    jax.effects_barrier()
    trajectory_count = state.trajectories.sum()
    assert trajectory_count <= len(reset_calls) <= max_reset_ratio * trajectory_count
    assert len(step_calls) <= plan.block * state.updates.sum()


def test_memory_is_independent_of_batch_size_and_budget():
    env = jaxpg.envs.make("Cartpole-rllab")
    algo = jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env)), optax.adam(0.01), 10**6)
    train = jax.jit(lambda key: jaxpg.train(algo, key, 2 * 10**9))
    assert train.lower(jax.random.key(0)).compile().memory_analysis().temp_size_in_bytes < 5e7


def test_program_size_is_independent_of_horizon_epoch_length_and_budget():
    def count_lines(scale):
        env = jaxpg.envs.make("Cartpole-rllab", horizon=100 * scale)
        problem = jaxpg.Problem(env, jaxpg.policies.mlp(env))
        algo = jaxpg.svrpg(problem, optax.adam(0.01), 25, 10, 3 * scale)
        train = jax.jit(lambda key: jaxpg.train(algo, key, 1000 * scale))
        return train.lower(jax.random.key(0)).as_text().count("\n")

    assert count_lines(20) < 1.05 * count_lines(1)
