"""The `KernelBuilder` for NVIDIA GPUs."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial

import jax
import jax.numpy as jnp

from jaxpg.compiler import references, sparse, traced
from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.lowering.kernel_bodies import emit_map, emit_scan
from jaxpg.compiler.targets.cuda import fusion, step_tiles, tasks
from jaxpg.compiler.targets.cuda.hardware import WARP_SIZE
from jaxpg.compiler.targets.cuda.kernel import CudaKernel
from jaxpg.compiler.targets.cuda.launch import GridBody
from jaxpg.compiler.targets.cuda.target import emit_for_blocks, emit_for_threads
from jaxpg.core.types import Array, PyTree

# Up to this many scans in the whole batch, each gets a warp, which takes a step sooner than one
# thread does.
MAX_WARP_SCANS = 2048


class CudaKernelBuilder:
    """Makes kernels with a thread or a thread block for each item. See `KernelBuilder`."""

    backends: tuple[str, ...] = ("cpu", "gpu")  # On a CPU, XLA computes the kernels' results.
    has_loop_kernels = True
    max_loop_rows: float = step_tiles.MAX_SINGLE_BLOCK_ROWS
    max_column_parameters = math.inf  # A tile has only one column.

    map_steps = staticmethod(step_tiles.map_steps)
    sum_gradients = staticmethod(step_tiles.sum_gradients)
    cumsum_steps = staticmethod(references.cumsum_steps)  # `run_fused` makes it part of a kernel.
    run_single_kernel = staticmethod(tasks.run_single_block)
    run_loops = staticmethod(tasks.run_loops)
    run_fused = staticmethod(fusion.run_fused)

    def describe_scan(self) -> str:
        """Return the two mappings of `scan_items`, between which the final batch size decides."""
        return "in a thread each, or a warp"

    def describe_map(self) -> str:
        """Return the mapping of tiles of steps."""
        return "in thread blocks"

    def scan_items(
        self, init: Callable, step: Callable, items: PyTree, step_count: int
    ) -> tuple[PyTree, PyTree]:
        """Run each scan in a warp, or in a thread if the whole batch has many."""
        scan = traced.trace_scan(init, step, items, step_count)
        emit = partial(emit_scan, init=scan.init, step=scan.step, step_count=step_count)
        thread_code = emit_for_threads(emit)  # now, since it decides whether there is a kernel

        @cache
        def get_warp_code() -> GridBody:
            try:
                return emit_for_blocks(emit, WARP_SIZE)
            except UnsupportedError:
                return thread_code

        kernel = CudaKernel(
            lambda scan_count: get_warp_code() if scan_count <= MAX_WARP_SCANS else thread_code,
            scan.item_count,
            scan.result_shapes,
            partial(references.evaluate_scan, scan.init, scan.step, step_count),
        )
        return traced.unflatten_results(scan.out_shapes, kernel.call_unbatched(*scan.arguments))

    def map_items(self, function: Callable, items: Sequence[Array]) -> PyTree:
        """Compute `function` with a thread for each item."""
        arguments, mapped = traced.trace_map(function, items)
        code, item_count = emit_for_threads(partial(emit_map, function=mapped)), len(items[0])
        kernel = CudaKernel(
            lambda _: code,
            item_count,
            traced.flatten_result_shapes(mapped.out_shapes, item_count),
            partial(references.evaluate_map, mapped),
        )
        return traced.unflatten_results(mapped.out_shapes, kernel.call_unbatched(*arguments))

    def map_live_steps(self, function: Callable, steps: PyTree, lengths: Array) -> PyTree:
        """Compute `function(step)` on the tiles of the flattened `steps` that have a live one."""
        times = jnp.arange(len(jax.tree.leaves(steps)[0]))
        return self.map_selected_steps(function, steps, times[:, None] < lengths[None])

    def map_selected_steps(
        self, function: Callable, steps: PyTree, is_selected: Array, max_count: int | None = None
    ) -> PyTree:
        """Compute `function(step)` on the tiles of the flattened `steps` with a selected one."""
        shape, size = is_selected.shape, is_selected.size
        column, mask = jax.tree.map(
            lambda x: x.reshape(size, 1, *x.shape[2:]), (steps, is_selected)
        )
        results = step_tiles.map_steps(lambda _, step: function(step), column, None, mask)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[2:]), results)

    def enable_sparse_kernels(self) -> AbstractContextManager:
        """Return a context in which sparse functions are traced as GPU kernels too."""
        return sparse.gpu_kernels_enabled(True)
