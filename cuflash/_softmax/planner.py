"""Plans softmax: how many threads and blocks share an axis, and whether they can hold it."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from cuflash._core import staging
from cuflash._core.arrays import ArraySpec, DType, Shape
from cuflash._core.formats import BFLOAT16, FLOAT16, FLOAT32, HALVES, Format, gpu_format
from cuflash._core.layout import merge_axes
from cuflash._core.plan import (
    HOPPER_SHARED_BYTES,
    WARP_THREADS,
    Constants,
    Device,
    Kernel,
    PlanBuilder,
    Value,
    ceil_div,
)
from cuflash._core.view import VECTOR_BYTES, View

_MINUS_INFINITY_BITS = {FLOAT16: 0xFC00, BFLOAT16: 0xFF80, FLOAT32: -0x800000}
_THREADS = 256
_MAX_VECTORS = 8  # in a thread's registers
_MAX_CLUSTER = 8
_STASHES = 3  # on a multiprocessor, if they are small enough
_PORTABLE_STASH = 16  # vectors a thread, on any GPU and without clusters
_FEWEST_SKEWED_VECTORS = 4  # in a row, of which the first and last are written singly
_NORMALISER_BYTES, _LINE_BYTES = 8, 128
# For an axis that is streamed:
_CHUNKS_A_THREAD = 4  # whose normalisers a writer merges, unless the GPU needs more blocks
_BLOCKS_A_MULTIPROCESSOR = 4
_SLACK_SHARE_OF_L2 = 1 / 16  # read between a group and its writing, so that writers seldom wait


class _Choices(NamedTuple):
    """For each kernel, best first. Across the axis, the threads outside a team read neighbouring
    vectors. Three stashes of 16 vectors a thread fit a multiprocessor, or two of 24 or so."""

    held: tuple[int, ...]  # the most threads in a team
    stashed: tuple[tuple[int, int, int], ...]  # (team, the most vectors a thread, and chunks)
    streamed: int  # the team


_ALONG = _Choices((256,), ((256, 28, 2),), 256)
_ALONG_UNALIGNED = _ALONG._replace(stashed=(*_ALONG.stashed, (256, 16, _MAX_CLUSTER)))
_ACROSS = _Choices((32, 64), ((32, 16, _MAX_CLUSTER), (32, 24, _MAX_CLUSTER)), 32)
_SKEWED = _Choices((16, 32), ((16, 16, _MAX_CLUSTER), *_ACROSS.stashed), 16)


class Problem(NamedTuple):
    axis: int  # not negative
    shape: Shape
    dtype: DType

    def spec(self, name: str) -> ArraySpec:
        return ArraySpec(self.shape, self.dtype)


class _Shares(NamedTuple):
    """An axis as chunks x rounds x vectors x team positions."""

    kernel: Literal["held", "stashed", "streamed"]
    team: int
    vectors: int
    chunks: int = 1
    rounds: int = 1

    @property
    def chunk_bytes(self) -> int:
        return _THREADS * self.rounds * self.vectors * VECTOR_BYTES


class _Rows(NamedTuple):
    """The arrays as rows that run along the axis or, without it, across it."""

    element: Format
    source: View
    target: View
    across: bool
    aligned: bool  # whether all of both is whole aligned vectors
    skewed: bool  # whether vectors across the axis start before their pieces (softmax/share.cuh)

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
        rows = cls(element, views[0], views[1], across, aligned, skewed=False)
        run, target = VECTOR_BYTES // x.itemsize, rows.target
        ragged = not staging.has_aligned_rows(target) or out.strides[axis] % VECTOR_BYTES > 0
        roomy = x.shape[axis] >= run and target.shape[-1] >= _FEWEST_SKEWED_VECTORS * run
        return rows._replace(skewed=across and rows.contiguous and ragged and roomy)

    @property
    def contiguous(self) -> bool:
        return self.source.strides[-1] == self.target.strides[-1] == self.source.itemsize

    @property
    def choices(self) -> _Choices:
        if self.across:
            return _SKEWED if self.skewed else _ACROSS
        return _ALONG if self.aligned else _ALONG_UNALIGNED

    @property
    def vectors_a_round(self) -> int:
        return _MAX_VECTORS if self.aligned else _MAX_VECTORS // 2


def plan_softmax(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads x, and writes out."""
    element = gpu_format("x", problem.dtype)
    builder.family, device, x, out = "softmax", builder.device, views["x"], views["out"]
    if not math.prod(x.shape):
        return
    rows = _Rows.of(element, x, out, problem.axis)
    length, run = x.shape[problem.axis], VECTOR_BYTES // x.itemsize
    if rows.across:
        pieces, positions = ceil_div(rows.target.shape[-1] + rows.skewed * (run - 1), run), length
    else:
        pieces, positions = 1, ceil_div(length + (0 if rows.aligned else run - 1), run)
    all_pieces = math.prod(rows.target.shape[:-1]) * pieces
    shares = (
        _held(rows, positions)
        or _stashed(device, rows, positions, all_pieces)
        or _streamed(device, rows, positions, all_pieces)
    )

    teams = _THREADS // shares.team
    groups = ceil_div(all_pieces, teams - 2 * rows.skewed)
    blocks, softmaxes = groups * shares.chunks, teams * (run if rows.across else 1)
    constants, row_pairs = staging.row_pairs(rows.source, rows.target, pieces, groups * teams)
    kernel = _kernel(builder, rows, shares, softmaxes, constants)
    is_dense = x.steps == View.contiguous(x.start, x.shape, x.itemsize).steps
    axis: Value = {
        "rows": row_pairs,
        "length": length,
        "source_step": x.strides[problem.axis],
        "target_step": out.strides[problem.axis],
        "dense_bytes": x.bounds[1] if is_dense else 0,
        "chunks": shares.chunks,
        "rounds": shares.rounds,
    }
    if shares.kernel == "held":
        builder.launch(kernel, blocks, axis=axis)
        return
    shared_by_blocks = shares.chunks > 1 or shares.kernel == "streamed"
    of_chunks = builder.scratch(shared_by_blocks * blocks * softmaxes * _NORMALISER_BYTES)
    if shares.kernel == "stashed":
        builder.launch(kernel, blocks, axis=axis, of_chunks=of_chunks)
        return
    slack = int(device.l2_bytes * _SLACK_SHARE_OF_L2) // shares.chunk_bytes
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
    of_warps = min(shares.team, _THREADS // WARP_THREADS) * softmaxes * _NORMALISER_BYTES
    shared_bytes, cluster = of_warps + VECTOR_BYTES, 1  # and the ticket
    blocks = _resident_blocks(builder.device, rows, shares)
    if shares.kernel == "stashed":
        shared_bytes, cluster = shared_bytes + shares.chunk_bytes, shares.chunks
        blocks = _STASHES if _STASHES * shared_bytes < HOPPER_SHARED_BYTES else 2
        constants |= {"kRounds": shares.rounds, "kChunks": shares.chunks}
    constants |= {
        "Element": rows.element.cuda,
        "Word": f"u{8 * rows.source.itemsize}",
        "kMinusInfinityBits": _MINUS_INFINITY_BITS[rows.element],
        "kAcross": rows.across,
        "kAligned": rows.aligned,
        "kSkewed": rows.skewed,
        "kContiguous": rows.contiguous,
        "kTeam": shares.team,
        "kVectors": shares.vectors,
        "kBlocks": blocks,
    }
    return builder.kernel(
        f"softmax/{shares.kernel}.cu",
        constants,
        _THREADS,
        shared_bytes=shared_bytes,
        cluster=cluster,
        starts_early=shares.kernel != "streamed",
    )


def _resident_blocks(device: Device, rows: _Rows, shares: _Shares) -> int:
    """On one multiprocessor. More keep more bytes in flight, but get fewer registers each."""
    packed, full = rows.element in HALVES, shares.vectors == _MAX_VECTORS
    held = shares.kernel == "held"
    burdens = [not rows.contiguous, device.arch > 90]
    if rows.across:
        burdens.append(packed or not rows.aligned or not held)
        burdens.append(packed and not rows.aligned and device.arch < 90)
    elif packed and full:
        burdens += [not rows.aligned, held]
    return max(4 - sum(burdens), 2)


def _held(rows: _Rows, positions: int) -> _Shares | None:
    """The smallest team whose registers hold the axis."""
    # Four vectors a thread. But along the axis a team should cover a cache line, and a skewed one
    # needs a warp for each skew.
    fewest = 8 if rows.skewed else 1 if rows.across else min(positions, 8)
    wanted = max(ceil_div(positions, 4), fewest)
    for largest in rows.choices.held:
        team = min(1 << (wanted - 1).bit_length(), largest)
        if positions <= team * _MAX_VECTORS:
            return _Shares("held", team, ceil_div(positions, team))
    return None


def _stashed(device: Device, rows: _Rows, positions: int, pieces: int) -> _Shares | None:
    """The smallest cluster whose shared memory holds the axis, or a larger one on an idle GPU."""
    clusters = device.arch == 90 and device.shared_bytes >= HOPPER_SHARED_BYTES
    for team, most_vectors, most_chunks in rows.choices.stashed:
        groups = ceil_div(pieces * team, _THREADS)
        idle = min(_STASHES * device.multiprocessors // groups, _MAX_CLUSTER)
        if not clusters:
            most_vectors, most_chunks, idle = _PORTABLE_STASH, 1, 1
        chunks = ceil_div(positions, team * most_vectors)
        if chunks <= min(max(most_chunks, idle), device.multiprocessors):
            spread = min(ceil_div(positions, team * _MAX_VECTORS), idle, device.multiprocessors)
            chunks = max(chunks, spread)
            rounds = ceil_div(positions, team * chunks * rows.vectors_a_round)
            vectors = ceil_div(positions, team * chunks * rounds)
            return _Shares("stashed", team, vectors, chunks, rounds)
    return None


def _streamed(device: Device, rows: _Rows, positions: int, pieces: int) -> _Shares:
    """Chunks as short as they can be, so that few bytes are read between their two uses."""
    team, vectors = rows.choices.streamed, rows.vectors_a_round
    groups = ceil_div(pieces * team, _THREADS)
    most = max(_CHUNKS_A_THREAD * team, _BLOCKS_A_MULTIPROCESSOR * device.multiprocessors // groups)
    rounds = ceil_div(positions, team * vectors * most)
    chunks = ceil_div(positions, team * vectors * rounds)
    return _Shares("streamed", team, vectors, chunks, rounds)
