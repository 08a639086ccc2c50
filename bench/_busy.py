"""A short training step, alone and beside a thread that computes in Python, as a loader may."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from cuflash.bench import _jit
from cuflash.bench._attention import BOTH, Shape
from cuflash.bench._cases import Case, Run, normal, once
from cuflash.bench._check import Sample, epsilon

Step: TypeAlias = Callable[[], jax.Array]

_SHAPE = Shape(4, 1024, 8, 8, 64, True)


def cases(xp: Any, shape: Shape = _SHAPE, layers: int = 12) -> Iterator[Case]:
    """The gradient is one array, for JAX waits for the lock again at each that it frees."""
    width = shape.heads * shape.head_dim
    weights = _jit.to_jax(0.02 * normal(xp, (layers, 4, width, width), "float32"))
    x = _jit.to_jax(normal(xp, (shape.batch, shape.length, width), shape.dtype))

    def gradient(name: str, scanned: bool) -> Step:
        loss = functools.partial(_loss, _jit.FUNCTIONS[name](shape), shape, scanned)
        return functools.partial(_jit.compile_for(name, jax.grad(loss), weights, x), weights, x)

    def run(compiled: Callable[[], Step], busy: bool) -> Run:
        step = compiled()
        call = functools.partial(_wait_for, step, busy)
        return Run(call, lambda: {"gradient": _jit.from_jax(xp, step())})

    @once
    def samples() -> list[Sample]:
        return [Sample("gradient", ..., np.asarray(gradient("xla", scanned=True)(), np.float64))]

    limit = 8 * epsilon(shape.dtype)
    for stack, scanned in (("unrolled", False), ("scan", True)):
        steps = {n: once(functools.partial(gradient, n, scanned)) for n in ("cuflash", "cudnn")}
        for company, busy in (("alone", False), ("beside a busy thread", True)):
            field = {name: functools.partial(run, step, busy) for name, step in steps.items()}
            yield Case(f"{stack}, {company}", field, samples, limit, timer="host", direction=BOTH)


def _loss(attend: _jit.Function, shape: Shape, scanned: bool, weights: Any, x: Any) -> Any:
    """Layers of attention between its four projections."""

    def layer(x: Any, matrices: Any) -> Any:
        *projections, mix = matrices
        heads = ((x @ each).reshape(*x.shape[:2], -1, shape.head_dim) for each in projections)
        return x + attend(*heads).reshape(x.shape) @ mix

    weights = weights.astype(shape.dtype)
    if scanned:
        x, _ = jax.lax.scan(lambda x, matrices: (layer(x, matrices), None), x, weights)
    else:
        x = functools.reduce(layer, weights, x)
    return jnp.square(x.astype(jnp.float32)).mean()


def _wait_for(step: Step, busy: bool) -> None:
    spinning = _spinner()
    if busy:
        spinning.set()
    try:
        step().block_until_ready()
    finally:
        spinning.clear()


@once
def _spinner() -> threading.Event:
    """While this is set, a thread gives up the interpreter's lock only when it must."""
    spinning = threading.Event()

    def spin() -> None:
        while spinning.wait():
            while spinning.is_set():
                pass

    threading.Thread(target=spin, daemon=True).start()
    return spinning
