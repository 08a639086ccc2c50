"""Plans the Hopper matmul."""

from cuflash._core import staging
from cuflash._core.formats import HALVES
from cuflash._core.layout import MAX_PLANES, Planes
from cuflash._core.plan import HOPPER_SHARED_BYTES, Kernel, Value, round_up
from cuflash._core.view import View
from cuflash._matmul.call import Operand, Planning
from cuflash._matmul.tiles import STEP_BYTES, Tiles, choose_tiles

_SLAB_ROWS = 16
_MAX_STAGES = 16
_RING_BYTES = 320
_COLUMN_BUFFER_BYTES = 2048  # a warp's share, in matmul/column_writer.cuh


def can_load(stored: View) -> bool:
    """Whether TMA can read it. Rows may end anywhere, but must start aligned, and ascend."""
    ascends = stored.shape[-2] == 1 or stored.strides[-2] > 0
    return staging.has_aligned_rows(stored) and ascends and _planes(stored).total <= MAX_PLANES


def plan(call: Planning) -> None:
    tiles = choose_tiles(call)
    if tiles.swapped:
        call.builder.reasons.append(
            "a and b are swapped, so the kernel sees the result transposed."
        )
        call = call.transposed()
    tiling, (rows, columns, depth) = tiles.tiling, call.matrices.sizes
    short_a, short_b = tiles.short_sides(call)
    a_box = short_a or (tiles.height if call.a.row_major else tiles.step) // tiles.cluster[1]
    b_box = short_b or (tiles.step if call.b.row_major else tiles.width) // tiles.cluster[0]
    a, b = _tma_matrix(call.a, a_box), _tma_matrix(call.b, b_box)
    l2_lines = call.builder.device.l2_bytes // (call.a.stored.itemsize * depth)
    a["read_once"] = columns <= tiling.columns and rows > l2_lines
    b["read_once"] = rows <= tiling.rows and columns > l2_lines
    # A box, and a vector of the result, must start on a multiple of 8 elements.
    a["last_start"] = max(round_up(rows, 8) - tiles.height, 0)
    b["last_start"] = max(round_up(columns, 8) - tiles.width, 0)
    clusters = call.builder.device.multiprocessors // tiles.cluster_blocks
    blocks = min(tiling.works(call.matrices), clusters) * tiles.cluster_blocks
    loaded_bytes = sum(tiles.loaded_lines(call)) * call.parts * STEP_BYTES
    call.launch(_kernel(call, tiles), blocks, tiling, a=a, b=b, loaded_bytes=loaded_bytes)


def _kernel(call: Planning, tiles: Tiles) -> Kernel:
    pieces = tiles.pieces if call.is_scaled else 1
    # A wide tile writes half of its rows at once, which leaves room for a fourth stage.
    waiting_rows = _SLAB_ROWS // pieces if call.is_scaled else 0
    out = call.as_stored(call.matrices.out)
    stage_bytes = call.parts * (tiles.height + round_up(tiles.loaded_width(call), 16)) * STEP_BYTES
    writes_halves = tiles.splits == 1 and call.result in HALVES
    row_bytes = 2 * round_up(tiles.width, 32) + 16  # in matmul/late_writer.cuh
    row_buffer_bytes = (waiting_rows or 8) * row_bytes
    buffer_bytes = writes_halves * (_COLUMN_BUFFER_BYTES if tiles.swapped else row_buffer_bytes)
    other_bytes = round_up(tiles.height // _SLAB_ROWS * buffer_bytes + _RING_BYTES, 1024)
    stages = min((HOPPER_SHARED_BYTES - other_bytes) // stage_bytes, _MAX_STAGES)
    constants = call.constants(tiles.splits) | {
        "kTileM": tiles.height,
        "kTileN": tiles.width,
        "kCluster": tiles.cluster_blocks,
        "kClusterM": tiles.cluster[0],
        "kStages": stages,
        "kWritesLate": tiles.writes_late,
        "kWholeVectors": tiles.swapped and writes_halves and staging.has_vector_rows(out),
        "kPieces": pieces,
        "kWaitingRows": waiting_rows,
    }
    return call.builder.kernel(
        "matmul/hopper.cu",
        constants,
        threads=128 + 2 * max(tiles.height, 128),
        shared_bytes=stages * stage_bytes + other_bytes,
        wgmma_shapes=((call.element.cuda, tiles.width // pieces),),
        cluster=tiles.cluster_blocks,
        starts_early=True,
    )


def _planes(stored: View) -> Planes:
    return Planes.of(stored, range(len(stored.shape) - 2))


def _tma_matrix(operand: Operand, box_rows: int) -> dict[str, Value]:
    view = operand.stored
    planes = _planes(view)
    part, *batch = (step // planes.stride for step in view.steps[:-2])
    tensor_map = planes.tensor_map(view, -2, box_rows, STEP_BYTES // view.itemsize)
    return {"map": tensor_map, "origin": planes.origin, "batch": batch, "part": part}
