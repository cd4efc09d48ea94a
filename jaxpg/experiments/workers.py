"""Parallel execution of runs: in threads on one CPU device, or sharded over several devices."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxpg.algorithms.driver import Algorithm
from jaxpg.algorithms.state import State
from jaxpg.core.resources import count_bytes, count_cores, get_device_memory_bytes
from jaxpg.core.types import PyTree
from jaxpg.execution.backend import Backend

# JAX's settings that are context managers, which affect only the thread that enters them.
THREAD_LOCAL_SETTINGS = [
    value for value in vars(jax).values() if isinstance(value, type(jax.enable_x64))
]


@dataclass(frozen=True)
class Workers:
    """How the runs of a compilation group are distributed over calls of its programs.

    Attributes:
        devices: The devices over which one call shards its runs. Empty if it does not shard them.
        vmap_size: The runs of one call on each device.
        thread_count: The number of concurrent calls.
        backend: Supplies the compiler options of the programs.
    """

    devices: tuple[Any, ...]
    vmap_size: int
    thread_count: int
    backend: Backend

    @classmethod
    def from_algorithm(
        cls, algo: Algorithm, state_shapes: State, run_count: int, snapshot_count: int
    ) -> "Workers":
        """Distribute `run_count` runs, which each hold `snapshot_count` copies of the params."""
        problem, has_one_device = algo.problem, jax.device_count() == 1
        # A problem with `devices` shards each batch instead of the runs.
        devices = () if problem.devices or has_one_device else tuple(jax.devices())
        thread_count = count_cores() if has_one_device and jax.default_backend() == "cpu" else 1
        runs_per_worker = math.ceil(run_count / (len(devices) or thread_count))
        snapshot_bytes = snapshot_count * count_bytes(state_shapes.params)
        stored_bytes = snapshot_bytes + 3 * count_bytes(state_shapes)
        available_bytes = get_device_memory_bytes() // (2 * thread_count)
        vmap_size = problem.backend.get_vmap_size(
            runs_per_worker, available_bytes, stored_bytes, algo.working_bytes
        )
        return cls(devices, vmap_size, thread_count, problem.backend)

    @property
    def runs_per_call(self) -> int:
        """The number of runs in one call of a program."""
        return self.vmap_size * max(len(self.devices), 1)

    def map_runs(self, function: Callable) -> Callable:
        """Map `function`, which takes one run's arguments, over an axis of `runs_per_call`."""

        def call_unbatched(*args: Any) -> PyTree:  # A `vmap` of size 1 would only add tracing time.
            result = function(*jax.tree.map(lambda x: x[0], args))
            return jax.tree.map(lambda x: x[None], result)

        call_unbatched.__name__ = getattr(function, "func", function).__name__
        mapped = call_unbatched if self.vmap_size == 1 else jax.vmap(function)
        if not self.devices:
            return mapped
        mesh, spec = self._sharding.mesh, self._sharding.spec
        return jax.shard_map(mapped, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)

    def trace(self, function: Callable, args: tuple, donate: tuple[int, ...]) -> jax.stages.Traced:
        """Trace `map_runs(function)` on `args`, donating those at the indices `donate`."""
        return self.backend.trace(self.map_runs(function), *self.shard(args), donate_argnums=donate)

    def shard(self, tree: PyTree) -> PyTree:
        """Split each NumPy array of `tree` over `devices`, along its leading axis of runs."""

        def shard_array(array: Any) -> Any:
            if isinstance(array, jax.Array):
                return array
            return jax.make_array_from_callback(array.shape, self._sharding, array.__getitem__)

        return jax.tree.map(shard_array, tree) if self.devices else tree

    def fetch(self, tree: PyTree) -> PyTree:
        """Return `tree` as NumPy arrays, which hold all runs in every process."""
        if self.devices and jax.process_count() > 1:
            return multihost_utils.process_allgather(tree, tiled=True)
        return jax.tree.map(np.asarray, tree)

    @property
    def _sharding(self) -> jax.NamedSharding:
        mesh = jax.sharding.Mesh(np.array(self.devices), ("runs",))
        return jax.NamedSharding(mesh, jax.P("runs"))


def get_jax_settings() -> tuple:
    """Return this thread's JAX settings, as pairs of a context manager and its current value."""
    disable_jit = jax.disable_jit, jax.config.jax_disable_jit  # type: ignore[attr-defined]
    return disable_jit, *((setting, setting.value) for setting in THREAD_LOCAL_SETTINGS)


def run_in_threads[T](jobs: Sequence[Callable[[], T]], thread_count: int | None = None) -> list[T]:
    """Return the results of `jobs`, which run in threads under the caller's JAX settings.

    The default `thread_count` is the number of cores, but 1 with several devices: programs that
    span devices must start in the same order on all of them.
    """
    thread_count = thread_count or (count_cores() if jax.device_count() == 1 else 1)
    if thread_count == 1 or len(jobs) <= 1:
        return [job() for job in jobs]
    caller_settings = get_jax_settings()

    def run_job(job: Callable[[], T]) -> T:
        with ExitStack() as stack:
            for setting, value in set(caller_settings) - set(get_jax_settings()):
                stack.enter_context(setting(value))
            return job()

    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(run_job, jobs))


def max_across_processes(*values: float) -> list[float]:
    """Return the maximum of each value over all JAX processes, so that all branch alike."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(0).tolist()
