"""One matmul call as its kernels see it: three stacks of matrices, and how they are tiled."""

import math
from typing import NamedTuple

from cuflash._core import staging
from cuflash._core.formats import FLOAT32, Format
from cuflash._core.layout import merge_axes
from cuflash._core.plan import Constants, Device, Kernel, PlanBuilder, Value, ceil_div
from cuflash._core.view import View

MAX_SIZE = 2**31 - 2**16  # of an axis, or a count of tiles: a ragged end must still fit an int

_BAND_SHARE_OF_L2 = 0.125
_DEEPEST_SPLIT = 2**19  # beyond it, one float32 sum could drift by 1e-3


def is_row_major(view: View) -> bool:
    """Whether a matrix is better walked along its rows than down its columns."""
    (rows, columns), (row, column) = view.shape[-2:], view.strides[-2:]
    if 1 in (rows, columns):
        return rows == 1
    return column == view.itemsize or abs(column) <= abs(row)


class Matrices(NamedTuple):
    """Non-empty views with the same batch axes, of which there is at least one."""

    a: View
    b: View
    out: View
    # With FP8, the scales that are arrays, broadcast to out's shape
    row_scales: View | None = None
    column_scales: View | None = None

    @property
    def views(self) -> dict[str, View]:
        return {name: view for name, view in self._asdict().items() if view}

    @property
    def examples(self) -> int:
        return math.prod(self.out.shape[:-2])

    @property
    def sizes(self) -> tuple[int, int, int]:
        """(rows, columns, depth)"""
        return self.out.shape[-2], self.out.shape[-1], self.a.shape[-1]

    def merged(self) -> "Matrices":
        """With as few batch axes as can be."""
        sizes, axes = merge_axes(self.out.shape[:-2], self.views.values())
        merged = {
            name: view._replace(
                shape=(*sizes, *view.shape[-2:]),
                strides=(*([view.strides[axis] for axis in axes] or [0]), *view.strides[-2:]),
            )
            for name, view in self.views.items()
        }
        return Matrices(**merged)

    def folded(self) -> "Matrices":
        """With the last batch axis as more rows, if b only repeats along it and strides allow."""
        examples, rows = self.out.shape[-3:-1]
        shared = {n: v for n, v in self.views.items() if n in ("b", "column_scales")}
        stacked = {n: v for n, v in self.views.items() if n not in shared}
        evenly = all(v.strides[-3] == rows * v.strides[-2] for v in stacked.values())
        repeats = not any(v.strides[-3] for v in shared.values())
        if examples == 1 or not repeats or examples * rows > MAX_SIZE:
            return self
        if rows > 1 and not evenly:
            return self
        stacked = {
            name: v._replace(
                shape=(*v.shape[:-3], 1, examples * rows, v.shape[-1]),
                strides=(*v.strides[:-2], v.strides[-3] // rows, v.strides[-1]),
            )
            for name, v in stacked.items()
        }
        shared = {n: v._replace(shape=(*v.shape[:-3], 1, *v.shape[-2:])) for n, v in shared.items()}
        return Matrices(**stacked, **shared)

    def transposed(self) -> "Matrices":
        """The same product, as out^T = b^T a^T."""
        b, a, out = map(View.transposed, (self.b, self.a, self.out))
        scales = (view and view.transposed() for view in (self.column_scales, self.row_scales))
        return Matrices(b, a, out, *scales)

    def problem_values(self) -> Value:
        rows, columns, depth = self.sizes
        batch_shape = self.out.shape[:-2]
        return {"batch_shape": batch_shape, "rows": rows, "columns": columns, "depth": depth}


def matrix_values(view: View, layer: int = 0) -> Value:
    """The values of `struct Matrix`."""
    *batch, row, column = view.strides
    return {"data": view.start, "batch": batch, "row": row, "column": column, "layer": layer}


class Operand(NamedTuple):
    """a or b in 8 or 16 bits, as the fast kernels load it."""

    stored: View  # (parts, batch axes..., lines, the contiguous axis)
    row_major: bool

    def transposed(self) -> "Operand":
        return self._replace(row_major=not self.row_major)


class Tiling(NamedTuple):
    """What a cluster of blocks takes at a time."""

    rows: int
    columns: int
    step: int  # of the depth
    splits: int  # of the depth, each summed apart

    def works(self, matrices: Matrices) -> int:
        rows, columns, _ = matrices.sizes
        tiles = ceil_div(rows, self.rows) * ceil_div(columns, self.columns)
        return matrices.examples * tiles * self.splits

    def steps(self, matrices: Matrices) -> int:
        return ceil_div(matrices.sizes[2], self.step * self.splits)

    def band(self, matrices: Matrices, value_bytes: int, device: Device) -> int:
        """As many tiles as keep their rows of a in L2, and at least make a wave of tiles square."""
        row_tiles = ceil_div(matrices.out.shape[-2], self.rows)
        strip_bytes = self.rows * self.steps(matrices) * self.step * value_bytes
        height = max(int(device.l2_bytes * _BAND_SHARE_OF_L2) // strip_bytes, 2048 // self.rows)
        return ceil_div(row_tiles, ceil_div(row_tiles, height))

    def schedule(self, matrices: Matrices, value_bytes: int, device: Device) -> Value:
        """The values of `struct Schedule`."""
        rows, columns, _ = matrices.sizes
        return {
            "works": check_tiles(self.works(matrices)),
            "row_tiles": ceil_div(rows, self.rows),
            "column_tiles": ceil_div(columns, self.columns),
            "band": self.band(matrices, value_bytes, device),
            "splits": self.splits,
            "steps": self.steps(matrices),
        }


def check_tiles(tiles: int) -> int:
    if tiles > MAX_SIZE:
        raise ValueError(f"the result has {tiles} tiles; on a GPU it must have at most {MAX_SIZE}")
    return tiles


def split_count(call: "Planning", step: int, most: int) -> int:
    """The most splits of the depth, up to `most`, that give each a few steps."""
    fewest = ceil_div(call.matrices.sizes[2], _DEEPEST_SPLIT)
    if call.builder.policy.frugal:  # 0.1.0, which had no FP8, exported products without scratch
        return fewest if call.is_scaled else 1
    if most < 2:
        return fewest
    steps = ceil_div(call.matrices.sizes[2], step)
    return ceil_div(steps, ceil_div(steps, max(min(most, steps // 4), fewest)))


class Planning(NamedTuple):
    """A product that the fast kernels can run."""

    builder: PlanBuilder
    matrices: Matrices
    a: Operand
    b: Operand
    element: Format  # that the tensor cores multiply
    result: Format
    row_major_out: bool = True  # whether the result's rows are contiguous, or its columns
    factor: float | None = None  # with FP8, the product of those scales that are numbers

    def transposed(self) -> "Planning":
        """The same product, as out^T = b^T a^T."""
        return self._replace(
            matrices=self.matrices.transposed(),
            a=self.b.transposed(),
            b=self.a.transposed(),
            row_major_out=not self.row_major_out,
        )

    def as_stored(self, view: View) -> View:
        """A view like the result, with its contiguous axis last; and back."""
        return view if self.row_major_out else view.transposed()

    @property
    def parts(self) -> int:
        return self.a.stored.shape[0]

    @property
    def value_bytes(self) -> int:
        """Of all the parts of one value of an operand."""
        return self.parts * self.a.stored.itemsize

    @property
    def is_scaled(self) -> bool:
        return self.factor is not None

    def constants(self, splits: int) -> Constants:
        return {
            "Element": self.element.cuda,
            "Result": (FLOAT32 if splits > 1 else self.result).cuda,
            "kParts": self.parts,
            "kBatchAxes": len(self.matrices.out.shape) - 2,
            "kRowMajorA": self.a.row_major,
            "kRowMajorB": self.b.row_major,
            "kRowMajorOut": self.row_major_out,
            "kScaled": self.is_scaled,
        }

    def launch(self, kernel: Kernel, blocks: int, tiling: Tiling, **operands: Value) -> None:
        """Plans the kernel and, if it splits the depth, the sum over the splits."""
        builder, out = self.builder, self.as_stored(self.matrices.out)
        target, layer = out, 0
        if tiling.splits > 1:
            sums = out._replace(shape=(tiling.splits, *out.shape), itemsize=4)
            target, layer = first_layer(staging.scratch_like(builder, sums))
        sides = {"rows": self.matrices.row_scales, "columns": self.matrices.column_scales}
        scales = {side: matrix_values(view) for side, view in sides.items() if view}
        builder.launch(
            kernel,
            blocks,
            **operands,
            out=matrix_values(self.as_stored(target), layer),
            problem=self.matrices.problem_values(),
            schedule=tiling.schedule(self.matrices, self.value_bytes, builder.device),
            scales={**scales, "number": self.factor},
        )
        builder.reasons.append(
            f"The result is cut into tiles of {tiling.rows} x {tiling.columns}, "
            f"and the depth into {tiling.splits}."
        )
        if tiling.splits > 1:
            constants: Constants = {"Result": self.result.cuda}
            pieces = ceil_div(out.shape[-1], 4)
            params = {"split_bytes": layer, "splits": tiling.splits}
            staging.launch_by_rows(
                builder, "matmul/reduce.cu", constants, target, out, pieces, **params
            )


def first_layer(view: View) -> tuple[View, int]:
    """view[0], and the bytes from there to view[1]."""
    return view._replace(shape=view.shape[1:], strides=view.strides[1:]), view.strides[0]
