"""Trains a one-step generator, whose loss holds a JVP, with cuflash's attention and with XLA's.

The model u(z, r, t) learns the mean velocity of a flow from time r to time t. Along the flow, that
obeys u = v - (t - r) du/dt, and du/dt is the model's derivative in forward mode.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import cuflash.jax

BATCH, TOKENS, HEADS, HEAD_DIM, WIDTH, STEPS = 4, 32, 2, 32, 8, 60


def model(attend, weights, z, r, t):
    x = jnp.concatenate([z, *(jnp.broadcast_to(time, (BATCH, TOKENS, 1)) for time in (r, t))], -1)
    mixed = attend(*jnp.einsum("btw,pwhd->pbthd", x, weights["in"]))
    return jnp.einsum("bthd,hdw->btw", mixed, weights["out"]) + x @ weights["skip"]


def loss(attend, weights, key):
    keys = jax.random.split(key, 3)
    data = 1 + jax.random.normal(keys[0], (BATCH, 1, WIDTH))  # an example's tokens are all alike
    noise = jax.random.normal(keys[1], (BATCH, TOKENS, WIDTH))
    r, t = jnp.sort(jax.random.uniform(keys[2], (2, BATCH, 1, 1)), axis=0)
    z, v = (1 - t) * data + t * noise, noise - data
    u, dudt = jax.jvp(lambda z, t: model(attend, weights, z, r, t), (z, t), (v, jnp.ones_like(t)))
    return jnp.square(u - jax.lax.stop_gradient(v - (t - r) * dudt)).mean()


def train(attend):
    def step(weights, key):
        value, grads = jax.value_and_grad(functools.partial(loss, attend))(weights, key)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, grads), value

    normal = np.random.default_rng(0).standard_normal
    weights = {
        "in": normal((3, WIDTH + 2, HEADS, HEAD_DIM), np.float32) / 4,
        "out": normal((HEADS, HEAD_DIM, WIDTH), np.float32) / 16,
        "skip": np.zeros((WIDTH + 2, WIDTH), np.float32),
    }
    with jax.default_matmul_precision("highest"):
        return jax.lax.scan(step, weights, jax.random.split(jax.random.key(0), STEPS))[1]


ours, theirs = train(cuflash.jax.dot_product_attention), train(jax.nn.dot_product_attention)
first, last = ours[:5].mean(), ours[-5:].mean()
print(
    f"the loss fell from {first:.3f} to {last:.3f}, within {abs(ours - theirs).max():.1e} of XLA's"
)
assert last < first
np.testing.assert_allclose(ours, theirs, rtol=1e-3)
