"""Compiles a launch to PTX, the assembly language that NVIDIA's driver takes."""

from functools import cache
from typing import Any

from jaxpg.compiler.host.jit import import_llvm, optimize_module
from jaxpg.compiler.targets.cuda.launch import Launch

ENTRY_NAME = "kernel"
# The driver compiles this for any later GPU too. Volta is the oldest that JAX's CUDA 12 tests,
# and PTX 8.1 is the first version that takes more than 4 kB of parameters.
ARCHITECTURE, PTX_VERSION = "sm_70", "+ptx81"
# As on a CPU, floats below 10⁻³⁸ count as 0, which `math_functions.log` relies on.
FLUSH_DENORMALS = '"denormal-fp-math-f32"="preserve-sign,preserve-sign"'
# Without this, the assembler spills a routine's registers to fit more blocks on a multiprocessor.
ONE_BLOCK_PER_MULTIPROCESSOR = '"nvvm.minctasm"="1"'
ENTRY_POINT = """
@shared = external addrspace(3) global [0 x i8], align 16
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare void @llvm.nvvm.barrier.cta.sync.aligned.all(i32)
define private void @barrier() alwaysinline convergent {{
  call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)
  ret void
}}
define ptx_kernel void @{name}({parameters}) convergent {attributes} {{
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %thread = call range(i32 0, {thread_count}) i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %shared = addrspacecast ptr addrspace(3) @shared to ptr
  call void @thread({parameters}, i32 %block, i32 %thread, ptr %shared)
  ret void
}}"""


def compile_ptx(launch: Launch) -> str:
    """Return the PTX of `launch`, whose entry point is `ENTRY_NAME`."""
    attributes = [FLUSH_DENORMALS, f'"nvvm.maxntid"="{launch.thread_count}"']
    if launch.routines or launch.shared_bytes:
        attributes.append(ONE_BLOCK_PER_MULTIPROCESSOR)
    entry_point = ENTRY_POINT.format(
        name=ENTRY_NAME,
        parameters=", ".join(map(str, launch.parameters)),
        attributes=" ".join(attributes),
        thread_count=launch.thread_count,
    )
    llvm, machine = import_llvm(), _create_machine()
    module = llvm.parse_assembly(launch.source + entry_point)
    for routine in launch.routines:
        module.link_in(llvm.parse_assembly(routine))
    for function in module.functions:
        if not function.is_declaration and function.name != ENTRY_NAME:
            function.linkage = "private"
    with optimize_module(module, machine):
        return machine.emit_assembly(module)


@cache
def _create_machine() -> Any:
    llvm = import_llvm()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # This is XLA's division on a GPU, within 2 units in the last place. The exact one is a call.
    llvm.set_option("jaxpg", "-nvptx-prec-divf32=1")
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(ARCHITECTURE, PTX_VERSION, opt=2)
