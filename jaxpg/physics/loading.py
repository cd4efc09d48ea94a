"""`load`, which turns an `MjModel` into a `World`, optionally with other physical parameters.

A concrete parameter is written into a copy of the `MjModel`, so that the compiler folds it.
A traced one is stored in the field of `Model` that has its name.
"""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core import validation
from jaxpg.core.types import FloatLike
from jaxpg.physics import mujoco_api, smooth
from jaxpg.physics.model import Model
from jaxpg.physics.world import World, jit_stages

if TYPE_CHECKING:
    from mujoco import MjModel


def load(
    model: "MjModel",
    *,
    gravity: FloatLike | None = None,
    mass_scale: FloatLike | Mapping[str, FloatLike] | None = None,
    friction_scale: FloatLike | None = None,
) -> World:
    """Prepare a MuJoCo model for simulation in JAX.

    The three keywords may be traced, so a sweep over them compiles once.

    Args:
        model: A `mujoco.MjModel`. It is copied, so it is neither modified nor read again.
        gravity: The downward acceleration, in m/s². The default is the model's.
        mass_scale: A positive factor on the mass and inertia of every body, or a dict of such
            factors by body name. The constraints' regularisers follow, as after `mj_setConst`.
        friction_scale: A non-negative factor on all sliding friction.

    Returns:
        The `World` that simulates `model`.

    Raises:
        ImportError: If MuJoCo is not installed.
        TypeError: If `model` is not a `mujoco.MjModel`.
        ValueError: If `model` has features that are not simulated, which the message lists, or if a
            keyword is out of range or would have no effect.
    """
    mujoco = mujoco_api.import_mujoco()
    if not isinstance(model, mujoco.MjModel):
        raise TypeError(
            f"model must be a mujoco.MjModel, not a {type(model).__name__}: "
            "use mujoco.MjModel.from_xml_path"
        )
    m = copy.copy(model)
    traced_fields: dict[str, Any] = {}
    if gravity is not None:
        traced_fields |= _apply_gravity(m, gravity)
    if friction_scale is not None:
        traced_fields |= _apply_friction_scale(m, friction_scale)
    if mass_scale is not None:
        traced_fields |= _apply_mass_scale(m, mass_scale)
    tables = Model.from_mj_model(m)._replace(**traced_fields)

    has_friction = tables.plane_pairs.has_friction.any() or tables.capsule_pairs.has_friction.any()
    if friction_scale is not None and not has_friction:
        raise ValueError(
            f"friction_scale={friction_scale} would change nothing, since no contact of this model "
            "has friction: leave it out"
        )
    if "mass_scale" in traced_fields:
        tables = _update_invweight0(tables)
    return World(tables)


def _apply_gravity(m: "MjModel", gravity: FloatLike) -> dict[str, Any]:
    """Write a concrete `gravity` into `m`, or return a traced one as a field of `Model`."""
    if "gravity" in mujoco_api.get_disabled_flags(m):
        raise ValueError(
            f"gravity={gravity} would change nothing, since the model disables gravity: "
            "leave it out, or enable the model's flag"
        )
    _check_scalar("gravity", gravity, np.isfinite, "finite")
    if isinstance(gravity, jax.core.Tracer):
        return {"gravity": (*m.opt.gravity[:2], -gravity)}
    m.opt.gravity[2] = -gravity
    return {}


def _apply_friction_scale(m: "MjModel", scale: FloatLike) -> dict[str, Any]:
    """Multiply a concrete `scale` into `m`, or return a traced one as a field of `Model`."""
    _check_scalar("friction_scale", scale, lambda x: 0 <= x < np.inf, "at least 0")
    if isinstance(scale, jax.core.Tracer):
        return {"friction_scale": scale}
    m.geom_friction[:, 0] *= float(scale)
    return {}


def _apply_mass_scale(m: "MjModel", scale: FloatLike | Mapping[str, FloatLike]) -> dict[str, Any]:
    """Multiply `scale` into `m`, or return it as a field of `Model` if any factor is traced."""
    body_scales: list[FloatLike]
    if isinstance(scale, Mapping):
        body_scales = [1.0] * m.nbody
        for name, factor in scale.items():
            body_scales[mujoco_api.find_body_id(m, name, first_id=1)] = factor
    else:
        body_scales = [scale] * m.nbody
    for factor in body_scales:
        _check_scalar("mass_scale", factor, lambda x: 0 < x < np.inf, "positive")
    if any(isinstance(factor, jax.core.Tracer) for factor in body_scales):
        return {"mass_scale": jnp.asarray(body_scales, float)}
    m.body_mass *= np.array(body_scales)
    m.body_inertia *= np.array(body_scales)[:, None]
    mujoco = mujoco_api.import_mujoco()
    mujoco.mj_setConst(m, mujoco.MjData(m))
    return {}


def _update_invweight0(model: Model) -> Model:
    """Return `model` with the inverse weights of its traced masses, in place of `mj_setConst`."""
    world = World(model)  # Its `model` is a copy for the current precision.
    body_weights, dof_weights = jit_stages(model, lambda: smooth.compute_invweight0(world.model))()
    return model._replace(body_invweight0=body_weights, dof_invweight0=dof_weights)


def _check_scalar(name: str, value: Any, predicate: Callable, requirement: str) -> None:
    """Raise unless `value` is a scalar that is traced or satisfies `predicate`."""
    if np.ndim(value):
        raise ValueError(f"{name} must be a scalar, not an array of shape {np.shape(value)}")
    validation.validate_float(name, value, predicate, requirement)
