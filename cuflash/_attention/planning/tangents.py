"""The values of `struct Direction` (common/tangents.cuh), and the scratch that goes with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from cuflash._attention.planning.backward import slab_stats_bytes
from cuflash._attention.planning.call import SLAB_ROWS, Planning
from cuflash._attention.problem import Problem, refuse_unknown_curve
from cuflash._attention.schema import MOVING, ROWS, directions_in, tangent
from cuflash._core.plan import PlanBuilder, Value, check_count
from cuflash._core.staging import padded_columns
from cuflash._core.view import Pointer, View


def completed(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> dict[str, View]:
    """`views`, with zeros for each missing tangent, and every axis of each tangent spelled out."""
    if "dout" in views or directions_in(views)[1:]:
        refuse_unknown_curve(problem)
    ready, batch = dict(views), problem.batch_shape
    for direction in directions_in(views):
        for name in (x for x in MOVING if x in views):
            own, size = views.get(tangent(name, direction)), views[name].itemsize
            if name in "qkv":
                if own is None:
                    columns = padded_columns(views[name].shape[-1], size)
                    row = View.contiguous(builder.zeros(columns * size), (columns,), size)
                    ready[tangent(name, direction)] = row.broadcast(
                        (*views[name].shape[:-1], columns)
                    )
            else:
                own = own or View.contiguous(builder.zeros(size), (), size)
                own = own.broadcast((*batch, *map(problem.size, ROWS[name].core)))
                ready[tangent(name, direction)] = own._replace(strides=tuple(own.steps))
    return ready


class Notes(NamedTuple):
    """Where jvp.cu leaves each query's statistics for later launches, and their tangents."""

    workspace: Mapping[str, Any] = {}
    moved: Mapping[str, Pointer] = {}  # by direction

    @classmethod
    def of(cls, call: Planning, tallest: int) -> Self:
        """For launches whose tiles of queries divide `tallest`."""
        builder, gap = call.builder, tallest // SLAB_ROWS
        slabs = call.slots(call.problem.queries, SLAB_ROWS, gap)
        total = call.examples * call.problem.heads * slabs
        check_count(total, "slabs of 16 queries")
        size = total * slab_stats_bytes(call.real_bytes)
        dsinks = builder.zeros(total * call.real_bytes) if "dsinks" in call.views else None
        workspace = {"stats": builder.scratch(size), "dsinks": dsinks, "slabs": slabs, "gap": gap}
        return cls(workspace, {x: builder.scratch(size) for x in directions_in(call.views)})

    def direction(self, call: Planning, direction: str) -> Value:
        given = (name for name in MOVING if name in call.views)
        values = {
            x: (call.tensor if x in "qkv" else call.features.array)(tangent(x, direction))
            for x in given
        }
        return {**values, "stats": self.moved.get(direction)}
