"""The handler's side of XLA's foreign function interface."""

import ctypes
import shutil
import subprocess

import jax
import pytest

from jaxpg.compiler.host import ffi, jit
from jaxpg.compiler.lowering.emitter import Emitter
from jaxpg.compiler.targets.cpu.target import VectorTarget
from tests.helpers.call_frames import Handler, get_field


def compile_static_assertions(conditions):
    source = '#include "xla/ffi/api/c_api.h"\n'
    source += "".join(f'_Static_assert({condition}, "");\n' for condition in conditions)
    command = ["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-xc", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to read the header")
def test_offsets_equal_those_of_jaxlibs_header():
    conditions = [
        f"XLA_FFI_API_MAJOR == {ffi.VERSION[0]}",
        f"XLA_FFI_API_MINOR >= {ffi.VERSION[1]}",
        f"XLA_FFI_Error_Code_INTERNAL == {ffi.INTERNAL_ERROR}",
    ]
    for name, offsets in ffi.OFFSETS.items():
        struct = f"struct XLA_FFI_{name}"
        conditions += [f"offsetof({struct}, {field}) == {k}" for field, k in offsets.items()]
        if name.endswith("Args"):
            conditions.append(f"sizeof({struct}) == {ffi.ARGS_STRUCT_BYTES}")
    process = compile_static_assertions(conditions)
    assert process.returncode == 0, process.stderr
    assert compile_static_assertions(["offsetof(struct XLA_FFI_Buffer, data) == 16"]).returncode


@pytest.mark.parametrize(("extension_type", "expected"), [(ffi.METADATA_EXTENSION, 1), (2, 0)])
def test_only_a_metadata_request_gets_the_traits(extension_type, expected):
    emitter, name = Emitter(VectorTarget(1)), "metadata_handler"
    ffi.emit_metadata_response(emitter, ffi.COMMAND_BUFFER_COMPATIBLE)
    handler = Handler(jit.compile_function(name, [ffi.format_handler(emitter.finish(), name)]))
    buffers = [ctypes.create_string_buffer(128) for _ in range(3)]
    frame, extension, metadata = map(ctypes.addressof, buffers)
    get_field(frame, "CallFrame", "extension_start").value = extension
    type_field = get_field(extension, "Metadata_Extension", "extension_base.type", ctypes.c_uint32)
    type_field.value = extension_type
    get_field(extension, "Metadata_Extension", "metadata").value = metadata
    assert handler(frame) is None
    assert get_field(metadata, "Metadata", "traits", ctypes.c_uint32).value == expected
