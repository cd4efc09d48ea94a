"""`Problem` on extreme values, unusual types and invalid arguments."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import Continuous, Discrete, Env, Problem, parts, policies
from jaxpg.estimators.weights import compute_effective_sample_size
from tests.helpers import oracle
from tests.helpers.oracle import compute_max_z_score, flatten_tree

KEY = jax.random.PRNGKey(0)


def make_walk_env(reward=lambda x, action: -x * x, horizon=6, max_length=4, terminal_offset=0.0):
    """x integrates the action. An episode ends after `max_length` steps, or when |x| exceeds 2.

    From its end on, `terminal_offset` is added to the state and to the observation.
    """

    def step(key, state, action):
        x, time, has_ended = state
        x = x + 0.5 * action[0] + jnp.where(has_ended, terminal_offset, 0)
        has_ended |= (time + 1 == max_length) | (jnp.abs(x) > 2)
        obs = jnp.array([x, 1]) + jnp.where(has_ended, terminal_offset, 0)
        return (x, time + 1, has_ended), obs, reward(x, action[0]), has_ended

    return Env(lambda key: ((1, 0, False), jnp.array([1, 1])), step, horizon, Continuous((1,)))


def make_problem(env=None, std=1.0, **options):
    """Return a linear policy in `env`, by default the walk."""
    env = env or make_walk_env()
    return Problem(env, policies.mlp(env, (), std), **options)


def compute_all_estimates(problem, count=8):
    """Return a gradient, both kinds of correction and the log weights as one vector."""

    def compute():
        params = problem.policy.init(KEY)
        anchor = optax.tree.scale(0.9, params)
        estimates = [
            correction.estimate(problem, KEY, count, params, anchor)
            for correction in (parts.importance(), parts.hessian())
        ]
        return flatten_tree([estimate[1:] for estimate in estimates])

    return np.asarray(jax.jit(compute)())


def test_nan_after_the_end_changes_nothing():
    expected, actual = (
        compute_all_estimates(make_problem(make_walk_env(terminal_offset=offset)))
        for offset in (0.0, np.nan)
    )
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, 1e-5)


@pytest.mark.parametrize("baseline", [None, 2.0, "mean", "linear", "peters"])
def test_unused_horizon_changes_nothing(baseline):
    def estimate_gradient(horizon):
        problem = make_problem(make_walk_env(horizon=horizon, max_length=10), baseline=baseline)
        estimate = jax.jit(
            lambda: parts.on_policy(problem, KEY, 16, problem.policy.init(KEY)).gradient
        )
        return flatten_tree(estimate())

    np.testing.assert_allclose(estimate_gradient(500), estimate_gradient(10), 1e-3)


def test_nan_before_the_end_marks_only_that_run_as_diverged():
    def train(nan_threshold):
        env = make_walk_env(lambda x, action: jnp.where(x < nan_threshold, jnp.nan, -x))
        algo = jaxpg.svrpg(make_problem(env), optax.adam(0.1), 4, 2, 2)
        return algo.init(KEY), jaxpg.train(algo, KEY, 400)[0]

    initial, final = jax.jit(jax.vmap(train))(jnp.array([-2.2, -np.inf]))
    assert final.diverged.tolist() == [True, False]
    assert 4 < final.diverged_at[0] == final.trajectories[0] < final.trajectories[1] == 400
    assert np.isfinite(flatten_tree(final.params)).all()
    assert not np.allclose(final.params[0]["bias"][0], initial.params[0]["bias"][0])


def test_masked_and_extreme_logits_give_finite_estimates():
    def compute_logits(params, obs):
        logits = obs @ params + jnp.array([0, 1e4, 1e4, -1e4])
        return jnp.where(jnp.arange(4) == 0, -jnp.inf, logits)

    def step(key, state, action):
        return state, jnp.ones(2), jnp.where(action % 3 == 0, jnp.nan, action), False

    env = Env(lambda key: (0, jnp.ones(2)), step, 4, Discrete(4))
    policy = policies.categorical(lambda key: jax.random.normal(key, (2, 4)) / 4, compute_logits)
    estimates = compute_all_estimates(Problem(env, policy))
    assert np.isfinite(estimates).all() and estimates.any()


def test_zero_rewards_cause_no_step_and_no_nan():
    problem = make_problem(make_walk_env(lambda x, action: 0))
    algo = jaxpg.hapg(problem, jaxpg.normalized(0.1), 1, 1, 2)
    state, _ = jaxpg.train(algo, KEY, 9)
    assert not state.diverged
    chex.assert_trees_all_equal(state.params, algo.init(KEY).params)


def test_batch_of_one_learns():
    env = jaxpg.envs.make("Chain-exact")
    problem = Problem(env, policies.mlp(env, (), output_scale=0.0))
    algo, objective = jaxpg.gpomdp(problem, optax.adam(0.02), 1), jax.jit(problem.objective)
    state, _ = jaxpg.train(algo, KEY, 1500)
    assert objective(state.params) > objective(algo.init(KEY).params) + 0.5


def test_actions_are_scored_as_sampled_and_not_as_clipped():
    env = make_walk_env(lambda x, action: 1.0 + 0 * jnp.clip(action, -1, 1), horizon=1)
    policy = policies.gaussian(lambda _: jnp.ones(1), lambda mean, _: mean)
    problem = Problem(env, policy, baseline=None)

    def estimate_gradients(key):
        batch = problem.sample(key, jnp.ones(1), 50)
        clipped = batch._replace(action=jnp.clip(batch.action, -1, 1))
        return problem.gradient(jnp.ones(1), batch), problem.gradient(jnp.ones(1), clipped)

    unbiased, biased = jax.jit(jax.vmap(estimate_gradients))(oracle.make_keys(200))
    assert compute_max_z_score(unbiased, 0) < 4 and compute_max_z_score(biased, 0) > 20


@pytest.mark.matrix
@pytest.mark.parametrize("precision", ["bfloat16", "tensorfloat32"])
def test_weights_are_one_at_the_sampling_parameters(precision):
    env = jaxpg.envs.make("MountainCar-rllab", horizon=1000)
    problem = Problem(env, policies.mlp(env, (16, 16), std=0.01), plan=jaxpg.ACCELERATOR)

    def compute(params):
        estimate = parts.importance().estimate(problem, KEY, 4, params, params)
        return estimate, problem.gradient(params, problem.sample(KEY, params, 4))

    with jax.default_matmul_precision(precision):
        lowered = jax.jit(compute).lower(params := problem.policy.init(KEY))
    # A CPU ignores the setting, so the program's text must show that no product uses it.
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    estimate, batch_gradient = lowered.compile()(params)
    gradient = flatten_tree(estimate.gradient)
    magnitude = np.abs(gradient).max()
    assert np.abs(estimate.log_weights).max() < 1e-3
    assert np.abs(flatten_tree(estimate.difference)).max() < 1e-3 * magnitude
    np.testing.assert_allclose(flatten_tree(batch_gradient), gradient, atol=2e-3 * magnitude)


def test_weights_of_a_distant_anchor_are_neither_nan_nor_clipped():
    problem = make_problem(std=0.1)
    params = problem.policy.init(KEY)
    anchor = jax.tree.map(lambda x: x + 50, params)
    estimate = jax.jit(lambda: parts.importance().estimate(problem, KEY, 8, params, anchor))()
    assert -np.inf < estimate.log_weights.min() <= estimate.log_weights.max() < -1e4
    chex.assert_trees_all_equal(estimate.difference, estimate.gradient)
    assert compute_effective_sample_size(estimate.log_weights) == 1


# The observation, the action's shape and the reward.
UNUSUAL_TYPES = {
    "dict and uint8": (
        lambda: {"image": jnp.full((2, 2, 3), 200, jnp.uint8), "flag": True},
        (2, 3),
        lambda action: -jnp.sum((action - 1) ** 2)[None],
    ),
    "scalar and bool": (lambda: 0.5, (), lambda action: action > 1),
    "integer": (lambda: 2, (1,), lambda action: jnp.round(action[0]).astype(int)),
}


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("case", "x64"), [*((case, False) for case in UNUSUAL_TYPES), ("integer", True)]
)
def test_unusual_dtypes_and_shapes_learn(case, x64):
    make_obs, action_shape, compute_reward = UNUSUAL_TYPES[case]

    def step(key, state, action):  # The state starts as an int, and holds a key.
        next_state = state[0] + 0.5, jax.random.fold_in(key, 1)
        return next_state, make_obs(), compute_reward(action), state[0] > 0.7

    with jax.enable_x64(x64), jax.debug_key_reuse(x64):
        env = Env(lambda key: ((0, key), make_obs()), step, 4, Continuous(action_shape))
        problem = Problem(env, policies.mlp(env, (4,), learn_std=True))
        algo = jaxpg.hapg(problem, optax.adam(0.03), 32, 16, 1)
        state, history = jaxpg.train(algo, jax.random.key(0), 1500, records=10)
        assert flatten_tree(state.params).dtype == (jnp.float64 if x64 else jnp.float32)
        assert int(state.live_steps) == 3 * state.trajectories
        assert history.mean_return[-1] > history.mean_return[0] + 0.3


def make_problem_with_network(apply):
    return Problem(make_walk_env(), policies.gaussian(lambda _: jnp.ones(2), apply))


def check_modified_env(**changes):
    return jaxpg.check(dataclasses.replace(make_walk_env(), **changes))


def make_svrpg(*sizes):
    return jaxpg.svrpg(make_problem(), optax.adam(0.1), *sizes)


def estimate_with_transposed_rewards():
    batch, _ = oracle.enumerate_trajectories(oracle.PARAMS)
    return oracle.make_problem().gradient(oracle.PARAMS, batch._replace(reward=batch.reward.T))


def sample_too_many_episodes():
    problem = oracle.make_lqr_problem()
    return problem.sample(KEY, problem.shapes.params, 2 * 10**9)


# By the message that each must raise.
INVALID_CALLS = {
    "batch_size must be at least 1": lambda: make_svrpg(0, 1, 1),
    "inner_batch_size must be an integer": lambda: make_svrpg(4, 2.5, 1),
    "epoch_length must be at least 1": lambda: make_svrpg(4, 2, 0),
    "batch_size is a size, so it cannot be traced": lambda: jax.eval_shape(
        lambda size: make_svrpg(size, 1, 1), 4
    ),
    "discount must be between 0 and 1": lambda: make_problem(discount=1.5),
    "std must be positive": lambda: make_problem(std=0),
    "unknown baseline 'meen': did you mean mean": lambda: make_problem(baseline="meen"),
    "momentum must be between": lambda: jaxpg.storm_pg(make_problem(), optax.sgd(1), 4, 2, 1.5),
    "refresh_prob must be between": lambda: jaxpg.page_pg(make_problem(), optax.sgd(1), 4, 2, -1),
    "optimizer must be an optax optimiser": lambda: jaxpg.gpomdp(make_problem(), 0.01, 4),
    "raise trajectories or lower batch_size": lambda: jaxpg.train(make_svrpg(10, 2, 1), KEY, 9),
    r"at most 2\*\*32 steps": lambda: jaxpg.gpomdp(
        make_problem(make_walk_env(horizon=10**4)), optax.sgd(1), 10**6
    ),
    r"such as hidden=\(64,\)": lambda: policies.mlp(make_walk_env(), 64),
    r"output has shape \(2,\).*needs shape \(1,\)": lambda: make_problem_with_network(jnp.multiply),
    r"apply\(params, obs\), on one observation float32\[2\]": lambda: make_problem_with_network(
        lambda params, obs: params @ obs[:1]
    ),
    "policies.gaussian": lambda: Problem(make_walk_env(), oracle.POLICY),
    r"std has shape \(3,\)": lambda: make_problem(std=np.ones(3)),
    r"params\['n'\] is not a floating-point array": lambda: Problem(
        make_walk_env(), policies.gaussian(lambda _: {"n": 1}, None)
    ),
    "must return 4 values, not 5": lambda: check_modified_env(step=lambda *_: (0,) * 5),
    "must return 2 values, not 1": lambda: check_modified_env(reset=lambda _: jnp.zeros(2)),
    "one number as reward": lambda: check_modified_env(
        step=lambda k, s, a: (s, jnp.ones(2), jnp.ones(2), False)
    ),
    "same structure and shapes": lambda: check_modified_env(
        step=lambda k, s, a: (s, jnp.ones(3), 0, False)
    ),
    "write jnp.where for `if`": lambda: check_modified_env(
        step=lambda k, s, a: 1 if a[0] > 0 else 0
    ),
    "env must be a jaxpg.Env": lambda: policies.mlp("CartPole-v1"),
    "swap them": lambda: check_modified_env(step=lambda k, s, a: (s, jnp.ones(2), a[0] > 1, a[0])),
    r"baseline returned shape \(6,\)": lambda: compute_all_estimates(
        make_problem(baseline=lambda reward, _: reward.mean(1)), 6
    ),
    "state, info = algo.step": lambda: make_svrpg(4, 2, 1).step((KEY, KEY)),
    "expected one key": lambda: make_svrpg(4, 2, 1).init(0),
    "not a key": lambda: jaxpg.run(make_svrpg(4, 2, 1), jax.random.key(0)),
    "plan must be a Plan": lambda: make_problem(plan="cpu"),
    "devices must be a list": lambda: make_problem(devices=2),
    "expected a gymnax environment": lambda: jaxpg.envs.from_gymnax((None, None)),
    "batch must be a Batch": lambda: oracle.make_problem().gradient(oracle.PARAMS, ()),
    "params has arrays of shapes": lambda: oracle.make_problem().evaluate(KEY, [], 2),
    "batch.reward has shape": estimate_with_transposed_rewards,
    "per_trajectory=True": lambda: oracle.make_problem().sample(
        KEY, oracle.PARAMS, 2, per_trajectory=True
    ),
    r"would take [\d,.]+ GB.*lower count": sample_too_many_episodes,
    r"would take [\d,.]+ GB.*lower seeds": lambda: jaxpg.run(make_svrpg(4, 2, 1), seeds=10**9),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_arguments_raise_informative_errors(message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        INVALID_CALLS[message]()
