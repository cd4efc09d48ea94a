"""Lifting: turning the floats of a component into an argument of the compiled program."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxpg.core import symbolic, tracing
from jaxpg.core.types import Array, PyTree
from jaxpg.execution.plan import ignore_plans

type Builder = Callable[[Array], Any]  # Builds a component from the vector of all lifted floats.

MAX_ARRAY_SIZE = 64  # A larger constant is a table, and stays in the program.
MAX_FLOAT_COUNT = 2**24  # The length of the vector while its real length is still unknown.


class NotLiftableError(Exception):
    """A component has code that no other algorithm's program may be assumed to share."""


class Lifter:
    """Separates the components of one algorithm into floats and structure.

    Attributes:
        floats: The values of the lifted floats. A `Builder` indexes a traced vector of them.
        structure: Everything else that affects the program. Algorithms with equal structures
            share one.
        constant_traces: Functions like `Component.trace`, whose hashes belong to the structure.
    """

    def __init__(self) -> None:
        self.floats: list[float] = []
        self.structure: list[Hashable] = []
        self.constant_traces: list[Callable[[], PyTree]] = []

    def lift_setting(self, value: Any) -> Builder:
        """Lift `value` if it is a float. Any other plain data becomes part of the structure."""
        array = np.asarray(value)
        if array.ndim or array.dtype.kind != "f":
            self.structure.append(repr(array.tolist()))
            return lambda floats: value
        index = len(self.floats)
        self.floats.append(float(array))
        self.structure.append(float)
        # The result is weakly typed like a Python float, so it promotes no dtype.
        return lambda floats: jax.lax.full_like(0.0, floats[index])

    def lift_arguments(self, function: Callable, name: str, factory: Callable) -> Builder | None:
        """Lift the arguments with which `factory` created `function`, without tracing it.

        Args:
            function: A function, or a field of a record such as the `update` of an optimiser.
            name: The name with which `factory` is declared.
            factory: Returns such functions or records.

        Returns:
            None if `function` has another origin, or if an argument is itself a function.
        """
        if not symbolic.is_declared(function):
            return None
        declaration = function.declaration  # type: ignore[attr-defined]
        factory_name, _, field = declaration.name.rpartition(".")
        if factory_name != name or any(map(callable, declaration.arguments.values())):
            return None
        parameter_names = dict(enumerate(inspect.signature(factory).parameters))
        builders = {
            parameter_names.get(key, key): self.lift_setting(value)
            for key, value in declaration.arguments.items()
        }
        self.structure.append((declaration.name, *builders))

        def build(floats: Array) -> Callable:
            result = factory(**build_all(builders, floats))
            return result if callable(result) else getattr(result, field)

        return build

    def lift_function(
        self,
        function: Callable,
        *args: PyTree,
        max_float_count: int = MAX_FLOAT_COUNT,
        inline_jit: bool = True,
        allows_kernels: bool = False,
    ) -> Builder:
        """Trace `function`, and lift its constants outside control flow and custom derivatives.

        Args:
            function: A pure function of arrays.
            *args: The shapes and dtypes of its arguments.
            max_float_count: If it has more floats than this, none is lifted.
            inline_jit: Whether to lift the constants within `jax.jit` too.
            allows_kernels: Whether the caller accounts for kernels, whose code no hash covers.
        """
        # The new lambda bypasses JAX's cache, which is keyed by the function.
        closed, result_shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*args)
        if tracing.has_python_callback(closed.jaxpr):
            raise NotLiftableError("no hash covers the code behind a callback")
        if not allows_kernels and _has_kernel(closed.jaxpr):
            raise NotLiftableError("no hash covers the code of a kernel")
        start, result_tree = len(self.floats), jax.tree.structure(result_shapes)

        def evaluate_lifted(floats: Array, inputs: PyTree, lifted_values: list[float]) -> PyTree:
            def replace_constant(value: Any, aval: Any) -> Any:
                if aval.dtype != jnp.result_type(float) or not 0 < aval.size <= MAX_ARRAY_SIZE:
                    return value
                offset = start + len(lifted_values)
                lifted_values.extend(np.asarray(value, float).ravel())
                elements = jax.lax.slice(floats, (offset,), (offset + aval.size,))
                return jax.lax.reshape(elements, aval.shape)

            operands = [
                x if jax.typeof(x).dtype == aval.dtype else jnp.asarray(x, aval.dtype)
                for x, aval in zip(jax.tree.leaves(inputs), closed.in_avals, strict=True)
            ]
            results = tracing.evaluate_jaxpr(
                closed, operands, replace_constant, inline_jit=inline_jit
            )
            return jax.tree.unflatten(result_tree, results)

        values: list[float] = []
        lifted = _trace_with_floats(
            lambda floats, *inputs: evaluate_lifted(floats, inputs, values), args
        )
        if len(values) > max_float_count:
            self.structure += [tracing.hash_jaxpr(closed), result_tree]
            return lambda floats: function
        self.floats += values
        self.structure += [tracing.hash_jaxpr(lifted), result_tree]
        return lambda floats: lambda *inputs: evaluate_lifted(floats, inputs, [])

    def lift_estimating_function(self, function: Callable, *args: PyTree) -> Builder:
        """Apply `lift_function` to code that may call estimators, such as `problem.gradient`.

        A hash does not cover the code of a kernel. So `function` is also traced without kernels,
        and the hash of that trace counts too. Both traces must have the same lifted floats. That
        holds if all estimators are within `jax.jit`, as the methods of a `Problem` are.
        """
        reference, start = Lifter(), len(self.floats)
        with ignore_plans(True):
            reference.lift_function(function, *args, inline_jit=False)
        builder = self.lift_function(function, *args, inline_jit=False, allows_kernels=True)
        if not np.array_equal(reference.floats, self.floats[start:], equal_nan=True):
            raise NotLiftableError("the floats of the function depend on the plan")
        self.structure += reference.structure
        return builder

    def add_derivatives(self, builder: Builder, *args: PyTree) -> None:
        """Add the derivatives of a lifted function to the structure, for its custom rules."""

        def compute_derivatives(floats: Array, *inputs: PyTree) -> list:
            return symbolic.call_with_derivatives(builder(floats), *inputs)

        self.structure.append(tracing.hash_jaxpr(_trace_with_floats(compute_derivatives, args)))


def build_all(builders: dict[str, Builder], floats: Array) -> dict[str, Any]:
    """Return the result of each of `builders` on `floats`, by name."""
    return {name: build(floats) for name, build in builders.items()}


def _trace_with_floats(function: Callable, args: tuple) -> core.ClosedJaxpr:
    floats = jax.ShapeDtypeStruct((MAX_FLOAT_COUNT,), jnp.result_type(float))
    return jax.make_jaxpr(function)(floats, *args)


def _has_kernel(jaxpr: core.Jaxpr) -> bool:
    """Return whether `jaxpr` has one of jaxpg's primitives that a hash does not look into."""
    return any(
        (x.primitive.name.startswith("jaxpg_") and x.primitive.name not in tracing.CALL_PRIMITIVES)
        or any(map(_has_kernel, core.jaxprs_in_params(x.params)))
        for x in jaxpr.eqns
    )
