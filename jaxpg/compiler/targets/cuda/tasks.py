"""Kernels in which each thread block computes a JAX function of whole arrays."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.compiler import traced
from jaxpg.compiler.derivatives import Tangents, compute_jvp
from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.jaxprs import count_operations
from jaxpg.compiler.lowering.emitter import Emitter, FunctionBody
from jaxpg.compiler.lowering.interpreter import emit_jaxpr
from jaxpg.compiler.lowering.kernel_bodies import bind_closure_arguments
from jaxpg.compiler.lowering.target import Target
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.compiler.targets.cuda.kernel import CudaKernel
from jaxpg.compiler.targets.cuda.launch import get_item_index
from jaxpg.compiler.targets.cuda.target import emit_for_blocks
from jaxpg.compiler.traced import INDEX_AVAL, TracedFunction
from jaxpg.core.types import Array, PyTree

THREAD_COUNT = 256
# Beyond these sizes, XLA's kernels on the whole device are faster than one block: the operations
# of a function, those of one iteration of a loop, and the elements of an array.
MAX_OPERATIONS, MAX_ITERATION_OPERATIONS, MAX_ELEMENTS = 2**22, 2**25, 2**15
PRODUCT_COST = 1.5  # operations for each multiply-add of a matrix product


class Task(NamedTuple):
    """The work of `block_count` blocks, each of which computes `function(block_index)`."""

    function: Callable[[Array], PyTree]
    block_count: int = 1


def run_single_block(compute: Callable[[], PyTree]) -> PyTree:
    """Return `compute()` from one block, or from XLA if one of its operations has no rule."""
    check_size = partial(_check_size, MAX_OPERATIONS, None)
    (result,) = run_tasks([_make_single_task(compute)], check_size, is_deferred=True)
    return jax.tree.map(lambda x: x[0], result)


def run_loops(loops: Sequence[Callable[[], PyTree]]) -> list[PyTree]:
    """Return the results of `loops`, each from one block of the same launch.

    Only the size of one iteration is limited, since XLA would launch kernels for each.
    """
    check_size = partial(_check_size, MAX_ITERATION_OPERATIONS, 1)
    return jax.tree.map(lambda x: x[0], run_tasks(list(map(_make_single_task, loops)), check_size))


def copy_arrays(arrays: Sequence[Array]) -> list[Array]:
    """Return copies of `arrays` in new buffers, from one launch."""
    tasks = [Task(partial(lambda array, _: array, x)) for x in arrays]
    return [x[0] for x in run_tasks(tasks, is_deferred=True)]


def run_tasks(
    tasks: Sequence[Task],
    check_size: Callable[[TracedFunction], None] = lambda _: None,
    *,
    is_deferred: bool = False,
) -> list[PyTree]:
    """Return the results of each task as `[block_count, ...]`, from one launch.

    Args:
        tasks: Independent functions.
        check_size: Raises `UnsupportedError` for a function that is too large.
        is_deferred: Whether to skip the check that the lowering supports the functions, because
            another kernel may inline this one first. XLA then computes the derivatives, and also
            the results if an operation has no rule.
    """
    closure, functions = traced.trace_functions(*((task.function, (INDEX_AVAL,)) for task in tasks))
    block_counts = [task.block_count for task in tasks]
    shapes = []
    for function, block_count in zip(functions, block_counts, strict=True):
        check_size(function)
        shapes += traced.flatten_result_shapes(function.out_shapes, block_count)
    if not shapes:
        raise UnsupportedError("no results")
    emit = partial(_emit_tasks, functions, block_counts)
    get_code = cache(partial(emit_for_blocks, emit, THREAD_COUNT))
    if not is_deferred:
        get_code()
    kernel = CudaKernel(
        lambda _: get_code(),
        sum(block_counts),
        shapes,
        partial(_evaluate_tasks, functions, block_counts),
        None if is_deferred else partial(_compute_tangents, functions, block_counts),
        inlinable_function=functions[0] if block_counts == [1] else None,
    )
    results = kernel.call_unbatched(*closure)
    return traced.unflatten_results([function.out_shapes for function in functions], results)


def _make_single_task(compute: Callable[[], PyTree]) -> Task:
    return Task(lambda _: compute())


def _check_size(maximum: int, scan_length: int | None, function: TracedFunction) -> None:
    count = count_operations(function.jaxpr.eqns, PRODUCT_COST, scan_length)
    if count == math.inf:
        raise UnsupportedError("a while loop, or a minibatch that takes several thread blocks")
    if count > maximum:
        raise UnsupportedError(f"a size of {count:,.0f} operations in a block, above {maximum:,}")


def _emit_tasks(
    functions: Sequence[TracedFunction], block_counts: Sequence[int], target: Target
) -> FunctionBody:
    """Return a kernel in which `block_counts[k]` consecutive blocks compute `functions[k]`."""
    emitter, first_block, first_result = Emitter(target), 0, 0
    for function, block_count in zip(functions, block_counts, strict=True):
        index = get_item_index(emitter) - first_block
        with emitter.if_block(emitter.emit_cached(f"icmp ult i32 {index}, {block_count}")):
            row = index if block_count > 1 else 0
            function = bind_closure_arguments(emitter, function)
            block_index = Tensor.from_value(emitter, (), emitter.broadcast_index(row))
            results = emit_jaxpr(emitter, function, [block_index])
            for position, result in enumerate(results, first_result):
                buffer = target.get_result(emitter, position, result.dtype)
                result.write(buffer.get_row(row, result.shape))
        first_block += block_count
        first_result += len(results)
    return emitter.finish()


def _evaluate_tasks(
    functions: Sequence[TracedFunction], block_counts: Sequence[int], *closure: Array
) -> list[Array]:
    """Return the results of the kernel of `_emit_tasks` in plain JAX."""
    results = []
    for function, block_count in zip(functions, block_counts, strict=True):
        evaluate_block = partial(function.evaluate, *closure)
        if block_count == 1:  # Under `vmap`, a branch would become a select.
            results += [x[None] for x in evaluate_block(jnp.int32(0))]
        else:
            results += jax.vmap(evaluate_block)(jnp.arange(block_count, dtype=jnp.int32))
    return results


def _compute_tangents(
    functions: Sequence[TracedFunction],
    block_counts: Sequence[int],
    closure: Sequence[Array],
    tangents: Tangents,
) -> list[Array]:
    """Return the tangents of the results of `run_tasks`, from a kernel of the derivatives."""

    def differentiate(function: TracedFunction, block_index: Array) -> list[Array]:
        return compute_jvp(function.evaluate, [*closure, block_index], tangents)[1]

    tasks = [
        Task(partial(differentiate, function), block_count)
        for function, block_count in zip(functions, block_counts, strict=True)
    ]
    return jax.tree.leaves(run_tasks(tasks))
