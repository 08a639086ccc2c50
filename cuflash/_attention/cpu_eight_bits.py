"""precision="8bit" on the NumPy path: the kernels' roundings, with all else in float32.

The headers in kernels_cu/attention/eight_bits/ give the reasons for each. The tensor cores also cut
their sums of FP8 short, by about a part in a thousand, which is not modelled.
"""

import numpy as np

from cuflash._attention.cpu_variants import TILE, Sequence
from cuflash._core.arrays import Array
from cuflash._core.formats import E4M3, E4M3_LARGEST

_LARGEST_INTEGER = np.float32(127)
_LEAST_PEAK = 2.0**-118
_SAMPLES = 32
_OCTAVE = 8  # of FP8's steps
_WEIGHTS = np.arange(127, dtype=np.uint8).view(E4M3.dtype).astype(np.float32) / E4M3_LARGEST


class RoundedKeys:
    """One sequence's k and v, as the numbers that their bytes stand for.

    The arrays are (..., Hkv, rows, width). Only the keys in some query's band are ever read.
    """

    def __init__(self, sequence: Sequence, k: Array, v: Array) -> None:
        seen = sequence.seen_keys(slice(sequence.queries.start, sequence.queries.stop))
        self._first = seen.start - (seen.start - sequence.keys.start) % TILE
        self._k, self._v = (
            np.zeros(
                (*x.shape[:-2], len(seen) and seen.stop - self._first, x.shape[-1]), np.float32
            )
            for x in (k, v)
        )
        self.centre = np.zeros((*k.shape[:-2], 1, k.shape[-1]), np.float32)
        if not seen:
            return
        for i in range(_SAMPLES):
            sample = k[..., seen[(2 * i + 1) * len(seen) // (2 * _SAMPLES)], None, :].astype(
                np.float32
            )
            self.centre += np.where(np.isfinite(sample), sample / _SAMPLES, 0)
        for first in range(self._first, seen.stop, TILE):
            rows = slice(max(first, seen.start), min(first + TILE, seen.stop))
            keys, values = self.tiles(rows)
            keys[...] = to_integers(k[..., rows, :].astype(np.float32) - self.centre, (-2, -1))
            values[...] = _to_fp8(v[..., rows, :].astype(np.float32))

    def tiles(self, columns: slice) -> tuple[Array, Array]:
        """Of k less its centre, and of v."""
        own = slice(columns.start - self._first, columns.stop - self._first)
        return self._k[..., own, :], self._v[..., own, :]


def _peak(x: Array, axis: int | tuple[int, ...]) -> Array:
    return np.maximum(abs(x).max(axis, keepdims=True), _LEAST_PEAK)


def to_integers(x: Array, axis: int | tuple[int, ...]) -> Array:
    """Rounded to whole steps, of which 127 make the largest magnitude over `axis`."""
    peak = _peak(x, axis)
    return np.rint(x * (_LARGEST_INTEGER / peak)) * (peak / _LARGEST_INTEGER)


def _to_fp8(x: Array) -> Array:
    peak = _peak(x, (-2, -1))
    return (x * (E4M3_LARGEST / peak)).astype(E4M3.dtype).astype(np.float32) / E4M3_LARGEST * peak


def rounded_weights(logits: Array, highest: Array, peak: Array) -> Array:
    """exp(logits - peak) for one tile, in which each row's highest logit is given."""
    below = logits - np.maximum(highest, np.finfo(np.float32).min)
    bits = np.rint(below * np.float32(_OCTAVE / np.log(2)) + (len(_WEIGHTS) - 1))
    return _WEIGHTS[np.fmax(bits, 0).astype(np.uint8)] * np.exp(highest - peak)
