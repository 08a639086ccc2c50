"""`matmul`: checks the call, then hands it to the GPU or multiplies tile by tile in NumPy."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cuflash._core.arrays import Array, ArraySpec, DType, Shape
from cuflash._core.checks import check_automatic
from cuflash._core.formats import Precision
from cuflash._core.operation import Operation
from cuflash._cuda import executor
from cuflash._cuda.arrays import as_array, as_array_beside, check_writable
from cuflash._matmul.planner import plan_matmul
from cuflash._matmul.problem import (
    SCALES,
    KernelName,
    Options,
    Problem,
    check_options,
    describe,
    is_number,
    with_scales,
)

_TILE = 512
_DEFAULTS = Options()


def matmul(
    a: Array,
    b: Array,
    a_scale: float | Array | None = None,
    b_scale: float | Array | None = None,
    *,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
    precision: Precision = "default",
    kernel: KernelName = "auto",
) -> Array:
    """The matrix product, as `numpy.matmul` defines it, summed in float32 and rounded once.

    GPU arrays run the CUDA kernels on the current stream and give a CuPy array. NumPy arrays are
    multiplied tile by tile on the CPU.

    Args:
        a: (..., M, K), or a vector (K,).
        b: (..., K, N), or a vector (K,), of a's dtype. The batch axes broadcast.
        a_scale, b_scale: Only for FP8 (`float8_e4m3fn`), where the product is that of
            `a * a_scale` and `b * b_scale`. Each is a number, or a float32 array that broadcasts
            to (..., M, 1) and to (..., 1, N).
        out: Where to write the result. It must not overlap an input.
        out_dtype: The result's dtype; by default that of `out`, or else of the inputs, or
            bfloat16 for FP8.
        precision: "fast" multiplies float32 to 16 significant bits in place of 24. "high" widens
            FP8 to 16 bits, whose sums are finer. For other dtypes it is the same as the default.
        kernel: "hopper" or "portable" forces one of the fast kernels. "uncoalesced", "coalesced",
            "shared", "registers" and "tensor_core" are a ladder of simple ones, for study.

    Returns:
        (..., M, N), without the axis that a vector lacks. Two vectors give an array with no axes.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype, device or option, before any launch.
    """
    options = _DEFAULTS
    if out_dtype is not None or precision is not options.precision or kernel is not options.kernel:
        options = check_options(out_dtype=out_dtype, precision=precision, kernel=kernel)
    a = as_array("a", a)
    b = as_array_beside("b", b, "a", a)
    if out is not None:
        out = as_array_beside("out", out, "a", a)
    given = None if out is None else ArraySpec(out.shape, out.dtype)
    problem = _describe(a.shape, a.dtype, b.shape, b.dtype, options, given)
    arrays = {"a": a, "b": b}
    if a_scale is not None or b_scale is not None:
        scales = {n: x for n, x in zip(SCALES, (a_scale, b_scale), strict=True) if x is not None}
        held = {n: as_array_beside(n, x, "a", a) for n, x in scales.items() if not is_number(x)}
        problem, arrays = with_scales(problem, scales | held), arrays | held
    if out is not None:
        check_writable(out, arrays)
        arrays["out"] = out
    return executor.run(MATMUL, problem, arrays, ("out",) if out is None else ())["out"]


@functools.lru_cache(maxsize=1024)
def _describe(
    a: Shape, a_dtype: DType, b: Shape, b_dtype: DType, options: Options, out: ArraySpec | None
) -> Problem:
    return describe(ArraySpec(a, a_dtype), ArraySpec(b, b_dtype), options, out)


@np.errstate(all="ignore")  # like the kernels: infinities and NaN show in the result instead
def _on_cpu(problem: Problem, arrays: Mapping[str, Array]) -> None:
    """Reads a, b and any scales, and writes out. It widens only one tile of each at a time."""
    a, b, out = (np.asarray(arrays[name]) for name in ("a", "b", "out"))
    if problem.b_is_vector:
        b, out = b[..., None], out[..., None]
    if problem.a_is_vector:
        a, out = a[None], out[..., None, :]
    wide: Any = np.float64 if np.float64 in (problem.dtype, problem.out_dtype) else np.float32
    scales = [np.broadcast_to(arrays[name], out.shape) for name in SCALES if name in arrays]
    for rows, columns in itertools.product(_tiles(problem.rows), _tiles(problem.columns)):
        sums = np.zeros(out[..., rows, columns].shape, np.float64 if problem.is_fp8 else wide)
        for depth in _tiles(problem.depth):
            sums += a[..., rows, depth].astype(wide) @ b[..., depth, columns].astype(wide)
        for scale in scales if problem.depth else ():  # an empty sum is 0, as on a GPU
            sums *= scale[..., rows, columns]
        out[..., rows, columns] = sums * problem.factor if problem.is_fp8 else sums


def _tiles(size: int) -> list[slice]:
    return [slice(first, first + _TILE) for first in range(0, size, _TILE)]


MATMUL = Operation(
    "matmul",
    _on_cpu,
    plan_matmul,
    lambda problem: check_automatic("kernel", problem.options.kernel),
)
