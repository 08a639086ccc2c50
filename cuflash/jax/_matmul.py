"""`matmul` for JAX: its derivatives are more products, and copy nothing."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cuflash._core.arrays import ArraySpec
from cuflash._core.formats import E4M3, Precision
from cuflash._matmul.api import MATMUL
from cuflash._matmul.problem import (
    SCALES,
    KernelName,
    Options,
    Problem,
    check_options,
    describe,
    is_number,
    with_scales,
)
from cuflash.jax._arrays import Arrays, take_array, take_arrays, wide
from cuflash.jax._primitive import RULES, Rules, Signature, run


def matmul(
    a: jax.typing.ArrayLike,
    b: jax.typing.ArrayLike,
    a_scale: jax.typing.ArrayLike | None = None,
    b_scale: jax.typing.ArrayLike | None = None,
    *,
    out_dtype: jax.typing.DTypeLike | None = None,
    precision: Precision = "default",
    kernel: KernelName = "auto",
) -> jax.Array:
    """The matrix product, as `numpy.matmul` defines it, summed in float32 and rounded once.

    The arguments are those of `cuflash.matmul`. It works under `jit`, `vmap`, `scan`, `checkpoint`
    and `shard_map`, and has derivatives of any order in both modes. The backward pass first
    converts the result's cotangent to the inputs' dtype. FP8 has no derivatives, and its scales
    may be traced.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype or option, while tracing or lowering.
    """
    options = check_options(out_dtype=out_dtype, precision=precision, kernel=kernel)
    x, y = take_arrays(a=a, b=b).values()
    problem = describe(ArraySpec(x.shape, x.dtype), ArraySpec(y.shape, y.dtype), options)
    scales = {n: s for n, s in zip(SCALES, (a_scale, b_scale), strict=True) if s is not None}
    if scales or problem.is_fp8:
        return _scaled(problem, x, y, scales)
    if problem.b_is_vector:
        y = y[:, None]
    if y.ndim == 2:  # one tall product, so that b's gradient is one too
        x = x.reshape(math.prod(x.shape[:-1]), problem.depth)
    rank = max(x.ndim, y.ndim)
    x, y = (array.reshape((1,) * (rank - array.ndim) + array.shape) for array in (x, y))
    out: jax.Array = _compiled(options, {"a": x, "b": y})
    return out.reshape(problem.spec("out").shape)


def _scaled(problem: Problem, a: jax.Array, b: jax.Array, scales: dict[str, Any]) -> jax.Array:
    """The kernel wants b's transpose in memory. If b came from one, XLA cancels the two."""
    held = {name: _as_operand(name, x) for name, x in scales.items() if not is_number(x)}
    with_scales(problem, scales | held)
    numbers = {name: np.asarray(x, np.float32) for name, x in scales.items() if name not in held}
    given: dict[str, Any] = {"a": a, "b^T": b if problem.b_is_vector else b.mT, **held, **numbers}
    rank = len(problem.batch_shape) + 2
    arrays = {
        n: x.reshape((1,) * (rank - x.ndim) + x.shape) for n, x in take_arrays(**given).items()
    }
    out: jax.Array = _compiled(problem.options, arrays)
    return out.reshape(problem.spec("out").shape)


def _as_operand(name: str, scale: Any) -> jax.Array:
    """A traced number may have any real dtype, as one on the host may."""
    array = take_array(name, scale)
    is_real = array.dtype.kind not in "bc"
    return array.astype(np.float32) if is_real and not array.ndim else array


@functools.partial(jax.jit, static_argnums=0)
def _compiled(options: Options, arrays: Arrays) -> jax.Array:
    """a b, for arrays of the same rank."""
    return run(MATMUL.name, options, arrays, ("out",))["out"]


def _refuse_fp8(operands: dict[str, Any]) -> None:
    if any(getattr(x, "aval", x).dtype == E4M3.dtype for x in operands.values()):
        raise ValueError(
            "an FP8 matmul has no gradients; pass its arguments through jax.lax.stop_gradient"
        )


def _jvp(signature: Signature, operands: Arrays, moved: Arrays) -> tuple[Arrays, Arrays]:
    if moved:
        _refuse_fp8(operands)
    terms = [signature(operands | {name: tangent})["out"] for name, tangent in moved.items()]
    return signature(operands), {"out": functools.reduce(operator.add, terms)} if terms else {}


def _transpose(
    signature: Signature, operands: dict[str, Any], linear: list[str], cotangents: Arrays
) -> Arrays:
    _refuse_fp8(operands)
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
