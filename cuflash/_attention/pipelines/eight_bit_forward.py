"""Plans eight_bit_forward.cu, and round_keys.cu before it."""

from dataclasses import replace
from typing import NamedTuple

from cuflash._attention.pipelines import hopper
from cuflash._attention.pipelines.hopper import BOOKKEEPING_BYTES
from cuflash._attention.planning.call import Planning
from cuflash._core.plan import HOPPER_SHARED_BYTES, Refusal, Value, round_up

_KEYS, _SUM_CHANNELS = 128, 8  # of a tile: see eight_bits/rounded.cuh
_ROUNDING_THREADS = 256


class Tiles(NamedTuple):
    rows: int
    span: int  # of V's channels, in one product
    stages: int

    def shared_bytes(self, call: Planning) -> int:
        queries = (call.element.bytes + 1) * self.rows * call.head_dim
        return round_up(queries + self.stages * sum(_tile_bytes(call)) + BOOKKEEPING_BYTES, 1024)

    def products(self, call: Planning) -> tuple[tuple[str, int], ...]:
        last = (call.value_dim - 1) % self.span + 1
        widths = [last + _SUM_CHANNELS, *[self.span] * (last < call.value_dim)]
        return ("s8", _KEYS), *(("e4m3", width) for width in widths)


def _tile_bytes(call: Planning) -> tuple[int, int]:
    """Of K, and of V."""
    return _KEYS * call.head_dim, _KEYS * (call.value_dim + _SUM_CHANNELS)


def _is_narrow(call: Planning) -> bool:
    return max(call.head_dim, call.value_dim) <= 128


def configs(call: Planning) -> list[Tiles] | Refusal:
    if call.features.only_band and _is_narrow(call):
        rows, span = 192, 64  # a third warpgroup leaves 160 registers to each
    else:
        rows, span = 128, call.value_dim if call.value_dim <= 128 else call.value_dim // 2
    each = (Tiles(rows, span, stages) for stages in (4, 2))
    return [next(tiles for tiles in each if tiles.shared_bytes(call) <= HOPPER_SHARED_BYTES)]


def plan(call: Planning, tiles: Tiles) -> None:
    call.builder.reasons.append(
        "Q and K are rounded to 8-bit integers, and the weights and V to FP8, as precision='8bit' "
        "asks."
    )
    rounded = _round_keys(call)
    kernel = call.kernel(
        "pipelines/eight_bit_forward",
        hopper.threads(tiles.rows),
        tiles.shared_bytes(call),
        wgmma_widths=(_KEYS,),
        kTileQ=tiles.rows,
        kTileK=_KEYS,
        kQStages=1,
        kKvStages=tiles.stages,
        kSpan=tiles.span,
    )
    problem = call.map_tiles(tiles.rows, _KEYS, key_rows=False)
    schedule = call.schedule(tiles.rows, key_rows=False)
    most = schedule.works if call.policy.frugal else call.device.multiprocessors
    counter = call.builder.zeros(4) if schedule.works > most else None
    call.builder.launch(
        replace(kernel, wgmma_shapes=tiles.products(call)),
        min(schedule.works, most),
        q=hopper.tma_tensor(call, "q", tiles.rows, call.head_dim),
        problem=problem,
        schedule=schedule._replace(counter=counter)._asdict(),
        results=call.tensors("out", "lse", "max"),
        rounded=rounded,
    )


def _round_keys(call: Planning) -> Value:
    """Plans that kernel, and gives the values of `struct Rounded`."""
    slots = call.slots(call.problem.keys, _KEYS)
    count = call.examples * call.problem.kv_heads * slots
    sizes = (*_tile_bytes(call), 8, 4 * call.head_dim)
    names = ("keys", "values", "scales", "centres")
    rounded: dict[str, Value] = {"slots": slots}
    rounded |= {x: call.builder.scratch(count * size) for x, size in zip(names, sizes, strict=True)}
    shared_bytes, together = 4 * call.head_dim + 32, 3 if _is_narrow(call) else 2
    call.builder.launch(
        call.kernel(
            "eight_bits/round_keys", _ROUNDING_THREADS, shared_bytes, kBlocksTogether=together
        ),
        2 * count,
        **call.tensors("k", "v"),
        problem=call.problem_values(),
        rounded=rounded,
    )
    return rounded
