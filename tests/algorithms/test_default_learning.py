"""`default_algorithm` learns small tasks with every method's default settings."""

import jax.numpy as jnp
import pytest

import jaxpg
from jaxpg.algorithms.default import EPISODIC_METHODS
from jaxpg.papers.published_returns import SMALL_TASK_TARGETS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "task", [task for task, target in SMALL_TASK_TARGETS.items() if not target.is_published]
)
def test_default_reaches_target_and_counts_calibration_trajectories(task):
    target, algo = SMALL_TASK_TARGETS[task], jaxpg.default_algorithm(jaxpg.envs.make(task))
    runs = jaxpg.run(algo, 4, steps=target.steps, evaluations=4, progress=False)
    assert runs.matrix().mean().max() >= target.value
    initial_rows = runs.curves[runs.curves.steps == 0]
    assert (initial_rows.sampled == 8).all() and (initial_rows.live_steps > 8).all()


def test_default_distinguishes_observations_outside_the_initial_range():
    """The optimal policy walks to x = 25 and stays there, for a return of −12."""

    def step(key, x, action):
        x += jnp.clip(action, -1, 1)
        return x, x, -jnp.abs(x - 25) / 25, False

    env = jaxpg.Env(lambda _: (0.0, 0.0), step, 100, jaxpg.Continuous(()))
    runs = jaxpg.run(jaxpg.default_algorithm(env), 3, 2000, evaluations=1, progress=False)
    assert runs.matrix()[2000].median() > -16
    action_below_goal, action_above_goal = runs.agent(0).act([15.0, 60.0])
    assert action_below_goal > 0.5 and action_above_goal < -0.5


@pytest.mark.parametrize("method", EPISODIC_METHODS)
def test_episodic_method_learns_cartpole_with_its_defaults(method):
    algo = jaxpg.default_algorithm(jaxpg.envs.make("CartPole-v1"), method)
    assert jaxpg.run(algo, 20, 2500, evaluations=1, progress=False).matrix()[2500].mean() > 300
