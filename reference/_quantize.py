"""Rounding to FP8, by searching a list of its values."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
_SIZES = np.arange(127, dtype=np.uint8).view(FP8).astype(np.float64)  # ascending, from 0 to 448


def _normal(x: NDArray[Any]) -> NDArray[Any]:
    """Whatever is under 2^-126 counts as a zero of its sign."""
    return np.where(abs(x) < 2.0**-126, np.copysign(np.zeros_like(x), x), x)


def rounded(x: ArrayLike, scale: ArrayLike) -> NDArray[Any]:
    """The FP8 value nearest to float32's x / scale, and of two the even one. 0 stays 0."""
    x, scale = _normal(np.asarray(x, np.float64)), _normal(np.asarray(scale, np.float32))
    with np.errstate(all="ignore"):
        ratio = np.where(x == 0, x, x / scale).astype(np.float32)
    halfway = (_SIZES[:-1] + _SIZES[1:]) / 2
    low, high = (np.searchsorted(halfway, abs(ratio), side) for side in ("left", "right"))
    nearest = np.copysign(_SIZES[np.where(low % 2, high, low)], ratio)
    return np.where(np.isnan(ratio), np.nan, nearest).astype(FP8)


def quantize(x: ArrayLike, axis: Any = None) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """`cuflash.quantize`, whose results have the same dtypes here."""
    axis = tuple(axis) if isinstance(axis, list) else axis
    peak = np.max(np.abs(np.asarray(x, np.float64)), axis, keepdims=True, initial=0)
    scale = np.asarray(_normal(peak / _SIZES[-1]), np.float32)
    return rounded(x, scale), scale
