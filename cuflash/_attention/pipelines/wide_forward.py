"""Plans wide_forward.cu."""

from dataclasses import replace
from typing import NamedTuple

from cuflash._attention.pipelines import hopper
from cuflash._attention.pipelines.decode import MOST_QUERIES
from cuflash._attention.pipelines.hopper import BOOKKEEPING_BYTES, GROUP_ROWS
from cuflash._attention.planning import split
from cuflash._attention.planning.call import Planning
from cuflash._attention.planning.pages import can_gather, gathers, page_table
from cuflash._core.plan import HOPPER_SHARED_BYTES, Refusal, Value, round_up

_WAVES = 0.9  # so that pieces which round up still all start at once


class Tiles(NamedTuple):
    columns: int
    stages: int

    def shared_bytes(self, call: Planning) -> int:
        streamed = call.head_dim + (0 if call.values_in_keys else call.value_dim)
        tiles = 2 * (GROUP_ROWS * call.head_dim + self.stages * self.columns * streamed)
        weights = GROUP_ROWS * (2 * self.columns * (1 + call.arithmetic.refines) + 32)
        return round_up(tiles + weights + BOOKKEEPING_BYTES, 1024)


def configs(call: Planning) -> list[Tiles] | Refusal:
    problem = call.problem
    if not problem.is_wide:
        return "the wide forward pass is for wide heads"
    if split.by_segments(problem):
        return "the wide forward pass does not sum by segments"
    if gathers(call) and not all(can_gather(call, name) for name in "kv"):
        return "the wide forward pass cannot number the rows of this pool in 32 bits"
    # The width orders the sums, so it does not depend on where V lies.
    columns = 32 if call.arithmetic.refines else 64
    each = (Tiles(columns, stages) for stages in (4, 2, 1))
    return [next(tiles for tiles in each if tiles.shared_bytes(call) <= HOPPER_SHARED_BYTES)]


def _packs_heads(call: Planning) -> bool:
    """Whether a tile's rows run through a group's heads. Only then can the keys be split."""
    problem = call.problem
    if problem.pool or problem.packed:
        return problem.pool is not None
    is_short = split.prefill_pieces(call, GROUP_ROWS) > 1
    return is_short or problem.queries <= MOST_QUERIES


def _is_paired(call: Planning, tiles: Tiles) -> bool:
    """Whether two blocks share a latent cache's pages. Every sequence must have rows for both."""
    problem = call.problem
    rows = problem.group * (1 if problem.packed else problem.queries)
    is_latent = call.values_in_keys and all(hopper.halves(call.value_dim))
    has_boxes = hopper.box_rows(call, tiles.columns) > 0
    fits = call.device.multiprocessors > 1 and not call.features.needs_registers
    return is_latent and has_boxes and fits and rows % (2 * GROUP_ROWS) == 0


def _reads_once(call: Planning) -> bool:
    """Whether one tile holds the rows of each sequence, given that none is empty."""
    problem = call.problem
    longest = problem.queries - max(problem.sequences - 1, 0)
    return problem.group * longest <= GROUP_ROWS


def plan(call: Planning, tiles: Tiles) -> None:
    problem, packs_heads = call.problem, _packs_heads(call)
    once = ", and reads the values from the keys' tiles" * call.values_in_keys
    call.builder.reasons.append(f"The wide kernel gives each warpgroup half of the output{once}.")
    cluster = 2 if _is_paired(call, tiles) else 1
    if cluster > 1:
        call.builder.reasons.append("Pairs of blocks share their loads of the pages.")
    rows, has_boxes = cluster * GROUP_ROWS, hopper.box_rows(call, tiles.columns) > 0
    values = call.map_tiles(rows, tiles.columns, key_rows=False, packs_heads=packs_heads)
    if packs_heads:
        pieces = split.for_decoding(call, rows, 1, _WAVES, cluster)
        blocks, works = pieces.slots * problem.kv_heads, {"split": pieces.values}
    else:
        pieces, schedule = split.for_prefill(call, 1), call.schedule(GROUP_ROWS, key_rows=False)
        blocks, works = schedule.works, {"schedule": schedule._asdict()}
    halves = hopper.halves(call.value_dim)
    left = halves[0] if call.values_in_keys else call.head_dim // 128 * 64
    kernel = call.kernel(
        "pipelines/wide_forward",
        hopper.threads(2 * GROUP_ROWS),
        tiles.shared_bytes(call),
        wgmma_widths=(tiles.columns, *filter(None, halves)),
        kPaged=problem.pool is not None,
        kPageBoxes=has_boxes,
        kReadOnce=has_boxes and _reads_once(call),
        kCluster=cluster,
        kPacksHeads=packs_heads,
        kValuesInKeys=call.values_in_keys,
        kTileQ=rows,
        kTileK=tiles.columns,
        kStages=tiles.stages,
        kLeftKeyColumns=left,
        **call.features.long_sums(key_rows=False),
    )
    cuts = (("k", left, call.head_dim), ("v", halves[0], call.value_dim))
    parts = [
        _part(call, name, tiles.columns, *span)
        for name, cut, width in cuts
        for span in ((0, cut), (cut, width - cut))
    ]
    call.builder.launch(
        replace(kernel, starts_early=True, cluster=cluster),
        blocks * cluster,
        q=call.tensor("q"),
        **{"pools" if gathers(call) else "parts": parts},
        pages=page_table(call),
        problem=values,
        results=pieces.results,
        **works,
    )
    split.combine(call, pieces)


def _part(call: Planning, name: str, rows: int, first: int, width: int) -> Value:
    """The source of some columns of K or V, if the kernel reads any."""
    if width == 0 or (name == "v" and call.values_in_keys):
        return None
    views = {**call.views, name: call.views[name].columns(first, width)}
    source = hopper.pool if gathers(call) else hopper.tma_tensor
    return source(Planning(call.builder, call.problem, views), name, rows, width)
