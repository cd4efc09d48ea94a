"""Access to the structs of XLA's foreign function interface from Python."""

import ctypes

from jaxpg.compiler.host import ffi

Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


def get_field(address, struct, name, field_type=ctypes.c_void_p):
    """Return the field `name` of the `struct` at `address`, whose `value` can be assigned."""
    return field_type.from_address(address + ffi.OFFSETS[struct][name])
