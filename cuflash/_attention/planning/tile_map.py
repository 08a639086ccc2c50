"""Plans the tile map (tile_map.cuh), which says what the visibility rules leave of each tile."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cuflash._attention.planning.features import Features
from cuflash._attention.problem import Problem
from cuflash._core.plan import (
    WARP_THREADS,
    Kernel,
    PlanBuilder,
    Value,
    ceil_div,
    check_count,
    round_up,
)
from cuflash._mods import intervals
from cuflash._mods.cuda import array_type

_THREADS, _SHARED_BYTES = 512, 1024  # more threads would have too few registers each
_TILES_PER_WORD = 32
# For each multiprocessor. More would share the work better, but a walk reads a word of each.
_STRETCHES = 4
# For each multiprocessor. With no more, asking about every tile costs less than further launches.
_FEW_WORDS = 4
_SHORTEST_ROW = 256  # that is worth its extremes
_EXTREMES_BLOCK, _EXTREME_BYTES = 1024, 16


class Tiling(NamedTuple):
    """The tiles of the kernel that will follow the map."""

    rows: int
    columns: int
    key_rows: bool
    lines: int  # of a head
    packs_heads: bool = False  # whether the rows run through a group's heads, as in decode.cu

    def words(self, problem: Problem) -> int:
        """The most that a line's part of the band can touch."""
        span, (left, right) = self.columns * _TILES_PER_WORD, problem.reach
        words = ceil_div(problem.queries if self.key_rows else problem.keys, span)
        if left is None or right is None:
            return words
        return min(words, ceil_div(left + right + self.rows - 1, span) + 1)


@dataclass(frozen=True)
class Summary:
    """The launches that write a call's map. `kernel` and `values` are those of its `Planning`."""

    builder: PlanBuilder
    problem: Problem
    features: Features
    kernel: Callable[..., Kernel]
    values: dict[str, Value]

    def plan(self, tiling: Tiling) -> dict[str, Value]:
        """Returns the values of `struct Problem` with the map."""
        problem, multiprocessors = self.problem, self.builder.device.multiprocessors
        by_example, by_head = self.features.rules_vary()
        heads = (problem.kv_heads if tiling.packs_heads else problem.heads) if by_head else 1
        words = tiling.words(problem)
        lines = (math.prod(problem.batch_shape) if by_example else 1) * heads * tiling.lines
        tile_map: Value = {
            "words": self.builder.scratch(8 * lines * words),
            "example": by_example * heads * tiling.lines * words,
            "head": by_head * tiling.lines * words,
            "tile": words,
        }
        values = self.values | {"tile_map": tile_map}
        large = lines * words > _FEW_WORDS * multiprocessors
        segments = (name for name in ("q_segments", "kv_segments") if problem.has(name))
        extremes = {name: self._extremes(name, large) for name in segments}
        arguments = [self._mod_extremes(name, large) for name in self.features.mod_operands]
        per_line = min(words, ceil_div(_STRETCHES * multiprocessors, max(lines, 1)))
        stretches = lines * per_line
        check_count(stretches, "rows of tiles")
        blocks = round_up(ceil_div(stretches, _THREADS // WARP_THREADS), multiprocessors)
        shape = {"kKeyRows": tiling.key_rows, "kRows": tiling.rows, "kColumns": tiling.columns}
        shape |= {"kPacksHeads": True} if tiling.packs_heads else {}
        kernel = self.kernel("passes/summarise", _THREADS, _SHARED_BYTES, **shape)
        bodies = {intervals.BODY: intervals.IN_DOUBT} | dict(kernel.generated)
        self.builder.launch(
            replace(kernel, generated=tuple(bodies.items())),
            min(stretches, blocks),
            problem=values,
            extremes=extremes | {"mod_arguments": arguments or None},
            heads=heads,
            tiles=tiling.lines,
            stretches=stretches,
            per_line=per_line,
        )
        return values

    def _mod_extremes(self, name: str | None, large: bool) -> Value:
        """They pay for a mask's array of integers with about one for each position."""
        problem = self.problem
        if name is None or problem.row(name).kind != "rule":
            return None
        shape, dtype = problem.spec(name)
        if not np.can_cast(dtype, np.int64):
            return None
        planes = math.prod(problem.batch_shape) * problem.heads
        linear = math.prod(shape) <= 2 * planes * (problem.queries + problem.keys)
        return self._extremes(name, large and linear and shape[-1] >= _SHORTEST_ROW)

    def _extremes(self, name: str, pays: bool) -> Value:
        """The values of an operand's `struct Extremes`, or None where a plan does without."""
        problem, spec, rank = (
            self.problem,
            self.problem.spec(name),
            len(self.problem.row(name).core),
        )
        shared_bytes = WARP_THREADS * _EXTREME_BYTES
        constants = {"Stored": array_type(spec.dtype), "kRank": rank}
        kernel = self.kernel("passes/extremes", _EXTREMES_BLOCK, shared_bytes, **constants)
        if self.builder.policy.frugal or not pays:
            self.builder.spares.append(kernel)
            return None
        array, sizes = self.features.array(name, rank), spec.shape[-rank:]
        by_example, rows = self.features.varies_by_example(name), math.prod(sizes[:-1])
        blocks = ceil_div(sizes[-1], _EXTREMES_BLOCK)
        count = (math.prod(problem.batch_shape) if by_example else 1) * rows * blocks
        extremes: Value = {
            "entries": self.builder.scratch(count * (WARP_THREADS + 1) * _EXTREME_BYTES),
            "by_example": by_example,
            "blocks": blocks,
        }
        self.builder.launch(
            kernel, count, problem=self.values, sizes=sizes, extremes=extremes, **array
        )
        return extremes
