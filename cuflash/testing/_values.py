"""The kinds of values that normal noise hides faults from. Each edits float64 noise in place."""

from collections.abc import Callable, Iterable
from typing import Any

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from cuflash._core.arrays import Array


def limits(dtype: Any) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def kinds(names: Iterable[str]) -> st.SearchStrategy[str]:
    """A third are plain noise, which shows a wrong mask best."""
    hard = [name for name in names if name != "normal"]
    return st.sampled_from(["normal"] * (len(hard) // 2) + hard)


def _outliers(q: Array, k: Array, v: Array, dtype: str) -> None:
    """A few channels dwarf the rest, as in trained models."""
    q[..., 3::29] *= 4
    k[..., 3::29] *= 16
    v[..., 5::23] *= 32


def _key_offset(q: Array, k: Array, v: Array, dtype: str) -> None:
    """What all keys share cancels in the softmax and in dq, but its rounding errors do not."""
    k += 32 * np.cos(np.arange(k.shape[-1]))


def _one_hot(q: Array, k: Array, v: Array, dtype: str) -> None:
    """Each query points at one key, so that dP and delta all but cancel."""
    if q.size and k.size:
        chosen = 7 * np.arange(q.shape[-3]) % k.shape[-3]
        keys = k[..., chosen, :, :].repeat(q.shape[-2] // k.shape[-2], axis=-2)
        q[...] = q / 8 + 12 * keys / np.sqrt(k.shape[-1])


def _huge(q: Array, k: Array, v: Array, dtype: str) -> None:
    """Logits in the thousands, whose exponentials overflow even float64."""
    q *= 32
    k *= 16


def _very_negative(q: Array, k: Array, v: Array, dtype: str) -> None:
    """Every logit is under the -10,000 or so that often stands for a mask."""
    q[..., 0], k[..., 0] = 256, -1024


def _rising(q: Array, k: Array, v: Array, dtype: str) -> None:
    """Each tile of keys raises the row's maximum, and so rescales all that came before."""
    q[..., 0] = np.sqrt(q.shape[-1])
    k[..., 0] = np.arange(k.shape[-3])[:, None] / 8


def _subnormal(q: Array, k: Array, v: Array, dtype: str) -> None:
    for channels in (q[..., 1::3], k[..., 2::3], v[..., ::2]):
        channels *= float(limits(dtype).tiny) / 2


ATTENTION_VALUES: dict[str, Callable[[Array, Array, Array, str], None]] = {
    "normal": lambda q, k, v, dtype: None,
    "outliers": _outliers,
    "key offset": _key_offset,
    "one-hot": _one_hot,
    "rising": _rising,
    "huge": _huge,
    "very negative": _very_negative,
    "subnormal": _subnormal,
}


def _outlier_terms(a: Array, b: Array, dtype: str) -> None:
    a[..., 3::29] *= 64


def _positive_terms(a: Array, b: Array, dtype: str) -> None:
    """Truncation errors all lean one way, and a narrow sum stops growing."""
    a += 4
    b += 4


def _cancelling_terms(a: Array, b: Array, dtype: str) -> None:
    """The partial sums climb far above the result."""
    a += 16
    b += np.linspace(16, -16, b.shape[-2])[:, None]


def _subnormal_terms(a: Array, b: Array, dtype: str) -> None:
    a *= float(limits(dtype).tiny) / 2
    b *= 1024


MATMUL_VALUES: dict[str, Callable[[Array, Array, str], None]] = {
    "normal": lambda a, b, dtype: None,
    "outliers": _outlier_terms,
    "positive": _positive_terms,
    "cancelling": _cancelling_terms,
    "subnormal": _subnormal_terms,
}
