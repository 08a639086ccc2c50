"""Strategies that add the options beyond `scale` and `causal` to a `Case`.

A feature is something that selects a compiled kernel. A test names the features, and everything
else about them is drawn.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import cuflash
from cuflash._core.arrays import Array, Shape
from cuflash.reference._pages import keys_seen
from cuflash.reference._variant import Pairs, Variant
from cuflash.testing import _block_lists as lists
from cuflash.testing import _mods as mods
from cuflash.testing._cases import Case, Layout, among, arguments, layouts

_PATTERNS = (*["patches"] * 8, *["noise", "triangle", "all but one"] * 2, "all", "one", "none")
_BLOCK_SIZES = (144, 128, 128, 64, 48, 100, 256, 7, 1)
_SEGMENT_IDS = (64, -(2**31), 2**31 - 1, 0)
_FLOATS = ("float32", "bfloat16", "float16")
_PAGE_SIZES = (16, 1, 7, 64, 256, 3, 32, 100, 128)
_WILD = (-1, -(2**31), 2**31 - 1, 2**30, -(2**30), 65536, -65537)


class Normal(NamedTuple):
    """Normal random numbers, with -inf wherever the pattern `visible` is False."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    size: float = 1
    visible: str = "all"

    def __call__(self, random: np.random.Generator) -> Array:
        values = random.normal(0, self.size, self.shape)
        visible = Pattern(self.shape, self.visible)(random)
        return np.where(visible, values, -np.inf).astype(self.dtype)


class Pattern(NamedTuple):
    """A bool array. "patches" are squares of side `patch`, each empty, whole or noise."""

    shape: tuple[int, ...]
    kind: str = "patches"
    patch: int = 64

    def __call__(self, random: np.random.Generator) -> Array:
        *batch, height, width = shape = (1, 1, *self.shape)
        rows, columns = np.arange(height)[:, None], np.arange(width)
        noise = random.random(shape)
        match self.kind:
            case "patches":
                grid = (*batch, height // self.patch + 1, width // self.patch + 1)
                density = random.choice([0, 1, 1, 0.5], grid)
                pattern = noise < density[..., rows // self.patch, columns // self.patch]
            case "noise":
                pattern = noise < 0.6
            case "triangle":
                pattern = columns - rows <= random.integers(-20, 150, (*batch, 1, 1))
            case "one" | "all but one":
                pattern = (noise == noise.max(initial=0)) == (self.kind == "one")
            case "all" | "none":
                pattern = np.full(shape, self.kind == "all")
        return pattern.reshape(self.shape)


class Segments(NamedTuple):
    """Ids in runs of about `run` tokens. Unless they are `ordered`, an id can come back."""

    shape: tuple[int, ...]
    run: int
    ordered: bool

    def __call__(self, random: np.random.Generator) -> Array:
        runs = np.cumsum(random.random(self.shape) < 1 / self.run, axis=-1)
        ids = runs if self.ordered else np.take(_SEGMENT_IDS, runs, mode="wrap")
        return ids.astype(np.int32)


def pair(q: Array, kv: Array) -> tuple[Array, Array]:
    return q, kv


class Scope(NamedTuple):
    """What someone else's kernel takes. The pairs are for queries and keys."""

    options: Collection[str]
    always: Collection[str] = ()
    equal_lengths: bool = False
    multiples: tuple[int, int] = (1, 1)
    block_indices: bool = False


class _Recipe:
    """Draws the features of one case. Each public method is a feature.

    Hypothesis starts with the first choice of each draw, so that choice is a telling one.
    """

    def __init__(
        self,
        draw: st.DrawFn,
        case: Case,
        features: Sequence[str],
        wild: bool,
        only: Scope | None,
    ) -> None:
        self.draw, self.case, self.features, self.wild = draw, case, features, wild
        self.only, self.always = only, only.always if only else ()
        self.options, self.layouts = dict(case.options), dict(case.layouts)
        self.operands: dict[str, Any] = {}
        self.random = np.random.default_rng([case.seed, draw(st.integers(0, 2**16))])
        self.heads = case.kv_heads * case.group
        self.examples = math.prod(case.batch)

    def _pick(self, *choices: Any) -> Any:
        return self.draw(among(*choices))

    def _takes(self, option: str) -> bool:
        return self.only is None or option in self.only.options

    def _sometimes(self, option: str) -> bool:
        return option in self.always or (self._takes(option) and self._pick(*[False] * 3, True))

    def _some(self, names: list[str], counts: Sequence[int]) -> list[str]:
        some = self.draw(st.permutations([*filter(self._takes, names)]))[: self._pick(*counts)]
        return [name for name in names if name in some or name in self.always]

    def _shared(self) -> bool:
        """Whether one array is to describe both the queries and the keys."""
        if self.only and self.only.equal_lengths:
            return True
        return self.case.queries == self.case.keys and self._pick(True, False)

    def _broadcast(self, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        ones = self.draw(st.sets(st.integers(0, len(shape) - 1)))
        shape = tuple(1 if axis in ones else size for axis, size in enumerate(shape))
        return shape[min(self._pick(0, 0, 1, 2, 3), len(shape) - 1) :]

    def _points(self, room: Array, lean: int = 1) -> Array:
        """Numbers from 0 to each `room`: anywhere, at an end, or around the edge of a tile.

        With a `lean` above 1, more of them are large. A `room` of -1 gives -1.
        """
        room = np.asarray(room)
        anywhere = ((room + 1) * self.random.power(lean, room.shape)).astype(int)
        edge = (anywhere + 32) // 64 * 64 + self.random.integers(-1, 2, room.shape)
        kind = self.random.choice(4, room.shape, p=[0.6, 0.25, 0.1, 0.05])
        return np.asarray(np.choose(kind, [anywhere, edge, room, 0]).clip(0, room), np.int32)

    def _add(self, name: str, operand: Any, broadcast: bool = True) -> None:
        self.operands[name] = operand
        self.layouts.pop(name, None)  # of the operand that this replaces, whose rank may differ
        if operand.shape and self._pick(False, False, True):
            self.layouts[name] = self.draw(layouts(len(operand.shape), writable=not broadcast))

    def _add_index(self, name: str, values: Array, place: str) -> None:
        """Index data: beside q, or on the host as an array or as a list."""
        values = np.asarray(values, np.int32)
        if place == "device":
            self._add(name, values, broadcast=False)
        else:
            self.options[name] = values.tolist() if place == "list" and values.size else values

    def _place(self) -> str:
        return "device" if self.wild or self.only else str(self._pick("device", "array", "list"))

    def _spoil(self, values: Array) -> Array:
        """In a wild case, puts about a third of the values far out of range."""
        spoiled = self.wild & (self.random.random(np.shape(values)) < 1 / 3)
        return np.where(spoiled, self.random.choice(_WILD, np.shape(values)), values)

    def band(self) -> None:
        longest = max(self.case.queries, self.case.keys)
        if self._sometimes("window"):
            widest = 2**31 if self.only is None else 2**30
            side = among(270, None, None, 0, 1, 64, 127, 128, widest) | st.integers(0, longest)
            self.options["window"] = (self.draw(side), self.draw(side))
        if self._sometimes("q_offset"):
            self.options["q_offset"] = self.draw(st.integers(-longest // 2, longest + 1))

    def positions(self) -> None:
        case = self.case
        chosen = self._some(["kv_lengths", "q_lengths", "q_offset"], [2, 1, 3, 0, 0])
        rooms = self._rooms()
        # An unbatched offset alone would be a number, not an array.
        must_pack = chosen in ([], ["q_offset"]) or "cu_seqlens" in self.always
        if not case.batch and self._takes("cu_seqlens") and (must_pack or self._pick(True, False)):
            rooms = self._pack()
        elif not chosen and self._takes("kv_lengths"):
            chosen = ["kv_lengths"]
        self._add_positions(chosen, rooms)

    def _rooms(self) -> tuple[Array, Array]:
        return np.full(self.case.batch, self.case.queries), np.full(self.case.batch, self.case.keys)

    def _add_positions(self, chosen: Collection[str], rooms: tuple[Array, Array]) -> None:
        for name, room in zip(("q_lengths", "kv_lengths"), rooms, strict=True):
            if name in chosen:
                self._add_index(name, self._spoil(self._points(room, lean=4)), self._place())
        if "q_offset" in chosen and rooms[0].ndim:
            self.options.pop("q_offset", None)
            offsets = self._points(rooms[1]) - self._points(rooms[0] // 3)
            self._add_index("q_offset", self._spoil(offsets), self._place())

    def pages(self, packed: bool = False) -> None:
        """A paged cache, in place of `positions`. It adds keys, so it must be the first feature."""
        size = self._pick(*_PAGE_SIZES, None) or self.draw(st.integers(1, 300))
        width = -(-self.case.keys // size)
        self.case = replace(self.case, keys=width * size)
        rooms = self._pack(paged=True) if packed else self._rooms()
        others = self._some(["q_lengths", "q_offset"], [0, 1, 2])
        self._add_positions(["kv_lengths", *others], rooms)
        if self._pick(False, False, True):  # which leaves pages behind it
            self.options["window"] = (self._pick(20, 0, 64, 130), self._pick(0, None))

        spare = self._pick(1, 0)  # at either end of the pool: a GPU clamps -1 to the first
        self.case = replace(self.case, pool=(max(1, self.examples * width + 2 * spare), size))
        table = spare + self.random.permutation(self.examples * width)
        shared = self.random.random(table.size) < self._pick(0.3, 0, 1)
        table = np.where(shared, self.random.choice(table, table.size), table)
        table = table.reshape(*rooms[0].shape, width)
        if self._pick(True, False):  # or else the entries past a length name pages of NaN
            rows = (*self.case.batch, self.case.queries)
            seen = keys_seen(rows, self.case.keys, self.options | self.operands)
            table[~seen.reshape(*table.shape, size).any(axis=-1)] = -1
        self._add_index("page_table", table, self._place())
        for name in ("k", "v"):
            if self.layouts.pop(name, None):
                self.layouts[f"{name} pool"] = self.draw(layouts(4, writable=True))

    def packed_pages(self) -> None:
        """`pages`, with the queries packed."""
        self.pages(packed=True)

    def _pack(self, paged: bool = False) -> tuple[Array, Array]:
        """Adds `cu_seqlens`, and returns each sequence's numbers of queries and keys.

        For cuflash itself, it may end in -1 for some unused sequences, whose numbers are -1 too.
        """
        used = self._pick(2, 3, 2, 1, 5, 9 if paged else 40)  # paged ones are checked one by one
        unused = 0 if self.only else self._pick(0, 2, 0, 1, 9)
        self.examples = used + unused

        def offsets(tokens: int, multiple: int) -> Array:
            starts = np.sort(self._points(np.full(used + 1, tokens)))
            starts[0] *= self._pick(0, 0, 1)
            starts[-1] = self._pick(tokens, tokens, max(starts[-1], tokens - 9))
            starts = np.sort(self._spoil(starts // multiple * multiple))
            return np.pad(starts, (0, unused), constant_values=-1)

        def rooms(starts: Array, tokens: int) -> Array:
            return np.where(np.arange(self.examples) < used, np.diff(starts.clip(0, tokens)), -1)

        multiples = self.only.multiples if self.only else (1, 1)
        q, kv = map(offsets, (self.case.queries, self.case.keys), multiples)
        place = self._place()
        if paged:
            self._add_index("cu_seqlens", q, place)
            return rooms(q, self.case.queries), np.full(self.examples, self.case.keys)
        if multiples[0] == multiples[1] and self._shared():
            self._add_index("cu_seqlens", kv := q, place)
        elif place == "device":
            self.options["cu_seqlens"] = partial(pair)
            self._add_index("cu_seqlens.q", q, place)
            self._add_index("cu_seqlens.kv", kv, place)
        else:
            self.options["cu_seqlens"] = (q.astype(np.int32), kv.astype(np.int32))
        return rooms(q, self.case.queries), rooms(kv, self.case.keys)

    def masks(self, counts: Sequence[int] = (1, 1, 1, 1, 2, 3)) -> None:
        """Mostly one kind of mask, because together they leave few whole tiles."""
        case = self.case
        chosen = self._some(["mask", "block_mask", "segment_ids"], counts)
        if "mask" in chosen:
            kind, patch = self._pick(*_PATTERNS), self._pick(128, 128, 192, 64, 50)
            self._add("mask", Pattern(self._broadcast(self.case.logits), kind, patch))
        if "block_mask" in chosen and self.only and self.only.block_indices:
            self.choices()
        elif "block_mask" in chosen and "choices" not in self.features:
            height, width = self._pick(*_BLOCK_SIZES), self._pick(*_BLOCK_SIZES)
            shape = (*self._rows_of_blocks(height), -(-case.keys // width))
            patch = -(-128 // min(height, width))
            self.options["block_mask"] = partial(cuflash.BlockMask, block_size=(height, width))
            self._add("block_mask.blocks", Pattern(shape, self._pick(*_PATTERNS), patch))
        if "segment_ids" in chosen:
            style = self._pick(200, 200, 400, 40, 2), self._pick(True, False)
            if self._shared():
                self._add("segment_ids", Segments((*case.batch, case.keys), *style))
            else:
                self.options["segment_ids"] = partial(pair)
                self._add("segment_ids.q", Segments((*case.batch, case.queries), *style))
                self._add("segment_ids.kv", Segments((*case.batch, case.keys), *style))

    def _rows_of_blocks(self, height: int) -> Shape:
        case, may_group = self.case, self.only is None or self.only.block_indices
        outer = self._broadcast((*case.batch, self.heads, 1))[:-1]
        if may_group and 1 < case.kv_heads < self.heads and self._pick(True, True, False):
            outer = (*outer[:-1], case.kv_heads)
        return *outer, -(-case.queries // height)

    def choices(self) -> None:
        """A block mask as lists. Beside pages, it may know of fewer keys than there is room for."""
        size, keys = (self._pick(*lists.HEIGHTS), self._pick(*lists.WIDTHS)), self.case.keys
        if self.case.pool and self._pick(False, True):
            keys = int(self._points(np.asarray(keys), lean=4))
        count, rows = -(-keys // size[1]), self._rows_of_blocks(size[0])
        length = self._pick(*[min(count // 2 + 1, 70)] * 4, 1, 2, 5, 16, 33, 0)
        shape = (*self._pick(*[rows] * 6, (*rows[:-1], 1), ()), length)
        wild = self.wild or (self.only is None and self._pick(False, False, True))
        self.options["block_mask"] = partial(lists.listed, keys=keys, block_size=size)
        style, gaps = self._pick(*lists.STYLES), self._pick(0.2, 0, 0.7)
        self._add("block_mask.indices", lists.Lists(shape, count, style, gaps, wild))

    def softcap(self) -> None:
        self.options["softcap"] = self._pick(1.5, 50.0, 0.25, 8.0, 1e4)

    def alibi(self) -> None:
        slopes = self._pick(0.05, 0.5, 0.002, -0.01) * self.random.random(self.heads)
        self._add("alibi_slopes", slopes.astype(np.float32))

    def bias(self, dtype: str | None = None, contiguous: bool = True) -> None:
        shape = self._broadcast(self.case.logits)
        layout = self.draw(st.just(Layout()) | layouts(len(shape)))
        steps = {axis: step for axis, step in layout.steps if axis != -1}
        if contiguous:
            shape = (*shape[:-1], self.case.keys)
            layout = layout._replace(swap=(-1, -1)) if -1 in layout.swap else layout
        else:
            steps[-1] = self._pick(2, -1, 0)
        curved = {"smooth_mod", "kinked_mod"} & set(self.features)  # they would turn -inf to NaN
        visible = "all" if curved else self._pick("all", "patches", "noise", "triangle")
        self.operands["bias"] = Normal(shape, dtype or self.case.dtype, self._pick(1, 6), visible)
        self.layouts["bias"] = layout._replace(steps=tuple(steps.items()))

    def float32_bias(self) -> None:
        self.bias("float32")

    def strided_bias(self) -> None:
        self.bias("float16", contiguous=False)

    def sinks(self, dtype: str | None = None) -> None:
        dtype = dtype or self._pick(*_FLOATS)
        size, visible = self._pick(3, 30), self._pick("all", "noise")
        self._add("sinks", Normal((self.heads,), dtype, size, visible))

    def float32_sinks(self) -> None:
        self.sinks("float32")

    def matching_sinks(self) -> None:
        self.sinks(self.case.dtype)

    def dropout(self) -> None:
        self.options["dropout"] = self._pick(0.25, 0.1, 0.5, 0.9, 0.001)
        seeds = st.sampled_from([0x0123456789ABCDEF, 2**64 - 1, 0]) | st.integers(0, 2**64 - 1)
        self.options["seed"] = self.draw(seeds)

    def deterministic(self) -> None:
        self.options["deterministic"] = True

    def latent(self) -> None:
        self.case = replace(self.case, value_dim=min(self.case.value_dim, self.case.head_dim))
        self.options["value_dim"] = self.case.value_dim

    def fp8(self, by_head: bool = False) -> None:
        """Stored values from subnormal to saturated. It leaves no gradients to check."""
        gain, given = self._pick(16, 1, 128, 1 / 32), set(self.case.given) & {"out"}
        self.case = replace(self.case, fp8=gain, given=tuple(given))
        for name in ("k_scale", "v_scale"):
            signs = self.random.choice([1, -1, 0], self.case.kv_heads, p=[0.8, 0.15, 0.05])
            scales = (signs * self.random.uniform(0.5, 2, len(signs)) / gain).astype(np.float32)
            if by_head:
                self._add(name, scales)
            elif gain != 1 or "latent" in self.features:
                self.options[name] = float(scales[0])

    def fp8_by_head(self) -> None:
        self.fp8(by_head=True)

    def maxima(self) -> None:
        self.options["return_max"] = True

    def table_mod(self) -> None:
        reach = self._pick(20, 0, 200)
        self.options["score_mod"] = partial(mods.TABLE, gain=self._pick(0.5, -2.0), reach=reach)
        self._add("score_mod.table", Normal((self._pick(self.heads, 1), 2 * reach + 1)))

    def smooth_mod(self) -> None:
        self.options["score_mod"] = mods.SMOOTH
        self._add("score_mod.gains", Normal((self.heads,), "bfloat16"))

    def kinked_mod(self) -> None:
        self.options["score_mod"] = partial(mods.KINKED, period=self._pick(5, 1, 1000))

    def hashed_mod(self) -> None:
        self.options["score_mod"] = partial(mods.HASHED, stride=2**28 + 3, period=self._pick(7, 10))
        self._add("score_mod.salts", self.random.choice(np.array(_WILD, np.int32), self.heads))

    def striped_mod(self) -> None:
        self.options["mask_mod"] = partial(mods.STRIPED, stride=self._pick(2**28 + 3, 10**6))
        self._add(
            "mask_mod.salts", self.random.choice(np.array(_WILD, np.int32), self.examples or 1)
        )

    def relative_mod(self) -> None:
        self.options["score_mod"] = partial(mods.RELATIVE, period=self._pick(7, -3, 64))
        self._add("score_mod.table", Normal((self._pick(self.heads, 1), self._pick(41, 1, 300))))

    def learned_mod(self) -> None:
        self.options["score_mod"] = mods.LEARNED
        self._add("score_mod.heat", Normal((self._pick(self.heads, 1),), "bfloat16"))
        self._add("score_mod.gate", Normal((self.examples or 1, self._pick(300, 40))))
        self._add("score_mod.table", Normal((self.heads, self._pick(19, 3)), "float16"))
        self.trained()

    def trained(self) -> None:
        """Gradients for all that earlier features have added. Another `wrt` needs other kernels."""
        floats = (x for x, y in self.operands.items() if isinstance(y, Normal))
        self.options["wrt"] = [name.removeprefix("score_mod.") for name in floats]

    def bits_mod(self) -> None:
        width, invert = self._pick(128, 10, 1), self._pick(False, True)
        self.options["mask_mod"] = partial(mods.BITS, width=width, invert=invert)
        self._add("mask_mod.words", self.random.integers(2**32, size=5, dtype=np.uint32))

    def prefix_mod(self) -> None:
        self.options["mask_mod"] = mods.PREFIX
        self._add("mask_mod.prefix", self._points(np.full(self.examples or 1, self.case.keys)))
        self.masks(counts=(0, 0, 0, 1, 3))

    def chunks_mod(self) -> None:
        width = self._pick(128, 100, 128, 10)
        self.options["mask_mod"] = partial(mods.CHUNKS, width=width)
        self._add("mask_mod.live", Pattern((self.heads, self.case.keys // width + 1), "noise"))
        self.masks(counts=(0, 0, 0, 1, 3))


@st.composite
def variants(
    draw: st.DrawFn,
    plain: st.SearchStrategy[Case],
    features: Sequence[str],
    wild: bool = False,
    only: Scope | None = None,
    may_pack: bool = True,
) -> Case:
    """A case from `plain` with these features, and perhaps a window and one offset for all.

    With `wild`, index data is on the device, and some of it is far out of range. With `only`, the
    features keep to that scope, and index data is arrays.
    """
    case = draw(plain)
    packs = may_pack and "positions" in features and (only is None or "cu_seqlens" in only.options)
    mixed = "packed_pages" in features
    if mixed or (packs and draw(among(False, False, True))):
        case = replace(case, batch=(), layouts={})  # so that it can be packed
    recipe = _Recipe(draw, case, features, wild, only)
    for feature in ("band", *features):
        getattr(recipe, feature)()
    case = replace(
        recipe.case, options=recipe.options, operands=recipe.operands, layouts=recipe.layouts
    )
    # Restrictions pile up, and a call that sees next to nothing shows little: keep only a few.
    kept = recipe.random.random() < 0.15 or mixed  # `_visible` cannot pack queries alone
    assume(kept or _visible(case).sum() > 0.03 * math.prod(case.logits))
    return case


def _visible(case: Case) -> Array:
    given = arguments(case.operand_arrays(), case.options)
    names = given.keys() & {field.name for field in fields(Variant)}
    return Pairs(case.logits, Variant(**{name: given[name] for name in names})).visible()
