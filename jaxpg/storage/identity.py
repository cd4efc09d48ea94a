"""The named settings of an experiment, and the versions and devices that ran it.

The settings do not include the plan, the devices, the seeds or the budget.
"""

import dataclasses
import hashlib
import platform
import sys
from collections.abc import Mapping
from enum import Enum
from functools import cache
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np

from jaxpg.algorithms.declaration import collect_settings
from jaxpg.algorithms.driver import Algorithm
from jaxpg.core.prng import unwrap_keys
from jaxpg.core.types import Params
from jaxpg.core.version import __version__
from jaxpg.storage.trees import describe_layout

# An upgrade of one of these may trace the same code to other operations.
LIBRARIES = (
    *("jax", "jaxlib", "numpy", "optax", "gymnax"),
    *("flax", "equinox", "dm-haiku", "brax", "mujoco"),
)


def describe_algorithm(algo: Algorithm) -> dict[str, Any]:
    """Return the named settings of `algo`, as JSON data."""
    settings = {
        "algorithm": algo.name,
        **collect_settings(algo),
        "calibration": algo.calibration_trajectories,
        "network": describe_layout(algo.problem.shapes.params),
        "jax_default_prng_impl": jax.default_prng_impl.value,
        "jax_threefry_partitionable": jax.threefry_partitionable.value,
    }
    return _convert_to_json(settings)


def hash_params(params: Params) -> str:
    """Return the stored setting for the initial `params`, with a short hash of their values."""
    leaves = (np.asarray(leaf, float).tobytes() for leaf in jax.tree.leaves(params))
    return "given, with the hash " + hashlib.sha256(b"".join(leaves)).hexdigest()[:12]


@cache
def get_trace_versions() -> dict[str, str]:
    """Return what hashes depend on besides the user's code: jaxpg's source, and the libraries."""
    source_hash = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source_hash.update(path.read_bytes())
    versions = {name: x.version for name in LIBRARIES for x in metadata.distributions(name=name)}
    return {"jaxpg source": source_hash.hexdigest()[:32], **versions}


def list_upgrades(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Describe the changes between two results of `get_trace_versions`, for imported packages."""
    upgrades = []
    for name in sorted(old.keys() & new.keys()):
        package = name.removesuffix(" source").removeprefix("dm-")
        if old[name] != new[name] and package in sys.modules:
            has_version = name in LIBRARIES
            upgrades.append(f"{name} from {old[name]} to {new[name]}" if has_version else package)
    return upgrades


def describe_machine() -> dict[str, Any]:
    """Return the versions and the devices of this process."""
    libraries = {name: x for name, x in get_trace_versions().items() if name in LIBRARIES}
    return {
        "versions": {"jaxpg": __version__, "python": platform.python_version()} | libraries,
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "platform": f"{platform.system()} {platform.machine()}",
    }


def _convert_to_json(value: Any) -> Any:
    """Return `value` as JSON data. An object of an unknown class becomes the class's name."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = np.asarray(unwrap_keys(value)).tolist()
    if isinstance(value, Enum | PurePath | complex | bytes | range):
        return {"value": str(value)}
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(entry) for key, entry in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: _convert_to_json(getattr(value, name)) for name in names}
    if isinstance(value, set | frozenset):
        return {"set": sorted(map(_convert_to_json, value), key=str)}
    if isinstance(value, tuple | list):
        return list(map(_convert_to_json, value))
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    return value if isinstance(value, str | int | float | None) else type(value).__name__
