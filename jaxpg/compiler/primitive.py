"""The JAX primitive that calls a kernel, or an equivalent JAX function where it cannot."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, Protocol

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxpg.compiler.derivatives import Tangents, compute_jvp, drop_zero_tangents
from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.jaxprs import KERNEL_PRIMITIVE
from jaxpg.compiler.traced import TracedFunction
from jaxpg.core.types import Array


class Kernel(Protocol):
    """The parameter of the primitive: a computation that one platform runs as native code.

    It keeps the jaxprs of its functions. Its machine code is made only when it is lowered.
    """

    @property
    def platform(self) -> str:
        """The lowering platform that runs it. On all others, `evaluate` is used."""

    @property
    def result_shapes(self) -> Sequence[jax.ShapeDtypeStruct]:
        """The shapes of its results."""

    @property
    def inlinable_function(self) -> TracedFunction | None:
        """The function that it computes, if another kernel may compute that in its place."""

    def __call__(self, *arrays: Array) -> list[Array]:
        """Bind the primitive to `arrays`."""

    def evaluate(self, *arrays: Array) -> list[Array]:
        """Return the same results in plain JAX."""

    def lower(self, context: Any, *operands: Any) -> Any:
        """Compile the kernel, and return the MLIR values of a call of it on `operands`."""

    def apply_vmap(
        self, batch_size: int, arrays: Sequence[Array], batch_axes: Sequence[int | None]
    ) -> list[Array] | None:
        """Return the results with a leading batch axis, or None if all elements would be equal."""

    def compute_tangents(self, primals: Sequence[Array], tangents: Tangents) -> list[Array]:
        """Return the tangents of the results from a kernel, or raise `UnsupportedError`."""


def check_array_sizes(arrays: Sequence[Any]) -> None:
    """Raise `UnsupportedError` if one of a kernel's `arrays` is too large for int32 indices."""
    if (size := max((x.size for x in arrays), default=0)) >= 2**31:
        raise UnsupportedError(f"an array of size {size:,}, beyond 32-bit indices")


def is_exporting(context: Any) -> bool:
    """Return whether the lowering `context` is that of `jax.export`, which cannot hold a kernel."""
    return context.module_context.lowering_parameters.for_export


def register_kernel_lowering(platform: str, emulated_platforms: Collection[str] = ()) -> None:
    """On `platform`, lower its own kernels and those of `emulated_platforms` to native code."""

    def lower(context: Any, *operands: Any, kernel: Kernel) -> Any:
        if kernel.platform in (platform, *emulated_platforms) and not is_exporting(context):
            return kernel.lower(context, *operands)
        return lower_to_xla(context, *operands, kernel=kernel)

    mlir.register_lowering(kernel_p, lower, platform=platform)


def lower_to_xla(context: Any, *operands: Any, kernel: Kernel) -> Any:
    """Return the MLIR values of `kernel.evaluate` on `operands`."""
    return mlir.lower_fun(kernel.evaluate, multiple_results=True)(context, *operands)


def _run_eagerly(*arrays: Array, kernel: Kernel) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(partial(kernel_p.bind, kernel=kernel))(*arrays)


def _infer_shapes(*_: Any, kernel: Kernel) -> list:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in kernel.result_shapes]


def _apply_vmap(
    axis: Any, arrays: Sequence[Array], batch_axes: Sequence[int | None], *, kernel: Kernel
) -> tuple:
    results = kernel.apply_vmap(axis.size, arrays, batch_axes)
    if results is None:
        return kernel(*arrays), [None] * len(kernel.result_shapes)
    return results, [0] * len(results)


def _apply_jvp(primals: Sequence[Array], all_tangents: Sequence[Any], *, kernel: Kernel) -> tuple:
    tangents = drop_zero_tangents(all_tangents)
    try:
        result_tangents = kernel.compute_tangents(primals, tangents)
    except UnsupportedError:
        return compute_jvp(kernel.evaluate, primals, tangents)
    return kernel(*primals), result_tangents


kernel_p = core.Primitive(KERNEL_PRIMITIVE)
kernel_p.multiple_results = True
kernel_p.def_impl(_run_eagerly)
kernel_p.def_abstract_eval(_infer_shapes)
mlir.register_lowering(kernel_p, lower_to_xla)
batching.fancy_primitive_batchers[kernel_p] = _apply_vmap
ad.primitive_jvps[kernel_p] = _apply_jvp
