"""The built-in tasks against Box2D, Gymnasium and their exact objectives."""

from functools import partial
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpg
from jaxpg.envs import registry
from jaxpg.envs.cartpole import CartpoleDynamics, CartpoleState
from tests.helpers import oracle
from tests.helpers.linear_policies import sample_batch

KEY = jax.random.PRNGKey(0)


@pytest.mark.parametrize("enforces_hinge", [True, False])
def test_cartpole_matches_box2d_steps_only_if_hinge_is_enforced(enforces_hinge):
    box2d = pd.read_csv(Path(__file__).parents[1] / "data/cartpole_box2d.csv")
    env, obs_columns = jaxpg.envs.make("Cartpole-rllab"), ["x", "x_dot", "theta", "theta_dot"]

    def step(obs, is_first_step, action):
        state = jax.tree.map(
            partial(jnp.where, is_first_step & enforces_hinge),
            CartpoleDynamics(1.0, 0.1, 0.5).enforce_hinge_constraint(obs),
            CartpoleState(*obs, observed_angle=obs[2]),
        )
        return env.step(KEY, state, action)[1:]

    inputs = box2d[obs_columns], box2d.t == 0, box2d[["action"]]
    obs, reward, terminated = jax.jit(jax.vmap(step))(*map(np.asarray, inputs))
    expected_obs = box2d[[f"next_{column}" for column in obs_columns]].to_numpy()
    max_errors = np.abs(obs - expected_obs).max(0)
    assert np.all(max_errors <= np.array([0.0003, 0.002, 0.003, 0.02])) == enforces_hinge
    if enforces_hinge:
        # Within the angle's tolerance of `max_angle`, the two may terminate differently.
        is_unambiguous = np.abs(np.abs(box2d.next_theta.to_numpy()) - 0.2) > 0.003
        np.testing.assert_array_equal(terminated[is_unambiguous], box2d.terminated[is_unambiguous])
        np.testing.assert_allclose(reward[is_unambiguous], box2d.reward[is_unambiguous], atol=1e-3)


def test_cartpole_matches_box2d_returns():
    env, tuned_gain = jaxpg.envs.make("Cartpole-rllab"), np.array([[0.1, 0.2, -3, -0.6]])

    @jax.jit
    def compute_mean_return(gain, std):
        policy = jaxpg.policies.gaussian(lambda _: gain, jnp.dot, std)
        return jaxpg.Problem(env, policy).evaluate(KEY, gain, 8192).returns.mean()

    cases = (0 * tuned_gain, 1.0, 58.4), (tuned_gain, 1.0, 154.9), (tuned_gain, 0.3, 974.7)
    for gain, std, box2d_return in cases:
        assert compute_mean_return(gain, std) == pytest.approx(box2d_return, rel=0.04)


def test_mountain_car_matches_gymnasium_steps():
    env = jaxpg.envs.make("MountainCar-rllab")
    reference = gymnasium.make("MountainCarContinuous-v0")
    policy = jaxpg.policies.gaussian(lambda _: jnp.array([[0, 90.0]]), jnp.dot)
    batch = jax.device_get(jaxpg.Problem(env, policy).sample(KEY, policy.init(KEY), 8))
    assert env.horizon == 999
    # The batch covers the left wall and the clipping of actions.
    assert (batch.obs[..., 0] == np.float32(-1.2)).any() and (np.abs(batch.action) > 1).any()
    for index, length in enumerate(batch.lengths):
        obs, actions, rewards = batch.obs[:, index], batch.action[:, index], batch.reward[:, index]
        reference.reset(seed=0)
        assert -0.6 <= obs[0, 0] <= -0.4 and obs[0, 1] == 0
        for t in range(length):
            reference.unwrapped.state = obs[t]
            next_obs, reward, terminated, _, _ = reference.step(np.clip(actions[t], -1, 1))
            assert reward == pytest.approx(rewards[t], 1e-5)
            assert terminated == (t == length - 1)
            assert terminated or np.abs(next_obs - obs[t + 1]).max() < 3e-7


@pytest.mark.parametrize(("name", "hidden"), [("LQR-exact", ()), ("Chain-exact", (5,))])
def test_exact_objective_matches_mean_discounted_return(name, hidden):
    env = jaxpg.envs.make(name, horizon=7)
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, hidden, 0.6), 0.9)
    params = jax.tree.map(lambda leaf: leaf + 0.2, problem.policy.init(KEY))
    episodes = problem.evaluate(KEY, params, 2**16)
    expected = jax.jit(problem.objective)(params)
    assert oracle.compute_max_z_score(episodes.discounted_returns, expected) < 4
    assert oracle.compute_max_z_score(episodes.returns, expected) > 20


@pytest.mark.parametrize(
    ("name", "message"), [("LQR-exact", "linear policy"), ("Cartpole-rllab", "no exact")]
)
def test_objective_rejects_problem_without_exact_solution(name, message):
    env = jaxpg.envs.make(name)
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (3,)))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(problem.objective, problem.shapes.params)


def test_custom_env_receives_actions_clipped_to_its_bounds():
    def step(key, state, action):
        return state, action, action, False

    env = jaxpg.Env(lambda _: (0, 0.0), step, 9, jaxpg.Continuous((), low=0.0, high=0.5))
    batch = sample_batch(env)
    np.testing.assert_array_equal(batch.reward, np.clip(batch.action, 0, 0.5))


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_built_in_task_runs_as_kernel(name):
    env = jaxpg.envs.make(name)
    assert jaxpg.Problem(env, jaxpg.policies.mlp(env)).explain().startswith("kernel")
