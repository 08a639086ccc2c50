"""Decoding: how fast a step reads its cache, whole, paged and ragged; and prefill on split keys."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cuflash._core.arrays import Array
from cuflash.bench._attention import FORWARD, Attention, Shape, direct
from cuflash.bench._cases import Case, normal
from cuflash.bench._report import Record, Row, by_label

_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 32, 8, 128, 16
_LAYOUTS = ("contiguous", f"pages of {_PAGE_SIZE}")
_NEWEST_WEIGHT = 32  # of the values that the causal mask hides, or they would be lost in the rest
_SHORT = np.random.default_rng(0).integers(128, 2048, 63).tolist()
_UNEVEN = sorted(np.random.default_rng(1).integers(4096, 12288, 16).tolist(), reverse=True)
_CACHES = {  # queries, and lengths with the longest first
    "1 x 128k": (1, [131072]),
    "16 x 8k": (1, [8192] * 16),
    "128 x 2k": (1, [2048] * 128),
    "128k and 63 short": (1, [131072, *_SHORT]),
    "16 of 4k to 12k": (1, _UNEVEN),
    "16 x 8k, 4 queries": (4, [8192] * 16),
    "16 x 8k, 16 queries": (16, [8192] * 16),
}
_PREFILLS = (
    Shape(1, 65536, 1, 1, 128, False, queries=512),
    Shape(1, 4096, 1, 1, 128, False),
    Shape(1, 16384, 1, 1, 128, True),
)


def cases(xp: Any, caches: Mapping[str, tuple[int, list[int]]] = _CACHES) -> Iterator[Case]:
    """No two examples share a real row, but to save memory their padding lies over the others'."""
    for label, (queries, lengths) in caches.items():
        batch, room = len(lengths), max(lengths[1:], default=0)
        size = (room * (batch - 1) + lengths[0], _KV_HEADS, _HEAD_DIM)
        starts = room * np.arange(batch)[::-1]
        weights = np.ones((size[0], 1, 1), np.float32)
        weights[(starts + lengths)[:, None] - 1 - np.arange(queries)] = _NEWEST_WEIGHT
        v = normal(xp, size, "float32", seed=2) * xp.asarray(weights)
        stores = {"k": normal(xp, size, "bfloat16", seed=1), "v": v.astype(np.dtype("bfloat16"))}
        views = {
            name: xp.lib.stride_tricks.as_strided(
                x.view(np.uint16), (batch, lengths[0], *size[1:]), (room * x.strides[0], *x.strides)
            ).view(x.dtype)[::-1]
            for name, x in stores.items()
        }
        ragged = {"kv_lengths": xp.asarray(lengths, np.int32)}
        contiguous = direct(**ragged) if len(set(lengths)) > 1 else direct()
        paged = direct(**ragged, **_paged(xp, stores, starts, lengths))
        shape = Shape(batch, lengths[0], _HEADS, _KV_HEADS, _HEAD_DIM, True, queries=queries)
        case = Attention(xp, shape, views, gradients=False, lengths=lengths).case(
            FORWARD,
            dict(zip(_LAYOUTS, (contiguous, paged), strict=True)),
            label=label,
            pairs=queries * sum(lengths) - batch * queries * (queries - 1) // 2,
            epsilons=1,
        )
        yield case._replace(traffic=2 * sum(lengths) * stores["k"][0].nbytes)


def _paged(
    xp: Any, stores: Mapping[str, Array], starts: Array, lengths: Sequence[int]
) -> dict[str, Array]:
    """The arguments for a copy of each example's rows, in shuffled pages."""
    firsts = np.arange(0, lengths[0], _PAGE_SIZE)
    used = firsts < np.array(lengths)[:, None]
    table = np.full(used.shape, -1, np.int32)
    table[used] = np.random.default_rng(0).permutation(used.sum())
    rows = (starts[:, None] + firsts)[used][np.argsort(table[used]), None] + np.arange(_PAGE_SIZE)
    rows = xp.asarray(rows % len(stores["k"]))
    pools = {name: x.view(np.uint16)[rows].view(x.dtype) for name, x in stores.items()}
    return {**pools, "page_table": xp.asarray(table)}


def rows(records: Sequence[Record]) -> Iterator[Row]:
    for label, group in by_label(records).items():
        rates = {layout: group.of(layout, "GB/s") for layout in _LAYOUTS}
        yield {"case": label, **rates, "error": group.worst("error")}


def prefill(xp: Any, shapes: Sequence[Shape] = _PREFILLS) -> Iterator[Case]:
    field = {"split": direct(), "not split": direct(deterministic=True)}
    return (Attention(xp, shape, gradients=False).case(FORWARD, field) for shape in shapes)
