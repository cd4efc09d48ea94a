"""`exponents`: the exponent of 1/ε in the number of trajectories needed for E‖∇J‖² ≤ ε."""

import math
from collections.abc import Iterable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import optax
import pandas as pd
from scipy import stats

import jaxpg
from jaxpg.analysis.figures import Line, draw_lines
from jaxpg.analysis.report_files import create_figure, save_figure
from jaxpg.papers.guarantees import make_exact_problem
from jaxpg.papers.measurements import Jobs, group_rows
from jaxpg.papers.reporting import save_frame_table
from jaxpg.papers.tuning import tune_and_run
from jaxpg.papers.variances import measure_variances

WORST_CASE_EXPONENTS = {"GPOMDP": 2.0, "SVRPG": 5 / 3, "HAPG": 3 / 2}
BATCH_SIZES = (128, 1024, 8192)
STEP_SIZES = {
    "LQR-exact": [0.005, 0.01, 0.02, 0.04, 0.08, 0.16],
    "Chain-exact": [0.1, 0.3, 1.0, 3.0, 10.0, 30.0],
}
HORIZON = 10  # of both tasks
METRIC = "squared_gradient_norm"
HEADINGS = {
    "label": "task, method",
    "worst case": "worst-case exponent in theory",
    "exponent": "fitted exponent",
    "low": "exponent: 95% CI low",
    "high": "exponent: 95% CI high",
    "trajectories": "trajectories needed at each N",
    "step sizes": "step size at each N",
}


def make_algorithm(
    problem: jaxpg.Problem, method: str, batch_size: int, step: float
) -> jaxpg.Algorithm:
    """Return `method` with SGD, and the B and m that its analysis prescribes for N = batch_size."""
    optimizer = optax.sgd(step)
    if method == "GPOMDP":
        return jaxpg.gpomdp(problem, optimizer, batch_size)
    if method == "SVRPG":
        inner_batch_size, epoch_length = round(batch_size ** (2 / 3)), round(batch_size ** (1 / 3))
        return jaxpg.svrpg(problem, optimizer, batch_size, inner_batch_size, epoch_length)
    root = math.isqrt(batch_size)
    return jaxpg.hapg(problem, optimizer, batch_size, root, root)


def list_jobs(directory: Path, seed_count: int, tasks: Iterable[str] = ()) -> Jobs:
    """Return a job for each method on each of `tasks`, by default all, with ε = σ²/N."""

    def run_tuned(task: str, method: str, batch_size: int, epsilon: float) -> jaxpg.Runs:
        return tune_and_run(
            partial(make_algorithm, make_exact_problem(task), method, batch_size),
            {"step": STEP_SIZES[task]},
            seed_count,
            directory / "exponents" / f"{task}-{method}-{batch_size}",
            choose_cell=partial(_choose_fastest_cell, epsilon),
            trajectories=40 * batch_size,
            evaluations=160,
            eval_trajectories=1,
            exact=True,
        )

    def measure_exponent(task: str, method: str) -> pd.DataFrame:
        epsilons = measure_variances(task, HORIZON, "SVRPG", 0.0).gradient / np.array(BATCH_SIZES)
        results = [
            run_tuned(task, method, batch_size, epsilon)
            for batch_size, epsilon in zip(BATCH_SIZES, epsilons, strict=True)
        ]
        return pd.DataFrame(
            {
                "task": task,
                "method": method,
                **_fit_exponent(results, epsilons),
                "precision": 1 / epsilons,
                "step": [runs.cells[0]["step"] for runs in results],
            }
        )

    combinations = product(tasks or STEP_SIZES, WORST_CASE_EXPONENTS)
    return {", ".join(labels): partial(measure_exponent, *labels) for labels in combinations}


def _count_trajectories_needed(norms: np.ndarray, points: np.ndarray, epsilon: float) -> float:
    """Return the first of `points` where the mean of `norms`, `[seeds, points]`, is ≤ ε, or inf."""
    return min(points[norms.mean(axis=0) <= epsilon], default=np.inf)


def _choose_fastest_cell(epsilon: float, trials: jaxpg.Runs) -> dict[str, Any]:
    """Return the settings that reach `epsilon` first. The smallest mean norm breaks ties."""

    def compute_sort_key(cell: jaxpg.Runs) -> tuple[float, float]:
        norms = cell.matrix(METRIC)
        count = _count_trajectories_needed(norms.to_numpy(), norms.columns.to_numpy(), epsilon)
        return count, norms.mean().min()

    return min(trials.split(), key=compute_sort_key).cells[0]


def _fit_exponent(results: list[jaxpg.Runs], epsilons: np.ndarray) -> dict[str, Any]:
    """Return the trajectories needed for each ε, and their exponent with a bootstrap interval."""
    matrices = [runs.matrix(METRIC) for runs in results]
    curves = [(matrix.to_numpy(), matrix.columns.to_numpy()) for matrix in matrices]

    def count_trajectories(seed_indices: np.ndarray) -> np.ndarray:
        return np.array(
            [
                _count_trajectories_needed(norms[seed_indices], points, epsilon)
                for (norms, points), epsilon in zip(curves, epsilons, strict=True)
            ]
        )

    def fit_slope(seed_indices: np.ndarray) -> float:
        counts = count_trajectories(seed_indices)
        is_usable = np.isfinite(counts) & (counts > 0)
        if is_usable.sum() < 2:
            return np.nan
        return np.polyfit(-np.log(epsilons[is_usable]), np.log(counts[is_usable]), 1)[0]

    all_seeds = np.arange(len(results[0].seeds))
    low, high = stats.bootstrap(
        (all_seeds,), fit_slope, n_resamples=1000, method="percentile", rng=0
    ).confidence_interval
    return {
        "needed": count_trajectories(all_seeds),
        "exponent": fit_slope(all_seeds),
        "low": low,
        "high": high,
    }


def write_report(measurements: pd.DataFrame, directory: Path) -> None:
    """Write the trajectories needed at each precision, and their exponents."""
    tasks = group_rows(measurements, "task")
    figure, axes = create_figure(len(tasks))
    table_rows = []
    for ax, (task, task_rows) in zip(axes, tasks.items(), strict=True):
        lines = []
        for method, rows in group_rows(task_rows, "method").items():
            lines.append(Line(method, rows["precision"], rows["needed"]))
            table_rows.append(
                {
                    "label": f"{task}, {method}",
                    "worst case": WORST_CASE_EXPONENTS[method],
                    **rows.iloc[0][["exponent", "low", "high"]].to_dict(),
                    "trajectories": " ".join(map("{:.0f}".format, rows["needed"])),
                    "step sizes": " ".join(map("{:g}".format, rows["step"])),
                }
            )
        draw_lines(ax, lines, "Precision 1/ε", "Trajectories needed", marker="o")
        ax.set(xscale="log", yscale="log", title=task)
    save_frame_table(pd.DataFrame(table_rows), directory / "exponents", HEADINGS)
    save_figure(figure, directory / "exponents")
