"""The critic and running statistics in episodic methods, against enumeration and closed forms."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import parts
from jaxpg.algorithms.default import EPISODIC_METHODS
from jaxpg.networks.normalization import Moments
from jaxpg.problem import bind_critic
from tests.helpers import oracle, tasks
from tests.helpers.oracle import (
    DISCOUNT,
    HORIZON,
    OBSERVATIONS,
    OTHER_PARAMS,
    PARAMS,
    PARAMS_DIFFERENCE,
    TERMINAL_STATE,
    TRANSITION_PROBABILITIES,
    compute_max_z_score,
    flatten_tree,
)

KEY = jax.random.key(0)
SMALL_CRITIC = {"hidden": (3,), "epochs": 1}
LIVE_OBSERVATIONS = OBSERVATIONS[:TERMINAL_STATE]


def make_random_critic_state(problem):
    state = problem.init_critic(KEY)
    return state._replace(
        weights=optax.tree.random_like(jax.random.key(3), state.weights),
        return_statistics=state.return_statistics | {"mean": jnp.float32(1.5)},
    )


def enumerate_trajectories_with_ends():
    """Return `oracle.enumerate_trajectories`, with each of full length split by its final state."""
    batch, probabilities = oracle.enumerate_trajectories(PARAMS)
    is_full = np.asarray(batch.lengths) == HORIZON
    indices = np.concatenate([np.flatnonzero(~is_full), np.flatnonzero(is_full).repeat(3)])
    final_states = np.concatenate(
        [np.full((~is_full).sum(), TERMINAL_STATE), np.tile([0, 1, TERMINAL_STATE], is_full.sum())]
    )
    batch = jax.tree.map(lambda x: x[:, indices], batch)
    last_states = (batch.obs[-1, :, 0] != OBSERVATIONS[0, 0]).astype(int)
    last_transition = TRANSITION_PROBABILITIES[last_states, batch.action[-1], final_states]
    next_obs = np.concatenate([batch.obs[1:], OBSERVATIONS[final_states][None]])
    batch = batch._replace(
        next_obs=next_obs,
        terminated=np.isnan(next_obs[..., 0]),
        truncated=np.broadcast_to(np.arange(HORIZON)[:, None] == HORIZON - 1, batch.alive.shape),
    )
    return batch, probabilities[indices] * np.where(is_full[indices], last_transition, 1)


def compute_exact_mean(problem, state, params):
    """Return E[g] by backward induction. Only the policy's factor at step t is differentiated."""
    critic, transitions = problem.critic, TRANSITION_PROBABILITIES[..., :TERMINAL_STATE]

    def compute_values(time):
        values = [problem.value_function.value(state, obs, time) for obs in LIVE_OBSERVATIONS]
        return jnp.stack(values) * (time < HORIZON or critic.bootstrap)

    def compute_policy(params):
        logits = [oracle.compute_logits(params, obs) for obs in LIVE_OBSERVATIONS]
        return jax.nn.softmax(jnp.stack(logits))

    policy, advantages, next_advantage = compute_policy(params), {}, jnp.zeros(2)
    for time in reversed(range(HORIZON)):
        next_values = transitions @ compute_values(time + 1)
        td_errors = oracle.REWARDS + DISCOUNT * next_values - compute_values(time)[:, None]
        advantages[time] = td_errors + DISCOUNT * critic.gae_lambda * transitions @ next_advantage
        next_advantage = jnp.sum(policy * advantages[time], 1)
    state_probabilities, cotangent = jnp.asarray(oracle.INITIAL_PROBABILITIES), 0
    for time in range(HORIZON):
        cotangent += DISCOUNT**time * state_probabilities[:, None] * advantages[time]
        state_probabilities = jnp.einsum("s,sa,sat->t", state_probabilities, policy, transitions)
    return flatten_tree(jax.vjp(compute_policy, params)[1](cotangent))


def compute_mean_estimates(problem, state, params):
    """Return the means of the gradient and of the Hessian product over all trajectories."""
    trajectories, probabilities = enumerate_trajectories_with_ends()
    assert probabilities.sum() == pytest.approx(1)

    def estimate_derivatives(trajectory):
        batch = jax.tree.map(lambda x: x[:, None], trajectory)
        gradient = problem.gradient(params, batch, critic=state)
        product = problem.hvp(params, batch, PARAMS_DIFFERENCE, critic=state)
        return flatten_tree(gradient), flatten_tree(product)

    estimates = jax.jit(jax.vmap(estimate_derivatives, 1))(trajectories)
    return [probabilities @ np.asarray(values, float) for values in estimates]


@pytest.mark.parametrize(
    ("estimator", "plan"),
    [("gpomdp", jaxpg.CPU), ("reinforce", jaxpg.CPU), ("gpomdp", jaxpg.PLAIN)],
)
def test_any_critic_is_unbiased_with_lambda_1_and_no_bootstrapping(estimator, plan):
    critic = jaxpg.Critic(1.0, False, **SMALL_CRITIC)
    problem = oracle.make_problem(estimator=estimator, baseline=critic, plan=plan)
    state = make_random_critic_state(problem)
    gradient, product = compute_mean_estimates(problem, state, OTHER_PARAMS)
    expected_product = oracle.compute_exact_hvp(OTHER_PARAMS, PARAMS_DIFFERENCE)
    np.testing.assert_allclose(gradient, oracle.compute_exact_gradient(OTHER_PARAMS), atol=2e-5)
    np.testing.assert_allclose(product, expected_product, atol=2e-5)


@pytest.mark.parametrize(
    ("gae_lambda", "bootstrap", "plan"),
    [(0.6, True, jaxpg.CPU), (0.0, False, jaxpg.ACCELERATOR), (1.0, True, jaxpg.PLAIN)],
)
def test_biased_estimate_has_its_exact_expectation(gae_lambda, bootstrap, plan):
    critic = jaxpg.Critic(gae_lambda, bootstrap, **SMALL_CRITIC)
    problem = oracle.make_problem(baseline=critic, plan=plan)
    state = make_random_critic_state(problem)

    @jax.jit
    def compute_expected(params):
        return jax.jvp(
            lambda x: compute_exact_mean(problem, state, x), (params,), (PARAMS_DIFFERENCE,)
        )

    actual = compute_mean_estimates(problem, state, OTHER_PARAMS)
    np.testing.assert_allclose(actual, compute_expected(OTHER_PARAMS), atol=2e-5)
    assert np.abs(actual[0] - oracle.compute_exact_gradient(OTHER_PARAMS)).max() > 2e-3


def test_long_episodes_give_the_same_estimate_in_tiles_and_in_a_kernel():
    env = tasks.make_cartpole(horizon=70)
    policy, critic = jaxpg.policies.mlp(env, ()), jaxpg.Critic(0.97, **SMALL_CRITIC)
    plans = jaxpg.CPU, dataclasses.replace(jaxpg.ACCELERATOR, tile=4)
    problems = [jaxpg.Problem(env, policy, baseline=critic, plan=plan) for plan in plans]
    params, state = policy.init(KEY), make_random_critic_state(problems[0])
    batch = problems[0].sample(KEY, optax.tree.scale(0.1, params), 9)
    assert batch.lengths.max() > 24
    gradients = [problem.gradient(params, batch, critic=state) for problem in problems]
    chex.assert_trees_all_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [jaxpg.def_pg, jaxpg.hapg, jaxpg.srvr_pg])
def test_correction_estimates_the_change_in_expectation_under_the_old_critic(recipe):
    critic = jaxpg.Critic(0.5, optimizer=optax.sgd(0.3), **SMALL_CRITIC)
    problem = oracle.make_problem(baseline=critic)
    algo, old_critic = (
        recipe(problem, optax.sgd(0.1), 2, 4096, 1),
        make_random_critic_state(problem),
    )
    compute_mean = jax.jit(lambda state, params: compute_exact_mean(problem, state, params))

    def compute_difference(critic_state):
        return compute_mean(critic_state, PARAMS) - compute_mean(critic_state, OTHER_PARAMS)

    state = algo.init(KEY)
    memory = state.memory._replace(
        anchor=OTHER_PARAMS,
        anchor_gradient=optax.tree.zeros_like(OTHER_PARAMS),
        refresh=~state.refresh,
        critic=old_critic,
    )
    keys = jax.random.key_data(oracle.make_keys(30))
    updates = [algo.step(state._replace(memory=memory, key=key)) for key in keys]
    estimates = [flatten_tree(info.gradient) for _, info in updates]
    new_critic = updates[0][0].critic
    assert compute_max_z_score(estimates, compute_difference(old_critic)) < 4
    assert compute_max_z_score(estimates, compute_difference(new_critic)) > 8


@pytest.mark.parametrize(("bootstrap", "expected"), [(True, [2, 2]), (False, [1.875, 1])])
def test_critic_learns_the_value_with_and_without_bootstrapping(bootstrap, expected):
    """Each step earns 1, the observation is constant, and only the horizon of 4 ends an episode."""
    env = jaxpg.Env(lambda _: (0, 0.0), lambda *_: (0, 0.0, 1.0, False), 4, jaxpg.Discrete(2))
    critic = jaxpg.Critic(0.8, bootstrap, hidden=(8,), optimizer=optax.adam(0.02))
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()), 0.5, baseline=critic)
    state, batch = problem.init_critic(KEY), problem.sample(KEY, problem.policy.init(KEY), 8)
    for key in oracle.make_keys(100):
        state = problem.fit_critic(key, state, batch)
    actual = [problem.value_function.value(state, 0.0, episode_step) for episode_step in (0, 3)]
    np.testing.assert_allclose(actual, expected, atol=0.03)


def test_subsample_and_moments_do_not_depend_on_the_chunks():
    env, plan = tasks.make_cartpole(horizon=30), dataclasses.replace(jaxpg.CPU, chunk_size=4)
    policy, critic = jaxpg.policies.mlp(env, (), normalize=True), jaxpg.Critic(**SMALL_CRITIC)
    problem, params = jaxpg.Problem(env, policy, baseline=critic, plan=plan), policy.init(KEY)
    batch = problem.sample(KEY, params, 11)
    problem = bind_critic(problem, make_random_critic_state(problem))
    experience = jax.jit(lambda: parts.on_policy(problem, KEY, 11, params).episodes)()
    expected_subsample = jax.jit(problem.batch_estimator.subsample_steps)(batch)
    chex.assert_trees_all_close(experience.subsample, expected_subsample, atol=1e-4)
    live_obs = np.asarray(batch.obs)[np.asarray(batch.alive)]
    assert experience.subsample.weight.sum() == pytest.approx(len(live_obs))
    expected_moments = Moments(len(live_obs), live_obs.mean(0), live_obs.var(0))
    chex.assert_trees_all_close(experience.moments, expected_moments, rtol=1e-3, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", EPISODIC_METHODS)
def test_every_method_learns_with_a_critic_and_running_statistics(method):
    env, (recipe, sizes) = tasks.make_cartpole(horizon=100), EPISODIC_METHODS[method]
    policy = jaxpg.policies.mlp(env, (8,), output_scale=0.0, normalize=True)
    problem = jaxpg.Problem(env, policy, baseline=jaxpg.Critic(hidden=(16,)))
    algo = recipe(problem, jaxpg.normalized(0.05), **sizes)
    runs = jaxpg.run(algo, 4, 600, evaluations=1, progress=False)
    assert runs.matrix()[600].mean() > 60 and not runs.curves.diverged.any()
    state = runs.state(0)
    assert state.params["count"] == int(state.live_steps)
    assert state.critic.return_statistics["count"] > 0


def test_changed_statistics_enter_weights_and_hvp_but_get_no_gradient():
    env = oracle.make_mdp()
    policy = jaxpg.policies.normalized(env, oracle.POLICY)
    problem, initial_params = jaxpg.Problem(env, policy, DISCOUNT, baseline=1.7), policy.init(KEY)
    params = initial_params | {"mean": jnp.array([0.3, -0.2]), "scale": jnp.array([1.4, 0.7])}
    direction = optax.tree.sub(params, initial_params)

    def compute_exact_gradient(params):
        obs = (LIVE_OBSERVATIONS - params["mean"][None]) * params["scale"][None]
        return flatten_tree(jax.grad(oracle.compute_objective)(params["policy"], obs))

    def estimate_derivatives(trajectory):
        batch = jax.tree.map(lambda x: x[:, None], trajectory)
        return problem.gradient(params, batch), problem.hvp(params, batch, direction)

    trajectories, probabilities = oracle.enumerate_trajectories(PARAMS)
    estimates = jax.vmap(estimate_derivatives, 1)(trajectories)
    means = jax.tree.map(lambda x: np.tensordot(probabilities, x, 1), estimates)
    exact_derivatives = jax.jvp(compute_exact_gradient, (params,), (direction,))
    for actual, expected in zip(means, exact_derivatives, strict=True):
        np.testing.assert_allclose(flatten_tree(actual.pop("policy")), expected, atol=2e-5)
        assert np.abs(expected).max() > 0.01 and not flatten_tree(actual).any()


@pytest.mark.slow
def test_statistics_cover_all_samples_and_a_saved_agent_keeps_them(tmp_path):
    def make_obs(time):
        return {"large": 1e4 + 10.0 * time, "constant": 5.0, "tiny": 1e-6 * time, "number": 2}

    def step(key, time, action):
        return time + 1, make_obs(time + 1), action, False

    env = jaxpg.Env(lambda _: (0, make_obs(0)), step, 5, jaxpg.Continuous(()))
    inner_policy = jaxpg.policies.gaussian(
        lambda _: jnp.zeros(()), lambda bias, obs: bias + obs["large"] + obs["number"]
    )
    policy = jaxpg.policies.normalized(env, inner_policy)
    algo = jaxpg.svrpg(jaxpg.Problem(env, policy), optax.adamw(0.01, weight_decay=1.0), 4, 2, 2)
    runs = jaxpg.run(algo, 1, 40, evaluations=2, progress=False)
    params = runs.params(0)
    assert params["count"] == 200 == runs.curves.live_steps.max()
    np.testing.assert_allclose(params["mean"], [5, 10020, 2, 2e-6], rtol=1e-5)
    np.testing.assert_allclose(1 / params["scale"], [5, 200**0.5, 2, 2**0.5 * 1e-6], rtol=1e-3)
    runs.agent(0).save(tmp_path / "agent")
    action = jaxpg.Agent.load(tmp_path / "agent", env, policy).act(make_obs(4))
    assert action == pytest.approx(float(params["policy"]) + 2**0.5 + 2, abs=1e-3)


@pytest.mark.parametrize("method", ["default", "svrpg"])
def test_another_method_on_the_default_problem_keeps_its_normalization(method):
    env = jaxpg.envs.make("MountainCar-rllab", horizon=9)
    state = jaxpg.gpomdp(jaxpg.default_algorithm(env, method).problem, optax.adam(0.01), 4).init(
        KEY
    )
    assert state.trajectories == 8 and state.params["scale"][1] > 100


def test_invalid_critic_arguments_raise_informative_errors():
    problem, without_critic = oracle.make_problem(baseline="critic"), oracle.make_problem()
    state, (batch, _) = problem.init_critic(KEY), oracle.enumerate_trajectories(PARAMS)
    for message, invalid_call in {
        "pass its state as critic=": lambda: problem.gradient(
            PARAMS, problem.sample(KEY, PARAMS, 2)
        ),
        "needs next_obs": lambda: problem.gradient(PARAMS, batch, critic=state),
        "must come from init_critic": lambda: without_critic.gradient(PARAMS, batch, critic=state),
        "has no critic": lambda: without_critic.init_critic(KEY),
        "gae_lambda must be between": lambda: jaxpg.Critic(1.5),
        "must be an optax optimiser": lambda: jaxpg.Critic(optimizer=0.01),
        "tuple of layer sizes": lambda: jaxpg.Critic(hidden=64),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            invalid_call()
