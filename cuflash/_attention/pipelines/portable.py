"""What the portable pipelines share: how tiles are fitted to registers and shared memory."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from cuflash._attention.planning.call import SLAB_ROWS, Planning
from cuflash._attention.problem import Problem
from cuflash._core.formats import HALVES
from cuflash._core.plan import Constants, Device, Refusal

_LEAST_SHARED_BYTES = 99 * 1024
RESERVED_BYTES = 1024  # of a multiprocessor's shared memory, for each block on it
_LINE_BYTES = 16
TILE_ALIGNMENT = 128
TIGHT_BUDGET = 160  # see register_budget
BLACKWELL = 100  # from this architecture on, the same code takes more registers
FULL_HOUSE = 8  # the warps that a multiprocessor's registers hold, at 255 a thread

# Rows, columns and warps, fastest first on an H100. Two slabs to a warp halve the reads of shared
# memory, wide tiles spread the cost of a step, and small blocks fill each other's pauses.
SMALL_SHAPES = ((64, 32, 4), (64, 16, 4), (32, 32, 2), (32, 16, 2))


class Tiles(Protocol):
    @property
    def columns(self) -> int: ...
    @property
    def warps(self) -> int: ...
    def registers(self, call: Planning) -> int: ...
    def shared_bytes(self, call: Planning) -> int: ...


_Tiles = TypeVar("_Tiles", bound=Tiles)


def refusal(problem: Problem, device: Device) -> Refusal | None:
    if problem.arithmetic.eight_bits:
        return "only the Hopper kernels take precision='8bit'"
    if device.shared_bytes < _LEAST_SHARED_BYTES:
        return f"the portable kernels need {_LEAST_SHARED_BYTES} bytes of shared memory a block"
    return None


def rows_in_place(call: Planning) -> bool:
    """Whether a block leaves the rows that it keeps in global memory (portable/kept.cuh)."""
    return call.problem.is_wide and call.element not in HALVES


def kept_bytes(call: Planning, rows: int, *widths: int, in_place: bool = False) -> int:
    """Of the tiles of rows that a block keeps, one of each width."""
    if in_place or rows_in_place(call):
        return rows * len(widths) * _LINE_BYTES
    return rows * sum(widths) * call.element.bytes


def tile_constants(call: Planning, in_place: bool = False) -> Constants:
    """Those of portable/."""
    more = {"kRowsInPlace": True} if in_place or rows_in_place(call) else {}
    return {"kSplitFloats": call.arithmetic.splits_floats, **more}


def resident_blocks(call: Planning, tiles: Tiles) -> int:
    """How many a multiprocessor's shared memory holds."""
    room = call.device.shared_bytes + RESERVED_BYTES
    return room // (tiles.shared_bytes(call) + RESERVED_BYTES)


def choose(call: Planning, candidates: Iterable[_Tiles], budget: int) -> _Tiles | None:
    """The first that fills a multiprocessor with warps, or else the first that fits at all."""

    def fills(tiles: _Tiles) -> bool:
        warps = resident_blocks(call, tiles) * tiles.warps
        return warps >= FULL_HOUSE and tiles.columns > SLAB_ROWS

    possible = [tiles for tiles in candidates if resident_blocks(call, tiles)]
    fitting = within_budget(call, possible, budget)
    return next(itertools.chain(filter(fills, fitting), fitting), None)


def within_budget(call: Planning, tiles: Sequence[_Tiles], budget: int) -> list[_Tiles]:
    """Those that meet the budget or, if none does, those that come nearest."""
    budget = max(budget, min((each.registers(call) for each in tiles), default=0))
    return [each for each in tiles if each.registers(call) <= budget]


def register_budget(call: Planning) -> int:
    """How many of a thread's 255 registers may hold fragments, as found by compiling."""
    dims, arch = {call.head_dim, call.value_dim}, call.device.arch
    is_plain, is_wide = call.features.is_plain, max(dims) > 192
    if call.arithmetic.widens:
        return TIGHT_BUDGET
    if call.arithmetic.refines:
        return 128 if max(dims) > 128 else TIGHT_BUDGET
    if call.arithmetic.splits_floats:
        if not is_plain:
            return 136
        if arch >= BLACKWELL:
            return 152
        # Before sm_90, splitting a float takes integer instructions, and registers for them.
        return TIGHT_BUDGET if is_wide and arch < 90 else 176
    if not is_plain:
        return TIGHT_BUDGET
    if arch >= BLACKWELL and not dims <= {32, 64, 128}:
        return 152
    return 176 if is_wide or (arch == 90 and len(call.batch_shape) > 1) else 192
