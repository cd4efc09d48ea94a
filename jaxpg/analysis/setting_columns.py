"""Inferring which columns of an external table are settings, which distinguish its experiments.

Every other column is a measurement. `positions` is each row's position on the table's first axis.
"""

from collections.abc import Collection, Sequence

import pandas as pd

BOOLEAN_STRINGS = ("true", "false", "nan")


def infer_settings(
    source_name: str,
    frame: pd.DataFrame,
    positions: pd.Series,
    ignored_columns: Collection[str],
    known_settings: list[str],
) -> list[str]:
    """Return `known_settings` and the other columns of `frame` that distinguish experiments.

    The columns to the left of `seed` are settings if a seed's positions repeat, and if the curves
    that these columns separate overlap.

    Raises:
        ValueError: If a further column may be a setting.
    """
    excluded = (*ignored_columns, *known_settings)
    candidates = [name for name in frame if name not in excluded and _is_varying(frame[name])]
    seed_index = frame.columns.get_loc("seed")
    left_columns = [name for name in candidates if frame.columns.get_loc(name) < seed_index]

    settings = known_settings
    if find_repeated_rows(frame, positions, known_settings).any():
        has_single_position = positions.nunique() == 1
        proposed = known_settings + [
            name
            for name in left_columns
            if has_single_position or _has_repeated_values(frame, name)
        ]
        if _separates_experiments(frame, positions, proposed):
            settings = proposed

    for _, rows in frame.groupby(settings, dropna=False) if settings else [((), frame)]:
        for column in candidates:
            if column in settings or not _is_varying(rows[column]):
                continue
            if _may_be_setting(rows, positions[rows.index], column, column in left_columns):
                first, second = rows[column].drop_duplicates().tolist()[:2]
                has_repeats = find_repeated_rows(frame, positions, settings).any()
                repeat_note = ", and a seed has a point twice" if has_repeats else ""
                raise ValueError(
                    f"{source_name}: the column {column!r} has the values {first!r} and {second!r}"
                    f"{repeat_note}. If it distinguishes experiments, pass "
                    f"jaxpg.read_curves(source, by={[*settings, column]}), and otherwise "
                    f"by={settings}"
                )
    return settings


def find_repeated_rows(
    frame: pd.DataFrame, positions: pd.Series, settings: Sequence[str]
) -> pd.Series:
    """Return a mask of the rows whose `settings`, seed and position equal an earlier row's."""
    keys = pd.concat([frame[[*settings, "seed"]], positions], axis=1, ignore_index=True)
    return keys.duplicated()


def _is_varying(column: pd.Series) -> bool:
    return column.astype(str).nunique(dropna=False) > 1


def _has_repeated_values(frame: pd.DataFrame, column: str) -> bool:
    """Return whether a value of `column` spans at least two rows of a seed on average.

    A setting does, and most measurements do not.
    """
    return 2 * len(frame[[column, "seed"]].astype(str).drop_duplicates()) <= len(frame)


def _separates_experiments(frame: pd.DataFrame, positions: pd.Series, settings: list[str]) -> bool:
    """Return whether `settings` separate experiments, and not single runs or phases of a run."""
    if not settings or find_repeated_rows(frame, positions, settings).any():
        return False
    run_keys = [frame[column] for column in (*settings, "seed")]
    run_ranges = positions.groupby(run_keys, dropna=False).agg(["min", "max"])
    ranges_by_seed = run_ranges.groupby(level=-1)
    has_overlap = ranges_by_seed["min"].max() < ranges_by_seed["max"].min()
    has_common_start = ranges_by_seed["min"].nunique() == 1
    experiment_count = len(frame[settings].drop_duplicates())
    is_run_identifier = experiment_count == len(run_ranges) > ranges_by_seed.ngroups > 1
    return (has_overlap | has_common_start).all() and not is_run_identifier


def _may_be_setting(
    rows: pd.DataFrame, positions: pd.Series, column: str, is_left_of_seed: bool
) -> bool:
    """Return whether `column`, which varies within `rows`, looks like a setting."""
    values, seeds = rows[column].astype(str), rows["seed"]
    present_values = values.dropna()
    is_number = pd.to_numeric(present_values.str.replace(",", "."), errors="coerce").notna()
    is_text = not (is_number | present_values.str.lower().isin(BOOLEAN_STRINGS)).all()

    # A spreadsheet may have a label only in a seed's first row, where a final measurement is empty.
    is_constant_per_seed = (values.groupby(seeds).nunique() <= 1).all()
    if is_constant_per_seed and _is_varying(values[~seeds.duplicated()]):
        return is_text or is_left_of_seed or not seeds.is_unique
    if present_values.nunique() < 2 or not _has_repeated_values(rows, column):
        return False

    # Many measurements are piecewise constant too, but the positions do not restart with them.
    is_restart = positions.groupby(seeds).diff() <= 0
    is_increasing = positions.groupby([seeds, values], dropna=False).diff().dropna() > 0
    return is_text or is_left_of_seed or (is_restart.any() and is_increasing.all())
