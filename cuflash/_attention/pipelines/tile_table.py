"""Chooses the Hopper kernels' tiles from measured speeds, which `make tune` writes.

For some head dims, tile_table.json lists a few choices of tiles, each with its speed on the scores
that it computes, wasted ones included. A call takes the choice that should finish first at its own
lengths. Other head dims, calls with features other than pages or with high precision, and backward
passes that do not sum dQ by atomics go by rule.
"""

import functools
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any, TypeAlias

from cuflash._attention.planning.call import Planning
from cuflash._attention.problem import Problem, visible_pairs
from cuflash._core.plan import round_up

VERSION = 1
FILE = "tile_table.json"

Launches: TypeAlias = tuple[tuple[Any, ...], ...]  # the fields of each launch's tiles
Table: TypeAlias = Mapping[str, Mapping[Launches, float]]  # `entry` -> choice -> speed

_COLUMNS_PER_WORK = 128  # what starting and ending a work costs
_NARROWEST = 64  # what fits these head dims fits narrower ones


def listed(call: Planning, direction: str) -> Mapping[Launches, float]:
    suits = call.features.only_band if call.problem.pool else call.features.is_plain
    if call.arithmetic.refines or not suits:
        return {}
    table = parse(call.policy.tile_table or shipped())
    return table.get(entry(direction, call.head_dim, call.value_dim), {})


def entry(direction: str, head_dim: int, value_dim: int) -> str:
    return f"{direction} {max(head_dim, _NARROWEST)} {max(value_dim, _NARROWEST)}"


def ranked(problem: Problem, speeds: Mapping[Any, float]) -> list[Any]:
    """The choices, each of which can count its `work`, with the one that should end first first."""
    return sorted(speeds, key=lambda choice: choice.work(problem) / speeds[choice])


def covered(problem: Problem, height: int, width: int, *, key_rows: bool) -> float:
    """How many scores a head's tiles cover: past the ends, and along the edges of the band, too."""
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
    table: dict[str, dict[Launches, float]] = {}
    for name, speed, *launches in stored["choices"]:
        table.setdefault(name, {})[tuple(map(tuple, launches))] = speed
    return table
