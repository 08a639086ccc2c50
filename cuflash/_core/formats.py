"""The number formats, and the arithmetic that a dtype and a `precision` ask for."""

from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from cuflash._core.arrays import DType

Precision: TypeAlias = Literal["default", "fast", "high"]

DTYPES: tuple[DType, ...] = tuple(
    map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
)


ELEMENTS = {"float16": "f16", "bfloat16": "bf16", "float32": "float"}
"""The kernels' name for each dtype."""


def check_element(name: str, dtype: DType) -> None:
    if dtype.name not in ELEMENTS:
        raise TypeError(
            f"{name} has dtype {dtype}; on a GPU it must be float16, bfloat16 or float32"
        )
