"""A sweep's grid, split into groups of cells that share their compiled programs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxpg.algorithms.driver import Algorithm
from jaxpg.experiments.trace_cache import invalidate_traces
from jaxpg.storage.grid import is_number, list_cells


@dataclass(frozen=True, eq=False)
class CompilationGroup:
    """Cells that differ only in float settings, which are traced.

    Attributes:
        build: Returns the algorithm for the keywords in `floats`, which may be tracers.
        cell_indices: The indices of the cells in `list_cells(grid)`.
        floats: The values of each float setting, `[cells]`.
        example: The algorithm of the first cell.
        rebuild: Calls `make_algo` for the first cell again, to restore the variables that it sets.
    """

    build: Callable[..., Algorithm]
    cell_indices: list[int]
    floats: dict[str, np.ndarray]
    example: Algorithm
    rebuild: Callable[[], Any]


def iterate_groups(
    make_algo: Callable[..., Algorithm], grid: dict[str, list]
) -> Iterator[CompilationGroup]:
    """Group the cells of `grid`. A float setting has only numbers, of which one is a float.

    Each group is built only when it is requested, since `make_algo` may change shared variables.
    """
    float_names = [
        name
        for name, values in grid.items()
        if all(map(is_number, values)) and any(isinstance(value, float) for value in values)
    ]
    cells = list_cells(grid)
    for name in float_names:  # Tracers pass all argument checks, so each value is checked here.
        for value in grid[name][1:]:
            make_algo(**cells[0] | {name: value})

    # Values need not be hashable, so cells are grouped by the indices of their values.
    value_indices = list_cells({name: range(len(values)) for name, values in grid.items()})
    groups: dict[tuple, list[int]] = {}
    for cell_index, indices in enumerate(value_indices):
        static_indices = tuple(indices[name] for name in grid if name not in float_names)
        groups.setdefault(static_indices, []).append(cell_index)

    def create_group(cell_indices: list[int]) -> CompilationGroup:
        make_first = partial(make_algo, **cells[cell_indices[0]])
        with invalidate_traces():
            example = make_first()

        def build(**floats: Any) -> Algorithm:
            try:
                return make_first(**floats) if float_names else example
            except jax.errors.ConcretizationTypeError as error:
                raise TypeError(
                    f"the sweep traces {', '.join(float_names)}, so make_algo cannot use it in "
                    "`if`, float() or int(): use jax.numpy, or pass ints or strings to compile each"
                ) from error

        floats = {
            name: np.array([cells[index][name] for index in cell_indices], float)
            for name in float_names
        }
        return CompilationGroup(build, cell_indices, floats, example, make_first)

    return map(create_group, groups.values())
