"""Arrays apart from any library: their types, and what a call needs to know of one."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or CuPy array. CuPy is optional, so the type cannot name it."""


Arrays: TypeAlias = dict[str, Array]
Indices: TypeAlias = Any
"""Integers on the host (an int, a list, a NumPy array), or an int32 array on the GPU."""

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]


def broadcasts_to(shape: Shape, full: Shape) -> bool:
    sizes = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(size in (1, needed) for size, needed in sizes)


class ArraySpec(NamedTuple):
    shape: Shape
    dtype: DType

    def check(self, name: str, array: Array) -> None:
        if array.shape != self.shape:
            raise ValueError(f"{name} has shape {array.shape}; it must be {self.shape}")
        if array.dtype != self.dtype:
            raise TypeError(f"{name} has dtype {array.dtype}; it must be {self.dtype}")
