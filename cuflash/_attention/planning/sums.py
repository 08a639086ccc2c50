"""Plans the sums that atomics gather for an operand's gradient (common/sums.cuh)."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from cuflash._attention.planning.call import Planning
from cuflash._attention.problem import Problem
from cuflash._core.formats import FORMATS
from cuflash._core.plan import PlanBuilder, ceil_div
from cuflash._core.view import View

ADD_FLOATS, FIND_PEAKS, ADD_INTEGERS = 1, 2, 3  # the values of `enum SumStep`

_THREADS = 128


class Sums(NamedTuple):
    """Scratch arrays in the shape of a gradient."""

    sums: View
    peaks: View | None  # with deterministic=True

    @classmethod
    def cleared(cls, builder: PlanBuilder, problem: Problem, gradient: View) -> Self:
        def zeros(itemsize: int) -> View:
            start = builder.zeros(math.prod(gradient.shape) * itemsize)
            return View.contiguous(start, gradient.shape, itemsize)

        if problem.options.deterministic:
            return cls(zeros(8), zeros(4))
        return cls(zeros(problem.arithmetic.real.bytes), None)

    def finish(self, call: Planning, name: str) -> None:
        """Plans sums_finish.cu, which writes the gradient of this name."""
        size, element = math.prod(call.views[name].shape), FORMATS[call.problem.spec(name).dtype]
        kernel = call.builder.kernel(
            "attention/passes/sums_finish.cu",
            {"Gradient": element.cuda},
            _THREADS,
            real=call.arithmetic.real.cuda,
        )
        call.builder.launch(
            kernel,
            ceil_div(size, _THREADS),
            sums=self.sums.start,
            peaks=self.peaks and self.peaks.start,
            gradient=call.views[name].start,
            size=size,
        )


def bias_sums(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> dict[str, View]:
    """Those of dbias, if it is wanted, as operands: they broadcast as the bias does."""
    if "dbias" not in views:
        return {}
    found = Sums.cleared(builder, problem, views["dbias"])._asdict()
    return {f"dbias_{name}": view for name, view in found.items() if view}
