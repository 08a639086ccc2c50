"""Folds the axes of strided views into the few that a kernel or a tensor map has."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

from cuflash._core.plan import Constants, TensorMap, Value, round_up
from cuflash._core.view import VECTOR_BYTES, Pointer, View

MAX_PLANES = 2**31


def merge_axes(shape: Sequence[int], views: Collection[View]) -> tuple[list[int], list[int]]:
    """Joins those neighbours among the leading axes, `shape`, that every view steps through evenly.

    Returns the sizes of the joined axes, and for each the original axis whose stride it has.
    """
    sizes: list[int] = []
    axes: list[int] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if axes and all(v.strides[axes[-1]] == size * v.strides[axis] for v in views):
            sizes[-1] *= size
            axes[-1] = axis
        else:
            sizes.append(size)
            axes.append(axis)
    return sizes or [1], axes


class OuterAxes:
    """The leading axes that some views share, merged, as a kernel takes them that has a row for
    each thread. There are one, or a multiple of four, so that few variants serve every rank."""

    def __init__(self, shape: Sequence[int], views: Collection[View], highest_index: int) -> None:
        sizes, self._axes = merge_axes(shape, views)
        rank = 1 if len(sizes) == 1 else round_up(len(sizes), 4)
        self.shape = [1] * (rank - len(sizes)) + sizes
        index = "u32" if highest_index < 2**32 else "u64"
        self.constants: Constants = {"kOuterAxes": rank, "Index": index}

    def values(self, view: View) -> dict[str, Value]:
        strides = [0] * (len(self.shape) - len(self._axes)) + [view.strides[x] for x in self._axes]
        return {"data": view.start, "strides": strides, "step": view.strides[-1]}


class Planes(NamedTuple):
    """Any axes of a view as one, which steps by the greatest common divisor of their strides."""

    stride: int
    lowest: int  # bytes from the view's first element to its lowest plane
    total: int

    @classmethod
    def of(cls, view: View, axes: Iterable[int]) -> Self:
        planes = view.with_axes(axis for axis in axes if view.shape[axis] > 1)
        stride = math.gcd(*planes.strides) or VECTOR_BYTES
        low, high = planes.bounds
        return cls(stride, low, (high - view.itemsize - low) // stride + 1)

    @property
    def origin(self) -> int:
        """The plane of the view's first element."""
        return -self.lowest // self.stride

    def tensor_map(self, view: View, row_axis: int, box_rows: int, box_columns: int) -> TensorMap:
        """A map with the axes (column, row, plane), swizzled across the width of its box."""
        rows = view.shape[row_axis]
        return TensorMap(
            start=Pointer(view.start.buffer, view.start.offset + self.lowest),
            itemsize=view.itemsize,
            shape=(view.shape[-1], rows, self.total),
            strides=(view.strides[row_axis] if rows > 1 else VECTOR_BYTES, self.stride),
            box=(box_columns, box_rows, 1),
            swizzle_bytes=box_columns * view.itemsize,
            extent=view.bounds[1] - self.lowest,
        )
