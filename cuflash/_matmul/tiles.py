"""Chooses the Hopper matmul's tiles: the width, cluster and split that should end soonest."""

import math
from typing import NamedTuple

from cuflash._core.plan import round_up
from cuflash._matmul.call import Operand, Planning, Tiling, split_counts

ROWS = 128
STEP = 64
PANEL = 64

_WIDTHS = (256, 224, 192, 128, 64)
_WIDEST_IN_PARTS = 128  # there, the sums take as many registers again as the products
_CLUSTERS = ((1, 2), (2, 1), (1, 1))

# Fitted to an H100, in the cycles of one multiprocessor.
_LOAD_BYTES_A_CYCLE = 44  # from L2, for each block
_MEMORY_BYTES_A_CYCLE = 1700  # from HBM, for all of them
_STEP_CYCLES, _COLUMN_CYCLES = 350, 3.2  # a step's fixed part, and that for each column
_CYCLES_A_BYTE = 0.0015  # even of loads that are hidden, for the power that they take
_TILE_CYCLES = 400
_CLUSTER_CYCLES = 600  # to start one
_REDUCTION_CYCLES = 4000
_IDLE_COST = 0.9  # of an idle multiprocessor: the power that it saves speeds up the others


class Tiles(NamedTuple):
    width: int  # of one block's tile
    cluster: tuple[int, int]  # blocks along the rows and along the columns
    splits: int

    @property
    def cluster_blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def tiling(self) -> Tiling:
        return Tiling(ROWS * self.cluster[0], self.width * self.cluster[1], STEP, self.splits)

    def loaded_width(self, call: Planning) -> int:
        return round_up(self.width, PANEL) if call.b.row_major else self.width

    def short_sides(self, call: Planning) -> tuple[int | None, int | None]:
        """How many lines a and b have, if fewer than a tile and each a row of its tensor map.

        Only those are loaded, because TMA is slower at filling in zeros than at copying.
        """
        rows, columns, _ = call.matrices.sizes
        return (
            rows if call.a.row_major and rows < ROWS else None,
            columns if not call.b.row_major and columns < self.width else None,
        )

    def shares_a_short_side(self, call: Planning) -> bool:
        a, b = self.short_sides(call)
        return bool((a and self.cluster[1] > 1) or (b and self.cluster[0] > 1))

    def loaded_bytes(self, call: Planning) -> tuple[int, int]:
        """Of a and of b, in one stage."""
        (a, b), line_bytes = self.short_sides(call), call.parts * STEP * 2
        return (a or ROWS) * line_bytes, (b or self.loaded_width(call)) * line_bytes

    def cycles(self, call: Planning) -> float:
        """An estimate of the time."""
        matrices, tiling = call.matrices, self.tiling
        rows, columns, depth = matrices.sizes
        clusters = call.builder.device.multiprocessors // self.cluster_blocks
        products = call.parts * (call.parts + 1) // 2
        multiplying = products * (_STEP_CYCLES + _COLUMN_CYCLES * self.width)
        a_bytes, b_bytes = self.loaded_bytes(call)
        fetched = a_bytes * _straddling(call.a) / self.cluster[1]
        fetched += b_bytes * _straddling(call.b) / self.cluster[0]
        step = max(multiplying, fetched / _LOAD_BYTES_A_CYCLE)
        step += (a_bytes + b_bytes) / self.cluster_blocks * _CYCLES_A_BYTE
        waves = tiling.works(matrices) / clusters
        waves = _IDLE_COST * math.ceil(waves) + (1 - _IDLE_COST) * waves
        read_bytes = matrices.examples * (rows + columns) * depth * 2 * call.parts
        cycles = waves * (tiling.steps(matrices) * step + _TILE_CYCLES)
        if self.cluster_blocks > 1:
            cycles += _CLUSTER_CYCLES
        cycles = max(cycles, read_bytes / _MEMORY_BYTES_A_CYCLE) + cycles / 8
        if self.splits > 1:
            sum_bytes = self.splits * matrices.examples * rows * columns * 4
            cycles += _REDUCTION_CYCLES + 2 * sum_bytes / _MEMORY_BYTES_A_CYCLE
        return cycles


def _straddling(operand: Operand) -> float:
    """How much more L2 serves than is asked for, in pieces of 64 bytes for rows of 128."""
    return 1.5 if operand.stored.strides[-2] % 64 else 1


def choose_tiles(call: Planning) -> Tiles:
    multiprocessors = call.builder.device.multiprocessors
    candidates = (
        Tiles(width, cluster, splits)
        for splits in split_counts(call, STEP, multiprocessors)
        for width in _WIDTHS
        if call.parts == 1 or width <= _WIDEST_IN_PARTS
        for cluster in _CLUSTERS
        if cluster[0] * cluster[1] <= multiprocessors
    )
    usable = (tiles for tiles in candidates if not tiles.shares_a_short_side(call))
    return min(usable, key=lambda tiles: tiles.cycles(call))
