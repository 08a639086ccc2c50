"""`merge_attention`: attention over all the keys, from attention over parts of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuflash._attention.arguments import Take
from cuflash._attention.merge_planner import Merge, plan_merge
from cuflash._core.arrays import Array
from cuflash._core.formats import DTYPES
from cuflash._cuda import run as gpu
from cuflash._cuda.arrays import as_array, as_array_beside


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
    check_part_lists(outs, lses)
    first = as_array("outs[0]", outs[0])
    parts = check_parts(outs, lses, lambda name, x: as_array_beside(name, x, "outs[0]", first))
    if isinstance(first, np.ndarray):
        return _merge_on_cpu(outs, lses)
    wanted = {"out": (first.shape, first.dtype), "lse": (first.shape[:-1], np.float32)}
    arrays = gpu.run(plan_merge, Merge(len(outs), first.dtype), parts, wanted)
    return arrays["out"], arrays["lse"]


def check_part_lists(outs: Any, lses: Any) -> None:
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


def check_parts(outs: Sequence[Any], lses: Sequence[Any], take: Take) -> dict[str, Array]:
    """The parts by name, as `take` gives them, once they are known to fit together."""
    first = take("outs[0]", outs[0])
    if first.dtype not in DTYPES:
        raise TypeError(
            f"outs[0] has dtype {first.dtype}; "
            "it must be float16, bfloat16, float32 or, on the CPU, float64"
        )
    if len(first.shape) < 3 or first.shape[-1] == 0:
        raise ValueError(f"outs[0] has shape {first.shape}; it must be (..., T, H, Dv), Dv >= 1")
    parts = {}
    for kind, values, shape, dtype in (
        ("outs", outs, first.shape, first.dtype),
        ("lses", lses, first.shape[:-1], np.dtype(np.float32)),
    ):
        for index, value in enumerate(values):
            name = f"{kind}[{index}]"
            part = parts[name] = take(name, value)
            if part.shape != shape:
                raise ValueError(f"{name} has shape {part.shape}; it must be {shape}")
            if part.dtype != dtype:
                raise TypeError(f"{name} has dtype {part.dtype}; it must be {dtype}")
    return parts


@np.errstate(all="ignore")  # like the kernel: infinities and NaN show in the results instead
def _merge_on_cpu(outs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    dtype = outs[0].dtype
    wide: Any = np.float64 if dtype == np.float64 else np.float32
    logits = np.array(lses, wide)[..., None]
    peak = logits.max(axis=0, initial=np.finfo(wide).min)  # a finite start keeps -inf - -inf out
    weights = np.exp(logits - peak)
    total, merged = weights.sum(axis=0), np.zeros(outs[0].shape, wide)
    for out, logit, weight in zip(outs, logits, weights, strict=True):
        merged += np.where(logit == -np.inf, 0, weight * out.astype(wide))
    merged /= np.maximum(total, 1)  # the peak itself adds 1, so this changes only empty rows
    return merged.astype(dtype), (peak + np.log(total))[..., 0].astype(np.float32)
