"""Cuts a result whose float64 sums do not fit in registers into spans of columns.

Each span takes a launch of its own, which computes the scores anew.
"""

from typing import NamedTuple

from cuflash._attention.planning.call import Planning
from cuflash._core.plan import ceil_div, round_up
from cuflash._core.view import View

WIDEST = 128
"""The columns of a result that a warp can sum in float64."""


class Span(NamedTuple):
    first: int
    width: int  # a multiple of 32, or 0 for the whole result

    def of(self, view: View) -> View:
        """The part of an array with vector rows that lies in the span."""
        start = view.start._replace(offset=view.start.offset + self.first * view.itemsize)
        columns = min(self.width, view.shape[-1] - self.first)
        return view._replace(start=start, shape=(*view.shape[:-1], columns))


WHOLE = Span(0, 0)


def cut(call: Planning, columns: int) -> list[Span]:
    """As few as will do, and alike in width."""
    if not call.arithmetic.widens or columns <= WIDEST:
        return [WHOLE]
    width = round_up(ceil_div(columns, ceil_div(columns, WIDEST)), 32)
    return [Span(first, min(width, columns - first)) for first in range(0, columns, width)]


def of_output(call: Planning) -> list[Planning]:
    """A span of the output is attention to that span of v, so its kernels know nothing of spans."""
    return [call if span == WHOLE else _narrowed(call, span) for span in cut(call, call.value_dim)]


def _narrowed(call: Planning, span: Span) -> Planning:
    problem = call.problem._replace(value_dim=min(span.width, call.problem.value_dim - span.first))
    views = {name: span.of(call.views[name]) for name in ("v", "out")}
    return Planning(call.builder, problem, {**call.views, **views})
