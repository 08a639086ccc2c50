"""Chooses the Hopper matmul's tiles: of all that the kernel has, those that should end soonest."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cuflash._core import staging
from cuflash._core.formats import E4M3, FLOAT32
from cuflash._core.plan import ceil_div, round_up
from cuflash._matmul.call import Operand, Planning, Tiling, split_count

STEP_BYTES = 128  # of the depth
PANEL = 64

# For each height, the widths that the registers allow. Each is a kernel to compile.
_WIDTHS = {128: range(256, 0, -16), 192: (200, *range(192, 0, -16)), 64: range(256, 0, -16)}
_LARGEST_IN_PARTS = 128  # there, the sums take as many registers again as the products
_LARGEST_LATE = 128 * 256  # beyond it, no registers are left for a tile that waits to be written
_FP8_REGISTERS = {64: 208, 128: 208, 192: 128}  # by height: those that a tile's values may take
_CLUSTERS = ((1, 2), (2, 1), (1, 1))

# Fitted to an H100, in nanoseconds. Only the differences between tiles matter.
_STEP_TIME, _STEP_TIME_AN_ELEMENT = 71, 0.01275  # of a tile, on an otherwise idle GPU
_FP8_PIECE_TIME, _FP8_TIME_AN_ELEMENT = 50, 0.0122  # a piece waits for its products and adds them
_FULL_LOAD_SLOWDOWN = 0.25  # for the power that all multiprocessors take together
_TILE_TIME_AN_ELEMENT = 0.053
_ROW_TIME = 2  # more to write a tile by rows than by columns, if no next tile hides it
_BLOCK_BYTES, _L2_BYTES, _MEMORY_BYTES = 160, 4400, 2950  # a nanosecond
_NARROW_SLOWDOWN = 0.04  # of memory, if a block takes only one panel from each row
_STRADDLING = 1.8  # the cost of rows that do not start on 64 bytes
_MISSING_LINE_TIME = 3  # TMA is slower at filling in zeros than at copying
_CLUSTER_TIME = 230  # to start one
_REDUCTION_TIME, _REDUCTION_BYTES = 1500, 2000


class Tiles(NamedTuple):
    """Its methods take the call as the kernel sees it, which is transposed if `swapped`."""

    width: int  # of one block's tile
    cluster: tuple[int, int]  # blocks along the rows and along the columns
    splits: int
    height: int = 128
    swapped: bool = False
    step: int = STEP_BYTES // 2  # of the depth, in elements

    @property
    def cluster_blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def tiling(self) -> Tiling:
        return Tiling(
            self.height * self.cluster[0], self.width * self.cluster[1], self.step, self.splits
        )

    @property
    def writes_late(self) -> bool:
        return self.height * self.width <= _LARGEST_LATE

    @property
    def pieces(self) -> int:
        """Into how many an FP8 tile's columns are cut, so that products fit beside the sums."""
        return 1 if self.width <= _FP8_REGISTERS[128] else 2

    @property
    def fits_fp8(self) -> bool:
        """Whether there are registers for sums, products and, if swapped, a tile to be written."""
        halves = 1 + 1 / self.pieces + self.swapped / 2
        return halves * self.width / 2 <= _FP8_REGISTERS[self.height]

    def loaded_width(self, call: Planning) -> int:
        return round_up(self.width, PANEL) if call.b.row_major else self.width

    def short_sides(self, call: Planning) -> tuple[int | None, int | None]:
        """How many lines a and b have, if fewer than a tile and each a row of its tensor map.

        Only those are loaded, to spare TMA the zeros.
        """
        rows, columns, _ = call.matrices.sizes
        return (
            rows if call.a.row_major and rows < self.height else None,
            columns if not call.b.row_major and columns < self.width else None,
        )

    def loaded_lines(self, call: Planning) -> tuple[int, int]:
        """Rows of a and columns of b, in one stage."""
        a, b = self.short_sides(call)
        return a or self.height, b or self.loaded_width(call)

    def time(self, call: Planning) -> float:
        """An estimate, in nanoseconds."""
        matrices, device, tiling = call.matrices, call.builder.device, self.tiling
        (rows, columns, _), (a_lines, b_lines) = matrices.sizes, self.loaded_lines(call)
        row_tiles, column_tiles = ceil_div(rows, tiling.rows), ceil_div(columns, tiling.columns)
        steps, band = tiling.steps(matrices), tiling.band(matrices, call.value_bytes, device)
        room, area = device.multiprocessors // self.cluster_blocks, self.height * self.width
        a_bytes, b_bytes = a_lines * _line_bytes(call.a), b_lines * _line_bytes(call.b)
        missing = call.parts * (max(a_lines - rows, 0) + max(b_lines - columns, 0))
        receiving = (a_bytes + b_bytes) / _BLOCK_BYTES + missing * _MISSING_LINE_TIME
        multiplying = self._multiplying_time(call)

        def wave(clusters: int) -> float:
            # Clusters that read the same tile at the same time cost L2 less than their number.
            a_readers = min(max(clusters / band, 1), column_tiles)
            b_readers = min(clusters / a_readers, row_tiles)
            served = a_bytes * self.cluster[0] / a_readers**0.5
            served += b_bytes * self.cluster[1] / b_readers**0.5
            slowdown = 1 + _FULL_LOAD_SLOWDOWN * clusters / room
            step = _slowest(multiplying * slowdown, receiving, clusters * served / _L2_BYTES)
            return steps * step + _TILE_TIME_AN_ELEMENT * area

        works = tiling.works(matrices)
        waves, rest = divmod(works, room)
        time = (waves and waves * wave(room)) + (rest and wave(rest))
        time = _slowest(time, self._reading_time(call), sharpness=16)
        time += _CLUSTER_TIME * (self.cluster_blocks > 1)
        time += _ROW_TIME * self.height * (not self.swapped and works <= room)
        if self.splits > 1:
            sum_bytes = self.splits * matrices.examples * rows * columns * 4
            time += _REDUCTION_TIME + sum_bytes / _REDUCTION_BYTES
        return time

    def _multiplying_time(self, call: Planning) -> float:
        """Of one step."""
        area = self.height * self.width
        if call.element is E4M3:
            return _STEP_TIME + _FP8_PIECE_TIME * self.pieces + _FP8_TIME_AN_ELEMENT * area
        return math.comb(call.parts + 1, 2) * (_STEP_TIME + _STEP_TIME_AN_ELEMENT * area)

    def _reading_time(self, call: Planning) -> float:
        """Of a and b from memory, once each, less what a repeated call may find in L2."""
        rows, columns, depth = call.matrices.sizes
        line_bytes = call.matrices.examples * depth * call.value_bytes
        missed = min((rows + columns) * line_bytes / call.builder.device.l2_bytes, 1)
        narrow_rows = rows * (self.height <= PANEL and not call.a.row_major)
        narrow_columns = columns * (self.width <= PANEL and call.b.row_major)
        lines = rows + columns + _NARROW_SLOWDOWN * (narrow_rows + narrow_columns)
        return missed * lines * line_bytes / _MEMORY_BYTES


def _slowest(*times: float, sharpness: int = 5) -> float:
    """Of things that overlap, though not perfectly."""
    longest = max(times)
    return longest * math.pow(sum([(time / longest) ** sharpness for time in times]), 1 / sharpness)


def _line_bytes(operand: Operand) -> float:
    """What one step of a row of a, or of a column of b, costs."""
    stored = operand.stored
    return stored.shape[0] * STEP_BYTES * (_STRADDLING if stored.strides[-2] % 64 else 1)


def candidates(call: Planning) -> Iterator[tuple[float, Tiles]]:
    """The tiles that are worth a look, and their times.

    A tile's height comes in steps of 64, and so does its width if b's rows are contiguous. Swapping
    the operands puts the finer steps along the rows of a, which suits few rows too.
    """
    out = call.matrices.out
    yield from _candidates(call, swapped=False)
    # Unaligned 16-bit rows would be written an element at a time.
    if staging.has_vector_rows(out) or call.result is FLOAT32 or out.shape[-2] < PANEL:
        yield from _candidates(call.transposed(), swapped=True)


def _candidates(call: Planning, swapped: bool) -> Iterator[tuple[float, Tiles]]:
    rows, columns, _ = call.matrices.sizes
    step = STEP_BYTES // call.a.stored.itemsize
    for height, width in _sides(call, swapped):
        for cluster in _CLUSTERS:
            tiles = Tiles(width, cluster, 1, height, swapped, step)
            room = call.builder.device.multiprocessors // tiles.cluster_blocks
            works, (short_a, short_b) = tiles.tiling.works(call.matrices), tiles.short_sides(call)
            repeats = (cluster[0] > 1 and rows <= height) or (cluster[1] > 1 and columns <= width)
            shares_a_short_side = (short_a and cluster[1] > 1) or (short_b and cluster[0] > 1)
            if (
                not room
                or repeats
                or shares_a_short_side
                or (works > room and not tiles.writes_late)
            ):
                continue
            for splits in {
                split_count(call, step, n) for n in (1, room // works, room // works // 2)
            }:
                split = tiles._replace(splits=splits)
                yield split.time(call), split


def _sides(call: Planning, swapped: bool) -> Iterator[tuple[int, int]]:
    """Heights and widths, without those for which a smaller one makes as few tiles."""
    rows, columns, _ = call.matrices.sizes
    for height, widths in _WIDTHS.items():
        if height >= rows + PANEL:
            continue
        usable = (
            width
            for width in widths
            if _fits(call, Tiles(width, (1, 1), 1, height, swapped))
            and not (call.b.row_major and width % 32)
        )
        for _, equals in itertools.groupby(usable, lambda width: ceil_div(columns, width)):
            yield height, min(equals)


def _fits(call: Planning, tiles: Tiles) -> bool:
    if call.element is E4M3:
        return tiles.fits_fp8
    sums_apart = call.parts > 1 or call.is_scaled
    return not sums_apart or max(tiles.height, tiles.width) <= _LARGEST_IN_PARTS


def choose_tiles(call: Planning) -> Tiles:
    return min(candidates(call), key=lambda candidate: candidate[0])[1]
