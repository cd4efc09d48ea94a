"""Estimates for policies with memory are exact, and such policies learn."""

import dataclasses
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxpg
from jaxpg.algorithms.actor_critic.segments import compute_advantages
from jaxpg.algorithms.default import EPISODIC_METHODS
from jaxpg.execution.xla import recurrent
from jaxpg.optimizers.natural import fisher_product
from tests.helpers import oracle, tasks
from tests.helpers.oracle import OTHER_PARAMS, PARAMS, PARAMS_DIFFERENCE, flatten_tree

KEY = jax.random.key(0)


def apply_cell(params, memory, obs):
    memory = jnp.tanh(params["weight"] @ (obs + memory))
    return params["out"] * memory, memory


def make_hidden_state_problem(**settings):
    """The oracle's MDP, whose state is observed only at the first step."""
    mdp = oracle.make_mdp()

    def step(*args):
        state, obs, reward, terminated = mdp.step(*args)
        return state, 0 * obs, reward, terminated

    policy = jaxpg.policies.custom(
        mdp.action_space, oracle.POLICY.init, apply_cell, memory=jnp.ones(2)
    )
    return jaxpg.Problem(dataclasses.replace(mdp, step=step), policy, oracle.DISCOUNT, **settings)


def enumerate_trajectories():
    """Return all trajectories, and functions of the parameters for their log π and probability."""
    batch, probabilities = oracle.enumerate_trajectories(PARAMS)
    count = len(probabilities)
    env_probabilities = probabilities / np.exp(np.where(batch.alive, batch.log_prob, 0).sum(0))
    batch.obs[1:] *= 0

    def compute_log_probs(params):
        memory, log_probs = jnp.ones((count, 2)), []
        for obs, action in zip(np.nan_to_num(batch.obs), batch.action, strict=True):
            logits, memory = jax.vmap(partial(apply_cell, params))(memory, obs)
            log_probs.append(jax.nn.log_softmax(logits)[np.arange(count), action])
        return jnp.where(batch.alive, jnp.stack(log_probs), 0)

    def compute_probabilities(params):
        return env_probabilities * jnp.exp(compute_log_probs(params).sum(0))

    return batch, compute_log_probs, compute_probabilities


def compute_exact_derivatives(params):
    """Return ∇J and its derivative along `PARAMS_DIFFERENCE`."""
    batch, _, compute_probabilities = enumerate_trajectories()
    returns = oracle.DISCOUNT ** np.arange(3) @ np.where(batch.alive, batch.reward, 0)
    compute_gradient = jax.grad(lambda params: compute_probabilities(params) @ returns)
    derivatives = jax.jit(partial(jax.jvp, compute_gradient))((params,), (PARAMS_DIFFERENCE,))
    return list(map(flatten_tree, derivatives))


def compute_mean_estimates(problem, params):
    """Return the means of both estimates over all batches of two, sampled at `PARAMS`."""
    batch, compute_log_probs, compute_probabilities = enumerate_trajectories()
    batch = batch._replace(log_prob=compute_log_probs(PARAMS))
    probabilities = np.float64(compute_probabilities(PARAMS))
    pairs = np.array(list(np.ndindex(len(probabilities), len(probabilities))))

    def estimate_derivatives(batch):
        gradient = problem.gradient(params, batch)
        return flatten_tree(gradient), flatten_tree(problem.hvp(params, batch, PARAMS_DIFFERENCE))

    estimates = jax.jit(jax.vmap(estimate_derivatives, 1))(
        jax.tree.map(lambda x: x[:, pairs], batch)
    )
    return [probabilities[pairs].prod(1) @ np.float64(values) for values in estimates]


@pytest.mark.matrix
@pytest.mark.parametrize(("estimator", "interval"), [("gpomdp", 2), ("reinforce", 32)])
def test_enumerated_estimates_equal_exact_derivatives(estimator, interval, monkeypatch):
    monkeypatch.setattr(recurrent, "CHECKPOINT_INTERVAL", interval)
    actual = compute_mean_estimates(make_hidden_state_problem(estimator=estimator), OTHER_PARAMS)
    np.testing.assert_allclose(actual, compute_exact_derivatives(OTHER_PARAMS), atol=3e-5)


@pytest.mark.slow
def test_stopping_the_gradient_through_memory_is_biased():
    problem = make_hidden_state_problem()
    network = problem.policy.network
    truncated = dataclasses.replace(
        problem.policy,
        network=lambda params, obs, memory: network(params, obs, jax.lax.stop_gradient(memory)),
    )
    gradient, _ = compute_mean_estimates(
        dataclasses.replace(problem, policy=truncated), OTHER_PARAMS
    )
    assert np.abs(gradient - compute_exact_derivatives(OTHER_PARAMS)[0]).max() > 0.01


@pytest.mark.matrix
@pytest.mark.parametrize("correction", ["hessian", "importance"])
def test_sampled_corrections_are_unbiased(correction):
    problem, estimate = make_hidden_state_problem(), getattr(jaxpg.parts, correction)().estimate

    def estimate_difference(key):
        return flatten_tree(estimate(problem, key, 50, PARAMS, OTHER_PARAMS).difference)

    samples = jax.jit(jax.vmap(estimate_difference))(oracle.make_keys(400))
    expected = compute_exact_derivatives(PARAMS)[0] - compute_exact_derivatives(OTHER_PARAMS)[0]
    assert oracle.compute_max_z_score(samples, expected) < 4
    assert oracle.compute_max_z_score(samples, 1.3 * expected) > 4


def test_segments_are_replayed_from_their_memory_and_across_resets():
    problem, params = make_hidden_state_problem(baseline="critic"), oracle.POLICY.init(KEY)
    _, rollout_states = problem.segments(KEY, params, problem.start_segments(KEY, 6), 1)
    segments, _ = problem.segments(jax.random.key(1), params, rollout_states, 8)
    steps, _ = compute_advantages(problem, problem.init_critic(KEY), segments)
    assert 0 < (segments.episode_step[0] == 0).sum() < 6

    def compute_logits(params):
        distributions = jax.vmap(partial(problem.policy.compute_distributions, params))(steps.obs)
        return distributions.logits.reshape(-1, 2)

    replayed = jax.nn.log_softmax(compute_logits(params))[np.arange(48), steps.action.ravel()]
    np.testing.assert_allclose(replayed, steps.log_prob.ravel(), atol=1e-5)
    # F = E[∇log π ∇log πᵀ], with derivatives through the memory.
    flat_params, unravel = ravel_pytree(params)
    scores = jax.jacfwd(lambda x: jax.nn.log_softmax(compute_logits(unravel(x))))(flat_params)
    probabilities = jax.nn.softmax(compute_logits(params))
    fisher = np.einsum("sa,sai,saj->ij", probabilities, scores, scores) / 48
    actual = jax.jit(partial(fisher_product, problem))(params, steps.obs, PARAMS_DIFFERENCE)
    expected = fisher @ flatten_tree(PARAMS_DIFFERENCE)
    np.testing.assert_allclose(flatten_tree(actual), expected, atol=1e-5)


def train_on_memory_chain(method, policy):
    """Return the final return of two seeds."""
    problem = jaxpg.Problem(tasks.make_memory_chain(), policy)
    if method in EPISODIC_METHODS:
        recipe, sizes = EPISODIC_METHODS[method]
        optimizer = jaxpg.normalized(0.1) if method.startswith("n_") else optax.adam(0.01)
        batch_sizes = {name: 32 for name in sizes if name.endswith("batch_size")}
        algo = recipe(problem, optimizer, **sizes | batch_sizes)
    else:
        algo = getattr(jaxpg, method)(problem, segment_length=32)
    runs = jaxpg.run(algo, 2, steps=60_000, evaluations=1, eval_trajectories=400, progress=False)
    return runs.matrix()[60_000]


@pytest.mark.slow
@pytest.mark.parametrize("method", [*EPISODIC_METHODS, "ppo", "trpo", "npg"])
def test_only_a_recurrent_policy_solves_the_memory_chain(method):
    env = tasks.make_memory_chain()
    assert train_on_memory_chain(method, jaxpg.policies.recurrent(env, 16)).min() > 0.8
    if method == "svrpg":
        assert train_on_memory_chain(method, jaxpg.policies.mlp(env)).max() < 0.2


@pytest.mark.slow
def test_recurrent_agent_steps_saves_and_rejects_a_changed_initial_memory(tmp_path):
    env, runs_directory = jaxpg.envs.make("LQR-exact"), tmp_path / "runs"
    policy = jaxpg.policies.recurrent(env, 4, learn_std=True, normalize=True)
    algo = jaxpg.gpomdp(jaxpg.Problem(env, policy), optax.adam(0.01), 4)
    assert algo.problem.explain().startswith("kernel") and "memory" in algo.problem.explain()
    jaxpg.run(algo, 1, 20, 0, out=runs_directory, progress=False).agent().save(tmp_path / "agent")
    agent, memory = jaxpg.Agent.load(tmp_path / "agent", env, policy), None
    episode = agent.episode(KEY, mode=True)
    for obs, expected in zip(episode.observations, episode.actions, strict=False):
        action, memory = agent.step(memory, np.stack([obs] * 3))
        chex.assert_trees_all_close(action[2], expected, atol=1e-5)
    changed_policy = dataclasses.replace(policy, memory=jnp.ones(4))
    changed_problem = dataclasses.replace(algo.problem, policy=changed_policy)
    with pytest.raises(ValueError, match=r"the network.* changed"):
        jaxpg.run(jaxpg.gpomdp(changed_problem, optax.adam(0.01), 4), 1, 20, 0, out=runs_directory)


def test_operations_without_a_memory_raise_informative_errors():
    problem = make_hidden_state_problem()
    agent = jaxpg.Agent(problem.policy, PARAMS, problem.shapes.obs)
    for message, invalid_call in {
        "agent.step": lambda: agent.act(np.zeros(2)),
        "policy.step": lambda: problem.policy.log_prob(PARAMS, np.zeros(2), 0),
        "without memory": lambda: make_hidden_state_problem(baseline="peters"),
        "needs npg or trpo": lambda: jaxpg.train(jaxpg.gpomdp(problem, jaxpg.natural(), 2), KEY, 2),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            invalid_call()
