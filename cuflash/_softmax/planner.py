"""Plans softmax: how many threads and blocks share an axis, and whether they can hold it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from cuflash._core import staging
from cuflash._core.arrays import ArraySpec, DType, Shape
from cuflash._core.formats import BFLOAT16, FLOAT16, FLOAT32, HALVES, Format, gpu_format
from cuflash._core.layout import merge_axes
from cuflash._core.plan import Constants, Device, Kernel, PlanBuilder, Value, ceil_div
from cuflash._core.view import VECTOR_BYTES, View

_MINUS_INFINITY_BITS = {FLOAT16: 0xFC00, BFLOAT16: 0xFF80, FLOAT32: -0x800000}
_MAX_VECTORS = 8  # that a thread holds
_MAX_CLUSTER = 8
_NORMALISER_BYTES, _TICKET_BYTES, _LINE_BYTES = 8, 4, 128
# (threads in a block, the most in a team, the most blocks in a cluster), best first. Across the
# axis, the rest of the block reads neighbouring vectors.
_BLOCKS_ALONG = ((256, 256, 8), (512, 512, 8))
_BLOCKS_ACROSS = ((256, 32, 1), (256, 64, 1), (256, 32, 8), (512, 64, 8))
# For an axis that is streamed:
_CHUNKS_A_THREAD = 4  # whose normalisers a writer merges, unless the GPU needs more blocks
_BLOCKS_A_MULTIPROCESSOR = 4
_SLACK_SHARE_OF_L2 = 1 / 16  # read between a group and its writing, so that writers seldom wait


class Problem(NamedTuple):
    axis: int  # not negative
    shape: Shape
    dtype: DType

    def spec(self, name: str) -> ArraySpec:
        return ArraySpec(self.shape, self.dtype)


class _Shares(NamedTuple):
    """An axis as chunks x rounds x vectors x team positions."""

    threads: int
    team: int
    vectors: int
    chunks: int
    rounds: int
    held: bool

    @property
    def chunked(self) -> bool:
        return self.chunks > 1 or not self.held

    @property
    def chunk_bytes(self) -> int:
        return self.threads * self.rounds * self.vectors * VECTOR_BYTES


class _Rows(NamedTuple):
    """The arrays as rows that run along the axis or, without it, across it."""

    element: Format
    source: View
    target: View
    across: bool
    aligned: bool  # whether all of both is whole aligned vectors

    @classmethod
    def of(cls, element: Format, x: View, out: View, axis: int) -> "_Rows":
        across = math.prod(x.shape[axis + 1 :]) > 1
        others = [other for other in range(len(x.shape)) if other != axis]
        views = [view.with_axes(others if across else [*others, axis]) for view in (x, out)]
        if across:
            sizes, axes = merge_axes(views[0].shape, views)
            views = [view.with_axes(axes)._replace(shape=tuple(sizes)) for view in views]
        aligned = all(map(staging.has_vector_rows, views))
        aligned &= not across or not (x.strides[axis] | out.strides[axis]) % VECTOR_BYTES
        return cls(element, views[0], views[1], across, aligned)

    @property
    def contiguous(self) -> bool:
        return self.source.strides[-1] == self.target.strides[-1] == self.source.itemsize


def plan_softmax(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads x, and writes out."""
    element = gpu_format("x", problem.dtype)
    builder.family, x, out = "softmax", views["x"], views["out"]
    if not math.prod(x.shape):
        return
    rows = _Rows.of(element, x, out, problem.axis)
    length, run = x.shape[problem.axis], VECTOR_BYTES // x.itemsize
    if rows.across:
        pieces, positions = ceil_div(rows.target.shape[-1], run), length
    else:
        pieces, positions = 1, ceil_div(length + (0 if rows.aligned else run - 1), run)
    all_pieces = math.prod(rows.target.shape[:-1]) * pieces
    shares = _held(builder.device, rows, positions) or _streamed(
        builder.device, rows, positions, all_pieces
    )

    teams = shares.threads // shares.team
    groups, softmaxes = ceil_div(all_pieces, teams), teams * (run if rows.across else 1)
    blocks = groups * shares.chunks
    of_chunks = builder.scratch(shares.chunked * blocks * softmaxes * _NORMALISER_BYTES)
    constants, row_pairs = staging.row_pairs(rows.source, rows.target, pieces, groups * teams)
    kernel = _kernel(builder, rows, shares, softmaxes, constants)
    axis: Value = {
        "rows": row_pairs,
        "length": length,
        "source_step": x.strides[problem.axis],
        "target_step": out.strides[problem.axis],
        "chunks": shares.chunks,
        "rounds": shares.rounds,
    }
    if shares.held:
        builder.launch(kernel, blocks, axis=axis, of_chunks=of_chunks)
        return
    slack = int(builder.device.l2_bytes * _SLACK_SHARE_OF_L2) // shares.chunk_bytes
    lag = min(shares.chunks + slack, blocks)
    tickets = builder.zeros(_LINE_BYTES + 4 * groups)
    builder.launch(
        kernel,
        blocks + lag,
        axis=axis,
        of_chunks=of_chunks,
        tickets=tickets,
        measured=tickets._replace(offset=tickets.offset + _LINE_BYTES),
        all_chunks=blocks,
        lag=lag,
    )


def _kernel(
    builder: PlanBuilder, rows: _Rows, shares: _Shares, softmaxes: int, constants: Constants
) -> Kernel:
    constants |= {
        "Element": rows.element.cuda,
        "Word": f"u{8 * rows.source.itemsize}",
        "kMinusInfinityBits": _MINUS_INFINITY_BITS[rows.element],
        "kAcross": rows.across,
        "kAligned": rows.aligned,
        "kContiguous": rows.contiguous,
        "kTeam": shares.team,
        "kVectors": shares.vectors,
        "kChunked": shares.chunked,
        "kMaxCluster": _MAX_CLUSTER,
        "kBlocks": _resident_threads(builder.device, rows, shares) // shares.threads,
    }
    of_warps = min(shares.team, shares.threads // 32) * softmaxes * _NORMALISER_BYTES
    return builder.kernel(
        "softmax/held.cu" if shares.held else "softmax/streamed.cu",
        constants,
        shares.threads,
        shared_bytes=of_warps + _TICKET_BYTES,
        cluster=shares.chunks if shares.held else 1,
        starts_early=shares.held,
    )


def _resident_threads(device: Device, rows: _Rows, shares: _Shares) -> int:
    """On one multiprocessor. More keep more bytes in flight, but get fewer registers each."""
    packed, full = rows.element in HALVES, shares.vectors == _MAX_VECTORS
    burdens = [not rows.contiguous, device.arch > 90]
    if rows.across:
        burdens.append(packed or not rows.aligned or not shares.held)
        burdens.append(packed and not rows.aligned and device.arch < 90)
    elif packed and full:
        burdens += [not rows.aligned, shares.held and shares.chunks == 1]
    return max(1024 - 256 * sum(burdens), 512)


def _held(device: Device, rows: _Rows, positions: int) -> _Shares | None:
    """The smallest block, or cluster of blocks, that holds the axis."""
    # Four vectors a thread, but along the axis a team should cover a cache line.
    wanted = max(ceil_div(positions, 4), 1 if rows.across else min(positions, 8))
    for threads, largest_team, largest_cluster in _BLOCKS_ACROSS if rows.across else _BLOCKS_ALONG:
        team = min(1 << (wanted - 1).bit_length(), largest_team)
        chunks = ceil_div(positions, team * _MAX_VECTORS)
        shares = _Shares(threads, team, ceil_div(positions, team * chunks), chunks, 1, True)
        # Across the axis, a block that is alone on its multiprocessor is slower than streaming.
        alone = rows.across and _resident_threads(device, rows, shares) < 2 * threads
        most = min(largest_cluster, device.multiprocessors) if device.arch == 90 else 1
        if chunks <= most and not alone:
            return shares
    return None


def _streamed(device: Device, rows: _Rows, positions: int, pieces: int) -> _Shares:
    """Chunks as short as they can be, so that few bytes are read between their two uses."""
    threads, team, _ = (_BLOCKS_ACROSS if rows.across else _BLOCKS_ALONG)[0]
    vectors = _MAX_VECTORS if rows.aligned else _MAX_VECTORS // 2
    groups = ceil_div(pieces * team, threads)
    most = max(_CHUNKS_A_THREAD * team, _BLOCKS_A_MULTIPROCESSOR * device.multiprocessors // groups)
    rounds = ceil_div(positions, team * vectors * most)
    chunks = ceil_div(positions, team * vectors * rounds)
    return _Shares(threads, team, vectors, chunks, rounds, False)
