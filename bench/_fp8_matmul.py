"""Matmul on FP8, with a scale for each row and column, beside bfloat16 on the same values."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cuflash
from cuflash._core.formats import BFLOAT16, E4M3
from cuflash.bench._cases import Case, giving, normal
from cuflash.bench._check import sum_limit
from cuflash.bench._matmul import some_lines
from cuflash.bench._report import Record, Row, paired

_SHAPES = ((4096, 4096, 4096), (8192, 8192, 8192), (4096, 7168, 2048), (128, 7168, 16384))


def cases(xp: Any, shapes: Sequence[tuple[int, int, int]] = _SHAPES) -> Iterator[Case]:
    return (_product(xp, *shape) for shape in shapes)


def _operand(xp: Any, lines: int, depth: int, seed: int) -> tuple[Any, Any, Any]:
    """FP8, its scales, and their product. They are powers of two, so 16 bits hold that exactly."""
    small = cuflash.quantize(normal(xp, (lines, depth), "bfloat16", seed))[0]
    powers = np.random.default_rng(seed).integers(-8, -4, (lines, 1))
    scales = xp.asarray(2.0**powers, np.float32)
    meanings = xp.asarray(np.arange(256, dtype=np.uint8).view(E4M3.dtype).astype(np.float32))
    return small, scales, (meanings[small.view(np.uint8)] * scales).astype(BFLOAT16.dtype)


def _product(xp: Any, m: int, n: int, k: int) -> Case:
    a8, a_scale, a = _operand(xp, m, k, seed=0)
    b8, b_scale, b = (x.T for x in _operand(xp, n, k, seed=1))
    field = {
        "FP8": giving(cuflash.matmul, a8, b8, a_scale, b_scale),
        "16-bit": giving(cuflash.matmul, a, b),
    }
    limit = sum_limit("bfloat16")
    return Case(f"{m} x {n} x {k}", field, lambda: some_lines(a, b), limit, flops=2 * m * n * k)


def rows(records: Sequence[Record]) -> Iterator[Row]:
    return paired(records, "FP8", "16-bit", "tflops")
