"""Compiles JAX functions to native kernels for CPUs and NVIDIA GPUs. See docs/kernel.md."""

from jaxpg.compiler.builder import KernelBuilder
from jaxpg.compiler.errors import UnsupportedError
from jaxpg.compiler.primitive import register_kernel_lowering
from jaxpg.compiler.standalone import register_sparse_lowering
from jaxpg.compiler.targets.cpu.builder import CpuKernelBuilder
from jaxpg.compiler.targets.cuda.builder import CudaKernelBuilder

__all__ = ["KernelBuilder", "UnsupportedError", "get_kernel_builder"]

# By the name of JAX's lowering platform.
_BUILDERS: dict[str, KernelBuilder] = {"cpu": CpuKernelBuilder(), "cuda": CudaKernelBuilder()}


def get_kernel_builder(platform: str) -> KernelBuilder:
    """Return the builder of the kernels for `platform`, which is "cpu" or "cuda"."""
    return _BUILDERS[platform]


for _platform, _builder in _BUILDERS.items():
    register_kernel_lowering(_platform)
    register_sparse_lowering(_platform, _builder)
