"""The addresses and the barriers of a thread block."""

import jax
import jax.numpy as jnp
import optax
import pytest

from jaxpg.compiler.targets.cuda.block_memory import BlockMemory, Segment
from jaxpg.compiler.targets.cuda.ptx import compile_ptx
from tests.helpers.gpu_emulator import NEEDS_LINUX, THREAD_ORDERS
from tests.helpers.ptx import assemble_ptx
from tests.helpers.thread_blocks import assert_block_agrees, draw_normal

pytestmark = NEEDS_LINUX
DESCENT_INPUTS = draw_normal((3, 40, 11), (11, 16), (16, 3))


def run_gradient_descent(minibatches, *weights):
    def compute_loss(weights, rows):
        return jnp.mean((jnp.tanh(rows @ weights[0]) @ weights[1] - 1) ** 2)

    def step(weights, rows):
        loss, gradient = jax.value_and_grad(compute_loss)(weights, rows)
        return optax.tree.add_scale(weights, -0.1, gradient), loss

    return jax.lax.scan(step, weights, minibatches)


@pytest.mark.parametrize("thread_order", THREAD_ORDERS)
def test_gradient_descent_agrees_with_xla_in_each_thread_order(thread_order):
    launch = assert_block_agrees(run_gradient_descent, *DESCENT_INPUTS, thread_order=thread_order)
    assert launch.scratch_bytes == 0


def test_arrays_beyond_shared_memory_go_to_scratch_space():
    launch = assert_block_agrees(run_gradient_descent, *DESCENT_INPUTS, max_shared_bytes=4000)
    assert 0 < launch.shared_bytes <= 4000 and launch.scratch_bytes > 0
    assert assemble_ptx(compile_ptx(launch)).spilled_bytes == 0


@pytest.mark.parametrize("retained", [slice(1, None, 2), slice(None, None, 2)])
def test_emulator_detects_missing_barriers(retained, monkeypatch):
    find_barriers = BlockMemory._find_barriers
    monkeypatch.setattr(
        BlockMemory, "_find_barriers", lambda *args: set(sorted(find_barriers(*args))[retained])
    )
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_block_agrees(run_gradient_descent, *DESCENT_INPUTS)


def test_memory_is_reused_unless_a_later_iteration_reads_it():
    memory = BlockMemory()
    invariant, first, second = (memory.allocate(64) for _ in range(3))

    def add_segment(reads=(), writes=()):
        memory.segments.append(Segment(len(memory.segments), False, {*reads}, {*writes}))

    add_segment(writes=[invariant])
    memory.record_branch(len(memory.segments), "loop", None)
    add_segment([invariant], [first])
    add_segment([first])
    add_segment(writes=[second])
    memory.record_branch(len(memory.segments), None, "loop")
    plan = memory.create_plan(1024)
    assert plan.regions[first] == plan.regions[second] != plan.regions[invariant]
    assert plan.barrier_lines == {2, 4, 5, 6} and plan.get_size("shared") == 128
