"""Shares a paged call's sequences out between the decoding kernel and the family's own.

Only the device knows how many queries each has. So both kernels may run, and each passes over the
other's sequences (sequence.cuh).
"""

import contextlib
from collections.abc import Iterator

from cuflash._attention.problem import Problem
from cuflash._core.plan import Constants, PlanBuilder

_LONG = 64  # queries, and at least half of any tile's
_TILE_ROWS = 128
_DECODING_RATE = 0.4  # of the decoding kernel on many queries, over the other's


def of(builder: PlanBuilder, problem: Problem) -> list[Problem]:
    """The same problem for each kernel. The decoding kernel takes "all" and "short"."""
    if not problem.pool or problem.options.deterministic or builder.policy.frugal:
        return [problem]
    if problem.is_wide:  # whose long sequences have no faster kernel
        return [problem]
    beyond_one = problem.queries - max(problem.sequences, 1)
    # Packed sequences' keys are not split, so their tiles alone must make up for that.
    fills = beyond_one * problem.heads / _TILE_ROWS / builder.device.multiprocessors
    if beyond_one + 1 < _LONG or (problem.packed and fills < _DECODING_RATE):
        return [problem]
    long = problem._replace(share="long")
    differ = problem.packed or problem.has("q_lengths")
    return [long, problem._replace(share="short")] if differ else [long]


@contextlib.contextmanager
def preparing(builder: PlanBuilder, problem: Problem) -> Iterator[None]:
    """For the steps whose results decode.cu reads.

    With the short share it does not wait for the launch before it, which is the long share's. So
    they go ahead of that.
    """
    held = [builder.steps.pop()] if problem.share == "short" and builder.steps else []
    yield
    builder.steps += held


def constants(problem: Problem) -> Constants:
    by_share: dict[str, Constants] = {
        "long": {"kFewestQueries": _LONG},
        "short": {"kMostQueries": _LONG - 1},
    }
    return by_share.get(problem.share, {})
