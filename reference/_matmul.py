"""The matrix product in float64."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def matmul(
    a: ArrayLike, b: ArrayLike, a_scale: ArrayLike | None = None, b_scale: ArrayLike | None = None
) -> NDArray[np.float64]:
    """`numpy.matmul` of `a * a_scale` and `b * b_scale` in float64, always as an array.

    The scales broadcast to (..., M, 1) and (..., 1, N). A vector is one row of a or column of b.
    """
    x, y = np.asarray(a, np.float64), np.asarray(b, np.float64)
    product = np.asarray(np.matmul(x, y))
    lacking = (-2,) * (x.ndim == 1) + (-1,) * (y.ndim == 1)
    matrices = np.expand_dims(product, lacking)
    for name, scale, axis in (("a_scale", a_scale, -1), ("b_scale", b_scale, -2)):
        if scale is not None:
            shape = list(matrices.shape)
            shape[axis] = 1
            try:
                factors = np.broadcast_to(np.asarray(scale, np.float64), shape)
            except ValueError:
                needed = f"it must broadcast to {tuple(shape)}"
                raise ValueError(f"{name} has shape {np.shape(scale)}; {needed}") from None
            matrices *= factors if x.size else 0  # an empty sum has no terms to scale
    return product
