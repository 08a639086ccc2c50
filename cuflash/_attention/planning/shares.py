"""Shares a paged call's sequences out between the decoding kernel and the family's own.

Only the device knows how many queries each has. So both kernels may run, and each passes over the
other's sequences (sequence.cuh).
"""

from cuflash._attention.problem import Problem
from cuflash._core.plan import Constants, PlanBuilder

_LONG = 64  # queries, and at least half of any tile's
_TILE_ROWS = 128
_DECODING_RATE = 0.4  # of the decoding kernel on many queries, over the other's


def of(builder: PlanBuilder, problem: Problem) -> list[Problem]:
    """The same problem for each kernel. The decoding kernel takes "all" and "short"."""
    if not problem.pool or problem.options.deterministic or builder.policy.frugal:
        return [problem]
    beyond_one = problem.queries - max(problem.sequences, 1)
    # Packed sequences' keys are not split, so their tiles alone must make up for that.
    fills = beyond_one * problem.heads / _TILE_ROWS / builder.device.multiprocessors
    if beyond_one + 1 < _LONG or (problem.packed and fills < _DECODING_RATE):
        return [problem]
    long = problem._replace(share="long")
    differ = problem.packed or problem.has("q_lengths")
    return [problem._replace(share="short"), long] if differ else [long]


def constants(problem: Problem) -> Constants:
    by_share: dict[str, Constants] = {
        "long": {"kFewestQueries": _LONG},
        "short": {"kMostQueries": _LONG - 1},
    }
    return by_share.get(problem.share, {})
