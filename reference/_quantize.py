"""Rounding to FP8, as to a whole number of its last places."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
_LARGEST, _DIGITS, _FINEST_PLACE = 448, 4, -9


def _normal(x: NDArray[Any]) -> NDArray[Any]:
    """Whatever is under 2^-126 counts as a zero of its sign."""
    return np.where(abs(x) < 2.0**-126, np.copysign(np.zeros_like(x), x), x)


def rounded(x: ArrayLike, scale: ArrayLike) -> NDArray[Any]:
    """The FP8 value nearest to float32's x / scale, and of two the even one. 0 stays 0."""
    x, scale = _normal(np.asarray(x, np.float64)), _normal(np.asarray(scale, np.float32))
    with np.errstate(all="ignore"):
        ratio = np.where(x == 0, x, x / scale).astype(np.float32)
    ratio = np.clip(ratio, -_LARGEST, _LARGEST)
    place = np.maximum(np.frexp(ratio)[1] - _DIGITS, _FINEST_PLACE)
    nearest: NDArray[Any] = np.ldexp(np.rint(np.ldexp(ratio, -place)), place)
    return np.where(np.isnan(ratio), np.nan, nearest).astype(FP8)


def quantize(x: ArrayLike, axis: Any = None) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """`cuflash.quantize`, whose results have the same dtypes here."""
    axis = tuple(axis) if isinstance(axis, list) else axis
    peak = np.max(np.abs(np.asarray(x, np.float64)), axis, keepdims=True, initial=0)
    scale = np.asarray(_normal(peak / _LARGEST), np.float32)
    return rounded(x, scale), scale
