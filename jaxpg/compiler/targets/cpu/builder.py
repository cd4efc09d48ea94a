"""The `KernelBuilder` for CPUs."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import optax

from jaxpg.compiler import references, traced
from jaxpg.compiler.derivatives import Tangents, compute_jvp
from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.jaxprs import SPARSE_PRIMITIVE, contains_primitive, count_operations
from jaxpg.compiler.lowering.dtypes import get_dtype
from jaxpg.compiler.lowering.kernel_bodies import emit_map, emit_scan
from jaxpg.compiler.targets.cpu import kernel_bodies
from jaxpg.compiler.targets.cpu.kernel import CpuKernel, Partition
from jaxpg.compiler.targets.cpu.launch import CHUNK_SIZE
from jaxpg.compiler.targets.cpu.target import SingleItemTarget, VectorTarget, detect_lane_count
from jaxpg.compiler.traced import INDEX_AVAL, TracedFunction
from jaxpg.core.types import Array, Params, PyTree

# Beyond this many operations, the overhead of XLA's many small kernels no longer matters.
MAX_SINGLE_KERNEL_OPERATIONS = 2**22
PRODUCT_COST = 32  # operations for each multiply-add, since XLA has libraries for matrix products


class CpuKernelBuilder:
    """Makes kernels with an item or a step in each lane. See `KernelBuilder`."""

    backends: tuple[str, ...] = ("cpu",)
    has_loop_kernels = False
    max_loop_rows = math.inf
    max_column_parameters: float = 2**11  # Each lane has to gather its own.

    def describe_scan(self) -> str:
        """Return how many items a vector holds."""
        return f"{detect_lane_count()} at a time"

    describe_map = describe_scan

    def scan_items(
        self, init: Callable, step: Callable, items: PyTree, step_count: int
    ) -> tuple[PyTree, PyTree]:
        """Run a scan in each lane. If `step` calls a routine, lanes that stop take new items."""
        scan = traced.trace_scan(init, step, items, step_count)
        is_costly = contains_primitive(scan.step.jaxpr.eqns, {SPARSE_PRIMITIVE})
        emit = kernel_bodies.emit_refilling_scan if is_costly else emit_scan
        kernel = CpuKernel(
            emit(VectorTarget(detect_lane_count()), scan.init, scan.step, step_count),
            scan.result_shapes,
            partial(references.evaluate_scan, scan.init, scan.step, step_count),
            Partition(scan.init.closure_size, step_count),
        )
        return traced.unflatten_results(scan.out_shapes, kernel(*scan.arguments))

    def map_items(self, function: Callable, items: Sequence[Array]) -> PyTree:
        """Compute `function` with an item in each lane."""
        arguments, mapped = traced.trace_map(function, items)
        kernel = CpuKernel(
            emit_map(VectorTarget(detect_lane_count()), mapped),
            traced.flatten_result_shapes(mapped.out_shapes, len(items[0])),
            partial(references.evaluate_map, mapped),
            Partition(mapped.closure_size, 1),
        )
        return traced.unflatten_results(mapped.out_shapes, kernel(*arguments))

    def map_steps(self, function: Callable, steps: PyTree, lengths: Array) -> PyTree:
        """Compute `function(column, step)` with a live step in each lane."""
        return _map_reduce(lambda column, step: ((), function(column, step)), steps, lengths)[1]

    def map_live_steps(self, function: Callable, steps: PyTree, lengths: Array) -> PyTree:
        """Compute `function(step)` with a live step in each lane."""
        return self.map_steps(lambda _, step: function(step), steps, lengths)

    def map_selected_steps(
        self, function: Callable, steps: PyTree, is_selected: Array, max_count: int | None = None
    ) -> PyTree:
        """Gather the selected steps, and compute `function(step)` with one in each lane."""
        map_column = partial(self.map_live_steps, function)
        return references.map_compacted(map_column, steps, is_selected, max_count)

    def sum_gradients(
        self,
        term: Callable,
        params: Params,
        steps: PyTree,
        lengths: Array | None,
        scale: float = 1.0,
    ) -> tuple[Params, PyTree]:
        """Sum the gradient and the metrics of `term`, with a live step in each lane."""
        if lengths is None:
            step_count, column_count = jax.tree.leaves(steps)[0].shape[:2]
            lengths = jnp.full(column_count, step_count)
        differentiate = partial(jax.grad(term, has_aux=True), params)
        sums, _ = _map_reduce(
            lambda column, step: (differentiate(column, step), ()), steps, lengths
        )
        return sums if scale == 1 else optax.tree.scale(scale, sums)

    def cumsum_steps(self, values: Array, lengths: Array, reverse: bool) -> Array:
        """Compute the cumulative sums with a column in each lane."""
        body = kernel_bodies.emit_cumsum(
            VectorTarget(detect_lane_count()), get_dtype(values), reverse
        )
        kernel: CpuKernel = CpuKernel(
            body,
            traced.flatten_result_shapes(values),
            lambda lengths, values: [references.cumsum_steps(values, lengths, reverse)],
            tangent_rule=lambda primals, tangents: kernel(primals[0], *tangents.values()),
        )
        return kernel(jnp.clip(lengths, 0, values.shape[1]), values)[0]

    def run_single_kernel[T](self, compute: Callable[[], T]) -> T:
        """Return `compute()` from a kernel whose lanes are the elements of its arrays."""
        closure, (function,) = traced.trace_functions((compute, ()))
        # A scan counts as infinitely long, so loops stay in XLA.
        operation_count = count_operations(function.jaxpr.eqns, PRODUCT_COST, math.inf)
        if operation_count > MAX_SINGLE_KERNEL_OPERATIONS:
            raise UnsupportedError(f"a size of {operation_count:,} operations")
        kernel = CpuKernel(
            kernel_bodies.emit_single_call(SingleItemTarget(detect_lane_count()), function),
            traced.flatten_result_shapes(function.out_shapes),
            function.evaluate,
        )
        return traced.unflatten_results(function.out_shapes, kernel(*closure))

    def run_loops(self, loops: Sequence[Callable[[], PyTree]]) -> list[PyTree]:
        """Call the `loops` sequentially, outside any kernel."""
        return [loop() for loop in loops]

    def run_fused[T](self, compute: Callable[[], T]) -> T:
        """Return `compute()` unchanged, since a CPU has no launches to save."""
        return compute()

    def enable_sparse_kernels(self) -> AbstractContextManager:
        """Return a context without effect, since sparse functions are CPU kernels by default."""
        return nullcontext()


def _map_reduce(function: Callable, steps: PyTree, lengths: Array) -> tuple[PyTree, PyTree]:
    """Apply `function(column, step)`, which returns terms and values, to the live `steps`.

    Returns:
        The sums of the terms, and the values as `[T, N, ...]`. Each chunk of columns has its own
        sums, which are added in a fixed order, so the number of threads changes no bit.
    """
    step_arrays, step = traced.flatten_arguments(steps), traced.remove_leading_axes(steps, 2)
    closure, (mapped,) = traced.trace_functions((function, (INDEX_AVAL, step)))
    term_shapes, value_shapes = mapped.out_shapes
    step_count, column_count = step_arrays[0].shape[:2]
    sum_count, chunk_count = len(jax.tree.leaves(term_shapes)), math.ceil(column_count / CHUNK_SIZE)

    def arrange_results(sums: list[Array], values: list[Array]) -> list[Array]:
        """Return the `sums` as those of the first chunk, followed by the `values`."""
        return [jnp.pad(x[None], [(0, chunk_count - 1)] + [(0, 0)] * x.ndim) for x in sums] + values

    kernel = CpuKernel(
        kernel_bodies.emit_map_reduce(VectorTarget(detect_lane_count()), mapped, sum_count),
        traced.flatten_result_shapes(term_shapes, chunk_count)
        + traced.flatten_result_shapes(value_shapes, step_count, column_count),
        lambda *arrays: arrange_results(*references.evaluate_map_reduce(mapped, *arrays)),
        Partition(mapped.closure_size, None),
        lambda *inputs: arrange_results(*_map_reduce_tangents(mapped, sum_count, *inputs)),
    )
    results = kernel(*closure, jnp.clip(lengths, 0, step_count), *step_arrays)
    sums = [x.sum(0) if chunk_count > 1 else x[0] for x in results[:sum_count]]
    return traced.unflatten_results(mapped.out_shapes, sums + results[sum_count:])


def _map_reduce_tangents(
    function: TracedFunction, sum_count: int, primals: Sequence[Array], tangents: Tangents
) -> tuple[list[Array], list[Array]]:
    """Return the tangents of the sums and the values, from a kernel of each step's derivative."""
    closure, (lengths, *steps) = primals[: function.closure_size], primals[function.closure_size :]
    step_tangents = {k: x for k, x in tangents.items() if k > function.closure_size}

    def differentiate_step(column: Array, rows: tuple[list, dict]) -> tuple[list, list]:
        step, row_tangents = rows
        inputs = [*closure, column, *step]  # `column` takes the position of `lengths`.
        _, results = compute_jvp(function.evaluate, inputs, {**tangents, **row_tangents})
        return results[:sum_count], results[sum_count:]

    return _map_reduce(differentiate_step, (steps, step_tangents), lengths)
