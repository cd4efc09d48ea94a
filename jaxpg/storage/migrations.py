"""Migration of checkpoints to the current format. docs/format.md describes each format.

Each step reads the names of one format and writes those of the next. The steps therefore index
`meta` and `arrays` directly: the accessors of `Record` know only the current format.
"""

import ast
import re
from typing import Any

import numpy as np

from jaxpg.storage import format_5_names
from jaxpg.storage.record import Record

FORMAT_VERSION = 6

FORMAT_1_DEFAULT = (
    "it was trained by default_algorithm of jaxpg 0.1.0, whose network clipped its observations"
)
FORMAT_1_CHUNK_SIZE = 256  # The maximum number of trajectories that a CPU sampled at once.
FORMAT_1_MEMORY_FIELDS = re.compile(
    r"/state/(?=\.(opt_states|anchor|refresh|inner_updates|schedule_memory))"
)
# It computes what `default_algorithm(env)` did in format 2, and with `baseline="mean"` until 5.
GPOMDP_DEFAULT_HINT = (
    ". It seems to be from when default_algorithm was GPOMDP: "
    'default_algorithm(env, "gpomdp", batch_size=6) gives that algorithm and its policy'
)
FORMAT_5_FIELDS = {
    f".{new_name}": f".{old_name}"
    for renames in format_5_names.STATE_FIELDS.values()
    for old_name, new_name in renames.items()
}


def migrate_record(record: Record, version: int) -> Record:
    """Convert `record` in place from format `version` to the current format, and return it."""
    steps = _migrate_from_1, _migrate_from_2, _migrate_from_3, _migrate_from_4, _migrate_from_5
    for migrate in steps[version - 1 :]:
        migrate(record)
    return record


def migrate_state_paths(record: Record, group_index: int, current_paths: list[str]) -> None:
    """Rename a group's state arrays of format 5 or older to the matching `current_paths`.

    A stored path does not say whether a field belongs to one of jaxpg's classes, which was
    renamed, or to a user's class with the same field names, which was not. So this step waits for
    a resume, where `current_paths` are those of the `State` that the code builds now.
    """
    if not record.meta.get("has_format_5_state_paths"):
        return
    state = record.get_state(group_index)
    missing_paths = {_to_format_5_path(path): path for path in current_paths if path not in state}
    for stored_path in state.keys() - set(current_paths):
        if current_path := missing_paths.get(_to_format_5_path(stored_path)):
            state[current_path] = state.pop(stored_path)
    record.set_arrays(f"{group_index}/state/", state)


def _to_format_5_path(path: str) -> str:
    """Replace each field in `path` that has a name of format 6 by its name in format 5."""
    return re.sub(r"\.\w+", lambda field: FORMAT_5_FIELDS.get(field[0], field[0]), path)


def _migrate_from_1(record: Record) -> None:
    """Move the recursion's fields into `State.memory`, and count trajectories in 64 bits."""
    meta = record.meta
    if not record.has_runs:
        if _is_format_1_default(meta["network"]):
            meta["migration_hint"] = (
                f". It seems that {FORMAT_1_DEFAULT}: docs/format.md shows how to open it"
            )
        return
    arrays = record.arrays = {
        FORMAT_1_MEMORY_FIELDS.sub("/state/.memory", name): array
        for name, array in record.arrays.items()
    }
    for group_index in range(len(meta["families"])):
        if f"{group_index}/train_return" not in arrays:  # The group has not started.
            continue
        state = f"{group_index}/state/"
        sampled = arrays.pop(state + ".trajectories").astype(np.uint32)
        arrays[state + ".sampled.low"] = sampled
        arrays[state + ".sampled.high"] = np.zeros_like(sampled)
        arrays[state + ".memory.time"] = arrays[state + ".updates"]
        arrays[f"{group_index}/last/train_return"] = arrays.pop(f"{group_index}/train_return")
    is_cpu = meta["machines"][-1]["device"] == "cpu"
    blockers = {
        reason
        for group in meta["families"]
        for reason in _list_format_1_resume_blockers(group["settings"], is_cpu)
    }
    meta["unit"] = "trajectories"
    meta["resume_blockers"] = sorted(blockers)
    meta["migration_hint"] = (
        ". It was stored by jaxpg 0.1.0, which did not clip gymnax's actions, recompute its "
        "derived parameters or raise its time limit to the horizon: if that is what differs, "
        "docs/format.md shows how to get the old task"
    )


def _list_format_1_resume_blockers(settings: dict[str, Any], is_cpu: bool) -> list[str]:
    """Return the reasons why a group with these `settings` ran a computation that was removed."""
    inner_batch_size = settings["inner_batch_size"]
    max_batch_size = max(settings["batch_size"], inner_batch_size)
    reasons = []
    if _is_format_1_default(settings["network"]):
        reasons.append(FORMAT_1_DEFAULT)
    if settings.get("self_normalize") and is_cpu and inner_batch_size > FORMAT_1_CHUNK_SIZE:
        reasons.append("its weights were self-normalised per chunk, and now are per batch")
    has_builtin_baseline = isinstance(settings["baseline"], str)
    if has_builtin_baseline and not is_cpu and max_batch_size > FORMAT_1_CHUNK_SIZE:
        reasons.append("its baseline spanned an accelerator's chunk, and now has fixed groups")
    return reasons


def _is_format_1_default(layout: str) -> bool:
    return layout.startswith("['mlp']") and "['scale']" in layout and "['shift']" in layout


def _migrate_from_2(record: Record) -> None:
    """Add a hint to an agent of that format's default algorithm. The arrays are unchanged."""
    if record.has_runs:
        return
    layout = record.meta["network"]
    if layout.startswith("['mean']") and "['mlp']" in layout:
        record.meta["migration_hint"] = GPOMDP_DEFAULT_HINT


def _migrate_from_3(record: Record) -> None:
    """Give each run a copy of the progress that all runs of a group shared."""
    if not record.has_runs:
        return
    # If the job was killed during an extension, later groups still have the shorter curves.
    record.pad_curves(len(record.meta["marks"]))
    for group_index, group in enumerate(record.meta["families"]):
        run_count = len(group["cells"]) * len(record.meta["seeds"])
        progress = {
            "done": np.full(run_count, group.pop("done"), np.int64),
            "seconds": np.full(run_count, group.pop("seconds"), float),
        }
        record.set_arrays(f"{group_index}/progress/", progress)


def _migrate_from_4(record: Record) -> None:
    """Set the hashes aside: they include jaxpg's operations, so they match no later release."""
    for group in record.meta.get("families", ()):
        if "hashes" in group:
            group["legacy_hashes"] = group.pop("hashes")


def _migrate_from_5(record: Record) -> None:
    """Rename keys and arrays, apart from the state's, which `migrate_state_paths` renames."""
    if not record.has_runs:
        return
    meta = record.meta
    _rename_keys(meta, format_5_names.META_KEYS)
    meta["has_format_5_state_paths"] = True
    record.arrays = {_rename_array(name): array for name, array in record.arrays.items()}
    for group in meta["compilation_groups"]:
        _rename_keys(group, format_5_names.GROUP_KEYS)
        for name in group.keys() & {"hashes", "legacy_hashes"}:
            group[name] = {_rename_component(key): value for key, value in group[name].items()}
        settings = group["settings"]
        if "novelty_bonus" in settings:
            settings["reward_transform"] = None if settings["novelty_bonus"] is None else "novelty"
        is_gpomdp_default = settings["algorithm"] == "default" and "snapshot_step" in settings
        if is_gpomdp_default and not meta.get("resume_blockers"):
            settings["algorithm"] = "gpomdp"
            meta["migration_hint"] = GPOMDP_DEFAULT_HINT


def _rename_keys(mapping: dict[str, Any], renames: dict[str, str]) -> None:
    for old_key, new_key in renames.items():
        if old_key in mapping:
            mapping[new_key] = mapping.pop(old_key)


def _rename_array(name: str) -> str:
    group_index, _, path = name.partition("/")
    if path.startswith("probe/"):
        return f"{group_index}/probe/{_rename_component(path.removeprefix('probe/'))}"
    for old_prefix, new_prefix in format_5_names.ARRAY_PREFIXES.items():
        if path.startswith(old_prefix):
            return f"{group_index}/{new_prefix}{path.removeprefix(old_prefix)}"
    return name


def _rename_component(key: str) -> str:
    """Return the current key of a probe or a hash."""
    if key.startswith(format_5_names.SCALAR_KEY_PREFIX):
        scalar_name = ast.literal_eval(key.removeprefix(format_5_names.SCALAR_KEY_PREFIX))
        return f"method.scalar.{scalar_name}"
    return format_5_names.COMPONENT_KEYS.get(key, key)
