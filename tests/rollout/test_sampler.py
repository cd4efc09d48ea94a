"""What episodes and segments record, and their random draws."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxpg
from jaxpg.execution.backend import Backend
from jaxpg.networks.distributions import Gaussian
from jaxpg.rollout.sampler import RolloutSampler
from tests.helpers.linear_task import PARAMS, assert_close, make_linear_problem

KEY = jax.random.PRNGKey(0)
FIELDS = ("obs", "action", "memory", "next_obs", "terminated", "truncated", "info")


def make_sampler(plan):
    """Each reset draws a limit from 2 to 6. 2 terminates, 3 truncates, and the horizon is 4.

    The observation is the episode's step. The memory doubles at each step, and is the action and
    the reward.
    """

    def reset(key):
        return (0, jax.random.randint(key, (), 2, 7)), 0.0

    def step(key, state, action):
        time, limit = state[0] + 1, state[1]
        terminated, truncated = (time == limit) & (time == 2), (time == limit) & (time == 3)
        info = {"limit": limit, "image": jnp.zeros((2, 2))}
        return (time, limit), time, action, terminated, truncated, info

    def step_policy(params, memory, obs):
        return Gaussian(memory, jnp.asarray(1e-6)), 2 * memory

    env = jaxpg.Env(reset, step, 4, jaxpg.Continuous(()))
    policy = jaxpg.policies.gaussian(lambda _: jnp.zeros(()), lambda mean, _: mean)
    sampler = RolloutSampler.create(env, policy, jaxpg.check(env, policy), Backend(plan))
    step_function = sampler.step_function._replace(
        step_policy=step_policy, initial_memory=jnp.ones(()), fields=FIELDS
    )
    return sampler._replace(step_function=step_function)


def assert_steps_are_consistent(trajectories, mask):
    time, limit = trajectories.obs[mask], trajectories.info["limit"][mask]
    assert_close(trajectories.memory[mask], 2**time)
    assert_close(trajectories.reward[mask], 2**time)
    np.testing.assert_array_equal(trajectories.next_obs[mask], time + 1)
    np.testing.assert_array_equal(trajectories.terminated[mask], (limit == 2) & (time == 1))
    is_truncated = ((limit == 3) & (time == 2)) | (time == 3)
    np.testing.assert_array_equal(trajectories.truncated[mask], is_truncated)


@pytest.mark.parametrize("plan", [jaxpg.CPU, jaxpg.ACCELERATOR, jaxpg.CUDA, jaxpg.PLAIN])
def test_episodes_record_memory_ends_final_observations_and_info(plan):
    sample = partial(make_sampler(plan).sample_episodes, consume=lambda episodes: episodes)
    episodes = jax.jit(sample)(KEY, (), jnp.arange(20), jnp.ones(20, bool))
    assert_steps_are_consistent(episodes, episodes.alive)
    np.testing.assert_array_equal(episodes.lengths, np.minimum(episodes.info["limit"][0], 4))
    assert set(episodes.lengths.tolist()) == {2, 3, 4} and list(episodes.info) == ["limit"]


@pytest.mark.matrix
@pytest.mark.parametrize("plan", [jaxpg.CPU, jaxpg.ACCELERATOR, jaxpg.PLAIN])
def test_recorded_episode_has_the_states_before_and_after_each_step(plan):
    episode = jax.device_get(jax.jit(make_sampler(plan).record_episode)(KEY, ()))
    length, (times, limits), observations, actions, rewards = episode
    assert length == min(limits[0], 4) and (len(times), len(actions)) == (5, 4)
    np.testing.assert_array_equal(
        [x[: length + 1] for x in (times, observations)], [range(length + 1)] * 2
    )
    assert_close(rewards[:length], 2 ** np.arange(length))


def test_segments_reset_at_each_end_and_continue_across_calls():
    def sample_two_segments(plan):
        sampler = make_sampler(plan)
        first, states = sampler.sample_segments(KEY, (), sampler.start_segments(KEY, 6), 19)
        second, _ = sampler.sample_segments(jax.random.PRNGKey(1), (), states, 19)
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), first, second)

    segments, expected = (
        jax.jit(partial(sample_two_segments, plan))() for plan in (jaxpg.CPU, jaxpg.PLAIN)
    )
    chex.assert_trees_all_close(segments, expected, rtol=1e-5)
    assert_steps_are_consistent(segments, ...)
    has_ended = segments.terminated | segments.truncated
    np.testing.assert_array_equal(segments.obs[1:], np.where(has_ended, 0, segments.next_obs)[:-1])
    assert segments.obs[19].any() and len(np.unique(segments.info["limit"][:, 0])) > 2


def test_action_noise_is_normal_and_independent_of_the_environment():
    def step(key, state, action):
        return state, jax.random.normal(key, (2,)), 0, False

    env = jaxpg.Env(lambda key: (0, jax.random.normal(key, (2,))), step, 5, jaxpg.Continuous((2,)))
    policy = jaxpg.policies.gaussian(lambda _: jnp.zeros(2), lambda mean, _: mean)
    batch = jaxpg.Problem(env, policy).sample(jax.random.key(0), jnp.zeros(2), 4000)
    draws = np.concatenate([batch.obs, batch.action], -1).swapaxes(1, 2).reshape(20, -1)
    assert stats.kstest(np.ravel(batch.action), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(draws) - np.eye(20)).max() < 4.5 / np.sqrt(4000)


def test_rollouts_have_forward_derivatives():
    """x starts at 0 and grows by `speed` for 4 steps, so the sum of x is 10 · speed."""

    def compute_mean_return(speed):
        def step(key, x, action):
            return x + speed, x, jnp.sum(x + speed) / 2, False

        env = jaxpg.Env(lambda key: (jnp.zeros(2),) * 2, step, 4, jaxpg.Continuous(()))
        return make_linear_problem(env).evaluate(jax.random.key(0), PARAMS, 3).returns.mean()

    assert (compute_mean_return(2.0), jax.jacfwd(compute_mean_return)(2.0)) == (20, 10)
    assert jax.grad(lambda x: x * jax.lax.stop_gradient(compute_mean_return(x)))(2.0) == 20
