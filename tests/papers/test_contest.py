"""The experiment `contest` at a small size, and the importance weights of its `reuse` method."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxpg
from jaxpg.papers import contest
from jaxpg.papers.reuse import compute_mixture_log_probs
from tests.helpers import oracle


@pytest.mark.slow
def test_contest_reports_tuned_methods_and_the_default(run_small_experiment, monkeypatch):
    def make_mock_algorithm(env):
        """Replace `default_algorithm`, which takes much longer to compile."""
        return jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env, ())), optax.adam(0.1), 4)

    monkeypatch.setattr(jaxpg, "default_algorithm", make_mock_algorithm)
    table = run_small_experiment(
        "contest",
        contest,
        PLAIN_METHODS=(),
        VARIANCE_REDUCED_METHODS=("reuse",),
        OPTIMIZERS=("natural",),
        STEP_BUDGETS={"LQR-exact": 3000},
        TUNING_GRID={"batch": [4], "step": [1e-6, 0.01]},
    )
    assert list(table.index) == ["LQR-exact, natural, reuse", "LQR-exact, SOAP, default"]
    assert table.step.iloc[0] == 0.01


def test_mixture_weights_give_an_unbiased_gradient():
    problem, params = oracle.make_problem(baseline=None), oracle.POLICY.init(None)
    old_params = optax.tree.scale(-1.5, params)
    both_policies = jax.tree.map(lambda *leaves: jnp.stack(leaves), old_params, params)
    current_policy = jax.tree.map(lambda leaf: leaf[1:], both_policies)

    def estimate_gradients(key):
        """Return the estimate against the mixture, and a control without importance weights."""
        batches = map(
            partial(problem.sample, count=20), jax.random.split(key), (old_params, params)
        )
        batch = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, 1), *batches)
        gradients = []
        for policies in (both_policies, current_policy):
            log_prob = compute_mixture_log_probs(problem, policies, batch)
            gradient = problem.gradient(params, batch._replace(log_prob=log_prob))
            gradients.append(oracle.flatten_tree(gradient))
        return gradients

    weighted, unweighted = jax.jit(jax.vmap(estimate_gradients))(oracle.make_keys(500))
    expected = oracle.flatten_tree(oracle.compute_exact_gradient(params))
    assert oracle.compute_max_z_score(weighted, expected) < 4
    assert oracle.compute_max_z_score(unweighted, expected) > 10
