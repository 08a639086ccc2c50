"""Plans what the gathered kernels need around them (lists/gathering.cuh)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cuflash._attention.planning import lists, spans
from cuflash._attention.planning.call import FINE_HEAD_DIM, FINE_TILE, SLAB_ROWS, Planning
from cuflash._core.plan import WARP_THREADS, Kernel, Refusal, Value, ceil_div, check_count

OUTPUT, DQ, DELTA_ERRORS = range(3)  # the values of `enum Joined`

_NARROWEST_SPAN = 16  # of keys. A part costs as much as hundreds of scores
_WIDEST_SPAN = 4096  # so that no sum is long (common/long_sums.cuh)
_LEAST_PARTS_BYTES = 2**29  # the room for a launch's parts, or twice that of q if that is more
LONG_CHUNK = 1024  # of queries, over which adding to the sums costs little
_CHUNK_BYTES = 12
_JOIN_THREADS, JOIN_COLUMNS = 128, 32


class Join(NamedTuple):
    """What join_parts.cu is to write, from parts of what width, and where."""

    what: int
    width: int
    params: Mapping[str, Value]


def refusal(call: Planning) -> Refusal | None:
    """It depends on no length, so that a sequence's bits do not."""
    problem = call.problem
    if not (problem.size("choices") and problem.keys):
        return "the gathered kernels are for a block mask's indices"
    tile = FINE_TILE if max(call.head_dim, call.value_dim) <= FINE_HEAD_DIM else 2 * FINE_TILE
    if not problem.packed and not any(side % tile for side in problem.block_size):
        return "the gathered kernels are for blocks that do not hold whole tiles"
    return "the gathered kernels are for wider blocks" if span(call) < _NARROWEST_SPAN else None


def span(call: Planning) -> int:
    """How many keys."""
    width = call.problem.block_size[1]
    return next(n for n in range(min(width, _WIDEST_SPAN), 0, -1) if width % n == 0)


class Gathering:
    """Plans a call's lists, and then any launches over them.

    A launch's own `Planning` may be narrower, and `more` has further values for `struct Problem`.
    """

    def __init__(self, call: Planning) -> None:
        self._call, self._lister, problem = call, call.lister, call.problem
        slabs, width = call.slots(problem.queries, SLAB_ROWS), span(call)
        lines = lists.Lines(SLAB_ROWS, width, SLAB_ROWS * slabs, lists_queries=True)
        columns = min(max(call.head_dim, call.value_dim), spans.warp_columns(call))  # of a part
        slab_parts = SLAB_ROWS * self._lister.room(lines)
        fitting = max(_parts_room(call) // (slab_parts * (columns + 2) * call.real_bytes), 1)
        ranges = ceil_div(slabs, fitting)
        range_slabs = ceil_div(slabs, ranges)
        self._together = min(
            call.examples * problem.heads * ranges, fitting // range_slabs
        )  # units
        known = max((problem.options.key_blocks or 0) * problem.block_size[1], 1)
        count, sequences = ceil_div(min(known, problem.keys), width), max(problem.sequences, 1)
        self._key_lines = count * sequences if problem.pool else count + sequences  # lines.cuh
        self._lists = self._lister.of_queries(
            lines._replace(per_plane=ranges * range_slabs * SLAB_ROWS)
        )
        self._ranges, self._inverses = ranges, dict[int, lists.Lists]()
        parts = self._together * range_slabs * slab_parts
        self._parts = {
            "states": call.builder.scratch(2 * call.real_bytes * parts),
            "values": call.builder.scratch(columns * call.real_bytes * parts),
        }
        call.builder.reasons.append(
            f"Each span of {width} keys gathers the queries that chose it, and leaves parts of "
            "their rows to be joined."
        )

    def keep_queries(
        self,
        call: Planning,
        kernel: Kernel,
        rows: int,
        join: Join,
        more: Mapping[str, Value],
        **params: Value,
    ) -> None:
        """Launches a kernel whose blocks keep `rows` queries, and joins their parts."""
        builder, values = call.builder, self._cut(rows, self._ranges)
        constants = {"kJoined": join.what, "kWidth": join.width, "kTileQ": SLAB_ROWS}
        joiner = call.kernel("lists/join_parts", _JOIN_THREADS, 0, (), **constants)
        total = call.examples * call.problem.heads * self._ranges
        problem = {**call.problem_values(), **self._lists.of_queries}
        for first in range(0, total, self._together):
            units = min(self._together, total - first)
            shared: dict[str, Value] = {
                "gathering": values | {"first_unit": first, "unit_step": 1},
                "parts": self._parts,
            }
            own = {"problem": {**problem, **more}, **params}
            builder.launch(kernel, units * values["tickets"], **shared, **own)
            warps = units * values["range_lines"] // SLAB_ROWS * join.width // JOIN_COLUMNS
            blocks = ceil_div(warps, _JOIN_THREADS // WARP_THREADS)
            builder.launch(joiner, blocks, problem=problem, warps=warps, **shared, **join.params)

    def keep_keys(
        self, kernel: Kernel, rows: int, more: Mapping[str, Value], **params: Value
    ) -> None:
        """Launches one whose blocks keep `rows` keys.

        If its sums must repeat, each list is one chunk, whatever the ranges, which depend on the
        batch. And a group's heads take a launch each.
        """
        call, problem = self._call, self._call.problem
        in_order = problem.options.deterministic
        values = self._cut(problem.queries, 1) if in_order else self._cut(LONG_CHUNK, self._ranges)
        launches = problem.group if in_order else 1
        units = call.examples * problem.heads * values["ranges"] // launches
        for first in range(launches):
            call.builder.launch(
                kernel,
                units * values["tickets"] * ceil_div(span(call), rows),
                problem={**call.problem_values(), **self._lists.of_queries, **more},
                gathering=values | {"first_unit": first, "unit_step": launches},
                **params,
            )

    def _cut(self, size: int, ranges: int) -> dict[str, Any]:
        """Cuts the inverted lists into chunks of up to `size`, and gives a `struct Gathering`."""
        if ranges not in self._inverses:
            self._inverses[ranges] = self._lister.inverted(self._lists, self._key_lines, ranges)
        builder, inverse = self._call.builder, self._inverses[ranges]
        range_lines = inverse.lines.per_plane // ranges
        items, most_in_one = range_lines * inverse.room, ceil_div(range_lines, size)
        room = min(self._key_lines + items // size, self._key_lines * most_in_one, items)
        check_count(inverse.planes * room, "chunks of queries")
        chunks: dict[str, Value] = {
            "chunks": builder.scratch(_CHUNK_BYTES * inverse.planes * room),
            "chunk_room": room,
        }
        counts = builder.zeros(4 * inverse.planes)
        self._lister.invert(
            inverse, lists.CUT, self._key_lines, taken=counts, chunk_items=size, **chunks
        )
        return chunks | {
            "items": inverse.inverse["items"],
            "chunk_counts": counts,
            # Page tables have room for far more spans than are in use.
            "tickets": min(room, 2 * ceil_div(items, size)) if self._call.problem.pool else room,
            "ranges": ranges,
            "range_lines": range_lines,
            "room": inverse.room,
            "span": span(self._call),
        }


def _parts_room(call: Planning) -> int:
    rows = call.examples * call.problem.heads * call.problem.queries
    q_bytes = rows * call.head_dim * call.element.bytes
    return max(2 * q_bytes, 0 if call.policy.frugal else _LEAST_PARTS_BYTES)
