"""How far forward mode and second derivatives may lie from the float64 reference.

The roundings are those of _tolerance.py. Here each quantity carries its error along, through the
formulas at the top of jvp.cu and hvp.cu. The values that results are held to are the reference's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cuflash._attention.schema import MOVING
from cuflash._core.arrays import Array
from cuflash.reference import _tangents as exact
from cuflash.reference._attention import Dense, summed_to, transpose
from cuflash.testing._tangents import split
from cuflash.testing._tolerance import (
    _SPREAD,
    _TINY,
    Arithmetic,
    Expected,
    _change,
    _Errors,
    _flushed,
    _run,
    _size,
    _sum,
    expect,
)

_SECOND_DIFFERENCE = 2.0**-22  # the relative error of the reference's curve of a score mod


@dataclass(frozen=True)
class _Rough:
    """A value, the most that it may be off, and the relative error of each step taken with it."""

    value: Array
    error: Array
    step: float

    def _new(self, value: Array, error: Array) -> "_Rough":
        return _Rough(value, error + self.step * abs(value) + _TINY, self.step)

    def __add__(self, other: "_Rough") -> "_Rough":
        return self._new(self.value + other.value, self.error + other.error)

    def __sub__(self, other: "_Rough") -> "_Rough":
        return self._new(self.value - other.value, self.error + other.error)

    def __mul__(self, other: "_Rough") -> "_Rough":
        error = self.error * (abs(other.value) + other.error) + abs(self.value) * other.error
        return self._new(self.value * other.value, error)

    def widened(self, error: Array) -> "_Rough":
        return _Rough(self.value, self.error + error, self.step)

    def where(self, kept: Array) -> "_Rough":
        return _Rough(np.where(kept, self.value, 0), np.where(kept, self.error, 0), self.step)

    def transposed(self) -> "_Rough":
        return _Rough(transpose(self.value), transpose(self.error), self.step)

    def __matmul__(self, b: Array) -> "_Rough":
        """A bias that the errors share may follow the values' signs, or may not."""
        leaning = abs(self.error @ b) + abs(np.copysign(self.error, self.value) @ b)
        likely = leaning + _SPREAD * np.sqrt(np.square(self.error) @ np.square(b))
        error = np.minimum(likely, self.error @ abs(b)) + _flushed(self.value, b)
        return self._new(self.value @ b, error)


class _Model:
    """A forward pass's quantities, with their errors."""

    def __init__(self, dense: Dense, rounding: Arithmetic) -> None:
        self.dense, self.rounding, errors = dense, rounding, _Errors(dense, rounding)
        self.rough = rough = partial(_Rough, step=errors.step)
        self.scale, self.kept = rough(dense.scale, 0), rough(dense.kept, 0)
        self.weights = rough(dense.weights, errors.weights).where(dense.visible)
        self.sink_weight = rough(dense.sink_weight, errors.sink_weight)
        cap = dense.variant.softcap or np.inf
        self.cap_slope = rough(dense.cap_slope(), errors.cap_slope)
        self.cap_curve = rough(
            exact.cap_curve(dense), 2 * (errors.cap_slope + errors.capped / cap) / cap
        )
        self.mod_slope = rough(dense.mod_slope(dense.biased), errors.of_mod_slope(dense.mod_slope))
        curve = partial(exact.mod_curve, dense)
        self.mod_curve = rough(curve(dense.biased), errors.of_mod_slope(curve))
        if dense.variant.score_mod is not None:  # a second difference cannot be trusted at a kink
            kink = _change(curve, dense.biased, 2 * exact.curve_step(dense.biased))
            self.mod_curve = self.mod_curve.widened(
                kink + _SECOND_DIFFERENCE * (1 + _size(dense.logits))
            )

    def products(self, *pairs: tuple[Array, Array]) -> _Rough:
        """The sum of each a @ b^T, taken in one run."""
        a, b = (np.concatenate(side, axis=-1) for side in zip(*pairs, strict=True))
        return self.rough(a @ transpose(b), self.rounding.of_inputs(a, b)).where(self.dense.visible)

    def operand(self, terms: _Rough, length: int, gain: Array = 1.0) -> _Rough:
        """Terms as they enter a product, in which a sum may have `length` of them."""
        terms = terms.where(self.dense.visible)
        size = abs(terms.value) + terms.error
        return terms.widened(self.rounding.of_operand(size, length, gain))

    def weigh(self, terms: _Rough, values: Array) -> _Rough:
        kept = self.operand(terms * self.kept, 3 * _run(self.dense.k), self.dense.kept)
        weighed: _Rough = kept @ values
        return weighed

    def mean(self, rates: _Rough, of_sink: _Rough) -> _Rough:
        terms = (self.weights * rates).where(self.dense.visible)
        terms = terms.widened(self.rounding.summed(_run(self.dense.k)) * abs(terms.value))
        of_keys = terms @ np.ones((terms.value.shape[-1], 1))
        mean: _Rough = of_keys + self.sink_weight * of_sink
        return mean

    def weigh_centred(self, rates: _Rough, mean: _Rough) -> _Rough:
        """(P * (rate - mean)) V. A kernel rounds each term about the mean of the keys so far."""
        dense, terms = self.dense, (self.weights * (rates - mean)).where(self.dense.visible)
        farthest = np.where(dense.visible, abs(rates.value - mean.value), 0).max(
            -1, keepdims=True, initial=0
        )
        most = self.weights.value + self.weights.error
        drift = np.minimum(most * farthest, (abs(terms.value) + terms.error).sum(-1, keepdims=True))
        rounded = self.rounding.of_operand(drift, 3 * _run(dense.k))
        lost = np.minimum(most, self.rounding.underflow) * farthest  # of the weights behind O
        return self.weigh(terms.widened(2 * rounded + lost), dense.v)


class _Motion:
    """The tangents along one direction."""

    def __init__(self, model: _Model, arrays: Mapping[str, Array], direction: str) -> None:
        dense = model.dense
        own = self.exact = exact.Tangents(dense, {x: arrays.get(direction + x) for x in MOVING})
        self.scaled = model.scale * model.products((own.q, dense.k), (dense.q, own.k))
        self.biased = self.scaled * model.cap_slope + model.rough(own.bias, 0)
        logits, sink = (
            (self.biased * model.mod_slope).where(dense.visible),
            model.rough(own.sink, 0),
        )
        self.lse = model.mean(logits, sink)
        self.centred, self.centred_sink = logits - self.lse, sink - self.lse
        self.out = model.weigh_centred(logits, self.lse) + model.weigh(model.weights, own.v)


def expect_derivatives(arrays: Mapping[str, Array], **options: Any) -> dict[str, Expected]:
    """What `derivatives` must give."""
    given, moved = split(arrays, options)
    expected = {f"jvp {name}": x for name, x in expect(**given).items()}
    rounding = Arithmetic.of(given["q"].dtype, given.pop("precision", "default"))
    given = {name: x for name, x in given.items() if name not in ("deterministic", "return_max")}
    model = _Model(dense := Dense(**given), rounding)
    first = _Motion(model, moved, "t")
    results = exact.Results(dense.like_q(first.exact.out), dense.like_q(first.exact.lse)[..., 0])
    expected |= _expect_results(model, "t", results, first.out, first.lse)
    if any("u" + name in moved for name in MOVING):
        expected |= _expect_second(model, first, _Motion(model, moved, "u"))
    if "dout" in moved:
        expected |= _expect_gradients(model, first, moved["dout"], moved.get("dlse"))
    return expected


def _expect_results(
    model: _Model, prefix: str, values: exact.Results, out: _Rough, lse: _Rough
) -> dict[str, Expected]:
    like_q, stored = model.dense.like_q, Arithmetic.of(np.dtype(np.float32), "default")
    return {
        prefix + "out": model.rounding.finish(values.out, like_q(out.error)),
        prefix + "lse": stored.finish(values.lse, like_q(lse.error)[..., 0]),
    }


def _expect_second(model: _Model, a: _Motion, b: _Motion) -> dict[str, Expected]:
    scaled = model.scale * model.products((a.exact.q, b.exact.k), (b.exact.q, a.exact.k))
    biased = scaled * model.cap_slope + model.cap_curve * a.scaled * b.scaled
    logits = biased * model.mod_slope + model.mod_curve * a.biased * b.biased
    rates = (logits + a.centred * b.centred).where(model.dense.visible)
    lse = model.mean(rates, a.centred_sink * b.centred_sink)
    out = model.weigh_centred(rates, lse)
    for one, other in ((a, b), (b, a)):
        out += model.weigh(model.weights * one.centred, other.exact.v)
    return _expect_results(
        model, "tt", exact.second_tangents(model.dense, a.exact, b.exact), out, lse
    )


def _expect_gradients(
    model: _Model, moved: _Motion, dout: Array, dlse: Array
) -> dict[str, Expected]:
    dense, rounding, own = model.dense, model.rounding, moved.exact
    values = exact.gradient_tangents(dense, own, dout, dlse)
    dout, dlse = dense.cotangents(dout, dlse)

    def with_dout(out: _Rough) -> _Rough:
        summing = rounding.summed(dout.shape[-1]) * abs(out.value * dout)
        return (out * model.rough(dout, 0)).widened(summing) @ np.ones((dout.shape[-1], 1))

    delta = with_dout(model.weigh(model.weights, dense.v)) - model.rough(dlse, 0)
    tdelta, tweights = with_dout(moved.out), model.weights * moved.centred
    difference = model.kept * model.products((dout, dense.v)) - delta
    ds = model.weights * difference
    tds = tweights * difference + model.weights * (
        model.kept * model.products((dout, own.v)) - tdelta
    )
    ds, tdbias = ds * model.mod_slope, tds * model.mod_slope + ds * model.mod_curve * moved.biased
    ds, tds = ds * model.cap_slope, tdbias * model.cap_slope + ds * model.cap_curve * moved.scaled
    queries = dense.group * _run(dense.q)
    ds, tds = (model.operand(x, 2 * max(queries, _run(dense.k))) for x in (ds, tds))
    dq = model.scale * (tds @ dense.k + ds @ own.k)
    dk = model.scale * (tds.transposed() @ dense.q + ds.transposed() @ own.q)
    dv = model.operand(tweights * model.kept, queries).transposed() @ dout
    expected = {
        "tdq": rounding.finish(values.dq, dense.like_q(dq.error)),
        "tdk": rounding.finish(values.dk, dense.like_k(dk.error)),
        "tdv": rounding.finish(values.dv, dense.like_k(dv.error)),
    }
    if values.dbias is not None:
        expected["tdbias"] = _expect_sum(
            model, values.dbias, dense.variant.bias, tdbias.where(dense.visible), ()
        )
    if values.dsinks is not None:
        terms = model.sink_weight * (moved.centred_sink * delta + tdelta)
        expected["tdsinks"] = _expect_sum(model, values.dsinks, dense.variant.sinks, terms, (1, 1))
    return expected


def _expect_sum(
    model: _Model, value: Array, operand: Any, terms: _Rough, more: tuple[int, ...]
) -> Expected:
    """For an operand that, with `more` axes, is broadcast against the terms."""
    summing = model.rounding.unwidened.summed(terms.value.size // max(1, value.size))
    error = _sum(
        partial(summed_to, (*value.shape, *more)), terms.error + summing * abs(terms.value)
    )
    return Arithmetic.of(np.asarray(operand).dtype, "default").finish(
        value, error.reshape(value.shape)
    )
