"""What both families' backward passes share: the workspace, and the kernels before and after."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cuflash._attention.planning import dbias, groups
from cuflash._attention.planning.call import SLAB_ROWS, Planning, Schedule
from cuflash._attention.planning.spans import WHOLE, Span
from cuflash._attention.planning.sums import (
    ADD_FLOATS,
    ADD_INTEGERS,
    FIND_PEAKS,
    Sums,
    trained_sums,
    trained_values,
)
from cuflash._attention.schema import ROWS
from cuflash._core.plan import Constants, Kernel, Value, ceil_div, check_count
from cuflash._core.view import Pointer

_THREADS = 128
_PROGRESS_BYTES = 12  # of `struct Progress`
_OPERANDS = ("score_rows", "value_rows", "score_columns", "value_columns")  # see pass.cuh


@dataclass(frozen=True)
class Pass(ABC):
    """One launch of a family's backward kernel, which keeps `rows` and streams `columns`."""

    gradients: str  # some of "q", "k" and "v", or none to refine delta
    rows: int
    columns: int

    @property
    def span(self) -> Span:
        """The columns that it finds of its gradient, if it has only one."""
        return WHOLE

    @property
    def key_rows(self) -> bool:
        return self.gradients not in ("q", "")

    @property
    def fuses_dq(self) -> bool:
        return self.key_rows and "q" in self.gradients

    @property
    def transposes_dq(self) -> bool:
        return False

    def has_upkeep(self, call: Planning) -> bool:
        """Whether its kernel clears dQ's sums, and rounds most of them (see upkeep.cuh)."""
        return False

    @property
    def queries(self) -> int:
        return self.columns if self.key_rows else self.rows

    @property
    def keys(self) -> int:
        return self.rows if self.key_rows else self.columns

    @property
    def operands(self) -> dict[str, str]:
        """The array behind each operand of the kernel."""
        keys, queries = ("k", "v"), ("q", "dout")
        names = (*keys, *queries) if self.key_rows else (*queries, *keys)
        return dict(zip(_OPERANDS, names, strict=True))

    def duties(
        self, call: Planning, trained: Mapping[str, Sums]
    ) -> tuple[Constants, dict[str, Value]]:
        """What its kernel is to sum: the constants, and more values for `struct Problem`."""
        step = _sum_step(call, self)
        constants: Constants = {
            "kDq": "q" in self.gradients,
            "kDk": "k" in self.gradients,
            "kDv": "v" in self.gradients,
            "kBiasGradient": dbias.step(call, step),
        }
        if not (step and call.features.reads):
            return constants, {}
        constants |= {"kTraining": step, "kReads": len(call.features.reads)}
        return constants, {"trained": trained_values(call, trained)}

    @abstractmethod
    def plan(
        self, call: Planning, workspace: Value, counter: Pointer, trained: Mapping[str, Sums]
    ) -> None:
        """`counter` is a cleared word."""


@dataclass(frozen=True)
class TiledPass(Pass):
    """One whose works are tiles of consecutive rows, taken from a `Schedule`."""

    def plan(
        self, call: Planning, workspace: Value, counter: Pointer, trained: Mapping[str, Sums]
    ) -> None:
        may_split = self.key_rows and groups.can_split(call)
        split_group = may_split and groups.split_pays(call, self.rows)
        _plan_pass(call, self, workspace, counter, trained, split_group)
        if may_split:
            call.add_spares(_plan_pass, self, workspace, counter, trained, not split_group)

    @abstractmethod
    def launch(
        self, call: Planning, constants: Constants, schedule: Schedule, **params: Value
    ) -> None:
        """Plans the kernel, given what is the same in both families."""


def summed_columns(call: Planning, gradients: str) -> int:
    """Of the gradients that a pass keeps in registers."""
    return (gradients != "v") * call.head_dim + ("v" in gradients) * call.value_dim


def slab_stats_bytes(real_size: int = 4) -> int:
    return 3 * SLAB_ROWS * real_size


def plan_passes(call: Planning, passes: Sequence[Pass]) -> None:
    """Plans backward_prepare.cu, each pass, and the kernels that finish sums."""
    builder, problem = call.builder, call.problem
    gap = max(p.queries for p in passes) // SLAB_ROWS
    slabs = max(call.slots(problem.queries, SLAB_ROWS, p.queries // SLAB_ROWS) for p in passes)
    total = call.examples * problem.heads * slabs
    check_count(total, "slabs of 16 queries")
    sums_dq = any(p.fuses_dq for p in passes)
    upkeep = any(p.has_upkeep(call) for p in passes)
    workspace: dict[str, Value] = {
        "stats": builder.scratch(total * slab_stats_bytes(call.real_bytes)),
        "dq_sums": builder.scratch(total * SLAB_ROWS * call.head_dim * 4) if sums_dq else None,
        "dsinks": builder.scratch(total * call.real_bytes) if "dsinks" in call.views else None,
        "progress": builder.scratch(total * _PROGRESS_BYTES) if upkeep else None,
        "slabs": slabs,
        "gap": gap,
    }
    counters = builder.scratch(4 * (len(passes) + upkeep))  # backward_prepare.cu clears them
    trained = {name: trained_sums(call, name) for name in call.features.trained}

    def launch_by_slab(kernel: Kernel, **params: Value) -> None:
        params |= {"problem": call.problem_values(), "workspace": workspace}
        builder.launch(kernel, ceil_div(total, _THREADS // 32), examples=call.examples, **params)

    def prepare(*arrays: str, refines: bool = False) -> None:
        flags = {"kHasResidual": "residual" in call.views, "kRefines": refines}
        launch_by_slab(
            call.kernel("passes/backward_prepare", _THREADS, 0, (), **flags),
            **call.tensors("out", "residual", "stats", "dout", *arrays),
            counters=counters,
            counter_count=len(passes) + upkeep,
        )

    if call.arithmetic.refines:  # its last pass is for dQ alone
        prepare()
        replace(passes[-1], gradients="").plan(call, workspace, counters, trained)
    prepare("dlse", refines=call.arithmetic.refines)
    for index, one in enumerate(passes):
        one.plan(call, workspace, Pointer(counters.buffer, counters.offset + 4 * index), trained)
    if sums_dq:
        flags = {"kVectorSums": call.vector_sums, "kTransposedDq": passes[-1].transposes_dq}
        kernel = call.kernel("passes/backward_finish", _THREADS, 0, (), **flags)
        launch_by_slab(kernel, dq=call.tensor("dq"))
    if "dbias" in call.views:
        dbias.finish(call)
    for name, sums in trained.items():
        sums.finish(call, name)
    if "dsinks" in call.views:
        finish_sinks(call, workspace["dsinks"], slabs)


def _plan_pass(
    call: Planning,
    one: TiledPass,
    workspace: Value,
    counter: Pointer,
    trained: Mapping[str, Sums],
    split_group: bool,
) -> None:
    """If the pass splits its groups, sums in scratch stand in for dk and dv."""
    wanted = (name for name in ("dk", "dv") if split_group and ROWS[name].name in one.gradients)
    sums = {name: groups.cleared_sums(call, name) for name in wanted}
    if sums:
        call.builder.reasons.append(
            f"Each query head has works of its own, and atomics sum {' and '.join(sums)}."
        )
    constants, values = one.duties(call, trained)
    constants |= {
        "kTileQ": one.queries,
        "kTileK": one.keys,
        "kSplitGroup": bool(sums),
        "kVectorSums": call.vector_sums,
        **(call.features.long_sums(key_rows=one.key_rows) if one.gradients else {}),
    }

    def target(name: str) -> Value:
        view = sums.get(name) if one.span == WHOLE else one.span.of(call.views[name])
        return call.tensor(name, view)

    params = {
        "problem": call.map_tiles(one.rows, one.columns, key_rows=one.key_rows) | values,
        "workspace": workspace,
        "score_gradient": target("dk" if one.key_rows else "dq"),
        "dv": target("dv"),
    }
    schedule = call.schedule(
        one.rows, key_rows=one.key_rows, sums_dq=one.fuses_dq, split_group=bool(sums)
    )
    one.launch(call, constants, schedule._replace(counter=counter), **params)
    for name, view in sums.items():
        groups.finish(call, name, view)


def _sum_step(call: Planning, one: Pass) -> int:
    """The pass for dK sums the operands' gradients, or prepares the later pass for dQ to do so.

    Every span finds the same dS, so only the first counts.
    """
    if one.span.first:
        return 0
    if not call.problem.options.deterministic:
        return ADD_FLOATS if "k" in one.gradients else 0
    return FIND_PEAKS if "k" in one.gradients else ADD_INTEGERS if one.gradients == "q" else 0


def finish_sinks(call: Planning, shares: Value, slabs: int) -> None:
    dsinks = call.views["dsinks"]
    calls = math.prod(dsinks.shape[:-1])
    call.builder.launch(
        call.kernel("passes/sinks_finish", 1024, 32 * call.real_bytes),
        calls * call.problem.heads,
        shares=shares,
        dsinks=dsinks.start,
        examples=call.examples // calls,
        heads=call.problem.heads,
        slabs=slabs,
    )
