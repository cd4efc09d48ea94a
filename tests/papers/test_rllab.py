"""The robot experiments of Papini et al. (2018) and Shen et al. (2019), at small sizes."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxpg.papers import papini2018, shen2019


def get_batch_sizes(algo):
    return [phase.size for phase in algo.method.phases]


def test_shen_batch_sizes_match_the_paper():
    algorithms = [shen2019.make_algorithm("Swimmer-v5", method) for method in shen2019.METHODS]
    assert list(map(get_batch_sizes, algorithms)) == [[100], [100, 10], [10]]


def test_papini_batch_sizes_and_sign_steps_match_the_paper():
    algorithms = list(map(papini2018.TASKS["swimmer"].make_algorithm, papini2018.METHODS))
    assert list(map(get_batch_sizes, algorithms)) == [[10], [100, 10], [100, 10]]
    sign_optimizer = algorithms[2].parts["optimizer"]
    _, opt_state = sign_optimizer.update(jnp.array([5.0, 5.0]), sign_optimizer.init(jnp.zeros(2)))
    updates, _ = sign_optimizer.update(jnp.array([-0.1, 9.0]), opt_state)
    np.testing.assert_allclose(updates, [1e-3, -1e-3], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), [("swimmer", "SVRPG"), ("half-cheetah", "GPOMDP")])
def test_papini_experiment_completes_its_budget(run_small_experiment, name, method):
    task = papini2018.TASKS[name]._replace(hidden=(), trajectories=200)
    table = run_small_experiment(name, papini2018, HORIZON=10, METHODS=[method], TASKS={name: task})
    assert table.trajectories[method] == 200 and np.isfinite(table.area[method])


@pytest.mark.slow
def test_shen_experiment_completes_its_budget_and_learns(run_small_experiment):
    table = run_small_experiment(
        "hapg",
        shen2019,
        METHODS=["HAPG"],
        TASKS={"Reacher-v5": shen2019.Task(horizon=10, steps=5000)},
        STEPS_PER_BATCH=200,
        STEPS_PER_INNER_BATCH=40,
    )
    assert table.steps["HAPG"] == 5000 and table["final return"]["HAPG"] > table.area["HAPG"]
