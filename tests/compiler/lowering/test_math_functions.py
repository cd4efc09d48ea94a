"""The error bounds that the docs give for the functions which are written in JAX."""

import numpy as np
import pytest

from jaxpg.compiler.lowering import math_functions
from tests.helpers.rule_cases import map_in_vectors

ANGLES, MAGNITUDES = np.linspace(-4, 4, 2001), np.geomspace(1e-3, 1e3, 2001)


@pytest.mark.parametrize(
    ("name", "operands", "rtol", "atol"),
    [
        ("sin", [np.linspace(-1e4, 1e4, 200_001)], 0, 2e-7),
        ("exp", [np.linspace(-87, 88, 100_001)], 3e-7, 0),
        ("log", [np.geomspace(1e-37, 1e38, 100_001)], 3e-7, 0),
        ("log", [np.linspace(0.5, 2, 100_001)], 3e-7, 0),
        ("log1p", [np.geomspace(1e-20, 1e20, 100_001)], 5e-7, 0),
        ("expm1", [np.linspace(-2, 2, 100_001)], 5e-7, 0),
        ("tanh", [np.linspace(-10, 10, 100_001)], 5e-7, 0),
        # Only a target without a C library uses these.
        ("atan2", [MAGNITUDES * np.sin(ANGLES), MAGNITUDES * np.cos(ANGLES)], 4e-7, 0),
        ("power", [MAGNITUDES, ANGLES / 3], 3e-6, 0),
        ("power", [-MAGNITUDES, np.round(ANGLES / 3)], 3e-6, 0),
        ("sinh", [ANGLES * 22], 6e-7, 0),
        ("cosh", [ANGLES * 22], 6e-7, 0),
    ],
)
def test_error_is_within_the_documented_bound(name, operands, rtol, atol):
    operands = np.float32(operands)
    actual = map_in_vectors(getattr(math_functions, name), *operands)
    np.testing.assert_allclose(actual, getattr(np, name)(*np.float64(operands)), rtol, atol)
