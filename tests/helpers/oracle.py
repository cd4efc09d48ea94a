"""A small MDP whose trajectories can be enumerated, and comparisons in standard errors."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxpg

HORIZON = 3
DISCOUNT = 0.8
TERMINAL_STATE = 2  # The non-terminal states are 0 and 1, and so are the actions.
INITIAL_PROBABILITIES = np.array([0.7, 0.3])
# P[state, action, next state]. The probability of termination depends strongly on the action.
TRANSITION_PROBABILITIES = np.array(
    [[[0.2, 0.7, 0.1], [0.3, 0.1, 0.6]], [[0.1, 0.2, 0.7], [0.5, 0.45, 0.05]]]
)
REWARDS = np.array([[1.0, 3.0], [2.5, 0.5]])  # [state, action]
# The terminal state has a NaN observation and an infinite reward, so that any use of them shows.
OBSERVATIONS = np.array([[1.0, -0.5], [0.3, 0.8], [np.nan, np.nan]])

PARAMS = {"weight": np.float32([[0.4, -0.9], [0.7, 0.2]]), "out": np.float32([1.2, -0.6])}
OTHER_PARAMS = {"weight": np.float32([[0.9, -0.4], [0.1, 0.6]]), "out": np.float32([0.5, 0.4])}
PARAMS_DIFFERENCE = jax.tree.map(np.subtract, PARAMS, OTHER_PARAMS)


def compute_logits(params, obs):
    return params["out"] * jnp.tanh(params["weight"] @ obs)


POLICY = jaxpg.policies.categorical(lambda key: jax.tree.map(jnp.asarray, PARAMS), compute_logits)


def make_mdp():
    def reset(key):
        state = jax.random.bernoulli(key, INITIAL_PROBABILITIES[1]).astype(jnp.int32)
        return state, jnp.asarray(OBSERVATIONS)[state]

    def step(key, state, action):
        thresholds = jnp.asarray(TRANSITION_PROBABILITIES.cumsum(-1))[state, action, :2]
        next_state = jnp.sum(jax.random.uniform(key) > thresholds, dtype=jnp.int32)
        reward = jnp.where(state == TERMINAL_STATE, jnp.inf, jnp.asarray(REWARDS)[state, action])
        next_obs = jnp.asarray(OBSERVATIONS)[next_state]
        return next_state, next_obs, reward, next_state == TERMINAL_STATE

    return jaxpg.Env(reset, step, HORIZON, jaxpg.Discrete(2))


def make_problem(**settings):
    """Return the problem of `POLICY` on the MDP. `settings` are keywords of `Problem`."""
    return jaxpg.Problem(make_mdp(), POLICY, DISCOUNT, **settings)


def make_lqr_problem(**settings):
    """Return a linear Gaussian policy on LQR, whose exact objective is known."""
    env = jaxpg.envs.make("LQR-exact", horizon=5)
    return jaxpg.Problem(env, jaxpg.policies.mlp(env, (), 0.7, learn_std=True), 0.9, **settings)


def compute_objective(params, observations=OBSERVATIONS[:TERMINAL_STATE]):
    """Return J(`params`) by backward induction, sharing no code with jaxpg.

    `observations` are the policy's inputs in the two non-terminal states.
    """
    probabilities = jax.nn.softmax(jnp.stack([compute_logits(params, x) for x in observations]))
    transitions = TRANSITION_PROBABILITIES[..., :TERMINAL_STATE]
    values = jnp.zeros(2)
    for _ in range(HORIZON):
        values = jnp.sum(probabilities * (REWARDS + DISCOUNT * transitions @ values), 1)
    return INITIAL_PROBABILITIES @ values


@jax.jit
def compute_exact_gradient(params):
    """Return ∇J(`params`) as a flat vector."""
    return flatten_tree(jax.grad(compute_objective)(params))


@jax.jit
def compute_exact_hvp(params, direction):
    """Return ∇²J(`params`) · `direction` as a flat vector."""
    return jax.jvp(compute_exact_gradient, (params,), (direction,))[1]


def enumerate_trajectories(params):
    """Return all trajectories as a `Batch`, and their probabilities under `params`.

    The steps after the end of a trajectory hold NaN and infinity.
    """
    activations = np.tanh(OBSERVATIONS[:TERMINAL_STATE] @ np.asarray(params["weight"]).T)
    logits = activations * np.asarray(params["out"])
    log_probs = logits - np.logaddexp(logits[:, :1], logits[:, 1:])  # [state, action]
    padding_step = OBSERVATIONS[TERMINAL_STATE], 0, np.inf, False, np.nan
    trajectories, probabilities = [], []
    for length in range(1, HORIZON + 1):
        for state_actions in itertools.product(np.ndindex(2, 2), repeat=length):
            steps = [
                (
                    OBSERVATIONS[state],
                    action,
                    REWARDS[state, action],
                    True,
                    log_probs[state, action],
                )
                for state, action in state_actions
            ]
            trajectories.append(steps + [padding_step] * (HORIZON - length))
            policy_probability = np.exp(sum(log_probs[pair] for pair in state_actions))
            probabilities.append(_compute_dynamics_probability(state_actions) * policy_probability)
    fields = (
        np.array([[step[index] for step in steps] for steps in trajectories]).swapaxes(0, 1)
        for index in range(len(padding_step))
    )
    return jaxpg.Batch(*fields), np.array(probabilities)


def enumerate_batches(params, count=2):
    """Return all batches of `count` trajectories, on a leading axis, and their probabilities."""
    trajectories, probabilities = enumerate_trajectories(params)
    indices = np.array(list(np.ndindex((len(probabilities),) * count)))
    batches = jax.tree.map(lambda x: x[:, indices].swapaxes(0, 1), trajectories)
    return batches, probabilities[indices].prod(1)


def flatten_tree(tree):
    return ravel_pytree(tree)[0]


def compute_max_z_score(samples, expected):
    """Return the largest deviation of the mean of `samples` from `expected`, in standard errors."""
    samples = np.asarray(samples, float)
    standard_error = samples.std(0, ddof=1) / np.sqrt(len(samples)) + 1e-6
    return np.max(np.abs(samples.mean(0) - np.asarray(expected)) / standard_error)


def approx_relative(expected, tolerance):
    """Return `pytest.approx` of a scalar array, with a relative `tolerance`."""
    return pytest.approx(float(expected), tolerance)


def make_keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def _compute_dynamics_probability(state_actions):
    """Return the probability of a trajectory's states, given its actions."""
    states = [state for state, _ in state_actions]
    if len(states) < HORIZON:  # At the horizon, the last transition may lead to any state.
        states.append(TERMINAL_STATE)
    transition_probabilities = [
        TRANSITION_PROBABILITIES[state, action, next_state]
        for (state, action), next_state in zip(state_actions, states[1:], strict=False)
    ]
    return INITIAL_PROBABILITIES[states[0]] * np.prod(transition_probabilities)
