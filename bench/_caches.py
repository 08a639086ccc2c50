"""`rope` and `append_kv`, each beside a copy of as many bytes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cuflash
from cuflash._core.arrays import Array
from cuflash._cuda.arrays import to_host
from cuflash.bench._cases import Case, giving, normal
from cuflash.bench._check import Sample, sum_limit
from cuflash.bench._softmax import copy

_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 32, 8, 128, 16
_BATCHES = ((4, 8192), (256, 128), (256, 1))  # sequences, and the new tokens of each
_LAST_POSITION = 2**24


def cases(xp: Any, batches: Sequence[tuple[int, int]] = _BATCHES) -> Iterator[Case]:
    for sequences, tokens in batches:
        size = f"{sequences} x {tokens}"
        q = normal(xp, (sequences * tokens, _HEADS, _HEAD_DIM), "bfloat16")
        for interleaved in (False, True):
            label = f"rope, {size}{', interleaved' * interleaved}"
            yield from (_rope(xp, label, q, interleaved), copy(xp, label, q))
        new = normal(xp, (2, sequences * tokens, _KV_HEADS, _HEAD_DIM), "bfloat16")
        label = f"append_kv, {size}"
        yield from (_append(xp, label, new, sequences), copy(xp, label, new))


def _rope(xp: Any, label: str, x: Array, interleaved: bool) -> Case:
    positions = np.arange(_LAST_POSITION - len(x), _LAST_POSITION, dtype=np.int32)

    def samples() -> list[Sample]:
        exact = cuflash.reference.rope(to_host(x[-2:]), positions[-2:], interleaved=interleaved)
        return [Sample("out", slice(-2, None), exact)]

    field = {"cuflash": giving(cuflash.rope, x, xp.asarray(positions), interleaved=interleaved)}
    return Case(label, field, samples, sum_limit(x.dtype.name), traffic=2 * x.nbytes)


def _append(xp: Any, label: str, new: Array, sequences: int) -> Case:
    """Packed rows go to shuffled pages, in which each sequence has one key already."""
    tokens = new.shape[1] // sequences
    pages = tokens // _PAGE_SIZE + 1
    table = np.random.default_rng(0).permutation(sequences * pages).reshape(sequences, pages)
    pools = xp.zeros((2, table.size, _PAGE_SIZE, *new.shape[2:]), new.dtype)
    indices = {
        "page_table": xp.asarray(table, np.int32),
        "kv_lengths": xp.full(sequences, 1 + tokens, np.int32),
        "cu_seqlens": xp.asarray(tokens * np.arange(sequences + 1), np.int32),
    }
    rows = [*pools, *new]

    def append() -> Array:
        cuflash.append_kv(*rows, **indices)
        return pools

    def samples() -> list[Sample]:
        last = slice(None), int(table[-1, -1]), tokens % _PAGE_SIZE
        return [Sample("out", last, np.array([to_host(x[-1]) for x in new], np.float64))]

    return Case(label, {"cuflash": giving(append)}, samples, limit=0, traffic=2 * new.nbytes)
