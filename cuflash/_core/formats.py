"""The number formats, and the arithmetic that a dtype and a `precision` ask for."""

import functools
from typing import Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from cuflash._core.arrays import Array, DType

Precision: TypeAlias = Literal["default", "fast", "high"]
AttentionPrecision: TypeAlias = Literal[Precision, "8bit"]


class Format(NamedTuple):
    dtype: DType
    cuda: str  # the kernels' name for it

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize


FLOAT16 = Format(np.dtype(np.float16), "f16")
BFLOAT16 = Format(np.dtype(ml_dtypes.bfloat16), "bf16")
FLOAT32 = Format(np.dtype(np.float32), "float")
FLOAT64 = Format(np.dtype(np.float64), "double")
E4M3 = Format(np.dtype(ml_dtypes.float8_e4m3fn), "e4m3")
"""FP8. It is only stored, beside a scale, and so is none of FORMATS."""
E4M3_LARGEST = 448.0

HALVES = (FLOAT16, BFLOAT16)
FORMATS = {each.dtype: each for each in (*HALVES, FLOAT32, FLOAT64)}
FORMAT_NAMES = "float16, bfloat16, float32 or, on the CPU, float64"


def format_of(name: str, dtype: DType) -> Format:
    if dtype not in FORMATS:
        raise TypeError(f"{name} has dtype {dtype}; it must be {FORMAT_NAMES}")
    return FORMATS[dtype]


def gpu_format(name: str, dtype: DType) -> Format:
    if FORMATS.get(dtype, FLOAT64) is FLOAT64:
        raise TypeError(
            f"{name} has dtype {dtype}; on a GPU it must be float16, bfloat16 or float32"
        )
    return FORMATS[dtype]


@np.errstate(all="ignore")
def flushed(x: Array) -> Array:
    """As a GPU reads NumPy's x: what is too small for a normal float32 is 0, and keeps its sign."""
    return np.where(abs(x) < np.finfo(np.float32).tiny, np.copysign(np.zeros_like(x), x), x)


@np.errstate(all="ignore")
def to_e4m3(x: Array, scale: Array | float = 1.0) -> Array:
    """NumPy's x / scale, divided in float32 and rounded to nearest. It saturates, and 0 stays 0."""
    x, scale = flushed(x), flushed(np.asarray(scale, np.float32))
    ratio = np.where(x == 0, x, x / scale).astype(np.float32)
    saturated = ratio.clip(-E4M3_LARGEST, E4M3_LARGEST)
    return np.where(np.isnan(ratio), np.nan, saturated).astype(E4M3.dtype)  # the GPU's one NaN


class Arithmetic(NamedTuple):
    """What `precision` means for arrays of one format. docs/accuracy.md gives the reasons."""

    element: Format  # in memory
    real: Format  # of attention's softmax and sums
    widens: bool  # whether that is float64 for arrays of float32
    refines: bool  # whether P and dS are multiplied in two parts, and delta is found anew
    splits_floats: bool  # whether attention multiplies float32 as a TF32 part and the rest
    saves_residual: bool  # whether the backward pass gets what rounding took from the output
    parts: int  # of bfloat16, in which matmul multiplies float32; otherwise 1
    eight_bits: bool  # whether attention rounds its products' operands to bytes

    @classmethod
    @functools.cache
    def of(cls, dtype: DType, precision: AttentionPrecision) -> "Arithmetic":
        element = FORMATS[dtype]
        single, high = element is FLOAT32, precision == "high"
        return cls(
            element,
            real=FLOAT64 if element is FLOAT64 or (single and high) else FLOAT32,
            widens=single and high,
            refines=high,
            splits_floats=single and precision == "default",
            saves_residual=element in HALVES and precision == "default",
            parts=(2 if precision == "fast" else 3) if single else 1,
            eight_bits=precision == "8bit",
        )
