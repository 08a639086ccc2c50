"""Plans split-KV: how the keys are cut into pieces, and the kernel that merges their results."""

from dataclasses import replace
from typing import NamedTuple

from cuflash._attention.planning.call import SLAB_ROWS, Planning
from cuflash._attention.problem import Problem, visible_pairs
from cuflash._core.plan import WARP_THREADS, Constants, Value, ceil_div, round_up

# Balanced pieces round up to more than two for each multiprocessor, and all should start at once.
BALANCED_BLOCKS_TOGETHER = 3

_MOST_PIECES = 128
_LEAST_PREFILL_KEYS = 1024  # in a piece; fewer would not pay for writing and merging its parts
_LEAST_DECODE_KEYS = 256
_FIXED_KEYS, _MOST_FIXED_PIECES = 2048, 32  # under deterministic=True; kSegmentKeys too
_SEGMENT_WAVES, _SEGMENT_BYTES = 4, 2**28  # of blocks and of scratch, past which none is a piece
_BALANCED_WAVES = 2  # blocks for each multiprocessor, where the pieces are unequal
_CROWDED_WAVES = 4  # the same in a crowded batch, whose last pieces should be short
_FULL_ENOUGH = 0.8  # the share of the multiprocessors' time that equal pieces must use
_BALANCE_THREADS = 1024
_COMBINE_THREADS = 128
_COMBINE_COLUMNS = 32
_COMBINE_WARPS_TOGETHER = 8  # on a multiprocessor, with registers to spare


class _Units(NamedTuple):
    """The queries whose keys are cut alike (see split.cuh)."""

    per_example: int
    heads: int
    rows: int  # of each head, at most
    constants: Constants  # that tell the kernels so


class Split(NamedTuple):
    units: _Units
    most: int  # pieces of one unit
    slots: int  # of the whole batch
    cut: int  # the most units that have several pieces
    values: dict[str, Value]  # of `struct Split`
    results: dict[str, Value]  # of `struct Results`


def part_bytes(call: Planning, columns: int) -> int:
    """The size of a thread's `struct Part`."""
    return (4 + columns // 2) * call.real_bytes


def prefill_pieces(call: Planning, tile_rows: int, blocks_together: int = 1) -> int:
    """Into how many to cut each work's keys, where the longest would leave multiprocessors idle."""
    problem = call.problem
    if problem.packed or problem.options.deterministic or call.policy.frugal:
        return 1
    if call.features.listed:  # whose walks are short
        return 1
    longest = _keys_in_sight(problem, tile_rows)
    walked = visible_pairs(problem) * ceil_div(problem.queries, tile_rows) // problem.queries
    excess = longest * call.device.multiprocessors // max(walked, 1)  # over a fair share
    return min(excess * blocks_together, longest // _LEAST_PREFILL_KEYS) if excess > 1 else 1


def for_prefill(call: Planning, pieces: int) -> Split:
    """Cuts every work alike."""
    units = _Units(1, call.problem.heads, call.problem.queries, {"kTileQ": SLAB_ROWS})
    return _evenly(call, units, pieces)


def for_decoding(
    call: Planning,
    tile_rows: int,
    blocks_together: int,
    waves: float | None = None,
    cluster: int = 1,
) -> Split:
    """Cuts the keys of each tile of rows so that the batch fills the GPU, in `waves` if uneven.

    A `cluster` of blocks shares each piece.
    """
    problem = call.problem
    rows = problem.group * problem.queries  # of a key head
    constants: Constants = {"kPacksHeads": True, "kTileQ": tile_rows}
    units = _Units(call.slots(rows, tile_rows), problem.kv_heads, min(rows, tile_rows), constants)
    keys = _keys_in_sight(problem, problem.queries)
    multiprocessors = call.device.multiprocessors // cluster
    if by_segments(problem):
        return _by_segments(call, units._replace(constants=constants | {"kBySegments": True}), keys)
    if problem.options.deterministic:
        pieces = min(ceil_div(keys, _FIXED_KEYS), _MOST_FIXED_PIECES)
        call.builder.reasons.append(
            "How an example's keys are split depends only on its own length."
        )
        return _evenly(call, units, pieces, _FIXED_KEYS)
    if call.policy.frugal:
        return _evenly(call, units, 1)
    if call.features.listed:  # then the lists tell the work, and not the lengths
        keys = min(keys, problem.size("choices") * problem.block_size[1] * problem.queries)
    most = min(ceil_div(keys, _LEAST_DECODE_KEYS), _MOST_PIECES)
    waves = waves or (_CROWDED_WAVES if is_crowded(call) else _BALANCED_WAVES)
    target = int(waves * (multiprocessors // problem.kv_heads))
    if lengths_differ(call) and min(target, most) > 1 and not call.features.listed:
        return _balanced(call, units, most, target)
    tiles = ceil_div(rows, tile_rows)
    if call.features.listed:  # which is not balanced, so each packed sequence counts here
        tiles = max(tiles, problem.sequences)
    blocks = call.examples * problem.kv_heads * tiles
    pieces = max(1, multiprocessors * blocks_together // blocks)
    while blocks * pieces < _FULL_ENOUGH * round_up(blocks * pieces, multiprocessors):
        pieces += 1
    return _evenly(call, units, min(pieces, most), _LEAST_DECODE_KEYS)


def by_segments(problem: Problem) -> bool:
    """Whether a token's bits must not depend on how its sequence is cut into calls."""
    return problem.options.deterministic and problem.pool is not None


def lengths_differ(call: Planning) -> bool:
    """Whether they may, among the batch's sequences. Only the device knows."""
    return call.problem.has("kv_lengths") and _sequences(call) > 1


def is_crowded(call: Planning) -> bool:
    """Whether there are more key heads in the batch than blocks that can start at once."""
    room = BALANCED_BLOCKS_TOGETHER * call.device.multiprocessors
    return _sequences(call) * call.problem.kv_heads > room


def _sequences(call: Planning) -> int:
    return call.examples * max(call.problem.sequences, 1)


def combine(call: Planning, split: Split) -> None:
    """Plans combine.cu, if any unit can have several pieces."""
    if not split.cut:
        return
    slabs = ceil_div(split.units.rows, SLAB_ROWS)
    blocks = strips = split.cut * split.units.heads * slabs * call.value_dim // _COMBINE_COLUMNS
    threads = WARP_THREADS if by_segments(call.problem) else _COMBINE_THREADS  # one goes in order
    # A wide head has many strips of few parts, and each wave of blocks waits on a chain of loads.
    room = _COMBINE_WARPS_TOGETHER * call.device.multiprocessors
    if call.problem.is_wide and not call.problem.options.deterministic and 2 * strips > room:
        blocks, threads = min(strips, room), WARP_THREADS
    shared_bytes = threads * part_bytes(call, _COMBINE_COLUMNS)
    kernel = call.kernel("passes/combine", threads, shared_bytes, (), **split.units.constants)
    call.builder.launch(
        replace(kernel, starts_early=True),
        blocks,
        problem=call.problem_values(),
        split=split.values,
        slabs=slabs,
        strips=strips,
        results=split.results,
    )


def _keys_in_sight(problem: Problem, queries: int) -> int:
    """The most keys that so many consecutive queries can see between them."""
    (left, right), (lower, upper) = problem.reach, problem.band
    width = upper - lower if left is None or right is None else left + right
    return min(width + queries, problem.keys)


def _evenly(
    call: Planning, units: _Units, pieces: int, piece_keys: int = 0, limit: int = _MOST_PIECES
) -> Split:
    most, count = max(1, min(pieces, limit)), call.examples * units.per_example
    if most > 1:
        call.builder.reasons.append(
            f"The keys are split into up to {most} pieces, to keep every multiprocessor busy."
        )
    cut = count if most > 1 else 0
    values: dict[str, Value] = {
        "units_per_example": units.per_example,
        "most": most,
        "piece_keys": piece_keys,
    }
    return Split(units, most, count * most, cut, values, _results(call, units, cut * most))


def _by_segments(call: Planning, units: _Units, keys: int) -> Split:
    """The bits are the same either way, so this splits only where that is quick and small."""
    call.builder.reasons.append(
        f"Keys are summed in segments of {_FIXED_KEYS}, at fixed positions."
    )
    most = min(ceil_div(keys, _FIXED_KEYS) + 1, ceil_div(call.problem.keys, _FIXED_KEYS))
    count = call.examples * units.per_example
    size = count * most * units.heads * units.rows * (call.value_dim + 2) * call.real_bytes
    is_full = count * units.heads >= _SEGMENT_WAVES * call.device.multiprocessors
    whole = is_full or size > _SEGMENT_BYTES or call.policy.frugal
    return _evenly(call, units, 1 if whole else most, limit=most)


def _balanced(call: Planning, units: _Units, most: int, target: int) -> Split:
    builder, count = call.builder, call.examples * units.per_example
    builder.reasons.append(
        f"The GPU reads kv_lengths and splits the batch's keys into about {target} even pieces."
    )
    values: dict[str, Value] = {
        "pieces": builder.scratch(8 * count),
        "owners": builder.scratch(4 * (count + target)),
        "cut": builder.scratch(4 * target),
        "units_per_example": units.per_example,
        "most": most,
        "piece_keys": _LEAST_DECODE_KEYS,
    }
    kernel = call.kernel("passes/balance", _BALANCE_THREADS, 16, (), **units.constants)
    builder.launch(
        replace(kernel, starts_early=True),
        1,
        problem=call.problem_values(),
        split=values,
        units=count,
        target=target,
    )
    # A unit of several pieces has more than one piece's keys, and rounds up by less than one.
    cut = min(count, target)
    results = _results(call, units, min(cut + target, count * most))
    return Split(units, most, count + target, cut, values, results)


def _results(call: Planning, units: _Units, slots: int) -> dict[str, Value]:
    results = call.tensors("out", "lse", "max", "stats", "residual")
    if rows := slots * units.heads * units.rows:
        scratch = call.builder.scratch
        results["partials"] = {
            "states": scratch(2 * call.real_bytes * rows),
            "values": scratch(call.real_bytes * call.value_dim * rows),
        }
    return results
