"""Takes in the caller's arrays: NumPy's, CuPy's, and other GPU arrays through DLPack.

CuPy takes FP8 only as a view of bytes, so such an array is made and copied as those.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from cuflash._core.arrays import Array, Arrays, DType, Shape
from cuflash._core.formats import E4M3
from cuflash._cuda import dlpack, driver, lifetime
from cuflash._cuda.device import import_cupy


def is_cupy(value: object) -> bool:
    # Another thread may be half-way through importing it.
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def as_array(name: str, value: Any) -> Array:
    """`value` as a NumPy or CuPy array on the same memory."""
    if is_cupy(value) or isinstance(value, np.ndarray):
        return value
    kind = type(value)
    if hasattr(kind, "__dlpack_device__") and value.__dlpack_device__()[0] in dlpack.GPUS:
        cupy = import_cupy()
        with driver.on_gpu(int(value.__dlpack_device__()[1])):
            if str(getattr(value, "dtype", "")).endswith(E4M3.dtype.name):
                stored = lifetime.as_loan(cupy.from_dlpack(dlpack.AsBytes(value)), kind)
                return stored.view(E4M3.dtype)
            return lifetime.as_loan(cupy.from_dlpack(value), kind)
    hint = "; use cuflash.jax for JAX arrays" if kind.__module__.startswith("jax") else ""
    raise TypeError(
        f"{name} is of type {kind.__name__}; it must be a NumPy array, a CuPy array "
        f"or a GPU array that supports DLPack{hint}"
    )


def as_array_beside(name: str, value: Any, first_name: str, first: Array) -> Array:
    """Like `as_array`, for an argument that must lie where the call's first one does."""
    if type(value) is type(first) and (
        isinstance(first, np.ndarray) or value.data.device_id == first.data.device_id
    ):
        return value
    array = as_array(name, value)
    if gpu_of(array) != gpu_of(first):
        raise ValueError(
            f"{name} is on {_place(array)}; it must be on {_place(first)}, like {first_name}"
        )
    return array


def gpu_of(array: Array) -> int | None:
    return None if isinstance(array, np.ndarray) else array.data.device_id


def new_on_gpu(shape: Shape, dtype: DType, *placing: Any) -> Array:
    """`cupy.ndarray`, for FP8 too."""
    if dtype == E4M3.dtype:
        return import_cupy().ndarray(shape, np.uint8, *placing).view(dtype)
    return import_cupy().ndarray(shape, dtype, *placing)


def allocator(shape: Shape, dtype: DType) -> Callable[[], Array]:
    """`new_on_gpu` with its choice made ahead, for a call that is repeated."""
    new = new_on_gpu if dtype == E4M3.dtype else import_cupy().ndarray
    return functools.partial(new, shape, dtype)


def upload(array: Array, beside: Array, *, lasting: bool = False) -> Array:
    """A copy of a NumPy array on the GPU of a CuPy array. If `lasting`, any stream may read it."""
    if array.dtype == E4M3.dtype:
        return upload(array.view(np.uint8), beside, lasting=lasting).view(array.dtype)
    cupy, ordinal = import_cupy(), beside.data.device_id
    with driver.on_gpu(ordinal):
        if not (lasting or lifetime.is_capturing(stream_of(beside))):
            return cupy.asarray(array, order="C")
        # A graph would copy from the host anew at each replay, long after that memory has gone.
        with driver.beside_captures(), _upload_stream(ordinal):
            return lifetime.as_loan(cupy.asarray(array, order="C", blocking=True))


@functools.cache
def _upload_stream(ordinal: int) -> Any:
    return import_cupy().cuda.Stream(non_blocking=True)


def stream_of(array: Array) -> int:
    """The current stream of the array's GPU, or 0 on the CPU."""
    return 0 if (gpu := gpu_of(array)) is None else import_cupy().cuda.get_current_stream(gpu).ptr


def to_host(array: Array) -> Array:
    """Any library's array as NumPy's. This waits for the GPU."""
    if is_cupy(array) and array.dtype == E4M3.dtype:
        return to_host(array.view(np.uint8)).view(array.dtype)
    with on_gpu_of(array):
        return array.get() if is_cupy(array) else np.asarray(array)


def on_gpu_of(array: Array) -> contextlib.AbstractContextManager[None]:
    """Makes a CuPy array's GPU current, for CuPy's own operations on it."""
    return driver.on_gpu(array.data.device_id) if is_cupy(array) else contextlib.nullcontext()


def _place(array: Array) -> str:
    return "the CPU" if gpu_of(array) is None else f"GPU {gpu_of(array)}"


def check_writable(out: Array, inputs: Arrays, what: str = "out") -> None:
    """Refuses an `out` whose writing would change an input, or itself."""
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError(f"{what} is read-only; it must be writable")
    if out.size == 0:
        return
    if not out.flags.c_contiguous:
        reach = out.itemsize
        for stride, size in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
            if size > 1 and stride < reach:
                raise ValueError(f"{what} has strides {out.strides}; its elements must not overlap")
            reach += stride * (size - 1)
    for name, array in inputs.items():
        if _overlap(out, array):
            raise ValueError(f"{what} overlaps {name}; it must be memory of its own")


def _overlap(a: Array, b: Array) -> bool:
    if isinstance(a, np.ndarray):
        return np.shares_memory(a, b)
    first, second, pooled = a.data.mem, b.data.mem, import_cupy().cuda.memory.PooledMemory
    # The usual case, and much cheaper to see. Only the pool's own allocations cannot overlap.
    if first is not second and type(first) is type(second) is pooled:
        return False
    return np.shares_memory(_footprint(a), _footprint(b))


def _footprint(array: Array) -> Array:
    """A NumPy array over a GPU array's addresses, for NumPy's overlap solver. It is never read."""
    interface = {
        "version": 3,
        "data": (array.data.ptr or 1, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"<u{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
