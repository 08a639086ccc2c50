"""`matmul` for JAX: a `custom_vjp` whose gradients are two more products, and copy nothing."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from cuflash._core.arrays import ArraySpec
from cuflash._core.formats import Precision
from cuflash._core.plan import PlanBuilder
from cuflash._core.view import View
from cuflash._matmul.api import MATMUL
from cuflash._matmul.problem import KernelName, Options, Problem, check_options, describe
from cuflash.jax._call import DESCRIBERS, OPERATIONS
from cuflash.jax._primitive import run, take_arrays

_Buffer = TypeVar("_Buffer")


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
def _product(options: Options, flips: tuple[bool, bool], a: jax.Array, b: jax.Array) -> jax.Array:
    """a b, where `flips` says which of them is to be transposed. They have the same rank."""
    names = ("a^T" if flips[0] else "a", "b^T" if flips[1] else "b")
    return run("matmul", options, dict(zip(names, (a, b), strict=True)), ("out",))["out"]


def _forward(
    options: Options, flips: tuple[bool, bool], a: jax.Array, b: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _product(options, flips, a, b), (a, b)


def _backward(
    options: Options, flips: tuple[bool, bool], saved: tuple[jax.Array, jax.Array], dout: jax.Array
) -> tuple[jax.Array, jax.Array]:
    (a, b), (flip_a, flip_b) = saved, flips
    dout = dout.astype(a.dtype)

    def gradient(of: jax.Array, flips: tuple[bool, bool], x: jax.Array, y: jax.Array) -> jax.Array:
        repeats = tuple(i for i in range(of.ndim - 2) if of.shape[i] != dout.shape[i])
        dtype = jnp.promote_types(of.dtype, jnp.float32) if repeats else of.dtype
        terms: jax.Array = _compiled(options._replace(out_dtype=dtype.name), flips, x, y)
        total = terms.sum(repeats, keepdims=True).astype(of.dtype)
        sharding = jax.typeof(of).sharding  # with explicit mesh axes, it is part of the type
        if any(sharding.spec):
            total = jax.sharding.reshard(total, sharding)  # type: ignore[no-untyped-call]
        return total

    return (
        gradient(a, (flip_b, True), b, dout)
        if flip_a
        else gradient(a, (False, not flip_b), dout, b),
        gradient(b, (True, flip_a), dout, a)
        if flip_b
        else gradient(b, (not flip_a, False), a, dout),
    )


_product.defvjp(_forward, _backward)
_compiled = jax.jit(_product, static_argnums=(0, 1))


def _operands(
    buffers: Mapping[str, _Buffer], transpose: Callable[[_Buffer], _Buffer]
) -> dict[str, _Buffer]:
    """XLA's buffers are row-major, so one whose name ends in ^T holds its operand's transpose."""
    return {
        name.removesuffix("^T"): transpose(buffer) if name.endswith("^T") else buffer
        for name, buffer in buffers.items()
    }


def _describe(specs: Mapping[str, ArraySpec], options: Mapping[str, Any], _: int) -> Problem:
    operands = _operands(specs, lambda x: x._replace(shape=(*x.shape[:-2], *x.shape[:-3:-1])))
    return describe(operands["a"], operands["b"], Options(**options))


def _on_cpu(problem: Problem, arrays: Mapping[str, Any]) -> None:
    MATMUL.on_cpu(problem, _operands(arrays, lambda array: array.swapaxes(-1, -2)))


def _plan(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    MATMUL.planner(builder, problem, _operands(views, View.transposed))


OPERATIONS[MATMUL.name] = MATMUL._replace(on_cpu=_on_cpu, planner=_plan)
DESCRIBERS[MATMUL.name] = _describe
