"""Functions as jaxprs, with the traced arrays that they close over as explicit arguments.

The arguments and the results of a kernel are plain arrays, so PRNG keys cross as uint32 words.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.core.prng import unwrap_keys, wrap_keys
from jaxpg.core.types import Array, PyTree

INDEX_AVAL = jax.ShapeDtypeStruct((), jnp.int32)


class ClosureSlot(NamedTuple):
    """A placeholder for the closed-over array at `position`."""

    position: int


class TracedFunction(NamedTuple):
    """A function of one item.

    Attributes:
        jaxpr: Its operations.
        consts: The constants of `jaxpr`, with a `ClosureSlot` for each traced one.
        closure_avals: The traced arrays that it, or a function traced with it, closes over.
        out_shapes: The pytree of its results' shapes.
    """

    jaxpr: Any
    consts: Sequence[Any]
    closure_avals: Sequence[jax.ShapeDtypeStruct]
    out_shapes: PyTree

    @property
    def closure_size(self) -> int:
        """The number of closed-over arrays, which are the first arguments of its kernel."""
        return len(self.closure_avals)

    @property
    def in_avals(self) -> list[Any]:
        """The abstract values of its explicit arguments."""
        return [variable.aval for variable in self.jaxpr.invars]

    def bind_closure(self, closure: Sequence[Any]) -> "TracedFunction":
        """Return the function with the values of `closure` in place of its placeholders."""
        consts = [closure[x.position] if isinstance(x, ClosureSlot) else x for x in self.consts]
        return self._replace(consts=consts)

    def evaluate(self, *arrays: Array) -> list[Array]:
        """Return the flat results in plain JAX. `arrays` are the closure, then the arguments."""
        arrays = wrap_keys(list(arrays), [*self.closure_avals, *self.in_avals])
        consts, arguments = self.bind_closure(arrays).consts, arrays[self.closure_size :]
        return unwrap_keys(jax.core.eval_jaxpr(self.jaxpr, consts, *arguments))


class TracedScan(NamedTuple):
    """One scan for each of `item_count` items, of at most `step_count` steps.

    Attributes:
        init: `init(*item)` returns the first carry.
        step: `step(*item, time, *carry)` returns whether to continue, the carry and the record.
        arguments: Those of its kernel: the closure, and then the items `[item_count, ...]`.
        item_count: The number of scans.
        out_shapes: The shapes of one carry, and of one record.
        step_count: The maximum length of a scan.
    """

    init: TracedFunction
    step: TracedFunction
    arguments: list[Array]
    item_count: int
    out_shapes: tuple[PyTree, PyTree]
    step_count: int

    @property
    def result_shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Those of its kernel: the final carries `[N, ...]`, then the records `[T, N, ...]`."""
        carry, record = self.out_shapes
        records = flatten_result_shapes(record, self.step_count, self.item_count)
        return flatten_result_shapes(carry, self.item_count) + records


def trace_functions(*calls: tuple[Callable, tuple]) -> tuple[list[Array], list[TracedFunction]]:
    """Trace each (function, argument shapes), and return their joint closure and their jaxprs."""
    if jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        raise UnsupportedError("jax_debug_nans or jax_disable_jit, which look at each operation")
    traces = [trace_uncached(function, *arguments) for function, arguments in calls]
    tracers = {
        id(x): x for closed, _ in traces for x in closed.consts if isinstance(x, jax.core.Tracer)
    }
    slots = {tracer_id: ClosureSlot(position) for position, tracer_id in enumerate(tracers)}
    avals = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tracers.values()]
    functions = [
        TracedFunction(closed.jaxpr, [slots.get(id(x), x) for x in closed.consts], avals, shapes)
        for closed, shapes in traces
    ]
    return unwrap_keys(list(tracers.values())), functions


def trace_uncached(function: Callable, *arguments: PyTree) -> tuple[Any, PyTree]:
    """Return the jaxpr and the result shapes of `function`, never from an earlier trace of it."""
    return jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)


def trace_map(function: Callable, items: Sequence[Array]) -> tuple[list[Array], TracedFunction]:
    """Return the kernel's arguments and the traced `function`, for `KernelBuilder.map_items`."""
    if not len(items[0]):
        raise UnsupportedError("no items")
    closure, (mapped,) = trace_functions((function, remove_leading_axes(items, 1)))
    return closure + flatten_arguments(items), mapped


def trace_scan(init: Callable, step: Callable, items: PyTree, step_count: int) -> TracedScan:
    """Trace the arguments of `KernelBuilder.scan_items`."""
    item, item_arrays = remove_leading_axes(items, 1), flatten_arguments(items)
    # Tracing `step` needs the shapes of the carry, and the Python of `init` should run only once.
    init_jaxpr, carry = trace_uncached(init, item)

    def replay_init(item: PyTree) -> list[Array]:
        return core.jaxpr_as_fun(init_jaxpr)(*jax.tree.leaves(item))

    closure, (traced_init, traced_step) = trace_functions(
        (replay_init, (item,)), (step, (item, INDEX_AVAL, carry))
    )
    item_count, record = len(item_arrays[0]), traced_step.out_shapes[2]
    return TracedScan(
        traced_init, traced_step, closure + item_arrays, item_count, (carry, record), step_count
    )


def remove_leading_axes(tree: PyTree, axis_count: int) -> PyTree:
    """Return the shapes of the arrays of `tree` without their first `axis_count` axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axis_count:], x.dtype), tree)


def flatten_arguments(tree: PyTree) -> list[Array]:
    """Return the arrays of `tree` as arguments of a kernel."""
    return jax.tree.leaves(unwrap_keys(tree))


def flatten_result_shapes(shapes: PyTree, *leading_sizes: int) -> list[jax.ShapeDtypeStruct]:
    """Return the shapes of a kernel's results: the leaves of `shapes` after `leading_sizes`."""

    def convert(shape: Any) -> jax.ShapeDtypeStruct:
        if jnp.issubdtype(shape.dtype, jax.dtypes.prng_key):
            shape = jax.eval_shape(jax.random.key_data, shape)
        return jax.ShapeDtypeStruct(leading_sizes + shape.shape, shape.dtype)

    return list(map(convert, jax.tree.leaves(shapes)))


def unflatten_results(shapes: PyTree, results: Sequence[Array]) -> PyTree:
    """Return a kernel's `results` in the structure of `shapes`, with its PRNG keys wrapped."""
    return wrap_keys(jax.tree.unflatten(jax.tree.structure(shapes), results), shapes)
