"""The studies of matmul. Each checks its results against float64, then times them."""

import functools
import math
from collections.abc import Iterator, Sequence

import cuflash
from cuflash._cuda.device import import_cupy
from cuflash._matmul_problem import LADDER, KernelName
from cuflash.bench._device import Row, normal, race_on_device, relative_error
from cuflash.bench._softmax import bandwidths

_CHECKED_LINES = 8
_SHAPES = (
    *((n, n, n, "bfloat16") for n in (1792, 1793, 2048, 4096, 4097, 8192)),
    (16384, 50304, 768, "bfloat16"),
    (16384, 50257, 768, "bfloat16"),
    (128, 4096, 14336, "bfloat16"),
    *((n, n, n, "float32") for n in (4096, 4097)),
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
    bandwidth = bandwidths(normal((16384, size), "float32"))["copy"]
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
    return {
        name: 2e-12 * m * n * k / seconds for name, seconds in race_on_device(calls).items()
    }, errors
