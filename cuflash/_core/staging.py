"""Copies arrays that the kernels cannot use as they lie, through scratch memory."""

import math

from cuflash._core.layout import OuterAxes
from cuflash._core.plan import Constants, PlanBuilder, Value, ceil_div, round_up
from cuflash._core.view import VECTOR_BYTES, View

_THREADS = 256
_LINE_BYTES = 128
_LONG_ROW_BYTES = 1024


def has_aligned_rows(view: View) -> bool:
    """Whether the last axis is contiguous and every row starts on a vector's boundary."""
    is_even = not any(step % VECTOR_BYTES for step in view.steps[:-1])
    return view.aligned and view.strides[-1] == view.itemsize and is_even


def has_vector_rows(view: View) -> bool:
    """Whether the last axis is contiguous and every row is a whole number of aligned vectors."""
    return has_aligned_rows(view) and view.shape[-1] * view.itemsize % VECTOR_BYTES == 0


def padded_columns(columns: int, itemsize: int) -> int:
    return round_up(columns, VECTOR_BYTES // itemsize)


def scratch_like(builder: PlanBuilder, view: View) -> View:
    """An array of the same shape, but with vector rows. Long rows start on a cache line."""
    columns = padded_columns(view.shape[-1], view.itemsize)
    is_long = columns * view.itemsize > _LONG_ROW_BYTES
    stored = (*view.shape[:-1], round_up(columns, _LINE_BYTES // view.itemsize if is_long else 1))
    start = builder.scratch(math.prod(stored) * view.itemsize)
    return View.contiguous(start, stored, view.itemsize)._replace(shape=(*stored[:-1], columns))


def without_repeats(view: View, broadcast_axes: int) -> View:
    """The view with those of its first `broadcast_axes` that only repeat cut to one element."""
    axes = enumerate(zip(view.shape, view.strides, strict=True))
    return view._replace(
        shape=tuple(1 if i < broadcast_axes and not stride else size for i, (size, stride) in axes)
    )


def stage(builder: PlanBuilder, view: View, broadcast_axes: int) -> View:
    """A copy with vector rows, padded with zeros. The first `broadcast_axes` may stay broadcast."""
    source = without_repeats(view, broadcast_axes)
    target = scratch_like(builder, source)
    copy(builder, source, target)
    return target.broadcast((*view.shape[:-1], target.shape[-1]))


def fill(builder: PlanBuilder, target: View, bits: int = 0) -> None:
    copy(builder, target._replace(shape=(*target.shape[:-1], 0)), target, bits)


def copy(builder: PlanBuilder, source: View, target: View, fill_bits: int = 0) -> None:
    """Copies between views that differ at most in their strides and the length of their rows."""
    run, columns = VECTOR_BYTES // target.itemsize, target.shape[-1]
    if columns and target.strides[-1] == target.itemsize and not has_aligned_rows(target):
        columns += run - 1  # a row's first vector starts before the row does
    constants: Constants = {"Word": f"u{8 * target.itemsize}"}
    pieces = ceil_div(columns, run)
    launch_by_rows(builder, "copy.cu", constants, source, target, pieces, fill=fill_bits)


def launch_by_rows(
    builder: PlanBuilder,
    file: str,
    constants: Constants,
    source: View,
    target: View,
    pieces: int,
    **params: Value,
) -> None:
    """Plans a kernel built on tile/row_pairs.cuh, with a thread for each piece of each row."""
    threads = math.prod(target.shape[:-1]) * pieces
    row_constants, rows = row_pairs(source, target, pieces, round_up(threads, _THREADS))
    kernel = builder.kernel(file, constants | row_constants, _THREADS, starts_early=True)
    builder.launch(kernel, ceil_div(threads, _THREADS), rows=rows, **params)


def row_pairs(
    source: View, target: View, pieces: int, highest_number: int
) -> tuple[Constants, Value]:
    """The constants that tile/row_pairs.cuh needs, and the values of its `struct RowPairs`."""
    outer = OuterAxes(target.shape[:-1], (source, target), highest_number)
    sides = {"source": source, "target": target}
    values = {
        name: outer.values(view) | {"columns": view.shape[-1]} for name, view in sides.items()
    }
    return outer.constants, {**values, "shape": outer.shape, "pieces": pieces}
