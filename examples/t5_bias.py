"""Learns T5's relative position bias with Optax: a number for each head and bucket of distance.

The score mod reads the table in place, and jax.grad reaches it, so no T x S array ever exists.
The task is to copy, in head h, the value of the token h + 1 places back.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cuflash.jax

tokens, heads, buckets, farthest = 64, 4, 32, 128
q, k, v = jax.random.normal(jax.random.key(0), (3, 2, tokens, heads, 64))
target = jnp.stack([jnp.roll(v[:, :, h], h + 1, axis=1) for h in range(heads)], axis=2)


def bucket_of(distance):
    """Half the buckets are for one distance each, and the rest grow logarithmically."""
    exact = buckets // 2
    growth = np.log(np.maximum(distance, exact) / exact) / np.log(farthest / exact)
    return np.where(distance < exact, distance, exact + (growth * (exact - 1)).astype(int))


def loss(weights):
    table = weights[:, bucket_of(np.arange(farthest + 1))]

    def t5(score, b, h, i, j):
        return score + table[h, jnp.clip(i - j, 0, farthest)]

    out = cuflash.jax.attention(q, k, v, causal=True, score_mod=t5)
    return jnp.square(out - target)[:, heads:].mean()


optimiser = optax.adam(0.3)


@jax.jit
def step(weights, state):
    value, gradient = jax.value_and_grad(loss)(weights)
    updates, state = optimiser.update(gradient, state)
    return optax.apply_updates(weights, updates), state, value


weights = jnp.zeros((heads, buckets))
state = optimiser.init(weights)
for number in range(41):
    weights, state, value = step(weights, state)
    if number % 10 == 0:
        print(f"step {number}: loss {value:.4f}")

print("each head looks back by", weights.argmax(axis=1))
assert weights.argmax(axis=1).tolist() == [1, 2, 3, 4]
assert value < 0.01
