"""The driver: phases, divergence, and budgets in steps."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpg
from jaxpg.algorithms.counts import Count, compute_even_points
from jaxpg.estimators.batch_estimator import Episodes
from jaxpg.networks.distributions import Categorical, Gaussian, Joint, flag_empty_support
from tests.helpers import oracle
from tests.helpers.actor_critic import make_small_problem

KEY = jax.random.key(3)


@pytest.mark.parametrize("plan", [jaxpg.CPU, jaxpg.ACCELERATOR])
def test_phases_are_sampled_and_counted_only_when_due(plan):
    problem, keys = oracle.make_problem(plan=plan), oracle.make_keys(3)

    def make_phase(size, due=None):
        def collect(key, params, memory):
            episodes = problem.evaluate(key, params, size)
            return episodes.lengths.sum(), episodes

        return jaxpg.Phase(size, collect, due)

    def update(key, params, memory, step_counts):
        is_large_due, total = jax.random.bernoulli(key, 0.3), memory[1] + sum(step_counts)
        return params, (is_large_due, total), {"is_large": step_counts[1] > 0}

    phases = [make_phase(2), make_phase(20, lambda memory: memory[0])]
    algo = jaxpg.phased_method(problem, lambda *_: (True, 0), update, phases)
    states, _ = jax.vmap(lambda key: jaxpg.train(algo, key, 200))(keys)
    np.testing.assert_array_equal(states.memory[1], states.live_steps.value)
    state, costs = algo.init(keys[1]), set()
    while state.updates < states.updates[1]:
        cost = algo.count_next_trajectories(state)
        state, info = algo.step(state)
        costs.add((int(cost), bool(info.is_large)))
    assert costs == {(2, False), (22, True)}
    assert (state.trajectories, state.memory[1]) == (states.trajectories[1], states.memory[1][1])


def test_memory_may_be_infinite_but_diverges_on_nan():
    def update(key, params, memory, batch):
        best, countdown = memory
        return params, (best, jnp.sqrt(countdown - 2) ** 2), {}

    algo = jaxpg.method(oracle.make_problem(), lambda *_: (-jnp.inf, 5.0), update, 4)
    state, _ = jaxpg.train(algo, KEY, 100)
    assert (state.diverged_at, state.memory[1]) == (12, pytest.approx(1))


@pytest.mark.parametrize(
    ("method", "plan"),
    [
        ("ppo", jaxpg.CPU),
        ("gpomdp", jaxpg.ACCELERATOR),
        pytest.param("gpomdp", jaxpg.CPU, marks=pytest.mark.slow),
        pytest.param("trpo", jaxpg.PLAIN, marks=pytest.mark.slow),
    ],
)
def test_live_step_with_every_action_masked_diverges(method, plan):
    """Episodes have the steps 0, 1 and 2, and every action is masked from `first_masked` on."""
    env = jaxpg.Env(
        lambda _: (0, 0), lambda _, t, a: (t + 1, t + 1, 1.0 * a, t == 2), 5, jaxpg.Discrete(2)
    )
    make_algo = {
        "ppo": lambda problem: jaxpg.ppo(problem, batch_size=2, segment_length=2, epochs=1),
        "gpomdp": lambda problem: jaxpg.gpomdp(problem, optax.sgd(0.1), 2),
        "trpo": lambda problem: jaxpg.trpo(problem, batch_size=2, segment_length=2),
    }[method]

    @jax.jit
    def is_diverged(first_masked):
        policy = jaxpg.policies.categorical(
            lambda _: jnp.zeros(2), lambda logits, t: jnp.where(t < first_masked, logits, -jnp.inf)
        )
        algo = make_algo(make_small_problem(env, policy, plan=plan))
        state, _ = algo.step(algo.init(jax.random.key(0)))
        return state.diverged

    assert is_diverged(1) and not is_diverged(3)


def test_one_fully_masked_row_of_composite_action_makes_reward_nan():
    def compute_reward(last_logit):
        rows = Categorical(jnp.array([[0.0, -jnp.inf], [-jnp.inf, last_logit]]))
        return flag_empty_support(Joint({"a": Gaussian(0.0, 1.0), "b": rows}), 2.0)

    assert compute_reward(-1e30) == 2 and np.isnan(compute_reward(-jnp.inf))


@pytest.mark.slow
def test_step_budget_reports_last_iterate_within_each_point(tmp_path):
    algo = jaxpg.default_algorithm(jaxpg.envs.make("Cartpole-rllab", horizon=20), "svrpg")
    states = [algo.init(KEY)]
    while int(states[-1].live_steps) <= 3000:
        states.append(algo.step(states[-1])[0])

    def get_counts_at(point):
        state = [states[0], *(x for x in states if int(x.live_steps) <= point)][-1]
        return int(state.trajectories), int(state.updates), int(state.live_steps)

    state, history = jaxpg.train(algo, KEY, steps=3000, records=6)
    chex.assert_trees_all_close(state, states[-2], rtol=1e-3, atol=1e-4)
    assert history.steps.value.tolist() == list(range(500, 3001, 500))
    actual = zip(history.trajectories, history.updates, history.live_steps.value, strict=True)
    assert list(actual) == list(map(get_counts_at, history.steps.value))

    jaxpg.run(algo, [3], steps=1500, evaluations=30, out=tmp_path, progress=False)
    runs = jaxpg.run(algo, [3], steps=3000, evaluations=60, out=tmp_path, progress=False)
    assert runs.curves.steps.tolist() == list(range(0, 3001, 50))
    actual = runs.curves[["sampled", "updates", "live_steps"]].itertuples(index=False, name=None)
    assert list(actual) == list(map(get_counts_at, runs.curves.steps))
    assert runs.settings["steps"] == jaxpg.table(runs).frame["steps"][0] == 3000
    with pytest.raises(ValueError, match="steps=40 allowed no update"):
        jaxpg.run(algo, [3], steps=40, evaluations=60, progress=False)
    with pytest.raises(TypeError, match="either trajectories or steps"):
        jaxpg.run(algo, trajectories=100, steps=100)
    with pytest.raises(TypeError, match="either trajectories or steps"):
        jaxpg.train(algo, KEY, trajectories=100, steps=100)


def test_budgets_and_counts_exceed_32_bits():
    """The phase reports 2²⁸ steps without sampling them."""
    episodes = Episodes(jnp.ones(4), jnp.ones(4), jnp.full(4, 2**26))

    def update(key, params, memory, summaries):
        return params, memory, {}

    phases = [jaxpg.Phase(4, lambda *_: ((), episodes))]
    algo = jaxpg.phased_method(oracle.make_problem(), lambda *_: (), update, phases)
    budget = 40 * 2**28 + 5
    initial_state = algo.init(KEY)._replace(sampled=Count.from_int(2**32 - 8))
    state, history = jaxpg.train(algo, initial_state, steps=budget, records=4)
    assert (int(state.live_steps), int(state.sampled)) == (budget - 5, 2**32 + 152)
    assert history.updates.tolist() == [10, 20, 30, 40]
    curves = jaxpg.run(algo, 1, steps=budget, evaluations=4, progress=False).curves
    assert curves.steps.tolist() == [budget * index // 4 for index in range(5)]
    assert curves.live_steps.tolist() == [10 * index * 2**28 for index in range(5)]


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**61), st.integers(0, 2**61), st.sampled_from([1, 7, 2**15]))
def test_even_points_match_python_integer_arithmetic(start, span, count):
    bounds = Count.from_int(start), Count.from_int(start + span)
    actual = jax.jit(compute_even_points, static_argnums=2)(*bounds, count)
    assert actual.value.tolist() == [start + span * i // count for i in range(1, count + 1)]
