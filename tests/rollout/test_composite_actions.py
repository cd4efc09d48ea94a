"""Composite action spaces, and the scalars in an environment's `info`."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxpg
from jaxpg.algorithms.default import METHOD_NAMES

SPACE = {
    "move": jaxpg.Continuous((2,), low=-2, high=2),
    "tools": (jaxpg.Discrete(3), jaxpg.MultiDiscrete((2, 4))),
}


def make_composite_env():
    """Each of the action's three components earns up to 1 in each of two steps."""

    def step(key, time, action):
        tool, dials = action["tools"]
        move_reward = 1 - jnp.mean((action["move"] - jnp.array([1.0, -1])) ** 2) / 2
        reward = move_reward + (tool == 2) + jnp.mean(dials == jnp.array([0, 3]))
        info = {"correct tool": tool == 2, "max_move": jnp.abs(action["move"]).max(), "return": 1}
        return time + 1, time + 1.0, reward, False, time == 1, info

    return jaxpg.Env(lambda _: (0, 0.0), step, 5, SPACE)


def test_joint_policy_samples_and_scores_independent_components():
    outputs, std = np.random.default_rng(0).normal(size=11).astype("f"), np.array([0.5, 2])
    policy = jaxpg.policies.custom(SPACE, lambda _: outputs, lambda params, _: params, std=std)
    batch = jaxpg.Problem(make_composite_env(), policy).sample(jax.random.key(0), outputs, 4000)
    assert (batch.lengths == 2).all()
    first_action = jax.tree.map(lambda x: x[0], batch.action)
    move, (tool, dials) = first_action["move"], first_action["tools"]
    log_prob = stats.norm.logpdf(move, outputs[:2], std).sum(1)
    for samples, logits in zip([tool, *dials.T], np.split(outputs[2:], [3, 5]), strict=True):
        probabilities = np.exp(np.float64(logits)) / np.exp(np.float64(logits)).sum()
        counts = np.bincount(samples, minlength=len(probabilities))
        assert stats.chisquare(counts, 4000 * probabilities).pvalue > 1e-3
        log_prob += np.log(probabilities)[samples]
    np.testing.assert_allclose(batch.log_prob[0], log_prob, 1e-4)
    assert np.abs(np.corrcoef(np.c_[move, tool, dials].T) - np.eye(5)).max() < 0.06
    entropy = policy.distribution(outputs, 0.0).entropy()
    assert entropy == pytest.approx(-log_prob.mean(), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHOD_NAMES)
def test_every_method_learns_a_composite_action(method, tmp_path):
    rate = 1.0 if method == "n_harpg" else None  # Its steps decay, so they must start larger.
    algo = jaxpg.default_algorithm(make_composite_env(), method, hidden=(8,), learning_rate=rate)
    runs = jaxpg.run(algo, 2, steps=40_000, evaluations=1, out=tmp_path, progress=False)
    first, last = (runs.curves[runs.curves.steps == steps].mean() for steps in (0, 40_000))
    assert first["return"] < 3 and last["return"] > 4.3
    assert last["correct tool"] > 1.6 and last["max_move"] <= 4 and last["env_return"] == 2
    action = runs.agent(0).act(np.zeros(7))
    assert action["move"].shape == (7, 2) and action["tools"][1].tolist() == [[0, 3]] * 7


def test_invalid_spaces_and_networks_raise_informative_errors():
    env = make_composite_env()
    make_policy = partial(jaxpg.policies.custom, SPACE, lambda _: jnp.zeros(11))
    categorical = jaxpg.policies.categorical(lambda _: jnp.zeros(3), lambda x, _: x)
    for message, invalid_call in {
        "nvec must be a list": lambda: jaxpg.MultiDiscrete(3),
        "not 3 from builtins": lambda: dataclasses.replace(env, action_space={"a": 3}),
        "or a dict or tuple of them, not {}": lambda: dataclasses.replace(env, action_space={}),
        r"needs \(11,\)": lambda: jaxpg.check(env, make_policy(lambda x, _: x[1:])),
        "mlp, recurrent or custom": lambda: jaxpg.check(env, categorical),
        "given the memory": lambda: jaxpg.check(env, make_policy(lambda x, *_: (x, x), memory=0.0)),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            invalid_call()
