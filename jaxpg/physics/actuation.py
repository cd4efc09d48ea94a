"""The force of the motors: `mj_transmission` and `mj_fwdActuation`."""

import jax.numpy as jnp
import numpy as np

from jaxpg.core.types import Array
from jaxpg.physics.model import Model


def compute_actuator_force(model: Model, ctrl: Array) -> Array:
    """Return `qfrc_actuator` `[nv]` for `ctrl` `[nu]`, in N or N·m."""
    m = model.mj_model
    actuator_moment = np.zeros((m.nu, m.nv))
    for actuator_id, joint_id in enumerate(m.actuator_trnid[:, 0]):
        dof_ids = np.flatnonzero(m.dof_jntid == joint_id)
        actuator_moment[actuator_id, dof_ids] = m.actuator_gear[actuator_id, : len(dof_ids)]
    ctrl = _clip_limited(ctrl, m.actuator_ctrllimited, m.actuator_ctrlrange)
    force = m.actuator_gainprm[:, 0] * ctrl
    return _clip_limited(force, m.actuator_forcelimited, m.actuator_forcerange) @ actuator_moment


def _clip_limited(values: Array, is_limited: np.ndarray, ranges: np.ndarray) -> Array:
    """Clip `values` `[nu]` to `ranges` `[nu, 2]` where `is_limited`."""
    return jnp.where(is_limited, jnp.clip(values, *ranges.T), values)
