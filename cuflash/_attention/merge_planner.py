"""Plans `merge_attention`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cuflash._core.arrays import ArraySpec, DType, Shape
from cuflash._core.formats import gpu_format
from cuflash._core.layout import merge_axes
from cuflash._core.plan import Kernel, PlanBuilder, Value, ceil_div, round_up
from cuflash._core.view import VECTOR_BYTES, View

_THREADS = 256
_PARTS_A_LAUNCH = 16


class Merge(NamedTuple):
    parts: int
    shape: Shape
    dtype: DType

    def spec(self, name: str) -> ArraySpec:
        """Of "out" or "lse", or of a part's."""
        if name.startswith("lse"):
            return ArraySpec(self.shape[:-1], np.dtype(np.float32))
        return ArraySpec(self.shape, self.dtype)


def plan_merge(builder: PlanBuilder, merge: Merge, views: Mapping[str, View]) -> None:
    """Reads "outs[i]" and "lses[i]" for each part i. Writes out and lse."""
    builder.family, device = "portable", builder.device
    *outer, columns = views["out"].shape
    sizes, axes = merge_axes(outer, views.values())
    rank = 1 if len(sizes) == 1 else round_up(len(sizes), 4)  # few variants serve every rank
    run = VECTOR_BYTES // merge.dtype.itemsize
    threads = math.prod(outer) * ceil_div(columns, run)
    constants: dict[str, int | str] = {
        "Element": gpu_format("outs[0]", merge.dtype).cuda,
        "Word": f"u{8 * merge.dtype.itemsize}",
        "Index": "u32" if threads + _THREADS < 2**32 else "u64",
        "kOuterAxes": rank,
        "kParts": _PARTS_A_LAUNCH,
    }
    kernel = Kernel(
        "attention/passes/merge.cu", tuple(constants.items()), f"sm_{device.arch}", _THREADS
    )
    carry = builder.scratch(threads * 4 * (2 + run)) if merge.parts > _PARTS_A_LAUNCH else None

    def rows(name: str) -> Value:
        if name not in views:
            return None
        view = views[name]
        strides = [0] * (rank - len(axes)) + [view.strides[axis] for axis in axes]
        return {"data": view.start, "strides": strides, "step": view.strides[-1]}

    for first in range(0, merge.parts, _PARTS_A_LAUNCH):
        slots = range(first, first + _PARTS_A_LAUNCH)
        builder.launch(
            kernel,
            ceil_div(threads, _THREADS),
            outs=[rows(f"outs[{i}]") for i in slots],
            lses=[rows(f"lses[{i}]") for i in slots],
            out=rows("out"),
            lse=rows("lse"),
            carry=carry,
            shape=[1] * (rank - len(sizes)) + sizes,
            columns=columns,
            parts=min(merge.parts, slots.stop) - first,
            is_first=first == 0,
            is_last=slots.stop >= merge.parts,
        )
