"""T5's relative position bias: a learned number for each head and bucket of distance.

A score mod reads the table in place, so no T x S array exists. To train the table, pass it as a
bias instead, which has a gradient. It runs on CuPy arrays if there is a GPU, else on NumPy's.
"""

import numpy as np

import cuflash

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np

tokens, heads, buckets, farthest = 256, 4, 32, 128
random = np.random.default_rng(0)
inputs = random.standard_normal((3, 2, tokens, heads, 64)).astype(np.float16)
q, k, v = xp.asarray(inputs)
weights = random.standard_normal((heads, buckets)).astype(np.float32)


def bucket_of(offset):
    """Half the buckets for each direction: the near ones exact, the far ones logarithmic."""
    distance, half, exact = abs(offset), buckets // 2, buckets // 4
    growth = np.log(np.maximum(distance, exact) / exact) / np.log(farthest / exact)
    far = np.minimum(exact + (growth * (half - exact)).astype(int), half - 1)
    return half * (offset > 0) + np.where(distance < exact, distance, far)


def t5(score, b, h, i, j, table):
    return score + table[h, np.clip(j - i, -farthest, farthest) + farthest]


table = xp.asarray(weights[:, bucket_of(np.arange(-farthest, farthest + 1))])
out = cuflash.attention(q, k, v, score_mod=cuflash.ScoreMod(t5, table=table))

# Training: one (H, T, S) bias serves the whole batch, and dbias is summed over it.
bucket = bucket_of(np.arange(tokens) - np.arange(tokens)[:, None])
bias = weights[:, bucket]
trained_out, backward = cuflash.attention_vjp(q, k, v, bias=xp.asarray(bias))
dbias = backward(trained_out).dbias  # of the loss sum(out**2) / 2
dweights = xp.stack([dbias[:, xp.asarray(bucket == b)].sum(axis=1) for b in range(buckets)], axis=1)

exact_out, exact_backward = cuflash.reference.attention_vjp(*inputs, bias=bias)
exact_dweights = [np.bincount(bucket.ravel(), d.ravel()) for d in exact_backward(exact_out).dbias]
for name, result, exact in (("out", out, exact_out), ("dweights", dweights, exact_dweights)):
    error = np.linalg.norm((result if xp is np else result.get()) - exact) / np.linalg.norm(exact)
    print(f"{xp.__name__}: {name} is within {error:.1e} of float64")
    assert error < 2 * np.finfo(np.float16).eps
