"""A traced scale, soft cap or window, as operands that the kernels read in place of options."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cuflash._attention.arguments import check_window
from cuflash._attention.problem import Problem
from cuflash._core.checks import is_integer
from cuflash.jax._arrays import Arrays, wide

Window: TypeAlias = tuple[ArrayLike | None, ArrayLike | None]

_FARTHEST = 2**31 - 128  # a side that nothing reaches, and that float32 holds exactly
_LOOSEST_CAP = 2.0**64  # under which no score that matters changes, or underflows


def split_scale(scale: Any, name: str = "scale") -> tuple[Any, jax.Array | None]:
    """The option and None or, for a traced scalar, None and that."""
    if not isinstance(scale, jax.Array):
        return scale, None
    if scale.ndim or not jnp.isdtype(scale.dtype, ("integral", "real floating")):
        raise TypeError(f"{name} is {jax.typeof(scale)}; it must be a real scalar")
    return (None, scale) if isinstance(scale, jax.core.Tracer) else (float(scale), None)


def cap_operand(cap: jax.Array, dtype: Any) -> jax.Array:
    """For a softcap option of 1. Infinity caps nothing, and a cap that is not positive is NaN."""
    cap = cap.astype(wide(dtype))
    return jnp.where(cap > 0, jnp.clip(cap, 1 / _LOOSEST_CAP, _LOOSEST_CAP), jnp.nan)[None]


def split_window(window: Any) -> tuple[Any, jax.Array | None]:
    """The option, with the sides that are known now, and the operand if any is traced."""
    if not isinstance(window, tuple | list):
        return window, None
    fixed = list(window)
    traced: list[jax.Array | None] = [None] * len(window)
    for index, side in enumerate(window):
        if isinstance(side, jax.Array) and not side.ndim and jnp.isdtype(side.dtype, "integral"):
            known = not isinstance(side, jax.core.Tracer)
            fixed[index], traced[index] = (int(side), None) if known else (None, side)
    if all(side is None for side in traced):
        return tuple(fixed), None
    return check_window(tuple(fixed)), window_operand(traced)


def window_operand(sides: Sequence[Any]) -> jax.Array:
    return jnp.stack([_as_side(side) for side in sides])


def _as_side(side: Any) -> jax.Array:
    """A scalar of any type as the int32 that hides the same keys."""
    if side is None or is_integer(side):
        side = _FARTHEST if side is None else max(-_FARTHEST, min(int(side), _FARTHEST))
    side = jnp.asarray(side)
    if side.dtype.itemsize < 4:
        side = side.astype(np.float32)
    lowest = 0 if jnp.isdtype(side.dtype, "unsigned integer") else -_FARTHEST
    return jnp.floor(jnp.clip(side, lowest, _FARTHEST)).astype(np.int32)


def with_traced(
    problem: Problem, inputs: Arrays, scale: jax.Array | None, window: jax.Array | None
) -> tuple[Problem, Arrays]:
    if scale is not None:
        problem, inputs = with_scale(problem, inputs, scale)
    return problem, inputs if window is None else inputs | {"window": window}


def with_scale(problem: Problem, inputs: Arrays, scale: jax.Array) -> tuple[Problem, Arrays]:
    """The call with a scale that broadcasts to (..., H, T, S). A group's heads must share theirs.

    The kernels apply the scale, so nothing more is rounded, but they give it no gradient. So q, or
    k, is multiplied by the scale over its own stopped value: by exactly 1, with that derivative.
    """
    scale = jnp.array(scale, wide(problem.dtype), copy=False, ndmin=3)
    # The kernels round dS to 16 bits after the operand and before the option. An option near the
    # default keeps dS in its usual range, and a power of two divides exactly.
    unit = 2.0 ** round(math.log2(problem.head_dim**-0.5))
    problem = problem._replace(options=problem.options._replace(scale=unit))
    heads, queries, keys = scale.shape[-3:]
    if queries > 1 and keys > 1:
        return problem, inputs | {"scale": scale / unit}
    value = jax.lax.stop_gradient(scale)
    applied = jnp.where(value == 0, unit, value)  # a scale of 0 has a gradient too: there q is 0
    factor = (value != 0).astype(scale.dtype) + (scale - value) / applied
    if keys > 1 and heads > 1:
        groups = (*factor.shape[:-3], problem.kv_heads, problem.group, 1, keys)
        factor = factor.reshape(groups)[..., 0, :, :]
    name, factor = ("k", factor.mT) if keys > 1 else ("q", factor)
    scaled = _times(inputs[name], factor.swapaxes(-3, -2))
    return problem, inputs | {name: scaled, "scale": applied / unit}


def _times(rows: jax.Array, factor: jax.Array) -> jax.Array:
    """Their product in the dtype of `rows`. Padding may hold NaN, which stays out of gradients."""
    finite = jnp.isfinite(rows)
    product = jnp.where(finite, rows, 0).astype(factor.dtype) * factor
    return jnp.where(finite, product.astype(rows.dtype), rows)
