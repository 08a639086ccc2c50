"""Forward mode and second derivatives in NumPy, on the forward pass's tiles and options.

The formulas, and their names, are those at the top of jvp.cu and hvp.cu. Each tile of queries
first runs the forward pass, so that its weights are final in the sweeps that follow.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from cuflash._attention.cpu import (
    _add_to,
    _attend,
    _by_head,
    _divisor,
    _grouped,
    _load,
    _times,
    _wide,
)
from cuflash._attention.cpu_variants import Scores, Sequence, sequences, tile_of
from cuflash._attention.problem import Problem, refuse_unknown_curve
from cuflash._attention.schema import directions_in, tangent
from cuflash._core.arrays import Array


@np.errstate(all="ignore")
def jvp(problem: Problem, arrays: Mapping[str, Array]) -> None:
    """Writes tout, and whichever of out, lse, max and tlse are in `arrays`.

    Reads what `cpu.forward` reads, and the tangents that are there. With those of two directions,
    tout and tlse are the second derivatives along both.
    """
    directions, views = directions_in(arrays), _by_head(problem, arrays)
    if directions[1:]:
        refuse_unknown_curve(problem)
    for name in views.keys() & {"out", "lse", "max", "tout", "tlse"}:  # what a padded row keeps
        views[name][...] = -np.inf if name in ("lse", "max") else 0
    for rows in _all_rows(problem, arrays, views):
        tout, tlse = rows.second_tangents() if directions[1:] else rows.tangents("t")
        found = {"out": rows.out, "lse": rows.lse, "tout": tout, "tlse": tlse}
        for name in found.keys() & views.keys():
            rows.views[name][..., rows.span, :] = found[name]


@np.errstate(all="ignore")
def hvp(problem: Problem, arrays: Mapping[str, Array]) -> None:
    """Writes the gradients' tangents to dq, dk, dv, and whichever of dbias and dsinks are there.

    Reads what `jvp` reads, dout and, if it is there, dlse.
    """
    refuse_unknown_curve(problem)
    summed = arrays.keys() & {"dk", "dv", "dbias", "dsinks"}
    sums = {name: np.zeros(arrays[name].shape, _wide(problem)) for name in summed}
    working = {**arrays, **sums}
    views = _by_head(problem, working)
    views["dq"][...] = 0
    for rows in _all_rows(problem, working, views):
        _hvp_rows(rows)
    for name, total in sums.items():
        arrays[name][...] = total


class _Motion(NamedTuple):
    """The tangents of a tile's scaled products, and of its logits before and after the mod."""

    products: Array
    before_mod: Array
    logits: Array


class _Tile(NamedTuple):
    columns: slice
    scores: Scores
    weights: Array

    def seen(self, values: Array) -> Array:
        """Where a key has no weight, features may give anything."""
        return np.where(self.weights == 0, 0, values)


class _Rows:
    """One tile of queries, after its forward pass."""

    def __init__(self, sequence: Sequence, views: Mapping[str, Array], span: slice) -> None:
        self.sequence, self.problem, self.views, self.span = sequence, sequence.problem, views, span
        self.out, self._peak, total = _attend(sequence, views, span)
        self.lse, self._divisor = self._peak + np.log(total), _divisor(total)
        self.sink_weight = np.exp(sequence.sink(total.dtype) - self._peak) / self._divisor

    def load(self, name: str, span: slice) -> Array:
        """A wide copy of a tile. A tangent that is not there is 0."""
        if name in self.views:
            return _load(self.problem, self.views[name], span)
        return np.zeros_like(self.load(self.problem.row(name).name, span))

    def products(self, queries: str, keys: str, tile: slice) -> Array:
        return _times(self.load(queries, self.span), self.load(keys, tile).mT)

    def tiles(self, *, curve: bool = False) -> Iterator[_Tile]:
        for columns, visible in self.sequence.key_tiles(self.span):
            products = self.products("q", "k", columns)
            scores = self.sequence.scores(
                products, self.span, columns, visible, slopes=True, curve=curve
            )
            yield _Tile(columns, scores, np.exp(scores.logits - self._peak) / self._divisor)

    def motion(self, tile: _Tile, direction: str) -> _Motion:
        products = self.products(tangent("q", direction), "k", tile.columns)
        products = self.problem.scale * (
            products + self.products("q", tangent("k", direction), tile.columns)
        )
        before_mod = products * tile.scores.cap_slope
        if (bias := self.sequence.operands.get(tangent("bias", direction))) is not None:
            before_mod += tile_of(bias, self.span, tile.columns).astype(products.dtype)
        return _Motion(products, before_mod, tile.seen(before_mod * tile.scores.mod_slope))

    def sink_rate(self, direction: str) -> Array:
        rates = np.asarray(self.sequence.operands.get(tangent("sinks", direction), 0))
        return np.where(self.sink_weight == 0, 0, rates[..., None, None].astype(self.out.dtype))

    def weigh(self, terms: Array, tile: _Tile, values: str) -> Array:
        kept = self.sequence.dropped(terms, self.span, tile.columns)
        return _times(kept, self.load(values, tile.columns))

    def tlse(self, direction: str) -> Array:
        terms = (x.weights * self.motion(x, direction).logits for x in self.tiles())
        sums = (x.sum(axis=-1, keepdims=True) for x in terms)
        return sum(sums, self.sink_weight * self.sink_rate(direction))

    def tangents(self, direction: str) -> tuple[Array, Array]:
        """Those of out and lse."""
        tout, tlse = np.zeros_like(self.out), self.tlse(direction)
        for tile in self.tiles():
            tout += self.weigh(
                tile.weights * (self.motion(tile, direction).logits - tlse), tile, "v"
            )
            tout += self.weigh(tile.weights, tile, tangent("v", direction))
        return tout, tlse

    def second_tangents(self) -> tuple[Array, Array]:
        """Those along "t" and then "u"."""
        by_t, by_u, tout = self.tlse("t"), self.tlse("u"), np.zeros_like(self.out)
        tlse = self.sink_weight * (self.sink_rate("t") - by_t) * (self.sink_rate("u") - by_u)
        for tile in self.tiles(curve=True):
            scores, t, u = tile.scores, self.motion(tile, "t"), self.motion(tile, "u")
            cross = self.products("tq", "uk", tile.columns) + self.products(
                "uq", "tk", tile.columns
            )
            capped = (
                self.problem.scale * cross * scores.cap_slope
                + scores.cap_curve * t.products * u.products
            )
            logits = capped * scores.mod_slope + scores.mod_curve * t.before_mod * u.before_mod
            terms = tile.weights * (tile.seen(logits) + (t.logits - by_t) * (u.logits - by_u))
            tlse += terms.sum(axis=-1, keepdims=True)
            tout += self.weigh(terms, tile, "v")
            tout += self.weigh(tile.weights * (t.logits - by_t), tile, "uv")
            tout += self.weigh(tile.weights * (u.logits - by_u), tile, "tv")
        return tout - tlse * self.out, tlse


def _all_rows(
    problem: Problem, arrays: Mapping[str, Array], views: Mapping[str, Array]
) -> Iterator[_Rows]:
    for sequence in sequences(problem, arrays):
        own = {name: view[sequence.index] for name, view in views.items()}
        for span in sequence.query_tiles():
            yield _Rows(sequence, own, span)


def _hvp_rows(rows: _Rows) -> None:
    problem, views, span, operands = rows.problem, rows.views, rows.span, rows.sequence.operands
    q, tq, dout = (rows.load(name, span) for name in ("q", "tq", "dout"))
    tout, tlse = rows.tangents("t")
    delta, tdelta = ((dout * x).sum(axis=-1, keepdims=True) for x in (rows.out, tout))
    if "dlse" in views:
        delta -= views["dlse"][..., span, :]
    if "dsinks" in operands:
        terms = -rows.sink_weight * ((rows.sink_rate("t") - tlse) * delta + tdelta)
        _add_to(operands["dsinks"][..., None, None], np.where(rows.sink_weight == 0, 0, terms))

    dq = np.zeros_like(q)
    for tile in rows.tiles(curve=True):
        columns, scores, moved = tile.columns, tile.scores, rows.motion(tile, "t")
        dp, tdp = (
            rows.sequence.dropped(rows.products("dout", x, columns), span, columns)
            for x in ("v", "tv")
        )
        tweights = tile.weights * (moved.logits - tlse)
        ds = tile.weights * (dp - delta)
        tds = tweights * (dp - delta) + tile.weights * (tdp - tdelta)
        ds, tds = (
            ds * scores.mod_slope,
            tds * scores.mod_slope + ds * scores.mod_curve * moved.before_mod,
        )
        if "dbias" in operands:
            _add_to(tile_of(operands["dbias"], span, columns), tile.seen(tds))
        ds, tds = (
            ds * scores.cap_slope,
            tds * scores.cap_slope + ds * scores.cap_curve * moved.products,
        )
        ds, tds = problem.scale * tile.seen(ds), problem.scale * tile.seen(tds)
        dq += _times(tds, rows.load("k", columns)) + _times(ds, rows.load("tk", columns))
        kept = rows.sequence.dropped(tweights, span, columns)
        for name, terms in (("dk", tds.mT @ q + ds.mT @ tq), ("dv", kept.mT @ dout)):
            views[name][..., columns, :] += _grouped(terms, problem.kv_heads).sum(axis=-3)
    views["dq"][..., span, :] = dq
