"""`cartpole`, `mountain-car`, `figure2`, `hapg-step`: the experiments of Xu, Gao and Gu (2019).

docs/results.md lists the settings that the paper does not specify.
"""

from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import optax
import pandas as pd

import jaxpg
from jaxpg.analysis.figures import Line, draw_lines
from jaxpg.analysis.report_files import create_figure, save_figure
from jaxpg.papers.measurements import Jobs, extract_returns, group_rows
from jaxpg.papers.reporting import save_curve_table
from jaxpg.papers.tuning import TUNING_SEEDS, tune_and_run

BATCH_SIZE = 25  # N, for SVRPG and HAPG
PLAIN_LEARNING_RATE = 0.005  # for REINFORCE and GPOMDP
METHODS = ["REINFORCE", "GPOMDP", "SVRPG", "HAPG"]
FIGURE2_LEARNING_RATES = [0.003, 0.006, 0.0125, 0.025, 0.05, 0.1]
HAPG_STEP_LENGTHS = [0.003, 0.01, 0.03, 0.1, 0.3, 1.0]


class Task(NamedTuple):
    """An environment, and the paper's settings for it."""

    env_name: str
    hidden_size: int
    discount: float
    trajectories: int
    solved_return: float
    reinforce_batch_size: int
    gpomdp_batch_size: int
    svrpg_learning_rate: float
    inner_batch_sizes: tuple[int, int, int]  # B in Figure 2. Figure 1 uses the middle value.
    epoch_lengths: tuple[int, int, int]  # m in Figure 2. Figure 1 uses the middle value.
    hapg_step_length: float  # The experiment `hapg-step` finds no clearly better one.

    def make_problem(self) -> jaxpg.Problem:
        """Return the paper's problem, with a fixed standard deviation of 1 and no baseline."""
        env = jaxpg.envs.make(self.env_name)
        policy = jaxpg.policies.mlp(env, (self.hidden_size,))
        return jaxpg.Problem(env, policy, self.discount, baseline=None)

    def make_figure1_algorithm(self, method: str, step: float | None = None) -> jaxpg.Algorithm:
        """Return one of `METHODS`. `step` replaces the length of HAPG's normalised step."""
        problem = self.make_problem()
        sizes = BATCH_SIZE, self.inner_batch_sizes[1], self.epoch_lengths[1]
        if method == "REINFORCE":
            optimizer = optax.adam(PLAIN_LEARNING_RATE)
            return jaxpg.reinforce(problem, optimizer, self.reinforce_batch_size)
        if method == "GPOMDP":
            return jaxpg.gpomdp(problem, optax.adam(PLAIN_LEARNING_RATE), self.gpomdp_batch_size)
        if method == "SVRPG":
            return jaxpg.practical_svrpg(problem, self.svrpg_learning_rate, *sizes)
        step_length = self.hapg_step_length if step is None else step
        return jaxpg.hapg(problem, jaxpg.normalized(step_length), *sizes)

    def make_figure2_algorithm(
        self, inner_batch_size: int, epoch_length: int, rate: float
    ) -> jaxpg.Algorithm:
        """Return SVRPG with the learning rate `rate`, and epochs of a fixed length."""
        sizes = BATCH_SIZE, inner_batch_size, epoch_length
        schedule = jaxpg.parts.every(epoch_length)
        return jaxpg.practical_svrpg(self.make_problem(), rate, *sizes, schedule=schedule)

    def list_figure2_panels(self) -> list[list[tuple[int, int]]]:
        """Return the pairs (B, m) of the panel that varies B, and of the panel that varies m."""
        return [
            [(size, self.epoch_lengths[1]) for size in self.inner_batch_sizes],
            [(self.inner_batch_sizes[1], length) for length in self.epoch_lengths],
        ]


CARTPOLE = Task(
    env_name="Cartpole-rllab",
    hidden_size=64,
    discount=0.99,
    trajectories=2500,
    solved_return=900,
    reinforce_batch_size=25,
    gpomdp_batch_size=10,
    svrpg_learning_rate=0.0125,
    inner_batch_sizes=(5, 10, 20),
    epoch_lengths=(1, 3, 9),
    hapg_step_length=0.1,
)
MOUNTAIN_CAR = Task(
    env_name="MountainCar-rllab",
    hidden_size=16,
    discount=0.999,
    trajectories=3000,
    solved_return=90,
    reinforce_batch_size=20,
    gpomdp_batch_size=20,
    svrpg_learning_rate=0.0075,
    inner_batch_sizes=(3, 8, 20),
    epoch_lengths=(1, 2, 6),
    hapg_step_length=0.01,
)
TASKS = (CARTPOLE, MOUNTAIN_CAR)


def list_figure1_jobs(task: Task, directory: Path, seed_count: int) -> Jobs:
    """Return one job, which runs all `METHODS` on `task` with the paper's settings."""

    def run_methods() -> pd.DataFrame:
        grid, out = {"method": METHODS}, directory / task.env_name
        runs = jaxpg.sweep(
            task.make_figure1_algorithm, grid, seed_count, task.trajectories, out=out
        )
        return extract_returns(runs)

    return {task.env_name: run_methods}


def write_figure1_report(task: Task, measurements: pd.DataFrame, directory: Path) -> None:
    """Write the table, and the curves with the paper's band of one standard deviation."""
    curves, seed_count = group_rows(measurements, "method"), measurements["seed"].nunique()
    save_curve_table(curves, directory / task.env_name, threshold=task.solved_return)
    figure, (ax,) = create_figure()
    jaxpg.plot(curves, ax, band="std")
    ax.set_title(f"{task.env_name}: mean and standard deviation, {seed_count} seeds")
    save_figure(figure, directory / task.env_name)


def list_figure2_jobs(directory: Path, seed_count: int) -> Jobs:
    """Return a job for each task and pair (B, m), which tunes SVRPG's learning rate and runs it."""

    def run_tuned(task: Task, inner_batch_size: int, epoch_length: int) -> pd.DataFrame:
        runs = tune_and_run(
            partial(task.make_figure2_algorithm, inner_batch_size, epoch_length),
            {"rate": FIGURE2_LEARNING_RATES},
            seed_count,
            directory / "figure2" / f"{task.env_name}-B{inner_batch_size}-m{epoch_length}",
            trajectories=task.trajectories,
        )
        line_label = _format_sizes(inner_batch_size, epoch_length)
        return extract_returns(runs, task=task.env_name, line=line_label)

    return {
        f"{task.env_name}, {_format_sizes(*sizes)}": partial(run_tuned, task, *sizes)
        for task in TASKS
        for sizes in chain(*task.list_figure2_panels())
    }


def write_figure2_report(measurements: pd.DataFrame, directory: Path) -> None:
    """Write a column of panels for each task. B varies in the top row, and m in the bottom row."""
    figure, axes = create_figure(2 * len(TASKS), max_columns=len(TASKS))
    all_curves = {}
    for column, task in enumerate(TASKS):
        rows_by_line = group_rows(group_rows(measurements, "task")[task.env_name], "line")
        for ax, panel in zip(axes[column :: len(TASKS)], task.list_figure2_panels(), strict=True):
            curves = {}
            for sizes in panel:
                rows = rows_by_line[_format_sizes(*sizes)]
                curves[f"{_format_sizes(*sizes)}, η = {rows['rate'].iloc[0]}"] = rows
            jaxpg.plot(curves, ax, band="std").set_title(task.env_name)
            all_curves.update({f"{task.env_name}, {label}": rows for label, rows in curves.items()})
    save_curve_table(all_curves, directory / "figure2")
    save_figure(figure, directory / "figure2")


def _format_sizes(inner_batch_size: int, epoch_length: int) -> str:
    return f"B = {inner_batch_size}, m = {epoch_length}"


def list_hapg_step_jobs(directory: Path, seed_count: int) -> Jobs:
    """Return a job for each task, which sweeps HAPG's step length on seeds that Figure 1 omits."""

    def sweep_step_lengths(task: Task) -> pd.DataFrame:
        runs = jaxpg.sweep(
            partial(task.make_figure1_algorithm, "HAPG"),
            {"step": HAPG_STEP_LENGTHS},
            range(TUNING_SEEDS.start, TUNING_SEEDS.start + seed_count),
            task.trajectories,
            out=directory / "hapg-step" / task.env_name,
        )
        return extract_returns(runs, task=task.env_name)

    return {task.env_name: partial(sweep_step_lengths, task) for task in TASKS}


def write_hapg_step_report(measurements: pd.DataFrame, directory: Path) -> None:
    """Write each task's area under the curve against the step length."""
    tasks = group_rows(measurements, "task")
    figure, axes = create_figure(len(tasks))
    for ax, (task, rows) in zip(axes, tasks.items(), strict=True):
        summary = jaxpg.table(group_rows(rows, "step")).frame
        areas = summary["area"], summary["area low"], summary["area high"]
        line = Line("HAPG", rows["step"].unique(), *areas)
        draw_lines(ax, [line], "Step length", "Area under the curve", marker="o")
        ax.set(xscale="log", title=task)
    save_curve_table(tasks, directory / "hapg-step")
    save_figure(figure, directory / "hapg-step")
