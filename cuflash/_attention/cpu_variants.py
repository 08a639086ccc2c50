"""The options of the NumPy path: where the sequences lie, and each tile's mask, scores and dropout.

Both passes use these definitions. A tile is (..., H, rows, columns), and its rows and columns are
slices of the caller's arrays, so in a packed call they do not restart with each sequence.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cuflash._attention.problem import HOST_SEED, Problem, seed_words
from cuflash._attention.schema import MAX_Q_OFFSET, TENSORS, dmod
from cuflash._core.arrays import Array
from cuflash._mods.dual import SCORE, Dual, parts
from cuflash._mods.formula import Formula
from cuflash._mods.twins import bind_twin

TILE = 128


class Scores(NamedTuple):
    """One tile's logits, -inf where hidden, and the derivatives of the steps that made them."""

    logits: Array
    cap_slope: Array
    mod_slope: Array
    reads: list[tuple[str, Array, Array]]  # a gradient's name, flat places in it, and their slopes
    cap_curve: Array = 0  # the derivative of `cap_slope`, by the scaled product
    mod_curve: Array = 0  # and of `mod_slope`, if it was asked for


class Sequence:
    """The real rows of one sequence, or of all the examples where their rows are alike.

    Padding lies outside `queries` and `keys`, so it is never read.
    """

    def __init__(
        self, problem: Problem, index: tuple[int, ...], operands: Mapping[str, Array], number: int
    ) -> None:
        self.problem, self.index, self.operands = problem, index, operands
        self._number = number
        self._twins: dict[str, Callable[..., Array]] = {}
        self.queries, q_room = self._rows("q", problem.queries)
        self.keys, kv_room = self._rows("kv", problem.keys)
        if problem.q_offset is not None:
            self._offset = problem.q_offset
        elif "q_offset" in operands:
            self._offset = _clamp(self._own("q_offset"), -MAX_Q_OFFSET, MAX_Q_OFFSET)
        elif problem.pads_alike and q_room == kv_room:
            self._offset = 0
        else:
            self._offset = len(self.keys) - len(self.queries)
        self._reach = problem.reach
        if "window" in operands:
            left, right = (
                given if fixed is None else min(given, fixed)
                for given, fixed in zip(map(int, operands["window"]), problem.reach, strict=True)
            )
            self._reach = left, right
        own_axes = problem.batch_shape[problem.mapped_axes :]
        examples = np.arange(math.prod(own_axes)).reshape(*own_axes, 1, 1, 1)
        example, head, self._i, self._j = map(int, operands.get("origin", (0, 0, 0, 0)))
        self._example = example + number + examples[index[problem.mapped_axes :]]
        self._head = head + np.arange(problem.heads)[:, None, None]

    def _own(self, name: str) -> int:
        values = self.operands[name]
        return int(values.flat[self._number if values.size > 1 else 0])

    def _rows(self, side: str, total: int) -> tuple[range, int]:
        """The real rows, and how many there are with their padding. Index data is clamped."""
        start, room = 0, total
        if f"{side}_starts" in self.operands:
            start, room = _packed_rows(self.operands[f"{side}_starts"].ravel(), total, self._number)
        lengths = f"{side}_lengths"
        length = _clamp(self._own(lengths), 0, room) if lengths in self.operands else room
        return range(start, start + length), room

    @property
    def page_ids(self) -> Array:
        table = self.operands["page_table"]
        return table[self._number] if self.problem.packed else table

    def query_tiles(self) -> Iterator[slice]:
        # BLAS sums in an order that follows a tile's shape, so a token's bits need one of its own.
        alone = self.problem.options.deterministic and self.problem.pool
        return _tiles(self.queries.start, self.queries.stop, 1 if alone else TILE)

    def seen_keys(self, rows: slice) -> range:
        """Those in the band of any of the queries in `rows`."""
        left, right = self._reach
        shift = self._offset - self.queries.start + self.keys.start  # from a row to its own key
        start = self.keys.start if left is None else max(self.keys.start, rows.start + shift - left)
        stop = self.keys.stop if right is None else min(self.keys.stop, rows.stop + shift + right)
        return range(start, stop if rows.start < rows.stop else start)

    def key_tiles(self, rows: slice) -> Iterator[tuple[slice, Array]]:
        """Each tile of keys that any of the queries in `rows` sees, and which of them see which."""
        seen = self.seen_keys(rows)
        # Weights are rounded by the tile, so those must be the kernels' tiles.
        early = (seen.start - self.keys.start) % TILE if self.problem.arithmetic.eight_bits else 0
        for columns in self._tiles_to_ask(rows, seen.start - early, seen.stop):
            visible = functools.reduce(np.logical_and, self._masks(rows, columns), np.True_)
            if visible.any():
                yield columns, visible

    def _tiles_to_ask(self, rows: slice, start: int, stop: int) -> Iterator[slice]:
        """Those from `start` to `stop`. With lists of blocks, only those that touch one."""
        options = self.problem.options
        if not (options.block_size and "choices" in self.operands):
            yield from _tiles(start, stop)
            return
        height, width = options.block_size
        lists = tile_of(self.operands["choices"], _blocks_under(rows, height), slice(None))
        blocks, done = np.unique(lists), start
        for block in blocks[(blocks >= 0) & (blocks < options.key_blocks)].tolist():
            first, end = max(block * width, done), min((block + 1) * width, stop)
            for tile in range(first - (first - start) % TILE, end, TILE) if first < end else ():
                done = tile + TILE
                yield slice(tile, min(done, stop))

    def _in_live_blocks(self, rows: slice, columns: slice, height: int, width: int) -> Array:
        down, across = _blocks_under(rows, height), _blocks_under(columns, width)
        if (count := self.problem.options.key_blocks) is None:
            live = tile_of(self.operands["blocks"], down, across)
        else:
            lists = tile_of(self.operands["choices"], down, slice(None))
            is_here = (lists >= across.start) & (lists < min(across.stop, count))
            live = np.zeros((*lists.shape[:-1], across.stop - across.start + 1), bool)
            np.put_along_axis(live, np.where(is_here, lists - across.start, -1), True, axis=-1)
        if live.shape[-2] > 1:
            live = live[..., _indices(rows) // height - down.start, :]
        if live.shape[-1] > 1:
            live = live[..., _indices(columns) // width - across.start]
        return live.repeat(self.problem.block_group, axis=-3)

    def _masks(self, rows: slice, columns: slice) -> Iterator[Array]:
        operands, options, (left, right) = self.operands, self.problem.options, self._reach
        at = self._positions(rows, columns)
        if left is not None:
            yield at["q_pos"] - at["kv_pos"] <= left
        if right is not None:
            yield at["kv_pos"] - at["q_pos"] <= right
        if "q_segments" in operands:
            mine = operands["q_segments"][..., None, rows, None]
            yield mine == operands["kv_segments"][..., None, None, columns]
        if "mask" in operands:
            yield tile_of(operands["mask"], rows, columns)
        if options.block_size:
            yield self._in_live_blocks(rows, columns, *options.block_size)
        if options.mask_mod:
            yield np.asarray(self._twin("mask_mod")(**at), bool)

    def scores(
        self,
        products: Array,
        rows: slice,
        columns: slice,
        visible: Array,
        *,
        slopes: bool,
        curve: bool = False,
    ) -> Scores:
        """From q k^T, in the order: scale, soft cap, bias, ALiBi, score mod, masks."""
        operands, options, wide = self.operands, self.problem.options, products.dtype
        at = self._positions(rows, columns)
        if "k_scale" in operands:
            products = products * self._by_query_head("k_scale")
        factor = (
            tile_of(operands["scale"], rows, columns).astype(wide) if "scale" in operands else 1
        )
        logits, cap_slope, mod_slope = self.problem.scale * factor * products, factor, 1
        cap_curve = mod_curve = 0
        if options.softcap:
            cap = options.softcap
            if "softcap" in operands:
                cap = cap * operands["softcap"][..., None, None].astype(wide)
            capped = np.tanh(logits / cap)
            logits, cap_slope = cap * capped, factor * (1 - capped * capped)
            cap_curve = -2 * capped * cap_slope * factor / cap if curve else 0
        if "bias" in operands:
            bias = tile_of(operands["bias"], rows, columns).astype(wide)
            logits, visible = logits + bias, visible & (bias != -np.inf)
        reads = []
        if "alibi_slopes" in operands:
            distance = abs(at["q_pos"] - at["kv_pos"]).astype(wide)
            logits = logits - operands["alibi_slopes"][..., None, None] * distance
        if options.score_mod:
            score = Dual(logits, {SCORE: wide.type(1)}) if slopes else logits
            if curve:
                nested = self._twin("score_mod")(score=Dual(score, score.slopes), **at)
                mod_curve = parts(parts(nested)[1].get(SCORE, 0))[1].get(SCORE, 0)
            changed, by = parts(self._twin("score_mod")(score=score, **at))
            logits, mod_slope = (
                np.broadcast_to(changed, logits.shape).astype(wide),
                by.get(SCORE, 0),
            )
            reads = [(dmod(x.array), x.places, by[x]) for x in by if x is not SCORE]
        if "dalibi_slopes" in operands:
            heads = np.arange(self.problem.heads)[:, None, None]
            reads.append(("dalibi_slopes", heads, -distance * mod_slope))
        np.copyto(logits, -np.inf, where=~visible)
        return Scores(logits, cap_slope, mod_slope, reads, cap_curve, mod_curve)

    @property
    def value_scale(self) -> Array | float:
        """What multiplies each head's output, where v is FP8."""
        if "v_scale" in self.operands:
            return self._by_query_head("v_scale")
        return self.problem.stored_scale("v")

    def _by_query_head(self, name: str) -> Array:
        """An operand that has an element for each key head, as (..., H, 1, 1)."""
        values = np.atleast_1d(self.operands[name])
        return values.repeat(self.problem.heads // values.shape[-1], -1)[..., None, None]

    def sink(self, wide: Any) -> Array:
        """Each head's extra logit, as (..., H, 1, 1)."""
        return np.asarray(self.operands.get("sinks", -np.inf))[..., None, None].astype(wide)

    def dropped(self, tile: Array, rows: slice, columns: slice) -> Array:
        """The tile after dropout."""
        rate = self.problem.options.dropout
        if not rate:
            return tile
        i = _indices(rows)[:, None] + (self._i - self.queries.start)
        j = _indices(columns) + (self._j - self.keys.start)
        a, b = _philox(_philox(self.operands["seed"], self._example), self._head)
        words = _philox((a ^ (i & ~8), b ^ (j & ~8)), 0)
        bits = np.where(i & 8, words[1], words[0]) >> 2 * (j & 8) & 0xFFFF
        return np.where(bits >= min(round(rate * 65536), 65535), tile / (1 - rate), 0)

    def _positions(self, rows: slice, columns: slice) -> dict[str, Array]:
        return {
            "example": self._example,
            "head": self._head,
            "q_pos": _indices(rows)[:, None] + (self._j + self._offset - self.queries.start),
            "kv_pos": _indices(columns)[None] + (self._j - self.keys.start),
        }

    def _twin(self, option: str) -> Callable[..., Array]:
        if option not in self._twins:
            spec = getattr(self.problem.options, option)
            arrays = {name: self.operands[f"{option}.{name}"] for name, _ in spec.arrays}
            trained = [x for x in arrays if option == "score_mod" and dmod(x) in self.operands]
            arithmetic = self.problem.arithmetic  # a twin by hand may rely on getting float32
            traced = isinstance(spec.twin, Formula)
            real = arithmetic.real.dtype.type if traced or arithmetic.widens else np.float32
            self._twins[option] = bind_twin(spec, arrays, real, trained)
        return self._twins[option]


def sequences(problem: Problem, arrays: Mapping[str, Array]) -> Iterator[Sequence]:
    """The parts of a call that are worked through one after another."""
    if HOST_SEED in arrays:
        arrays = {**arrays, "seed": seed_words(arrays[HOST_SEED])}
    rank, operands = len(problem.batch_shape), {}
    rows = {name: problem.row(name) for name in arrays.keys() - {HOST_SEED}}
    for name, row in rows.items():
        if row not in TENSORS:
            array = np.asarray(arrays[name])
            operands[name] = array[(None,) * (rank + len(row.core) - array.ndim) + (...,)]
    differ = any(row.kind == "band" and row.by_example for row in rows.values())
    apart = rank if differ else problem.mapped_axes
    for index in np.ndindex(problem.batch_shape[:apart]):
        own = {
            name: _select(array, index if rows[name].by_example else index + (0,) * (rank - apart))
            for name, array in operands.items()
        }
        for number in range(problem.sequences if problem.packed else 1):
            yield Sequence(problem, index, own, number)


def tile_of(array: Array, rows: slice, columns: slice) -> Array:
    """A view of the part of a broadcastable (..., T, S) array that lies under a tile."""
    height, width = array.shape[-2:]
    return array[..., rows if height > 1 else slice(None), columns if width > 1 else slice(None)]


def _packed_rows(offsets: Array, total: int, number: int) -> tuple[int, int]:
    """A packed sequence's first row and its number of rows, found as in sequence.cuh.

    Each offset on a bisection's way cuts only what is left, so no two sequences can overlap.
    """
    start, stop, low, high, unused = 0, total, -1, len(offsets), False
    while high - low > 1:
        middle = (low + high) // 2
        trailing = max(offsets[middle], offsets[-1]) < 0
        row = stop if trailing else _clamp(int(offsets[middle]), start, stop)
        if middle <= number:
            low, start = middle, row
        else:
            high, stop, unused = middle, row, trailing
    return start, 0 if unused else stop - start


def _select(array: Array, index: tuple[int, ...]) -> Array:
    return array[
        *(at if size > 1 else 0 for at, size in zip(index, array.shape, strict=False)), ...
    ]


def _philox(counter: Any, key: Array) -> tuple[Array, Array]:
    """Philox2x32 with 7 rounds, on 32-bit words that are held in int64."""
    x0, x1 = counter
    for step in range(7):
        product = np.asarray(x0, np.uint64) * np.uint64(0xD256D193)
        high, low = (product >> 32).astype(np.int64), (product & 0xFFFFFFFF).astype(np.int64)
        x0, x1 = high ^ x1 ^ (key + step * 0x9E3779B9) & 0xFFFFFFFF, low
    return x0, x1


def _tiles(start: int, stop: int, size: int = TILE) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def _blocks_under(span: slice, size: int) -> slice:
    return slice(span.start // size, -(-span.stop // size))


def _indices(span: slice) -> Array:
    return np.arange(span.start, span.stop)


def _clamp(value: int, lowest: int, highest: int) -> int:
    return min(max(value, lowest), highest)
