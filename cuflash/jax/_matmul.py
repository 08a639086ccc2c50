"""`matmul` for JAX: its derivatives are more products, and copy nothing."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any

import jax

from cuflash._core.arrays import ArraySpec
from cuflash._core.formats import Precision
from cuflash._matmul.api import MATMUL
from cuflash._matmul.problem import KernelName, Options, check_options, describe
from cuflash.jax._arrays import Arrays, take_arrays, wide
from cuflash.jax._primitive import RULES, Rules, Signature, run


def matmul(
    a: jax.typing.ArrayLike,
    b: jax.typing.ArrayLike,
    *,
    out_dtype: jax.typing.DTypeLike | None = None,
    precision: Precision = "default",
    kernel: KernelName = "auto",
) -> jax.Array:
    """The matrix product, as `numpy.matmul` defines it, summed in float32 and rounded once.

    The arguments are those of `cuflash.matmul`. It works under `jit`, `vmap`, `scan`, `checkpoint`
    and `shard_map`, and has derivatives of any order in both modes. The backward pass first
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
    out: jax.Array = _compiled(options, x, y)
    return out.reshape(problem.spec("out").shape)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(options: Options, a: jax.Array, b: jax.Array) -> jax.Array:
    """a b, for arrays of the same rank."""
    return run(MATMUL.name, options, {"a": a, "b": b}, ("out",))["out"]


def _jvp(signature: Signature, operands: Arrays, moved: Arrays) -> tuple[Arrays, Arrays]:
    terms = [signature(operands | {name: tangent})["out"] for name, tangent in moved.items()]
    return signature(operands), {"out": functools.reduce(operator.add, terms)} if terms else {}


def _transpose(
    signature: Signature, operands: dict[str, Any], linear: list[str], cotangents: Arrays
) -> Arrays:
    (name,), (a, b) = linear, operands.values()
    flip_a, flip_b = (x.endswith("^T") for x in operands)
    of = operands[name].aval
    dout = cotangents["out"].astype(of.dtype)
    if name[0] == "a":  # dout b^T
        factors = [(dout, False), (b, not flip_b)]
    else:  # a^T dout
        factors = [(a, not flip_a), (dout, False)]
    if name.endswith("^T"):  # (x y)^T = y^T x^T
        factors = [(x, not flipped) for x, flipped in factors[::-1]]
    repeats = tuple(i for i in range(of.ndim - 2) if of.shape[i] != dout.shape[i])
    dtype = wide(of.dtype) if repeats else of.dtype
    product = replace(signature, options=signature.options._replace(out_dtype=dtype.name))
    terms = product({n + "^T" * flipped: x for n, (x, flipped) in zip("ab", factors, strict=True)})
    total = terms["out"].sum(repeats, keepdims=True).astype(of.dtype)
    if any(of.sharding.spec):  # with explicit mesh axes, it is part of the type
        total = jax.sharding.reshard(total, of.sharding)  # type: ignore[no-untyped-call]
    return {name: total}


RULES[MATMUL.name] = Rules(_jvp, _transpose)
