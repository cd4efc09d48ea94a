"""The built-in MLP and GRU, and a fast `tanh`, which dominates the cost of a small network."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core import symbolic, validation
from jaxpg.core.types import Array, FloatLike, Key, Params

__all__ = ["tanh"]

# A minimax fit of tanh(x) / x on |x| ≤ 7.9 as a ratio of polynomials in x², highest power first.
TANH_LIMIT = 7.9
TANH_NUMERATOR = (1.15779682e-05, 2.96515038e-03, 0.129389825, 1.0)
TANH_DENOMINATOR = (2.50649937e-07, 2.40646286e-04, 2.38738007e-02, 0.462722441, 1.0)
TANH_MIN_SLOPE = 2e-6


class Network(NamedTuple):
    """The two functions of a network on vectors."""

    init: Callable[[Key], Params]
    apply: Callable


def build_mlp(
    input_size: int,
    hidden: Sequence[int],
    output_size: int,
    activation: Callable[[Array], Array],
    output_scale: FloatLike,
) -> Network:
    """Return a multilayer perceptron, with `apply(params, inputs) -> outputs`.

    Its params are a list of `{"weight": [fan_in, fan_out], "bias": [fan_out]}`. Biases start at 0,
    and weights are Glorot-uniform, those of the last layer multiplied by `output_scale`.
    """
    weight_shapes = list(pairwise((input_size, *validate_hidden_sizes(hidden), output_size)))

    def init(key: Key) -> Params:
        offsets = np.cumsum([math.prod(shape) for shape in weight_shapes])
        # One random draw serves all layers, since each draw is slow to compile.
        samples = jnp.split(jax.random.uniform(key, (offsets[-1],), minval=-1), offsets[:-1])
        samples[-1] *= output_scale
        return [
            {
                "weight": math.sqrt(6 / (fan_in + fan_out)) * sample.reshape(fan_in, fan_out),
                "bias": jnp.zeros(fan_out),
            }
            for sample, (fan_in, fan_out) in zip(samples, weight_shapes, strict=True)
        ]

    def apply(params: Params, x: Array) -> Array:
        for layer in params[:-1]:
            x = activation(x @ layer["weight"] + layer["bias"])
        return x @ params[-1]["weight"] + params[-1]["bias"]

    return Network(init, apply)


def build_gru(
    input_size: int, memory_size: int, output_size: int, output_scale: FloatLike
) -> Network:
    """Return a GRU (Cho et al. 2014) with a linear output layer, scaled by `output_scale`.

    Its `apply(params, memory, inputs)` returns `(outputs, memory)`.
    """
    input_layer = build_mlp(input_size, (), 3 * memory_size, tanh, 1.0)
    memory_layer = build_mlp(memory_size, (), 3 * memory_size, tanh, 1.0)
    output_layer = build_mlp(memory_size, (), output_size, tanh, output_scale)

    def init(key: Key) -> Params:
        input_key, memory_key, output_key = jax.random.split(key, 3)
        params = {
            "input": input_layer.init(input_key),
            "memory": memory_layer.init(memory_key),
            "output": output_layer.init(output_key),
        }
        # Units start with time constants from 2 to about 50 steps (Tallec and Ollivier 2018).
        update_bias = np.linspace(0, 4, memory_size)
        params["memory"][0]["bias"] += np.concatenate([update_bias, np.zeros(2 * memory_size)])
        return params

    def apply(params: Params, memory: Array, x: Array) -> tuple[Array, Array]:
        from_input = jnp.split(input_layer.apply(params["input"], x), 3)
        from_memory = jnp.split(memory_layer.apply(params["memory"], memory), 3)
        update_gate = _compute_sigmoid(from_input[0] + from_memory[0])
        reset_gate = _compute_sigmoid(from_input[1] + from_memory[1])
        candidate = tanh(from_input[2] + reset_gate * from_memory[2])
        memory = update_gate * memory + (1 - update_gate) * candidate
        return output_layer.apply(params["output"], memory), memory

    return Network(init, apply)


def validate_hidden_sizes(hidden: Sequence[int]) -> list[int]:
    """Return `hidden` as a list, if it is a sequence of positive integers."""
    if not isinstance(hidden, Sequence):
        raise TypeError(f"hidden must be a tuple of layer sizes, such as hidden=({hidden!r},)")
    return [validation.validate_int("each size in hidden", size) for size in hidden]


@symbolic.declare_function("layers.tanh")
def tanh(x: Array) -> Array:
    """Compute the hyperbolic tangent, the default activation of the built-in networks.

    In float32 it is a rational approximation with a relative error of 5·10⁻⁷, in half of the
    operations of XLA's. Other dtypes use `jax.numpy.tanh`.

    Args:
        x: An array of any shape.

    Returns:
        The elementwise tanh of `x`.
    """
    return _tanh(x)


@jax.custom_jvp
def _tanh(x: Array) -> Array:
    if x.dtype != jnp.float32:
        return jnp.tanh(x)
    x = jnp.where(x > TANH_LIMIT, TANH_LIMIT, x)
    x = jnp.where(x < -TANH_LIMIT, -TANH_LIMIT, x)
    square = x * x
    numerator = _evaluate_polynomial(TANH_NUMERATOR, square)
    denominator = _evaluate_polynomial(TANH_DENOMINATOR, square)
    return x * numerator / denominator


@_tanh.defjvp
def _tanh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = tanh(*primals)
    slope = 1 - y * y
    if y.dtype == jnp.float32:
        # The approximation saturates just below 1, and a saturated unit must have zero gradient.
        slope = jnp.where(slope < TANH_MIN_SLOPE, 0, slope)
    return y, tangents[0] * slope


def _evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate a polynomial of degree at least 1 by Horner's rule, highest power first."""
    result = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def _compute_sigmoid(x: Array) -> Array:
    return (1 + tanh(x / 2)) / 2
