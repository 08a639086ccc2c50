"""Matmul beside cuBLAS: by shape, kernel, size and intensity."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import cuflash
from cuflash._cuda.arrays import to_host
from cuflash._matmul.problem import LADDER
from cuflash.bench._cases import Case, giving, normal
from cuflash.bench._check import Sample, sum_limit
from cuflash.bench._report import Record, Row, by_label
from cuflash.bench._softmax import copy

_CHECKED_LINES = 8
_SHAPES = (
    *((n, n, n, "bfloat16") for n in (1792, 1793, 2048, 4096, 4097, 8192)),
    (16384, 50304, 768, "bfloat16"),
    (16384, 50257, 768, "bfloat16"),
    (128, 4096, 14336, "bfloat16"),
    (16, 6144, 4096, "bfloat16"),
    (768, 3072, 16384, "bfloat16"),
    *((n, n, n, "float32") for n in (4096, 4097)),
)
_SIZES = [base + more for base in range(1024, 4352, 128) for more in (0, 1, 34, 72)]


def some_lines(a: Any, b: Any) -> list[Sample]:
    """Of a @ b, where evenly spaced rows and columns cross. The last of each is among them."""
    sides = (a.shape[0], b.shape[1])
    rows, columns = some = tuple(slice(None, None, -max(x // _CHECKED_LINES, 1)) for x in sides)
    exact = cuflash.reference.matmul(to_host(a[rows]), to_host(b[:, columns]))
    return [Sample("out", some, exact)]


def product(
    xp: Any, m: int, n: int, k: int, dtype: str = "bfloat16", kernels: Sequence[str] = ()
) -> Case:
    a, b = normal(xp, (m, k), dtype), normal(xp, (k, n), dtype, seed=1)
    field = {name: giving(cuflash.matmul, a, b, kernel=name) for name in kernels}
    field = field or {"cuflash": giving(cuflash.matmul, a, b)}
    field["cuBLAS"] = giving(xp.matmul, a, b)
    return Case(
        f"{m} x {n} x {k} {dtype}",
        field,
        lambda: some_lines(a, b),
        sum_limit(dtype),
        flops=2 * m * n * k,
        traffic=(m * k + k * n + m * n) * a.itemsize,
        facts={"m": m, "n": n, "k": k, "dtype": dtype},
    )


def shapes(xp: Any, shapes: Sequence[tuple[int, int, int, str]] = _SHAPES) -> Iterator[Case]:
    return (product(xp, *shape) for shape in shapes)


def shape_rows(records: Sequence[Record]) -> Iterator[Row]:
    for label, group in by_label(records).items():
        ours, theirs = group.of("cuflash"), group.of("cuBLAS")
        rates = {"case": label, "cuflash": ours, "cuBLAS": theirs, "ratio": ours / theirs}
        error, their_error = group.of("cuflash", "error"), group.of("cuBLAS", "error")
        yield rates | {"error": error, "cuBLAS error": their_error}


def ladder(xp: Any, size: int = 4096) -> list[Case]:
    return [product(xp, size, size, size, kernels=(*LADDER, "portable", "auto"))]


def ladder_rows(records: Sequence[Record]) -> Iterator[Row]:
    (group,) = by_label(records).values()
    for kernel in records[0]["results"]:
        rate = group.of(kernel)
        yield {"kernel": kernel, "TFLOP/s": rate, "of cuBLAS": rate / group.of("cuBLAS")}


def sweep(xp: Any, sizes: Sequence[int] = _SIZES) -> Iterator[Case]:
    return (product(xp, size, size, size) for size in sizes)


def sweep_rows(records: Sequence[Record]) -> Iterator[Row]:
    for group in by_label(records).values():
        size, rates = group[0]["case"]["m"], {n: group.of(n) for n in ("cuflash", "cuBLAS")}
        yield {"size": size, "divisible by": math.gcd(size, 128), **rates}


def roofline(xp: Any, size: int = 8192) -> Iterator[Case]:
    yield copy(xp, "copy", normal(xp, (2 * size, size), "float32"))
    yield from (product(xp, 2**power, size, size) for power in range(size.bit_length()))


def roofline_rows(records: Sequence[Record]) -> Iterator[Row]:
    """The first row has the ceilings: a large copy, and cuBLAS on the largest product."""
    copied, *products = by_label(records).values()
    points = {"ceilings": (products[-1].of("cuBLAS"), copied.of("copy", "GB/s"))}
    for group in products:
        label = "{m} x {n} x {k}".format(**group[0]["case"])
        points[label] = group.of("cuflash"), group.of("cuflash", "GB/s")
    for label, (rate, speed) in points.items():
        yield {"case": label, "FLOP/byte": 1e3 * rate / speed, "TFLOP/s": rate, "GB/s": speed}
