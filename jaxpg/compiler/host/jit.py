"""Compiles LLVM text to machine code in this process, and registers it with XLA."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax

from jaxpg.compiler.lowering.emitter import derive_symbol_name

_lock = threading.RLock()
# XLA cannot unregister a handler, so the machine code of each stays loaded. One takes tens of kB.
_loaded_modules: set[str] = set()
_registered_handlers: set[str] = set()


def register_handler(name: str, modules: Sequence[str], platform: str = "cpu") -> None:
    """Compile `modules`, and register their function `name` as an FFI target of `platform`.

    `name` must be a hash of the kernel, so that JAX's persistent cache cannot pair a program with
    another kernel. A name that is already registered is skipped.
    """
    with _lock:
        if name not in _registered_handlers:
            function = ctypes.cast(compile_function(name, modules), ctypes.CFUNCTYPE(None))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function), platform=platform)
            _registered_handlers.add(name)


def compile_function(name: str, modules: Sequence[str]) -> int:
    """Load those of `modules` that are new, in order, and return the address of function `name`."""
    with _lock:
        machine, engine = _create_engine()
        for source in modules:
            if (digest := derive_symbol_name(source)) in _loaded_modules:
                continue
            with optimize_module(import_llvm().parse_assembly(source), machine) as module:
                object_code = machine.emit_object(module)
            engine.add_object_file(import_llvm().ObjectFileRef.from_data(object_code))
            engine.finalize_object()
            _loaded_modules.add(digest)
        return engine.get_function_address(name)


def optimize_module(module: Any, machine: Any) -> Any:
    """Return `module` for `machine`, inlined, with variables in registers and without dead code."""
    llvm = import_llvm()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def import_llvm() -> Any:
    """Return llvmlite's binding. It is slow to import, so that waits for the first kernel."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def _create_engine() -> tuple[Any, Any]:
    """Return this processor's target machine, and the engine that links all loaded modules."""
    llvm = import_llvm()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    empty_module = optimize_module(llvm.parse_assembly(""), machine)
    return machine, llvm.create_mcjit_compiler(empty_module, machine)
