"""Plans the Hopper matmul."""

from cuflash._core import staging
from cuflash._core.layout import MAX_PLANES, Planes
from cuflash._core.plan import HOPPER_SHARED_BYTES, Kernel, Value, round_up
from cuflash._core.view import View
from cuflash._matmul.call import Operand, Planning
from cuflash._matmul.tiles import PANEL, ROWS, STEP, Tiles, choose_tiles

_THREADS = 384
_MATH_WARPS = 8
_MAX_STAGES = 8


def can_load(stored: View) -> bool:
    """Whether TMA can read it. Rows may end anywhere, but must start aligned, and ascend."""
    ascends = stored.shape[-2] == 1 or stored.strides[-2] > 0
    return staging.has_aligned_rows(stored) and ascends and _planes(stored).total <= MAX_PLANES


def plan(call: Planning) -> None:
    tiles = choose_tiles(call)
    clusters = call.builder.device.multiprocessors // tiles.cluster_blocks
    tiling, (rows, columns, depth) = tiles.tiling, call.matrices.sizes
    short_a, short_b = tiles.short_sides(call)
    a_box = short_a or (ROWS if call.a.row_major else STEP) // tiles.cluster[1]
    b_box = short_b or (STEP if call.b.row_major else tiles.width) // tiles.cluster[0]
    a, b = _tma_matrix(call.a, a_box), _tma_matrix(call.b, b_box)
    l2_lines = call.builder.device.l2_bytes // (2 * depth)
    a["read_once"] = columns <= tiling.columns and rows > l2_lines
    b["read_once"] = rows <= tiling.rows and columns > l2_lines
    blocks = min(tiling.works(call.matrices), clusters) * tiles.cluster_blocks
    loaded_bytes = sum(tiles.loaded_bytes(call))
    call.launch(_kernel(call, tiles), blocks, tiling, a=a, b=b, loaded_bytes=loaded_bytes)


def _kernel(call: Planning, tiles: Tiles) -> Kernel:
    stage_bytes = call.parts * (ROWS + tiles.loaded_width(call)) * STEP * 2
    writes_halves = tiles.splits == 1 and call.matrices.out.itemsize == 2
    # Each math warp's eight rows in matmul/late_writer.cuh, and the ring's barriers.
    buffer_bytes = 8 * (2 * round_up(tiles.width, 32) + 16) * writes_halves
    other_bytes = round_up(_MATH_WARPS * buffer_bytes + 256, 1024)
    stages = min((HOPPER_SHARED_BYTES - other_bytes) // stage_bytes, _MAX_STAGES)
    constants = call.constants(tiles.splits) | {
        "kTileN": tiles.width,
        "kClusterM": tiles.cluster[0],
        "kClusterN": tiles.cluster[1],
        "kStages": stages,
    }
    return call.builder.kernel(
        "matmul/hopper.cu",
        constants,
        _THREADS,
        shared_bytes=stages * stage_bytes + other_bytes,
        wgmma_shapes=((call.element, tiles.width),),
        cluster=tiles.cluster_blocks,
        starts_early=True,
    )


def _planes(stored: View) -> Planes:
    return Planes.of(stored, range(len(stored.shape) - 2))


def _tma_matrix(operand: Operand, box_rows: int) -> dict[str, Value]:
    view = operand.stored
    planes = _planes(view)
    part, *batch = (step // planes.stride for step in view.steps[:-2])
    tensor_map = planes.tensor_map(view, -2, box_rows, PANEL)
    return {"map": tensor_map, "origin": planes.origin, "batch": batch, "part": part}
