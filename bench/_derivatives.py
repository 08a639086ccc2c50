"""Forward mode, and the gradient of a gradient penalty, beside XLA, which stores the scores."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import cuflash.jax
from cuflash._core.arrays import Array
from cuflash._cuda.arrays import to_host
from cuflash.bench import _jit
from cuflash.bench._attention import Shape
from cuflash.bench._cases import Case, Run, normal
from cuflash.bench._check import Sample, epsilon
from cuflash.reference._attention import Dense
from cuflash.reference._tangents import Tangents, gradient_tangents

_SHAPES = (Shape(32, 1024, 16, 16, 64, False), Shape(2, 4096, 16, 16, 128, True))
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cuflash": cuflash.jax.dot_product_attention,
    "xla": jax.nn.dot_product_attention,
}
_LAST_HEAD = (-1, slice(None), slice(-1, None))


def _jvp(attend: _jit.Function, *arrays: Any) -> dict[str, Any]:
    return dict(zip(("out", "tout"), jax.jvp(attend, arrays[:3], arrays[3:]), strict=True))


def _exact_jvp(dense: Dense, others: Sequence[Array]) -> dict[str, Array]:
    moved = Tangents(dense, dict(zip("qkv", others, strict=True)))
    return {"out": dense.like_q(dense.out), "tout": dense.like_q(moved.out)}


def _penalty(attend: _jit.Function, *arrays: Any) -> dict[str, Any]:
    def size(*inputs: Any) -> Any:
        gradients = jax.vjp(attend, *inputs)[1](arrays[3])
        return sum(jnp.square(x.astype(jnp.float32)).sum() for x in gradients)

    return dict(zip(("dq", "dk", "dv"), jax.grad(size, (0, 1, 2))(*arrays[:3]), strict=True))


def _exact_penalty(dense: Dense, others: Sequence[Array]) -> dict[str, Array]:
    first = vars(dense.backward(others[0]))
    moved = Tangents(dense, {name: 2 * first[f"d{name}"] for name in "qkv"})
    second = vars(gradient_tangents(dense, moved, others[0], None))
    return {name: x for name, x in second.items() if x is not None}


def cases(xp: Any, shapes: Sequence[Shape] = _SHAPES) -> Iterator[Case]:
    """Rates count the plain forward pass's FLOPs. A shape must have no grouped heads."""
    for shape in shapes:
        size = (shape.batch, shape.length, shape.heads, shape.head_dim)
        arrays = [normal(xp, size, shape.dtype, seed) for seed in range(6)]
        yield _case(xp, shape, arrays, _jvp, _exact_jvp)
        yield _case(xp, shape, arrays, _penalty, _exact_penalty)


def _case(
    xp: Any,
    shape: Shape,
    arrays: list[Array],
    transform: Callable[..., Any],
    exact: Callable[..., Any],
) -> Case:
    given = [_jit.to_jax(x) for x in arrays]

    def run(name: str) -> Run:
        attend = functools.partial(_FUNCTIONS[name], is_causal=shape.causal)
        call = functools.partial(
            _jit.compile_for(name, functools.partial(transform, attend), *given), *given
        )
        return Run(call, lambda: {n: _jit.from_jax(xp, x) for n, x in call().items()})

    def samples() -> list[Sample]:
        q, k, v, *others = (to_host(x[_LAST_HEAD]) for x in arrays)
        found = exact(Dense(q, k, v, causal=shape.causal), others)
        return [Sample(name, _LAST_HEAD, x) for name, x in found.items()]

    field = {name: functools.partial(run, name) for name in _FUNCTIONS}
    flops = (2 if shape.causal else 4) * arrays[0].size * shape.length
    limit, name = 4 * epsilon(shape.dtype), transform.__name__[1:]
    return Case(shape.label, field, samples, limit, flops, timer="host", direction=name)
