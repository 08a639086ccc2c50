"""Latent decoding: one key head in shuffled pages, whose first channels are the values."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cuflash
from cuflash._cuda.arrays import to_host
from cuflash.bench._attention import Shape
from cuflash.bench._cases import Case, giving, normal, once
from cuflash.bench._check import Sample, epsilon
from cuflash.bench._report import Record, Row, by_label

_VALUE_DIM, _PAGE_SIZE = 512, 64
_SHAPES = tuple(
    Shape(64, 8192, heads, 1, 576, True, queries=queries)
    for heads, queries in ((16, 1), (128, 1), (128, 2))
)


def cases(xp: Any, shapes: Sequence[Shape] = _SHAPES) -> Iterator[Case]:
    """Every length is a whole number of pages."""
    return (_step(xp, shape) for shape in shapes)


def _step(xp: Any, shape: Shape) -> Case:
    pages = shape.batch * shape.length // _PAGE_SIZE
    q = normal(xp, (shape.batch, shape.queries or 1, shape.heads, shape.head_dim), shape.dtype)
    pool = normal(xp, (pages, _PAGE_SIZE, 1, shape.head_dim), shape.dtype, seed=1)
    table = xp.asarray(np.random.default_rng(0).permutation(pages), np.int32)
    table, lengths = table.reshape(shape.batch, -1), xp.full(shape.batch, shape.length, np.int32)
    options: dict[str, Any] = {"value_dim": _VALUE_DIM, "causal": shape.causal}

    def samples() -> list[Sample]:
        k = to_host(pool.view(np.uint16)[table[-1]].view(pool.dtype)).reshape(shape.length, 1, -1)
        return [Sample("out", (-1,), cuflash.reference.attention(to_host(q[-1]), k, **options))]

    paged = giving(cuflash.attention, q, pool, page_table=table, kv_lengths=lengths, **options)
    flops = 2 * shape.pairs * shape.heads * (shape.head_dim + _VALUE_DIM)
    limit = epsilon(shape.dtype)
    return Case(shape.label, {"cuflash": paged}, once(samples), limit, flops, pool.nbytes)


def rows(records: Sequence[Record]) -> Iterator[Row]:
    for label, group in by_label(records).items():
        rates = {"TFLOP/s": group.of("cuflash"), "GB/s": group.of("cuflash", "GB/s")}
        yield {"case": label, **rates, "error": group.worst("error")}
