"""The study of softmax. It checks its results against float64, then times them beside a copy."""

import functools
from collections.abc import Iterator

import numpy as np

import cuflash
from cuflash._arrays import Array
from cuflash._cuda.device import import_cupy
from cuflash.bench._device import Row, normal, race_on_device, relative_error

_CASES = (
    ((1 << 20, 128), 1, "bfloat16"),
    ((32768, 4096), 1, "bfloat16"),
    ((16384, 4096), 1, "float32"),
    ((2048, 50257), 1, "bfloat16"),
    ((2048, 50257), 1, "float32"),
    ((1024, 131072), 1, "bfloat16"),
    ((128, 1 << 20), 1, "bfloat16"),
    ((8, 1 << 23), 1, "float32"),
    ((64, 512, 4096), 1, "bfloat16"),
    ((4096, 16384), 0, "float32"),
    ((4096, 32768), 0, "bfloat16"),
    ((4096, 16385), 0, "float32"),
)


def softmax() -> Iterator[Row]:
    for shape, axis, dtype in _CASES:
        case = f"{' x '.join(map(str, shape))} {dtype}, axis {axis}"
        x = normal(shape, dtype)
        some = tuple(slice(None if i == axis else -2, None) for i in range(x.ndim))
        exact = np.exp(x[some].get().astype(np.float64))
        exact /= exact.sum(axis, keepdims=True)
        error = relative_error(case, cuflash.softmax(x, axis)[some].get(), exact)
        rates = bandwidths(x, axis)
        yield {"case": case, **rates, "ratio": rates["cuflash"] / rates["copy"], "error": error}


def bandwidths(x: Array, axis: int = -1) -> dict[str, float]:
    """The GB/s, read and written, of softmax and of the driver's copy."""
    target = import_cupy().empty_like(x)
    calls = {
        "cuflash": functools.partial(cuflash.softmax, x, axis),
        "copy": functools.partial(target.data.copy_from_device_async, x.data, x.nbytes),
    }
    return {name: 2e-9 * x.nbytes / seconds for name, seconds in race_on_device(calls).items()}
