"""Questions about jaxprs: their size, the primitives in them, and the layout of a scan."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from jax.extend import core

KERNEL_PRIMITIVE = "jaxpg_kernel"
SPARSE_PRIMITIVE = "jaxpg_sparse"
# Their cost does not depend on the size of the array that they read from.
SLICING_PRIMITIVES = ("gather", "dynamic_slice")


def contains_primitive(equations: Sequence[Any], names: Collection[str]) -> bool:
    """Return whether `equations`, or any jaxpr nested in them, use a primitive in `names`."""
    return any(
        equation.primitive.name in names
        or any(contains_primitive(x.eqns, names) for x in core.jaxprs_in_params(equation.params))
        for equation in equations
    )


def count_operations(
    equations: Sequence[Any], product_cost: float, scan_length: float | None = None
) -> float:
    """Return roughly how many scalar operations `equations` take, or infinity for a `while` loop.

    Args:
        equations: Those of a jaxpr.
        product_cost: The number of operations that a multiply-add of a matrix product counts as.
        scan_length: The length that each outermost `scan` counts as, or None for its real one.
    """

    def count_equation(equation: Any) -> float:
        name, params = equation.primitive.name, equation.params
        sizes = [x.aval.size for x in (*equation.invars, *equation.outvars)]
        if name == "while":
            return math.inf
        if name == KERNEL_PRIMITIVE:
            function = params["kernel"].inlinable_function
            return count_operations(function.jaxpr.eqns, product_cost) if function else math.inf
        if name == "dot_general":  # an upper bound, which is exact without batch axes
            return math.prod(sizes) ** 0.5 * product_cost
        if name == "scan":
            length = scan_length or params["length"]
            return length * (1 + count_operations(params["jaxpr"].eqns, product_cost))
        nested_jaxprs = core.jaxprs_in_params(params)
        count = sum(count_operations(x.eqns, product_cost, scan_length) for x in nested_jaxprs)
        return count or max(sizes[-1:] if name in SLICING_PRIMITIVES else sizes, default=0)

    return sum(map(count_equation, equations))


def find_scan_carry(body: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[int, int]:
    """Return the position of a scan's first carried operand, and the number of carried operands.

    Both follow from the shapes of its `operands` and `results`, and from those of its `body`.
    """
    carry_size = sum(x.shape == aval.shape for x, aval in zip(results, body.out_avals, strict=True))
    carry_end = sum(x.shape == aval.shape for x, aval in zip(operands, body.in_avals, strict=True))
    return carry_end - carry_size, carry_size
