"""A server's steps: chunks of prompts and decoding rows, in one packed call on shuffled pages."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import cuflash
from cuflash._core.arrays import Array
from cuflash.bench._attention import Attention, Shape
from cuflash.bench._cases import Case, Run
from cuflash.bench._check import Sample, epsilon

_PAGE_SIZE = 16


def _requests(count: int, queries: int, length: int) -> Shape:
    return Shape(count, length, 32, 8, 128, True, queries=queries)


_STEPS = {  # every length is a whole number of pages
    "4 prompts of 4k": [_requests(4, 4096, 4096)],
    "4 chunks of 512, at 16k": [_requests(4, 512, 16384)],
    "2,048 at 8k, and 96 decoding at 4k": [_requests(1, 2048, 8192), _requests(96, 1, 4096)],
    "256 at 2k, and 127 decoding at 2k": [_requests(1, 256, 2048), _requests(127, 1, 2048)],
}


def cases(xp: Any, steps: Mapping[str, Sequence[Shape]] = _STEPS) -> Iterator[Case]:
    return (_step(xp, label, shapes) for label, shapes in steps.items())


def _step(xp: Any, label: str, shapes: Sequence[Shape]) -> Case:
    """Its results are named by the number of their shape."""
    parts = [Attention(xp, shape, gradients=False) for shape in shapes]

    def in_turn() -> dict[str, Array]:
        return {str(n): cuflash.attention(**x.arrays, causal=True) for n, x in enumerate(parts)}

    def paged(**options: Any) -> Run:
        arguments = _packed(xp, parts) | options
        ends = np.cumsum([x.arrays["q"][..., 0, 0].size for x in parts]).tolist()

        def results() -> dict[str, Array]:
            outs = zip(xp.split(cuflash.attention(**arguments), ends[:-1]), parts, strict=True)
            return {str(n): out.reshape(x.arrays["q"].shape) for n, (out, x) in enumerate(outs)}

        return Run(lambda: cuflash.attention(**arguments), results)

    def samples() -> list[Sample]:
        return [y._replace(result=str(n)) for n, x in enumerate(parts) for y in x.exact().samples]

    field = {
        "paged": paged,
        "paged, deterministic": lambda: paged(deterministic=True),
        "unpaged, in turn": lambda: Run(in_turn, in_turn),
    }
    flops = sum(4 * x.pairs * x.heads * x.head_dim for x in shapes)
    return Case(label, field, samples, 2 * epsilon(shapes[0].dtype), flops)


def _packed(xp: Any, parts: Sequence[Attention]) -> dict[str, Any]:
    """The arguments of one call for all the parts."""

    def rows(name: str, *unit: int) -> Array:
        arrays = (x.arrays[name].view(np.uint16) for x in parts)
        return xp.concatenate([x.reshape(-1, *unit, *x.shape[-2:]) for x in arrays])

    each = [x.arrays["q"].shape[1:2] + x.arrays["k"].shape[1:2] for x in parts]
    counts, lengths = np.repeat(each, [x.shape.batch for x in parts], axis=0).T
    used = np.arange(0, lengths.max(), _PAGE_SIZE) < lengths[:, None]
    table = np.full(used.shape, -1)
    table[used] = np.random.default_rng(0).permutation(used.sum())
    order, dtype = xp.asarray(np.argsort(table[used])), parts[0].arrays["q"].dtype
    indices = {"page_table": table, "kv_lengths": lengths, "cu_seqlens": np.r_[0, counts.cumsum()]}
    return {
        "q": rows("q").view(dtype),
        **{name: rows(name, _PAGE_SIZE)[order].view(dtype) for name in "kv"},
        **{name: xp.asarray(x, np.int32) for name, x in indices.items()},
        "causal": True,
    }
