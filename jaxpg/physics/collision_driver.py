"""The contacts of all pairs of geoms: `mj_collision`.

Each pair with a plane always has a contact, at any distance. Pairs of capsules are numerous and
rarely collide, so a loop visits only those within their margin.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.compiler.sparse import map_sparse
from jaxpg.core.types import Array
from jaxpg.physics import collision_primitive, spatial
from jaxpg.physics.collision_primitive import Contact, Geom
from jaxpg.physics.geom_pairs import GeomPairs
from jaxpg.physics.kinematics import BodyPoses
from jaxpg.physics.model import Model
from jaxpg.physics.mujoco_api import GEOM_CAPSULE


class CapsuleContact(NamedTuple):
    """One contact between two capsules or spheres."""

    pair: GeomPairs  # with scalar fields
    geometry: Contact  # relative to the common origin: see `BodyPoses.origin_offset`
    body1: Array  # the id of the body of `pair.geom1`
    body2: Array


class ContactCandidates(NamedTuple):
    """The pairs of `Model.capsule_pairs` that are within their margin, as a linked list."""

    pairs: GeomPairs  # all npair pairs
    geoms: Geom  # all ngeom geoms, relative to the common origin
    next_index: Array  # [npair + 1]: element i is the first candidate from pair i on, or npair

    def sum_over_contacts[T](self, compute_term: Callable[[CapsuleContact], T], initial: T) -> T:
        """Return `initial` plus `compute_term(contact)`, a pytree, for each contact."""
        pair_count = len(self.next_index) - 1

        def add_contact(carry: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
            index, is_second, total = carry
            pair = _index_tree(self.pairs, index)
            geom1, geom2 = _index_tree(self.geoms, pair.geom1), _index_tree(self.geoms, pair.geom2)
            geometry, has_second = collision_primitive.collide_capsules(geom1, geom2, is_second)
            term = compute_term(CapsuleContact(pair, geometry, geom1.body_id, geom2.body_id))
            total = jax.tree.map(jnp.add, total, term)
            index = jnp.where(has_second, index, _index_tree(self.next_index, index + 1))
            return index, has_second, total

        carry = self.next_index[0], jnp.bool(False), initial
        _, _, total = jax.lax.while_loop(lambda carry: carry[0] < pair_count, add_contact, carry)
        return total


def find_contact_candidates(model: Model, poses: BodyPoses) -> ContactCandidates | None:
    """Test each of `model.capsule_pairs` against its margin. Return None if there are no pairs."""
    pairs, pair_count = model.capsule_pairs, len(model.capsule_pairs.geom1)
    if not pair_count:
        return None
    geoms = _compute_geom_poses(model, poses)
    geoms = geoms._replace(center=geoms.center + poses.origin_offset[geoms.body_id])
    is_candidate = map_sparse(collision_primitive.is_within_margin)(
        _index_tree(geoms, pairs.geom1), _index_tree(geoms, pairs.geom2), pairs.margin
    )
    indices = np.arange(pair_count + 1, dtype=np.int32)
    candidate_indices = jnp.where(jnp.append(is_candidate, True), indices, pair_count)
    pairs, geoms = jax.tree.map(jnp.asarray, (pairs, geoms))  # for traced indices
    return ContactCandidates(pairs, geoms, jax.lax.cummin(candidate_indices, reverse=True))


def compute_plane_contacts(model: Model, poses: BodyPoses) -> Contact:
    """Return a contact for each of `model.plane_pairs`, relative to the tree origin of `geom2`."""
    geoms = _compute_geom_poses(model, poses)
    planes = _index_tree(geoms, model.plane_pairs.geom1)
    capsules = _index_tree(geoms, model.plane_pairs.geom2)
    origin_offsets = poses.origin[capsules.body_id] - poses.origin[planes.body_id]
    return map_sparse(collision_primitive.collide_plane_capsule)(
        planes, capsules, origin_offsets, model.plane_pair_ends
    )


def _compute_geom_poses(model: Model, poses: BodyPoses) -> Geom:
    """Return all geoms, relative to their tree origins: `geom_xpos` and the z of `geom_xmat`."""
    m = model.mj_model
    local_axes = spatial.make_constant_rotations(m.geom_quat)[:, :, 2]
    axes = jnp.matvec(poses.xmat[m.geom_bodyid], local_axes)
    centers = poses.transform_points(m.geom_bodyid, m.geom_pos)
    half_lengths = m.geom_size[:, 1] * (m.geom_type == GEOM_CAPSULE)
    return Geom(m.geom_bodyid, centers, axes, half_lengths, m.geom_size[:, 0])


def _index_tree[T](tree: T, index: Any) -> T:
    """Index the leading axis of each leaf with a constant array, or with a traced scalar ≥ 0."""
    if isinstance(index, np.ndarray):
        return jax.tree.map(lambda leaf: leaf[index], tree)
    get_row = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda leaf: get_row(leaf, index), tree)
