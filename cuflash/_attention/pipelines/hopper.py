"""What the Hopper pipelines share: who can run them, their budgets, and their tensor maps."""

from cuflash._attention.planning.call import Planning
from cuflash._attention.problem import Problem
from cuflash._core.formats import HALVES
from cuflash._core.layout import MAX_PLANES, Planes
from cuflash._core.plan import Device, Refusal, Value
from cuflash._core.view import View

GROUP_ROWS = 64
BOOKKEEPING_BYTES = 768  # barriers, works and visits
# For gradients, S and dP, of a math thread's 240. ptxas gives wgmma no register below the 24th.
FRAGMENT_REGISTERS = 192

_GROUP_THREADS = 128
_WIDEST_PRODUCT = 256  # of wgmma
_CLAIMED_ROWS = 2**30  # see attention/sources/tma_tensor.cuh
_WRAP_BYTES = 2**64 // _CLAIMED_ROWS


def refusal(problem: Problem, device: Device) -> Refusal | None:
    if device.hopper_refusal:
        return device.hopper_refusal
    if problem.arithmetic.element not in HALVES:
        return f"the Hopper kernels take float16 and bfloat16, not {problem.dtype}"
    if max(problem.head_dim, problem.value_dim) > _WIDEST_PRODUCT:
        return f"the Hopper kernels take head dims up to {_WIDEST_PRODUCT}"
    return None


def threads(rows: int) -> int:
    """The producer's warpgroup, and one for each GROUP_ROWS of a tile."""
    return (1 + rows // GROUP_ROWS) * _GROUP_THREADS


def can_load(view: View) -> bool:
    """Whether TMA can read a view with vector rows. Its rows must ascend, and its planes be few."""
    if view.shape[-3] > 1 and not 0 < view.strides[-3] < _WRAP_BYTES:
        return False
    return _planes(view).total <= MAX_PLANES


def _planes(view: View) -> Planes:
    return Planes.of(view, [*range(len(view.shape) - 3), -2])


def tma_tensor(call: Planning, name: str, tile_rows: int, tile_columns: int) -> Value:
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
