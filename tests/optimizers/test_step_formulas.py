"""The steps of `soap` and `normalized`, against their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg


def compute_steps(optimizer, gradients):
    """Return the steps of `optimizer` for a tree of `gradients` with a leading time axis."""

    def step(state, gradient):
        updates, state = optimizer.update(gradient, state)
        return state, updates

    initial_state = optimizer.init(jax.tree.map(lambda x: x[0], gradients))
    return jax.lax.scan(step, initial_state, gradients)[1]


def test_soap_equals_adam_in_eigenbasis():
    """Gradients U D Vᵀ with fixed U and V are diagonal there, once the first has set the basis."""
    generator = np.random.default_rng(0)
    left, right = (np.linalg.qr(generator.normal(size=(3, 3)))[0] for _ in range(2))
    diagonals = np.float32([1, 3, 9] * generator.uniform(0.8, 1.2, size=(9, 3)))
    diagonals[4:] *= -1
    matrices = np.einsum("ik,tk,jk->tij", left, diagonals, right).astype(np.float32)
    soap, adam = jaxpg.soap(0.1, 0.9, 0.5, 3), optax.adam(0.1, 0.9, 0.5)

    matrix_steps, vector_steps = compute_steps(soap, (matrices, diagonals))
    expected = compute_steps(adam, diagonals)
    np.testing.assert_allclose(vector_steps, expected, atol=1e-5)
    # The second moment of the first step is rotated only approximately, and its error decays.
    rotated = np.einsum("ik,tij,jl->tkl", left, matrix_steps, right)
    np.testing.assert_allclose(rotated[-1], np.diag(expected[-1]), atol=0.01)
    assert np.abs(compute_steps(adam, matrices)[-1] - matrix_steps[-1]).max() > 0.02


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_normalized_steps_have_scheduled_length(scale):
    optimizer, gradient = jaxpg.normalized(jaxpg.harmonic(0.6)), jnp.array([3.0, -4.0]) * scale
    state = optimizer.init(gradient)
    for length in (0.6, 0.4, 0.3):
        step, state = optimizer.update(gradient, state)
        np.testing.assert_allclose(step, bool(scale) * length * np.array([-0.6, 0.8]), 1e-5)
