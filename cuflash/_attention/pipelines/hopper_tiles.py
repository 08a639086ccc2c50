"""The tiles that the Hopper kernels can take, and those that a call gets by rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

from cuflash._attention.planning.backward import Pass, slab_stats_bytes
from cuflash._attention.planning.call import SLAB_ROWS, Call
from cuflash._core.plan import HOPPER_SHARED_BYTES, round_up

GROUP_ROWS = 64

_BOOKKEEPING_BYTES = 768  # barriers, works and visits
_DS_STAGES = 2
# For gradients, S and dP, of a math thread's 240. ptxas gives wgmma no register below the 24th.
_FRAGMENT_REGISTERS = 192
_MOST_FRAGMENT_REGISTERS = {128: 214, 192: 134}  # by a tile's rows; so many may well spill


class ForwardTiles(NamedTuple):
    rows: int
    columns: int
    q_stages: int
    kv_stages: int
    take_turns: bool

    def shared_bytes(self, head_dim: int, value_dim: int) -> int:
        values = self.q_stages * self.rows * head_dim
        values += self.kv_stages * self.columns * (head_dim + value_dim)
        return round_up(2 * values + _BOOKKEEPING_BYTES, 1024)


@dataclass(frozen=True)
class BackwardPass(Pass):
    row_stages: int
    score_stages: int
    value_stages: int

    @property
    def transposes_dq(self) -> bool:
        return self.fuses_dq and self.columns % GROUP_ROWS != 0

    def shared_bytes(self, head_dim: int, value_dim: int) -> int:
        values = self.rows * (self.row_stages * head_dim + (self.gradients != "v") * value_dim)
        values += self.columns * (self.score_stages * head_dim + self.value_stages * value_dim)
        values += self.fuses_dq * _DS_STAGES * self.rows * round_up(self.columns, 32)
        stats_stages = self.score_stages if self.key_rows else self.row_stages
        stats = stats_stages * self.queries // SLAB_ROWS * slab_stats_bytes()
        return round_up(2 * values + stats + _BOOKKEEPING_BYTES, 1024)


Passes: TypeAlias = tuple[BackwardPass, ...]


def forward_by_rule(call: Call) -> ForwardTiles:
    """The widest tile that surely fits."""
    widths: tuple[int, ...] = (128, 112, 96, 80) if call.value_dim <= 192 else (80,)
    if call.arithmetic.refines:  # P then takes as many registers as S
        widths = tuple(n for n in (128, 96, 64) if call.value_dim // 2 + n <= _FRAGMENT_REGISTERS)
    take_turns = 64 < call.value_dim <= 128
    return next(tiles for n in widths for tiles in _forward_rings(call, 128, n, take_turns))


def forward_candidates(call: Call) -> Iterator[ForwardTiles]:
    """The tiles that are worth timing for a plain call. Some may spill."""
    for rows, registers in _MOST_FRAGMENT_REGISTERS.items():
        for take_turns in (False, True):
            fitting = (
                next(_forward_rings(call, rows, columns, take_turns), None)
                for columns in range(176, 48, -16)
                if call.value_dim // 2 + columns * 3 // 4 <= registers
            )
            yield from list(filter(None, fitting))[:4]


def _forward_rings(call: Call, rows: int, columns: int, take_turns: bool) -> Iterator[ForwardTiles]:
    """The tile with each depth of rings that fits, deepest first."""
    for stages in ((2, 3), (2, 2), (1, 2)):
        tiles = ForwardTiles(rows, columns, *stages, take_turns)
        if tiles.shared_bytes(call.head_dim, call.value_dim) <= HOPPER_SHARED_BYTES:
            yield tiles


def backward_by_rule(call: Call) -> Passes:
    """As few passes as keep their accumulators in registers."""
    if call.head_dim <= 128 and call.may_sum_dq and (fused := _widest(call, "qkv")):
        return (fused,)
    # With more than 128 sums, S and dP would be so narrow that two passes are faster.
    both = _widest(call, "kv") if _sums(call, "kv") <= 128 else None
    passes = (both,) if both else (_widest(call, "v"), _widest(call, "k"))
    return cast(Passes, (*passes, _widest(call, "q")))  # a pass for one gradient always fits


def backward_candidates(call: Call) -> Iterator[Passes]:
    """The passes that are worth timing: the rule's, with one changed at a time."""
    usual = backward_by_rule(call)
    for index, one in enumerate(usual):
        widths = (128, 80, 64) if one.fuses_dq else (one.columns + step for step in (16, 0, -16))
        for columns in widths:
            fits = _sums(call, one.gradients) + _per_column(call, one.gradients) * columns
            if fits > _MOST_FRAGMENT_REGISTERS[one.rows] or columns > 128:
                continue
            for other in list(_backward_rings(call, one.gradients, columns))[:2]:
                if call.head_dim == 2 * GROUP_ROWS or not other.transposes_dq:
                    yield (*usual[:index], other, *usual[index + 1 :])


def _widest(call: Call, gradients: str) -> BackwardPass | None:
    """The widest tile whose S and dP fit beside the gradients, with the deepest rings that fit."""
    widths: tuple[int, ...] = (128, 64) if gradients == "qkv" else (128, 96, 80, 64, 48, 32)
    budget = _FRAGMENT_REGISTERS - _sums(call, gradients)
    if call.features.needs_registers:
        widths = tuple(width for width in widths if width <= 64)
        has_mod = len(gradients) == 1 and call.problem.options.score_mod is not None
        budget -= 16 * (_sums_dbias(call, gradients) or has_mod or call.features.scales_vary)
    fitting = (width for width in widths if _per_column(call, gradients) * width <= budget)
    return next((one for width in fitting for one in _backward_rings(call, gradients, width)), None)


def _backward_rings(call: Call, gradients: str, columns: int) -> Iterator[BackwardPass]:
    for stages in ((2, 3, 3), (2, 2, 2), (1, 2, 2), *[(1, 2, 1)] * (columns <= 64)):
        one = BackwardPass(gradients, 128, columns, *stages)
        # A fused dQ must hold its keys into the next work.
        holds_keys = one.row_stages > 1 or not one.fuses_dq
        if holds_keys and one.shared_bytes(call.head_dim, call.value_dim) <= HOPPER_SHARED_BYTES:
            yield one


def _sums(call: Call, gradients: str) -> int:
    """The registers of a math thread that hold gradients."""
    return ((gradients != "v") * call.head_dim + ("v" in gradients) * call.value_dim) // 2


def _per_column(call: Call, gradients: str) -> float:
    """The registers that each column of a tile takes."""
    if gradients == "v":
        return 1 if call.arithmetic.refines else 0.75
    return 1.5 if _sums_dbias(call, gradients) and call.problem.options.softcap else 1


def _sums_dbias(call: Call, gradients: str) -> bool:
    return "dbias" in call.views and gradients != "v"
