"""Attention and its gradients, straight from the definition, with the whole T x S matrix."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from cuflash.reference._dropout import kept
from cuflash.reference._pages import over_pages
from cuflash.reference._quantize import FP8
from cuflash.reference._variant import (
    Floats,
    Ints,
    Pairs,
    Variant,
    Watch,
    as_columns,
    as_rows,
)

_STEP = 2.0**-17  # of a central difference: its rounding and its truncation are both near 1e-11


@dataclass(frozen=True)
class Gradients:
    """What `backward` returns. Each has its input's shape, or is None if not asked for."""

    dq: Floats
    dk: Floats
    dv: Floats | Any = None  # with `value_dim`, dk holds it
    dbias: Floats | None = None
    dsinks: Floats | None = None
    dmod: ClassVar[Mapping[str, Floats]] = MappingProxyType({})  # so `vars` gives only arrays


@dataclass(frozen=True)
class _WithMod(Gradients):
    dmod: Mapping[str, Floats] = field(default_factory=dict)  # type: ignore[misc]


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None = None,
    *,
    page_table: ArrayLike | None = None,
    **options: Any,
) -> Any:
    """`cuflash.attention` in float64, whatever the inputs' dtype. Memory grows with T x S.

    It takes every option that bears on the exact result, so not `precision`, `deterministic`,
    `backend` or `out`. A mod needs its NumPy twin.
    """
    given = {"q": q, "k": k, "v": v, "page_table": page_table, **options}
    return over_pages(_unpaged, given)


def _unpaged(return_lse: bool = False, return_max: bool = False, **arguments: Any) -> Any:
    return Dense(**arguments).returned(return_lse, return_max)


def attention_vjp(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None = None,
    *,
    return_lse: bool = False,
    return_max: bool = False,
    **options: Any,
) -> tuple[Any, Callable[..., Gradients]]:
    """`cuflash.attention_vjp` in float64. It takes `attention`'s arguments, but no `page_table`."""
    if options.pop("page_table", None) is not None:
        raise ValueError("page_table is given, and a paged call has no gradients")
    refuse_fp8(k, options)
    dense = Dense(q, k, v, **options)
    return dense.returned(return_lse, return_max), dense.backward


def refuse_fp8(k: ArrayLike, options: Mapping[str, Any]) -> None:
    """`Dense` applies the scales first, so its derivatives would be those of the scaled arrays."""
    has_scales = any(options.get(name) is not None for name in ("k_scale", "v_scale"))
    if has_scales or np.asarray(k).dtype == FP8:
        raise ValueError(f"k is {FP8} or a scale is given, and an FP8 call has no gradients")


def _scaled(by_head: Floats, scale: ArrayLike | None) -> Floats:
    return by_head if scale is None else by_head * np.asarray(scale, np.float64)[..., None, None]


class Dense:
    """A forward pass with every intermediate kept, each as (..., H, rows, columns).

    The stages of a logit that are kept are `capped`, `biased` and `logits`.
    """

    def __init__(
        self,
        q: ArrayLike,
        k: ArrayLike,
        v: ArrayLike | None,
        value_dim: int | None = None,
        **options: Any,
    ) -> None:
        if (v is None) == (value_dim is None):
            raise TypeError("either v or value_dim must be given, and not both")
        if value_dim is not None and not 1 <= value_dim <= np.shape(k)[-1]:
            raise ValueError(f"value_dim is {value_dim}; it must be from 1 to k's head dim")
        self.value_dim, v = value_dim, np.asarray(k)[..., :value_dim] if v is None else v
        variant = self.variant = Variant(**options)
        q, k, v = self.by_head(q), self.by_head(k), self.by_head(v)
        k, v = _scaled(k, variant.k_scale), _scaled(v, variant.v_scale)
        pairs = self.pairs = Pairs((*q.shape[:-1], k.shape[-2]), variant)
        self.group = q.shape[-3] // k.shape[-3]
        self.scale = q.shape[-1] ** -0.5 if variant.scale is None else float(variant.scale)
        self.real = as_rows(pairs.queries.real)
        real_keys = as_columns(pairs.keys.real).swapaxes(-1, -2)
        self.q = np.where(self.real, q, 0)
        self.k, self.v = (np.where(real_keys, x, 0).repeat(self.group, axis=-3) for x in (k, v))

        self.visible = pairs.visible()
        self._find_logits()
        self._find_weights()
        self.kept: Floats | float = 1.0  # what dropout multiplies each weight by
        if variant.dropout:
            if variant.seed is None:
                raise ValueError("dropout needs a seed")
            place = (pairs.example, pairs.head, pairs.i, pairs.kv_pos)
            self.kept = kept(variant.dropout, int(variant.seed), *place) / (1 - variant.dropout)
        self.out = self._over_keys(self.weights * self.kept, self.v)

    def _find_logits(self) -> None:
        variant, pairs = self.variant, self.pairs
        scores = self.scale * (self.q @ transpose(self.k))
        if variant.softcap is not None:
            scores = variant.softcap * np.tanh(scores / variant.softcap)
        self.capped = scores
        if variant.bias is not None:
            bias = np.asarray(variant.bias).astype(np.float64)
            self.visible &= bias != -np.inf
            scores = scores + np.where(self.visible, bias, 0)
        if variant.alibi_slopes is not None:
            slopes = np.asarray(variant.alibi_slopes, np.float64)[..., None, None]
            scores = scores - slopes * abs(pairs.q_pos - pairs.kv_pos)
        self.biased = scores
        if variant.score_mod is not None:
            scores = self.modified(scores)
        self.visible &= scores != -np.inf
        self.logits = np.where(self.visible, scores, -np.inf)

    def _find_weights(self) -> None:
        """A sink is one more key, whose value is 0. No sink is a sink of -inf."""
        sinks = -np.inf if self.variant.sinks is None else self.variant.sinks
        sinks = np.asarray(sinks).astype(np.float64)[..., None, None]
        sink = self.sink = np.where(self.real, sinks, -np.inf)
        self.max = self.logits.max(axis=-1, keepdims=True, initial=-np.inf)
        peak = np.maximum(self.max, sink)
        empty = peak == -np.inf
        peak = np.where(empty, 0, peak)
        of_keys, of_sink = np.exp(self.logits - peak), np.exp(sink - peak)
        total = np.where(empty, 1, of_keys.sum(axis=-1, keepdims=True) + of_sink)
        self.weights, self.sink_weight = of_keys / total, of_sink / total
        self.lse = np.where(empty, -np.inf, peak + np.log(total))

    def modified(self, scores: Floats, watch: Watch | None = None) -> Floats:
        """`score_mod` of the visible scores."""
        return self.pairs.apply(self.variant.score_mod, self.visible, watch, score=scores)

    def mod_slope(self, scores: Floats) -> Floats | float:
        """The derivative of `score_mod` at these scores."""
        if self.variant.score_mod is None:
            return 1.0
        step = _STEP * np.maximum(1, np.sqrt(abs(scores)))
        above, below = scores + step, scores - step
        return (self.modified(above) - self.modified(below)) / (above - below)

    @property
    def mod_floats(self) -> dict[str, Floats]:
        """The score mod's float arrays."""
        given = {
            x: np.asarray(y) for x, y in getattr(self.variant.score_mod, "_arrays", {}).items()
        }
        return {x: y for x, y in given.items() if y.dtype.kind not in "biu" and x[0] != "_"}

    def mod_places(self, name: str) -> Ints:
        """The flat place of each read of an array, as (reads, ..., H, T, S)."""
        self.modified(self.biased, watch := Watch(name))
        places = np.zeros((len(watch.places), *self.biased.shape), np.int64)
        for own, seen in zip(places, watch.places, strict=True):
            own[self.visible] = seen
        return places

    def read_slopes(self, name: str, places: Ints, scores: Floats) -> Floats:
        """The derivative of `score_mod` by the element at each of `mod_places`, counted once."""
        slopes = np.zeros(places.shape)
        for number, own in enumerate(places):
            at = own[self.visible]
            size = abs(self.mod_floats[name].ravel()[at].astype(np.float64))
            step = _STEP * np.maximum(1, np.sqrt(np.nan_to_num(size, posinf=0)))
            above, below = (self.modified(scores, Watch(name, at, x)) for x in (step, -step))
            slopes[number][self.visible] = (above - below)[self.visible] / (2 * step)
            slopes[number] *= (own != places[:number]).all(axis=0)
        return slopes

    def cap_slope(self) -> Floats | float:
        """The derivative of the soft cap."""
        if self.variant.softcap is None:
            return 1.0
        return np.where(self.visible, 1 - np.square(self.capped / self.variant.softcap), 0)

    def cotangents(self, dout: ArrayLike, dlse: ArrayLike | None) -> tuple[Floats, Floats]:
        """Both by head, and 0 in the rows where they count for nothing."""
        dlse = 0 if dlse is None else self.by_head(np.expand_dims(dlse, -1))
        return np.where(self.real, self.by_head(dout), 0), np.where(self.lse == -np.inf, 0, dlse)

    def dlogits(self, dout: Floats, dlse: Floats) -> tuple[Floats, Floats]:
        """The gradient of the logits, and of each row's sink, for these `cotangents`."""
        dweights = np.where(self.visible, self.kept * (dout @ transpose(self.v)), 0)
        mean = (self.weights * dweights).sum(axis=-1, keepdims=True)
        of_keys = np.where(self.visible, self.weights * (dweights - mean + dlse), 0)
        return of_keys, self.sink_weight * (dlse - mean)

    def backward(
        self, dout: ArrayLike, dlse: ArrayLike | None = None, *, wrt: Collection[str] | None = None
    ) -> Gradients:
        """The gradients of sum(dout * out) + sum(dlse * lse)."""
        options = {"bias": self.variant.bias, "sinks": self.variant.sinks}
        arrays = {} if wrt is None else self.mod_floats
        if unknown := [x for x in wrt or () if options.get(x) is None and x not in arrays]:
            raise ValueError(f"wrt has {unknown[0]!r}, which is no array with a gradient here")
        bias, sinks = (x if wrt is None or name in wrt else None for name, x in options.items())
        dout, dlse = self.cotangents(dout, dlse)
        dlogits, dsink = self.dlogits(dout, dlse)
        dbiased = dlogits * self.mod_slope(self.biased)
        dproducts = self.scale * dbiased * self.cap_slope()
        found = Gradients(
            dq=self.like_q(self._over_keys(dproducts, self.k)),
            dk=self.like_k(self._over_queries(dproducts, self.q)),
            dv=self.like_k(self._over_queries(self.weights * self.kept, dout)),
            dbias=None if bias is None else summed_to(np.shape(bias), dbiased),
            dsinks=None if sinks is None else summed_to(np.shape(sinks), dsink.sum(axis=(-2, -1))),
        )
        if self.value_dim is not None:
            found.dk[..., : self.value_dim] += found.dv
            found = replace(found, dv=None)
        dmod = {name: self._dmod(name, dlogits) for name in wrt or () if name in arrays}
        return _WithMod(**vars(found), dmod=dmod) if dmod else found

    def _dmod(self, name: str, dlogits: Floats) -> Floats:
        places = self.mod_places(name)
        terms = dlogits * self.read_slopes(name, places, self.biased)
        return summed_at(self.mod_floats[name].shape, places, terms)

    def _over_keys(self, matrix: Floats, array: Floats) -> Floats:
        return _by_sequence(matrix, array, self.pairs.queries.spans, self.pairs.keys.spans)

    def _over_queries(self, matrix: Floats, array: Floats) -> Floats:
        spans = self.pairs.keys.spans, self.pairs.queries.spans
        return _by_sequence(transpose(matrix), array, *spans)

    @staticmethod
    def by_head(array: ArrayLike) -> Floats:
        """From (..., length, heads, width) to (..., heads, length, width)."""
        return np.asarray(array).swapaxes(-3, -2).astype(np.float64, order="C")

    def returned(self, return_lse: bool, return_max: bool) -> Any:
        """What `attention` gives."""
        asked = [self.lse] * bool(return_lse) + [self.max] * bool(return_max)
        out, more = self.like_q(self.out), [self.like_q(x)[..., 0] for x in asked]
        return (out, *more) if more else out

    @staticmethod
    def like_q(array: Floats) -> Floats:
        """From (..., H, T, width) to (..., T, H, width)."""
        return array.swapaxes(-3, -2)

    def like_k(self, array: Floats) -> Floats:
        """From (..., H, S, width) to (..., S, Hkv, width), summing the heads that share a key."""
        *batch, heads, keys, width = array.shape
        groups = array.reshape(*batch, heads // self.group, self.group, keys, width)
        return self.like_q(groups.sum(axis=-3))


def transpose(matrices: Floats) -> Floats:
    return matrices.swapaxes(-1, -2)


def summed_to(shape: tuple[int, ...], array: Floats) -> Floats:
    """The sum over the axes along which `shape` broadcasts against the array's."""
    sizes = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    return np.reshape(array.sum(axis=axes), shape)


def summed_at(shape: tuple[int, ...], places: Ints, terms: Floats) -> Floats:
    """An array of this shape, with the sum of the terms that have each flat place."""
    total = np.zeros(shape)
    np.add.at(total.reshape(-1), places, terms)
    return total


def _by_sequence(matrix: Floats, array: Floats, rows: list[slice], columns: list[slice]) -> Floats:
    """matrix @ array, one packed sequence at a time, so that a NaN stays in its own."""
    result = np.zeros((*matrix.shape[:-1], array.shape[-1]))
    for own, other in zip(rows, columns, strict=True):
        result[..., own, :] = matrix[..., own, other] @ array[..., other, :]
    return result
