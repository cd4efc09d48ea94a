"""The constants of Xu, Gao and Gu (2019), against manual calculation and sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import diagnostics, theory
from tests.helpers import oracle

KEY = jax.random.PRNGKey(0)
CONSTANTS = theory.Constants(G=2, M=3, R=5, sigma=7, W=1, horizon=10, discount=0.5, baseline=-1)


@pytest.fixture(scope="module")
def chain_problem():
    env = jaxpg.envs.make("Chain-exact")
    return jaxpg.Problem(env, jaxpg.policies.mlp(env, ()), 0.9, baseline=None)


def test_constants_match_manual_calculation():
    assert (CONSTANTS.L, CONSTANTS.L_g, CONSTANTS.C_g, CONSTANTS.C_omega) == (4300, 360, 240, 1660)
    assert CONSTANTS.min_ratio == pytest.approx(3 * 95_745_600 / 36_980_000)
    assert CONSTANTS.bound(gap=2, step_size=0.5, batch_size=6, updates=4) == 8 + 49


def test_condition_bounds_step_size_and_inner_batch_size():
    assert CONSTANTS.condition(1 / 17200, 32, 2)
    assert not CONSTANTS.condition(1 / 17200, 31, 2)
    assert not CONSTANTS.condition(1 / 17000, 32, 2)


@pytest.mark.parametrize("epsilon", [1000, 1, 1e-3])
def test_prescription_satisfies_the_theorem(epsilon, chain_problem):
    prescription = CONSTANTS.prescribe(epsilon, gap=2)
    step_size, batch_size, inner_batch_size, epoch_length, epoch_count = prescription
    assert CONSTANTS.condition(step_size, inner_batch_size, epoch_length)
    assert not CONSTANTS.condition(step_size, inner_batch_size, epoch_length + 1)
    bound = CONSTANTS.bound(2, step_size, batch_size, epoch_count * epoch_length)
    assert epsilon / 2 < bound <= epsilon
    algo = jaxpg.svrpg(chain_problem, **prescription.settings)
    assert algo.min_trajectory_budget == batch_size + inner_batch_size


def test_prescribed_budget_has_the_exponent_of_the_corollary():
    ratio = CONSTANTS.prescribe(1e-9).trajectories / CONSTANTS.prescribe(1e-6).trajectories
    assert np.log(ratio) / np.log(1000) == pytest.approx(5 / 3, abs=0.01)


@pytest.mark.slow
def test_chain_constants_match_sampled_variances(chain_problem):
    def shift_logits(leaf):
        return leaf + 0.15 * jnp.array([1.0, -1.0]).reshape((1,) * (leaf.ndim - 1) + (2,))

    def sample_gradient(key):
        return oracle.flatten_tree(jaxpg.parts.on_policy(chain_problem, key, 1, params).gradient)

    params = chain_problem.policy.init(KEY)
    anchor = jax.tree.map(shift_logits, params)
    constants = theory.chain_constants(chain_problem, [params], [anchor])
    assert pytest.approx((2, 1, 1)) == (constants.G, constants.M, constants.R)

    gradients = np.asarray(jax.jit(jax.vmap(sample_gradient))(oracle.make_keys(40_000)))
    squared_errors = np.sum((gradients - gradients.mean(0)) ** 2, 1)
    assert oracle.compute_max_z_score(squared_errors, constants.sigma**2) < 4
    assert np.linalg.norm(gradients, axis=1).max() <= constants.C_g

    direction = optax.tree.sub(params, anchor)
    distances = optax.tree.norm(direction) * jnp.array([0.05, 0.1, 1])
    measured = diagnostics.weight_variance(chain_problem, anchor, direction, distances, KEY, 2**17)
    assert measured.variance[-1] == pytest.approx(constants.W, 0.05)
    assert measured.variance[1] / measured.variance[0] == pytest.approx(4, 0.05)
    assert np.all(measured.variance <= constants.C_omega * distances**2)
    assert jaxpg.plot_weight_variance(measured).get_xscale() == "log"


@pytest.mark.slow
def test_chain_constants_reject_nonlinear_policy(chain_problem):
    problem = jaxpg.Problem(chain_problem.env, jaxpg.policies.mlp(chain_problem.env, (3,)), 0.9)
    with pytest.raises(ValueError, match="linear policies only"):
        theory.chain_constants(problem, [problem.policy.init(KEY)])
