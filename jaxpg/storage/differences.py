"""Whether the runs of one record belong to the experiment of another, and what differs if not.

`old` is a stored record. `new` is the requested experiment, which may have grown, or another shard.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxpg.storage import grid, identity, probes
from jaxpg.storage.record import Record

NOT_SET = "not set"
# The values of the settings that earlier formats did not store.
DEFAULT_SETTINGS = {"eval_mode": False, "keep_params": [], "params": None}
OPTIMIZER_HINT = " (its step size, or its kind)"
KEY_HINTS = {
    "network": " or its std",
    "optimizer": OPTIMIZER_HINT,
    "inner_optimizer": OPTIMIZER_HINT,
}


class GroupLocation(NamedTuple):
    """Where the cells of a compilation group lie in another record."""

    group_index: int
    cell_positions: list[int]  # within that group


def locate_groups(old: Record, new: Record) -> list[GroupLocation] | None:
    """Return the location in `new` of each group of `old`, or None if their groups differ."""

    def list_cells_by_group(record: Record) -> list[list[frozenset]]:
        cells = grid.list_cells(grid.label_grid(record.grid))
        return [[frozenset(cells[i].items()) for i in group["cells"]] for group in record.groups]

    new_locations = {
        cell: (group_index, position)
        for group_index, cells in enumerate(list_cells_by_group(new))
        for position, cell in enumerate(cells)
    }
    locations = []
    for cells in list_cells_by_group(old):
        group_indices, positions = zip(*(new_locations[cell] for cell in cells), strict=True)
        if len(set(group_indices)) > 1:
            return None
        locations.append(GroupLocation(group_indices[0], list(positions)))
    is_one_to_one = len({location.group_index for location in locations}) == len(locations)
    return locations if is_one_to_one else None


def list_differences(
    old: Record,
    new: Record,
    describe_cell: Callable[[int], dict] | None = None,
    trust_probes: bool = False,
) -> list[str]:
    """Describe what differs, apart from seeds, the budget, and values that only `new.grid` has.

    Args:
        old: The record whose runs are to be kept.
        new: The record that is to receive them.
        describe_cell: Returns the named settings of the cell of `new` with the given index.
        trust_probes: Whether to ignore the hashes if a library that traced them was upgraded.
    """
    changes = _compare_settings(DEFAULT_SETTINGS | old.settings, DEFAULT_SETTINGS | new.settings)
    if changes := changes or _compare_grids(old.grid, new.grid):
        return changes
    if (locations := locate_groups(old, new)) is None:
        return ["a setting of the grid changed between ints and floats"]
    for old_index, (new_index, positions) in enumerate(locations):
        old_group, new_group = old.groups[old_index], new.groups[new_index]
        if describe_cell and positions[0]:  # A group's settings are those of its first cell.
            new_group = new_group | {"settings": describe_cell(new_group["cells"][positions[0]])}
        new_group = json.loads(json.dumps(new_group))  # Turns tuples into lists, as in `old`.
        new_probes = {key: x[positions] for key, x in new.get_probes(new_index).items()}
        old_side = _Side(old, old_group, old.get_probes(old_index))
        new_side = _Side(new, new_group, new_probes)
        changes = _compare_group_settings(old_side, new_side)
        if changes := changes or _compare_computations(old_side, new_side, trust_probes):
            return changes
    return []


class _Side(NamedTuple):
    """One of two compilation groups in a comparison."""

    record: Record
    group: dict[str, Any]
    probes: dict[str, np.ndarray]  # of the cells that both sides have

    @property
    def is_format_1(self) -> bool:
        return not self.group.keys() & {"hashes", "legacy_hashes"}

    @property
    def gymnax_version(self) -> str | None:
        return self.record.meta["machines"][-1]["versions"].get("gymnax")


def _compare_grids(old: dict[str, list], new: dict[str, list]) -> list[str]:
    if old.keys() != new.keys():
        return [f"the grid was over {list(old)} and is now over {list(new)}"]
    return [
        f"the grid's {name} was {old[name]} and is now {new[name]}, but values can only be added"
        for name in old
        if not set(grid.label_values(old[name])) <= set(grid.label_values(new[name]))
    ]


def _compare_group_settings(old: _Side, new: _Side) -> list[str]:
    old_settings, new_settings = old.group["settings"], new.group["settings"]
    # A name that only one side has comes from a new release, unless the user chose it.
    names = old_settings.keys() & new_settings.keys()
    if old.gymnax_version == new.gymnax_version:
        names |= {name for name in old_settings | new_settings if name.startswith("env.")}
    return _compare_settings(
        {name: old_settings.get(name, NOT_SET) for name in sorted(names)},
        {name: new_settings.get(name, NOT_SET) for name in sorted(names)},
        old.is_format_1,
    )


def _compare_settings(
    old: dict[str, Any], new: dict[str, Any], is_format_1: bool = False
) -> list[str]:
    """Describe the values that differ. Format 1 stored a class name for what is now a dict."""

    def is_equal(old_value: Any, new_value: Any) -> bool:
        if isinstance(old_value, list) and isinstance(new_value, list):
            return len(old_value) == len(new_value) and all(map(is_equal, old_value, new_value))
        is_class_name = is_format_1 and isinstance(new_value, dict) and old_value != NOT_SET
        return is_class_name or old_value == new_value

    return [
        f"{name} was {old[name]} and is now {new[name]}"
        for name in old
        if name in new and not is_equal(old[name], new[name])
    ]


def _compare_computations(old: _Side, new: _Side, trust_probes: bool) -> list[str]:
    """Describe the components whose hashes or probes differ, or that only one side has."""
    optional_keys = probes.KEYS_MISSING_IN_FORMAT_1 if old.is_format_1 or new.is_format_1 else ()
    changed_keys = probes.list_changed_probes(old.probes, new.probes, optional_keys)
    old_versions, new_versions = old.record.trace_versions, new.record.trace_versions
    upgrades = identity.list_upgrades(old_versions, new_versions)
    if "hashes" in old.group:
        field, is_comparable = "hashes", not (trust_probes and upgrades)
    else:  # The hashes of formats 2 to 4 match only those from the same versions.
        field, is_comparable = "legacy_hashes", old_versions == new_versions
    if is_comparable and field in old.group and field in new.group:
        old_hashes, new_hashes = old.group[field], new.group[field]
        keys = [
            key for key in old_hashes | new_hashes if old_hashes.get(key) != new_hashes.get(key)
        ]
        if keys and upgrades and not changed_keys:
            return [_describe_ambiguous_change(keys, upgrades)]
        # A hash covers everything but the Python code behind a callback, which probes do cover.
        changed_keys = keys or [x for x in changed_keys if x not in probes.PLAN_DEPENDENT_KEYS]
    return [f"{_describe_key(key)} changed" for key in changed_keys]


def _describe_ambiguous_change(keys: list[str], upgrades: list[str]) -> str:
    return (
        f"the hash of {' and of '.join(map(_describe_key, keys))} changed, from an edit or from "
        f"the upgrade of {', '.join(upgrades)}. The probes found no difference, but they miss rare "
        "events: if the code is unchanged, pass trust_probes=True (--trust-probes) to rely on them"
    )


def _describe_key(key: str) -> str:
    """Return the key of a hash or a probe in words, such as "the environment's step"."""
    words = key.replace(".", "'s ", 1).replace(".", " ")
    return f"the {words}{KEY_HINTS.get(key, '')}"
