"""The studies of matmul and softmax. Each checks its results against float64, then times them."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

import cuflash
from cuflash._arrays import Array
from cuflash._cuda.device import import_cupy
from cuflash._matmul_problem import LADDER, KernelName
from cuflash.bench._device import Row, normal, race, relative_error

_CHECKED_LINES = 8
_SHAPES = (
    *((n, n, n, "bfloat16") for n in (1792, 1793, 2048, 4096, 4097, 8192)),
    (16384, 50304, 768, "bfloat16"),
    (16384, 50257, 768, "bfloat16"),
    (128, 4096, 14336, "bfloat16"),
    *((n, n, n, "float32") for n in (4096, 4097)),
)
_SOFTMAXES = (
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


def shapes() -> Iterator[Row]:
    for m, n, k, dtype in _SHAPES:
        rates, errors = _multiply(m, n, k, dtype)
        yield {
            "case": f"{m} x {n} x {k} {dtype}",
            "cuflash": rates["auto"],
            "cuBLAS": rates["cuBLAS"],
            "ratio": rates["auto"] / rates["cuBLAS"],
            "error": errors["auto"],
            "cuBLAS error": errors["cuBLAS"],
        }


def ladder() -> Iterator[Row]:
    rates, _ = _multiply(4096, 4096, 4096, "bfloat16", (*LADDER, "portable", "auto"))
    for kernel, rate in rates.items():
        yield {"kernel": kernel, "TFLOP/s": rate, "of cuBLAS": rate / rates["cuBLAS"]}


def sweep() -> Iterator[Row]:
    for base in range(1024, 4352, 128):
        for size in (base, base + 1, base + 34, base + 72):
            rates, _ = _multiply(size, size, size, "bfloat16")
            yield {
                "size": size,
                "divisible by": math.gcd(size, 128),
                "cuflash": rates["auto"],
                "cuBLAS": rates["cuBLAS"],
            }


def roofline() -> Iterator[Row]:
    """The first row has the ceilings: a large copy, and cuBLAS on a large product."""
    size = 8192
    peak = _multiply(size, size, size, "bfloat16", ())[0]["cuBLAS"]
    bandwidth = _bandwidths(normal((16384, size), "float32"))["copy"]
    yield {
        "case": "ceilings",
        "FLOP/byte": 1e3 * peak / bandwidth,
        "TFLOP/s": peak,
        "GB/s": bandwidth,
    }
    for rows in (2**power for power in range(14)):
        rate = _multiply(rows, size, size, "bfloat16")[0]["auto"]
        intensity = rows * size / (size + 2 * rows)  # if each array moves once
        yield {
            "case": f"{rows} x {size} x {size}",
            "FLOP/byte": intensity,
            "TFLOP/s": rate,
            "GB/s": 1e3 * rate / intensity,
        }


def softmax() -> Iterator[Row]:
    for shape, axis, dtype in _SOFTMAXES:
        case = f"{' x '.join(map(str, shape))} {dtype}, axis {axis}"
        x = normal(shape, dtype)
        some = tuple(slice(None if i == axis else -2, None) for i in range(x.ndim))
        exact = np.exp(x[some].get().astype(np.float64))
        exact /= exact.sum(axis, keepdims=True)
        error = relative_error(case, cuflash.softmax(x, axis)[some].get(), exact)
        rates = _bandwidths(x, axis)
        yield {"case": case, **rates, "ratio": rates["cuflash"] / rates["copy"], "error": error}


def _multiply(
    m: int, n: int, k: int, dtype: str, kernels: Sequence[KernelName] = ("auto",)
) -> tuple[dict[str, float], dict[str, float]]:
    """The TFLOP/s and the relative error of each kernel, and of cuBLAS."""
    a, b = normal((m, k), dtype), normal((k, n), dtype, seed=1)
    calls = {str(name): functools.partial(cuflash.matmul, a, b, kernel=name) for name in kernels}
    calls["cuBLAS"] = functools.partial(import_cupy().matmul, a, b)
    rows, columns = (slice(None, None, -max(size // _CHECKED_LINES, 1)) for size in (m, n))
    exact = cuflash.reference.matmul(a[rows].get(), b[:, columns].get())
    errors = {
        name: relative_error(f"{name}, {m} x {n} x {k}", call()[rows, columns].get(), exact)
        for name, call in calls.items()
    }
    return {name: 2e-12 * m * n * k / seconds for name, seconds in race(calls).items()}, errors


def _bandwidths(x: Array, axis: int = -1) -> dict[str, float]:
    """The GB/s, read and written, of softmax and of the driver's copy."""
    target = import_cupy().empty_like(x)
    calls = {
        "cuflash": functools.partial(cuflash.softmax, x, axis),
        "copy": functools.partial(target.data.copy_from_device_async, x.data, x.nbytes),
    }
    return {name: 2e-9 * x.nbytes / seconds for name, seconds in race(calls).items()}
