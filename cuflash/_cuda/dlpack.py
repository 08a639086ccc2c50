"""What CuPy leaves out of DLPack: another library's current stream (1.3), and its FP8 arrays."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_uint8, c_uint32, c_void_p, py_object
from typing import Any

GPUS = (2, 13)  # kDLCUDA and kDLCUDAManaged

_MAJOR_VERSION = 1
_open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # of dl_tensor.dtype.code
_UNSIGNED = 1  # kDLUInt


class AsBytes:
    """Exports an array of any 8-bit type as uint8. Only the export's description changes."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = c_uint8.from_address(_open_capsule(capsule, name) + _TYPE_CODE_OFFSETS[name])
        code.value = _UNSIGNED
        return capsule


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
