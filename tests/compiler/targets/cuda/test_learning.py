"""Gradients and whole updates from thread blocks, in the emulator."""

import dataclasses
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend import core
from jax.flatten_util import ravel_pytree

import jaxpg
from jaxpg.compiler import get_kernel_builder
from jaxpg.compiler.jaxprs import KERNEL_PRIMITIVE
from jaxpg.compiler.targets.cuda import tasks
from tests.helpers.exactness import assert_exact_derivatives
from tests.helpers.gpu_emulator import NEEDS_LINUX, emulate_gpu
from tests.helpers.kernel_problems import KEY, assert_matches_plain_plan
from tests.helpers.thread_blocks import draw_normal

pytestmark = NEEDS_LINUX


def compute_parameter_changes(algo):
    """Return how two updates change the policy's and the critic's weights, for two seeds."""

    def compute_change(key):
        initial = algo.init(key)
        final = algo.step(algo.step(initial)[0])[0]
        weights = ((state.params["policy"], state.critic.weights) for state in (final, initial))
        return ravel_pytree(optax.tree.sub(*weights))[0]

    return jax.jit(jax.vmap(compute_change))(jax.random.split(KEY, 2))


def assert_relatively_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 1e-2 * np.linalg.norm(expected)


def count_kernels(jaxpr):
    nested = (x for equation in jaxpr.eqns for x in core.jaxprs_in_params(equation.params))
    direct_count = sum(equation.primitive.name == KERNEL_PRIMITIVE for equation in jaxpr.eqns)
    return direct_count + sum(map(count_kernels, nested))


@pytest.mark.parametrize(
    ("step_count", "column_count", "lengths"),
    [
        (70, 3, np.int32([70, 0, 9])),
        (300, 1, None),
        (33, 150, np.int32(np.random.default_rng(0).integers(0, 34, 150))),
    ],
)
def test_sum_gradients_counts_each_live_step_once(step_count, column_count, lengths):
    steps, weights = draw_normal((step_count, column_count, 5), (5, 12))
    ends = np.full(column_count, step_count) if lengths is None else lengths
    is_live = np.arange(step_count)[:, None] < ends

    def compute_term(weights, column, step):
        return jnp.tanh(step @ weights).sum() * (column + 1), 1.0 + 0 * step[0]

    def sum_terms(weights):
        map_columns = jax.vmap(partial(compute_term, weights))
        terms = jax.vmap(map_columns, (None, 0))(jnp.arange(column_count), steps)
        return jax.tree.map(lambda x: jnp.where(is_live, x, 0).sum(), terms)

    sum_gradients = jax.jit(partial(get_kernel_builder("cuda").sum_gradients, compute_term))
    with emulate_gpu():
        actual = sum_gradients(weights, np.where(is_live[..., None], steps, np.nan), lengths)
    expected = jax.grad(sum_terms, has_aux=True)(weights)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=0.1)
    assert actual[1] == is_live.sum()


def test_estimates_for_episodes_of_any_length_match_the_plain_plan():
    env = jaxpg.envs.make("Cartpole-rllab", 40)
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (12,)), plan=jaxpg.CUDA)
    assert problem.explain().splitlines()[1] == "kernel runs the gradients, in thread blocks"
    with emulate_gpu():
        assert_matches_plain_plan(problem, 5)


@pytest.mark.slow
@pytest.mark.parametrize(("estimator", "baseline"), [("gpomdp", "mean"), ("reinforce", 1.7)])
def test_enumerated_estimates_equal_exact_derivatives(estimator, baseline, monkeypatch):
    monkeypatch.setattr(tasks, "THREAD_COUNT", 32)  # The emulator switches between all threads.
    with emulate_gpu() as launches:
        assert_exact_derivatives(estimator, baseline, jaxpg.CUDA)
    assert launches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("ppo", {"batch_size": 6, "minibatch_size": 30}),
        ("ppo", {"batch_size": 130, "minibatch_size": 650}),
        ("default", {"batch_size": 512}),
        ("trpo", {"batch_size": 6}),
    ],
)
def test_updates_on_segments_match_the_plain_plan(method, settings, monkeypatch):
    def compute_changes(plan_name):
        monkeypatch.setenv("JAXPG_PLAN", plan_name)
        env = jaxpg.envs.make("Cartpole-rllab", 25)
        algo = jaxpg.default_algorithm(env, method, segment_length=10, hidden=(12,), **settings)
        return compute_parameter_changes(algo)

    with emulate_gpu() as launches:
        actual = compute_changes("cuda")
    assert launches
    assert_relatively_close(actual, compute_changes("plain"))


@pytest.mark.slow
@pytest.mark.parametrize("make_policy", [jaxpg.policies.mlp, jaxpg.policies.recurrent])
def test_ppo_with_discrete_actions_matches_the_plain_plan(make_policy):
    env, critic = jaxpg.envs.make("Chain-exact"), jaxpg.Critic(hidden=(8,))
    policy = jaxpg.policies.normalized(env, make_policy(env))

    def make_ppo(plan):
        problem = jaxpg.Problem(env, policy, baseline=critic, plan=plan)
        return jaxpg.ppo(problem, None, 4, 10, epochs=2, minibatch_size=20)

    algo = make_ppo(jaxpg.CUDA)
    assert "kernel runs the loops over minibatches" in algo.explain()
    with emulate_gpu():
        actual = compute_parameter_changes(algo)
    assert_relatively_close(actual, compute_parameter_changes(make_ppo(jaxpg.PLAIN)))


@pytest.mark.slow
def test_unsupported_network_is_trained_by_xla():
    env = jaxpg.envs.make("Cartpole-rllab", 25)
    policy = jaxpg.policies.mlp(
        env, (12,), activation=lambda x: jax.lax.lgamma(2 + jnp.tanh(x)), normalize=True
    )
    problem = jaxpg.Problem(env, policy, baseline=jaxpg.Critic(hidden=(8,)), plan=jaxpg.CUDA)
    assert "XLA runs the gradients, because of the operation" in problem.explain()
    with emulate_gpu():
        actual = compute_parameter_changes(jaxpg.ppo(problem, None, 4, 10, epochs=2))
    plain = dataclasses.replace(problem, plan=jaxpg.PLAIN)
    expected = compute_parameter_changes(jaxpg.ppo(plain, None, 4, 10, epochs=2))
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("minibatch_size", "expected"),
    [
        (8, "kernel runs the loops over minibatches"),
        (1024, "XLA runs the loops over minibatches, because of a while loop, or a minibatch"),
    ],
)
def test_explain_reports_whether_an_epoch_is_one_block(minibatch_size, expected):
    env, critic = jaxpg.envs.make("Chain-exact"), jaxpg.Critic(hidden=())
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()), baseline=critic, plan=jaxpg.CUDA)
    *lines, last_line = jaxpg.ppo(problem, minibatch_size=minibatch_size).explain().splitlines()
    computations = "rollouts", "forward passes", "gradients of minibatches"
    assert [line.split(",")[0] for line in lines] == [f"kernel runs the {x}" for x in computations]
    assert last_line.startswith(expected)


@pytest.mark.slow
def test_large_minibatch_takes_five_kernels_for_both_networks(monkeypatch):
    def count_update_kernels(minibatch_size):
        env = jaxpg.envs.make("Cartpole-rllab")
        algo = jaxpg.default_algorithm(env, batch_size=4096, minibatch_size=minibatch_size)
        return count_kernels(
            jax.make_jaxpr(algo.step)(jax.eval_shape(algo.init, jax.random.key(0)))
        )

    monkeypatch.setenv("JAXPG_PLAN", "cuda")
    assert count_update_kernels(16384) - count_update_kernels(32768) == 2 * 5
