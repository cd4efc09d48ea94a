"""TRPO's line search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpg
from tests.helpers import oracle, tasks
from tests.helpers.actor_critic import make_small_problem


def test_line_search_shortens_step_that_violates_kl_bound():
    """The log std is w⁵, so the quadratic model of the KL is poor."""
    policy = jaxpg.policies.gaussian(
        lambda _: jnp.ones(()), lambda w, _: jnp.sin(w)[None] * 0, lambda w, _: jnp.exp(w**5)
    )
    problem = make_small_problem(tasks.make_pendulum(horizon=10), policy)
    algo = jaxpg.trpo(problem, 0.5, 4, 8, damping=0.0)
    states, info = jax.jit(jax.vmap(algo.step))(jax.jit(jax.vmap(algo.init))(oracle.make_keys(12)))
    log_std_change = np.asarray(states.params, float) ** 5 - 1
    expected_kl = log_std_change + np.expm1(-2 * log_std_change) / 2
    np.testing.assert_allclose(info.kl, expected_kl, atol=1e-4)
    assert info.kl.max() <= 0.5 and ((info.step_share > 0) & (info.step_share < 1)).any()


def test_negative_max_kl_is_rejected():
    with pytest.raises(ValueError, match="max_kl must be positive"):
        jaxpg.trpo(make_small_problem(oracle.make_mdp()), max_kl=-1.0)
