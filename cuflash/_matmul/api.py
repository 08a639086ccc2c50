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
from cuflash._matmul.problem import KernelName, Options, Problem, check_options, describe

_TILE = 512
_DEFAULTS = Options()


def matmul(
    a: Array,
    b: Array,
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
        out: Where to write the result. It must not overlap an input.
        out_dtype: The result's dtype; by default that of `out`, or else of the inputs.
        precision: "fast" multiplies float32 to 16 significant bits in place of 24. "high" is
            the same as the default, whose 16-bit results have only their own rounding.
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
    """Reads a and b, and writes out. Only one tile of each is ever held in the type of the sums."""
    a, b, out = (np.asarray(arrays[name]) for name in ("a", "b", "out"))
    if problem.b_is_vector:
        b, out = b[..., None], out[..., None]
    if problem.a_is_vector:
        a, out = a[None], out[..., None, :]
    wide: Any = np.float64 if np.float64 in (problem.dtype, problem.out_dtype) else np.float32
    for rows, columns in itertools.product(_tiles(problem.rows), _tiles(problem.columns)):
        sums = np.zeros(out[..., rows, columns].shape, wide)
        for depth in _tiles(problem.depth):
            sums += a[..., rows, depth].astype(wide) @ b[..., depth, columns].astype(wide)
        out[..., rows, columns] = sums


def _tiles(size: int) -> list[slice]:
    return [slice(first, first + _TILE) for first in range(0, size, _TILE)]


MATMUL = Operation(
    "matmul",
    _on_cpu,
    plan_matmul,
    lambda problem: check_automatic("kernel", problem.options.kernel),
)
