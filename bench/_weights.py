"""`attention_weights`, beside a fill of an array as large, which is its ceiling."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cuflash
from cuflash._cuda.arrays import to_host
from cuflash.bench._attention import Shape
from cuflash.bench._cases import Case, giving, normal
from cuflash.bench._check import Sample
from cuflash.bench._report import Record, Row, by_label

_SHAPES = (
    Shape(8, 1023, 12, 12, 64, True, "float16", model="GPT-2"),
    Shape(1, 4096, 16, 16, 128, False),
    Shape(1, 4096, 16, 16, 128, True),
    Shape(1, 131072, 32, 8, 128, True, queries=16),
)
_CHECKED_ROWS = 16
_LIMIT = 2.0**-14  # a long row's sum is in float32. A weight rounded to 16 bits would fail it


def cases(xp: Any, shapes: Sequence[Shape] = _SHAPES) -> Iterator[Case]:
    for shape in shapes:
        size = (shape.batch, shape.heads, shape.queries or shape.length, shape.length)
        yield _weights(xp, shape, size)
        fill = {"fill": giving(xp.ones, size, np.float32)}
        yield Case(shape.label, fill, samples=list, limit=0, traffic=4 * math.prod(size))


def _weights(xp: Any, shape: Shape, size: tuple[int, int, int, int]) -> Case:
    batch, heads, queries, keys = size
    q = normal(xp, (batch, queries, heads, shape.head_dim), shape.dtype)
    k = normal(xp, (batch, keys, shape.kv_heads, shape.head_dim), shape.dtype, seed=1)

    def sample(end: int, first: int) -> Sample:
        """Some rows of the first or the last head of the batch."""
        rows = slice(first, first + _CHECKED_ROWS)
        own = to_host(q[end, rows, end, None]), to_host(k[end, :, end, None])
        band: dict[str, Any] = {"causal": shape.causal, "window": shape.window}
        exact = cuflash.reference.attention_weights(*own, q_offset=first + keys - queries, **band)
        return Sample("out", (end, end, rows), exact[0])

    return Case(
        shape.label,
        {"cuflash": giving(cuflash.attention_weights, q, k, **shape.options)},
        lambda: [sample(0, 0), sample(-1, max(queries - _CHECKED_ROWS, 0))],
        _LIMIT,
        traffic=4 * math.prod(size),
    )


def rows(records: Sequence[Record]) -> Iterator[Row]:
    for label, group in by_label(records).items():
        rates = {name: group.of(name, "GB/s") for name in ("cuflash", "fill")}
        ratio = rates["cuflash"] / rates["fill"]
        yield {"case": label, **rates, "ratio": ratio, "error": group.of("cuflash", "error")}
