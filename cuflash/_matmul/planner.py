"""Plans matmul: chooses the kernel, and repacks the matrices that it cannot load."""

import math
from collections.abc import Mapping
from types import ModuleType

from cuflash._core import staging
from cuflash._core.formats import BFLOAT16, E4M3, FLOAT16, FORMATS, HALVES, gpu_format
from cuflash._core.plan import Constants, Device, PlanBuilder, ceil_div
from cuflash._core.view import View
from cuflash._matmul import hopper, portable
from cuflash._matmul.call import (
    MAX_SIZE,
    Matrices,
    Operand,
    Planning,
    check_tiles,
    first_layer,
    is_row_major,
    matrix_values,
)
from cuflash._matmul.problem import SCALES, Problem

_FAMILIES = {"hopper": hopper, "portable": portable}  # each has `can_load` and `plan`

_TURNED_TILE, _TURNING_THREADS = 128, 64

_RUNGS = {  # the side of a block's tile, its threads, and its shared memory
    "uncoalesced": (32, 1024, 0),
    "coalesced": (32, 1024, 0),
    "shared": (32, 1024, 2 * 32 * 32 * 4),
    "registers": (128, 256, 2 * 128 * 16 * 4),
    "tensor_core": (128, 256, (128 * 24 + 16 * 136) * 2),
}


def plan_matmul(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads a, b and any scales, and writes out."""
    name = builder.family = _choose_kernel(problem, builder.device)
    matrices = _as_matrices(problem, views)
    if not math.prod(matrices.out.shape):
        return
    if problem.depth == 0:
        staging.fill(builder, matrices.out)
    elif name in _RUNGS:
        _plan_rung(builder, name, problem, matrices.merged())
    else:
        _plan_family(builder, _FAMILIES[name], problem, matrices.merged().folded())


def _choose_kernel(problem: Problem, device: Device) -> str:
    element = E4M3 if problem.is_fp8 else gpu_format("a", problem.dtype)
    gpu_format("the result", problem.out_dtype)
    sizes = (problem.rows, problem.columns, problem.depth)
    if max(sizes) > MAX_SIZE:
        raise ValueError(f"(M, N, K) is {sizes}; on a GPU each must be at most {MAX_SIZE}")
    kernel = problem.options.kernel
    if kernel == "auto":
        return "portable" if device.hopper_refusal else "hopper"
    refusal = device.hopper_refusal if kernel == "hopper" else None
    if kernel == "tensor_core" and element not in HALVES:
        refusal = f"it takes float16 and bfloat16, not {problem.dtype}"
    if kernel in _RUNGS and problem.is_fp8:
        refusal = f"the ladder does not take {problem.dtype}"
    if refusal:
        raise ValueError(f"kernel is {kernel!r}, which cannot run this call: {refusal}")
    return kernel


def _as_matrices(problem: Problem, views: Mapping[str, View]) -> Matrices:
    """Gives vectors their missing axes, and broadcasts the batch."""
    a, b, out = views["a"], views["b"], views["out"]
    if problem.b_is_vector:
        b, out = (view.with_new_axis(len(view.shape)) for view in (b, out))
    if problem.a_is_vector:
        a, out = (view.with_new_axis(len(view.shape) - 1) for view in (a, out))
    a, b = (view.broadcast((*problem.batch_shape, *view.shape[-2:])) for view in (a, b))
    scales = (views[name].broadcast(out.shape) if name in views else None for name in SCALES)
    return Matrices(a, b, out, *scales)


def _plan_rung(builder: PlanBuilder, name: str, problem: Problem, matrices: Matrices) -> None:
    side, threads, shared_bytes = _RUNGS[name]
    constants: Constants = {
        "Element": FORMATS[problem.dtype].cuda,
        "Result": FORMATS[problem.out_dtype].cuda,
        "kBatchAxes": len(matrices.out.shape) - 2,
        "kTile": side,
    }
    tiles = ceil_div(problem.rows, side) * ceil_div(problem.columns, side)
    builder.launch(
        builder.kernel(f"matmul/ladder/{name}.cu", constants, threads, shared_bytes=shared_bytes),
        check_tiles(matrices.examples * tiles),
        problem=matrices.problem_values(),
        **{field: matrix_values(view) for field, view in matrices.views.items()},
    )


def _plan_family(
    builder: PlanBuilder, family: ModuleType, problem: Problem, matrices: Matrices
) -> None:
    if matrices.out.shape[-1] > 1 and not is_row_major(matrices.out):
        matrices = matrices.transposed()
    out = matrices.out
    has_gaps = out.shape[-1] > 1 and out.strides[-1] != out.itemsize
    if has_gaps:
        scratch = staging.scratch_like(builder, out)._replace(shape=out.shape)
        matrices = matrices._replace(out=scratch)
    if not problem.is_fp8:
        parts = problem.arithmetic.parts
        a, b = (_operand(builder, family, view, parts) for view in (matrices.a, matrices.b))
        element = problem.arithmetic.element if parts == 1 else BFLOAT16
    elif family is hopper and problem.options.precision != "high":
        a = _along_depth(builder, matrices.a)
        b, element = _along_depth(builder, matrices.b.transposed()).transposed(), E4M3
    else:
        a, b, element = _widened(builder, matrices.a), _widened(builder, matrices.b), FLOAT16
    result, factor = FORMATS[problem.out_dtype], problem.factor if problem.is_fp8 else None
    family.plan(Planning(builder, matrices, a, b, element, result, factor=factor))
    if has_gaps:
        staging.copy(builder, matrices.out, out)


def _operand(builder: PlanBuilder, family: ModuleType, view: View, parts: int) -> Operand:
    """The matrix in its own order in memory: as it lies if possible, else repacked or split."""
    row_major = is_row_major(view)
    stored = view if row_major else view.transposed()
    if parts > 1:
        return Operand(_split(builder, stored, parts), row_major)
    if not family.can_load(stored):
        builder.reasons.append(f"{view.start.buffer} is repacked into aligned, ascending rows.")
        stored = staging.stage(builder, stored, len(view.shape) - 2)
    return Operand(stored.with_new_axis(0), row_major)


def _along_depth(builder: PlanBuilder, view: View) -> Operand:
    """FP8 (..., lines, depth) with its depth contiguous. It may plan matmul/turn.cu."""
    if is_row_major(view):
        return _operand(builder, hopper, view, 1)
    builder.reasons.append(f"{view.start.buffer} is repacked, so that K is contiguous.")
    source = staging.without_repeats(view, len(view.shape) - 2)
    target, (*batch, lines, depth) = staging.scratch_like(builder, source), source.shape
    types: Constants = {"Element": "u8", "Result": "u8"}
    constants = types | {"kBatchAxes": len(batch), "kTile": _TURNED_TILE}
    builder.launch(
        builder.kernel("matmul/turn.cu", constants, _TURNING_THREADS, starts_early=True),
        math.prod(batch) * ceil_div(lines, _TURNED_TILE) * ceil_div(depth, _TURNED_TILE),
        source=matrix_values(source),
        target=matrix_values(target),
        problem={"batch_shape": batch, "rows": lines, "depth": depth},
    )
    return Operand(target.broadcast((1, *view.shape[:-1], target.shape[-1])), row_major=True)


def _widened(builder: PlanBuilder, view: View) -> Operand:
    """FP8 as float16, in its own order in memory. Plans matmul/widen.cu."""
    builder.reasons.append(f"{view.start.buffer} is widened to float16.")
    row_major = is_row_major(view)
    stored = view if row_major else view.transposed()
    source = staging.without_repeats(stored, len(view.shape) - 2)
    target = staging.scratch_like(builder, source._replace(itemsize=2))
    pieces = ceil_div(target.shape[-1], 16)
    staging.launch_by_rows(builder, "matmul/widen.cu", {}, source, target, pieces)
    return Operand(target.broadcast((1, *stored.shape[:-1], target.shape[-1])), row_major)


def _split(builder: PlanBuilder, view: View, parts: int) -> View:
    """Plans matmul/split.cu. Returns the bfloat16 parts, along a new first axis."""
    source = staging.without_repeats(view, len(view.shape) - 2)
    stack = staging.scratch_like(builder, source._replace(shape=(parts, *source.shape), itemsize=2))
    target, part_bytes = first_layer(stack)
    pieces = target.shape[-1] // 8
    staging.launch_by_rows(
        builder, "matmul/split.cu", {"kParts": parts}, source, target, pieces, part_bytes=part_bytes
    )
    return stack.broadcast((parts, *view.shape[:-1], stack.shape[-1]))
