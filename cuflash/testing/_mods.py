"""Score and mask mods that use the whole language between them. Each waits for its arguments."""

from functools import partial
from typing import Any

import numpy as np

import cuflash
from cuflash._core.arrays import Array


def _at(array: Array, *indices: Array) -> Array:
    """array[i][j] as a kernel reads it: each index clamped into its axis."""
    clamped = (np.clip(i, 0, size - 1) for i, size in zip(indices, array.shape, strict=True))
    return array[tuple(clamped)]


def _table(
    score: Array, head: Array, q_pos: Array, kv_pos: Array, table: Array, gain: float, reach: int
) -> Array:
    return score + gain * _at(table, head, kv_pos - q_pos + reach)


def _smooth(score: Array, example: Array, head: Array, kv_pos: Array, gains: Array) -> Array:
    wave = np.where(kv_pos % 2, np.sin(score / 8), np.cos(score / 8))
    bend = np.sqrt(1 + score * score) / (4 + example) - np.log1p(np.exp(-np.square(score)))
    return 0.5 * score + _at(gains, head) * np.tanh(score / 2) + bend + wave


def _kinked(score: Array, head: Array, q_pos: Array, kv_pos: Array, period: int) -> Array:
    logs = np.log(2 + abs(score - 0.3)) + np.log2(1 + score**2) / np.sqrt(2 + head)
    value = np.maximum(score, -0.7) - logs + np.exp2(np.minimum(score, 1.1))
    return np.where((q_pos + kv_pos) % period == 0, -np.inf, value)


def _prefix(example: Array, q_pos: Array, kv_pos: Array, prefix: Array) -> Array:
    return (kv_pos < _at(prefix, example)) | (kv_pos <= q_pos)


def _chunks(head: Array, q_pos: Array, kv_pos: Array, live: Array, width: int) -> Array:
    near = abs(np.trunc(q_pos / width) - kv_pos // width) <= 1  # C rounds a quotient towards 0
    return near & (_at(live, head, kv_pos // width) != 0)


def _hashed(
    score: Array, head: Array, q_pos: Array, kv_pos: Array, salts: Array, stride: int, period: int
) -> Array:
    mixed = (q_pos + stride) * stride + _at(salts, head) * (kv_pos + 2)
    return score + 0.25 * np.fmod(mixed, period)  # C's remainder has the sign of `mixed`


def _striped(example: Array, q_pos: Array, kv_pos: Array, salts: Array, stride: int) -> Array:
    stripe = ((abs(q_pos - kv_pos) + stride) * stride + abs(_at(salts, example))) // stride
    return (stripe % 3 != 0) | (1 << (kv_pos + 32) % 48 > stride)


TABLE = partial(
    cuflash.ScoreMod, "score + gain * table[head][kv_pos - q_pos + reach]", numpy=_table
)
SMOOTH = partial(
    cuflash.ScoreMod,
    "0.5 * score + gains[head] * tanh(score / 2) + sqrtf(1 + score * score) / (4 + example)"
    " - log1p(exp(-score * score)) + (kv_pos % 2 ? sin(score / 8) : cosf(score / 8))",
    numpy=_smooth,
)
KINKED = partial(
    cuflash.ScoreMod,
    "(q_pos + kv_pos) % period == 0 ? -INFINITY : fmaxf(score, -0.7f) - log(2 + abs(score - 0.3))"
    " - log2(1 + pow(score, 2)) * rsqrt(2.0f + head) + exp2(min(score, 1.1))",
    numpy=_kinked,
)
PREFIX = partial(cuflash.MaskMod, "kv_pos < prefix[example] || kv_pos <= q_pos", numpy=_prefix)
CHUNKS = partial(
    cuflash.MaskMod,
    "abs(q_pos / width - kv_pos / width) <= 1 && live[head][kv_pos / width]",
    numpy=_chunks,
)
# With a large stride or salt, the integers of these two pass 2^31 at any size.
HASHED = partial(
    cuflash.ScoreMod,
    "score + 0.25f * (((q_pos + stride) * stride + salts[head] * (kv_pos + 2)) % period)",
    numpy=_hashed,
)
STRIPED = partial(
    cuflash.MaskMod,
    "((abs(q_pos - kv_pos) + stride) * stride + abs(salts[example])) / stride % 3 != 0"
    " || 1 << (kv_pos + 32) % 48 > stride",
    numpy=_striped,
)


# Mods that are Python functions. A stored finding names its function, so these keep their meaning.
def _relative(score: Any, b: Any, h: Any, i: Any, j: Any, table: Any, period: int) -> Any:
    bent = np.logaddexp(score, 0) + np.arctan(score) / (2 + b)
    return bent + table[h, j - i] + table[-1][(i - j) // period] * ((i - j) % period == 0)


def _bits(b: Any, h: Any, i: Any, j: Any, words: Any, width: int, invert: bool) -> Any:
    mixed = words[h] * words[(i - j) // width] + words[b]  # which wraps at 32 bits
    return ((mixed >> j // width % 40) & 1 == 0) ^ invert | ~(abs(i - j) > 2)


RELATIVE = partial(cuflash.ScoreMod, _relative)
BITS = partial(cuflash.MaskMod, _bits)


def _learned(score: Any, b: Any, h: Any, i: Any, j: Any, heat: Any, gate: Any, table: Any) -> Any:
    """Its reads vary with neither position, with each, with their distance, and with both."""
    near = table[h, np.clip(j - i, -9, 9)] + np.tanh(table[0, i * j % 5] * gate[b, j])
    return score * np.exp(heat[h] / 4) + (gate[b, i] - gate[b, j]) + near


LEARNED = partial(cuflash.ScoreMod, _learned)
