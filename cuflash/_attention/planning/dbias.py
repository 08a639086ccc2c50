"""Plans dbias, in the three ways of features/bias_gradient.cuh."""

import math
from collections.abc import Mapping

from cuflash._attention.planning.call import SLAB_ROWS, Planning
from cuflash._attention.planning.sums import ADD_FLOATS, ADD_SQUARES, FIND_PEAKS, STORE_TERMS, Sums
from cuflash._attention.problem import Problem
from cuflash._core import staging
from cuflash._core.formats import FLOAT32, FORMATS
from cuflash._core.plan import WARP_THREADS, PlanBuilder, ceil_div, check_count
from cuflash._core.view import View

_SQUARE_BYTES = 4 * SLAB_ROWS**2
_OVERHANG = 8  # the most squares by which a tile passes the last query, or key
_THREADS = 256


def own_step(builder: PlanBuilder, problem: Problem) -> int | None:
    """STORE_TERMS or ADD_SQUARES, if either serves."""
    shape, sides = problem.spec("bias").shape, (problem.queries, problem.keys)
    if math.prod(shape) == math.prod((*problem.batch_shape, problem.heads, *sides)) > 1:
        return STORE_TERMS
    is_dense = shape[-2:] == sides and min(sides) >= SLAB_ROWS and not problem.packed
    has_vectors = builder.device.arch >= 90 and problem.arithmetic.real is FLOAT32
    may_differ = not (problem.options.deterministic or builder.policy.frugal)
    is_dense = is_dense and not problem.has("choices")  # whose tiles may be gathered
    return ADD_SQUARES if is_dense and has_vectors and may_differ else None


def targets(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> dict[str, View]:
    """Where the terms go, if dbias is wanted. They are operands, and broadcast as the bias does."""
    if (dbias := views.get("dbias")) is None:
        return {}
    if own_step(builder, problem) == STORE_TERMS:
        hides = any(row.kind in ("band", "rule") for row in problem.in_use)
        if hides or problem.reach != (None, None):
            staging.fill(builder, dbias)
        return {"dbias_sums": dbias}
    if own_step(builder, problem) == ADD_SQUARES:
        down, across = (ceil_div(size, SLAB_ROWS) for size in dbias.shape[-2:])
        shape = (*dbias.shape[:-2], across, down)
        start = builder.zeros((math.prod(shape) + _OVERHANG * (down + 1)) * _SQUARE_BYTES)
        return {"dbias_sums": View.contiguous(start, shape, _SQUARE_BYTES).transposed()}
    sums, peaks, _ = Sums.cleared(builder, problem, dbias.shape)
    return {"dbias_sums": sums} | ({"dbias_peaks": peaks} if peaks else {})


def step(call: Planning, usual: int) -> int:
    """What a pass does for dbias, given what it does for any other sum."""
    if "dbias" not in call.views:
        return 0
    own = own_step(call.builder, call.problem)
    return usual if own is None else own * (usual in (ADD_FLOATS, FIND_PEAKS))


def finish(call: Planning) -> None:
    builder, problem, views = call.builder, call.problem, call.views
    if (own := own_step(builder, problem)) is None:
        Sums(views["dbias_sums"], views.get("dbias_peaks")).finish(call, "dbias")
    elif own == ADD_SQUARES:
        planes = math.prod(views["dbias"].shape[:-2])
        squares = planes * math.prod(views["dbias_sums"].shape[-2:])
        check_count(squares, "squares of 16 x 16 in the bias")
        element = FORMATS[problem.spec("bias").dtype].cuda
        builder.launch(
            builder.kernel("attention/passes/squares_finish.cu", {"Gradient": element}, _THREADS),
            ceil_div(squares, _THREADS // WARP_THREADS),
            squares=views["dbias_sums"].start,
            dbias=views["dbias"].start,
            planes=planes,
            queries=problem.queries,
            keys=problem.keys,
        )
