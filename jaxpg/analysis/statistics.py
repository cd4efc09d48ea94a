"""Curves and thresholds over seeds. Diverged runs are included, at their last finite value."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxpg.analysis.cell_curves import CellCurves
from jaxpg.analysis.intervals import interval
from jaxpg.analysis.labeled_cells import RunsLike, choose_shared_axis


class Threshold(NamedTuple):
    """The cost, in trajectories or steps, at which a metric first reached a threshold.

    Attributes:
        mean_curve: The cost at which the mean over seeds reached it, or NaN if it never did.
        median: The median of `per_seed`. It is infinite if at least half of the seeds are.
        never: The number of seeds that never reached it.
        per_seed: The cost for each seed, or `inf`, as a Series indexed by seed.
    """

    mean_curve: float
    median: float
    never: int
    per_seed: pd.Series


def summary(
    runs: RunsLike,
    statistic: str = "mean",
    band: str = "ci",
    metric: str = "return",
    x: str | None = None,
) -> pd.DataFrame:
    """Return a statistic over seeds, with its band, at each point of a learning curve.

    Args:
        runs: `Runs` with one cell.
        statistic: `"mean"`, `"median"` or `"iqm"`. See `interval`.
        band: `"ci"` or `"std"`. See `interval`.
        metric: A column of `runs.curves`.
        x: `"trajectories"`, `"steps"` or `"wall_time"`. The default is the unit of the budget.

    Returns:
        A DataFrame with the columns `value`, `low` and `high`, indexed by the position on `x`.
    """
    values = runs.get_cell_curves().resample_metric(metric, x)
    return pd.DataFrame(interval(values, statistic, band)._asdict(), index=values.columns)


def paired_difference(
    first: RunsLike,
    second: RunsLike,
    statistic: str = "mean",
    metric: str = "return",
    x: str | None = None,
) -> pd.DataFrame:
    """Return a statistic of the per-seed difference `first` − `second`, along the curve.

    Runs with the same seed share their initial parameters and the random numbers of their
    evaluations, so pairing narrows the interval.

    Args:
        first: `Runs` with one cell.
        second: `Runs` with one cell and the same seeds.
        statistic: `"mean"`, `"median"` or `"iqm"`. See `interval`.
        metric: A column of `runs.curves`.
        x: `"trajectories"`, `"steps"` or `"wall_time"`. The default is the unit of both budgets,
            or steps if their units differ.

    Returns:
        A DataFrame with the columns `value`, `low` and `high` (a 95% confidence interval), indexed
        by the positions on `x` that both experiments cover.

    Raises:
        ValueError: If the seeds differ.
    """
    first_curves, second_curves = first.get_cell_curves(), second.get_cell_curves()
    if set(first_curves.seeds) != set(second_curves.seeds):
        raise ValueError(
            "first and second must have the same seeds, not "
            f"{first_curves.seeds} and {second_curves.seeds}"
        )
    axis = choose_shared_axis([first_curves, second_curves], x)
    if first_curves.unit == second_curves.unit == axis:
        grid = np.intersect1d(first_curves.points, second_curves.points)
    else:
        grids = first_curves.compute_grid(axis), second_curves.compute_grid(axis)
        grid = min(grids, key=lambda positions: positions[-1])
    first_values = first_curves.resample_metric(metric, axis, grid)
    difference = first_values - second_curves.resample_metric(metric, axis, grid)
    return pd.DataFrame(interval(difference, statistic)._asdict(), index=difference.columns)


def trajectories_to(runs: RunsLike, threshold: float, metric: str = "return") -> Threshold:
    """Return the number of trajectories after which `metric` first reached `threshold`.

    Args:
        runs: `Runs` with one cell.
        threshold: The value to reach or exceed.
        metric: A column of `runs.curves`.

    Returns:
        A `Threshold` with the fields `mean_curve` (NaN if the mean over seeds never reached it),
        `per_seed` (`inf` for a seed that never did), `median` and `never` (a number of seeds).
    """
    return compute_threshold_costs(runs.get_cell_curves(), threshold, metric, "trajectories")


def steps_to(runs: RunsLike, threshold: float, metric: str = "return") -> Threshold:
    """Return the number of environment steps after which `metric` first reached `threshold`.

    Args:
        runs: `Runs` with one cell.
        threshold: The value to reach or exceed.
        metric: A column of `runs.curves`.

    Returns:
        A `Threshold`, as from `trajectories_to`.
    """
    return compute_threshold_costs(runs.get_cell_curves(), threshold, metric, "steps")


def compute_threshold_costs(
    curves: CellCurves, threshold: float, metric: str, axis: str
) -> Threshold:
    """Return the positions on `axis` at which `metric` first reached `threshold`."""
    is_reached = curves.get_values(metric) >= threshold
    costs = np.where(is_reached, curves.get_positions(axis), np.inf).min(axis=1)
    is_reached_by_mean = curves.resample_metric(metric, axis).mean(skipna=False) >= threshold
    return Threshold(
        mean_curve=float(is_reached_by_mean.idxmax()) if is_reached_by_mean.any() else np.nan,
        median=float(np.median(costs)),
        never=int(np.isinf(costs).sum()),
        per_seed=pd.Series(costs, pd.Index(curves.seeds, name="seed")).sort_index(),
    )
