"""The experiments `default`, `robots` and `other-tasks`, with a mock algorithm on small tasks."""

import optax
import pytest

import jaxpg
from jaxpg.papers import published_returns

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def mock_default_algorithm(monkeypatch):
    def make_algorithm(env, method):
        """Return GPOMDP, which compiles quickly. As "ppo" it does not learn."""
        problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()))
        return jaxpg.gpomdp(problem, optax.adam(0.0 if method == "ppo" else 0.1), 4)

    monkeypatch.setattr(jaxpg, "default_algorithm", make_algorithm)


def test_small_task_report_shows_that_the_target_is_reached(run_small_experiment):
    targets = {"Chain-exact": published_returns.Target(0.5, 2000)}
    row = run_small_experiment("default", published_returns, SMALL_TASK_TARGETS=targets).iloc[0]
    assert row["reached at"] != "never" and row["best by then"] > 0.5


def test_robot_report_divides_by_the_published_return(run_small_experiment):
    table = run_small_experiment(
        "robots",
        published_returns,
        ROBOT_METHODS=("default",),
        ROBOT_TARGETS={"Cartpole-rllab": 100},
        ROBOT_REPORT_STEPS=(500, 4000),
    )
    assert table.share.iloc[2] == pytest.approx(table["Cartpole-rllab"].iloc[2] / 100)


def test_other_task_report_has_a_column_per_method(run_small_experiment):
    row = run_small_experiment(
        "other-tasks", published_returns, OTHER_TASKS=("LQR-exact",), OTHER_TASK_STEPS=2000
    ).iloc[0]
    gains = row[["default", "ppo"]] - row["untrained"]
    assert gains["default"] > 2 * gains["ppo"] >= 0
