"""What precision="8bit" must give, element by element.

A bound on all that 8 bits can lose would pass almost anything. So the expected value is float64
attention with the documented roundings, made here anew, and the allowance is only what those leave
open:

- a number within float32's error of halfway between two steps may take either;
- the logits have the errors of _tolerance.py, which can also move a weight to another step;
- the tensor cores cut a tile's terms, and its sum after every 32, 13 bits below the largest;
- the tiles are summed in float32, where what lies under 2^-126 may be flushed to 0.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from cuflash._core.arrays import Array
from cuflash.reference._attention import Dense, transpose
from cuflash.reference._variant import Pairs, Variant
from cuflash.testing._tolerance import _FLOAT32, _TINY, Arithmetic, Expected, _Errors, _size, expect

_TILE, _SAMPLES = 128, 32
_FP8 = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64) / 448
_SMALLEST_NORMAL = _FP8[8]  # the tensor cores align a smaller number as if it were this
_STEPS_PER_LOGIT = 8 / np.log(2)
_CUT = (_TILE + 2 * _TILE // 32) * 2.0**-13
_LEAST_PEAK = 2.0**-118
_BAND = ("causal", "window", "q_offset", "q_lengths", "kv_lengths", "cu_seqlens")


class _Rounded(NamedTuple):
    value: Array
    doubt: Array  # how far a correct kernel's may lie from it


def _integers(x: Array) -> Array:
    return np.rint(127 * x) / 127


def _fp8(x: Array) -> Array:
    return (448 * x).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) / 448


def _rounded(x: Array, axis: Any, nearest: Callable[[Array], Array]) -> _Rounded:
    """In steps of the largest magnitude over `axis`."""
    peak = np.maximum(abs(x).max(axis, keepdims=True), _LEAST_PEAK).astype(np.float64)
    low, value, high = (peak * nearest(x / peak * (1 + n * _FLOAT32)) for n in (-4, 0, 4))
    return _Rounded(value, abs(high - low) + 4 * _FLOAT32 * abs(value) + _TINY)


def _keys_and_values(pairs: Pairs, k: Array, v: Array) -> tuple[Array, _Rounded, _Rounded, Array]:
    """Each key's centre, the key less that, its value, and the largest value of its tile."""
    band = Variant(**{name: getattr(pairs.variant, name) for name in _BAND})
    seen: Array = Pairs(pairs.shape, band).visible().any(axis=(-3, -2))
    centres, *keys = np.zeros((3, *k.shape))
    peaks, *values = np.zeros((3, *v.shape))
    for example in np.ndindex(k.shape[:-3]):
        for span in pairs.keys.spans:
            if not (own := np.flatnonzero(seen[example][span])).size:
                continue
            chosen = span.start + own[(2 * np.arange(_SAMPLES) + 1) * own.size // (2 * _SAMPLES)]
            centre = np.cumsum(k[example][chosen].astype(np.float32) / _SAMPLES, axis=0)[-1]
            for tile in np.unique(own // _TILE):
                at = (*example, span.start + own[own // _TILE == tile])
                centred, tile_values = k[at].astype(np.float32) - centre, v[at].astype(np.float64)
                centres[at], peaks[at] = centre, abs(tile_values).max((0, 2), keepdims=True)
                keys[0][at], keys[1][at] = _rounded(centred, (0, 2), _integers)
                values[0][at], values[1][at] = _rounded(tile_values, (0, 2), _fp8)
    return centres, _Rounded(*keys), _Rounded(*values), peaks


def _tile_maxima(pairs: Pairs, matrix: Array) -> Array:
    """Each element replaced by the largest of its row in its tile of keys."""
    starts = np.flatnonzero((pairs.keys.index % _TILE == 0) | (np.arange(matrix.shape[-1]) == 0))
    if not matrix.size:
        return matrix
    widths = np.diff(starts, append=matrix.shape[-1])
    return np.maximum.reduceat(matrix, starts, axis=-1).repeat(widths, axis=-1)


def _weights(dense: Dense, errors: Array, peak: Array) -> tuple[Array, ...]:
    """The least, the expected and the greatest of exp(logits - peak), and of its tile's largest."""
    top, top_error = (_tile_maxima(dense.pairs, x) for x in (dense.logits, errors))
    below = np.where(dense.visible, dense.logits - top, -np.inf)

    def weight(side: int) -> tuple[Array, Array]:
        bits = np.rint(126 + _STEPS_PER_LOGIT * (below + side * (errors + top_error)))
        largest = np.exp(np.minimum(top - peak + side * top_error, 300))
        return _FP8[bits.clip(0, 126).astype(int)] * largest, largest

    return weight(-1)[0], weight(0)[0], *weight(1)


@np.errstate(all="ignore")
def expect_eight_bits(
    q: Array,
    k: Array,
    v: Array = None,
    *,
    value_dim: int | None = None,
    return_max: bool = False,
    deterministic: bool = False,
    wrt: Collection[str] | None = None,
    **options: Any,
) -> dict[str, Expected]:
    """For "out", "lse" and, with `return_max`, "max"."""
    v = k[..., :value_dim] if v is None else v
    variant = Variant(**options)
    if variant.scale is None:
        variant = dataclasses.replace(variant, scale=q.shape[-1] ** -0.5)
    pairs = Pairs((*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3]), variant)
    queries = _rounded(q.astype(np.float64), -1, _integers)
    centres, keys, values, value_peaks = _keys_and_values(pairs, k, v)

    def of_keys(x: Array) -> Array:
        return Dense.by_head(x).repeat(q.shape[-2] // k.shape[-2], axis=-3)

    # The unrounded query meets the centre, in more channels.
    wide_q = np.concatenate([queries.value, q.astype(np.float64)], axis=-1)
    dense = Dense(wide_q, np.concatenate([keys.value, centres], -1), values.value, **vars(variant))
    size, doubt = (np.nan_to_num(abs(Dense.by_head(x))) for x in queries)
    in_doubt = doubt @ transpose(of_keys(abs(keys.value) + keys.doubt))
    in_doubt += size @ transpose(of_keys(keys.doubt))
    rounding = Arithmetic.of(q.dtype, "default")
    errors = _Errors(dense, rounding, in_doubt)

    peak = np.nan_to_num(np.maximum(dense.max, dense.sink), neginf=0)
    least, weights, most, largest = _weights(dense, errors.logits, peak)
    cut = _CUT * (most + (most > 0) * largest * _SMALLEST_NORMAL)
    working = rounding.summed(k.shape[-3] // _TILE + 1) + errors.step * _size(dense.sink - peak)
    slack = np.maximum(most - weights, weights - least) + cut + working * most
    sink = np.exp(dense.sink - peak)
    total = weights.sum(axis=-1, keepdims=True) + sink
    total_slack = slack.sum(axis=-1, keepdims=True) + working * sink
    # The largest weight is never lost, whatever befalls the others.
    lowest = np.maximum(
        total - total_slack, (1 - _CUT) * np.exp(-errors.logits.max(-1, keepdims=True, initial=0))
    )

    out = (weights * dense.kept) @ dense.v / np.where(total == 0, 1, total)
    floor, doubt = _SMALLEST_NORMAL * of_keys(value_peaks), of_keys(values.doubt)
    moved = (slack * dense.kept) @ abs(dense.v) + (most * dense.kept) @ (doubt + _CUT * floor)
    extreme = (dense.visible * dense.kept).max(-1, keepdims=True, initial=0)
    extreme = extreme * (abs(dense.v) + doubt).max(-2, keepdims=True, initial=0)
    error = np.fmin((moved + total_slack * abs(out)) / lowest, (1 + 2 * _CUT) * extreme + abs(out))
    error += _TINY * 448**2 * k.shape[-3] * (np.max(dense.kept, initial=1) + extreme)

    lse = peak + np.log(total)
    lse_error = np.maximum(np.log1p(total_slack / total), np.log(total / lowest))
    lse_error = np.nan_to_num(lse_error, nan=0) + errors.step * (1 + _size(lse) + _size(peak))
    rows = {"lse": (lse, lse_error)} | ({"max": (dense.max, errors.max)} if return_max else {})
    return {
        "out": rounding.finish(dense.like_q(out), dense.like_q(error)),
        **{name: Expected(*(dense.like_q(x)[..., 0] for x in both)) for name, both in rows.items()},
    }


def expect_at_any_precision(precision: str = "default", **given: Any) -> dict[str, Expected]:
    """`expect`, which knows the others."""
    if precision != "8bit":
        return expect(**given, precision=precision)
    if given.get("dout") is not None or given.get("page_table") is not None:
        raise ValueError("precision is '8bit', which has neither gradients nor pages")
    return expect_eight_bits(**{name: x for name, x in given.items() if x is not None})
