"""Plans hopper_forward.cu."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cuflash._attention.pipelines import hopper, tile_table
from cuflash._attention.pipelines.hopper import BOOKKEEPING_BYTES, FRAGMENT_REGISTERS, GROUP_ROWS
from cuflash._attention.planning import split
from cuflash._attention.planning.call import FINE_HEAD_DIM, FINE_TILE, Planning
from cuflash._attention.planning.pages import can_gather, gathers, page_table
from cuflash._attention.problem import Problem
from cuflash._core.plan import Refusal, Value, round_up


class ForwardTiles(NamedTuple):
    rows: int
    columns: int
    q_stages: int
    kv_stages: int
    take_turns: bool

    def work(self, problem: Problem) -> float:
        return tile_table.covered(problem, self.rows, self.columns, key_rows=False)

    def shared_bytes(self, call: Planning) -> int:
        return self._usual_bytes(call) + self.score_bytes(call)

    def score_bytes(self, call: Planning) -> int:
        spare = hopper.room(self.rows) - self._usual_bytes(call)
        return hopper.score_tile_bytes(call, self.rows, self.columns, self.kv_stages, spare)

    def output_bytes(self, call: Planning) -> int:
        """Of the tile that O leaves through. It is 0 unless that fits in room left unused."""
        size = 2 * self.rows * call.value_dim
        fits = self._usual_bytes(call) + size <= hopper.room(self.rows)
        return size if fits and not self.score_bytes(call) else 0

    def _usual_bytes(self, call: Planning) -> int:
        head_dim, value_dim = _stored_dims(call)
        values = self.q_stages * self.rows * head_dim
        values += self.kv_stages * self.columns * (head_dim + value_dim)
        return round_up(2 * values + BOOKKEEPING_BYTES, 1024)


def _stored_dims(call: Planning) -> tuple[int, int]:
    """The widths of the tiles of Q and K, and of V.

    TMA asks L2 for each row of each panel. Where those straddle sectors, as with heads of 72 to 88,
    two panels of 64 take far fewer requests than three of 32.
    """
    head_dim, value_dim = call.problem.head_dim, call.problem.value_dim
    return (
        128 if 64 < head_dim < 96 else call.head_dim,
        128 if 64 < value_dim < 96 else call.value_dim,
    )


def configs(call: Planning) -> list[ForwardTiles] | Refusal:
    if call.problem.is_wide:
        return "the Hopper forward pass is for narrow heads"
    if gathers(call) and not all(can_gather(call, name) for name in "kv"):
        return "the Hopper forward pass cannot number the rows of this pool in 32 bits"
    if (usual := by_rule(call)) is None:
        return "no tile of the Hopper forward pass fits"
    if _stored_dims(call) != (call.head_dim, call.value_dim):
        return [usual]  # the table's tiles may not fit
    speeds = {ForwardTiles(*row): x for (row,), x in tile_table.listed(call, "forward").items()}
    if call.problem.options.deterministic:  # the width orders the sums, so it must not vary
        speeds = {tiles: x for tiles, x in speeds.items() if tiles.columns == usual.columns}
    if gathers(call):  # larger tiles would leave the gathering warps no registers
        speeds = {x: speeds[x] for x in speeds if x.rows == usual.rows and x.columns <= 160}
    return tile_table.ranked(call.problem, speeds) or [usual]


def by_rule(call: Planning) -> ForwardTiles | None:
    """The widest tile that surely fits."""
    widths: tuple[int, ...] = (128, 112, 96, 80) if call.value_dim <= 192 else (80,)
    if call.arithmetic.refines:  # P then takes as many registers as S
        widths = tuple(n for n in (128, 96, 64) if call.value_dim // 2 + n <= FRAGMENT_REGISTERS)
    tallest, widest = call.grain
    if call.features.listed or widest == FINE_TILE:  # so that tiles end where blocks do
        widths = tuple(n for n in (128, 64) if n <= min(widest, widths[0]))
    shapes = [(128, n, 64 < call.value_dim <= 128) for n in widths]
    if tallest == GROUP_ROWS and call.value_dim <= FINE_HEAD_DIM:
        shapes = [(GROUP_ROWS, 64, False), *shapes]
    return next((tiles for shape in shapes for tiles in rings(call, *shape)), None)


def rings(call: Planning, rows: int, columns: int, take_turns: bool) -> Iterator[ForwardTiles]:
    """The tile with each depth of rings that fits: with score tiles first, then deepest first."""
    each = (ForwardTiles(rows, columns, *x, take_turns) for x in ((2, 3), (2, 2), (1, 2)))
    fitting = (tiles for tiles in each if tiles.shared_bytes(call) <= hopper.room(rows))
    yield from sorted(fitting, key=lambda tiles: not tiles.score_bytes(call))


def plan(call: Planning, tiles: ForwardTiles) -> None:
    pieces = split.for_prefill(call, split.prefill_pieces(call, tiles.rows))
    tiled = tiles.score_bytes(call) > 0
    head_used, value_used = hopper.used_dims(call)
    head_stored, value_stored = _stored_dims(call)
    output_bytes = tiles.output_bytes(call) if pieces.most == 1 else 0
    kernel = call.kernel(
        "pipelines/hopper_forward",
        hopper.threads(tiles.rows),
        tiles.shared_bytes(call) + output_bytes,
        wgmma_widths=(tiles.columns, value_used),
        kHeadUsed=head_used,
        kValueUsed=value_used,
        kHeadStored=head_stored,
        kValueStored=value_stored,
        kPaged=call.problem.pool is not None,
        kPageBoxes=hopper.box_rows(call, tiles.columns) > 0,
        kSplitKeys=pieces.most > 1,
        kTileQ=tiles.rows,
        kTileK=tiles.columns,
        kQStages=tiles.q_stages,
        kKvStages=tiles.kv_stages,
        kTakeTurns=tiles.take_turns,
        kStagesOutput=output_bytes > 0,
        kScoreTiles=tiled,
        **call.features.long_sums(key_rows=False, pieces=pieces.most),
    )
    problem = call.map_tiles(tiles.rows, tiles.columns, key_rows=False)
    schedule = call.schedule(tiles.rows, key_rows=False).split(pieces.most)
    together = call.device.multiprocessors * hopper.resident(tiles.rows)
    most = schedule.works if call.policy.frugal else together
    counter = call.builder.zeros(4) if schedule.works > most else None
    call.builder.launch(
        replace(kernel, starts_early=call.problem.share == "long"),
        min(schedule.works, most),
        q=hopper.tma_tensor(call, "q", tiles.rows, head_stored),
        **_sources(call, tiles),
        problem=problem,
        schedule=schedule._replace(counter=counter)._asdict(),
        results=pieces.results,
        scores=hopper.score_tensor(call, tiles.rows, tiles.columns) if tiled else None,
    )
    split.combine(call, pieces)


def _sources(call: Planning, tiles: ForwardTiles) -> dict[str, Value]:
    widths = dict(zip("kv", _stored_dims(call), strict=True))
    if gathers(call):
        pools = {f"{x}_pool": hopper.pool(call, x, tiles.columns, widths[x]) for x in widths}
        return pools | {"pages": page_table(call)}
    return {name: hopper.tma_tensor(call, name, tiles.columns, widths[name]) for name in widths}
