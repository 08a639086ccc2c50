"""Asks another array library for its current stream, through DLPack's exchange API (1.3)."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_uint32, c_void_p, py_object
from typing import Any

GPUS = (2, 13)  # kDLCUDA and kDLCUDAManaged

_MAJOR_VERSION = 1
_open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ExchangeApi(ctypes.Structure):
    """DLPackExchangeAPI."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("unused", c_void_p * 5),
        ("current_work_stream", ctypes.PYFUNCTYPE(c_int, c_int, c_int, ctypes.POINTER(c_void_p))),
    )


def current_stream(array_type: type, ordinal: int) -> int | None:
    """Where the library of such arrays now enqueues its work, or None if it does not say."""
    if (ask := _stream_function(array_type)) is None:
        return None
    stream = c_void_p()
    ask(GPUS[0], ordinal, stream)  # it reports a failure as a Python exception
    return stream.value or 0


@functools.cache
def _stream_function(array_type: type) -> Any:
    if (capsule := getattr(array_type, "__dlpack_c_exchange_api__", None)) is None:
        return None
    api = ExchangeApi.from_address(_open_capsule(capsule, b"dlpack_exchange_api"))
    return api.current_work_stream if api.major == _MAJOR_VERSION else None
