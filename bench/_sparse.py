"""Blocks of keys chosen for each query, or each block of queries, beside the dense call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuflash import BlockMask
from cuflash._core.arrays import Array
from cuflash.bench._attention import BOTH, FORWARD, Attention, Shape, direct
from cuflash.bench._cases import Case
from cuflash.bench._report import Record, Row, by_label, figure

_PAGE_SIZE = 64


class Choice(NamedTuple):
    """Each key head has its own lists. The blocks divide the shape's lengths."""

    block_size: tuple[int, int]
    blocks: int
    alike: bool = False  # whether every list has the first blocks

    def __str__(self) -> str:
        height, width = self.block_size
        return f"{'the same ' * self.alike}{self.blocks} of {height} x {width}"


_CHOICES = {
    Shape(1, 65536, 32, 2, 128, True): [Choice((1, 64), 16, alike) for alike in (False, True)],
    Shape(1, 65536, 16, 16, 128, True): [Choice((1, 128), 8, alike) for alike in (False, True)],
    **{
        Shape(batch, length, 16, 16, 128, False): [
            Choice((size, size), length // size // 8) for size in (64, 128)
        ]
        for batch, length in ((2, 8192), (1, 32768))
    },
    Shape(32, 32768, 32, 8, 128, True, queries=1, model="paged"): [Choice((1, 64), 32)],
}


def cases(xp: Any, choices: Mapping[Shape, Sequence[Choice]] = _CHOICES) -> Iterator[Case]:
    """A shape with one query is a decoding step, on shuffled pages."""
    for shape, own in choices.items():
        passes = (FORWARD,) if shape.queries == 1 else (FORWARD, BOTH)
        dense = Attention(xp, shape, gradients=BOTH in passes, group_ends=True)
        paging = {} if BOTH in passes else _paged(xp, dense.arrays)
        yield from (dense.case(each, {"dense": direct(**paging)}) for each in passes)
        for choice in own:
            yield from _chosen(dense, choice, passes, paging)


def _chosen(
    dense: Attention, choice: Choice, passes: Sequence[str], paging: Mapping[str, Array]
) -> Iterator[Case]:
    xp, shape, (height, width) = dense.xp, dense.shape, choice.block_size
    ends = np.arange(shape.length - (shape.queries or shape.length), shape.length, height) + height
    ends = ends[:, None] if shape.causal else np.full((len(ends), 1), shape.length)
    lists = _draw(shape, choice, (ends - 1) // width)

    def exact(b: int, h: int, i: Array, j: Array) -> dict[str, Array]:
        own = lists[b, h * shape.kv_heads // shape.heads, i // height]
        return {"mask": (own == j[:, None] // width).any(axis=-1)}

    mask = BlockMask.from_indices(xp.asarray(lists), shape.length, block_size=choice.block_size)
    field = {"indices": direct(block_mask=mask, **paging)}
    if height > 1:
        grid = BlockMask(mask.blocks.copy(), choice.block_size)
        field["bools"] = direct(block_mask=grid, **paging)
    seen = np.clip(ends - lists * width, 0, width)[lists >= 0]  # by a block's last query
    pairs = height * int(seen.sum()) // shape.kv_heads
    sparse = Attention(xp, shape, dense.arrays, BOTH in passes, options=exact, group_ends=True)
    for each in passes:
        case = sparse.case(each, field, label=f"{shape.label}, {choice}", pairs=pairs)
        yield case._replace(facts={**case.facts, "beside": shape.label})


def _draw(shape: Shape, choice: Choice, last: Array) -> Array:
    """Distinct blocks up to each row's `last`, in any order, and -1 where there are too few.

    A causal query takes its own block. The others come one from each of equal runs of blocks.
    """
    random, rows = np.random.default_rng(0), (shape.batch, shape.kv_heads, len(last))
    if choice.alike:
        return np.tile(np.arange(choice.blocks, dtype=np.int32), (*rows, 1))
    drawn, among = (choice.blocks - 1, last) if shape.causal else (choice.blocks, last + 1)
    edges = among * np.arange(drawn + 1) // drawn
    first, sizes = edges[:, :-1], np.diff(edges)
    lists = np.broadcast_to(last, (*rows, choice.blocks)).astype(np.int32, order="C")
    lists[..., :drawn] = np.where(sizes, first + random.random((*rows, drawn)) * sizes, -1)
    return random.permuted(lists, axis=-1)


def _paged(xp: Any, arrays: Mapping[str, Array]) -> dict[str, Array]:
    batch, length, *row = arrays["k"].shape
    table = np.random.default_rng(0).permutation(batch * length // _PAGE_SIZE)
    order = xp.asarray(np.argsort(table))
    pools = {name: arrays[name].view(np.uint16).reshape(-1, _PAGE_SIZE, *row) for name in "kv"}
    return {name: pool[order].view(arrays[name].dtype) for name, pool in pools.items()} | {
        "page_table": xp.asarray(table.reshape(batch, -1), np.int32),
        "kv_lengths": xp.full(batch, length, np.int32),
    }


def rows(records: Sequence[Record]) -> Iterator[Row]:
    groups = by_label(records)
    for record in records:
        if beside := record["case"].get("beside"):
            dense = groups[beside].of("dense", "ms", record["pass"])
            times = {name: figure(record, name, "ms") for name in ("indices", "bools")}
            yield {
                "case": record["label"],
                "pass": record["pass"],
                "dense": dense,
                **times,
                "ratio": dense / times["indices"],
                "useful TFLOP/s": figure(record, "indices"),
                "error": figure(record, "indices", "error"),
            }
