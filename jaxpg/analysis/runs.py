"""`Runs`: the results of `run`, `sweep` and `load`."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpg.agent import Agent
from jaxpg.algorithms.counts import Count
from jaxpg.algorithms.driver import Algorithm
from jaxpg.algorithms.state import State
from jaxpg.analysis.cell_curves import CellCurves
from jaxpg.core.prng import wrap_keys
from jaxpg.core.types import Array, Env, Params, Policy, PyTree
from jaxpg.storage import probes
from jaxpg.storage.grid import Cell, is_number, label_grid, label_values, list_cells
from jaxpg.storage.record import Record
from jaxpg.storage.trees import decode_structure, describe_layout, unflatten_by_path

if TYPE_CHECKING:
    import pandas as pd

    from jaxpg.analysis.tables import Table

RESUME_HINT = "repeat the run or sweep call to resume"


class GroupCode(NamedTuple):
    """What a compilation group's code provides, and a stored directory does not.

    Attributes:
        state_shapes: The shapes and dtypes of one run's `State`.
        obs_shapes: The shapes and dtypes of one observation.
        make_policy: Returns the policy of the cell at an index within the group.
        make_env: Returns the environment of the cell at an index within the group.
    """

    state_shapes: State
    obs_shapes: PyTree
    make_policy: Callable[[int], Policy]
    make_env: Callable[[int], Env]


class _CellLocation(NamedTuple):
    """Where a record stores a cell."""

    group_index: int
    index_in_group: int
    rows: slice  # The cell's runs in the group's arrays.


class Runs:
    """The results of an experiment: one run for each seed in each cell.

    A cell is one combination of a sweep's settings, and the result of `run` has a single cell.
    `run`, `sweep` and `load` create this object. It prints as a `table`.
    """

    def __init__(
        self,
        record: Record,
        code: list[GroupCode] | None = None,
        grid: dict[str, list] | None = None,
    ) -> None:
        # Loaded runs have neither the `code` of each compilation group, nor the objects in the
        # `grid` that was passed to `sweep`. The record has only their labels.
        self._record = record
        self._code = code
        self._grid_labels = label_grid(record.grid)
        self._grid_values = self._grid_labels if grid is None else grid
        self._all_cells = list_cells(self._grid_labels)
        self._cell_indices = list(range(len(self._all_cells)))
        self._snapshot_point: int | None = None
        seed_count = len(record.seeds)
        self._locations = {
            cell_index: _CellLocation(
                group_index, index, slice(seed_count * index, seed_count * (index + 1))
            )
            for group_index, group in enumerate(record.groups)
            for index, cell_index in enumerate(group["cells"])
        }

    @property
    def seeds(self) -> list[int]:
        """The seeds, which are the same in every cell."""
        return list(self._record.seeds)

    @property
    def cells(self) -> list[Cell]:
        """The settings of each cell, as dicts. The result of `run` has one empty dict."""
        return [dict(self._all_cells[index]) for index in self._cell_indices]

    @property
    def unit(self) -> str:
        """The unit of the budget: `"trajectories"` or `"steps"`."""
        return self._record.unit

    @property
    def settings(self) -> dict[str, Any]:
        """The first cell's named settings and the budget.

        The keys `"machines"` and `"commands"` list the machine and the command line of each start
        or resume.
        """
        record = self._record
        group = record.groups[self._locations[self._cell_indices[0]].group_index]
        history = {name: record.meta.get(name, []) for name in ("machines", "commands")}
        return group["settings"] | record.settings | {record.unit: record.budget} | history

    @property
    def progress(self) -> np.ndarray:
        """The fraction of the budget that each run has completed, `[cells, seeds]`."""
        completed = np.array([self._get_completed(index) for index in self._cell_indices])
        return completed.clip(0) / self._record.budget

    @cached_property
    def curves(self) -> "pd.DataFrame":
        """A DataFrame with a row for each cell, seed and completed evaluation point.

        Its columns are the grid's settings, `seed`, the budget's unit, and the metrics, such as
        `return`. docs/experiments.md lists them.
        """
        import pandas as pd

        frames = []
        for cell in self.split():
            completed = self._get_completed(cell._get_only_cell_index())
            columns = cell.get_curve_columns(completed[:, None] >= self._record.evaluation_points)
            row_count = len(columns["seed"])
            settings = {name: [value] * row_count for name, value in cell.cells[0].items()}
            frames.append(pd.DataFrame(settings | columns))
        if not frames:
            raise ValueError(f"the cells {self.cells} have not started: {RESUME_HINT}")
        return pd.concat(frames, ignore_index=True)

    # Selecting cells

    def select(self, *cells: Mapping[str, Any], **settings: Any) -> "Runs":
        """Return the runs of the cells that have the given settings.

        Args:
            *cells: Dicts of settings. If there are any, a cell must match at least one of them.
            **settings: Values that a cell must have, as in `runs.select(**runs.best())`.

        Raises:
            ValueError: If the grid lacks a setting, or no cell matches.
        """
        indices = self._cell_indices
        if cells:
            matches = (index for cell in cells for index in self.select(**cell)._cell_indices)
            indices = list(dict.fromkeys(matches))
        for name, value in settings.items():
            label = self._get_label(name, value)
            indices = [index for index in indices if self._all_cells[index][name] == label]
            if not indices:
                raise ValueError(
                    f"no cell has {name}={value!r}: the grid has {self._grid_labels[name]}"
                )
        return self._with_cells(indices)

    def split(self, unstarted: bool = False) -> list["Runs"]:
        """Return a separate `Runs` for each cell.

        Args:
            unstarted: Whether to include the cells that have no results yet.
        """
        first_point = self._record.evaluation_points[0]
        return [
            self._with_cells([index])
            for index in self._cell_indices
            if unstarted or self._get_completed(index).max() >= first_point
        ]

    def groups(self, by: str | Sequence[str]) -> dict[Any, "Runs"]:
        """Return the runs grouped by a setting.

        Args:
            by: The name of a setting, or a sequence of names.

        Returns:
            A dict from each value of the setting, or each tuple of values, to its cells' runs.
        """
        names = [by] if isinstance(by, str) else list(by)
        for name in names:
            self._check_setting(name)
        indices_by_key: dict[Any, list[int]] = {}
        for index in self._cell_indices:
            values = tuple(self._all_cells[index][name] for name in names)
            key = values[0] if isinstance(by, str) else values
            indices_by_key.setdefault(key, []).append(index)
        return {key: self._with_cells(indices) for key, indices in indices_by_key.items()}

    def best(self, metric: str = "return", by: str | Sequence[str] | None = None) -> dict:
        """Return the settings of the cell with the largest mean area under the curve.

        It warns if a numeric setting's best value is its minimum or maximum, since a better value
        may lie outside the grid. An unfinished sweep is compared up to the last evaluation point
        that all cells have reached.

        Args:
            metric: A column of `curves`.
            by: A setting, such as `"task"`, or several. The best cell is then chosen within each
                of their `groups`.

        Returns:
            A dict of settings for `select`, or with `by` such a dict for each group.

        Raises:
            ValueError: If a cell has no results yet, or no cell has a finite area.
        """
        if by is not None:
            return {key: group.best(metric) for key, group in self.groups(by).items()}
        last_point, cells = self.get_last_shared_point(), self.split()
        curves = [cell.get_cell_curves().truncate_at(last_point) for cell in cells]
        mean_areas = np.array([curve.compute_areas(metric).mean(skipna=False) for curve in curves])
        is_finite = np.isfinite(mean_areas)
        if not is_finite.any():
            raise ValueError(f"no cell has a finite {metric}, so there is no best cell")
        best_cell = cells[int(np.argmax(np.where(is_finite, mean_areas, -np.inf)))]
        best_settings = list_cells(self._grid_values)[best_cell._get_only_cell_index()]
        for name, value in best_settings.items():
            values = {cell[name] for cell in self.cells}
            is_range = len(values) > 1 and all(map(is_number, values))
            if is_range and value in (min(values), max(values)):
                warnings.warn(f"the best {name}, {value}, is on the edge of the grid", stacklevel=2)
        return best_settings

    # The curves of one cell

    def matrix(self, metric: str = "return", x: str | None = None) -> "pd.DataFrame":
        """Return one cell's curves of `metric`. A diverged run keeps its last finite value.

        Args:
            metric: A column of `curves`.
            x: `"trajectories"`, `"steps"` or `"wall_time"`. The default is the unit of the budget.

        Returns:
            A DataFrame with a row for each seed and a column for each position on `x`.
        """
        return self.get_cell_curves().resample_metric(metric, x)

    def areas(self, metric: str = "return", x: str | None = None) -> "pd.Series":
        """Return each seed's area under one cell's curve, divided by the budget.

        Args:
            metric: A column of `curves`.
            x: `"trajectories"`, `"steps"` or `"wall_time"`. The default is the unit of the budget.

        Returns:
            A Series indexed by seed, in the units of `metric`.
        """
        return self.get_cell_curves().compute_areas(metric, x)

    def get_cell_curves(self) -> CellCurves:
        """Return one cell's arrays for the started seeds, up to the last point that all reached."""
        completed = self._get_completed(self._get_only_cell_index())
        has_started = completed >= self._record.evaluation_points[0]
        if not has_started.any():
            raise ValueError(f"the cell {self.cells[0]} has not started: {RESUME_HINT}")
        curves = self._read_cell_curves().select_seeds(has_started)
        return curves.truncate_at(completed[has_started].min())

    def get_curve_columns(self, is_selected: np.ndarray) -> dict[str, np.ndarray]:
        """Return one cell's rows of `curves` as arrays, for a mask of shape `[seeds, points]`."""
        return self._read_cell_curves().to_columns(is_selected)

    def get_last_shared_point(self) -> int:
        """Return the last evaluation point that every cell's started runs have reached.

        Raises:
            ValueError: If a cell has no evaluation after the start of training.
        """
        points = self._record.evaluation_points
        min_completed = min(
            completed[completed >= points[0]].min(initial=completed.max())
            for completed in map(self._get_completed, self._cell_indices)
        )
        shared_points = [point for point in points if 0 < point <= min_completed]
        if not shared_points:
            raise ValueError(
                "the sweep is unfinished, and some cells have no results to compare yet: "
                f"{RESUME_HINT}, or `select` the cells that have results"
            )
        return shared_points[-1]

    # The parameters and the state of one run

    def at(self, point: int) -> "Runs":
        """Return runs whose `params` and `agent` use the snapshot at `point`.

        Args:
            point: One of the `keep_params` of `run` or `sweep`, in the unit of the budget.

        Raises:
            ValueError: If there is no snapshot at `point`.
        """
        snapshot_points = self.settings.get("keep_params", [])
        if point not in snapshot_points:
            raise ValueError(
                f"parameters were kept at {snapshot_points}, not at {point}: "
                f"train with keep_params=[{point}]"
            )
        runs = self._with_cells(self._cell_indices)
        runs._snapshot_point = int(point)
        return runs

    def params(self, seed: int | None = None, **settings: Any) -> Params:
        """Return one run's latest policy parameters.

        Args:
            seed: The run's seed. It may be omitted if there is only one.
            **settings: In a sweep, the settings that select the run's cell.

        Returns:
            The parameters' pytree. After `load`, nodes other than dicts, lists and tuples are
            replaced by dicts: see `params_like`.

        Raises:
            ValueError: If the arguments do not select one run, or it has not reached this point.
        """
        group_index = self._locate_cell(settings).group_index
        if self._code is not None:
            return self.params_like(self._code[group_index].state_shapes.params, seed, **settings)
        structure = self._record.groups[group_index]["params_structure"]
        return decode_structure(structure, self._read_params(seed, settings))

    def params_like(self, like: Params, seed: int | None = None, **settings: Any) -> Params:
        """Return `params(seed, **settings)` in a given pytree structure.

        Args:
            like: A pytree with the structure of the parameters, such as a network's own classes.
            seed: See `params`.
            **settings: See `params`.
        """
        return unflatten_by_path(like, self._read_params(seed, settings))

    def state(self, seed: int | None = None, **settings: Any) -> State:
        """Return one run's latest `State`, for `train` or the diagnostics.

        Args:
            seed: The run's seed. It may be omitted if there is only one.
            **settings: In a sweep, the settings that select the run's cell.

        Raises:
            ValueError: If the runs come from `load` or from `at`.
        """
        if self._snapshot_point is not None:
            raise ValueError(
                f"the snapshot at {self._snapshot_point} has only parameters: "
                "call `params` or `agent`, or call `state` without `at`"
            )
        location = self._locate_cell(settings)
        shapes = self._get_code(location).state_shapes
        leaves = self._read_run(self._record.get_state(location.group_index), location, seed)
        return wrap_keys(unflatten_by_path(shapes, leaves), shapes)

    def agent(self, seed: int | None = None, **settings: Any) -> Agent:
        """Return one run's latest policy as an `Agent`, which can act, render and be saved.

        Args:
            seed: The run's seed. It may be omitted if there is only one.
            **settings: In a sweep, the settings that select the run's cell.

        Raises:
            ValueError: If the runs come from `load`, which has no code.
        """
        location = self._locate_cell(settings)
        code, index = self._get_code(location), location.index_in_group
        params = self.params(seed, **settings)
        return Agent(code.make_policy(index), params, code.obs_shapes, code.make_env(index))

    def matches_algorithm(self, algo: Algorithm) -> bool:
        """Return whether the environment and the policy of `algo` behave as one cell's did."""
        location = self._locate_cell({})
        if describe_layout(algo.problem.shapes.params) != self.settings["network"]:
            return False
        group_probes = self._record.get_probes(location.group_index)
        cell_probes = {name: rows[location.index_in_group] for name, rows in group_probes.items()}
        return probes.matches_problem(cell_probes, algo.problem)

    def __repr__(self) -> str:
        return str(self._build_table())

    def _repr_html_(self) -> str:
        return self._build_table()._repr_html_()

    def _build_table(self) -> "Table":
        from jaxpg.analysis.tables import table

        return table(self, metric=choose_return_metric(self))

    def _with_cells(self, cell_indices: list[int]) -> "Runs":
        """Return a view of the same record that has the cells at `cell_indices`."""
        runs = copy.copy(self)
        vars(runs).pop("curves", None)  # The cached frame has the rows of other cells.
        runs._cell_indices = cell_indices
        return runs

    def _check_setting(self, name: str) -> None:
        if name not in self._grid_labels:
            raise ValueError(f"the grid has no setting {name!r}: it has {list(self._grid_labels)}")

    def _get_label(self, name: str, value: Any) -> Any:
        """Return the label of `value` for the setting `name`. Grid objects match by identity."""
        self._check_setting(name)
        for label, grid_value in zip(self._grid_labels[name], self._grid_values[name], strict=True):
            if grid_value is value:
                return label
        return label_values([value])[0]

    def _get_only_cell_index(self) -> int:
        if len(self._cell_indices) > 1:
            raise ValueError(
                f"these runs have {len(self._cell_indices)} cells, so name one cell by its "
                f"settings, such as {self.cells[0]}"
            )
        return self._cell_indices[0]

    def _locate_cell(self, settings: Mapping[str, Any]) -> _CellLocation:
        """Return the location of the one cell that `settings` select."""
        return self._locations[self.select(**settings)._get_only_cell_index()]

    def _get_completed(self, cell_index: int) -> np.ndarray:
        """Return the budget that each run of a cell has completed, or −1, as `[seeds]`."""
        location = self._locations[cell_index]
        return self._record.get_completed(location.group_index)[location.rows]

    def _get_code(self, location: _CellLocation) -> GroupCode:
        if self._code is None:
            raise ValueError(
                "loaded runs have no code: repeat the run(..., out=...) call, which returns "
                "immediately if it is finished, or act with policy.act(runs.params(seed), obs)"
            )
        return self._code[location.group_index]

    def _read_cell_curves(self) -> CellCurves:
        """Return one cell's arrays, which are valid only up to each run's completed budget."""
        record = self._record
        group_index, _, rows = self._locations[self._get_only_cell_index()]
        state = record.get_state(group_index)
        counter = ".live_steps" if self.unit == "steps" else ".sampled"
        consumed = Count(state[f"{counter}.high"][rows], state[f"{counter}.low"][rows]).value
        return CellCurves(
            seeds=self.seeds,
            unit=self.unit,
            points=np.array(record.evaluation_points),
            curves={name: curve[rows] for name, curve in record.get_curves(group_index).items()},
            diverged_at=np.where(state[".diverged_at"][rows] < 0, np.nan, consumed),
            has_evaluations=bool(record.settings["evaluations"]),
        )

    def _read_params(self, seed: int | None, settings: Mapping[str, Any]) -> dict[str, Array]:
        """Return the leaves of one run's parameters by path."""
        location = self._locate_cell(settings)
        arrays = self._record.get_params(location.group_index, self._snapshot_point)
        return self._read_run(arrays, location, seed)

    def _read_run(
        self, arrays: dict[str, np.ndarray], location: _CellLocation, seed: int | None
    ) -> dict[str, Array]:
        """Return the row of `seed` in the cell at `location`, from each of a group's `arrays`."""
        if seed is None and len(self.seeds) == 1:
            seed = self.seeds[0]
        if seed not in self.seeds:
            raise ValueError(f"seed must be one of {self.seeds}, not {seed}")
        row = location.rows.start + self.seeds.index(seed)
        completed = self._record.get_completed(location.group_index)[row]
        if completed < 0:
            raise ValueError(f"seed={seed} has not started: {RESUME_HINT}")
        if self._snapshot_point is not None and completed < self._snapshot_point:
            raise ValueError(
                f"seed={seed} completed {completed} of {self._snapshot_point} {self.unit}: "
                f"{RESUME_HINT}"
            )
        return {path: jnp.array(array[row]) for path, array in arrays.items()}


def choose_return_metric(*experiments: Runs) -> str:
    """Return "return" if all `experiments` have evaluations, and otherwise "train_return"."""
    has_evaluations = all(runs.settings["evaluations"] for runs in experiments)
    return "return" if has_evaluations else "train_return"
