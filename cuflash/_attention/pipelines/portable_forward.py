"""Plans portable_forward.cu."""

from dataclasses import dataclass

from cuflash._attention.pipelines.portable import (
    BLACKWELL,
    FULL_HOUSE,
    SMALL_SHAPES,
    TIGHT_BUDGET,
    choose,
    kept_bytes,
    register_budget,
    tile_constants,
)
from cuflash._attention.planning import spans, split
from cuflash._attention.planning.call import SLAB_ROWS, Planning
from cuflash._attention.planning.pages import cache, page_table
from cuflash._core.formats import HALVES
from cuflash._core.plan import WARP_THREADS, Refusal

_SHAPES = ((128, 128, 4), (128, 64, 4), (64, 128, 4), (64, 64, 4), *SMALL_SHAPES)
_FLOAT_SHAPES = ((128, 32, 4), *SMALL_SHAPES)


@dataclass(frozen=True)
class ForwardTiles:
    rows: int
    columns: int
    warps: int
    pieces: int  # into which each work's keys are cut

    def registers(self, call: Planning) -> int:
        """A thread's share of O and S. Split floats need room for both sides' parts."""
        width = call.value_dim + self.columns * (3 if call.arithmetic.splits_floats else 1)
        return self.rows * width * call.real_bytes // 4 // (self.warps * WARP_THREADS)

    def shared_bytes(self, call: Planning) -> int:
        streamed = self.columns * (call.head_dim + call.value_dim) * call.element.bytes
        return kept_bytes(call, self.rows, call.head_dim) + streamed


def configs(call: Planning) -> list[ForwardTiles] | Refusal:
    tiles = _tiles(call, 1)
    if tiles and (pieces := split.prefill_pieces(call, tiles.rows, FULL_HOUSE // tiles.warps)) > 1:
        tiles = _tiles(call, pieces)
    return [tiles] if tiles else "no tile of the portable forward pass fits in shared memory"


def _tiles(call: Planning, pieces: int) -> ForwardTiles | None:
    budget = min(register_budget(call), TIGHT_BUDGET) if pieces > 1 else register_budget(call)
    if call.arithmetic.widens and not call.features.is_plain:
        budget = spans.WIDEST + SLAB_ROWS  # so that the widest span gets the narrowest tile
    # Masks and features take registers in proportion to a tile's columns.
    roomy = budget > TIGHT_BUDGET and call.device.arch < BLACKWELL
    widest = 128 if roomy and call.value_dim > 32 and not call.problem.pool else 64
    if call.problem.is_fp8:  # and so does widening
        widest = 64 if call.value_dim < 192 else 32
    tallest, widest = call.grain[0], min(widest, call.grain[1])
    shapes = _SHAPES if call.element in HALVES else _FLOAT_SHAPES
    candidates = (ForwardTiles(*shape, pieces) for shape in shapes)
    return choose(
        call, (x for x in candidates if x.rows <= tallest and x.columns <= widest), budget
    )


def plan(call: Planning, tiles: ForwardTiles) -> None:
    pieces = split.for_prefill(call, tiles.pieces)
    kernel = call.kernel(
        "pipelines/portable_forward",
        threads=tiles.warps * WARP_THREADS,
        shared_bytes=tiles.shared_bytes(call),
        wgmma_widths=(),
        **tile_constants(call),
        kPaged=call.problem.pool is not None,
        kSplitKeys=pieces.most > 1,
        kTileQ=tiles.rows,
        kTileK=tiles.columns,
        **call.features.long_sums(key_rows=False, pieces=pieces.most),
    )
    schedule = call.schedule(tiles.rows, key_rows=False).split(pieces.most)
    call.builder.launch(
        kernel,
        schedule.works,
        q=call.tensor("q"),
        k=cache(call, "k"),
        v=cache(call, "v"),
        pages=page_table(call),
        problem=call.map_tiles(tiles.rows, tiles.columns, key_rows=False),
        schedule=schedule._asdict(),
        results=pieces.results,
    )
    split.combine(call, pieces)
