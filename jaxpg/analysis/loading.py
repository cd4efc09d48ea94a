"""Loading stored results, without the code that trained them."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from jaxpg.analysis.runs import Runs
from jaxpg.storage import directories, shards
from jaxpg.storage.directories import DirectoryPath


def load(directory: DirectoryPath, *, trust_probes: bool = False) -> Runs:
    """Load the results of `run` or `sweep`, finished or not. No training code is needed.

    Args:
        directory: The `out` directory of an experiment. It may also be the parent of several
            shards, which are directories of one experiment with different seeds. These are joined.
        trust_probes: Whether to join shards whose hashes differ after an upgrade of JAX or another
            library, provided that their probes agree.

    Returns:
        `Runs` with curves and parameters. Its `state` and `agent` methods need code, and raise.

    Raises:
        ValueError: If `directory` has no readable runs, or its shards repeat a seed or belong to
            different experiments.
    """
    path = directories.resolve_directory(directory)
    if not (path / directories.MARKER_FILE).exists() and (records := shards.read_shards(path)):
        return Runs(shards.join_shards(records, trust_probes))
    record = directories.read_record(path)
    if not record.has_runs:
        raise directories.StoreError(
            f"{directory} holds a saved agent: open it with jaxpg.Agent.load"
        )
    return Runs(record)


def load_experiments(roots: Iterable[DirectoryPath]) -> dict[str, Runs]:
    """Return every experiment in or below `roots`, with its shards joined, by its path."""
    records: shards.Shards = {}
    for root in roots:
        directories.resolve_directory(root)  # Rejects URLs. Labels keep the path as it was given.
        root_records = shards.read_shards(Path(root).expanduser())
        if not (root_records or find_unsaved_jobs([root])):
            load(root)  # Raises with the reason why there are no results.
        records |= root_records
    return {
        _label_experiment(list(experiment), records): Runs(shards.join_shards(experiment))
        for experiment in shards.group_by_experiment(records)
    }


def _label_experiment(shard_paths: list[Path], all_paths: Collection[Path]) -> str:
    """Return the common parent of `shard_paths`, unless it contains others of `all_paths`."""
    if len(shard_paths) == 1:
        return str(shard_paths[0])
    if len({path.is_absolute() for path in shard_paths}) == 1:
        parent = os.path.commonpath(shard_paths)
        descendants = {path for path in all_paths if path.is_relative_to(parent)}
        if parent and descendants <= set(shard_paths):
            return parent
    return f"{shard_paths[0]} and {len(shard_paths) - 1} more"


def find_unsaved_jobs(roots: Iterable[DirectoryPath]) -> list[Path]:
    """Return the directories in or below `roots` whose jobs started and have no checkpoint."""
    return sorted(
        marker.parent
        for root in roots
        for marker in Path(root).expanduser().rglob(directories.MARKER_FILE)
        if not directories.list_checkpoints(marker.parent)
    )
