"""`run` reuses its compiled programs after a change of floats, and after no other edit."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from tests.helpers import oracle
from tests.helpers.experiments import make_identity_with_slope, record_compilations


@pytest.mark.slow
def test_changed_floats_take_effect_without_compiling():
    def make_svrpg(rate=0.01, discount=0.9, std=1.0, dt=0.2, high=2.0, epoch_length=2):
        env = jaxpg.envs.make("LQR-exact", horizon=5, dt=dt)
        env = dataclasses.replace(env, action_space=jaxpg.Continuous((1,), high=high))
        problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (3,), std), discount)
        return jaxpg.svrpg(problem, optax.sgd(rate), 4, 2, epoch_length)

    original = jaxpg.run(make_svrpg(), 2, 12, 1, progress=False)
    original_params = oracle.flatten_tree(original.params(1))
    edits = {"rate": 0.02, "discount": 0.5, "std": 0.5, "dt": 0.4, "high": 0.1}
    with record_compilations() as compilations:
        for name, value in edits.items():
            edited = jaxpg.run(make_svrpg(**{name: value}), 2, 12, 1, progress=False)
            assert np.abs(oracle.flatten_tree(edited.params(1)) - original_params).max() > 1e-4
        edited = jaxpg.run(make_svrpg(**edits), [5, 1, 7], 24, 2, progress=False)
    assert not {"jit(_start)", "jit(_train)", "jit(_evaluate)"} & set(compilations)
    expected, _ = jaxpg.train(make_svrpg(**edits), jax.random.key(1), 24)
    chex.assert_trees_all_close(edited.params(1), expected.params, atol=1e-5)
    longer_epochs = jaxpg.run(make_svrpg(epoch_length=4), 2, 12, 1, progress=False)
    assert (longer_epochs.state(0).updates, original.state(0).updates) == (5, 4)


def make_bandit_svrpg(compute_reward=lambda x: -x * x, activation=lambda x: x, **method_options):
    def step(key, state, action):
        return state, 1.0, compute_reward(action), False

    env = jaxpg.Env(lambda key: (0, 1.0), step, 2, jaxpg.Continuous((), high=0.5))
    policy = jaxpg.policies.gaussian(lambda key: jnp.ones(()), lambda mean, obs: activation(mean))
    return jaxpg.svrpg(jaxpg.Problem(env, policy), optax.sgd(0.1), 4, 2, 1, **method_options)


def make_with_custom_derivative(factor):
    return make_bandit_svrpg(activation=make_identity_with_slope(factor))


def make_with_callback(factor):
    def compute_reward(action):
        return jax.pure_callback(lambda x: factor * x, action, action, vmap_method="sequential")

    return make_bandit_svrpg(compute_reward)


def make_with_correction_that_reads_the_problem(factor):
    def estimate(problem, key, count, params, anchor):
        value = factor * float(problem.discount) * problem.env.action_space.high
        return jaxpg.parts.Estimate(problem.sample(key, params, count), jnp.asarray(value, float))

    return make_bandit_svrpg(correction=jaxpg.parts.Correction(estimate))


@pytest.mark.matrix
@pytest.mark.parametrize(
    "make_algorithm",
    [make_with_custom_derivative, make_with_callback, make_with_correction_that_reads_the_problem],
)
def test_edit_outside_the_traced_floats_takes_effect(make_algorithm):
    original, edited = (
        jaxpg.run(make_algorithm(factor), 1, 6, 0, progress=False).params() for factor in (1.0, 3.0)
    )
    expected, _ = jaxpg.train(make_algorithm(3.0), jax.random.key(0), 6)
    assert edited == oracle.approx_relative(expected.params, 1e-5)
    assert abs(edited - original) > 0.01


def test_array_modified_in_place_affects_no_earlier_program_or_agent():
    def make_with_table(table):
        def look_up(x):
            return jnp.asarray(table)[x.astype(int) % 100]

        return make_bandit_svrpg(look_up, lambda x: x * look_up(x))

    table = np.ones(100, np.float32)
    runs = jaxpg.run(make_with_table(table), 1, 6, 0, progress=False)
    table *= 100
    assert runs.agent().policy.act(runs.params(), 1.0) == runs.params()
    repeated = jaxpg.run(make_with_table(table / 100), 1, 6, 1, progress=False)
    assert repeated.curves["return"].tolist() == [2, 2]
