"""Plans hopper_backward.cu."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cuflash._attention.pipelines import hopper, tile_table
from cuflash._attention.pipelines.hopper import BOOKKEEPING_BYTES, FRAGMENT_REGISTERS, GROUP_ROWS
from cuflash._attention.planning import dbias
from cuflash._attention.planning.backward import (
    TiledPass,
    plan_passes,
    slab_stats_bytes,
    summed_columns,
)
from cuflash._attention.planning.call import FINE_HEAD_DIM, FINE_TILE, SLAB_ROWS, Planning, Schedule
from cuflash._attention.problem import Problem
from cuflash._core.plan import Constants, Refusal, Value, round_up
from cuflash._core.view import Pointer

_DS_STAGES = 2
_UPKEEP_WAVES = 2  # of works, below which there is too little to hide it under


@dataclass(frozen=True)
class BackwardPass(TiledPass):
    row_stages: int
    score_stages: int
    value_stages: int

    @property
    def transposes_dq(self) -> bool:
        return self.fuses_dq and self.columns % GROUP_ROWS != 0

    def has_upkeep(self, call: Planning) -> bool:
        schedule = call.schedule(self.rows, key_rows=True)
        is_long = schedule.works > _UPKEEP_WAVES * call.device.multiprocessors
        in_order = not schedule.heads_outside  # whether works come as their sums lie
        return self.fuses_dq and is_long and in_order and call.policy.upkeep

    def shared_bytes(self, call: Planning) -> int:
        return self._usual_bytes(call) + self.score_bytes(call)

    def score_bytes(self, call: Planning) -> int:
        gap = 1024 * (not self.fuses_dq)  # which aligns them, after the stages of dS that are none
        spare = hopper.room(self.rows) - self._usual_bytes(call) - gap
        sizes = self.queries, self.keys, self.score_stages, spare
        return (size := hopper.score_tile_bytes(call, *sizes)) and size + gap

    def _usual_bytes(self, call: Planning) -> int:
        head_dim, value_dim = call.head_dim, call.value_dim
        values = self.rows * (self.row_stages * head_dim + (self.gradients != "v") * value_dim)
        values += self.columns * (self.score_stages * head_dim + self.value_stages * value_dim)
        values += self.fuses_dq * _DS_STAGES * self.rows * round_up(self.columns, 32)
        stats_stages = self.score_stages if self.key_rows else self.row_stages
        stats = stats_stages * self.queries // SLAB_ROWS * slab_stats_bytes()
        return round_up(2 * values + stats + BOOKKEEPING_BYTES, 1024)

    def _dq_width(self, call: Planning) -> int:
        """`FusedDq::kWidth`, which is compiled in every pass."""
        return call.head_dim if self.queries == 2 * GROUP_ROWS else min(call.head_dim, 64)

    def launch(
        self, call: Planning, constants: Constants, schedule: Schedule, **params: Value
    ) -> None:
        tiled = self.score_bytes(call) > 0
        head_used, value_used = hopper.used_dims(call)
        kernel = call.kernel(
            "pipelines/hopper_backward",
            hopper.threads(self.rows),
            self.shared_bytes(call),
            (self.columns, head_used, value_used, self._dq_width(call)),
            **constants,
            kHeadUsed=head_used,
            kValueUsed=value_used,
            kTransposedDq=self.transposes_dq,
            kRowStages=self.row_stages,
            kScoreStages=self.score_stages,
            kValueStages=self.value_stages,
            kScoreTiles=tiled,
        )
        names, head_dim, value_dim = self.operands, call.head_dim, call.value_dim
        call.builder.launch(
            kernel,
            min(schedule.works, call.device.multiprocessors * hopper.resident(self.rows)),
            score_rows=hopper.tma_tensor(call, names["score_rows"], self.rows, head_dim),
            value_rows=hopper.tma_tensor(call, names["value_rows"], self.rows, value_dim),
            score_columns=hopper.tma_tensor(call, names["score_columns"], self.columns, head_dim),
            value_columns=hopper.tma_tensor(call, names["value_columns"], self.columns, value_dim),
            **params,
            schedule=schedule._asdict(),
            scores=hopper.score_tensor(call, self.queries, self.keys) if tiled else None,
            upkeep=_upkeep(call, schedule, params["workspace"]) if self.has_upkeep(call) else None,
        )


def _upkeep(call: Planning, schedule: Schedule, workspace: Any) -> Value:
    """The values of `struct Upkeep`, whose counter follows the schedule's."""
    assert schedule.counter
    return {
        "next_share": Pointer(schedule.counter.buffer, schedule.counter.offset + 4),
        "planes": schedule.planes,
        "plane_slabs": call.examples * call.problem.heads // schedule.planes * workspace["slabs"],
        "shares": schedule.tiles,
        "dq": call.tensor("dq"),
    }


class Passes(tuple[BackwardPass, ...]):
    def work(self, problem: Problem) -> float:
        return sum(
            tile_table.covered(problem, x.rows, x.columns, key_rows=x.key_rows) for x in self
        )


def configs(call: Planning) -> list[Passes] | Refusal:
    listed = tile_table.listed(call, "backward") if call.may_sum_dq else {}
    speeds = {Passes(BackwardPass(*row) for row in rows): x for rows, x in listed.items()}
    if speeds:
        return tile_table.ranked(call.problem, speeds)
    return [usual] if (usual := by_rule(call)) else "no tile of the Hopper backward pass fits"


def by_rule(call: Planning) -> Passes | None:
    """As few passes as keep their accumulators in registers."""
    may_fuse = call.head_dim <= 128 and call.may_sum_dq and call.grain[1] > GROUP_ROWS
    if may_fuse and (fused := _widest(call, "qkv")):
        return Passes([fused])
    # With more than 128 sums, S and dP would be so narrow that two passes are faster.
    together = sum_registers(call, "kv") <= 128 and _widest(call, "kv")
    passes = [_widest(call, each) for each in (("kv", "q") if together else "vkq")]
    return Passes(filter(None, passes)) if all(passes) else None


def _widest(call: Planning, gradients: str) -> BackwardPass | None:
    """The widest tile whose S and dP fit beside the gradients, with the deepest rings that fit."""
    widths: tuple[int, ...] = (128, 64) if gradients == "qkv" else (128, 96, 80, 64, 48, 32)
    budget = FRAGMENT_REGISTERS - sum_registers(call, gradients)
    if call.features.needs_registers:
        widths = tuple(width for width in widths if width <= 64)
        has_mod = len(gradients) == 1 and call.problem.options.score_mod is not None
        scatters = _sums_dbias(call, gradients) and not dbias.own_step(call.builder, call.problem)
        budget -= 16 * (scatters or has_mod or call.features.scales_vary)
    tallest, widest = call.grain[:: 1 if gradients == "q" else -1]
    if call.features.listed or widest == FINE_TILE:  # so that tiles end where blocks do
        widths = tuple(width for width in widths if widest % width == 0)
    fitting = [width for width in widths if column_registers(call, gradients) * width <= budget]
    is_fine = tallest == FINE_TILE and max(call.head_dim, call.value_dim) <= FINE_HEAD_DIM
    heights = (GROUP_ROWS, 128) if is_fine else (128,)
    shapes = ((width, rows) for rows in heights for width in fitting)
    return next((one for shape in shapes for one in rings(call, gradients, *shape)), None)


def rings(call: Planning, gradients: str, columns: int, rows: int = 128) -> Iterator[BackwardPass]:
    """The pass with each depth of rings that fits: with score tiles first, then deepest first."""
    depths = ((2, 3, 3), (2, 2, 2), (1, 2, 2), *[(1, 2, 1)] * (columns <= 64))
    each = (BackwardPass(gradients, rows, columns, *stages) for stages in depths)
    # A fused dQ must hold its keys into the next work.
    holding = (one for one in each if one.row_stages > 1 or not one.fuses_dq)
    fitting = (one for one in holding if one.shared_bytes(call) <= hopper.room(rows))
    yield from sorted(fitting, key=lambda one: not one.score_bytes(call))


def sum_registers(call: Planning, gradients: str) -> int:
    """The registers of a math thread that hold gradients."""
    return summed_columns(call, gradients) // 2


def column_registers(call: Planning, gradients: str) -> float:
    """The registers that each column of a tile takes."""
    if gradients == "v":
        return 1 if call.arithmetic.refines else 0.75
    return 1.5 if _sums_dbias(call, gradients) and call.problem.options.softcap else 1


def _sums_dbias(call: Planning, gradients: str) -> bool:
    return "dbias" in call.views and gradients != "v"


plan = plan_passes
