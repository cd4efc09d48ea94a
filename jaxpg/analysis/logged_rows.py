"""Converting the parsed rows of an external log to `CellCurves`, and validating their axes."""

import numpy as np
import pandas as pd

from jaxpg.analysis.cell_curves import AXIS_CURVES, CellCurves

# The column with each row's position on the table's first axis. No metric has this name.
POSITION = "<position>"
MIN_TIMESTAMP, MAX_TIMESTAMP = 1e8, 1e10  # Unix times in seconds, in 1973 and in 2286


def convert_timestamps(times: pd.Series, seeds: pd.Series) -> pd.Series:
    """Return `times` in seconds, with Unix timestamps counted from each seed's first row."""
    start_times = times.groupby(seeds).transform("min")
    return times - start_times.where(start_times.between(MIN_TIMESTAMP, MAX_TIMESTAMP), 0)


def stack_seeds(source_name: str, unit: str, rows: pd.DataFrame, is_from_jaxpg: bool) -> CellCurves:
    """Return `rows` as arrays of shape `[seeds, points]`. Shorter runs repeat their last row.

    Args:
        source_name: The name of the table in error messages.
        unit: The axis of the column `POSITION`.
        rows: Sorted by `POSITION`, with `seed`, `diverged` and a numeric column for each curve.
        is_from_jaxpg: Whether the rows are those of `Runs.curves`.
    """
    seeds, positions = rows["seed"], rows[POSITION]
    indices_by_seed = list(seeds.groupby(seeds).indices.values())
    point_indices = np.arange(max(map(len, indices_by_seed)))
    row_indices = np.array(
        [indices.take(point_indices, mode="clip") for indices in indices_by_seed]
    )

    curve_names = rows.columns.drop(["seed", POSITION])
    curves = {name: rows[name].to_numpy(float)[row_indices] for name in curve_names}
    curves.setdefault("updates", np.ones(row_indices.shape))
    points = positions.to_numpy()[row_indices]
    if (points % 1 == 0).all():
        points = points.astype(int)

    seed_indices = np.arange(len(points))
    first_diverged = points[seed_indices, curves["diverged"].argmax(axis=1)]
    diverged_at = np.where(curves["diverged"].any(axis=1), first_diverged, np.nan)
    cell = CellCurves(
        seed_indices.tolist(), unit, points[0], curves, diverged_at, has_evaluations=True
    )
    if is_from_jaxpg and (points == points[0]).all():
        return cell

    axis_columns = {axis: rows[curve] for axis, curve in AXIS_CURVES.items() if curve in rows}
    logged_axes: dict[str, np.ndarray | str] = {}
    for axis, column in (axis_columns | {unit: positions}).items():
        error_message = _find_axis_error(source_name, axis, column, seeds)
        logged_axes[axis] = error_message or (points if axis == unit else curves[AXIS_CURVES[axis]])
    return cell._replace(logged_axes=logged_axes)


def _find_axis_error(
    source_name: str, axis: str, column: pd.Series, seeds: pd.Series
) -> str | None:
    """Return why `column`, sorted by `POSITION`, cannot be used as `axis`, or None if it can."""
    if (is_empty := ~np.isfinite(column)).any():
        return f"{source_name}, row {is_empty.idxmax()}: {axis} is empty or not finite"
    by_seed = column.groupby(seeds)
    if (is_decreasing := by_seed.diff() < 0).any():
        return (
            f"{source_name}, row {is_decreasing.idxmax()}: {axis} decreases, but must be cumulative"
        )
    if axis == "wall_time" and column.min() > MAX_TIMESTAMP:
        return f"{source_name}: wall_time starts at {column.min():g}, but must be in seconds"
    latest_start, earliest_end = by_seed.min().max(), by_seed.max().min()
    if latest_start > earliest_end:
        return (
            f"{source_name}: one seed's {axis} end at {earliest_end:g}, before another's begin at "
            f"{latest_start:g}"
        )
    return None
