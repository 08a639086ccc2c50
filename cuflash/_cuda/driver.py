"""The few CUDA driver calls that CuPy does not expose, or not cheaply enough."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_int, c_uint, c_uint32, c_uint64, c_void_p

from cuflash._core.plan import Kernel, TensorMap

PER_THREAD_STREAM = 2  # one handle, and another stream in each thread

# Launches and clears have none, for those cost time: their arguments are ctypes objects already.
_SIGNATURES = {
    "cuTensorMapEncodeTiled": (c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4),
    "cuTensorMapReplaceAddress": (c_void_p, c_void_p),
    "cuGetErrorName": (c_int, c_void_p),
}
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType, by item size
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by bytes
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_L2_PROMOTION_128B = 2
_RELAXED_CAPTURE = 2  # CUstreamCaptureMode
_SLEEPING_UNTIMED_EVENT = 1 | 2  # CUevent_flags
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1  # CUuserObject_flags, CUuserObjectRetain_flags
_LARGE_TENSOR_BYTES = 128 * 1024
_LARGE_TENSOR_BIT = 1 << 21


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def launch_config(kernel: Kernel, blocks: int) -> LaunchConfig:
    """All of a launch's settings but its stream."""
    attributes = []
    if kernel.cluster > 1:
        attributes.append(_LaunchAttribute(_CLUSTER_DIMENSION, (kernel.cluster, 1, 1)))
    if kernel.starts_early and int(kernel.arch.strip("sm_a")) >= 90:
        attributes.append(_LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
    return LaunchConfig(
        grid=(blocks, 1, 1),
        block=(kernel.threads, 1, 1),
        shared_bytes=kernel.shared_bytes,
        attributes=(_LaunchAttribute * len(attributes))(*attributes),
        attribute_count=len(attributes),
    )


@functools.cache
def library() -> ctypes.CDLL:
    """The driver; raises OSError where there is none."""
    driver = ctypes.CDLL("libcuda.so.1")
    for name, arguments in _SIGNATURES.items():
        getattr(driver, name).argtypes = arguments
    return driver


def check(status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        library().cuGetErrorName(status, ctypes.byref(name))
        raise RuntimeError(
            f"the CUDA driver returned {(name.value or b'an error').decode()} ({status})"
        )


def call(function: str, *arguments: object) -> None:
    check(getattr(library(), function)(*arguments))


@functools.cache
def primary_context(ordinal: int) -> int:
    """The context that CuPy and XLA use on a GPU."""
    device, context = c_int(), c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context.value or 0


@contextlib.contextmanager
def on_gpu(ordinal: int) -> Iterator[None]:
    """Makes a GPU current. `cupy.cuda.Device` would leave a new thread on GPU 0, and open it."""
    call("cuCtxPushCurrent_v2", c_void_p(primary_context(ordinal)))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(c_void_p()))


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Lets this thread allocate, load and wait without spoiling a graph that is being captured."""
    mode = ctypes.byref(c_int(_RELAXED_CAPTURE))
    call("cuThreadExchangeStreamCaptureMode", mode)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)


def capture_of(stream: int) -> tuple[int, c_void_p]:
    """The number of the capture that a stream is in, and its graph."""
    status, number, graph = c_int(), c_uint64(), c_void_p()
    results = map(ctypes.byref, (status, number, graph))
    call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *results, None, None)
    return number.value, graph


def call_at_destruction(graph: c_void_p, function: object, argument: object) -> None:
    """Has a C function called once the graph and its copies are destroyed and have finished."""
    token = c_void_p()
    call("cuUserObjectCreate", ctypes.byref(token), argument, function, 1, _NO_DESTRUCTOR_SYNC)
    call("cuGraphRetainUserObject", graph, token, 1, _MOVE_REFERENCE)


def record_event(stream: int) -> c_void_p:
    event = c_void_p()
    call("cuEventCreate", ctypes.byref(event), _SLEEPING_UNTIMED_EVENT)
    call("cuEventRecord", event, c_void_p(stream))
    return event


def encode_tensor_map(target: int, tensor: TensorMap, address: int) -> None:
    """Writes the descriptor of `tensor`, whose first element is at `address`, to `target`."""
    rank = len(tensor.shape)
    call(
        "cuTensorMapEncodeTiled",
        target,
        _UNSIGNED_TYPES[tensor.itemsize],
        rank,
        address,
        (c_uint64 * rank)(*tensor.shape),
        (c_uint64 * (rank - 1))(*tensor.strides),
        (c_uint32 * rank)(*tensor.box),
        (c_uint32 * rank)(*[1] * rank),
        0,  # no interleaving
        _SWIZZLES[tensor.swizzle_bytes],
        _L2_PROMOTION_128B,
        0,  # zeros outside the tensor
    )
    # Drivers up to CUDA 13.1 can mark a small tensor with overlapping axes as large, which lets
    # the hardware fault beyond its end. CUTLASS and Triton clear the same bit.
    if tensor.extent < _LARGE_TENSOR_BYTES:
        c_uint64.from_address(target + 8).value &= ~_LARGE_TENSOR_BIT
