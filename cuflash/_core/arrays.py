"""Arrays apart from any library: their types, and what a call needs to know of one."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or CuPy array. CuPy is optional, so the type cannot name it."""


Indices: TypeAlias = Any
"""Integers on the host (an int, a list, a NumPy array), or an int32 array on the GPU."""

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]


class ArraySpec(NamedTuple):
    shape: Shape
    dtype: DType
