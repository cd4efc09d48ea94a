"""Sparse functions: those whose constant zeros are structural, so products with them are dropped.

That simplification is wrong for NaN, infinities and −0, so a function has to opt in. A sparse
function is traced as one primitive, which keeps the axes of any `vmap` outside its jaxpr. A kernel
compiles it to unrolled native code. Everywhere else it is the function itself.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxpg.compiler.derivatives import compute_jvp, drop_zero_tangents
from jaxpg.compiler.jaxprs import SPARSE_PRIMITIVE
from jaxpg.compiler.traced import trace_uncached
from jaxpg.core.tracing import restrict_to_arguments
from jaxpg.core.types import Array, PyTree

# Within `with marking_disabled(True)`, sparse functions are traced like any others.
marking_disabled = jax.make_user_context(False)
# Within `with gpu_kernels_enabled(True)`, they are kernels on a GPU too, and not only on a CPU.
gpu_kernels_enabled = jax.make_user_context(False)
_is_gpu_default = False


def set_gpu_default(is_enabled: bool) -> None:
    """Set whether sparse functions are GPU kernels outside `gpu_kernels_enabled(True)` too.

    Call it before anything is traced, because it does not invalidate JAX's cached traces.
    """
    global _is_gpu_default
    _is_gpu_default = is_enabled


def mark_sparse(function: Callable) -> Callable:
    """Return `function` as a sparse function. It takes and returns pytrees of small arrays."""

    def call_primitive(*args: PyTree) -> PyTree:
        if marking_disabled.value:
            return function(*args)
        closed, shapes = trace_uncached(function, *args)
        jaxpr, closure = _convert_closure_to_inputs(closed, jax.tree.leaves(args))
        is_gpu_kernel = gpu_kernels_enabled.value or _is_gpu_default
        results = sparse_p.bind(
            *closure, *jax.tree.leaves(args), jaxpr=jaxpr, batch_rank=0, is_gpu_kernel=is_gpu_kernel
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call_primitive


def map_sparse(function: Callable) -> Callable:
    """Return `vmap(function)`. A kernel computes each element separately, with its own branches."""
    return jax.vmap(mark_sparse(function))


def compute_if(is_needed: Array, compute: Callable[[], PyTree]) -> PyTree:
    """Return `compute()` if `is_needed`, and zeros otherwise.

    In a sparse function, a kernel skips `compute` unless some lane needs it.
    """
    jitted = jax.jit(compute)
    shapes = jitted.eval_shape()
    return jax.lax.cond(is_needed, jitted, lambda: jax.tree.map(jnp.zeros_like, shapes))


def evaluate_sparse(*arrays: Array, jaxpr: Any, batch_rank: int, **_: Any) -> list[Array]:
    """Return the primitive's results in plain JAX, for `arrays` with `batch_rank` leading axes."""
    function = core.jaxpr_as_fun(jaxpr)
    for _axis in range(batch_rank):
        function = jax.vmap(function)
    return function(*arrays)


def _convert_closure_to_inputs(closed: Any, inputs: list[Array]) -> tuple[Any, list[Array]]:
    """Return a jaxpr whose first inputs are the tracers among `closed.consts`, and those."""
    positions = [k for k, x in enumerate(closed.consts) if isinstance(x, jax.core.Tracer)]
    if not positions:
        return closed, []

    def evaluate(closure: list[Array], inputs: list[Array]) -> list[Array]:
        consts = restrict_to_arguments(lambda *x: x, closed.consts, positions)(*closure)
        return jax.core.eval_jaxpr(closed.jaxpr, consts, *inputs)

    closure = [closed.consts[position] for position in positions]
    return jax.make_jaxpr(evaluate)(closure, inputs), closure


def _infer_shapes(*avals: Any, jaxpr: Any, batch_rank: int, is_gpu_kernel: bool) -> list:
    batch_shape = avals[0].shape[:batch_rank]
    return [
        avals[0].update(shape=batch_shape + x.shape, dtype=x.dtype, weak_type=x.weak_type)
        for x in jaxpr.out_avals
    ]


def _apply_vmap(
    axis: Any, arrays: Sequence[Array], batch_axes: Sequence, *, batch_rank: int, **params: Any
) -> tuple:
    if all(batch_axis is None for batch_axis in batch_axes):
        results = sparse_p.bind(*arrays, batch_rank=batch_rank, **params)
        return results, [None] * len(results)
    batched = map(partial(batching.bdim_at_front, size=axis.size), arrays, batch_axes)
    results = sparse_p.bind(*batched, batch_rank=batch_rank + 1, **params)
    return results, [0] * len(results)


def _apply_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple:
    return compute_jvp(partial(evaluate_sparse, **params), primals, drop_zero_tangents(tangents))


sparse_p = core.Primitive(SPARSE_PRIMITIVE)
sparse_p.multiple_results = True
sparse_p.def_impl(lambda *arrays, **params: jax.jit(partial(evaluate_sparse, **params))(*arrays))
sparse_p.def_abstract_eval(_infer_shapes)
mlir.register_lowering(sparse_p, mlir.lower_fun(evaluate_sparse, multiple_results=True))
batching.fancy_primitive_batchers[sparse_p] = _apply_vmap
ad.primitive_jvps[sparse_p] = _apply_jvp
