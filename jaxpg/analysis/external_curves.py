"""Learning curves from another library, as a DataFrame or a CSV file, for tables and plots."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxpg.analysis.cell_curves import AXIS_CURVES, CellCurves
from jaxpg.analysis.csv_files import read_csv
from jaxpg.analysis.logged_rows import POSITION, convert_timestamps, stack_seeds
from jaxpg.analysis.setting_columns import find_repeated_rows, infer_settings
from jaxpg.core import validation
from jaxpg.storage.record import RESERVED_COLUMNS

type Source = pd.DataFrame | str | os.PathLike
SOURCE_TYPES = (pd.DataFrame, str, os.PathLike)
AXES = ("steps", "trajectories", "wall_time")  # The first that a table has orders its rows.
STANDARD_COLUMNS = (*AXES, "seed", "return")  # These are recognised in any case.
# Stable-Baselines3's monitor.csv has each episode's return, length and end time.
MONITOR_COLUMNS = ("r", "l", "t")
MONITOR_AXES = {"l": "steps", "t": "wall_time"}


class ExternalCurves(NamedTuple):
    """The result of `read_curves`. Values are parsed only when a metric needs them.

    Attributes:
        name: The name of the source in error messages.
        frame: The rows, with standard column names.
        by: See `read_curves`.
        missing: See `read_curves`.
        decimal: See `read_curves`.
        is_csv: Whether the source is a file, where an empty field differs from the text `NaN`.
    """

    name: str
    frame: pd.DataFrame
    by: list[str] | None
    missing: str | None
    decimal: str
    is_csv: bool

    def split_cells(
        self, metric: str, required_settings: Sequence[str] = ()
    ) -> list[tuple[dict[str, Any], CellCurves]]:
        """Return the settings and the curves of `metric` for each experiment in the table.

        The settings include those of the columns `required_settings` that the table has.
        """
        _check_columns(self.name, self.frame, [metric])
        unit = _list_axes(self.frame)[0]
        positions = self.parse_numbers(self.frame[unit])
        # A logger may write a separate row for each quantity that it measures at one point.
        has_value = self.frame[metric].notna()
        if (lacks_position := ~np.isfinite(positions) & has_value).any():
            raise ValueError(
                f"{self.name}, row {lacks_position.idxmax()}: {unit} is empty or not finite"
            )
        if not has_value.any():
            raise ValueError(f"{self.name} has no value of {metric!r}")

        frame = self.frame[np.isfinite(positions)]
        measured = frame if self._is_from_jaxpg else frame[has_value[frame.index]]
        positions = positions[measured.index]
        settings = self._find_settings(measured, positions, metric, required_settings)
        if (is_repeated := find_repeated_rows(measured, positions, settings)).any():
            raise ValueError(
                f"{self.name}, row {is_repeated.idxmax()}: this seed has this {unit} twice. Remove "
                "the repeated row, give each run its own seed, or name the columns that "
                "distinguish experiments with jaxpg.read_curves(source, by=[...])"
            )
        groups = frame.groupby(settings, sort=False, dropna=False) if settings else [((), frame)]
        return [
            (dict(zip(settings, values, strict=True)), self._build_cell_curves(rows, metric))
            for values, rows in groups
        ]

    def parse_numbers(self, column: pd.Series) -> pd.Series:
        """Return `column` as floats. Raise for text, units and thousands separators."""
        if pd.api.types.is_numeric_dtype(column):
            return column.astype(float)
        text = column.astype("str").str.strip()
        thousands_separator = "," if self.decimal == "." else "."
        is_ambiguous = text.str.contains(thousands_separator, regex=False, na=False)
        if column.name in ("steps", "trajectories"):  # 1.000 may be one, or a thousand.
            is_ambiguous |= text.str.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", na=False)
        numbers = pd.to_numeric(text.str.replace(self.decimal, "."), errors="coerce")
        is_invalid = is_ambiguous | (numbers.isna() & text.notna() & (text.str.lower() != "nan"))
        if is_invalid.any():
            raise ValueError(
                f"{self.name}, row {is_invalid.idxmax()}: {column.name} is "
                f"{text[is_invalid].iloc[0]!r}, which is not a valid number. Save numbers without "
                "units or thousands separators, and read decimal commas with "
                'jaxpg.read_curves(path, decimal=",")'
            )
        return numbers.astype(float)

    @property
    def _is_from_jaxpg(self) -> bool:
        """Whether the table is `Runs.curves` or its curves.csv, which need no inference."""
        return {"updates", "live_steps"} <= set(self.frame.columns)

    def _find_settings(
        self, rows: pd.DataFrame, positions: pd.Series, metric: str, required: Sequence[str]
    ) -> list[str]:
        """Return the columns that distinguish the experiments in `rows`, `required` first."""
        settings = [name for name in dict.fromkeys([*required, *(self.by or ())]) if name in rows]
        if self.by is not None:
            return settings
        if not self._is_from_jaxpg:
            return infer_settings(
                self.name, rows, positions, {*RESERVED_COLUMNS, *AXES, metric}, settings
            )
        grid_columns = rows.columns[: rows.columns.get_loc("seed")]
        varying = [name for name in grid_columns if rows[name].nunique(dropna=False) > 1]
        return list(dict.fromkeys([*settings, *varying]))

    def _build_cell_curves(self, rows: pd.DataFrame, metric: str) -> CellCurves:
        """Return the curves of `metric` and of the axes in `rows`, which are one experiment's."""
        unit, *other_axes = _list_axes(rows)
        columns_by_curve = {AXIS_CURVES[axis]: axis for axis in other_axes}
        columns_by_curve |= {name: name for name in (*AXIS_CURVES.values(), metric) if name in rows}
        if self._is_from_jaxpg:
            columns_by_curve["updates"] = "updates"
        numbers = pd.DataFrame(
            {curve: self.parse_numbers(rows[column]) for curve, column in columns_by_curve.items()}
        )
        numbers["diverged"] = rows.get("diverged", pd.Series(0, rows.index)).map(_parse_flag)
        numbers["seed"] = rows["seed"]
        if "wall_time" in numbers:
            numbers["wall_time"] = convert_timestamps(numbers["wall_time"], numbers["seed"])
        numbers[POSITION] = (
            numbers["wall_time"] if unit == "wall_time" else self.parse_numbers(rows[unit])
        )
        numbers = numbers.sort_values(POSITION, kind="stable")
        if not self._is_from_jaxpg:
            numbers[AXIS_CURVES[unit]] = numbers[POSITION]
            numbers = numbers[~self._find_gaps(rows.loc[numbers.index], numbers, metric)]
        if numbers.empty:
            raise ValueError(f"{self.name} has an experiment with no value of {metric!r}")
        return stack_seeds(self.name, unit, numbers, self._is_from_jaxpg)

    def _find_gaps(self, rows: pd.DataFrame, numbers: pd.DataFrame, metric: str) -> pd.Series:
        """Return a mask of the gaps: the rows in which `metric` was not measured.

        Every other empty value is a failed evaluation. `rows` has the original fields and
        `numbers` the parsed ones, both sorted by position.
        """
        seeds, positions = numbers["seed"], numbers[POSITION]
        is_empty = rows[metric].isna() & ~numbers["diverged"]
        if self.missing == "skip" or not is_empty.any():
            return is_empty

        # An empty row is redundant if another row has the same seed and position.
        has_value = ~is_empty
        is_redundant = is_empty & (
            has_value.groupby([seeds, positions]).transform("any")
            | numbers.duplicated(["seed", POSITION])
        )
        if self.missing == "failed":
            return is_redundant

        is_empty &= ~is_redundant
        earlier_value_count = has_value.groupby(seeds).cumsum()
        value_count = has_value.groupby(seeds).transform("sum")
        is_trailing = is_empty & (earlier_value_count == value_count)
        is_interior = is_empty & ~is_trailing
        is_measured_by_other_seed = positions.isin(positions[has_value])

        if not is_interior.any():
            # Trailing empty values are failures, unless a CSV row logs only other quantities.
            other_columns = rows.drop(columns=[*AXES, "seed", metric], errors="ignore")
            other_columns = other_columns.loc[:, other_columns.nunique(dropna=False) > 1]
            logs_other_quantity = other_columns.notna().any(axis=1) & self.is_csv
            is_gap = logs_other_quantity & ~is_measured_by_other_seed & (value_count > 0)
            return is_redundant | (is_trailing & is_gap)

        # Interior empty values show that the table has gaps, so a failure may look like a gap.
        gap_length = is_empty.groupby([seeds, earlier_value_count]).cumsum()
        is_longest_gap = gap_length > gap_length[is_interior].max()
        is_ambiguous = is_trailing & (is_measured_by_other_seed | is_longest_gap)
        is_ambiguous |= is_interior & is_measured_by_other_seed & (not self.is_csv)
        if is_ambiguous.any():
            raise ValueError(
                f"{self.name}, row {is_ambiguous.idxmax()}: {metric} is empty or NaN. Pass "
                'jaxpg.read_curves(source, missing="failed") if such a run has failed, or '
                'missing="skip" if the column was not measured there'
            )
        return is_redundant | is_empty


def read_curves(
    source: Source,
    columns: Mapping[str, str] | None = None,
    *,
    by: str | Sequence[str] | None = None,
    missing: str | None = None,
    decimal: str = ".",
) -> ExternalCurves:
    """Read another library's learning curves, from a table with a row for each seed and point.

    `plot`, `table` and `scores` also accept a DataFrame or a path directly. Call this function to
    rename columns, or to resolve an ambiguity that they report.

    Args:
        source: A DataFrame, or the path of a CSV file in UTF-8. It needs a column `steps`,
            `trajectories` or `wall_time` (seconds), a column for the metric, such as `return`, and
            for several runs a column `seed`. Stable-Baselines3's `monitor.csv` is recognised.
        columns: A mapping from the source's column names to those above, such as
            `{"global_step": "steps"}`.
        by: The columns that distinguish experiments, or `[]` if the table holds one experiment.
            By default they are the columns to the left of `seed`, if a seed's points repeat.
        missing: `"skip"` if an empty value of the metric was not measured, or `"failed"` if it is
            a failed evaluation. By default this is inferred from the other rows.
        decimal: The decimal separator.

    Returns:
        Curves that `plot`, `table` and `scores` accept in place of `Runs`. These raise a
        `ValueError` if `by` or `missing` is needed and cannot be inferred.

    Raises:
        ValueError: If the source is not a table, a column is absent or duplicated, or a seed is
            empty.
    """
    if missing is not None:
        missing = validation.validate_choice("missing", missing, ("skip", "failed"))
    renames = dict(columns or {})
    if isinstance(source, pd.DataFrame):
        name, frame = "the DataFrame", _move_index_to_columns(source)
    else:
        header_names = {*STANDARD_COLUMNS, *MONITOR_COLUMNS, *(str(x).lower() for x in renames)}
        name, frame = str(source), read_csv(source, header_names)
    _check_columns(name, frame, renames)

    is_monitor = set(MONITOR_COLUMNS) <= set(frame.columns) and not _list_axes(frame)
    if is_monitor:
        renames = _add_monitor_renames(renames)
    frame = _standardize_columns(name, frame.rename(columns=renames).dropna(how="all"))
    settings = None if by is None else [by] if isinstance(by, str) else list(by)
    _check_columns(name, frame, settings or [])

    is_csv = not isinstance(source, pd.DataFrame)
    curves = ExternalCurves(name, frame, settings, missing, decimal, is_csv)
    if is_monitor and renames.get("l") == "steps":  # `l` is the length of a single episode.
        run_keys = [frame[column] for column in ("seed", *(settings or ()))]
        steps = curves.parse_numbers(frame["steps"]).groupby(run_keys, dropna=False).cumsum()
        return curves._replace(frame=frame.assign(steps=steps))
    return curves


def _move_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with its named index levels as columns, and its rows numbered from 0."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    return (frame.reset_index(levels) if levels else frame).reset_index(drop=True)


def _add_monitor_renames(renames: dict[str, str]) -> dict[str, str]:
    """Return `renames`, with defaults for the columns of monitor.csv that do not conflict."""
    targets = set(renames.values())
    defaults = {"r": "return"} | ({} if targets & set(AXES) else MONITOR_AXES)
    return {old: new for old, new in defaults.items() if new not in targets} | renames


def _standardize_columns(source_name: str, frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with `STANDARD_COLUMNS` in lower case, an axis, and a seed in every row."""
    frame = frame.rename(
        columns=lambda name: str(name).lower() if str(name).lower() in STANDARD_COLUMNS else name
    )
    frame = frame.loc[:, frame.columns.notna()]
    if (is_duplicate := frame.columns.duplicated()).any():
        raise ValueError(
            f"{source_name} has two columns named {frame.columns[is_duplicate][0]!r}: remove one"
        )
    if not _list_axes(frame):
        _check_columns(source_name, frame, ["steps"])
    if "seed" not in frame:
        frame.insert(0, "seed", 0)
    if (lacks_seed := frame["seed"].isna()).any():
        raise ValueError(f"{source_name}, row {lacks_seed.idxmax()}: seed is empty")
    return frame


def _list_axes(frame: pd.DataFrame) -> list[str]:
    return [axis for axis in AXES if axis in frame]


def _check_columns(source_name: str, frame: pd.DataFrame, required: Iterable[str]) -> None:
    for column in required:
        if column not in frame:
            raise ValueError(
                f"{source_name} has no column {column!r}, only {list(frame.columns)}: rename one "
                f"with jaxpg.read_curves(source, {{'old_name': {column!r}}})"
            )


def _parse_flag(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "1.0")
