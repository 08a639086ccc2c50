"""Plans weights.cu, which both families use for `attention_weights`."""

from typing import NamedTuple

from cuflash._attention.pipelines.portable import (
    SMALL_SHAPES,
    choose,
    kept_bytes,
    register_budget,
    tile_constants,
)
from cuflash._attention.planning.call import SLAB_ROWS, Planning
from cuflash._attention.planning.pages import cache, page_table
from cuflash._core.formats import HALVES
from cuflash._core.plan import WARP_THREADS, Refusal

_HALF_SHAPES = ((64, 64, 4), *SMALL_SHAPES)


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int

    def registers(self, call: Planning) -> int:
        """A thread's share of S."""
        return SLAB_ROWS * self.columns * call.real_bytes // 4 // WARP_THREADS

    def shared_bytes(self, call: Planning) -> int:
        keys = self.columns * call.head_dim * call.element.bytes
        return kept_bytes(call, self.rows, call.head_dim) + keys


def configs(call: Planning) -> list[Tiles] | Refusal:
    shapes = _HALF_SHAPES if call.element in HALVES else SMALL_SHAPES
    tiles = choose(call, (Tiles(*shape) for shape in shapes), register_budget(call))
    return [tiles] if tiles else "no tile of the weights' kernel fits in shared memory"


def plan(call: Planning, tiles: Tiles) -> None:
    call.builder.reasons.append(
        "The weights' kernel computes the scores twice, to sum them and to write them. "
        "Both families share it: it uses cp.async and mma.sync, not TMA or wgmma."
    )
    kernel = call.kernel(
        "pipelines/weights",
        threads=tiles.warps * WARP_THREADS,
        shared_bytes=tiles.shared_bytes(call),
        wgmma_widths=(),
        kPaged=call.problem.pool is not None,
        **tile_constants(call),
        kTileQ=tiles.rows,
        kTileK=tiles.columns,
    )
    schedule = call.schedule(tiles.rows, key_rows=False)
    call.builder.launch(
        kernel,
        schedule.works,
        **call.tensors("q", "weights"),
        k=cache(call, "k"),
        pages=page_table(call),
        problem=call.problem_values()
        | (call.lister.for_the_rule() if call.features.listed else {}),
        schedule=schedule._asdict(),
    )
