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
    library, rows = library_of(lists), math.prod(lists.shape[:-1])
    columns = library.where((lists >= 0) & (lists < count), lists, count)
    places = library.arange(rows)[:, None], columns.reshape(rows, lists.shape[-1])
    grid = library.zeros((rows, count + 1), bool)
    if hasattr(grid, "at"):  # JAX's
        grid = grid.at[places].set(True)
    else:
        grid[places] = True
    return grid[:, :count].reshape(*lists.shape[:-1], count)


def union(lists: Array, other: Array, count: int) -> Array:
    """`other` is lists too, or a grid of bools."""
    library = library_of(lists)
    if other.dtype == np.bool_:
        other = library.where(other, library.arange(count, dtype=np.int32), -1)
    return library.concatenate(_with_equal_rows(lists, other), axis=-1)


def intersection(lists: Array, other: Array) -> Array:
    """`other` is lists too, or a grid of bools."""
    library = library_of(lists)
    lists, other = _with_equal_rows(lists, other)
    if not (lists.size and other.size):
        return lists[..., :0]
    if other.dtype == np.bool_:
        kept = library.take_along_axis(other, lists.clip(0, other.shape[-1] - 1), axis=-1)
    else:
        kept = (lists[..., None] == other[..., None, :]).any(axis=-1)
    return library.where(kept, lists, -1)


def _with_equal_rows(*arrays: Array) -> list[Array]:
    library, rows = library_of(arrays[0]), np.broadcast_shapes(*(x.shape[:-1] for x in arrays))
    return [library.broadcast_to(x, (*rows, (1, *x.shape)[-1])) for x in arrays]


def shares(lists: Array, count: int, rows: int, columns: int) -> Array:
    """How full the grid of NumPy's lists is, in each cell of that many rows and columns."""
    lists = distinct(np.atleast_2d(lists), count)
    down, across = np.arange(lists.shape[-2]) // rows, np.arange(count) // columns
    areas = np.outer(np.bincount(down), np.bincount(across))
    cells = (down[:, None] * areas.shape[1] + lists // columns)[lists >= 0]
    live = np.bincount(cells, minlength=areas.size).reshape(areas.shape)
    return live / areas / math.prod(lists.shape[:-2])
