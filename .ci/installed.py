"""Takes a jitted gradient through an installed cuflash, on GPT-2's activations or on FILE.npz."""

import sys
from importlib import resources

import jax
import jax.numpy as jnp
import numpy as np

import cuflash.jax
from cuflash import reference

assert cuflash.__file__.startswith(sys.prefix), f"{cuflash.__file__} is not the installed cuflash"
path = sys.argv[1] if sys.argv[1:] else resources.files("cuflash._cli") / "data" / "gpt2.npz"
q, k, v, dout = map(np.load(path).get, ("q", "k", "v", "dout"))


def loss(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.sum(cuflash.jax.attention(q, k, v, causal=True) * dout, dtype=jnp.float32)


gradients = jax.jit(jax.grad(loss, argnums=(0, 1, 2)))(q, k, v)
exact = reference.attention_vjp(q, k, v, causal=True)[1](dout)
for name, found in zip(("dq", "dk", "dv"), gradients, strict=True):
    wanted = getattr(exact, name)
    error, floor = (np.linalg.norm(np.asarray(x) - wanted) for x in (found, wanted.astype(q.dtype)))
    print(f"JAX {jax.__version__}: {name} has {error / floor:.2f} times the error of rounding it")
    assert error < 2 * floor
