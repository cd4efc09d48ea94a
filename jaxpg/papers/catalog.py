"""The list of experiments, and the two ways to produce an experiment's report."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jaxpg.papers import (
    contest,
    exponents,
    guarantees,
    league,
    measurements,
    papini2018,
    payoff,
    published_returns,
    rllab,
    shen2019,
    xu2019,
)


class Experiment(NamedTuple):
    """An experiment of `jaxpg reproduce`.

    Attributes:
        list_jobs: Returns its jobs, given the output directory and the number of seeds.
        write_report: Writes its tables and figures, given the measurements and that directory.
        seed_count: The number of seeds in docs/results.md.
        minutes: The duration with those seeds on 2 EPYC cores, from the CPU time, rounded up.
    """

    list_jobs: Callable[[Path, int], measurements.Jobs]
    write_report: Callable[[pd.DataFrame, Path], None]
    seed_count: int
    minutes: int


def make_figure1_experiment(task: xu2019.Task) -> Experiment:
    """Return Figure 1 of Xu, Gao and Gu (2019) for `task`."""
    list_jobs = partial(xu2019.list_figure1_jobs, task)
    return Experiment(list_jobs, partial(xu2019.write_figure1_report, task), 10, 1)


def _make_papini_experiment(name: str, minutes: int) -> Experiment:
    list_jobs = partial(papini2018.list_jobs, name)
    return Experiment(list_jobs, partial(rllab.write_report, name), 10, minutes)


EXPERIMENTS = {
    "cartpole": make_figure1_experiment(xu2019.CARTPOLE),
    "mountain-car": make_figure1_experiment(xu2019.MOUNTAIN_CAR),
    "figure2": Experiment(xu2019.list_figure2_jobs, xu2019.write_figure2_report, 10, 2),
    "hapg-step": Experiment(xu2019.list_hapg_step_jobs, xu2019.write_hapg_step_report, 4, 1),
    "guarantees": Experiment(guarantees.list_jobs, guarantees.write_report, 10, 1),
    "exponents": Experiment(exponents.list_jobs, exponents.write_report, 20, 2),
    "payoff": Experiment(payoff.list_jobs, payoff.write_report, 20, 2),
    "swimmer": _make_papini_experiment("swimmer", 2),
    "half-cheetah": _make_papini_experiment("half-cheetah", 9),
    "hapg": Experiment(shen2019.list_jobs, partial(rllab.write_report, "hapg"), 6, 20),
    "league": Experiment(league.list_jobs, league.write_report, 10, 50),
    "contest": Experiment(contest.list_jobs, contest.write_report, 12, 20),
    "default": Experiment(
        published_returns.list_small_task_jobs, published_returns.write_small_task_report, 5, 4
    ),
    "robots": Experiment(
        published_returns.list_robot_jobs, published_returns.write_robot_report, 5, 10
    ),
    "other-tasks": Experiment(
        published_returns.list_other_task_jobs, published_returns.write_other_task_report, 5, 2
    ),
}


def run_experiment(name: str, directory: Path, seed_count: int | None = None) -> None:
    """Run or resume the experiment `name` in `directory`, and write its measurements and report."""
    experiment = EXPERIMENTS[name]
    duration = f"{experiment.minutes} {'minute' if experiment.minutes == 1 else 'minutes'}"
    print(
        f"With its default of {experiment.seed_count} seeds, {name} takes about {duration} on 2 "
        "cores. The same command resumes.",
        file=sys.stderr,
    )
    if seed_count is None:
        seed_count = experiment.seed_count
    jobs = experiment.list_jobs(directory, seed_count)
    frame = measurements.run_jobs(jobs, directory / "finished", f"{name} {seed_count}")
    measurements.save_measurements(frame, measurements.get_measurements_path(directory, name))
    experiment.write_report(frame, directory)


def redraw_experiment(name: str, directory: Path) -> None:
    """Write the report of `name` from the measurements in `directory`, or the reference ones."""
    path = measurements.get_measurements_path(directory, name)
    if not path.exists():
        path = measurements.get_measurements_path(measurements.REFERENCE_DIRECTORY, name)
    print(f"Drawing from {path}", file=sys.stderr)
    EXPERIMENTS[name].write_report(pd.read_csv(path), directory)
