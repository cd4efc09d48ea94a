"""The CPU cores and the memory that this process may use."""

import math
from functools import cache
from pathlib import Path

import jax
import proclimits
import psutil
import threadpoolctl

from jaxpg.core.types import PyTree

# Allocations up to this size are accepted without querying the memory limits.
MAX_UNCHECKED_BYTES = 2**26
# A compiled program takes tens of MB, so caches keep only those of the most recent algorithms.
PROGRAM_CACHE_SIZE = 16


class TooLargeError(MemoryError, ValueError):
    """A request was rejected because it cannot fit in memory."""


def count_cores() -> int:
    """Return the number of cores within this process's CPU affinity and container quota."""
    process = psutil.Process()
    has_affinity = hasattr(process, "cpu_affinity")
    core_count = len(process.cpu_affinity()) if has_affinity else psutil.cpu_count()
    cpu_quota, _ = _get_container_limits()
    return min(core_count, math.ceil(cpu_quota or core_count))


@cache
def limit_lapack_threads() -> None:
    """Limit the LAPACK that JAX calls on a CPU to one thread, for the rest of the process.

    That library is SciPy's. Its threads busy-wait, so a small `eigh` takes 100 times as long on
    busy cores, and its rounding depends on the thread count. NumPy's copy keeps its threads.
    """
    import scipy.linalg  # noqa: F401  # The import loads the library.

    for library in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
        if Path(library.filepath).parent.name != "numpy.libs":
            library.set_num_threads(1)


def get_host_memory_bytes() -> int:
    """Return the host memory within this process's container limit and `ulimit -v`."""
    process = psutil.Process()
    _, container_bytes = _get_container_limits()
    limits = [psutil.virtual_memory().total, container_bytes]
    if hasattr(process, "rlimit"):
        address_space_bytes, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space_bytes > 0:
            unused_bytes = address_space_bytes - process.memory_info().vms
            limits.append(max(unused_bytes, MAX_UNCHECKED_BYTES))
    return min(limit for limit in limits if limit)


def get_device_memory_bytes() -> int:
    """Return the memory of one local device, which for a CPU is the host's."""
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    return memory_stats.get("bytes_limit") or get_host_memory_bytes()


def count_bytes(tree: PyTree) -> int:
    """Return the total size of the arrays, or shapes, in `tree`."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_fits_in_memory(
    description: str, byte_count: int, remedy: str, *, on_host: bool = False
) -> None:
    """Raise `TooLargeError` unless `byte_count` bytes and a working copy of them fit in memory.

    Args:
        description: What would be allocated, as the subject of the error message.
        byte_count: The size of the allocation.
        remedy: The arguments that the user should change, as the end of the error message.
        on_host: Whether to compare with the host's memory instead of one device's.
    """
    if byte_count <= MAX_UNCHECKED_BYTES:
        return
    available_bytes = get_host_memory_bytes() if on_host else get_device_memory_bytes()
    if 2 * byte_count > available_bytes:
        raise TooLargeError(
            f"{description} would take {byte_count / 1e9:,.1f} GB, and there are "
            f"{available_bytes / 1e9:,.1f} GB of memory for that and a copy: {remedy}"
        )


@cache
def _get_container_limits() -> tuple[float | None, int | None]:
    """Return the CPU quota in cores and the memory limit in bytes, each None if unlimited."""
    memory_budget = proclimits.get_memory_budget()
    return proclimits.get_cpu_limit(), memory_budget.limit if memory_budget else None
