"""Plans the Hopper kernels: their launches and tensor maps."""

import functools

from cuflash._attention.pipelines import tile_table
from cuflash._attention.pipelines.hopper_tiles import GROUP_ROWS, BackwardPass, ForwardTiles
from cuflash._attention.planning import split
from cuflash._attention.planning.backward import Setting, plan_passes
from cuflash._attention.planning.call import Call
from cuflash._attention.problem import Problem
from cuflash._core.formats import HALVES
from cuflash._core.layout import MAX_PLANES, Planes
from cuflash._core.plan import HOPPER_NVRTC, HOPPER_SHARED_BYTES, Device, Kernel, Value, View

_GROUP_THREADS = 128
_CLAIMED_ROWS = 2**30  # see attention/sources/tma_tensor.cuh
_WRAP_BYTES = 2**64 // _CLAIMED_ROWS


def refusal(problem: Problem, device: Device) -> str | None:
    """Why these kernels cannot take the problem, if they cannot."""
    if device.arch != 90:
        return f"the Hopper kernels need sm_90, and the {device.name} is sm_{device.arch}"
    if device.shared_bytes < HOPPER_SHARED_BYTES:
        return f"the Hopper kernels need {HOPPER_SHARED_BYTES} bytes of shared memory a block"
    if problem.arithmetic.element not in HALVES:
        return f"the Hopper kernels take float16 and bfloat16, not {problem.dtype}"
    if device.nvrtc < HOPPER_NVRTC:
        return "the Hopper kernels need NVRTC {}.{} or later, not {}.{}".format(
            *HOPPER_NVRTC, *device.nvrtc
        )
    return None


def can_load(view: View) -> bool:
    """Whether TMA can read a view with vector rows. Its rows must ascend, and its planes be few."""
    if view.shape[-3] > 1 and not 0 < view.strides[-3] < _WRAP_BYTES:
        return False
    return _planes(view).total <= MAX_PLANES


def _forward_kernel(call: Call, tiles: ForwardTiles, *, split_keys: bool) -> Kernel:
    return call.kernel(
        "pipelines/hopper_forward",
        threads=(1 + tiles.rows // GROUP_ROWS) * _GROUP_THREADS,
        shared_bytes=tiles.shared_bytes(call.head_dim, call.value_dim),
        wgmma_widths=(tiles.columns, call.value_dim),
        kSplitKeys=split_keys,
        kTileQ=tiles.rows,
        kTileK=tiles.columns,
        kQStages=tiles.q_stages,
        kKvStages=tiles.kv_stages,
        kTakeTurns=tiles.take_turns,
    )


def forward(call: Call) -> None:
    tiles, *others = tile_table.forward(call)
    pieces = split.for_prefill(call, tiles.rows)
    kernel, *spares = (
        _forward_kernel(call, each, split_keys=pieces.most > 1) for each in (tiles, *others)
    )
    call.builder.spares += spares
    problem = call.map_tiles(tiles.rows, tiles.columns, key_rows=False)
    schedule = call.schedule(tiles.rows, key_rows=False).split(pieces.most)
    most = schedule.works if call.builder.policy.frugal else call.builder.device.multiprocessors
    blocks = min(schedule.works, most)
    counter = call.builder.zeros(4) if schedule.works > blocks else None
    call.builder.launch(
        kernel,
        blocks,
        q=_tma_tensor(call, "q", tiles.rows, call.head_dim),
        k=_tma_tensor(call, "k", tiles.columns, call.head_dim),
        v=_tma_tensor(call, "v", tiles.columns, call.value_dim),
        problem=problem,
        schedule={**schedule._asdict(), "counter": counter},
        results=pieces.results,
    )
    split.combine(call, pieces)


def backward(call: Call) -> None:
    passes, *others = tile_table.backward(call)
    plan_passes(call, passes, _launch_backward)
    for other in others:
        call.add_spares(functools.partial(plan_passes, passes=other, launch=_launch_backward))


def _launch_backward(call: Call, tiles: BackwardPass, setting: Setting) -> None:
    kernel = call.kernel(
        "pipelines/hopper_backward",
        (1 + tiles.rows // GROUP_ROWS) * _GROUP_THREADS,
        tiles.shared_bytes(call.head_dim, call.value_dim),
        (tiles.columns, call.head_dim, call.value_dim, min(call.head_dim, 64)),
        **setting.constants,
        kTransposedDq=tiles.transposes_dq,
        kRowStages=tiles.row_stages,
        kScoreStages=tiles.score_stages,
        kValueStages=tiles.value_stages,
    )
    operands = {
        operand: _tma_tensor(
            call,
            name,
            tiles.rows if operand.endswith("rows") else tiles.columns,
            call.head_dim if operand.startswith("score") else call.value_dim,
        )
        for operand, name in tiles.operands.items()
    }
    call.builder.launch(
        kernel,
        min(setting.schedule.works, call.builder.device.multiprocessors),
        **operands,
        **setting.params,
        schedule={**setting.schedule._asdict(), "counter": setting.counter},
    )


def _planes(view: View) -> Planes:
    return Planes.of(view, [*range(len(view.shape) - 3), -2])


def _tma_tensor(call: Call, name: str, tile_rows: int, tile_columns: int) -> Value:
    """The values of `struct TmaTensor`, whose header explains the map's axes."""
    view = call.views[name]
    planes = _planes(view)
    tensor = planes.tensor_map(view, -3, tile_rows, 32 if tile_columns % 64 else 64)
    if call.features.ragged:
        (columns, rows, plane_count), (row_stride, _) = tensor.shape, tensor.strides
        tensor = tensor._replace(
            shape=(columns, _CLAIMED_ROWS, plane_count, rows + 1, _CLAIMED_ROWS + 1),
            strides=(*tensor.strides, row_stride, _WRAP_BYTES - row_stride),
            box=(*tensor.box, 1, 1),
        )
    batch, head, _ = call.strides(name)
    return {
        "map": tensor,
        "origin": planes.origin,
        "batch": [stride // planes.stride for stride in batch],
        "head": head // planes.stride,
    }
