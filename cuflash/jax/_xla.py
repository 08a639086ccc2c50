"""XLA's foreign function interface, through ctypes. It knows nothing about attention.

The structs mirror jaxlib's include/xla/ffi/api/c_api.h up to the last field that is used here.
Within a major version XLA only appends fields, and each struct begins with its own size.
"""
# mypy: allow-untyped-calls

import ctypes
import operator
import threading
from collections.abc import Callable, Generator
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, TypeAlias

import jax

_API_MAJOR = 0
_METADATA_EXTENSION = 1
_STRING_ATTRIBUTE = 4
_INSTANTIATE_STAGE = 0
_COMMAND_BUFFER_COMPATIBLE = 1
_UNKNOWN_ERROR = 2
_STATE_TYPE = b"cuflash"

# A handler, or one of XLA's functions: takes a struct and returns an XLA_FFI_Error* or null.
_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)


def _struct(name: str, /, **fields: Any) -> Any:
    """Declares XLA_FFI_<name>. Its `SIZE` is the header's STRUCT_SIZE, which has no padding."""
    struct: Any = type(f"XLA_FFI_{name}", (ctypes.Structure,), {"_fields_": list(fields.items())})
    last = getattr(struct, list(fields)[-1])
    struct.SIZE = last.offset + last.size
    return struct


def _sized(name: str, /, **fields: Any) -> Any:
    return _struct(name, struct_size=c_size_t, extension_start=c_void_p, **fields)


_ByteSpan = _struct("ByteSpan", ptr=c_void_p, len=c_size_t)
_Version = _sized("Api_Version", major_version=c_int, minor_version=c_int)
_Metadata = _struct("Metadata", struct_size=c_size_t, api_version=_Version, traits=c_uint32)
_Extension = _struct("Extension_Base", struct_size=c_size_t, type=c_int, next=c_void_p)
_MetadataExtension = _struct(
    "Metadata_Extension", extension_base=_Extension, metadata=POINTER(_Metadata)
)
_ErrorArgs = _sized("Error_Create_Args", message=c_char_p, errc=c_int)
_DestroyArgs = _sized("Error_Destroy_Args", error=c_void_p)
_StreamArgs = _sized("Stream_Get_Args", ctx=c_void_p, stream=c_void_p)
_OrdinalArgs = _sized("DeviceOrdinal_Get_Args", ctx=c_void_p, device_ordinal=c_int32)
_TypeInfo = _sized("TypeInfo", deleter=c_void_p)
_TypeArgs = _sized(
    "Type_Register_Args", name=_ByteSpan, type_id=POINTER(c_int64), type_info=POINTER(_TypeInfo)
)
_StateArgs = _sized(
    "State_Set_Args", ctx=c_void_p, stage=c_int, type_id=POINTER(c_int64), state=c_void_p
)
_Buffer = _sized("Buffer", dtype=c_int, data=c_void_p)
_Buffers = POINTER(POINTER(_Buffer))
_Spans = POINTER(POINTER(_ByteSpan))
_Api = _sized(
    "Api",
    api_version=_Version,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=_Function,
    unused_1=c_void_p,
    XLA_FFI_Error_Destroy=ctypes.CFUNCTYPE(None, c_void_p),
    unused_2=c_void_p,
    XLA_FFI_Stream_Get=_Function,
    XLA_FFI_Type_Register=_Function,
    unused_3=c_void_p,
    XLA_FFI_State_Set=_Function,
    unused_4=c_void_p * 9,
    XLA_FFI_DeviceOrdinal_Get=_Function,
)
_CallFrame = _sized(
    "CallFrame",
    api=POINTER(_Api),
    ctx=c_void_p,
    stage=c_int,
    args=_sized("Args", size=c_int64, types=c_void_p, args=_Buffers),
    rets=_sized("Rets", size=c_int64, types=c_void_p, rets=_Buffers),
    attrs=_sized("Attrs", size=c_int64, types=POINTER(c_int), names=_Spans, attrs=_Spans),
)


class Frame:
    """One invocation of a handler. It is valid until the handler returns."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self._api = frame.api[0]

    def string(self, name: bytes) -> bytes:
        attrs = self._frame.attrs
        for index in range(attrs.size):
            if attrs.types[index] == _STRING_ATTRIBUTE and _read(attrs.names[index][0]) == name:
                return _read(attrs.attrs[index][0])
        raise ValueError(f"the custom call has no string attribute {name.decode()!r}")

    def addresses(self) -> list[int]:
        """Of the operands, then the results. An empty buffer's may be 0."""
        args, rets = self._frame.args, self._frame.rets
        buffers = args.args[: args.size] + rets.rets[: rets.size]
        return [buffer[0].data or 0 for buffer in buffers]

    def stream(self) -> int:
        return self._ask(self._api.XLA_FFI_Stream_Get, _StreamArgs).stream or 0

    def device_ordinal(self) -> int:
        return int(self._ask(self._api.XLA_FFI_DeviceOrdinal_Get, _OrdinalArgs).device_ordinal)

    def belong_to_this_process(self) -> None:
        """Has the call instantiated again wherever its executable is deserialised.

        XLA does so only for a call with a state that it cannot serialise. Ours is a byte that
        nothing reads. Its deleter is C's, since an executable may outlive the interpreter.
        """
        libc = ctypes.CDLL(None)
        libc.malloc.restype = c_void_p
        name = _ByteSpan(ctypes.cast(c_char_p(_STATE_TYPE), c_void_p), len(_STATE_TYPE))
        number = ctypes.pointer(c_int64(int.from_bytes(_STATE_TYPE)))  # so that it may be repeated
        info = ctypes.pointer(_TypeInfo(_TypeInfo.SIZE, deleter=ctypes.cast(libc.free, c_void_p)))
        kind = _TypeArgs(_TypeArgs.SIZE, name=name, type_id=number, type_info=info)
        self._call(self._api.XLA_FFI_Type_Register, kind)
        state = {"stage": _INSTANTIATE_STAGE, "type_id": number, "state": libc.malloc(1)}
        self._ask(self._api.XLA_FFI_State_Set, _StateArgs, **state)

    def _ask(self, function: Any, struct: Any, **fields: Any) -> Any:
        return self._call(function, struct(struct.SIZE, ctx=self._frame.ctx, **fields))

    def _call(self, function: Any, args: Any) -> Any:
        if error := function(ctypes.byref(args)):
            destroy = _DestroyArgs(_DestroyArgs.SIZE, error=error)
            self._api.XLA_FFI_Error_Destroy(ctypes.byref(destroy))
            raise RuntimeError(f"XLA refused {type(args).__name__.removesuffix('_Args')}")
        return args


Handler: TypeAlias = Callable[[Frame], None]

_registered: list[Any] = []  # XLA holds bare pointers to these


def register(target: str, platform: str, *, capturable: bool = False, **stages: Handler) -> None:
    """Makes the custom call `target`. What a handler raises becomes an XLA error.

    XLA calls `instantiate` as it makes an executable, with no device or buffers, and `execute` as
    it runs one. It may record a `capturable` call's `execute` in a CUDA graph, and replay that
    instead. It would call `prepare` and `initialize` on every run, even then.
    """
    traits = _COMMAND_BUFFER_COMPATIBLE if capturable else 0
    functions = {name: _Function(_Entry(_Server(each, traits))) for name, each in stages.items()}
    _registered.extend(functions.values())
    capsules = {name: jax.ffi.pycapsule(function) for name, function in functions.items()}
    jax.ffi.register_ffi_target(target, capsules, platform)


class _Server:
    """Answers XLA's calls to one handler."""

    def __init__(self, handler: Handler, traits: int) -> None:
        self._handler = handler
        self._traits = traits
        self._api: Any = None  # XLA's static table of functions, known from registration on

    def serve(self) -> Generator[int | None, int, None]:
        """Is sent the address of a call frame, and yields an XLA error or None."""
        error = None
        while True:
            try:
                self._dispatch((yield error))
                while True:  # Python looks for signals at the end of a loop too
                    self._dispatch((yield None))
            except GeneratorExit:
                return
            except BaseException as exception:
                text = f"cuflash: {type(exception).__name__}: {exception}".encode(errors="replace")
                args = _ErrorArgs(_ErrorArgs.SIZE, message=text, errc=_UNKNOWN_ERROR)
                error = self._api.XLA_FFI_Error_Create(ctypes.byref(args))

    def _dispatch(self, address: int) -> None:
        frame = _CallFrame.from_address(address)
        self._api = frame.api[0]
        extension = _checked(frame).extension_start
        if extension and _Extension.from_address(extension).type == _METADATA_EXTENSION:
            self._introduce(_checked(_MetadataExtension.from_address(extension).metadata[0]))
        else:
            self._handler(Frame(frame))

    def _introduce(self, metadata: Any) -> None:
        """XLA asks for the metadata when the handler is registered, before any other call."""
        version = _checked(self._api).api_version
        if version.major_version != _API_MAJOR:
            raise RuntimeError(
                f"XLA's FFI is version {version.major_version}.{version.minor_version}, "
                f"and this cuflash needs {_API_MAJOR}.x: upgrade cuflash"
            )
        metadata.api_version = _Version(_Version.SIZE, None, _API_MAJOR, version.minor_version)
        metadata.traits = self._traits


class _Entry(threading.local):
    """What ctypes calls. No exception may leave it, or XLA would get a garbage pointer back.

    A plain function will not do: Python raises a pending KeyboardInterrupt on entering one, before
    its first `try`. So each thread has a generator that waits inside a `try`, and `__call__` leads
    to its `send` without running any Python code.
    """

    __call__: Any = property(operator.attrgetter("_send"))

    def __init__(self, server: _Server) -> None:  # runs once in each thread
        generator = server.serve()
        next(generator)
        self._send = generator.send


def _checked(struct: Any) -> Any:
    if struct.struct_size < struct.SIZE:
        raise RuntimeError(
            f"{type(struct).__name__} has {struct.struct_size} bytes, "
            f"and cuflash needs {struct.SIZE}: upgrade JAX"
        )
    return struct


def _read(span: Any) -> bytes:
    return ctypes.string_at(span.ptr, span.len)
