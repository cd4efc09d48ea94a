"""Lowers a sparse function that is outside every kernel to a separate kernel."""

import math
from functools import partial
from typing import Any

from jax.interpreters import mlir

from jaxpg.compiler.builder import KernelBuilder
from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.primitive import is_exporting
from jaxpg.compiler.sparse import evaluate_sparse, sparse_p
from jaxpg.core.types import Array


def register_sparse_lowering(platform: str, builder: KernelBuilder) -> None:
    """Lower sparse functions for `platform` to kernels from `builder`. On a GPU that is opt-in."""

    def lower(context: Any, *operands: Any, **params: Any) -> Any:
        is_kernel = (platform == "cpu" or params["is_gpu_kernel"]) and not is_exporting(context)
        function = partial(_run_as_kernel, builder) if is_kernel else evaluate_sparse
        return mlir.lower_fun(function, multiple_results=True)(context, *operands, **params)

    mlir.register_lowering(sparse_p, lower, platform=platform)


def _run_as_kernel(
    builder: KernelBuilder, *arrays: Array, batch_rank: int, **params: Any
) -> list[Array]:
    batch_shape = arrays[0].shape[:batch_rank]
    items = [x.reshape(math.prod(batch_shape), *x.shape[batch_rank:]) for x in arrays]
    try:
        results = builder.map_items(partial(sparse_p.bind, batch_rank=0, **params), items)
    except UnsupportedError:
        return evaluate_sparse(*arrays, batch_rank=batch_rank, **params)
    return [x.reshape(batch_shape + x.shape[1:]) for x in results]
