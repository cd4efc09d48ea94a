"""The geometry of a contact between two geoms: the narrow phase of `mj_collision`.

A sphere is a capsule of length 0. A *coordinate* is a signed distance along a capsule's axis from
its centre. All lengths are in m, and all vectors in the world's axes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core.types import Array
from jaxpg.physics import spatial
from jaxpg.physics.mujoco_api import MINVAL

# MuJoCo's bound on the squared sine of the angle between two parallel capsules.
PARALLEL_TOLERANCE = 1e-8


class Geom(NamedTuple):
    """A capsule, sphere or plane. With a leading axis, several of them."""

    body_id: Any
    center: Any  # [3]
    axis: Any  # [3], the geom's z axis, which for a plane is its normal
    half_length: Any  # 0 unless the geom is a capsule
    radius: Any


class Contact(NamedTuple):
    """The geometry of one contact, as in `mjContact`."""

    dist: Array  # between the surfaces, negative if they penetrate
    pos: Array  # [3], midway between the surfaces
    normal: Array  # [3], from the first geom to the second
    tangent_hint: Array  # [3], whose projection on the contact plane is the first tangent

    @property
    def frame(self) -> Array:
        """`[3, 3]`: the rows are the normal and two tangents, as from `mju_makeFrame`."""
        cross_normal = spatial.skew(self.normal)
        second_tangent = _normalize_first_nonzero(
            cross_normal @ self.tangent_hint, cross_normal[:, 0], cross_normal[:, 1]
        )
        return jnp.stack([self.normal, -cross_normal @ second_tangent, second_tangent])

    @property
    def jacobian(self) -> Array:
        """`[3, 6]`: maps a spatial motion to the linear motion of `pos`, in the contact frame."""
        return self.frame @ spatial.make_point_jacobian(self.pos)


def collide_plane_capsule(plane: Geom, capsule: Geom, origin_offset: Array, end: Array) -> Contact:
    """Return the contact of `plane` and one end of `capsule`, at any distance.

    Args:
        plane: The plane, relative to its tree origin.
        capsule: The capsule or sphere, relative to its tree origin, as is the result.
        origin_offset: `[3]`, the capsule's tree origin relative to the plane's.
        end: 1 or −1 for the ends of a capsule, and 0 for a sphere.
    """
    normal = plane.axis
    end_center = capsule.center + end * capsule.half_length * capsule.axis
    dist = (origin_offset - plane.center) @ normal + end_center @ normal - capsule.radius
    pos = end_center - normal * (capsule.radius + dist / 2)
    tangent_hint = jnp.where(end == 0, _get_default_tangent_hint(normal), capsule.axis)
    return Contact(dist, pos, normal, tangent_hint)


def is_within_margin(capsule1: Geom, capsule2: Geom, margin: Array) -> Array:
    """Return whether the distance between the surfaces of two capsules is at most `margin`."""
    coordinates = _find_closest_coordinates(capsule1, capsule2)
    separation = _compute_separation(capsule1, capsule2, *coordinates)
    return separation @ separation <= (capsule1.radius + capsule2.radius + margin) ** 2


def collide_capsules(capsule1: Geom, capsule2: Geom, is_second: Array) -> tuple[Contact, Array]:
    """Return a contact of two capsules, and whether they have a further contact.

    Only parallel capsules have two, one at each end of their overlap. `is_second` selects which.
    """
    axes_cross = spatial.skew(capsule1.axis) @ capsule2.axis
    has_no_sphere = capsule1.half_length * capsule2.half_length > 0
    is_parallel = has_no_sphere & (axes_cross @ axes_cross < PARALLEL_TOLERANCE)
    end2 = jnp.where(is_second, capsule2.half_length, -capsule2.half_length)
    overlap_end1 = _project_onto_segment(capsule1, capsule2, end2)
    closest1, closest2 = _find_closest_coordinates(capsule1, capsule2)
    coordinate1 = jnp.where(is_parallel, overlap_end1, closest1)
    overlap_end2 = _project_onto_segment(capsule2, capsule1, overlap_end1)
    coordinate2 = jnp.where(is_parallel, overlap_end2, closest2)

    separation = _compute_separation(capsule1, capsule2, coordinate1, coordinate2)
    dist = spatial.norm(separation) - capsule1.radius - capsule2.radius
    normal = _normalize_first_nonzero(separation, axes_cross, np.eye(3)[0])
    pos = capsule1.center + coordinate1 * capsule1.axis + normal * (capsule1.radius + dist / 2)
    contact = Contact(dist, pos, normal, _get_default_tangent_hint(normal))
    return contact, is_parallel & ~is_second


def _find_closest_coordinates(capsule1: Geom, capsule2: Geom) -> tuple[Array, Array]:
    """Return the coordinates at which the segments of two capsules are closest."""
    offset, cosine = capsule2.center - capsule1.center, capsule1.axis @ capsule2.axis
    numerator = offset @ capsule1.axis - cosine * (offset @ capsule2.axis)
    unbounded1 = numerator / jnp.maximum(1 - cosine**2, MINVAL)  # for two infinite lines
    clamped1 = jax.lax.clamp(-capsule1.half_length, unbounded1, capsule1.half_length)
    coordinate2 = _project_onto_segment(capsule2, capsule1, clamped1)
    return _project_onto_segment(capsule1, capsule2, coordinate2), coordinate2


def _project_onto_segment(target: Geom, source: Geom, source_coordinate: Array) -> Array:
    """Return the coordinate on `target` that is closest to `source_coordinate` on `source`."""
    center_coordinate = (source.center - target.center) @ target.axis
    coordinate = center_coordinate + source_coordinate * (target.axis @ source.axis)
    return jax.lax.clamp(-target.half_length, coordinate, target.half_length)


def _compute_separation(
    capsule1: Geom, capsule2: Geom, coordinate1: Array, coordinate2: Array
) -> Array:
    """Return the vector from `coordinate1` on `capsule1` to `coordinate2` on `capsule2`."""
    offset = capsule2.center - capsule1.center
    return offset + coordinate2 * capsule2.axis - coordinate1 * capsule1.axis


def _normalize_first_nonzero(*vectors: Any) -> Array:
    """Normalise the first of `vectors` that exceeds rounding error, or else the last."""
    min_squared_norm = (8 * jnp.finfo(vectors[0].dtype).eps) ** 2
    selected = vectors[-1]
    for vector in reversed(vectors[:-1]):
        selected = jnp.where(vector @ vector > min_squared_norm, vector, selected)
    return spatial.normalize(selected)


def _get_default_tangent_hint(normal: Array) -> Array:
    """Return the y or z axis, which `mju_makeFrame` uses if the geoms define no tangent."""
    return jnp.where(jnp.abs(normal[1]) < 0.5, np.eye(3)[1], np.eye(3)[2])
