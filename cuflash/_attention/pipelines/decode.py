"""Plans decode.cu, which both families use for few queries, paged or not."""

import math
from dataclasses import replace
from typing import NamedTuple

from cuflash._attention.pipelines.portable import (
    FULL_HOUSE,
    kept_bytes,
    register_budget,
    resident_blocks,
    tile_constants,
    within_budget,
)
from cuflash._attention.planning import shares, spans, split
from cuflash._attention.planning.call import SLAB_ROWS, Planning
from cuflash._attention.planning.pages import cache, page_table
from cuflash._core.formats import HALVES
from cuflash._core.plan import WARP_THREADS, Constants, Refusal, Value, ceil_div, round_up

MOST_QUERIES = 16
_SMALL_HEADS, _SMALL_KEYS = 128, 512  # a call within both takes little longer than its launch
_WORK_BYTES = 128
_PANEL_BYTES = 128
_BYTES_IN_FLIGHT = 64 * 1024
_BLOCKS_TOGETHER = 2  # on a multiprocessor, so that one loads while the other starts or ends

# Rows, keys and warps, by the rows needed. The later ones are for wide heads and small GPUs.
_NARROW_SHAPES = ((32, 32, 4), (32, 16, 2))
_SHAPES = {
    16: ((16, 64, 4), (16, 32, 2), *_NARROW_SHAPES),
    32: ((32, 64, 4), *_NARROW_SHAPES),
    64: ((64, 64, 4), (64, 32, 4), (64, 16, 4), *_NARROW_SHAPES),
}
_SMALLEST_SHAPE = (16, 16, 1)  # for values that take several warps across
_FP8_KEYS = 128  # or a step's fixed cost would weigh twice as much on each byte
_STAGES = (4, 3, 2)


def has_few_queries(call: Planning) -> bool:
    """And saves no state, for a backward pass must rebuild the scores' very bits."""
    problem = call.problem
    if problem.pool:
        return problem.share != "long"
    return problem.queries <= MOST_QUERIES and not problem.packed and "stats" not in call.views


def _suits(call: Planning) -> bool:
    """Whether to use this kernel rather than the family's own."""
    problem = call.problem
    if problem.pool or not has_few_queries(call):
        return has_few_queries(call)
    if problem.has("blocks") and call.policy.frugal:  # with no map, it would read empty blocks
        return False
    heads = math.prod(problem.batch_shape) * problem.heads
    return problem.options.deterministic or heads > _SMALL_HEADS or problem.keys > _SMALL_KEYS


def shares_rows(call: Planning) -> bool:
    """Whole rows of floats fit in shared memory only if K's tiles hold V too."""
    return call.element in HALVES or call.values_in_keys


def _warps_across(call: Planning) -> int:
    return next(n for n in (1, 2, 4) if n * spans.warp_columns(call) >= call.value_dim)


def _warp_columns(call: Planning) -> int:
    share = call.value_dim // _warps_across(call)
    return min(round_up(share, _PANEL_BYTES // call.element.bytes), call.value_dim)


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int

    def owners(self, call: Planning) -> int:
        """How many warps take the same keys."""
        return self.rows // SLAB_ROWS * _warps_across(call)

    def stage_bytes(self, call: Planning) -> int:
        width = call.head_dim + (0 if call.values_in_keys else call.value_dim)
        return self.columns * width * call.problem.stored.bytes

    def registers(self, call: Planning) -> int:
        """A thread's share of O and S. Split floats need room for both sides' parts."""
        keys = self.columns * self.owners(call) // self.warps
        width = _warp_columns(call) + keys * (3 if call.arithmetic.splits_floats else 1)
        return width * call.real_bytes // 8

    def shared_bytes(self, call: Planning) -> int:
        queries = kept_bytes(call, self.rows, call.head_dim)
        stages = self.stages * self.stage_bytes(call)
        givers = (self.warps - self.owners(call)) * WARP_THREADS
        parts = givers * split.part_bytes(call, _warp_columns(call))
        return queries + round_up(max(stages, parts) + _WORK_BYTES, 128)

    def blocks_together(self, call: Planning, most: int = _BLOCKS_TOGETHER) -> int:
        return min(resident_blocks(call, self), most)

    def keeps_up_alone(self, call: Planning) -> bool:
        """Whether one block can take a multiprocessor's share of the memory's bandwidth."""
        is_light = self.rows == SLAB_ROWS and self.warps >= 4 and not call.features.needs_registers
        is_light = is_light and not call.problem.is_fp8
        return is_light and (self.stages - 1) * self.stage_bytes(call) >= _BYTES_IN_FLIGHT


def _usual_queries(call: Planning) -> int:
    """Of one sequence. A deterministic call's tiles must not depend on its padding or packing."""
    problem = call.problem
    if problem.options.deterministic:
        return max(_SHAPES) if problem.pool else 1
    mean = ceil_div(problem.queries, max(problem.sequences, 1))
    are_alike = problem.packed and mean * problem.sequences == problem.queries
    return 1 if problem.share == "short" and not (are_alike and mean <= MOST_QUERIES) else mean


def configs(call: Planning) -> list[Tiles] | Refusal:
    """The first of which most blocks fit a multiprocessor, with fewer stages if more must."""
    if not _suits(call):
        return "the decoding kernel is for few queries"
    rows = call.problem.group * _usual_queries(call)
    rows = next((size for size in _SHAPES if rows <= size), max(_SHAPES))
    shapes = _SHAPES[rows]
    if call.problem.is_fp8 and rows < max(_SHAPES) and call.grain[1] >= _FP8_KEYS:
        shapes = ((rows, _FP8_KEYS, 4), *shapes)
    if split.by_segments(call.problem):  # no two warps may share a row
        shapes = tuple(shape for shape in shapes if shape[0] == SLAB_ROWS * shape[2])
    if (across := _warps_across(call)) > 1:
        shapes = tuple(
            (height, keys, across * warps)
            for height, keys, warps in (*shapes, _SMALLEST_SHAPE)
            if height <= rows and across * warps <= FULL_HOUSE
        )
    candidates = [Tiles(*shape, stages) for shape in shapes for stages in _STAGES]
    if call.problem.is_wide:  # which meet no budget, so that the nearest must be one that fits
        candidates = [tiles for tiles in candidates if resident_blocks(call, tiles)]
    fitting = within_budget(call, candidates, register_budget(call))
    best = max(fitting, key=lambda tiles: tiles.blocks_together(call))
    if not best.blocks_together(call):
        return "no tile of the decoding kernel fits in shared memory"
    if call.problem.options.deterministic or not (call.problem.pool or split.lengths_differ(call)):
        return [best]
    shallower = (best._replace(stages=stages) for stages in _STAGES if stages <= best.stages)
    light = max(shallower, key=lambda x: x.blocks_together(call, split.BALANCED_BLOCKS_TOGETHER))
    # Blocks that waited for room run alone at the end, and then need the deeper stages.
    return list(dict.fromkeys([best, light] if split.is_crowded(call) else [light, best]))


def plan(call: Planning, tiles: Tiles) -> None:
    problem, builder, across = call.problem, call.builder, _warps_across(call)
    why = "follows the page table" if problem.pool else "suits few queries"
    why = "takes the sequences of few queries" if problem.share == "short" else why
    builder.reasons.append(
        f"The decoding kernel {why}, and reads K and V once for each group of heads. "
        "Both families share it: it uses cp.async and mma.sync, not TMA or wgmma."
    )
    together = 1 if tiles.keeps_up_alone(call) else tiles.blocks_together(call)
    values: Value = call.problem_values()
    with shares.preparing(builder, problem):
        if call.features.listed or not call.policy.frugal:
            values = call.map_tiles(tiles.rows, tiles.columns, key_rows=False, packs_heads=True)
        pieces = split.for_decoding(call, tiles.rows, together)
    kernel = call.kernel(
        "pipelines/decode",
        threads=tiles.warps * WARP_THREADS,
        shared_bytes=tiles.shared_bytes(call),
        kPaged=problem.pool is not None,
        **tile_constants(call),
        **({"kValuesInKeys": True} if call.values_in_keys else {}),
        **({"kWarpColumns": _warp_columns(call), "kWarpsAcross": across} if across > 1 else {}),
        kTileK=tiles.columns,
        kStages=tiles.stages,
        wgmma_widths=(),
        **pieces.units.constants,
        **_long_sums(call, tiles),
    )
    builder.launch(
        replace(kernel, starts_early=True),
        pieces.slots * problem.kv_heads,
        q=call.tensor("q"),
        k=cache(call, "k"),
        v=cache(call, "v"),
        pages=page_table(call),
        problem=values,
        split=pieces.values,
        results=pieces.results,
    )
    split.combine(call, pieces)


def _long_sums(call: Planning, tiles: Tiles) -> Constants:
    if split.by_segments(call.problem):
        return {"kLongSums": True}
    found = call.features.long_sums(key_rows=False)
    # Left alone, the compiler would spend a whole block's room on the end of a segment.
    is_light = tiles.rows == SLAB_ROWS and call.element in HALVES and call.value_dim <= 128
    is_light = is_light and not call.problem.is_wide
    if found and is_light and not (call.features.needs_registers or call.features.sparse):
        found["kResident"] = tiles.blocks_together(call, split.BALANCED_BLOCKS_TOGETHER)
    return found
