"""`contest`: variance-reduced methods against the best plain one, with tuned batch sizes too."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import optax
import pandas as pd

import jaxpg
from jaxpg.algorithms.actor_critic.presets import create_standard_problem
from jaxpg.analysis.labeled_cells import collect_cells
from jaxpg.analysis.report_files import create_figure, save_figure
from jaxpg.core.types import FloatLike
from jaxpg.papers.measurements import Jobs, extract_returns, group_rows
from jaxpg.papers.reporting import save_frame_table
from jaxpg.papers.reuse import make_reuse_algorithm
from jaxpg.papers.tuning import tune_and_run

STEP_BUDGETS = {"Reacher-v5": 100_000, "Hopper-v5": 200_000}
PLAIN_METHODS = ("GPOMDP", "momentum")
VARIANCE_REDUCED_METHODS = ("SVRPG", "HAPG", "STORM-PG", "reuse")
OPTIMIZERS = ("Adam", "natural")
TUNING_GRID: dict[str, list] = {"batch": [2, 8], "step": [0.001, 0.003, 0.01, 0.03]}
EVALUATION_OPTIONS: dict[str, Any] = {"evaluations": 10, "eval_trajectories": 16}
REFRESH_BATCH_FACTOR, EPOCH_LENGTH, MOMENTUM = 3, 3, 0.3
HEADINGS = {
    "label": "task, optimiser, method",
    "batch": "batch size (trajectories)",
    "step": "step size",
    "area": "mean area under curve",
    "±": "area: 95% CI half-width",
    "lead": "area gain over best plain method",
    "low": "gain: 95% CI low",
    "high": "gain: 95% CI high",
}


def make_algorithm(
    env: jaxpg.Env, method: str, optimizer_name: str, batch: int, step: FloatLike
) -> jaxpg.Algorithm:
    """Return `method` with a critic. A natural-gradient step has a KL divergence of 100 · step²."""
    problem = create_standard_problem(env, hidden=(32, 32), baseline=jaxpg.Critic(epochs=2))
    optimizer = optax.adam(step) if optimizer_name == "Adam" else jaxpg.natural(100 * step**2)
    shared_args = problem, optimizer, REFRESH_BATCH_FACTOR * batch, batch
    match method:
        case "GPOMDP":
            return jaxpg.gpomdp(problem, optimizer, batch)
        case "momentum":  # STORM-PG without its correction.
            schedule = jaxpg.parts.with_probability(0)
            return jaxpg.recursion(*shared_args, schedule=schedule, momentum=MOMENTUM)
        case "SVRPG":
            return jaxpg.svrpg(*shared_args, EPOCH_LENGTH)
        case "HAPG":
            return jaxpg.hapg(*shared_args, EPOCH_LENGTH)
        case "STORM-PG":
            return jaxpg.storm_pg(*shared_args, MOMENTUM)
        case "reuse":
            return make_reuse_algorithm(problem, optimizer, batch)
    raise ValueError(f"unknown method {method!r}: use {PLAIN_METHODS + VARIANCE_REDUCED_METHODS}")


def list_jobs(directory: Path, seed_count: int) -> Jobs:
    """Return a job for each task, optimiser and method, and one for the untuned default."""

    def run_tuned(task: str, optimizer: str, method: str) -> pd.DataFrame:
        runs = tune_and_run(
            partial(make_algorithm, jaxpg.envs.make(task), method, optimizer),
            TUNING_GRID,
            seed_count,
            directory / "contest" / task / optimizer / method,
            steps=STEP_BUDGETS[task],
            # The update of `reuse` calls undeclared internals, so an upgrade of jaxpg changes its
            # hash. It contains no user code, so the settings and the probes suffice for a resume.
            trust_probes=method == "reuse",
            **EVALUATION_OPTIONS,
        )
        return extract_returns(runs, task=task, optimizer=optimizer, method=method)

    def run_default(task: str) -> pd.DataFrame:
        algo = jaxpg.default_algorithm(jaxpg.envs.make(task))
        out = directory / "contest" / task / "default"
        runs = jaxpg.run(algo, seed_count, out=out, steps=STEP_BUDGETS[task], **EVALUATION_OPTIONS)
        return extract_returns(runs, task=task, optimizer="SOAP", method="default")

    combinations = product(STEP_BUDGETS, OPTIMIZERS, PLAIN_METHODS + VARIANCE_REDUCED_METHODS)
    jobs: Jobs = {", ".join(labels): partial(run_tuned, *labels) for labels in combinations}
    return jobs | {f"{task}, default": partial(run_default, task) for task in STEP_BUDGETS}


def write_report(measurements: pd.DataFrame, directory: Path) -> None:
    """Write the curves, each method's area, and its gain over the best plain method."""
    tasks = group_rows(measurements, "task")
    figure, axes = create_figure(len(tasks) * len(OPTIMIZERS), len(OPTIMIZERS))
    table_rows = []
    for task, task_rows in tasks.items():
        for optimizer, optimizer_rows in group_rows(task_rows, "optimizer").items():
            title, curves = f"{task}, {optimizer}", group_rows(optimizer_rows, "method")
            table_rows += _compare_methods(title, curves)
            if optimizer in OPTIMIZERS:
                jaxpg.plot(curves, axes.pop(0)).set_title(title)
    save_frame_table(pd.DataFrame(table_rows), directory / "contest", HEADINGS)
    save_figure(figure, directory / "contest")


def _compare_methods(title: str, curves: dict[str, pd.DataFrame]) -> list[dict[str, Any]]:
    """Return a table row for each method in `curves`, which share a task and an optimiser."""
    cells = collect_cells(curves, "return")
    areas = {cell.name: cell.curves.compute_areas("return") for cell in cells}
    plain_areas = [areas[method] for method in PLAIN_METHODS if method in areas]
    rows = []
    for method, method_areas in areas.items():
        settings = curves[method].iloc[0]
        row = {
            "label": f"{title}, {method}",
            "batch": settings["batch"],
            "step": settings["step"],
            "area": method_areas.mean(),
            "±": jaxpg.interval(method_areas).high - method_areas.mean(),
        }
        if method in VARIANCE_REDUCED_METHODS and plain_areas:
            gain = jaxpg.interval(method_areas - max(plain_areas, key=np.mean))
            row |= {"lead": gain.value, "low": gain.low, "high": gain.high}
        rows.append(row)
    return rows
