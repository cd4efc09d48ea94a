"""Rules of JAX's Threefry keys, which give exactly XLA's bits."""

import math
from functools import partial

import jax
import numpy as np

from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.lowering import scalars
from jaxpg.compiler.lowering.dtypes import UINT
from jaxpg.compiler.lowering.emitter import Emitter, Value
from jaxpg.compiler.lowering.indices import MultiIndex, ravel_index, unravel_index
from jaxpg.compiler.lowering.interpreter import Operation, emit_scalar_function, register_rule
from jaxpg.compiler.lowering.rules.elementwise import register_elementwise
from jaxpg.compiler.lowering.tensors import Tensor
from jaxpg.core.prng import hash_threefry
from jaxpg.core.types import Array

MAX_UNROLLED_HASHES = 2  # Each takes about a hundred instructions.


@register_rule("random_wrap")
def _emit_wrap(op: Operation, words: Tensor) -> Tensor:
    return op.unroll_result(
        lambda index: scalars.pack_key(op.emitter, words[(*index, 0)], words[(*index, 1)])
    )


@register_rule("random_unwrap")
def _emit_unwrap(op: Operation, keys: Tensor) -> Tensor:
    return op.unroll_result(
        lambda index: scalars.unpack_key(op.emitter, keys[index[:-1]])[index[-1]]
    )


@register_elementwise("random_seed")
def _emit_seed(op: Operation, seed: Value) -> Value:
    emitter = op.emitter
    if jax.config.values["jax_random_seed_offset"]:
        raise UnsupportedError("the operation random_seed with jax_random_seed_offset")
    zero = emitter.make_constant(0, UINT)
    return scalars.pack_key(emitter, zero, scalars.convert(emitter, seed, UINT))


@register_elementwise("random_fold_in")
def _emit_fold_in(op: Operation, key: Value, counter: Value) -> Value:
    return scalars.pack_key(op.emitter, *_hash_counter(op.emitter, key, counter))


@register_rule("random_split")
def _emit_split(op: Operation, keys: Tensor) -> Tensor:
    return op.unroll_result(
        lambda index: scalars.pack_key(op.emitter, *_hash_index(op, keys, index))
    )


@register_rule("random_bits")
def emit_random_bits(op: Operation, keys: Tensor) -> list[Tensor]:
    """Draw the bits of the elements sequentially, in a loop unless there are very few."""
    emitter, size, positions = op.emitter, math.prod(op.shape), range(len(op.out_avals))
    if size <= MAX_UNROLLED_HASHES:
        draws = {index: draw_bits(op, keys, index) for index in np.ndindex(*op.shape)}

        def get_word(position: int, index: tuple[int, ...]) -> Value:
            return draws[index][position]

        return [op.unroll_result(partial(get_word, position), position) for position in positions]
    buffers = [emitter.target.allocate_private(emitter, op.dtype, size) for _ in positions]
    with emitter.for_loop(size) as flat_index:
        words = draw_bits(op, keys, unravel_index(flat_index, op.shape))
        for buffer, word in zip(buffers, words, strict=True):
            buffer.store(flat_index, word)
    return [Tensor.from_buffer(op.shape, buffer) for buffer in buffers]


def draw_bits(op: Operation, keys: Tensor, index: MultiIndex) -> list[Value]:
    """Return the element at `index` of each result of `random_bits`.

    With `num_streams=2` the results are the two Threefry words, and with 1 it is their XOR.
    """
    if (stream_count := len(op.out_avals)) > 2:
        raise UnsupportedError(f"the operation random_bits with num_streams={stream_count}")
    words = _hash_index(op, keys, index)
    if stream_count == 1:
        words = [scalars.apply_binary(op.emitter, "xor", *words)]
    return [scalars.convert(op.emitter, word, op.dtype) for word in words]


def _hash_index(op: Operation, keys: Tensor, index: MultiIndex) -> list[Value]:
    """Return both Threefry words for the result's `index`, whose leading axes select the key."""
    counter = op.emitter.broadcast_index(ravel_index(index[keys.rank :], op.shape[keys.rank :]))
    return _hash_counter(op.emitter, keys[index[: keys.rank]], counter)


def _hash_counter(emitter: Emitter, key: Value, counter: Value) -> list[Value]:
    counters = emitter.make_constant(0, UINT), scalars.convert(emitter, counter, UINT)
    return emit_scalar_function(emitter, _hash_words, *scalars.unpack_key(emitter, key), *counters)


def _hash_words(first_key_word: Array, second_key_word: Array, *counters: Array) -> tuple:
    return hash_threefry((first_key_word, second_key_word), *counters)
