"""Emits the handler that XLA calls, for version 0.3 of its foreign function interface (FFI).

A handler takes a call frame, `%frame`, and returns null or an error. A test checks `OFFSETS`
against jaxlib's header.
"""

from typing import Literal

from jaxpg.compiler.lowering.emitter import Emitter, FunctionBody

type BufferList = Literal["args", "rets"]  # the call's arguments, or its results

VERSION = (0, 3)
METADATA_EXTENSION = 1  # XLA_FFI_Extension_Metadata
COMMAND_BUFFER_COMPATIBLE = 1  # XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE
INTERNAL_ERROR = 13  # XLA_FFI_Error_Code_INTERNAL
ARGS_STRUCT_BYTES = 32  # the size of both XLA_FFI_*_Args structs below
# The byte offset of each field, by the name of its struct without the prefix XLA_FFI_.
OFFSETS = {
    "CallFrame": {"extension_start": 8, "api": 16, "ctx": 24, "args.args": 72, "rets.rets": 112},
    "Api": {"XLA_FFI_Error_Create": 48, "XLA_FFI_Stream_Get": 80},
    "Stream_Get_Args": {"struct_size": 0, "extension_start": 8, "ctx": 16, "stream": 24},
    "Error_Create_Args": {"struct_size": 0, "extension_start": 8, "message": 16, "errc": 24},
    "Buffer": {"data": 24, "dims": 40},
    "Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "Metadata": {"api_version.major_version": 24, "api_version.minor_version": 28, "traits": 32},
}


def format_handler(body: FunctionBody, name: str) -> str:
    """Return the definition of a handler called `name`, without declarations."""
    return body.format_definition(f"define ptr @{name}(ptr %frame) nounwind", "ret ptr null")


def emit_metadata_response(emitter: Emitter, traits: int = 0) -> None:
    """Return early with `VERSION` and `traits` if XLA calls the handler to ask for metadata."""
    extension = _load_frame_field(emitter, "extension_start")
    with emitter.if_block(emitter.emit_cached(f"icmp ne ptr {extension}, null")):
        type_field = _get_field(emitter, extension, "Metadata_Extension", "extension_base.type")
        extension_type = emitter.emit_cached(f"load i32, ptr {type_field}")
        is_request = emitter.emit_cached(f"icmp eq i32 {extension_type}, {METADATA_EXTENSION}")
        with emitter.if_block(is_request):
            metadata = _load_field(emitter, extension, "Metadata_Extension", "metadata")
            for name, value in zip(OFFSETS["Metadata"], (*VERSION, traits), strict=True):
                field = _get_field(emitter, metadata, "Metadata", name)
                emitter.emit(f"store i32 {value}, ptr {field}")
            _emit_return(emitter, "null")


def get_buffer_field(emitter: Emitter, buffers: BufferList, position: int, name: str) -> str:
    """Return a pointer to the field `name`, "data" or "dims", of the buffer at `position`."""
    array = _load_frame_field(emitter, f"{buffers}.{buffers}")
    slot = emitter.emit_cached(f"getelementptr ptr, ptr {array}, i64 {position}")
    return _get_field(emitter, emitter.emit_cached(f"load ptr, ptr {slot}"), "Buffer", name)


def load_buffer_field(emitter: Emitter, buffers: BufferList, position: int, name: str) -> str:
    """Return the pointer that is stored at `get_buffer_field`."""
    field = get_buffer_field(emitter, buffers, position, name)
    return emitter.emit_cached(f"load ptr, ptr {field}")


def load_stream(emitter: Emitter) -> str:
    """Return the GPU stream of this call. If XLA has none, the handler returns XLA's error."""
    context = _load_frame_field(emitter, "ctx")
    error, struct = _call_api(emitter, "Stream_Get", ctx=f"ptr {context}", stream="ptr null")
    with emitter.if_block(emitter.emit_cached(f"icmp ne ptr {error}, null")):
        _emit_return(emitter, error)
    return _load_field(emitter, struct, "Stream_Get_Args", "stream")


def emit_status_check(emitter: Emitter, status: str, message: str) -> None:
    """Return an error with `message` and the i32 `status` from the handler, unless that is 0."""
    template, capacity = f"{message} %d", len(message) + 16
    constant = f'[{len(template) + 1} x i8] c"{template}\\00"'
    emitter.declarations["message"] = f"@message = private constant {constant}"
    emitter.declarations["snprintf"] = "declare i32 @snprintf(ptr, i64, ptr, ...)"
    with emitter.if_block(emitter.emit_cached(f"icmp ne i32 {status}, 0")):
        text = emitter.allocate_stack("i8", capacity)
        operands = f"ptr {text}, i64 {capacity}, ptr @message, i32 {status}"
        emitter.emit_uncached(f"call i32 (ptr, i64, ptr, ...) @snprintf({operands})")
        error, _ = _call_api(
            emitter, "Error_Create", message=f"ptr {text}", errc=f"i32 {INTERNAL_ERROR}"
        )
        _emit_return(emitter, error)


def _get_field(emitter: Emitter, pointer: str, struct: str, name: str) -> str:
    return emitter.emit_cached(f"getelementptr i8, ptr {pointer}, i64 {OFFSETS[struct][name]}")


def _load_field(emitter: Emitter, pointer: str, struct: str, name: str) -> str:
    return emitter.emit_cached(f"load ptr, ptr {_get_field(emitter, pointer, struct, name)}")


def _load_frame_field(emitter: Emitter, name: str) -> str:
    return _load_field(emitter, "%frame", "CallFrame", name)


def _call_api(emitter: Emitter, function: str, **fields: str) -> tuple[str, str]:
    """Call XLA's `function` on a struct with these `fields`. Return its result and the struct."""
    struct = emitter.allocate_stack("i8", ARGS_STRUCT_BYTES)
    header = {"struct_size": f"i64 {ARGS_STRUCT_BYTES}", "extension_start": "ptr null"}
    for name, operand in (header | fields).items():
        field = _get_field(emitter, struct, f"{function}_Args", name)
        emitter.emit(f"store {operand}, ptr {field}")
    pointer = _load_field(emitter, _load_frame_field(emitter, "api"), "Api", f"XLA_FFI_{function}")
    return emitter.emit_uncached(f"call ptr {pointer}(ptr {struct})"), struct


def _emit_return(emitter: Emitter, error: str) -> None:
    """Return `error`, and start an unreachable basic block for whatever is emitted next."""
    emitter.emit(f"ret ptr {error}", f"unreachable{len(emitter.lines)}:")
