"""A GPU kernel as the parameter of the kernel primitive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching, mlir

from jaxpg.compiler.derivatives import Tangents
from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.primitive import check_array_sizes, kernel_p, lower_to_xla
from jaxpg.compiler.targets.cuda import driver
from jaxpg.compiler.targets.cuda.launch import MAX_ARRAYS, GridBody, plan_launch
from jaxpg.compiler.traced import TracedFunction
from jaxpg.core.types import Array


@dataclass(frozen=True, eq=False)
class CudaKernel:
    """A `Kernel` for a GPU. Each `vmap` around it enlarges the grid of the same launch.

    Its arrays are `[batch_size, ...]`, or `[1, ...]` if all batch elements share them. The
    attributes that start with `unbatched` describe one batch element, without that axis.

    Attributes:
        get_code: Returns the code for one item, given the number of items in the whole batch. It
            is called when the kernel is lowered. If it raises `UnsupportedError`, XLA takes over.
        item_count: The items of one batch element.
        unbatched_shapes: The shapes of the results.
        unbatched_function: The equivalent JAX function.
        unbatched_tangent_rule: Implements `compute_tangents`, if a kernel is faster than XLA.
        inlinable_function: The function, if one block computes a batch element.
        batch_size: The product of the sizes of all `vmap`s so far.
    """

    get_code: Callable[[int], GridBody]
    item_count: int
    unbatched_shapes: Sequence[jax.ShapeDtypeStruct]
    unbatched_function: Callable[..., list[Array]]
    unbatched_tangent_rule: Callable[[Sequence[Array], Tangents], list[Array]] | None = None
    inlinable_function: TracedFunction | None = None
    batch_size: int = 1

    platform = "cuda"

    def __call__(self, *arrays: Array) -> list[Array]:
        """Return the kernel's results for arguments that have the batch axis."""
        return kernel_p.bind(*arrays, kernel=self)

    def __repr__(self) -> str:
        return f"CudaKernel({self.batch_size} × {self.item_count} items)"

    @property
    def result_shapes(self) -> list[jax.ShapeDtypeStruct]:
        """The shapes of the results, with the batch axis."""
        shapes = self.unbatched_shapes
        return [jax.ShapeDtypeStruct((self.batch_size, *x.shape), x.dtype) for x in shapes]

    def call_unbatched(self, *arrays: Array) -> list[Array]:
        """Return the kernel's results for one batch element, whose arrays have no batch axis."""
        check_array_sizes([*arrays, *self.unbatched_shapes])
        if (array_count := len(arrays) + len(self.unbatched_shapes)) > MAX_ARRAYS:
            raise UnsupportedError(f"a size of {array_count} arrays, above {MAX_ARRAYS}")
        return [x[0] for x in self(*(jnp.asarray(x)[None] for x in arrays))]

    def evaluate(self, *arrays: Array) -> list[Array]:
        """Return the same results in plain JAX."""
        operands = [x[0] if len(x) == 1 else x for x in arrays]
        if self.batch_size == 1:
            return [x[None] for x in self.unbatched_function(*operands)]
        axes = [None if len(x) == 1 else 0 for x in arrays]
        return jax.vmap(self.unbatched_function, axes, axis_size=self.batch_size)(*operands)

    def lower(self, context: Any, *operands: Any) -> Any:
        """Generate the code for the final grid, and return the results of its launch."""
        if not self.batch_size:
            return lower_to_xla(context, *operands, kernel=self)
        try:
            code = self.get_code(self.batch_size * self.item_count)
        except UnsupportedError:
            return lower_to_xla(context, *operands, kernel=self)
        shapes, max_shared_bytes = self.result_shapes, driver.get_max_shared_bytes()
        launch = plan_launch(code, context.avals_in, shapes, self.item_count, max_shared_bytes)
        scratch = jax.ShapeDtypeStruct((launch.scratch_bytes,), jnp.uint8)
        name = driver.register_launch(launch)
        call = jax.ffi.ffi_call(name, [*shapes, scratch] if launch.scratch_bytes else shapes)
        return mlir.lower_fun(lambda *arrays: call(*arrays)[: len(shapes)])(context, *operands)

    def apply_vmap(
        self, batch_size: int, arrays: Sequence[Array], batch_axes: Sequence[int | None]
    ) -> list[Array] | None:
        """Return the results of a launch with `batch_size` times as many batch elements."""
        # A kernel of constants runs for each element, or XLA would launch a broadcast per result.
        if arrays and all(axis is None for axis in batch_axes):
            return None

        def merge_batch_axes(x: Array, axis: int | None) -> Array:
            if axis is None and len(x) == 1:
                return x
            x = batching.bdim_at_front(x, axis, batch_size)
            x = jnp.broadcast_to(x, (batch_size, self.batch_size, *x.shape[2:]))
            return jax.lax.collapse(x, 0, 2)

        kernel = replace(self, batch_size=batch_size * self.batch_size)
        results = kernel(*map(merge_batch_axes, arrays, batch_axes))
        return [x.reshape(batch_size, self.batch_size, *x.shape[1:]) for x in results]

    def compute_tangents(self, primals: Sequence[Array], tangents: Tangents) -> list[Array]:
        """Return the tangents of the results from a kernel, or raise if there is none."""
        if self.batch_size != 1 or self.unbatched_tangent_rule is None:
            raise UnsupportedError("the derivative of this kernel")
        results = self.unbatched_tangent_rule(
            [x[0] for x in primals], {position: x[0] for position, x in tangents.items()}
        )
        return [x[None] for x in results]
