"""The pairs of geoms that can collide, and their contact parameters, found at load time."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxpg.physics.mujoco_api import get_disabled_flags
from jaxpg.physics.solver_parameters import SolverParameters

if TYPE_CHECKING:
    from mujoco import MjModel


class GeomPairs(NamedTuple):
    """The contact parameters of N pairs of geoms (`[N]`), or of one pair (scalars)."""

    geom1: Any  # a geom id; the contact normal points from `geom1` to `geom2`
    geom2: Any
    margin: Any  # the distance below which the contact is a constraint, in m
    has_friction: Any  # whether `condim` is 3 and not 1
    friction: Any  # the coefficient of sliding friction
    solver_parameters: SolverParameters

    @classmethod
    def from_geom_ids(cls, m: "MjModel", geom_ids: np.ndarray) -> "GeomPairs":
        """Mix the parameters of each pair in `geom_ids` `[N, 2]`, as `mj_contactParam` does."""
        # A geom of higher priority supplies the parameters of both sides.
        priority = m.geom_priority[geom_ids]
        source_ids = np.where(priority < priority[:, ::-1], geom_ids[:, ::-1], geom_ids)
        solrefs = m.geom_solref[source_ids]  # [N, 2 geoms, 2]
        is_standard_format = (solrefs[..., :1] > 0).all(1)
        solref = np.where(is_standard_format, solrefs.mean(1), solrefs.min(1))
        solimp = m.geom_solimp[source_ids].mean(1)
        return cls(
            geom1=geom_ids[:, 0],
            geom2=geom_ids[:, 1],
            margin=m.geom_margin[geom_ids].sum(1),
            has_friction=m.geom_condim[source_ids].max(1) > 1,
            friction=m.geom_friction[source_ids, 0].max(1),
            solver_parameters=SolverParameters.from_solref_and_solimp(
                solref, solimp, m.opt.timestep
            ),
        )


def find_geom_pairs(m: "MjModel") -> np.ndarray:
    """Return the `[N, 2]` geom ids that pass MuJoCo's filters, with the lower `geom_type` first."""
    disabled_flags = get_disabled_flags(m)
    sorted_ids = np.argsort(m.geom_type, kind="stable")
    sorted_ids = sorted_ids[(m.geom_contype | m.geom_conaffinity)[sorted_ids] > 0]
    geom_ids = sorted_ids[np.stack(np.triu_indices(len(sorted_ids), 1), 1)]
    if disabled_flags & {"contact", "constraint"}:
        return geom_ids[:0]

    body_ids = m.geom_bodyid[geom_ids]
    weld_ids = m.body_weldid[body_ids]
    parent_weld_ids = m.body_weldid[m.body_parentid[weld_ids]]
    is_compatible = (m.geom_contype[geom_ids] & m.geom_conaffinity[geom_ids[:, ::-1]]).any(1)
    is_welded = weld_ids[:, 0] == weld_ids[:, 1]
    signatures = (body_ids.min(1) << 16) + body_ids.max(1)
    can_collide = is_compatible & ~is_welded & ~np.isin(signatures, m.exclude_signature)
    if "filterparent" not in disabled_flags:
        # The world, whose id is 0, does not count as a parent.
        is_parent_and_child = weld_ids.all(1) & (parent_weld_ids == weld_ids[:, ::-1]).any(1)
        can_collide &= ~is_parent_and_child
    return geom_ids[can_collide]
