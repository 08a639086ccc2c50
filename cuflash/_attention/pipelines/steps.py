"""What the planners of the kernels that are built on steps.cuh share: its tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cuflash._attention.pipelines.hopper import FRAGMENT_REGISTERS
from cuflash._attention.pipelines.portable import (
    TIGHT_BUDGET,
    TILE_ALIGNMENT,
    choose,
    kept_bytes,
    register_budget,
    tile_constants,
)
from cuflash._attention.planning.backward import slab_stats_bytes
from cuflash._attention.planning.call import SLAB_ROWS, Planning
from cuflash._core.formats import HALVES
from cuflash._core.plan import WARP_THREADS, Constants, Kernel, Refusal, Value, round_up

# Rows and columns, fastest first on a Hopper GPU. The first that fills a multiprocessor with warps
# is taken, and two small blocks fill each other's pauses. Wide heads leave room for only one.
_NARROW_SHAPES = ((64, 128), (64, 64), (64, 32))
_SHAPES = ((128, 64), (128, 32), (128, 16), (64, 64), (64, 32), (64, 16), (32, 16))
_GATHERED_SHAPES = ((64, 64), (64, 32), (64, 16), (32, 16))
_SHORT_WALK = 2  # steps, in which a second stage gains less than the blocks that it crowds out
_NARROW = 64
_WGMMA_ROWS = 64
_WIDEST_WGMMA = 128  # beyond it the sums spill, and wgmma cannot work on spilled ones
_WORK_BYTES = 256


class Load(NamedTuple):
    """What one kernel holds. A single width is that of all such tiles, side by side."""

    file: str
    key_rows: bool
    kept: tuple[int, ...]  # the width of each tile of rows
    streamed: int  # of the tiles of columns
    sums: int  # and of the results
    fragments: int  # how many matrices of scores a step has
    reads_stats: bool = False
    gathers: bool = False  # whether it notes its tiles' queries
    crowded: bool = False  # whether its work between products takes many registers


@dataclass(frozen=True)
class Steps:
    load: Load
    rows: int
    columns: int
    stages: int
    wgmma: bool

    @property
    def warps(self) -> int:
        return self.rows // SLAB_ROWS

    def registers(self, call: Planning) -> int:
        """A thread's share of the sums and fragments. Split floats need room for their parts."""
        fragments = self.load.fragments + call.arithmetic.splits_floats
        width = self.load.sums + fragments * self.columns
        return SLAB_ROWS * width * call.real_bytes // 4 // WARP_THREADS

    def shared_bytes(self, call: Planning) -> int:
        load, columns = self.load, self.stages * self.columns
        slabs = 2 * load.reads_stats * (columns if load.key_rows else self.rows) // SLAB_ROWS
        stats = round_up(slabs * slab_stats_bytes(call.real_bytes), TILE_ALIGNMENT)
        kept = kept_bytes(call, self.rows, *load.kept, in_place=call.problem.is_wide)
        queries = 4 * (3 * max(self.columns, 32) if load.key_rows else self.rows) + _WORK_BYTES
        streamed = columns * load.streamed * call.element.bytes
        return kept + streamed + stats + load.gathers * round_up(queries, TILE_ALIGNMENT)

    def kernel(self, call: Planning, constants: Constants) -> Kernel:
        return call.kernel(
            self.load.file,
            threads=self.warps * WARP_THREADS,
            shared_bytes=self.shared_bytes(call),
            wgmma_widths=(self.columns, call.head_dim, call.value_dim) if self.wgmma else (),
            kWgmma=self.wgmma,
            **tile_constants(call, call.problem.is_wide),
            kStages=self.stages,
            kColumns=self.columns,
            # Gathering has applied the indices, so only another rule can hide more.
            **({"kSparse": call.features.rules > 1} if self.load.gathers else {}),
            **constants,
        )

    def launch(self, call: Planning, constants: dict[str, int], **params: Value) -> None:
        key_rows = self.load.key_rows
        kernel = self.kernel(call, {**constants, **call.features.long_sums(key_rows=key_rows)})
        schedule = call.schedule(self.rows, key_rows=key_rows)
        call.builder.launch(
            kernel,
            schedule.works,
            **call.tensors("q", "k", "v", "dout"),
            problem=call.map_tiles(self.rows, self.columns, key_rows=key_rows),
            schedule=schedule._asdict(),
            **params,
        )


def uses_wgmma(call: Planning) -> bool:
    is_narrow = max(call.head_dim, call.value_dim) <= _WIDEST_WGMMA
    return call.builder.family == "hopper" and is_narrow


def fit(call: Planning, load: Load, most_columns: int = 128) -> Steps | Refusal:
    wgmma, budget = uses_wgmma(call), register_budget(call)
    if not wgmma or load.crowded:
        budget = min(budget, TIGHT_BUDGET)

    def candidates() -> Iterator[Steps]:
        widest = min(most_columns, 128 if wgmma else 64 if call.element in HALVES else 32)
        is_narrow = wgmma and max(call.head_dim, call.value_dim) <= _NARROW
        for rows, columns in (*_NARROW_SHAPES * is_narrow, *_SHAPES):
            if columns <= widest and not (wgmma and rows % _WGMMA_ROWS):
                yield from (Steps(load, rows, columns, stages, wgmma) for stages in (2, 1))

    return choose(call, candidates(), budget) or (
        f"head dims of {call.problem.head_dim} and {call.problem.value_dim} in "
        f"{call.problem.dtype} leave no tile of this derivative room in shared memory"
    )


def fit_gathered(call: Planning, load: Load, columns: int, wgmma: bool) -> Steps | Refusal:
    """For walks of so many `columns`. Those are short, so small blocks hide each other's loads."""
    budget = FRAGMENT_REGISTERS if wgmma else TIGHT_BUDGET
    if call.features.needs_registers or call.arithmetic.refines:
        budget = min(budget, TIGHT_BUDGET)
    widest = min(round_up(columns, 32), 64 if call.element in HALVES else 32)
    each = (
        Steps(load, rows, width, stages, wgmma)
        for rows, width in _GATHERED_SHAPES
        for stages in ((2, 1) if columns > _SHORT_WALK * width else (1,))
        if width <= widest and not (wgmma and rows % _WGMMA_ROWS)
    )
    return choose(call, each, budget) or "no tile of the gathered kernels fits in shared memory"
