"""The learning curves of one cell's seeds, as arrays over trajectories, steps or wall time."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxpg.core import validation
from jaxpg.storage.record import EXACT_COLUMNS

if TYPE_CHECKING:
    import pandas as pd

# For each axis, the curve that holds the actual cost of the iterate at an evaluation point.
AXIS_CURVES = {"trajectories": "sampled", "steps": "live_steps", "wall_time": "wall_time"}
# These metrics come from evaluations. All others come from training updates.
EVALUATION_METRICS = ("return", "discounted_return", "mode_return", *EXACT_COLUMNS)


class CellCurves(NamedTuple):
    """The curves of one cell, for S seeds and P evaluation points.

    Attributes:
        seeds: The S seeds, in the order of the arrays' rows.
        unit: The axis of `points`: "trajectories", "steps" or "wall_time".
        points: The evaluation points, `[P]`.
        curves: Each metric and counter by name, `[S, P]`.
        diverged_at: The count in `unit` at which each run diverged, or NaN, `[S]`.
        has_evaluations: Whether the metrics in `EVALUATION_METRICS` were measured.
        logged_axes: Only for external curves whose seeds were logged at different points. For each
            axis, those points as `[S, P]`, or the error message if its column is unusable.
    """

    seeds: list[int]
    unit: str
    points: np.ndarray
    curves: dict[str, np.ndarray]
    diverged_at: np.ndarray
    has_evaluations: bool
    logged_axes: dict[str, np.ndarray | str] | None = None

    def select_seeds(self, is_selected: np.ndarray) -> "CellCurves":
        """Return the curves of the seeds in the mask `is_selected`, `[S]`."""
        return self._replace(
            seeds=np.array(self.seeds)[is_selected].tolist(),
            curves={name: curve[is_selected] for name, curve in self.curves.items()},
            diverged_at=self.diverged_at[is_selected],
        )

    def truncate_at(self, last_point: int) -> "CellCurves":
        """Return the curves up to and including the evaluation point `last_point`."""
        is_included = self.points <= last_point
        curves = {name: curve[:, is_included] for name, curve in self.curves.items()}
        return self._replace(points=self.points[is_included], curves=curves)

    def to_columns(self, is_selected: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns of `Runs.curves`, with a row for each true element of `[S, P]`."""
        seed_indices, point_indices = np.nonzero(is_selected)
        return {
            "seed": np.array(self.seeds)[seed_indices],
            self.unit: self.points[point_indices],
            **{name: curve[is_selected] for name, curve in self.curves.items()},
            "diverged": self.curves["diverged"][is_selected] > 0,
            "diverged_at": self.diverged_at[seed_indices],
        }

    def resolve_axis(self, axis: str | None) -> str:
        """Return the validated name of `axis`, or `unit` if it is None."""
        return self.unit if axis is None else validation.validate_choice("axis", axis, AXIS_CURVES)

    def get_positions(self, axis: str | None) -> np.ndarray:
        """Return the position of each seed's evaluation points on `axis`, `[S, P]`."""
        axis = self.resolve_axis(axis)
        if self.logged_axes and axis in self.logged_axes:
            positions = self.logged_axes[axis]
            if isinstance(positions, str):
                raise ValueError(positions)
            return positions
        if axis == self.unit:
            return np.tile(self.points, (len(self.seeds), 1))
        if AXIS_CURVES[axis] not in self.curves:
            raise ValueError(f"these curves have no {axis}: pass x={self.unit!r}")
        return self.curves[AXIS_CURVES[axis]]

    def compute_grid(self, axis: str | None) -> np.ndarray:
        """Return the sorted positions on `axis` at which the seeds are compared."""
        positions = self.get_positions(axis)
        if (positions == positions[0]).all():
            return np.unique(positions[0])
        first_positions, last_positions = positions[:, 0], positions[:, -1]
        if self.logged_axes:  # Every logged point within the range that all seeds cover.
            return np.unique(positions.clip(first_positions.max(), last_positions.min()))
        # A diverged run stops spending its budget, so it must not shorten the grid.
        is_healthy = np.isnan(self.diverged_at)
        end = last_positions[is_healthy].min() if is_healthy.any() else last_positions.max()
        return np.unique(np.linspace(end, 0, len(self.points)).astype(positions.dtype))

    def get_values(self, metric: str) -> np.ndarray:
        """Return `metric` as `[S, P]`. In diverged runs, non-finite values are forward-filled."""
        if metric not in self.curves:
            raise ValueError(
                f"the curves have no metric {metric!r}: use one of {list(self.curves)}"
            )
        if metric in EVALUATION_METRICS and not self.has_evaluations:
            raise ValueError(
                f"metric={metric!r} is missing, as these runs have no evaluations: "
                "run with evaluations > 0"
            )
        values = self.curves[metric].astype(float)
        is_valid = np.isfinite(values) | np.isnan(self.diverged_at)[:, None]
        valid_indices = np.where(is_valid, np.arange(len(self.points)), 0)
        return np.take_along_axis(values, np.maximum.accumulate(valid_indices, axis=1), axis=1)

    def resample_metric(
        self, metric: str, axis: str | None = None, grid: np.ndarray | None = None
    ) -> "pd.DataFrame":
        """Return `metric` with a row for each seed and a column for each position in `grid`.

        Each position gets the last value at or before it. `grid` defaults to `compute_grid(axis)`.
        """
        return self._resample_values(self.get_values(metric), axis, grid)

    def compute_areas(
        self, metric: str, axis: str | None = None, grid: np.ndarray | None = None
    ) -> "pd.Series":
        """Return each seed's area under the curve of `metric`, divided by the range of `grid`."""
        import pandas as pd

        values = self._resample_values(self._get_backfilled_values(metric), axis, grid)
        positions = values.columns.to_numpy()
        if len(positions) == 1:
            return pd.Series(values.iloc[:, 0], values.index)
        with np.errstate(invalid="ignore"):  # Failed evaluations give NaN: see `count_failures`.
            return pd.Series(np.trapezoid(values, positions) / np.ptp(positions), values.index)

    def count_failures(self, metric: str) -> dict[str, int]:
        """Return the number of seeds that diverged, and of others with a non-finite `metric`."""
        is_diverged = self.curves["diverged"][:, -1] > 0
        is_finite = np.isfinite(self._get_backfilled_values(metric)).all(axis=1)
        return {
            "diverged": int(is_diverged.sum()),
            "not finite": int((~is_finite & ~is_diverged).sum()),
        }

    def _get_backfilled_values(self, metric: str) -> np.ndarray:
        """Return `get_values(metric)`, with a training metric's first value also before it."""
        values = self.get_values(metric)
        if metric in EVALUATION_METRICS:
            return values
        if metric == "train_return":  # It is NaN until the first episode ends.
            is_measured = np.logical_or.accumulate(~np.isnan(values), axis=1)
        else:
            is_measured = self.curves["updates"] > 0
        first_values = np.take_along_axis(values, is_measured.argmax(axis=1)[:, None], axis=1)
        return np.where(np.isnan(values) & ~is_measured, first_values, values)

    def _resample_values(
        self, values: np.ndarray, axis: str | None, grid: np.ndarray | None
    ) -> "pd.DataFrame":
        """Return `values`, `[S, P]`, as a step function of `axis` at the positions in `grid`."""
        import pandas as pd

        if grid is None:
            grid = self.compute_grid(axis)
        last_indices = np.array(
            [np.searchsorted(row, grid, side="right") - 1 for row in self.get_positions(axis)]
        )
        return pd.DataFrame(
            np.take_along_axis(values, np.maximum(last_indices, 0), axis=1),
            index=pd.Index(self.seeds, name="seed"),
            columns=pd.Index(grid, name=self.resolve_axis(axis)),
        ).sort_index()
