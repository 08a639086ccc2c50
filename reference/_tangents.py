"""Forward mode and second derivatives, by the product rule on the whole T x S matrix."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cuflash.reference._attention import Dense, Gradients, refuse_fp8, summed_to, transpose
from cuflash.reference._variant import Floats, as_columns

Direction: TypeAlias = Mapping[str, ArrayLike | None]
"""The tangents of any of "q", "k", "v", "bias" and "sinks"."""

_STEP = 2.0**-13  # of a second difference: its rounding and its truncation are both near 1e-8


def attention_jvp(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    tq: ArrayLike | None,
    tk: ArrayLike | None,
    tv: ArrayLike | None,
    *,
    tbias: ArrayLike | None = None,
    tsinks: ArrayLike | None = None,
    return_lse: bool = False,
    return_max: bool = False,
    **options: Any,
) -> tuple[Any, Any]:
    """`cuflash.attention_jvp` in float64. It takes the options of this module's `attention_vjp`."""
    refuse_fp8(k, options)
    dense = Dense(q, k, v, **options)
    if v is None and tv is not None:
        raise ValueError("tv is given and v is None")
    if v is None and tk is not None:
        tv = np.asarray(tk)[..., : dense.value_dim]
    moved = Tangents(dense, {"q": tq, "k": tk, "v": tv, "bias": tbias, "sinks": tsinks})
    tout, tlse = dense.like_q(moved.out), dense.like_q(moved.lse)[..., 0]
    return dense.returned(return_lse, return_max), (tout, tlse) if return_lse else tout


class Tangents:
    """The derivative of each intermediate of a `Dense` along one direction, under the same name."""

    def __init__(self, dense: Dense, direction: Direction) -> None:
        given = {name: x for name, x in direction.items() if x is not None}
        for name in given.keys() & {"bias", "sinks"}:
            if getattr(dense.variant, name) is None:
                raise ValueError(f"t{name} is given and {name} is None")
        real_keys = as_columns(dense.pairs.keys.real).swapaxes(-1, -2)

        def rows(name: str, real: Any, repeats: int) -> Floats:
            if name not in given:
                return np.zeros(getattr(dense, name).shape)
            return np.where(real, dense.by_head(given[name]), 0).repeat(repeats, axis=-3)

        self.q = rows("q", dense.real, 1)
        self.k, self.v = (rows(name, real_keys, dense.group) for name in "kv")
        bias, sinks = (np.asarray(given.get(x, 0)).astype(np.float64) for x in ("bias", "sinks"))
        self.bias = np.where(dense.visible, bias, 0)
        self.scaled = dense.scale * (self.q @ transpose(dense.k) + dense.q @ transpose(self.k))
        self.biased = np.where(dense.visible, self.scaled * dense.cap_slope() + self.bias, 0)
        self.logits = self.biased * dense.mod_slope(dense.biased)
        self.sink = np.where(dense.sink == -np.inf, 0, sinks[..., None, None])
        self.lse = _row_sum(dense.weights * self.logits) + dense.sink_weight * self.sink
        self.weights = dense.weights * (self.logits - self.lse)
        self.sink_weight = dense.sink_weight * (self.sink - self.lse)
        self.out = _weigh(dense, self.weights, dense.v) + _weigh(dense, dense.weights, self.v)


class Results(NamedTuple):
    out: Floats
    lse: Floats


def second_tangents(dense: Dense, a: Tangents, b: Tangents) -> Results:
    """The derivative of a's results along b, in the layout of attention's own."""
    scaled = dense.scale * (a.q @ transpose(b.k) + b.q @ transpose(a.k))
    biased = scaled * dense.cap_slope() + cap_curve(dense) * a.scaled * b.scaled
    logits = (
        biased * dense.mod_slope(dense.biased)
        + mod_curve(dense, dense.biased) * a.biased * b.biased
    )
    logits = np.where(dense.visible, logits, 0)
    lse = _row_sum(b.weights * (a.logits - a.lse) + dense.weights * logits)
    lse += b.sink_weight * (a.sink - a.lse)
    weights = b.weights * (a.logits - a.lse) + dense.weights * (logits - lse)
    out = (
        _weigh(dense, weights, dense.v)
        + _weigh(dense, a.weights, b.v)
        + _weigh(dense, b.weights, a.v)
    )
    return Results(dense.like_q(out), dense.like_q(lse)[..., 0])


def gradient_tangents(
    dense: Dense, moved: Tangents, dout: ArrayLike, dlse: ArrayLike | None
) -> Gradients:
    """The derivative of `dense.backward(dout, dlse)` along a direction."""
    dout, dlse = dense.cotangents(dout, dlse)
    dweights, tdweights = (
        np.where(dense.visible, dense.kept * (dout @ transpose(x.v)), 0) for x in (dense, moved)
    )
    mean = _row_sum(dense.weights * dweights)
    tmean = _row_sum(moved.weights * dweights + dense.weights * tdweights)
    dlogits, _ = dense.dlogits(dout, dlse)
    tdlogits = moved.weights * (dweights - mean + dlse) + dense.weights * (tdweights - tmean)
    tdsink = moved.sink_weight * (dlse - mean) - dense.sink_weight * tmean

    slope = dense.mod_slope(dense.biased)
    dbiased = dlogits * slope
    tdbiased = tdlogits * slope + dlogits * mod_curve(dense, dense.biased) * moved.biased
    dproducts = dense.scale * dbiased * dense.cap_slope()
    tdproducts = dense.scale * (
        tdbiased * dense.cap_slope() + dbiased * cap_curve(dense) * moved.scaled
    )
    bias, sinks = dense.variant.bias, dense.variant.sinks
    return Gradients(
        dq=dense.like_q(
            dense._over_keys(tdproducts, dense.k) + dense._over_keys(dproducts, moved.k)
        ),
        dk=dense.like_k(
            dense._over_queries(tdproducts, dense.q) + dense._over_queries(dproducts, moved.q)
        ),
        dv=dense.like_k(dense._over_queries(moved.weights * dense.kept, dout)),
        dbias=None if bias is None else summed_to(np.shape(bias), tdbiased),
        dsinks=None if sinks is None else summed_to(np.shape(sinks), tdsink.sum(axis=(-2, -1))),
    )


def cap_curve(dense: Dense) -> Floats | float:
    """The second derivative of the soft cap."""
    cap = dense.variant.softcap
    return 0.0 if cap is None else -2 * dense.capped / cap**2 * dense.cap_slope()


def mod_curve(dense: Dense, scores: Floats) -> Floats | float:
    """The second derivative of `score_mod` at these scores."""
    if dense.variant.score_mod is None:
        return 0.0
    step = curve_step(scores)
    above, centre, below = (dense.modified(scores + x) for x in (step, 0, -step))
    return (above - 2 * centre + below) / step**2


def curve_step(scores: Floats) -> Floats:
    return _STEP * np.maximum(1, np.sqrt(abs(scores)))


def _row_sum(matrix: Floats) -> Floats:
    return np.asarray(matrix.sum(axis=-1, keepdims=True))


def _weigh(dense: Dense, weights: Floats, values: Floats) -> Floats:
    return dense._over_keys(weights * dense.kept, values)
