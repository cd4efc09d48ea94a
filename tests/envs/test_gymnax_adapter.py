"""`from_gymnax`: wrappers, time limits, final observations and action spaces."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpg
from tests.helpers.gymnax_envs import EchoEnv
from tests.helpers.linear_policies import sample_batch

gymnax = pytest.importorskip("gymnax")
purerl = pytest.importorskip("gymnax.wrappers.purerl")
compat = pytest.importorskip("gymnax.wrappers.compat")

KEY = jax.random.PRNGKey(0)
RESET_SENTINEL = -99


class SentinelWrapper(purerl.GymnaxWrapper):
    """Doubles the rewards, and observes `RESET_SENTINEL` after each reset, also an auto-reset."""

    def reset(self, key, params):
        obs, state = self._env.reset(key, params)
        return jnp.full_like(obs, RESET_SENTINEL), state

    def step(self, key, state, action, params):
        obs, state, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        obs = jnp.where(terminated | truncated, RESET_SENTINEL, obs)
        return obs, state, 2 * reward, terminated, truncated, info


@pytest.mark.parametrize(("horizon", "expected_length"), [(3, 3), (5, 5), (8, 5)])
def test_episode_ends_at_minimum_of_horizon_and_time_limit(horizon, expected_length):
    batch = sample_batch(jaxpg.envs.make("CartPole-v1", horizon=horizon, max_steps_in_episode=5))
    assert batch.reward.shape == (horizon, 4)
    assert batch.returns.tolist() == batch.lengths.tolist() == [expected_length] * 4


def test_horizon_extends_only_default_time_limit():
    assert sample_batch(jaxpg.envs.make("Pendulum-v1", horizon=230)).lengths.tolist() == [230] * 4
    assert jaxpg.envs.make("Pendulum-v1", horizon=50).settings["max_steps_in_episode"] == 200
    limited_env = jaxpg.envs.make("Pendulum-v1", horizon=230, max_steps_in_episode=200)
    assert sample_batch(limited_env).lengths.tolist() == [200] * 4
    adapted_env = jaxpg.envs.from_gymnax(gymnax.make("Pendulum-v1")[0], horizon=230)
    assert adapted_env.settings["max_steps_in_episode"] == 230


def test_wrappers_apply_and_auto_reset_is_never_observed():
    task, params = gymnax.make("CartPole-v1")
    task = purerl.FlattenObservationWrapper(purerl.StickyActionWrapper(task, 0.2))
    task = SentinelWrapper(purerl.LogWrapper(task))
    env = jaxpg.envs.from_gymnax(task, params.replace(max_steps_in_episode=20), 40)
    batch = sample_batch(env, 30)
    assert (batch.obs[0] == RESET_SENTINEL).all() and (batch.obs[1:] != RESET_SENTINEL).all()
    np.testing.assert_array_equal(batch.reward.sum(0), 2 * batch.lengths)
    assert batch.lengths.min() < batch.lengths.max() == 20


def test_overridden_step_of_subclass_is_called():
    class TripledRewardCartPole(type(gymnax.make("CartPole-v1")[0])):
        def step(self, *args):
            obs, state, reward, *flags_and_info = super().step(*args)
            return obs, state, 3 * reward, *flags_and_info

    env = jaxpg.envs.from_gymnax(TripledRewardCartPole(), horizon=4)
    assert sample_batch(env).returns.tolist() == [12] * 4


def test_legacy_five_value_step_is_supported():
    task, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=5)
    batch = sample_batch(jaxpg.envs.from_gymnax(compat.LegacyStepAPIWrapper(task), params, 9))
    assert batch.lengths.tolist() == [5] * 4


@pytest.mark.parametrize(
    "wrap", [lambda task: task, purerl.LogWrapper, purerl.FlattenObservationWrapper]
)
def test_batch_distinguishes_truncation_and_keeps_final_observation(wrap):
    task, params = gymnax.make("CartPole-v1")
    env = jaxpg.envs.from_gymnax(wrap(task), params.replace(max_steps_in_episode=15), horizon=20)
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()), baseline="critic")
    batch = problem.sample(KEY, problem.policy.init(KEY), 40)
    last_steps = batch.lengths - 1, np.arange(40)
    last_obs, final_obs = batch.obs[last_steps], batch.next_obs[last_steps]
    has_fallen = np.abs(final_obs[:, 2]) > params.theta_threshold_radians
    np.testing.assert_array_equal(batch.terminated[last_steps], has_fallen)
    np.testing.assert_array_equal(batch.truncated[last_steps], batch.lengths == 15)
    assert 0 < has_fallen.sum() < 40 and (batch.terminated | batch.truncated).sum() == 40
    expected_position = last_obs[:, 0] + params.tau * last_obs[:, 1]
    np.testing.assert_allclose(final_obs[:, 0], expected_position, atol=1e-6)


def test_step_returns_four_values_and_can_be_replaced():
    env = jaxpg.envs.make("Pendulum-v1", max_steps_in_episode=1)
    result = env.step(KEY, env.reset(KEY)[0], jnp.zeros(1))
    assert len(result) == 4 and result[-1]
    edited_env = dataclasses.replace(env, step=lambda *args: (*env.step(*args)[:2], 7.0, False))
    problem = jaxpg.Problem(edited_env, jaxpg.policies.mlp(edited_env, ()))
    assert problem.evaluate(KEY, problem.policy.init(KEY), 1).returns == 7


def test_task_receives_clipped_actions_and_batch_keeps_sampled_ones():
    task, sampled_actions = EchoEnv([-0.5, 0], [0.1, 9]), {}
    for clip in (True, False):
        batch = sample_batch(jaxpg.envs.from_gymnax(task, horizon=9, clip_actions=clip))
        actions = sampled_actions[clip] = batch.action[:-1]
        expected_obs = np.clip(actions, task.low, task.high) if clip else actions
        np.testing.assert_allclose(batch.obs[1:], expected_obs, 1e-6)
    np.testing.assert_array_equal(sampled_actions[True], sampled_actions[False])
    assert sampled_actions[True].min() < -0.5


def test_actions_are_rounded_for_integer_box():
    batch = sample_batch(jaxpg.envs.from_gymnax(EchoEnv(-1, 1, dtype=jnp.int32), horizon=9))
    np.testing.assert_array_equal(batch.obs[1:], np.round(np.clip(batch.action[:-1], -1, 1)))


def test_direct_call_of_step_clips_actions():
    env = jaxpg.envs.make("Reacher-misc")
    state, _ = env.reset(KEY)
    actual, expected = (env.step(KEY, state, jnp.full(2, action))[1] for action in (7.0, 1.0))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("low", "high", "optimum"), [([-100], [0], [-70]), ([-500, -0.5], [500, 0.5], [200, -0.3])]
)
def test_default_algorithm_is_invariant_to_action_scale(low, high, optimum):
    algo = jaxpg.default_algorithm(jaxpg.envs.from_gymnax(EchoEnv(low, high, optimum), horizon=1))
    state, _ = jaxpg.train(algo, KEY, 3000)
    action = algo.problem.policy.act(state.params, jnp.zeros(len(low)))
    relative_error = (action - np.array(optimum)) / np.subtract(high, low)
    assert np.abs(relative_error).max() < 0.08


@pytest.mark.parametrize(
    "name", ["Freeway-MinAtar", "DiscountingChain-bsuite", "MetaMaze-misc", "GaussianBandit-misc"]
)
@pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types")  # from gymnax
@jax.numpy_rank_promotion("allow")  # gymnax relies on it.
def test_dtype_error_under_x64_names_remedy(name):
    with jax.enable_x64(True), pytest.raises(TypeError, match="turn x64 off"):
        jaxpg.check(jaxpg.envs.make(name))
