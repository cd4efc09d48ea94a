"""A CPU kernel as the parameter of the kernel primitive, and the handler that launches it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.compiler.derivatives import Tangents
from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.host import ffi, jit
from jaxpg.compiler.lowering.emitter import Emitter, FunctionBody, derive_symbol_name
from jaxpg.compiler.primitive import check_array_sizes, kernel_p
from jaxpg.compiler.targets.cpu import launch, thread_pool
from jaxpg.compiler.targets.cpu.target import FUNCTION_ATTRIBUTES, VectorTarget
from jaxpg.core.resources import count_cores
from jaxpg.core.tracing import restrict_to_arguments
from jaxpg.core.types import Array

STEPS_PER_THREAD = 2**13  # Starting a thread costs about as much as this many small steps.
INSTRUCTIONS_PER_STEP = 200  # of such a small step


class Partition(NamedTuple):
    """How a kernel's work is divided among threads, in chunks of items.

    Attributes:
        position: That of the argument whose first axis counts the items.
        step_count: The steps of each item, or None for the first axis of the next argument.
    """

    position: int
    step_count: int | None


@dataclass(frozen=True, eq=False)
class CpuKernel:
    """A `Kernel` for a CPU. Under `vmap` it is called once for each batch element.

    Attributes:
        body: Its instructions, which do not depend on any `vmap`.
        result_shapes: The shapes of its results.
        evaluate: The equivalent JAX function.
        partition: How threads share it, or None if one thread runs it.
        tangent_rule: Implements `compute_tangents`, if a kernel is faster than XLA for that.
    """

    body: FunctionBody
    result_shapes: Sequence[jax.ShapeDtypeStruct]
    evaluate: Callable[..., list[Array]]
    partition: Partition | None = None
    tangent_rule: Callable[[Sequence[Array], Tangents], list[Array]] | None = None

    platform = "cpu"
    inlinable_function = None

    def __call__(self, *arrays: Array) -> list[Array]:
        """Return the kernel's results for these arguments."""
        check_array_sizes([*arrays, *self.result_shapes])
        return kernel_p.bind(*arrays, kernel=self)

    def __repr__(self) -> str:
        return f"CpuKernel({len(self.body.lines)} lines)"

    def lower(self, context: Any, *operands: Any) -> Any:
        """Compile the kernel with its handler, and return the results of a call of that."""
        handler = self._emit_handler()
        declarations = (self.body.declarations | handler.declarations).values()
        header = f"define private void @kernel({launch.PARAMETERS}) {FUNCTION_ATTRIBUTES}"
        kernel = "\n".join([*declarations, self.body.format_definition(header)])
        name = derive_symbol_name(kernel + ffi.format_handler(handler, "handler"))
        module = f"{kernel}\n{ffi.format_handler(handler, name)}"
        jit.register_handler(name, [thread_pool.SOURCE, *self.body.routines, module])
        return jax.ffi.ffi_lowering(name)(context, *operands)

    def apply_vmap(
        self, batch_size: int, arrays: Sequence[Array], batch_axes: Sequence[int | None]
    ) -> list[Array] | None:
        """Return the results of a sequential loop over the batch, or None if nothing is batched."""
        batched = {k: axis for k, axis in enumerate(batch_axes) if axis is not None}
        if not batched:
            return None
        call_kernel = restrict_to_arguments(self, arrays, list(batched))
        rows = [jnp.moveaxis(arrays[position], axis, 0) for position, axis in batched.items()]
        return jax.lax.map(lambda row: call_kernel(*row), rows)

    def compute_tangents(self, primals: Sequence[Array], tangents: Tangents) -> list[Array]:
        """Return the tangents of the results from `tangent_rule`, or raise if there is none."""
        if self.tangent_rule is None:
            raise UnsupportedError("the derivative of this kernel")
        return self.tangent_rule(primals, tangents)

    def _emit_handler(self) -> FunctionBody:
        emitter = Emitter(VectorTarget(lane_count=1))  # A handler has only scalars.
        ffi.emit_metadata_response(emitter)
        if self.partition is None:
            emitter.emit("call void @kernel(ptr %frame, i64 0)")
            return emitter.finish()
        position, step_count = self.partition
        item_count = launch.load_axis_size(emitter, position, 0)
        chunk_count = launch.divide_rounding_up(item_count, launch.CHUNK_SIZE)
        if step_count is None:
            total_steps = item_count * launch.load_axis_size(emitter, position + 1, 0)
        else:
            routine_size = sum(routine.count("\n") for routine in self.body.routines)
            total_steps = item_count * (step_count * (1 + routine_size // INSTRUCTIONS_PER_STEP))
        thread_count = chunk_count.limit_to(total_steps // STEPS_PER_THREAD)
        counts = chunk_count, thread_count.limit_to(thread_pool.MAX_THREADS), count_cores()
        operands = ("ptr", "@kernel"), ("ptr", "%frame"), *(("i64", count) for count in counts)
        emitter.emit(emitter.format_call("jaxpg_run_chunks", "void", *operands))
        return emitter.finish()
