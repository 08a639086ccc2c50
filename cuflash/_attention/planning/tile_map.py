"""Plans the tile map (walk.cuh), which says what the visibility rules leave of each tile."""

import math
from collections.abc import Callable
from typing import NamedTuple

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

_THREADS, _SHARED_BYTES = 512, 1024  # more threads would have too few registers each
_TILES_PER_WORD = 32
# For each multiprocessor. More would share the work better, but a walk reads a word of each.
_STRETCHES = 4


class Tiling(NamedTuple):
    """The tiles of the kernel that will follow the map."""

    rows: int
    columns: int
    key_rows: bool
    lines: int  # of a head

    def words(self, problem: Problem) -> int:
        """The most that a line's part of the band can touch."""
        span, (left, right) = self.columns * _TILES_PER_WORD, problem.reach
        words = ceil_div(problem.queries if self.key_rows else problem.keys, span)
        if left is None or right is None:
            return words
        return min(words, ceil_div(left + right + self.rows - 1, span) + 1)


def plan(
    builder: PlanBuilder,
    problem: Problem,
    features: Features,
    kernel: Callable[..., Kernel],
    values: dict[str, Value],
    tiling: Tiling,
) -> dict[str, Value]:
    """Launches summarise.cu, and returns the `values` of `struct Problem` with its map."""
    by_example, by_head = features.rules_vary()
    heads, words = problem.heads if by_head else 1, tiling.words(problem)
    lines = (math.prod(problem.batch_shape) if by_example else 1) * heads * tiling.lines
    values = values | {
        "tile_map": {
            "words": builder.scratch(8 * lines * words),
            "example": by_example * heads * tiling.lines * words,
            "head": by_head * tiling.lines * words,
            "tile": words,
        }
    }
    multiprocessors = builder.device.multiprocessors
    per_line = min(words, ceil_div(_STRETCHES * multiprocessors, max(lines, 1)))
    stretches = lines * per_line
    check_count(stretches, "rows of tiles")
    shape = {"kKeyRows": tiling.key_rows, "kRows": tiling.rows, "kColumns": tiling.columns}
    builder.launch(
        kernel("passes/summarise", _THREADS, _SHARED_BYTES, **shape),
        min(stretches, round_up(ceil_div(stretches, _THREADS // WARP_THREADS), multiprocessors)),
        problem=values,
        heads=heads,
        tiles=tiling.lines,
        stretches=stretches,
        per_line=per_line,
    )
    return values
