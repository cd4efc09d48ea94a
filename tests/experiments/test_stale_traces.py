"""`run` and `sweep` use the values that variables have when a cell is built."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg

HORIZON = 5


def create_problem(get_reward, **options):
    def step(key, state, action):
        return state, 1.0, get_reward(), False

    env = jaxpg.Env(lambda key: (0, 1.0), step, HORIZON, jaxpg.Continuous(()))
    policy = jaxpg.policies.gaussian(lambda key: jnp.zeros(()), lambda mean, obs: mean)
    return jaxpg.Problem(env, policy, plan=jaxpg.PLAIN, **options)


def create_custom_method(problem):
    return jaxpg.method(problem, lambda key, params: 0, lambda key, params, *_: (params, 0, {}), 2)


def create_phased_method(problem):
    """Return a method that has no template, so that its programs trace the user's functions."""
    method = create_custom_method(problem).method
    return jaxpg.phased_method(problem, method.init, method.update, method.phases)


def check_cell_rewards(make_algo, values):
    runs = jaxpg.sweep(make_algo, {"value": values}, 1, 2, 1, 2, progress=False)
    final_rows = runs.curves.groupby("value").last()
    expected = [HORIZON * value for value in values]
    assert final_rows["return"].tolist() == final_rows["train_return"].tolist() == expected
    return runs


@pytest.mark.parametrize("values", [[1, 2], [1.0, 2.0]])
def test_each_cell_reads_its_value_of_shared_config(values):
    config = SimpleNamespace()
    get_reward = jax.jit(lambda: config.value * 1.0)

    def make_algo(value):
        config.value = value
        return create_phased_method(create_problem(get_reward))

    runs = check_cell_rewards(make_algo, values)
    assert not isinstance(config.value, jax.core.Tracer)
    config.value = 100
    assert runs.agent(value=values[0]).episode(jax.random.key(0)).rewards.sum() == HORIZON


@pytest.mark.parametrize(
    "create_algo",
    [create_phased_method, pytest.param(create_custom_method, marks=pytest.mark.slow)],
)
def test_each_cell_reads_its_arrays_after_in_place_edits(create_algo):
    # JAX caches its copy of a float64 array, and a large float32 array is not copied at all.
    float64_table, float32_table = np.zeros(3), np.zeros(2000, np.float32)

    def make_algo(value):
        float64_table[:] = float32_table[:] = value
        tables = float64_table, float32_table
        return create_algo(create_problem(lambda: sum(map(jnp.max, tables)) / 2))

    check_cell_rewards(make_algo, [1, 2])


def test_callback_reads_config_of_its_cell():
    config, result_shape = SimpleNamespace(), jax.ShapeDtypeStruct((), jnp.float32)

    def get_reward():
        return jax.pure_callback(lambda: np.float32(config.value), result_shape)

    def make_algo(value):
        config.value = value
        return create_phased_method(create_problem(get_reward))

    check_cell_rewards(make_algo, [1, 2])


@pytest.mark.parametrize(
    "create_algo",
    [
        create_phased_method,
        pytest.param(create_custom_method, marks=pytest.mark.slow),
        lambda problem: jaxpg.gpomdp(problem, optax.sgd(0.0), 2),
        pytest.param(lambda x: jaxpg.ppo(x, None, 2, HORIZON, epochs=1), marks=pytest.mark.slow),
    ],
)
def test_second_run_reads_changed_variable_inside_control_flow(create_algo):
    config = SimpleNamespace()

    def add_scale(total, _):
        return total + config.scale, None

    config.scale = 1.0
    algo = create_algo(create_problem(lambda: jax.lax.scan(add_scale, 0.0, length=1)[0]))
    for config.scale in (1.0, 2.0):
        runs = jaxpg.run(algo, 1, steps=10, evaluations=1, eval_trajectories=2, progress=False)
        final_row = runs.curves.iloc[-1]
        assert final_row["return"] == final_row["train_return"] == HORIZON * config.scale


@pytest.mark.slow
def test_second_run_reads_changed_variables_in_custom_update():
    config = SimpleNamespace()
    get_jitted_rate = jax.jit(lambda: jnp.asarray(config.jitted_rate))

    def update(key, params, memory, batch):
        return params + config.rate + get_jitted_rate(), memory, {}

    algo = jaxpg.method(create_problem(lambda: 0.0), lambda key, params: (), update, 2)
    for config.rate, config.jitted_rate in ((1.0, 10.0), (2.0, 10.0), (2.0, 20.0)):
        runs = jaxpg.run(algo, 1, 2, 0, progress=False)
        assert runs.params(0) == config.rate + config.jitted_rate


@pytest.mark.slow
def test_run_works_with_jit_disabled():
    algo = create_phased_method(create_problem(lambda: 3.0))
    with jax.disable_jit():
        runs = jaxpg.run(algo, 1, 2, 0, progress=False)
    assert runs.curves["train_return"].tolist() == [3 * HORIZON]
