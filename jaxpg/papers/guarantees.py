"""`guarantees`: Lemma 6.1 and Theorem 5.5 of Xu, Gao and Gu (2019), against measurements."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from matplotlib.axes import Axes

import jaxpg
from jaxpg.analysis.figures import Line, draw_lines
from jaxpg.analysis.report_files import create_figure, save_figure
from jaxpg.core.types import Array, Params
from jaxpg.papers.measurements import Jobs, group_rows
from jaxpg.papers.reporting import save_frame_table

TASKS = ("Chain-exact", "LQR-exact")
DISTANCES = np.geomspace(0.003, 1, 11)
DISTANCE_RANGES = {"up to 0.1": (0, 0.1), "0.1 to 1": (0.09, 1)}
TRAJECTORIES_PER_DISTANCE = 2**16
EPOCH_COUNTS = np.geomspace(10, 10_000, 7).astype(int)
BATCH_SIZE, INNER_BATCH_SIZE, EPOCH_LENGTH = 100, 48, 4
LEMMA_HEADINGS = {
    "label": "task, range of distances",
    "exponent": "fitted exponent of the variance",
    "largest variance / distance²": "maximum of variance / distance²",
}
THEOREM_HEADINGS = {
    "label": "length of training",
    "bound": "bound on squared gradient norm",
    "measured": "measured squared gradient norm",
}


def make_exact_problem(task: str, horizon: int | None = None) -> jaxpg.Problem:
    """Return `task` with a linear policy that starts at 0, γ = 0.9 and no baseline."""
    env = jaxpg.envs.make(task, horizon)
    return jaxpg.Problem(env, jaxpg.policies.mlp(env, (), output_scale=0.0), 0.9, baseline=None)


def list_jobs(directory: Path, seed_count: int) -> Jobs:
    """Return the jobs that measure the weights' variance, and ‖∇J‖² along SVRPG's runs."""
    jobs: Jobs = {f"Lemma 6.1 on {task}": partial(_measure_weight_variance, task) for task in TASKS}
    return jobs | {"Theorem 5.5": partial(_measure_convergence, seed_count)}


def _measure_weight_variance(task: str) -> pd.DataFrame:
    """Return the importance weights' variance at `DISTANCES` along the exact gradient."""
    problem, key = make_exact_problem(task), jax.random.key(0)
    anchor = problem.policy.init(key)
    direction = jax.grad(problem.objective)(anchor)
    result = jaxpg.diagnostics.weight_variance(
        problem, anchor, direction, DISTANCES, key, TRAJECTORIES_PER_DISTANCE
    )
    return pd.DataFrame({"task": task, "distance": DISTANCES, "variance": result.variance})


def _measure_convergence(seed_count: int) -> pd.DataFrame:
    """Return the theorem's bound and the measured E‖∇J(θ_out)‖² after each of `EPOCH_COUNTS`."""
    problem = make_exact_problem("Chain-exact")
    initial_params = problem.policy.init(jax.random.key(0))
    step_size = 1 / (4 * jaxpg.theory.chain_constants(problem, [initial_params]).L)
    snapshots = _train_snapshots(problem, step_size, seed_count)

    iterates = _unstack_runs([states.params for states in snapshots], seed_count)
    anchors = _unstack_runs([states.anchor for states in snapshots], seed_count)
    constants = jaxpg.theory.chain_constants(
        problem, [initial_params, *iterates], [initial_params, *anchors]
    )
    if not constants.condition(step_size, INNER_BATCH_SIZE, EPOCH_LENGTH):
        raise ValueError(
            f"η={step_size:g}, B={INNER_BATCH_SIZE} and m={EPOCH_LENGTH} violate the condition of "
            f"Theorem 5.5 for {constants}"
        )
    optimal_params = [{"weight": jnp.zeros((4, 2)), "bias": jnp.array([0.0, 30.0])}]  # Go right.
    gap = float(problem.objective(optimal_params) - problem.objective(initial_params))

    @jax.vmap
    def compute_squared_norms(params: Params) -> Array:
        return optax.tree.norm(jax.grad(problem.objective)(params), squared=True)

    squared_norms = [compute_squared_norms(states.output_params) for states in snapshots]
    measured = jaxpg.interval(np.stack(squared_norms, axis=1))
    update_counts = EPOCH_LENGTH * EPOCH_COUNTS
    bounds = [constants.bound(gap, step_size, BATCH_SIZE, int(count)) for count in update_counts]
    return pd.DataFrame(
        {
            "updates": update_counts,
            "bound": bounds,
            "measured": measured.value,
            "low": measured.low,
            "high": measured.high,
            "constants": f"{constants} L = {constants.L:.0f}, C_ω = {constants.C_omega:.0f}",
        }
    )


def _train_snapshots(
    problem: jaxpg.Problem, step_size: float, seed_count: int
) -> list[jaxpg.State]:
    """Return SVRPG's states, with a leading axis of seeds, after each of `EPOCH_COUNTS`."""
    sizes = BATCH_SIZE, INNER_BATCH_SIZE, EPOCH_LENGTH
    algo = jaxpg.svrpg(problem, optax.sgd(step_size), *sizes, snapshot_step=False)
    train_runs = jax.jit(
        jax.vmap(lambda state, budget: jaxpg.train(algo, state, budget)[0], in_axes=(0, None))
    )
    states = jax.vmap(algo.init)(jax.random.split(jax.random.key(0), seed_count))
    snapshots = []
    for epoch_count in EPOCH_COUNTS:
        states = train_runs(states, epoch_count * (BATCH_SIZE + EPOCH_LENGTH * INNER_BATCH_SIZE))
        snapshots.append(states)
    return snapshots


def _unstack_runs(stacked_params: list[Params], seed_count: int) -> list[Params]:
    """Return each run's parameters, from pytrees that have a leading axis of seeds."""
    return [
        jax.tree.map(partial(np.take, indices=index, axis=0), stacked)
        for stacked in jax.device_get(stacked_params)
        for index in range(seed_count)
    ]


def write_report(measurements: pd.DataFrame, directory: Path) -> None:
    """Write the lemma's fitted exponents, the theorem's bounds, and a figure of both."""
    figure, (lemma_ax, theorem_ax) = create_figure(2)
    _report_lemma(measurements.dropna(subset="distance"), lemma_ax, directory)
    _report_theorem(measurements.dropna(subset="updates"), theorem_ax, directory)
    save_figure(figure, directory / "guarantees")


def _report_lemma(measurements: pd.DataFrame, ax: Axes, directory: Path) -> None:
    # Like a `WeightVariance`, each frame has the attributes `distance` and `variance`.
    tasks: dict[str, Any] = group_rows(measurements, "task")
    table_rows = []
    for task, task_rows in tasks.items():
        for label, (low, high) in DISTANCE_RANGES.items():
            rows = task_rows[task_rows["distance"].between(low, high)]
            exponent = np.polyfit(np.log(rows["distance"]), np.log(rows["variance"]), 1)[0]
            max_ratio = (rows["variance"] / rows["distance"] ** 2).max()
            table_rows.append((f"{task}, distances {label}", exponent, max_ratio))
    frame = pd.DataFrame(table_rows, columns=list(LEMMA_HEADINGS))
    save_frame_table(frame, directory / "lemma", LEMMA_HEADINGS)
    jaxpg.plot_weight_variance(tasks, ax).set_title("Lemma 6.1")


def _report_theorem(rows: pd.DataFrame, ax: Axes, directory: Path) -> None:
    lines = [
        Line("The bound", rows["updates"], rows["bound"]),
        Line("Measured", rows["updates"], rows["measured"], rows["low"], rows["high"]),
    ]
    draw_lines(ax, lines, "Updates", "E‖∇J(output)‖²")
    ax.set(xscale="log", yscale="log", title="Theorem 5.5 on Chain-exact")
    print(rows["constants"].iloc[0])
    frame = rows.assign(label=rows["updates"].map("{:,.0f} updates".format))
    save_frame_table(frame[list(THEOREM_HEADINGS)], directory / "theorem", THEOREM_HEADINGS)
