"""Joining shards: the directories of an array job, which ran one experiment on different seeds."""

from collections import Counter
from pathlib import Path

from jaxpg.storage import directories
from jaxpg.storage.differences import list_differences
from jaxpg.storage.directories import StoreError
from jaxpg.storage.record import Record
from jaxpg.storage.resume import copy_runs

Shards = dict[Path, Record]


def read_shards(root: Path) -> Shards:
    """Return the runs stored in `root` or in any subdirectory. Saved agents are skipped."""
    paths = [marker.parent for marker in sorted(root.rglob(directories.MARKER_FILE))]
    records = {
        path: directories.read_record(path) for path in paths if directories.list_checkpoints(path)
    }
    return {path: record for path, record in records.items() if record.has_runs}


def group_by_experiment(shards: Shards) -> list[Shards]:
    """Partition `shards` into sets that can be joined.

    If the shards of one experiment repeat a seed, each of them forms a separate set.
    """
    experiments: list[Shards] = []
    for path, record in shards.items():
        for experiment in experiments:
            if not _list_conflicts(next(iter(experiment.values())), record):
                experiment[path] = record
                break
        else:
            experiments.append({path: record})
    joinable: list[Shards] = []
    for experiment in experiments:
        if _list_repeated_seeds(experiment):
            joinable += [{path: record} for path, record in experiment.items()]
        else:
            joinable.append(experiment)
    return joinable


def join_shards(shards: Shards, trust_probes: bool = False) -> Record:
    """Return one record with the seeds of all `shards`.

    Raises:
        StoreError: The shards hold different experiments, or repeat a seed. With `trust_probes`,
            hashes that differ after an upgrade of a library are ignored.
    """
    first = next(iter(shards.values()))
    if len(shards) == 1:
        return first
    _check_joinable(shards, trust_probes)
    meta = first.meta | {"seeds": sorted(_count_seeds(shards))}
    for name in ("machines", "commands"):
        history = (item for record in shards.values() for item in record.meta.get(name, ()))
        meta[name] = list({str(item): item for item in history}.values())  # Without duplicates.
    joined = Record(meta)
    for group_index in range(len(first.groups)):
        joined.set_arrays(f"{group_index}/probe/", first.get_probes(group_index))
    joined.reset_progress()
    for record in shards.values():
        copy_runs(record, joined)
    return joined


def _check_joinable(shards: Shards, trust_probes: bool) -> None:
    (first_path, first), *remaining = shards.items()
    for path, record in remaining:
        if conflicts := _list_conflicts(first, record, trust_probes):
            raise StoreError(
                f"{first_path} and {path} hold different experiments: {'; '.join(conflicts)}. "
                "Load each separately"
            )
    if repeated_seeds := _list_repeated_seeds(shards):
        seed = repeated_seeds[0]
        paths = [str(path) for path, record in shards.items() if seed in record.seeds]
        raise StoreError(f"seed {seed} is repeated, in {' and '.join(paths)}: remove one")


def _list_conflicts(first: Record, second: Record, trust_probes: bool = False) -> list[str]:
    """Return descriptions of how two records differ, apart from their seeds."""
    if (first.unit, first.budget) != (second.unit, second.budget):
        return [f"the budgets are {first.unit}={first.budget} and {second.unit}={second.budget}"]
    if list(first.grid.items()) != list(second.grid.items()):
        return [f"the grids are {first.grid} and {second.grid}"]
    if changes := list_differences(first, second, trust_probes=trust_probes):
        return changes
    if first.evaluation_points != second.evaluation_points:
        return ["their evaluation points differ"]
    return []


def _count_seeds(shards: Shards) -> Counter:
    return Counter(seed for record in shards.values() for seed in record.seeds)


def _list_repeated_seeds(shards: Shards) -> list[int]:
    return [seed for seed, count in _count_seeds(shards).items() if count > 1]
