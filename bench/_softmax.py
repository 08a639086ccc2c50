"""Softmax, beside a copy of the same array."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cuflash
from cuflash._core.arrays import Array
from cuflash._cuda.arrays import to_host
from cuflash.bench._cases import Case, giving, normal
from cuflash.bench._check import Sample, sum_limit
from cuflash.bench._report import Record, Row, paired

_ARRAYS = (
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
    ((4096, 32767), 0, "bfloat16"),
)


def cases(xp: Any, arrays: Sequence[tuple[tuple[int, ...], int, str]] = _ARRAYS) -> Iterator[Case]:
    for shape, axis, dtype in arrays:
        label, x = f"{' x '.join(map(str, shape))} {dtype}, axis {axis}", normal(xp, shape, dtype)
        yield _softmax(label, x, axis)
        yield copy(xp, label, x)


def _softmax(label: str, x: Array, axis: int) -> Case:
    def samples() -> list[Sample]:
        some = tuple(slice(None if i == axis else -2, None) for i in range(x.ndim))
        powers = np.exp(to_host(x[some]).astype(np.float64))
        return [Sample("out", some, powers / powers.sum(axis, keepdims=True))]

    field = {"cuflash": giving(cuflash.softmax, x, axis)}
    return Case(label, field, samples, sum_limit(x.dtype.name), traffic=2 * x.nbytes)


def copy(xp: Any, label: str, x: Array) -> Case:
    """The driver's copy, which is the ceiling of whatever reads and writes an array once."""

    def call() -> Array:
        target = xp.empty_like(x)
        target.data.copy_from_device_async(x.data, x.nbytes)
        return target

    def samples() -> list[Sample]:
        return [Sample("out", -1, to_host(x[-1]).astype(np.float64))]

    return Case(label, {"copy": giving(call)}, samples, limit=0, traffic=2 * x.nbytes)


def rows(records: Sequence[Record]) -> Iterator[Row]:
    return paired(records, "cuflash", "copy", "GB/s")
