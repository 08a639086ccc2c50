"""`matmul` for JAX: a `custom_vjp` whose gradients are two more products, and copy nothing."""

import functools
import math
from typing import Any, TypeAlias

import jax

from cuflash._core.arrays import ArraySpec
from cuflash._core.formats import Precision
from cuflash._matmul.problem import KernelName, Options, check_options, describe
from cuflash.jax._arrays import take_arrays, wide
from cuflash.jax._primitive import run

_Flips: TypeAlias = tuple[bool, bool]  # which of two factors are to be transposed
_Pair: TypeAlias = tuple[jax.Array, jax.Array]


def matmul(
    a: jax.typing.ArrayLike,
    b: jax.typing.ArrayLike,
    *,
    out_dtype: jax.typing.DTypeLike | None = None,
    precision: Precision = "default",
    kernel: KernelName = "auto",
) -> jax.Array:
    """The matrix product, as `numpy.matmul` defines it, summed in float32 and rounded once.

    The arguments are those of `cuflash.matmul`. It works under `jit`, `grad` (to any order),
    `vmap`, `scan`, `checkpoint` and `shard_map`, and has no forward mode. The backward pass first
    converts the result's cotangent to the inputs' dtype.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype or option, while tracing or lowering.
    """
    options = check_options(out_dtype=out_dtype, precision=precision, kernel=kernel)
    x, y = take_arrays(a=a, b=b).values()
    problem = describe(ArraySpec(x.shape, x.dtype), ArraySpec(y.shape, y.dtype), options)
    if problem.b_is_vector:
        y = y[:, None]
    if y.ndim == 2:  # one tall product, so that b's gradient is one too
        x = x.reshape(math.prod(x.shape[:-1]), problem.depth)
    rank = max(x.ndim, y.ndim)
    x, y = (array.reshape((1,) * (rank - array.ndim) + array.shape) for array in (x, y))
    out: jax.Array = _compiled(options, (False, False), x, y)
    return out.reshape(problem.spec("out").shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(options: Options, flips: _Flips, a: jax.Array, b: jax.Array) -> jax.Array:
    """a b, for arrays of the same rank."""
    names = ("a^T" if flips[0] else "a", "b^T" if flips[1] else "b")
    return run("matmul", options, dict(zip(names, (a, b), strict=True)), ("out",))["out"]


def _forward(options: Options, flips: _Flips, a: jax.Array, b: jax.Array) -> tuple[Any, _Pair]:
    return _product(options, flips, a, b), (a, b)


def _backward(options: Options, flips: _Flips, saved: _Pair, dout: jax.Array) -> _Pair:
    (a, b), (flip_a, flip_b) = saved, flips
    dout = dout.astype(a.dtype)

    def gradient(of: jax.Array, flipped: bool, factors: _Pair, flips: _Flips) -> jax.Array:
        if flipped:  # (x y)^T = y^T x^T
            factors, flips = factors[::-1], (not flips[1], not flips[0])
        repeats = tuple(i for i in range(of.ndim - 2) if of.shape[i] != dout.shape[i])
        dtype = wide(of.dtype) if repeats else of.dtype
        terms: jax.Array = _compiled(options._replace(out_dtype=dtype.name), flips, *factors)
        total = terms.sum(repeats, keepdims=True).astype(of.dtype)
        sharding = jax.typeof(of).sharding  # with explicit mesh axes, it is part of the type
        if any(sharding.spec):
            total = jax.sharding.reshard(total, sharding)  # type: ignore[no-untyped-call]
        return total

    da = gradient(a, flip_a, (dout, b), (False, not flip_b))  # dout b^T
    db = gradient(b, flip_b, (a, dout), (not flip_a, False))  # a^T dout
    return da, db


_product.defvjp(_forward, _backward)
_compiled = jax.jit(_product, static_argnums=(0, 1))
