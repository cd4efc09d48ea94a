"""The check that rejects, by name, each MuJoCo feature that the engine does not simulate."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxpg.physics import mujoco_api

if TYPE_CHECKING:
    from mujoco import MjModel

# Each feature's description, and the field of `MjModel` that is nonzero if a model uses it.
UNSUPPORTED_FIELDS = {
    "equality constraints": "neq",
    "explicit contact pairs": "npair",
    "flexes": "nflex",
    "mocap bodies": "nmocap",
    "plugins": "nplugin",
    "gravity compensation (gravcomp)": "body_gravcomp",
    "joint frictionloss": "dof_frictionloss",
    "polynomial joint damping": "dof_dampingpoly",
    "polynomial joint stiffness": "jnt_stiffnesspoly",
    "plastic springs (springyield)": "nplastic",
    "a joint's actuatorfrcrange": "jnt_actfrclimited",
    "the ellipsoid fluid model (fluidshape)": "geom_fluid",
    "adhesion": "geom_adhesion",
    "surface velocity (surfacevel)": "geom_surfacevel",
    "tendon limits": "tendon_limited",
    "tendon stiffness": "tendon_stiffness",
    "polynomial tendon stiffness": "tendon_stiffnesspoly",
    "tendon damping": "tendon_damping",
    "polynomial tendon damping": "tendon_dampingpoly",
    "tendon frictionloss": "tendon_frictionloss",
    "tendon armature": "tendon_armature",
    "tendon capstans": "ncap",
    "actuators with dynamics (dyntype)": "actuator_dyntype",
    "actuators that are not motors (gaintype)": "actuator_gaintype",
    "position, velocity and other servo actuators (biastype)": "actuator_biastype",
    "actuator delay": "actuator_delay",
    "actuator damping": "actuator_damping",
    "polynomial actuator damping": "actuator_dampingpoly",
    "actuator armature": "actuator_armature",
}
# The same for the fields of `MjModel.opt`.
UNSUPPORTED_OPTIONS = {
    "the elliptic friction cone": "cone",
    "the noslip solver": "noslip_iterations",
    "wind": "wind",
    "disabled actuator groups": "disableactuator",
    "a fricmix other than max": "fricmix",
    "a solmix other than average": "solmix",
}
# These flags are simulated, or do not affect a step whose solver has converged.
SUPPORTED_DISABLE_FLAGS = {
    *("constraint", "limit", "contact", "gravity", "filterparent", "eulerdamp"),
    *("equality", "frictionloss", "warmstart", "sensor", "midphase", "autoreset", "island"),
    *("nativeccd", "multiccd"),
}
SUPPORTED_ENABLE_FLAGS = {"energy", "fwdinv", "invdiscrete"}
SUPPORTED_INTEGRATORS = ("euler", "rk4")
SUPPORTED_JOINTS = ("free", "hinge", "slide")
SUPPORTED_TRANSMISSIONS = ("joint",)
SUPPORTED_GEOMS = ("plane", "sphere", "capsule")
MAX_CONDIM = 3


def check_supported(m: "MjModel", geom_ids: np.ndarray) -> None:
    """Raise a `ValueError` that lists each feature of `m` that the engine does not simulate.

    Args:
        m: The model.
        geom_ids: `[npair, 2]`, the pairs of geoms that can collide. Other geoms may have any type.
    """
    features = dict.fromkeys(_find_unsupported_features(m, geom_ids))  # an ordered set
    if features:
        raise ValueError(
            f"jaxpg.physics does not simulate {'; '.join(features)}. Change the model, or use MJX, "
            "as docs/robots.md shows"
        )


def _find_unsupported_features(m: "MjModel", geom_ids: np.ndarray) -> Iterator[str]:
    """Yield a description of each unsupported feature of `m`, possibly more than once."""
    mujoco = mujoco_api.import_mujoco()
    for owner, fields in ((m, UNSUPPORTED_FIELDS), (m.opt, UNSUPPORTED_OPTIONS)):
        yield from (feature for feature, field in fields.items() if np.any(getattr(owner, field)))
    for flag in sorted(mujoco_api.get_disabled_flags(m) - SUPPORTED_DISABLE_FLAGS):
        yield f"the flag {flag} disabled"
    for flag in sorted(mujoco_api.get_enabled_flags(m) - SUPPORTED_ENABLE_FLAGS):
        yield f"the flag {flag}"
    colliding_ids = np.unique(geom_ids)
    for template, enum, values, supported_names in (
        ("the {} integrator", mujoco.mjtIntegrator, [m.opt.integrator], SUPPORTED_INTEGRATORS),
        ("{} joints", mujoco.mjtJoint, m.jnt_type, SUPPORTED_JOINTS),
        (
            "actuators on a {} transmission",
            mujoco.mjtTrn,
            m.actuator_trntype,
            SUPPORTED_TRANSMISSIONS,
        ),
        ("contacts of {} geoms", mujoco.mjtGeom, m.geom_type[colliding_ids], SUPPORTED_GEOMS),
    ):
        names = (mujoco_api.get_xml_name(enum(value)) for value in values)
        yield from (template.format(name) for name in names if name not in supported_names)
    for condim in np.unique(m.geom_condim[colliding_ids]):
        if condim > MAX_CONDIM:
            yield f"torsional or rolling friction (condim {condim})"
    if (m.geom_gap[geom_ids].sum(1) < 0).any():
        yield "a negative contact gap"
    if not m.nv:
        yield "a model without joints"
