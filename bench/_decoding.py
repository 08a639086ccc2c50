"""The study of decoding: how fast a step reads its cache, whole, paged and ragged."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cuflash
from cuflash._arrays import Array
from cuflash._cuda.device import import_cupy
from cuflash.bench._device import Row, normal, race_on_device, relative_error

_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 32, 8, 128, 16
_LONGEST = 131072
_SHORT = np.random.default_rng(0).integers(128, 2048, 63).tolist()
_UNEVEN = sorted(np.random.default_rng(1).integers(4096, 12288, 16).tolist(), reverse=True)
_CASES = (  # name, queries, and lengths with the longest first
    ("1 x 128k", 1, [_LONGEST]),
    ("16 x 8k", 1, [8192] * 16),
    ("128 x 2k", 1, [2048] * 128),
    ("128k and 63 short", 1, [_LONGEST, *_SHORT]),
    ("16 of 4k to 12k", 1, _UNEVEN),
    ("16 x 8k, 4 queries", 4, [8192] * 16),
    ("16 x 8k, 16 queries", 16, [8192] * 16),
)


def decoding() -> Iterator[Row]:
    pools = [normal((2 * _LONGEST, _KV_HEADS, _HEAD_DIM), "bfloat16", seed) for seed in (1, 2)]
    for name, queries, lengths in _CASES:
        q = normal((len(lengths), queries, _HEADS, _HEAD_DIM), "bfloat16")
        layouts = {"contiguous": _contiguous(pools, lengths), "pages of 16": _paged(pools, lengths)}
        calls = {
            layout: functools.partial(cuflash.attention, q, causal=True, **arguments)
            for layout, (arguments, _) in layouts.items()
        }
        errors = [
            relative_error(name, calls[layout]()[0, :, :1].get(), _exact(q, pools, rows))
            for layout, (_, rows) in layouts.items()
        ]
        size = 2 * sum(lengths) * pools[0][0].nbytes
        rates = {layout: size / seconds / 1e9 for layout, seconds in race_on_device(calls).items()}
        yield {"case": name, **rates, "error": max(errors)}


def _contiguous(pools: Sequence[Array], lengths: Sequence[int]) -> tuple[dict[str, Any], Array]:
    """The cache's arguments, and which rows of the pools the first example has.

    No two examples share a real row, but to save memory their padding lies over the others' rows.
    """
    cupy, room = import_cupy(), max(lengths[1:], default=0)
    shape, rest = (len(lengths), lengths[0], _KV_HEADS, _HEAD_DIM), room * (len(lengths) - 1)
    arguments = {
        name: cupy.ndarray(shape, x.dtype, x.data, (room * x.strides[0], *x.strides))[::-1]
        for name, x in zip("kv", pools, strict=True)
    }
    if len(set(lengths)) > 1:
        arguments["kv_lengths"] = cupy.asarray(lengths, np.int32)
    return arguments, rest + np.arange(lengths[0])


def _paged(pools: Sequence[Array], lengths: Sequence[int]) -> tuple[dict[str, Any], Array]:
    """The same, with the pages shuffled."""
    cupy = import_cupy()
    used = np.arange(0, lengths[0], _PAGE_SIZE) < np.array(lengths)[:, None]
    table = np.full(used.shape, -1, np.int32)
    table[used] = np.random.default_rng(0).permutation(used.sum())
    k, v = (pool.reshape(-1, _PAGE_SIZE, _KV_HEADS, _HEAD_DIM) for pool in pools)
    indices = {"page_table": cupy.asarray(table), "kv_lengths": cupy.asarray(lengths, np.int32)}
    rows = table[0, :, None] * _PAGE_SIZE + np.arange(_PAGE_SIZE)
    return {"k": k, "v": v, **indices}, rows.ravel()[: lengths[0]]


def _exact(q: Array, pools: Sequence[Array], rows: Array) -> Array:
    """The first head of the first example."""
    k, v = (pool[:, :1].get()[rows] for pool in pools)
    return cuflash.reference.attention(q[0, :, :1].get(), k, v, causal=True)
