"""`ring_attention`: each device keeps its queries while the keys and values go round.

A step attends to one device's keys and merges the result into a running one. The backward pass
sends the keys round again, with their gradients, and recomputes each step, so nothing is saved for
a step and no device ever holds more than two shares of keys.
"""
# mypy: allow-untyped-calls

import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from cuflash._attention.api import as_returned, results_of
from cuflash._attention.problem import Problem
from cuflash._attention.schema import ROWS, Backend, Reach
from cuflash._core.arrays import Indices
from cuflash._core.formats import AttentionPrecision
from cuflash._mods import Function, MaskMod, ScoreMod
from cuflash.jax._arrays import Arrays, take_arrays, wide
from cuflash.jax._attention import attend, check
from cuflash.jax._choice import as_residual, chosen_in
from cuflash.jax._merge import merge, weight
from cuflash.jax._reverse_only import reverse_only

_State = TypeVar("_State")
_Pieces: TypeAlias = list[Arrays]  # the runs of consecutive tokens that a device holds
_Partial: TypeAlias = tuple[jax.Array, ...]  # an output, not yet rounded, its lse and perhaps max

_RESULTS = ("out", "lse", "max")
_DROPOUT_ROWS = 16  # the kernels draw dropout's bits in blocks, which a piece must not cut
_TOKEN_AXIS = {name: axis for name, row in ROWS.items() if (axis := row.axis("T", "S"))}


def ring_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None = None,
    *,
    axis_name: Hashable,
    value_dim: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Reach | None = None,
    segment_ids: Indices | tuple[Indices, Indices] | None = None,
    softcap: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    seed: ArrayLike | None = None,
    score_mod: ScoreMod | Function | None = None,
    mask_mod: MaskMod | Function | None = None,
    precision: AttentionPrecision = "default",
    deterministic: bool = False,
    backend: Backend = "auto",
    return_lse: bool = False,
    return_max: bool = False,
) -> Any:
    """`attention` on a sequence that is split over the devices of a `shard_map`.

    Device r of `axis_name` passes the r-th run of tokens of q, k, v and `segment_ids`, and gets
    that run of the result. `sinks`, `seed` and a mod's arrays must be the same on all of them. The
    options mean what they would for the whole sequence on one device. With precision="high", 16-bit
    steps run on the float32 kernels. The steps are always merged in float32.

    Raises:
        ValueError, TypeError: As `attention` does, and for dropout on shares whose length is not
            a multiple of 16.
        NotImplementedError: For forward mode, or a second derivative.
    """
    problem, inputs = check(locals())
    wanted = results_of(return_lse, return_max)
    if problem.is_fp8:
        raise TypeError(f"k has dtype {problem.stored.dtype}; in a ring it must match q's")
    if problem.options.dropout and any(n % _DROPOUT_ROWS for n in (problem.queries, problem.keys)):
        raise ValueError(
            f"q and k have {problem.queries} and {problem.keys} tokens on each device; "
            f"with dropout both must be multiples of {_DROPOUT_ROWS}"
        )
    if (precision, backend) == ("high", "hopper"):
        raise ValueError(
            "backend is 'hopper', which has no float32 kernels, and a ring needs those for "
            "precision='high'; pass backend='auto'"
        )
    ring = Ring(problem, axis_name, jax.lax.axis_size(axis_name), return_max)
    return as_returned(_ring_attention(ring, wanted, inputs), wanted)


class Ring(NamedTuple):
    """Where the tokens lie and how they move. `problem` is one device's own share."""

    problem: Problem
    axis_name: Hashable
    size: int
    finds_max: bool = False

    @property
    def hops(self) -> range:
        """For each step, how many devices back its keys come from. A window needs only a few."""
        problem, (left, right) = self.problem, self.problem.reach
        if left is not None and right is not None and problem.queries == problem.keys > 0:
            near = range(-right // problem.keys, 1 - (-left // problem.keys))
            if len(near) < self.size:
                return near
        return range(self.size)

    @property
    def zigzag(self) -> bool:
        """Whether each device takes an early and a late piece, to even out a causal mask's work."""
        problem = self.problem
        unit = 2 * (_DROPOUT_ROWS if problem.options.dropout else 1)
        halves = problem.queries == problem.keys and problem.keys % unit == 0
        return problem.reach[1] == 0 and halves and len(self.hops) == self.size > 1

    def places(self, rank: Any) -> list[Any]:
        """Which pieces of the sequence a device holds."""
        return [rank, 2 * self.size - 1 - rank] if self.zigzag else [rank]

    def shift(self, arrays: _State, hops: int) -> _State:
        if hops % self.size == 0:
            return arrays
        pairs = [(rank, (rank + hops) % self.size) for rank in range(self.size)]
        shifted: _State = jax.lax.ppermute(arrays, self.axis_name, pairs)
        return shifted

    def deal(self, arrays: Arrays) -> _Pieces:
        """From each device's run of tokens to its `places`."""
        if not self.zigzag:
            return [arrays]
        halves = {name: jnp.split(x, 2, _TOKEN_AXIS[name]) for name, x in arrays.items()}
        sent = ({name: pair[half] for name, pair in halves.items()} for half in range(2))
        moves = zip(sent, self._routes(), strict=True)
        return self._swap_on_odd([jax.lax.ppermute(x, self.axis_name, route) for x, route in moves])

    def collect(self, pieces: _Pieces) -> Arrays:
        """The inverse of `deal`."""
        if not self.zigzag:
            return pieces[0]
        first, second = (
            jax.lax.ppermute(piece, self.axis_name, [pair[::-1] for pair in route])
            for piece, route in zip(self._swap_on_odd(pieces), self._routes(), strict=True)
        )
        return {n: jnp.concatenate([first[n], second[n]], _TOKEN_AXIS[n]) for n in first}

    def _routes(self) -> Iterator[list[tuple[int, int]]]:
        """Where the even pieces of the sequence go, then the odd ones."""
        count = 2 * self.size
        for half in range(2):
            yield [(piece // 2, min(piece, count - 1 - piece)) for piece in range(half, count, 2)]

    def _swap_on_odd(self, pieces: _Pieces) -> _Pieces:
        """On an odd device the early piece is the odd one."""
        choose = functools.partial(jnp.where, jax.lax.axis_index(self.axis_name) % 2 == 1)
        return [jax.tree.map(choose, *pieces[::-1]), jax.tree.map(choose, *pieces)]

    def pairs(self, rank: Any, source: Any) -> Iterator[tuple[int, int, Arrays]]:
        """The pieces of queries and keys that meet in a step, and the operands that place them."""
        problem, mine, theirs = self.problem, self.places(rank), self.places(source)
        rows, columns = problem.queries // len(mine), problem.keys // len(mine)
        # Early queries never see late keys.
        for i, j in [(0, 0), (1, 0), (1, 1)] if self.zigzag else [(0, 0)]:
            query, key = mine[i] * rows, theirs[j] * columns
            offset = query - key + self.size * (problem.keys - problem.queries)
            has_mod = problem.options.score_mod or problem.options.mask_mod
            place = {}
            if has_mod or problem.reach != (None, None):
                place["q_offset"] = jnp.int32(offset)
            if has_mod or problem.options.dropout:
                place["origin"] = jnp.array([0, 0, query, key], jnp.int32)
            yield i, j, place

    def circulate(self, step: Callable[..., _State], state: _State, keys: _Pieces) -> _State:
        """Folds `step(state, keys, rank, source)` over the hops."""
        rank, hops = jax.lax.axis_index(self.axis_name), self.hops

        def turn(carry: tuple[_State, _Pieces], hop: jax.Array) -> tuple[Any, None]:
            state, keys = carry
            arriving = self.shift(keys, 1)  # it does not wait for the step, so XLA overlaps them
            return (step(state, keys, rank, (rank - hop) % self.size), arriving), None

        keys = self.shift(keys, hops[0])
        if len(hops) > 1:
            early = jnp.arange(hops[0], hops[-1], dtype=jnp.int32)
            (state, keys), _ = jax.lax.scan(turn, (state, keys), early)
        return step(state, keys, rank, (rank - hops[-1]) % self.size)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _ring_attention(ring: Ring, wanted: tuple[str, ...], inputs: Arrays) -> Arrays:
    inputs = reverse_only("ring_attention", inputs)
    inputs = take_arrays(**inputs, rank=jax.lax.axis_index(ring.axis_name))
    queries, keys = (
        ring.deal({name: inputs[name] for name in names if name in inputs})
        for names in (("q", "q_segments"), ("k", "v", "kv_segments"))
    )
    shared = {name: x for name, x in inputs.items() if name in ("seed", "softcap") or "." in name}
    queries = [piece | shared for piece in queries]
    pieces = []
    for out, lse, *largest in _attend_to_all(ring, queries, keys):
        if "sinks" in inputs:  # one more part, whose output is 0
            sinks = jnp.zeros_like(lse) + inputs["sinks"].astype(lse.dtype)
            out, lse = merge([out, jnp.zeros_like(out)], [lse, sinks])
        results = dict(zip(_RESULTS, (out.astype(ring.problem.dtype), lse, *largest), strict=False))
        pieces.append({name: results[name] for name in wanted})
    return ring.collect(pieces)


def _widened(problem: Problem, inputs: Arrays) -> tuple[Problem, Arrays]:
    """A step rounds its results to its inputs' type, which high precision cannot afford."""
    if not problem.arithmetic.refines or (dtype := wide(problem.dtype)) == problem.dtype:
        return problem, inputs
    options = problem.options._replace(precision="default")  # in float32, that is fine enough
    tensors = {name: inputs[name].astype(dtype) for name in "qkv"}
    return problem._replace(dtype=dtype, options=options), inputs | tensors


def forward_step(
    ring: Ring, queries: _Pieces, results: list[_Partial], keys: _Pieces, rank: Any, source: Any
) -> list[_Partial]:
    """The running results of device `rank`, once it has met the keys of device `source`."""
    parts, names = [[result] for result in results], _RESULTS[: 2 + ring.finds_max]
    for i, j, place in ring.pairs(rank, source):
        problem, inputs = _widened(ring.problem, queries[i] | keys[j] | place)
        parts[i].append(as_returned(attend(problem, names, inputs), names))
    return [
        (*merge(outs, lses), *(functools.reduce(jnp.maximum, x) for x in largest))
        for outs, lses, *largest in (zip(*own, strict=True) for own in parts)
    ]


def backward_step(
    ring: Ring,
    queries: _Pieces,
    rows: _Pieces,
    keys: _Pieces,
    rank: Any,
    source: Any,
    trained: Collection[str] = (),
) -> tuple[_Pieces, _Pieces]:
    """What one step adds to the gradients of q and the `trained` arrays beside it, and of the keys.

    A part with the weight w = exp(its lse - lse) gets w dout as the gradient of its output, and
    w (dout . its output - delta) as that of its lse, where delta = dout . out - dlse.
    """

    def pull(varied: Arrays, problem: Problem, fixed: Arrays, row: Arrays) -> jax.Array:
        part = attend(problem, ("out", "lse"), fixed | varied)
        along: jax.Array = (row["dout"] * part["out"]).sum(axis=-1) - row["delta"]
        return (weight(part["lse"], row["lse"]) * along).sum()

    of_queries, of_keys = _zeros(queries, ["q", *trained]), _zeros(keys, "kv")
    for i, j, place in ring.pairs(rank, source):
        problem, inputs = _widened(ring.problem, queries[i] | keys[j] | place)
        varied = {name: inputs[name] for name in (*"qkv", *trained)}
        found = jax.grad(pull)(varied, problem, inputs, rows[i])
        for sums in (of_queries[i], of_keys[j]):
            sums.update({name: total + found[name] for name, total in sums.items()})
    return of_queries, of_keys


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_to_all(ring: Ring, queries: _Pieces, keys: _Pieces) -> list[_Partial]:
    q, v = queries[0]["q"], keys[0]["v"]
    rows = jnp.zeros_like(q[..., 0], jnp.float32)  # made from q, to be sharded like it
    out = rows[..., None] + jnp.zeros(v.shape[-1], wide(q.dtype))
    nothing = out, *[rows - jnp.inf] * (1 + ring.finds_max)
    step = functools.partial(forward_step, ring, queries)
    return ring.circulate(step, [nothing] * len(queries), keys)


def _forward(ring: Ring, queries: _Pieces, keys: _Pieces) -> tuple[list[_Partial], Any]:
    given: Any = queries[0]
    trained = as_residual(given, [x for x in given if x != "q" and given[x].perturbed])
    queries, keys = custom_vjp_primal_tree_values((queries, keys))
    results = _attend_to_all(ring, queries, keys)
    # No part of an empty row reads its lse, and `jax.debug_infs` would stop at a saved -inf.
    saved = [(out, jnp.where(lse == -jnp.inf, 0, lse)) for out, lse, *_ in results]
    return results, (queries, keys, saved, trained)


def _backward(ring: Ring, saved: Any, cotangents: list[_Partial]) -> tuple[Any, ...]:
    queries, keys, results, choice = saved
    trained = chosen_in(choice)
    cotangents = jax.tree.map(
        lambda x, like: jnp.zeros_like(like) if isinstance(x, SymbolicZero) else x,
        [each[:2] for each in cotangents],
        results,
    )
    rows = [
        {"dout": dout, "lse": lse, "delta": (dout * out).sum(axis=-1) - dlse}
        for (out, lse), (dout, dlse) in zip(results, cotangents, strict=True)
    ]

    def step(sums: tuple[_Pieces, _Pieces], keys: _Pieces, rank: Any, source: Any) -> Any:
        so_far = sums[0], ring.shift(sums[1], 1)  # the keys' gradients follow one step behind them
        return jax.tree.map(
            jnp.add, so_far, backward_step(ring, queries, rows, keys, rank, source, trained)
        )

    nothing = _zeros(queries, ["q", *trained]), _zeros(keys, "kv")
    of_queries, of_keys = ring.circulate(step, nothing, keys)
    of_keys = ring.shift(of_keys, -ring.hops[-1])
    return _rounded(of_queries, queries), _rounded(of_keys, keys)


def _zeros(pieces: _Pieces, names: Collection[str]) -> _Pieces:
    return [{n: jnp.zeros_like(piece[n], wide(piece[n].dtype)) for n in names} for piece in pieces]


def _rounded(sums: _Pieces, primals: _Pieces) -> list[dict[str, jax.Array | None]]:
    """Gradients in their primals' dtype, and None for what has no gradient."""
    like = primals[0].items()
    return [{n: own[n].astype(x.dtype) if n in own else None for n, x in like} for own in sums]


_attend_to_all.defvjp(_forward, _backward, symbolic_zeros=True)
