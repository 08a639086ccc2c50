"""Plain attention in JAX, and the custom calls that it is lowered to."""

import functools
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np

from cuflash._core.plan import Device
from cuflash.jax import attention
from cuflash.testing._tolerance import Expected

H100 = Device("H100", 90, 132, 232448, 50 << 20)
causal = functools.partial(attention, causal=True)
with_lse = functools.partial(causal, return_lse=True)


def draw(batch=(2,), queries=24, keys=40, width=64, dtype=jnp.bfloat16):
    """q, k, v, dout and dlse as NumPy arrays, with grouped heads."""
    normal = np.random.default_rng(0).standard_normal
    q, dout = normal((2, *batch, queries, 4, width)).astype(dtype)
    k, v = normal((2, *batch, keys, 2, width)).astype(dtype)
    return q, k, v, dout, normal(q.shape[:-1]).astype(np.float32)


def both_passes(attend, q, k, v, dout, dlse):
    (out, lse), backward = jax.vjp(attend, q, k, v)
    dq, dk, dv = backward((dout, dlse))
    return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}


def summed(expected, axes):
    """What adding up a result in bfloat16 must give."""
    value, error = expected
    additions = np.prod([value.shape[axis] for axis in axes]) - 1
    rounding = additions * 2.0**-8 * (abs(value) + error)
    return Expected(value.sum(axes), (error + rounding).sum(axes))


def attributes(lowered):
    """The text in each of cuflash's custom calls."""
    texts = re.findall(r'specification = "(.*?)"', lowered.as_text())
    return [text.replace(r"\22", '"') for text in texts]


def specifications(lowered):
    """The same, parsed, with the arrays' shapes by name."""
    calls = [json.loads(text) for text in attributes(lowered)]
    for call, key in itertools.product(calls, ("operands", "results")):
        call[key] = {name: tuple(shape) for name, _, shape in call[key]}
    return calls


def calls_of(function, *arguments):
    return specifications(jax.jit(function).lower(*arguments))


def lower_for(platforms, function, *arguments):
    """Lowers afresh, and leaves nothing that was planned for a fake GPU in JAX's caches."""
    jax.clear_caches()
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=platforms)
    jax.clear_caches()
    return lowered
