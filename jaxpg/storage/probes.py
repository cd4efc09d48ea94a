"""Probes: the outputs of an algorithm's components on fixed inputs. See docs/format.md.

They are compared with a tolerance, so they survive upgrades of JAX that change a hash.
"""

from collections.abc import Callable, Collection, Mapping

import jax
import numpy as np

from jaxpg.algorithms.components.environment import declare_environment
from jaxpg.algorithms.components.policy import declare_policy
from jaxpg.algorithms.components.policy import probe_network as probe_network
from jaxpg.algorithms.components.probing import create_probe_inputs
from jaxpg.algorithms.declaration import probe_algorithm
from jaxpg.algorithms.driver import Algorithm
from jaxpg.core.types import Array
from jaxpg.problem import Problem

type Probes = Mapping[str, np.ndarray]

TOLERANCE = 1e-4  # relative to the largest magnitude in a row
# Chaotic dynamics and repeated updates amplify rounding errors.
LOOSE_TOLERANCES = {"environment.episodes": 0.05, "environment.returns": 0.05, "method": 0.01}
PLAN_DEPENDENT_KEYS = ("correction", "method")  # These call estimators, whose rounding varies.
KEYS_MISSING_IN_FORMAT_1 = ("environment.returns", "schedule", "schedule.memory")


def run_probes(
    build: Callable[..., Algorithm], floats: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Probe `build(**floats)` in each cell. `floats` are `[cells]`, and the results `[cells, ...]`.

    Without `floats` there is one cell.
    """

    def probe_cell(floats: dict[str, Array]) -> dict[str, Array]:
        return probe_algorithm(build(**floats))

    def probe_cells(floats: dict[str, Array]) -> dict[str, Array]:
        if floats:
            return jax.lax.map(probe_cell, floats)
        return jax.tree.map(lambda x: x[None], probe_cell({}))

    return _run_unoptimized(probe_cells, floats)


def matches_problem(stored: Probes, problem: Problem) -> bool:
    """Return whether the environment and policy of `problem` give one cell's `stored` probes."""

    def probe_problem() -> dict[str, Array]:
        inputs = create_probe_inputs(problem)
        policy = declare_policy(problem.policy, problem.shapes)
        return declare_environment(problem).probe(inputs) | policy.probe(inputs)

    actual = _run_unoptimized(probe_problem)
    expected = {key: outputs for key, outputs in stored.items() if key in actual}
    return not list_changed_probes(expected, actual, KEYS_MISSING_IN_FORMAT_1)


def list_changed_probes(
    stored: Probes, actual: Probes, optional_keys: Collection[str] = ()
) -> list[str]:
    """Return the keys whose outputs differ between `stored` and `actual`.

    A key that only one side has counts as changed, unless it is in `optional_keys`.
    """

    def is_changed(key: str) -> bool:
        if key not in stored or key not in actual:
            return key not in optional_keys
        if stored[key].shape != actual[key].shape:
            return True
        old, new = (
            np.nan_to_num(x[key].astype(float), posinf=1e300, neginf=-1e300)
            for x in (stored, actual)
        )
        tolerance = LOOSE_TOLERANCES.get(key, TOLERANCE) * np.abs(old).max(-1, keepdims=True)
        return bool(np.any(np.abs(new - old) > tolerance))

    return list(filter(is_changed, sorted({*stored, *actual})))


def _run_unoptimized(function: Callable, *args: object) -> dict[str, np.ndarray]:
    """Return `function(*args)` on the host. It runs once, so compile time dominates."""
    compiled = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
    return jax.device_get(compiled(*args))
