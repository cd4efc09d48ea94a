"""`ppo(reward_transform=)`, and the bonus for novelty."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg.algorithms.actor_critic.reward_transforms import add_novelty
from jaxpg.networks import normalization
from jaxpg.rollout.trajectories import Trajectories
from jaxpg.storage.fingerprint import compute_fingerprint
from tests.helpers.actor_critic import make_small_problem


def make_algo(reward_transform):
    """Return PPO on a bandit whose reward is the action."""
    env = jaxpg.Env(lambda _: (0, 0.0), lambda _, s, a: (s, 0.0, a, True), 1, jaxpg.Continuous(()))
    policy = jaxpg.policies.gaussian(lambda _: jnp.zeros(()), lambda mean, _: mean, std=0.1)
    problem = make_small_problem(env, policy)
    return jaxpg.ppo(problem, optax.sgd(0.01), 8, 4, epochs=1, reward_transform=reward_transform)


@pytest.mark.slow
def test_novelty_scales_with_rewards_and_decays():
    statistics, obs = normalization.init_statistics((1,)), jnp.array([[0.0], [0.0], [3.0], [-3.0]])
    constant = Trajectories(obs=obs, reward=jnp.full((4, 1), -2.0), lengths=jnp.array([4]))
    expected = -2 + 0.2 * np.array([-1, -1, 1, 1]) / 2**0.5
    np.testing.assert_allclose(add_novelty(constant, statistics, 0.1)[:, 0], expected, rtol=1e-4)

    ramp = jnp.arange(9.0)[:, None]
    correlated = Trajectories(obs=ramp, reward=ramp, lengths=jnp.array([9]))
    np.testing.assert_allclose(add_novelty(correlated, statistics, 0.1), ramp, rtol=1e-6)

    late_statistics = statistics | {"count": jnp.float32(2e6), "variance": jnp.ones(1)}
    np.testing.assert_allclose(add_novelty(constant, late_statistics, 0.1), -2, rtol=1e-6)


@pytest.mark.slow
def test_policy_learns_from_transformed_rewards_and_reports_original_returns():
    algo = make_algo(lambda segments, memory: -segments.reward)
    state, history = jaxpg.train(algo, jax.random.key(0), steps=640)
    assert state.params < -0.5 and history.mean_return[-1] < -0.4


@pytest.mark.slow
def test_edit_of_custom_transform_changes_only_its_hash():
    def compute_hashes(scale):
        algo = make_algo(lambda segments, memory: scale * segments.reward)
        return compute_fingerprint(lambda: algo, ()).hashes

    old, new = compute_hashes(1.0), compute_hashes(2.0)
    assert [key for key in old if old[key] != new[key]] == ["reward_transform"]


@pytest.mark.slow
def test_resume_rejects_changed_or_removed_novelty(tmp_path):
    def run(reward_transform):
        jaxpg.run(make_algo(reward_transform), 1, steps=32, evaluations=0, out=tmp_path)

    run(jaxpg.parts.novelty(1.5))
    with pytest.raises(ValueError, match=r"novelty_bonus was 1\.5 and is now 1\.0"):
        run(jaxpg.parts.novelty(1.0))
    with pytest.raises(ValueError, match="reward_transform was novelty and is now None"):
        run(None)
