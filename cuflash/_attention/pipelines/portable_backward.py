"""Plans portable_backward.cu."""

from dataclasses import dataclass

from cuflash._attention.pipelines.portable import (
    BLACKWELL,
    SMALL_SHAPES,
    TILE_ALIGNMENT,
    choose,
    kept_bytes,
    register_budget,
    tile_constants,
)
from cuflash._attention.planning import spans
from cuflash._attention.planning.backward import (
    TiledPass,
    plan_passes,
    slab_stats_bytes,
    summed_columns,
)
from cuflash._attention.planning.call import SLAB_ROWS, Planning, Schedule
from cuflash._core.formats import HALVES
from cuflash._core.plan import WARP_THREADS, Constants, Refusal, Value, round_up

_SHAPES = ((128, 64, 4), (128, 32, 4), (128, 64, 8), (64, 64, 4), (128, 32, 8))


@dataclass(frozen=True)
class BackwardPass(TiledPass):
    warps: int
    stages: int
    span: spans.Span = spans.WHOLE

    def registers(self, call: Planning) -> int:
        """A thread's share of the gradients, S and dP, with the same room for split floats."""
        kept = self.span.width or summed_columns(call, self.gradients)
        width = kept + self.columns * (3 if call.arithmetic.splits_floats else 2)
        return self.rows * width * call.real_bytes // 4 // (self.warps * WARP_THREADS)

    def shared_bytes(self, call: Planning) -> int:
        widths = (call.head_dim, call.value_dim)[: 1 + (self.gradients != "v")]
        column = call.head_dim + call.value_dim + self.fuses_dq * self.rows
        streamed = self.stages * self.columns * column * call.element.bytes
        slabs = (self.stages if self.key_rows else 1) * self.queries // SLAB_ROWS
        stats = slabs * slab_stats_bytes(call.real_bytes)
        return kept_bytes(call, self.rows, *widths) + streamed + round_up(stats, TILE_ALIGNMENT)

    def launch(
        self, call: Planning, constants: Constants, schedule: Schedule, **params: Value
    ) -> None:
        kernel = call.kernel(
            "pipelines/portable_backward",
            threads=self.warps * WARP_THREADS,
            shared_bytes=self.shared_bytes(call),
            wgmma_widths=(),
            **tile_constants(call),
            **constants,
            kStages=self.stages,
            kSpanStart=self.span.first,
            kSpanWidth=self.span.width,
        )
        operands = {operand: call.tensor(name) for operand, name in self.operands.items()}
        schedule = schedule._replace(counter=None)  # a block takes one work
        call.builder.launch(
            kernel, schedule.works, **operands, **params, schedule=schedule._asdict()
        )


def configs(call: Planning) -> list[list[BackwardPass]] | Refusal:
    """As few passes as keep their accumulators in registers."""
    shapes = (*_SHAPES, *SMALL_SHAPES) if call.element in HALVES else SMALL_SHAPES
    narrowest = BackwardPass("kv", 64, 64 // call.element.bytes, warps=4, stages=1)
    together = narrowest.registers(call) <= register_budget(call) and not call.problem.is_wide
    groups = ["kv"] if together else ["v", "k"]
    has_widest_floats = call.arithmetic.splits_floats and call.head_dim > 192
    if not call.may_sum_dq or (has_widest_floats and call.device.arch >= BLACKWELL):
        groups.append("q")
    else:
        groups[-1] = "q" + groups[-1]
    passes = []
    for gradients in groups:
        for span in spans.cut(call, call.value_dim if gradients == "v" else call.head_dim):
            each = (BackwardPass(gradients, *x, stages, span) for x in shapes for stages in (2, 1))
            each = (x for x in each if x.queries <= call.grain[0] and x.keys <= call.grain[1])
            if (chosen := choose(call, each, register_budget(call))) is None:
                return "no tile of the portable backward pass fits in shared memory"
            passes.append(chosen)
    return [passes]


plan = plan_passes
