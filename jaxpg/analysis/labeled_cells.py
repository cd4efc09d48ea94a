"""Flattening the input of a table, plot or score into a list of labelled cells.

That input is `Runs`, external curves, or a dict of these by name.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxpg.analysis.cell_curves import CellCurves
from jaxpg.analysis.external_curves import SOURCE_TYPES, ExternalCurves, Source, read_curves

EXTERNAL_TYPES = (ExternalCurves, *SOURCE_TYPES)


class RunsLike(Protocol):
    """The methods of `Runs` that statistics use. `Runs` imports them to print itself as a table."""

    @property
    def cells(self) -> list[dict[str, Any]]:
        """The settings of each cell."""

    @property
    def settings(self) -> dict[str, Any]:
        """The first cell's named settings."""

    @property
    def progress(self) -> np.ndarray:
        """The fraction of the budget that each run has completed, `[cells, seeds]`."""

    def split(self) -> Sequence["RunsLike"]:
        """Return one object for each cell that has results."""

    def get_cell_curves(self) -> CellCurves:
        """Return the curves of the only cell."""


type Experiment = RunsLike | ExternalCurves | Source
type Experiments = Experiment | Mapping[str, Experiment]


class LabeledCell(NamedTuple):
    """One cell of a named experiment.

    Attributes:
        name: The experiment's name.
        settings: The cell's values of the settings that vary in the experiment or were requested.
        curves: The cell's curves.
        progress: The mean fraction of the budget that its runs have completed.
    """

    name: str
    settings: dict[str, Any]
    curves: CellCurves
    progress: float

    def format_label(self, omitted_setting: str | None = None) -> str:
        """Return `name, setting=value, ...`, without `omitted_setting`."""
        pairs = (f"{key}={value}" for key, value in self.settings.items() if key != omitted_setting)
        return ", ".join([self.name, *pairs])


def collect_cells(
    experiments: Experiments, metric: str, required_settings: Sequence[str] = ()
) -> list[LabeledCell]:
    """Return every cell of `experiments` that has results.

    Args:
        experiments: One experiment, or a dict of them by name.
        metric: The column to parse in external curves.
        required_settings: Settings to include in each cell even if they do not vary.
    """
    cells = []
    for name, experiment in name_experiments(experiments).items():
        if isinstance(experiment, SOURCE_TYPES):
            experiment = read_curves(experiment)
        if isinstance(experiment, ExternalCurves):
            for settings, curves in experiment.split_cells(metric, required_settings):
                cells.append(LabeledCell(str(name), settings, curves, progress=1.0))
        else:
            cells += _label_runs(str(name), experiment, required_settings)
    if not cells:
        raise ValueError("these runs have no results yet: repeat the run or sweep call to resume")
    return cells


def _label_runs(name: str, runs: RunsLike, required_settings: Sequence[str]) -> list[LabeledCell]:
    grid_cells = runs.cells
    label_settings = [
        key
        for key in grid_cells[0]
        if key in required_settings or len({cell[key] for cell in grid_cells}) > 1
    ]
    return [
        LabeledCell(
            name,
            {key: cell_runs.cells[0][key] for key in label_settings},
            cell_runs.get_cell_curves(),
            cell_runs.progress.mean(),
        )
        for cell_runs in runs.split()
    ]


def name_experiments(experiments: Any) -> Mapping[str, Any]:
    """Return `experiments` as a dict by name. Unnamed `Runs` get the name of their algorithm."""
    if _is_runs(experiments):
        return {experiments.settings["algorithm"]: experiments}
    if isinstance(experiments, EXTERNAL_TYPES):
        return {"curves": experiments}
    values = experiments.values() if isinstance(experiments, Mapping) else ()
    invalid = [x for x in values if not (_is_runs(x) or isinstance(x, EXTERNAL_TYPES))]
    if invalid or not values:
        offending = invalid[0] if invalid else experiments
        raise TypeError(
            'pass runs, a DataFrame or a CSV, or a non-empty dict of them such as {"SVRPG": runs}, '
            f"not this {type(offending).__name__}"
        )
    return experiments


def _is_runs(value: Any) -> bool:
    return hasattr(value, "get_cell_curves")


def choose_shared_axis(cells: Iterable[CellCurves], axis: str | None) -> str:
    """Return `axis`. If it is None, return the unit of all budgets, or "steps" if they differ."""
    axes = {cell.resolve_axis(axis) for cell in cells}
    return axes.pop() if len(axes) == 1 else "steps"
