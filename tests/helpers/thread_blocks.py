"""Runs a function of whole arrays in one emulated thread block."""

from functools import partial
from unittest import mock

import jax
import numpy as np

from jaxpg.compiler import get_kernel_builder
from jaxpg.compiler.targets.cuda import tasks
from tests.helpers.gpu_emulator import emulate_gpu
from tests.helpers.rule_cases import assert_results_match


def draw_normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def run_in_block(function, *arrays, **emulator_options):
    """Return `function(*arrays)` from one block, whatever its size, and the launch."""
    run_loops = get_kernel_builder("cuda").run_loops
    with emulate_gpu(**emulator_options) as launches, mock.patch.object(tasks, "_check_size"):
        result = jax.jit(lambda *x: run_loops([partial(function, *x)])[0])(*arrays)
    assert len(launches) == 1, "XLA computed the function"
    return jax.block_until_ready(result), launches[0]


def assert_block_agrees(function, *arrays, tolerance=1e-5, **emulator_options):
    """Compare `run_in_block` with XLA, and return the launch."""
    actual, launch = run_in_block(function, *arrays, **emulator_options)
    assert_results_match(actual, jax.jit(function)(*arrays), tolerance)
    return launch
