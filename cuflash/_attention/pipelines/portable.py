"""Plans the portable kernels: tiles that fit the registers and the device's shared memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from cuflash._attention.planning import spans, split
from cuflash._attention.planning.backward import Pass, Setting, plan_passes, slab_stats_bytes
from cuflash._attention.planning.call import SLAB_ROWS, Call
from cuflash._attention.problem import Problem
from cuflash._core.formats import HALVES
from cuflash._core.plan import WARP_THREADS, Device, View, round_up

_LEAST_SHARED_BYTES = 99 * 1024
_TILE_ALIGNMENT = 128
RESERVED_BYTES = 1024  # of a multiprocessor's shared memory, for each block on it
_TIGHT_BUDGET = 160  # see register_budget
_BLACKWELL = 100  # from this architecture on, the same code takes more registers
_FULL_HOUSE = 8  # the warps that a multiprocessor's registers hold, at 255 a thread

# Rows, columns and warps, fastest first on an H100. Two slabs to a warp halve the reads of shared
# memory, wide tiles spread the cost of a step, and small blocks fill each other's pauses.
_SMALL_SHAPES = ((64, 32, 4), (64, 16, 4), (32, 32, 2), (32, 16, 2))
_FORWARD_SHAPES = ((128, 128, 4), (128, 64, 4), (64, 128, 4), (64, 64, 4), *_SMALL_SHAPES)
_FLOAT_FORWARD_SHAPES = ((128, 32, 4), *_SMALL_SHAPES)
_BACKWARD_SHAPES = ((128, 64, 4), (128, 32, 4), (128, 64, 8), (64, 64, 4), (128, 32, 8))


def refusal(problem: Problem, device: Device) -> str | None:
    """Why these kernels cannot take the problem, if they cannot."""
    if device.shared_bytes < _LEAST_SHARED_BYTES:
        return f"the portable kernels need {_LEAST_SHARED_BYTES} bytes of shared memory a block"
    return None


def can_load(view: View) -> bool:
    """cp.async can read any view with vector rows."""
    return True


@dataclass(frozen=True)
class ForwardTiles:
    rows: int
    columns: int
    warps: int

    def registers(self, call: Call) -> int:
        """A thread's share of O and S. Split floats need room for both sides' parts."""
        width = call.value_dim + self.columns * (3 if call.arithmetic.splits_floats else 1)
        return self.rows * width * call.real_bytes // 4 // (self.warps * WARP_THREADS)

    def shared_bytes(self, call: Call) -> int:
        values = self.rows * call.head_dim + self.columns * (call.head_dim + call.value_dim)
        return values * call.element.bytes


def forward_tiles(call: Call, *, split_keys: bool = False) -> ForwardTiles:
    budget = min(register_budget(call), _TIGHT_BUDGET) if split_keys else register_budget(call)
    if call.arithmetic.widens and not call.features.is_plain:
        budget = spans.WIDEST + SLAB_ROWS  # so that the widest span gets the narrowest tile
    # Masks and features take registers in proportion to a tile's columns.
    roomy = budget > _TIGHT_BUDGET and call.builder.device.arch < _BLACKWELL
    widest = 128 if roomy and call.value_dim > 32 else 64
    shapes = _FORWARD_SHAPES if call.element in HALVES else _FLOAT_FORWARD_SHAPES
    candidates = (ForwardTiles(*shape) for shape in shapes)
    return _choose(call, (tiles for tiles in candidates if tiles.columns <= widest), budget)


def forward(call: Call) -> None:
    tiles = forward_tiles(call)
    pieces = split.for_prefill(call, tiles.rows, _FULL_HOUSE // tiles.warps)
    tiles = forward_tiles(call, split_keys=pieces.most > 1)
    kernel = call.kernel(
        "pipelines/portable_forward",
        threads=tiles.warps * WARP_THREADS,
        shared_bytes=tiles.shared_bytes(call),
        kSplitFloats=call.arithmetic.splits_floats,
        kSplitKeys=pieces.most > 1,
        kTileQ=tiles.rows,
        kTileK=tiles.columns,
    )
    schedule = call.schedule(tiles.rows, key_rows=False).split(pieces.most)
    call.builder.launch(
        kernel,
        schedule.works,
        **call.tensors("q", "k", "v"),
        problem=call.map_tiles(tiles.rows, tiles.columns, key_rows=False),
        schedule=schedule._asdict(),
        results=pieces.results,
    )
    split.combine(call, pieces)


@dataclass(frozen=True)
class BackwardPass(Pass):
    warps: int
    stages: int
    span: spans.Span = spans.WHOLE

    def registers(self, call: Call) -> int:
        """A thread's share of the gradients, S and dP, with the same room for split floats."""
        kept = (self.gradients != "v") * call.head_dim + ("v" in self.gradients) * call.value_dim
        kept = self.span.width or kept
        width = kept + self.columns * (3 if call.arithmetic.splits_floats else 2)
        return self.rows * width * call.real_bytes // 4 // (self.warps * WARP_THREADS)

    def shared_bytes(self, call: Call) -> int:
        values = self.rows * (call.head_dim + (self.gradients != "v") * call.value_dim)
        values += (
            self.stages
            * self.columns
            * (call.head_dim + call.value_dim + self.fuses_dq * self.rows)
        )
        slabs = (self.stages if self.key_rows else 1) * self.queries // SLAB_ROWS
        stats = slabs * slab_stats_bytes(call.real_bytes)
        return values * call.element.bytes + round_up(stats, _TILE_ALIGNMENT)


def backward_passes(call: Call) -> list[BackwardPass]:
    """As few passes as keep their accumulators in registers."""
    shapes = (*_BACKWARD_SHAPES, *_SMALL_SHAPES) if call.element in HALVES else _SMALL_SHAPES
    narrowest = BackwardPass("kv", 64, 64 // call.element.bytes, warps=4, stages=1)
    groups = ["kv"] if narrowest.registers(call) <= register_budget(call) else ["v", "k"]
    has_widest_floats = call.arithmetic.splits_floats and call.head_dim > 192
    if not call.may_sum_dq or (has_widest_floats and call.builder.device.arch >= _BLACKWELL):
        groups.append("q")
    else:
        groups[-1] = "q" + groups[-1]
    return [
        _choose(
            call,
            (
                BackwardPass(gradients, *shape, stages, span)
                for shape in shapes
                for stages in (2, 1)
            ),
            register_budget(call),
        )
        for gradients in groups
        for span in spans.cut(call, call.value_dim if gradients == "v" else call.head_dim)
    ]


def backward(call: Call) -> None:
    plan_passes(call, backward_passes(call), _launch_backward)


def _launch_backward(call: Call, tiles: BackwardPass, setting: Setting) -> None:
    kernel = call.kernel(
        "pipelines/portable_backward",
        threads=tiles.warps * WARP_THREADS,
        shared_bytes=tiles.shared_bytes(call),
        wgmma_widths=(),
        kSplitFloats=call.arithmetic.splits_floats,
        **setting.constants,
        kStages=tiles.stages,
        kSpanStart=tiles.span.first,
        kSpanWidth=tiles.span.width,
    )
    operands = {operand: call.tensor(name) for operand, name in tiles.operands.items()}
    schedule = setting.schedule
    call.builder.launch(
        kernel, schedule.works, **operands, **setting.params, schedule=schedule._asdict()
    )


_T = TypeVar("_T")
_Tiles = TypeVar("_Tiles", ForwardTiles, BackwardPass)


def _choose(call: Call, candidates: Iterable[_Tiles], budget: int) -> _Tiles:
    """The first that fills a multiprocessor with warps, or else the first that fits at all."""
    limit = call.builder.device.shared_bytes

    def fills(tiles: _Tiles) -> bool:
        blocks = (limit + RESERVED_BYTES) // (tiles.shared_bytes(call) + RESERVED_BYTES)
        return blocks * tiles.warps >= _FULL_HOUSE and tiles.columns > SLAB_ROWS

    possible = [tiles for tiles in candidates if tiles.shared_bytes(call) <= limit]
    fitting = within_budget(possible, lambda tiles: tiles.registers(call), budget)
    return next(filter(fills, fitting), fitting[0])


def within_budget(tiles: Sequence[_T], registers: Callable[[_T], int], budget: int) -> list[_T]:
    """Those that meet the budget or, if none does, those that come nearest."""
    budget = max(budget, min(map(registers, tiles)))
    return [each for each in tiles if registers(each) <= budget]


def register_budget(call: Call) -> int:
    """How many of a thread's 255 registers may hold fragments, as found by compiling."""
    dims, arch = {call.head_dim, call.value_dim}, call.builder.device.arch
    is_plain, is_wide = call.features.is_plain, max(dims) > 192
    if call.arithmetic.widens:
        return _TIGHT_BUDGET
    if call.arithmetic.refines:
        return 128 if max(dims) > 128 else _TIGHT_BUDGET
    if call.arithmetic.splits_floats:
        if not is_plain:
            return 136
        if arch >= _BLACKWELL:
            return 152
        # Before sm_90, splitting a float takes integer instructions, and registers for them.
        return _TIGHT_BUDGET if is_wide and arch < 90 else 176
    if not is_plain:
        return _TIGHT_BUDGET
    if arch >= _BLACKWELL and not dims <= {32, 64, 128}:
        return 152
    return 176 if is_wide or (arch == 90 and len(call.batch_shape) > 1) else 192
