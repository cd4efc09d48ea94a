"""The parameters of each primitive that its rule implements, or that change no value.

A later JAX may add a parameter that changes a primitive's result. A rule would ignore it, so an
equation with a parameter that is not listed here is left to XLA.
"""

from collections.abc import Mapping
from typing import Any

from jaxpg.compiler.errors import UnsupportedError

# Device placement, and hints whose only effect is on the result's dtype or on speed.
_IGNORED_PARAMETERS = {
    "sharding",
    "out_sharding",
    "dst_sharding",
    "concrete_mesh",
    "out_dtype",
    "unroll",
}
_INDEXING_PARAMETERS = "dimension_numbers indices_are_sorted mode unique_indices"
_PARAMETERS_BY_PRIMITIVES = {
    "argmax argmin": "axes index_dtype",
    "bitcast_convert_type convert_element_type": "new_dtype weak_type",
    "broadcast_in_dim": "broadcast_dimensions shape",
    "concatenate": "dimension",
    "cond": "branches branches_platforms",
    "cummax cummin cumprod cumsum": "axis reverse",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "eigh": "algorithm lower sort_eigenvalues subset_by_index",
    "gather": f"{_INDEXING_PARAMETERS} fill_value slice_sizes",
    "integer_pow": "y",
    "iota": "dimension dtype shape",
    "jaxpg_kernel": "kernel",
    "jaxpg_sparse": "batch_rank is_gpu_kernel jaxpr",
    "name": "name",
    "pad": "padding_config",
    "random_bits": "bit_width num_streams shape",
    "random_seed random_wrap": "impl",
    "random_split": "shape",
    "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor": "axes",
    "reshape": "dimensions new_sizes",
    "rev squeeze": "dimensions",
    "round": "rounding_method",
    "scan": "ft_in ft_out jaxpr length num_carry num_consts reverse",
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": (
        f"{_INDEXING_PARAMETERS} update_consts update_jaxpr"
    ),
    "slice": "limit_indices start_indices strides",
    "sort": "dimension is_stable num_keys",
    "split": "axis sizes",
    "stack unstack": "axis",
    "tile": "reps",
    "transpose": "permutation",
    "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
}
KNOWN_PARAMETERS = {
    primitive: set(parameters.split())
    for primitives, parameters in _PARAMETERS_BY_PRIMITIVES.items()
    for primitive in primitives.split()
}


def check_parameters(primitive: str, params: Mapping[str, Any]) -> None:
    """Raise `UnsupportedError` if `params` has an unknown parameter that is not None."""
    for name in sorted(
        params.keys() - _IGNORED_PARAMETERS - KNOWN_PARAMETERS.get(primitive, set())
    ):
        if params[name] is not None:
            raise UnsupportedError(f"the operation {primitive} with {name}={params[name]}")
