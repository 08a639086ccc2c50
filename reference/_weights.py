"""The weights of attention, which the dense forward pass has on its way."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cuflash.reference._attention import Dense, gather_pages
from cuflash.reference._variant import Floats, Tokens


def attention_weights(
    q: ArrayLike, k: ArrayLike, *, page_table: ArrayLike | None = None, **options: Any
) -> Floats:
    """`cuflash.attention_weights` in float64. It takes the options of this module's `attention`."""
    if page_table is not None and options.get("cu_seqlens") is not None:
        return _packed_and_paged(q, k, np.asarray(page_table), **options)
    if page_table is not None:
        k = gather_pages(k, page_table, np.shape(q)[:-3])
    dense = Dense(q, k, np.asarray(k)[..., :0], **options)
    return np.where(dense.visible & (dense.kept != 0), dense.weights * dense.kept, 0)


def _packed_and_paged(
    q: ArrayLike, k: ArrayLike, table: Any, *, cu_seqlens: ArrayLike, **options: Any
) -> Floats:
    """Each sequence's rows come from a packed call in which it alone has keys."""
    (queries, heads, _), keys = np.shape(q), table.shape[-1] * np.shape(k)[1]
    weights = np.zeros((heads, queries, keys))
    for number, rows in enumerate(Tokens((), queries, cu_seqlens, None).spans):
        packing = np.asarray(cu_seqlens), keys * (np.arange(len(table) + 1) > number)
        own = gather_pages(k, table[number], ())
        weights[:, rows] = attention_weights(q, own, cu_seqlens=packing, **options)[:, rows]
    return weights
