"""A model of what one pass of attention costs: its FLOPs, and its bytes to and from HBM."""

import math
from collections.abc import Sequence

from cuflash._attention.operations import BACKWARD, FORWARD, HVP, JVP, WEIGHTS
from cuflash._attention.problem import Problem, visible_pairs
from cuflash._core.operation import Operation
from cuflash._core.plan import Device, Plan, ceil_div


def count_flops(problem: Problem, operation: Operation) -> int:
    """The multiplications and additions of the matrix products, over the band of scores only."""
    # Forward: q k^T and p v. Backward: q k^T again, dq and dk; dout v^T and dv.
    counts = {FORWARD: (1, 1), BACKWARD: (3, 2), WEIGHTS: (1, 0), JVP: (3, 3), HVP: (13, 8)}
    by_head_dim, by_value_dim = counts[operation]
    width = by_head_dim * problem.head_dim + by_value_dim * problem.value_dim
    return 2 * _pairs(problem) * width


def _listed_keys(problem: Problem) -> int:
    """The most that a query can see: with lists of blocks, those of a full one."""
    if not (problem.has("choices") and problem.options.block_size):
        return problem.keys
    return min(problem.keys, problem.size("choices") * problem.options.block_size[1])


def _pairs(problem: Problem) -> int:
    rows = math.prod(problem.batch_shape) * problem.heads * problem.queries
    return min(visible_pairs(problem), rows * _listed_keys(problem))


def _unlisted_bytes(problem: Problem, arrays: Sequence[str]) -> int:
    """Of k and v, where a key head's lists are too few to name every block, as in decoding."""
    if not (problem.has("choices") and problem.keys):
        return 0
    heads, rows = (1, 1, *problem.spec("choices").shape)[-3:-1]
    unread = problem.keys - ceil_div(heads, problem.kv_heads) * rows * _listed_keys(problem)
    return (
        bytes_of(problem, [x for x in arrays if x in ("k", "v")]) * max(unread, 0) // problem.keys
    )


def bytes_of(problem: Problem, names: Sequence[str]) -> int:
    """Of a pool of pages, this counts what the page table has room for."""
    specs = map(problem._replace(pool=None).spec, names)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs)


def count_traffic(
    problem: Problem, operation: Operation, arrays: Sequence[str], plan: Plan, device: Device
) -> int:
    """Bytes to and from HBM. Each array moves once, and scratch is written and read back.

    A block keeps one tile and streams the other side of its head past it. L2 serves those
    repeats if that side fits; if not, each wave of blocks fetches the visible part again.
    """
    once = bytes_of(problem, arrays) - _unlisted_bytes(problem, arrays) + 2 * plan.scratch_bytes
    if operation is WEIGHTS:  # beside them, the repeats are little
        return once
    streamed: tuple[str, ...]
    if operation is not BACKWARD:
        tile_name, kept, streamed = "kTileQ", problem.queries * problem.group, ("k", "v")
        streamed = tuple(name for name in streamed if name in arrays)
    else:
        tile_name, kept, streamed = "kTileK", problem.keys, ("q", "dout")
    if operation in (JVP, HVP):
        streamed += ("tk", "tv")
    heads, size = math.prod(problem.batch_shape) * problem.kv_heads, bytes_of(problem, streamed)
    tiles = [dict(kernel.constants).get(tile_name) for kernel in plan.kernels]
    if size <= heads * device.l2_bytes or not any(tiles):
        return once
    waves = ceil_div(kept, int(next(filter(None, tiles))) * device.multiprocessors)
    visible = _pairs(problem) / (heads * problem.group * problem.queries * problem.keys)
    sweeps = 3 if operation is HVP else 1
    return once + round(sweeps * size * (waves - 1) * visible)
