"""What a matmul call asks for, checked once and apart from any array library."""

import numbers
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from cuflash._core.arrays import ArraySpec, DType, Shape, broadcasts_to
from cuflash._core.checks import check_choice, check_real
from cuflash._core.formats import (
    BFLOAT16,
    E4M3,
    FLOAT32,
    FORMAT_NAMES,
    FORMATS,
    Arithmetic,
    Precision,
    format_of,
)

Rung: TypeAlias = Literal["uncoalesced", "coalesced", "shared", "registers", "tensor_core"]
KernelName: TypeAlias = Literal["auto", "hopper", "portable"] | Rung

LADDER: tuple[Rung, ...] = get_args(Rung)
"""The teaching kernels, slowest first. Each adds one idea to the one before."""

_KERNELS = ("auto", "hopper", "portable", *LADDER)
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)

SCALES = ("a_scale", "b_scale")


class Options(NamedTuple):
    """The keyword arguments that shape the computation. `check_options` makes them."""

    out_dtype: str | None = None
    precision: Precision = "default"
    kernel: KernelName = "auto"


class Problem(NamedTuple):
    """A valid call. Each example is (rows, depth) times (depth, columns). `describe` makes it."""

    batch_shape: Shape
    rows: int
    columns: int
    depth: int
    a_is_vector: bool  # and so one row, which the result has no axis for
    b_is_vector: bool  # likewise one column
    dtype: DType
    out_dtype: DType
    options: Options
    factor: float = 1.0  # the product of those scales that are numbers

    @property
    def is_fp8(self) -> bool:
        return self.dtype == E4M3.dtype

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic.of(self.dtype, self.options.precision)

    def spec(self, name: Literal["out"]) -> ArraySpec:
        rows = () if self.a_is_vector else (self.rows,)
        columns = () if self.b_is_vector else (self.columns,)
        return ArraySpec((*self.batch_shape, *rows, *columns), self.out_dtype)


def check_options(*, out_dtype: Any, precision: Any, kernel: Any) -> Options:
    check_choice("precision", precision, get_args(Precision))
    check_choice("kernel", kernel, _KERNELS)
    if out_dtype is None:
        return Options(None, precision, kernel)
    try:
        return Options(FORMATS[np.dtype(out_dtype)].dtype.name, precision, kernel)
    except (KeyError, TypeError, ValueError):
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be {FORMAT_NAMES}") from None


def describe(a: ArraySpec, b: ArraySpec, options: Options, out: ArraySpec | None = None) -> Problem:
    """Checks that the arrays fit together, by the rules of `numpy.matmul`."""
    for name, array in (("a", a), ("b", b), ("out", out)):
        if array is not None and (name == "out" or array.dtype != E4M3.dtype):
            format_of(name, array.dtype)
    if b.dtype != a.dtype:
        raise TypeError(f"b has dtype {b.dtype}; it must match a's {a.dtype}")
    if not a.shape or not b.shape:
        raise ValueError(f"{'b' if a.shape else 'a'} has shape (); it must have at least one axis")
    rows, depth = (1, *a.shape)[-2:]
    b_depth, columns = b.shape[-2:] if len(b.shape) > 1 else (*b.shape, 1)
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    if b_depth != depth:
        raise ValueError(f"{shapes}; a's {depth} columns must match b's {b_depth} rows")
    try:
        batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"{shapes}; their batch axes must broadcast together") from None
    usual = BFLOAT16 if a.dtype == E4M3.dtype else a
    out_dtype = np.dtype(options.out_dtype or (out or usual).dtype)
    vectors = len(a.shape) == 1, len(b.shape) == 1
    problem = Problem(batch_shape, rows, columns, depth, *vectors, a.dtype, out_dtype, options)
    if out is not None and out.shape != problem.spec("out").shape:
        raise ValueError(f"out has shape {out.shape}; it must be {problem.spec('out').shape}")
    if out is not None and out.dtype != out_dtype:
        raise TypeError(f"out has dtype {out.dtype}; it must match out_dtype, {out_dtype}")
    return problem


def is_number(scale: Any) -> bool:
    is_scalar = isinstance(scale, np.ndarray) and scale.ndim == 0
    return is_scalar or isinstance(scale, numbers.Number | np.generic)


def with_scales(problem: Problem, scales: Mapping[str, Any]) -> Problem:
    """Checks the scales that are given: numbers, or anything with a shape and a dtype."""
    factor, needed = 1.0, "finite, and 0 or normal, in float32"
    for name, scale in scales.items():
        if not problem.is_fp8:
            raise TypeError(
                f"{name} is given, and a has dtype {problem.dtype}; scales need {E4M3.dtype}"
            )
        if is_number(scale):
            number = check_real(name, scale, -_LARGEST, _LARGEST, needed)
            if 0 < abs(number) < _SMALLEST:
                raise ValueError(f"{name} is {number!r}; it must be {needed}")
            factor *= number
            continue
        if scale.dtype != FLOAT32.dtype:
            raise TypeError(f"{name} has dtype {scale.dtype}; it must be float32, or a number")
        core = (problem.rows, 1) if name == "a_scale" else (1, problem.columns)
        full, shape = (*problem.batch_shape, *core), scale.shape
        if not broadcasts_to(shape, full):
            raise ValueError(f"{name} has shape {shape}; it must broadcast to {full}")
    return problem._replace(factor=factor)
