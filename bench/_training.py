"""The loss and gradients of a model of GPT-2 small's size, with each attention in turn."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cuflash._core.arrays import Array
from cuflash._cuda.arrays import to_host
from cuflash.bench import _jit
from cuflash.bench._attention import BOTH, Shape
from cuflash.bench._cases import Case, Run, normal, once
from cuflash.bench._check import Sample, epsilon

_SHAPE = Shape(16, 1024, 12, 12, 64, True, model="GPT-2")


def cases(xp: Any, shape: Shape = _SHAPE, layers: int = 12, words: int = 50304) -> Iterator[Case]:
    """Float64 would take hours, so the last layer's gradients must match XLA's instead."""
    width = shape.heads * shape.head_dim
    layer = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    sizes = enumerate([(words, width), *layer * layers])
    weights = [_jit.to_jax(0.02 * normal(xp, size, "float32", seed)) for seed, size in sizes]
    text = np.random.default_rng(0).integers(words, size=(shape.batch, shape.length + 1))
    tokens = _jit.to_jax(text.astype(np.int32))

    def run(name: str) -> Run:
        loss = functools.partial(_loss, _jit.FUNCTIONS[name](shape), shape)
        compiled = _jit.compile_for(name, jax.value_and_grad(loss), weights, tokens)

        def results() -> dict[str, Array]:
            _, gradients = compiled(weights, tokens)
            return {f"gradient {i}": _jit.from_jax(xp, x) for i, x in enumerate(gradients)}

        return Run(functools.partial(compiled, weights, tokens), results)

    field = {name: once(functools.partial(run, name)) for name in ("cuflash", "cudnn", "xla")}

    def samples() -> list[Sample]:
        last = list(field["xla"]().results().items())[-len(layer) :]
        return [Sample(name, ..., to_host(x).astype(np.float64)) for name, x in last]

    yield Case(shape.label, field, samples, 8 * epsilon(shape.dtype), timer="host", direction=BOTH)


def _loss(attend: _jit.Function, shape: Shape, weights: list[Any], tokens: Any) -> Any:
    """Weights, norms and logits are float32, and the products are in the shape's dtype."""

    def norm(x: Any) -> Any:
        return jax.nn.standardize(x.astype(jnp.float32)).astype(shape.dtype)

    table, *matrices = (weight.astype(shape.dtype) for weight in weights)
    x = table[tokens[:, :-1]]
    for first in range(0, len(matrices), 4):
        project, mix, widen, narrow = matrices[first : first + 4]
        heads = (norm(x) @ project).reshape(*x.shape[:2], -1, shape.head_dim)
        x += attend(*jnp.split(heads, 3, axis=2)).reshape(x.shape) @ mix
        x += jax.nn.gelu(norm(x) @ widen) @ narrow
    logits = (norm(x) @ table.T).astype(jnp.float32)
    right = jnp.take_along_axis(logits, tokens[:, 1:, None], axis=-1)[..., 0]
    return (jax.nn.logsumexp(logits, axis=-1) - right).mean()
