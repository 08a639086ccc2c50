"""Plans what the gathered kernels need around them (lists/gathering.cuh)."""

from collections.abc import Mapping
from typing import NamedTuple

from cuflash._attention.planning import lists
from cuflash._attention.planning.call import FINE_TILE, SLAB_ROWS, Planning
from cuflash._attention.schema import NARROW_HEAD_DIM
from cuflash._core.plan import WARP_THREADS, Kernel, Refusal, Value, ceil_div, check_count

OUTPUT, DQ, DELTA_ERRORS = range(3)  # the values of `enum Joined`

_NARROWEST_SPAN = 16  # of keys. A part costs as much as hundreds of scores
_WIDEST_SPAN = 4096  # so that no sum is long (common/long_sums.cuh)
_LEAST_PARTS_BYTES = 2**29  # the room for a launch's parts, or twice that of q if that is more
LONG_CHUNK = 1024  # of queries, over which adding to the sums costs little
_CHUNK_BYTES = 12
_JOIN_THREADS, _JOIN_COLUMNS = 128, 32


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
    if not problem.packed and not any(side % FINE_TILE for side in problem.block_size):
        return "the gathered kernels are for blocks that do not hold whole tiles"
    return "the gathered kernels are for wider blocks" if span(call) < _NARROWEST_SPAN else None


def span(call: Planning) -> int:
    """How many keys."""
    width = call.problem.block_size[1]
    return next(n for n in range(min(width, _WIDEST_SPAN), 0, -1) if width % n == 0)


class Gathering:
    """Plans a call's lists, and then any launches over them."""

    def __init__(self, call: Planning) -> None:
        self._call, self._lister, problem = call, call.lister, call.problem
        slabs, width = call.slots(problem.queries, SLAB_ROWS), span(call)
        lines = lists.Lines(SLAB_ROWS, width, SLAB_ROWS * slabs, lists_queries=True)
        self._part_columns = min(max(call.head_dim, call.value_dim), NARROW_HEAD_DIM)
        slab_bytes = (
            SLAB_ROWS * self._lister.room(lines) * (self._part_columns + 2) * call.real_bytes
        )
        q_bytes = (
            call.examples * problem.heads * problem.queries * call.head_dim * call.element.bytes
        )
        fitting = max(max(_LEAST_PARTS_BYTES, 2 * q_bytes) // slab_bytes, 1)  # slabs
        self._ranges = ceil_div(slabs, fitting)
        self._range_lines = SLAB_ROWS * ceil_div(slabs, self._ranges)
        self._units = call.examples * problem.heads * self._ranges
        self._together = min(self._units, fitting * SLAB_ROWS // self._range_lines)
        spans, sequences = ceil_div(problem.keys, width), max(problem.sequences, 1)
        self._key_lines = spans * sequences if problem.pool else spans + sequences  # lines.cuh
        of_queries = self._lister.of_queries(
            lines._replace(per_plane=self._ranges * self._range_lines)
        )
        self._lists = self._lister.inverted(of_queries, self._key_lines, self._ranges)
        self._problem = call.problem_values() | of_queries.of_queries
        parts = self._together * self._range_lines * of_queries.room
        self._parts = {
            "states": call.builder.scratch(2 * call.real_bytes * parts),
            "values": call.builder.scratch(self._part_columns * call.real_bytes * parts),
        }
        call.builder.reasons.append(
            f"Each span of {width} keys gathers the queries that chose it, and leaves parts of "
            "their rows to be joined."
        )

    def keep_queries(
        self, kernel: Kernel, rows: int, join: Join, more: Mapping[str, Value], **params: Value
    ) -> None:
        """Launches a kernel whose blocks keep `rows` queries. `more` is for `struct Problem`."""
        builder, (chunk_room, values) = self._call.builder, self._cut(rows)
        joiner = self._call.kernel(
            "lists/join_parts",
            _JOIN_THREADS,
            kJoined=join.what,
            kWidth=join.width,
            kTileQ=SLAB_ROWS,
        )
        for first in range(0, self._units, self._together):
            units = min(self._together, self._units - first)
            shared: dict[str, Value] = {
                "problem": {**self._problem, **more},
                "gathering": values | {"first_unit": first, "unit_step": 1},
                "parts": self._parts,
            }
            builder.launch(kernel, units * chunk_room, **shared, **params)
            warps = units * self._range_lines // SLAB_ROWS * join.width // _JOIN_COLUMNS
            blocks = ceil_div(warps, _JOIN_THREADS // WARP_THREADS)
            builder.launch(joiner, blocks, warps=warps, **shared, **join.params)

    def keep_keys(
        self, kernel: Kernel, rows: int, more: Mapping[str, Value], **params: Value
    ) -> None:
        """The same for `rows` keys. For sums that repeat, one block of a launch adds to each."""
        problem = self._call.problem
        in_order = problem.options.deterministic
        chunk_room, values = self._cut(self._range_lines if in_order else LONG_CHUNK)
        launches = problem.group * self._ranges if in_order else 1
        for first in range(launches):
            self._call.builder.launch(
                kernel,
                self._units // launches * chunk_room * ceil_div(span(self._call), rows),
                problem={**self._problem, **more},
                gathering=values | {"first_unit": first, "unit_step": launches},
                **params,
            )

    def _cut(self, size: int) -> tuple[int, dict[str, Value]]:
        """Into chunks of up to `size`. Gives a plane's room for them, and a `struct Gathering`."""
        builder, planes = self._call.builder, self._lists.planes
        items = self._range_lines * self._lists.room
        most_in_one = ceil_div(self._range_lines, size)  # for no list has a query twice
        room = min(self._key_lines + items // size, self._key_lines * most_in_one, items)
        check_count(planes * room, "chunks of queries")
        chunks, counts = builder.scratch(_CHUNK_BYTES * planes * room), builder.zeros(4 * planes)
        more: dict[str, Value] = {"chunks": chunks, "chunk_room": room}
        self._lister.invert(
            self._lists, lists.CUT, self._key_lines, taken=counts, chunk_items=size, **more
        )
        return room, more | {
            "items": self._lists.inverse["items"],
            "chunk_counts": counts,
            "ranges": self._ranges,
            "range_lines": self._range_lines,
            "room": self._lists.room,
            "span": span(self._call),
        }
