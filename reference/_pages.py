"""A call with a page table, as calls without one."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cuflash.reference._variant import Bools, Pairs, Tokens, Variant

_Results = TypeVar("_Results")
_BAND = ("causal", "window", "q_offset", "q_lengths", "kv_lengths")


def over_pages(
    function: Callable[..., _Results], given: Mapping[str, Any], query_axis: int = 0
) -> _Results:
    """`function(**given)`, for a function that knows nothing of a "page_table" among them.

    It gets zeros for keys and values outside every query's band, where a pool may hold anything.
    With packed queries, each sequence's rows come from a call in which it alone has keys.
    """
    given = dict(given)
    if (table := given.pop("page_table", None)) is None:
        return function(**given)
    rows = np.shape(given["q"])[:-2]
    pools = {name: given[name] for name in "kv" if given.get(name) is not None}
    table = table_of(table, rows[:-1], given.get("cu_seqlens"), pools)
    width = table.shape[-1]
    keys = width * np.shape(given["k"])[1]
    seen = keys_seen(rows, keys, given)

    def call(ids: ArrayLike, seen: Bools, **more: Any) -> _Results:
        caches = {name: gather_pages(pool, ids, rows[:-1]) for name, pool in pools.items()}
        for cache in caches.values():
            cache[~seen] = 0
        return function(**given | caches | more)

    if given.get("cu_seqlens") is None:
        return call(table, seen)
    starts = np.asarray(given["cu_seqlens"])
    results = call(np.zeros(width), np.zeros(keys, bool), cu_seqlens=(starts, 0 * starts))
    for number, span in enumerate(Tokens((), rows[0], starts, None).spans):
        packing = starts, keys * (np.arange(len(starts)) > number)
        found = call(table[number], seen[number], cu_seqlens=packing)
        for whole, own in zip(_arrays_in(results), _arrays_in(found), strict=True):
            whole.swapaxes(0, query_axis)[span] = own.swapaxes(0, query_axis)[span]
    return results


def table_of(
    page_table: ArrayLike, batch: tuple[int, ...], starts: Any, pools: Mapping[str, ArrayLike]
) -> NDArray[Any]:
    """With a line for each example or packed sequence. Refuses what cannot go with a table."""
    for name, pool in pools.items():
        if np.ndim(pool) != 4:
            raise ValueError(
                f"{name} has shape {np.shape(pool)}; with a page_table it must be "
                "(pool, page size, Hkv, D)"
            )
    if starts is not None and any(np.ndim(offset) for offset in starts):
        raise ValueError(
            "cu_seqlens holds several arrays; with a page_table it must be the offsets of q alone"
        )
    table, lines = np.asarray(page_table), batch if starts is None else (len(starts) - 1,)
    try:
        return np.broadcast_to(table, (*lines, table.shape[-1]))
    except (IndexError, ValueError):
        raise ValueError(
            f"page_table has shape {table.shape}; it must be (..., pages), with {lines} before that"
        ) from None


def keys_seen(rows: tuple[int, ...], keys: int, options: Mapping[str, Any]) -> Bools:
    """Which of each sequence's keys lie in some query's band. `rows` is q's (..., T)."""
    band = {name: options[name] for name in _BAND if name in options}
    shape, count = (*rows[:-1], keys), 1
    if (starts := options.get("cu_seqlens")) is not None:
        count = len(starts) - 1
        shape, band["cu_seqlens"] = (count, keys), (np.asarray(starts), keys * np.arange(count + 1))
    pairs = Pairs((*rows[:-1], 1, rows[-1], count * keys), Variant(**band))
    return np.reshape(pairs.visible().any(axis=(-3, -2)), shape)


def gather_pages(pool: ArrayLike, page_table: ArrayLike, batch: tuple[int, ...]) -> NDArray[Any]:
    """Each example's pages end to end, as (..., S, Hkv, D). Page ids are clamped into the pool."""
    pool, table = np.asarray(pool), np.asarray(page_table, np.int64)
    pages = pool.take(np.broadcast_to(table, (*batch, table.shape[-1])), axis=0, mode="clip")
    return pages.reshape(*batch, table.shape[-1] * pool.shape[1], *pool.shape[2:])


def _arrays_in(results: Any) -> list[NDArray[Any]]:
    if isinstance(results, np.ndarray):
        return [results]
    parts = results.values() if isinstance(results, Mapping) else results
    return [array for part in parts for array in _arrays_in(part)]
