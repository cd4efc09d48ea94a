"""`default`, `robots`, `other-tasks`: the default and the baseline algorithms against targets."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jaxpg
from jaxpg.analysis.report_files import create_figure, save_figure
from jaxpg.papers.measurements import Jobs, extract_returns, group_rows
from jaxpg.papers.reporting import save_frame_table


class Target(NamedTuple):
    """A return, and the budget of environment steps within which to reach it."""

    value: float
    steps: int
    is_published: bool = False  # A published value is rounded: see `PUBLISHED_TOLERANCE`.


# A published target is lowered by this fraction of its distance from the untrained return.
PUBLISHED_TOLERANCE = 0.05
SMALL_TASK_TARGETS = {
    "Cartpole-rllab": Target(900, 22_000),
    "MountainCar-rllab": Target(90, 140_000),
    "CartPole-v1": Target(475, 66_000),
    # gymnax publishes these for its PPO, which has different settings for each task.
    "Pendulum-v1": Target(-130, 1_000_000, is_published=True),
    "MountainCarContinuous-v0": Target(92, 1_000_000, is_published=True),
    "FourRooms-misc": Target(1, 200_000, is_published=True),
    "Acrobot-v1": Target(-80, 500_000, is_published=True),
    "Catch-bsuite": Target(1, 100_000, is_published=True),
}
SMALL_TASK_HEADINGS = {
    "label": "task",
    "target": "target return",
    "by": "budget (steps)",
    "reached at": "steps to reach the target",
    "best by half": "best return in half the budget",
    "best by then": "best return in the budget",
    "lowest from then on": "lowest return after the budget",
}

# Tianshou's PPO after a million steps, on version 3 of the tasks.
ROBOT_TARGETS = {"HalfCheetah-v5": 5784, "Hopper-v5": 2609, "Walker2d-v5": 3589, "Ant-v5": 3258}
ROBOT_METHODS = ("default", "ppo", "trpo", "npg")
ROBOT_REPORT_STEPS = (400_000, 750_000, 1_000_000)

OTHER_TASKS = ("Reacher-misc", "PointRobot-misc", "MountainCar-v0")
OTHER_TASK_METHODS = ("default", "ppo")
OTHER_TASK_STEPS = 200_000


def list_small_task_jobs(directory: Path, seed_count: int) -> Jobs:
    """Return a job for each small task. An unpublished target runs for twice its budget."""
    jobs: Jobs = {}
    for task, target in SMALL_TASK_TARGETS.items():
        steps = target.steps if target.is_published else 2 * target.steps
        jobs[task] = partial(_run_method, directory, seed_count, task, "default", steps, 40)
    return jobs


def write_small_task_report(measurements: pd.DataFrame, directory: Path) -> None:
    """Write when each mean curve reached its target, and its lowest return after the budget."""
    tasks = group_rows(measurements, "task")
    figure, axes = create_figure(len(tasks))
    table_rows = []
    for ax, (task, rows) in zip(axes, tasks.items(), strict=True):
        curve, target = _compute_mean_curve(rows), SMALL_TASK_TARGETS[task]
        tolerance = PUBLISHED_TOLERANCE if target.is_published else 0.0
        threshold = target.value - tolerance * (target.value - curve[0])
        steps_at_target = curve.index[curve >= threshold]
        table_rows.append(
            {
                "label": task,
                "target": threshold,
                "by": f"{target.steps:,}",
                "reached at": f"{steps_at_target[0]:,}" if len(steps_at_target) else "never",
                "best by half": curve.loc[: target.steps // 2].max(),
                "best by then": curve.loc[: target.steps].max(),
                "lowest from then on": (
                    np.nan if target.is_published else curve.loc[target.steps :].min()
                ),
            }
        )
        jaxpg.plot({"default_algorithm": rows}, ax).set_title(task)
        ax.axhline(threshold, color="black", linewidth=1)
    save_frame_table(pd.DataFrame(table_rows), directory / "default", SMALL_TASK_HEADINGS)
    save_figure(figure, directory / "default")


def list_robot_jobs(directory: Path, seed_count: int) -> Jobs:
    """Return a job for each method and robot. Only the default runs on Ant."""
    steps = ROBOT_REPORT_STEPS[-1]
    return {
        f"{task}, {method}": partial(_run_method, directory, seed_count, task, method, steps, 20)
        for method, task in product(ROBOT_METHODS, ROBOT_TARGETS)
        if method == "default" or task != "Ant-v5"
    }


def write_robot_report(measurements: pd.DataFrame, directory: Path) -> None:
    """Write the best mean returns, and the geometric mean of their ratios to the published ones."""
    table_rows: list[dict[str, Any]] = [{"label": "Tianshou's PPO", **ROBOT_TARGETS}]
    for method, method_rows in group_rows(measurements, "method").items():
        tasks = group_rows(method_rows, "task")
        curves = {task: _compute_mean_curve(rows) for task, rows in tasks.items()}
        for steps in ROBOT_REPORT_STEPS if method == "default" else ROBOT_REPORT_STEPS[-1:]:
            best_returns = {task: curve.loc[:steps].max() for task, curve in curves.items()}
            ratios = [max(value, 0) / ROBOT_TARGETS[task] for task, value in best_returns.items()]
            mean_ratio = float(np.prod(ratios) ** (1 / len(ratios)))
            table_rows.append(
                {"label": f"{method}, by {steps:,}", **best_returns, "share": mean_ratio}
            )
    headings = {
        "label": "method, by number of steps",
        **{task: f"{task} return" for task in ROBOT_TARGETS},
        "share": "ratio to Tianshou's PPO (geometric mean)",
    }
    save_frame_table(pd.DataFrame(table_rows), directory / "robots", headings)

    figure, axes = create_figure(len(ROBOT_TARGETS))
    for ax, (task, rows) in zip(axes, group_rows(measurements, "task").items(), strict=True):
        jaxpg.plot(group_rows(rows, "method"), ax).set_title(task)
        ax.axhline(ROBOT_TARGETS[task], color="black", linewidth=1)
    save_figure(figure, directory / "robots")


def list_other_task_jobs(directory: Path, seed_count: int) -> Jobs:
    """Return jobs that compare the default with standard PPO on tasks that have no target."""
    return {
        f"{task}, {method}": partial(
            _run_method, directory, seed_count, task, method, OTHER_TASK_STEPS, 10
        )
        for task, method in product(OTHER_TASKS, OTHER_TASK_METHODS)
    }


def write_other_task_report(measurements: pd.DataFrame, directory: Path) -> None:
    """Write the untrained return and the maximum of each method's mean curve."""
    table_rows = []
    for task, task_rows in group_rows(measurements, "task").items():
        methods = group_rows(task_rows, "method")
        curves = {method: _compute_mean_curve(rows) for method, rows in methods.items()}
        best_returns = {method: curve.max() for method, curve in curves.items()}
        table_rows.append({"label": task, "untrained": curves["default"][0], **best_returns})
    headings = {"label": "task", "untrained": "untrained return"}
    headings |= {method: f"best return of {method}" for method in OTHER_TASK_METHODS}
    save_frame_table(pd.DataFrame(table_rows), directory / "other-tasks", headings)


def _run_method(
    directory: Path, seed_count: int, task: str, method: str, steps: int, evaluation_count: int
) -> pd.DataFrame:
    """Return the curves of `default_algorithm(env, method)` on `task`, for a budget of `steps`."""
    # Ant's 78 contact forces would be three quarters of its observation.
    parameters: dict[str, Any] = (
        {"include_cfrc_ext_in_observation": False} if task == "Ant-v5" else {}
    )
    runs = jaxpg.run(
        jaxpg.default_algorithm(jaxpg.envs.make(task, **parameters), method),
        seed_count,
        steps=steps,
        evaluations=evaluation_count,
        eval_trajectories=16,
        out=directory / method / task,
    )
    return extract_returns(runs, task=task, method=method)


def _compute_mean_curve(rows: pd.DataFrame) -> pd.Series:
    """Return the mean return over seeds, indexed by environment steps."""
    return rows.groupby("steps")["return"].mean()
