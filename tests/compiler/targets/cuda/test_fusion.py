"""The fusion of the small operations between kernels."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jaxpg.compiler import get_kernel_builder
from jaxpg.compiler.targets.cuda.tasks import MAX_ELEMENTS
from jaxpg.execution import control_flow
from tests.helpers.gpu_emulator import NEEDS_LINUX, emulate_gpu
from tests.helpers.thread_blocks import draw_normal

pytestmark = NEEDS_LINUX
CUDA = get_kernel_builder("cuda")


def test_fusion_preserves_values_and_keeps_a_loop_predicate_unbatched():
    def run_program(x, large):
        def step(carry):
            count, x, y = carry
            scaled = jnp.tanh(x * 2 + y)
            product = (large * scaled[0]).sum()  # too large for one block
            x = CUDA.run_single_kernel(lambda: scaled + product * 1e-3)
            y = control_flow.run_if_any(count.sum() < 9, lambda: y * large.mean())
            return count + (count < 3), x, jnp.sin(x) - y / 2

        initial = jnp.int32(x[0] > 0), x, -x
        return lax.while_loop(
            lambda carry: control_flow.any_across_batch(carry[0] < 3), step, initial
        )

    arrays = draw_normal((4, 20), (4, MAX_ELEMENTS + 1))
    run_fused = jax.vmap(lambda *x: CUDA.run_fused(partial(run_program, *x)))
    with emulate_gpu() as launches:
        actual = jax.jit(run_fused)(*arrays)
    chex.assert_trees_all_close(actual, jax.jit(jax.vmap(run_program))(*arrays), atol=1e-4)
    (loop,) = (x for x in jax.make_jaxpr(run_fused)(*arrays).eqns if x.primitive.name == "while")
    assert loop.params["cond_jaxpr"].out_avals[0].shape == () and len(launches) == 5


def test_chain_of_unbatched_scalars_is_not_expanded_exponentially():
    def run_program():
        x = control_flow.any_across_batch(jnp.ones(3, bool)).astype(float)
        for _ in range(60):
            x = (x + x) / 2
        return x

    assert jax.jit(partial(CUDA.run_fused, run_program))() == 1
