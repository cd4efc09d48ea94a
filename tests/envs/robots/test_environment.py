"""The robots under jaxpg's interfaces: kernels, sweeps, files and invalid settings."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg.envs import robots
from jaxpg.envs.robots.xml_files import resolve_xml_path

KEY = jax.random.key(0)
KERNEL_CALL = "@jaxpg_"  # the prefix of a kernel's custom call in StableHLO


@pytest.fixture(scope="module")
def hopper():
    return jaxpg.envs.make("Hopper-v5", 40)


def test_obs_and_reward_stay_accurate_far_from_origin(hopper):
    state, _ = hopper.reset(KEY)
    state = state._replace(qvel=state.qvel.at[0].set(0.1))

    def step_from_position(x):
        moved_state = state._replace(qpos=state.qpos.at[0].set(x))
        _, obs, reward, _ = hopper.step(KEY, moved_state, jnp.ones(3))
        return obs, reward

    chex.assert_trees_all_close(step_from_position(0), step_from_position(5e3), rtol=1e-6)


def test_step_is_independent_of_warm_start_and_of_other_batch_elements(hopper):
    (state, _), action = hopper.reset(KEY), jnp.ones(3)
    state = state._replace(qpos=state.qpos.at[1].add(-0.06))  # into contact with the floor
    states = jax.tree.map(
        lambda *leaves: jnp.stack(leaves),
        state._replace(qacc=jnp.full(6, 1e4)),
        state._replace(qacc=jnp.full(6, jnp.nan)),
        state._replace(qvel=state.qvel * jnp.nan),
    )
    _, obs, _, terminated = jax.vmap(hopper.step, (None, 0, None))(KEY, states, action)
    _, expected_obs, _, _ = hopper.step(KEY, state, action)
    np.testing.assert_allclose(obs[:2], [expected_obs] * 2, 1e-5, 1e-6)
    assert terminated.tolist() == [False, False, True]


def test_physics_is_a_kernel_inside_xla_rollouts_unless_plan_is_plain(hopper):
    policy = jaxpg.policies.mlp(hopper, (600, 600))  # too large for a rollout kernel
    default_problem = jaxpg.Problem(hopper, policy)
    assert default_problem.explain().startswith("XLA")

    def lower_evaluation(problem):
        return jax.jit(lambda key: problem.evaluate(key, policy.init(key), 4)).lower(KEY).as_text()

    plain_hlo = lower_evaluation(jaxpg.Problem(hopper, policy, plan=jaxpg.PLAIN))
    # Only the physics has a cosine.
    assert KERNEL_CALL not in plain_hlo and "stablehlo.cosine" in plain_hlo
    assert "stablehlo.cosine" not in lower_evaluation(default_problem)


def test_step_is_a_kernel_only_on_cpu_and_not_when_exported(hopper):
    step = jax.jit(jax.vmap(hopper.step, (None, None, 0)))
    (state, _), actions = hopper.reset(KEY), jnp.zeros((5, 3))
    assert KERNEL_CALL in step.lower(KEY, state, actions).as_text()
    for platform in ("cpu", "cuda", "tpu"):
        hlo = step.trace(KEY, state, actions).lower(lowering_platforms=(platform,)).as_text()
        assert (KERNEL_CALL in hlo) == (platform == "cpu")
    exported = jax.export.export(jax.jit(lambda actions: step(KEY, state, actions)[1]))(actions)
    assert KERNEL_CALL not in exported.mlir_module()


def test_kernel_that_refills_lanes_samples_same_batch_as_plain_plan():
    env = jaxpg.envs.make("InvertedPendulum-v5", 25)
    policy = jaxpg.policies.mlp(env, (), std=0.3)
    actual, expected = (
        jaxpg.Problem(env, policy, plan=plan).sample(KEY, policy.init(KEY), 83)
        for plan in (None, jaxpg.PLAIN)
    )
    assert expected.lengths.min() < 10 and expected.lengths.max() == 25
    chex.assert_trees_all_close(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_sweep_over_physics_settings_matches_single_run():
    def make_algo(gravity, mass):
        env = jaxpg.envs.make("InvertedPendulum-v5", 50, gravity=gravity, mass_scale={"cart": mass})
        problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (), std=0.2))
        return jaxpg.gpomdp(problem, optax.sgd(0.0), 32)

    grid = {"gravity": [2.0, 20.0], "mass": [0.5, 8.0]}
    runs = jaxpg.sweep(make_algo, grid, 1, 32, 0, progress=False)
    assert runs.curves.train_return.nunique() == 4
    _, history = jaxpg.train(make_algo(2.0, 8.0), KEY, 32)
    actual = runs.select(gravity=2.0, mass=8.0).curves.train_return
    np.testing.assert_allclose(actual, history.mean_return[0], 1e-2)


def test_custom_xml_file_loads_without_warnings_or_log_file(tmp_path, capfd):
    xml, xml_path = resolve_xml_path("half_cheetah.xml").read_text(), tmp_path / "my chéetah.xml"
    xml_path.write_text(xml.replace('settotalmass="14"', 'settotalmass="20"'))
    assert robots.read_model(xml_path.name).body_mass.sum() == pytest.approx(20)
    jaxpg.check(jaxpg.envs.make("halfcheetah_v5", xml_file=xml_path))
    assert len(list(tmp_path.iterdir())) == 1 and capfd.readouterr() == ("", "")


def test_gymnasium_env_is_created_without_warnings_or_log_file(tmp_path, capfd):
    robots.make_gymnasium_env(jaxpg.envs.make("HalfCheetah-v5"))
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Hopper-v4", {}, "use Hopper-v5"),
        ("humanoid_standup-v2", {}, "use HumanoidStandup-v5"),
        ("Walker2d", {}, "use Walker2d-v5"),
        ("Pusher-v5", {}, "cylinders"),
        ("Hopper-v5", {"ctrl_cost": 1}, "no parameter 'ctrl_cost'.*ctrl_cost_weight"),
        ("Hopper-v5", {"ctrl_cost_weight": "big"}, "ctrl_cost_weight must be a number"),
        ("Hopper-v5", {"healthy_z_range": 0.7}, "healthy_z_range must have the shape"),
        ("Hopper-v5", {"terminate_when_unhealthy": "no"}, "True or False"),
        ("Hopper-v5", {"frame_skip": 0}, "frame_skip must be at least 1"),
        ("Hopper-v5", {"xml_file": "missing.xml"}, "'missing.xml' does not exist"),
        ("Ant-v5", {"main_body": "tors"}, "did you mean torso"),
        ("Ant-v5", {"main_body": 99}, "main_body must be .*99"),
        ("Ant-v5", {"xml_file": "pusher_v5.xml"}, "cylinder"),
    ],
)
def test_make_rejects_invalid_name_or_setting(name, settings, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        jaxpg.envs.make(name, **settings)
