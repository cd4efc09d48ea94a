"""The robots' steps, resets and keywords against Gymnasium's."""

import inspect

import gymnasium
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from scipy import stats

import jaxpg
from jaxpg.envs.robots import TASKS
from jaxpg.envs.robots.environment import PHYSICS_SETTINGS
from jaxpg.envs.robots.xml_files import resolve_xml_path
from tests.helpers.gymnasium_reference import (
    compute_replay_errors,
    make_agent_actor,
    make_random_actor,
    record_transitions,
)

KEY = jax.random.key(0)
NON_DEFAULT_SETTINGS = {
    "frame_skip": 3,
    "forward_reward_weight": 2.0,
    "ctrl_cost_weight": 0.3,
    "contact_cost_weight": 1e-5,
    "impact_cost_weight": 1e-5,
    "contact_cost_range": (0.1, 2.0),
    "impact_cost_range": (0.1, 2.0),
    "contact_force_range": (-5.0, 20.0),
    "healthy_reward": 3.0,
    "healthy_z_range": (0.5, 1.3),
    "healthy_angle_range": (-0.5, 0.1),
    "healthy_state_range": (-4.0, 4.0),
    "reward_dist_weight": 2.0,
    "reward_control_weight": 0.5,
    "main_body": "aux_1",
    "terminate_when_unhealthy": False,
    "exclude_current_positions_from_observation": False,
    "include_cvel_in_observation": False,
    "include_cfrc_ext_in_observation": False,
}


def assert_matches_in_float32(env, recording):
    errors = compute_replay_errors(env, recording)
    assert not errors.terminated.any()
    for values in (errors.obs, errors.reward):
        assert np.median(values) < 1e-4 and np.quantile(values, 0.99) < 1e-2


@pytest.mark.matrix("Reacher-v5", "HalfCheetah-v5", "Hopper-v5")
@pytest.mark.parametrize("name", TASKS)
def test_steps_and_resets_match_gymnasium(name):
    env, reference = jaxpg.envs.make(name), gymnasium.make(name)
    assert_matches_in_float32(env, record_transitions(name, make_random_actor(), 600))
    assert jaxpg.Problem(env, jaxpg.policies.mlp(env)).explain().startswith("kernel")
    assert env.horizon == reference.spec.max_episode_steps
    np.testing.assert_allclose(env.action_space.high, reference.action_space.high, 1e-6)

    # Each element of the initial observation has Gymnasium's distribution.
    states, obs = jax.vmap(env.reset)(jax.random.split(KEY, 2000))
    reference_obs = np.array([reference.reset(seed=seed)[0] for seed in range(2000)])
    for actual, expected in zip(np.transpose(obs), reference_obs.T, strict=True):
        if np.ptp(expected) < 1e-6:
            np.testing.assert_allclose(actual, expected, atol=1e-5)
        else:
            assert stats.ks_2samp(actual, expected).pvalue > 1e-5
    mujoco.mj_resetData(reference.unwrapped.model, reference.unwrapped.data)
    reference.unwrapped.set_state(states.qpos[0], states.qvel[0])
    np.testing.assert_allclose(obs[0], reference.unwrapped._get_obs(), 1e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_steps_match_gymnasium_in_float64(name):
    env = jaxpg.envs.make(name)
    jaxpg.check(env)  # An earlier trace in float32 must not reduce the precision.
    with jax.enable_x64(True):
        errors = compute_replay_errors(env, record_transitions(name, make_random_actor(), 300))
    assert np.max(errors) < 1e-6


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Ant-v5", {"main_body": "aux_1", "frame_skip": 2}),
        pytest.param("Ant-v5", {"frame_skip": 1}, marks=pytest.mark.slow),
        pytest.param("Humanoid-v5", {}, marks=pytest.mark.slow),
    ],
)
def test_consecutive_euler_steps_match_gymnasium(name, settings, tmp_path):
    xml = resolve_xml_path(TASKS[name].xml_file).read_text()
    xml_path = tmp_path / "euler.xml"
    xml_path.write_text(xml.replace('integrator="RK4"', "").replace('solver="PGS"', ""))
    settings = settings | {"xml_file": str(xml_path)}
    env, reference = jaxpg.envs.make(name, **settings), gymnasium.make(name, **settings).unwrapped
    reference.reset(seed=0)
    rng, (state, _) = np.random.default_rng(0), env.reset(KEY)
    assert not state.has_stale_pose
    qpos, qvel = reference.init_qpos.copy(), rng.normal(size=reference.model.nv) + 1
    qpos[2] += 1
    # Each dict holds the fields to replace before one step. `tree.map` must preserve the flag.
    for fields in ({"qpos": qpos, "qvel": qvel}, {}, {}, {"qvel": -qvel}, {}, {"qpos": qpos}, {}):
        if fields:
            state = state._replace(**fields)
            reference.set_state(np.array(state.qpos), np.array(state.qvel))
        action = np.float32(rng.uniform(-0.1, 0.1, reference.model.nu))
        state, _, reward, _ = env.step(KEY, jax.tree.map(jnp.asarray, state), action)
        _, expected_reward, *_ = reference.step(action)
        assert reward == pytest.approx(expected_reward, abs=1e-3)
    assert jaxpg.Problem(env, jaxpg.policies.mlp(env, ())).explain().startswith("kernel")


@pytest.mark.matrix("Hopper-v5")
@pytest.mark.parametrize("name", TASKS)
def test_non_default_keywords_match_gymnasium(name):
    defaults = jaxpg.envs.make(name).settings
    settings = {key: value for key, value in NON_DEFAULT_SETTINGS.items() if key in defaults}
    recording = record_transitions(name, make_random_actor(), 600, **settings)
    assert_matches_in_float32(jaxpg.envs.make(name, **settings), recording)


@pytest.mark.parametrize("name", TASKS)
def test_keyword_names_and_defaults_match_gymnasium(name):
    signature = inspect.signature(type(gymnasium.make(name).unwrapped))
    expected = {key: parameter.default for key, parameter in signature.parameters.items()}
    del expected["kwargs"], expected["default_camera_config"]
    assert jaxpg.envs.make(name).settings == expected | dict.fromkeys(PHYSICS_SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_trained_policy_steps_and_returns_match_gymnasium(name):
    env = jaxpg.envs.make(name)
    algo = jaxpg.default_algorithm(env)
    agent = jaxpg.run(algo, 1, steps=200_000, evaluations=0, progress=False).agent()
    assert_matches_in_float32(env, record_transitions(name, make_agent_actor(agent), 600))
    assert jaxpg.compare_with_gymnasium(env, agent, 30).agree
