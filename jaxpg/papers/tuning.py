"""Hyperparameter tuning on seeds that are disjoint from the reported ones."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jaxpg

TUNING_SEEDS = range(1000, 1004)


def tune_and_run(
    make_algorithm: Callable[..., jaxpg.Algorithm],
    grid: dict[str, list],
    seed_count: int,
    directory: Path,
    choose_cell: Callable[[jaxpg.Runs], dict[str, Any]] = jaxpg.Runs.best,
    tuning_seeds: Iterable[int] = TUNING_SEEDS,
    **sweep_options: Any,
) -> jaxpg.Runs:
    """Sweep `grid` on `tuning_seeds`, and return the chosen cell's runs on seeds from 0."""
    trials = jaxpg.sweep(
        make_algorithm, grid, tuning_seeds, out=directory / "tuning", **sweep_options
    )
    with warnings.catch_warnings():  # The reports list the chosen values, so edges are visible.
        warnings.filterwarnings("ignore", "the best .* edge")
        best = {name: [value] for name, value in choose_cell(trials).items()}
    return jaxpg.sweep(make_algorithm, best, seed_count, out=directory / "final", **sweep_options)
