"""`swimmer`, `half-cheetah`: SVRPG against GPOMDP, with the settings of Papini et al. (2018)."""

from pathlib import Path
from typing import NamedTuple

import optax
import pandas as pd

import jaxpg
from jaxpg.papers import rllab
from jaxpg.papers.measurements import Jobs, extract_returns

HORIZON = 500
SVRPG_LEARNING_RATE = 0.001
BATCH_SIZE, INNER_BATCH_SIZE, MAX_EPOCH_LENGTH = 100, 10, 20
METHODS = ["GPOMDP", "SVRPG", "SVRPG with sign steps"]


class Task(NamedTuple):
    """An environment, and the paper's settings for it."""

    env_name: str
    hidden: tuple[int, ...]
    discount: float
    baseline: str | None
    gpomdp_learning_rate: float
    gpomdp_batch_size: int
    trajectories: int

    def make_algorithm(self, method: str) -> jaxpg.Algorithm:
        """Return one of `METHODS`. The last is SVRPG as the authors' released code runs it."""
        problem = rllab.make_problem(
            self.env_name, HORIZON, self.hidden, self.discount, self.baseline
        )
        if method == "GPOMDP":
            optimizer = optax.adam(self.gpomdp_learning_rate, b2=0.99)
            return jaxpg.gpomdp(problem, optimizer, self.gpomdp_batch_size)
        sizes = BATCH_SIZE, INNER_BATCH_SIZE, MAX_EPOCH_LENGTH
        if method == "SVRPG":
            return jaxpg.practical_svrpg(problem, SVRPG_LEARNING_RATE, *sizes, self_normalize=True)
        # Without its moment estimates, Adam steps by the sign of each element of the gradient.
        return jaxpg.svrpg(
            problem,
            optax.adam(SVRPG_LEARNING_RATE, 0.0, 0.0),
            *sizes,
            schedule=jaxpg.parts.adaptive(MAX_EPOCH_LENGTH),
            correction=jaxpg.parts.importance(self_normalize=True),
            inner_optimizer=optax.adam(SVRPG_LEARNING_RATE / 2, 0.0, 0.0),
        )


TASKS = {
    "swimmer": Task(
        env_name="Swimmer-v5",
        hidden=(32, 32),
        discount=0.995,
        baseline=None,
        gpomdp_learning_rate=0.001,
        gpomdp_batch_size=10,
        trajectories=20_000,
    ),
    "half-cheetah": Task(
        env_name="HalfCheetah-v5",
        hidden=(100, 50, 25),
        discount=0.99,
        baseline="linear",
        gpomdp_learning_rate=0.01,
        gpomdp_batch_size=100,
        trajectories=50_000,
    ),
}


def list_jobs(name: str, directory: Path, seed_count: int) -> Jobs:
    """Return one job, which runs all methods on `TASKS[name]` with the paper's budget."""
    task = TASKS[name]

    def run_methods() -> pd.DataFrame:
        runs = jaxpg.sweep(
            task.make_algorithm,
            {"method": METHODS},
            seed_count,
            task.trajectories,
            evaluations=25,
            eval_trajectories=16,
            out=directory / name,
        )
        return extract_returns(runs, task=task.env_name)

    return {task.env_name: run_methods}
