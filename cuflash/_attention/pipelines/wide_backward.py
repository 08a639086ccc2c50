"""Plans wide_backward.cu."""

from dataclasses import dataclass

from cuflash._attention.pipelines import hopper
from cuflash._attention.pipelines.hopper import BOOKKEEPING_BYTES, GROUP_ROWS
from cuflash._attention.planning.backward import TiledPass, plan_passes, slab_stats_bytes
from cuflash._attention.planning.call import SLAB_ROWS, Planning, Schedule
from cuflash._core.plan import HOPPER_SHARED_BYTES, Constants, Refusal, Value, round_up

_VISIT_STAGES = 2


@dataclass(frozen=True)
class WidePass(TiledPass):
    summed_stages: int
    other_stages: int

    def widths(self, call: Planning) -> tuple[int, int]:
        """Of the summed array, and of the other."""
        dims = call.head_dim, call.value_dim
        return dims[::-1] if self.gradients == "v" else dims

    def shared_bytes(self, call: Planning) -> int:
        summed, other = self.widths(call)
        values = self.rows * (call.head_dim + (self.gradients != "v") * call.value_dim)
        values += self.columns * (self.summed_stages * summed + self.other_stages * other)
        slabs = (_VISIT_STAGES if self.key_rows else 1) * self.queries // SLAB_ROWS
        terms = 4 * self.rows * self.columns
        return round_up(2 * values + terms + slabs * slab_stats_bytes() + BOOKKEEPING_BYTES, 1024)

    def launch(
        self, call: Planning, constants: Constants, schedule: Schedule, **params: Value
    ) -> None:
        kernel = call.kernel(
            "pipelines/wide_backward",
            hopper.threads(2 * GROUP_ROWS),
            self.shared_bytes(call),
            (self.columns, *filter(None, hopper.halves(self.widths(call)[0]))),
            **constants,
            kSummedStages=self.summed_stages,
            kOtherStages=self.other_stages,
        )
        operands = {
            operand: hopper.tma_tensor(
                call,
                name,
                self.rows if operand.endswith("rows") else self.columns,
                call.head_dim if operand.startswith("score") else call.value_dim,
            )
            for operand, name in self.operands.items()
        }
        schedule = schedule._replace(counter=None)  # a block takes one work
        call.builder.launch(
            kernel, schedule.works, **operands, **params, schedule=schedule._asdict()
        )


def configs(call: Planning) -> list[list[WidePass]] | Refusal:
    if not call.problem.is_wide:
        return "the wide backward pass is for wide heads"
    passes = [_widest(call, gradient) for gradient in "vkq"]
    return [[*filter(None, passes)]] if all(passes) else "no tile of the wide backward pass fits"


def _widest(call: Planning, gradient: str) -> WidePass | None:
    """With the deepest rings that fit. Only plain P leaves registers for 64 columns."""
    is_light = gradient == "v" and not (call.features.needs_registers or call.arithmetic.refines)
    depths = ((2, 2), (2, 1), (1, 1))
    each = (WidePass(gradient, GROUP_ROWS, 64 if is_light else 32, *x) for x in depths)
    return next((one for one in each if one.shared_bytes(call) <= HOPPER_SHARED_BYTES), None)


plan = plan_passes
