"""Cuts a result whose sums do not fit in a warp's registers into spans of columns.

Each span takes a launch of its own, which computes the scores anew.
"""

from typing import NamedTuple

from cuflash._attention.planning.call import Planning
from cuflash._attention.schema import NARROW_HEAD_DIM
from cuflash._core.formats import HALVES
from cuflash._core.plan import ceil_div, round_up
from cuflash._core.view import View

WIDEST = 128
"""The columns of a result that a warp can sum in float64, or beside a wide head's floats."""


class Span(NamedTuple):
    first: int
    width: int  # a multiple of 32, or 0 for the whole result

    def of(self, view: View) -> View:
        """The part of an array with vector rows that lies in the span."""
        return view.columns(self.first, self.width)


WHOLE = Span(0, 0)


def warp_columns(call: Planning) -> int:
    """The most columns of a result that a warp can sum."""
    is_heavy = call.arithmetic.widens or (call.problem.is_wide and call.element not in HALVES)
    return WIDEST if is_heavy else NARROW_HEAD_DIM


def cut(call: Planning, columns: int) -> list[Span]:
    """As few as will do, and alike in width."""
    if columns <= (widest := warp_columns(call)):
        return [WHOLE]
    width = round_up(ceil_div(columns, ceil_div(columns, widest)), call.problem.column_unit)
    return [Span(first, min(width, columns - first)) for first in range(0, columns, width)]


def of_output(call: Planning) -> list[Planning]:
    """A span of the output is attention to that span of v, so its kernels know nothing of spans."""
    return [call if span == WHOLE else _narrowed(call, span) for span in cut(call, call.value_dim)]


def _narrowed(call: Planning, span: Span) -> Planning:
    problem = call.problem._replace(value_dim=min(span.width, call.problem.value_dim - span.first))
    views = {x: span.of(call.views[x]) for x in ("v", "out", "residual") if x in call.views}
    narrowed = Planning(call.builder, problem, {**call.views, **views})
    narrowed.head_dim, narrowed.value_dim = call.head_dim, span.width  # padded as the whole is
    return narrowed
