"""Strided arrays as a planner sees them: a shape and strides, but no address."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from cuflash._core.arrays import Array, Shape

VECTOR_BYTES = 16
"""The width of the kernels' loads and stores, and so the alignment they need."""


def address_of(array: Array) -> int:
    """Of the first element of a NumPy or CuPy array."""
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


class Pointer(NamedTuple):
    """A byte offset from the address of a named buffer."""

    buffer: str
    offset: int = 0


class View(NamedTuple):
    """A strided array. `start` is its first element, and strides are in bytes."""

    start: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    aligned: bool = True  # whether the first element lies on a multiple of VECTOR_BYTES

    @classmethod
    def contiguous(cls, start: Pointer, shape: Sequence[int], itemsize: int) -> Self:
        strides = tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(start, tuple(shape), strides, itemsize)

    @classmethod
    def of(cls, name: str, array: Array) -> Self:
        """Of a NumPy or CuPy array."""
        aligned = not address_of(array) % VECTOR_BYTES
        return cls(Pointer(name), array.shape, array.strides, array.itemsize, aligned)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest byte of a non-empty view and one past the highest, relative to `start`."""
        reaches = [
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.itemsize

    @property
    def extent(self) -> int:
        """How many elements a row-major array has room for, with any padding of its rows."""
        if not self.shape or 0 in self.shape:
            return math.prod(self.shape)
        return self.shape[0] * self.strides[0] // self.itemsize

    def with_axes(self, axes: Iterable[int]) -> Self:
        """Only these, in this order."""
        kept = [(self.shape[axis], self.strides[axis]) for axis in axes]
        return self._replace(shape=tuple(x for x, _ in kept), strides=tuple(x for _, x in kept))

    def columns(self, first: int, count: int) -> Self:
        """Up to so many of the last axis. `first` must keep the rows' alignment."""
        start = self.start._replace(offset=self.start.offset + first * self.strides[-1])
        shape = (*self.shape[:-1], min(count, self.shape[-1] - first))
        return self._replace(start=start, shape=shape)

    def with_new_axis(self, axis: int) -> Self:
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        strides = (*self.strides[:axis], self.itemsize, *self.strides[axis:])
        return self._replace(shape=shape, strides=strides)

    def transposed(self) -> Self:
        """With its last two axes swapped."""
        return self.with_axes([*range(len(self.shape) - 2), -1, -2])

    def broadcast(self, shape: Shape) -> Self:
        if len(self.shape) < len(shape):
            return self.with_new_axis(0).broadcast(shape)
        axes = zip(self.shape, self.strides, shape, strict=True)
        return self._replace(shape=shape, strides=tuple(x * (n == full) for n, x, full in axes))

    @property
    def steps(self) -> list[int]:
        """The strides, with 0 for an axis of one element, so that any index stays on it."""
        return [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
