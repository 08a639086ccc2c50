"""Plans attention: chooses the family of kernels, and stages the arrays that it cannot use."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cuflash._attention.pipelines import decode, hopper, portable
from cuflash._attention.planning import spans
from cuflash._attention.planning.backward import bias_sums
from cuflash._attention.planning.call import Call
from cuflash._attention.planning.features import broadcast_operands
from cuflash._attention.problem import Problem
from cuflash._core import staging
from cuflash._core.formats import FORMATS, gpu_format
from cuflash._core.plan import Device, PlanBuilder, View

_MAX_LENGTH = 2**30 - 1  # so that sums of two positions fit an int
_MAX_ROWS = 2**31 - 1


class _Family(NamedTuple):
    refusal: Callable[[Problem, Device], str | None]
    can_load: Callable[[View], bool]
    forward: Callable[[Call], None]
    backward: Callable[[Call], None]


_FAMILIES = {  # fastest first
    "hopper": _Family(hopper.refusal, hopper.can_load, hopper.forward, hopper.backward),
    "portable": _Family(portable.refusal, portable.can_load, portable.forward, portable.backward),
}


def plan_forward(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads q, k and v. Writes out, and whichever of lse and `problem.saved` are in `views`."""
    builder.family = _choose_family(builder, problem)
    if _has_queries(problem):
        family = _FAMILIES[builder.family]
        if decode.suits(problem, saves_state="stats" in views):
            family = family._replace(can_load=portable.can_load, forward=decode.forward)
        forward = functools.partial(spans.forward, family.forward)
        _plan(builder, family, forward, problem, views, ("q", "k", "v"), ("out",))


def plan_backward(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads q, k, v, out, `problem.saved`, dout and, if it is there, dlse. Writes dq, dk and dv."""
    builder.family = _choose_family(builder, problem)
    inputs, gradients = ("q", "k", "v", "out", "dout"), ("dq", "dk", "dv")
    if _has_queries(problem):
        family = _FAMILIES[builder.family]
        views = {**views, **bias_sums(builder, problem, views)}
        _plan(builder, family, family.backward, problem, views, inputs, gradients)
    else:
        for gradient in sorted(views.keys() & problem.gradients):
            staging.fill(builder, _with_an_axis(views[gradient]))


def _with_an_axis(view: View) -> View:
    return view if view.shape else view._replace(shape=(1,), strides=(view.itemsize,))


def _has_queries(problem: Problem) -> bool:
    return 0 not in (*problem.batch_shape, problem.queries)


def _choose_family(builder: PlanBuilder, problem: Problem) -> str:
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
    backend = problem.options.backend
    for name, family in _FAMILIES.items():
        if backend not in ("auto", name):
            continue
        refusal = family.refusal(problem, builder.device)
        if refusal is None:
            why = "it is the fastest that can run" if backend == "auto" else "backend= asks for it"
            builder.reasons.append(f"The {name} family is used because {why}.")
            return name
        builder.reasons.append(f"{refusal[0].upper()}{refusal[1:]}.")
    raise ValueError(
        f"backend is {backend!r}, which cannot run this call. {' '.join(builder.reasons)}"
    )


def _one_row(builder: PlanBuilder, view: View) -> View:
    batch, columns = view.shape[:-3], staging.padded_columns(view.shape[-1], view.itemsize)
    shape, strides = (*batch, 1, view.shape[-2], columns), (*[0] * len(batch), 0, 0, view.itemsize)
    return View(builder.zeros(columns * view.itemsize), shape, strides, view.itemsize)


def _plan(
    builder: PlanBuilder,
    family: _Family,
    plan_kernels: Callable[[Call], None],
    problem: Problem,
    views: Mapping[str, View],
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
) -> None:
    # A tensor map cannot be empty. The kernels give this row no weight.
    if problem.keys == 0 and not problem.pool:
        views = {**views, **{name: _one_row(builder, views[name]) for name in ("k", "v")}}
    ready = dict(views)
    for name in inputs:
        if not (staging.has_vector_rows(views[name]) and family.can_load(views[name])):
            ready[name] = staging.stage(builder, views[name], len(views[name].shape) - 3)
    for name in outputs:
        if not staging.has_vector_rows(views[name]):
            ready[name] = staging.scratch_like(builder, views[name])
    if copied := [name for name in views if ready[name] is not views[name]]:
        builder.reasons.append(
            "Copied through scratch, to get ascending rows of aligned 16-byte vectors: "
            f"{', '.join(copied)}."
        )
    if problem.arithmetic.widens:
        builder.reasons.append("Products and softmax are in float64, as precision='high' asks.")
    plan_kernels(Call(builder, problem, broadcast_operands(problem, ready)))
    for name in outputs:
        if name in copied:
            staging.copy(builder, ready[name], views[name])
