"""Plans how a backward pass sums dK and dV over a group of query heads: in one work, or by atomics.

One work for the group is cheaper. But such works are few and long, and where their lengths differ
they drift apart, so that L2 no longer serves one with what another has read.
"""

import math

from cuflash._attention.planning.call import SLAB_ROWS, Planning
from cuflash._attention.problem import visible_pairs
from cuflash._core.plan import ceil_div
from cuflash._core.view import View

_THREADS = 128
# What each step costs a multiprocessor, as the number of queries that it could stream instead.
_WORK_COST = 128  # starting and ending a work
_ADDING_COST = 96  # adding a tile of results to the sums
_FINISHING_COST = 750  # clearing and rounding a tile of sums, at the speed of memory
_LAUNCHES_COST = 300
_UNEVEN = 1.5  # the longest work over the average one
_UNCACHED_SLOWDOWN = 1.4


def can_split(call: Planning) -> bool:
    problem = call.problem
    if problem.options.deterministic or problem.arithmetic.widens:  # the sums are float32 atomics
        return False
    if problem.is_wide:  # whose gradients come in parts
        return False
    return problem.group > 1 and problem.keys > 0 and not call.policy.frugal


def split_pays(call: Planning, tile_rows: int) -> bool:
    """Whether a work for each query head should finish sooner."""
    problem, device = call.problem, call.device
    if call.features.listed:  # some keys are chosen far more than others
        return True
    group, tiles = problem.group, ceil_div(problem.keys, tile_rows)
    works = call.examples * problem.kv_heads * tiles
    lower, upper = problem.band
    sequences = max(call.problem.sequences, 1)  # taken to be equally long
    longest = min(upper - lower + tile_rows, problem.queries) / sequences
    average = visible_pairs(problem) / (call.examples * problem.heads * problem.keys * sequences)

    def time(count: int, heads: int, extra: int) -> float:
        waves = ceil_div(count, device.multiprocessors)
        return max(heads * longest + extra, waves * (heads * average + extra))

    whole = time(works, group, _WORK_COST)
    planes_in_use = min(works, device.multiprocessors) / tiles
    streamed = max(planes_in_use, 1) * group * call.streamed_bytes(key_rows=True, sums_dq=True)
    if longest > _UNEVEN * average and streamed > device.l2_bytes:
        whole *= _UNCACHED_SLOWDOWN
    split = time(works * group, 1, _WORK_COST + _ADDING_COST)
    return split + _FINISHING_COST * works / device.multiprocessors + _LAUNCHES_COST < whole


def cleared_sums(call: Planning, gradient: str) -> View:
    """Scratch in which to sum "dk" or "dv"."""
    width = call.head_dim if gradient == "dk" else call.value_dim
    shape = (*call.views[gradient].shape[:-1], width)
    return View.contiguous(call.builder.zeros(4 * math.prod(shape)), shape, 4)


def finish(call: Planning, gradient: str, sums: View) -> None:
    """Plans group_finish.cu. Gradients are new arrays or scratch, and so contiguous."""
    target, rows = call.views[gradient], math.prod(sums.shape[:-1])
    call.builder.launch(
        call.kernel("passes/group_finish", _THREADS, kWidth=sums.shape[-1]),
        ceil_div(rows, _THREADS // 32 * SLAB_ROWS),
        sums=sums.start,
        gradient=target.start,
        rows=rows,
        columns=target.shape[-1],
    )
