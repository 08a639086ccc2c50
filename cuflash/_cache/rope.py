"""`rope`: its checks, its NumPy path and its planner."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cuflash._attention.arguments import HOST_DATA
from cuflash._attention.bounds import check_range
from cuflash._core.arrays import Array, ArraySpec, DType, Indices, Shape, broadcasts_to
from cuflash._core.checks import check_flag, check_real
from cuflash._core.formats import FLOAT32, FLOAT64, FORMATS, format_of, gpu_format
from cuflash._core.layout import OuterAxes
from cuflash._core.operation import Operation
from cuflash._core.plan import Constants, PlanBuilder, Value, ceil_div, check_count
from cuflash._core.staging import has_vector_rows
from cuflash._core.view import VECTOR_BYTES, View, address_of
from cuflash._cuda import executor
from cuflash._cuda.arrays import as_array, as_array_beside, check_writable, upload

_THREADS = 128
_HEADS_A_THREAD = 4  # at most. They share the work of finding the angles


class Rope(NamedTuple):
    shape: Shape
    dtype: DType
    pairs: int  # that are rotated
    base: float  # of the frequencies, unless they are an array
    interleaved: bool
    frequency_dtype: DType

    def spec(self, name: str) -> ArraySpec:
        return ArraySpec(self.shape, self.dtype)


def rope(
    x: Array,
    positions: Indices,
    *,
    base: float = 10000.0,
    frequencies: Array | None = None,
    interleaved: bool = False,
    out: Array | None = None,
) -> Array:
    """Rotary embedding: turns pair i of each head's channels by position * frequency i radians.

    The angle is found in float64, so late positions are as accurate as early ones. The rotation is
    in float32, or float64 for float64, and is rounded once.

    Args:
        x: (..., T, H, D).
        positions: (..., T), whose batch axes broadcast: integers on the host, or int32 beside x.
        base: Frequency i is base ** (-2 i / D), and D must be even.
        frequencies: (R / 2,) in float32 or float64, on the host or beside x, in place of `base`.
            The first R channels are rotated, and the rest stay as they are.
        interleaved: Pair i is channels 2 i and 2 i + 1, rather than i and i + R / 2.
        out: Where to write the result. It may be x, and must otherwise overlap no argument.

    Returns:
        An array of x's shape and dtype.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype, device or option, before any launch.
    """
    given, x = x, as_array("x", x)
    format_of("x", x.dtype)
    if x.ndim < 3:
        raise ValueError(f"x has shape {x.shape}; it must be (..., T, H, D)")
    arrays = {"x": x, "positions": _take_positions(positions, x)}
    if frequencies is not None:
        arrays["frequencies"] = _take_frequencies(frequencies, x)
    elif x.shape[-1] % 2:
        raise ValueError(f"x has head dim {x.shape[-1]}; without frequencies it must be even")
    problem = Rope(
        x.shape,
        x.dtype,
        pairs=x.shape[-1] // 2 if frequencies is None else len(arrays["frequencies"]),
        base=check_real("base", base, 2.0**-126, 2.0**127, "positive and finite in float32"),
        interleaved=check_flag("interleaved", interleaved),
        frequency_dtype=FLOAT64.dtype if frequencies is None else arrays["frequencies"].dtype,
    )
    if not isinstance(x, np.ndarray):
        arrays |= {name: upload(a, x) for name, a in arrays.items() if isinstance(a, np.ndarray)}
    if out is None:
        return executor.run(ROPE, problem, arrays, ("out",))["out"]
    out = x if out is given else as_array_beside("out", out, "x", x)
    problem.spec("out").check("out", out)
    if out is x or _layout(out) == _layout(x):
        del arrays["x"]
    check_writable(out, arrays)
    return executor.run(ROPE, problem, {"out": out, **arrays}, ())["out"]


def _layout(array: Array) -> tuple[int, list[int]]:
    return address_of(array), View.of("", array).steps


def _take(name: str, value: Any, x: Array) -> Array:
    if not isinstance(value, HOST_DATA):
        return as_array_beside(name, value, "x", x)
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None


def _take_positions(value: Any, x: Array) -> Array:
    array, tokens = _take("positions", value, x), x.shape[:-2]
    if array.dtype != np.int32:
        if not isinstance(array, np.ndarray) or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"positions has dtype {array.dtype}; it must hold 32-bit integers")
        check_range("positions", array, -(2**31), 2**31 - 1)
        array = array.astype(np.int32)
    if array.shape[-1:] != tokens[-1:] or not broadcasts_to(array.shape, tokens):
        raise ValueError(f"positions has shape {array.shape}; it must be (..., T) = {tokens}")
    return array


def _take_frequencies(value: Any, x: Array) -> Array:
    array = _take("frequencies", value, x)
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu":
        array = array.astype(np.float64)
    if FORMATS.get(array.dtype) not in (FLOAT32, FLOAT64):
        raise TypeError(f"frequencies has dtype {array.dtype}; it must be float32 or float64")
    if array.ndim != 1 or 2 * len(array) > x.shape[-1]:
        raise ValueError(
            f"frequencies has shape {array.shape}; it must be (R / 2,), "
            f"with R at most x's head dim {x.shape[-1]}"
        )
    if isinstance(array, np.ndarray) and not np.isfinite(array).all():
        raise ValueError(f"frequencies holds {array[~np.isfinite(array)][0]}; each must be finite")
    return array


@np.errstate(all="ignore")  # like the kernel: infinities and NaN show in the result instead
def _on_cpu(problem: Rope, arrays: Mapping[str, Array]) -> None:
    out, pairs = arrays["out"], problem.pairs
    if "x" in arrays:
        out[...] = arrays["x"]
    frequencies = arrays.get("frequencies", problem.base ** (-np.arange(pairs) / pairs))
    angles = arrays["positions"][..., None, None] * frequencies.astype(np.float64)
    wide: Any = np.float64 if problem.dtype == np.float64 else np.float32
    cosines, sines = np.cos(angles).astype(wide), np.sin(angles).astype(wide)
    rotated = out[..., : 2 * pairs]
    first, second = np.s_[::2, 1::2] if problem.interleaved else np.s_[:pairs, pairs:]
    a, b = rotated[..., first].astype(wide), rotated[..., second].astype(wide)
    rotated[..., first], rotated[..., second] = a * cosines - b * sines, a * sines + b * cosines


def plan_rope(builder: PlanBuilder, problem: Rope, views: Mapping[str, View]) -> None:
    """Reads positions, any frequencies, and x or else out. Writes out."""
    builder.family, element = "portable", gpu_format("x", problem.dtype)
    *shape, heads, columns = problem.shape
    check_count(heads * columns + VECTOR_BYTES, "channels in a token")
    run, pairs = VECTOR_BYTES // element.bytes, problem.pairs
    rotated_pieces = ceil_div(pairs, run)
    pieces = rotated_pieces + ceil_div(columns - 2 * pairs, 2 * run) * ("x" in views)
    groups = ceil_div(heads, _HEADS_A_THREAD)
    threads = math.prod(shape) * groups * pieces
    if not threads:
        return
    arrays = {
        "x": views.get("x", views["out"]),
        "out": views["out"],
        "positions": views["positions"].broadcast(tuple(shape)),
    }
    outer = OuterAxes(shape, arrays.values(), threads + _THREADS)
    tokens: dict[str, Value] = {
        name: outer.values(view) | {"head": view.strides[-2] if name != "positions" else 0}
        for name, view in arrays.items()
    }
    edge = 2 * pairs if problem.interleaved else pairs
    table = views.get("frequencies")
    constants: Constants = {
        "Element": element.cuda,
        "Word": f"u{8 * element.bytes}",
        "Frequency": FORMATS[problem.frequency_dtype].cuda,
        "kHeads": ceil_div(heads, groups),
        "kInterleaved": problem.interleaved,
        "kAligned": not edge % run and all(has_vector_rows(arrays[x]) for x in ("x", "out")),
        **outer.constants,
    }
    builder.launch(
        builder.kernel("cache/rope.cu", constants, _THREADS, starts_early=True),
        ceil_div(threads, _THREADS),
        frequencies=table.start if table else None,
        frequency_step=table.strides[0] if table else None,
        ratio=problem.base ** (-1 / max(pairs, 1)),
        log2_ratio=-math.log2(problem.base) / max(pairs, 1),
        shape=outer.shape,
        heads=heads,
        columns=columns,
        pairs=pairs,
        rotated_pieces=rotated_pieces,
        pieces=pieces,
        **tokens,
    )


ROPE = Operation("rope", _on_cpu, plan_rope)
