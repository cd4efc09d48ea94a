"""The tasks in gymnax's registry: their settings, and their returns against gymnax's `step`."""

import dataclasses

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxpg
from jaxpg.envs import gymnax_tasks
from tests.helpers import oracle
from tests.helpers.gymnax_envs import EchoEnv

gymnax = pytest.importorskip("gymnax")
spaces = pytest.importorskip("gymnax.environments.spaces")

KEY = jax.random.PRNGKey(0)
# MNISTBandit needs a download.
TASK_IDS = [name for name in gymnax.registered_envs if name != "MNISTBandit-bsuite"]
QUICK_TASK_IDS = ["BernoulliBandit-misc", "Catch-bsuite", "Reacher-misc"]


def test_released_ids_match_gymnax_registry():
    assert set(gymnax_tasks.RELEASED_IDS) == set(gymnax.registered_envs) < set(jaxpg.envs.names())


def test_make_resolves_names_and_validates_parameters():
    assert jaxpg.envs.make("cartpole_V1").name == "CartPole-v1"
    assert jaxpg.envs.make("Breakout-MinAtar", use_minimal_action_set=False).action_space.n == 6
    with pytest.raises(ValueError, match="did you mean Pendulum-v1"):
        jaxpg.envs.make("Pendulum-v0")
    with pytest.raises(ValueError, match=r"no parameter 'gravty'.*gravity"):
        jaxpg.envs.make("CartPole-v1", gravty=5.0)
    with pytest.raises(ValueError, match="horizon must be at least 1"):
        jaxpg.envs.make("Pendulum-v1", horizon=0)


@pytest.mark.parametrize("settings", [{"masscart": 10.0}, {"masspole": 0.7, "length": 1.5}])
def test_cartpole_derived_fields_match_gymnasium(settings):
    env = jaxpg.envs.make("CartPole-v1", **settings)
    reference = gymnasium.make("CartPole-v1").unwrapped
    vars(reference).update(settings)
    reference.total_mass = reference.masscart + reference.masspole
    reference.polemass_length = reference.masspole * reference.length
    state, reference.state = env.reset(KEY)
    np.testing.assert_allclose(env.step(KEY, state, 1)[1], reference.step(1)[0], atol=1e-6)


@jax.numpy_rank_promotion("allow")  # gymnax relies on it.
def test_make_rejects_parameter_without_effect():
    with pytest.raises(ValueError, match=r"link_length_2=3\.0 would change nothing"):
        jaxpg.envs.make("Acrobot-v1", link_length_2=3.0)
    assert jaxpg.envs.make("Acrobot-v1", link_length_1=3.0, link_length_2=1.0)


def test_settings_are_passed_to_registered_factory(monkeypatch):
    monkeypatch.setattr(gymnax.registration, "_registry", dict(gymnax.registration._registry))
    monkeypatch.setattr(gymnax.registration, "registered_envs", [*gymnax.registered_envs])
    monkeypatch.setattr(gymnax, "registered_envs", gymnax.registration.registered_envs)
    gymnax.register("RequiredArgument-v0", lambda max_action: EchoEnv(0.0, max_action))
    gymnax.register("VariadicArguments-v0", lambda **kwargs: EchoEnv(**kwargs))
    assert jaxpg.envs.make("RequiredArgument-v0", max_action=3.0).action_space.high == 3
    env = jaxpg.envs.make("VariadicArguments-v0", high=4.0, max_steps_in_episode=6)
    assert (env.action_space.high, env.horizon) == (4, 6)


def test_resume_rejects_changed_factory_argument(tmp_path):
    def run_deep_sea(seed):
        env = jaxpg.envs.make("DeepSea-bsuite", size=3, action_mapping_key=jax.random.key(seed))
        algo = jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env, ())), optax.sgd(0.1), 2)
        return jaxpg.run(algo, 1, 4, 0, out=tmp_path, progress=False)

    assert run_deep_sea(1).settings["env.action_mapping_key"] == [0, 1]
    with pytest.raises(ValueError, match="action_mapping_key was"):
        run_deep_sea(2)


@pytest.mark.matrix
@pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types")  # from gymnax
@pytest.mark.parametrize("name", TASK_IDS)
@jax.numpy_rank_promotion("allow")
def test_task_runs_as_kernel_if_its_state_is_small(name):
    env = jaxpg.envs.make(name)
    rollout_line = jaxpg.Problem(env, jaxpg.policies.mlp(env)).explain().splitlines()[0]
    if name.endswith("MinAtar") or name in ("Snake-misc", "Pong-misc"):
        assert rollout_line.startswith("XLA")
        assert "size" in rollout_line or "operation" in rollout_line
    else:
        assert rollout_line.startswith("kernel")


def compute_gymnax_returns(name, policy, params, horizon, episode_count):
    """Return the returns `[episode_count]` of `policy`, from a loop over gymnax's `step`."""
    task, task_params = gymnax.make(name)
    action_space = task.action_space(task_params)

    def step(carry, key):
        obs, state, is_alive = carry
        action_key, step_key = jax.random.split(key)
        action = policy.act(params, obs, action_key)
        if isinstance(action_space, spaces.Box):
            action = jnp.clip(action, action_space.low, action_space.high)
        obs, state, reward, terminated, truncated, _ = task.step(
            step_key, state, action, task_params
        )
        is_done = jnp.logical_or(terminated, truncated).reshape(())
        return (obs, state, is_alive & ~is_done), reward * is_alive

    def run_episode(key):
        keys = jax.random.split(key, horizon + 1)
        _, rewards = jax.lax.scan(step, (*task.reset(keys[0], task_params), True), keys[1:])
        return rewards.sum()

    return jax.jit(jax.vmap(run_episode))(oracle.make_keys(episode_count))


@pytest.mark.matrix
@pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types")  # from gymnax
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK_TASK_IDS else pytest.mark.slow)
        for name in TASK_IDS
    ],
)
@jax.numpy_rank_promotion("allow")
def test_task_trains_and_returns_match_gymnax(name):
    env = jaxpg.envs.make(name)
    assert env.horizon == gymnax.make(name)[1].max_steps_in_episode
    env = dataclasses.replace(env, horizon=min(env.horizon, 60))
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (12,)))
    for recipe in (jaxpg.svrpg, jaxpg.hapg):
        state, history = jaxpg.train(recipe(problem, optax.adam(0.01), 6, 3, 2), KEY, 24, records=4)
        assert (state.trajectories, state.diverged) == (24, False)
        assert np.isfinite(history.gradient_norm).all()

    expected = compute_gymnax_returns(name, problem.policy, state.params, env.horizon, 128)
    actual = problem.evaluate(KEY, state.params, 128).returns
    assert stats.ks_2samp(np.round(expected, 3), np.round(actual, 3), method="asymp").pvalue > 0.001

    # Plans differ only in rounding, which chaotic dynamics need more than 12 steps to amplify.
    short_env = dataclasses.replace(env, horizon=min(env.horizon, 12))
    cpu_batch, plain_batch = (
        dataclasses.replace(problem, env=short_env, plan=plan).sample(KEY, state.params, 16)
        for plan in (jaxpg.CPU, jaxpg.PLAIN)
    )
    chex.assert_trees_all_close(cpu_batch, plain_batch, rtol=1e-3, atol=1e-4)
