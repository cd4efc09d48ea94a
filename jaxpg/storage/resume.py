"""Restoring stored runs into an experiment that is the same, or has more budget, seeds or cells."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxpg.storage import grid
from jaxpg.storage.differences import list_differences, locate_groups
from jaxpg.storage.directories import StoreError, read_record
from jaxpg.storage.migrations import migrate_state_paths
from jaxpg.storage.record import Record

MAX_REPORTED_PATHS = 3


def restore_runs(
    directory: Path, record: Record, describe_cell: Callable[[int], dict], trust_probes: bool
) -> None:
    """Copy the runs of the newest checkpoint in `directory` into `record`.

    Args:
        directory: A directory with at least one checkpoint.
        record: The requested experiment, in which no run has started. It is modified in place.
        describe_cell: Returns the named settings of a cell of `record`, given the cell's index.
        trust_probes: Whether to ignore hashes that differ after an upgrade of a library.

    Raises:
        StoreError: The stored experiment differs from the requested one. The message says how.
    """
    stored = read_record(directory)
    _check_resumable(directory, stored, record)
    _extend_settings(stored, record)
    if not set(stored.seeds) <= set(record.seeds):
        changes = [
            f"seeds was {stored.seeds} and is now {record.seeds}, but seeds can only be added"
        ]
    else:
        changes = list_differences(stored, record, describe_cell, trust_probes)
        changes = changes or _match_state_paths(stored, record)
    if changes:
        raise StoreError(
            f"{directory} holds an experiment with other settings: {'; '.join(changes)}. "
            f"Restore the settings to resume, or choose another directory{stored.migration_hint}"
        )
    new_points = [point for point in record.evaluation_points if point > stored.budget]
    record.meta["evaluation_points"] = stored.evaluation_points + new_points
    for name in ("machines", "commands"):
        history = stored.meta.get(name, [])
        record.meta[name] = history + [item for item in record.meta[name] if [item] != history[-1:]]
    copy_runs(stored, record)


def list_finished_cells(directory: Path, seeds: list[int], budget: int) -> list[grid.Cell]:
    """Return the labels of the cells in `directory` in which all `seeds` have reached `budget`."""
    try:
        stored = read_record(directory)
    except StoreError:  # There is no checkpoint yet, or `restore_runs` will report the error.
        return []
    if not (stored.has_runs and set(seeds) <= set(stored.seeds)):
        return []
    cells = grid.list_cells(grid.label_grid(stored.grid))
    return [
        cells[cell_index]
        for group_index, group in enumerate(stored.groups)
        if stored.get_completed(group_index).min() >= budget
        for cell_index in group["cells"]
    ]


def copy_runs(source: Record, target: Record) -> None:
    """Copy each run of `source` to the row of `target` that has the same cell and seed."""
    index_by_seed = {seed: index for index, seed in enumerate(target.seeds)}
    seed_indices = np.array([index_by_seed[seed] for seed in source.seeds])
    source.pad_curves(len(target.evaluation_points))
    for source_index, (target_index, cell_positions) in enumerate(
        locate_groups(source, target) or ()
    ):
        rows = (np.array(cell_positions)[:, None] * len(target.seeds) + seed_indices).ravel()
        arrays = source.get_arrays(f"{source_index}/")
        # Probes have a row for each cell, not for each run, and `target` has them already.
        run_arrays = {name: arrays[name] for name in arrays if not name.startswith("probe/")}
        target.set_rows(target_index, "", rows, run_arrays)


def _check_resumable(directory: Path, stored: Record, requested: Record) -> None:
    if not stored.has_runs:
        raise StoreError(f"{directory} holds a saved agent: choose an empty directory")
    if blockers := stored.meta.get("resume_blockers"):
        raise StoreError(
            f"{directory} cannot resume, since its computation no longer exists: "
            f"{'; '.join(blockers)}. jaxpg.load still opens it; choose another directory to train"
        )
    if requested.unit != stored.unit or requested.budget < stored.budget:
        raise StoreError(
            f"{directory} was started with {stored.unit}={stored.budget}, and the call has "
            f"{requested.unit}={requested.budget}: request at least as many {stored.unit}, "
            "or open it with jaxpg.load"
        )


def _extend_settings(stored: Record, requested: Record) -> None:
    """Apply to `stored` the changes of settings that a larger budget permits."""
    if requested.budget > stored.budget and requested.settings["evaluations"]:
        stored.settings["evaluations"] = requested.settings["evaluations"]
    if new_points := [x for x in requested.settings["keep_params"] if x > stored.budget]:
        stored.settings["keep_params"] = stored.settings.get("keep_params", []) + new_points


def _match_state_paths(stored: Record, requested: Record) -> list[str]:
    """Migrate the paths of the `stored` states, and describe the missing leaves."""
    for stored_index, (requested_index, _) in enumerate(locate_groups(stored, requested) or ()):
        paths = requested.groups[requested_index]["state_paths"]
        migrate_state_paths(stored, stored_index, paths)
        state = stored.get_state(stored_index)  # Empty if the group has not started.
        if missing_paths := [path for path in paths if state and path not in state]:
            return [f"the state has a new {path}" for path in missing_paths[:MAX_REPORTED_PATHS]]
    return []
