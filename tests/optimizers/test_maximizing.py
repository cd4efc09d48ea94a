"""Every optax optimiser either increases the return or is rejected with the cause."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxpg

KEY = jax.random.key(0)


def make_exact_problem(env_name="Chain-exact"):
    env = jaxpg.envs.make(env_name)
    return jaxpg.Problem(env, jaxpg.policies.mlp(env, (), output_scale=0.0))


def train_and_measure_improvement(algo, trajectories=1500):
    """Return the final state, and the increase of the exact objective."""
    state, _ = jaxpg.train(algo, KEY, trajectories)
    compute_objective = jax.jit(algo.problem.objective)
    return state, compute_objective(state.params) - compute_objective(algo.init(KEY).params)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.polyak_sgd(), "set its f_min"),
        (optax.polyak_sgd(variant="sps+"), "set its f_min"),
        (optax.contrib.momo(), "lower_bound"),
        (optax.lbfgs(), "linesearch=None"),
        (optax.lookahead(optax.sgd(0.1), 3, 0.5), "lookahead with jaxpg.method"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True), "opaque_mode"),
    ],
)
def test_unsupported_optimizer_is_rejected_with_a_remedy(optimizer, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxpg.gpomdp(make_exact_problem(), optimizer, 8)


@pytest.mark.parametrize(
    ("env_name", "optimizer"),
    [
        ("Chain-exact", optax.polyak_sgd(0.3, f_min=-10.0)),
        ("LQR-exact", optax.polyak_sgd(0.01)),  # Its returns are negative, so f_min=0 is valid.
        ("Chain-exact", optax.contrib.sam(optax.sgd(0.3), optax.sgd(0.01))),
    ],
)
def test_optimizer_with_an_unusual_interface_increases_the_objective(env_name, optimizer):
    algo = jaxpg.gpomdp(make_exact_problem(env_name), optimizer, 16)
    state, improvement = train_and_measure_improvement(algo)
    assert improvement > 1 and not state.diverged


def test_run_is_flagged_as_diverged_when_it_crosses_the_loss_bound():
    algo = jaxpg.gpomdp(make_exact_problem(), optax.polyak_sgd(f_min=-2.0), 64)
    state, improvement = train_and_measure_improvement(algo, 6400)
    assert improvement > 0.3 and state.diverged


def test_adaptive_schedule_finds_adam_moments_regardless_of_parameter_names():
    env = jaxpg.envs.make("LQR-exact")

    def train_with_names(weight_name, bias_name, optimizer):
        policy = jaxpg.policies.gaussian(
            lambda key: {weight_name: jnp.zeros((1, 2)), bias_name: jnp.zeros(1)},
            lambda params, obs: params[weight_name] @ obs + params[bias_name],
        )
        problem, schedule = jaxpg.Problem(env, policy), jaxpg.parts.adaptive(5)
        algo = jaxpg.svrpg(problem, optimizer, 8, 6, 5, schedule=schedule)
        state, history = jaxpg.train(algo, KEY, 300)
        return list(state.params.values()), history.refreshed

    expected_params, expected_refreshed = train_with_names("a", "b", optax.adam(0.05))
    assert 0 < expected_refreshed.mean() < 1
    # "mu" and "nu" are also the names of Adam's moments.
    adams = optax.multi_transform({0: optax.adam(0.05), 1: optax.adam(0.05)}, {"mu": 0, "nu": 1})
    actual = train_with_names("mu", "nu", adams)
    chex.assert_trees_all_close(actual, (expected_params, expected_refreshed), atol=1e-4)


def test_practical_svrpg_accepts_a_learning_rate_schedule():
    expected, actual = (
        jaxpg.train(jaxpg.practical_svrpg(make_exact_problem(), rate, 8, 4, 2), KEY, 100)[0].params
        for rate in (0.1, optax.constant_schedule(0.1))
    )
    chex.assert_trees_all_close(actual, expected, atol=1e-6)
