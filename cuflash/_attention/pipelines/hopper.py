"""What the Hopper pipelines share: who can run them, their budgets, and their tensor maps."""

import math

from cuflash._attention.pipelines.portable import RESERVED_BYTES
from cuflash._attention.planning.call import Planning
from cuflash._attention.planning.pages import cache
from cuflash._attention.problem import Problem
from cuflash._attention.schema import NARROW_HEAD_DIM
from cuflash._core import staging
from cuflash._core.formats import FORMATS, HALVES
from cuflash._core.layout import MAX_PLANES, Planes
from cuflash._core.plan import HOPPER_SHARED_BYTES, Device, Refusal, TensorMap, Value, round_up
from cuflash._core.view import View

GROUP_ROWS = 64
BOOKKEEPING_BYTES = 768  # barriers, works and visits
# For gradients, S and dP, of a math thread's 240. ptxas gives wgmma no register below the 24th.
FRAGMENT_REGISTERS = 192

_GROUP_THREADS = 128
_SWIZZLED_ROWS = 8  # after which a tile's swizzle repeats
_PRODUCT_STEP = 16  # of wgmma
_CLAIMED_ROWS = 2**30  # see attention/sources/tma_tensor.cuh
_WRAP_BYTES = 2**64 // _CLAIMED_ROWS


def refusal(problem: Problem, device: Device) -> Refusal | None:
    if device.hopper_refusal:
        return device.hopper_refusal
    if problem.arithmetic.element not in HALVES:
        return f"the Hopper kernels take float16 and bfloat16, not {problem.dtype}"
    return None


def threads(rows: int) -> int:
    """The producer's warpgroup, and one for each GROUP_ROWS of a tile."""
    return (1 + rows // GROUP_ROWS) * _GROUP_THREADS


def resident(rows: int) -> int:
    """The blocks on a multiprocessor, as in hopper/roles.cuh."""
    return 2 if rows == GROUP_ROWS else 1


def room(rows: int) -> int:
    """The shared memory of each."""
    return (HOPPER_SHARED_BYTES + RESERVED_BYTES) // resident(rows) - RESERVED_BYTES


def used_dims(call: Planning) -> tuple[int, int]:
    """How far products go along D and Dv."""
    return round_up(call.problem.head_dim, _PRODUCT_STEP), round_up(
        call.problem.value_dim, _PRODUCT_STEP
    )


def halves(columns: int) -> tuple[int, int]:
    """How many of a wide result's are the leader's, and the follower's (hopper/halves.cuh)."""
    return max(columns - NARROW_HEAD_DIM, 0), min(columns, NARROW_HEAD_DIM)


def can_load(view: View) -> bool:
    """Whether TMA can read a view with vector rows. Its rows must ascend, and its planes be few."""
    return _ascends(view, -3) and _planes(view).total <= MAX_PLANES


def _ascends(view: View, row_axis: int) -> bool:
    return view.shape[row_axis] <= 1 or 0 < view.strides[row_axis] < _WRAP_BYTES


def _planes(view: View) -> Planes:
    return Planes.of(view, [*range(len(view.shape) - 3), -2])


def tma_tensor(call: Planning, name: str, tile_rows: int, tile_columns: int) -> Value:
    """The values of `struct TmaTensor`, whose header explains the map's axes."""
    view = call.views[name]
    planes = _planes(view)
    tensor = planes.tensor_map(view, -3, tile_rows, _panel_columns(tile_columns))
    if call.features.ragged:
        (columns, rows, plane_count), (row_stride, _) = tensor.shape, tensor.strides
        tensor = tensor._replace(
            shape=(columns, _CLAIMED_ROWS, plane_count, rows + 1, _CLAIMED_ROWS + 1),
            strides=(*tensor.strides, row_stride, _WRAP_BYTES - row_stride),
            box=(*tensor.box, 1, 1),
        )
    return _tma_values(call, name, tensor, planes)


def box_rows(call: Planning, tile_rows: int) -> int:
    """Of sources/page_boxes.cuh, or 0 if TMA cannot copy this call's pages."""
    if not call.problem.pool or call.problem.is_fp8:
        return 0
    rows, pools = math.gcd(call.problem.pool[1], tile_rows), (call.views[name] for name in "kv")
    suit = all(_ascends(x, -4) and _pool_planes(x).total <= MAX_PLANES for x in pools)
    return rows if suit and rows % _SWIZZLED_ROWS == 0 else 0


def pool(call: Planning, name: str, tile_rows: int, tile_columns: int) -> Value:
    """The values of `struct Pool`."""
    view, values = call.views[name], {"cache": cache(call, name)}
    if not (rows := box_rows(call, tile_rows)):
        return values
    planes = _pool_planes(view)
    tensor = planes.tensor_map(view, -4, rows, _panel_columns(tile_columns))
    return values | {
        "boxes": _tma_values(call, name, tensor, planes),
        "page_planes": view.steps[-2] // planes.stride,
        "box_rows": rows,
    }


def _pool_planes(view: View) -> Planes:
    """Its axes are (..., page size, Hkv, pool, D)."""
    return Planes.of(view, [*range(len(view.shape) - 4), -3, -2])


def _panel_columns(tile_columns: int) -> int:
    return 32 if tile_columns % 64 else 64


def score_tile_bytes(call: Planning, queries: int, keys: int, stages: int, spare: int) -> int:
    """Of sources/score_tiles.cuh. It is 0 unless the bias suits that, and fits in `spare` bytes."""
    bias, size = call.views.get("bias"), 2 * queries * keys * stages
    if bias is None or call.problem.packed or keys % 32 or size > spare:
        return 0
    is_half = FORMATS[call.problem.spec("bias").dtype] in HALVES
    suits = is_half and staging.has_aligned_rows(bias) and bias.strides[-2] > 0
    return size if suits and _score_planes(bias).total <= MAX_PLANES else 0


def score_tensor(call: Planning, queries: int, keys: int) -> Value:
    bias = call.views["bias"]
    planes = _score_planes(bias)
    tensor = planes.tensor_map(bias, -2, queries, _panel_columns(keys))
    return _tma_values(call, "bias", tensor, planes)


def _score_planes(view: View) -> Planes:
    return Planes.of(view, range(len(view.shape) - 2))


def _tma_values(call: Planning, name: str, tensor: TensorMap, planes: Planes) -> Value:
    batch, head, _ = call.strides(name)
    return {
        "map": tensor,
        "origin": planes.origin,
        "batch": [stride // planes.stride for stride in batch],
        "head": head // planes.stride,
    }
