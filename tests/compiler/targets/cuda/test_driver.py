"""Loading and launching a kernel, against a mock of NVIDIA's driver."""

import ctypes
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxpg
from jaxpg.compiler import get_kernel_builder
from jaxpg.compiler.host import jit
from jaxpg.compiler.targets.cuda import driver
from tests.helpers.call_frames import Handler, get_field
from tests.helpers.gpu_emulator import NEEDS_LINUX, compile_launch, emulate_gpu
from tests.helpers.kernel_problems import KEY, make_reward_problem
from tests.helpers.ptx import lower_for_cuda

pytestmark = NEEDS_LINUX
POINTER, UINT32 = ctypes.c_void_p, ctypes.c_uint32
LaunchFunction = ctypes.CFUNCTYPE(UINT32, POINTER, *[UINT32] * 7, POINTER, POINTER, POINTER)
KERNEL_HANDLE, STREAM_HANDLE, DEVICE_HANDLE, SHARED_BYTES = 0x1234, 0x5678, 7, 99 * 1024
RUNTIME_ERRORS = ValueError, jax.errors.JaxRuntimeError


def write_output(value, pointer, *_):
    pointer[0] = value


class MockDriver:
    """Replaces the CUDA driver, and the stream that XLA has only on a GPU."""

    def __init__(self, monkeypatch):
        self.launch_status, self.has_stream = 0, True
        self.launches, self.attributes = [], []
        self._callbacks = []  # keeps them alive
        self._register_cuda_launch = driver.register_launch
        library = SimpleNamespace(
            cuInit=lambda flags: 0,
            cuDeviceGetCount=partial(write_output, 1),
            cuDeviceGet=partial(write_output, DEVICE_HANDLE),
            cuDeviceGetAttribute=partial(write_output, SHARED_BYTES),
            cuLibraryLoadData=self._load_ptx,
            cuLibraryGetKernel=self._get_kernel,
            cuKernelSetAttribute=lambda *arguments: self.attributes.append(arguments),
            cuLaunchKernel=LaunchFunction(self._launch_kernel),
        )
        monkeypatch.setattr(driver, "load_driver", lambda: library)
        for cached_function in ("get_devices", "_load_kernel"):
            monkeypatch.setattr(
                driver, cached_function, getattr(driver, cached_function).__wrapped__
            )

    def register_launch(self, launch):
        """Return the name of a CPU target that calls the real CUDA handler."""
        self._emulate_launch = LaunchFunction(compile_launch(launch, "ascending"))
        handler = Handler(jit.compile_function(self._register_cuda_launch(launch), []))
        self._callbacks.append(Handler(partial(self._call_with_stream, handler)))
        name = f"mock_{id(self)}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(self._callbacks[-1]))
        return name

    def _load_ptx(self, library, ptx, *options):
        self._ptx = ptx.decode()

    def _get_kernel(self, kernel, library, name):
        kernel[0] = KERNEL_HANDLE
        return 0 if f".entry {name.decode()}(" in self._ptx else 500

    def _launch_kernel(self, *arguments):
        self.launches.append(arguments)
        return self.launch_status or self._emulate_launch(*arguments)

    def _call_with_stream(self, handler, frame):
        """Call `handler` with a copy of XLA's API in which `Stream_Get` succeeds."""

        def get_stream(arguments):
            get_field(arguments, "Stream_Get_Args", "stream").value = STREAM_HANDLE

        if not self.has_stream or get_field(frame, "CallFrame", "extension_start").value:
            return handler(frame)
        api_field, callback = get_field(frame, "CallFrame", "api"), Handler(get_stream)
        original_api = api_field.value
        api = ctypes.create_string_buffer(ctypes.string_at(original_api, 128))
        function_field = get_field(ctypes.addressof(api), "Api", "XLA_FFI_Stream_Get")
        function_field.value = ctypes.cast(callback, POINTER).value
        api_field.value = ctypes.addressof(api)
        error = handler(frame)
        api_field.value = original_api
        return error


def test_handler_passes_the_grid_to_the_driver_and_reports_its_errors(monkeypatch):
    mock_driver = MockDriver(monkeypatch)
    matrices = np.random.default_rng(0).random((3, 40, 40), "f")
    run_single_kernel = get_kernel_builder("cuda").run_single_kernel
    square = jax.jit(jax.vmap(lambda x: run_single_kernel(lambda: x @ x)))
    with emulate_gpu(), monkeypatch.context() as patch:
        patch.setattr(driver, "register_launch", mock_driver.register_launch)
        np.testing.assert_allclose(square(matrices), matrices @ matrices, 1e-5)

    ((kernel, *sizes, shared_bytes, stream, _, extra),) = mock_driver.launches
    assert (kernel, stream, extra) == (KERNEL_HANDLE, STREAM_HANDLE, None)
    assert sizes == [3, 1, 1, 256, 1, 1] and shared_bytes >= 2 * 4 * 40 * 40
    ((attribute, limit, _, device),) = mock_driver.attributes
    assert (attribute, limit, device) == (8, shared_bytes, DEVICE_HANDLE)
    assert driver.get_max_shared_bytes() == SHARED_BYTES

    mock_driver.launch_status = 701
    with pytest.raises(RUNTIME_ERRORS, match="CUDA's error is 701"):
        jax.block_until_ready(square(matrices))
    mock_driver.has_stream = False  # On a CPU, XLA's own `Stream_Get` returns an error.
    with pytest.raises(RUNTIME_ERRORS, match="GPU"):
        jax.block_until_ready(square(matrices))
    assert len(mock_driver.launches) == 2


def test_rejected_ptx_raises_with_the_drivers_status(monkeypatch):
    MockDriver(monkeypatch)
    driver.load_driver().cuLibraryLoadData = lambda *_: 218
    problem = make_reward_problem(lambda action, _: action - 77, plan=jaxpg.CUDA)
    with pytest.raises(OSError, match="cuLibraryLoadData failed with CUDA's error 218"):
        lower_for_cuda(lambda key: problem.evaluate(key, problem.policy.init(key), 2), KEY)
