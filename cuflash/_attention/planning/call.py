"""One attention call as its kernels see it: the values of the structs that they all share."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cuflash._attention.planning import lists, shares, tile_map
from cuflash._attention.planning.features import Features
from cuflash._attention.problem import Problem
from cuflash._attention.schema import ROWS
from cuflash._core.layout import merge_axes
from cuflash._core.plan import (
    Constants,
    Kernel,
    PlanBuilder,
    Value,
    ceil_div,
    check_count,
    round_up,
)
from cuflash._core.view import Pointer, View

SLAB_ROWS = 16
FINE_TILE = 64  # the side of the smallest tile that is still fast
FINE_HEAD_DIM = 128  # the widest for which Hopper has such tiles

_COHORT_SHARE_OF_L2 = 1 / 8  # two are in use at a time, and each half of an H100's L2 keeps a copy
_TALLEST_TILE = 128
_WASTED_SCRATCH_BYTES = 2**28


class Schedule(NamedTuple):
    """The values of `struct Schedule`."""

    works: int
    tiles: int
    inner: int
    planes: int
    heads_outside: bool
    cohort: int
    last_cohort: int
    pieces: int = 1
    counter: Pointer | None = None  # a cleared word, for blocks that take work after work

    def split(self, pieces: int) -> "Schedule":
        """The same, with each work's keys cut into pieces."""
        return self._replace(works=self.works * pieces, tiles=self.tiles * pieces, pieces=pieces)


class Planning:
    """A non-empty problem, on views that the kernels can use as they lie."""

    def __init__(self, builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
        self.builder, self.problem, self.views = builder, problem, views
        self.device, self.policy = builder.device, builder.policy
        self.arithmetic = problem.arithmetic
        self.element = self.arithmetic.element
        # What the kernels are compiled for. The columns past the real ones read as zero.
        self.head_dim, self.value_dim = (
            round_up(problem.head_dim, problem.column_unit),
            round_up(problem.value_dim, problem.column_unit),
        )
        self.real_bytes = self.arithmetic.real.bytes
        self.examples = math.prod(problem.batch_shape)
        self.vector_sums = builder.device.arch >= 90  # whether one atomic adds four floats
        apart = problem.operand_gradients  # each is written only by a last kernel of its own
        batched = [view for name, view in views.items() if name not in apart]
        self.batch_shape, self._batch_axes = merge_axes(problem.batch_shape, batched)
        self.features = Features(problem, views, self._batch_axes)

    @property
    def values_in_keys(self) -> bool:
        """Whether a tile of K can stand for V's. A residual needs V's padding to be zero."""
        k, v = self.views["k"], self.views["v"]
        is_exact = "residual" not in self.views or self.value_dim == self.problem.value_dim
        return is_exact and (k.start, k.strides) == (v.start, v.strides)

    @property
    def may_sum_dq(self) -> bool:
        """Whether dQ may be summed by atomics in scratch, rather than in a pass of its own.

        Their order varies, they read dS in one part, and each packed sequence's sums take a whole
        tile, however short it is.
        """
        if self.problem.options.deterministic or self.arithmetic.refines or self.policy.frugal:
            return False
        if self.problem.is_wide:
            return False
        spare_rows = self.problem.sequences * _TALLEST_TILE - 2 * self.problem.queries
        wasted = self.examples * self.problem.heads * spare_rows * self.head_dim * 4
        return wasted < _WASTED_SCRATCH_BYTES

    def kernel(
        self,
        file: str,
        threads: int,
        shared_bytes: int = 0,
        wgmma_widths: tuple[int, ...] = (),
        **constants: int | str,
    ) -> Kernel:
        common: Constants = {
            "Element": self.element.cuda,
            "kHeadDim": self.head_dim,
            "kValueDim": self.value_dim,
            **({"kBatchAxes": len(self.batch_shape)} if self.batch_shape[1:] else {}),
            "kHighPrecision": self.arithmetic.refines,
            **self.features.constants(),
            **shares.constants(self.problem),
        }
        return self.builder.kernel(
            f"attention/{file}.cu",
            common | constants,
            threads,
            shared_bytes=shared_bytes,
            wgmma_shapes=tuple((self.element.cuda, width) for width in wgmma_widths),
            generated=tuple(self.features.bodies.items()),
            real=self.arithmetic.real.cuda,
        )

    def add_spares(self, plan: Callable[..., None], *arguments: Any) -> None:
        """Has the kernels of another plan compiled too, one that other lengths may choose."""
        other = Planning(PlanBuilder(self.device, self.policy), self.problem, self.views)
        plan(other, *arguments)
        self.builder.spares += [*other.builder.finish().kernels, *other.builder.spares]

    def problem_values(self) -> dict[str, Value]:
        """The values of `struct Problem`, for a kernel that does not walk over tiles."""
        return {"batch_shape": self.batch_shape, **self.features.values()}

    def map_tiles(
        self, rows: int, columns: int, *, key_rows: bool, packs_heads: bool = False
    ) -> dict[str, Value]:
        """The same for one that does. Under visibility rules, this first plans its map or lists."""
        values = self.problem_values()
        if not self.features.sparse:
            return values
        length = self.problem.keys if key_rows else self.problem.queries
        lines = self.slots(length * (self.problem.group if packs_heads else 1), rows)
        if self.features.listed and key_rows:
            of_queries = lists.Lines(columns, rows, self.slots(self.problem.queries, columns))
            return self.lister.for_walks(of_queries, lines)
        if self.features.listed:
            return self.lister.for_walks(
                lists.Lines(rows, columns, lines, False, packs_heads), None
            )
        summary = tile_map.Summary(self.builder, self.problem, self.features, self.kernel, values)
        return summary.plan(tile_map.Tiling(rows, columns, key_rows, lines, packs_heads))

    @property
    def lister(self) -> lists.Lister:
        shared = self.features, self.kernel, self.problem_values()
        return lists.Lister(self.builder, self.problem, self.views["choices"], *shared)

    @property
    def grain(self) -> tuple[int, int]:
        """The most queries and keys that a tile should have, so as to fit a block mask's blocks.

        Finer tiles make a larger map. Under still finer bools, they would mostly be mixed anyway.
        """
        listed, sides = self.features.listed, self.problem.block_size
        fine = [
            x % _TALLEST_TILE if listed else x == FINE_TILE and not self.policy.frugal
            for x in sides
        ]
        return FINE_TILE if fine[0] else _TALLEST_TILE, FINE_TILE if fine[1] else _TALLEST_TILE

    def slots(self, rows: int, unit: int, gap: int = 1) -> int:
        """How many units cover a head's rows, in whole gaps (see `first_slot` in sequence.cuh)."""
        if self.problem.packed and self.problem.share == "long":
            return rows // (unit // 2)
        if self.problem.packed:
            return rows // unit + (self.problem.sequences + 2) * gap
        return round_up(ceil_div(rows, unit), gap)

    def strides(self, name: str, view: View | None = None) -> tuple[list[int], int, int]:
        """An array's strides in bytes: along the merged batch axes, heads and rows."""
        strides, rank = (view or self.views[name]).steps, len(self.problem.batch_shape)
        row, head = (rank + 1, rank) if ROWS[name].core[0] == "H" else (rank, rank + 1)
        return [strides[axis] for axis in self._batch_axes] or [0], strides[head], strides[row]

    def tensor(self, name: str, stand_in: View | None = None) -> Value:
        """The values of `struct Tensor`, or None (a null pointer) if there is no such array."""
        if (view := stand_in or self.views.get(name)) is None:
            return None
        batch, head, row = self.strides(name, view)
        return {"data": view.start, "batch": batch, "head": head, "row": row}

    def tensors(self, *names: str) -> dict[str, Value]:
        return {name: self.tensor(name) for name in names}

    def streamed_bytes(self, *, key_rows: bool, sums_dq: bool) -> int:
        """What the works of one query head stream past their rows."""
        problem = self.problem
        row_bytes = (self.head_dim + self.value_dim) * problem.stored.bytes
        if key_rows:
            return problem.queries * (row_bytes + sums_dq * 4 * self.head_dim)
        return max(problem.keys, 1) * row_bytes

    def schedule(
        self, tile_rows: int, *, key_rows: bool, sums_dq: bool = False, split_group: bool = False
    ) -> Schedule:
        """The order of the works, where a work is `tile_rows` queries, or keys, of one head."""
        problem = self.problem
        heads = problem.kv_heads if key_rows and not split_group else problem.heads
        streamed = self.streamed_bytes(key_rows=key_rows, sums_dq=sums_dq) * problem.heads // heads
        sharing = 1 if key_rows else problem.group
        tiles = self.slots(problem.keys if key_rows else problem.queries, tile_rows)
        planes = self.examples * heads
        check_count(tiles * planes + self.device.multiprocessors, "tiles")
        fitting = max(1, int(self.device.l2_bytes * _COHORT_SHARE_OF_L2) // streamed)
        cohort = min(planes, fitting * sharing)
        # The blocks end together only if the last cohort has a few works for each of them.
        last = min(planes, max(cohort, ceil_div(2 * self.device.multiprocessors, max(tiles, 1))))
        bias = self.views["bias"].strides if "bias" in self.views else (0,)
        shared = self.examples > 1 and all(bias[-3:]) and not any(bias[:-3])  # and dense, by head
        inner = self.examples if shared else heads
        return Schedule(tiles * planes, tiles, inner, planes, shared, cohort, last)
