"""The options of a call, and what they say about each pair of a query and a key.

Every array here broadcasts against (..., H, T, S). Packed sequences are blocks of that one matrix.
"""

import inspect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Bools: TypeAlias = NDArray[np.bool_]
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]

_FARTHEST_OFFSET = 2**30 - 1


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The options of `cuflash.attention` that bear on the exact result."""

    k_scale: ArrayLike | None = None
    v_scale: ArrayLike | None = None
    scale: float | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    q_offset: ArrayLike | None = None
    q_lengths: ArrayLike | None = None
    kv_lengths: ArrayLike | None = None
    cu_seqlens: Any = None
    segment_ids: Any = None
    mask: ArrayLike | None = None
    block_mask: Any = None
    softcap: float | None = None
    bias: ArrayLike | None = None
    alibi_slopes: ArrayLike | None = None
    sinks: ArrayLike | None = None
    dropout: float = 0.0
    seed: int | None = None
    score_mod: Any = None
    mask_mod: Any = None


class Tokens:
    """The queries, or the keys.

    `rooms` and `lengths` have an element for each example or packed sequence. `example`, `index`
    and `real` have one for each token.
    """

    def __init__(self, batch: tuple[int, ...], count: int, starts: Any, lengths: Any) -> None:
        if starts is None:
            edges = np.array([0, count])
            self.rooms = np.full(batch, count)
            self.example = np.arange(math.prod(batch)).reshape(*batch, 1)
            self.index = np.arange(count)
        else:
            offsets = np.asarray(starts, np.int64)
            unused = (offsets < 0) & (offsets[-1] < 0)
            edges = np.array(_in_order(np.where(unused, count, offsets), 0, count))
            self.rooms = np.where(unused[1:], 0, np.diff(edges))
            self.example = np.searchsorted(edges[1:-1], np.arange(count), side="right")
            self.index = np.arange(count) - edges[self.example]
        self.spans = [slice(*pair) for pair in itertools.pairwise(edges)]
        self.lengths = self.rooms if lengths is None else np.clip(lengths, 0, self.rooms)
        self.real = (self.index >= 0) & (self.index < self.each(self.lengths))

    def each(self, per_example: ArrayLike) -> Ints:
        """Each token's element of an array that has one for every example."""
        values = np.broadcast_to(np.asarray(per_example, np.int64), self.rooms.shape)
        return np.append(values, 0)[self.example]  # the 0 serves a packing of no sequences


class Pairs:
    """Where each query and key of a (..., H, T, S) matrix sits, and which of them meet."""

    def __init__(self, shape: tuple[int, ...], variant: Variant) -> None:
        self.shape, self.variant = shape, variant
        batch, (heads, queries, keys) = shape[:-3], shape[-3:]
        q_starts, kv_starts = _both(variant.cu_seqlens)
        self.queries = Tokens(batch, queries, q_starts, variant.q_lengths)
        self.keys = Tokens(batch, keys, kv_starts, variant.kv_lengths)
        self.example = as_rows(self.queries.example)
        self.head = np.arange(heads)[:, None, None]
        self.i, self.kv_pos = as_rows(self.queries.index), as_columns(self.keys.index)
        self.q_pos = self.i + as_rows(self._offset())

    def _offset(self) -> Ints:
        variant, each = self.variant, self.queries.each
        if variant.q_offset is not None:
            return np.clip(each(variant.q_offset), -_FARTHEST_OFFSET, _FARTHEST_OFFSET)
        one_length = (variant.q_lengths is None) != (variant.kv_lengths is None)
        self_attention = one_length & (self.queries.rooms == self.keys.rooms)
        return each(np.where(self_attention, 0, self.keys.lengths - self.queries.lengths))

    def visible(self) -> Bools:
        """The pairs that every mask lets through."""
        variant = self.variant
        visible = np.ones(self.shape, bool)
        visible &= as_rows(self.queries.real) & as_columns(self.keys.real)
        visible &= self.example == as_columns(self.keys.example)
        left, right = variant.window or (None, None)
        if variant.causal:
            visible &= self.kv_pos <= self.q_pos
        if left is not None:
            visible &= self.q_pos - self.kv_pos <= left
        if right is not None:
            visible &= self.kv_pos - self.q_pos <= right
        if variant.segment_ids is not None:
            q_ids, kv_ids = _both(variant.segment_ids)
            visible &= as_rows(q_ids) == as_columns(kv_ids)
        if variant.mask is not None:
            visible &= np.asarray(variant.mask)
        if variant.block_mask is not None:
            visible &= self._in_live_blocks(variant.block_mask)
        if variant.mask_mod is not None:
            visible &= self.apply(variant.mask_mod, visible) != 0
        return visible

    def _in_live_blocks(self, mask: Any) -> Bools:
        (height, width), (*batch, heads, queries, keys) = mask.block_size, self.shape
        count = -(-keys // width)
        if getattr(mask, "indices", None) is None:
            blocks = np.asarray(mask.blocks)
        else:
            blocks = (np.asarray(mask.indices)[..., None] == np.arange(count)).any(axis=-2)
            blocks &= np.arange(count) < mask.key_blocks
        if blocks.ndim > 2 and blocks.shape[-3] > 1:  # it may have an entry for each key head
            blocks = blocks.repeat(heads // blocks.shape[-3], axis=-3)
        blocks = np.broadcast_to(blocks, (*batch, heads, -(-queries // height), count))
        return blocks[..., np.arange(queries)[:, None] // height, np.arange(keys) // width]

    def apply(self, mod: Any, where: Bools, watch: "Watch | None" = None, **more: Floats) -> Floats:
        """A mod's function, or its NumPy twin, at the pairs in `where`, and 0 at the others."""
        places = {name: getattr(self, name) for name in ("example", "head", "q_pos", "kv_pos")}
        offered = {
            name: np.broadcast_to(array, self.shape)[where]
            for name, array in (more | places).items()
        }
        result = np.zeros(self.shape)
        result[where] = values = (
            mod(*offered.values()) if callable(mod) else _call(mod, offered, watch)
        )
        if more and (callable(mod) or mod._function) and np.ndim(values) and values.dtype == "f4":
            raise TypeError(
                "score_mod returned float32, and the reference needs float64; write it with NumPy "
                "and no conversion to float32, or call the reference under jax.enable_x64()"
            )
        return result


class Watch:
    """Notes the flat places at which a mod reads one array, and can move what it finds there.

    At each pair, the element at the place `at` is read as `step` more than it is.
    """

    def __init__(self, name: str, at: Ints | int = -1, step: Floats | float = 0.0) -> None:
        self.name, self._at, self._step = name, at, step
        self.places: list[Ints] = []

    def read(self, array: NDArray[Any], indices: tuple[Any, ...]) -> Any:
        self.places.append(places := np.ravel_multi_index(indices, array.shape, mode="wrap"))
        return array[indices].astype(np.float64) + self._step * (places == self._at)


def _call(mod: Any, offered: dict[str, Any], watch: Watch | None) -> Any:
    scalars, arrays, twin = dict(mod._spec.scalars), mod._arrays, mod._spec.twin
    watched = {watch.name: _Clamped(np.asarray(arrays[watch.name]), watch=watch)} if watch else {}
    if mod._function is not None:
        named = {name: np.asarray(x)[()] for name, x in scalars.items()}
        named |= {name: _Clamped(np.asarray(x)) for name, x in arrays.items() if name[0] != "_"}
        return mod._function(*offered.values(), **named | watched)
    if twin is None:
        raise ValueError("the reference cannot run CUDA C; give the mod a numpy= twin")
    offered |= scalars | {name: _widened(arrays[name]) for name in arrays} | watched
    parameters = inspect.signature(twin).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    return twin(**offered)


class _Clamped:
    """A function's array: a[i][j] is a[i, j], and an index beyond either end reads that end."""

    def __init__(
        self, array: NDArray[Any], chosen: tuple[Any, ...] = (), watch: Watch | None = None
    ) -> None:
        self.watch = watch
        self.array, self.chosen, self.shape = array, chosen, array.shape[len(chosen) :]
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.dtype = array.dtype if array.dtype.kind in "biu" else np.dtype(np.float64)

    def __getitem__(self, key: Any) -> Any:
        indices = zip(key if isinstance(key, tuple) else (key,), self.shape, strict=False)
        chosen = (*self.chosen, *(np.clip(i, -size, size - 1) for i, size in indices))
        if len(chosen) < self.array.ndim:
            return _Clamped(self.array, chosen, self.watch)
        if self.watch:
            return self.watch.read(self.array, chosen)
        return self.array[chosen].astype(self.dtype)

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError("the reference needs a trained array to be indexed first, as in exp(a[i])")

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))


def as_rows(per_query: ArrayLike) -> NDArray[Any]:
    """From (..., T) to (..., 1, T, 1)."""
    return np.asarray(per_query)[..., None, :, None]


def as_columns(per_key: ArrayLike) -> NDArray[Any]:
    """From (..., S) to (..., 1, 1, S)."""
    return np.asarray(per_key)[..., None, None, :]


def _in_order(offsets: Ints, lowest: int, highest: int) -> list[int]:
    """The offsets, clamped so that none decreases: the middle one bounds those on either side."""
    if not offsets.size:
        return []
    middle = (offsets.size - 1) // 2
    edge = min(max(int(offsets[middle]), lowest), highest)
    before, after = offsets[:middle], offsets[middle + 1 :]
    return [*_in_order(before, lowest, edge), edge, *_in_order(after, edge, highest)]


def _both(value: Any) -> tuple[Any, Any]:
    """The queries' and the keys' share of an option that is one array or a tuple of two."""
    return value if isinstance(value, tuple) and np.ndim(value[0]) else (value, value)


def _widened(argument: ArrayLike) -> Ints | Floats:
    array = np.asarray(argument)
    return array.astype(np.int64) if array.dtype.kind in "biu" else array.astype(np.float64)
