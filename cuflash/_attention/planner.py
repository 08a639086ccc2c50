"""Plans attention: chooses a pipeline, and stages the arrays that it cannot use as they lie."""

import math
from collections.abc import Mapping
from typing import TypeAlias

from cuflash._attention.pipelines import FAMILIES, PIPELINES, Pipeline
from cuflash._attention.planning import dbias, shares, spans, tangents
from cuflash._attention.planning.call import Planning
from cuflash._attention.planning.features import broadcast_operands
from cuflash._attention.problem import Problem
from cuflash._core import staging
from cuflash._core.formats import FORMATS, gpu_format
from cuflash._core.plan import PlanBuilder, Refusal
from cuflash._core.view import VECTOR_BYTES, View

_Chosen: TypeAlias = list[tuple[Pipeline, Problem]]  # for each share of the sequences

_MAX_LENGTH = 2**30 - 1  # so that sums of two positions fit an int
_MAX_ROWS = 2**31 - 1
_TILED = {  # what a pipeline reads, and writes, as rows of vectors
    "forward": (("q", "k", "v"), ("out",)),
    "backward": (("q", "k", "v", "out", "dout"), ("dq", "dk", "dv")),
    "weights": (("q", "k"), ()),
    "jvp": (("q", "k", "v", "tq", "tk", "tv", "uq", "uk", "uv"), ("out", "tout")),
    "hvp": (("q", "k", "v", "tq", "tk", "tv", "dout"), ("dq", "dk", "dv")),
}


def plan_forward(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads q, k and v. Writes out, and any of lse, max and `problem.saved` that are in `views`."""
    views = _with_shared_values(problem, views)
    if chosen := _choose(builder, problem, views):
        _plan(builder, chosen["forward"], problem, views)


def plan_backward(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads q, k, v, out, `problem.saved`, dout and, if it is there, dlse. Writes the gradients.

    Without dv, dk gets that too.
    """
    if not (chosen := _choose(builder, problem, views)):
        return _clear_gradients(builder, problem, views)
    targets = dbias.targets(builder, problem, views)
    if "dv" in views:
        return _plan(builder, chosen["backward"], problem, {**views, **targets})
    dv = staging.scratch_like(builder, views["v"])
    _plan(builder, chosen["backward"], problem, {**views, **targets, "dv": dv})
    dk, element = views["dk"].columns(0, problem.value_dim), problem.arithmetic.element.cuda
    vectors = dv.shape[-1] * dv.itemsize // VECTOR_BYTES
    staging.launch_by_rows(
        builder, "attention/passes/add_dv.cu", {"Element": element}, dv, dk, vectors
    )


def _with_shared_values(problem: Problem, views: Mapping[str, View]) -> dict[str, View]:
    """With `value_dim`, v as a part of k, so that the pipelines can tell."""
    if not problem.options.value_dim:
        return dict(views)
    k, columns = views["k"], problem.value_dim
    # V's padding may be more of k, unless a residual keeps it or it would reach an 8-bit scale.
    if "residual" not in views and not problem.arithmetic.eight_bits:
        columns = staging.padded_columns(columns, k.itemsize)
    return {**views, "v": k.columns(0, columns)}


def plan_jvp(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads q, k, v and any of their tangents. Writes tout, and any of out, lse, max, tlse."""
    if chosen := _choose(builder, problem, views, "jvp"):
        _plan(builder, chosen["jvp"], problem, tangents.completed(builder, problem, views))


def plan_hvp(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads what `plan_jvp` does, dout and any dlse. Writes the gradients' tangents, as dq etc."""
    if chosen := _choose(builder, problem, views, "hvp"):
        views = tangents.completed(builder, problem, views) | dbias.targets(builder, problem, views)
        return _plan(builder, chosen["hvp"], problem, views)
    _clear_gradients(builder, problem, views)


def _clear_gradients(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    for name in sorted(views.keys() & {"dv", *problem.gradients, *problem.operand_gradients}):
        staging.fill(builder, views[name] if views[name].shape else views[name].with_new_axis(0))


def plan_weights(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads q and k. Writes weights."""
    if (chosen := _choose(builder, problem, views, "weights")) and problem.keys:
        _plan(builder, chosen["weights"], problem, views)


def _choose(
    builder: PlanBuilder, problem: Problem, views: Mapping[str, View], only: str = ""
) -> dict[str, _Chosen]:
    """Sets the family, and gives its pipelines for each direction, or none without queries."""
    _check_limits(problem)
    backend = problem.options.backend
    for family in FAMILIES if backend == "auto" else [backend]:
        refusal = FAMILIES[family](problem, builder.device)
        found = refusal or _pipelines(family, builder, problem, views, only)
        if not isinstance(found, Refusal):
            why = "it is the fastest that can run" if backend == "auto" else "backend= asks for it"
            builder.reasons.append(f"The {family} family is used because {why}.")
            builder.family = family
            return found
        builder.reasons.append(f"{found[0].upper()}{found[1:]}.")
    raise ValueError(
        f"backend is {backend!r}, which cannot run this call. {' '.join(builder.reasons)}"
    )


def _pipelines(
    family: str, builder: PlanBuilder, problem: Problem, views: Mapping[str, View], only: str
) -> dict[str, _Chosen] | Refusal:
    """The two passes of a call that saves state ask alike, so that they get one family."""
    if 0 in (*problem.batch_shape, problem.queries):
        return {}
    primals = {name: view for name, view in views.items() if problem.row(name).name == name}
    primals, chosen = broadcast_operands(problem, primals), dict[str, _Chosen]()
    passes = ("forward", "backward")[: 1 + ("stats" in views)]
    for direction in [only] if only else passes:
        for share in shares.of(builder, problem) if direction == "forward" else [problem]:
            found = _first(family, direction, Planning(builder, share, primals))
            if isinstance(found, Refusal):
                return found
            chosen.setdefault(direction, []).append((found, share))
    return chosen


def _first(family: str, direction: str, call: Planning) -> Pipeline | Refusal:
    refusals = []
    kind = direction, call.arithmetic.eight_bits
    for each in (
        x for x in PIPELINES if (x.direction, x.eight_bits) == kind and family in x.families
    ):
        if not isinstance(found := each.planner.configs(_parts(each, call)[0]), Refusal):
            return each
        refusals.append(found)
    return ", and ".join(refusals)


def _parts(pipeline: Pipeline, call: Planning) -> list[Planning]:
    is_whole = pipeline.direction != "forward" or pipeline.takes_wide_rows(call)
    return [call] if is_whole else spans.of_output(call)


def _check_limits(problem: Problem) -> None:
    gpu_format("q", problem.dtype)
    for name, spec in problem.operands:
        if spec.dtype in FORMATS:
            gpu_format(name, spec.dtype)
    examples = math.prod(problem.batch_shape)
    for name, length, heads in (
        ("q", problem.queries, problem.heads),
        ("page_table" if problem.pool else "k", problem.keys, problem.kv_heads),
    ):
        if length > _MAX_LENGTH or examples * heads * length > _MAX_ROWS:
            raise ValueError(
                f"{name} has {length:,} positions, and {examples * heads * length:,} over all its "
                "examples and heads; on a GPU they must be fewer than 2^30 and 2^31"
            )


def _plan(
    builder: PlanBuilder, chosen: _Chosen, problem: Problem, views: Mapping[str, View]
) -> None:
    direction = chosen[0][0].direction
    inputs, outputs = ([x for x in side if x in views] for side in _TILED[direction])
    # A tensor map cannot be empty. The kernels give this row no weight.
    if problem.keys == 0 and not problem.pool:
        keys = (name for name in views if name in (*inputs, "v") and "S" in problem.row(name).core)
        views = {**views, **{name: _one_row(builder, views[name]) for name in keys}}
    ready = dict(views)
    for name in inputs:
        view, is_pool = ready[name], problem.pool and name != "q"  # which is gathered row by row
        loads = is_pool or all(pipeline.can_load(view) for pipeline, _ in chosen)
        if not (loads and staging.has_vector_rows(view)):
            ready[name] = staging.stage(builder, view, len(view.shape) - 3)
            if name == "k" and direction == "forward":
                ready = _with_shared_values(problem, ready)
    for name in outputs:
        if not staging.has_vector_rows(views[name]):
            ready[name] = staging.scratch_like(builder, views[name])
    if copied := [name for name in views if ready[name] is not views[name]]:
        builder.reasons.append(
            "Copied through scratch, to get ascending rows of aligned 16-byte vectors: "
            f"{', '.join(copied)}."
        )
    if problem.is_fp8:
        builder.reasons.append(
            f"K and V are read as FP8, and widened exactly to {problem.dtype} inside the kernel."
        )
    if problem.arithmetic.widens:
        builder.reasons.append("Products and softmax are in float64, as precision='high' asks.")
    for pipeline, share in chosen:
        _launch(pipeline, Planning(builder, share, broadcast_operands(problem, ready)))
    for name in outputs:
        if name in copied:
            staging.copy(builder, ready[name], views[name])


def _launch(pipeline: Pipeline, whole: Planning) -> None:
    for call in _parts(pipeline, whole):
        if isinstance(configs := pipeline.planner.configs(call), Refusal):
            raise ValueError(f"this call cannot run on the {call.device.name}: {configs}")
        pipeline.planner.plan(call, configs[0])
        for other in configs[1:]:
            call.add_spares(pipeline.planner.plan, other)


def _one_row(builder: PlanBuilder, view: View) -> View:
    batch, columns = view.shape[:-3], staging.padded_columns(view.shape[-1], view.itemsize)
    shape, strides = (*batch, 1, view.shape[-2], columns), (*[0] * len(batch), 0, 0, view.itemsize)
    return View(builder.zeros(columns * view.itemsize), shape, strides, view.itemsize)
