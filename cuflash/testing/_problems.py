"""The public strategies. Their arrays are contiguous and never empty, to suit anyone's kernel."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from hypothesis import strategies as st

from cuflash._core.arrays import Shape
from cuflash._core.checks import is_integer
from cuflash._core.formats import E4M3, to_e4m3
from cuflash.testing._cases import HEADS, Case, tile_edges
from cuflash.testing._values import ATTENTION_VALUES, MATMUL_VALUES, kinds
from cuflash.testing._variants import Scope, variants

DTYPES = ("float32", "float16", "bfloat16")

# Each feature of _variants.py, and the options that it can set.
_FEATURES = {
    "positions": ("q_lengths", "kv_lengths", "q_offset", "cu_seqlens"),
    "masks": ("mask", "block_mask", "segment_ids"),
    "softcap": ("softcap",),
    "alibi": ("alibi_slopes",),
    "bias": ("bias",),
    "sinks": ("sinks",),
    "dropout": ("dropout", "seed"),
    "table_mod": ("score_mod",),
    "chunks_mod": ("mask_mod",),
}
OPTIONS = ("scale", "causal", "window", *(name for names in _FEATURES.values() for name in names))

_HEAD_DIMS = (8, 64, 32, 128, 80)
_BATCHES: dict[int, list[Shape]] = {  # by rank
    0: [()],
    1: [(1,), (1,), (2,)],
    2: [(1, 1), (2, 1), (1, 2), (2, 2)],
}
_LONGEST = 300


class Problem(Protocol):
    """A call, kept as a short recipe, so that Hypothesis prints no arrays."""

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments, with new NumPy arrays that hold the same values every time."""


def attention_problems(
    *,
    options: Collection[str] = (),
    always: Collection[str] = (),
    dtypes: Sequence[str] = DTYPES,
    head_dims: Sequence[int] | None = None,
    value_dims: Sequence[int] | None = None,
    equal_dims: bool = False,
    equal_heads: bool = False,
    equal_lengths: bool = False,
    length_multiple: int | Sequence[int] = 1,
    max_length: int | Sequence[int] | None = None,
    batch_rank: int = 1,
    gradients: bool = False,
    block_indices: bool = False,
) -> st.SearchStrategy[Problem]:
    """Calls on q (B, T, H, D), k (B, S, Hkv, D) and v (B, S, Hkv, Dv), with hard values.

    Args:
        options: The options of `cuflash.attention` to draw. "scale" and "causal" are then in every
            call, and the others in some. A call with "cu_seqlens" has no batch axis.
        always: Options that are in every call. "causal" is then always True.
        dtypes: Names of the dtypes to draw from.
        head_dims: The values of D. By default they are 8 to 128.
        value_dims: The values of Dv. By default it is D or, without `head_dims`, sometimes 48.
        equal_dims: Keep Dv = D.
        equal_heads: Keep Hkv = H.
        equal_lengths: Keep S = T, and give one array as "cu_seqlens" or "segment_ids".
        length_multiple: What divides T, S and each packed sequence: one number, or two for T and S.
        max_length: The most that T and S can be, likewise. By default 300, or three multiples.
        batch_rank: How many axes stand in the place of B: 0, 1 or 2.
        gradients: Add "dout" to the arguments.
        block_indices: Make "block_mask" from indices, for H or Hkv heads, in place of bools for H.
    """
    _check_options(options, always)
    _check_dtypes(dtypes)
    if batch_rank not in _BATCHES:
        raise ValueError(f"batch_rank is {batch_rank!r}; it must be 0, 1 or 2")
    multiples = _pair("length_multiple", length_multiple)
    if equal_lengths:
        multiples = (math.lcm(*multiples),) * 2
    scope = Scope((*options, *always), always, equal_lengths, multiples, block_indices)
    plain = _plain(
        scope,
        dtypes,
        _BATCHES[0 if "cu_seqlens" in always else batch_rank],
        [heads for heads in HEADS if heads[1] == 1 or not equal_heads],
        _lengths(scope, max_length),
        _dims(head_dims, value_dims, equal_dims),
        gradients,
    )
    return _with_options(plain, scope)


def _check_options(options: Collection[str], always: Collection[str]) -> None:
    for label, names in {"options": options, "always": always}.items():
        if unknown := [name for name in names if name not in OPTIONS]:
            raise ValueError(f"{label} has {unknown[0]!r}; choose from {', '.join(OPTIONS)}")
    if len({"dropout", "seed"} & {*options, *always}) == 1:
        raise ValueError("options must have both of dropout and seed, or neither")


def _check_dtypes(dtypes: Sequence[str], *more: str) -> None:
    known = (*DTYPES, "float64", *more)
    if not dtypes or any(dtype not in known for dtype in dtypes):
        raise ValueError(f"dtypes is {dtypes!r}; it must list some of {known}")


def _positive(sizes: Collection[int]) -> bool:
    return len(sizes) > 0 and all(is_integer(size) and size > 0 for size in sizes)


def _pair(name: str, value: int | Sequence[int]) -> tuple[int, int]:
    sizes = value if isinstance(value, Sequence) else [value]
    if len(sizes) > 2 or not _positive(sizes):
        raise ValueError(f"{name} is {value!r}; it must be a positive integer, or two for T and S")
    return sizes[0], sizes[-1]


def _sizes(longest: int, multiple: int = 1) -> st.SearchStrategy[int]:
    """Plain integers come first, so that a failure shrinks to the smallest size that shows it."""
    if multiple > 1:
        return st.sampled_from(range(multiple, longest + 1, multiple))
    past_a_tile = st.sampled_from(range(1, longest + 1, 64))  # the edge that most kernels share
    return st.integers(1, longest) | tile_edges(longest) | past_a_tile


def _lengths(
    scope: Scope, max_length: int | Sequence[int] | None
) -> st.SearchStrategy[tuple[int, int]]:
    """T and S."""
    roomy = [max(_LONGEST, 3 * multiple) for multiple in scope.multiples]
    longest = _pair("max_length", roomy if max_length is None else max_length)
    if scope.equal_lengths:
        longest = (min(longest),) * 2
    for most, multiple in zip(longest, scope.multiples, strict=True):
        if most < multiple:
            raise ValueError(f"max_length is {most}; it must reach length_multiple, {multiple}")
    queries, keys = map(_sizes, longest, scope.multiples)
    if scope.equal_lengths:
        return queries.map(lambda length: (length, length))

    def chosen(t: int, s: int, square: bool) -> tuple[int, int]:
        return t, t if square and t <= longest[1] and t % scope.multiples[1] == 0 else s

    return st.builds(chosen, queries, keys, st.sampled_from([False, False, True]))


def _dims(
    head_dims: Sequence[int] | None, value_dims: Sequence[int] | None, equal: bool
) -> list[tuple[int, int]]:
    """D and Dv."""
    for name, dims in {"head_dims": head_dims, "value_dims": value_dims}.items():
        if dims is not None and not (isinstance(dims, Collection) and _positive(dims)):
            raise ValueError(f"{name} is {dims!r}; it must hold positive integers")
    if equal and value_dims:
        raise ValueError(f"value_dims is {value_dims!r}; leave out it or equal_dims")
    return [
        (dim, other)
        for dim in head_dims or _HEAD_DIMS
        for other in value_dims or ([dim] if equal or head_dims else [dim, dim, dim, 48])
    ]


@st.composite
def _plain(
    draw: st.DrawFn,
    scope: Scope,
    dtypes: Sequence[str],
    batches: Sequence[Shape],
    heads: Sequence[tuple[int, int]],
    lengths: st.SearchStrategy[tuple[int, int]],
    dims: Sequence[tuple[int, int]],
    gradients: bool,
) -> Case:
    kv_heads, group = draw(st.sampled_from(heads))
    queries, keys = draw(lengths)
    head_dim, value_dim = draw(st.sampled_from(dims))
    choices: dict[str, list[Any]] = {
        "scale": [head_dim**-0.5] * 3 + [1.0, 0.03125, -0.125, 0.0],
        "causal": [True] if "causal" in scope.always else [False, True],
    }
    return Case(
        dtype=draw(st.sampled_from(dtypes)),
        batch=draw(st.sampled_from(batches)),
        queries=queries,
        keys=keys,
        kv_heads=kv_heads,
        group=group,
        head_dim=head_dim,
        value_dim=value_dim,
        given=("dout",) if gradients else (),
        options={n: draw(st.sampled_from(choices[n])) for n in choices if n in scope.options},
        mean=draw(st.sampled_from([0, 1])),
        seed=draw(st.integers(0, 255)),
        values=draw(kinds(ATTENTION_VALUES)),
    )


@st.composite
def _with_options(draw: st.DrawFn, plain: st.SearchStrategy[Case], scope: Scope) -> Case:
    if set(scope.options) <= {"scale", "causal"}:
        return draw(plain)
    features = [
        feature
        for feature, names in _FEATURES.items()
        if any(name in scope.always for name in names)
        or (any(name in scope.options for name in names) and draw(st.booleans()))
    ]
    return replace(draw(variants(plain, features, only=scope)), layouts={})


@dataclass(frozen=True)
class _Product:
    dtype: str
    rows: int
    columns: int
    depth: int
    values: str
    seed: int

    def arguments(self) -> dict[str, Any]:
        random = np.random.default_rng(self.seed)
        a = random.normal(size=(self.rows, self.depth))
        b = random.normal(size=(self.depth, self.columns))
        MATMUL_VALUES[self.values](a, b, self.dtype)
        if self.dtype != E4M3.dtype.name:
            return {"a": a.astype(self.dtype), "b": b.astype(self.dtype)}
        arguments = {"a": to_e4m3(a), "b": to_e4m3(b)}
        for name, shape in (("a_scale", (self.rows, 1)), ("b_scale", (1, self.columns))):
            scale = (random.normal(size=shape) * 2.0 ** random.integers(-8, 8, shape)).astype("f4")
            arguments[name] = (scale, scale, scale[:1, :1], float(scale[0, 0]))[random.integers(4)]
        return arguments


def matmul_problems(
    *, dtypes: Sequence[str] = DTYPES, max_length: int = _LONGEST
) -> st.SearchStrategy[Problem]:
    """Products of a (M, K) and b (K, N) with hard values. No size is over `max_length`.

    If `dtypes` lists "float8_e4m3fn", such a product comes with `a_scale` and `b_scale`.
    """
    _check_dtypes(dtypes, E4M3.dtype.name)
    if max_length < 1:
        raise ValueError(f"max_length is {max_length}; it must be at least 1")
    sizes, values = _sizes(max_length), kinds(MATMUL_VALUES)
    return st.builds(
        _Product, st.sampled_from(dtypes), sizes, sizes, sizes, values, st.integers(0, 255)
    )
