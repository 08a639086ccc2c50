"""Plans the mma.sync matmul, which runs on every supported GPU."""

from cuflash._core import staging
from cuflash._matmul.call import Planning, Tiling, first_layer, matrix_values, split_count

_TILE = 128
_MAX_STAGES = 3
_BLOCKS_A_MULTIPROCESSOR = 2

can_load = staging.has_vector_rows


def plan(call: Planning) -> None:
    device, matrices = call.builder.device, call.matrices
    # In parts, a stage is larger. There and with scales, the sums take twice the registers.
    step = 64 if call.parts == 1 else 32
    threads = 128 if call.parts == 1 and not call.is_scaled else 256
    stage_bytes = call.parts * 2 * _TILE * step * 2
    stages = min(device.shared_bytes // stage_bytes, _MAX_STAGES)
    tiles = Tiling(_TILE, _TILE, step, 1).works(matrices)
    room = _BLOCKS_A_MULTIPROCESSOR * device.multiprocessors // tiles
    tiling = Tiling(_TILE, _TILE, step, split_count(call, 2 * step, room))
    constants = call.constants(tiling.splits) | {"kTile": _TILE, "kTileK": step, "kStages": stages}
    kernel = call.builder.kernel(
        "matmul/portable.cu",
        constants,
        threads,
        shared_bytes=stages * stage_bytes,
        starts_early=True,
    )
    a, b = (matrix_values(*first_layer(operand.stored)) for operand in (call.a, call.b))
    call.launch(kernel, tiling.works(matrices), tiling, a=a, b=b)
