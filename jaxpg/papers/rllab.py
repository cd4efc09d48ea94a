"""rllab's policy and the report, shared by the experiments of Papini et al. and Shen et al."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import jaxpg
from jaxpg.analysis.report_files import create_figure, save_figure
from jaxpg.core.types import Params, PyTree
from jaxpg.networks.distributions import scale_to_action_range
from jaxpg.papers.measurements import group_rows
from jaxpg.papers.reporting import save_curve_table


def make_problem(
    task: str, horizon: int, hidden: Sequence[int], discount: float, baseline: str | None
) -> jaxpg.Problem:
    """Return `task` with a tanh MLP on raw observations.

    The standard deviation is learned, and starts at half of the actions' range.
    """
    env = jaxpg.envs.make(task, horizon)
    mlp = jaxpg.policies.mlp(env, hidden, learn_std=True)

    def apply_network(params: Params, obs: PyTree) -> Any:
        return scale_to_action_range(env.action_space, mlp.network(params, obs))

    return jaxpg.Problem(env, jaxpg.Policy(mlp.init, apply_network), discount, baseline=baseline)


def write_report(name: str, measurements: pd.DataFrame, directory: Path) -> None:
    """Write the figure `name` with a panel per task, and a table with a row per task and method."""
    tasks = group_rows(measurements, "task")
    figure, axes = create_figure(len(tasks), max_columns=3)
    all_curves = {}
    for ax, (task, task_rows) in zip(axes, tasks.items(), strict=True):
        curves = group_rows(task_rows, "method")
        jaxpg.plot(curves, ax).set_title(task)
        prefix = f"{task}, " if len(tasks) > 1 else ""
        all_curves.update({prefix + method: rows for method, rows in curves.items()})
    save_curve_table(all_curves, directory / name)
    save_figure(figure, directory / name)
