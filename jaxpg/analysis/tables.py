"""Tables of results as text, HTML, Markdown, LaTeX and CSV. Every format escapes the labels."""

import csv
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxpg.analysis.intervals import BANDS, STATISTICS, Interval, interval
from jaxpg.analysis.labeled_cells import (
    Experiments,
    LabeledCell,
    choose_shared_axis,
    collect_cells,
)
from jaxpg.analysis.statistics import compute_threshold_costs
from jaxpg.core import validation

LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
    }
)
MARKDOWN_SYNTAX = re.compile(r"([\\`*_|$<>~&]|\](?=[(\[]))")
# Matches the start of a string that a spreadsheet would evaluate as a formula.
FORMULA_START = re.compile(r"^(?=\s*[=+\-@＝＋－＠])")

STATISTIC_HEADINGS = {"mean": "mean", "median": "median", "iqm": "IQM"}
BAND_HEADINGS = {"ci": "[95% CI]", "std": "[±1 std]"}
DIVERGED_HEADING = "diverged seeds"


class TableField(NamedTuple):
    """One printed field of a table's row.

    Attributes:
        heading: The heading of its printed column.
        text: Its printed value.
        data: Its unrounded values, by their column names in `Table.frame`.
    """

    heading: str
    text: Any
    data: dict[str, Any]


@dataclass(frozen=True)
class Table:
    """A table of results. It prints as text, and a notebook displays it as HTML.

    Attributes:
        frame: The unrounded numbers, with short column names for use in code.
        text: The rounded values, with the descriptive headings of the printed table.
    """

    frame: pd.DataFrame
    text: pd.DataFrame

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, headings: Mapping[str, str] | None = None) -> "Table":
        """Return a table of `frame`, with floats printed to at least 3 significant digits.

        Args:
            frame: The numbers. The first column labels the rows.
            headings: The printed headings of those columns whose names are not descriptive.
        """
        text = frame.map(lambda x: _format_number(x, 3) if isinstance(x, float) else x)
        return cls(frame, text.rename(columns=headings or {}))

    def to_markdown(self) -> str:
        """Return the printed table as a Markdown pipe table."""
        header, *body = (
            [MARKDOWN_SYNTAX.sub(r"\\\1", field) for field in row] for row in self._format_rows()
        )
        rows = [header, ["---"] * len(header), *body]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows)

    def to_latex(self) -> str:
        """Return the printed table as a LaTeX `tabular`, which needs the booktabs package."""
        header, *body = (
            " & ".join(field.translate(LATEX_ESCAPES) for field in row) + r" \\"
            for row in self._format_rows()
        )
        alignment = "l" + "r" * (self.text.shape[1] - 1)
        begin, end = rf"\begin{{tabular}}{{{alignment}}}", r"\end{tabular}"
        lines = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", end]
        return "\n".join(lines) + "\n"

    def to_csv(self) -> str:
        """Return `frame` as CSV. Text that a spreadsheet would evaluate gets a leading `'`."""
        return format_csv(self.frame)

    def __repr__(self) -> str:
        return self.text.to_string(index=False)

    def _repr_html_(self) -> str:
        return self.text.to_html(index=False, classes="tex2jax_ignore mathjax_ignore")

    def _format_rows(self) -> list[list[str]]:
        """Return the header and the rows of `text` as single-line strings."""
        rows = [list(self.text), *self.text.to_numpy().tolist()]
        return [[" ".join(str(field).splitlines()) for field in row] for row in rows]


def table(
    runs: Experiments,
    threshold: float | None = None,
    statistic: str = "mean",
    band: str = "ci",
    metric: str = "return",
    x: str | None = None,
) -> Table:
    """Return a table of the final value and the area under the curve, with a row for each cell.

    The area is divided by the budget, so it is the metric averaged over training. `frame` and
    `to_csv()` have these columns, which the printed table shows with descriptive headings:

    | Column | Content |
    | --- | --- |
    | `label`, `seeds` | the experiment's name with the cell's settings, and the number of seeds |
    | the name of the axis `x` | the end of the curve |
    | `final {metric}`, `area` | `statistic` over seeds; ` low` and ` high` appended give the band |
    | `mean at {threshold}` | the position on `x` at which the mean curve reached `threshold` |
    | `median seed at {threshold}` | the median over seeds of that position |
    | `seeds never there` | the number of seeds that never reached `threshold` |
    | `done` | the completed fraction of the budget, if any experiment is unfinished |
    | `diverged` | the number of diverged seeds |
    | `not finite` | the number of other seeds with a non-finite value, if there are any |

    Args:
        runs: `Runs`, a DataFrame, the path of a CSV file or the result of `read_curves`, or a dict
            of these by name.
        threshold: A value of `metric`. If given, the table has the cost of reaching it.
        statistic: `"mean"`, `"median"` or `"iqm"`. See `interval`.
        band: `"ci"` or `"std"`. See `interval`.
        metric: A column of `runs.curves`.
        x: `"trajectories"`, `"steps"` or `"wall_time"`. The default is the unit of the budgets, or
            steps if their units differ.

    Returns:
        A `Table`, with `frame`, `to_markdown()`, `to_latex()` and `to_csv()`.
    """
    cells = collect_cells(runs, metric)
    axis = choose_shared_axis((cell.curves for cell in cells), x)
    statistic = validation.validate_choice("statistic", statistic, STATISTICS)
    band = validation.validate_choice("band", band, BANDS)
    failure_counts = [cell.curves.count_failures(metric) for cell in cells]
    has_unfinished_runs = any(cell.progress < 1 for cell in cells)
    has_non_finite_values = any(counts["not finite"] for counts in failure_counts)

    rows = []
    for cell, counts in zip(cells, failure_counts, strict=True):
        row = _make_summary_fields(cell, statistic, band, metric, axis)
        if threshold is not None:
            row += _make_threshold_fields(cell, threshold, metric, axis)
        if has_unfinished_runs:
            percentage = f"{math.floor(100 * cell.progress)}%"
            row.append(TableField("budget completed", percentage, {"done": cell.progress}))
        row.append(make_field(DIVERGED_HEADING, "diverged", counts["diverged"]))
        if has_non_finite_values:
            row.append(make_field("seeds not finite", "not finite", counts["not finite"]))
        rows.append(row)
    return build_table(rows)


def _make_summary_fields(
    cell: LabeledCell, statistic: str, band: str, metric: str, axis: str
) -> list[TableField]:
    """Return the label, the seed count, the end of the curve, the final value and the area."""
    values = cell.curves.resample_metric(metric, axis)
    seed_count, end = len(values), values.columns[-1]
    fields = [
        make_field("experiment", "label", cell.format_label()),
        make_field("seeds", "seeds", seed_count),
        TableField("wall time (s)", _format_number(end, 3), {axis: end})
        if axis == "wall_time"
        else make_field(axis, axis, end),
    ]
    format_value = partial(_format_number, digits=4)
    for column, quantity, samples in (
        (f"final {metric}", f"final {metric}", values.iloc[:, -1]),
        ("area", "area under curve", cell.curves.compute_areas(metric, axis)),
    ):
        heading = f"{STATISTIC_HEADINGS[statistic]} {quantity} {BAND_HEADINGS[band]}"
        estimate = interval(samples, statistic, band)
        fields.append(make_interval_field(heading, column, estimate, seed_count, format_value))
    return fields


def _make_threshold_fields(
    cell: LabeledCell, threshold: float, metric: str, axis: str
) -> list[TableField]:
    """Return the cost of reaching `threshold`, and the number of seeds that never reach it."""
    costs = compute_threshold_costs(cell.curves, threshold, metric, axis)
    unit = "seconds" if axis == "wall_time" else axis
    fields = []
    for column, subject, cost in (
        ("mean", "mean curve", costs.mean_curve),
        ("median seed", "median seed", costs.median),
    ):
        if not np.isfinite(cost):
            text = "never"
        else:
            text = _format_number(cost, 3) if axis == "wall_time" else f"{cost:.0f}"
        heading = f"{unit} to {threshold:g} ({subject})"
        fields.append(TableField(heading, text, {f"{column} at {threshold:g}": cost}))
    heading = f"seeds that never reach {threshold:g}"
    return [*fields, make_field(heading, "seeds never there", costs.never)]


def make_field(heading: str, column: str, value: Any) -> TableField:
    """Return a field whose `value` is printed unchanged."""
    return TableField(heading, value, {column: value})


def make_interval_field(
    heading: str,
    column: str,
    estimate: Interval,
    seed_count: int,
    format_value: Callable[[float], str],
) -> TableField:
    """Return a field that prints as `value [low, high]`, and has three columns of data."""
    value, low, high = map(format_value, estimate)
    if seed_count == 1:
        text = f"{value} [too few seeds]"
    else:
        text = value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"
    data = {column: estimate.value, f"{column} low": estimate.low, f"{column} high": estimate.high}
    return TableField(heading, text, data)


def build_table(rows: Sequence[Sequence[TableField]]) -> Table:
    """Return the table whose rows have these fields."""
    data = [{name: value for field in row for name, value in field.data.items()} for row in rows]
    text = [{field.heading: field.text for field in row} for row in rows]
    return Table(pd.DataFrame(data), pd.DataFrame(text))


def format_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV. Text that a spreadsheet would evaluate gets a leading `'`."""
    text_columns = frame.select_dtypes(exclude=["number", "bool"]).map(_escape_formula)
    frame = frame.assign(**{name: text_columns[name] for name in text_columns})
    frame = frame.rename(columns=_escape_formula)
    header = frame.iloc[:0].to_csv(index=False, lineterminator="\n")
    # All text is quoted, so that a line break or a semicolon in it does not start another field.
    body = frame.to_csv(
        index=False, header=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC
    )
    return header + body


def _escape_formula(value: object) -> object:
    return FORMULA_START.sub("'", value) if isinstance(value, str) else value


def _format_number(value: float, digits: int) -> str:
    """Return `value` with `digits` significant digits, or with all integer digits below 10⁷."""
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e7 else f"{value:.{digits}g}"
