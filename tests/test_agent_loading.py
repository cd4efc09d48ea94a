"""A saved agent's built-in policy is rebuilt from its settings, and verified by its outputs."""

import dataclasses
import inspect
import json
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import policies
from jaxpg.algorithms import default
from jaxpg.algorithms.actor_critic import presets
from tests.helpers import tasks

KEY = jax.random.key(0)
DATA_DIRECTORY = Path(__file__).parent / "data"
BOUNDED_SPACE = jaxpg.Continuous((2,), scale=3.0, low=[-0.4, 0.7], high=[0.4, np.inf])
COMPOSITE_SPACE = {
    "move": (BOUNDED_SPACE, jaxpg.Continuous((), low=0, high=3, integer=True)),
    "select": [jaxpg.Discrete(3), jaxpg.MultiDiscrete((2, 4))],
}
COMPOSITE_OBS = OrderedDict(pixels=np.ones((2, 2), np.uint8), flags={7: (True, None, [0.5])})


class NamedObservation(NamedTuple):
    position: np.ndarray


def make_env(obs=np.float32([0.5, -1.0]), action_space=BOUNDED_SPACE):  # noqa: B008
    return tasks.make_constant_env(obs, action_space)


def get_default_policy(env, method="default", **settings):
    return jaxpg.default_algorithm(env, method, **settings).problem.policy


def save_agent(directory, env, policy):
    """Save and return an agent whose params all differ from the initial ones."""
    generator = np.random.default_rng(0)
    shapes = jaxpg.check(env, policy)
    params = jax.tree.map(lambda x: np.float32(generator.uniform(0.1, 1, x.shape)), shapes.params)
    agent = jaxpg.Agent(policy, params, shapes.obs, env)
    agent.save(directory)
    return agent


def assert_same_actions(actual_agent, expected_agent):
    """Compare 32 sampled actions, enough of which are clipped, and the next memory."""
    obs = jax.tree.map(lambda x: np.ones((32, *x.shape), x.dtype), expected_agent.obs_shapes)
    actual, expected = actual_agent.step(None, obs, KEY), expected_agent.step(None, obs, KEY)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5)


def edit_description(directory, edit):
    """Apply `edit` in place to the saved description of the policy."""
    (path,) = directory.glob("checkpoint-*/meta.json")
    meta = json.loads(path.read_text(), parse_constant=pytest.fail)  # Infinity is not JSON.
    edit(meta["policy"])
    path.write_text(json.dumps(meta))


def retune_defaults(monkeypatch, **retuned_settings):
    """Make `default_algorithm` pass other settings to its networks, as a later release might."""

    def replace_arguments(constructor):
        def build_retuned_policy(*args, **kwargs):
            arguments = inspect.signature(constructor).bind(*args, **kwargs).arguments
            return constructor(**arguments | retuned_settings)

        return build_retuned_policy

    for module, name in (presets, "build_actor_critic_policy"), (default, "build_episodic_policy"):
        monkeypatch.setattr(module, name, replace_arguments(getattr(module, name)))


POLICY_FACTORIES = {
    "mlp": lambda env: policies.mlp(env, [3], 2.0, activation=jax.nn.relu),
    "linear": lambda env: policies.mlp(env, (), 2.0, True, normalize=True),
    "recurrent": lambda env: policies.recurrent(env, 3, normalize=True),
    "normalized": lambda env: policies.normalized(env, policies.recurrent(env, 3, learn_std=True)),
    "default": get_default_policy,
    "trpo": lambda env: get_default_policy(env, "trpo", hidden=(3,)),
    "gpomdp": lambda env: get_default_policy(env, "gpomdp"),
}
ENV_FACTORIES = {
    "continuous": make_env,
    "discrete": lambda: make_env(action_space=jaxpg.Discrete(3)),
    "composite": lambda: make_env(COMPOSITE_OBS, COMPOSITE_SPACE),
}


@pytest.mark.matrix
@pytest.mark.parametrize("env_name", ENV_FACTORIES)
@pytest.mark.parametrize("policy_name", POLICY_FACTORIES)
def test_built_in_policy_loads_without_env_or_policy(tmp_path, policy_name, env_name):
    env = ENV_FACTORIES[env_name]()
    saved = save_agent(tmp_path / "first", env, POLICY_FACTORIES[policy_name](env))
    loaded = jaxpg.Agent.load(tmp_path / "first")
    assert_same_actions(loaded, saved)
    with pytest.raises(ValueError, match=r"no environment: use Agent\.load\(directory, env\)"):
        loaded.episode(KEY)

    loaded.save(tmp_path / "second")
    first, second = (path.read_text() for path in tmp_path.glob("*/checkpoint-*/meta.json"))
    assert first == second


def test_description_has_all_settings_and_spaces(tmp_path):
    env, hidden, std = make_env(), [3], np.array([0.5, 2.0])
    policy = policies.mlp(env, hidden, std.copy())
    hidden.append(5)  # The description must not follow this.
    agent = save_agent(tmp_path, env, policy)
    expected = {
        "constructor": "policies.mlp",
        "settings": {
            "hidden": [3],
            "std": [0.5, 2.0],
            "learn_std": False,
            "activation": {"activation": "layers.tanh"},
            "output_scale": 1.0,
            "normalize": False,
        },
        "default_call": None,
        "action_space": {
            "type": "Continuous",
            "shape": [2],
            "scale": [3.0, 3.0],
            "low": [-0.4, 0.7],
            "high": [0.4, "inf"],
            "clip": True,
            "integer": False,
        },
        "observation": {"type": "array", "shape": [2], "dtype": "float32"},
    }
    descriptions = []
    edit_description(tmp_path, descriptions.append)
    assert descriptions == [expected]
    chex.assert_trees_all_equal(jaxpg.Agent.load(tmp_path).params, agent.params)


@pytest.mark.slow
def test_sweep_cell_is_saved_with_its_own_std_and_bounds(tmp_path):
    def make_algorithm(std, bound):
        env = make_env(action_space=jaxpg.Continuous((2,), low=-bound, high=bound))
        policy = policies.normalized(env, policies.mlp(env, (), std))
        return jaxpg.gpomdp(jaxpg.Problem(env, policy), optax.sgd(0.01), 2)

    grid = {"std": [0.5, 2.0], "bound": [0.25, 1.0]}
    agent = jaxpg.sweep(make_algorithm, grid, 1, 12, 0, progress=False).agent(std=2.0, bound=1.0)
    agent.save(tmp_path)
    loaded = jaxpg.Agent.load(tmp_path)
    assert_same_actions(loaded, agent)
    assert np.abs(loaded.act(np.zeros((32, 2)), KEY)).max() == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["default", "gpomdp"])
def test_trained_default_loads_after_retuning(tmp_path, monkeypatch, method):
    env = jaxpg.envs.make("LQR-exact", horizon=4)
    algorithm = jaxpg.default_algorithm(env, method)
    agent = jaxpg.run(algorithm, 1, steps=400, evaluations=0, progress=False).agent()
    agent.save(tmp_path)
    retune_defaults(monkeypatch, hidden=(5,), std=0.3)
    assert_same_actions(jaxpg.Agent.load(tmp_path), agent)
    loaded = jaxpg.Agent.load(tmp_path, env, get_default_policy(env, method))
    chex.assert_trees_all_close(loaded.episode(KEY), agent.episode(KEY), rtol=1e-4, atol=1e-6)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("method", "retuned_settings"),
    [
        ("default", {"std": 0.3}),
        ("default", {"hidden": (5,)}),
        ("ppo", {"std_rate": 0.5}),
        ("gpomdp", {"input_gain": 1.0}),
        ("gpomdp", {"hidden": (5,)}),
    ],
    ids=str,
)
def test_retuned_default_policy_is_replaced_by_saved_one(
    tmp_path, monkeypatch, method, retuned_settings
):
    env = make_env()
    saved = save_agent(tmp_path, env, get_default_policy(env, method))
    retune_defaults(monkeypatch, **retuned_settings)
    retuned_policy = get_default_policy(env, method)
    assert_same_actions(jaxpg.Agent.load(tmp_path, env, retuned_policy), saved)
    with pytest.raises(ValueError, match=r"policy outputs differ|is for a network with"):
        jaxpg.Agent.load(tmp_path, env, dataclasses.replace(retuned_policy))  # It has no spec.


@pytest.mark.slow
def test_different_policy_or_bounds_are_rejected_for_default_agent(tmp_path):
    env = make_env()
    save_agent(tmp_path, env, get_default_policy(env, hidden=(3,)))
    assert jaxpg.Agent.load(tmp_path, env, get_default_policy(env, hidden=[3]))
    for policy in (get_default_policy(env), get_default_policy(env, hidden=(4,))):
        with pytest.raises(ValueError, match="is for a network with"):
            jaxpg.Agent.load(tmp_path, env, policy)

    same_layout_policy = policies.mlp(env, (3,), learn_std=True, normalize=True)
    wider_env = make_env(action_space=jaxpg.Continuous((2,), low=-5, high=5))
    for arguments in [
        (env, same_layout_policy),
        (env, get_default_policy(env, "ppo", hidden=(3,))),
        (wider_env, get_default_policy(wider_env, hidden=(3,))),
        (wider_env,),
    ]:
        with pytest.raises(ValueError, match="policy outputs differ"):
            jaxpg.Agent.load(tmp_path, *arguments)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "make_policy",
    [
        lambda env: policies.mlp(env, (3,), activation=lambda x: x * x),
        lambda env: policies.gaussian(lambda key: jnp.ones(2), jnp.multiply),
        lambda env: policies.normalized(env, policies.gaussian(lambda key: 1.0, jnp.multiply)),
        lambda env: dataclasses.replace(policies.mlp(env, (3,))),
    ],
    ids=["activation", "network", "normalized network", "replaced"],
)
def test_custom_policy_must_be_passed(tmp_path, make_policy):
    env = make_env()
    save_agent(tmp_path, env, make_policy(env))
    with pytest.raises(ValueError, match=r"custom network or activation.*pass the policy"):
        jaxpg.Agent.load(tmp_path)
    with pytest.raises(ValueError, match="policy needs env too"):
        jaxpg.Agent.load(tmp_path, policy=make_policy(env))
    assert jaxpg.Agent.load(tmp_path, env, make_policy(env))


@pytest.mark.slow
def test_custom_observation_node_needs_env(tmp_path):
    env = make_env(NamedObservation(np.zeros(2, np.float32)))
    saved = save_agent(tmp_path, env, policies.mlp(env, ()))
    with pytest.raises(ValueError, match=r"custom pytree node.*Agent\.load\(directory, env\)"):
        jaxpg.Agent.load(tmp_path)
    assert_same_actions(jaxpg.Agent.load(tmp_path, env), saved)


@pytest.mark.slow
def test_agent_saved_without_env_is_clipped_to_bounds_of_its_policy(tmp_path):
    env = make_env()
    expected = save_agent(tmp_path / "with env", env, policies.mlp(env, (), 5.0))
    dataclasses.replace(expected, env=None).save(tmp_path / "without env")
    assert_same_actions(jaxpg.Agent.load(tmp_path / "without env"), expected)


def test_older_format_needs_policy():
    with pytest.raises(ValueError, match=r"saved before format 6.*pass the policy"):
        jaxpg.Agent.load(DATA_DIRECTORY / "format-2-agent")


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("changed_settings", "message"),
    [
        ({"std": 2.0}, "policy outputs differ"),
        ({"activation": {"activation": "math.sin"}}, r"unknown activation 'math\.sin'.*upgrade"),
        ({"dropout": 0.5}, r"dropout.*upgrade jaxpg"),
    ],
)
def test_changed_or_unknown_setting_is_rejected(tmp_path, changed_settings, message):
    env = make_env()
    save_agent(tmp_path, env, policies.mlp(env, (3,)))
    edit_description(tmp_path, lambda description: description["settings"].update(changed_settings))
    with pytest.raises(ValueError, match=message):
        jaxpg.Agent.load(tmp_path)
