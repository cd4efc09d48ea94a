"""The two kinds of table in the experiments' reports."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

import jaxpg
from jaxpg.analysis.report_files import save_table
from jaxpg.analysis.tables import DIVERGED_HEADING, Table


def save_curve_table(
    curves: Mapping[str, pd.DataFrame], stem: Path, threshold: float | None = None
) -> None:
    """Save `jaxpg.table(curves, threshold)`. Diverged seeds are printed only if there are any."""
    table = jaxpg.table(curves, threshold)
    if not table.frame["diverged"].any():
        table = Table(table.frame, table.text.drop(columns=DIVERGED_HEADING))
    save_table(table, stem)


def save_frame_table(frame: pd.DataFrame, stem: Path, headings: Mapping[str, str]) -> None:
    """Save `frame` as a table. It is printed with `headings`, and with NaN as an empty field."""
    table = Table.from_frame(frame, headings)
    save_table(Table(table.frame, table.text.replace("nan", "")), stem)
