"""`softmax`: checks the call, then hands it to the GPU or runs the online normaliser in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cuflash._core.arrays import Array
from cuflash._core.checks import is_integer
from cuflash._core.formats import format_of
from cuflash._core.operation import Operation
from cuflash._cuda import executor
from cuflash._cuda.arrays import as_array
from cuflash._softmax.planner import Problem, plan_softmax

_TILE = 4096


def softmax(x: Array, axis: int = -1) -> Array:
    """exp(x) / sum(exp(x)) along an axis, summed in float32, for finite values of any size.

    -inf gives 0, also where the whole row is -inf. A row with NaN or +inf gives NaN.

    Args:
        x: A GPU array, which gives a CuPy array, or a NumPy array.
        axis: Any axis of x, of any length.

    Returns:
        An array of x's shape and dtype, with its axes in the same order in memory.

    Raises:
        ValueError, TypeError: For a wrong dtype or axis, before any launch.
    """
    x = as_array("x", x)
    format_of("x", x.dtype)
    if not is_integer(axis):
        raise TypeError(f"axis is {axis!r}; it must be an integer")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis is {axis}; it must be one of the {x.ndim} axes of shape {x.shape}")
    axis = int(axis) % x.ndim
    if x.flags.c_contiguous:
        return _run(x, axis)
    order = sorted(range(x.ndim), key=lambda i: -abs(x.strides[i]) or -np.inf)  # repeats first
    out = _run(x.transpose(order), order.index(axis))
    return out.transpose([order.index(i) for i in range(x.ndim)])


def _run(x: Array, axis: int) -> Array:
    return executor.run(SOFTMAX, Problem(axis, x.shape, x.dtype), {"x": x}, ("out",))["out"]


@np.errstate(all="ignore")  # like the kernel: infinities and NaN show in the result instead
def _on_cpu(problem: Problem, arrays: Mapping[str, Array]) -> None:
    x, out = (np.moveaxis(np.asarray(arrays[name]), problem.axis, -1) for name in ("x", "out"))
    wide: Any = np.float64 if x.dtype == np.float64 else np.float32
    tiles = [slice(first, first + _TILE) for first in range(0, x.shape[-1], _TILE)]
    # `total` sums exp(x - peak) so far, and shrinks whenever the peak grows. A finite start keeps
    # -inf - -inf out.
    peak = np.full((*x.shape[:-1], 1), np.finfo(wide).min)
    total = np.zeros_like(peak)
    for tile in tiles:
        values = x[..., tile].astype(wide, order="C")
        previous, peak = peak, np.maximum(peak, values.max(axis=-1, keepdims=True))
        total = total * np.exp(previous - peak) + np.exp(values - peak).sum(axis=-1, keepdims=True)
    divisor = np.maximum(total, 1)  # the peak itself adds 1, so this changes only rows of -inf
    for tile in tiles:
        out[..., tile] = np.exp(x[..., tile].astype(wide) - peak) / divisor


SOFTMAX = Operation("softmax", _on_cpu, plan_softmax)
