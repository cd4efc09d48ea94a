"""Loads kernels through NVIDIA's driver, and registers the handlers that launch them."""

import ctypes
import threading
from functools import cache
from typing import Any

from jaxpg.compiler.host import ffi, jit
from jaxpg.compiler.lowering.emitter import Emitter, derive_symbol_name
from jaxpg.compiler.targets.cuda.hardware import H100_SHARED_BYTES
from jaxpg.compiler.targets.cuda.launch import Launch
from jaxpg.compiler.targets.cuda.ptx import ENTRY_NAME, compile_ptx
from jaxpg.compiler.targets.cuda.target import ThreadTarget

# From cuda.h: the attributes of a device and of a kernel that limit a block's shared memory.
MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, MAX_DYNAMIC_SHARED_SIZE_BYTES = 97, 8
_lock = threading.Lock()


def register_launch(launch: Launch) -> str:
    """Register an FFI target for `launch`, and return its name.

    Without a GPU, a program that calls the target can be compiled but not run.
    """
    function_address = kernel_handle = 0
    if get_devices():
        with _lock:  # One loaded kernel serves grids of any size.
            kernel_handle = _load_kernel(
                launch._replace(scalars=(), block_count=0, scratch_bytes=0)
            )
        function_address = ctypes.cast(load_driver().cuLaunchKernel, ctypes.c_void_p).value or 0
    name = derive_symbol_name(repr(launch))  # without the addresses, which differ by process
    handler = emit_handler(name, launch, function_address, kernel_handle)
    jit.register_handler(name, [handler], platform="CUDA")
    return name


def emit_handler(name: str, launch: Launch, function_address: int, kernel_handle: int) -> str:
    """Return a module whose handler `name` calls `cuLaunchKernel`, at `function_address`."""
    emitter = Emitter(ThreadTarget())  # It runs on the host, but has only scalars.
    # It always launches the same work and never synchronises, so a CUDA graph can record it.
    ffi.emit_metadata_response(emitter, ffi.COMMAND_BUFFER_COMPATIBLE)

    # `cuLaunchKernel` takes a pointer to the value of each parameter.
    scalar_count = len(launch.scalars)
    result_count = len(launch.parameters) - launch.argument_count - scalar_count
    pointers = [
        ffi.get_buffer_field(emitter, "args", k, "data") for k in range(launch.argument_count)
    ]
    pointers += [ffi.get_buffer_field(emitter, "rets", k, "data") for k in range(result_count)]
    scalars = ", ".join(f"i64 {scalar}" for scalar in launch.scalars)
    emitter.declarations["scalars"] = (
        f"@scalars = private constant [{scalar_count} x i64] [{scalars}]"
    )
    pointers += [f"getelementptr (i64, ptr @scalars, i64 {k})" for k in range(scalar_count)]
    parameters = emitter.allocate_stack("ptr", len(pointers))
    for position, pointer in enumerate(pointers):
        slot = emitter.emit_cached(f"getelementptr ptr, ptr {parameters}, i64 {position}")
        emitter.emit(f"store ptr {pointer}, ptr {slot}")

    function, kernel = (f"inttoptr (i64 {x} to ptr)" for x in (function_address, kernel_handle))
    sizes = launch.block_count, 1, 1, launch.thread_count, 1, 1, launch.shared_bytes
    operands = [f"ptr {kernel}", *(f"i32 {size}" for size in sizes)]
    operands += [f"ptr {ffi.load_stream(emitter)}", f"ptr {parameters}", "ptr null"]
    status = emitter.emit_uncached(f"call i32 {function}({', '.join(operands)})")
    ffi.emit_status_check(emitter, status, "jaxpg's GPU kernel did not start: CUDA's error is")
    body = emitter.finish()
    return "\n".join([*body.declarations.values(), ffi.format_handler(body, name)])


def get_max_shared_bytes() -> int:
    """Return the shared memory that a block can have on every GPU here, or else on an H100."""
    sizes = (
        _query_driver("cuDeviceGetAttribute", MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device)
        for device in get_devices()
    )
    return min(sizes, default=H100_SHARED_BYTES)


@cache
def get_devices() -> list[int]:
    """Return the driver's handles of all GPUs, or none if there is no working driver."""
    try:
        _call_driver("cuInit", 0)
    except OSError:
        return []
    device_count = _query_driver("cuDeviceGetCount")
    return [_query_driver("cuDeviceGet", index) for index in range(device_count)]


@cache
def load_driver() -> Any:
    """Return the CUDA driver's shared library."""
    return ctypes.CDLL("libcuda.so.1")


@cache
def _load_kernel(launch: Launch) -> int:
    """Return the kernel's handle. A library belongs to no context, so it serves every GPU."""
    library, kernel, ptx = ctypes.c_void_p(), ctypes.c_void_p(), compile_ptx(launch).encode()
    _call_driver("cuLibraryLoadData", ctypes.pointer(library), ptx, None, None, 0, None, None, 0)
    _call_driver("cuLibraryGetKernel", ctypes.pointer(kernel), library, ENTRY_NAME.encode())
    if launch.shared_bytes:
        attribute = MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes
        for device in get_devices():
            _call_driver("cuKernelSetAttribute", *attribute, kernel, device)
    assert kernel.value
    return kernel.value


def _query_driver(name: str, *arguments: Any) -> int:
    """Return the int that the driver's function `name` writes through its first parameter."""
    result = ctypes.c_int()
    _call_driver(name, ctypes.pointer(result), *arguments)
    return result.value


def _call_driver(name: str, *arguments: Any) -> None:
    if status := getattr(load_driver(), name)(*arguments):
        raise OSError(f"{name} failed with CUDA's error {status}: use plan=jaxpg.ACCELERATOR")
