"""`league`: fourteen methods on eight tasks, with equal tuning and equal environment steps."""

from functools import partial
from itertools import product
from pathlib import Path

import optax
import pandas as pd

import jaxpg
from jaxpg.algorithms.actor_critic.presets import create_standard_problem
from jaxpg.algorithms.default import EPISODIC_METHODS, NORMALIZED_STEP_SIZES
from jaxpg.analysis.report_files import create_figure, save_figure, save_table
from jaxpg.analysis.scores import Scores
from jaxpg.analysis.tables import TableField, build_table, make_field
from jaxpg.core.types import FloatLike
from jaxpg.papers.measurements import Jobs, extract_returns, group_rows
from jaxpg.papers.reporting import save_curve_table
from jaxpg.papers.tuning import TUNING_SEEDS, tune_and_run

STEP_BUDGETS = {
    "Cartpole-rllab": 50_000,
    "Acrobot-v1": 100_000,
    "Pendulum-v1": 200_000,
    "Reacher-misc": 100_000,
    "Swimmer-v5": 200_000,
    "HalfCheetah-v5": 200_000,
    "Hopper-v5": 200_000,
    "Walker2d-v5": 200_000,
}
UNCORRECTED_METHODS = ("reinforce", "gpomdp", "n_pg_igt")
PLOTTED_METHODS = ("default", "ppo", "trpo", "gpomdp", "svrpg")
TUNING_GRID: dict[str, list] = {"step": [0.001, 0.003, 0.01, 0.03], "discount": [0.99, 0.998]}
# For each actor-critic method, the keyword of its step size, and its ratio to the grid's `step`.
ACTOR_CRITIC_STEP_SIZES = {
    "default": ("learning_rate", 1),
    "ppo": ("learning_rate", 0.1),
    "trpo": ("max_kl", 3),
    "npg": ("step_kl", 3),
}
# The ratios of the episodic methods' step sizes to the grid's `step`.
ADAM_STEP_FACTOR, NORMALIZED_STEP_FACTOR = 0.3, 100
METHODS = (*ACTOR_CRITIC_STEP_SIZES, *EPISODIC_METHODS)


def make_algorithm(
    env: jaxpg.Env, method: str, step: FloatLike, discount: FloatLike
) -> jaxpg.Algorithm:
    """Return `method`. Episodic methods get PPO's policy, and Adam or their normalised step."""
    if method in ACTOR_CRITIC_STEP_SIZES:
        keyword, factor = ACTOR_CRITIC_STEP_SIZES[method]
        return jaxpg.default_algorithm(env, method, discount=discount, **{keyword: factor * step})
    # Two epochs suffice: these batches are smaller than PPO's, and each fit uses 1,024 steps.
    problem = create_standard_problem(env, discount=discount, baseline=jaxpg.Critic(epochs=2))
    build_method, settings = EPISODIC_METHODS[method]
    if method in NORMALIZED_STEP_SIZES:
        optimizer = jaxpg.normalized(jaxpg.harmonic(NORMALIZED_STEP_FACTOR * step))
    else:
        optimizer = optax.adam(ADAM_STEP_FACTOR * step)
    return build_method(problem, optimizer, **settings)


def list_jobs(directory: Path, seed_count: int) -> Jobs:
    """Return a job for each task and method, which tunes the method and runs the best cell."""

    def run_tuned_method(task: str, method: str) -> pd.DataFrame:
        runs = tune_and_run(
            partial(make_algorithm, jaxpg.envs.make(task), method),
            TUNING_GRID,
            seed_count,
            directory / "league" / method / task,
            tuning_seeds=TUNING_SEEDS[:3],
            steps=STEP_BUDGETS[task],
            evaluations=10,
            eval_trajectories=8,
        )
        return extract_returns(runs, task=task, method=method)

    combinations = product(STEP_BUDGETS, METHODS)
    return {", ".join(labels): partial(run_tuned_method, *labels) for labels in combinations}


def write_report(measurements: pd.DataFrame, directory: Path) -> None:
    """Write the ranking, the scores on each task, the chosen settings, and the curves."""
    curves = {
        method: group_rows(rows, "task")
        for method, rows in group_rows(measurements, "method").items()
    }
    scores = jaxpg.scores(curves)
    save_table(scores.table(against="gpomdp"), directory / "league")
    save_table(jaxpg.scores(curves, of="final").table(against="gpomdp"), directory / "league-final")
    task_rows = [_make_task_score_fields(scores, method) for method in scores.ranking()]
    save_table(build_table(task_rows), directory / "league-tasks")
    chosen_cells = measurements.groupby(["task", "method", *TUNING_GRID], sort=False)
    details = {", ".join(map(str, labels)): rows for labels, rows in chosen_cells}
    save_curve_table(details, directory / "league-details")
    _write_figures(curves, scores, directory)


def _make_task_score_fields(scores: Scores, method: str) -> list[TableField]:
    means = zip(scores.ranges, scores.values[method].mean(axis=0), strict=True)
    fields = [TableField(f"{task} score", f"{mean:z.2f}", {task: mean}) for task, mean in means]
    return [make_field("method", "label", method), *fields]


def _write_figures(
    curves: dict[str, dict[str, pd.DataFrame]], scores: Scores, directory: Path
) -> None:
    """Write the scores and the learning curves. `curves` is indexed by method and task."""
    # Lines for all methods would be unreadable: add only the best variance-reduced one.
    excluded = (*ACTOR_CRITIC_STEP_SIZES, *UNCORRECTED_METHODS)
    best_variance_reduced = [method for method in scores.ranking() if method not in excluded][:1]
    methods = [name for name in METHODS if name in (*PLOTTED_METHODS, *best_variance_reduced)]

    figure, (score_ax, profile_ax) = create_figure(2)
    jaxpg.plot_scores(scores, score_ax)
    plotted_scores = Scores({method: scores.values[method] for method in methods}, scores.ranges)
    jaxpg.plot_profiles(plotted_scores, profile_ax)
    save_figure(figure, directory / "league")

    figure, axes = create_figure(len(scores.ranges))
    for ax, task in zip(axes, scores.ranges, strict=True):
        jaxpg.plot({method: curves[method][task] for method in methods}, ax).set_title(task)
    save_figure(figure, directory / "league-curves")
