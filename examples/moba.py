"""MoBA, a mixture of block attention: each query attends to the few blocks of keys that suit it.

It trains a layer to look up a block by its name, then plots the time of both passes against length
beside dense attention. The plot needs Matplotlib. Without a GPU the lengths are small.
"""

import argparse
import functools
import timeit

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

import cuflash.jax

HEAD_DIM, WIDTH = 128, 8


def moba(q, k, v, block=128, count=8):
    """A query takes its own block, and the earlier ones whose mean key scores highest."""
    batch, tokens, heads, dim = k.shape
    means = k.reshape(batch, -1, block, heads, dim).mean(axis=2)
    merit = jnp.einsum("bthd,bnhd->bhtn", q, means)
    ahead = jnp.arange(tokens // block) - jnp.arange(tokens)[:, None] // block
    merit = jnp.select([ahead < 0, ahead == 0], [merit, jnp.inf], -jnp.inf)
    _, chosen = jax.lax.top_k(merit, min(count, tokens // block))  # `causal` hides any later block
    mask = cuflash.BlockMask.from_indices(chosen, tokens, block_size=(1, block))
    return cuflash.jax.attention(q, k, v, causal=True, block_mask=mask)


def loss(weights, key, blocks=8, block=64):
    """Each block has a name and a value. A token must give the value of the block that it names."""
    keys, own = jax.random.split(key, 3), jnp.arange(blocks * block) // block
    names = jax.random.orthogonal(keys[0], WIDTH)[:blocks] * WIDTH**0.5
    values = jax.random.normal(keys[1], (blocks, WIDTH))
    wanted = jax.random.randint(keys[2], own.shape, 0, own + 1)
    x = jnp.concatenate([names[own], values[own], names[wanted]], axis=-1)
    q, k, v = (x @ weights["in"]).astype(jnp.bfloat16)[:, None, :, None]
    out = moba(q, k, v, block, count=3)[0, :, 0] @ weights["out"]
    return jnp.square(out - values[wanted]).mean()


def train(steps):
    def step(weights, key):
        value, grads = jax.value_and_grad(loss)(weights, key)
        return jax.tree.map(lambda w, g: w - 0.3 * g, weights, grads), value

    keys = jax.random.split(jax.random.key(0), 2 + steps)
    weights = {
        "in": jax.random.normal(keys[0], (3, 3 * WIDTH, HEAD_DIM)) / 16,
        "out": jax.random.normal(keys[1], (HEAD_DIM, WIDTH)) / 16,
    }
    return jax.lax.scan(step, weights, keys[2:])[1]


def milliseconds(attend, tokens, heads):
    """For both passes. MoBA's includes choosing the blocks."""
    inputs = [*jax.random.normal(jax.random.key(0), (3, 1, tokens, heads, HEAD_DIM), jnp.bfloat16)]
    both = jax.jit(jax.grad(lambda inputs: attend(*inputs).sum()))
    return 1e3 * min(timeit.repeat(lambda: jax.block_until_ready(both(inputs)), number=1, repeat=4))


def main(argv=None):
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--longest", type=int, default=2**17 if on_gpu else 2**11, help="in tokens")
    parser.add_argument("--plot", default="moba.png")
    args = parser.parse_args(argv)
    lengths = [2**n for n in range(7, max(args.longest, 0).bit_length())][-6:]
    if args.steps < 1 or not lengths:
        parser.error("it needs at least one step and 128 tokens")

    losses = train(args.steps)
    print(f"the loss went from {losses[:10].mean():.3f} to {losses[-10:].mean():.3f}")

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="tokens", ylabel="ms, forward and backward")
    dense = functools.partial(cuflash.jax.attention, causal=True)
    for name, attend in {"dense": dense, "MoBA, 8 blocks of 128": moba}.items():
        times = {n: milliseconds(attend, n, heads=16 if on_gpu else 1) for n in lengths}
        print(name, *(f"{n}: {time:.2f} ms" for n, time in times.items()), sep="\n  ")
        axes.loglog(lengths, [*times.values()], "o-", label=name)
    axes.legend(title=jax.devices()[0].device_kind)
    figure.savefig(args.plot)
    print(f"wrote {args.plot}")
    return losses


if __name__ == "__main__":
    main()
