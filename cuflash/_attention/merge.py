"""`merge_attention`: attention over all the keys, from attention over parts of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuflash._attention.arguments import Take
from cuflash._core.arrays import Array, Arrays, ArraySpec, DType, Shape
from cuflash._core.formats import format_of, gpu_format
from cuflash._core.layout import OuterAxes
from cuflash._core.operation import Operation
from cuflash._core.plan import Constants, PlanBuilder, ceil_div
from cuflash._core.view import VECTOR_BYTES, View
from cuflash._cuda import executor
from cuflash._cuda.arrays import as_array, as_array_beside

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


def merge_attention(outs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Merges the results of the same queries over disjoint sets of keys.

    A part whose lse is -inf saw no key, and its output is ignored even if it is NaN. Give `sinks`
    to one part only. Sums are in float32, or float64 for float64, and are rounded once.

    Args:
        outs: Each part's output, (..., T, H, Dv), all of one shape and dtype.
        lses: Each part's log-sum-exp, (..., T, H) in float32, as `return_lse=True` gives it.

    Returns:
        (out, lse), which can be merged again. A row that no part saw a key for gives 0 and -inf.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype or device, before any launch.
    """
    merge, parts = check_parts(outs, lses, as_array)
    for name, part in parts.items():
        as_array_beside(name, part, "outs[0]", parts["outs[0]"])
    arrays = executor.run(MERGE, merge, parts, ("out", "lse"))
    return arrays["out"], arrays["lse"]


def check_parts(outs: Any, lses: Any, take: Take) -> tuple[Merge, Arrays]:
    """The parts by name, as `take` gives them, once they are known to fit together."""
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, Sequence):
            raise TypeError(
                f"{name} is of type {type(parts).__name__}; it must be a list or tuple of arrays"
            )
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} parts and lses has {len(lses)}; "
            "they must have the same number, at least 1"
        )
    first = take("outs[0]", outs[0])
    format_of("outs[0]", first.dtype)
    if len(first.shape) < 3 or first.shape[-1] == 0:
        raise ValueError(f"outs[0] has shape {first.shape}; it must be (..., T, H, Dv), Dv >= 1")
    merge, parts = Merge(len(outs), first.shape, first.dtype), {}
    for kind, values in (("outs", outs), ("lses", lses)):
        for index, value in enumerate(values):
            name = f"{kind}[{index}]"
            parts[name] = take(name, value)
            merge.spec(name).check(name, parts[name])
    return merge, parts


@np.errstate(all="ignore")  # like the kernel: infinities and NaN show in the results instead
def _on_cpu(merge: Merge, arrays: Mapping[str, Array]) -> None:
    outs, lses = ([arrays[f"{kind}[{i}]"] for i in range(merge.parts)] for kind in ("outs", "lses"))
    wide: Any = np.float64 if merge.dtype == np.float64 else np.float32
    logits = np.array(lses, wide)[..., None]
    peak = logits.max(axis=0, initial=np.finfo(wide).min)  # a finite start keeps -inf - -inf out
    weights = np.exp(logits - peak)
    total, merged = weights.sum(axis=0), np.zeros(outs[0].shape, wide)
    for out, logit, weight in zip(outs, logits, weights, strict=True):
        merged += np.where(logit == -np.inf, 0, weight * out.astype(wide))
    merged /= np.maximum(total, 1)  # the peak itself adds 1, so this changes only empty rows
    arrays["out"][...], arrays["lse"][...] = merged, (peak + np.log(total))[..., 0]


def plan_merge(builder: PlanBuilder, merge: Merge, views: Mapping[str, View]) -> None:
    """Reads "outs[i]" and "lses[i]" for each part i. Writes out and lse."""
    builder.family, element = "portable", gpu_format("outs[0]", merge.dtype)
    *shape, columns = merge.shape
    run = VECTOR_BYTES // element.bytes
    threads = math.prod(shape) * ceil_div(columns, run)
    outer = OuterAxes(shape, views.values(), threads + _THREADS)
    types: Constants = {"Element": element.cuda, "Word": f"u{8 * element.bytes}"}
    constants = types | outer.constants | {"kParts": _PARTS_A_LAUNCH}
    kernel = builder.kernel("attention/passes/merge.cu", constants, _THREADS)
    carry = builder.scratch(threads * 4 * (2 + run)) if merge.parts > _PARTS_A_LAUNCH else None
    rows = {name: outer.values(view) for name, view in views.items()}.get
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
            shape=outer.shape,
            columns=columns,
            parts=min(merge.parts, slots.stop) - first,
            is_first=first == 0,
            is_last=slots.stop >= merge.parts,
        )


MERGE = Operation("merge", _on_cpu, plan_merge)
