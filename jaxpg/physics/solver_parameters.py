"""`solref` and `solimp`: see "Solver parameters" in MuJoCo's modelling guide, and MJX's `_kbi`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpg.core.types import Array
from jaxpg.physics.mujoco_api import MAXIMP, MINIMP, MINVAL

DEFAULT_SOLREF = 0.02, 1.0  # MuJoCo's default, which replaces a solref of mixed signs


class SolverParameters(NamedTuple):
    """The spring, damper and impedance curve of N constraints (`[N]`), or of one (scalars)."""

    stiffness: Any  # k, in 1/s²
    damping: Any  # b, in 1/s
    dmin: Any  # the impedance at a depth of 0
    dmax: Any  # the impedance at depths from `width` on
    width: Any  # in m or rad
    midpoint: Any  # the curve's inflection point, as a fraction of `width`
    power: Any

    @classmethod
    def from_solref_and_solimp(
        cls, solref: np.ndarray, solimp: np.ndarray, timestep: float
    ) -> "SolverParameters":
        """Convert `solref` `[N, 2]` and `solimp` `[N, 5]`, with MuJoCo's safety bounds."""
        has_mixed_signs = (solref[:, :1] > 0) != (solref[:, 1:] > 0)
        solref = np.where(has_mixed_signs, DEFAULT_SOLREF, solref)
        dmin, dmax, _, midpoint, _ = np.clip(solimp.T, MINIMP, MAXIMP)
        width, power = solimp[:, 2], np.maximum(solimp[:, 4], 1)

        # A positive solref is (timeconst, dampratio). The direct format is (−stiffness, −damping).
        is_direct = solref[:, 0] <= 0
        timeconst, dampratio = np.maximum(solref[:, 0], 2 * timestep), solref[:, 1]
        inverse_stiffness = np.maximum((timeconst * dampratio) ** 2, MINVAL)
        stiffness = np.where(is_direct, -solref[:, 0], 1 / inverse_stiffness) / dmax**2
        damping = np.where(is_direct, -solref[:, 1], 2 / timeconst) / dmax

        # A curve of zero width is the constant mean of its two ends.
        is_constant, mean_impedance = width <= MINVAL, (dmin + dmax) / 2
        dmin, dmax = (np.where(is_constant, mean_impedance, end) for end in (dmin, dmax))
        return cls(stiffness, damping, dmin, dmax, np.where(is_constant, 1, width), midpoint, power)

    def compute_impedance(self, depth: Array) -> Array:
        """Return the impedance, in (0, 1), of a constraint that is `depth` inside its margin."""
        fraction = jnp.clip(depth * (1 / self.width), 0, 1)
        from_start = fraction**self.power * self.midpoint ** (1 - self.power)
        from_end = (1 - fraction) ** self.power * (1 - self.midpoint) ** (1 - self.power)
        sigmoid = jnp.where(fraction <= self.midpoint, from_start, 1 - from_end)
        return self.dmin + (self.dmax - self.dmin) * sigmoid
