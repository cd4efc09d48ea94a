"""A sweep's grid, and the labels under which its values are stored and displayed."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

Cell = dict[str, Any]  # One value for each setting of the grid.


def validate_grid(grid: Mapping[str, Iterable], reserved_names: Collection[str]) -> dict[str, list]:
    """Return `grid` with a list for each setting, in which array scalars are Python scalars.

    Raises:
        TypeError: A setting's values are not iterable, or are a string.
        ValueError: A setting is in `reserved_names`, has no values, or has a duplicate value.
    """
    validated = {}
    for name, values in grid.items():
        if name in reserved_names:
            raise ValueError(f"grid[{name!r}] names a column of the results: rename the setting")
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"grid[{name!r}] must be a list of values, such as [{values!r}]")
        validated[name] = [_unwrap_scalar(value) for value in values]
        labels = label_values(validated[name])
        if not labels or len(set(labels)) < len(labels):
            raise ValueError(
                f"grid[{name!r}] must have at least one value and no duplicates, not {labels}"
            )
    return validated


def list_cells(grid: Mapping[str, Iterable]) -> list[Cell]:
    """Return every combination of the values in `grid`, with the last setting varying fastest."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def label_values(values: list) -> list:
    """Return a hashable label for each of `values`.

    A string, a number or None is its own label, and so is a nested tuple of those. Any other
    value is labelled by its index, as "#2".
    """
    return [_label_value(value, f"#{index}") for index, value in enumerate(values)]


def label_grid(grid: Mapping[str, list]) -> dict[str, list]:
    """Return `grid` with each value replaced by its label."""
    return {name: label_values(values) for name, values in grid.items()}


def is_number(value: Any) -> bool:
    """Return whether `value` is an int or a float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def _unwrap_scalar(value: Any) -> Any:
    is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    return value.item() if is_scalar else value


def _label_value(value: Any, fallback: str) -> Any:
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        labels = tuple(_label_value(element, fallback) for element in value)
        return labels if list(labels) == list(value) else fallback
    return value if isinstance(value, str | int | float | None) else fallback
