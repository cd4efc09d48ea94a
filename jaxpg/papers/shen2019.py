"""`hapg`: HAPG against REINFORCE on five robots, with the settings of Shen et al. (2019)."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import jaxpg
from jaxpg.papers import rllab
from jaxpg.papers.measurements import Jobs, extract_returns


class Task(NamedTuple):
    """The maximum length of an episode and the budget, both in environment steps."""

    horizon: int
    steps: int


# Only Swimmer's settings were released, so all tasks use them.
STEPS_PER_BATCH, STEPS_PER_INNER_BATCH = 50_000, 5_000
EPOCH_LENGTH, STEP_LENGTH = 10, 0.01
METHODS = ["REINFORCE", "HAPG", "REINFORCE with the small batch"]
TASKS = {
    "Swimmer-v5": Task(500, 10_000_000),
    "Walker2d-v5": Task(500, 10_000_000),
    "Reacher-v5": Task(50, 10_000_000),
    "Humanoid-v5": Task(500, 500_000),
    "HumanoidStandup-v5": Task(500, 500_000),
}


def make_algorithm(task: str, method: str) -> jaxpg.Algorithm:
    """Return one of `METHODS`. A batch has the paper's steps if no episode terminates early."""
    horizon = TASKS[task].horizon
    problem = rllab.make_problem(task, horizon, (32, 32), discount=0.995, baseline="linear")
    optimizer = jaxpg.normalized(STEP_LENGTH)
    batch_size, inner_batch_size = STEPS_PER_BATCH // horizon, STEPS_PER_INNER_BATCH // horizon
    if method == "HAPG":
        return jaxpg.hapg(problem, optimizer, batch_size, inner_batch_size, EPOCH_LENGTH)
    # The paper's REINFORCE weights each action by its return-to-go, which is GPOMDP's estimator.
    return jaxpg.gpomdp(
        problem, optimizer, batch_size if method == "REINFORCE" else inner_batch_size
    )


def list_jobs(directory: Path, seed_count: int) -> Jobs:
    """Return a job for each task, with the paper's two methods and the control that it lacks."""

    def run_methods(task: str) -> pd.DataFrame:
        runs = jaxpg.sweep(
            partial(make_algorithm, task),
            {"method": METHODS},
            seed_count,
            steps=TASKS[task].steps,
            evaluations=10,
            eval_trajectories=16,
            out=directory / "hapg" / task,
        )
        return extract_returns(runs, task=task)

    return {task: partial(run_methods, task) for task in TASKS}
