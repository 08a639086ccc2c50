"""`quantize` for JAX. It is a few of XLA's own operations, which fuse with whatever made x."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cuflash._core.formats import E4M3, E4M3_LARGEST
from cuflash._quantize import Quantizing
from cuflash.jax._arrays import take_array, wide


def quantize(x: ArrayLike, axis: int | Sequence[int] | None = None) -> tuple[jax.Array, jax.Array]:
    """`cuflash.quantize`, but for the last bit of a division. It has no derivatives."""
    x = take_array("x", x)
    return _quantize(x, Quantizing.of(x, axis).axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _quantize(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    x = x.astype(wide(x.dtype))
    scale = (abs(x).max(axes, keepdims=True, initial=0) / E4M3_LARGEST).astype(jnp.float32)
    ratio = x / jnp.where(x == 0, 1, scale)
    return ratio.clip(-E4M3_LARGEST, E4M3_LARGEST).astype(E4M3.dtype), scale


@_quantize.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise ValueError("quantize has no gradients; pass it jax.lax.stop_gradient(x)")
