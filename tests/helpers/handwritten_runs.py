"""`Runs` with handwritten curves, for testing statistics, tables and plots without training."""

import numpy as np

import jaxpg
from jaxpg.storage.record import NOT_STARTED, Record

POINT_SPACING = 10
STEPS_PER_TRAJECTORY = 7


def make_cell(returns, diverged=(), completed=None, **curves):
    """Return a cell's arrays, for `returns` as `[seeds, points]` at the points 0, 10, 20, ….

    The seeds in `diverged` diverge after the first point. `completed` is the budget that each run
    has completed, by default all. `curves` add to or replace the other curves.
    """
    returns = np.array(returns, float)
    seed_count, point_count = returns.shape
    points = np.tile(POINT_SPACING * np.arange(point_count), (seed_count, 1))
    is_diverged = np.isin(np.arange(seed_count), diverged)
    default_curves = {
        "updates": points // POINT_SPACING,
        "sampled": points,
        "live_steps": STEPS_PER_TRAJECTORY * points,
        "return": returns,
        "diverged": is_diverged[:, None] & (points > 0),
    }
    arrays = {f"curve/{name}": np.array(curve) for name, curve in (default_curves | curves).items()}
    arrays["state/.diverged_at"] = np.where(is_diverged, 0, -1)
    for counter in ("sampled", "live_steps"):
        arrays[f"state/.{counter}.high"] = np.zeros(seed_count, int)
        arrays[f"state/.{counter}.low"] = points[:, -1]
    budget = points[0, -1]
    arrays["progress/completed"] = np.full(seed_count, budget if completed is None else completed)
    return arrays


def make_unstarted_cell(seed_count=1):
    return {"progress/completed": np.full(seed_count, NOT_STARTED)}


def make_sweep(*cells, grid=None, unit="trajectories"):
    """Return the runs of `cells`. By default several cells have the setting cell="a", "b", …."""
    if grid is None:
        grid = {"cell": list("abc")[: len(cells)]} if len(cells) > 1 else {}
    seed_count, point_count = cells[0]["curve/return"].shape
    meta = {
        "seeds": list(range(seed_count)),
        "grid": grid,
        "unit": unit,
        "evaluation_points": list(range(0, POINT_SPACING * point_count, POINT_SPACING)),
        "compilation_groups": [
            {"cells": [index], "settings": {"algorithm": "mock"}} for index in range(len(cells))
        ],
        "settings": {"evaluations": 1},
    }
    arrays = {
        f"{index}/{name}": array for index, cell in enumerate(cells) for name, array in cell.items()
    }
    return jaxpg.Runs(Record(meta, arrays))


def make_runs(returns, unit="trajectories", **options):
    """Return the runs of the single cell `make_cell(returns, **options)`."""
    return make_sweep(make_cell(returns, **options), unit=unit)


def make_two_task_sweep():
    """Return a sweep in which method "a" is best on the task "$easy$", and "b" on "hard"."""
    cells = [make_cell([[0, final_return]] * 2) for final_return in (9, 5, 1, 2)]
    return make_sweep(*cells, grid={"task": ["$easy$", "hard"], "method": ["a", "b"]})


def make_runs_with_diverged_seed():
    return make_runs([[0, 1, 2], [0, 8, 4], [0, 3, np.nan], [0, 0, 99]], diverged=[2])


def make_runs_with_failed_evaluations(failed_value):
    """Return 6 runs that did not diverge, of which 5 end in the non-finite `failed_value`."""
    return make_runs([[-3, -2, failed_value]] * 5 + [[-3, -2, -1]])


def make_runs_by_unit():
    """Return two experiments, whose budgets count trajectories and steps, by that unit."""
    costs = {"live_steps": [[0, 100, 400], [0, 300, 600]], "wall_time": [[0, 0.5, 2]] * 2}
    return {
        "trajectories": make_runs([[0, 1, 2], [0, 10, 20]], **costs),
        "steps": make_runs([[0, 3, 4]] * 2, "steps", sampled=[[0, 2, 4]] * 2),
    }
