"""The settings of `default_algorithm`."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxpg

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize(("batch_size", "expected"), [(16, 32), (511, 1024), (512, 16), (4096, 16)])
def test_optimizer_steps_per_update_follow_batch_size(batch_size, expected):
    algo = jaxpg.default_algorithm(jaxpg.envs.make("Cartpole-rllab"), batch_size=batch_size)
    parts = algo.parts
    minibatch_count = round(batch_size * parts["segment_length"] / parts["minibatch_size"])
    assert parts["epochs"] * minibatch_count == expected
    assert algo.problem.critic.minibatch_size == parts["minibatch_size"]


def test_agent_loads_with_policy_of_any_batch_size(tmp_path):
    env, obs = jaxpg.envs.make("Cartpole-rllab"), np.full(4, 0.1, np.float32)
    small, large = (jaxpg.default_algorithm(env, batch_size=n).problem for n in (16, 1024))
    params = jax.tree.map(lambda x: x + 0.1, large.policy.init(jax.random.key(0)))
    saved = jaxpg.Agent(large.policy, params, large.shapes.obs, env)
    saved.save(tmp_path / "agent")
    loaded = jaxpg.Agent.load(tmp_path / "agent", env, small.policy)
    np.testing.assert_array_equal(*(x.act(obs, jax.random.key(1)) for x in (loaded, saved)))


def test_parts_rebuild_default_with_other_batch_size():
    small = jaxpg.default_algorithm(jaxpg.envs.make("LQR-exact"), hidden=(), novelty_bonus=0.5)
    large = jaxpg.ppo(small.problem, **dict(small.parts, batch_size=4096))
    assert large.parts == small.parts | {"batch_size": 4096}


@pytest.mark.slow
def test_default_does_not_bootstrap_at_short_horizon():
    """Only one step is rewarded, so the value of the next observation must not count."""

    def step(key, state, action):
        return state, 10.0 * action, -((action - 0.5) ** 2), False

    env = jaxpg.Env(lambda _: (0, 0.0), step, 1, jaxpg.Continuous(()))
    algo = jaxpg.default_algorithm(env, hidden=(4,))
    state, _ = jaxpg.train(algo, jax.random.key(0), 3000)
    assert algo.problem.policy.act(state.params, 0.0) == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("baseline", ["mean", None])
def test_baseline_without_critic_is_rejected_with_upgrade_step(baseline):
    with pytest.raises(ValueError, match="default needs a critic") as error:
        jaxpg.default_algorithm(jaxpg.envs.make("LQR-exact"), baseline=baseline)
    upgrade = f'default_algorithm(env, "gpomdp", batch_size=6, baseline={baseline!r})'
    assert upgrade in str(error.value)


@pytest.mark.slow
def test_upgrade_step_resumes_runs_of_former_gpomdp_default(tmp_path):
    directory = shutil.copytree(DATA / "format-2-default", tmp_path / "sample")
    env, stored = jaxpg.envs.make("Pendulum-v1", horizon=15), jaxpg.load(directory)

    def run(algo, out):
        return jaxpg.run(algo, 2, 80, 4, out=out, progress=False).curves["return"]

    with pytest.raises(ValueError, match=r'default_algorithm\(env, "gpomdp", batch_size=6\)'):
        run(jaxpg.default_algorithm(env, hidden=(4,)), directory)
    algo = jaxpg.default_algorithm(env, "gpomdp", batch_size=6, hidden=(4,), baseline="mean")
    assert 0 < stored.curves.trajectories.max() < 80
    np.testing.assert_allclose(run(algo, directory), run(algo, None), rtol=1e-3)
