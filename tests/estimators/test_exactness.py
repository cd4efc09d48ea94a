"""Estimates against exact derivatives, each with a deliberately wrong variant that must fail."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg.core import prng
from jaxpg.estimators import baselines
from jaxpg.rollout.sampler import RolloutSampler
from jaxpg.rollout.trajectories import Trajectories
from tests.helpers import oracle
from tests.helpers.exactness import (
    assert_exact_derivatives,
    compute_mean_estimates,
    is_exact,
    is_inexact,
)
from tests.helpers.oracle import (
    OTHER_PARAMS,
    PARAMS,
    PARAMS_DIFFERENCE,
    compute_exact_gradient,
    compute_exact_hvp,
    compute_max_z_score,
    flatten_tree,
)

LQR_ANCHOR = {
    "network": [{"weight": np.float32([[-0.5], [-0.4]]), "bias": np.float32([0.2])}],
    "log_std": np.float32([-0.2]),
}
LQR_PARAMS = jax.tree.map(lambda x: x + 0.25, LQR_ANCHOR)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("estimator", "baseline", "plan"),
    [
        *(("gpomdp", baseline, jaxpg.CPU) for baseline in (None, 1.7, "mean", "linear", "peters")),
        *(("reinforce", baseline, jaxpg.CPU) for baseline in (1.7, "mean", "peters")),
        ("gpomdp", lambda *arrays: 0.5 * jaxpg.parts.leave_one_out(*arrays), jaxpg.CPU),
        ("reinforce", "linear", jaxpg.ACCELERATOR),
        ("gpomdp", "mean", jaxpg.ACCELERATOR),
        ("gpomdp", "mean", jaxpg.PLAIN),
    ],
)
def test_enumerated_estimates_equal_exact_derivatives(estimator, baseline, plan):
    assert_exact_derivatives(estimator, baseline, plan)


def test_hvp_is_the_derivative_of_the_gradient():
    problem, (batch, _) = oracle.make_problem(), oracle.enumerate_trajectories(PARAMS)
    _, expected = jax.jvp(
        lambda params: problem.gradient(params, batch), (OTHER_PARAMS,), (PARAMS_DIFFERENCE,)
    )
    actual = problem.hvp(OTHER_PARAMS, batch, PARAMS_DIFFERENCE)
    assert is_exact(flatten_tree(actual), flatten_tree(expected))


def test_omitting_the_importance_weights_is_biased():
    (on_policy, _), (off_policy, _) = compute_mean_estimates(
        oracle.make_problem(), use_weights=False
    )
    assert is_exact(on_policy, compute_exact_gradient(PARAMS))
    assert is_inexact(off_policy, compute_exact_gradient(OTHER_PARAMS))


def test_masking_the_baseline_after_the_end_is_biased(monkeypatch):
    subtract_baseline = baselines.subtract_baseline

    def subtract_masked_baseline(backend, episodes, *args):
        return episodes.alive * subtract_baseline(backend, episodes, *args)

    monkeypatch.setattr(baselines, "subtract_baseline", subtract_masked_baseline)
    (gradient, _), _ = compute_mean_estimates(oracle.make_problem())
    assert is_inexact(gradient, compute_exact_gradient(PARAMS))


def make_inner_state(algo, params, anchor, anchor_gradient):
    """Return a state whose next update is an inner one."""
    state = algo.init(jax.random.key(0))
    memory = state.memory._replace(
        anchor=anchor, anchor_gradient=anchor_gradient, refresh=~state.refresh
    )
    return state._replace(params=params, memory=memory)


@pytest.fixture
def build_inner_estimator(monkeypatch):
    """Build `estimate(batches, uniform)`: a real inner update, with mocked samples and draws."""

    def build(recipe, count, **settings):
        algo = recipe(oracle.make_problem(**settings), optax.sgd(0.1), count, count, 1)
        anchor_gradient = jax.grad(oracle.compute_objective)(OTHER_PARAMS)
        state = make_inner_state(algo, PARAMS, OTHER_PARAMS, anchor_gradient)

        def estimate(batch, uniform):
            episodes = Trajectories(batch.obs, batch.action, batch.reward, lengths=batch.lengths)

            def sample_episodes(self, key, params, indices, is_requested, consume, **options):
                return consume(episodes)

            def draw_uniform(key, first, second):
                return jnp.full(jnp.shape(first + second), uniform)

            monkeypatch.setattr(RolloutSampler, "sample_episodes", sample_episodes)
            monkeypatch.setattr(prng, "draw_uniform", draw_uniform)
            _, info = algo.step_masked(state, jnp.bool(True))
            return flatten_tree(info.gradient)

        return jax.jit(jax.vmap(estimate, (0, None)))

    return build


def test_enumerated_svrpg_estimate_is_exact(build_inner_estimator):
    batches, probabilities = oracle.enumerate_batches(PARAMS)
    estimates = np.asarray(build_inner_estimator(jaxpg.svrpg, 2)(batches, 0.5), float)
    assert is_exact(probabilities @ estimates, compute_exact_gradient(PARAMS))


def test_enumerated_defensive_estimate_is_exact_only_under_the_mixture(build_inner_estimator):
    batches, probabilities = oracle.enumerate_batches(PARAMS, 1)
    _, anchor_probabilities = oracle.enumerate_batches(OTHER_PARAMS, 1)
    estimate = build_inner_estimator(jaxpg.def_pg, 1, baseline=1.7)
    estimates, expected = np.asarray(estimate(batches, 0.5), float), compute_exact_gradient(PARAMS)
    assert is_exact((probabilities + anchor_probabilities) / 2 @ estimates, expected)
    assert is_inexact(probabilities @ estimates, expected)


def test_enumerated_hapg_estimate_is_exact_but_not_at_one_endpoint(build_inner_estimator):
    estimate = build_inner_estimator(jaxpg.hapg, 1, baseline=1.7)

    def compute_mean(fraction):
        params = optax.tree.add_scale(OTHER_PARAMS, fraction, PARAMS_DIFFERENCE)
        batches, probabilities = oracle.enumerate_batches(params, 1)
        return probabilities @ np.asarray(estimate(batches, np.float32(fraction)), float)

    nodes, weights = np.polynomial.legendre.leggauss(8)
    integral = weights / 2 @ np.stack([compute_mean(fraction) for fraction in (nodes + 1) / 2])
    assert is_exact(integral, compute_exact_gradient(PARAMS))
    for endpoint in (0, 1):
        assert is_inexact(compute_mean(endpoint), compute_exact_gradient(PARAMS))


@pytest.mark.matrix
@pytest.mark.parametrize("estimator", ["gpomdp", "reinforce"])
def test_sampled_estimates_on_lqr_are_unbiased(estimator):
    problem = oracle.make_lqr_problem(estimator=estimator)
    direction = optax.tree.sub(LQR_PARAMS, LQR_ANCHOR)
    compute_gradient = jax.jit(jax.grad(problem.objective))

    def estimate(key):
        batch = problem.sample(key, LQR_PARAMS, 200)
        gradients = problem.gradient(LQR_PARAMS, batch), problem.gradient(LQR_ANCHOR, batch)
        return tuple(map(flatten_tree, (*gradients, problem.hvp(LQR_PARAMS, batch, direction))))

    on_policy, off_policy, products = jax.jit(jax.vmap(estimate))(oracle.make_keys(400))
    _, exact_product = jax.jvp(compute_gradient, (LQR_PARAMS,), (direction,))
    assert compute_max_z_score(on_policy, flatten_tree(compute_gradient(LQR_PARAMS))) < 4
    assert compute_max_z_score(off_policy, flatten_tree(compute_gradient(LQR_ANCHOR))) < 4
    assert compute_max_z_score(products, flatten_tree(exact_product)) < 4
    assert compute_max_z_score(on_policy, flatten_tree(compute_gradient(LQR_ANCHOR))) > 20


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("recipe", "fixed_fraction", "plan"),
    [
        (jaxpg.svrpg, None, None),
        (jaxpg.hapg, None, None),
        (jaxpg.hapg, 1.0, None),
        (jaxpg.hapg, None, jaxpg.ACCELERATOR),
    ],
)
def test_sampled_inner_estimates_on_lqr_are_unbiased(recipe, fixed_fraction, plan, monkeypatch):
    """With a `fixed_fraction` in place of its random interpolation, HAPG must be biased."""
    draw_uniform = prng.draw_uniform

    def draw_fixed_fraction(key, first, second):
        uniform = draw_uniform(key, first, second)
        return uniform * 0 + fixed_fraction if second is prng.AUXILIARY_COUNTER else uniform

    if fixed_fraction is not None:
        monkeypatch.setattr(prng, "draw_uniform", draw_fixed_fraction)
    problem = oracle.make_lqr_problem(plan=plan)
    compute_gradient = jax.jit(jax.grad(problem.objective))
    algo = recipe(problem, optax.sgd(0.1), 2, 521, 1)  # A prime, so the last chunk is padded.
    state = make_inner_state(algo, LQR_PARAMS, LQR_ANCHOR, compute_gradient(LQR_ANCHOR))
    infos = (algo.step(state._replace(updates=jnp.int32(count)))[1] for count in range(600))
    estimates = [flatten_tree(info.gradient) for info in infos]
    z_score = compute_max_z_score(estimates, flatten_tree(compute_gradient(LQR_PARAMS)))
    assert z_score < 4 if fixed_fraction is None else z_score > 10


@pytest.mark.slow
def test_per_trajectory_sample_and_hvp_integrate_the_hessian():
    problem = oracle.make_problem()
    interpolate = jax.vmap(lambda x: optax.tree.add_scale(OTHER_PARAMS, x, PARAMS_DIFFERENCE))

    def estimate_difference(key):
        fraction_key, key = jax.random.split(key)
        params = interpolate(jax.random.uniform(fraction_key, (300,)))
        batch = problem.sample(key, params, 300, per_trajectory=True)
        return flatten_tree(problem.hvp(params, batch, PARAMS_DIFFERENCE, per_trajectory=True))

    estimates = jax.jit(jax.vmap(estimate_difference))(oracle.make_keys(500))
    expected = compute_exact_gradient(PARAMS) - compute_exact_gradient(OTHER_PARAMS)
    assert compute_max_z_score(estimates, expected) < 4
    assert compute_max_z_score(estimates, compute_exact_hvp(PARAMS, PARAMS_DIFFERENCE)) > 10


@pytest.mark.parametrize("estimator", ["gpomdp", "reinforce"])
def test_gradients_match_the_potion_library(estimator):
    data = json.loads((Path(__file__).parents[1] / "data/potion_gradients.json").read_text())

    def to_arrays(lists):
        return {name: jnp.array(value) for name, value in lists.items()}

    def compute_mean(params, obs):
        return params["w2"] @ jnp.tanh(params["w1"] @ obs + params["b1"]) + params["b2"]

    batch, obs = jaxpg.Batch(**to_arrays(data["batch"])), jnp.zeros(3)
    env = jaxpg.Env(
        lambda _: (0, obs), lambda *_: (0, obs, 0, False), len(batch.reward), jaxpg.Continuous((2,))
    )
    policy = jaxpg.policies.gaussian(lambda _: to_arrays(data["params"]), compute_mean, data["std"])
    problem = jaxpg.Problem(env, policy, data["discount"], estimator, baseline=None)
    for params_name, name in (("params", estimator), ("other_params", f"{estimator}_at_other")):
        actual = problem.gradient(to_arrays(data[params_name]), batch)
        expected = to_arrays(data["gradients"][name])
        np.testing.assert_allclose(flatten_tree(actual), flatten_tree(expected), 1e-4, 2e-5)


@pytest.mark.parametrize("baseline", ["mean", "linear", "peters"])
def test_baselines_lower_the_variance(baseline):
    def measure_variance(baseline):
        problem = oracle.make_lqr_problem(baseline=baseline)

        def estimate_gradient(key):
            return flatten_tree(jaxpg.parts.on_policy(problem, key, 32, LQR_PARAMS).gradient)

        return jax.jit(jax.vmap(estimate_gradient))(oracle.make_keys(200)).var(0).sum()

    assert measure_variance(baseline) < 0.5 * measure_variance(None)
