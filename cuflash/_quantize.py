"""`quantize`: its checks, its NumPy path and its planner."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuflash._core.arrays import Array, ArraySpec, DType, Shape
from cuflash._core.checks import is_integer
from cuflash._core.formats import (
    E4M3,
    E4M3_LARGEST,
    FLOAT32,
    flushed,
    format_of,
    gpu_format,
    to_e4m3,
)
from cuflash._core.layout import OuterAxes, merge_axes
from cuflash._core.operation import Operation
from cuflash._core.plan import Constants, PlanBuilder, Zero, ceil_div
from cuflash._core.view import VECTOR_BYTES, View
from cuflash._cuda import executor
from cuflash._cuda.arrays import as_array

_THREADS = 256


class Quantizing(NamedTuple):
    shape: Shape
    dtype: DType
    axes: tuple[int, ...]  # along which elements share a scale

    @classmethod
    def of(cls, x: Array, axis: Any) -> "Quantizing":
        format_of("x", x.dtype)
        given = range(x.ndim) if axis is None else [axis] if is_integer(axis) else axis
        if not isinstance(given, tuple | list | range) or not all(map(is_integer, given)):
            raise TypeError(f"axis is {axis!r}; it must be an integer, a tuple of them, or None")
        axes = {int(each) % x.ndim for each in given if -x.ndim <= each < x.ndim}
        if len(axes) < len(given):
            raise ValueError(f"axis is {axis}; it must name axes of shape {x.shape}, each once")
        return cls(x.shape, x.dtype, tuple(sorted(axes)))

    def spec(self, name: str) -> ArraySpec:
        if name == "out":
            return ArraySpec(self.shape, E4M3.dtype)
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
        return ArraySpec(kept, FLOAT32.dtype)


def quantize(x: Array, axis: int | Sequence[int] | None = None) -> tuple[Array, Array]:
    """Rounds x to FP8 (`float8_e4m3fn`), so that x is nearly `x8 * scale`.

    Args:
        x: A GPU array, which gives CuPy arrays, or a NumPy array.
        axis: The axes along which elements share a scale; by default, all.

    Returns:
        (x8, scale). `scale` is float32, and keeps those axes with a size of 1. It is the largest
        magnitude along them over 448, which is FP8's largest: 0 if all are zero, and not finite if
        any is not.

    Raises:
        ValueError, TypeError: For a wrong dtype or axis, before any launch.
    """
    x = as_array("x", x)
    arrays = executor.run(QUANTIZE, Quantizing.of(x, axis), {"x": x}, ("out", "scale"))
    return arrays["out"], arrays["scale"]


@np.errstate(all="ignore")  # like the kernel: infinities and NaN show in the result instead
def _on_cpu(problem: Quantizing, arrays: Mapping[str, Array]) -> None:
    sizes = np.abs(arrays["x"], dtype=np.promote_types(problem.dtype, np.float32))
    arrays["scale"][...] = flushed(sizes.max(problem.axes, keepdims=True, initial=0) / E4M3_LARGEST)
    arrays["out"][...] = to_e4m3(arrays["x"], arrays["scale"])


def plan_quantize(builder: PlanBuilder, problem: Quantizing, views: Mapping[str, View]) -> None:
    """Reads x. Writes out and scale, which must be contiguous."""
    builder.family, element = "portable", gpu_format("x", problem.dtype)
    if count := math.prod(views["scale"].shape):
        builder.steps.append(Zero(views["scale"].start, count))
    if 0 in problem.shape:
        return
    shape = problem.shape or (1,)
    arrays = [views[name].broadcast(shape) for name in ("x", "out", "scale")]
    sizes, axes = merge_axes(shape, arrays)
    x, out, scale = (view.with_axes(axes or [0]) for view in arrays)
    pieces = ceil_div(sizes[-1], VECTOR_BYTES)
    threads = math.prod(sizes[:-1]) * pieces
    outer = OuterAxes(sizes[:-1], (x, out, scale), threads + _THREADS)
    source, target, scales = (outer.values(v) | {"columns": sizes[-1]} for v in (x, out, scale))
    for finds_scales in (True, False):
        constants: Constants = {
            "Element": element.cuda,
            "Word": f"u{8 * element.bytes}",
            "kFindsScales": finds_scales,
            "kScalesVary": scale.strides[-1] != 0,
            **outer.constants,
        }
        builder.launch(
            builder.kernel("quantize.cu", constants, _THREADS, starts_early=True),
            ceil_div(threads, _THREADS),
            rows={"source": source, "target": target, "shape": outer.shape, "pieces": pieces},
            scales=scales,
        )


QUANTIZE = Operation("quantize", _on_cpu, plan_quantize)
