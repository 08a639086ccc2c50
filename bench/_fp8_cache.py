"""An FP8 cache beside a 16-bit one that holds the same values, both in shuffled pages."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cuflash
from cuflash._core.formats import E4M3
from cuflash.bench._attention import FORWARD, Attention, Shape, direct
from cuflash.bench._cases import Case, normal
from cuflash.bench._report import Record, Row, paired

_PAGE_SIZE = 16
_SCALE = 2.0**-6  # a power of two, so that 16 bits hold the scaled values exactly
_SHAPES = (
    *(Shape(b, s, 32, 8, 128, True, queries=1) for b, s in ((1, 131072), (16, 32768), (128, 4096))),
    *(Shape(16, 8192, 32, 8, 128, True, queries=queries) for queries in (4, 16)),
    Shape(4, 4096, 32, 8, 128, True),
    Shape(4, 4096, 32, 8, 128, True, backend="portable", model="portable"),
)


def cases(xp: Any, shapes: Sequence[Shape] = _SHAPES) -> Iterator[Case]:
    """Every length is a whole number of pages."""
    return (_step(xp, shape) for shape in shapes)


def _step(xp: Any, shape: Shape) -> Case:
    size = (shape.batch, shape.length, shape.kv_heads, shape.head_dim)
    meanings = np.arange(256, dtype=np.uint8).view(E4M3.dtype).astype(np.float32) * _SCALE
    meanings = xp.asarray(meanings.astype(shape.dtype).view(np.uint16))
    small = {
        name: cuflash.quantize(normal(xp, size, shape.dtype, seed))[0].view(np.uint8)
        for seed, name in enumerate("kv", start=1)
    }
    large = {name: meanings[x] for name, x in small.items()}
    table = np.random.default_rng(0).permutation(shape.batch * shape.length // _PAGE_SIZE)
    order, scales = xp.asarray(np.argsort(table)), xp.full(shape.kv_heads, _SCALE, np.float32)

    def paged(bits: dict[str, Any], dtype: Any) -> dict[str, Any]:
        pools = {n: x.reshape(-1, _PAGE_SIZE, *size[2:])[order] for n, x in bits.items()}
        return {name: pool.view(np.dtype(dtype)) for name, pool in pools.items()} | {
            "page_table": xp.asarray(table.reshape(shape.batch, -1), np.int32),
            "kv_lengths": xp.full(shape.batch, shape.length, np.int32),
        }

    field = {
        "FP8": direct(**paged(small, E4M3.dtype), k_scale=scales, v_scale=scales),
        "16-bit": direct(**paged(large, shape.dtype)),
    }
    exact = {name: x.view(np.dtype(shape.dtype)) for name, x in large.items()}
    return Attention(xp, shape, exact, gradients=False).case(FORWARD, field)


def rows(records: Sequence[Record]) -> Iterator[Row]:
    return paired(records, "FP8", "16-bit", "us")
