"""Rotary embedding in float64, and appending to a cache one row at a time."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cuflash.reference._pages import table_of
from cuflash.reference._quantize import FP8, rounded
from cuflash.reference._variant import Floats, Tokens, _both


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = 10000.0,
    frequencies: ArrayLike | None = None,
    interleaved: bool = False,
) -> Floats:
    """`cuflash.rope` in float64: each pair is a complex number, times exp(i angle)."""
    out = np.array(x, np.float64)
    if frequencies is None:
        frequencies = float(base) ** (-np.arange(0, out.shape[-1], 2) / out.shape[-1])
    angles = np.multiply.outer(positions, np.asarray(frequencies, np.float64))[..., None, :]
    pairs = np.arange(angles.shape[-1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = (out[..., real] + 1j * out[..., imaginary]) * np.exp(1j * angles)
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out


def _over_scale(rows: ArrayLike, scale: ArrayLike | None) -> NDArray[Any]:
    return rounded(rows, 1 if scale is None else np.expand_dims(scale, -1))


def append_kv(
    k_cache: NDArray[Any],
    v_cache: NDArray[Any] | None,
    k: ArrayLike,
    v: ArrayLike | None,
    *,
    kv_lengths: ArrayLike,
    page_table: ArrayLike | None = None,
    cu_seqlens: Any = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
) -> None:
    """`cuflash.append_kv` as on a GPU: in place, and a row that has no place is dropped."""
    *batch, count = np.shape(k)[:-2]
    if k_cache.dtype == FP8 != np.asarray(k).dtype:
        k, v = _over_scale(k, k_scale), None if v is None else _over_scale(v, v_scale)
    if page_table is not None:
        table = table_of(page_table, tuple(batch), cu_seqlens, {"k_cache": k_cache})
    starts, kv_starts = _both(cu_seqlens)
    new = Tokens(tuple(batch), count, starts, None)
    keys = new.each(kv_lengths) - new.each(new.rooms) + new.index
    examples = np.broadcast_to(new.example, keys.shape)
    if page_table is None:
        old = Tokens(tuple(batch), k_cache.shape[-3], kv_starts, None)
        rooms = new.each(old.rooms)
    else:
        pages, size = k_cache.shape[:2]
        rooms = np.array(table.shape[-1] * size)
    for token in map(tuple, np.argwhere(new.real & (keys >= 0) & (keys < rooms))):
        example, key = examples[token], keys[token]
        if page_table is None:
            place = (*token[:-1], key + (0 if starts is None else old.spans[example].start))
        else:
            place = table[token[:-1] if starts is None else example][key // size], key % size
            if not 0 <= place[0] < pages:
                continue
        k_cache[place] = np.asarray(k)[token]
        if v_cache is not None:
            v_cache[place] = np.asarray(v)[token]
