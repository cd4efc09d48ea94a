"""What PPO, TRPO and NPG share: episode statistics, budgets, learning and lowering."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from tests.helpers import oracle, tasks
from tests.helpers.actor_critic import make_small_problem

KERNEL_CALL = r"custom_call @jaxpg_"
KEY = jax.random.key(0)


def make_countdown_ppo():
    """Return PPO on episodes of 3 or 9 steps with a reward of -1 each, in segments of 2 steps."""

    def reset(key):
        return jnp.where(jax.random.bernoulli(key), 3, 9), 0.0

    env = jaxpg.Env(reset, lambda _, n, a: (n - 1, 0.0, -1.0, n == 1), 9, jaxpg.Discrete(2))
    return jaxpg.ppo(make_small_problem(env), batch_size=8, segment_length=2, epochs=1)


def test_mean_return_counts_only_complete_episodes():
    algo = make_countdown_ppo()
    state, actual = algo.init(KEY), []
    assert set(state.env_state.rollout_state.state.tolist()) == {3, 9}
    for _ in range(4):
        state, info = algo.step(state)
        actual.append(info.mean_return)
    np.testing.assert_array_equal(actual, [np.nan, -3, -3, -3])
    assert not state.diverged


@pytest.mark.slow
def test_tables_skip_points_before_first_complete_episode():
    runs = jaxpg.run(make_countdown_ppo(), 1, steps=64, evaluations=4, progress=False)
    np.testing.assert_array_equal(runs.curves.train_return, [np.nan, np.nan, -3, -3, -3])
    assert runs.areas("train_return").tolist() == [-3]
    assert "not finite" not in str(jaxpg.table(runs, metric="train_return"))


@pytest.mark.slow
def test_started_episodes_are_counted_and_both_budgets_hold():
    """Episodes have 7 steps with a reward of 1 each, and an update takes 3 steps of 2 of them."""
    env = jaxpg.Env(
        lambda key: (key, 0.0), lambda _, s, a: (s, 0.0, 1.0, False), 7, jaxpg.Discrete(2)
    )
    algo = jaxpg.ppo(make_small_problem(env, hidden=(4,)), None, 2, 3, epochs=1)
    state, history = jaxpg.train(algo, KEY, steps=50, records=50)
    assert (state.updates, int(state.live_steps), state.trajectories) == (8, 48, 8)
    np.testing.assert_array_equal(history.trajectories[5::6], [2, 2, 4, 4, 6, 6, 6, 8])
    np.testing.assert_array_equal(history.mean_return[5::6], [np.nan, np.nan, 7, 7, 7, 7, 7, 7])
    state, _ = jaxpg.train(algo, KEY, trajectories=6, records=50)
    assert (state.updates, int(state.live_steps), state.trajectories) == (7, 42, 6)
    runs = jaxpg.run(algo, 2, 6, evaluations=3, progress=False)
    assert runs.matrix("updates").loc[1].tolist() == [0, 2, 4, 7]
    with pytest.raises(ValueError, match="lower batch_size or segment_length"):
        jaxpg.train(algo, KEY, steps=5)


@pytest.mark.parametrize("method", ["ppo", pytest.param("trpo", marks=pytest.mark.slow)])
def test_batch_of_one_step_learns(method):
    env = jaxpg.Env(
        lambda _: (0, 0.0), lambda _, s, a: (s, 0.0, -((a - 3) ** 2), True), 1, jaxpg.Continuous(())
    )
    policy = jaxpg.policies.gaussian(lambda _: jnp.zeros(()), lambda mean, _: mean)
    problem = make_small_problem(env, policy)
    if method == "ppo":
        algo = jaxpg.ppo(problem, optax.sgd(0.05), 1, 1, epochs=1)
    else:
        algo = jaxpg.trpo(problem, 0.001, 1, 1)
    state, _ = jaxpg.train(algo, KEY, steps=1000)
    assert state.params == pytest.approx(3, abs=1.2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["trpo", "npg", "ppo"])
def test_baseline_algorithms_learn_cartpole(method):
    env = tasks.make_cartpole(horizon=100)
    algo = jaxpg.default_algorithm(env, method, hidden=(8,), segment_length=32)
    runs = jaxpg.run(algo, 3, steps=15_000, evaluations=5, progress=False)
    assert runs.matrix()[0].mean() < 30 and runs.matrix()[15_000].min() > 60
    kl = runs.curves.kl.dropna()
    assert kl.mean() > 0 and (method != "trpo" or 0.003 < kl.median() <= kl.max() <= 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("method", ["default", "trpo", "npg", "hapg"])
def test_training_under_vmap_handles_mixed_dtypes_and_nan_terminal_observations(method, x64):
    def observe(time, is_terminal):
        image = jnp.full((2, 2), time, jnp.uint8)
        return {"image": image, "t": time, "x": jnp.where(is_terminal, jnp.nan, 1.0)}

    def step(key, time, action):
        terminated = jax.random.uniform(key) < 0.2
        return time + 1, observe(time + 1, terminated), action.sum() > 0, terminated

    with jax.enable_x64(x64), jax.debug_key_reuse(True):
        env = jaxpg.Env(lambda _: (0, observe(0, False)), step, 6, jaxpg.Continuous((2, 3)))
        algo = jaxpg.default_algorithm(env, method, hidden=(4,), baseline="critic")
        train = jax.jit(jax.vmap(lambda key: jaxpg.train(algo, key, steps=9000, records=3)))
        states, history = train(oracle.make_keys(2))
    assert not states.diverged.any() and np.asarray(history.mean_return)[:, -1].mean() > 2


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("method", ["default", "trpo"])
def test_training_lowers_for_accelerators_without_kernels(method, platform, monkeypatch):
    monkeypatch.setattr("jaxpg.execution.backend.get_default_plan", lambda: jaxpg.ACCELERATOR)
    algo = jaxpg.default_algorithm(tasks.make_pendulum(), method, hidden=(4,))
    train = jax.jit(jax.vmap(lambda key: jaxpg.train(algo, key, steps=9000)[0].params))
    text = train.trace(oracle.make_keys(2)).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text and "callback" not in text
    assert not re.search(KERNEL_CALL, text)


def test_update_on_cpu_calls_kernels():
    """This also shows that `KERNEL_CALL` matches the text of a kernel's call."""
    algo = jaxpg.ppo(make_small_problem(tasks.make_pendulum(), hidden=(4,)), None, 2, 4, epochs=1)
    text = jax.jit(algo.step).lower(jax.eval_shape(algo.init, KEY)).as_text()
    assert re.search(KERNEL_CALL, text)
