"""An emulator that runs the LLVM text of a GPU kernel on a CPU.

Each thread of a block is a coroutine that runs up to its next barrier, so a missing barrier changes
the result for some order of the threads. Shared memory starts as NaN.
"""

import sys
import threading
from contextlib import contextmanager
from unittest import mock

import pytest

from jaxpg.compiler.host import ffi, jit
from jaxpg.compiler.lowering.emitter import derive_symbol_name
from jaxpg.compiler.primitive import register_kernel_lowering
from jaxpg.compiler.targets.cuda import driver
from jaxpg.compiler.targets.cuda.hardware import H100_SHARED_BYTES

NEEDS_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="uses glibc's ucontext and ptxas")
# The stride between the indices of consecutively scheduled threads.
THREAD_ORDERS = {"ascending": 1, "descending": -1, "scattered": 37}
THREAD_BYTES, CONTEXT_BYTES = 2**18, 2**13  # a ucontext_t, and then a stack
# The arguments are those of cuLaunchKernel. A ucontext_t has its successor at byte 8, its stack's
# address at 16 and its stack's size at 32.
SCHEDULER = """
@lock = private global [64 x i8] zeroinitializer, align 16
@scheduler = private global [{context_bytes} x i8] zeroinitializer, align 16
@shared_memory = private global [{shared_bytes} x i8] zeroinitializer, align 16
@launch_parameters = private global ptr null
@current_context = private global ptr null
@block_index = private global i32 0
@thread_index = private global i32 0
@is_waiting = private global i1 false
declare i32 @getcontext(ptr)
declare void @makecontext(ptr, ptr, i32, ...)
declare i32 @swapcontext(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @memset(ptr, i32, i64)

define private void @barrier() noinline {{
  store i1 true, ptr @is_waiting
  %context = load ptr, ptr @current_context
  call i32 @swapcontext(ptr %context, ptr @scheduler)
  ret void
}}

define private void @start_thread() {{
  %parameters = load ptr, ptr @launch_parameters
  %block = load i32, ptr @block_index
  %thread = load i32, ptr @thread_index
  {loads}
  call void @thread({operands}, i32 %block, i32 %thread, ptr @shared_memory)
  ret void
}}

define i32 @{name}(ptr, i32 %blocks, i32, i32, i32 %threads, i32, i32, i32 %bytes, ptr, ptr %parameters, ptr) {{
entry:
  call i32 @pthread_mutex_lock(ptr @lock)
  store ptr %parameters, ptr @launch_parameters
  %memory = call ptr @malloc(i64 {memory_bytes})
  br label %next_block
next_block:
  %block = phi i32 [0, %entry], [%next_block_index, %block_done]
  store i32 %block, ptr @block_index
  call ptr @memset(ptr @shared_memory, i32 255, i64 {shared_bytes})
  br label %next_round
next_round:
  %is_first = phi i1 [true, %next_block], [false, %round_done]
  store i1 false, ptr @is_waiting
  br label %next_thread
next_thread:
  %count = phi i32 [1, %next_round], [%next_count, %resume]
  %product = mul i32 %count, {stride}
  %shifted = add i32 %product, {offset}
  %thread = urem i32 %shifted, %threads
  %context = getelementptr [{thread_bytes} x i8], ptr %memory, i32 %thread
  store i32 %thread, ptr @thread_index
  store ptr %context, ptr @current_context
  br i1 %is_first, label %create, label %resume
create:
  call i32 @getcontext(ptr %context)
  %successor = getelementptr i8, ptr %context, i64 8
  %stack_address = getelementptr i8, ptr %context, i64 16
  %stack_size = getelementptr i8, ptr %context, i64 32
  %stack = getelementptr i8, ptr %context, i64 {context_bytes}
  store ptr @scheduler, ptr %successor
  store ptr %stack, ptr %stack_address
  store i64 {stack_bytes}, ptr %stack_size
  call void (ptr, ptr, i32, ...) @makecontext(ptr %context, ptr @start_thread, i32 0)
  br label %resume
resume:
  call i32 @swapcontext(ptr @scheduler, ptr %context)
  %next_count = add i32 %count, 1
  %has_threads = icmp ult i32 %count, %threads
  br i1 %has_threads, label %next_thread, label %round_done
round_done:
  %is_waiting = load i1, ptr @is_waiting
  br i1 %is_waiting, label %next_round, label %block_done
block_done:
  %next_block_index = add i32 %block, 1
  %has_blocks = icmp ult i32 %next_block_index, %blocks
  br i1 %has_blocks, label %next_block, label %done
done:
  call void @free(ptr %memory)
  call i32 @pthread_mutex_unlock(ptr @lock)
  ret i32 0
}}"""  # noqa: E501


def compile_launch(launch, thread_order):
    """Return the address of a function like cuLaunchKernel that emulates `launch`."""
    name, loads, operands = derive_symbol_name(repr((launch, thread_order))) + "_launch", [], []
    for index, parameter in enumerate(launch.parameters):
        loads += [
            f"%slot{index} = getelementptr ptr, ptr %parameters, i64 {index}",
            f"%address{index} = load ptr, ptr %slot{index}",
            f"%value{index} = load {parameter.type}, ptr %address{index}",
        ]
        operands.append(f"{parameter.type} %value{index}")
    stride = THREAD_ORDERS[thread_order] % launch.thread_count
    scheduler = SCHEDULER.format(
        name=name,
        loads="\n".join(loads),
        operands=", ".join(operands),
        stride=stride,
        offset=launch.thread_count - 1 if stride == 1 else 0,
        shared_bytes=launch.shared_bytes,
        context_bytes=CONTEXT_BYTES,
        thread_bytes=THREAD_BYTES,
        stack_bytes=THREAD_BYTES - CONTEXT_BYTES,
        memory_bytes=launch.thread_count * THREAD_BYTES,
    )
    return jit.compile_function(name, [*launch.routines, launch.source + scheduler])


@contextmanager
def emulate_gpu(thread_order="scattered", max_shared_bytes=H100_SHARED_BYTES):
    """Lower GPU kernels to the emulator, and yield the list of their launches."""
    launches = []
    patch_lock = threading.Lock()  # `run` lowers its programs in several threads.

    def register_launch(launch):
        launches.append(launch)
        name = derive_symbol_name(repr((launch, thread_order)))
        with patch_lock, mock.patch.object(ffi, "load_stream", lambda _: "null"):
            handler = driver.emit_handler(name, launch, compile_launch(launch, thread_order), 0)
        jit.register_handler(name, [handler])
        return name

    register_kernel_lowering("cpu", emulated_platforms=["cuda"])
    try:
        with (
            mock.patch.object(driver, "register_launch", register_launch),
            mock.patch.object(driver, "get_max_shared_bytes", lambda: max_shared_bytes),
        ):
            yield launches
    finally:
        register_kernel_lowering("cpu")
