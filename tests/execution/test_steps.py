"""Both layouts of stored steps give the cumulative sums of a Python loop."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpg
from jaxpg.execution.steps import DenseLayout
from jaxpg.execution.xla import packing

STEP_COUNT, LENGTHS = 7, np.int32([7, 0, 2, 5])
PLAN = dataclasses.replace(jaxpg.PLAIN, tile=2, gradient_steps=14)  # several tiles and blocks


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("reverse", "decay"), [(False, 0.5), (True, 0.5), (False, None), (True, None)]
)
def test_cumsum_equals_a_python_loop_and_ignores_nan_after_the_end(reverse, decay):
    values, expected = np.full((STEP_COUNT, 4), np.nan, "f"), np.zeros((STEP_COUNT, 4), "f")
    for trajectory, length in enumerate(LENGTHS):
        values[:length, trajectory], total = np.sin(np.arange(length) + trajectory), 0
        for time in range(length)[:: -1 if reverse else 1]:
            total = expected[time, trajectory] = values[time, trajectory] + (decay or 1) * total

    @jax.jit
    def sum_in_both_layouts(values, lengths):
        def accumulate(totals, layout):
            (sums,) = layout.cumsum(layout.take(values)[None], reverse=reverse, decay=decay)
            return layout.add_steps(totals, sums)

        zeros = jnp.zeros_like(values)
        dense = accumulate(zeros, DenseLayout(PLAN, lengths, STEP_COUNT))
        return dense, packing.fold_blocks(PLAN, accumulate, zeros, STEP_COUNT, lengths)

    np.testing.assert_allclose(sum_in_both_layouts(values, LENGTHS), [expected] * 2, atol=1e-6)
