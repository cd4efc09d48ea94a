"""`Agent.episode`, which supplies the states that are rendered."""

import chex
import jax
import numpy as np
import optax
import pytest

import jaxpg
from tests.helpers.linear_policies import make_untrained_agent

KEY = jax.random.key(0)


def test_episode_matches_first_sampled_trajectory():
    agent = make_untrained_agent("Cartpole-rllab", 100)
    episode = agent.episode(KEY)
    batch = jaxpg.Problem(agent.env, agent.policy).sample(KEY, agent.params, 1)
    length = int(batch.lengths[0])
    assert length < 100 and len(episode.states.x) == length + 1
    actual = episode.observations[:-1], episode.actions, episode.rewards
    expected = tuple(field[:length, 0] for field in (batch.obs, batch.action, batch.reward))
    chex.assert_trees_all_close(actual, expected, atol=1e-4)
    np.testing.assert_array_equal(episode.states.x[1:], episode.observations[1:, 0])


def test_agent_from_sweep_uses_environment_of_its_cell():
    def make_algo(power):
        env = jaxpg.envs.make("MountainCar-rllab", 3, power=power * power_factor)
        return jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env, ())), optax.sgd(0.0), 2)

    power_factor = 1
    runs = jaxpg.sweep(make_algo, {"power": [0.001, 0.02]}, 1, 2, 0, progress=False)
    problem = make_algo(0.02).problem
    power_factor = 0  # A later change of the closure must not affect the agent.
    agent = runs.agent(power=0.02)
    assert agent.env.settings["power"] == pytest.approx(0.02)
    expected = problem.sample(KEY, agent.params, 1).obs[:, 0]
    np.testing.assert_allclose(agent.episode(KEY).observations[:-1], expected, atol=1e-6)
