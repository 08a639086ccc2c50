"""The weights of attention, which the dense forward pass has on its way."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cuflash.reference._attention import Dense
from cuflash.reference._pages import over_pages
from cuflash.reference._variant import Floats


def attention_weights(
    q: ArrayLike, k: ArrayLike, *, page_table: ArrayLike | None = None, **options: Any
) -> Floats:
    """`cuflash.attention_weights` in float64. It takes the options of this module's `attention`."""
    given = {"q": q, "k": k, "page_table": page_table, **options, "value_dim": None}
    return over_pages(_unpaged_weights, given, query_axis=1)


def _unpaged_weights(q: ArrayLike, k: ArrayLike, **options: Any) -> Floats:
    dense = Dense(q, k, np.asarray(k)[..., :0], **options)
    return np.where(dense.visible & (dense.kept != 0), dense.weights * dense.kept, 0)
