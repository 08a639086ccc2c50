"""Measures results against float64 in bounded memory and, for long inputs, bounded time."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from cuflash import reference
from cuflash._core.arrays import Array
from cuflash._cuda.arrays import to_host

BlockOptions: TypeAlias = Callable[[int, int, Array, Array], dict[str, Any]]
"""The reference's options for an example, a head, a column of queries and a row of keys."""
Part: TypeAlias = Callable[[int, int], tuple[int, ...]]
"""From an example and a head to the index of their part of an array."""

RESULTS = ("out", "dq", "dk", "dv")

_BLOCK_PAIRS = 1 << 22  # the reference sees this many scores at once, or _FEWEST_ROWS rows
_FEWEST_ROWS = 16
_SAMPLED_SPANS = 3


class WrongResultError(Exception):
    """A result is too far from float64 to be worth timing."""


class Sample(NamedTuple):
    """What `results[result][at]` should be."""

    result: str
    at: Any
    exact: Array  # NumPy's, in float64

    def squares(self, result: Array) -> Array:
        """The squared norms of the error, of `exact`, and of the error of merely rounding that."""
        with np.errstate(over="ignore"):
            found, rounded = to_host(result[self.at]), self.exact.astype(result.dtype)
        error, floor = (x.astype(np.float64) - self.exact for x in (found, rounded))
        return np.array([np.square(x).sum() for x in (error, self.exact, floor)])


def epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(np.dtype(dtype)).eps)  # type: ignore[no-untyped-call]


def sum_limit(dtype: str) -> float:
    """For a result that is summed in float32 and rounded once."""
    return max(epsilon(dtype), 64 * epsilon("float32"))


def verify(results: Mapping[str, Array], samples: Iterable[Sample], limit: float) -> float:
    """The worst relative error of a sample, if every element of every result is finite.

    Each sample is judged alone, so that large values cannot hide a fault among small ones. `limit`
    is for the part of its error that the result's own rounding does not explain.
    """
    for name, result in results.items():
        if not np.isfinite(result.astype(np.float32, copy=False)).all():
            raise WrongResultError(f"{name} is not finite")
    worst = 0.0
    for sample in samples:
        error, norm, floor = sample.squares(results[sample.result])
        relative = math.sqrt(error / norm) if norm else math.inf if error else 0.0
        if not abs(error - floor) <= limit**2 * norm:
            raise WrongResultError(
                f"relative error {relative:.2g} in {sample.result}, over {limit:.2g}"
            )
        worst = max(worst, relative)
    return worst


class Error(NamedTuple):
    """The norm of result - exact, over two other norms. None where that other norm is zero."""

    relative: float | None  # over the exact result's
    over_floor: float | None  # over the error of merely rounding the exact result to the dtype


class Exact:
    """Float64 attention for arrays of rank 4, a block of queries at a time.

    If there are more than `budget` scores, only a sample is computed: the first and last key head
    of the batch, and spans of queries at the start, middle and end. Every query adds to dk and
    dv, so `dout` is then zero outside the sample, and the gradients to check must come from it.
    Without a `dout` among the inputs, there are no gradients, and one head stands for its group.
    """

    def __init__(
        self,
        inputs: Mapping[str, Array],
        budget: int,
        *,
        causal: bool,
        window: tuple[int, int] | None = None,  # only with `causal`
        scale: float | None = None,
        lengths: Sequence[int] | None = None,  # how many keys of each example are real
        options: BlockOptions = lambda *block: {},
        start_only: bool = False,  # one block, whose indices are then the call's own
        group_ends: bool = False,  # a sample has only the first and last head of a group
        maxima: bool = False,  # whether each row's largest logit is checked too
        trained: Mapping[str, Part] = {},  # a score mod's arrays whose gradients are checked
        track: Callable[[list[Any]], Iterable[Any]] = iter,
    ) -> None:
        q, k, v = (inputs[name] for name in "qkv")
        dout: Array = inputs.get("dout")
        batch, queries, heads, _ = q.shape
        keys, kv_heads = k.shape[1:3]
        group = heads // kv_heads
        pairs, rows = list(itertools.product(range(batch), range(kv_heads))), np.arange(queries)
        self.whole = batch * heads * queries * keys <= budget and not start_only
        if not self.whole:
            pairs = sorted({pairs[0], pairs[-1]})
            rows = _spans(queries, budget // (len(pairs) * group * keys))
        blocks = _blocks(rows, max(_FEWEST_ROWS, _BLOCK_PAIRS // keys))
        members = [*range(1 if dout is None else group)]  # a key's gradient sums over its group
        if group_ends and not self.whole:
            del members[1:-1]
        work = list(itertools.product(pairs, members, blocks))[: 1 if start_only else None]
        sample = f"{len(rows)} queries of {len(pairs) * len(members)} head(s)"
        self.coverage = "every element" if self.whole else sample
        sparse: Array = None if dout is None else np.zeros_like(dout)
        self.dout = sparse
        self.samples: list[Sample] = []

        sums: dict[tuple[str, int, int], Array] = {}
        dmod: dict[str, dict[tuple[int, ...], Array]] = {name: {} for name in trained}
        for (b, g), member, block in track(work):
            h, real = g * group + member, lengths[b] if lengths else keys
            # The causal mask lines the last query up with the last key, so cut the keys there.
            seen = max(0, block.stop + real - queries) if causal else real
            own, others = np.s_[b, block, h : h + 1], np.s_[b, :seen, g : g + 1]
            more = options(b, h, np.arange(queries)[block, None], np.arange(seen))
            out, backward = reference.attention_vjp(
                *map(to_host, (q[own], k[others], v[others])),
                **{"causal": causal, "window": window, "scale": scale, **more},
                return_max=maxima,
            )
            if maxima:
                out, largest = out
                self.samples.append(Sample("max", own, largest))
            self.samples.append(Sample("out", own, out))
            if dout is None:
                continue
            sparse[own] = dout[own]
            grads = backward(to_host(dout[own]), wrt=[*trained] or None)
            self.samples.append(Sample("dq", own, grads.dq))
            if grads.dbias is not None:  # of a bias that is (H, T, S)
                self.samples.append(Sample("dbias", np.s_[h, block, :seen], grads.dbias))
            for name, parts in dmod.items():
                at = trained[name](b, h)
                parts[at] = parts.get(at, 0) + grads.dmod[name][(0,) * len(at)]
            for name, part in (("dk", grads.dk), ("dv", grads.dv)):
                sums.setdefault((name, b, g), np.zeros((keys, part.shape[-1])))[:seen] += part[:, 0]
        self.samples += [Sample(name, np.s_[b, :, g], x) for (name, b, g), x in sums.items()]
        for name, parts in dmod.items():  # as one sample, for a lone sum may be near zero
            where = tuple(np.transpose([*parts]))
            self.samples.append(Sample(f"dmod.{name}", where, np.stack([*parts.values()])))

    def error(self, name: str, result: Array) -> Error:
        """How far `result` is from the exact one of that name in RESULTS, over all samples."""
        squares = [sample.squares(result) for sample in self.samples if sample.result == name]
        distance, *norms = np.sqrt(np.sum(squares, axis=0)).tolist()
        return Error(*(distance / norm if norm else None for norm in norms))


def _spans(queries: int, affordable: int) -> Array:
    length = min(queries, max(_FEWEST_ROWS, affordable // _SAMPLED_SPANS))
    starts = np.linspace(0, queries - length, _SAMPLED_SPANS, dtype=int)
    return np.unique(starts[:, None] + np.arange(length))


def _blocks(rows: Array, most: int) -> list[slice]:
    """Cuts `rows` into runs of at most `most` consecutive queries."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    return [
        slice(start, min(start + most, int(run[-1]) + 1))
        for run in runs
        for start in run[::most].tolist()
    ]
