"""Plans gathered_backward.cu, for both families."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from cuflash._attention.pipelines.portable import TIGHT_BUDGET
from cuflash._attention.pipelines.steps import Load, Steps, fit_gathered, uses_wgmma
from cuflash._attention.planning import gathering, spans
from cuflash._attention.planning.backward import Pass, plan_passes
from cuflash._attention.planning.call import Planning
from cuflash._attention.planning.gathering import Gathering, Join
from cuflash._attention.planning.sums import Sums
from cuflash._core.plan import Refusal, Value
from cuflash._core.view import Pointer, View

_FEWEST_COLUMNS = 32  # of a tile that is worth its step


@dataclass(frozen=True)
class GatheredPass(Pass):
    steps: Steps
    span: spans.Span = spans.WHOLE
    lists: Gathering | None = None  # these two come with the plan
    sums: Mapping[str, View] | None = None

    def plan(
        self, call: Planning, workspace: Value, counter: Pointer, trained: Mapping[str, Sums]
    ) -> None:
        assert self.lists
        assert self.sums
        constants, more = self.duties(call, trained)
        constants["kGatheredColumns" if self.key_rows else "kGatheredRows"] = True
        constants |= {"kSpanStart": self.span.first, "kSpanWidth": self.span.width}
        # Left alone, the compiler would take the registers of a third block, which gains a fifth.
        is_heavy = (
            call.features.rules > 1 or call.features.needs_registers or call.arithmetic.refines
        )
        is_light = self.steps.wgmma and not (self.key_rows or is_heavy)
        kernel = self.steps.kernel(call, constants | {"kResident": 3 if is_light else 1})
        params = {operand: call.tensor(name) for operand, name in self.operands.items()}
        params["workspace"] = workspace
        if self.key_rows:
            params |= {x: call.tensor(x, self._own(view)) for x, view in self.sums.items()}
            return self.lists.keep_keys(kernel, self.rows, more, **params)
        join = Join(gathering.DELTA_ERRORS, gathering.JOIN_COLUMNS, {"workspace": workspace})
        if self.gradients:
            dq = self._own(call.views["dq"])
            where: dict[str, Value] = {"dq": call.tensor("dq", dq), "dq_columns": dq.shape[-1]}
            join = Join(gathering.DQ, self.span.width or call.head_dim, where)
        self.lists.keep_queries(call, kernel, self.rows, join, more, **params)

    def _own(self, view: View) -> View:
        return view if self.span == spans.WHOLE else self.span.of(view)


def configs(call: Planning) -> list[list[GatheredPass]] | Refusal:
    """dK and dV share a pass if their sums leave room for the narrowest tile's scores."""
    if refusal := gathering.refusal(call):
        return refusal
    widths = {"v": call.value_dim, "k": call.head_dim, "q": call.head_dim}
    both = call.head_dim + call.value_dim
    together = (both + _FEWEST_COLUMNS * 2) * call.real_bytes // 8 <= TIGHT_BUDGET
    passes = []
    for gradients in ("kv", "q") if together and not call.problem.is_wide else "vkq":
        key_rows = gradients != "q"
        for span in spans.cut(call, widths[gradients[0]]):
            sums = span.width or sum(widths[x] for x in gradients)
            kept = call.head_dim, call.value_dim
            load = Load(
                "pipelines/gathered_backward",
                key_rows,
                kept,
                both,
                sums,
                2,
                reads_stats=True,
                gathers=True,
            )
            walk = gathering.LONG_CHUNK if key_rows else gathering.span(call)
            if isinstance(steps := fit_gathered(call, load, walk, uses_wgmma(call)), Refusal):
                return steps
            passes.append(GatheredPass(gradients, steps.rows, steps.columns, steps, span))
    return [passes]


def plan(call: Planning, passes: list[GatheredPass]) -> None:
    lists, sums = Gathering(call), {name: _cleared_sums(call, name) for name in ("dk", "dv")}
    plan_passes(call, [replace(one, lists=lists, sums=sums) for one in passes])
    for name, view in sums.items():
        Sums(view, None).finish(call, name)


def _cleared_sums(call: Planning, name: str) -> View:
    """They lie as the gradient does, which is a new array or scratch."""
    view = call.views[name]
    strides = tuple(stride // view.itemsize * call.real_bytes for stride in view.strides)
    start = call.builder.zeros(view.extent * call.real_bytes)
    return View(start, view.shape, strides, call.real_bytes)
