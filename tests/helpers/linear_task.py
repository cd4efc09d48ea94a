"""A linear Gaussian policy on episodes of chosen lengths, and its estimate as a Python loop."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxpg

STD, DISCOUNT, PARAMS = 0.8, 0.95, np.float32([0.3, -0.2])


def make_drift_env(horizon, lengths):
    """Each reset draws the episode's length from `lengths`. A step after its end gives NaN."""

    def reset(key):
        length = jnp.array(lengths)[jax.random.randint(key, (), 0, len(lengths))]
        return (0.5, 0, length), jnp.array([0.5, length / 100])

    def step(key, state, action):
        x, time, length = state
        x = jnp.where(time < length, 0.5 * x + jnp.sin(action), jnp.nan)
        return (x, time + 1, length), jnp.array([x, length / 100]), 1 + x, time + 1 == length

    return jaxpg.Env(reset, step, horizon, jaxpg.Continuous(()))


def make_linear_problem(env, **options):
    policy = jaxpg.policies.gaussian(lambda _: jnp.array(PARAMS), jnp.dot, STD)
    return jaxpg.Problem(env, policy, DISCOUNT, **options)


def compute_reference_gradient(
    batch, params, estimator="gpomdp", self_normalize=False, clip=np.inf
):
    """Return the leave-one-out estimate at `params`, and each episode's final importance weight."""
    horizon, count = batch.reward.shape
    scores, weights = np.zeros((horizon, count, 2)), np.ones((horizon, count))
    for episode in range(count):
        score, weight = np.zeros(2), 1.0
        for time in range(horizon):
            if batch.alive[time, episode]:
                obs = batch.obs[time, episode]
                z = (float(batch.action[time, episode]) - obs @ params) / STD
                log_prob = -0.5 * z * z - np.log(STD * np.sqrt(2 * np.pi))
                score = score + z / STD * obs
                weight *= np.exp(log_prob - batch.log_prob[time, episode])
            scores[time, episode], weights[time, episode] = score, min(weight, clip)
    total, final_weights = np.zeros(2), weights[-1].copy()
    if self_normalize:
        weights /= weights.mean(1, keepdims=True)
    for time, episode in np.ndindex(horizon, count):
        baseline = np.delete(batch.reward[time], episode).mean() if count > 1 else 0
        advantage = DISCOUNT**time * (batch.reward[time, episode] - baseline)
        last_step = -1 if estimator == "reinforce" else time
        total += advantage * weights[last_step, episode] * scores[last_step, episode]
    return total / count, final_weights


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=3e-4 * (1 + np.abs(expected).max()))
