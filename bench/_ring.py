"""Ring attention: one device runs every rank's steps in turn, with no transfers."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cuflash.jax
from cuflash._core.arrays import Array
from cuflash._cuda.arrays import to_host
from cuflash.bench import _jit
from cuflash.bench._attention import BOTH, Attention, Shape
from cuflash.bench._cases import Case, Run, once
from cuflash.bench._check import Sample, epsilon
from cuflash.jax._arrays import Arrays
from cuflash.jax._attention import check
from cuflash.jax._ring import Ring, backward_step, forward_step


def cases(
    xp: Any,
    shares: Sequence[int] = (2048, 8192, 16384),
    ranks: int = 8,
    heads: int = 16,
    dim: int = 128,
) -> Iterator[Case]:
    """For each number of tokens on a device: the whole sequence on one, and the steps."""
    for share in shares:
        label = f"{ranks} x {share}"
        attention = Attention(xp, Shape(1, ranks * share, heads, heads, dim, True))
        field = {"one device": _jit.contenders(attention)["cuflash"]}
        yield attention.case(BOTH, field, "host", label)
        yield _steps(label, attention, ranks)


def _steps(label: str, attention: Attention, ranks: int) -> Case:
    """Each call is the next step. The last head of every piece must match the one-device call."""
    arrays = {name: _jit.to_jax(array[0]) for name, array in attention.arrays.items()}
    steps = once(lambda: _Steps(arrays, ranks))

    def last_heads(pieces: list[list[Arrays]]) -> dict[str, Array]:
        return {
            f"{name} of piece {i}": _jit.from_jax(attention.xp, array)[:, -1]
            for i, piece in enumerate(itertools.chain(*pieces))
            for name, array in piece.items()
        }

    def samples() -> list[Sample]:
        whole = _one_device(**arrays)
        pieces = last_heads(steps().deal(whole, *whole))
        return [Sample(name, ..., to_host(x).astype(np.float64)) for name, x in pieces.items()]

    def run(direction: str) -> Run:
        step = getattr(steps(), direction)
        meetings = itertools.cycle(itertools.product(range(ranks), repeat=2))
        return Run(lambda: step(*next(meetings)), lambda: last_heads(steps().results()))

    field = {f"{each} step": functools.partial(run, each) for each in ("forward", "backward")}
    return Case(label, field, samples, 2 * epsilon("bfloat16"), timer="host", direction="step")


class _Steps:
    """What each rank holds, once it has taken all the steps of both passes."""

    def __init__(self, arrays: Arrays, ranks: int) -> None:
        tokens, heads, dim = arrays["q"].shape
        share = jnp.zeros((tokens // ranks, heads, dim), arrays["q"].dtype)
        problem, _ = check({"q": share, "k": share, "v": share, "causal": True, "seed": None})
        ring = self._ring = Ring(problem, "ranks", ranks)
        self._piece = piece = len(share) // 2
        self._ranks = [jax.device_put(np.int32(rank)) for rank in range(ranks)]
        self._queries, self._keys = self.deal(arrays, "q"), self.deal(arrays, "k", "v")
        nothing = jnp.zeros((piece, heads, dim)), jnp.full((piece, heads), -jnp.inf, jnp.float32)
        self._results = [[nothing] * 2] * ranks
        self._dq = [[{"q": nothing[0]}] * 2] * ranks
        self._dkv = [[dict.fromkeys("kv", nothing[0])] * 2] * ranks
        meetings = [(rank, (rank - hop) % ranks) for rank in range(ranks) for hop in ring.hops]
        for rank, source in meetings:
            self._results[rank] = self.forward(rank, source)
        self._rows = [
            [_row(own["dout"], *result) for own, result in zip(*pair, strict=True)]
            for pair in zip(self.deal(arrays, "dout"), self._results, strict=True)
        ]
        for rank, source in meetings:
            self._dq[rank], self._dkv[source] = self.backward(rank, source)

    def forward(self, rank: int, source: int) -> Any:
        held = self._queries[rank], self._results[rank], self._keys[source]
        return _forward(self._ring, *held, self._ranks[rank], self._ranks[source])

    def backward(self, rank: int, source: int) -> Any:
        sums = self._dq[rank], self._dkv[source]
        held = self._queries[rank], self._rows[rank], self._keys[source]
        return _backward(self._ring, sums, *held, self._ranks[rank], self._ranks[source])

    def results(self) -> list[list[Arrays]]:
        """Each rank's pieces of what `_one_device` gives."""
        return [
            [{"out": out} | dq | dkv for (out, _), dq, dkv in zip(*own, strict=True)]
            for own in zip(self._results, self._dq, self._dkv, strict=True)
        ]

    def deal(self, arrays: Arrays, *names: str) -> list[list[Arrays]]:
        return [
            [
                {name: _cut(arrays[name], place, self._piece) for name in names}
                for place in self._ring.places(rank)
            ]
            for rank in range(self._ring.size)
        ]


_forward = jax.jit(forward_step, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _backward(ring: Ring, sums: Any, *held: Any) -> Any:
    return jax.tree.map(jnp.add, sums, backward_step(ring, *held))


@jax.jit
def _one_device(dout: jax.Array, k: jax.Array, q: jax.Array, v: jax.Array) -> Arrays:
    """The output, and each gradient under its input's name."""
    results = _jit.both_passes(functools.partial(cuflash.jax.attention, causal=True), q, k, v, dout)
    return dict(zip(("out", "q", "k", "v"), results, strict=True))


@functools.partial(jax.jit, static_argnums=2)
def _cut(array: jax.Array, place: int, length: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, place * length, length)


@jax.jit
def _row(dout: jax.Array, out: jax.Array, lse: jax.Array) -> Arrays:
    return {"dout": dout.astype(out.dtype), "lse": lse, "delta": (dout * out).sum(axis=-1)}
