"""Plans the sums that atomics gather for an operand's gradient (common/sums.cuh)."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from cuflash._attention.planning.call import Planning
from cuflash._attention.problem import Problem
from cuflash._core.arrays import Shape
from cuflash._core.formats import FORMATS
from cuflash._core.plan import PlanBuilder, Value, ceil_div, check_count
from cuflash._core.view import View

ADD_FLOATS, FIND_PEAKS, ADD_INTEGERS, STORE_TERMS, ADD_SQUARES = range(
    1, 6
)  # the values of `enum SumStep`

_THREADS, _ELEMENTS_EACH = 128, 4
_MOST_COPIES, _COPIED_ELEMENTS = 64, 2**18  # of a small array's sums
_MOST_TERMS = 2**34  # see unit_exponent


class Sums(NamedTuple):
    """Scratch arrays in the shape of a gradient, or of several copies of it."""

    sums: View
    peaks: View | None  # with deterministic=True
    copies: int = 1

    @classmethod
    def cleared(cls, builder: PlanBuilder, problem: Problem, shape: Shape) -> Self:
        def zeros(itemsize: int) -> View:
            start = builder.zeros(math.prod(shape) * itemsize)
            return View.contiguous(start, shape, itemsize)

        if problem.options.deterministic:
            return cls(zeros(8), zeros(4))
        return cls(zeros(problem.arithmetic.real.bytes), None)

    def finish(self, call: Planning, name: str) -> None:
        """Plans sums_finish.cu, which writes the gradient of this name."""
        size, element = call.views[name].extent, FORMATS[call.problem.spec(name).dtype]
        kernel = call.builder.kernel(
            "attention/passes/sums_finish.cu",
            {"Gradient": element.cuda},
            _THREADS,
            real=call.arithmetic.real.cuda,
        )
        call.builder.launch(
            kernel,
            ceil_div(size, _THREADS * _ELEMENTS_EACH),
            sums=self.sums.start,
            peaks=self.peaks and self.peaks.start,
            gradient=call.views[name].start,
            size=size,
            copies=self.copies,
        )


def trained_sums(call: Planning, name: str) -> Sums:
    """For one of `Features.trained`, as `struct Trained` lays them out."""
    problem, total = call.problem, math.prod(call.views[name].shape)
    check_count(total, f"elements of {name}")
    calls = math.prod(problem.batch_shape[: problem.mapped_axes])
    room = (
        1 if problem.options.deterministic else min(_COPIED_ELEMENTS // max(total, 1), _MOST_COPIES)
    )
    copies = 2 ** (max(room, 1).bit_length() - 1)
    sums = Sums.cleared(call.builder, problem, (copies, calls, total // calls))
    return sums._replace(copies=copies)


def trained_values(call: Planning, sums: Mapping[str, Sums]) -> list[Value]:
    """Those of `Problem::trained`."""
    problem, reads = call.problem, call.features.reads
    terms = len(reads) * call.examples * problem.heads * problem.queries * problem.keys
    return [
        {
            "sums": own.start,
            "peaks": peaks and peaks.start,
            **dict(zip(("copies", "calls", "size"), own.shape, strict=True)),
            "headroom": max(1, terms / _MOST_TERMS),
        }
        for own, peaks, _ in (sums[name] for name, _ in reads)
    ]
