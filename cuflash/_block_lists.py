"""Counts and set operations on a `BlockMask`'s lists of indices, in NumPy, CuPy or JAX.

A list is the last axis. It may repeat itself, and an index outside [0, count) is no block.
"""

import math
from typing import Any

import numpy as np

from cuflash._core.arrays import Array
from cuflash._cuda.arrays import is_cupy
from cuflash._cuda.device import import_cupy


def library_of(array: Array) -> Any:
    return import_cupy() if is_cupy(array) else array.__array_namespace__()


def distinct(lists: Array, count: int) -> Array:
    """The same choices, in which no block comes twice and every other entry is -1."""
    if not lists.size:
        return lists
    library = library_of(lists)
    lists = library.sort(library.where(lists < count, library.maximum(lists, -1), -1), axis=-1)
    later = library.where(lists[..., 1:] == lists[..., :-1], -1, lists[..., 1:])
    return library.concatenate([lists[..., :1], later], axis=-1)


def to_grid(lists: Array, count: int) -> Array:
    library = library_of(lists)
    columns = library.where((lists >= 0) & (lists < count), lists, count)
    if hasattr(lists, "at"):  # JAX's, which may be sharded along any axis but the last
        mark = library.vectorize(
            lambda row: library.zeros(count + 1, bool).at[row].set(True), signature="(n)->(m)"
        )
        return mark(columns)[..., :count]
    rows = math.prod(lists.shape[:-1])
    grid = library.zeros((rows, count + 1), bool)
    grid[library.arange(rows)[:, None], columns.reshape(rows, lists.shape[-1])] = True
    return grid[:, :count].reshape(*lists.shape[:-1], count)


def union(lists: Array, other: Array, count: int) -> Array:
    """`other` is lists too, or a grid of bools."""
    library = library_of(lists)
    if other.dtype == np.bool_:
        other = library.where(other, library.arange(count, dtype=np.int32), -1)
    return library.concatenate(_with_equal_rows(lists, other), axis=-1)


def intersection(lists: Array, other: Array, count: int) -> Array:
    """`other` is lists too, or a grid of bools."""
    library = library_of(lists)
    lists, other = _with_equal_rows(lists, other)
    if not (lists.size and other.size):
        return lists[..., :0]
    if other.dtype == np.bool_:
        kept = library.take_along_axis(other, lists.clip(0, other.shape[-1] - 1), axis=-1)
        return library.where(kept, lists, -1)
    both = library.sort(union(distinct(lists, count), distinct(other, count), count), axis=-1)
    twice = library.where(both[..., 1:] == both[..., :-1], both[..., 1:], -1)
    return library.sort(twice, axis=-1)[..., -min(lists.shape[-1], other.shape[-1]) :]


def _with_equal_rows(*arrays: Array) -> list[Array]:
    """Arrays are broadcast against arrays, and not to a shape, so that JAX keeps their sharding."""
    library = library_of(arrays[0])
    a, b = map(library.atleast_1d, arrays)
    column = a[..., :0].any(axis=-1, keepdims=True) | b[..., :0].any(axis=-1, keepdims=True)
    return [library.broadcast_arrays(x, column)[0] for x in (a, b)]


def shares(lists: Array, count: int, rows: int, columns: int) -> Array:
    """How full the grid of NumPy's lists is, in each cell of that many rows and columns."""
    lists = distinct(np.atleast_2d(lists), count)
    down, across = np.arange(lists.shape[-2]) // rows, np.arange(count) // columns
    areas = np.outer(np.bincount(down), np.bincount(across))
    cells = (down[:, None] * areas.shape[1] + lists // columns)[lists >= 0]
    live = np.bincount(cells, minlength=areas.size).reshape(areas.shape)
    return live / areas / math.prod(lists.shape[:-2])
