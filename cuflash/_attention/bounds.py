"""Checks the values of index data on the host. On a device, the kernels clamp them instead."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cuflash._attention.problem import Problem
from cuflash._attention.schema import MAX_Q_OFFSET, label
from cuflash._core.arrays import Array

_OPEN = 2**32  # a side of the window that nothing reaches


def checks_devices() -> bool:
    """Whether index data on a GPU is to be fetched and checked too."""
    return os.environ.get("CUFLASH_DEBUG") == "1"


def check_bounds(problem: Problem, known: Mapping[str, Array]) -> None:
    """Checks the values of the index data that is `known`, as NumPy arrays."""
    if "choices" in known:
        check_range(label("choices"), known["choices"], -1, (problem.options.key_blocks or 0) - 1)
    if "q_offset" in known:
        check_range("q_offset", known["q_offset"], -MAX_Q_OFFSET, MAX_Q_OFFSET)
    rows = {"q": problem.queries, "kv": problem.keys}
    rooms: dict[str, Any] = dict(rows)
    in_use = np.True_  # nothing reads the lengths or the pages of an unused sequence
    for side in rows:
        if (starts := known.get(f"{side}_starts")) is not None:
            rooms[side] = _check_offsets(label(f"{side}_starts"), starts, rows[side])
            in_use = in_use & (starts[1:] >= 0)
    lengths = {}
    for side, room in rooms.items():
        if (name := f"{side}_lengths") in known:
            lengths[side] = known[name] * in_use
            if problem.packed and not {"q_starts", "kv_starts"} <= known.keys():
                # Offsets on the device may mark the last sequences as unused.
                lengths[side] = np.where(_trailing_negatives(lengths[side]), 0, lengths[side])
            check_range(name, lengths[side], 0, room)
    if problem.pool and (table := known.get("page_table")) is not None:
        pages, page_size = problem.pool
        entries = np.arange(table.shape[-1]) * page_size  # the first key of each
        if "kv" in lengths:  # or else any entry may be one not yet in use
            first, stop = _keys_seen(problem, known, lengths.get("q", rooms["q"]), lengths["kv"])
            seen = (np.maximum(entries, first) < stop) & (first < entries + page_size)
            check_range("page_table", np.where(seen, table, 0), 0, pages - 1)
            table = np.where(entries < lengths["kv"][..., None], table, 0)
        check_range("page_table", table, -1, pages - 1)


def _keys_seen(
    problem: Problem, known: Mapping[str, Array], queries: Array, keys: Array
) -> tuple[Array, Array]:
    """Where the keys in each sequence's band start and stop, as (..., 1), from its real rows.

    If that depends on data on the device, no key is sure to be seen.
    """
    placing = ["q_starts", "q_lengths"] + ["q_offset"] * (problem.reach != (None, None))
    if any(problem.has(name) and name not in known for name in placing):
        return 0, 0
    queries, keys = (np.asarray(x, np.int64) for x in (queries, keys))
    offset = known.get("q_offset", problem.q_offset)
    if offset is None:
        room = np.diff(known["q_starts"]) if problem.packed else problem.queries
        offset = np.where(problem.pads_alike & (room == problem.keys), 0, keys - queries)
    left, right = (np.int64(_OPEN if x is None else min(x, _OPEN)) for x in problem.reach)
    stop = np.where(queries > 0, np.minimum(keys, offset + queries + right), 0)
    return np.expand_dims(offset - left, -1), stop[..., None]


def _trailing_negatives(values: Array) -> Array:
    return np.logical_and.accumulate(np.ravel(values)[::-1] < 0)[::-1]


def _check_offsets(what: str, starts: Array, rows: int) -> Array:
    """Gives each sequence's number of rows. Negative offsets at the end mark unused sequences."""
    if starts[-1] < 0:
        starts = np.where(_trailing_negatives(starts), starts.max(initial=0), starts)
    check_range(what, starts, 0, rows)
    rooms = np.diff(starts)
    if (falls := np.flatnonzero(rooms < 0)).size:
        before, after = starts[falls[0] :][:2]
        raise ValueError(f"{what} falls from {before} to {after}; it must never decrease")
    return rooms


def check_range(what: str, values: Array, lowest: int, highest: int | Array) -> None:
    wrong = np.asarray((values < lowest) | (values > highest))
    if wrong.any():
        value, limit = (np.broadcast_to(x, wrong.shape)[wrong][0] for x in (values, highest))
        raise ValueError(f"{what} holds {value}; it must be from {lowest} to {limit}")
