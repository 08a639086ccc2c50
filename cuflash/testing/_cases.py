"""Attention calls as small printable recipes, and Hypothesis strategies that draw them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from cuflash._core.arrays import Array, Shape
from cuflash.reference._quantize import FP8, rounded
from cuflash.reference._variant import Pairs, Variant, as_columns, as_rows
from cuflash.testing._values import ATTENTION_VALUES, kinds

POISON = 0xFF
"""Any float made of this byte is a NaN."""

_GUARD_BYTES = 256
_TILES = (16, 32, 64, 80, 96, 128, 160, 176, 192)
_BACKWARD_TILE = 128  # no backward kernel takes more queries or keys at a time
_DIM_STEP = 16  # head dims that round up to the same multiple share their kernels
_MAX_LOGITS = 300_000  # keeps the reference quick
_VALUES = kinds(ATTENTION_VALUES)


def poisoned(shape: Shape, dtype: Any) -> Array:
    """An array of NaN, or of -1 for integers."""
    dtype = np.dtype(dtype)
    return np.full(math.prod(shape) * dtype.itemsize, POISON, np.uint8).view(dtype).reshape(shape)


class Layout(NamedTuple):
    """How an array lies in memory. Axes count from the end, and the default is contiguous."""

    swap: tuple[int, int] = (-1, -1)  # two axes that are stored in each other's place
    steps: tuple[tuple[int, int], ...] = ()  # (axis, step): negative reverses and 0 broadcasts
    padding: tuple[tuple[int, int], ...] = ()  # (axis, unused elements after its end)
    offset: int = 0  # elements from an aligned address

    def empty(self, shape: Shape, dtype: Any) -> Array:
        """A view of this layout, with NaN in it, in its gaps and on both sides of it."""
        itemsize, steps, padding = np.dtype(dtype).itemsize, dict(self.steps), dict(self.padding)
        order = list(range(-len(shape), 0))
        first, second = self.swap
        order[first], order[second] = order[second], order[first]
        strides, start, size = [0] * len(shape), _GUARD_BYTES + self.offset * itemsize, itemsize
        for axis in reversed(order):
            strides[axis] = steps.get(axis, 1) * size
            start += max(0, -strides[axis]) * max(0, shape[axis] - 1)
            size *= max(1, abs(steps.get(axis, 1)) * shape[axis]) + padding.get(axis, 0)
        memory = np.full(size + self.offset * itemsize + 2 * _GUARD_BYTES, POISON, np.uint8)
        return np.ndarray(shape, dtype, memory, start, strides)


def arguments(arrays: Mapping[str, Array], options: Mapping[str, Any]) -> dict[str, Any]:
    """All the keyword arguments of a call.

    An option that holds arrays is given as a `partial`, and the array "OPTION.NAME" completes it.
    """
    merged = {name: array for name, array in arrays.items() if "." not in name} | dict(options)
    for option, value in options.items():
        if isinstance(value, partial):
            prefix = f"{option}."
            own = [name for name in arrays if name.startswith(prefix)]
            merged[option] = value(**{name.removeprefix(prefix): arrays[name] for name in own})
    return merged


@dataclass(frozen=True)
class Case:
    """One call on random numbers, with NaN in all padding.

    It runs the backward pass if `given` has "dout". `options` stay on the host, and `operands` go
    where q does. An operand is an array, or a function that makes one with a random generator.
    """

    dtype: str = "bfloat16"
    batch: tuple[int, ...] = ()
    queries: int = 1
    keys: int = 1
    kv_heads: int = 1
    group: int = 1
    head_dim: int = 64
    value_dim: int = 64
    given: tuple[str, ...] = ("dout", "dlse")  # beside q, k and v; or ("out",), or nothing
    return_lse: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)
    operands: Mapping[str, Any] = field(default_factory=dict)
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    sharpness: float = 1  # the size of q: large values put all the weight on a few keys
    mean: float = 0  # of k and v: real activations have one, and it makes gradients cancel
    seed: int = 0
    values: str = "normal"  # one of ATTENTION_VALUES
    pool: tuple[int, int] | None = None  # with a "page_table": how many pages, and their size
    fp8: float = 0  # unless 0, k and v are FP8, and hold their values times this

    @property
    def logits(self) -> Shape:
        return (*self.batch, self.kv_heads * self.group, self.queries, self.keys)

    def arguments(self) -> dict[str, Any]:
        return arguments(self.arrays(), self.options)

    def arrays(self) -> dict[str, Array]:
        rows = (*self.batch, self.queries, self.kv_heads * self.group)
        columns = (*self.batch, self.keys, self.kv_heads)
        shapes = {
            "q": (*rows, self.head_dim),
            "k": (*columns, self.head_dim),
            "v": (*columns, self.value_dim),
            "out": (*rows, self.value_dim),
            "dout": (*rows, self.value_dim),
            "dlse": rows,
        }
        random, arrays = np.random.default_rng(self.seed), {}
        spreads = {"q": (0, self.sharpness), "k": (self.mean, 1), "v": (self.mean, 1)}
        noise = {
            name: random.normal(*spreads.get(name, (0, 1)), shapes[name])
            for name in ("q", "k", "v", *self.given)
            if name != "out"
        }
        ATTENTION_VALUES[self.values](noise["q"], noise["k"], noise["v"], self.dtype)
        for name in ("q", "k", "v", *self.given):
            dtype = "float32" if name == "dlse" else self.dtype
            if self.fp8 and name in ("k", "v"):
                dtype, noise[name] = FP8.name, rounded(noise[name] * self.fp8, 1)
            arrays[name] = self.layouts.get(name, Layout()).empty(shapes[name], dtype)
            if name in noise:
                arrays[name][...] = noise[name]
        arrays |= self.operand_arrays()
        self._poison_padding(arrays)
        if self.pool:
            given = arguments(arrays, self.options)
            arrays |= {name: self._paged(name, given, *self.pool) for name in ("k", "v")}
        if "value_dim" in self.options:
            del arrays["v"]
        return arrays

    def operand_arrays(self) -> dict[str, Array]:
        random, arrays = np.random.default_rng([self.seed, 1]), {}
        for name, operand in self.operands.items():
            values = arrays[name] = np.array(operand(random) if callable(operand) else operand)
            if values.ndim:
                arrays[name] = self.layouts.get(name, Layout()).empty(values.shape, values.dtype)
                arrays[name][...] = values
        return arrays

    def _paged(self, name: str, given: Mapping[str, Any], pages: int, size: int) -> Array:
        """k or v as a pool, with NaN in each row that no real key lies in."""
        rows = given[name]
        pool = self.layouts.get(f"{name} pool", Layout()).empty(
            (pages, size, *rows.shape[-2:]), rows.dtype
        )
        ids = np.repeat(np.asarray(given["page_table"], int), size, axis=-1)
        keys = np.broadcast_to(np.arange(self.keys), ids.shape)
        if "cu_seqlens" in given:  # each sequence has the same rows, in an order of its own
            rows = rows.take(keys + np.arange(len(ids))[:, None], axis=0, mode="wrap")
        real = (keys < np.expand_dims(given["kv_lengths"], -1)) & (ids >= 0)
        pool[ids[real], keys[real] % size] = rows[real]
        return pool

    def _poison_padding(self, arrays: Mapping[str, Array]) -> None:
        given = arguments(arrays, self.options)
        extents: dict[str, Any] = {
            name: given.get(name) for name in ("q_lengths", "kv_lengths", "cu_seqlens")
        }
        shape = self.logits
        pairs = Pairs(shape, Variant(**extents))
        rows, columns = pairs.queries.real, pairs.keys.real
        if self.pool and "cu_seqlens" in given:  # each column stands for a key of every sequence
            columns = np.ones_like(columns)
        real = {"q": rows, "k": columns, "v": columns, "dout": rows, "dlse": rows}
        if np.shape(arrays.get("bias", 0)) == shape:
            real["bias"] = np.broadcast_to(as_rows(rows) & as_columns(columns), shape)
        for name in real.keys() & arrays.keys():
            if all(arrays[name].strides):  # a broadcast view shares its padding with real tokens
                arrays[name][~real[name]] = np.nan


# Making a strategy costs more than drawing from it, so those that a draw asks for are kept.
@cache
def layouts(rank: int, writable: bool = False) -> st.SearchStrategy[Layout]:
    """Any mix of transposed, stepped, reversed, broadcast, sliced and misaligned."""
    axes = st.integers(-rank, -1)

    def by_axis(values: list[int], most: int) -> st.SearchStrategy[tuple[tuple[int, int], ...]]:
        chosen = st.dictionaries(axes, st.sampled_from(values), max_size=most)
        return chosen.map(lambda found: tuple(found.items()))

    return st.tuples(
        st.just((-1, -1)) | st.tuples(axes, axes),
        by_axis([2, -1, 3, -2] if writable else [2, -1, 0, 3, -2], most=2),
        by_axis([8, 1, 3], most=1),
        st.sampled_from([0, 0, 8, 1, 4]),
    ).map(Layout._make)


@lru_cache(maxsize=1024, typed=True)
def among(*choices: Any) -> st.SearchStrategy[Any]:
    return st.sampled_from(choices)


@cache
def tile_edges(longest: int, shortest: int = 1) -> st.SearchStrategy[int]:
    """Sizes on the edge of a tile, or one to either side."""
    edges = {tile * count + side for tile in _TILES for count in (1, 2, 3) for side in (-1, 0, 1)}
    return st.sampled_from(sorted(x for x in edges if shortest <= x <= longest) or [longest])


@cache
def lengths(longest: int, shortest: int = 1) -> st.SearchStrategy[int]:
    """Sequence lengths, most of them on the edge of a tile or one to either side."""
    extremes = [x for x in (1, 2, 3, 7, longest) if x >= shortest]
    return tile_edges(longest, shortest) | st.integers(shortest, longest) | among(*extremes)


@cache
def head_dims(widest: int) -> st.SearchStrategy[int]:
    """The head dims that run on the same kernels as `widest`."""
    narrowest = widest - _DIM_STEP + 1
    return st.just(widest) | st.sampled_from([widest - 8, narrowest, *range(narrowest, widest)])


@cache
def options() -> st.SearchStrategy[dict[str, Any]]:
    scales = st.sampled_from([None, None, -0.125, 0.0, 1.0]) | st.floats(-0.5, 0.5, width=16)
    return st.fixed_dictionaries(
        {
            "causal": st.booleans(),
            "scale": scales,
            "precision": st.sampled_from(["default", "fast"]),
        }
    )


HEADS = ((1, 1), (2, 1), (2, 2), (1, 3), (3, 1), (1, 4), (1, 2))
"""Key heads, and the query heads that share each."""

SIMPLE_BATCHES = ((), (2,), (1,), (3,), (1, 2), (2, 1, 1), (1, 1, 1), (1, 3, 1), (0,), (2, 0))
"""At most one axis is longer than 1, so no layout of them needs other kernels."""


_EXTENTS = (*["any", "tiles"] * 10, "any", "any", "empty")


@st.composite
def _sizes(
    draw: st.DrawFn, longest: int, batches: Sequence[Shape]
) -> tuple[Shape, int, int, int, int]:
    """Batch, key heads, group, T and S. About half cross tiles both ways, and a few are empty."""
    extent = draw(among(*_EXTENTS))
    shapes = [(batch, *heads) for batch in batches if 0 not in batch for heads in HEADS]
    shortest = _BACKWARD_TILE + 1 if extent == "tiles" and longest > _BACKWARD_TILE else 1
    if shortest > 1:  # with few heads in all, to be quick
        fewest = min(math.prod(batch) for batch, _, _ in shapes)
        shapes = [each for each in shapes if math.prod(each[0]) * each[1] * each[2] <= 3 * fewest]
    batch, kv_heads, group = draw(among(*shapes))
    queries = draw(lengths(longest, shortest))
    room = _MAX_LOGITS // (math.prod(batch) * kv_heads * group * queries)
    keys = draw(lengths(max(_TILES[0], shortest, min(longest, room)), shortest))
    if queries <= room and draw(among(False, False, True)):
        keys = queries
    if extent == "empty":
        no_examples = [(each, queries, keys) for each in batches if 0 in each]
        batch, queries, keys = draw(among((batch, 0, keys), (batch, queries, 0), *no_examples))
    return batch, kv_heads, group, queries, keys


@st.composite
def cases(
    draw: st.DrawFn,
    dtype: str,
    head_dim: int,
    value_dim: int,
    longest: int = 400,
    batches: Sequence[Shape] = SIMPLE_BATCHES,
) -> Case:
    """Calls that differ only in run-time values, and so share their compiled kernels."""
    batch, kv_heads, group, queries, keys = draw(_sizes(longest, batches))
    given = draw(among(("dout", "dlse"), ("dout",), ("dout", "dlse"), ("out",), ()))
    viewed = draw(st.lists(among("q", "k", "v", *given), unique=True))
    return Case(
        dtype=dtype,
        batch=batch,
        queries=queries,
        keys=keys,
        kv_heads=kv_heads,
        group=group,
        head_dim=draw(head_dims(head_dim)),
        value_dim=draw(head_dims(value_dim)),
        given=given,
        return_lse="dlse" in given or draw(st.booleans()),
        options=draw(options()),
        layouts={
            name: draw(layouts(len(batch) + (2 if name == "dlse" else 3), writable=name == "out"))
            for name in viewed
        },
        sharpness=draw(among(1, 4, 0.25)),
        mean=draw(among(0, 1)),
        seed=draw(st.integers(0, 2**16)),
        values=draw(_VALUES),
    )
