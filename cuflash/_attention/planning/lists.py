"""Plans the tile lists (common/tile_lists.cuh), for a block mask that has indices."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuflash._attention.planning.features import Features
from cuflash._attention.problem import Problem
from cuflash._core import staging
from cuflash._core.plan import Constants, Kernel, PlanBuilder, Value, ceil_div, check_count
from cuflash._core.view import Pointer, View

COUNT, PLACE, FILL, CUT = range(4)  # the values of `enum Step` in invert_lists.cu

_LIST_BYTES, _INDEX_BYTES = 8, 4
_INVERTING_THREADS = 256
_FEW_SORTERS, _MANY_SORTERS = 32, 512  # threads
_ITEMS_EACH = 16  # that a sorting thread has room for in shared memory


class Lines(NamedTuple):
    """Whose lists they are, and of what."""

    rows: int  # of a tile of queries
    width: int  # of a tile of keys
    per_plane: int
    lists_queries: bool = False  # whether each of the tile's queries has a list of its own
    packs_heads: bool = False  # whether its rows run through a group's heads, as in decode.cu

    @property
    def constants(self) -> Constants:
        flags = {"kListsQueries": self.lists_queries, "kPacksHeads": self.packs_heads}
        return {"kRows": self.rows, **{name: True for name, is_set in flags.items() if is_set}}


class Lists(NamedTuple):
    """The lists of the queries, or their inverse."""

    lines: Lines
    planes: int
    room: int  # in a list of the queries
    of_queries: dict[str, Any]  # more values for `struct Problem`
    inverse: dict[str, Value]  # the fields that invert_lists.cu has filled, or none


@dataclass(frozen=True)
class Lister:
    """The launches that write a call's lists. The last three fields are those of its `Planning`."""

    builder: PlanBuilder
    problem: Problem
    choices: View
    features: Features
    kernel: Callable[..., Kernel]
    values: dict[str, Value]

    def room(self, lines: Lines) -> int:
        """The most items in a list of the queries."""
        own, sharing = self._sharing(lines)
        return sharing // own * math.prod(self._overlaps(lines)) * self.problem.size("choices")

    def of_queries(self, lines: Lines) -> Lists:
        """Plans list_tiles.cu."""
        problem, (own, sharing) = self.problem, self._sharing(lines)
        by_example = self.features.rules_vary()[0]
        planes = (math.prod(problem.batch_shape) if by_example else 1) * problem.heads // sharing
        row_blocks, tiles = self._overlaps(lines)
        room = self.room(lines)
        count = planes * lines.per_plane
        check_count(count * max(room, 1), "chosen tiles")
        crosses = self._crosses(lines) or sharing > own
        values: dict[str, Value] = {
            "lists": self.builder.scratch(_LIST_BYTES * count),
            "items": self.builder.scratch(_INDEX_BYTES * count * room),
            "example": by_example * problem.heads // sharing,
            "sharing": sharing,
            "lines": lines.per_plane,
            "mixed": crosses or self.features.rules > 1,
        }
        self.builder.launch(
            self._sorting("lists/list_tiles", room, **lines.constants),
            count,
            problem=self.values | {"tile_lists": values},
            width=lines.width,
            heads=sharing // own,
            row_blocks=row_blocks,
            tiles=tiles,
        )
        rule = self.for_the_rule() if crosses else {"choice_count": -1}
        return Lists(lines, planes, room, rule | {"tile_lists": values}, {})

    def inverted(self, lists: Lists, key_lines: int, ranges: int = 1) -> Lists:
        """Plans invert_lists.cu, with `key_lines` for each of so many `ranges` of each plane."""
        planes, items = lists.planes * ranges, lists.planes * lists.lines.per_plane * lists.room
        check_count(planes * key_lines, "lists of the keys")
        start = self.builder.zeros((_LIST_BYTES * key_lines + _INDEX_BYTES) * planes)
        inverse: dict[str, Value] = {
            "lists": start,
            "items": self.builder.scratch(_INDEX_BYTES * items),
            "taken": Pointer(start.buffer, start.offset + _LIST_BYTES * key_lines * planes),
            "query_lines": lists.lines.per_plane // ranges,
            "key_lines": key_lines,
        }
        lists = lists._replace(planes=planes, inverse=inverse)
        for step in (COUNT, PLACE, FILL):
            self.invert(lists, step, key_lines if step == PLACE else items // planes)
        # Gathered queries are summed by atomics anyway, in any order.
        if self.problem.options.deterministic or not lists.lines.lists_queries:
            kernel = self._sorting("lists/sort_lists", lists.lines.per_plane)
            self.builder.launch(kernel, planes * key_lines, items=inverse["items"], lists=start)
        return lists

    def for_walks(self, lines: Lines, key_lines: int | None) -> dict[str, Value]:
        """The values of `struct Problem` for works of queries or, given `key_lines`, of keys."""
        lists = self.of_queries(lines)
        if key_lines is None:
            return self.values | lists.of_queries
        inverse = self.inverted(lists, key_lines).inverse
        own = {"lists": inverse["lists"], "items": inverse["items"], "lines": key_lines}
        return self.values | lists.of_queries | {"tile_lists": lists.of_queries["tile_lists"] | own}

    def invert(self, lists: Lists, step: int, threads: int, **more: Value) -> None:
        """One step of invert_lists.cu, with so many threads for each plane."""
        lines = lists.lines
        self.builder.launch(
            self.kernel("lists/invert_lists", _INVERTING_THREADS, kStep=step, **lines.constants),
            lists.planes * ceil_div(threads, _INVERTING_THREADS),
            problem=self.values | lists.of_queries,
            planes=lists.planes,
            threads=threads,
            room=lists.room,
            width=lines.width,
            **(lists.inverse | more),
        )

    def for_the_rule(self) -> dict[str, Value]:
        """The values of `struct Problem` for a sorted copy of the indices."""
        source = staging.without_repeats(self.choices, len(self.choices.shape) - 1)
        size, count = math.prod(source.shape), source.shape[-1]
        check_count(size, "indices")
        copy = View.contiguous(self.builder.scratch(_INDEX_BYTES * size), source.shape, 4)
        if size:
            staging.copy(self.builder, source, copy)
            kernel = self._sorting("lists/sort_lists", count)
            self.builder.launch(kernel, size // count, items=copy.start, count=count)
        copy = copy.broadcast(self.choices.shape)
        return {"choices": self.features.array("choices", 3, copy._replace(strides=(*copy.steps,)))}

    def _sorting(self, file: str, items: int, **constants: int | str) -> Kernel:
        """For lists of up to so many. Other lengths may take the other size, so that is a spare."""
        few, many = (
            self.kernel(file, threads, _INDEX_BYTES * _ITEMS_EACH * threads, **constants)
            for threads in (_FEW_SORTERS, _MANY_SORTERS)
        )
        self.builder.spares += [few, many]
        return few if items <= _ITEMS_EACH * _FEW_SORTERS else many

    def _sharing(self, lines: Lines) -> tuple[int, int]:
        """How many query heads share their indices, and how many a plane of lists."""
        problem = self.problem
        own = problem.block_group if self.choices.strides[-3] else problem.heads
        return own, max(own, problem.group if lines.packs_heads else 1)

    def _sides(self, lines: Lines) -> list[tuple[int, int, bool]]:
        """For queries and keys: how many a list has, how many a block has, and whether both count
        from the same first one."""
        problem, (height, width) = self.problem, self.problem.block_size
        queries = 1 if lines.lists_queries else lines.rows
        is_even = not (problem.packed or (lines.packs_heads and lines.rows % problem.group))
        if lines.packs_heads:
            queries = _most_touched(lines.rows, problem.group, True)
        return [
            (min(queries, problem.queries), height, is_even or queries == 1),
            (lines.width, width, lines.lists_queries or not problem.packed or bool(problem.pool)),
        ]

    def _overlaps(self, lines: Lines) -> tuple[int, int]:
        """The most blocks that a list's queries touch, and tiles that a block's keys do."""
        (queries, height, rows_align), (tile, width, columns_align) = self._sides(lines)
        row_blocks = min(_most_touched(queries, height, rows_align), self.problem.size("T blocks"))
        tiles = min(_most_touched(width, tile, columns_align), ceil_div(self.problem.keys, tile))
        return row_blocks, tiles

    def _crosses(self, lines: Lines) -> bool:
        """Whether a listed tile may reach past the block that it was listed for."""
        _, (tile, width, columns_align) = self._sides(lines)
        return self._overlaps(lines)[0] > 1 or _most_touched(tile, width, columns_align) > 1


def _most_touched(length: int, size: int, aligned: bool) -> int:
    """Of consecutive runs of `size`, by a run of `length`. If `aligned`, both kinds start at 0."""
    return ceil_div(length - (math.gcd(length, size) if aligned else 1), size) + 1
