"""Reading a CSV file as strings, with any separator and below any title or comment lines."""

import csv
import io
import os
from collections.abc import Collection
from pathlib import Path

import pandas as pd

SEPARATORS = ",;\t|"
MAX_PREAMBLE_LINES = 100
HEADER_PREFIX = "# "  # `numpy.savetxt` writes its header as a comment.


def read_csv(path: str | os.PathLike, column_names: Collection[str]) -> pd.DataFrame:
    """Return the file's fields as strings, with empty fields as missing values.

    The index is the line number, from 1, so that error messages match a spreadsheet's rows.

    Args:
        path: The UTF-8 file.
        column_names: Lower-case names. The header is the first line that contains one of them.
    """
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")
        header_index, separator = _find_header(lines[:MAX_PREAMBLE_LINES], column_names)
        text = "\n".join(lines[header_index:]).removeprefix(HEADER_PREFIX)
        rows = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            engine="python",
            header=None,
            dtype=str,
            skip_blank_lines=False,
            keep_default_na=False,
        )
    except (ValueError, csv.Error) as error:
        raise ValueError(
            f'{path} is not a table with a header row: save it as "CSV UTF-8" ({error})'
        ) from error
    rows = rows.apply(lambda column: column.str.strip()).replace("", None)
    rows.index += header_index + 1
    return rows.iloc[1:].set_axis(rows.iloc[0], axis=1)


def _find_header(lines: list[str], column_names: Collection[str]) -> tuple[int, str | None]:
    """Return the header's index in `lines`, and its separator or None for pandas to detect it."""
    indices = [index for index, line in enumerate(lines) if line.strip()]
    indices.sort(key=lambda index: lines[index].startswith("#"))  # Comments are tried last.
    for index in indices:
        for separator in SEPARATORS:
            if _is_header(lines[index], separator, column_names):
                return index, separator
    return (indices[0] if indices else 0), None


def _is_header(line: str, separator: str, column_names: Collection[str]) -> bool:
    """Return whether `line` has several fields, one of `column_names` among them, and no number."""
    (row,) = csv.reader([line.removeprefix(HEADER_PREFIX)], delimiter=separator)
    fields = [field.strip().lower() for field in row if field.strip()]
    has_known_name = any(field in column_names for field in fields)
    has_number = any(field.replace(".", "", 1).isdecimal() for field in fields)
    return len(fields) > 1 and has_known_name and not has_number
