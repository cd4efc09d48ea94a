"""Access to the optional `mujoco` package: its import, constants, flags and names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jaxpg.core import validation

if TYPE_CHECKING:
    from mujoco import MjModel

# Copies of MuJoCo's constants without the prefix `mj`, so that jaxpg imports without MuJoCo.
JNT_FREE, JNT_SLIDE = 0, 2
GEOM_PLANE, GEOM_CAPSULE = 0, 3
INT_EULER = 0
MINVAL = 1e-15  # the minimum of any denominator
MINMU = 1e-5  # the minimum friction coefficient
MINIMP, MAXIMP = 1e-4, 0.9999  # the bounds of a constraint's impedance


def import_mujoco() -> Any:
    """Return the `mujoco` package, or raise an `ImportError` that says how to install it."""
    try:
        import mujoco
    except ImportError as error:
        raise ImportError('robots need MuJoCo: pip install "jaxpg[mujoco]"') from error
    return mujoco


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Discard MuJoCo's warnings, which it would print and log in the working directory."""
    mujoco = import_mujoco()
    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)


def find_body_id(m: "MjModel", name: str, first_id: int = 0) -> int:
    """Return the id of the body called `name`, among the ids from `first_id` (0 is the world)."""
    ids_by_name = {m.body(body_id).name: body_id for body_id in range(first_id, m.nbody)}
    ids_by_name.pop("", None)  # unnamed bodies
    return ids_by_name[validation.validate_choice("body", name, ids_by_name)]


def get_disabled_flags(m: "MjModel") -> set[str]:
    """Return the XML names of the flags in `m.opt.disableflags`."""
    return _decode_flags(import_mujoco().mjtDisableBit, m.opt.disableflags)


def get_enabled_flags(m: "MjModel") -> set[str]:
    """Return the XML names of the flags in `m.opt.enableflags`."""
    return _decode_flags(import_mujoco().mjtEnableBit, m.opt.enableflags)


def get_xml_name(member: Any) -> str:
    """Return the XML name of a `member` of a MuJoCo enum, such as "hinge" for `mjJNT_HINGE`."""
    return member.name.split("_", 1)[1].lower()


def _decode_flags(enum: Any, bitmask: int) -> set[str]:
    # A member without an underscore, such as `mjNDISABLE`, is a count and not a flag.
    flags = [member for name, member in enum.__members__.items() if "_" in name]
    return {get_xml_name(flag) for flag in flags if bitmask & flag}
