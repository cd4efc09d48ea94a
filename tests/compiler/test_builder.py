"""What the kernel builders of all platforms have in common."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpg.compiler import UnsupportedError, get_kernel_builder
from jaxpg.compiler.lowering.emitter import Emitter
from tests.helpers.gpu_emulator import NEEDS_LINUX, emulate_gpu

pytestmark = pytest.mark.parametrize("platform", ["cpu", "cuda"])


def count_down(platform, starts, transform=lambda x: x):
    def step(item, time, carry):
        return carry > 1, carry - 1, transform(carry)

    return get_kernel_builder(platform).scan_items(lambda item: item, step, starts, 6)


def test_derivative_of_a_scan_never_steps_the_final_carry(platform):
    starts = jnp.arange(1.0, 5)
    (final, inputs), _ = jax.jvp(lambda x: count_down(platform, x), (starts,), (jnp.ones(4),))
    assert final.tolist() == [0] * 4 and inputs.min() == 1


def test_unsupported_operation_raises_while_tracing(platform):
    with pytest.raises(UnsupportedError, match="the operation lgamma"):
        jax.eval_shape(lambda x: count_down(platform, x, jax.lax.lgamma), jnp.ones(4))


def test_lowering_reuses_the_code_that_tracing_checked(platform):
    traced = jax.jit(jax.vmap(lambda x: count_down(platform, x))).trace(jnp.ones((3, 4096)))
    with mock.patch.object(Emitter, "emit_loop_label") as emit_loop_label:
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "custom_call @jaxpg_" in text and not emit_loop_label.called


@NEEDS_LINUX
def test_live_and_selected_steps_are_mapped(platform):
    builder, steps = get_kernel_builder(platform), jnp.arange(15.0).reshape(5, 3)
    lengths, is_selected = jnp.array([5, 0, 2]), steps % 4 == 1

    def map_both(steps):
        live = builder.map_live_steps(jnp.negative, steps, lengths)
        return live, builder.map_selected_steps(jnp.negative, steps, is_selected, 4)

    with emulate_gpu():
        results = jax.jit(map_both)(steps)
    masks = np.arange(5)[:, None] < np.asarray(lengths), np.asarray(is_selected)
    for actual, mask in zip(results, masks, strict=True):
        np.testing.assert_array_equal(np.asarray(actual)[mask], -np.asarray(steps)[mask])
