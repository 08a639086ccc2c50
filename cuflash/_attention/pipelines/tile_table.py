"""Chooses the Hopper kernels' tiles from measured speeds, which `make tune` writes.

For some head dims, tile_table.json lists a few choices of tiles, each with its speed on the scores
that it computes, wasted ones included. A call takes the choice that should finish first at its own
lengths. Other head dims, calls with features or high precision, and backward passes that do not sum
dQ by atomics go by rule.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, TypeAlias

from cuflash._attention.pipelines import hopper_tiles
from cuflash._attention.pipelines.hopper_tiles import BackwardPass, ForwardTiles, Passes
from cuflash._attention.planning.call import Call
from cuflash._attention.problem import Problem, visible_pairs
from cuflash._core.plan import round_up

VERSION = 1
FILE = "tile_table.json"

Choice: TypeAlias = ForwardTiles | Passes
Table: TypeAlias = Mapping[str, Mapping[Any, float]]  # `entry` -> choice -> speed

_COLUMNS_PER_WORK = 128  # what starting and ending a work costs
_NARROWEST = 64  # what fits these head dims fits narrower ones


def forward(call: Call) -> list[ForwardTiles]:
    """The tiles that suit the call, the best for its lengths first."""
    usual, listed = hopper_tiles.forward_by_rule(call), _listed(call, "forward")
    if call.problem.options.deterministic:  # the width orders the sums, so it must not vary
        listed = [tiles for tiles in listed if tiles.columns == usual.columns]
    return listed or [usual]


def backward(call: Call) -> list[Passes]:
    listed = call.may_sum_dq and _listed(call, "backward")
    return listed or [hopper_tiles.backward_by_rule(call)]


def _listed(call: Call, direction: str) -> list[Any]:
    if call.arithmetic.refines or not call.features.is_plain:
        return []
    table = parse(call.builder.policy.tile_table or shipped())
    return ranked(call.problem, table.get(entry(direction, call.head_dim, call.value_dim), {}))


def entry(direction: str, head_dim: int, value_dim: int) -> str:
    return f"{direction} {max(head_dim, _NARROWEST)} {max(value_dim, _NARROWEST)}"


def ranked(problem: Problem, speeds: Mapping[Any, float]) -> list[Any]:
    return sorted(speeds, key=lambda choice: padded_work(problem, choice) / speeds[choice])


def padded_work(problem: Problem, choice: Choice) -> float:
    """How many scores a head's tiles cover: past the ends, and along the edges of the band, too."""
    if isinstance(choice, ForwardTiles):
        return _covered(problem, choice.rows, choice.columns, key_rows=False)
    return sum(_covered(problem, one.rows, one.columns, key_rows=one.key_rows) for one in choice)


def _covered(problem: Problem, height: int, width: int, *, key_rows: bool) -> float:
    rows, columns = (problem.keys, problem.queries)[:: 1 if key_rows else -1]
    one_head = problem._replace(batch_shape=(), heads=1)
    seen = visible_pairs(one_head) / max(rows, 1)
    edges = sum(side is not None for side in problem.reach)
    overhang = edges * (height + width * (height % width != 0)) / 2 if edges else -columns % width
    return round_up(rows, height) * (seen + overhang + _COLUMNS_PER_WORK)


@functools.cache
def shipped() -> str:
    return resources.files(__package__).joinpath(FILE).read_text(encoding="utf-8")


@functools.lru_cache(maxsize=8)
def parse(text: str) -> Table:
    stored = json.loads(text)
    if stored["version"] != VERSION:
        raise ValueError(f"the tile table has version {stored['version']}; it must be {VERSION}")
    table: dict[str, dict[Choice, float]] = {}
    for name, speed, *launches in stored["choices"]:
        table.setdefault(name, {})[_choice(name, launches)] = speed
    return table


def _choice(name: str, launches: Sequence[Any]) -> Choice:
    if name.startswith("forward"):
        return ForwardTiles(*launches[0])
    return tuple(BackwardPass(*fields) for fields in launches)


def dump(table: Table, device: str) -> str:
    """The inverse of `parse`. A line holds a choice's entry, its speed and each launch's tiles."""
    lines = (
        json.dumps([name, round(speed, 3), *_launches(choice)])
        for name, speeds in sorted(table.items())
        for choice, speed in speeds.items()
    )
    head = f'"version": {VERSION}, "device": {json.dumps(device)}'
    return f'{{{head}, "choices": [\n  ' + ",\n  ".join(lines) + "\n]}\n"


def _launches(choice: Choice) -> list[tuple[Any, ...]]:
    return [choice] if isinstance(choice, ForwardTiles) else list(map(dataclasses.astuple, choice))
