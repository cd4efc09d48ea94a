"""Normalised scores of methods over several tasks, as Agarwal et al. (2021) recommend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from jaxpg.analysis.cell_curves import CellCurves
from jaxpg.analysis.intervals import Interval, compute_iqm, compute_stratified_interval
from jaxpg.analysis.labeled_cells import choose_shared_axis, collect_cells, name_experiments
from jaxpg.analysis.tables import (
    STATISTIC_HEADINGS,
    Table,
    build_table,
    make_field,
    make_interval_field,
)
from jaxpg.core import validation

# Each maps scores of shape `[seeds, tasks, resamples]` to `[resamples]`.
AGGREGATES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "iqm": lambda values: compute_iqm(values.reshape(-1, values.shape[-1])),
    "mean": lambda values: values.mean(axis=(0, 1)),
    "median": lambda values: np.median(values.mean(axis=0), axis=0),
}


@dataclass(frozen=True)
class Scores:
    """The normalised scores of several methods on several tasks, as `scores` returns them.

    All intervals are 95% bootstrap intervals over the seeds within each task, so they describe
    these tasks only.

    Attributes:
        values: Each method's scores, `[seeds, tasks]`, in the layout that rliable takes.
        ranges: For each task, in the order of the columns, the raw values that score 0 and 1.
    """

    values: dict[str, np.ndarray]
    ranges: dict[str, tuple[float, float]]

    def interval(self, method: str, statistic: str = "iqm") -> Interval:
        """Return a method's aggregate score over all tasks, with its confidence interval.

        Args:
            method: A key of `values`.
            statistic: `"iqm"` or `"mean"` of all its runs, or `"median"` of its means per task.
        """
        return compute_stratified_interval(_get_aggregate(statistic), self._get_values(method))

    def profile(self, method: str, thresholds: Any) -> Interval:
        """Return the fraction of a method's runs that score above each threshold.

        Args:
            method: A key of `values`.
            thresholds: Normalised scores, `[K]`.

        Returns:
            An `Interval` whose fields have the shape `[K]`.
        """

        def compute_fractions(values: np.ndarray) -> np.ndarray:
            return np.stack([(values > level).mean(axis=(0, 1)) for level in np.ravel(thresholds)])

        return compute_stratified_interval(compute_fractions, self._get_values(method))

    def improvement(self, method: str, other: str) -> Interval:
        """Return the probability that a run of `method` beats a run of `other` on a random task.

        Args:
            method: A key of `values`.
            other: Another key of `values`. A tie counts as half a win.
        """
        return compute_stratified_interval(
            _compute_win_probability, self._get_values(method), self._get_values(other)
        )

    def table(self, against: str | None = None, statistic: str = "iqm") -> Table:
        """Return a table of the aggregate scores, with the best method first.

        Args:
            against: A method. If given, each row also has the `improvement` over it.
            statistic: `"iqm"`, `"mean"` or `"median"`. See `Scores.interval`.

        Returns:
            A `Table` whose `frame` has the columns `label`, `{statistic}` and `beats {against}`.
            ` low` and ` high` appended to the last two give their intervals.
        """
        quantity = STATISTIC_HEADINGS[
            validation.validate_choice("statistic", statistic, AGGREGATES)
        ]
        rows = []
        for method in self.ranking(statistic):
            estimates = [(f"{quantity} score", statistic, self.interval(method, statistic))]
            if against is not None:
                tie = Interval(0.5, np.nan, np.nan)
                probability = tie if method == against else self.improvement(method, against)
                estimates.append((f"P(run beats {against})", f"beats {against}", probability))
            seed_count = len(self.values[method])
            fields = [
                make_interval_field(f"{name} [95% CI]", column, value, seed_count, "{:.2f}".format)
                for name, column, value in estimates
            ]
            rows.append([make_field("method", "label", method), *fields])
        return build_table(rows)

    def ranking(self, statistic: str = "iqm") -> list[str]:
        """Return the methods' names, sorted from the best to the worst aggregate `statistic`."""
        aggregate = _get_aggregate(statistic)
        return sorted(self.values, key=lambda method: -aggregate(self.values[method][..., None])[0])

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def _get_values(self, method: str) -> np.ndarray:
        return self.values[validation.validate_choice("method", method, self.values)]


def _get_aggregate(statistic: str) -> Callable[[np.ndarray], np.ndarray]:
    return AGGREGATES[validation.validate_choice("statistic", statistic, AGGREGATES)]


def _compute_win_probability(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the normalised Mann-Whitney U of `[seeds, tasks, resamples]`, averaged over tasks."""
    ranks = stats.rankdata(np.concatenate([first, second]), axis=0)[: len(first)]
    return ((ranks.mean(axis=0) - (len(first) + 1) / 2) / len(second)).mean(axis=0)


def scores(
    methods: Any,
    by: str = "task",
    ranges: Mapping[str, tuple[float, float]] | None = None,
    *,
    of: str = "area",
    metric: str = "return",
    x: str | None = None,
) -> Scores:
    """Normalise each run's result by its task, so that methods can be compared over tasks.

    A run's score is `(result - zero) / (one - zero)`. On each task, results are computed within
    the range of the axis that all methods cover.

    Args:
        methods: A dict by method name. Each value is `Runs` or external curves with one cell for
            each value of the setting `by`, or a dict of these by task.
        by: The setting or column that names the task.
        ranges: `(zero, one)` for each task. By default, `zero` is the mean first evaluation of all
            methods, and `one` is the best method's mean last evaluation.
        of: A run's result: `"area"` under its curve, or its `"final"` value.
        metric: A column of `runs.curves`.
        x: `"trajectories"`, `"steps"` or `"wall_time"`. The default is the unit of the budgets.

    Returns:
        `Scores`, with `values`, `interval`, `profile`, `improvement` and `table`.

    Raises:
        ValueError: If a method lacks a task, has several cells on one, or has different numbers of
            seeds on its tasks; if a result is not finite; or if a task's range is empty.
    """
    result_kind = validation.validate_choice("score", of, ("area", "final"))
    if not (isinstance(methods, Mapping) and methods):
        methods = name_experiments(methods)
    curves = {
        str(method): _split_by_task(str(method), runs, by, metric)
        for method, runs in methods.items()
    }
    fixed_ranges = {str(task): pair for task, pair in (ranges or {}).items()}

    task_ranges = {}
    results: dict[str, list[np.ndarray]] = {method: [] for method in curves}
    for task in dict.fromkeys(task for tasks in curves.values() for task in tasks):
        for method, tasks in curves.items():
            if task not in tasks:
                raise ValueError(f"{method} has no runs on {task}: every method needs every task")
        if ranges is not None and task not in fixed_ranges:
            raise ValueError(f"ranges has no {task!r}, only {list(fixed_ranges)}: add that task")
        task_curves = {method: tasks[task] for method, tasks in curves.items()}
        task_results, default_range = _compute_task_results(task_curves, result_kind, metric, x)
        for method, values in task_results.items():
            if not np.isfinite(values).all():
                raise ValueError(f"{method} has a {metric} on {task} that is not finite")
            results[method].append(values)
        zero, one = task_ranges[task] = fixed_ranges.get(task, default_range)
        # Only an explicit range may descend, for a metric of which less is better.
        if not (zero < one or (ranges is not None and zero > one)):
            raise ValueError(
                f"the scores of {task} would range from {zero:g} to {one:g}: "
                f"pass ranges={{{task!r}: (zero, one)}} with two different values"
            )

    for method, columns in results.items():
        if len(seed_counts := {len(column) for column in columns}) > 1:
            raise ValueError(
                f"{method} needs equally many seeds on each task, but has {sorted(seed_counts)}"
            )
    zeros, ones = np.transpose(list(task_ranges.values()))
    normalized = {
        method: (np.stack(columns, axis=1) - zeros) / (ones - zeros)
        for method, columns in results.items()
    }
    return Scores(normalized, task_ranges)


def _compute_task_results(
    curves: dict[str, CellCurves], result_kind: str, metric: str, axis: str | None
) -> tuple[dict[str, np.ndarray], tuple[float, float]]:
    """Return each method's results on one task, `[seeds]`, and the task's default range."""
    axis = choose_shared_axis(curves.values(), axis)
    grids = {method: cell.compute_grid(axis) for method, cell in curves.items()}
    start = max(grid[0] for grid in grids.values())
    end = min(grid[-1] for grid in grids.values())

    results, first_means, last_means = {}, [], []
    for method, cell in curves.items():
        grid = np.unique(grids[method].clip(start, end))
        values = cell.resample_metric(metric, axis, grid).to_numpy()
        first_means.append(values[:, 0].mean())
        last_means.append(values[:, -1].mean())
        if result_kind == "final":
            results[method] = values[:, -1]
        else:
            results[method] = cell.compute_areas(metric, axis, grid).to_numpy()
    return results, (float(np.mean(first_means)), float(np.max(last_means)))


def _split_by_task(method: str, runs: Any, by: str, metric: str) -> dict[str, CellCurves]:
    """Return the curves of `runs` by task: a key of the dict `runs`, or else the setting `by`."""
    curves: dict[str, CellCurves] = {}
    for cell in collect_cells(runs, metric, [by]):
        if isinstance(runs, Mapping):
            task = cell.name
        elif by in cell.settings:
            task = str(cell.settings[by])
        else:
            raise ValueError(f"{method} has no setting {by!r}: pass the tasks' setting as by=")
        if task in curves:
            raise ValueError(
                f"{method} has several cells on {task}: `select` one for each task, and pass "
                'several methods as a dict, such as runs.groups("method")'
            )
        curves[task] = cell.curves
    return curves
