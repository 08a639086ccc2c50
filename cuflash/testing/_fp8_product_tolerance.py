"""How far a product of FP8 matrices may lie from the float64 reference, element by element.

- The tensor cores add 32 terms at a time. They cut each, and the sum so far, 13 bits below the
  largest, and the new sum 13 bits below itself. A subnormal factor counts as the smallest normal.
- After 128 terms the sum moves out of them, and the rest is float32 arithmetic.
- With precision="high" it is all float32 arithmetic.
- The scales are rounded to float32, and so is each product with one.
"""

from typing import Any

import numpy as np

from cuflash import reference
from cuflash._core.arrays import Array
from cuflash.testing._tolerance import _TINY, Arithmetic, Expected
from cuflash.testing._values import limits

_AT_ONCE, _RUN, _CUT = 32, 128, 2.0**-13


def expect_fp8_product(
    a: Array, b: Array, a_scale: Any, b_scale: Any, dtype: Any, precision: str
) -> Expected:
    """What `matmul(a, b, a_scale, b_scale)` must give, as a result of this dtype."""
    exact, sums = reference.matmul(a, b, a_scale, b_scale), Arithmetic.of("float16", "default")
    x, y = np.atleast_2d(a).astype(float), (b[:, None] if b.ndim == 1 else b).astype(float)
    error = sums.summed(x.shape[-1]) * (abs(x) @ abs(y))
    if precision != "high":
        error += _cut_off(x, y, float(limits(a.dtype).tiny))
    for scale in (a_scale, b_scale):
        error *= 1 if scale is None else abs(np.asarray(scale, float))
    return Arithmetic.of(dtype, "default").finish(exact, error.reshape(exact.shape) + _TINY)


def _cut_off(a: Array, b: Array, smallest: float) -> Array:
    lost: Any = 0.0
    for first in range(0, a.shape[-1], _AT_ONCE):
        if first % _RUN == 0:
            total, doubt = np.zeros(()), np.zeros(())
        x, y = a[..., first : first + _AT_ONCE], b[..., first : first + _AT_ONCE, :]
        x_squares, y_squares = (np.maximum(z * z, smallest**2) * (z != 0) for z in (x, y))
        largest = np.maximum(abs(total) + doubt, np.sqrt(x_squares @ y_squares))
        total = total + x @ y
        cut = _CUT * ((x.shape[-1] + 1) * largest + abs(total) + doubt)
        lost, doubt = lost + cut, doubt + cut
    return lost
