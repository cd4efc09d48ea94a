"""An agent acts as its policy did in training, on single observations and on batches."""

from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import jaxpg
from tests.helpers import oracle, tasks

KEY = jax.random.key(0)


def make_agent_without_env(env, policy):
    return jaxpg.Agent(policy, policy.init(KEY), jaxpg.check(env).obs)


def test_batched_actions_equal_single_actions():
    network = linen.Dense(5)
    policy = jaxpg.policies.categorical(lambda key: network.init(key, jnp.zeros(4)), network.apply)
    agent = make_agent_without_env(tasks.make_constant_env(jnp.zeros(4), jaxpg.Discrete(5)), policy)
    obs = np.random.default_rng(0).normal(size=(2, 6, 4))
    expected = [[agent.act(single_obs.tolist()) for single_obs in row] for row in obs]
    assert len(np.unique(expected)) > 2
    np.testing.assert_array_equal(agent.act(obs), expected)
    keys = oracle.make_keys(6)
    np.testing.assert_array_equal(agent.act(obs[0], keys), list(map(agent.act, obs[0], keys)))
    assert len(np.unique(agent.act(np.zeros((200, 4)), jax.random.PRNGKey(0)))) == 5
    with pytest.raises(ValueError, match="keys of the batch's shape"):
        agent.act(obs, keys)
    with pytest.raises(ValueError, match="one vector for one observation"):
        policy.act(agent.params, obs[0])


@pytest.mark.parametrize("make_policy", [jaxpg.policies.mlp, jaxpg.policies.recurrent])
def test_actions_are_clipped_as_in_training(make_policy):
    bounded = jaxpg.Continuous((2,), low=[-0.4, 0.7], high=[0.4, np.inf])
    action_space = {
        "bounded": bounded,
        "discrete": jaxpg.Discrete(3),
        "unclipped": jaxpg.Continuous((), low=-1, high=1, clip=False),
    }
    env = tasks.make_constant_env(jnp.zeros(2), action_space)
    policy, obs = make_policy(env, std=5.0), np.zeros((64, 2))
    agent_without_env = make_agent_without_env(env, policy)
    agent = jaxpg.Agent(policy, agent_without_env.params, agent_without_env.obs_shapes, env)
    actual, _ = jax.device_get(agent.step(None, obs, KEY))
    sampled, _ = jax.device_get(agent_without_env.step(None, obs, KEY))
    assert (bounded.low <= actual["bounded"]).all() and (actual["bounded"] <= bounded.high).all()
    expected = sampled | {"bounded": np.clip(sampled["bounded"], bounded.low, bounded.high)}
    chex.assert_trees_all_close(actual, expected)
    assert np.abs(sampled["bounded"][:, 0]).max() > 1 and np.abs(actual["unclipped"]).max() > 1


def test_actions_for_integer_box_are_rounded():
    class Box:
        shape, low, high, dtype = (1,), 0, 3, jnp.int32

    gymnax_env = SimpleNamespace(
        action_space=lambda _: Box(),
        reset=lambda *_: (0.0, 0),
        step=lambda key, state, action, _: (0.0, state, action[0], False, {}),
    )
    env = jaxpg.envs.from_gymnax(gymnax_env, (), horizon=2)
    policy = jaxpg.policies.mlp(env, (), std=3.0)
    agent = jaxpg.Agent(policy, policy.init(KEY), jaxpg.check(env).obs, env)
    assert np.unique(agent.act(np.zeros(200), KEY)).tolist() == [0, 1, 2, 3]


def test_pixels_are_cast_losslessly_or_rejected():
    image = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    env = tasks.make_constant_env({"image": image}, jaxpg.Continuous((2,)))
    agent = make_agent_without_env(env, jaxpg.policies.mlp(env, (8,)))
    for act in (agent.act, lambda obs: agent.policy.act(agent.params, obs)):
        expected = act({"image": image})
        for dtype in (np.int64, np.float32):
            np.testing.assert_array_equal(act({"image": image.astype(dtype)}), expected)
        for invalid_image in (image / 255, image.astype(int) + 2**32, -image.astype(int)):
            with pytest.raises(TypeError, match="observations are uint8"):
                act({"image": invalid_image})
        for invalid_obs in ({"image": image.transpose(2, 0, 1)}, {"image": image.ravel()}, image):
            with pytest.raises(ValueError, match=r"uint8\[4, 5, 3\]"):
                act(invalid_obs)
    with pytest.raises(TypeError, match="observations are uint8"):
        jax.jit(agent.act)({"image": image.astype(np.int32)})


def test_agent_keeps_trained_network_after_closure_variable_changes(tmp_path):
    env = jaxpg.envs.make("LQR-exact", horizon=3)
    config = SimpleNamespace()

    def make_policy(activation, std):
        return jaxpg.policies.mlp(env, (4,), std, activation=activation)

    def make_algorithm(std):
        policy = make_policy(lambda x: config.activation(x), std)
        return jaxpg.gpomdp(jaxpg.Problem(env, policy), optax.sgd(0.01), 2)

    config.activation = jnp.tanh
    tanh_runs = jaxpg.sweep(make_algorithm, {"std": [0.5, 2.0]}, 1, 4, 0, progress=False)
    config.activation = jax.nn.relu
    jaxpg.sweep(make_algorithm, {"std": [0.5, 2.0]}, 1, 4, 0, progress=False)

    agent, obs = tanh_runs.agent(std=2.0), jnp.array([1.0, -2.0])
    expected = make_policy(jnp.tanh, 2.0).act(agent.params, obs, KEY)
    relu_action = make_policy(jax.nn.relu, 2.0).act(agent.params, obs, KEY)
    chex.assert_trees_all_close(agent.act(obs, KEY), expected, rtol=1e-5)
    assert np.abs(expected - relu_action) > 0.01
    agent.save(tmp_path)
    assert jaxpg.Agent.load(tmp_path, env, make_policy(jnp.tanh, 2.0))
